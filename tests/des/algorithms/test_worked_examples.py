"""A few updates of each algorithm, against values that are derived step by step in comments.

Unless a test says otherwise, the gradients are g0(w) = w and g1(w) = w − 8, w starts at 8, the
step size is 1/2, and the two workers take 1 s and 2 s.
"""

import numpy as np
import pytest

from tests.helpers import make_constant_workers, simulate

# The algorithm, the time at which the run stops, and the final model.
CASES = [
    # t=2: table (8, 0), w=6. t=3: (6, 0), w=4.5. t=4: (4.5, 0), w=3.375; (4.5, -2), w=2.75.
    ("dude", 4, 2.75),
    # t=1: (8, 0), w=6. t=2: (6, 0), w=4.5; then g1 = 0 arrives, w=3.
    ({"kind": "dude", "start": "zeros"}, 2, 3),
    # t=3: as for dude, w=4.5. t=4: worker 1's entry has expired, so g=4.5, w=2.25; then w=1.625.
    ({"kind": "dude", "max_age": 1}, 4, 1.625),
    # t=2: mean 4, w=6. t=4: mean (6 - 2)/2, w=5.
    ("sync", 4, 5),
    # Only worker 0 ever reports before the round ends: w = 8, 4, 2.
    ({"kind": "sync", "wait_for": 1}, 2, 2),
    ({"kind": "sync", "deadline": 1.5}, 3, 2),
    # w = 4, 2, 2 (g1 = 0), 1, 0.5; then g1 = 2 - 8 arrives.
    ("asgd", 4, 3.5),
    # Round trips 1 and 2: s_H = 4/3, scales 1/3 and 2/3. 8 - 4/3 = 20/3; times 5/6 = 50/9; g1 = 0.
    ("rescaled", 2, 50 / 9),
    # As for asgd, but worker 1's gradients (staleness 2) are discarded: w = 4, 2, 1, 0.5.
    ({"kind": "ringmaster", "threshold": 2}, 4, 0.5),
    # t=2: batch (8, 8), w=4; g1 is stale. t=4: batch (4, 4), w=2; g1 is stale again.
    ({"kind": "rennala", "batch": 2}, 4, 2),
    # t=2: means 8 and 0, w=6. t=4: means 6 and -2, w=5.
    ("malenia", 4, 5),
    # Counts (2, 1) have the harmonic mean 4/3; (4, 2) at t=4 have 8/3. One step, along 4.
    ({"kind": "malenia", "threshold": 2}, 4, 6),
    # t=2: w=6, sent to worker 1. t=3: w=4, sent to worker 0. t=4: table (4, -2), w=3.5.
    ("ringleader", 4, 3.5),
    # t=2: buffer (8, 8), w=4. t=3: buffer (0, 4), w=3. t=4: buffer (3, -4), w=3.25.
    ({"kind": "fedbuff", "buffer": 2}, 4, 3.25),
    # The same, but the -4 has staleness 1, and so half the weight: 3 - (3 - 2)/4.
    ({"kind": "fedbuff", "buffer": 2, "staleness_exponent": 1}, 4, 2.75),
    # Local models 4, 3, 8: w = 6, 4.5, 6.25.
    ("fedasync", 2, 6.25),
    # The same, but the last has staleness 2, so its mixing fraction is 1/6.
    ({"kind": "fedasync", "staleness_exponent": 1}, 2, 4.5 + 3.5 / 6),
    # t=2: buffer (8, 0), w=6, h=4. t=3: buffer (0, 6 - 8), a step along 4 - 1, w=4.5.
    ({"kind": "ca2fl", "buffer": 2}, 3, 4.5),
    # Both workers reply within each round of 2 s, so it equals sync.
    ({"kind": "mifa", "deadline": 2}, 4, 5),
    # Both gradients of worker 0 are clipped to 2: w = 7, 6.
    ({"kind": "asgd", "clip": 2}, 2, 6),
    # A job takes twice as long. Its gradients are 8 and, after a local step to 6, 6: mean 7.
    ({"kind": "asgd", "local_steps": 2, "local_step_size": 0.25}, 2, 4.5),
    # The local model is 8, 4, 2: w = (8 + 2)/2.
    ({"kind": "fedasync", "local_steps": 2}, 2, 5),
]


def simulate_example(algorithm, time, compute_times=(1, 2), centers=(0, 8), **options):
    return simulate(
        workers=make_constant_workers(*compute_times),
        workload={"kind": "quadratic", "centers": list(centers), "start": 8},
        algorithm=algorithm,
        step_size=0.5,
        stop={"time": time},
        **options,
    )


@pytest.mark.parametrize("mode", ["plain", "compiled"])
@pytest.mark.parametrize(("algorithm", "time", "expected"), CASES)
def test_final_model_matches_worked_example(algorithm, time, expected, mode):
    assert simulate_example(algorithm, time, mode=mode).w[0] == pytest.approx(expected, abs=1e-12)


def test_delay_adaptive_scales_step_by_staleness():
    # Worker 0 halves w four times, to 0.5. Then g1 = 8 - 4 arrives with staleness 4: half a step.
    result = simulate_example("delay_adaptive", 4, compute_times=(1, 4), centers=(0, 4))
    assert result.w[0] == -0.5


def test_mifa_reuses_entry_of_worker_that_is_down():
    # Round 1: table (8, 0), w=6. Round 2, without worker 1: table (6, 0), w=4.5.
    incidents = [{"at": 2.5, "workers": 1, "down": True}]
    assert simulate_example({"kind": "mifa", "deadline": 2}, 4, incidents=incidents).w[0] == 4.5


@pytest.mark.parametrize("algorithm", ["uniform", "shuffled"])
def test_queued_job_computes_on_model_from_time_of_sending(algorithm):
    # With identical workers, each gradient equals the sent model, whichever worker computes it.
    result = simulate_example(
        algorithm, 40, compute_times=(1, 1), centers=(0, 0), evaluate={"every_updates": 1}
    )
    expected_models = [8.0]
    for job in result.events.query("outcome == 'used'").itertuples():
        expected_models.append(expected_models[-1] - expected_models[job.model_version] / 2)
    assert expected_models[:3] == [8, 4, 0]
    assert result.w[0] == pytest.approx(expected_models[-1], abs=1e-12)


@pytest.mark.parametrize(("algorithm", "tolerance"), [("uniform", 150), ("shuffled", 1)])
def test_recipients_are_independent_of_worker_speed(algorithm, tolerance):
    result = simulate(
        workers=make_constant_workers(1, 3, 9), algorithm=algorithm, stop={"updates": 3000}
    )
    assert np.abs(result.workers["jobs"] - 1001).max() <= tolerance
    was_queued = result.events["compute_started_at"] > result.events["delivered_at"]
    assert was_queued.any()
