"""In-memory migration of tables from earlier result formats. Reading never modifies a file.

Formats only add columns. A column that was not recorded is null, and a varied key that has the
name of a new column moves to `vary.KEY`. The partitioned tables need no code here, because they
are read with the current schema.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from des.results import schemas
from des.results.commit_log import CommitLog

# Columns that format 1 lacks, but whose value is known for all of its runs.
_FORMAT_1_VALUES = {"asked": True, "searched": False, "untuned_rate": False}


def format_manifest_versions(manifest: Mapping[str, Any]) -> str | None:
    """Return the `versions` column for runs of format 1, which stored versions in `manifest`."""
    versions = manifest.get("versions") or {}
    return ", ".join(f"{package} {version}" for package, version in versions.items()) or None


def get_stored_varied_columns(log: CommitLog, manifest: Mapping[str, Any]) -> dict[str, str]:
    """Return the column of each varied key in the `runs` table that was stored with `log`."""
    if log.varied_columns is not None:
        return log.varied_columns
    return {key: key for key in manifest.get("varied", ()) if key != "algorithm"}


def migrate_runs(
    runs: pa.Table, stored_columns: Mapping[str, str], varied_columns: Mapping[str, str]
) -> pa.Table:
    """Return the stored table `runs` with the columns of the current format.

    Args:
        runs: The table as it is stored.
        stored_columns: The column of each varied key in `runs`.
        varied_columns: The column of each varied key in the result.
    """
    new_names = {column: varied_columns.get(key, column) for key, column in stored_columns.items()}
    runs = runs.rename_columns([new_names.get(column, column) for column in runs.column_names])
    for column, column_type in schemas.RUN_RESULT_COLUMNS.items():
        if column not in runs.column_names:
            value = pa.scalar(_FORMAT_1_VALUES.get(column), column_type)
            runs = runs.append_column(column, pa.repeat(value, len(runs)))
    return runs
