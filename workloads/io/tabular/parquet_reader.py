"""The reader of Parquet tables. Nested values become the columns that they would be in JSON."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from workloads.common.errors import InputError, get_first_line
from workloads.io import files, limits
from workloads.io.name_matching import normalize_name
from workloads.io.tabular.parquet_parts import ParquetPart, list_parts
from workloads.io.tabular.raw_table import RawTable, ReadOptions

_PANDAS_INDEX_MARKER = "__index_level_"  # in the column names of an unnamed pandas index


class _Column(NamedTuple):
    """A column, or an item or field of one.

    Attributes:
        name: The dotted name.
        values: One value for each row of the table.
        is_present: The mask of the rows that have this item or field, even if it is null.
    """

    name: str
    values: pa.ChunkedArray
    is_present: np.ndarray


def read_parquet(path: Path, options: ReadOptions) -> RawTable:
    """Read `path`, which is a Parquet file or a directory of parts."""
    table = _read_parts(list_parts(path), path)
    flattener = _Flattener(path, options, len(table))
    all_rows = np.ones(len(table), bool)
    for name, values in zip(table.column_names, table.columns, strict=True):
        flattener.add_column(_Column(name, values, all_rows))
    names, columns = flattener.get_columns()
    return RawTable(path, names, columns, pd.RangeIndex(len(table), name="row") + 1)


def _read_parts(parts: list[ParquetPart], path: Path) -> pa.Table:
    """Concatenate `parts`. A column that a part lacks is null in its rows."""
    part_files = []
    for part in parts:
        with _wrap_parquet_errors(part.path):
            part_files.append(pq.ParquetFile(pa.BufferReader(files.read_bytes(part.path))))
    _check_size(part_files, path)
    tables = list(map(_read_part, parts, part_files, strict=True))
    if len(tables) == 1:
        return tables[0]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"{path}: the parts have incompatible columns ({get_first_line(error)}); "
            "write them with one schema",
            code="schema_mismatch",
        ) from None


@contextmanager
def _wrap_parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path}: not a valid Parquet file ({str(error).strip()[:200]}); copy it again",
            code="invalid_parquet",
        ) from error


def _check_size(part_files: list[pq.ParquetFile], path: Path) -> None:
    """Enforce the size limits from the metadata, before any data is decoded."""
    row_groups = [
        file.metadata.row_group(i) for file in part_files for i in range(file.num_row_groups)
    ]
    row_count = sum(group.num_rows for group in row_groups)
    column_names = {name for file in part_files for name in file.schema.names}
    limits.check_table_size(path, row_count, len(column_names))
    byte_count = sum(group.total_byte_size for group in row_groups)
    limits.check_limit(path, byte_count, limits.MAX_BYTES, "bytes once decompressed")
    # This counts the items of lists, which run-length encoding can store in a few bytes.
    value_count = sum(
        group.column(i).num_values for group in row_groups for i in range(group.num_columns)
    )
    limits.check_limit(path, value_count, limits.MAX_CELLS, "cells")


def _read_part(part: ParquetPart, file: pq.ParquetFile) -> pa.Table:
    """Return the columns of `file` without a pandas index, and then those of its directories."""
    with _wrap_parquet_errors(part.path):
        table = file.read()
        table.validate(full=True)
        indices = [
            i for i, name in enumerate(table.column_names) if _PANDAS_INDEX_MARKER not in name
        ]
    names = [table.field(i).name for i in indices]
    columns = [_normalize_type(table[i]) for i in indices]
    for name, value in part.partition_values.items():
        if name not in names:
            names.append(name)
            columns.append(pa.repeat(pa.scalar(value, pa.large_string()), len(table)))
    return pa.table(columns, names)


def _normalize_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `column` to the type that the CSV reader would give its values."""
    if isinstance(column.type, pa.BaseExtensionType) and column.type.storage_type.num_fields:
        column = column.cast(column.type.storage_type)  # such as a tensor
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type) or pa.types.is_float16(column.type):
        return column.cast(pa.float64())
    is_string = column.type in (pa.string(), pa.string_view())
    return column.cast(pa.large_string()) if is_string else column


class _Flattener:
    """Splits lists, structs and maps into columns with dotted names, such as `x.0` and `a.b`."""

    def __init__(self, path: Path, options: ReadOptions, row_count: int) -> None:
        self._path = path
        self._row_count = row_count
        self._flattens_lists = options.flattens_lists
        self._required_names = set(map(normalize_name, options.required_columns))
        self._ignored_names = set(map(normalize_name, options.ignored))
        self._columns: list[tuple[int, str, pa.ChunkedArray]] = []  # with their first rows

    def get_columns(self) -> tuple[list[str], list[pa.ChunkedArray]]:
        """Return the names and the values, in the order in which the rows first have them."""
        columns = sorted(self._columns, key=lambda column: column[0])
        return [name for _, name, _ in columns], [values for _, _, values in columns]

    def add_column(self, column: _Column, depth: int = 0) -> None:
        """Add `column` if it is a scalar or is required by name, and otherwise its children."""
        if not column.is_present.any():
            return
        limits.check_limit(self._path, depth, limits.MAX_NESTING_DEPTH, "levels of nesting")
        values = _normalize_type(column.values)
        name = normalize_name(column.name)
        is_list = not (pa.types.is_struct(values.type) or pa.types.is_map(values.type))
        if not pa.types.is_nested(values.type) or name in self._ignored_names:
            self._add_leaf(column.name, values, column.is_present)
        elif name in self._required_names:
            strings = [None if value is None else str(value) for value in values.to_pylist()]
            self._add_leaf(
                column.name, pa.chunked_array([strings], pa.large_string()), column.is_present
            )
        elif is_list and not self._flattens_lists:
            self._add_leaf(column.name, values, column.is_present)
        else:
            is_valid = values.is_valid().to_numpy()
            is_null = column.is_present & ~is_valid
            if is_null.any():  # as `"x": null` does in JSON, this gives a column without values
                self._add_leaf(column.name, pa.chunked_array([pa.nulls(len(values))]), is_null)
            for child in self._iter_children(_Column(column.name, values, is_valid)):
                self.add_column(child, depth + 1)

    def _add_leaf(self, name: str, values: pa.ChunkedArray, is_present: np.ndarray) -> None:
        self._check_capacity(1)
        if pa.types.is_null(values.type):
            values = values.cast(pa.large_string())
        self._columns.append((int(is_present.argmax()), name, values))

    def _check_capacity(self, new_column_count: int) -> None:
        limits.check_table_size(self._path, self._row_count, len(self._columns) + new_column_count)

    def _iter_children(self, parent: _Column) -> Iterator[_Column]:
        """Yield the fields of a struct, the values of a map by key, or the items of a list."""
        values = parent.values
        if pa.types.is_struct(values.type):
            for field, child in zip(values.type, values.flatten(), strict=True):
                yield _Column(f"{parent.name}.{field.name}", child, parent.is_present)
            return
        if pa.types.is_map(values.type):
            entry_type = pa.struct([values.type.key_field, values.type.item_field])
            entries = pc.list_flatten(values.cast(pa.list_(entry_type)))
            keys = entries.flatten()[0].unique()
            self._check_capacity(len(keys))
            for key in keys:
                child = pc.map_lookup(values, key, "last")
                has_key = pc.map_lookup(values, key, "all").is_valid().to_numpy()
                yield _Column(f"{parent.name}.{key}", child, has_key)
            return
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        self._check_capacity(int(lengths.max()))
        items = pc.list_flatten(values).combine_chunks()
        starts = lengths.cumsum() - lengths
        for index in range(lengths.max()):
            has_item = lengths > index
            child = items.take(pa.array(starts + index, mask=~has_item))
            yield _Column(f"{parent.name}.{index}", pa.chunked_array([child]), has_item)
