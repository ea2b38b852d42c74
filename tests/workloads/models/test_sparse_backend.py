"""Training on wide sparse features."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from tests.helpers import make_constant_workers, simulate


def train_on_libsvm(kind, path):
    options = {"gap": False} if kind == "logistic" else {"hidden": 4}
    return simulate(
        workers=make_constant_workers(1, 2),
        workload={"kind": kind, "data": {"kind": "libsvm", "path": path}} | options,
        step_size=[0.3, 1],
        stop={"updates": 200},
        evaluate={"points": 1},
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["logistic", "mlp"])
def test_wide_data_stays_sparse_and_trains_like_dense(working_directory, kind):
    rng = np.random.default_rng(0)
    narrow_x = sparse.random_array((4000, 40), density=0.2, rng=rng, dtype=np.float32).tocsr()
    y = (narrow_x @ rng.normal(size=40) > 0).astype(int)
    wide_x = sparse.hstack([narrow_x, sparse.csr_array((4000, 49_960))]).tolil()
    wide_x[0, -1] = 1e-30  # A LIBSVM file's width is its largest index.
    dump_svmlight_file(sparse.csr_matrix(wide_x), y, "wide.svm", zero_based=False)
    dump_svmlight_file(sparse.csr_matrix(narrow_x), y, "narrow.svm", zero_based=False)

    tracemalloc.start()
    result = train_on_libsvm(kind, "wide.svm")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100e6  # A dense array would take 800 MB.
    assert result.run["test_accuracy"] > 0.85
    if kind == "logistic":
        expected = train_on_libsvm(kind, "narrow.svm").models[:, :40]
        np.testing.assert_allclose(result.models[:, :40], expected, atol=1e-4)
