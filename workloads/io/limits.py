"""Size limits on input data. docs/data.md lists them."""

from workloads.common.errors import InputError

MAX_BYTES = 2**31  # per file, before and after decompression
MAX_FILES = 100_000  # per directory of text files or Parquet parts
MAX_ROWS = 50_000_000
MAX_COLUMNS = 100_000  # per table
MAX_CELLS = 2**29  # per table, before and after encoding
MAX_FEATURES = 50_000_000
MAX_CLASSES = 10_000
MAX_CATEGORIES = 1_000  # per text column that is not listed under `categorical`
MAX_NESTING_DEPTH = 100  # in JSON and Parquet


def check_limit(location: object, count: int, limit: int, unit: str) -> None:
    """Raise an `InputError` about `location` if `count` exceeds `limit`, both in `unit`."""
    if count > limit:
        raise InputError(
            f"{location}: more than the limit of {limit:,} {unit}; use a subset of the data",
            code="limit_exceeded",
        )


def check_table_size(location: object, row_count: int, column_count: int) -> None:
    """Raise an `InputError` about `location` if a table has too many rows, columns or cells."""
    check_limit(location, row_count, MAX_ROWS, "rows")
    check_limit(location, column_count, MAX_COLUMNS, "columns")
    check_limit(location, row_count * column_count, MAX_CELLS, "cells")
