"""Quadratic objectives with additive Gaussian gradient noise."""

import numpy as np

from workloads.common.type_aliases import Array
from workloads.models.array_backend import ArrayBackend
from workloads.models.problem import FULL_EVALUATION, EvaluationOptions, Problem, ProblemConstants

_BLOCK_ELEMENTS = 2**22  # of the centers that are processed at a time, to bound temporaries


def estimate_flops_per_element(noise: float) -> float:
    """Estimate the cost of one gradient element, which sampling the `noise` dominates."""
    return 100.0 if noise else 6.0


class QuadraticProblem(Problem):
    """F_i(w) = ½ a_i Σ_k s_k (w_k − c_ik)², with a = `curvatures`, s = `spectrum`, c = `centers`.

    The noise on a stochastic gradient has the expected squared norm `noise`².
    """

    is_traceable = True

    def __init__(
        self,
        backend: ArrayBackend,
        dtype: str,
        curvatures: np.ndarray,
        spectrum: np.ndarray,
        centers: np.ndarray,
        initial_model: np.ndarray,
        noise: float,
    ) -> None:
        self.array_backend = backend
        self.dtype = np.dtype(dtype)
        self.parameter_count = len(spectrum)
        self.initial_model = initial_model.astype(dtype)
        self.flops = estimate_flops_per_element(noise) * self.parameter_count
        self.constant_inputs = tuple(
            backend.upload(np.ascontiguousarray(array, dtype))
            for array in (curvatures[:, None], spectrum, centers)
        )
        self._curvatures = curvatures
        self._spectrum = spectrum
        self._centers = centers
        self._noise = noise
        self._optimum = curvatures @ centers / curvatures.sum()
        self._min_loss = float(self._compute_worker_losses(self._optimum).mean())

    def sample_inputs(self, workers: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, ...]:
        return workers.astype(np.int64)[:, None], keys

    def compute_gradients(
        self, backend: ArrayBackend, w: Array, out: Array, *inputs: Array
    ) -> None:
        workers, keys, curvatures, spectrum, centers = inputs
        np.subtract(w, backend.take(centers, workers, w.dtype), out=out)
        out *= backend.take(curvatures, workers, w.dtype) * spectrum
        if self._noise:
            element_std = self._noise / self.parameter_count**0.5
            out += backend.sample_normal(keys, self.parameter_count, w.dtype) * element_std

    def get_metric_names(self) -> tuple[str, ...]:
        return ("gap",)

    def evaluate(
        self, w: Array, options: EvaluationOptions = FULL_EVALUATION
    ) -> dict[str, np.ndarray]:
        # Expanding around the optimum avoids the cancellation in F(w) − F* when the gap is small.
        offset = self.array_backend.download(w) - self._optimum
        gradient = self._curvatures.mean() * self._spectrum * offset
        gap = (gradient * offset).sum(axis=1) / 2
        return {"loss": gap + self._min_loss, "gap": gap, "grad_norm_sq": (gradient**2).sum(axis=1)}

    def evaluate_per_worker(self, w: Array) -> dict[str, np.ndarray]:
        models = self.array_backend.download(w)
        return {"loss": np.array([self._compute_worker_losses(model) for model in models])}

    def compute_exact_gradient(self, w: np.ndarray, worker: int | None = None) -> np.ndarray:
        if worker is None:
            curvature, center = self._curvatures.mean(), self._optimum
        else:
            curvature, center = self._curvatures[worker], self._centers[worker]
        gradient: np.ndarray = curvature * self._spectrum * (w - center)
        return gradient

    def compute_theory_constants(self) -> ProblemConstants:
        return ProblemConstants(
            smoothness=self._curvatures.max() * self._spectrum.max(),
            variance=self._noise**2,
            min_loss=self._min_loss,
            has_additive_noise=True,
        )

    def _compute_worker_losses(self, model: np.ndarray) -> np.ndarray:
        """Return F_i(`model`) for every worker i."""
        block_count = min(self._centers.size // _BLOCK_ELEMENTS + 1, len(self._centers))
        blocks = np.array_split(self._centers, block_count)
        distances_sq = np.concatenate([(model - block) ** 2 @ self._spectrum for block in blocks])
        losses: np.ndarray = self._curvatures * distances_sq / 2
        return losses
