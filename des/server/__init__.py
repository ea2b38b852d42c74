"""The parameter server, and the interface through which an algorithm controls it.

The server dispatches jobs through a `Transport`, and records its arithmetic on a `Tape`.
"""
