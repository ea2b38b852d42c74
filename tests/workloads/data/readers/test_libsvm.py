import bz2
import gzip
import io
import lzma

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.preprocessing import StandardScaler

from tests.helpers import raises_error
from workloads.data import load_dataset
from workloads.data.features import standardize_dataset
from workloads.data.readers import libsvm
from workloads.data.sources import LibsvmSource


def load_libsvm(path, task="binary", standardize=None, test_path=None):
    """Load `path` without holding out any rows."""
    source = LibsvmSource(path=path, test_path=test_path)
    return load_dataset(source, task=task, test_fraction=0, standardize=standardize)


@pytest.mark.parametrize(("negative", "positive"), [("-1", "+1"), ("1", "2"), ("0", "1")])
def test_binary_labels_and_rows_without_features(write_file, negative, positive):
    data = load_libsvm(write_file(f"{positive} 1:1 3:2\n{negative}\n{negative} 2:1 # comment\n"))
    assert data.train.x.tolist() == [[1, 0, 2], [0, 0, 0], [0, 1, 0]]
    assert (data.train.x.dtype, data.train.y.tolist()) == (np.uint8, [1, 0, 0])


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("t", bytes)],
)
def test_compressed_file_with_bom_and_crlf(write_file, suffix, compress):
    content = compress("\ufeff2.5 1:0.5\r\n-1 2:-2\r\n".encode())
    data = load_libsvm(write_file(content, f"a.{suffix}"), "regression")
    assert (data.train.x.tolist(), data.train.y.tolist()) == ([[0.5, 0], [0, -2]], [2.5, -1])
    assert (data.train.x.dtype, data.classes) == (np.float32, ())


@pytest.mark.parametrize(
    ("test_line", "expected_train_row", "expected_test_row"),
    [
        ("1 1:7", [0, 5], [7, 0]),
        ("1 3:7", [0, 5, 0], [0, 0, 7]),
        ("1 0:7", [0, 0, 5], [7, 0, 0]),
        ("1", [0, 5], [0, 0]),
    ],
)
def test_splits_share_feature_count(write_file, test_line, expected_train_row, expected_test_row):
    data = load_libsvm(write_file("1 2:5\n0 1:1\n"), test_path=write_file(test_line, "test"))
    assert data.train.x[0].tolist() == expected_train_row
    assert (data.test.x.tolist(), data.test.y.tolist()) == ([expected_test_row], [1])


def test_high_dimensional_dataset_stays_sparse(write_file):
    path = write_file("".join(f"{i % 2} {i + 1}:1 50000:{i % 2 * 6}\n" for i in range(20_000)))
    x = load_libsvm(path, standardize=True).train.x
    assert isinstance(x, csr_array)
    assert (x.shape, x.dtype) == ((20_000, 50_000), np.float32)
    assert x.nnz <= 40_000
    assert x[1, 49_999] == 2  # half of the values are 0 and half are 6, so their std is 3
    assert load_dataset(LibsvmSource(path=path), task="binary").test.x.shape == (4_000, 50_000)


@pytest.mark.parametrize(
    ("line", "code", "mentions"),
    [
        ("1 1:nan", "non_finite_value", []),
        ("inf 1:1", "non_finite_value", []),
        ("1 2:1 1:1", "unsorted_feature_indices", []),
        ("1 1:1 1:2", "unsorted_feature_indices", []),
        ("1 3:", "non_numeric_value", []),
        ("1,2 1:1", "non_numeric_value", []),
        ("1 7", "invalid_libsvm", []),
        ("1 1.5:1", "invalid_feature_index", []),
        ("1 2000000000:1", "invalid_feature_index", ["50,000,000"]),
        (f"1 {10**30}:1", "invalid_feature_index", ["50,000,000"]),
    ],
)
def test_invalid_line_is_reported_with_line_number(write_file, line, code, mentions):
    with raises_error(code, mentions=["data.csv, line 4:", repr(line), *mentions]):
        load_libsvm(write_file(f"# comment\n1 1:1\n\n{line}\n0 1:1\n"))


@pytest.mark.parametrize(("content", "code"), [("\n", "empty_table"), ("1\n0\n", "no_features")])
def test_file_without_rows_or_features_is_rejected(write_file, content, code):
    with raises_error(code):
        load_libsvm(write_file(content))


def test_parsing_and_scaling_match_scikit_learn(write_file, monkeypatch):
    monkeypatch.setattr(libsvm, "_CHUNK_CHARACTERS", 500)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((90, 3000)) * (rng.random((90, 3000)) < 0.002)
    x[:, -1] = 0.1  # a constant column
    buffer = io.BytesIO()
    dump_svmlight_file(x, rng.random(90), buffer, comment="a comment", query_id=np.arange(90))
    expected_x, expected_y = load_svmlight_file(io.BytesIO(buffer.getvalue()))

    data = libsvm.read_libsvm(write_file(buffer.getvalue().replace(b" ", b" \t")), None)
    np.testing.assert_array_equal(data.train.y, expected_y)
    np.testing.assert_array_equal(data.train.x.toarray(), expected_x.toarray().astype(np.float32))
    expected_scaled = StandardScaler(with_mean=False).fit_transform(expected_x).toarray()
    actual_scaled = standardize_dataset(data).train.x.toarray()
    np.testing.assert_allclose(actual_scaled, expected_scaled, rtol=1e-5)


def test_public_datasets_are_read(real_data_directory):
    adult = load_libsvm(real_data_directory / "a1a", test_path=real_data_directory / "a9a")
    assert (adult.train.x.shape, adult.test.x.shape) == ((1605, 123), (32_561, 123))
    web_x = load_libsvm(real_data_directory / "w8a").train.x
    assert web_x.dtype == np.uint8
    assert (~web_x.any(axis=1)).sum() == 4203
    assert load_libsvm(real_data_directory / "mushrooms").classes == ("1", "2")
