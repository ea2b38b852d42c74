"""The contract between the server, which records vector arithmetic, and the engine that runs it."""
