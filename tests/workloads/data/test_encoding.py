import numpy as np

from tests.helpers import raises_error
from tests.workloads.data.support import MIXED_TYPES_CSV, make_csv
from workloads.io import limits

UNIQUE_NAMES_CSV = make_csv("name", [f"person {i}" for i in range(30)])


def test_numeric_text_and_boolean_columns_are_encoded(load_table):
    data = load_table(MIXED_TYPES_CSV, standardize=False)
    assert dict(zip(data.feature_names, data.train.x.T.tolist(), strict=True)) == {
        "n": [1, 3, 3, 8],
        "n is missing": [0, 1, 0, 0],
        "colour=blue": [0, 1, 0, 0],
        "colour=red": [1, 0, 0, 1],
        "colour is missing": [0, 0, 1, 0],
        "ok": [1, 0, 1, 0],
    }
    assert (data.classes, data.train.y.tolist(), data.test) == (("no", "yes"), [0, 1, 0, 1], None)
    assert (data.train.x.dtype, data.train.y.dtype) == (np.uint8, np.int32)


def test_numeric_columns_are_standardized_by_default(load_table):
    data = load_table("a,constant,flag,y\n1,0.1,true,0\n1,0.1,false,0\n4,0.1,true,1\n")
    low, high = -(0.5**0.5), 2**0.5
    np.testing.assert_allclose(data.train.x, [[low, 0, 1], [low, 0, 0], [high, 0, 1]], rtol=1e-6)
    assert data.train.x.dtype == np.float32
    assert data.train.x.flags.c_contiguous


def test_large_numbers_keep_their_precision(load_table):
    content = make_csv("timestamp", [1_700_000_001, 1_700_000_003])
    assert load_table(content).train.x.tolist() == [[-1], [1]]
    unscaled = load_table(content, standardize=False)
    assert unscaled.train.x.tolist() == [[1_700_000_001], [1_700_000_003]]


def test_encoders_are_fitted_on_training_rows_only(load_table):
    def load_with_outliers(indices):
        rows = [f"1000,new,{i}" if i in indices else f"{i or ''},old,{i}" for i in range(10)]
        return load_table("\n".join(["a,b,y", *rows]), "regression", test_fraction=0.3)

    baseline = load_with_outliers([])
    perturbed = load_with_outliers(baseline.test.y)  # each target is its row's index
    assert len(baseline.test) == 3
    assert perturbed.feature_names == baseline.feature_names
    np.testing.assert_array_equal(perturbed.train.x, baseline.train.x)
    assert perturbed.test.x[:, 0].min() > 100
    assert not perturbed.test.x[:, 1:].any()


def test_high_cardinality_text_column_is_rejected(load_table):
    with raises_error("too_many_categories", mentions=["data.csv", "'name'", " 30 ", "`drop`"]):
        load_table(UNIQUE_NAMES_CSV)


def test_column_of_numbers_with_units_is_rejected(load_table):
    with raises_error("numbers_with_units", mentions=["data.csv", "'a'"]):
        load_table(make_csv("a", [f"{i % 30}%" for i in range(90)]))


def test_categorical_option_allows_high_cardinality_up_to_cell_limit(load_table, monkeypatch):
    assert load_table(UNIQUE_NAMES_CSV, categorical="name").train.x.shape == (30, 30)
    monkeypatch.setattr(limits, "MAX_CELLS", 899)
    with raises_error("limit_exceeded", mentions=["899", "'name'", "`drop`"]):
        load_table(UNIQUE_NAMES_CSV, categorical="name")
