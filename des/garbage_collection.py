"""The garbage collector's setting for the processes that dude-des owns."""

import gc

# The imports of a run create about 250,000 objects, so a short command makes no collection.
_COLLECTION_THRESHOLD = 300_000


def reduce_collection_frequency() -> None:
    """Raise the collector's threshold, for the `des` command and its child processes.

    Nearly every object either lives until the exit or is freed by reference counting, so the
    default threshold only slows imports and large clusters.
    """
    gc.set_threshold(_COLLECTION_THRESHOLD)
