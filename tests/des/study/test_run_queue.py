"""`step_size: auto` and tuned options in complete studies."""

import itertools

import numpy as np
import pytest

import analysis
import des
from des.study.recorder import Recorder
from tests.analysis.helpers import get_messages
from tests.helpers import RANDOM_WORKERS, assert_same_results, make_constant_workers

NOISY_STUDY = {
    "replicates": 3,
    "workers": RANDOM_WORKERS,
    "workload": {"kind": "quadratic", "dim": 4, "noise": 0.3},
    "stop": {"time": 60},
    "evaluate": {"points": 20},
    "vary": {"algorithm": ["dude", "sync"]},
}
TARGET_STUDY = NOISY_STUDY | {"target": {"gap": 0.02}, "stop": {"time": 60, "target": True}}


def build_quadratic_scenario(curvature, **overrides):
    """Return a noiseless scenario in which one step of size 1 / `curvature` is optimal."""
    return {
        "workers": make_constant_workers(1),
        "workload": {"kind": "quadratic", "centers": [0], "curvatures": [curvature], "start": 1},
        "stop": {"time": 3},
        **overrides,
    }


@pytest.mark.parametrize("curvature", [0.003, 1.1, 3000])
def test_search_is_the_default_and_matches_an_exhaustive_scan(working_directory, curvature):
    row = analysis.summary(des.run(build_quadratic_scenario(curvature), "out")).iloc[0]
    step_sizes = 2.0 ** (np.arange(-60, 21) / 2)
    assert row.step_size == step_sizes[np.abs(1 - step_sizes * curvature).argmin()]
    assert row.gap == pytest.approx(curvature / 2 * (1 - row.step_size * curvature) ** 6)


def test_answer_reports_the_limit_when_every_step_size_diverges(working_directory):
    message = get_messages(des.run(build_quadratic_scenario(1e14), "out"))["search_limit"]
    assert "2^-30" in message
    assert "diverged" in message


def test_searched_run_equals_the_run_with_that_explicit_step_size(working_directory):
    scenario = NOISY_STUDY | {"vary": {}}
    results = des.run(scenario, "searched")
    assert results.manifest["complete"]
    assert results.runs["searched"].all()
    best_runs = analysis.best_runs(results)
    explicit_runs = des.run(scenario | {"step_size": best_runs["step_size"][0]}, "explicit").runs
    assert explicit_runs["run"].tolist() == best_runs["run"].tolist()
    np.testing.assert_allclose(explicit_runs["loss"], best_runs["loss"], rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [NOISY_STUDY, TARGET_STUDY], ids=["loss", "stop.target"])
def test_resumed_search_equals_an_uninterrupted_one(working_directory, scenario, monkeypatch):
    des.run(scenario, "uninterrupted")
    original_record_result = Recorder.record_result
    call_numbers = itertools.count(1)

    def record_result_or_fail(*args):
        if next(call_numbers) % 5 == 0:
            raise OSError("injected failure")
        original_record_result(*args)

    monkeypatch.setattr(Recorder, "record_result", record_result_or_fail)
    interruption_count = 0
    while interruption_count < 20:
        try:
            des.run(scenario, "resumed")
            break
        except OSError:
            interruption_count += 1
    assert 2 <= interruption_count < 20
    assert_same_results("uninterrupted", "resumed")


@pytest.mark.slow
def test_search_that_gains_seeds_equals_a_fresh_one(working_directory):
    des.run(TARGET_STUDY, "grown")
    grown = des.run(TARGET_STUDY | {"replicates": 5}, "grown")
    fresh = des.run(TARGET_STUDY | {"replicates": 5}, "fresh")
    assert set(grown.runs.query("asked")["run"]) == set(fresh.runs["run"])
    assert analysis.answer(grown).splitlines()[0] == analysis.answer(fresh).splitlines()[0]


@pytest.mark.slow
def test_server_rate_is_searched_for_local_steps_unless_it_is_specified(working_directory):
    algorithms = ["dude", {"kind": "asgd", "server_rate": 1}, "sync"]
    scenario = NOISY_STUDY | {
        "stop": {"time": 200},
        "evaluate": {"points": 1},
        "vary": {"algorithm": algorithms, "algorithm.local_steps": [5]},
    }
    results = des.run(scenario, "searched")
    rate_counts = results.runs.groupby("algorithm")["tuned.server_rate"].nunique()
    assert rate_counts["dude"] >= 3
    assert not rate_counts.drop("dude").any()
    assert analysis.winners(results)["verdict"][0] != "untuned"

    grid_results = des.run(scenario | {"step_size": [1e-6, 0.02, 10]}, "grid")
    assert analysis.winners(grid_results)["verdict"][0] == "untuned"
    message = get_messages(grid_results)["untuned_server_rate"]
    for name in ("dude", "`step_size: auto`", "`server_rate: {tune"):
        assert name in message


def test_values_of_a_tuned_option_form_one_summary_row(working_directory):
    # One update of size 0.25 × server_rate starts at 1, and the rate 3.5 ends closest to 0.
    algorithm = {"kind": "asgd", "server_rate": {"tune": [1, 3.5, 6]}}
    scenario = build_quadratic_scenario(1, algorithm=algorithm, step_size=0.25, stop={"updates": 1})
    results = des.run(scenario, "out")
    [row] = analysis.summary(results).to_dict("records")
    assert (row["algorithm"], row["tuned.server_rate"], row["gap"]) == ("asgd", 3.5, 0.125**2 / 2)
    assert not {"option_edge", "grid_edge"} & get_messages(results).keys()

    smaller_step_scenario = des.Scenario.load("out/scenario.yaml", {"step_size": 0.125})
    message = get_messages(des.run(smaller_step_scenario, "smaller_step"))["option_edge"]
    assert "server_rate" in message
    assert "largest" in message


@pytest.mark.slow
def test_check_and_run_print_the_estimated_run_count(run_cli, working_directory):
    (working_directory / "s.yaml").write_text(des.Scenario(NOISY_STUDY).to_yaml())
    assert "about 34 runs" in run_cli("check", "s.yaml").stdout.lower()
    assert "about 34 runs" in run_cli("run", "s.yaml").stderr.lower()
    assert 25 < len(des.Results("results/s").runs) < 50
