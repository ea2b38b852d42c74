import json

import numpy as np
import pandas as pd
import pytest

from tests.helpers import raises_error
from tests.workloads.data.support import MIXED_TYPES_CSV, make_csv
from tests.workloads.io.tabular.support import make_case_id
from workloads.data import load_dataset
from workloads.data.sources import TableSource
from workloads.io.files import hash_files

DATETIME_PARQUET = pd.DataFrame({"at": pd.to_datetime([0, 1]), "y": [0, 1]}).to_parquet()


def test_label_column_can_be_site_column(load_table):
    data = load_table(MIXED_TYPES_CSV, site_column="y")
    assert (data.sites, data.train.site.tolist()) == (("no", "yes"), [0, 1, 0, 1])


def test_options_resolve_mixed_type_columns(load_table):
    content = "id,doors,n,y\n1,2,?,0\nx,5more,4,1\n3,2,6,1\n"
    data = load_table(content, drop="id", categorical="doors", missing="?", standardize=False)
    assert data.feature_names == ("doors=2", "doors=5more", "n", "n is missing")
    assert data.train.x.tolist() == [[1, 0, 5, 1], [0, 1, 4, 0], [1, 0, 6, 0]]


def test_site_may_be_named_like_missing_value(load_table):
    data = load_table("s,a,y\nEU,1,0\nNA,NA,1\n", site_column="s", not_missing="NA")
    assert (data.sites, data.feature_names) == (("EU", "NA"), ("a", "a is missing"))


def test_spelling_is_ambiguous_across_files_but_not_in_dropped_column(load_table, write_file):
    content = "s,a,y\nkQ7z,1,0\nkQ7z,2,1\n"
    test_path = write_file(content.replace("kQ7z", "Kq7Z", 1), "test.csv")
    assert load_table(content, test_path=test_path, drop="s").feature_names == ("a",)
    test_path = write_file(content.replace("kQ7z", "Kq7Z"), "test.csv")
    with raises_error("ambiguous_spelling", mentions=["test.csv", "'s'"]):
        load_table(content, test_path=test_path, site_column="s")


def test_label_is_column_index_without_header(load_table):
    data = load_table("5,2,cat\n7,3,dog\n", label=2, standardize=False)
    assert (data.train.x.tolist(), data.classes) == ([[5, 2], [7, 3]], ("cat", "dog"))


def test_test_file_may_differ_in_dialect_order_and_spelling(load_table, write_file):
    test_path = write_file("|a comment\nY;n;colour;ok\nno.;2,5;RED;\nyes.;;green;\n", "test.csv")
    data = load_table(MIXED_TYPES_CSV, test_path=test_path, test_fraction=0.5, standardize=False)
    assert (len(data.train), data.classes, data.test.y.tolist()) == (4, ("no", "yes"), [0, 1])
    assert data.test.x.tolist() == [[2.5, 0, 0, 1, 0, 0.5], [3, 1, 0, 0, 0, 0.5]]
    assert data.checksum != load_table(MIXED_TYPES_CSV).checksum


@pytest.mark.parametrize(
    ("test_content", "code"),
    [
        ("n,y\n1,no\n", "missing_column"),
        (MIXED_TYPES_CSV.replace("red", "1").replace("blue", "2"), "split_mismatch"),
    ],
    ids=make_case_id,
)
def test_incompatible_test_file_is_rejected(load_table, write_file, test_content, code):
    with raises_error(code, mentions=["test.csv", "'colour'"]):
        load_table(MIXED_TYPES_CSV, test_path=write_file(test_content, "test.csv"))


@pytest.mark.parametrize(
    "row_ids",
    [range(30), range(1001, 1031), range(30, 0, -1), [*range(1, 30), 0], range(7, 3000, 99)],
)
def test_row_index_column_requires_drop_or_keep(load_table, row_ids):
    content = "id,a,y\n" + "".join(f"{n},{i % 3},{i // 15}\n" for i, n in enumerate(row_ids))
    with raises_error("row_index_column", mentions=["'id'", "`drop`", "`keep`"]):
        load_table(content)
    assert load_table(content, drop="id").feature_names == ("a",)
    assert load_table(content, keep="ID").feature_names == ("ID", "a")
    assert load_table(content, "regression", label="id").feature_names == ("a", "y")


def test_index_with_gaps_is_rejected_but_similar_features_are_not(load_table):
    with raises_error("row_index_column", mentions="'n'"):
        load_table(make_csv("n", [n for n in range(40) if n % 5]))
    for name, values in [("n", range(0, 90, 3)), ("acid", range(0, 90, 3)), ("id", [1, 2] * 15)]:
        assert load_table(make_csv(name, values)).feature_names == (name,)


def test_categorical_numbers_match_across_formats(load_table, write_file):
    test_path = write_file('{"a": 2, "y": 1}\n{"a": null, "y": 0}', "test.jsonl")
    data = load_table("a,y\n1,0\n2,1\n", test_path=test_path, categorical="a")
    assert data.test.x.tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("content", "is_title_like"), [("red,,\nblue,1,2\n", True), ("red,3,\nblue,1,2\n", False)]
)
def test_title_like_first_row_changes_checksum(load_table, write_file, content, is_title_like):
    data = load_table(content, label=0, header=False)
    assert len(data.train) == 2
    assert (data.checksum != hash_files(write_file(content))) == is_title_like


@pytest.mark.parametrize(
    ("content", "is_revised"),
    [
        ("# a, b\nx,y\n1,0\n2,1\n", False),
        ("x,y\n1,0\n# 3,0\n2,1\n", True),
        ("x,y\n1,−1\n2,1\n", True),
    ],
)
def test_checksum_changes_only_with_revised_reading(load_table, write_file, content, is_revised):
    data = load_table(content, categorical="x")
    assert len(data.train) == 2
    assert (data.checksum != hash_files(write_file(content))) == is_revised


@pytest.mark.parametrize(
    ("content", "options", "code", "mentions"),
    [
        ("a,y\n1,0\n2,\n3,1\n", {}, "missing_value", ["line 3:", "label 'y'"]),
        ("a,s,y\n1,x,0\n2,NA,1\n", {"site_column": "s"}, "missing_value", ["line 3:", "site 's'"]),
        ("a,b\n1,0\n", {}, "missing_column", ["'y'"]),
        (MIXED_TYPES_CSV, {"drop": "color"}, "missing_column", ["'color'", "'colour'"]),
        ("a,y\n1,0\n2,1\n", {"drop": "a"}, "no_features", []),
        (
            make_csv("a", [1, "?", 3]),
            {},
            "non_numeric_value",
            ["line 3:", "`missing`", "`categorical`"],
        ),
        (make_csv("a", [1, "inf"]), {}, "non_finite_value", ["line 3:", "'inf'"]),
        (make_csv("a", [1, "-1e308"]), {}, "non_finite_value", ["line 3:", "'-1e+308'"]),
        (make_csv("a", ["x", "#REF!"]), {}, "spreadsheet_error", ["line 3:", "'#REF!'"]),
        (MIXED_TYPES_CSV, {"task": "regression"}, "non_numeric_label", ["line 2:", "'no'"]),
    ],
    ids=make_case_id,
)
def test_invalid_table_is_rejected(load_table, content, options, code, mentions):
    with raises_error(code, mentions=["data.csv", *mentions]):
        load_table(content, **options)


def test_datetime_column_is_rejected(load_table):
    with raises_error("unsupported_column_type", mentions=["data.parquet", "'at'"]):
        load_table(DATETIME_PARQUET)


def test_leaf_users_are_sites(real_data_directory):
    path = real_data_directory / "leaf_synthetic.json"
    users = json.loads(path.read_text())["user_data"]
    options = {"site_column": "users", "test_fraction": 0, "standardize": False}
    data = load_dataset(TableSource(path=path, label="y"), task="classes", **options)
    assert (data.sites, len(data.train)) == (tuple(sorted(users)), 1084)
    expected_x = [x for user in users.values() for x in user["x"]]
    np.testing.assert_allclose(data.train.x, expected_x, rtol=1e-6)
    labels = [float(data.classes[y]) for y in data.train.y]
    assert labels == [y for user in users.values() for y in user["y"]]


def test_heart_disease_keeps_rows_with_missing_values(real_data_directory, write_file):
    def load_heart_disease(path):
        source = TableSource(path=path, label="num", drop="id", positive=[1, 2, 3, 4])
        return load_dataset(source, task="binary", site_column="dataset")

    data = load_heart_disease(real_data_directory / "heart_disease.csv")
    assert data.sites == ("Cleveland", "Hungary", "Switzerland", "VA Long Beach")
    assert np.bincount([*data.train.site, *data.test.site]).tolist() == [304, 293, 123, 200]
    assert data.train.y.sum() + data.test.y.sum() == 509

    content = (
        (real_data_directory / "heart_disease.csv").read_text().replace(",", ";").replace(".", ",")
    )
    with_decimal_commas = load_heart_disease(write_file("Title\n\n" + content))
    np.testing.assert_array_equal(with_decimal_commas.train.x, data.train.x)


def test_penguins_have_published_class_counts(real_data_directory):
    data = load_dataset(
        TableSource(path=real_data_directory / "penguins.csv", label="species"), task="classes"
    )
    assert np.bincount([*data.train.y, *data.test.y]).tolist() == [152, 68, 124]
    assert np.isfinite(data.train.x).all()
