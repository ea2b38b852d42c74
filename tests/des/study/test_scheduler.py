"""Failing runs: recording them, isolating them, and retrying them."""

import pytest

import des
from des.study.resources import allocation
from des.study.resources.allocation import ResourceAllocation
from tests.helpers import RANDOM_WORKERS, assert_same_results, make_constant_workers, raises_error

# It raises on a large gradient, as long as the file "broken" exists.
RAISING_PLUGIN = """
import os, des

def check_gradient(gradient):
    if os.path.exists("broken") and abs(gradient[0]) > 5:
        raise ArithmeticError("too steep")
    return gradient

class Raising(des.Algorithm):
    def on_arrival(self, job):
        self.server.step(self.server.apply(check_gradient, job.gradient))
        self.server.send(job.worker)
"""
EXITING_PLUGIN = """
import os, des

class Exiting(des.Algorithm):
    def on_arrival(self, job):
        os._exit(9)
"""


@pytest.fixture
def failure_flag(working_directory):
    """Write raising.py, and return the file whose existence makes it raise."""
    (working_directory / "raising.py").write_text(RAISING_PLUGIN)
    (working_directory / "broken").touch()
    return working_directory / "broken"


@pytest.mark.slow
def test_failed_run_is_recorded_reported_and_retried(working_directory, run_cli, failure_flag):
    (working_directory / "s.yaml").write_text(
        "workers: {a: {compute: 1}}\nworkload: {kind: quadratic, centers: [1]}\nstop: {time: 9}\n"
        "step_size: [2.5, 0.1]\nvary: {algorithm: [dude, 'raising.py:Raising']}"
    )
    cli_result = run_cli("run", "s.yaml", "--out", "out")
    assert cli_result.returncode == 1
    assert "1 of Raising: ArithmeticError: too steep (raising.py, line 6)" in cli_result.stderr
    results = des.Results("out")
    assert results.runs["stop_reason"].tolist() == ["time", "time", "failed", "time"]
    assert not results.manifest["complete"]

    with pytest.warns(RuntimeWarning, match="1 of 4"):
        des.run("s.yaml", "out")
    overrides = {"step_size": 2.5, "algorithm": "raising.py:Raising"}
    with raises_error("all_runs_failed", mentions="too steep", error_type=des.RunError):
        des.run(des.Scenario.load("s.yaml", overrides), "all_failed")

    failure_flag.unlink()
    assert run_cli("run", "s.yaml", "--out", "out").returncode == 0
    assert_same_results("out", des.run("s.yaml", "clean").path)


@pytest.mark.slow
def test_timeline_is_logged_although_its_logging_task_fails(failure_flag, monkeypatch):
    original_get_max_runs = ResourceAllocation.get_max_runs_per_task
    max_run_counts = []

    def record_max_runs(*args):
        max_run_counts.append(original_get_max_runs(*args))
        return max_run_counts[-1]

    monkeypatch.setattr(ResourceAllocation, "get_max_runs_per_task", record_max_runs)
    monkeypatch.setattr(allocation, "_CACHE_BYTES", 0)  # Each step size gets a separate task.
    scenario = {
        "workers": make_constant_workers(1),
        "workload": {"kind": "quadratic", "centers": [1]},
        "algorithm": "raising.py:Raising",
        "step_size": [2.5, 0.1],
        "stop": {"time": 9},
    }
    with pytest.warns(RuntimeWarning, match="1 of 2"):
        results = des.run(scenario, "out", jobs=2)
    assert set(max_run_counts) == {1}
    assert (len(results.events), len(results.workers)) == (10, 1)
    assert results.metrics["run"].nunique() == 1


@pytest.mark.slow
def test_run_that_kills_its_process_is_the_only_one_to_fail(working_directory):
    (working_directory / "exiting.py").write_text(EXITING_PLUGIN)
    scenario = {
        "workers": RANDOM_WORKERS,
        "stop": {"time": 9},
        "vary": {"algorithm": ["exiting.py:Exiting", "dude"]},
    }
    with pytest.warns(RuntimeWarning, match="status 9"):
        results = des.run(scenario, "out", jobs=2)
    assert results.runs["stop_reason"].tolist() == ["failed", "time"]
