"""Validation of regions, prices, bandwidths, message widths and periodic failures."""

import pytest

import des
from tests.helpers import build_config, make_constant_workers, raises_error

BANDWIDTH_KEY = "workers.all.link.bandwidth"
TRACE = {"kind": "trace", "path": "rates.csv"}
RING = {"kind": "sync", "transport": "ring"}


@pytest.mark.parametrize(
    ("overrides", "code", "key", "mentions"),
    [
        ({"workers.all.region": "asai"}, "unknown_region", "workers.all.region", ["'asia'"]),
        ({"regions.asia.latency": [1, 2]}, "unexpected_list", "regions.asia.latency.value", []),
        ({"server.message_size": None}, "missing_key", "server.message_size", ["price_per_gb"]),
        ({"workers.all.price_per_hour": -1}, "invalid_value", "workers.all.price_per_hour", []),
        (
            {BANDWIDTH_KEY: {"kind": "exponential", "mean": 5}},
            "invalid_bandwidth",
            BANDWIDTH_KEY,
            [],
        ),
        ({BANDWIDTH_KEY: TRACE}, "missing_key", f"{BANDWIDTH_KEY}.unit", []),
        (
            {BANDWIDTH_KEY: TRACE | {"unit": "MB/s"}},
            "invalid_bandwidth",
            BANDWIDTH_KEY,
            ["line 3", "rate"],
        ),
        (
            {"algorithm": RING | {"compress": {"kind": "top_k", "fraction": 0.1}}},
            "unsupported_option",
            "algorithm.compress",
            ["top_k"],
        ),
        (
            {"server.message_bits": 4, "algorithm.compress": {"kind": "quantize", "bits": 8}},
            "invalid_value",
            "algorithm.compress.bits",
            ["4", "server.message_bits"],
        ),
    ],
)
def test_invalid_network_config_is_rejected(overrides, code, key, mentions, working_directory):
    (working_directory / "rates.csv").write_text("rate\n5\n0\n")
    scenario = {
        "workers": make_constant_workers(1, 1, region="asia"),
        "regions": {"asia": {"price_per_gb": 1}},
        "server": {"message_size": 1},
        "algorithm": "sync",
        "stop": {"time": 1},
    }
    with raises_error(code, key=key, mentions=mentions):
        des.Scenario(scenario, overrides)


@pytest.mark.parametrize(
    ("failures", "code", "key", "mentions"),
    [
        ({"period": 4, "uptime": 5}, "invalid_value", "uptime", ["period", "4 s"]),
        ({"period": 4, "uptime": 1, "offset": [1]}, "length_mismatch", "offset.value", ["2"]),
        ({"period": "1ns", "uptime": "1ns"}, "invalid_value", "period", ["1us"]),
    ],
)
def test_invalid_periodic_failures_are_rejected(failures, code, key, mentions):
    scenario = {"workers": make_constant_workers(2, 2, failures=failures), "stop": {"time": 20}}
    with raises_error(code, key=f"workers.all.failures.{key}", mentions=mentions):
        build_config(scenario)
