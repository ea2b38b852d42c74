"""Supervised learning with a built-in network on a partitioned dataset."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workloads.common.type_aliases import Array
from workloads.data import DataSplit
from workloads.data.shards import Shards
from workloads.models import convex
from workloads.models.array_backend import ArrayBackend
from workloads.models.losses import Loss, predict_classes
from workloads.models.network import Network
from workloads.models.objective import Objective
from workloads.models.problem import (
    FULL_EVALUATION,
    EvaluationOptions,
    MemoryEstimate,
    Problem,
    ProblemConstants,
)
from workloads.models.sparse_backend import SparseBackend

_BOOKKEEPING_BYTES_PER_ROW = 100  # its shard index, its weight and its index in evaluations
_SAMPLING_BYTES_PER_ROW = 32  # of a mini-batch


class ModelSpec(NamedTuple):
    """The network and training options of a `SupervisedProblem`."""

    network: Network
    loss: Loss
    batch_size: int
    l2: float
    dtype: str
    has_gap: bool  # whether to compute F* and report `gap`


class _EvaluationBatches(NamedTuple):
    """Rows split into slices of equal length. The last is padded with rows of weight 0."""

    rows: np.ndarray  # without the padding, on the host
    slice_rows: Array  # (slices, 1, slice length)
    slice_weights: Array  # likewise
    constant_inputs: tuple[Array, ...]


class SupervisedProblem(Problem):
    """Empirical risk minimization: F_i is the mean loss on worker i's shard, plus an L2 penalty."""

    def __init__(
        self,
        backend: ArrayBackend,
        spec: ModelSpec,
        shards: Shards,
        make_initial_model: Callable[[], np.ndarray],
    ) -> None:
        self.spec = spec
        self.network = spec.network
        self.shards = shards
        self.data = shards.data
        self.objective = Objective(
            spec.network, spec.loss, spec.l2, self.data.scale, self.data.shift
        )
        is_dense = isinstance(self.data.train.x, np.ndarray)
        self.array_backend = backend if is_dense else SparseBackend(heartbeat=backend.heartbeat)
        self.supports_batching = is_dense
        self.is_traceable = is_dense
        self.parameter_count = spec.network.parameter_count
        self.dtype = np.dtype(spec.dtype)
        self.flops = spec.network.flops * spec.batch_size
        self.shard_sizes = shards.expand_to_workers(shards.sizes)
        self.job_input_bytes = _SAMPLING_BYTES_PER_ROW * spec.batch_size
        self.constant_inputs = self._upload_split(self.data.train)

        self._make_initial_model = make_initial_model
        compile_function = self.array_backend.compile_function
        self._accumulate_slice_gradient = compile_function(self.objective.accumulate_slice_gradient)
        self._evaluate_slice = compile_function(self.objective.evaluate_slice)
        # These are keyed by sample size, where None means all rows.
        self._train_batches: dict[int | None, _EvaluationBatches] = {}
        self._test_batches: dict[int | None, _EvaluationBatches] = {}
        # `evaluate` stores these, of shape (runs, rows), for `evaluate_per_worker`.
        self._last_train_losses: np.ndarray = np.empty(0)
        self._last_is_correct: np.ndarray | None = None

    @cached_property
    def initial_model(self) -> np.ndarray:  # type: ignore[override]
        """The initial model. It is lazy, so that the memory check can run before it exists."""
        return self._make_initial_model().astype(self.dtype)

    @cached_property
    def float64_problem(self) -> SupervisedProblem:
        """The same problem in float64 on the host."""
        backend = self.array_backend
        if not backend.is_on_host:
            backend = ArrayBackend(heartbeat=backend.heartbeat)
        spec = self.spec._replace(dtype="float64", has_gap=False)
        return SupervisedProblem(backend, spec, self.shards, lambda: self.initial_model)

    @cached_property
    def min_loss(self) -> float:
        """F*, for a linear model."""
        return convex.compute_min_loss(self.float64_problem)

    def estimate_memory(self) -> MemoryEstimate:
        """Count the activations of a mini-batch or evaluation slice, and the per-row results."""
        row_count = len(self.data.train) + len(self.data.test or ())
        itemsize = self.dtype.itemsize
        slice_length = self.array_backend.choose_slice_length(self.network.flops, row_count)
        bytes_per_element = max(self.spec.batch_size, slice_length) * itemsize
        elements = self.network.estimate_memory(is_dense=self.supports_batching)
        return MemoryEstimate(
            fixed=elements.fixed * bytes_per_element + _BOOKKEEPING_BYTES_PER_ROW * row_count,
            # Each row has a loss and a prediction.
            per_run=elements.per_run * bytes_per_element + 2 * itemsize * row_count,
            per_thread=elements.per_thread * bytes_per_element,
            per_run_per_thread=elements.per_run_per_thread * bytes_per_element,
        )

    def sample_inputs(self, workers: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self.shards.sample_batches(workers, keys, self.spec.batch_size),)

    def compute_gradients(
        self, backend: ArrayBackend, w: Array, out: Array, *inputs: Array
    ) -> None:
        if not self.supports_batching:
            backend = self.array_backend  # The caller's backend cannot read sparse features.
        self.objective.compute_gradients(backend, w, out, *inputs)

    def get_metric_names(self) -> tuple[str, ...]:
        names = ["gap"] if self.spec.has_gap else []
        if self.data.test:
            names.append("test_loss")
            if self.data.classes:
                names.append("test_accuracy")
        return tuple(names)

    def evaluate(
        self, w: Array, options: EvaluationOptions = FULL_EVALUATION
    ) -> dict[str, np.ndarray]:
        # Release the previous results first, so that two sets are never in memory.
        self._last_train_losses = np.empty(0)
        self._last_is_correct = None
        metrics = self._evaluate_train_set(w, options)
        if self.data.test:
            metrics |= self._evaluate_test_set(w, self.data.test, options.row_count)
        return metrics

    def evaluate_per_worker(self, w: Array) -> dict[str, np.ndarray]:
        shards = self.shards
        shard_losses = [shards.compute_shard_means(losses) for losses in self._last_train_losses]
        columns = {"loss": np.array(shard_losses) + self._compute_l2_penalty(w)[:, None]}
        if self._last_is_correct is not None:
            columns["test_accuracy"] = np.array(
                [shards.compute_shard_accuracies(row) for row in self._last_is_correct]
            )
        return {name: shards.expand_to_workers(column) for name, column in columns.items()}

    def describe_workers(self) -> dict[str, Any]:
        return self.shards.describe_workers()

    def compute_loss_and_gradient(self, w: Array) -> tuple[np.ndarray, Array]:
        """Return F and ∇F for each model in `w`, of shape (runs, parameters)."""
        row_losses, gradient = self._compute_losses_and_gradient(w, self._get_train_batches())
        loss = (row_losses * self.shards.row_weights).sum(axis=1) + self._compute_l2_penalty(w)
        return loss, gradient

    def compute_exact_gradient(self, w: np.ndarray, worker: int | None = None) -> np.ndarray:
        return self.float64_problem.compute_full_batch_gradient(w.astype(np.float64), worker)

    def compute_full_batch_gradient(self, w: Array, worker: int | None) -> Array:
        """Return ∇F_worker(w), or ∇F(w) if `worker` is None, in this problem's precision."""
        if worker is None:
            batches = self._get_train_batches()
        else:
            rows = self.shards.row_indices[self.shards.get_shard_indices(worker)]
            row_weights = np.full(len(rows), 1 / len(rows))
            batches = self._make_batches(rows, row_weights, self.constant_inputs)
        _, gradients = self._compute_losses_and_gradient(w[None], batches)
        return gradients[0, :]

    def compute_theory_constants(self) -> ProblemConstants:
        min_loss = self.min_loss if self.spec.has_gap else 0.0  # No loss is negative.
        smoothness, variance = convex.compute_smoothness_and_variance(self, self.spec.batch_size)
        return ProblemConstants(smoothness, variance, min_loss, has_additive_noise=False)

    def _evaluate_train_set(self, w: Array, options: EvaluationOptions) -> dict[str, np.ndarray]:
        """Return `loss`, with `grad_norm_sq` and `gap` where they apply."""
        sample_size = options.row_count
        if not sample_size or sample_size >= len(self.data.train):
            sample_size = None
        batches = self._get_train_batches(sample_size)
        metrics = {}
        if options.needs_grad_norm:
            row_losses, gradient = self._compute_losses_and_gradient(w, batches)
            metrics["grad_norm_sq"] = self._compute_squared_norms(gradient)
        else:
            row_losses = self._compute_losses_and_predictions(w, batches)[0]
        row_weights = self._get_row_weights(sample_size)
        mean_losses = np.array([(losses * row_weights).sum() for losses in row_losses])
        metrics["loss"] = mean_losses + self._compute_l2_penalty(w)
        if self.spec.has_gap and sample_size is None:
            metrics["gap"] = metrics["loss"] - self.min_loss
        self._last_train_losses = row_losses
        return metrics

    def _evaluate_test_set(
        self, w: Array, test_split: DataSplit, sample_size: int | None
    ) -> dict[str, np.ndarray]:
        """Return `test_loss`, and `test_accuracy` if the data has classes."""
        batches = self._get_test_batches(test_split, sample_size)
        row_losses, predictions = self._compute_losses_and_predictions(w, batches)
        metrics = {"test_loss": row_losses.mean(axis=1, dtype=np.float64)}
        if self.data.classes:
            is_correct = predictions == test_split.y[batches.rows]
            metrics["test_accuracy"] = is_correct.mean(axis=1)
            self._last_is_correct = is_correct
        return metrics

    def _upload_split(self, split: DataSplit) -> tuple[Array, ...]:
        """Return the features, targets and class indices with which `Objective`'s inputs end."""
        backend = self.array_backend
        features = backend.upload_shared(split.x) if self.supports_batching else split.x
        targets = backend.upload(split.y.astype(self.dtype)[:, None])
        output_count = self.network.layers[-1].weight_shape[0]
        class_indices = backend.upload(np.arange(output_count, dtype=self.dtype)[:, None])
        return features, targets, class_indices

    def _get_row_weights(self, sample_size: int | None) -> np.ndarray:
        """Return the weights in F of all training rows, or of the rows of a sample."""
        if sample_size is not None:
            return np.full(sample_size, 1 / sample_size)  # The sample itself is drawn by weight.
        return np.asarray(self.shards.row_weights)

    def _get_train_batches(self, sample_size: int | None = None) -> _EvaluationBatches:
        if sample_size not in self._train_batches:
            if sample_size is None:
                rows = np.arange(len(self.data.train))
            else:
                rows = self.shards.sample_train_rows(sample_size)
            self._train_batches[sample_size] = self._make_batches(
                rows, self._get_row_weights(sample_size), self.constant_inputs
            )
        return self._train_batches[sample_size]

    def _get_test_batches(
        self, test_split: DataSplit, sample_size: int | None
    ) -> _EvaluationBatches:
        if sample_size not in self._test_batches:
            rows = self.shards.sample_test_rows(sample_size)
            self._test_batches[sample_size] = self._make_batches(
                rows, np.ones(len(rows)), self._upload_split(test_split)
            )
        return self._test_batches[sample_size]

    def _make_batches(
        self, rows: np.ndarray, row_weights: np.ndarray, constant_inputs: tuple[Array, ...]
    ) -> _EvaluationBatches:
        """Pad `rows` and `row_weights`, split them into slices, and upload them."""
        backend = self.array_backend
        length = backend.choose_slice_length(self.network.flops, len(rows), self.supports_batching)
        padding = (0, -len(rows) % length)
        slice_rows = np.pad(rows, padding).reshape(-1, 1, length)
        slice_weights = np.pad(row_weights, padding).reshape(-1, 1, length).astype(self.dtype)
        return _EvaluationBatches(
            rows, backend.upload(slice_rows), backend.upload(slice_weights), constant_inputs
        )

    def _compute_losses_and_gradient(
        self, w: Array, batches: _EvaluationBatches
    ) -> tuple[np.ndarray, Array]:
        """Return each row's loss, and the gradient of their weighted sum plus the L2 penalty."""
        backend = self.array_backend
        slice_count, _, slice_length = batches.slice_rows.shape
        losses = backend.empty((slice_count, 1, len(w), 1, slice_length), self.dtype)

        def process_slices(slice_indices: range) -> Array:
            gradient_sum: Array = backend.xp.zeros((1, *w.shape), self.dtype)
            models = w[None]
            for index in slice_indices:
                backend.heartbeat()
                self._accumulate_slice_gradient(
                    models,
                    gradient_sum,
                    losses[index],
                    batches.slice_rows[index],
                    batches.slice_weights[index],
                    *batches.constant_inputs,
                )
            return gradient_sum[0, :]

        gradient = sum(backend.parallel_map(process_slices, slice_count), w * self.spec.l2)
        return self._download_row_values(losses, len(batches.rows)), gradient

    def _compute_losses_and_predictions(
        self, w: Array, batches: _EvaluationBatches
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's loss and predicted class."""
        backend = self.array_backend
        slice_count, _, slice_length = batches.slice_rows.shape
        output_count = self.network.layers[-1].weight_shape[0]
        losses = backend.empty((slice_count, 1, len(w), 1, slice_length), self.dtype)
        predictions = backend.empty(losses.shape, self.dtype)

        def process_slices(slice_indices: range) -> None:
            z = backend.empty((1, len(w), output_count, slice_length), self.dtype)
            for index in slice_indices:
                backend.heartbeat()
                rows = batches.slice_rows[index]
                self._evaluate_slice(w[None], z, losses[index], rows, *batches.constant_inputs)
                predictions[index, :, :, 0] = predict_classes(z)

        backend.parallel_map(process_slices, slice_count)
        row_count = len(batches.rows)
        return (
            self._download_row_values(losses, row_count),
            self._download_row_values(predictions, row_count),
        )

    def _download_row_values(self, values: Array, row_count: int) -> np.ndarray:
        """Download (slices, 1, runs, 1, slice length) `values` as (runs, `row_count`)."""
        run_values = self.array_backend.download(values)[:, 0, :, 0].swapaxes(0, 1)
        return run_values.reshape(len(run_values), -1)[:, :row_count]

    def _compute_l2_penalty(self, w: Array) -> np.ndarray:
        if not self.spec.l2:
            return np.zeros(len(w))
        return self.spec.l2 / 2 * self._compute_squared_norms(w)

    def _compute_squared_norms(self, vectors: Array) -> np.ndarray:
        return self.array_backend.download((vectors.astype(np.float64) ** 2).sum(axis=1))
