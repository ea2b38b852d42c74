"""The reader of JSON files: an array of rows, JSON Lines, or rows nested in an object."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa

from workloads.common.errors import InputError
from workloads.io import files, limits
from workloads.io.name_matching import find_name_indices, format_name_list, normalize_name
from workloads.io.tabular.raw_table import RawTable, ReadOptions

_DOCUMENT_START_PATTERN = re.compile(r"(?:\s+|(?:#|//).*)*+(?=\S)")  # skips comments


def read_json(path: Path, options: ReadOptions) -> RawTable:
    """Read the JSON file `path`. Nested values become columns with dotted names."""
    text = files.read_text(path)
    required_names = set(map(normalize_name, options.required_columns))
    try:
        rows = _select_rows(_parse_documents(text), options.rows, required_names)
        sparse_columns = _collect_columns(rows, required_names, options.flattens_lists)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, character {error.colno}: not valid JSON "
            f"({error.msg.removesuffix(' at')}); correct it, or check that it is not truncated",
            code="invalid_json",
        ) from None
    except RecursionError:
        raise InputError(
            f"{path}: nested deeper than the limit of {limits.MAX_NESTING_DEPTH} levels",
            code="limit_exceeded",
        ) from None
    except InputError as error:
        raise error.with_prefix(str(path)) from None
    except ValueError as error:  # such as an integer with too many digits
        raise InputError(f"{path}: {error}", code="invalid_json") from None
    columns = [
        _build_column(list(map(values.get, range(len(rows))))) for values in sparse_columns.values()
    ]
    return RawTable(path, list(sparse_columns), columns, pd.RangeIndex(len(rows), name="row") + 1)


def _parse_documents(text: str) -> object:
    """Return the JSON document in `text`, or a list of them if there is not exactly one."""
    decoder = json.JSONDecoder(object_pairs_hook=_build_object)
    documents = []
    position = 0
    while match := _DOCUMENT_START_PATTERN.match(text, position):
        document, position = decoder.raw_decode(text, match.end())
        documents.append(document)
    return documents[0] if len(documents) == 1 else documents


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Return `pairs` as a dict, rejecting a duplicate key, which `json` would overwrite."""
    record = dict(pairs)
    if len(record) < len(pairs):
        duplicate, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise InputError(
            f"a record has the key {duplicate!r} twice; keep one", code="duplicate_key"
        )
    return record


def _select_rows(document: object, rows_key: str | None, required_names: set[str]) -> list[object]:
    """Return the rows at `rows_key`, or else the only candidate that has `required_names`."""
    if not isinstance(document, dict) and not rows_key:
        return document if isinstance(document, list) else [document]
    if isinstance(document, dict) and isinstance(document.get("user_data"), dict):
        return _build_leaf_rows(document["user_data"])

    candidates: dict[str, list[object]] = defaultdict(list)
    for prefix, rows in _iter_row_candidates(document, ""):
        candidates[prefix.removesuffix(".") or "."] += rows
    for key, rows in candidates.items():
        name = _find_required_key(key, required_names)
        if name and not any(isinstance(row, dict | list) for row in rows):
            candidates[key] = [{name: row} for row in rows]
    keys = list(candidates)
    if rows_key:
        (index,) = find_name_indices([rows_key], keys, "`rows`: no list")
        return candidates[keys[index]]
    matching_keys = [key for key in keys if _has_columns(candidates[key], required_names)] or keys
    if len(matching_keys) > 1:
        raise InputError(
            f"the rows could be {format_name_list(matching_keys)}; select one with `rows`",
            code="ambiguous_rows",
        )
    return candidates[matching_keys[0]] if matching_keys else [document]


def _find_required_key(dotted_key: str, required_names: set[str]) -> str | None:
    """Return `dotted_key` or its last part if that is required, to name a list of scalars."""
    names = (dotted_key, dotted_key.rpartition(".")[2])
    return next((name for name in names if normalize_name(name) in required_names), None)


def _build_leaf_rows(user_data: dict[str, object]) -> list[object]:
    """Return the rows of a file in the LEAF benchmark's format, with the column `users`."""
    rows: list[object] = []
    for user, columns in user_data.items():
        if not (isinstance(columns, dict) and _is_column_collection(columns.values())):
            raise InputError(
                f"user {user!r} in `user_data` needs lists of equal length, such as x and y",
                code="length_mismatch",
            )
        rows += [{"users": user} | row for row in _transpose_columns(columns)]
    return rows


def _has_columns(rows: list[object], names: set[str]) -> bool:
    """Return whether at least one of `rows` has all of the normalized `names`."""
    return any(
        names <= {normalize_name(name) for name, _ in _flatten_row(row, "", names, True)}
        for row in rows
    )


def _iter_row_candidates(value: object, prefix: str) -> Iterator[tuple[str, Iterable[object]]]:
    """Yield the dotted prefix and the rows of each part of `value` that could be a table.

    These are lists, objects of objects with common keys, and objects of equal-length lists.
    """
    if isinstance(value, list):
        yield prefix, value
        for item in value:
            if isinstance(item, dict):
                for name, child in item.items():
                    if _is_record_list(child):
                        yield from _iter_row_candidates(child, f"{prefix}{name}.")
    elif isinstance(value, dict) and value:
        children = list(value.values())
        if _is_record_collection(children):
            yield prefix, [{"key": name} | record for name, record in value.items()]
        elif _is_column_collection(children) and not any(map(_is_record_list, children)):
            yield prefix, _transpose_columns(value)
        else:
            for name, child in value.items():
                yield from _iter_row_candidates(child, f"{prefix}{name}.")


def _is_record_list(value: object) -> bool:
    """Return whether `value` is a list whose first item is an object."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_record_collection(values: list[object]) -> bool:
    """Return whether `values` are two or more objects that each share a key with the first."""
    first = values[0]
    return (
        len(values) > 1
        and isinstance(first, dict)
        and all(isinstance(value, dict) and value.keys() & first.keys() for value in values)
    )


def _is_column_collection(values: Collection[object]) -> bool:
    lengths = [len(value) for value in values if isinstance(value, list)]
    return len(lengths) == len(values) and len(set(lengths)) == 1


def _transpose_columns(columns: dict[str, list[object]]) -> list[dict[str, object]]:
    """Convert a dict of equal-length lists to a list of dicts."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _collect_columns(
    rows: list[object], required_names: set[str], flatten_lists: bool
) -> dict[str, dict[int, object]]:
    """Return each column's values by row index. A row that lacks the column has no entry."""
    columns: dict[str, dict[int, object]] = defaultdict(dict)
    for index, row in enumerate(rows):
        for name, value in _flatten_row(row, "", required_names, flatten_lists):
            columns[name][index] = value
        limits.check_table_size("the table", len(rows), len(columns))
    return columns


def _flatten_row(
    row: object, prefix: str, required_names: set[str], flatten_lists: bool
) -> Iterator[tuple[str, object]]:
    """Yield each value in `row` with its dotted name, such as `args.step` or `x.0`.

    A value that `required_names` lists is not flattened further. A scalar `row` is column "0".
    """
    if prefix.count(".") >= limits.MAX_NESTING_DEPTH:
        raise RecursionError
    items: Iterable[tuple[object, object]]
    if isinstance(row, dict):
        items = row.items()
    else:
        items = enumerate(row if isinstance(row, list) else [row])
    for key, value in items:
        name = f"{prefix}{key}"
        is_nested = isinstance(value, dict) or (flatten_lists and isinstance(value, list))
        if is_nested and normalize_name(name) not in required_names:
            yield from _flatten_row(value, f"{name}.", required_names, flatten_lists)
        else:
            yield name, value


def _build_column(values: list[object]) -> pa.ChunkedArray:
    """Return `values` as a numeric column if all are numbers or null, and otherwise as strings."""
    value_types = set(map(type, values)) - {type(None)}
    if value_types and value_types <= {int, float}:
        with suppress(OverflowError, pa.ArrowInvalid):  # a large integer is parsed from its string
            return pa.chunked_array([values])
    # JSON can escape a lone surrogate, which Arrow's UTF-8 strings cannot hold.
    strings = [None if value is None else str(value).encode(errors="replace") for value in values]
    return pa.chunked_array([strings], pa.large_string())
