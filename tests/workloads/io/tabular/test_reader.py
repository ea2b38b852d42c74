import bz2
import gzip
import lzma

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.coverage_counter import count_input_errors, require_coverage
from tests.helpers import raises_error
from tests.workloads.io.tabular.support import to_column_lists
from workloads.common.errors import MissingColumnError
from workloads.io import limits
from workloads.io.tabular.reader import read_table

CSV_TEXT = "time,node,ok\n1.5,a b,TRUE\n20,c,FALSE\nNA,c,TRUE\n-0.25,d,FALSE\n"
EXPECTED_COLUMNS = {
    "time": [1.5, 20, None, -0.25],
    "node": ["a b", "c", "c", "d"],
    "ok": [True, False, True, False],
}
DECIMAL_COMMA_TEXT = CSV_TEXT.replace(",", ";").replace(".", ",")
CSV_VARIANTS = {
    "csv": CSV_TEXT,
    "semicolons": CSV_TEXT.replace(",", ";"),
    "decimal commas": DECIMAL_COMMA_TEXT,
    "tabs": CSV_TEXT.replace(",", "\t"),
    "pipes": CSV_TEXT.replace(",", "|"),
    "padded fields": CSV_TEXT.replace(",", " , "),
    "bom": "\ufeff" + CSV_TEXT,
    "crlf": CSV_TEXT.replace("\n", "\r\n"),
    "cr": CSV_TEXT.replace("\n", "\r"),
    "no final newline": CSV_TEXT.strip(),
    "title": "Times, by node\n\n" + CSV_TEXT,
    "padded title": "Times,,\n,,\n" + CSV_TEXT,
    "title and semicolons": "Times, by node\n" + DECIMAL_COMMA_TEXT,
    "excel sep line": "sep=;\n" + CSV_TEXT.replace(",", ";"),
    "empty rows": CSV_TEXT.replace("\n", "\n\n  \n,,\n"),
    "empty last column": CSV_TEXT.replace("\n", ",\n"),
    "row labels": ",time,node,ok\n0,1.5,a b,TRUE\n1,20,c,FALSE\n2,NA,c,TRUE\n3,-0.25,d,FALSE\n",
    "lowercase": CSV_TEXT.lower(),
    "quoted fields": '"' + CSV_TEXT.strip().replace(",", '","').replace("\n", '"\n"') + '"',
}
# The content and file name of the same table in each format.
VARIANTS = {name: (text, "data.csv") for name, text in CSV_VARIANTS.items()} | {
    "gzip": (gzip.compress(CSV_TEXT.encode()), "data.csv.GZ"),
    "bzip2": (bz2.compress(CSV_TEXT.encode()), "data.bz2"),
    "xz": (lzma.compress(CSV_TEXT.encode()), "data.csv.xz"),
    "parquet": (pd.DataFrame(EXPECTED_COLUMNS, index=[7, 3, 4, 1]).to_parquet(), "data.parquet"),
    "json": (pd.DataFrame(EXPECTED_COLUMNS).to_json(orient="records"), "data.json"),
    "jsonl": (pd.DataFrame(EXPECTED_COLUMNS).to_json(orient="records", lines=True), "data.json"),
}
FUZZ_TOKENS = [*'\n\n,,;\t"[]{}: .-#?é', "1", "1,234", "1e999", "9" * 30, "NA", "true", '"a"', "a"]


@pytest.mark.parametrize("columns", [(), ["time", "ok"]])
@pytest.mark.parametrize("variant", VARIANTS)
def test_all_formats_and_dialects_give_same_table(write_file, variant, columns):
    table = read_table(write_file(*VARIANTS[variant]), columns=columns)
    assert to_column_lists(table) == EXPECTED_COLUMNS
    assert (table["time"].dtype, table["ok"].dtype) == (float, bool)


def test_requested_column_matches_ignoring_case_and_spaces(write_file):
    table = read_table(write_file(" Time ,b\n1,2\n"), columns=["time"])
    assert to_column_lists(table) == {"time": [1], "b": [2]}


def test_exact_column_match_takes_precedence(write_file):
    table = read_table(write_file("a,A\n1,2\n"), columns=["A"])
    assert to_column_lists(table) == {"a": [1], "A": [2]}


def test_missing_column_error_has_requested_name(write_file):
    mentions = ["data.csv", "'tmie'", "'time'"]
    with raises_error("missing_column", mentions=mentions, error_type=MissingColumnError) as caught:
        read_table(write_file("time,b\n1,2\n"), columns=["tmie"])
    assert caught.value.column == "tmie"


def test_duplicate_column_is_rejected(write_file):
    with raises_error("duplicate_column", mentions=["data.csv", "2 columns", "'a'"]):
        read_table(write_file("a,a\n1,2\n"))


@pytest.mark.parametrize(("content", "columns"), [("", []), ("a,b\n", ["a"])])
def test_table_without_rows_is_rejected(write_file, content, columns):
    with raises_error("empty_table", mentions="data.csv"):
        read_table(write_file(content), columns=columns)


@pytest.mark.parametrize(
    "content", ["a,b\nx,1\ny,2\nTotal,3\n", "a,b,c\nx,1,2\ny,2,4\nTotal,3,3\n"]
)
def test_totals_row_is_rejected(write_file, content):
    with raises_error("totals_row", mentions="data.csv, line 4:"):
        read_table(write_file(content))


def test_repeated_header_is_rejected(write_file):
    with raises_error("repeated_header", mentions="data.csv, line 4:"):
        read_table(write_file("a,b\nx,y\na,y\na,b\n"), columns=["b"])


def test_row_labelled_total_is_data_unless_it_holds_sums(write_file):
    table = read_table(write_file("a,b\nx,1\ny,2\ntotal,7\n"))
    assert to_column_lists(table) == {"a": ["x", "y", "total"], "b": [1, 2, 7]}


@pytest.mark.parametrize("variant", ["csv", "parquet", "json"])
@pytest.mark.parametrize("unit", ["bytes", "rows", "columns", "cells"])
def test_size_limits_are_enforced(write_file, monkeypatch, unit, variant):
    monkeypatch.setattr(limits, f"MAX_{unit.upper()}", 2)
    with raises_error("limit_exceeded", mentions=f" 2 {unit}"):
        read_table(write_file(*VARIANTS[variant]))


@pytest.mark.slow
@require_coverage(read=15, refused=50)
@settings(
    derandomize=True,
    max_examples=300,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.sampled_from(FUZZ_TOKENS), max_size=20), st.sampled_from([(), ["a"]]))
def test_fuzzed_text_gives_rows_or_input_error(seen, write_file, tokens, columns):
    with count_input_errors(seen):
        assert not read_table(write_file("".join(tokens), "data"), columns=columns).empty


def test_public_traces_are_read(real_data_directory):
    assert read_table(real_data_directory / "gpu_operations.parquet").shape == (117_216, 11)
    churn = read_table(real_data_directory / "spot_churn.csv")
    assert churn.loc[1].tolist() == [0, "add", "node1"]
    faults = read_table(real_data_directory / "gpu_faults.json", columns=["node_id", "event_time"])
    assert (faults["node_id"].nunique(), faults.loc[1, "event_time"]) == (231, 3.8955)
