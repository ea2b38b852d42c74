"""Momentum and Adam, for the server and for workers. The caller applies the step size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from des.optim.transformation import StateAllocator, UpdateContext
from des.tape.tape import Slot
from workloads.common.type_aliases import Nanoseconds

# Maps a model version and a simulated time to the factor on the step size.
type StepSizeSchedule = Callable[[int, Nanoseconds], float]


@dataclass(frozen=True, slots=True)
class MomentumOptimizer:
    """Heavy-ball momentum: m ← decay·m + v. The result is m, or v + decay·m if `nesterov`."""

    decay: float
    nesterov: bool = False

    def init(self, allocate: StateAllocator) -> Slot:
        """Return the slot of the velocity m."""
        return allocate()

    def update(self, slot: Slot, velocity: Slot, context: UpdateContext) -> Slot:
        tape = context.tape
        tape.record_linear(velocity, velocity, self.decay, slot, context.scale)
        if not self.nesterov:
            return velocity
        return tape.record_linear(context.output_slot, slot, context.scale, velocity, self.decay)


class AdamState(NamedTuple):
    """The exponential moving averages of the update and of its elementwise square."""

    first_moment: Slot
    second_moment: Slot


@dataclass(frozen=True, slots=True)
class AdamOptimizer:
    """Adam: the result is m / (√s + epsilon), with m and s the bias-corrected moments.

    References:
        Kingma and Ba 2015.
    """

    beta1: float
    beta2: float
    epsilon: float

    def init(self, allocate: StateAllocator) -> AdamState:
        return AdamState(allocate(), allocate())

    def update(self, slot: Slot, state: AdamState, context: UpdateContext) -> Slot:
        tape, scale = context.tape, context.scale
        beta1, beta2 = self.beta1, self.beta2
        first, second = state
        tape.record_linear(first, first, beta1, slot, (1 - beta1) * scale)
        tape.record_add_squares(second, beta2, slot, (1 - beta2) * scale**2)
        first_correction = 1 / (1 - beta1**context.step_count)
        second_correction = (1 - beta2**context.step_count) ** -0.5  # applies to √s
        return tape.record_divide_by_sqrt(
            context.output_slot, first, first_correction, second, second_correction, self.epsilon
        )
