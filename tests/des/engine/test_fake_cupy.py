"""The fake CuPy rejects what a GPU does not support, so that tests without a GPU catch it."""

import numpy as np
import pytest


def test_unsupported_operations_are_rejected(fake_cupy):
    array = fake_cupy.asarray(np.ones(3))
    unsupported_operations = (
        lambda: array + np.ones(3),
        lambda: np.asarray(array),
        lambda: array[np.array([0, 1])],
        lambda: array.__setitem__(fake_cupy.asarray([0, 0]), 1),
        lambda: np.vecdot(array, array),
        lambda: fake_cupy.errstate,
    )
    for operation in unsupported_operations:
        with pytest.raises((TypeError, AssertionError, AttributeError)):
            operation()
