"""The reader of tabular datasets, which validates a table and separates its labels and sites."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api import types

from workloads.common.errors import InputError, MissingColumnError
from workloads.data.base import LoadOptions, TableOptions
from workloads.data.dataset import Dataset, DataSplit
from workloads.data.placeholder_labels import make_hidden_labels_error
from workloads.io.name_matching import (
    find_column_indices,
    format_name,
    normalize_spellings,
    quote_value,
)
from workloads.io.tabular.raw_table import SPREADSHEET_ERROR_PATTERN
from workloads.io.tabular.reader import hash_tables, read_table
from workloads.io.tabular.type_inference import REVISED_ATTRIBUTE, format_row_location

_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MIN_ROWS_FOR_INDEX_CHECK = 16  # fewer values may be consecutive by chance
_MAX_INDEX_RANGE_PER_ROW = 1.5  # an index has gaps where rows were removed
_MIN_DISTINCT_ID_FRACTION = 0.9
_ID_NAME_PATTERN = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z]I[dD]")  # id, user_id, PassengerId


def read_table_dataset(source: TableOptions, options: LoadOptions) -> Dataset:
    """Read `source`. `columns` of the result has the unencoded features, and `x` indexes them."""
    train_table = _read_validated_table(source.path, source, options)
    _validate_labels(train_table[source.label], source.path, options)
    paths = [source.path]
    is_revised = train_table.attrs[REVISED_ATTRIBUTE]
    if source.test_path:
        paths.append(source.test_path)
        test_table = _read_test_table(source.test_path, source, options, train_table[source.label])
        is_revised |= test_table.attrs[REVISED_ATTRIBUTE]
        columns = _concat_tables(train_table, test_table, source, options.site_column)
    else:
        columns = dict(train_table.items())
    non_feature_names = _get_label_and_site_names(source, options)
    _reject_row_index_columns(
        train_table, [*non_feature_names, *source.keep, *source.categorical], source.path
    )

    y = _to_label_array(columns[source.label])
    sites = None if options.site_column is None else _to_label_array(columns[options.site_column])
    feature_columns = {
        name: column.astype("category") if name in source.categorical else column
        for name, column in columns.items()
        if name not in non_feature_names
    }
    if not feature_columns:
        raise InputError(
            f"{source.path}: no feature column remains; check `drop`", code="no_features"
        )

    row_indices = np.arange(len(y), dtype=np.int32)

    def select_rows(rows: slice) -> DataSplit:
        return DataSplit(row_indices[rows], y[rows], None if sites is None else sites[rows])

    train = select_rows(slice(len(train_table)))
    test = select_rows(slice(len(train_table), None)) if source.test_path else None
    checksum = hash_tables(paths)
    if source.header is False and _has_title_like_first_row(train_table):
        # Release 0.1.0 skips this row as a title. The suffix keeps its run ids distinct from these.
        checksum += "+"
    if is_revised:
        checksum += "#"  # likewise for release 0.2.0
    return Dataset(train, test, checksum, columns=feature_columns)


def _get_label_and_site_names(source: TableOptions, options: LoadOptions) -> list[str]:
    return [source.label] if options.site_column is None else [source.label, options.site_column]


def _has_title_like_first_row(table: pd.DataFrame) -> bool:
    """Return whether the first row has only strings, in one column or in under half of them."""
    values = table.iloc[0].dropna()
    is_sparse = len(values) == 1 or 2 * len(values) < table.shape[1]
    return is_sparse and all(isinstance(value, str) for value in values)


def _read_validated_table(path: Path, source: TableOptions, options: LoadOptions) -> pd.DataFrame:
    """Read `path` without the columns in `drop`, and validate its values and sites."""
    label, *site = label_and_site = _get_label_and_site_names(source, options)
    dropped_names = [name for name in source.drop if name not in label_and_site]
    try:
        table = read_table(
            path,
            columns=[label, *source.keep],
            text=[*(name for name in site if name != label), *source.categorical],
            ignored=dropped_names,
            check_all=True,
            missing=source.missing,
            not_missing=source.not_missing,
            exact_text=source.exact_text,
            header=source.header,
            delimiter=source.delimiter,
            decimal=source.decimal,
            rows=source.rows,
        )
    except InputError as error:
        if error.code != "non_numeric_value":
            raise
        raise InputError(
            f"{error}. If the column is not numeric, list it under `categorical` or `drop`",
            code=error.code,
        ) from None
    table = table.drop(columns=dropped_names)
    for _, column in table.items():
        _validate_column(column, path)
    if options.site_column is not None:
        _reject_missing_values(table[options.site_column], "site", path)
    return table


def _validate_labels(labels: pd.Series, path: Path, options: LoadOptions) -> None:
    _reject_missing_values(labels, "label", path)
    if options.needs_numeric_label and _has_text(labels):
        raise InputError(
            f"{format_row_location(path, labels.index, 0)}: the label "
            f"{quote_value(labels.iloc[0])} is text, but regression needs numbers; "
            "use the `softmax` workload, or set `positive`",
            code="non_numeric_label",
        )


def _has_text(labels: pd.Series) -> bool:
    return bool(_to_label_array(labels).dtype == object)


def _read_test_table(
    path: Path, source: TableOptions, options: LoadOptions, train_labels: pd.Series
) -> pd.DataFrame:
    """Read the test rows in `path`, which need labels of the same type as `train_labels`."""
    try:
        table = _read_validated_table(path, source, options)
    except MissingColumnError as error:
        if error.column != source.label:
            raise
        raise make_hidden_labels_error(path, f"no label column {source.label!r}") from None
    labels = table[source.label]
    if labels.isna().all():
        raise make_hidden_labels_error(path, f"every label in {source.label!r} is missing")
    _reject_missing_values(labels, "label", path)
    if source.label not in source.categorical and _has_text(labels) != _has_text(train_labels):
        raise make_hidden_labels_error(
            path,
            f"its labels, such as {quote_value(labels.iloc[0])}, are of another type than the "
            f"training labels, such as {quote_value(train_labels.iloc[0])}",
        )
    return table


def _concat_tables(
    train: pd.DataFrame, test: pd.DataFrame, source: TableOptions, site_column: str | None
) -> dict[str, pd.Series]:
    """Return each column of `train` followed by its rows in `test`, spelled as in `train`."""
    path = source.test_path
    columns = {}
    for name, index in zip(train, find_column_indices(train, list(test), path), strict=True):
        column = pd.concat([train[name], test.iloc[:, index]], ignore_index=True)
        if column.dtype == object:
            column = column.convert_dtypes()
        if column.dtype == object and name in (*source.categorical, site_column):
            column = column.map(format_name, na_action="ignore").astype(str)
        if column.dtype == object:
            raise InputError(
                f"{path}: {name!r} holds numbers in one file and text in the other; "
                "correct it, or list it under `categorical`",
                code="split_mismatch",
            )
        if types.is_string_dtype(column.dropna()) and not source.exact_text:
            counts = train[name].value_counts().reindex(column.dropna().unique(), fill_value=0)
            values = list(counts.index)
            spellings = normalize_spellings(values, counts.to_numpy(), f"{path}: in {name!r}")
            column = column.map(dict(zip(values, spellings, strict=True)))
        columns[name] = column
    return columns


def _reject_row_index_columns(table: pd.DataFrame, exempt_names: list[str], path: Path) -> None:
    """Reject a column that numbers the rows, which leaks the label if rows are sorted by it."""
    if len(table) < _MIN_ROWS_FOR_INDEX_CHECK:
        return
    for name, column in table.items():
        if name not in exempt_names and column.dtype.kind in "iuf" and _is_row_index(column):
            raise InputError(
                f"{path}: column {name!r} is a row index or an id, which can leak the label; "
                "list it under `drop`, or under `keep` if it is a feature",
                code="row_index_column",
            )


def _is_row_index(column: pd.Series) -> bool:
    """Return whether `column` counts up with few gaps, in any order, or is a numeric id by name."""
    if _ID_NAME_PATTERN.fullmatch(str(column.name)):
        integer_count = column[column % 1 == 0].nunique()
        return bool(integer_count >= _MIN_DISTINCT_ID_FRACTION * len(column))
    # The range is compared first, to avoid sorting most columns.
    value_range = column.max() - column.min()
    if not len(column) - 1 <= value_range < _MAX_INDEX_RANGE_PER_ROW * len(column):
        return False
    steps = np.diff(np.sort(column))
    return bool(((steps >= 1) & (steps % 1 == 0)).all())


def _validate_column(column: pd.Series, path: Path) -> None:
    """Require numbers within the range of float32, booleans, or text without spreadsheet errors."""
    if types.is_numeric_dtype(column) or types.is_bool_dtype(column):
        is_too_large = np.abs(column.to_numpy(float, na_value=np.nan)) > _MAX_FLOAT32
        problem = "is infinite or too large for float32"
        _reject_values(column, is_too_large, path, problem, code="non_finite_value")
    elif types.infer_dtype(column.dropna()) in ("string", "empty"):
        values = column.dropna().unique().tolist()
        is_error = column.isin(list(filter(SPREADSHEET_ERROR_PATTERN.fullmatch, values))).to_numpy()
        _reject_values(column, is_error, path, "is a spreadsheet error", code="spreadsheet_error")
    else:
        raise InputError(
            f"{path}: column {column.name!r} holds neither numbers nor text; list it under `drop`",
            code="unsupported_column_type",
        )


def _reject_values(
    column: pd.Series, is_invalid: np.ndarray, path: Path, problem: str, *, code: str
) -> None:
    """Raise an `InputError` for the first row in the mask `is_invalid`, if there is one."""
    if is_invalid.any():
        position = int(is_invalid.argmax())
        location = format_row_location(path, column.index, position)
        raise InputError(
            f"{location}: in {column.name!r}, {quote_value(column.iloc[position])} {problem}; "
            "correct it, or list it under `missing`",
            code=code,
        )


def _reject_missing_values(column: pd.Series, role: str, path: Path) -> None:
    is_missing = column.isna()
    if is_missing.any():
        location = format_row_location(path, column.index, int(is_missing.argmax()))
        raise InputError(
            f"{location}: the {role} {column.name!r} is empty or a missing value such as NA "
            f"({is_missing.sum():,} of {len(column):,} rows); fill it in or remove the row, or if "
            "it is a name, list it as in `not_missing: [NA]`",
            code="missing_value",
        )


def _to_label_array(column: pd.Series) -> np.ndarray:
    """Convert labels or sites to an array. Strings become numbers if all are distinct numbers."""
    if types.is_bool_dtype(column):
        return np.asarray(column.to_numpy(bool))
    if types.is_numeric_dtype(column):
        return np.asarray(column.to_numpy())
    codes, distinct = column.factorize()
    numbers = pd.to_numeric(distinct, errors="coerce").to_numpy()
    are_distinct_numbers = np.isfinite(numbers).all() and len(set(numbers)) == len(numbers)
    values = numbers if are_distinct_numbers else distinct.to_numpy(object)
    return np.asarray(values[codes])
