import gzip
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
lazy from sklearn.datasets import load_digits

from tests.coverage_counter import count_input_errors, require_coverage
from tests.helpers import raises_error
from tests.workloads.data.readers.image_files import (
    encode_idx,
    make_cifar_batches,
    make_cifar_record,
    make_idx_files,
    make_tar,
)
from tests.workloads.data.support import load_classes
from workloads.data.readers import images

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
CIFAR_BATCHES = make_cifar_batches()
FUZZ_SETTINGS = settings(derandomize=True, max_examples=200, deadline=None)


def test_digits_match_scikit_learn():
    data = load_classes("digits", test_fraction=0)
    expected = load_digits()
    np.testing.assert_array_equal(data.train.x * data.scale, expected.data / 16)
    np.testing.assert_array_equal(data.train.y, expected.target)
    assert (data.image_shape, data.train.x.dtype) == ((1, 8, 8), np.uint8)
    assert len(load_classes("digits").test) == 359


@pytest.mark.parametrize(
    ("name", "content", "code", "mentions"),
    [
        ("train-images-idx3-ubyte", encode_idx((2**32 - 1,) * 3, [1]), "corrupt_file", []),
        ("train-images-idx3-ubyte", encode_idx((2, 2, 3), range(11)), "corrupt_file", [" 11 "]),
        ("train-images-idx3-ubyte", b"<html>Not found</html>", "invalid_idx", []),
        ("train-labels-idx1-ubyte", encode_idx((3,), [0, 1, 1]), "length_mismatch", [" 3 ", " 2 "]),
        ("t10k-images-idx3-ubyte", encode_idx((1, 3, 2), range(6)), "split_mismatch", ["(3, 2)"]),
        ("t10k-labels-idx1-ubyte", None, "file_not_found", []),
    ],
)
def test_invalid_idx_dataset_is_rejected(write_file, tmp_path, name, content, code, mentions):
    for valid_name, valid_content in make_idx_files().items():
        write_file(valid_content, valid_name)
    (tmp_path / f"{name}.gz").unlink()
    if content:
        write_file(content, name)
    with raises_error(code, mentions=[name, *mentions]):
        load_classes({"kind": "mnist", "path": tmp_path})


@pytest.mark.parametrize("source", ["download", "archive", "directory"])
def test_cifar_is_read_from_each_source(dataset_server, write_file, tmp_path, source):
    archive = gzip.compress(make_tar(CIFAR_BATCHES))
    dataset_server.add_dataset("cifar10", {"cifar-10-binary.tar.gz": archive})
    for name, content in CIFAR_BATCHES.items():
        write_file(content, name)
    paths = {"download": None, "archive": write_file(archive, "c.tgz"), "directory": tmp_path}
    data = load_classes({"kind": "cifar10", "path": paths[source]})
    assert (data.train.y.tolist(), data.test.y.tolist()) == ([0, 1, 2, 3, 4], [4, 0])
    assert data.train.x[3].reshape(data.image_shape)[:, 31, 0].tolist() == [13, 20, 30]
    assert data.train.x.flags.c_contiguous


@pytest.mark.parametrize(
    ("content", "code", "mentions"),
    [
        pytest.param(
            make_tar({"cifar-10-batches-py/data_batch_1": b"pickle"}),
            "file_not_found",
            ["data_batch_1.bin", "cifar-10-binary.tar.gz"],
            id="python version",
        ),
        pytest.param(make_tar(CIFAR_BATCHES)[:9000], "invalid_tar", [], id="truncated archive"),
        pytest.param(
            make_tar(dict.fromkeys(CIFAR_BATCHES, make_cifar_record(1)[:-1])),
            "corrupt_file",
            ["3,072"],
            id="truncated batch",
        ),
        pytest.param(
            make_tar(dict.fromkeys(CIFAR_BATCHES, make_cifar_record(1) + make_cifar_record(10))),
            "corrupt_file",
            ["record 2:", "label 10"],
            id="label out of range",
        ),
    ],
)
def test_invalid_cifar_archive_is_rejected(write_file, content, code, mentions):
    with raises_error(code, mentions=mentions):
        load_classes({"kind": "cifar10", "path": write_file(content, "cifar.tar")})


@st.composite
def corrupt_bytes(draw, original, prefix_length):
    """Change up to three of the first `prefix_length` bytes, and possibly truncate or extend."""
    content = bytearray(original)
    for _ in range(draw(st.integers(0, 3))):
        content[draw(st.integers(0, prefix_length - 1))] = draw(st.integers(0, 255))
    if draw(st.booleans()):
        return content
    length = draw(st.none() | st.integers(0, len(original)))
    return content[:length] + draw(st.binary(max_size=2))


@require_coverage(read=4, refused=20)
@FUZZ_SETTINGS
@given(corrupt_bytes(encode_idx((2, 2, 3), range(12)), 28))
def test_fuzzed_idx_is_read_losslessly_or_rejected(seen, content):
    with count_input_errors(seen):
        array = images.parse_idx(content, 3, "file")
        assert array.size > 0
        assert encode_idx(array.shape, array.ravel()) == content


@require_coverage(read=4, refused=20)
@FUZZ_SETTINGS
@given(corrupt_bytes(make_cifar_record(1) + make_cifar_record(2), 2))
def test_fuzzed_cifar_batch_is_read_losslessly_or_rejected(seen, content):
    with count_input_errors(seen):
        batch = images.parse_cifar_batch(content, "file")
        assert batch.y.max() < 10
        assert np.column_stack([batch.y, batch.x]).tobytes() == content


@require_coverage(read=4, refused=20)
@FUZZ_SETTINGS
@given(corrupt_bytes(make_tar(CIFAR_BATCHES), 512))
def test_fuzzed_cifar_archive_keeps_labels_or_is_rejected(seen, content):
    # Recompute the first header's checksum, so that tarfile parses its corrupt fields.
    content[148:156] = b"%06o\0 " % (sum(content[:148] + content[156:512]) + 256)
    with count_input_errors(seen):
        batches = images.parse_cifar_archive(content, "file")
        assert [batch.y[0] for batch in batches] == [0, 1, 2, 3, 4, 4]


@pytest.mark.skipif(not DEBIAN_DIRECTORY.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_matches_published_statistics():
    data = load_classes({"kind": "fashion-mnist", "path": DEBIAN_DIRECTORY})
    assert (data.train.x.shape, data.test.x.shape) == ((60_000, 784), (10_000, 784))
    assert data.train.y[:5].tolist() == [9, 0, 0, 3, 0]
    assert data.train.x.mean() * data.scale == pytest.approx(0.2860, abs=1e-4)
