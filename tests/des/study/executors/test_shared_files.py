"""Objects in files that other processes map."""

import numpy as np
from scipy import sparse

from des.study.executors.shared_files import SharedFiles, load_object, map_file
from tests.helpers import raises_error
from workloads.common.errors import CodedError


def test_arrays_are_aligned_private_views_of_one_file():
    matrix = np.arange(12.0).reshape(3, 4)
    arrays = [np.arange(3, dtype="u1"), matrix, matrix.T, matrix[:, ::2], np.zeros(0)]
    value = (arrays, sparse.csr_array(matrix))
    shared_files = SharedFiles()
    shared_file = shared_files.ensure_file(value)
    assert shared_files.ensure_file(value) is shared_file
    content, other_content = map_file(shared_file.file), map_file(shared_file.file)
    shared_files.close()

    loaded_arrays, loaded_sparse = load_object(content)
    for actual, expected in zip(loaded_arrays, arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(loaded_sparse.toarray(), matrix)
    loaded_matrix = loaded_arrays[1]
    assert np.shares_memory(loaded_matrix, np.frombuffer(content, "u1"))
    assert loaded_matrix.ctypes.data % 64 == 0
    loaded_matrix[:] = 0
    np.testing.assert_array_equal(load_object(other_content)[0][1], matrix)


def test_unwritable_temporary_directory_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with raises_error("temporary_directory_unwritable", mentions="missing", error_type=CodedError):
        SharedFiles().ensure_file(None)
