"""The base class of data sources, and the option classes that their readers take."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from workloads.common.config_base import ONE_OR_MORE, BaseConfig, CoercedStr, ResolvedPath
from workloads.common.errors import InputError
from workloads.data.dataset import Dataset

NameList = Annotated[tuple[CoercedStr, ...], ONE_OR_MORE]


@dataclass(frozen=True)
class LoadOptions:
    """What a workload requires of a data source.

    Attributes:
        site_column: The column that names each row's site, if the partition needs one.
        needs_numeric_label: Whether the label is a regression target.
        allows_any_shape: Whether inputs and targets may have any shape, as for a PyTorch module.
    """

    site_column: str | None
    needs_numeric_label: bool
    allows_any_shape: bool = False


class DataSource(BaseConfig):
    """The config of a source of training examples.

    A subclass implements `_read_files`, or overrides `read_dataset` if it supports sites.
    """

    kind: str
    """The kind of data."""
    positive: NameList = ()
    """The labels that count as 1. All others count as 0."""
    check_test_labels: bool = True
    """Refuse test labels that look like placeholders, such as one label for all test rows."""

    def read_dataset(self, options: LoadOptions) -> Dataset:
        """Read the rows, leaving labels, sites and table columns unencoded."""
        if options.site_column is not None:
            raise InputError(
                f"{self.kind} data has no column {options.site_column!r}; "
                "`by_column` needs `table`, `npz` or `text` data, so choose another partition",
                code="unsupported_partition",
                key="workload.partition",
            )
        return self._read_files()

    def _read_files(self) -> Dataset:
        raise NotImplementedError

    @property
    def display_name(self) -> str:
        """The name of this source in error messages: its `path`, or else its `kind`."""
        return str(getattr(self, "path", None) or self.kind)


class TableOptions(DataSource):
    """The fields of `TableSource`, in a module that the table reader can import without a cycle."""

    kind: Literal["table"] = "table"
    """The kind of data."""
    path: ResolvedPath
    """The file, or a directory of Parquet parts."""
    test_path: ResolvedPath | None = None
    """A file of test rows with the same columns. Without it, some rows are held out."""
    label: CoercedStr
    """The column to predict. Without a header, columns are named 0, 1, 2 and so on."""
    drop: NameList = ()
    """Columns to exclude, such as an id."""
    keep: NameList = ()
    """Columns to use as features although they look like a row index or an id."""
    rows: CoercedStr | None = None
    """The dotted key of the rows in a JSON object, if there are several candidates."""
    missing: NameList = ()
    """Values that mean "missing", in addition to empty fields, NA, N/A, NaN and null."""
    not_missing: NameList = ()
    """Values such as NA that are names in a text column, not missing values."""
    categorical: NameList = ()
    """Columns to encode as categories, even if they are numeric or have many distinct values."""
    exact_text: bool = False
    """Do not merge text values that differ only in letter case, spacing or a final period."""
    header: bool | None = None
    """Whether a CSV file has a row of column names. By default it is detected."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The character between a CSV file's fields. By default it is detected."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file in which a number such as 1,234 is ambiguous."""
