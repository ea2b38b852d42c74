"""Traces of durations: filtering, grouping, timestamps, and the exports of real tools."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import des
from des.scenario.config.distributions import LatencyTrace
from des.scenario.run_id import build_identity
from tests.helpers import build_config, raises_error, simulate

OPERATIONS_CSV = """\
rank,step,op,ms
r10,1,f,100
r2,1,f,10
r2,1,b,20
r2,1,idle,99
r2,2,f,40
r10,1,b,200
"""


def load_durations(path, **options):
    return LatencyTrace(kind="trace", path=path, **options).get_all_durations().tolist()


def build_trace_config(csv_text, **options):
    """Return the config of a scenario whose compute times are the trace `csv_text`."""
    Path("t.csv").write_text(csv_text)
    trace = {"kind": "trace", "path": "t.csv", **options}
    return build_config({"workers": {"a": {"compute": trace}}, "stop": {"time": 1}})


def parse_durations(csv_text, **options):
    config = build_trace_config(csv_text, **options)
    return config.workers["a"].compute.get_all_durations().tolist()


def get_compute_times(result, worker):
    jobs = result.events.query(f"worker == {worker} and outcome == 'used'")
    return (jobs["compute_ended_at"] - jobs["compute_started_at"]).round(9).tolist()


@pytest.mark.parametrize("suffix", ["csv", "parquet", "json"])
def test_rows_are_filtered_summed_and_assigned_to_workers(working_directory, suffix):
    (working_directory / "t.csv").write_text(OPERATIONS_CSV)
    pd.read_csv("t.csv").to_parquet("t.parquet")
    pd.read_csv("t.csv").to_json("t.json", orient="records")
    trace = {"kind": "trace", "path": f"t.{suffix}", "column": "ms", "unit": "ms", "replay": True}
    trace |= {"where": {"op": ["f", "B"]}, "sum_by": "step", "worker": "rank"}
    workers = {"a": {"count": 2, "compute": trace}}
    result = simulate(workers=workers, algorithm="asgd", stop={"time": 3.5})
    assert get_compute_times(result, 0) == [0.03, 0.04] * 50
    assert set(get_compute_times(result, 1)) == {0.3}


def test_rows_are_resampled_uniformly(working_directory):
    (working_directory / "t.csv").write_text("1\n1\n1\n5\n")
    workers = {"a": {"compute": {"kind": "trace", "path": "t.csv"}}}
    compute_times = get_compute_times(simulate(workers=workers, stop={"updates": 4000}), 0)
    assert set(compute_times) == {1, 5}
    assert np.mean(compute_times) == pytest.approx(2, rel=0.05)


def test_cycle_repeats_workers_and_requires_worker_column(working_directory):
    (working_directory / "t.csv").write_text("w,t\nn10,5\nn2,1\n")
    trace = {"kind": "trace", "path": "t.csv", "column": "t", "cycle": True}
    group = {"count": 3, "compute": trace | {"worker": "w"}}
    result = simulate(workers={"a": group}, algorithm="asgd", stop={"time": 10})
    assert result.workers["used_jobs"].tolist() == [10, 2, 10]
    with raises_error("ineffective_option", key="workers.a.compute.cycle", mentions="`worker`"):
        des.Scenario({"workers": {"a": {"compute": trace}}, "stop": {"time": 1}})


def test_missing_values_are_dropped_and_counted(working_directory):
    (working_directory / "t.csv").write_text("cpu,t\n5,\n,0.4\n7,NA\n,0.6\n")
    trace = LatencyTrace(kind="trace", path="t.csv", column="t")
    assert trace.get_all_durations().tolist() == [0.4, 0.6]
    assert trace.metadata.missing_row_count == 2


@pytest.mark.parametrize(
    "timestamps",
    [
        ["1700000000", "1700000060", "1700086460"],
        ["2024-01-12 23:59:00", "2024-01-13T00:00:00Z", "2024-01-14 01:00:00+01:00"],
        ["12/01/2024 23:59", "13/01/2024 0:00", "14/01/2024 0:00"],
        ["1/12/2024 11:59 PM", "1/13/2024 12:00 AM", "1/14/2024 12:00 AM"],
        ["12.01.2024 23:59:00,0", "13.01.2024 00:00:00,0", "14.01.2024 00:00:00,0"],
        ["12 Jan 2024 23:59", "13 Jan 2024 00:00", "14 Jan 2024 00:00"],
    ],
)
def test_differences_parses_timestamp_formats(working_directory, timestamps):
    (working_directory / "t.csv").write_text(
        "at;step\n" + "".join(f"{value};1\n" for value in timestamps)
    )
    assert load_durations("t.csv", column="at", differences=True) == [60, 86400]


def test_differences_are_computed_per_worker(working_directory):
    (working_directory / "t.csv").write_text("w,at\na,0\nb,1\na,2\nb,6\na,5\n")
    actual = load_durations("t.csv", column="at", worker="w", differences=True, unit="min")
    assert actual == [120, 180, 300]


DIFFERENCES = {"differences": True}


@pytest.mark.parametrize(
    ("content", "options", "code", "mentions"),
    [
        ("t,x\n1,a\n-2,a\n", {}, "invalid_time", ["line 3: t ", "-2"]),
        ("t,x\nnan,a\n,a\n", {}, "no_rows", "'t'"),
        ("t,x\n2,a\n1,a\n", DIFFERENCES, "unsorted_timestamps", ["line 3: t ", " 1;"]),
        ("t,x\n2,a\n", DIFFERENCES, "too_few_rows", ()),
        ("t\n01/02/2024 9:00\n01/03/2024 9:00\n", DIFFERENCES, "ambiguous_date", "line 2"),
        ("t\n01/02/24 9:00\n01/03/24 9:00\n", DIFFERENCES, "invalid_date", "line 2"),
        ("t\n13/02/2024\n02/14/2024\n", DIFFERENCES, "invalid_date", ()),
        ("t,x\n1,a\n2,a\n3,a\ninf,a\n", {}, "invalid_time", ["line 5", "inf"]),
        ("t,x\n1,a\n2,a\n3,a\nslow,a\n", {}, "invalid_duration", ["line 5", "slow", "`missing`"]),
        ("t,x\n2024-01-12,a\n2024-01-13,a\n", {}, "invalid_time", "`differences: true`"),
        ("t,x\n23:59:00,a\n00:01:00,a\n", DIFFERENCES, "ambiguous_date", "line 3"),
        ("t,x\n1,2\n2,1\n", DIFFERENCES | {"step": "x"}, "unsorted_steps", "line 3"),
        ("t,x\n1,1\n2,1.5\n", DIFFERENCES | {"step": "x"}, "invalid_step", "line 3"),
        ("t,x\n1,1\n2,1e12\n", DIFFERENCES | {"step": "x"}, "limit_exceeded", ()),
        ("t,x\n1,aB3x\n2,Ab3X\n", {"worker": "x"}, "ambiguous_spelling", "exact_text"),
        ("time,x\n1,a\n", {"column": "tme"}, "missing_column", "'time'"),
        ("t,x\n1,a\n", {"column": None}, "missing_key", "`column`"),
        ("t,x\n1,forward\n", {"where": {"x": "forwards"}}, "no_matching_rows", "'forward'"),
        ("t,x\n1,a\n2,b\n", {"worker": "x"}, "worker_count_mismatch", "count: 2"),
        ("t,x\n0,a\n0,a\n", {}, "zero_job_time", ()),
        ("t,x\n1,a\n", {"path": "absent.csv"}, "unreadable_file", "absent.csv"),
    ],
)
def test_invalid_trace_is_rejected_with_key_and_line(
    working_directory, content, options, code, mentions
):
    (working_directory / "t.csv").write_text(content)
    trace = {"kind": "trace", "path": "t.csv", "column": "t"} | options
    with raises_error(code, key="workers.a.compute", mentions=mentions):
        des.Scenario({"workers": {"a": {"compute": trace}}, "stop": {"time": 1}})


RANK_LOG = "t,step,rank\n1,0,0\n2,0,1\n"
STEP_LOG = "at,global_step\n0,10\n10,20\n10,20\n70,50\n"


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("step_ms\n90\n", {}, [0.09]),
        ("step_ms\n90\n", {"unit": "milliseconds"}, [0.09]),
        ("size,t\n(B),(us)\n8,50\n9,70\n", {"column": "t"}, [50e-6, 70e-6]),
        ("size,t\n(B),(us)\n8,50\n9,70\n", DIFFERENCES | {"column": "t"}, [20e-6]),
        ("time_min,time_max\n2,3\n", {"column": "time_min", "unit": "s"}, [2]),
        ("job|t\n1|00:01:50\n2|1-00:00:00\n", {"column": "t"}, [110, 86400]),
        ("t,x\n0,a\n0,b\n20ms,c\n", {"column": "t"}, [0, 0, 0.02]),
        ("at_ms\n1700000000000\n1700000000250\n", DIFFERENCES, [0.25]),
        ("at\n09:00:00\n09:01:00.5\n", DIFFERENCES, [60.5]),
        (STEP_LOG, DIFFERENCES | {"column": "at", "step": "global_step"}, [1] * 10 + [2] * 30),
        (STEP_LOG, DIFFERENCES | {"column": "at", "step": False}, [10, 0, 60]),
        ("5;100\n7;104\n", DIFFERENCES | {"column": 1, "step": 0}, [2, 2]),
        ("t,step\n0,0\n1,\n4,2\n", DIFFERENCES | {"column": "t", "step": "step"}, [2, 2]),
        ("t,step\n0,0\n1,1\n3,0\n4,1\n", DIFFERENCES | {"column": "t"}, [1, 2, 1]),
        (RANK_LOG, {"column": "t", "sum_by": ["step", "rank"]}, [1, 2]),
        (RANK_LOG, {"column": "t", "sum_by": "step", "where": {"rank": "*"}}, [3]),
        # A gap or a sum that includes a blank is left out, unless most do.
        ("t,x\n0,a\n1,a\n,a\n3,a\n4,a\n5,a\n", DIFFERENCES | {"column": "t"}, [1, 1, 1]),
        ("t,x\n0,a\n,b\n2,a\n,b\n4,a\n", DIFFERENCES | {"column": "t"}, [2, 2]),
        ("t,x\n1,a\n2,a\n1,b\n,b\n1,c\n3,c\n", {"column": "t", "sum_by": "x"}, [3, 4]),
        ("t,x\n1,a\n,a\n2,b\n,b\n", {"column": "t", "sum_by": "x"}, [1, 2]),
        ("t,x\n1,aB3\n2,Ab3\n", {"column": "t", "where": {"x": "Ab3"}, "exact_text": True}, [2]),
        ("t,x\n1,aB3\n2,Ab3\n", {"column": "t", "where": {"x": "a*"}, "exact_text": True}, [1]),
        ("t,x\n1,TRUE\n2,FALSE\n", {"column": "t", "where": {"x": True}}, [1]),
        ("t,x\n1,NA\n2,EU\n", {"column": "t", "where": {"x": "NA"}, "not_missing": "NA"}, [1]),
    ],
)
def test_file_gives_durations(working_directory, content, options, expected):
    assert parse_durations(content, **options) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("content", "options", "code", "key"),
    [
        ("step_ms\n90\n", {"unit": "s"}, "conflicting_unit", "unit"),
        ("t\n1700000000000\n1700000000250\n", DIFFERENCES, "ambiguous_unit", "unit"),
        ("t\n45303.375\n45303.5\n", DIFFERENCES, "ambiguous_unit", "unit"),
        (STEP_LOG, DIFFERENCES | {"column": "at"}, "ambiguous_step", "step"),
        ("t,iter\n0,0\n1,\n2,1\n", DIFFERENCES | {"column": "t"}, "ambiguous_step", "step"),
        (STEP_LOG, {"column": "at", "step": "global_step"}, "ineffective_option", "step"),
        (STEP_LOG, DIFFERENCES | {"column": "at", "step": "at"}, "duplicate_column", "step"),
        (STEP_LOG, {"column": "at", "sum_by": "at"}, "duplicate_column", "sum_by"),
        (RANK_LOG, {"column": "t", "sum_by": "step"}, "interleaved_workers", "sum_by"),
        ("t,rank\n0,0\n1,1\n2,0\n", DIFFERENCES | {"column": "t"}, "interleaved_workers", "worker"),
    ],
)
def test_ambiguous_trace_is_rejected_with_key(working_directory, content, options, code, key):
    with raises_error(code, key=f"workers.a.compute.{key}"):
        parse_durations(content, **options)


@pytest.mark.parametrize("period", [1, 7])
def test_step_recovers_each_workers_time_from_interleaved_log(working_directory, period):
    rng = np.random.default_rng(period)
    rows = []
    for worker, step_time in enumerate([0.5, 3]):
        steps = np.cumsum(rng.integers(1, period + 1, 20))
        rows += [(step * step_time, worker, step) for step in steps]
    pd.DataFrame(sorted(rows), columns=["t", "w", "step"]).to_csv("t.csv", index=False)
    options = DIFFERENCES | {"column": "t", "worker": "w", "step": "step" if period > 1 else None}
    durations = load_durations("t.csv", **options)
    assert durations == [0.5] * (rows[19][2] - rows[0][2]) + [3] * (rows[39][2] - rows[20][2])


def test_step_counter_shared_by_workers_is_accepted(working_directory):
    (working_directory / "t.csv").write_text("t,w,step\n0,a,1\n1,b,2\n2,a,3\n4,b,4\n")
    assert load_durations("t.csv", column="t", worker="w", differences=True) == [2, 3]


def test_identity_changes_only_with_durations(working_directory):
    identity = build_identity(build_trace_config("t\n90\n"))
    assert identity["workers"]["a"]["compute"].keys() == {"kind", "contents"}
    assert build_identity(build_trace_config("t_s\n90\n", unit="s", step=False)) == identity
    assert build_identity(build_trace_config("t_ms\n90\n")) != identity


def test_profiler_steps_are_in_microseconds_without_gpu_copies(working_directory):
    events = [
        {"ph": "X", "cat": category, "name": f"ProfilerStep#{step}", "ts": 0, "dur": duration}
        for step in (1, 2)
        for category, duration in (("user_annotation", 5000), ("gpu_user_annotation", 3000))
    ]
    (working_directory / "t.json").write_text(json.dumps({"traceEvents": events}))
    where = {"name": "ProfilerStep#*"}
    assert load_durations("t.json", column="dur", where=where) == pytest.approx([0.005] * 2)
    where["cat"] = "gpu_user_annotation"
    assert load_durations("t.json", column="dur", where=where) == pytest.approx([0.003] * 2)


@pytest.mark.parametrize("content", ["up_mbps\n80\n", "up\n80 Mbits/sec\n", "up\n(MB/s)\n10\n"])
def test_bandwidth_unit_comes_from_file(working_directory, content):
    (working_directory / "b.csv").write_text(content)
    group = {"compute": 1, "uplink": {"bandwidth": {"kind": "trace", "path": "b.csv"}}}
    result = simulate(workers={"a": group}, server={"message_size": "20MB"}, stop={"updates": 1})
    assert result.run["ended_at"] == pytest.approx(3)


def test_replayed_gpu_operations_reproduce_synchronous_step_times(real_data_directory):
    path = real_data_directory / "gpu_operations.parquet"
    operation_types = ["forward-compute", "backward-compute"]
    trace = {"kind": "trace", "path": path, "column": "duration", "replay": True}
    trace |= {"where": {"optype": operation_types}, "sum_by": "step", "worker": "rank"}
    workers = {"a": {"count": 16, "compute": trace}}
    result = simulate(workers=workers, algorithm="sync", stop={"updates": 44})
    rows = pd.read_parquet(path).astype({"duration": float})
    operations = rows[rows["optype"].isin(operation_types)]
    step_times = operations.groupby(["step", "rank"])["duration"].sum()
    assert result.run["ended_at"] == pytest.approx(step_times.groupby("step").max().sum())


def test_wildcard_selects_steps_of_profiler_trace(real_data_directory):
    path = real_data_directory / "profiler_trace.json.gz"
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    expected = [event["dur"] / 1e6 for event in events if event["name"].startswith("ProfilerStep#")]
    assert len(expected) == 2
    actual = load_durations(path, column="dur", unit="us", where={"name": "ProfilerStep#*"})
    assert actual == pytest.approx(expected)


def test_sparse_column_of_wandb_export_is_loaded(real_data_directory):
    path = real_data_directory / "wandb_export.csv"
    column = "02_timing/step_time_s"
    with path.open() as file:
        expected = [float(row[column]) for row in csv.DictReader(file) if row[column]]
    assert len(expected) == 708
    assert load_durations(path, column=column) == expected


def test_json_object_keys_identify_workers_of_bandwidth_trace(real_data_directory):
    path = real_data_directory / "phone_speeds.json"
    trace = {"kind": "trace", "path": str(path), "column": "up_u", "unit": "kB/s", "worker": "key"}
    workers = {"phones": {"count": 19, "compute": 1, "uplink": {"bandwidth": trace}}}
    events = simulate(workers=workers, server={"message_size": "1MB"}, stop={"updates": 1}).events
    jobs = events.dropna(subset="arrived_at").drop_duplicates("worker")
    upload_times = sorted(jobs["arrived_at"] - jobs["compute_ended_at"])
    phones = json.loads(path.read_text()).values()
    assert upload_times == pytest.approx(sorted(1000 / phone["up_u"] for phone in phones))
