"""Ranges under `vary`, and the units that varied values keep."""

import pytest

import analysis
import des
from analysis.figures import canvas
from tests.helpers import make_constant_workers, raises_error

BASE = {"workers": make_constant_workers(1) | {"more": {"compute": 1}}, "stop": {"time": 3}}
BANDWIDTH_KEY = "workers.all.link.bandwidth"


@pytest.mark.parametrize(
    ("key", "spec", "expected"),
    [
        ("workers.all.slowdown", {"from": 1, "to": 3}, [1, 1.5, 2, 2.5, 3]),
        ("workers.more.count", {"from": 1, "to": 10, "spacing": "log"}, [1, 2, 3, 6, 10]),
        ("workers.more.count", {"from": 1, "to": 3}, [1, 2, 3]),
        ("workers.more.count", {"from": 1.0, "to": 1e1, "points": 3}, [1, 6, 10]),
        (
            "algorithm.concurrency",
            {"from": "5%", "to": "100%", "points": 3},
            ["5%", "52.5%", "100%"],
        ),
        ("workers.all.link", {"from": "1s", "to": 0, "points": 3}, ["1s", "500ms", 0]),
        (
            BANDWIDTH_KEY,
            {"from": "10Mbit/s", "to": "10Gbit/s", "points": 4, "spacing": "log"},
            ["10Mbit/s", "100Mbit/s", "1Gbit/s", "10Gbit/s"],
        ),
    ],
)
def test_range_expands_unless_overridden(key, spec, expected):
    data = BASE | {"server": {"message_size": 1}, "vary": {key: spec}}
    assert [point.varied_values[key] for point in des.Scenario(data).sweep_points] == expected
    assert len(des.Scenario(data, {key: expected[1]}).sweep_points) == 1


@pytest.mark.parametrize(
    ("spec", "code", "mentions"),
    [
        ({"from": 1}, "invalid_range", ()),
        ({"from": 1, "to": 2, "point": 3}, "unknown_key", "'points'"),
        ({"from": 1, "to": 2, "points": 10**9}, "invalid_point_count", "10,000"),
        ({"from": 0, "to": 2, "spacing": "log"}, "invalid_spacing", ()),
        ({"from": "1s", "to": "2MB"}, "incompatible_units", ["sizes", "times"]),
    ],
)
def test_invalid_range_is_rejected(spec, code, mentions):
    with raises_error(code, key="vary.workers.all.link", mentions=mentions):
        des.Scenario(BASE | {"vary": {"workers.all.link": spec}})


@pytest.mark.slow
def test_varied_values_keep_their_units_in_tables_and_plots(run_cli):
    vary = {BANDWIDTH_KEY: ["100Gbit/s", "250Mbit/s"]}
    results = des.run(BASE | {"server": {"message_size": "1MB"}, "vary": vary}, "out")
    for options in ([], ["--format", "markdown"], ["--table", "winners"]):
        output = run_cli("summary", "out", *options).stdout
        assert "100 Gbit/s" in output
        assert "250 Mbit/s" in output
        assert "e+" not in output
    axes = analysis.plot_sweep(results, ax=canvas.create_detached_axes())
    assert [label.get_text() for label in axes.get_xticklabels()] == ["250 Mbit/s", "100 Gbit/s"]
    table = analysis.summary(results, where={BANDWIDTH_KEY: "100Gbit/s"})
    assert table[BANDWIDTH_KEY].tolist() == [1.25e10]
