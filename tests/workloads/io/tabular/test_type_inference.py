import pandas as pd
import pytest

from tests.helpers import raises_error
from tests.workloads.io.tabular.support import make_case_id, to_column_lists
from workloads.io.tabular.reader import read_table


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a;b\n1,234;0,5\n", {}, {"a": [1.234], "b": [0.5]}),
        ("a;b\n1.234;0,5\n", {"decimal": ","}, {"a": [1234], "b": [0.5]}),
        ("a\tb\n1.234\t0,5\n", {"decimal": ","}, {"a": [1234], "b": [0.5]}),
        ("a;b\n1.234,5;1 200\n", {}, {"a": [1234.5], "b": [1200]}),
        ("−1.5,１２．５\n", {}, {"0": [-1.5], "1": [12.5]}),
        ("a,b\n1.234,+2\n", {}, {"a": [1.234], "b": [2]}),
    ],
    ids=make_case_id,
)
def test_decimal_marks_and_thousands_separators(write_file, content, options, expected):
    assert to_column_lists(read_table(write_file(content), **options)) == expected


@pytest.mark.parametrize(
    ("content", "value"), [("a;b\n1;1.234\n", "1.234"), ('a,b\n1.5,"1,234"\n', "1,234")]
)
def test_ambiguous_decimal_mark_is_rejected(write_file, content, value):
    mentions = ["data.csv, line 2:", "'b'", repr(value), "`decimal`"]
    with raises_error("ambiguous_decimal", mentions=mentions):
        read_table(write_file(content))


def test_numeric_missing_value_matches_by_value(write_file):
    table = read_table(write_file("a\n-9.0\n3\n"), missing=["-9"])
    assert to_column_lists(table) == {"a": [None, 3]}


@pytest.mark.parametrize("digits", ["1700000000000000001", "007"])
def test_text_column_keeps_its_digits(write_file, digits):
    assert to_column_lists(read_table(write_file(f"a\n{digits}\n"), text=["a"])) == {"a": [digits]}


def test_non_numeric_value_makes_unrequested_column_text(write_file):
    table = read_table(write_file("a,b\n1,2\n3,?\n"), columns=["a"])
    assert to_column_lists(table) == {"a": [1, 3], "b": ["2", "?"]}


@pytest.mark.parametrize(
    ("content", "line", "column", "value"),
    [
        ("a,b\n1,2\n?,3\n4,5\n", 3, "a", "?"),
        ("a,b\n?,2\n?,3\n?,3\n4,5\n", 2, "a", "?"),
        ("#DIV/0!\n1\n2\n", 1, "0", "#DIV/0!"),
        ("a;b\n1;0,5\n2;0,7\n3;0.5\n", 4, "b", "0.5"),
    ],
    ids=make_case_id,
)
def test_non_numeric_value_in_numeric_column_is_rejected(write_file, content, line, column, value):
    mentions = [f"data.csv, line {line}:", repr(column), repr(value), "`missing`"]
    with raises_error("non_numeric_value", mentions=mentions):
        read_table(write_file(content))


@pytest.mark.parametrize(
    ("values", "exact_text", "expected"),
    [
        (["iPhone", "iphone", "iPhone"], False, ["iPhone"] * 3),
        (["ADD", "add", "add.", "add"], False, ["add"] * 4),
        (["Node1", "node1", "NODE1"], False, ["Node1"] * 3),
        (["VA Long Beach", "va long beach"], False, ["VA Long Beach"] * 2),
        (["ResNet50", "resnet50", "RESNET50"], False, ["ResNet50"] * 3),
        (["No", "NO", "no"], False, ["No"] * 3),
        (["0A1F", "0a1f"], False, ["0A1F"] * 2),
        ([*"abcdefghijAB"], False, [*"abcdefghijAB"]),
        (["kQ7z", "Kq7Z"], True, ["kQ7z", "Kq7Z"]),
        (["ADD", "add"], True, ["ADD", "add"]),
        (["mW", "MW"], True, ["mW", "MW"]),
    ],
)
def test_variant_spellings_merge_unless_exact_text(write_file, values, exact_text, expected):
    table = read_table(
        write_file("\n".join(["w", *values, ""])), header=True, exact_text=exact_text
    )
    assert to_column_lists(table) == {"w": expected}


@pytest.mark.parametrize(
    "values",
    [
        ["mW", "MW"],
        ["5 Gb", "5 GB"],
        ["kQ7z", "Kq7Z"],
        ["Kq7z", "kq7z"],
        ["xKqz", "xkqz"],
        ["abcDef", "abcdEf", "abcdef"],
        ["m", "M", "F"],
        ["red", "red\u200b"],
        ["red", "\x1b[31mred\x1b[0m"],
        ["wxyz", "WXYZ", "aB1c", "dE2f", "gH3i", "jK4l", "mN5o"],
    ],
    ids=make_case_id,
)
def test_variants_whose_case_may_matter_are_rejected(write_file, values):
    path = write_file("\n".join(["w", *values, ""]))
    with raises_error("ambiguous_spelling", mentions=["data.csv", *map(repr, values[:2])]):
        read_table(path, header=True)
    for options in ({"exact_text": True}, {"ignored": ["w"]}):
        assert to_column_lists(read_table(path, header=True, **options)) == {"w": values}


@pytest.mark.parametrize("name", ["data.csv", "data.jsonl"])
def test_not_missing_applies_to_text_columns_only(write_file, name):
    table = pd.DataFrame(
        {"site": ["EU", "NA", "null"], "only": "NA", "n": [1, "NA", 3], "ok": [True, "NA", False]}
    )
    is_csv = name == "data.csv"
    content = table.to_csv(index=False) if is_csv else table.to_json(orient="records", lines=True)
    assert to_column_lists(read_table(write_file(content, name), not_missing=["NA"])) == {
        "site": ["EU", "NA", None],
        "only": ["NA"] * 3,
        "n": [1, None, 3],
        "ok": [True, None, False],
    }


@pytest.mark.parametrize(("last", "expected"), [("2ms", ["0", "1,5", "2ms"]), ("2", [0, 1.5, 2])])
def test_duration_column_is_text_unless_all_are_numbers(write_file, last, expected):
    path = write_file(f"a;t\nx;0\ny;1,5\nz;{last}\n")
    assert read_table(path, columns=["t"], durations=["t"])["t"].tolist() == expected
