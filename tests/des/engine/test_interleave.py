"""Interleaving local step sequences, or splitting them across plans, changes no result."""

import numpy as np
import pytest

from des.engine import engine, interleave
from des.engine.backend import Backend
from des.engine.executors import llvm_executor
from tests.helpers import RANDOM_WORKERS, simulate

CRASHES = {"failures": {"uptime": {"kind": "exponential", "mean": 60}, "downtime": 5}}
LOCAL_TRAINING = {
    "local_steps": 7,
    "balance_steps": True,
    "local_optimizer": "adamw",
    "proximal": 0.1,
}


def train_models(algorithm_name, mode, thread_count):
    result = simulate(
        mode,
        thread_count,
        workers={name: group | CRASHES for name, group in RANDOM_WORKERS.items()},
        workload={"kind": "quadratic", "dim": 3, "noise": 0.5},
        algorithm={"kind": algorithm_name} | LOCAL_TRAINING,
        step_size=[0.01, 0.05],
        stop={"time": 400},
    )
    return result.models


def schedule_in_tape_order(sequences, step_counts, batch_size):
    return [(sequence.start_position, 0, 0) for sequence in sequences]


@pytest.fixture
def batch_sizes(monkeypatch):
    """Return a list that receives the job count of each gradient batch that is planned."""
    job_counts = []
    make_plan = engine.make_plan

    def make_and_record_plan(*arguments):
        plan = make_plan(*arguments)
        job_counts.extend(plan.job_counts[plan.job_counts > 0])
        return plan

    monkeypatch.setattr(engine, "make_plan", make_and_record_plan)
    return job_counts


@pytest.mark.slow
@pytest.mark.parametrize("algorithm_name", ["scaffold", "dude", "uniform", "ringleader"])
@pytest.mark.parametrize("mode", ["plain", "compiled"])
def test_interleaving_batches_gradients_with_identical_results(
    algorithm_name, mode, batch_sizes, monkeypatch
):
    monkeypatch.setattr(llvm_executor, "_MIN_PARALLEL_GRADIENT_FLOPS", 0)
    monkeypatch.setattr(llvm_executor, "_MIN_THREAD_START_FLOPS", 0)
    expected = train_models(algorithm_name, mode, thread_count=2)
    assert np.mean(batch_sizes) > 1.3

    monkeypatch.setattr(Backend, "get_max_gradients_per_plan", lambda *_: 5)
    assert (train_models(algorithm_name, mode, thread_count=2) == expected).all()

    batch_sizes.clear()
    monkeypatch.setattr(interleave, "_schedule_sequences", schedule_in_tape_order)
    assert (train_models(algorithm_name, mode, thread_count=1) == expected).all()
    assert max(batch_sizes) == 1
