"""The engine, which executes a tape for one problem and a grid of step sizes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from des.engine.backend import Backend
from des.engine.executors.replica_scheduler import ReplicaScheduler
from des.engine.interleave import interleave_step_sequences
from des.engine.launch_table import LaunchTable
from des.engine.plan import (
    NO_CALL,
    ExecutionPlan,
    GradientJobs,
    make_plan,
    make_replica_plan,
    split_operations,
)
from des.tape.errors import AlgorithmError
from des.tape.tape import MODEL_SLOT, FunctionCall, Slot, TapeSegment
from workloads.common.counter_rng import derive_key
from workloads.common.type_aliases import Array
from workloads.models.problem import Problem, ReplicatedProblem

_DISABLED_STEP_SIZE = 1e-30  # not 0, because an operation may divide by the step size


class Engine:
    """The owner of all vectors of one timeline, with one run for each step size.

    The vectors are stored in an arena of shape (slots, runs, padded parameters). The tape's slots
    come first. Each job of a gradient batch then has one staging slot for its model, and last come
    the private slots of each job's local step sequence.

    Attributes:
        gradient_batch_size: The maximum number of jobs whose gradients are computed together.
    """

    def __init__(
        self,
        backend: Backend,
        problem: Problem,
        step_sizes: Sequence[float],
        worker_keys: np.ndarray,
        slot_count: int,
        private_slot_count: int,
    ) -> None:
        """Allocate `slot_count` slots, and store the initial model in `MODEL_SLOT`.

        `worker_keys` has an RNG key for each worker, which determines its mini-batches.
        """
        self._backend = backend
        self._array_backend = backend.array_backend
        self._problem = problem
        self._worker_keys = worker_keys
        self._private_slot_count = private_slot_count
        self._run_count = len(step_sizes)
        self._active_runs = list(range(self._run_count))
        self._step_sizes = self._array_backend.upload(np.array(step_sizes, problem.dtype))
        self._executor = backend.create_executor(
            problem, self._run_count, len(worker_keys), private_slot_count
        )
        self.gradient_batch_size = self._executor.gradient_batch_size
        self._max_gradients_per_plan = backend.get_max_gradients_per_plan(problem, self._run_count)
        self._replica_scheduler = None
        if isinstance(problem, ReplicatedProblem):
            self._replica_scheduler = ReplicaScheduler(
                problem, self._executor, self._run_count, self.execute_call
            )
        self._slot_capacity = slot_count  # for the tape's slots
        self._arena = self._allocate_arena(slot_count)
        self._vectors = self._arena[:, :, : problem.parameter_count]
        self._vectors[MODEL_SLOT] = self._array_backend.upload(problem.initial_model)

    @property
    def arena(self) -> Array:
        """The arena, after all pending operations have completed."""
        self._executor.synchronize()
        return self._arena

    @property
    def vectors(self) -> Array:
        """The arena without its padding, after all pending operations have completed."""
        self._executor.synchronize()
        return self._vectors

    @property
    def buffers(self) -> dict[Slot, list[np.ndarray]]:
        """The model's buffers, by slot and run index. Only a replicated problem has any."""
        return self._replica_scheduler.buffers if self._replica_scheduler else {}

    def reserve_slots(self, slot_count: int) -> None:
        """Ensure that the arena has `slot_count` slots for the tape. It grows by at least 25%."""
        if slot_count <= self._slot_capacity:
            return
        capacity = max(slot_count, self._slot_capacity * 5 // 4)
        arena = self._allocate_arena(capacity)
        arena[: self._slot_capacity] = self.arena[: self._slot_capacity]
        self._arena = arena
        self._vectors = arena[:, :, : self._problem.parameter_count]
        self._slot_capacity = capacity

    def disable_run(self, run_index: int) -> None:
        """Zero and freeze the vectors of an ended run, and call no more functions for it."""
        self._active_runs.remove(run_index)
        self.arena[:, run_index] = 0
        self._step_sizes[run_index] = _DISABLED_STEP_SIZE
        if self._replica_scheduler:
            self._replica_scheduler.active_runs.remove(run_index)

    def execute_segment(self, segment: TapeSegment, slot_count: int) -> Iterator[Any]:
        """Execute `segment`, which uses `slot_count` slots, and yield each of its markers.

        When a marker is yielded, `vectors` has the values at the marker's position on the tape.
        """
        self.reserve_slots(slot_count)
        if len(segment.operations) == 0:
            return
        first_private_slot = self._slot_capacity + self.gradient_batch_size
        operations = interleave_step_sequences(
            segment, self.gradient_batch_size, first_private_slot, self._private_slot_count
        )
        for chunk in split_operations(operations, self._max_gradients_per_plan):
            self._array_backend.heartbeat()
            if self._replica_scheduler:
                plan, sync_points = make_replica_plan(chunk)
                (samples,), _ = self._load_plan(plan, segment.calls)
                yield from self._replica_scheduler.execute_plan(
                    self.vectors, plan, sync_points, samples, segment.calls
                )
            else:
                yield from self._execute_in_batches(chunk, segment.calls)

    def _allocate_arena(self, slot_capacity: int) -> Array:
        batch_slot_count = self.gradient_batch_size * (1 + self._private_slot_count)
        slot_count = slot_capacity + batch_slot_count
        return self._backend.allocate_arena(slot_count, self._run_count, self._problem)

    def _load_plan(
        self, plan: ExecutionPlan, calls: Sequence[object]
    ) -> tuple[Sequence[Any], LaunchTable[Any]]:
        """Load `plan` into the executor, and return its jobs' samples and its launch table."""
        jobs = plan.jobs
        job_keys = derive_key(self._worker_keys[jobs.workers], jobs.minibatch_indices)
        samples = self._problem.sample_inputs(jobs.workers, job_keys)
        launch_table = self._executor.table_builder.build_table(
            self._array_backend, self.arena, plan, samples, calls
        )
        self._executor.load_plan(self.arena, self._step_sizes, plan, launch_table)
        return samples, launch_table

    def _execute_in_batches(
        self, operations: np.ndarray, calls: Sequence[object]
    ) -> Iterator[object]:
        """Plan and execute `operations`, and yield their markers.

        The executor runs everything that is compiled. The other sync points run eagerly here.
        """
        executor = self._executor
        is_gradient_compiled = executor.table_builder.gradient is not None
        plan = make_plan(
            operations, self.gradient_batch_size, self._slot_capacity, is_gradient_compiled
        )
        samples, launch_table = self._load_plan(plan, calls)
        target_slots = plan.jobs.target_slots
        if not is_gradient_compiled:  # upload once for the plan, and not for each batch
            target_slots = self._array_backend.upload(target_slots)
            if self._problem.is_traceable:
                samples = tuple(map(self._array_backend.upload, samples))

        eager_indices = np.flatnonzero(launch_table.row_counts == 0)
        for sync_index, job_start, job_count, call_index in zip(
            eager_indices.tolist(),
            plan.job_starts[eager_indices].tolist(),
            plan.job_counts[eager_indices].tolist(),
            plan.call_indices[eager_indices].tolist(),
            strict=True,
        ):
            executor.run_until(sync_index)
            executor.synchronize()
            if call_index == NO_CALL:
                self._execute_gradient_batch(plan.jobs, job_start, job_count, samples, target_slots)
                continue
            call = calls[call_index]
            if isinstance(call, FunctionCall):
                self.execute_call(call)
            else:
                yield call
        executor.run_until(len(plan.sync_positions))

    def _execute_gradient_batch(
        self,
        jobs: GradientJobs,
        job_start: int,
        job_count: int,
        samples: Sequence[Any],
        target_slots: Array,
    ) -> None:
        """Compute one batch eagerly. `target_slots` is `jobs.target_slots` on the device."""
        self._array_backend.heartbeat()
        vectors = self.vectors
        job_stop = job_start + job_count
        source_slot = int(jobs.source_slots[job_start])
        models = vectors[source_slot : source_slot + job_count]
        if job_count == 1:  # write directly to the target, which saves a copy
            target_slot = int(jobs.target_slots[job_start])
            gradients = vectors[target_slot : target_slot + 1]
        else:
            gradients = self._array_backend.empty(models.shape, models.dtype)
        inputs = [array[job_start:job_stop] for array in samples]
        self._problem.compute_gradients(
            self._array_backend, models, gradients, *inputs, *self._problem.constant_inputs
        )
        if job_count > 1:
            vectors[target_slots[job_start:job_stop]] = gradients

    def execute_call(self, call: FunctionCall) -> None:
        """Execute `call` eagerly, once for each active run.

        The function gets NumPy's arrays on a GPU too, since CuPy's have other semantics: they
        cannot be read-only, and a reduction returns a mutable array.

        Raises:
            AlgorithmError: If the function does not return one vector for each output.
        """
        vectors = self.vectors
        array_backend = self._array_backend
        values_by_argument = [
            array_backend.as_read_only(array_backend.download(vectors[argument]))
            if is_vector
            else [argument] * self._run_count
            for argument, is_vector in zip(call.arguments, call.is_vector, strict=True)
        ]
        vector_shape = (self._problem.parameter_count,)
        for run_index in self._active_runs:
            returned = call.function(*[values[run_index] for values in values_by_argument])
            results = returned if isinstance(returned, tuple) else (returned,)
            shapes = [getattr(result, "shape", None) for result in results]
            if shapes != [vector_shape] * len(call.outputs):
                raise AlgorithmError(
                    f"a function passed to server.apply must return {len(call.outputs)} array(s) "
                    f"of shape {vector_shape}, got shapes {shapes}",
                    code="invalid_apply_result",
                )
            for slot, result in zip(call.outputs, results, strict=True):
                vectors[slot, run_index] = array_backend.upload(result)
