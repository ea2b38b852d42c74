"""The wording of the notes that `des check` and `des fit` print about options and traces."""

import pytest

from tests.des.scenario.builders import DEPARTING_WORKERS, make_training_scenario, write_scenario


@pytest.mark.parametrize(
    ("entry", "overrides", "key"),
    [
        ("{kind: fedavg, concurrency: 4}", {}, "concurrency"),
        (
            "asgd",
            {"server": {"give_up_after": 5}, "workers": DEPARTING_WORKERS},
            "server.give_up_after",
        ),
        ("{kind: sync, local_optimizer: {keep_state: false}}", {}, "local_optimizer.keep_state"),
    ],
)
def test_check_reports_ineffective_option(run_cli, entry, overrides, key):
    write_scenario(make_training_scenario(entry, **overrides))
    assert f"`{key}` changes nothing" in run_cli("check", "s.yaml").stdout


def test_check_reports_proximal_term_in_single_step_jobs(run_cli):
    write_scenario(make_training_scenario("fedprox"))
    assert "changes nothing" not in run_cli("check", "s.yaml").stdout
    process = run_cli("check", "s.yaml", "--set", "workload.batch_size=400")
    assert process.returncode == 0
    assert "`proximal` changes nothing" in process.stdout


def test_check_reports_training_settings_without_workload(run_cli):
    write_scenario(make_training_scenario("sync"))
    assert "runs ignore" not in run_cli("check", "s.yaml").stdout
    assert "runs ignore `step_size`" in run_cli("check", "s.yaml", "--set", "workload=null").stdout


def test_check_and_fit_report_dropped_rows(working_directory, run_cli):
    (working_directory / "t.csv").write_text("cpu,t\n5,\n,0.4\n7,NA\n,0.6\n")
    assert "2 blank rows are left out" in run_cli("fit", "t.csv", "--column", "t").stdout
    workers = {"a": {"compute": {"kind": "trace", "path": "t.csv", "column": "t"}}}
    write_scenario({"workers": workers, "stop": {"time": 1}})
    assert "t.csv: 2 blank rows are left out" in run_cli("check", "s.yaml").stdout


def test_check_summarizes_outages(working_directory, run_cli):
    (working_directory / "t.csv").write_text("time,worker,event\n10,a,down\n110,a,up\n700,b,down\n")
    workers = {"a": {"count": 2, "compute": 1, "failures": {"path": "t.csv"}}}
    write_scenario({"workers": workers, "stop": {"time": 720}})
    expected = (
        "Outages of a: 2, the first at 10s; 120s down in all; 1 never ends, from 11.67min on."
    )
    assert expected in run_cli("check", "s.yaml").stdout


def test_fit_summarizes_rows_after_repeated_filters_and_missing_values(working_directory, run_cli):
    rows = ["op,ms", "f,100", "f,10", "b,20", "idle,99", "f,40", "b,200", "f,timeout"]
    (working_directory / "t.csv").write_text("\n".join(rows) + "\n")
    options = ["--where", "op=f", "--where", "op=b", "--set", "missing=timeout"]
    output = run_cli("fit", "t.csv", "--column", "ms", *options).stdout
    assert output.startswith("5 times (0 zero), mean 74ms")
