"""The commit log: the record of which Parquet parts are committed.

It is stored as JSON in the metadata of the `runs` table, so one atomic rename commits both.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

lazy import pyarrow as pa
lazy import pyarrow.dataset as ds
lazy import pyarrow.parquet as pq

from des.results import layout
from workloads.common.errors import InputError
from workloads.common.type_aliases import Seconds
lazy from des.results import schemas

_METADATA_KEY = b"dude-des"

# The time and model version of the evaluation at which a timeline's event log ends.
type TimelineEnd = tuple[Seconds, int]
# Run ids under the key "run" and timeline ids under "timeline": the names of their id columns.
type IdsByColumn = dict[str, list[str]]


def create_empty_ids() -> IdsByColumn:
    return {"run": [], "timeline": []}


@dataclass
class CommitLog:
    """The committed state of a result directory.

    Attributes:
        owners: The tasks and batches whose parts are committed.
        parts: The paths of those parts, as `TABLE/NAME`. No other file belongs to a table.
        logged_timelines: The timelines whose `events` and `workers` rows are committed. The value
            is the end of the log under `stop.target`, and None otherwise.
        timelines_without_events: The logged timelines that ran with `events: false`.
        pending_deletions: The ids of deleted runs and timelines whose rows may still be in parts.
        varied_columns: The column of `runs` for each varied key. None in formats 1 and 2, where
            each column has the name of its key.
    """

    owners: list[str] = field(default_factory=list)
    parts: set[str] = field(default_factory=set)
    logged_timelines: dict[str, TimelineEnd | None] = field(default_factory=dict)
    timelines_without_events: set[str] = field(default_factory=set)
    pending_deletions: IdsByColumn = field(default_factory=create_empty_ids)
    varied_columns: dict[str, str] | None = None

    def to_metadata(self) -> dict[bytes, str]:
        """Return the Parquet metadata of the `runs` table."""
        entries = {
            "owners": self.owners,
            "parts": sorted(self.parts),
            "logged": sorted(self.logged_timelines),
            "ends": {timeline_id: end for timeline_id, end in self.logged_timelines.items() if end},
            "dropping": self.pending_deletions,
            "without_events": sorted(self.timelines_without_events),
            "varied_columns": self.varied_columns,
        }
        return {_METADATA_KEY: json.dumps(entries)}


def read_commit_log(directory: Path) -> CommitLog:
    """Return the commit log of `directory`.

    Raises:
        InputError: The log cannot be read, or a part that it lists is missing.
    """
    return _read_runs_file(directory, columns=[])[1]


def read_runs(directory: Path) -> tuple[pa.Table, CommitLog]:
    """Return the stored `runs` table and the log of the same commit; see `read_commit_log`."""
    return _read_runs_file(directory, columns=None)


def _read_runs_file(directory: Path, columns: list[str] | None) -> tuple[pa.Table, CommitLog]:
    try:
        with pq.ParquetFile(directory / layout.RUNS_FILE) as file:
            entries = json.loads(file.schema_arrow.metadata[_METADATA_KEY])
            runs = file.read(columns)
        missing_parts = [name for name in entries["parts"] if not (directory / name).is_file()]
        # Format 1 has only the keys "owners", "parts" and "logged".
        ends = {timeline_id: tuple(end) for timeline_id, end in entries.get("ends", {}).items()}
        log = CommitLog(
            owners=entries["owners"],
            parts=set(entries["parts"]),
            logged_timelines={key: ends.get(key) for key in entries["logged"]},
            timelines_without_events=set(entries.get("without_events", ())),
            pending_deletions=entries.get("dropping", create_empty_ids()),
            varied_columns=entries.get("varied_columns"),
        )
    except OSError, pa.ArrowException, ValueError, KeyError, TypeError:
        raise build_altered_error(directory, f"{layout.RUNS_FILE} is missing or damaged") from None
    if missing_parts:
        raise build_altered_error(directory, f"{missing_parts[0]} is missing")
    return runs, log


def open_committed_table(
    directory: Path, table_name: str, custom_metrics: Sequence[str] = ()
) -> ds.Dataset:
    """Return the committed rows of a partitioned table, with the schema of the current format.

    A column that a part lacks is null. It raises as `read_commit_log` does.
    """
    log = read_commit_log(directory)
    paths = [directory / name for name in sorted(log.parts) if name.startswith(f"{table_name}/")]
    schema = schemas.get_schema(table_name, *custom_metrics)
    dataset = ds.dataset(paths, schema, format="parquet")
    id_column = schemas.get_id_column(table_name)
    if deleted_ids := log.pending_deletions[id_column]:
        return dataset.filter(~ds.field(id_column).isin(deleted_ids))
    return dataset


def build_altered_error(directory: Path, problem: str) -> InputError:
    """Return the error for a result directory that was modified by something other than `des`."""
    return InputError(
        f"{directory} was altered: {problem}. Restore it, or run into another --out",
        code="result_directory_altered",
    )
