"""The conditions under which the answer warns, and the data in each warning."""

import re

import numpy as np
import pytest

import des
from tests.analysis.helpers import get_messages
from tests.analysis.result_builders import (
    TARGET,
    add_diverging_neighbors,
    make_grid_runs,
    make_results,
    make_run,
    make_seed_runs,
)
from tests.helpers import make_constant_workers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faster_time", "options", "has_warning"),
    [
        (10, {}, True),
        (39, {}, True),
        (40, {}, False),  # The best step size may have met the target at 50 s, and 40 is 80% of it.
        (10, {"tune": "time_to_target"}, False),
    ],
)
def test_warning_if_tuning_on_loss_hides_a_faster_step_size(faster_time, options, has_warning):
    runs = [
        make_run(step_size=0.1, drop_time=51, loss=0.1),
        make_run(step_size=0.2, drop_time=faster_time, loss=0.4),
    ]
    messages = get_messages(make_results(runs, target=TARGET), **options)
    assert ("faster_step_size" in messages) == has_warning
    if has_warning:
        assert re.search(f"{faster_time} s.*51 s", messages["faster_step_size"])


@pytest.mark.parametrize(
    ("label", "has_hint"),
    [("dude", True), ("custom", True), ("dude(start=zeros)", False), ("sync", False)],
)
def test_run_without_updates_is_not_attributed_to_the_grid(label, has_hint):
    runs = make_grid_runs(label, {0.1: [1.0], 0.2: [1.0]}, updates=0)
    messages = get_messages(make_results(runs, algorithm={"kind": "dude", "label": "custom"}))
    assert "1 run " in messages["no_updates"]
    assert not {"grid_edge", "single_step_size"} & messages.keys()
    assert ("`start: zeros`" in messages.get("no_updates_hint", "")) == has_hint


def test_unreached_target_is_reported_with_the_best_value():
    runs = add_diverging_neighbors(make_seed_runs("dude", loss=[0.1] * 3))
    runs += make_seed_runs("sync", loss=[0.5] * 3)
    messages = get_messages(make_results(runs, target={"loss": 0.01}))
    assert re.search(r"loss ≤ 0\.01\D+0\.1\b", messages["target_never_met"])


def test_group_that_always_misses_the_deadline_is_named(working_directory):
    scenario = {
        "workers": make_constant_workers(1, 1) | {"late": {"compute": 9}},
        "workload": {"kind": "quadratic"},
        "step_size": 0.1,
        "stop": {"time": 30},
        "vary": {"algorithm": ["asgd", {"kind": "sync", "deadline": 2, "label": "strict"}]},
    }
    message = get_messages(des.run(scenario, "out"))["unused_group"]
    assert re.search(r"\blate\b.*\bstrict\b", message)
    assert "asgd" not in message


def test_local_training_differences_and_run_diagnostics_are_reported(tmp_path):
    partition = {"kind": "dirichlet", "alpha": 0.3}
    algorithms = ["scaffold", "asgd", {"kind": "fedavg", "concurrency": 2, "label": "sampled"}]
    scenario = {
        "workers": {"all": {"count": 4, "compute": 1}},
        "workload": {"kind": "mlp", "data": "digits", "partition": partition, "weights": "samples"},
        "step_size": 0.1,
        "stop": {"updates": 2},
        "vary": {"algorithm": algorithms},
    }
    results = des.run(scenario, tmp_path / "out")
    step_counts = np.ceil(results.workers["samples"] / 32).astype(int)
    messages = get_messages(results)
    epoch_part, single_step_part = messages["different_local_training"].split(";")
    assert re.search(
        rf"\b{step_counts.min()}\D+{step_counts.max()}\b.*sgd.*scaffold.*sampled", epoch_part
    )
    assert re.search(r"\b1\b.*sgd.*asgd", single_step_part)
    for scenario_key in ("`loss`", "`weights: samples`"):
        [line] = [line for line in messages["run_diagnostic"].splitlines() if scenario_key in line]
        assert "sampled" in line
        assert "scaffold" not in line
        assert "asgd" not in line

    asgd_messages = get_messages(results, where={"algorithm": "asgd"})
    assert not {"different_local_training", "run_diagnostic"} & asgd_messages.keys()
