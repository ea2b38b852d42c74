"""Complete threshold searches, on scenarios with closed-form answers."""

import re

import pytest

import analysis
import des
from tests.analysis.helpers import get_messages
from tests.helpers import assert_same_results, make_constant_workers, raises_error

# A job takes 1 s and two messages of 10 MB, so the throughput is 4 / (1 + 20 MB / bandwidth).
LINK_SCENARIO = {
    "workers": {"all": {"count": 4, "compute": 1}},
    "server": {"message_size": "10MB"},
    "algorithm": "asgd",
    "stop": {"time": 400},
    "events": False,
}
NOISY_SCENARIO = LINK_SCENARIO | {
    "workers": {"all": {"count": 4, "compute": {"kind": "exponential", "mean": 1}}},
    "stop": {"time": 150},
}
# Each update halves the model, so the third meets the target, after 3 × (1 + 2 × latency).
HALVING_SCENARIO = {
    "workers": make_constant_workers(1),
    "workload": {"kind": "quadratic", "centers": [0], "start": 1},
    "step_size": 0.5,
    "target": {"gap": 0.01},
    "stop": {"time": 30, "target": True},
    "evaluate": {"every_updates": 1},
}
BANDWIDTH = "workers.all.link.bandwidth"
BANDWIDTH_RANGE = ("10Mbit/s", "10Gbit/s")
LATENCY = "workers.all.link.latency"
WORKER_COUNT = "workers.all.count"


@pytest.fixture
def run_find(working_directory, run_cli):
    """Return a function that runs `des find` on `LINK_SCENARIO`."""
    (working_directory / "links.yaml").write_text(des.Scenario(LINK_SCENARIO).to_yaml())
    return lambda *arguments: run_cli("find", "links.yaml", *arguments)


@pytest.mark.slow
def test_finds_bandwidth_for_throughput(run_find):
    arguments = [BANDWIDTH, "--between", *BANDWIDTH_RANGE, "--reach", "throughput=2.5"]
    header, row = run_find(*arguments, "--out", "out", "--format", "csv").stdout.splitlines()
    value, low, high = map(float, row.split(","))
    assert header == "value,low,high"
    assert low <= 2e7 / 0.6 <= high
    assert 0.95 * value <= low < value < high <= 1.05 * value

    # A repeated search reuses the runs, and the directory's answer and report show its result.
    run_count = len(des.Results("out").runs)
    conclusion = run_find(*arguments, "--out", "out").stdout.splitlines()[0]
    assert re.search(r"\b26\d Mbit/s \(", conclusion)
    assert len(des.Results("out").runs) == run_count
    assert get_messages("out")["crossing"] == conclusion
    assert conclusion in analysis.write_report("out").read_text(encoding="utf-8")
    assert len(des.run("out/scenario.yaml", "out").runs) == run_count


@pytest.mark.slow
def test_integer_key_gives_adjacent_bounds(working_directory):
    finding = analysis.find(LINK_SCENARIO, WORKER_COUNT, (1, 50), reach={"throughput": 6.5})
    assert (finding.value, finding.low, finding.high) == (7, 6, 7)


@pytest.mark.slow
def test_finds_crossover(working_directory):
    # `sync` uses 3 gradients per job of the slow worker, and `two` uses 2 per second.
    scenario = {
        "workers": make_constant_workers(1, 1) | {"slow": {"compute": 1}},
        "stop": {"time": 300},
        "vary": {"algorithm": ["asgd", "sync", {"kind": "sync", "wait_for": 2, "label": "two"}]},
    }
    finding = analysis.find(scenario, "workers.slow.slowdown", (1.1, 9), crossover=("sync", "two"))
    assert finding.low <= 1.5 <= finding.high
    assert finding.is_precise
    assert re.search(r"\btwo\b.*\bsync\b.*workers\.slow\.slowdown\D+1\.5", finding.text)


@pytest.mark.slow
def test_finds_latency_for_time_to_target(working_directory):
    finding = analysis.find(HALVING_SCENARIO, LATENCY, (0, "1min"), reach={"time_to_target": "10s"})
    assert finding.low <= 7 / 6 <= finding.high
    assert finding.is_precise
    assert get_messages(finding.results)["crossing"] in finding.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "level", "code", "mentions"),
    [
        ({}, 1, "no_crossing", [" 1 s", "0.1, dude 3.6 s", "--between below"]),
        ({}, 29, "no_crossing", ["29 s", "--between above"]),
        ({"target": {"gap": 1e-99}}, 9, "target_not_reached", ["1e-99", "4.44e-16"]),
        ({"step_size": [1e5, 1e6]}, 9, "all_diverged", []),
    ],
)
def test_no_answer_reports_the_observations(working_directory, overrides, level, code, mentions):
    scenario = HALVING_SCENARIO | overrides
    with raises_error(code, mentions=mentions, error_type=analysis.NoAnswer):
        analysis.find(scenario, LATENCY, (0.1, 2), reach={"time_to_target": level})


@pytest.mark.slow
def test_search_resumes_after_budget_exhaustion_and_interruption(working_directory):
    def search(out, **options):
        reach = {"throughput": 2}
        return analysis.find(
            NOISY_SCENARIO, BANDWIDTH, BANDWIDTH_RANGE, out, reach=reach, **options
        )

    def interrupt(progress):
        if progress.done > 40:
            raise OSError("interrupted")

    expected = search("uninterrupted")
    partial = search("resumed", max_runs=36)
    assert len(partial.results.runs) <= 36
    assert "--max-runs" in partial.text
    assert partial.low < 2e7 < partial.high
    assert not partial.is_precise
    with pytest.raises(OSError, match="interrupted"):
        search("resumed", progress=interrupt)
    assert search("resumed").text == expected.text
    assert_same_results("uninterrupted", "resumed")


@pytest.mark.slow
def test_changed_scenario_requires_replace(working_directory):
    def search(scenario, throughput, **options):
        reach = {"throughput": throughput}
        return analysis.find(scenario, WORKER_COUNT, (1, 50), "out", reach=reach, **options)

    search(LINK_SCENARIO, 6.5)
    changed_scenario = LINK_SCENARIO | {"workers": {"all": {"compute": 2}}}
    with raises_error("value_changed", mentions="--replace"):
        search(changed_scenario, 6.2)
    assert search(changed_scenario, 6.2, replace=True).value == 13


RANGE_ARGUMENTS = [LATENCY, "--between", 1, 2]
VALID_ARGUMENTS = [*RANGE_ARGUMENTS, "--reach", "updates=1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "key", "mention"),
    [
        ([LATENCY, "--between", 1, 1, "--reach", "updates=1"], "invalid_value", "between", "'1'"),
        (RANGE_ARGUMENTS, "invalid_criterion", None, "--reach"),
        ([*RANGE_ARGUMENTS, "--reach", "thruput=1"], "unknown_metric", "reach", "'throughput'"),
        ([*RANGE_ARGUMENTS, "--reach", "loss=low"], "invalid_value", "reach", "'low'"),
        ([*RANGE_ARGUMENTS, "--reach", "loss=1"], "unmeasured_metric", "metric", "'loss'"),
        ([*RANGE_ARGUMENTS, "--crossover", "sync", "sync"], "invalid_value", "crossover", "sync"),
        (
            [*RANGE_ARGUMENTS, "--crossover", "sync", "asdg"],
            "unknown_kind",
            "algorithm.kind",
            "'asgd'",
        ),
        ([*VALID_ARGUMENTS, "--within", 5], "invalid_value", "within", "'5'"),
        ([*VALID_ARGUMENTS, "--max-runs", 3], "limit_exceeded", "max_runs", "20"),
        ([*VALID_ARGUMENTS, "--set", "vary.seed=[1, 9]"], "extra_varied_key", "seed", "--set seed"),
        (["workers.all.lag", *VALID_ARGUMENTS[1:]], "unknown_key", "workers.all.lag", "lag"),
    ],
)
def test_invalid_arguments_exit_with_status_2(run_find, arguments, code, key, mention):
    result = run_find(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert (result.error.code, result.error.key) == (code, key)
    assert mention in result.stderr


def test_no_answer_exits_with_status_1_and_prints_no_csv(run_find):
    result = run_find(*VALID_ARGUMENTS, "--out", "out", "--format", "csv")
    assert (result.returncode, result.stdout) == (1, "")
    assert get_messages("out")["no_crossing"] in result.stderr


@pytest.mark.slow
def test_command_searches_a_range_with_a_negative_bound(run_cli, working_directory):
    # One update halves the distance to the center, so the loss is (start - 10)² / 8.
    scenario = {
        "workers": make_constant_workers(1),
        "workload": {"kind": "quadratic", "centers": [10]},
        "step_size": 0.5,
        "stop": {"updates": 1},
    }
    (working_directory / "start.yaml").write_text(des.Scenario(scenario).to_yaml())
    options = ["--between", -5, 5, "--reach", "loss=18", "--format", "csv", "--out", "out"]
    result = run_cli("find", "start.yaml", "workload.start", *options)
    assert float(result.stdout.splitlines()[1].split(",")[0]) == pytest.approx(-2, rel=0.05)
    assert run_cli("summary", "out", "--where", "workload.start=-5").returncode == 0


@pytest.mark.slow
def test_percentage_bounds_are_shares_of_the_workers(tmp_path):
    scenario = {
        "workers": {"all": {"count": 20, "compute": 1}},
        "algorithm": "asgd",
        "stop": {"time": 20},
    }
    finding = analysis.find(
        scenario, "algorithm.concurrency", ("10%", "100%"), tmp_path, reach={"throughput": 6.5}
    )
    assert finding.value == 7
