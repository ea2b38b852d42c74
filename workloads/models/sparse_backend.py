"""An array backend for wide sparse features, which computes the first layer with SciPy."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike
lazy from scipy import sparse

from workloads.common.type_aliases import Array
from workloads.models.array_backend import ArrayBackend


class SparseRows:
    """One job's sparse rows, duck-typed as an array (1, 1, batch, features) or its transpose.

    It supports only what `Objective` and `Dense` do with a network's input.
    """

    ndim = 4

    def __init__(self, matrix: sparse.csr_array | sparse.csc_array) -> None:
        self.matrix = matrix
        self.shape = (1, 1, *matrix.shape)

    def __getitem__(self, index: object) -> SparseRows:
        """Return `self`. The only index used adds the run axis, which `shape` already has."""
        return self

    def swapaxes(self, *axes: int) -> SparseRows:
        """Return the transpose. `axes` must be the last two."""
        return SparseRows(self.matrix.T)


class SparseBackend(ArrayBackend):
    """A host backend that also accepts a CSR table of features, for one job at a time."""

    def take(
        self,
        table: Array | sparse.csr_array,
        rows: Array,
        dtype: DTypeLike,
        scale: float = 1,
        shift: float = 0,
    ) -> Any:  # noqa: ANN401 (`SparseRows` duck-types an array)
        if isinstance(table, np.ndarray):
            return super().take(table, rows, dtype, scale, shift)
        matrix = table[rows[0]].astype(dtype, copy=False)
        return SparseRows(matrix if scale == 1 else matrix * scale)

    def tensordot(
        self, a: Array, b: Array | SparseRows, inner: int = 1, out: Array | None = None
    ) -> Array:
        if not isinstance(b, SparseRows):
            return super().tensordot(a, b, inner, out)
        result: Array = (a.reshape(-1, a.shape[-1]) @ b.matrix).reshape(*a.shape[:-1], -1)
        if out is not None:
            out[...] = result
        return result
