import csv
import io

import numpy as np
import pytest

from tests.helpers import raises_error
from tests.workloads.io.tabular.support import make_case_id, to_column_lists
from workloads.io import files
from workloads.io.tabular.reader import read_table

COMMENTS = ["#", "# note", "## a; b; c", "# one, two", "# one, two, three", '# a 5" disk', "#-----"]
ALIGNED_TEXT = (
    "# the time of a run\n#\n#  bytes  time\n#   (B)  (ms)\n     8   1.5\n    16   2.5 \n# ok\n"
)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("# a, b\nx,y\n1,2\n# c, d\n  # e\n3,4\n#end", {}, {"x": [1, 3], "y": [2, 4]}),
        ("x,y\n1,2\n# 5,6\n3,4\n", {}, {"x": [1, 3], "y": [2, 4]}),
        ("x,y\na,2\n# note,\nb,4\n", {}, {"x": ["a", "b"], "y": [2, 4]}),
        ("#version,2,b\n1,2\n3,4\n", {}, {"0": [1, 3], "1": [2, 4]}),
        ("# a, b\n1,2\n3,4\n", {"columns": ["1"]}, {"0": [1, 3], "1": [2, 4]}),
        ("# a, b\n# c, d\n# e, f\n1\n#g\n2\n", {}, {"0": [1, 2]}),
        ("1ms\n# warm\n2ms\n", {}, {"0": ["1ms", "2ms"]}),
        ("# x,y\nx,y\n1,2\n", {"columns": ["y"]}, {"x": [1], "y": [2]}),
        ("# note\n" * 300 + "x;y\n1;2\n", {}, {"x": [1], "y": [2]}),
        (ALIGNED_TEXT, {"columns": ["1"]}, {"0": [8, 16], "1": [1.5, 2.5]}),
    ],
    ids=make_case_id,
)
def test_comments_are_skipped(write_file, content, options, expected):
    assert to_column_lists(read_table(write_file(content), **options)) == expected


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        ("# note\n# x,y\n1,2\n", ["x"], {"x": [1], "y": [2]}),
        ("# x,y\n1,2\n", ["# x"], {"# x": [1], "y": [2]}),
        ("#,y\n1,a\n2,b\n", [], {"#": [1, 2], "y": ["a", "b"]}),
        ("#x,y\na,y\nb,y\n", ["y"], {"#x": ["a", "b"], "y": ["y", "y"]}),
        ("Run A, cold\n# x,y\n1,2\n", ["y"], {"# x": [1], "y": [2]}),
        ("# ms\n1\n2\n", ["ms"], {"ms": [1, 2]}),
        (ALIGNED_TEXT, ["time"], {"bytes": [8, 16], "time": [1.5, 2.5]}),
        ("c;n\n#f00;1\n# note\n#0f0;2\n", [], {"c": ["#f00", "#0f0"], "n": [1, 2]}),
        ("#f00,1\n#0f0,2\n", ["1"], {"0": ["#f00", "#0f0"], "1": [1, 2]}),
        ("c,n\n# 1,5\n# 2,6\n", ["n"], {"c": ["# 1", "# 2"], "n": [5, 6]}),
        ("c,n\na,1\n#,2\n#b,\n#a,3\n", [], {"c": ["a", "#", "#b", "#a"], "n": [1, 2, None, 3]}),
        ("n\n1\n#N/A\n2\n", [], {"n": [1, None, 2]}),
        ('c,n\na,1\n"# b",2\n', [], {"c": ["a", "# b"], "n": [1, 2]}),
        ('n,c\n1,"a\n# b\nc"\n2,d\n', [], {"n": [1, 2], "c": ["a\n# b\nc", "d"]}),
    ],
    ids=make_case_id,
)
def test_header_or_row_may_start_with_hash(write_file, content, columns, expected):
    assert to_column_lists(read_table(write_file(content), columns=columns)) == expected


@pytest.mark.parametrize(
    ("content", "code"),
    [
        ("n,t\n1,5\n2,6\n#3,7\n", "ambiguous_comment"),
        ("n,t\na,5\nb,6\n#a,7\n", "ambiguous_comment"),
        ("n,t\na,5\nb,6\n# c,7\n", "ambiguous_comment"),
        ("n,t\na,x\nb,y\n# c, d\n", "ambiguous_comment"),
        ("n,t\na,5\nb,6\n#c,oops\n", "non_numeric_value"),
        ("c,n\n#f00,1\n#0f0,2\n#00", "too_few_fields"),
    ],
    ids=make_case_id,
)
def test_line_that_may_be_row_is_never_dropped(write_file, content, code):
    with raises_error(code, mentions="data.csv, line 4:"):
        read_table(write_file(content))


@pytest.mark.parametrize("seed", range(8))
def test_comments_change_neither_rows_nor_line_numbers(write_file, monkeypatch, seed):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 7)
    rng = np.random.default_rng(seed)
    names = ["a", "#f00", "#", "x\n# y", 'say "z"', "#1"]
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=",;\t"[seed % 3], lineterminator="\n")
    writer.writerow(["name", "n", "m"])
    expected_rows = {}
    for n in range(250):
        if rng.random() < 0.1 or n == 249:
            stream.write(COMMENTS[rng.integers(len(COMMENTS))] + "\n")
        row = [names[rng.integers(len(names))], n, -n]
        expected_rows[stream.getvalue().count("\n") + 1] = row
        writer.writerow(row)
    table = read_table(write_file(stream.getvalue()), columns=["n"])
    assert dict(zip(table.index, table.to_numpy().tolist(), strict=True)) == expected_rows
