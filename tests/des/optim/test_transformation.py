"""The contract of `GradientTransformation`, for every implementation."""

import numpy as np
import pytest

from des.optim.compression import ClipByNorm, Quantize, SparsifyTopK
from des.optim.linear_transformations import AddDecayedWeights, AddProximalTerm, ScaleByWorkerWeight
from des.optim.optimizers import AdamOptimizer, MomentumOptimizer
from des.optim.transformation import UpdateContext, init_chain
from des.tape.tape import NO_SLOT, Tape


def get_written_slots(segment):
    slots = set(segment.operations["dst"].tolist()) - {NO_SLOT}
    return slots.union(*(call.outputs for call in segment.calls))


@pytest.mark.parametrize(
    "transformation",
    [
        MomentumOptimizer(0.9),
        MomentumOptimizer(0.9, nesterov=True),
        AdamOptimizer(0.9, 0.999, 1e-8),
        AddProximalTerm(0.1),
        AddDecayedWeights(0.1),
        ScaleByWorkerWeight([2.0]),
        ClipByNorm(1.0, is_per_step=True),
        SparsifyTopK(0.5),
        Quantize(4, np.uint64(1)),
    ],
    ids=lambda transformation: type(transformation).__name__,
)
def test_update_writes_only_output_slot_and_state(transformation):
    tape = Tape(is_recording=True)
    state_slots = []

    def allocate_state():
        state_slots.append(tape.allocate_zeros())
        return state_slots[-1]

    input_slot = tape.allocate_slot()
    context = UpdateContext(
        tape,
        output_slot=tape.allocate_slot(),
        step_count=1,
        local_step_index=1,
        local_model_slot=tape.allocate_slot(),
        sent_model_slot=tape.allocate_slot(),
    )
    [(update, state)] = init_chain([transformation], allocate_state)
    result_slot = update(input_slot, state, context)

    written_slots = get_written_slots(tape.take_segment())
    assert result_slot in written_slots
    assert written_slots <= {context.output_slot, *state_slots}
