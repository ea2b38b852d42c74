import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import raises_error
from tests.workloads.io.tabular.support import to_column_lists
from workloads.io import limits
from workloads.io.tabular.reader import hash_tables, read_table

NESTED_SCHEMA = pa.schema(
    {
        "x": pa.list_(pa.float64()),
        "y": pa.int64(),
        "grid": pa.large_list(pa.list_(pa.int8(), 2)),
        "info": pa.struct({"ok": pa.bool_(), "tags": pa.list_(pa.string())}),
        "counts": pa.map_(pa.string(), pa.int32()),
    }
)


def sample_value(rng, data_type):
    """Return a random JSON value of `data_type`, with nulls and lists of unequal lengths."""
    is_fixed_size = pa.types.is_fixed_size_list(data_type)
    if rng.random() < 0.15 and not is_fixed_size:
        return None
    if pa.types.is_struct(data_type):
        return {field.name: sample_value(rng, field.type) for field in data_type}
    if pa.types.is_map(data_type):
        return {key: sample_value(rng, data_type.item_type) for key in "pqr" if rng.random() < 0.5}
    if pa.types.is_nested(data_type):
        length = data_type.list_size if is_fixed_size else rng.integers(4)
        return [sample_value(rng, data_type.value_type) for _ in range(length)]
    if pa.types.is_string(data_type):
        return ["red", "blue"][rng.integers(2)]
    return bool(rng.integers(2)) if pa.types.is_boolean(data_type) else int(rng.integers(9))


def write_parts(directory, columns_by_name):
    for name, columns in columns_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), directory / name)
    return directory


def test_decimal_and_dictionary_columns_are_converted(tmp_path):
    columns = {"a": [Decimal("1.5"), Decimal(-9)], "b": pa.array("xy").dictionary_encode()}
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    table = read_table(tmp_path / "data.parquet", missing=["-9"])
    assert to_column_lists(table) == {"a": [1.5, None], "b": ["x", "y"]}


def test_truncated_file_is_rejected(write_file):
    content = pd.DataFrame({"a": [1, 2]}).to_parquet()[:-9]
    with raises_error("invalid_parquet", mentions="data.parquet"):
        read_table(write_file(content, "data.parquet"))


@pytest.mark.parametrize("seed", range(6))
def test_nested_columns_equal_those_of_json_lines(tmp_path, write_file, seed):
    rng = np.random.default_rng(seed)
    rows = [{f.name: sample_value(rng, f.type) for f in NESTED_SCHEMA} for _ in range(8)]
    table = pa.Table.from_pylist(rows, NESTED_SCHEMA)
    directory = write_parts(tmp_path / "parts", {"0.parquet": table[:3], "1.parquet": table[3:]})
    expected = read_table(write_file("\n".join(map(json.dumps, rows)), "data.jsonl"))
    actual = read_table(directory)
    assert list(to_column_lists(actual).items()) == list(to_column_lists(expected).items())


def test_tensor_column_is_flattened(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4.0).reshape(2, 2))
    write_parts(tmp_path, {"data.parquet": {"x": tensors}})
    assert to_column_lists(read_table(tmp_path / "data.parquet")) == {"x.0": [0, 2], "x.1": [1, 3]}


@pytest.mark.parametrize(("limit", "value"), [("MAX_COLUMNS", 4), ("MAX_CELLS", 9)])
def test_limits_count_list_items_that_are_needed(tmp_path, monkeypatch, limit, value):
    write_parts(tmp_path, {"data.parquet": {"x": [[1] * 5, []], "y": [0, 1]}})
    monkeypatch.setattr(limits, limit, value)
    with raises_error("limit_exceeded"):
        read_table(tmp_path / "data.parquet")
    assert list(read_table(tmp_path / "data.parquet", ignored=["x"], check_all=True)) == ["x", "y"]
    assert list(read_table(tmp_path / "data.parquet", columns=["y"])) == ["x", "y"]


def test_directory_has_all_columns_of_its_visible_parts(tmp_path):
    parts = {
        "site=a%2Fb/part-10.parquet": {"x": [1.5], "late": ["u"]},
        "site=a%2Fb/part-2.parquet": {"x": [1]},
        "site=__HIVE_DEFAULT_PARTITION__/000000_0": {"x": [0]},
        "_temporary/part-3.parquet": {"x": [7]},
        ".part-4.parquet": {"x": [8]},
    }
    write_parts(tmp_path, parts)
    for name in ("_SUCCESS", "README.md", "LICENSE"):
        (tmp_path / name).write_text("text")
    assert to_column_lists(read_table(tmp_path)) == {
        "x": [0, 1, 1.5],
        "site": [None, "a/b", "a/b"],
        "late": [None, None, "u"],
    }


@pytest.mark.parametrize(
    ("parts", "code"),
    [
        ({"0.parquet": {"x": [True]}, "1.parquet": {"x": [4]}}, "schema_mismatch"),
        ({"train-0.parquet": {"x": [1]}, "test-0.parquet": {"x": [2]}}, "mixed_splits"),
        ({"0.parquet": {"x": [1]}, "_delta_log/0.parquet": {"x": [1]}}, "unsupported_format"),
        ({"0.csv": {"x": [1]}}, "not_a_file"),
    ],
)
def test_directory_that_is_not_one_table_is_rejected(tmp_path, parts, code):
    with raises_error(code):
        read_table(write_parts(tmp_path, parts))


def test_directory_checksum_depends_on_data_and_not_on_file_names(tmp_path):
    def hash_parts(name, *tables):
        return hash_tables(
            [
                write_parts(tmp_path / name / str(i), {file: {"x": [x]} for file, x in t.items()})
                for i, t in enumerate(tables)
            ]
        )

    checksum = hash_parts("base", {"s=1/0.pq": 1, "s=1/1.pq": 2}, {"s=1/2.pq": 3})
    assert checksum == hash_parts("renamed", {"s=1/a.pq": 1, "s=1/b.pq": 2}, {"s=1/c.pq": 3})
    assert checksum != hash_parts("edited", {"s=1/0.pq": 1, "s=1/1.pq": 5}, {"s=1/2.pq": 3})
    assert checksum != hash_parts("site", {"s=1/0.pq": 1, "s=2/1.pq": 2}, {"s=1/2.pq": 3})
    assert checksum != hash_parts("split", {"s=1/0.pq": 1}, {"s=1/1.pq": 2, "s=1/2.pq": 3})
