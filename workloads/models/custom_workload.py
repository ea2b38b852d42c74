"""`des.Workload`, the base class of a user's objective, and its adapter to `Problem`."""

from collections.abc import Mapping

import numpy as np

from workloads.common.errors import InputError
from workloads.common.metrics import BUILT_IN_METRICS
from workloads.common.type_aliases import Array
from workloads.models import custom_metrics
from workloads.models.array_backend import ArrayBackend
from workloads.models.problem import FULL_EVALUATION, BuildContext, EvaluationOptions, Problem

_UNPREFIXED_METRICS = ("grad_norm_sq", "gap")
# The cost of a user's gradient is unknown: assume a Python call and a few passes over the model.
_FLOPS_PER_CALL = 1e4
_FLOPS_PER_PARAMETER = 10.0


class Workload:
    """The base class of a custom objective F, the mean of the workers' objectives F_i.

    Define `start`, `gradient` and `loss`; `gradients` and `metrics` are optional. Name the subclass
    as the workload's `kind`. The parameters of its `__init__` are its options in the scenario, and
    are validated against their annotations. Models are flat, read-only NumPy arrays, and the
    workload runs on the CPU.
    """

    def start(self, workers: int, rng: np.random.Generator) -> np.ndarray:
        """Set up the problem for one seed. This is called before any other method.

        Args:
            workers: The number of workers.
            rng: The seeded generator from which to take all randomness.

        Returns:
            The initial model, a non-empty 1-D array. It is converted to the workload's `dtype`.

        Raises:
            NotImplementedError: If the subclass does not define this method.
        """
        raise NotImplementedError("a workload must define the method start(self, workers, rng)")

    def gradient(self, w: np.ndarray, worker: int, rng: np.random.Generator) -> np.ndarray:
        """Compute one stochastic gradient of a worker's objective.

        Args:
            w: The model.
            worker: The worker's index, from 0.
            rng: The job's seeded generator, from which to take all randomness.

        Returns:
            The gradient of F_worker at `w`, with the shape of `w`.

        Raises:
            NotImplementedError: If the subclass defines neither this method nor `gradients`.
        """
        raise NotImplementedError(
            "a workload must define the method gradient(self, w, worker, rng)"
        )

    def loss(self, w: np.ndarray, worker: int) -> float:
        """Evaluate a worker's objective. The metric `loss` is its mean over the workers.

        Args:
            w: The model.
            worker: The worker's index, from 0.

        Returns:
            F_worker(w).

        Raises:
            NotImplementedError: If the subclass does not define this method.
        """
        raise NotImplementedError("a workload must define the method loss(self, w, worker)")

    def gradients(self, w: np.ndarray, workers: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Compute many stochastic gradients at once. Override this for speed.

        The default calls `gradient` for each job and step size.

        Args:
            w: The models, with the shape (jobs, step sizes, parameters).
            workers: Each job's worker index.
            seeds: Each job's random seed, which all its step sizes share.

        Returns:
            The gradients, with the shape of `w`.
        """
        return np.array(
            [
                [self.gradient(model, worker, np.random.default_rng(seed)) for model in models]
                for models, worker, seed in zip(w, workers.tolist(), seeds.tolist(), strict=True)
            ]
        )

    def metrics(self, w: np.ndarray) -> dict[str, float]:
        """Compute further metrics at each evaluation. The default has none.

        Args:
            w: The model.

        Returns:
            Numbers by name: any of `grad_norm_sq`, `gap`, `test_loss` and `test_accuracy`, and
            custom names. Each custom NAME becomes the column `test_NAME`, and must already be
            returned for the initial model.
        """
        return {}


class CustomProblem(Problem):
    """Adapts a user's `Workload` to the `Problem` interface."""

    def __init__(self, context: BuildContext, workload: Workload, dtype: str) -> None:
        self.array_backend = context.array_backend
        self.dtype = np.dtype(dtype)
        self._workload = workload
        self._class_name = type(workload).__name__
        self._worker_count = context.worker_count
        initial_model = workload.start(context.worker_count, context.make_rng("start"))
        self.initial_model = np.asarray(initial_model, dtype)
        if self.initial_model.ndim != 1 or not self.initial_model.size:
            raise InputError(
                f"{self._class_name}.start must return a non-empty 1-D array, "
                f"got the shape {self.initial_model.shape}",
                code="invalid_initial_model",
            )
        self.parameter_count = len(self.initial_model)
        self.flops = _FLOPS_PER_CALL + _FLOPS_PER_PARAMETER * self.parameter_count
        self._last_worker_losses = np.empty((0, 0))  # (runs, workers)
        self._metric_names: tuple[str, ...] | None = None

    def sample_inputs(self, workers: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, ...]:
        return workers, keys

    def compute_gradients(
        self, backend: ArrayBackend, w: Array, out: Array, *inputs: Array
    ) -> None:
        models = self.array_backend.as_read_only(w)
        gradients = np.asarray(self._workload.gradients(models, *inputs))
        if gradients.shape != w.shape:
            raise InputError(
                f"a gradient of {self._class_name} must have the model's {self.parameter_count} "
                f"elements: expected (jobs, step sizes, parameters) = {w.shape}, "
                f"got {gradients.shape}",
                code="invalid_gradient_shape",
            )
        out[...] = gradients

    def get_metric_names(self) -> tuple[str, ...]:
        if self._metric_names is None:
            model = self.array_backend.as_read_only(self.initial_model)
            self._metric_names = tuple(self._compute_metrics(model))
        return self._metric_names

    def evaluate(
        self, w: Array, options: EvaluationOptions = FULL_EVALUATION
    ) -> dict[str, np.ndarray]:
        models = self.array_backend.as_read_only(w)
        worker_losses = [self._compute_worker_losses(model) for model in models]
        self._last_worker_losses = np.array(worker_losses, float)
        run_metrics = [self._compute_metrics(model) for model in models]
        names = dict.fromkeys(name for metrics in run_metrics for name in metrics)
        if names.keys() - set(BUILT_IN_METRICS):
            function_name = f"{self._class_name}.metrics"
            custom_metrics.validate_columns(names, self.get_metric_names(), function_name)
        columns = {"loss": self._last_worker_losses.mean(axis=1)}
        for name in names:
            columns[name] = np.array([metrics.get(name) for metrics in run_metrics], float)
        return columns

    def evaluate_per_worker(self, w: Array) -> dict[str, np.ndarray]:
        return {"loss": self._last_worker_losses}

    def _compute_worker_losses(self, model: np.ndarray) -> list[float]:
        self.array_backend.heartbeat()
        return [self._workload.loss(model, worker) for worker in range(self._worker_count)]

    def _compute_metrics(self, model: np.ndarray) -> dict[str, float]:
        """Return the workload's metrics for `model`, by column name."""
        function_name = f"{self._class_name}.metrics"
        metrics = self._workload.metrics(model)
        unprefixed = {}
        if isinstance(metrics, Mapping):  # `convert_to_columns` rejects any other type.
            if "loss" in metrics:
                raise custom_metrics.make_duplicate_metric_error(function_name, "loss", "loss")
            unprefixed = {
                name: custom_metrics.convert_to_float(
                    np.nan if metrics[name] is None else metrics[name], function_name, name
                )
                for name in _UNPREFIXED_METRICS
                if name in metrics
            }
            metrics = {name: value for name, value in metrics.items() if name not in unprefixed}
        return unprefixed | custom_metrics.convert_to_columns(metrics, function_name)
