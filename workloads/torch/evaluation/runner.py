"""Parallel execution of evaluation tasks, one for each chunk and model, on the replica pool."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from workloads.torch import modules
from workloads.torch.batch_loaders import BatchLoader
from workloads.torch.evaluation.chunks import Chunk
from workloads.torch.evaluation.loss_evaluator import LossEvaluator, MicroBatch
from workloads.torch.inspection.module_info import ModuleInfo
from workloads.torch.replica import PackedBuffers
from workloads.torch.replica_pool import ReplicaPool
from workloads.torch.rng_state import RngGuard

BATCH_CACHE_BYTES = 2**29  # of prepared batches that are reused by later evaluations
_WINDOW_BYTES = 2**26  # of the batches, outputs and gradients of the tasks that run together


class ModelState(NamedTuple):
    """Everything that is loaded into a replica to evaluate one run's model."""

    weights: torch.Tensor  # flat
    parameter_views: list[torch.Tensor]  # of `weights`
    buffers: np.ndarray  # the packed mutable buffers
    norm_statistics: np.ndarray  # batch norm's packed running statistics


type ChunkTask[T] = Callable[[LossEvaluator, Chunk, list[MicroBatch]], T]


class EvaluationRunner:
    """Loads the batches of chunks, and runs a task on each chunk for several models.

    Attributes:
        norm_statistics: For each replica, the running statistics that evaluations recalibrate.
    """

    def __init__(
        self,
        pool: ReplicaPool,
        batch_loader: BatchLoader,
        info: ModuleInfo,
        heartbeat: Callable[[], object],
    ) -> None:
        properties = info.training_properties
        self._pool = pool
        self._batch_loader = batch_loader
        self._output_format = info.output_format
        self._heartbeat = heartbeat
        # Few modules use an RNG in eval mode, so passes start optimistically. The exception is
        # gradient checkpointing, which restores the RNG state and so may hide its use.
        self._rng_guard = RngGuard(
            pool.rngs,
            uses_rng=properties.may_use_rng_in_backward,
            locks_backward=properties.has_python_backward,
        )
        self._norm_layer_names = properties.recalibrated_norm_names
        buffer_names = modules.get_statistics_names(self._norm_layer_names)
        self.norm_statistics = [
            PackedBuffers(replica.module, buffer_names) for replica in pool.replicas
        ]
        self._batch_cache: dict[Hashable, list[MicroBatch]] = {}
        self._free_cache_bytes = BATCH_CACHE_BYTES

    def seed_rngs(self, seed: int) -> None:
        """Seed the global RNGs for user code that runs outside any task."""
        self._pool.rngs.seed(seed)

    def map_chunks[T](
        self,
        cache_key: Hashable,
        chunks: Iterable[Chunk],
        models: Sequence[ModelState],
        task: ChunkTask[T],
    ) -> Iterator[tuple[Chunk, list[T | None]]]:
        """Yield each chunk, in order, with each model's result: None if the model has diverged.

        `cache_key` identifies the selection of rows from which `chunks` were made.
        """
        model_count = len(models)
        if model_count == 0:
            return
        for window in self._iter_windows(chunks, models):
            tasks = []
            for chunk in window:
                micro_batches = self._get_micro_batches(cache_key, chunk)
                for model in models:
                    tasks.append(partial(self._run_task, task, model, chunk, micro_batches))
            results = self._pool.run_tasks(self._rng_guard, tasks)
            for index, chunk in enumerate(window):
                yield chunk, results[index * model_count : (index + 1) * model_count]

    def measure_norm_statistics(
        self, loss_evaluator: LossEvaluator, chunk: Chunk, micro_batches: list[MicroBatch]
    ) -> np.ndarray:
        """Return the packed batch norm statistics of one micro-batch. This is a `ChunkTask`."""
        replica = loss_evaluator.replica
        layers = [replica.module.get_submodule(name) for name in self._norm_layer_names]
        original_momenta = [layer.momentum for layer in layers]
        try:
            for layer in layers:
                layer.training = True
                layer.momentum = 1.0  # The batch's statistics replace the running ones.
            loss_evaluator.compute_outputs(micro_batches)
        finally:
            for layer, momentum in zip(layers, original_momenta, strict=True):
                layer.training = False
                layer.momentum = momentum
        return self.norm_statistics[self._pool.replicas.index(replica)].read()

    def _iter_windows(
        self, chunks: Iterable[Chunk], models: Sequence[ModelState]
    ) -> Iterator[list[Chunk]]:
        """Group `chunks` into windows of about `_WINDOW_BYTES` that occupy all replicas equally."""
        row_bytes = self._batch_loader.row_bytes + self._output_format.row_bytes * len(models)
        gradient_bytes = len(models) * models[0].weights.nbytes
        window = []
        window_bytes = 0.0
        for chunk in chunks:
            window.append(chunk)
            window_bytes += len(chunk.rows) * row_bytes + gradient_bytes
            task_count = len(window) * len(models)
            if window_bytes > _WINDOW_BYTES and task_count % len(self._pool.replicas) == 0:
                yield window
                window = []
                window_bytes = 0.0
        if window:
            yield window

    def _get_micro_batches(self, cache_key: Hashable, chunk: Chunk) -> list[MicroBatch]:
        """Prepare a micro-batch for each slice of `chunk`, and cache them if they fit."""
        key = (cache_key, chunk.split, chunk.shard_index, chunk.chunk_index)
        if key in self._batch_cache:
            return self._batch_cache[key]
        micro_batches = []
        for rows in chunk.slices:
            self._heartbeat()
            seed = 2 * int(rows[0])  # `LossEvaluator.run_seeded` uses the odd seeds.
            make_batch = self._batch_loader.prepare_batch(chunk.split, rows, seed)
            micro_batches.append(MicroBatch(rows, seed, make_batch))
        chunk_bytes = len(chunk.rows) * self._batch_loader.row_bytes
        if chunk_bytes <= self._free_cache_bytes:
            self._batch_cache[key] = micro_batches
            self._free_cache_bytes -= chunk_bytes
        return micro_batches

    def _run_task[T](
        self,
        task: ChunkTask[T],
        model: ModelState,
        chunk: Chunk,
        micro_batches: list[MicroBatch],
        replica_index: int,
    ) -> T | None:
        """Run `task` in eval mode. Return None if it fails because `model` has diverged."""
        replica = self._pool.replicas[replica_index]

        def load_model() -> None:
            self._heartbeat()
            replica.load_state(model.parameter_views, model.buffers)
            self.norm_statistics[replica_index].write(model.norm_statistics)

        replica.set_training(False)
        row_axes = self._output_format.row_axes
        loss_evaluator = LossEvaluator(replica, load_model, self._rng_guard, row_axes)
        try:
            return task(loss_evaluator, chunk, micro_batches)
        except Exception as error:
            if not self._pool.has_diverged(model.weights, error):
                raise
        return None
