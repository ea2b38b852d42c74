"""The expensive operations of the local training loop, implemented with each library.

Each `bind_*` method binds an operation to its buffers once, and returns a function that runs it in
place.
"""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg.blas import saxpy, sgemm
lazy import torch

type Kernel = Callable[[], object]

BETA1 = 0.9
BETA2 = 0.95
EPSILON = 1e-8
WEIGHT_DECAY = 0.1


class NumpyKernels:
    """NumPy and SciPy's BLAS. The caller limits BLAS's threads, so `thread_count` is unused."""

    def __init__(self, thread_count: int) -> None:
        pass

    def bind_matmul(
        self, a: np.ndarray, b: np.ndarray, out: np.ndarray, alpha: float, beta: float
    ) -> Kernel:
        """Bind `out = alpha * a @ b + beta * out`."""
        # SciPy copies any operand that is not in Fortran order, so pass transposed views.
        if not out.flags.f_contiguous:
            a, b, out = b.T, a.T, out.T
        should_transpose_a = not a.flags.f_contiguous
        should_transpose_b = not b.flags.f_contiguous
        if should_transpose_a:
            a = a.T
        if should_transpose_b:
            b = b.T
        return partial(sgemm, alpha, a, b, beta, out, should_transpose_a, should_transpose_b, True)

    def bind_softmax(self, logits: np.ndarray) -> Kernel:
        def apply_softmax() -> None:
            np.subtract(logits, logits.max(axis=1, keepdims=True), out=logits)
            np.exp(logits, out=logits)
            np.divide(logits, logits.sum(axis=1, keepdims=True), out=logits)

        return apply_softmax

    def bind_adamw(self, w: np.ndarray, gradient: np.ndarray, step_size: float) -> Kernel:
        """Bind an AdamW step of `w` with new moments. It overwrites `gradient`."""
        # The moments omit their factors 1 − β, which saves passes over memory.
        m = np.zeros_like(w)
        v = np.zeros_like(w)
        step_counter = itertools.count(1)

        def apply_adamw() -> None:
            step_count = next(step_counter)
            m_scale = (1 - BETA1) / (1 - BETA1**step_count)
            v_scale = (1 - BETA2) / (1 - BETA2**step_count)
            np.add(np.multiply(m, BETA1, out=m), gradient, out=m)
            np.add(np.multiply(v, BETA2, out=v), np.square(gradient, out=gradient), out=v)
            np.add(np.sqrt(v, out=gradient), EPSILON / v_scale**0.5, out=gradient)
            np.multiply(w, 1 - step_size * WEIGHT_DECAY, out=w)
            saxpy(np.divide(m, gradient, out=gradient), w, a=-step_size * m_scale / v_scale**0.5)

        return apply_adamw


class FusedKernels(NumpyKernels):
    """SciPy's matrix products, with PyTorch's softmax and fused AdamW."""

    def __init__(self, thread_count: int) -> None:
        torch.set_num_threads(thread_count)
        torch.set_flush_denormal(True)  # the moments of a dead ReLU unit decay to slow denormals

    def bind_softmax(self, logits: np.ndarray) -> Kernel:
        tensor = torch.from_numpy(logits)
        return partial(torch.softmax, tensor, 1, out=tensor)

    def bind_adamw(self, w: np.ndarray, gradient: np.ndarray, step_size: float) -> Kernel:
        """Bind the kernel of `torch.optim.AdamW(fused=True)`, without the optimizer's overhead."""
        m = np.zeros_like(w)
        v = np.zeros_like(w)
        step_count = np.zeros((), np.float32)
        tensor_lists = [[torch.from_numpy(array)] for array in (w, gradient, m, v)]
        step_counts = [torch.from_numpy(step_count)]
        hyperparameters = {
            "lr": step_size,
            "beta1": BETA1,
            "beta2": BETA2,
            "eps": EPSILON,
            "weight_decay": WEIGHT_DECAY,
            "amsgrad": False,
            "maximize": False,
        }

        def apply_adamw() -> None:
            step_count[()] += 1
            torch._fused_adamw_(*tensor_lists, [], step_counts, **hyperparameters)

        return apply_adamw


class TorchKernels(FusedKernels):
    """PyTorch for every operation."""

    def bind_matmul(
        self, a: np.ndarray, b: np.ndarray, out: np.ndarray, alpha: float, beta: float
    ) -> Kernel:
        left, right, result = map(torch.from_numpy, (a, b, out))
        return partial(result.addmm_, left, right, beta=beta, alpha=alpha)


KERNEL_LIBRARIES = {"numpy": NumpyKernels, "numpy, fused": FusedKernels, "torch": TorchKernels}
