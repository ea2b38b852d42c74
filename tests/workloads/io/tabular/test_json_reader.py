import pytest

from tests.helpers import raises_error
from tests.workloads.io.tabular.support import make_case_id, to_column_lists
from workloads.io.tabular.reader import read_table

IPERF_JSON = """{"start": {"connected": [{"socket": 5}]}, "intervals": [
{"streams": [{"rtt": 1}, {"rtt": 2}], "sum": {"bits": 8}},
{"streams": [{"rtt": 3}], "sum": {"bits": 9}}
], "end": {"streams": [{"rtt": 7}]}}"""
LEAF_JSON = """{"users": ["u", "v"], "num_samples": [2, 1], "user_data": {
"u": {"x": [[0, 1], [2, 3]], "y": [1, 0]}, "v": {"x": [[4, 5]], "y": [1]}}}"""


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('# a\n{"a": "#"} // b\n\n{"a": "//"}\n# c', {"a": ["#", "//"]}),
        ("[0.5, 2]", {"0": [0.5, 2]}),
        ('[{"a": "1.5", "b": {"c": 1}}, {"a": 2}]', {"a": [1.5, 2], "b.c": [1, None]}),
        ('{"a": [1, 2], "b": [3, 4]}', {"a": [1, 2], "b": [3, 4]}),
        ('{"run": "r", "steps": [{"ms": 1}, {"ms": 2}]}', {"ms": [1, 2]}),
        ('{"p": {"ms": 1}, "q": {"ms": 3}}', {"key": ["p", "q"], "ms": [1, 3]}),
        (LEAF_JSON, {"users": ["u", "u", "v"], "x.0": [0, 2, 4], "x.1": [1, 3, 5], "y": [1, 0, 1]}),
    ],
    ids=make_case_id,
)
def test_supported_layouts(write_file, content, expected):
    assert to_column_lists(read_table(write_file(content, "data.json"))) == expected


@pytest.mark.parametrize(
    ("column", "rows", "expected"),
    [
        ("rtt", "intervals.streams", [1, 2, 3]),
        ("sum.bits", None, [8, 9]),
        ("streams.0.rtt", None, [1, 3]),
    ],
)
def test_nested_rows_are_selected_by_key_or_by_column(write_file, column, rows, expected):
    table = read_table(write_file(IPERF_JSON, "data.json"), columns=[column], rows=rows)
    assert to_column_lists(table)[column] == expected


def test_list_of_scalars_is_named_after_its_key_if_required(write_file):
    path = write_file('{"info": {"zones": ["a"]}, "up": [2, 0]}', "data.json")
    assert to_column_lists(read_table(path, columns=["up"])) == {"up": [2, 0]}
    assert to_column_lists(read_table(path, columns=["0"], rows="up")) == {"0": [2, 0]}


def test_index_holds_row_numbers(write_file):
    table = read_table(write_file('[{"a": 1}, {"a": 2}]', "data.json"))
    assert (table.index.name, table.index.tolist()) == ("row", [1, 2])


@pytest.mark.parametrize(
    ("content", "options", "code", "mentions"),
    [
        (
            IPERF_JSON,
            {"columns": ["rtt"]},
            "ambiguous_rows",
            ["'intervals.streams', 'end.streams'", "`rows`"],
        ),
        (IPERF_JSON, {"rows": "interval"}, "unknown_name", ["'interval'", "'intervals'"]),
        (LEAF_JSON.replace("[1, 0]", "[1]"), {}, "length_mismatch", ["'u'"]),
        ('{"a": 1}\n{"a": ', {}, "invalid_json", ["line 2,"]),
        ('{"a": 1, "a": 2}', {}, "duplicate_key", ["'a'"]),
        ("[" * 102 + "1" + "]" * 102, {}, "limit_exceeded", [" 100 "]),
        ("[" * 100_000, {}, "limit_exceeded", [" 100 "]),
    ],
    ids=make_case_id,
)
def test_invalid_json_is_rejected(write_file, content, options, code, mentions):
    with raises_error(code, mentions=["data.json", *mentions]):
        read_table(write_file(content, "data.json"), **options)
