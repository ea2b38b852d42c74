import io
import zipfile
from collections import Counter

import numpy as np
import pytest

from tests.coverage_counter import count_input_errors
from tests.helpers import raises_error
from workloads.data import load_dataset
from workloads.data.sources import NpzSource

X = np.array([[0.1, 5], [0.3, 5]])
Y = np.array([3, 7])


@pytest.fixture
def load_arrays(tmp_path):
    """Return a function that saves its keyword arguments as an .npz file and loads that."""

    def save_and_load(channels=None, standardize=None, site_column=None, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        source = NpzSource(path=tmp_path / "data.npz", channels=channels)
        options = {"standardize": standardize, "site_column": site_column}
        return load_dataset(source, task="classes", test_fraction=0, **options)

    return save_and_load


@pytest.mark.parametrize(
    ("x", "dtype"), [(X, "f8"), (X.astype("f4"), "f4"), ([[1], [255]], "u1"), ([[1], [-1]], "f4")]
)
def test_features_use_smallest_lossless_dtype(load_arrays, x, dtype):
    data = load_arrays(x=np.asfortranarray(x), y=Y)
    np.testing.assert_array_equal(data.train.x, x)
    assert data.train.x.dtype == dtype
    assert data.train.x.flags.c_contiguous
    assert (data.classes, data.scale, data.image_shape) == (("3", "7"), 1, None)


def test_test_split_is_standardized_with_training_statistics(load_arrays):
    data = load_arrays(
        x_train=X, y_train=["a", "b"], x_test=[[0.5, 6]], y_test=["b"], standardize=True
    )
    np.testing.assert_allclose(data.train.x, [[-1, 0], [1, 0]])
    np.testing.assert_allclose(data.test.x, [[3, 1]])
    assert data.test.y.tolist() == [1]


def test_images_are_flattened_channels_first(load_arrays):
    channels_first = np.arange(180).reshape(2, 3, 5, 6)
    for x in (channels_first, channels_first.transpose(0, 2, 3, 1)):
        data = load_arrays(x=x, y=Y)
        assert (data.image_shape, data.scale) == ((3, 5, 6), 1 / 255)
        assert data.train.x.ravel().tolist() == list(range(180))
    assert load_arrays(x=channels_first[:, 0], y=Y).image_shape == (1, 5, 6)
    assert load_arrays(x=channels_first / 200, y=Y).scale == 1
    assert load_arrays(x=np.ones((2, 2, 4, 3)), y=Y, channels="last").image_shape == (3, 2, 4)


def test_images_are_standardized_over_all_pixels(load_arrays):
    data = load_arrays(x=[[[0, 0]], [[2, 6]]], y=Y, standardize=True)  # mean 2, variance 6
    assert data.train.x.dtype == np.uint8
    assert (data.scale, data.shift) == pytest.approx((6**-0.5, -2 * 6**-0.5))


def test_array_can_be_site_column(load_arrays):
    data = load_arrays(x=X, y=Y[:, None], user=[b"u10", b"u2"], site_column="user")
    assert (data.sites, data.train.site.tolist()) == (("u2", "u10"), [1, 0])


@pytest.mark.parametrize(
    ("arrays", "code", "mentions"),
    [
        ({"x": X}, "missing_array", ["'y'"]),
        ({"x": X, "y": Y, "y_test": Y}, "missing_array", ["'x_test'"]),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, "split_mismatch", []),
        ({"x": X, "y": [1, 2, 3]}, "length_mismatch", ["(3,)", " 2 "]),
        ({"x": [[1], [np.nan]], "y": Y}, "non_finite_value", ["`x`", "row 1 "]),
        ({"x": X, "y": [np.inf, 0]}, "non_finite_value", ["`y`", "row 0 "]),
        ({"x": X, "y": np.array([{}, {}])}, "invalid_npz", ["y.npy", "object"]),
        ({"x": ["a", "b"], "y": Y}, "invalid_features", ["`x`"]),
        ({"x": X[:0], "y": Y[:0]}, "invalid_npz", ["x.npy", "(0, 2)"]),
        ({"x": np.ones((2, 3, 3, 3)), "y": Y}, "ambiguous_channels", ["`channels`"]),
    ],
)
def test_invalid_arrays_are_rejected(load_arrays, arrays, code, mentions):
    with raises_error(code, mentions=["data.npz", *mentions]):
        load_arrays(**arrays)


def test_oversized_header_shape_is_rejected_before_allocation(tmp_path):
    shape = (10**7, 10**7)
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                np.lib.format.write_array_header_1_0(file, header)
    with raises_error("invalid_npz", mentions=str(shape)):
        load_dataset(NpzSource(path=tmp_path / "data.npz"), task="classes")


def test_corrupt_byte_gives_same_data_or_input_error(write_file):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, x=X, y=Y)
    outcomes = Counter()
    for position in range(len(buffer.getvalue())):
        content = bytearray(buffer.getvalue())
        content[position] ^= 0x89
        with count_input_errors(outcomes):
            data = load_dataset(NpzSource(path=write_file(content)), task="binary")
            np.testing.assert_array_equal(data.train.x, X)
    assert len(outcomes) == 2  # both outcomes occurred


@pytest.mark.parametrize(
    ("arrays", "code"),
    [({"y": [0, 1], "x_train": [1]}, "duplicate_array"), ({"y": ["a", ""]}, "missing_value")],
)
def test_duplicate_array_or_empty_label_is_rejected(load_arrays, arrays, code):
    with raises_error(code):
        load_arrays(x=[1, 2], **arrays)
