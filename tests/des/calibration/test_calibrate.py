"""The stage times, statistics and diagnostics that a calibration derives from a log."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import des
from des.calibration.diagnostics import collect_diagnostics
from des.calibration.job_times import select_finished_jobs
from des.calibration.log_file import LogFile
from des.calibration.log_validation import load_validated_rows
from des.calibration.worker_slots import assign_slots
from tests.des.calibration.job_logs import (
    PERIODIC_STAGE_TIMES,
    calibrate_log,
    make_fifo_server_log,
    make_periodic_log,
    read_stage_times,
)
from tests.helpers import raises_error, simulate


def get_notes_by_code(calibration):
    """Return the notes of `calibration`, which was made from log.csv, by diagnostic code."""
    rows = load_validated_rows(LogFile(Path("log.csv"), {}, {}, None, {}))
    jobs = select_finished_jobs(rows)
    diagnostics = collect_diagnostics(rows, jobs, assign_slots(jobs))
    notes = {diagnostic.code: diagnostic.message for diagnostic in diagnostics}
    assert list(notes.values()) == calibration.notes
    return notes


def test_periodic_log_gives_known_times_and_statistics(short_simulation):
    calibration = calibrate_log(make_periodic_log())
    assert read_stage_times(calibration.times_path) == PERIODIC_STAGE_TIMES
    assert calibration.comparison["measured"].tolist() == pytest.approx([12 / 59, 0.5, 10])
    # Handling times are resampled regardless of the worker, so a few jobs queue.
    assert calibration.comparison["simulated"].tolist() == pytest.approx([0.2, 1, 10], rel=0.06)
    assert "26%" in get_notes_by_code(calibration)["gaps_between_jobs"]  # 30 s of 114 s


@pytest.mark.slow
def test_throughput_matches_machine_repairman_model(working_directory):
    rng = np.random.default_rng(0)
    log = make_fifo_server_log(
        [lambda: rng.exponential(0.7)] * 3, lambda: rng.exponential(0.2), 12_000, gap=0.3
    )
    calibration = calibrate_log(log)

    def compute_expected_throughput(worker_count):
        """Return the closed form, in which compute and gap count only by their mean sum of 1 s."""
        state_weights = np.cumprod([1, *(0.2 * np.arange(worker_count, 0, -1))])
        return (1 - 1 / state_weights.sum()) / 0.2

    simulated = calibration.comparison.at["throughput", "simulated"]
    assert simulated == pytest.approx(compute_expected_throughput(3), rel=0.03)
    run = des.run(des.Scenario.load("c.yaml", {"workers.measured.count": 6}), "out").runs.iloc[0]
    throughput = run["updates"] / run["ended_at"]
    assert throughput == pytest.approx(compute_expected_throughput(6), rel=0.03)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"compute_time": "2.5"}, (4, 2.5, 1.5)),
        ({"compute_started_at": "sent_at + 1", "compute_ended_at": "sent_at + 3.5"}, (5, 2.5, 0.5)),
        # The worker's clock is offset from the server's.
        (
            {"compute_started_at": "sent_at - 500", "compute_ended_at": "sent_at - 497.5"},
            (4, 2.5, 1.5),
        ),
    ],
)
def test_compute_columns_separate_compute_from_network(short_simulation, columns, expected):
    log = make_periodic_log()
    for name, expression in columns.items():
        log[name] = log.eval(expression)
    assert read_stage_times(calibrate_log(log).times_path)[0] == ("a", *expected, 2)


def test_excluded_jobs_and_pauses_do_not_count_as_gaps(short_simulation):
    log = make_periodic_log().assign(outcome="used", staleness=7)
    log.loc[12] = ["a", 60, 64, 66, "ok", 7]
    log.loc[13] = ["c", 0, np.nan, np.nan, "cancelled", np.nan]
    log.loc[8:, ["sent_at", "arrived_at", "handled_at"]] += 1000
    log.loc[2, "outcome"] = "Failed."
    log.loc[5, "arrived_at"] = None
    log.loc[11, "handled_at"] = None
    calibration = calibrate_log(log)
    assert {row[:2] for row in read_stage_times(calibration.times_path)} == {("a", 4), ("b", 2)}
    assert (calibration.workers, calibration.jobs) == (2, 10)
    # The active time is from 0 to 19 s, from 20 to 39 s, and from 1,040 to 1,066 s.
    assert calibration.comparison["measured"].tolist()[:2] == pytest.approx([10 / 64, 7])
    notes = get_notes_by_code(calibration)
    for reason in ("failed", "without an arrival", "unfinished", "cancelled"):
        assert f"1 {reason}" in notes["rows_excluded"]
    assert "'c'" in notes["workers_excluded"]
    assert ": 2," in notes["pauses_excluded"]
    assert "workers_absent" in notes


def make_sequential_jobs(worker, start_time, job_count, duration):
    sent_at = start_time + duration * np.arange(job_count)
    return pd.DataFrame({"worker": worker, "sent_at": sent_at, "arrived_at": sent_at + duration})


def test_workers_that_replace_each_other_are_pooled(short_simulation, run_cli):
    shifts = [make_sequential_jobs(f"shift{index}", 10 * index + 0.5, 10, 1) for index in range(9)]
    calibration = calibrate_log(pd.concat([make_sequential_jobs("steady", 0, 45, 2), *shifts]))
    assert (calibration.workers, calibration.count) == (10, 2)
    assert [row[2] for row in read_stage_times(calibration.times_path)] == [1, 2]
    assert calibration.comparison.loc["throughput"].tolist() == pytest.approx([1.5] * 2, rel=0.01)
    assert "workers_pooled" in get_notes_by_code(calibration)
    assert "[2, 4]" in run_cli("calibrate", "log.csv", "--out", "d.yaml").stdout


def test_briefly_present_worker_is_excluded_from_scenario_and_comparison(short_simulation):
    steady = [make_sequential_jobs(name, start, 30, 100) for name, start in [("a", 0), ("b", 1)]]
    calibration = calibrate_log(pd.concat([*steady, make_sequential_jobs("z", 5, 50, 2**-13)]))
    assert (calibration.workers, calibration.count) == (3, 2)
    for column in ("measured", "simulated"):
        assert calibration.comparison[column].tolist() == pytest.approx([0.02, 1, 100], rel=0.02)
    assert "'z'" in get_notes_by_code(calibration)["absent_workers_excluded"]


def test_waiting_for_a_turn_is_not_download_time(short_simulation):
    events = simulate(
        workers={"all": {"count": 20, "compute": {"kind": "uniform", "low": 0.9, "high": 1.1}}},
        algorithm={"kind": "asgd", "concurrency": 3},
        stop={"updates": 300},
    ).events
    calibration = calibrate_log(events[["worker", "sent_at", "arrived_at"]])
    assert (calibration.count, calibration.mean_times["downlink"]) == (3, 0)
    for column in ("measured", "simulated"):
        assert calibration.comparison[column].tolist() == pytest.approx([3, 2, 1], rel=0.04)


def test_concurrent_handling_is_reported(short_simulation):
    log = make_periodic_log()
    log.loc[log["worker"] == "b", "handled_at"] -= 4
    assert "50%" in get_notes_by_code(calibrate_log(log))["concurrent_handling"]


def test_missing_handling_times_are_reported(short_simulation, run_cli):
    calibration = calibrate_log(make_periodic_log().drop(columns="handled_at"))
    note = get_notes_by_code(calibration)["no_handling_times"]
    assert note in run_cli("calibrate", "log.csv", "--out", "d.yaml").stdout


def test_simulated_events_recover_their_scenario(short_simulation):
    scenario = {
        "workers": {"all": {"count": 3, "compute": 5, "downlink": 1, "uplink": 2}},
        "algorithm": "asgd",
        "stop": {"time": 99},
        "vary": {"server.handling_time": [0, 0.5]},
    }
    results = des.run(scenario, "out")
    with raises_error("multiple_timelines", mentions=[" 2 ", "--where timeline="]):
        des.calibrate("out/events", "c.yaml")
    fast_timeline, slow_timeline = results.runs.sort_values("server.handling_time")["timeline"]
    calibration = des.calibrate("out", "c.yaml", where={"timeline": slow_timeline})
    assert read_stage_times(calibration.times_path) == [(worker, 1, 5, 2, 0.5) for worker in "012"]
    # All three jobs arrive at once. Staleness is 0, 1 and 2 in the first round, and 2 in 11 more.
    comparison = des.calibrate(
        "out/events", "d.yaml", where={"timeline": fast_timeline}, columns={"staleness": None}
    ).comparison
    assert comparison.at["mean_staleness", "measured"] == pytest.approx(69 / 36)
