import numpy as np
import pytest

from tests.helpers import raises_error
from workloads.data import load_dataset
from workloads.data.sources import LibsvmSource, NpzSource, TableSource

BINARY_LABELS = [0, 1] * 20
WORD_LABELS = ["cat", "dog"] * 20


@pytest.fixture
def load_labels(tmp_path, write_file):
    """Return a function that loads training and test rows with the given labels."""

    def load_splits(kind, train_y, test_y, task="classes", **options):
        if kind == "npz":
            arrays = {"x": np.ones(len(train_y)), "x_test": np.ones(len(test_y))}
            np.savez(tmp_path / "data.npz", y=train_y, y_test=test_y, **arrays)
            source = NpzSource(path=tmp_path / "data.npz", **options)
        else:
            header, line = ("y,x\n", "{},1\n") if kind == "table" else ("", "{} 1:1\n")
            for key, y in (("path", train_y), ("test_path", test_y)):
                options[key] = write_file(header + "".join(map(line.format, y)), key)
            is_table = kind == "table"
            source = TableSource(label="y", **options) if is_table else LibsvmSource(**options)
        return load_dataset(source, task=task, any_shape=kind == "npz")

    return load_splits


@pytest.mark.parametrize("kind", ["table", "libsvm", "npz"])
@pytest.mark.parametrize(
    ("test_y", "options"),
    [
        ([-1] * 4, {}),
        ([-1] * 4, {"task": "binary", "positive": 1}),
        ([-1] * 4, {"task": "regression"}),
        ([2, 3], {}),
        ([0] * 20, {}),
        ([1, 2] * 10, {}),
        ([0, 1] * 10 + [-1], {}),
    ],
)
def test_placeholders_are_rejected_unless_check_is_off(load_labels, kind, test_y, options):
    with raises_error("invalid_test_labels"):
        load_labels(kind, BINARY_LABELS, test_y, **options)
    data = load_labels(kind, BINARY_LABELS, test_y, check_test_labels=False, **options)
    assert len(data.test) == len(test_y)


@pytest.mark.parametrize(
    ("kind", "train_y", "test_y"),
    [
        ("table", BINARY_LABELS, ["", ""]),
        ("table", BINARY_LABELS, ["?", "?"]),
        ("table", WORD_LABELS, [0, 1]),
        ("table", WORD_LABELS, ["cat", "dog"] * 5 + ["?"]),
        ("libsvm", BINARY_LABELS, ["", ""]),
        ("libsvm", BINARY_LABELS, ["?", "?"]),
        ("npz", BINARY_LABELS, [np.nan] * 2),
        ("npz", WORD_LABELS, ["", ""]),
        ("npz", np.eye(4), np.zeros((4, 4))),
    ],
)
def test_blank_test_labels_are_rejected(load_labels, kind, train_y, test_y):
    with raises_error("invalid_test_labels"):
        load_labels(kind, train_y, test_y)


@pytest.mark.parametrize(
    ("train_y", "test_y", "options", "expected"),
    [
        (WORD_LABELS, ["cat", "dog", "eel", "eel"], {}, [0, 1, 2, 2]),
        (BINARY_LABELS, [0, 1] * 20 + [2] * 5, {}, [0, 1] * 20 + [2] * 5),
        (BINARY_LABELS, [1] * 5, {}, [1] * 5),
        ([0] * 99 + [1], [0] * 50, {}, [0] * 50),
        (BINARY_LABELS, [0, 2] * 10, {"positive": [1, 2]}, [0, 1] * 10),
        (BINARY_LABELS, [2.5, -1, 7], {"task": "regression"}, [2.5, -1, 7]),
    ],
)
def test_plausible_test_labels_are_kept(load_labels, train_y, test_y, options, expected):
    assert load_labels("table", train_y, test_y, **options).test.y.tolist() == expected


def test_test_rows_without_label_column_or_array_are_rejected(load_table, write_file, tmp_path):
    with raises_error("invalid_test_labels", mentions=["test.csv", "'y'"]):
        load_table("x,y\n1,0\n2,1\n", test_path=write_file("x\n1\n", "test.csv"))
    np.savez(tmp_path / "data.npz", x=[1, 2], y=[0, 1], x_test=[3])
    with raises_error("invalid_test_labels", mentions="y_test"):
        load_dataset(NpzSource(path=tmp_path / "data.npz"), task="classes")
