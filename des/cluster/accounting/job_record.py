"""The binary record of a job: one row of 64-bit integers."""

import struct
from enum import IntEnum

import numpy as np


class JobOutcome(IntEnum):
    """How a job ended. The values are those of a record's `outcome` field."""

    USED = 0
    DISCARDED = 1  # handled, but the algorithm never read its gradient
    LOST = 2  # by a crash or a dropped message
    CANCELLED = 3
    UNFINISHED = 4  # in flight at the end of the run


OUTCOME_NAMES = tuple(outcome.name.lower() for outcome in JobOutcome)

MISSING = -1  # the `staleness` of an unhandled job, and the `new_version` if there was no update

_FIELD_NAMES = (
    "worker",
    # Timestamps in nanoseconds, which are NEVER for the stages that the job did not reach.
    *("sent", "delivered", "started", "computed", "arrived", "ended"),
    *("model_version", "staleness", "outcome", "new_version"),
)
JOB_RECORD_DTYPE = np.dtype([(name, np.int64) for name in _FIELD_NAMES])
# The format "n" (ssize_t) has 64 bits like "q", and packs faster.
pack_job_record = struct.Struct(f"{len(_FIELD_NAMES)}n").pack
