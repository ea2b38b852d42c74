"""`des summary`, `des report`, `des plot` and `des trace`, on a simulated study."""

import io
import json
import re

import pandas as pd
import pytest
from pytest import approx

import analysis
import des
from tests.analysis.helpers import get_messages
from tests.analysis.result_builders import TARGET, make_results, make_run

SLOWDOWN = "workers.slow.slowdown"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenario = {
        "workers": {"fast": {"count": 1, "compute": 1}, "slow": {"count": 1, "compute": 2}},
        "workload": {"kind": "quadratic", "curvatures": [2, 4], "centers": [4, -3], "start": 5},
        "step_size": [0.01, 0.05, 5],
        "stop": {"time": 120},
        "target": {"gap": 0.01},
        "vary": {"algorithm": ["dude", "asgd", "sync"], SLOWDOWN: [1, 2]},
    }
    return des.run(scenario, out=tmp_path_factory.mktemp("study"), jobs=1)


@pytest.fixture
def run_on_results(results, run_cli, monkeypatch):
    """Return a function that runs a command on `results`, and asserts its exit status."""

    def run(name, *arguments, status=0):
        result = run_cli(name, results.path, *arguments)
        assert (result.returncode or 0) == status, result.stderr
        return result

    monkeypatch.setenv("COLUMNS", "80")
    return run


def test_timing_of_two_constant_workers(results):
    timing = analysis.timing(results, where={SLOWDOWN: 1}).set_index("algorithm")
    assert list(timing.throughput[["asgd", "sync"]]) == [1.5, 1]
    assert list(timing.barrier_share[["asgd", "sync"]]) == [0, 0.25]
    assert list(timing.staleness_p99[["asgd", "sync"]]) == [2, 0]
    workers = analysis.by_worker(results, where={SLOWDOWN: 1, "algorithm": "asgd"})
    assert list(workers.update_share) == approx([2 / 3, 1 / 3])


def test_summary_prints_table_and_warnings(run_on_results, results):
    output = run_on_results("summary").stdout
    warning = get_messages(results)["runs_diverged"]
    assert "0/1 reached" in output
    assert "6 of 18" in warning
    assert warning in " ".join(output.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "heading", "column"),
    [
        ("winners", "runner-up", "runner_up"),
        ("speedup", "speed-up", "speedup_low"),
        ("step-sizes", "choice", "grid_edge"),
        ("timing", "bottleneck", "staleness_p99"),
        ("workers", "updates", "update_share"),
    ],
)
def test_each_table_prints_as_text_and_csv(run_on_results, table, heading, column):
    assert heading in run_on_results("summary", "--table", table).stdout
    output = run_on_results("summary", "--table", table, "--format", "csv").stdout
    assert column in output.splitlines()[0]


def test_flags_are_passed_as_analysis_options(run_on_results, results):
    flags = ["--target", "gap=20", "--tune", "time_to_target", "--baseline", "asgd"]
    flags += ["--where", f"{SLOWDOWN}=2", "--where", "algorithm=dude"]
    actual = pd.read_csv(io.StringIO(run_on_results("summary", "--format", "csv", *flags).stdout))
    where = {SLOWDOWN: 2, "algorithm": "dude"}
    expected = analysis.speedup(results, "asgd", gap=20, tune="time_to_target", where=where)
    assert list(actual.speedup) == approx(list(expected.speedup))


def test_where_and_baseline_accept_units(run_cli, monkeypatch):
    runs = [
        make_run(latency=0.04, name="1s", drop_time=10),
        make_run(latency=0.6, name="1s", drop_time=30),
    ]
    fake_results = make_results(runs, varied=["latency", "name"], target=TARGET)
    monkeypatch.setattr("des.cli.analysis_commands.open_results", lambda _: fake_results)
    flags = ["--where", "latency=40ms", "--where", "name=1s", "--baseline", "latency=600ms"]
    table = pd.read_csv(io.StringIO(run_cli("summary", "out", "--format", "csv", *flags).stdout))
    assert list(table.latency) == [0.04]
    assert list(table.speedup) == approx([3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "file_name", "expected_prefix"),
    [
        (["summary"], "a.md", b"| workers.slow.slowdown | algorithm |"),
        (["summary"], "a.tex", rb"\begin{tabular}"),
        (["plot", "convergence", "--x", "updates", "--metric", "gap"], "a.png", b"\x89PNG"),
        (["plot", "sweep", "--x", SLOWDOWN, "--baseline", "sync"], "a.pdf", b"%PDF"),
        (["plot", "timeline", "--start", "3s", "--end", 9], "new/a.svg", b"<?xml"),
    ],
)
def test_suffix_selects_the_format(run_on_results, tmp_path, arguments, file_name, expected_prefix):
    run_on_results(*arguments, "--out", tmp_path / file_name)
    assert (tmp_path / file_name).read_bytes().startswith(expected_prefix)


@pytest.mark.slow
def test_default_outputs_leave_the_results_readable(run_on_results, results):
    run_on_results("report", "--where", f"{SLOWDOWN}=2")
    run_on_results("plot", "step-sizes")
    output = run_on_results("trace", "--where", "algorithm=sync", "--end", "3500ms").stdout
    assert re.search(r"\b4 jobs.*sync", output)
    assert json.loads((results.path / "trace.json").read_text())["traceEvents"]
    assert "data:image/svg" in (results.path / "report.html").read_text(encoding="utf-8")
    assert (results.path / "step-sizes.png").exists()
    assert len(des.Results(results.path).runs) == 18


@pytest.mark.parametrize(
    ("arguments", "file_name"),
    [
        (["trace"], "manifest.json"),
        (["trace"], "models/../events/a.json"),
        (["summary"], "runs/deep/a.csv"),
        (["summary", "--format", "csv"], "scenario.yaml"),
    ],
)
def test_output_cannot_overwrite_result_files(run_on_results, results, arguments, file_name):
    def read_contents():
        return {path: path.is_file() and path.read_bytes() for path in results.path.rglob("*")}

    expected = read_contents()
    result = run_on_results(*arguments, "--out", results.path / file_name, status=2)
    assert result.error.code == "protected_path"
    assert read_contents() == expected


@pytest.mark.parametrize(
    ("arguments", "code", "mention"),
    [
        (["summary", "--target", "0.3"], "invalid_assignment", "--target"),
        (["summary", "--target", "where=1"], "invalid_target_metric", "test_loss, test_accuracy"),
        (["summary", "--where", "algorithm=nope"], "unknown_value", "dude, asgd, sync"),
        (
            ["summary", "--table", "timing", "--baseline", "sync"],
            "unsupported_option",
            "--baseline",
        ),
        (["plot", "staleness", "--metric", "loss"], "unsupported_option", "--metric"),
        (["plot", "convergence", "--out", "a.gif"], "unknown_format", ".png"),
        (["trace", "--start", 5, "--end", 1], "invalid_window", "5 s"),
        (["plot", "timeline", "--start", "1GB"], "invalid_duration", "--start"),
    ],
)
def test_invalid_arguments_exit_with_status_2(run_on_results, arguments, code, mention):
    result = run_on_results(*arguments, status=2)
    assert result.error.code == code
    assert mention in " ".join(result.stderr.split())
