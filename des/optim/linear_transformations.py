"""Transformations that scale an update or add a term to it."""

from collections.abc import Sequence
from dataclasses import dataclass

from des.optim.transformation import StatelessTransformation, UpdateContext
from des.tape.tape import NO_SLOT, Slot


@dataclass(frozen=True)
class AddProximalTerm(StatelessTransformation):
    """Adds FedProx's mu·(y − w) to a local gradient, for the local model y and the sent model w."""

    mu: float

    def update(self, slot: Slot, state: None, context: UpdateContext) -> Slot:
        if not context.local_step_index:  # y equals w
            return slot
        y, w = context.local_model_slot, context.sent_model_slot
        return context.tape.record_linear(context.output_slot, slot, 1.0, y, self.mu, w, -self.mu)


@dataclass(frozen=True)
class AddCorrection(StatelessTransformation):
    """Adds the algorithm's `local_correction` to a local gradient.

    It also sums the job's gradients without the correction in `uncorrected_sum_slot`. That slot is
    an output and not state: the first local step of each job overwrites it.
    """

    uncorrected_sum_slot: Slot

    def update(self, slot: Slot, state: None, context: UpdateContext) -> Slot:
        tape = context.tape
        previous_sum = self.uncorrected_sum_slot if context.local_step_index else NO_SLOT
        tape.record_linear(self.uncorrected_sum_slot, slot, 1.0, previous_sum)
        return tape.record_linear(context.output_slot, slot, 1.0, context.correction_slot)


@dataclass(frozen=True)
class AddDecayedWeights(StatelessTransformation):
    """Adds `weight_decay` times the local model. After Adam, this gives AdamW."""

    weight_decay: float

    def update(self, slot: Slot, state: None, context: UpdateContext) -> Slot:
        return context.tape.record_linear(
            context.output_slot, slot, 1.0, context.local_model_slot, self.weight_decay
        )


@dataclass(frozen=True)
class ScaleByWorkerWeight(StatelessTransformation):
    """Multiplies a message by its worker's element of `weights`."""

    weights: Sequence[float]

    def update(self, slot: Slot, state: None, context: UpdateContext) -> Slot:
        return context.tape.record_linear(context.output_slot, slot, self.weights[context.worker])
