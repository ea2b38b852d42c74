"""Executes a timeline's tape for several step sizes, evaluates the runs, and checkpoints them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, Self

import numpy as np
from numpy.lib.npyio import NpzFile

from des.cluster.worker_profiles import derive_batch_keys
from des.engine.backend import Backend
from des.engine.engine import Engine
from des.scenario.config.scenario_config import ScenarioConfig
from des.server.termination import StopRun
from des.simulation.evaluation_schedule import EvaluationPoint
from des.simulation.task import Row
from des.tape.apply import create_write_error
from des.tape.tape import MODEL_SLOT, FunctionCall, Tape
from workloads.common.metrics import IS_HIGHER_BETTER
from workloads.common.type_aliases import Array
from workloads.models.problem import EvaluationOptions, Problem

RUN_INDEX_KEY = "lane"  # in a metric row; checkpoints store this name
DIVERGENCE_FACTOR = 1e6  # a run has diverged if its loss exceeds this times max(1, first loss)
_EXPENSIVE_EVALUATION_THRESHOLD = 3e7  # training rows times parameters
_CHECKPOINT_CHUNK_ELEMENTS = 2**23
_LOWER_IS_BETTER = [name for name, is_higher in IS_HIGHER_BETTER.items() if not is_higher]

type _MetricsByRun = dict[int, dict[str, float]]


@dataclass
class _FinalState:
    """The output of a run that ended before its timeline. A diverged run has only a model."""

    model: Array
    worker_metrics: dict[str, Array] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    def to_arrays(self) -> dict[str, Array]:
        """Return the state as arrays, under the names that checkpoints store."""
        arrays = {"model": self.model}
        for name, values in self.worker_metrics.items():
            arrays[f"worker {name}"] = values
        for name, contents in self.files.items():
            arrays[f"file {name}"] = np.frombuffer(contents, np.uint8)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        state = cls(arrays["model"])
        for key, array in arrays.items():
            kind, _, name = key.partition(" ")
            if kind == "worker":
                state.worker_metrics[name] = array
            elif kind == "file":
                state.files[name] = array.tobytes()
        return state


class Trainer:
    """The runs of one timeline, one for each of `step_sizes`, identified by their index.

    The arena starts with `initial_slot_count` slots, and grows if the tape needs more. `run_ids`
    are needed only to name exported model files.

    Attributes:
        parallel_job_count: The number of jobs whose gradients the engine computes together.
        active_run_indices: The runs that have neither diverged nor stopped at the target.
        divergence_reasons: The `stop_detail` of each run that has diverged.
        execution_modes: The modes used so far; several if a checkpoint was resumed in another.
    """

    def __init__(
        self,
        backend: Backend,
        config: ScenarioConfig,
        seed: int,
        problem: Problem,
        step_sizes: Sequence[float],
        tape: Tape,
        initial_slot_count: int = 1,
        run_ids: Sequence[str] = (),
    ) -> None:
        self._problem = problem
        self._tape = tape
        self._run_count = len(step_sizes)
        self._run_ids = run_ids
        batch_keys = derive_batch_keys(config, seed)
        self._engine = Engine(
            backend, problem, step_sizes, batch_keys, initial_slot_count, tape.private_slot_count
        )
        self.parallel_job_count = self._engine.gradient_batch_size
        self.execution_modes: list[str] = [backend.mode]
        self.active_run_indices = list(range(self._run_count))
        self.divergence_reasons: dict[int, str] = {}
        self._final_states: dict[int, _FinalState] = {}
        self._call_error: Exception | None = None

        self.is_evaluation_enabled = True
        self._options = EvaluationOptions(config.evaluate.rows, config.evaluate.grad_norm)
        stop_target = config.target if config.stops_at_target else None
        self._target = stop_target.build_target() if stop_target else None
        self._metric_rows: list[Row] = []
        self._cached_version: int | None = None
        self._cached_metrics: _MetricsByRun = {}
        # Each run's position in the batch of models that was last evaluated.
        self._batch_indices = {run_index: run_index for run_index in self.active_run_indices}
        row_count = 0 if problem.shard_sizes is None else problem.shard_sizes.sum()
        self._is_evaluation_expensive = (
            problem.is_traceable
            and row_count * problem.parameter_count > _EXPENSIVE_EVALUATION_THRESHOLD
        )

    def execute_tape(self) -> None:
        """Execute the operations recorded since the previous call, and evaluate at each point."""
        if self._call_error:
            raise self._call_error
        for check_state in self._tape.state_checks:
            check_state()
        segment = self._tape.take_segment()
        if self.active_run_indices:
            with np.errstate(all="ignore"):  # a diverging run overflows
                for point in self._engine.execute_segment(segment, self._tape.slot_count):
                    self._evaluate_point(point)

    def execute_call(self, call: FunctionCall) -> None:
        """Execute the tape and then `call`, from inside one of the algorithm's callbacks.

        An error is raised by the next `execute_tape`. If the algorithm could catch it, one run's
        values would change the timeline of all.
        """
        if self._call_error:
            return
        try:
            self.execute_tape()
            if self.active_run_indices:
                with np.errstate(all="ignore"):
                    self._engine.execute_call(call)
        except StopRun:
            self._call_error = create_write_error("self.server")
        except Exception as error:
            self._call_error = error

    def finalize_metrics(self, last_point: EvaluationPoint) -> None:
        """Under `evaluate.rows`, replace the metrics of `last_point` by those on all rows."""
        if self._options.row_count:
            del self._metric_rows[len(self.final_metric_rows) :]
            self._options = self._options._replace(row_count=None)
            self._cached_version = None
            with np.errstate(all="ignore"):
                self._evaluate_point(last_point)

    @property
    def final_metric_rows(self) -> list[Row]:
        """The metric rows that `finalize_metrics` cannot replace, each with RUN_INDEX_KEY."""
        if self._options.row_count and self.active_run_indices:
            # The active runs' latest rows are always the last ones.
            return self._metric_rows[: -len(self.active_run_indices)]
        return self._metric_rows

    def _evaluate_point(self, point: EvaluationPoint) -> None:
        """Add a metric row for each active run, and end those that diverged or met the target."""
        if not (self.active_run_indices and self.is_evaluation_enabled):
            return
        metrics_by_run = self._evaluate_version(point.version)
        first_loss = self._metric_rows[0]["loss"] if self._metric_rows else np.inf
        loss_limit = DIVERGENCE_FACTOR * max(1, first_loss)
        point_columns = point._asdict()
        active_rows = []
        for run_index in self.active_run_indices.copy():
            metrics = metrics_by_run[run_index]
            row = {RUN_INDEX_KEY: run_index, **point_columns}
            loss = metrics["loss"]
            if not (np.isfinite(loss) and loss <= loss_limit):
                self.divergence_reasons[run_index] = _format_divergence(point, loss, loss_limit)
                worst_metrics = {name: np.inf for name in metrics if name in _LOWER_IS_BETTER}
                self._metric_rows.append(row | worst_metrics)
                self._end_run(run_index, _FinalState(self._download_model(run_index)))
            elif self._meets_target(metrics):
                self._metric_rows.append(row | metrics)
                self._end_run(run_index, self._capture_final_state(run_index))
            else:
                active_rows.append(row | metrics)
        self._metric_rows += active_rows

    def _meets_target(self, metrics: dict[str, float]) -> bool:
        """Return whether `metrics` meet the target at which runs stop, if there is one."""
        if not self._target:
            return False
        return self._target.is_met(metrics.get(self._target.metric, np.nan), metrics["loss"])

    def _evaluate_version(self, version: int) -> _MetricsByRun:
        """Return the active runs' metrics for the current models, which have `version`.

        A run whose sample meets the target is evaluated again on all rows, since it may end here.
        """
        if version != self._cached_version:
            self._select_evaluation_batch(version)
            self._cached_metrics = self._compute_metrics(self._options)
            self._cached_version = version
        metrics_by_run = self._cached_metrics
        if self._target and self._options.row_count:
            candidate_indices = [
                run_index
                for run_index in self.active_run_indices
                if self._meets_target(metrics_by_run[run_index])
            ]
            if candidate_indices:
                full_metrics = self._compute_metrics(self._options._replace(row_count=None))
                return metrics_by_run | {index: full_metrics[index] for index in candidate_indices}
        return metrics_by_run

    def _select_evaluation_batch(self, version: int) -> None:
        """Leave ended runs out of the batch, and use one model at version 0, where all are equal.

        Each batch size is compiled separately, so this is done only if evaluation is expensive.
        """
        if self._is_evaluation_expensive:
            self._batch_indices = {
                run_index: batch_index if version else 0
                for batch_index, run_index in enumerate(self.active_run_indices)
            }

    def _gather_evaluation_batch(self) -> Array:
        """Return the models that `_batch_indices` selects."""
        models: Array = self._engine.vectors[MODEL_SLOT]
        runs_by_batch_index = {
            batch_index: run_index for run_index, batch_index in self._batch_indices.items()
        }
        if len(runs_by_batch_index) == self._run_count:
            return models
        return models[list(runs_by_batch_index.values())]

    def _compute_metrics(self, options: EvaluationOptions) -> _MetricsByRun:
        if buffers := self._engine.buffers.get(MODEL_SLOT):
            active_buffers = {index: buffers[index] for index in self.active_run_indices}
            options = options._replace(buffers=active_buffers)
        columns = self._problem.evaluate(self._gather_evaluation_batch(), options)
        if not options.needs_grad_norm:
            columns.pop("grad_norm_sq", None)
        metrics_by_run = {}
        for run_index in self.active_run_indices:
            batch_index = self._batch_indices[run_index]
            metrics_by_run[run_index] = {
                name: float(values[batch_index]) for name, values in columns.items()
            }
        return metrics_by_run

    def _capture_final_state(self, run_index: int) -> _FinalState:
        """Return a run's output. The problem can provide it only right after a full evaluation."""
        columns = self._problem.evaluate_per_worker(self._gather_evaluation_batch())
        batch_index = self._batch_indices[run_index]
        worker_metrics = {name: values[batch_index] for name, values in columns.items()}
        files = self._problem.export_model_files({run_index: self._run_ids[run_index]})
        return _FinalState(self._download_model(run_index), worker_metrics, files)

    def _download_model(self, run_index: int) -> Array:
        """Return a copy of a run's model in host memory."""
        model = self._engine.vectors[MODEL_SLOT, run_index]
        return np.array(self._problem.array_backend.download(model))

    def _end_run(self, run_index: int, final_state: _FinalState) -> None:
        self._final_states[run_index] = final_state
        self.active_run_indices.remove(run_index)
        self._engine.disable_run(run_index)

    def get_models(self) -> list[Array]:
        """Return a copy of each run's current or final model, once the engine is idle."""
        current_models = self._problem.array_backend.download(self._engine.vectors[MODEL_SLOT])
        models = list(np.array(current_models))
        for run_index, state in self._final_states.items():
            models[run_index] = state.model
        return models

    def export_model_files(self) -> dict[str, bytes]:
        """Return the additional model files of all runs, by file name."""
        active_run_ids = {index: self._run_ids[index] for index in self.active_run_indices}
        files = dict(self._problem.export_model_files(active_run_ids))
        for state in self._final_states.values():
            files |= state.files
        return files

    def compute_worker_metrics(self, worker_count: int) -> dict[str, Array]:
        """Return the final models' metrics on each worker's data, with shape (runs, workers)."""
        create_nan_column = partial(np.full, (self._run_count, worker_count), np.nan)
        columns: dict[str, Array] = defaultdict(create_nan_column)
        if self.active_run_indices:
            batch_indices = [self._batch_indices[index] for index in self.active_run_indices]
            batch_columns = self._problem.evaluate_per_worker(self._gather_evaluation_batch())
            for name, values in batch_columns.items():
                columns[name][self.active_run_indices] = values[batch_indices]
        for run_index, state in self._final_states.items():
            for name, values in state.worker_metrics.items():
                columns[name][run_index] = values
        columns["loss"][list(self.divergence_reasons)] = np.inf
        return columns

    def save_checkpoint(self, file: IO[bytes], header: Mapping[str, object]) -> None:
        """Write the runs' state to `file` as an .npz archive, with `header` in its JSON part."""
        full_header = {
            **header,
            "rows": self._metric_rows,
            "diverged": self.divergence_reasons,
            "modes": self.execution_modes,
        }
        arrays: dict[str, Any] = {
            "state": np.frombuffer(json.dumps(full_header).encode(), np.uint8)
        }
        for run_index, state in self._final_states.items():
            for name, array in state.to_arrays().items():
                arrays[f"final {run_index} {name}"] = array
        for slot, buffers in self._engine.buffers.items():
            if slot < self._tape.slot_count:  # later slots are scratch space for local steps
                arrays[f"buffers{slot}"] = np.array(buffers)
        download = self._problem.array_backend.download
        for chunk in self._iter_slot_chunks():
            arrays[f"slots{chunk.start}"] = download(self._engine.arena[chunk])
        np.savez(file, **arrays)

    def restore_checkpoint(self, checkpoint: NpzFile) -> None:
        """Restore the state in `checkpoint`. The timeline must have been replayed up to it."""
        header = read_checkpoint_header(checkpoint)
        self._metric_rows = header["rows"]
        self.execution_modes = list(dict.fromkeys(header["modes"] + self.execution_modes))
        self.divergence_reasons = {
            int(run_index): reason for run_index, reason in header["diverged"].items()
        }
        self._engine.reserve_slots(self._tape.slot_count)
        upload = self._problem.array_backend.upload
        for chunk in self._iter_slot_chunks():
            self._engine.arena[chunk] = upload(checkpoint[f"slots{chunk.start}"])

        final_arrays: dict[int, dict[str, Array]] = defaultdict(dict)
        for key in checkpoint.files:
            if key.startswith("final "):
                _, index_text, name = key.split(" ", 2)
                final_arrays[int(index_text)][name] = checkpoint[key]
            elif key.startswith("buffers"):
                self._engine.buffers[int(key.removeprefix("buffers"))] = list(checkpoint[key])
        for run_index, arrays in final_arrays.items():
            self._end_run(run_index, _FinalState.from_arrays(arrays))

    def _iter_slot_chunks(self) -> Iterator[slice]:
        """Yield the arena's slots in chunks, so that loading a checkpoint cannot double memory."""
        slot_count = self._tape.slot_count
        elements_per_slot = self._run_count * self._problem.parameter_count
        chunk_size = max(1, _CHECKPOINT_CHUNK_ELEMENTS // elements_per_slot)
        for start in range(0, slot_count, chunk_size):
            yield slice(start, min(start + chunk_size, slot_count))


def _format_divergence(point: EvaluationPoint, loss: float, loss_limit: float) -> str:
    """Return the `stop_detail` of a run that diverged at `point`."""
    if np.isfinite(loss):
        loss_text = f"{loss:.3g}, above the limit of {loss_limit:.3g}"
    else:
        loss_text = "not finite"
    return f"at {point.evaluated_at:g} s (update {point.version}) the loss was {loss_text}"


def read_checkpoint_header(checkpoint: NpzFile) -> dict[str, Any]:
    """Return the JSON part of `checkpoint`."""
    header: dict[str, Any] = json.loads(checkpoint["state"].tobytes())
    return header
