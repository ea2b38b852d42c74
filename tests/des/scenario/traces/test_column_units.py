"""Units in the names of columns."""

import pytest

from des.scenario.traces.column_units import resolve_bandwidth_unit, resolve_time_unit
from tests.helpers import raises_error
from workloads.common.units import BANDWIDTH_UNITS

NAMES_BY_TIME_UNIT = {
    "ns": ["start_ns", "Total Time (ns)"],
    "us": ["latency_us", "time [µs]", "time (μs) avg", "us_per_call", "elapsedMicros"],
    "ms": ["ms", "duration_ms", "durationMs", "timems", "ms/step", "rtt_ms_min", "min_rtt_ms"],
    "s": [
        "timing/step_time_s",
        "sec/iter",
        "seconds_per_step",
        "second",
        "time/s",
        "time_per_iter_s",
    ],
    "min": ["minutes", "duration_min", "Step time (min)", "wait_in_min"],
    "h": ["hour", "repair_time_h", "uptime_hrs"],
    "d": ["day", "age_days", "t [d]"],
    None: ["time", "d", "0", "steps", "numGPUs", "min_latency", "second_pass", "time_of_day"],
}


@pytest.mark.parametrize(("expected", "names"), NAMES_BY_TIME_UNIT.items())
def test_name_gives_time_unit(expected, names):
    assert {name: resolve_time_unit(name, None) for name in names} == dict.fromkeys(names, expected)


@pytest.mark.parametrize(
    "name",
    ["rtt_min", "time_min", "worker_d", "time_m", "us_east", "eu_to_us", "it/s", "steps_per_sec"],
)
def test_ambiguous_name_requires_unit(name):
    with raises_error("ambiguous_unit", key="unit", mentions=name):
        resolve_time_unit(name, None, ["time_max"])
    assert resolve_time_unit(name, "s", ["time_max"]) == "s"


def test_unit_must_agree_with_name():
    assert resolve_time_unit("duration_ms", "ms") == "ms"
    assert resolve_bandwidth_unit("rate_kBps", "KiB/s") == "KiB/s"
    with raises_error("conflicting_unit", key="unit", mentions="duration_ms"):
        resolve_time_unit("duration_ms", "s")
    with raises_error("conflicting_unit", key="unit", mentions="rate_mbps"):
        resolve_bandwidth_unit("rate_mbps", "MB/s")


NAMES_BY_BANDWIDTH_UNIT = {
    "Mbit/s": ["mbps", "downloadMbps", "Speed (Mb/s)", "net_sent_Mbits", "mbit", "Mbits/sec"],
    "MB/s": ["disk_MBs", "MBps", "rate [MB/s]", "megabytes_per_second"],
    "GiB/s": ["busbw (GiB/s)"],
    "bit/s": ["bits_per_second", "rate_bps"],
    "B/s": ["bytes_per_sec"],
    None: ["speed", "jobs", "size_MB", "bytes", "mb_s", "MBPS", "bs", "bits"],
}


@pytest.mark.parametrize(("expected", "names"), NAMES_BY_BANDWIDTH_UNIT.items())
def test_name_gives_bandwidth_unit(expected, names):
    actual = {name: BANDWIDTH_UNITS.get(resolve_bandwidth_unit(name, None)) for name in names}
    assert actual == dict.fromkeys(names, BANDWIDTH_UNITS.get(expected))
