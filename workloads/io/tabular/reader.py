"""`read_table`, which selects a reader by file suffix and returns a typed DataFrame."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from workloads.common.errors import InputError
from workloads.io import files
from workloads.io.name_matching import find_column_indices, normalize_name, quote_value
from workloads.io.tabular.csv_reader import read_csv
from workloads.io.tabular.json_reader import read_json
from workloads.io.tabular.parquet_parts import PARQUET_SUFFIXES, list_parts
from workloads.io.tabular.parquet_reader import read_parquet
from workloads.io.tabular.raw_table import RawTable, ReadOptions
from workloads.io.tabular.type_inference import format_row_location, infer_column_types

# A file with any other suffix is read as CSV.
_READERS_BY_SUFFIX = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    **dict.fromkeys(PARQUET_SUFFIXES, read_parquet),
}
_TOTALS_LABELS = ("total", "totals", "grand total", "sum")
_TOTALS_TOLERANCE = 0.005  # relative; a spreadsheet exports rounded totals


def read_table(path: Path | str, **options: Any) -> pd.DataFrame:
    """Read the CSV, Parquet or JSON table in `path`, which may be compressed.

    Args:
        path: The file, or a directory of Parquet parts.
        **options: The fields of `ReadOptions`.

    Returns:
        The table, indexed by 1-based line number (CSV) or row number (Parquet and JSON).

    Raises:
        MissingColumnError: If a column in `columns` or `text` does not exist.
        InputError: If the file is unreadable, malformed, ambiguous or over a limit.
    """
    path = Path(path)
    read_options = ReadOptions(**options)
    if read_options.decimal not in (None, ".", ","):
        raise InputError(
            f'{path}: `decimal` must be "." or ",", not {read_options.decimal!r}',
            code="invalid_value",
        )
    with files.wrap_read_errors(path, allows_directory=True):
        reader = _select_reader(path)
        raw_table = _rename_columns(reader(path, read_options), read_options.required_columns)
    # Arrow's pool retains freed memory, which NumPy cannot reuse. Releasing it lowers the peak.
    pa.default_memory_pool().release_unused()
    table = infer_column_types(raw_table, read_options)
    del raw_table
    pa.default_memory_pool().release_unused()
    if reader is read_csv:
        _reject_repeated_header(table, path)
        _reject_totals_row(table, path)
    return table


def _select_reader(path: Path) -> Callable[[Path, ReadOptions], RawTable]:
    if path.is_dir():
        return read_parquet
    return _READERS_BY_SUFFIX.get(files.get_format_suffix(path), read_csv)


def list_table_files(path: Path) -> list[Path]:
    """Return the files that `read_table` reads for `path`."""
    return [part.path for part in list_parts(path)]


def hash_tables(paths: list[Path]) -> str:
    """Return the checksum of the tables in `paths`. The names of their files do not affect it."""
    parts_by_table = [list_parts(path) for path in paths]
    checksum = files.hash_files(*(part.path for parts in parts_by_table for part in parts))
    if not any(path.is_dir() for path in paths):
        return checksum
    layout = [[part.partition_values for part in parts] for parts in parts_by_table]
    return hashlib.sha256(json.dumps([checksum, layout]).encode()).hexdigest()


def _rename_columns(table: RawTable, requested_names: list[str]) -> RawTable:
    """Return `table` with the columns that match `requested_names` renamed to that spelling."""
    indices = find_column_indices(requested_names, table.names, table.path)
    new_names: dict[int, str] = {}
    for index, name in zip(indices, requested_names, strict=True):
        if new_names.setdefault(index, name) != name:
            raise InputError(
                f"{table.path}: {new_names[index]!r} and {name!r} match the same column; "
                "use one name",
                code="duplicate_column",
            )
    return replace(table, names=[new_names.get(i, name) for i, name in enumerate(table.names)])


def _reject_repeated_header(table: pd.DataFrame, path: Path) -> None:
    """Raise an `InputError` if a row of a table of text repeats the header, as in joined files."""
    if table.shape[1] == 1 or not all(map(pd.api.types.is_string_dtype, table.dtypes)):
        return
    rows = table
    for name in table:
        rows = rows[rows[name].str.lower() == name.lower()]
        if rows.empty:
            return
    if not all(map(str.isdigit, table.columns)):  # those are indices, and no header
        raise InputError(
            f"{format_row_location(path, rows.index, 0)}: repeats the header; remove that row",
            code="repeated_header",
        )


def _reject_totals_row(table: pd.DataFrame, path: Path) -> None:
    """Raise an `InputError` if the last row is labelled as a total and summarizes the others.

    It summarizes them if each of its numbers is its column's sum or mean, and one is a sum.
    """
    labels = [
        value
        for value in table.iloc[-1]
        if isinstance(value, str) and normalize_name(value).rstrip(":") in _TOTALS_LABELS
    ]
    if not labels or len(table) == 1:
        return
    numbers = table.select_dtypes("number")
    numbers = numbers.loc[:, numbers.iloc[-1].notna()]
    other_rows = numbers.iloc[:-1]
    last_row = numbers.iloc[-1]
    is_sum = np.isclose(last_row, other_rows.sum(), rtol=_TOTALS_TOLERANCE)
    is_mean = np.isclose(last_row, other_rows.mean(), rtol=_TOTALS_TOLERANCE)
    if is_sum.any() and (is_sum | is_mean).all():
        location = format_row_location(path, table.index, -1)
        raise InputError(
            f"{location}: {quote_value(labels[0])} marks a row of totals; remove that row",
            code="totals_row",
        )
