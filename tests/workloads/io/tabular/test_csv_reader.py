import numpy as np
import pytest

from tests.helpers import raises_error
from tests.workloads.io.tabular.support import make_case_id, to_column_lists
from workloads.io.tabular.reader import read_table


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a, b\n1, "x, y"\n2, "z"\n3,w,\n', {"a": [1, 2, 3], "b": ["x, y", "z", "w"]}),
        ('a,b\n1,5" disk\n2,x\n', {"a": [1, 2], "b": ['5" disk', "x"]}),
    ],
    ids=make_case_id,
)
def test_quotes_are_special_only_at_field_start(write_file, content, expected):
    assert to_column_lists(read_table(write_file(content))) == expected


def test_index_holds_line_numbers(write_file):
    table = read_table(write_file('Title\n\na,b\n1,"two\nlines"\n\n2,x\n'))
    assert (table.index.name, table.index.tolist()) == ("line", [4, 7])


@pytest.mark.parametrize(("seed", "newline"), list(enumerate(["\n", "\r\n", "\r", "\n"])))
def test_long_irregular_file_keeps_rows_and_line_numbers(write_file, seed, newline):
    """Empty rows and trailing delimiters occur anywhere, and the last row makes a column text."""
    rng = np.random.default_rng(seed)
    row_count = 12_000
    lines = ["Title", "", "n,padding,late_text"]
    expected_rows = {}
    for n in range(row_count):
        if rng.random() < 0.3:
            lines.append(["", "  ", ",,"][rng.integers(3)])
        row = [n, "x" * 200, "w" if n == row_count - 1 else f"{n:03}"]
        trailing_delimiter = "," if rng.random() < 0.3 else ""
        lines.append(",".join(map(str, row)) + trailing_delimiter)
        expected_rows[len(lines)] = row
    content = newline.join(lines) + newline * seed  # ends in 0 to 3 newlines
    table = read_table(write_file(content), columns=["n"])
    assert dict(zip(table.index, table.to_numpy().tolist(), strict=True)) == expected_rows


@pytest.mark.parametrize(
    ("content", "code", "mentions"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", "too_many_fields", ["line 3: 3 ", "line 1 has 2"]),
        ("1,add\n2,add,x\n3,add,y\n", "too_many_fields", ["line 2: 3 "]),
        ('a,b\n1,"x\ny"\n2,u,v\n3,w\n', "too_many_fields", ["line 4: 3 "]),
        ("a;b;c\n1;2;3\n4", "too_few_fields", ["line 3: 1 "]),
        ('a,b\n1,2\n3,"x', "invalid_csv", ["line 3:"]),
        ('a,b\n1,"x\n2,y\n3,z\n', "invalid_csv", ["line 2:"]),
    ],
    ids=make_case_id,
)
def test_malformed_record_is_reported_with_line_number(write_file, content, code, mentions):
    with raises_error(code, mentions=["data.csv", *mentions]):
        read_table(write_file(content))
