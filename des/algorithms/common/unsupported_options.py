"""Entries that several algorithms return from `Algorithm.refuses`."""

UNSUPPORTED_LOCAL_STEP_SIZE = {"local_step_size": "`step_size` already sets its local step size"}
UNSUPPORTED_SERVER_OPTIMIZER = {"optimizer": "it defines its own server optimizer"}
