"""The input and the output of each format's reader: `ReadOptions` and `RawTable`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from workloads.common.errors import InputError

DEFAULT_MISSING_VALUES = ("", "na", "n/a", "#n/a", "<na>", "nan", "null")
SPREADSHEET_ERROR_PATTERN = re.compile(r"#[A-Z/0]+[!?]")  # such as #DIV/0! or #NAME?
_LIST_INDEX_PATTERN = re.compile(r"\.\d+(\.|$)")  # in a dotted name, such as `x.0`

type RawColumn = np.ndarray | pa.ChunkedArray


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read_table`. Those left at None are detected from the file.

    Attributes:
        columns: Columns that must exist. They are returned under the spelling given here. If any
            are given, a non-numeric value among numbers is an error only in these, and makes
            another column text.
        text: Like `columns`, but they are never converted to numbers or booleans.
        ignored: Like `text`, but the caller discards them, so their values are never an error.
        durations: Those of `columns` that are returned as text, without an error, if only some of
            their values are numbers. The others may be durations, such as "1.5s".
        check_all: Validate every column as if it were in `columns`.
        missing: Values that mean "missing", in addition to `DEFAULT_MISSING_VALUES`.
        not_missing: Those of `DEFAULT_MISSING_VALUES` that are ordinary values in a text column.
        exact_text: Do not merge strings that differ only in case, spacing or a final period.
        header: Whether a CSV file has a header row.
        delimiter: A CSV file's field delimiter.
        decimal: The decimal mark, "." or ",".
        rows: The dotted key of the rows in a JSON object.
    """

    columns: Sequence[str] = ()
    text: Sequence[str] = ()
    ignored: Sequence[str] = ()
    durations: Sequence[str] = ()
    check_all: bool = False
    missing: Sequence[str] = ()
    not_missing: Sequence[str] = ()
    exact_text: bool = False
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    rows: str | None = None

    @property
    def required_columns(self) -> list[str]:
        """The names in `columns`, `text` and `ignored`, without duplicates."""
        return list(dict.fromkeys([*self.columns, *self.text_columns]))

    @property
    def text_columns(self) -> list[str]:
        """The names of the columns that are never converted to numbers or booleans."""
        return [*self.text, *self.ignored]

    @property
    def missing_values(self) -> list[str]:
        """All values that mean "missing", in lowercase."""
        return [*DEFAULT_MISSING_VALUES, *(str(value).strip().lower() for value in self.missing)]

    @property
    def text_missing_values(self) -> list[str]:
        """The `missing_values` that also mean "missing" in a text column."""
        names = {str(value).strip().lower() for value in self.not_missing}
        return [value for value in self.missing_values if not value or value not in names]

    @property
    def flattens_lists(self) -> bool:
        """Whether the caller may need a list's items as columns. A list can have very many."""
        names = self.required_columns
        return self.check_all or not names or any(map(_LIST_INDEX_PATTERN.search, names))


@dataclass(frozen=True)
class RawTable:
    """A non-empty table with unique column names, before type inference on its string columns."""

    path: Path
    names: list[str]
    columns: list[RawColumn]
    index: pd.Index  # each row's 1-based position in the file; named "line" or "row"
    delimiter: str | None = None
    units: dict[int, str] = field(default_factory=dict)  # by column index
    skips_row_like_lines: bool = False  # comments or units were skipped that are not titles

    def __post_init__(self) -> None:
        if not len(self.index) or not self.names:
            raise make_empty_table_error(self.path)
        name, count = Counter(self.names).most_common(1)[0]
        if count > 1:
            raise InputError(
                f"{self.path}: {count} columns are named {name!r}; rename all but one",
                code="duplicate_column",
            )


def make_empty_table_error(path: Path) -> InputError:
    return InputError(
        f"{path}: no rows of data; check that the export finished", code="empty_table"
    )
