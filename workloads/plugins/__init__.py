"""Plug-ins: loading a user's code, finding what it reads, and sending that to other processes."""
