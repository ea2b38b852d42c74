"""A job with its timing: the state that the cluster keeps for one round trip."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from des.cluster.environment import PriorityEvent
from des.server.job import Job
from workloads.common.type_aliases import Nanoseconds

# Which of a job's messages is dropped. They are plain integers, since samples are packed as bytes.
NONE_DROPPED = 0
DOWNLOAD_DROPPED = 1
UPLOAD_DROPPED = 2

# (job index on its worker, download duration, compute duration, upload duration, dropped message)
type JobSample = tuple[int, Nanoseconds, Nanoseconds, Nanoseconds, int]
type JobCallback = Callable[[TimedJob], None]


class JobStage(Enum):
    """How far a job has progressed. On the general path it passes the first four in order."""

    DOWNLOADING = auto()  # the model has not reached the worker
    DELIVERED = auto()  # it waits for the worker
    COMPUTING = auto()
    COMPUTED = auto()  # the result is being uploaded, or is at the server
    PRESCHEDULED = auto()  # on the fast path, where a single event covers all four stages
    ABORTED = auto()  # lost or cancelled


class TransferLink(Protocol):
    """A link that carries a job's message, or the queue in which the message waits for one."""

    def remove_transfer(self, job: TimedJob) -> None: ...
    def get_transferred_fraction(self, job: TimedJob, now: Nanoseconds) -> float: ...


class TimedJob(Job, PriorityEvent):
    """A job that is also its own SimPy event, which is scheduled again for each stage.

    A timestamp is NEVER until it is known, and may be set before that time is reached. The job
    log ignores timestamps after the job's end.
    """

    __slots__ = (
        *("callbacks", "stage", "finish_tag"),
        *("download_duration", "compute_duration", "upload_duration", "dropped_message"),
        *("delivered_ns", "started_ns", "computed_ns", "arrived_ns"),
    )
    # A constructor written in Python would add 5% to the cost of a job, so the cluster assigns
    # the attributes directly.
    __init__ = object.__init__

    stage: JobStage
    # The link durations exclude transfer time on a contended link, which is not known in advance.
    download_duration: Nanoseconds
    compute_duration: Nanoseconds
    upload_duration: Nanoseconds
    dropped_message: int
    delivered_ns: Nanoseconds
    started_ns: Nanoseconds
    computed_ns: Nanoseconds
    arrived_ns: Nanoseconds
    finish_tag: float  # the byte count of its rate class at which the current transfer ends
    # Most jobs never change these two, so class-level defaults save the assignments.
    current_link: TransferLink | None = None
    has_download = True  # False if a continuous worker reuses the model that it holds
