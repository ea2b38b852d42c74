"""Reading job logs in various formats, and rejecting invalid ones."""

import json
from pathlib import Path

import pandas as pd
import pytest

import des
from des.scenario.per_worker import WorkerRank
from tests.des.calibration.job_logs import (
    COLUMNS,
    PERIODIC_STAGE_TIMES,
    convert_to_dates,
    convert_to_unix_milliseconds,
    make_periodic_log,
    read_stage_times,
)


def write_two_runs_with_custom_names(log, path):
    runs = pd.concat([log.assign(run="1e3"), log.assign(run="1000")])
    runs.rename(columns={"worker": "host", "handled_at": "Done"}).to_csv(path)


def write_json_with_two_tables(log, path):
    tables = {"trial": log[:3].to_dict("records"), "real": log.to_dict("records")}
    Path(path).write_text(json.dumps(tables))


def write_milliseconds_in_names(log, path):
    names = {"sent_at": "sent_at_ms", "arrived_at": "arrivedAtMs", "handled_at": "Handled at (ms)"}
    convert_to_unix_milliseconds(log).rename(columns=names).to_csv(path)


def write_parquet_parts(log, path):
    Path(path).mkdir()
    log[:5].to_parquet(Path(path, "0.parquet"))
    log[5:].to_parquet(Path(path, "1.parquet"))


# The arguments of `des calibrate`, and the function that writes the file that they name.
WRITERS_BY_ARGUMENTS = {
    "shuffled.tsv": lambda log, path: log.sample(frac=1, random_state=0).to_csv(path, sep="\t"),
    "upper.csv": lambda log, path: log.rename(columns=str.upper).to_csv(path, sep=";", index=False),
    "camel.csv": lambda log, path: log.rename(columns={"handled_at": "handledAt"}).to_csv(path),
    "iso.jsonl": lambda log, path: convert_to_dates(log).to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    "logging.csv": lambda log, path: convert_to_dates(log).to_csv(
        path, date_format="%Y-%m-%d %H:%M:%S,%f"
    ),
    "dates.parquet": lambda log, path: convert_to_dates(log).to_parquet(path),
    "ms.csv --unit ms": lambda log, path: convert_to_unix_milliseconds(log).to_csv(path),
    "named.csv --column worker=Host --column handled_at=done --where run=1e3": (
        write_two_runs_with_custom_names
    ),
    "units.csv": write_milliseconds_in_names,
    "mixed.csv --unit msec": lambda log, path: (
        convert_to_unix_milliseconds(log).assign(compute_time_s=4).to_csv(path)
    ),
    "text.csv": lambda log, path: log.assign(
        **log[COLUMNS[1:]].map("04:00:{:02}".format), compute_time="4000ms"
    ).to_csv(path),
    "unit-row.csv": lambda log, path: Path(path).write_text(
        "worker,sent_at,arrived_at,handled_at\n,(ms),(ms),(ms)\n"
        + convert_to_unix_milliseconds(log).to_csv(header=False, index=False)
    ),
    "parts": write_parquet_parts,
    "two.json --rows real": write_json_with_two_tables,
    "bad.csv --column compute_time=": lambda log, path: log.assign(compute_time=99).to_csv(path),
}


@pytest.mark.slow
@pytest.mark.parametrize("arguments", WRITERS_BY_ARGUMENTS)
def test_log_format_does_not_change_stage_times(short_simulation, run_cli, arguments):
    path, *options = arguments.split()
    WRITERS_BY_ARGUMENTS[arguments](make_periodic_log(), path)
    process = run_cli("calibrate", path, *options, "--out", "c.yaml")
    assert process.returncode == 0, process.stderr
    assert read_stage_times("c.times.parquet") == PERIODIC_STAGE_TIMES


@pytest.mark.parametrize(
    ("names", "code", "options"),
    [
        (["aB3x", "Ab3X"], "ambiguous_spelling", ["--exact-text"]),
        (["EU", "NA"], "missing_value", ["--not-missing", "NA"]),
    ],
)
def test_suggested_option_keeps_workers_apart(short_simulation, run_cli, names, code, options):
    log = make_periodic_log().assign(worker=names * 6)
    log.loc[::2, "arrived_at"] -= 2
    assert_calibration_fails(run_cli, log, [], code, [" ".join(options)])
    assert run_cli("calibrate", "log.csv", "--out", "c.yaml", *options).returncode == 0
    group = des.Scenario.load("c.yaml").sweep_points[0].config.workers["measured"]
    assert sorted(group.compute.get_mean(WorkerRank(rank, 2)) for rank in range(2)) == [2, 4]


def test_unit_that_contradicts_column_names_is_rejected(run_cli):
    log = make_periodic_log().rename(columns={name: f"{name}_ms" for name in COLUMNS[1:]})
    assert_calibration_fails(run_cli, log, ["--unit", "s"], "conflicting_unit", ["--unit"])


def assert_calibration_fails(run_cli, log, options, code, mentions):
    log.to_csv("log.csv", index=False)
    process = run_cli("calibrate", "log.csv", "--out", "c.yaml", *options)
    assert process.returncode == 2
    assert process.error.code == code
    for text in mentions:
        assert text in process.stderr
    assert [path.name for path in Path.cwd().iterdir()] == ["log.csv"]


@pytest.mark.parametrize(
    ("column", "value", "code", "mentions"),
    [
        ("arrived_at", 19, "unsorted_timestamps", ["'19'", "sent_at"]),
        ("handled_at", 23, "unsorted_timestamps", ["'23'", "arrived_at"]),
        ("handled_at", "soon", "invalid_number", ["'soon'"]),
        ("handled_at", 1e10, "limit_exceeded", ["'10000000000'"]),
        ("worker", " ", "missing_value", []),
        ("sent_at", None, "missing_value", []),
        ("compute_time", 5, "compute_time_too_long", ["'5'"]),
        ("compute_time", -1, "negative_value", ["'-1'"]),
    ],
)
def test_invalid_value_is_rejected_with_line_and_column(run_cli, column, value, code, mentions):
    log = make_periodic_log().astype(object)
    log.loc[4, column] = value
    assert_calibration_fails(run_cli, log, [], code, [f"line 6: {column} ", *mentions])


def test_overlapping_jobs_are_rejected_with_both_lines(run_cli):
    log = make_periodic_log()
    log.loc[4, "sent_at"] = 15
    mentions = ["line 6: worker ", "'a'", "line 4"]
    assert_calibration_fails(run_cli, log, [], "overlapping_jobs", mentions)


def convert_to_serial_days(log):
    return log.assign(**log[COLUMNS[1:]] / 86400 + 45000)


@pytest.mark.parametrize(
    ("transform", "code", "mentions"),
    [
        (
            lambda log: convert_to_dates(log).assign(handled_at=3),
            "invalid_date",
            ["line 2: handled_at ", "'3'"],
        ),
        (convert_to_unix_milliseconds, "ambiguous_unit", ["--unit ms"]),
        (convert_to_serial_days, "ambiguous_unit", ["--unit d"]),
        (
            lambda log: log.rename(columns={"sent_at": "sent_at_ms"}),
            "ambiguous_unit",
            ["--unit ms"],
        ),
        (lambda log: log.assign(compute_time_s=1, compute_time_ms=1), "ambiguous_column", []),
        (lambda log: log.assign(outcome=["ok", "oom"] * 6), "unknown_outcome", ["line 3", "'oom'"]),
        (lambda log: log[:9], "too_few_rows", [" 9 "]),
        (lambda log: log.assign(worker=range(12)), "unique_worker_ids", []),
        (lambda log: log.assign(arrived_at=log["sent_at"]), "zero_job_time", []),
        (lambda log: log.drop(columns="arrived_at"), "missing_column", ["--column arrived_at="]),
    ],
)
def test_unusable_log_is_rejected(run_cli, transform, code, mentions):
    assert_calibration_fails(run_cli, transform(make_periodic_log()), [], code, mentions)


@pytest.mark.parametrize(
    ("options", "code", "mentions"),
    [
        (["--column", "handled_at=done"], "missing_column", ["'done'"]),
        (["--column", "host=worker"], "unknown_key", ["--column host="]),
        (["--where", "worker"], "invalid_assignment", ["--where"]),
        (["--unit", "tick"], "unknown_unit", ["--unit tick"]),
    ],
)
def test_invalid_option_is_rejected(run_cli, options, code, mentions):
    assert_calibration_fails(run_cli, make_periodic_log(), options, code, mentions)
