"""`des theory`."""

import re

from tests.helpers import ROOT


def test_prints_constants_and_verdicts_and_rejects_other_algorithms(run_cli):
    scenario_path = ROOT / "scenarios/theory.yaml"
    result = run_cli("theory", scenario_path, "--set", "stop.updates=400")
    assert result.returncode == 0
    assert len(re.findall(r" holds\b", result.stdout)) == 6  # the step condition and 5 statements
    assert "L = 1, sigma^2 = 1" in result.stdout

    rejected = run_cli("theory", scenario_path, "--set", "algorithm=asgd")
    assert rejected.returncode == 2
    assert (rejected.error.code, rejected.error.key) == ("theory_not_applicable", "algorithm")
    assert "asgd" in rejected.stderr


def test_requires_every_worker_in_first_step_and_no_eviction(run_cli, working_directory):
    (working_directory / "late.yaml").write_text(
        "workers: {all: {count: 2, compute: 1, joins_at: [0, 5]}}\n"
        "workload: quadratic\nstep_size: theory\nstop: {updates: 50}\n"
    )
    elastic = run_cli("theory", "late.yaml")
    assert elastic.returncode == 1
    assert "give_up_after: never" in elastic.stdout

    waiting = run_cli("theory", "late.yaml", "--set", "server.give_up_after=never")
    assert "Theorem 1" in waiting.stdout

    evicting = run_cli("theory", "late.yaml", "--set", "algorithm.patience=5")
    assert evicting.error.code == "theory_not_applicable"
    assert "patience" in evicting.stderr
