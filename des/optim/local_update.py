"""Local training: the steps that a worker takes from the model that it was sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from des.optim.linear_transformations import AddCorrection, AddDecayedWeights, AddProximalTerm
from des.optim.optimizers import StepSizeSchedule
from des.optim.transformation import Chain, GradientTransformation, UpdateContext, init_chain
from des.tape.tape import NO_SLOT, Slot, Tape
from des.tape.vectors import Vector
from workloads.common.type_aliases import Nanoseconds


class LocalJob(Protocol):
    """The attributes of the server's `Job` that local training uses. That class describes them."""

    worker: int
    index: int
    model_version: int
    sent_ns: Nanoseconds
    slot: Slot
    correction_slot: Slot
    ready_position: int


class LocalUpdateConfig(NamedTuple):
    """The rule for a step of the local model y, which starts at the sent model w.

        y ← y − η·(optimizer(gradient + proximal·(y − w) + correction) + weight_decay·y)

    Attributes:
        local_steps: The number of steps in a job, for each worker.
        schedule: The factor on η, which is evaluated when the job is sent.
        local_step_size: If given, it replaces η and its schedule, and the message is the mean of
            the steps' directions instead of their sum.
        proximal: The coefficient of the proximal term.
        get_correction: The algorithm's `local_correction`, if it defines one.
        optimizer: The local optimizer, or None for SGD without momentum.
        weight_decay: The coefficient of decoupled weight decay.
        keep_state: Whether a worker keeps its optimizer's state from one job to the next.
    """

    local_steps: Sequence[int]
    schedule: StepSizeSchedule | None
    local_step_size: float | None
    proximal: float
    get_correction: Callable[[int], Vector | None] | None
    optimizer: GradientTransformation[Any] | None
    weight_decay: float
    keep_state: bool


@dataclass(slots=True)
class _OptimizerState:
    """The transformations of one worker's local gradients, with their state."""

    chain: Chain
    step_count: int = 0
    ready_position: int = 0  # the tape position after the last job that changed this state


class LocalUpdate:
    """Records a job's local steps as a step sequence, which the engine may interleave with others.

    Attributes:
        config: The rule for a local step.
        is_single_gradient: Whether every message is just the gradient at the sent model. The
            caller then records that gradient itself, and must not call `record_steps`.
        needs_job_callbacks: Whether `begin_job` and `end_job` must be called for every job.
    """

    def __init__(self, tape: Tape, config: LocalUpdateConfig) -> None:
        self._tape = tape
        self.config = config
        has_correction = config.get_correction is not None
        has_optimizer = config.optimizer is not None
        self.is_single_gradient = max(config.local_steps) == 1 and not (
            has_correction or has_optimizer
        )
        self.needs_job_callbacks = has_correction or (
            tape.is_recording and not self.is_single_gradient
        )

        # Private slots: each step sequence has its own copy of these.
        self._model_slot = self._gradient_slot = NO_SLOT
        self._direction_sum_slot = self._uncorrected_sum_slot = NO_SLOT
        if not self.is_single_gradient:
            self._model_slot = tape.allocate_private_slot()
            self._gradient_slot = tape.allocate_private_slot()
            self._direction_sum_slot = tape.allocate_private_slot()
        if has_correction:
            self._uncorrected_sum_slot = tape.allocate_private_slot()

        self._context = UpdateContext(tape, output_slot=self._gradient_slot)
        self._transformations = self._build_transformations()
        # State is either persistent, with a chain for each worker, or private and reset per job.
        self._has_persistent_state = has_optimizer and config.keep_state
        self._worker_states: dict[int, _OptimizerState] = {}
        self._private_state_slots: list[Slot] = []
        self._private_chain: Chain = []
        if not self._has_persistent_state:
            self._private_chain = init_chain(self._transformations, self._allocate_private_state)

    def begin_job(self, job: LocalJob) -> None:
        """Copy the algorithm's current correction for `job`, which has just been sent."""
        tape = self._tape
        job.correction_slot = NO_SLOT
        if self.config.get_correction:
            correction = self.config.get_correction(job.worker)
            source_slot = NO_SLOT if correction is None else correction.slot
            job.correction_slot = tape.record_linear(tape.allocate_slot(), source_slot)
        job.ready_position = tape.position

    def end_job(self, job: LocalJob) -> None:
        """Release the slot that `begin_job` allocated."""
        self._tape.release_slot(job.correction_slot)

    def record_steps(self, job: LocalJob) -> None:
        """Record the local steps of `job`, which replace the model in `job.slot` by the message.

        They also replace the correction in `job.correction_slot`, if there is one, by the mean of
        the uncorrected gradients.
        """
        tape, config, context = self._tape, self.config, self._context
        start_position = tape.position
        step_count = config.local_steps[job.worker]
        local_step_size = config.local_step_size
        schedule_factor = self._compute_schedule_factor(job)
        state = self._get_optimizer_state(job.worker)
        chain = state.chain
        model = context.sent_model_slot = job.slot
        context.correction_slot = job.correction_slot
        direction_sum = NO_SLOT  # of the steps before the current one

        tape.record_buffer_copy(self._gradient_slot, job.slot)
        for step_index in range(step_count):
            batch_index = job.index * step_count + step_index
            direction = tape.record_gradient_at(self._gradient_slot, model, job.worker, batch_index)
            if chain:
                state.step_count = context.step_count = state.step_count + 1
                context.local_step_index = step_index
                context.local_model_slot = model
                for update, transformation_state in chain:
                    direction = update(direction, transformation_state, context)
            if step_index == step_count - 1:
                break  # the message needs the last direction, but not the model after it
            direction_sum = tape.record_linear(
                self._direction_sum_slot, direction, 1.0, direction_sum
            )
            if local_step_size:
                tape.record_linear(self._model_slot, model, 1.0, direction, -local_step_size)
            else:
                tape.record_step(self._model_slot, model, direction, schedule_factor)
            model = self._model_slot

        scale = 1 / step_count if local_step_size else 1.0
        tape.record_linear(job.slot, direction, scale, direction_sum, scale)
        tape.record_buffer_copy(job.slot, self._gradient_slot)
        if config.get_correction:
            tape.record_linear(job.correction_slot, self._uncorrected_sum_slot, 1 / step_count)
        tape.end_step_sequence(max(job.ready_position, state.ready_position), start_position)
        state.ready_position = tape.position

    def record_delta(self, output_slot: Slot, job: LocalJob) -> None:
        """Convert the message of `job` to Δ, the sent model minus the final local model."""
        if local_step_size := self.config.local_step_size:
            scale = local_step_size * self.config.local_steps[job.worker]
            self._tape.record_linear(output_slot, job.slot, scale)
        else:
            schedule_factor = self._compute_schedule_factor(job)
            self._tape.record_multiply_by_step_size(output_slot, job.slot, schedule_factor)

    def _build_transformations(self) -> list[GradientTransformation[Any]]:
        """Return the transformations that turn a local gradient into the direction of a step."""
        config = self.config
        transformations: list[GradientTransformation[Any]] = []
        if config.proximal:
            transformations.append(AddProximalTerm(config.proximal))
        if config.get_correction:
            transformations.append(AddCorrection(self._uncorrected_sum_slot))
        if config.optimizer:
            transformations.append(config.optimizer)
        if config.weight_decay:
            transformations.append(AddDecayedWeights(config.weight_decay))
        return transformations

    def _compute_schedule_factor(self, job: LocalJob) -> float:
        schedule = self.config.schedule
        return schedule(job.model_version, job.sent_ns) if schedule else 1.0

    def _get_optimizer_state(self, worker: int) -> _OptimizerState:
        """Return the persistent state of `worker`, or else the private state, reset to zero."""
        if not self._has_persistent_state:
            for slot in self._private_state_slots:
                self._tape.record_linear(slot)
            return _OptimizerState(self._private_chain)
        if worker not in self._worker_states:
            chain = init_chain(self._transformations, self._allocate_persistent_state)
            self._worker_states[worker] = _OptimizerState(chain)
        return self._worker_states[worker]

    def _allocate_private_state(self) -> Slot:
        """Return a private slot, which `_get_optimizer_state` zeroes at the start of each job."""
        slot = self._tape.allocate_private_slot()
        self._private_state_slots.append(slot)
        return slot

    def _allocate_persistent_state(self) -> Slot:
        # The engine may move the step sequence earlier, so it cannot take a recycled slot.
        return self._tape.record_linear(self._tape.allocate_unused_slot())
