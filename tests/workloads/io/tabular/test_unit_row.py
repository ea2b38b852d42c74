import pytest

from tests.workloads.io.tabular.support import make_case_id
from workloads.io.tabular.reader import read_table
from workloads.io.tabular.type_inference import get_name_with_unit

ALIGNED_TEXT = (
    "#  op  size    time\n#               (us)\n  add     8       5\n  mul    16       7\n"
)


@pytest.mark.parametrize(
    ("content", "name", "expected"),
    [
        ("op,Time\n-,[ms]\nadd,5\nmul,7\n", "time", "time (ms)"),
        ("# n time\n# (B) (us)\n8 5\n16 7\n", "time", "time (us)"),
        (ALIGNED_TEXT, "time", "time (us)"),
        (ALIGNED_TEXT, "2", "2 (us)"),
        ("op   time\n---- ----\nadd     5\nmul     7\n", "time", "time"),
        ("op,time\n# (see below) ms\nadd,5\nmul,7\n", "time", "time"),
    ],
    ids=make_case_id,
)
def test_unit_row_is_skipped_and_annotates_column(write_file, content, name, expected):
    column = read_table(write_file(content), columns=[name])[name].dropna()
    assert (column.tolist(), get_name_with_unit(column)) == ([5, 7], expected)


@pytest.mark.parametrize("row", ["(a),", "(a),-"])
def test_bracketed_text_beside_missing_number_is_data(write_file, row):
    table = read_table(write_file(f"op,time\n{row}\nadd,5\n"), columns=["time"], missing=["-"])
    assert table["op"].tolist() == ["(a)", "add"]
