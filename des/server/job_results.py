"""Lazy evaluation of jobs: a message is recorded on the tape when the algorithm first reads it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from des.optim.linear_transformations import ScaleByWorkerWeight
from des.optim.local_update import LocalUpdate
from des.optim.transformation import GradientTransformation, UpdateContext, init_chain
from des.server.job import UNREAD, USED, Job, ResultState
from des.server.run_statistics import StalenessTracker
from des.tape.errors import AlgorithmError
from des.tape.tape import MODEL_SLOT, NO_SLOT, Slot, Tape
from des.tape.vectors import Vector, allocate_temporary, borrow_vector, expire_temporaries


class JobResults:
    """Provides the vectors of the job that is being handled, and counts the gradients used.

    Args:
        tape: The tape to record on.
        local_update: The computation of a message from the sent model.
        transformations: Applied to each message in order, before the worker's weight. Each must
            leave its result in the context's `output_slot`.
        weights: The weight of each worker, with a mean of 1, or None if they are equal.
        staleness_tracker: Receives the staleness of each job that is used.

    Attributes:
        readable_job: The only job whose vectors may be read at present, if any.
        gradient_count: The number of mini-batch gradients in the used and reserved jobs.
    """

    def __init__(
        self,
        tape: Tape,
        local_update: LocalUpdate,
        transformations: Sequence[GradientTransformation[Any]],
        weights: Sequence[float] | None,
        staleness_tracker: StalenessTracker,
    ) -> None:
        self._tape = tape
        self.local_update = local_update
        self.staleness_tracker = staleness_tracker
        self.local_steps = local_update.config.local_steps
        self._is_single_gradient = local_update.is_single_gradient
        self.weights = weights or [1.0] * len(self.local_steps)
        if weights:
            transformations = [*transformations, ScaleByWorkerWeight(weights)]
        self._chain = init_chain(transformations, tape.allocate_zeros)
        self._context = UpdateContext(tape)
        self.readable_job: Job | None = None
        self.gradient_count = 0

    def use_message(self, job: Job) -> Slot:
        """Return the slot of the message of `job`, recording its computation on the first call."""
        # This runs for every job, so its stages are inline rather than in methods.
        if job is not self.readable_job:
            _raise_unreadable(job)
        if job.result_state is not UNREAD:
            return job.slot
        job.result_state = USED
        local_step_count = self.local_steps[job.worker]
        self.gradient_count += local_step_count
        if job.staleness >= self.staleness_tracker.tau_max:
            self.staleness_tracker.tau_max = job.staleness + 1

        tape = self._tape
        if not tape.is_recording:
            return job.slot
        if job.slot == NO_SLOT and job.snapshot:  # see `Dispatcher.register_repeat_job`
            job.slot = job.slot_to_free = tape.record_send(job.snapshot.slot)
            job.ready_position = tape.position
        if self._is_single_gradient:
            tape.record_gradient(job.slot, job.worker, job.index)
        else:
            self.local_update.record_steps(job)
        if tape.has_buffers:
            tape.record_buffer_copy(MODEL_SLOT, job.slot)
        if self._chain:
            context = self._context
            context.output_slot = job.slot
            context.worker = job.worker
            context.job_index = job.index
            context.local_step_count = local_step_count
            for update, state in self._chain:
                update(job.slot, state, context)
        return job.slot

    def reserve_message(self, job: Job) -> None:
        """Count `job` as used, without recording its computation, and make it unreadable."""
        self.readable_job = None
        job.result_state = ResultState.RESERVED
        self.gradient_count += self.local_steps[job.worker]
        self.staleness_tracker.tau_max = max(self.staleness_tracker.tau_max, job.staleness + 1)

    def cancel_reservation(self, job: Job) -> None:
        """Make the reserved `job` unread again. Its staleness stays in `tau_max`."""
        job.result_state = UNREAD
        self.gradient_count -= self.local_steps[job.worker]

    def use_deferred_job(self, job: Job, action: Callable[[Job], None]) -> None:
        """Call `action(job)` with `job` readable, and use the job even if `action` does not.

        The temporaries that `action` creates expire when it returns, so that a loop over many jobs
        reuses the same slots. Those of the calling method stay valid.
        """
        tape = self._tape
        outer_job = self.readable_job
        outer_temporaries = tape.temporaries[:]
        self.readable_job = job
        tape.temporaries.clear()
        action(job)
        self.use_message(job)
        expire_temporaries(tape)
        self.readable_job = outer_job
        tape.temporaries += outer_temporaries

    # The implementations of the properties of `Job`, which documents them.

    def read_gradient(self, job: Job) -> Vector:
        return borrow_vector(self._tape, self.use_message(job))

    def read_delta(self, job: Job) -> Vector:
        self.use_message(job)
        delta = allocate_temporary(self._tape)
        self.local_update.record_delta(delta.slot, job)
        return delta

    def read_uncorrected_gradient(self, job: Job) -> Vector:
        if not self.local_update.config.get_correction:
            raise AlgorithmError(
                "job.uncorrected_gradient requires the algorithm to define `local_correction`",
                code="missing_local_correction",
            )
        self.use_message(job)
        return borrow_vector(self._tape, job.correction_slot)

    def read_model(self, job: Job) -> Vector:
        if job is not self.readable_job and job.result_state is not ResultState.RESERVED:
            _raise_unreadable(job)
        if job.snapshot is None:
            raise AlgorithmError(
                "job.model and job.local_model require `keeps_models = True` in the algorithm's "
                "class",
                code="model_not_kept",
            )
        return borrow_vector(self._tape, job.snapshot.slot)

    def read_local_model(self, job: Job) -> Vector:
        sent_model = self.read_model(job)
        result = self.read_delta(job)  # a new temporary, so it can be overwritten
        self._tape.record_linear(
            result.slot, sent_model.slot, 1.0, result.slot, -1 / self.weights[job.worker]
        )
        return result


def _raise_unreadable(job: Job) -> NoReturn:
    raise AlgorithmError(
        f"the vectors of a job (of worker {job.worker}) can be read only during its own "
        "on_arrival, or after server.hold(job) only in the action that is passed to use(); "
        "store its gradient in a table or a server.vector()",
        code="job_not_readable",
    )


class DeferredJob:
    """An unread job that `server.hold` has kept beyond its `on_arrival`.

    Resolve it once, with `use` or `lose`. Unless it is lost, it counts as used.

    Args:
        job: The job that is being handled.
        job_results: The source of its vectors.
        on_resolved: Called with whether the job was lost, to free its slots and log its outcome.
    """

    def __init__(
        self, job: Job, job_results: JobResults, on_resolved: Callable[[bool], None]
    ) -> None:
        self._job = job
        self._job_results = job_results
        self._on_resolved = on_resolved
        self._is_resolved = False
        job_results.reserve_message(job)

    def use(self, action: Callable[[Job], None]) -> None:
        """Call `action(job)`, which may read the job's vectors as `on_arrival` could.

        Args:
            action: Called at once. Vectors that it creates expire when it returns.

        Raises:
            AlgorithmError: If the job has already been used or lost.
        """
        self._mark_resolved()
        self._job_results.use_deferred_job(self._job, action)
        self._on_resolved(False)

    def lose(self) -> None:
        """Drop the job without computing it, and log it as `lost`.

        Raises:
            AlgorithmError: If the job has already been used or lost.
        """
        self._mark_resolved()
        self._on_resolved(True)

    def _mark_resolved(self) -> None:
        if self._is_resolved:
            raise AlgorithmError(
                "use() or lose() was already called for this held job of worker "
                f"{self._job.worker}; call one of them once",
                code="job_already_resolved",
            )
        self._is_resolved = True
        self._job_results.cancel_reservation(self._job)
