"""The server's model: its version, and the three kinds of update."""

from collections.abc import Callable
from typing import Any

from des.optim.optimizers import StepSizeSchedule
from des.optim.transformation import GradientTransformation, UpdateContext
from des.server.protocols import Transport
from des.tape.tape import MODEL_SLOT, NO_SLOT, Slot, Tape
from des.tape.vectors import Vector


class GlobalModel:
    """The server's model w. `Server` exposes its updates as `step`, `move` and `update`.

    Args:
        tape: The tape to record on.
        transport: The source of the simulated time, for the schedule.
        optimizer: The server's optimizer, or None for SGD without momentum.
        schedule: The factor on the step size η, or None if it is constant.
        server_rate: The factor r on every change of the model.

    Attributes:
        version: The number of updates so far.
    """

    def __init__(
        self,
        tape: Tape,
        transport: Transport,
        optimizer: GradientTransformation[Any] | None,
        schedule: StepSizeSchedule | None,
        server_rate: float,
    ) -> None:
        self.version = 0
        self._tape = tape
        self._transport = transport
        self._schedule = schedule
        self._server_rate = server_rate
        self._optimizer = optimizer
        self._optimizer_state = None
        self._context = UpdateContext(tape)
        if optimizer:
            self._optimizer_state = optimizer.init(tape.allocate_zeros)
            self._context.output_slot = tape.allocate_zeros()
        self._callback_version = 0  # no update produces version 0
        self._version_callback: Callable[[], None] = lambda: None

    def set_version_callback(self, version: int, callback: Callable[[], None]) -> None:
        """Call `callback` right after the update that produces `version`, in place of any other."""
        self._callback_version = version
        self._version_callback = callback

    def step(self, direction: Vector, scale: float = 1.0) -> None:
        """Make one update, w ← w − r·η·scale·direction, through the optimizer and its schedule.

        η is the run's step size, and r is `server_rate`.

        Args:
            direction: A vector that contains no step size, such as `job.gradient`.
            scale: The factor on `direction`, applied before the optimizer.
        """
        slot = direction.slot
        if self._tape.is_recording:
            if self._optimizer:
                slot = self._apply_optimizer(slot, scale)
                scale = 1.0
            if self._schedule:
                scale *= self._schedule(self.version, self._transport.now)
            self._tape.record_step(MODEL_SLOT, MODEL_SLOT, slot, scale * self._server_rate)
        # `_increment_version`, inlined because most algorithms step once per job.
        self.version += 1
        if self.version == self._callback_version:
            self._version_callback()

    def move(self, change: Vector, scale: float = 1.0) -> None:
        """Make one update, w ← w − r·scale·change, where r is `server_rate`.

        Momentum and Adam apply to `change` / η, so that they see a direction, as in `step`.

        Args:
            change: A vector that contains the step size and its schedule, such as `job.delta`.
            scale: The factor on `change`, applied before the optimizer.
        """
        tape = self._tape
        slot = change.slot
        if self._optimizer and tape.is_recording:
            unscaled = tape.record_divide_by_step_size(self._context.output_slot, slot)
            direction = self._apply_optimizer(unscaled, scale)
            tape.record_step(MODEL_SLOT, MODEL_SLOT, direction, self._server_rate)
        else:
            tape.record_linear(MODEL_SLOT, MODEL_SLOT, 1.0, slot, -scale * self._server_rate)
        self._increment_version()

    def replace(self, model: Vector) -> None:
        """Make one update, w ← w + r·(model − w), where r is `server_rate`.

        It bypasses the optimizer and the schedule.

        Args:
            model: The new model, if `server_rate` is 1.
        """
        rate = self._server_rate
        old_model = NO_SLOT if rate == 1 else MODEL_SLOT
        self._tape.record_linear(MODEL_SLOT, model.slot, rate, old_model, 1 - rate)
        self._increment_version()

    def _apply_optimizer(self, slot: Slot, scale: float) -> Slot:
        """Return the slot of the optimizer's direction for `scale` times the vector in `slot`."""
        assert self._optimizer
        context = self._context
        context.step_count = self.version + 1
        context.scale = scale
        return self._optimizer.update(slot, self._optimizer_state, context)

    def _increment_version(self) -> None:
        self.version += 1
        if self.version == self._callback_version:
            self._version_callback()
