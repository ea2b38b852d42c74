"""The metrics of models on the shards and the test set, as plain PyTorch gives in eval mode."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import numpy as np
import torch

from workloads.data.shards import Shards
from workloads.torch import batches
from workloads.torch.accuracy import ExpectedLabels
from workloads.torch.evaluation.chunks import Chunk, Chunker, split_rows
from workloads.torch.evaluation.custom_metrics import CustomMetrics
from workloads.torch.evaluation.loss_evaluator import LossEvaluator, LossResult, MicroBatch
from workloads.torch.evaluation.runner import EvaluationRunner, ModelState
from workloads.torch.inspection.output_format import OutputFormat

_DIVERGED_RESULT = LossResult(loss=np.nan, term_count=1)


@dataclass
class EvaluationResult:
    """One model's metrics: overall, and as arrays with a value for each shard."""

    metrics: dict[str, float] = field(default_factory=dict)
    shard_metrics: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class _MeanAccumulator:
    """Sums the losses and gradients of chunks, weighted by their numbers of loss terms."""

    loss_sum: float = 0.0
    term_count: int = 0
    gradient_sum: torch.Tensor | None = None

    @property
    def mean_loss(self) -> float:
        return self.loss_sum / max(self.term_count, 1)

    def add_chunk(self, result: LossResult) -> None:
        """Add `result`, whose gradient may be overwritten."""
        if result.term_count == 0:  # All its targets are ignored.
            return
        self.loss_sum += result.loss * result.term_count
        self.term_count += result.term_count
        if result.gradient is None:
            return
        if self.gradient_sum is None:
            self.gradient_sum = result.gradient.mul_(result.term_count)
        else:
            self.gradient_sum.add_(result.gradient, alpha=result.term_count)


class Evaluator:
    """Computes metrics from the per-chunk results of an `EvaluationRunner`.

    In every method, `sample_size` selects a fixed sample of the rows, and None selects all.
    """

    def __init__(
        self,
        runner: EvaluationRunner,
        chunker: Chunker,
        shards: Shards,
        output_format: OutputFormat,
        custom_metrics: CustomMetrics | None,
    ) -> None:
        self._runner = runner
        self._chunker = chunker
        self._shards = shards
        self._output_format = output_format
        self._custom_metrics = custom_metrics
        # The labels of the test set's chunks, by sample size and chunk index.
        self._label_cache: dict[tuple[int | None, int], ExpectedLabels] = {}

    def recalibrate_norms(self, models: Sequence[ModelState], rows: np.ndarray) -> list[ModelState]:
        """Return `models` with batch norm's running statistics measured on the training `rows`."""
        layout = self._runner.norm_statistics[0].layout
        if not layout.names:
            return list(models)
        slices = split_rows(rows, self._chunker.calibration_slice_length)
        chunks = [Chunk("train", 0, index, [slice_rows]) for index, slice_rows in enumerate(slices)]
        cache_key = ("calibration", len(rows))
        task = self._runner.measure_norm_statistics
        chunk_results = [
            results for _, results in self._runner.map_chunks(cache_key, chunks, models, task)
        ]
        recalibrated_models = []
        for model, measurements in zip(models, zip(*chunk_results, strict=True), strict=True):
            # A diverged model has no measurement, and keeps its previous statistics.
            packed = [model.norm_statistics if item is None else item for item in measurements]
            records = np.array(packed).view(layout)
            mean_statistics = np.zeros_like(model.norm_statistics)
            for name in layout.names:
                mean_statistics.view(layout)[name] = records[name].mean(axis=0)
            recalibrated_models.append(model._replace(norm_statistics=mean_statistics))
        return recalibrated_models

    def evaluate_train_set(
        self, models: Sequence[ModelState], sample_size: int | None, needs_gradient: bool, l2: float
    ) -> list[EvaluationResult]:
        """Return each model's `loss` and `grad_norm_sq`, including the L2 penalty.

        `grad_norm_sq` is meaningless unless `needs_gradient` is set.
        """
        shard_rows, shard_weights = _select_train_rows(self._shards, sample_size)
        chunks = (
            chunk
            for shard_index, rows in shard_rows.items()
            for chunk in self._chunker.iter_chunks("train", shard_index, rows)
        )
        task = partial(_evaluate_train_chunk, needs_gradient)
        chunk_results = self._runner.map_chunks(sample_size, chunks, models, task)
        losses = np.zeros((len(models), len(shard_weights)))
        gradients = [model.weights * l2 for model in models]
        for shard_index, group in groupby(chunk_results, key=lambda pair: pair[0].shard_index):
            accumulators = [_MeanAccumulator() for _ in models]
            for _, results in group:
                for accumulator, result in zip(accumulators, results, strict=True):
                    accumulator.add_chunk(result or _DIVERGED_RESULT)
            for model_index, accumulator in enumerate(accumulators):
                losses[model_index, shard_index] = accumulator.mean_loss
                if accumulator.gradient_sum is not None:
                    scale = shard_weights[shard_index] / accumulator.term_count
                    gradients[model_index].add_(accumulator.gradient_sum, alpha=scale)

        evaluations = []
        for model_index, model in enumerate(models):
            shard_losses = losses[model_index]
            if l2:
                shard_losses += l2 / 2 * _compute_squared_norm(model.weights)
            metrics = {
                "loss": (shard_losses * shard_weights).sum(),
                "grad_norm_sq": _compute_squared_norm(gradients[model_index]),
            }
            evaluations.append(EvaluationResult(metrics, {"loss": shard_losses}))
        return evaluations

    def evaluate_test_set(self, model: ModelState, sample_size: int | None) -> EvaluationResult:
        """Return the test metrics of `model`, or an empty result if it has diverged."""
        chunks = self._chunker.iter_chunks("test", 0, self._shards.sample_test_rows(sample_size))
        task = partial(self._evaluate_test_chunk, sample_size)
        accumulator = _MeanAccumulator()
        prediction_counts = np.zeros((2, len(self._shards.data.test or ())))
        retained_results = []
        for chunk, [task_result] in self._runner.map_chunks(sample_size, chunks, [model], task):
            if task_result is None:
                return EvaluationResult()
            loss_result, chunk_counts = task_result
            accumulator.add_chunk(loss_result)
            if chunk_counts is not None:
                prediction_counts[:, chunk.rows] = chunk_counts
            if self._custom_metrics:
                retained_results.append(loss_result)

        result = EvaluationResult({"test_loss": accumulator.mean_loss})
        if self._output_format.accuracy_spec:
            correct_counts, total_counts = prediction_counts
            result.metrics["test_accuracy"] = correct_counts.sum() / (total_counts.sum() or np.nan)
            result.shard_metrics["test_accuracy"] = self._shards.compute_shard_accuracies(
                correct_counts, total_counts
            )
        if self._custom_metrics:
            self._runner.seed_rngs(0)
            outputs, targets = self._concat_chunks(retained_results)
            result.metrics |= self._custom_metrics.compute_metrics(outputs, targets)
        return result

    def _evaluate_test_chunk(
        self,
        sample_size: int | None,
        loss_evaluator: LossEvaluator,
        chunk: Chunk,
        micro_batches: list[MicroBatch],
    ) -> tuple[LossResult, np.ndarray | None]:
        """Return the chunk's loss and, for a classifier, each row's prediction counts."""
        result = loss_evaluator.compute_loss(micro_batches)
        spec = self._output_format.accuracy_spec
        if spec is None:
            return result, None
        key = (sample_size, chunk.chunk_index)
        if key not in self._label_cache:
            loss = loss_evaluator.replica.cloning_loss
            infer_labels = partial(spec.infer_labels, loss, result.outputs, result.targets)
            self._label_cache[key] = loss_evaluator.run_seeded(micro_batches, infer_labels)
        scores = batches.get_scores(result.outputs)
        row_axis = self._output_format.scores_row_axis
        counts = spec.count_predictions(scores, self._label_cache[key], len(chunk.rows), row_axis)
        return result, counts

    def _concat_chunks(self, results: list[LossResult]) -> batches.Batch:
        """Return the outputs and the targets of all `results`, concatenated and on the CPU."""
        chunk_outputs = [result.outputs for result in results]
        row_axes = self._output_format.row_axes
        if row_axes is None and len(results) > 1:  # Only the scores can be concatenated.
            chunk_outputs = [batches.find_scores(outputs) for outputs in chunk_outputs]
            row_axes = [self._output_format.scores_row_axis]
        outputs = batches.concat_batches(chunk_outputs, row_axes)
        targets = batches.concat_batches([result.targets for result in results])
        return batches.map_tensors(torch.Tensor.cpu, (outputs, targets))


def _select_train_rows(
    shards: Shards, sample_size: int | None
) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Return the rows to evaluate by shard index, and every shard's weight in the objective."""
    if not sample_size or sample_size >= len(shards.data.train):
        return dict(enumerate(shards.row_indices)), shards.shard_weights
    sample = shards.sample_train_rows(sample_size)  # It is sorted by shard.
    shard_indices, starts, row_counts = np.unique(
        shards.row_shard_indices[sample], return_index=True, return_counts=True
    )
    shard_weights = np.zeros(len(shards.row_indices))
    shard_weights[shard_indices] = row_counts / sample_size
    shard_rows = dict(zip(shard_indices.tolist(), np.split(sample, starts[1:]), strict=True))
    return shard_rows, shard_weights


def _evaluate_train_chunk(
    needs_gradient: bool,
    loss_evaluator: LossEvaluator,
    chunk: Chunk,
    micro_batches: list[MicroBatch],
) -> LossResult:
    if needs_gradient:
        return loss_evaluator.compute_loss_and_gradient(micro_batches)
    # Drop the outputs, which would otherwise stay in memory until the window is finished.
    return loss_evaluator.compute_loss(micro_batches)._replace(outputs=None, targets=None)


def _compute_squared_norm(vector: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(vector, dtype=torch.float64)) ** 2
