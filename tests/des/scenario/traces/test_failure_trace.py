"""Traces of failures: slot reuse, overlapping faults, machine counts and time units."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import des
from des.scenario.run_id import build_identity
from tests.helpers import build_config, raises_error, simulate

SECONDS_PER_DAY = 86400
FAILURES_KEY = "workers.a.failures"
CHURN_CSV = "0,add,n1\n0,add,n2\n5,add,n3\n5,remove,n1\n7,remove,n2\n9,add,n4\n"
CHURN_OPTIONS = {"time": 0, "event": 1, "worker": 2, "up": "add", "down": "remove"}


def compute_outages(worker_count, **trace):
    group = {"count": worker_count, "compute": 1, "failures": trace}
    config = build_config({"workers": {"a": group}, "stop": {"time": 1}})
    return config.workers["a"].failures.compute_outages(worker_count)


def simulate_down_times(csv_text, worker_count=2, **options):
    """Return each worker's down time in 1000 s of the trace `csv_text`."""
    Path("t.csv").write_text(csv_text)
    group = {"count": worker_count, "compute": 1, "failures": {"path": "t.csv", **options}}
    result = simulate(workers={"a": group}, algorithm="asgd", stop={"time": 1000})
    return result.workers["down_time"].tolist()


@pytest.fixture
def churn_trace(working_directory):
    (working_directory / "c.csv").write_text(CHURN_CSV)
    return {"path": "c.csv", **CHURN_OPTIONS}


def test_each_machine_is_one_worker_by_default(churn_trace):
    assert compute_outages(4, **churn_trace) == [[(5, np.inf)], [(7, np.inf)], [(0, 5)], [(0, 9)]]
    with raises_error(
        "worker_count_mismatch", key=FAILURES_KEY, mentions=["count: 4", "reuse_slots"]
    ):
        compute_outages(2, **churn_trace)


def test_reuse_slots_assigns_new_machines_to_vacant_workers(churn_trace):
    trace = churn_trace | {"reuse_slots": True}
    assert compute_outages(2, **trace) == [[(5, 5)], [(7, 9)]]
    assert compute_outages(2, **trace, offset=8) == [[], [(0, 1)]]
    assert compute_outages(1, **trace, extra_machines="ignore") == [[(5, 5), (7, 7)]]


def test_unknown_event_type_is_rejected(churn_trace):
    with raises_error("unknown_event", mentions=["line 4: 1 ", "remove", "add", "stop"]):
        compute_outages(4, **churn_trace | {"down": "stop"})


def test_overlapping_faults_form_one_outage(working_directory):
    events = [(1, "down"), (2, "down"), (3, "up"), (4, "up"), (6, "down"), (6, "up")]
    records = [{"time": f"2024-01-0{day}", "worker": "x", "event": event} for day, event in events]
    (working_directory / "f.json").write_text(json.dumps(records))
    expected = [(0, 3 * SECONDS_PER_DAY), (5 * SECONDS_PER_DAY, 5 * SECONDS_PER_DAY)]
    assert compute_outages(2, path="f.json", offset=0) == [expected, []]


@pytest.mark.parametrize(
    ("events", "expected_down_time"),
    [
        ("10 down, 10 down, 110 up", 100),
        ("10 down, 10 down, 110 up, 110 up", 100),
        ("10 down, 20 down, 50 up, 110 up", 100),
        ("10 down, 20 down, 50 up, 50 up, 110 up", 100),
        ("10 down, 20 down, 110 up, 110 up", 100),
        ("10 down, 10 up, 10 down, 110 up", 100),
        ("10 down disk, 10 down fan, 50 up fan, 110 up disk", 100),
        ("10 down, 20 down, 110 up", 100),
        ("0 down, 10 down, 20 down, 30 up, 40 up", 30),
        ("0 down, 10 down, 20 up, 30 up, 40 up, 50 down, 60 down, 70 down, 80 up", 50),
        ("10 down, 20 down, 50 up, 110 up, 900 down", 200),
        ("110 up, 50 down, 10 up, 10 down", 60),
    ],
)
def test_duplicate_row_counts_once(working_directory, events, expected_down_time):
    lines = ["time,event,cause,worker"]
    for event in events.split(","):
        time, event_type, *cause = event.split()
        lines.append(f"{time},{event_type},{cause[0] if cause else 'x'},a")
    assert simulate_down_times("\n".join(lines) + "\n") == [expected_down_time, 0]


@pytest.mark.parametrize(
    ("rows", "expected_down_times"),
    [
        ("0,2\n10,1\n20,0\n30,2\n", [10, 20, 1000]),
        ("5,1\n10,9\n10,3\n400,2\n", [0, 10, 610]),  # the last count at a time applies
    ],
)
def test_machine_counts_become_outages(working_directory, rows, expected_down_times):
    text = "time,machines\n" + rows
    assert simulate_down_times(text, 3, count="machines") == expected_down_times
    with raises_error("missing_column", key=FAILURES_KEY, mentions=["'worker'", "`count`"]):
        simulate_down_times(text)
    with raises_error("worker_count_mismatch", key=FAILURES_KEY):
        simulate_down_times(text, 1, count="machines")


@pytest.mark.parametrize("initial_row", ["", "0,b,up\n"])
def test_late_first_event_requires_explicit_unit(working_directory, initial_row):
    text = f"time,worker,event\n{initial_row}10000,a,down\n110000,a,up\n"
    with raises_error("ambiguous_unit", key=FAILURES_KEY, mentions=["10000 s", "`unit`"]):
        simulate_down_times(text)
    assert simulate_down_times(text, unit="ms")[0] == 100
    assert simulate_down_times(text, unit="s")[0] == 0


def test_spreadsheet_serial_days_require_explicit_unit(working_directory):
    (working_directory / "t.csv").write_text("time,worker,event\n45303.375,a,down\n45304,a,up\n")
    data = {"workers": {"a": {"compute": 1, "failures": {"path": "t.csv"}}}, "stop": {"time": "9d"}}
    with raises_error("ambiguous_unit", key=FAILURES_KEY, mentions=["`unit`", "`offset`"]):
        des.Scenario(data)
    overrides = {f"{FAILURES_KEY}.unit": "d", f"{FAILURES_KEY}.offset": "45303d"}
    group = des.Scenario(data, overrides).sweep_points[0].config.workers["a"]
    assert group.failures.compute_outages(1) == [[(9 * 3600, 24 * 3600)]]


def format_polls(**states_by_machine):
    """Return a CSV file with each machine's states, such as "ddu", polled every 10 s."""
    rows = [
        f"{10 * index},{machine},{'up' if state == 'u' else 'down'}\n"
        for machine, states in states_by_machine.items()
        for index, state in enumerate(states)
    ]
    return "time,worker,event\n" + "".join(rows)


def build_failure_config(csv_text, stop, worker_count=2, **options):
    Path("t.csv").write_text(csv_text)
    group = {"count": worker_count, "compute": 1, "failures": {"path": "t.csv", **options}}
    return build_config({"workers": {"a": group}, "stop": stop})


@pytest.mark.parametrize("seed", range(3))
def test_polled_states_hold_until_next_poll(working_directory, seed):
    rng = np.random.default_rng(seed)
    runs = rng.integers(1, 5, (40, 4))
    states = {
        f"n{index}": "".join(state * length for state, length in zip("dudu", lengths, strict=True))
        for index, lengths in enumerate(runs)
    }
    Path("t.csv").write_text(format_polls(**states))
    outages = compute_outages(40, path="t.csv")
    down_times = [sum(end - start for start, end in intervals) for intervals in outages]
    assert down_times == [10 * text.count("d") for text in states.values()]


def test_polls_that_pair_off_require_overlapping_faults(working_directory):
    text = format_polls(a="ddduuu")
    with raises_error("ambiguous_repeats", key=f"{FAILURES_KEY}.overlapping_faults"):
        simulate_down_times(text)
    assert simulate_down_times(text, overlapping_faults=False) == [30, 0]
    assert simulate_down_times(text, overlapping_faults=True) == [50, 0]


@pytest.mark.parametrize(
    ("states", "has_rule"), [("ddduu", True), ("uuddu", False), ("duuu", False), ("dduu", False)]
)
def test_identity_has_rule_only_if_polls_were_overlapping_faults(
    working_directory, states, has_rule
):
    identity = build_identity(build_failure_config(format_polls(a=states), {"time": 60}))
    assert ("repeated states in a failure trace" in identity.get("rules", ())) == has_rule


def test_machine_names_that_differ_in_case_require_exact_text(working_directory):
    text = "time,worker,event\n10,aB3x,down\n20,aB3x,up\n30,Ab3X,DOWN\n70,Ab3X,up\n"
    with raises_error("ambiguous_spelling", key=FAILURES_KEY, mentions="exact_text"):
        simulate_down_times(text)
    assert simulate_down_times(text, exact_text=True) == [40, 10]


@pytest.mark.parametrize(
    ("column", "rows"),
    [
        ("name", "0,east,2\n0,west,1\n100,east,0\n100,west,1\n"),
        ("name", "0,east,2\n100,east,0\n5,west,1\n105,west,1\n"),
        ("name", "0,1,2\n0,2,1\n100,1,0\n100,2,1\n"),
        ("zone_id", "0,1,2\n100,1,0\n200,2,1\n"),
    ],
)
def test_counts_by_zone_require_sum_over(working_directory, column, rows):
    text = f"time,{column},n\n{rows}"
    with raises_error("ambiguous_series", key=f"{FAILURES_KEY}.sum_over", mentions="`where`"):
        simulate_down_times(text, 3, count="n")
    assert simulate_down_times(text, 3, count="n", sum_over=column) == [0, 900, 900]
    first_zone = {column: rows.split(",")[1]}
    assert compute_outages(2, path="t.csv", count="n", where=first_zone) == [[(100, np.inf)]] * 2


@pytest.mark.parametrize(("column", "options"), [("reason", {}), ("name", {"sum_over": []})])
def test_counts_with_annotations_are_one_series(working_directory, column, options):
    text = f"time,{column},price,n\n0,add,3,2\n100,remove,4,1\n300,add,3,2\n"
    assert simulate_down_times(text, count="n", **options) == [0, 200]


def test_counts_without_times_require_interval(working_directory):
    Path("c.json").write_text(json.dumps({"about": {"gap": 60}, "up": [2, 0, 1, 2]}))
    with raises_error("missing_column", mentions="`interval`"):
        compute_outages(2, path="c.json", count="up")
    with raises_error("duplicate_column", key=f"{FAILURES_KEY}.count", mentions="`interval`"):
        compute_outages(2, path="c.json", count=0, time=0)
    trace = {"path": "c.json", "count": "up", "interval": "1min"}
    assert compute_outages(2, **trace) == [[(60, 120)], [(60, 180)]]
    assert compute_outages(2, **trace, offset=90) == [[(0, 30)], [(0, 90)]]
    with raises_error("invalid_count", mentions="line 5"):
        simulate_down_times("up\n2\n0\n\n2\n", count="up", interval=60)


@pytest.mark.parametrize(
    ("options", "code", "key"),
    [
        ({"interval": 1}, "ineffective_option", "interval"),
        ({"sum_over": "zone"}, "ineffective_option", "sum_over"),
        ({"count": "n", "overlapping_faults": True}, "ineffective_option", "overlapping_faults"),
        ({"count": "n", "interval": 1, "time": "t"}, "conflicting_keys", "interval"),
        ({"worker": "event"}, "duplicate_column", "event"),
        ({"unit": "ms", "offset": 10}, "ambiguous_unit", "offset"),
    ],
)
def test_inconsistent_keys_are_rejected(working_directory, options, code, key):
    with raises_error(code, key=f"{FAILURES_KEY}.{key}"):
        build_failure_config(format_polls(a="du"), {"time": 60}, **options)


@pytest.mark.parametrize(
    ("times", "stop"),
    [
        ((1, 4), {"time": "5d"}),
        ((1, 4), {"updates": 10_000}),
        ((5, 900_000), {"time": 1000}),
        ((50_000, 900_000), {"updates": 1000}),
    ],
)
def test_trace_out_of_scale_with_run_requires_unit(working_directory, times, stop):
    text = "time,worker,event\n{},a,down\n{},a,up\n".format(*times)
    with raises_error("ambiguous_unit", key=FAILURES_KEY, mentions="`unit`"):
        build_failure_config(text, stop)
    build_failure_config(text, stop, unit="s")
    config = build_failure_config(text.replace("time", "minutes"), stop, time="minutes")
    assert config.workers["a"].failures.compute_outages(1) == [[(60 * times[0], 60 * times[1])]]


def test_row_of_units_gives_unit(working_directory):
    assert simulate_down_times("time,worker,event\n(min),,\n1,a,down\n3,a,up\n") == [120, 0]


def test_times_of_day_require_offset(working_directory):
    text = "time,worker,event\n09:01:00,a,down\n09:02:30,a,up\n"
    with raises_error("ambiguous_date", key=f"{FAILURES_KEY}.offset"):
        simulate_down_times(text)
    assert simulate_down_times(text, offset="9h") == [90, 0]


def test_groups_of_one_file_must_start_at_same_date(working_directory):
    Path("t.csv").write_text("time,worker,event\n2024-01-20,a,down\n2024-01-22,b,down\n")
    workers = {
        name: {"compute": 1, "failures": {"path": "t.csv", "where": {"worker": name}}}
        for name in "ab"
    }
    data = {"workers": workers, "stop": {"time": "9d"}}
    with raises_error("unaligned_traces", key=f"{FAILURES_KEY}.offset", mentions="172800s"):
        des.Scenario(data)
    des.Scenario(data, {f"{FAILURES_KEY}.offset": "2d"})


def test_preemption_trace_reproduces_total_uptime(real_data_directory):
    path = real_data_directory / "spot_churn.csv"
    rows = pd.read_csv(path, names=["ms", "event", "node"])
    machine_counts = np.where(rows["event"] == "add", 1, -1).cumsum()
    stop_time = rows["ms"].max() / 1000
    failures = {"path": path, "unit": "ms", "reuse_slots": True, **CHURN_OPTIONS}
    result = simulate(
        workers={"a": {"count": int(machine_counts.max()), "compute": 60, "failures": failures}},
        algorithm={"kind": "dude", "start": "zeros"},
        stop={"time": stop_time},
    )
    expected_uptime = machine_counts[:-1] @ np.diff(rows["ms"]) / 1000
    assert (stop_time - result.workers["down_time"]).sum() == pytest.approx(expected_uptime)
    assert (result.events["outcome"] == "lost").any()


@pytest.mark.slow
def test_gpu_fault_trace_reproduces_total_down_time(real_data_directory):
    path = real_data_directory / "gpu_faults.json"
    rows = pd.DataFrame(json.loads(path.read_text()))
    rows["fault_delta"] = rows["event_type"].map({"fault_start": 1, "fault_end": -1})
    expected_down_days = sum(
        (events["fault_delta"].cumsum() > 0) @ np.diff([*events["event_time"], 400])
        for _, events in rows.groupby("node_id")
    )
    failures = {"path": path, "time": "event_time", "unit": "d", "worker": "node_id"}
    failures |= {"event": "event_type", "up": "fault_end", "down": "fault_start"}
    workers = {"a": {"count": 231, "compute": "5d", "failures": failures}}
    result = simulate(workers=workers, algorithm="asgd", stop={"time": "400d"})
    assert result.workers["down_time"].sum() == pytest.approx(expected_down_days * SECONDS_PER_DAY)
