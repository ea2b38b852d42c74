import pytest

from tests.helpers import raises_error
from tests.workloads.io.tabular.support import make_case_id, to_column_lists
from workloads.io.tabular.reader import read_table


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("latency\n0,5\n2,5\n", {}, {"latency": [0.5, 2.5]}),
        ("0,5\n2,5\n", {"decimal": ","}, {"0": [0.5, 2.5]}),
        ("0,5\n2,5\n", {"delimiter": ","}, {"0": [0, 2], "1": [5, 5]}),
        ("0,5;1,5\n2,5;3,5\n", {}, {"0": [0.5, 2.5], "1": [1.5, 3.5]}),
        ('a,b\n1,"x;y;z"\n2,"u;v;w"\n', {}, {"a": [1, 2], "b": ["x;y;z", "u;v;w"]}),
        ("a b\n1  2\n", {"delimiter": " "}, {"a": [1], "b": [2]}),
        ("a b\nx  2\n", {"columns": ["b"]}, {"a": ["x"], "b": [2]}),
        ("1 \n2 3\n", {"delimiter": " "}, {"0": [1, 2], "1": [None, 3]}),
        (" 1  2.5\n10  3.5\n", {}, {"0": [1, 10], "1": [2.5, 3.5]}),
        ("time\n1 200\n2 300\n", {}, {"time": [1200, 2300]}),
        ("step time\n1 200\n", {"columns": ["step time"]}, {"step time": [1200]}),
        ("1 200\n2 300\n", {"decimal": "."}, {"0": [1200, 2300]}),
        ("sent at\n3 Jan 2024\n", {}, {"sent at": ["3 Jan 2024"]}),
        ("x,tags\n1.5,a|b\n2.5,c|d\n", {}, {"x": [1.5, 2.5], "tags": ["a|b", "c|d"]}),
        ("a;b\nx, y;1\nu, v;2\n", {}, {"a": ["x, y", "u, v"], "b": [1, 2]}),
    ],
    ids=make_case_id,
)
def test_delimiter_detection(write_file, content, options, expected):
    assert to_column_lists(read_table(write_file(content), **options)) == expected


@pytest.mark.parametrize(
    ("content", "mentions"),
    [
        ("0,5\n2,5\n", ["'0,5'", "`decimal`"]),
        ("1 200\n2 300\n", ["'2 300'", "`decimal`"]),
        ("1.5,a|b\n2.5,c|d\n", ["','", "'|'"]),
    ],
    ids=make_case_id,
)
def test_ambiguous_delimiter_is_rejected(write_file, content, mentions):
    with raises_error("ambiguous_delimiter", mentions=["data.csv", "`delimiter`", *mentions]):
        read_table(write_file(content))


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("0.5\n2\n", {}, {"0": [0.5, 2]}),
        ("latency\n0.5\n2\n", {}, {"latency": [0.5, 2]}),
        ("Run A\n\nlatency\n0.5\n", {}, {"latency": [0.5]}),
        ("0,add\n5,remove\n", {"columns": ["0"]}, {"0": [0, 5], "1": ["add", "remove"]}),
        ("NA\n1\n", {}, {"0": [None, 1]}),
        ("?\n1\n", {"missing": ["?"]}, {"0": [None, 1]}),
        ("5\n1\n", {"header": True}, {"5": [1]}),
        ("a\nb\n", {"header": False}, {"0": ["a", "b"]}),
        ("0,1,2\n5,6,7\n", {}, {"0": [5], "1": [6], "2": [7]}),
        (
            "red,,\nblue,1,2\n",
            {"header": False},
            {"0": ["red", "blue"], "1": [None, 1], "2": [None, 2]},
        ),
    ],
    ids=make_case_id,
)
def test_header_detection(write_file, content, options, expected):
    assert to_column_lists(read_table(write_file(content), **options)) == expected


@pytest.mark.parametrize(
    "value",
    ["5min", "250µs", "1m30s", "1-04:00:25", "0 days 00:00:01", "94 Mbit/s", "2024-01-31 09:00"],
    ids=make_case_id,
)
def test_first_row_with_quantity_is_data(write_file, value):
    other = value.replace("1", "2").replace("5", "6").replace("4", "3")
    assert read_table(write_file(f"{value}\n\n{other}\n"))["0"].tolist() == [value, other]
    assert read_table(write_file(f"a,{value}\nb,{other}\n"))["1"].tolist() == [value, other]


@pytest.mark.parametrize(
    ("content", "field"),
    [
        ("about 1.5\n1\n2\n", "about 1.5"),
        ("x,add\n1,add\n2,add\n", "x"),
        ("red,,\nblue,1,2\n", "red"),
    ],
    ids=make_case_id,
)
def test_ambiguous_header_is_rejected(write_file, content, field):
    with raises_error("ambiguous_header", mentions=["data.csv, line 1:", repr(field), "`header`"]):
        read_table(write_file(content))
