"""The result directory: its layout and table schemas, and how it is written, read and migrated."""
