"""The names of all files and subdirectories of a result directory, relative to its root.

These names are part of the result format (docs/results.md). This module imports only the standard
library, so that a path can be built without loading PyArrow.
"""

import re
from pathlib import Path

# The `runs` table is a single file. Each other table is a subdirectory of Parquet parts.
RUNS_TABLE = "runs"
PARTITIONED_TABLES = ("metrics", "events", "workers", "worker_metrics", "shards")

MODELS_DIRECTORY = "models"
STATE_DIRECTORY = "state"
# Every result directory has these subdirectories.
SUBDIRECTORIES = (STATE_DIRECTORY, MODELS_DIRECTORY, RUNS_TABLE, *PARTITIONED_TABLES)
# Holds a numbered copy of the result directory for each `--replace` that deleted runs.
ARCHIVE_DIRECTORY = "replaced"

MANIFEST_FILE = "manifest.json"
SCENARIO_FILE = "scenario.yaml"
THRESHOLD_SEARCH_FILE = "find.json"  # written by `des find` only
LOCK_FILE = ".lock"
LOCK_HOLDER_FILE = ".lock-holder"  # exists while a study runs, and after it was killed
RUNS_FILE = Path(RUNS_TABLE, "runs.parquet")
PLAN_FILE = Path(STATE_DIRECTORY, "plan.json")
FAILURES_FILE = Path(STATE_DIRECTORY, "failures.txt")

# The part of each partitioned table that has all columns and no rows. It sorts first, and Parquet
# readers take a table's schema from its first part.
SCHEMA_PART_NAME = "0.parquet"
# The owner of any other part is a task, named by a digest, or a batch of short tasks.
BATCH_PREFIX = "batch"
_DIGEST = "[0-9a-f]" * 12  # both a regular expression and a glob pattern
_PART_NAME = re.compile(rf"({_DIGEST}|{BATCH_PREFIX}\d{{6,}})-\d{{6,}}\.parquet")
# The temporary name of any file that belongs in one of `SUBDIRECTORIES`.
_TEMPORARY_NAME = re.compile(
    rf"\.({_PART_NAME.pattern}|(shared-)?[0-9a-f]+\.np[yz]"
    rf"|{SCHEMA_PART_NAME}|{RUNS_FILE.name}|{PLAN_FILE.name}|{FAILURES_FILE.name})\.partial"
)

# Glob patterns.
CHECKPOINT_PATTERN = f"{STATE_DIRECTORY}/{_DIGEST}.npz"
SHARED_DATASET_PATTERN = f"{STATE_DIRECTORY}/data*.shared"  # left by a kill in formats 1 and 2


def get_part_path(table_name: str, owner: str, part_index: int) -> Path:
    return Path(table_name, f"{owner}-{part_index:06d}.parquet")


def get_batch_name(batch_index: int) -> str:
    return f"{BATCH_PREFIX}{batch_index:06d}"


def parse_part_owner(part_path: Path) -> str | None:
    """Return the owner in the name of `part_path`, or None if the name has no owner."""
    match = _PART_NAME.fullmatch(part_path.name)
    return match[1] if match else None


def get_weights_path(run_id: str) -> Path:
    """Return the path of a run's final weights, a flat array."""
    return Path(MODELS_DIRECTORY, f"{run_id}.npy")


def get_module_state_path(run_id: str) -> Path:
    """Return the path of the remaining state of a run's PyTorch module."""
    return Path(MODELS_DIRECTORY, f"{run_id}.npz")


def get_checkpoint_path(task_name: str) -> Path:
    return Path(STATE_DIRECTORY, f"{task_name}.npz")


def get_temporary_name(file_name: str) -> str:
    """Return the name under which `file_name` is written before it is renamed."""
    return f".{file_name}.partial"


def is_temporary_file(path: Path) -> bool:
    """Return whether `path`, in a subdirectory, is a temporary file that a study has written."""
    return bool(_TEMPORARY_NAME.fullmatch(path.name))
