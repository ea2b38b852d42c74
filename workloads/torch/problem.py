"""The `Problem` implementation for a user's `nn.Module`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from workloads.common.errors import InputError
from workloads.common.type_aliases import Array
from workloads.data.shards import Shards
from workloads.io.name_matching import format_name_list
from workloads.models.problem import (
    FULL_EVALUATION,
    BuildContext,
    EvaluationOptions,
    MemoryEstimate,
    ReplicatedProblem,
)
from workloads.torch import batches, serialization
from workloads.torch.batch_loaders import BatchFactory, as_tensor, make_batch_loader
from workloads.torch.config import TorchOptions
from workloads.torch.evaluation.chunks import Chunker
from workloads.torch.evaluation.custom_metrics import CustomMetrics
from workloads.torch.evaluation.evaluator import EvaluationResult, Evaluator
from workloads.torch.evaluation.runner import BATCH_CACHE_BYTES, EvaluationRunner, ModelState
from workloads.torch.inspection.module_info import PEAK_ACTIVATION_FACTOR, inspect_module
from workloads.torch.inspection.probe_context import PROBE_MODULE_COUNT
from workloads.torch.replica_pool import make_replica_pool
from workloads.torch.rng_state import GlobalRngs, RngGuard

type _JobInput = tuple[BatchFactory, int]  # the mini-batch and the seed

# The training rows on which batch norm is recalibrated. `evaluate.rows` selects within this range.
_MAX_CALIBRATION_ROWS = 4096
_MIN_CALIBRATION_ROWS = 512
_MAX_CACHED_VIEWS = 4096

_TORCH_LIBRARY_BYTES = 300e6
_BOOKKEEPING_BYTES_PER_ROW = 64  # of the dataset
_SAMPLING_BYTES_PER_ROW = 24  # of a mini-batch


class TorchProblem(ReplicatedProblem):
    """Trains a user's module on replicas whose parameters are views of the engine's vectors."""

    def __init__(self, context: BuildContext, options: TorchOptions, shards: Shards) -> None:
        backend = context.array_backend
        data = shards.data
        if not isinstance(data.train.x, np.ndarray):
            raise InputError(
                "a `torch` workload requires dense data, but this dataset is wide and sparse",
                code="unsupported_data",
                key="workload.data",
            )
        self._options = options
        self._shards = shards
        self._seed = int(context.make_rng("start").integers(2**63))
        with GlobalRngs(includes_gpu=not backend.is_on_host).fork_rng():
            if data.torch_datasets:
                data.torch_datasets.reopen(options.data)
            self._module_info = info = inspect_module(options, data)
            self._batch_loader = make_batch_loader(backend, data, options.dtype, info.input_format)
            self._replica_pool = pool = make_replica_pool(options, info, self._seed, backend)
        properties = info.training_properties
        self._rng_guard = RngGuard(pool.rngs, properties.uses_rng, properties.has_python_backward)
        # The results of `_get_views` by address, for vectors in the engine's current arena.
        self._view_cache: dict[int, tuple[torch.Tensor, list[torch.Tensor]]] = {}
        self._arena: object = None

        self.array_backend = backend
        self.dtype = np.dtype(options.dtype)
        self.parameter_count = properties.parameter_count
        self.flops = properties.estimate_flops(options.batch_size)
        self.replica_count = len(pool.replicas)
        self.initial_model = pool.replicas[0].flatten_parameters().cpu().numpy()
        self.initial_buffers = pool.replicas[0].mutable_buffers.read()
        self.initial_fingerprints = info.initial_fingerprints
        self.rule_revisions = info.get_rule_revisions(data)
        self.shard_sizes = shards.expand_to_workers(shards.sizes)
        row_bytes = _SAMPLING_BYTES_PER_ROW + self._batch_loader.row_bytes
        self.job_input_bytes = row_bytes * options.batch_size

        self._test_metric_names = self._get_test_metric_names()
        self._custom_metrics = self._create_custom_metrics()
        self._runner = EvaluationRunner(pool, self._batch_loader, info, backend.heartbeat)
        self._initial_statistics = self._runner.norm_statistics[0].read()
        self._chunker = Chunker(info, options.batch_size, self._batch_loader.row_bytes)
        self._evaluator = Evaluator(
            self._runner, self._chunker, shards, info.output_format, self._custom_metrics
        )
        probabilities = shards.row_weights / shards.row_weights.sum()
        self._calibration_rows = context.make_rng("statistics").choice(
            len(probabilities), _MAX_CALIBRATION_ROWS, p=probabilities
        )
        # The models and results of the most recent `evaluate`, by run index.
        self._last_models: dict[int, ModelState] = {}
        self._last_results: dict[int, EvaluationResult] = {}

    def estimate_memory(self) -> MemoryEstimate:
        """Count the library, frozen tensors, cached batches, activations and model copies.

        The trainable weights of the modules that inspection holds fit in the engine's spare
        vectors, so only their frozen tensors are counted.
        """
        data = self._shards.data
        module = self._replica_pool.replicas[0].module
        model_bytes = self.initial_model.nbytes
        frozen_bytes = batches.count_bytes([*module.parameters(), *module.buffers()]) - model_bytes
        row_count = len(data.train) + len(data.test or ())
        cache_bytes = min(self._batch_loader.row_bytes * row_count, BATCH_CACHE_BYTES)
        data_bytes = cache_bytes + _BOOKKEEPING_BYTES_PER_ROW * row_count
        rows_per_pass = max(self._options.batch_size, min(self._chunker.slice_length, row_count))
        activation_bytes = PEAK_ACTIVATION_FACTOR * self._chunker.row_bytes * rows_per_pass
        return MemoryEstimate(
            fixed=_TORCH_LIBRARY_BYTES + PROBE_MODULE_COUNT * frozen_bytes + data_bytes,
            per_run=2 * model_bytes,
            per_thread=activation_bytes + 2 * model_bytes,
        )

    def sample_inputs(self, workers: np.ndarray, keys: np.ndarray) -> tuple[list[_JobInput]]:
        job_rows = self._shards.sample_batches(workers, keys, self._options.batch_size)
        with self._replica_pool.enter_deterministic_mode():
            job_inputs = [
                (self._batch_loader.prepare_batch("train", rows, seed), seed)
                for rows, seed in zip(job_rows, keys.tolist(), strict=True)
            ]
        return (job_inputs,)

    def run_parallel(self, function: Callable[[int], None]) -> None:
        with self._replica_pool.enter_deterministic_mode():
            self._replica_pool.run_parallel(self._rng_guard, function)

    def compute_gradient(
        self, replica_index: int, vector: Array, job_input: _JobInput, buffers: np.ndarray
    ) -> np.ndarray:
        replica = self._replica_pool.replicas[replica_index]
        flat_tensor, views = self._get_views(vector)
        make_batch, seed = job_input
        replica.set_training(True)

        def run_forward() -> torch.Tensor:
            replica.load_state(views, buffers)
            return replica.compute_loss(make_batch)

        try:
            self._rng_guard.run_pass(seed, run_forward, torch.Tensor.backward)
        except Exception as error:
            if not self._replica_pool.has_diverged(flat_tensor, error):
                raise
            flat_tensor.fill_(np.nan)
            return buffers
        replica.write_gradient(views, self._options.l2)
        return replica.mutable_buffers.read() if len(buffers) else buffers

    def get_metric_names(self) -> tuple[str, ...]:
        if self._custom_metrics is None:
            return self._test_metric_names
        if self._custom_metrics.names is None:  # The first call determines them.
            vector = self.array_backend.upload(self.initial_model)
            model = self._make_model_state(vector, self.initial_buffers)
            with self._replica_pool.enter_deterministic_mode():
                self._evaluator.evaluate_test_set(model, sample_size=None)
        return (*self._test_metric_names, *(self._custom_metrics.names or ()))

    def evaluate(
        self, w: Array, options: EvaluationOptions = FULL_EVALUATION
    ) -> dict[str, np.ndarray]:
        run_buffers = options.buffers
        if run_buffers is None:
            run_buffers = dict.fromkeys(range(len(w)), self.initial_buffers)
        calibration_rows = self._calibration_rows
        if options.row_count:
            calibration_rows = calibration_rows[: max(options.row_count, _MIN_CALIBRATION_ROWS)]
        with self._replica_pool.enter_deterministic_mode():
            self._replica_pool.check_constants()
            models = [self._make_model_state(w[i], buffers) for i, buffers in run_buffers.items()]
            models = self._evaluator.recalibrate_norms(models, calibration_rows)
            results = self._evaluator.evaluate_train_set(
                models, options.row_count, options.needs_grad_norm, self._options.l2
            )
            for model, result in zip(models, results, strict=True):
                if self._test_metric_names and np.isfinite(result.metrics["loss"]):
                    test_result = self._evaluator.evaluate_test_set(model, options.row_count)
                    result.metrics |= test_result.metrics
                    result.shard_metrics |= test_result.shard_metrics
        self._last_models = dict(zip(run_buffers, models, strict=True))
        self._last_results = dict(zip(run_buffers, results, strict=True))
        run_metrics = {index: result.metrics for index, result in self._last_results.items()}
        return _stack_metrics(run_metrics, len(w))

    def evaluate_per_worker(self, w: Array) -> dict[str, np.ndarray]:
        run_metrics = {index: result.shard_metrics for index, result in self._last_results.items()}
        columns = _stack_metrics(run_metrics, len(w))
        return {name: self._shards.expand_to_workers(column) for name, column in columns.items()}

    def describe_workers(self) -> dict[str, Any]:
        return self._shards.describe_workers()

    def describe(self) -> list[str]:
        info = self._module_info
        input_shapes, target_shapes = map(batches.format_shapes, info.example_batch)
        sentences = [f"A batch: {input_shapes}, with targets of {target_shapes}."]
        eval_mode_names = info.eval_mode_layer_names
        outermost_names = [
            name for name in eval_mode_names if name.rpartition(".")[0] not in eval_mode_names
        ]
        changed_names = info.training_properties.changed_tensor_names
        for title, names in [
            ("Kept in eval mode", outermost_names),
            ("Changed by training, and carried with the model", changed_names),
            ("Measured on the test rows", list(self.get_metric_names())),
        ]:
            if names:
                sentences.append(f"{title}: {format_name_list(names)}.")
        return sentences

    def export_model_files(self, run_ids: Mapping[int, str]) -> dict[str, bytes]:
        replica = self._replica_pool.replicas[0]
        replica.set_training(True)  # Which parameters are trainable may depend on the mode.
        run_tensors = {}
        for run_index, run_id in run_ids.items():
            model = self._last_models[run_index]
            statistics = self._runner.norm_statistics[0].unpack(model.norm_statistics)
            run_tensors[run_id] = replica.mutable_buffers.unpack(model.buffers) | statistics
        return serialization.serialize_modules(
            self._options.model, self._seed, replica.module, run_tensors
        )

    def _get_test_metric_names(self) -> tuple[str, ...]:
        """Return the names of the built-in metrics of the test set."""
        if not self._shards.data.test:
            return ()
        if self._module_info.output_format.accuracy_spec:
            return ("test_loss", "test_accuracy")
        return ("test_loss",)

    def _create_custom_metrics(self) -> CustomMetrics | None:
        if self._options.metrics is None:
            return None
        test_split = self._shards.data.test
        if not test_split:
            raise InputError(
                "`metrics` requires a test set; provide one, or set `test_fraction` above 0",
                code="missing_test_set",
                key="workload.metrics",
            )
        output_bytes = self._module_info.output_format.row_bytes * len(test_split)
        return CustomMetrics(self._options.metrics, self._test_metric_names, output_bytes)

    def _get_views(self, vector: Array) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return `vector` as a tensor, and views of it that are shaped like the parameters.

        They are cached, because the engine reuses the same few vectors for all jobs.
        """
        if vector.base is not self._arena or len(self._view_cache) > _MAX_CACHED_VIEWS:
            self._view_cache = {}
            self._arena = vector.base
        array: Any = vector  # NumPy and CuPy expose the address differently.
        address = array.ctypes.data if self.array_backend.is_on_host else array.data.ptr
        views = self._view_cache.get(address)
        if views is None:
            flat_tensor = as_tensor(vector)
            views = flat_tensor, self._replica_pool.replicas[0].unflatten(flat_tensor)
            self._view_cache[address] = views
        return views

    def _make_model_state(self, vector: Array, buffers: np.ndarray) -> ModelState:
        weights = as_tensor(vector).clone()
        views = self._replica_pool.replicas[0].unflatten(weights)
        return ModelState(weights, views, buffers, self._initial_statistics)


def _stack_metrics(
    run_metrics: Mapping[int, Mapping[str, float | np.ndarray]], run_count: int
) -> dict[str, np.ndarray]:
    """Stack each metric along a new run axis, with NaN for the runs that lack it."""
    columns: dict[str, np.ndarray] = {}
    for run_index, metrics in run_metrics.items():
        for name, value in metrics.items():
            if name not in columns:
                columns[name] = np.full((run_count, *np.shape(value)), np.nan)
            columns[name][run_index] = value
    return columns
