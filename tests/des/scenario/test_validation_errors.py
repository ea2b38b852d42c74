"""An invalid scenario file raises an error with the file, the line, the key and a fix."""

import pytest

from tests.des.scenario.builders import BASE_YAML, load_scenario
from tests.helpers import raises_error

pytestmark = pytest.mark.usefixtures("working_directory")

COUNT = "workers.fast.count"
COMPUTE = "workers.fast.compute"
COMPUTE_VALUE = "workers.fast.compute.value"
BANDWIDTH = "workers.fast.link.bandwidth"


def assert_load_fails(text, line, code, key, mentions):
    with raises_error(code, key=key, mentions=mentions) as caught:
        load_scenario(text)
    assert str(caught.value).startswith(f"s.yaml, line {line}: {key}: ")


@pytest.mark.parametrize(
    ("old", "new", "line", "code", "key", "mentions"),
    [
        ("count: 2", "cuont: 2", 3, "unknown_key", "workers.fast.cuont", "'count'"),
        ("count: 2", "count: true", 3, "invalid_value", COUNT, "true"),
        ("count: 2", "count: 2.5", 3, "invalid_value", COUNT, "2.5"),
        ("count: 2", "count: 1e9", 3, "invalid_value", COUNT, "1000000,"),
        ("    compute: 100ms\n", "", 2, "missing_key", COMPUTE, "compute: 100ms"),
        ("100ms", "0", 4, "zero_job_time", COMPUTE, ()),
        ("100ms", "1e-12", 4, "zero_job_time", COMPUTE, ()),
        ("100ms", "100 ticks", 4, "invalid_duration", COMPUTE_VALUE, ["100ms", "'100 ticks'"]),
        ("100ms", "-1", 4, "out_of_range", COMPUTE_VALUE, "-1"),
        ("100ms", ".nan", 4, "invalid_duration", COMPUTE_VALUE, "nan"),
        ("100ms", ".inf", 4, "invalid_duration", COMPUTE_VALUE, "inf"),
        ("100ms", "[1, 2, 3]", 4, "length_mismatch", COMPUTE_VALUE, [" 2 ", " 3"]),
        ("100ms", "2024-13-01", 4, "invalid_duration", COMPUTE_VALUE, "2024-13-01"),
        ("lognormal", "lognorm", 6, "unknown_kind", "workers.slow.compute.kind", "'lognormal'"),
        ("std: 0.1", "p99: 2", 6, "invalid_parameterization", "workers.slow.compute", "p50"),
        ("count: 2", "link: {bandwidth: 1000}", 3, "invalid_bandwidth", BANDWIDTH, "1000"),
        ("count: 2", "link: {bandwidth: 1gb/s}", 3, "ambiguous_unit", BANDWIDTH, "1Gbit/s"),
        ("count: 2", "slowdown: 200ms", 3, "invalid_factor", "workers.fast.slowdown", "200ms"),
        (
            "count: 2",
            "slowdown: {from: 1, to: 2s}",
            3,
            "invalid_factor",
            "workers.fast.slowdown",
            (),
        ),
        ("count: 2", "count: [2, 4]", 3, "unexpected_list", COUNT, ()),
        ("{time: 10}", "{time:10}", 9, "unknown_key", "stop.time:10", "colon"),
        ("{time: 10}", "{}", 9, "missing_key", "stop", ["`time`", "`updates`"]),
        ("step_size: 0.1", "step_size: [auto, 1]", 8, "auto_in_grid", "step_size", ()),
        ("step_size: 0.1", "step_size: [0.1, -1]", 8, "invalid_value", "step_size", "'-1'"),
    ],
)
def test_invalid_edit_is_located(old, new, line, code, key, mentions):
    assert_load_fails(BASE_YAML.replace(old, new), line, code, key, mentions)


@pytest.mark.parametrize(
    ("section", "line", "code", "key", "mentions"),
    [
        ("algorithm: DuDe", 10, "unknown_kind", "algorithm.kind", "'dude'"),
        ("algorithm: {kind: fedbuff, bufer: 2}", 10, "unknown_key", "algorithm.bufer", "'buffer'"),
        ("algorithm: {kind: fedbuff, buffer: 0}", 10, "invalid_value", "algorithm.buffer", ()),
        ("algorithm: {kind: dude, wait_for: 4}", 10, "limit_exceeded", "algorithm.wait_for", "3"),
        ("algorithm: fedasync\noptimizer: adam", 11, "unsupported_option", "optimizer", "fedasync"),
        (
            "incidents: [{at: 1, workers: slw, down: true}]",
            10,
            "unknown_group",
            "incidents.0.workers",
            "'slow'",
        ),
        (
            "vary:\n  workers.slow.slowdown:\n  - 1\n  - -2",
            13,
            "out_of_range",
            "workers.slow.slowdown.value",
            "-2",
        ),
        (
            "vary:\n  workers.slw.slowdown: [1]",
            11,
            "unknown_group",
            "vary.workers.slw.slowdown.0",
            "'slow'",
        ),
        ("vary:\n  stop.tme: [1]", 11, "unknown_key", "stop.tme", "'time'"),
    ],
)
def test_invalid_appended_section_is_located(section, line, code, key, mentions):
    assert_load_fails(BASE_YAML + section, line, code, key, mentions)


def test_incident_worker_that_is_also_another_group_is_rejected():
    text = BASE_YAML.replace("fast", "1") + "incidents: [{at: 1, workers: 1, down: true}]"
    assert_load_fails(text, 10, "ambiguous_worker", "incidents.0.workers", ())
    assert load_scenario(text.replace("workers: 1,", "workers: '1',"))
    assert load_scenario(
        text.replace("count: 2", "count: 1").replace("  1:", "  0:").replace("slow", "1")
    )


def test_absent_key_is_located_at_its_parent():
    text = BASE_YAML.replace("workload: {kind: quadratic}", "server: {ingress: 1GB/s}")
    assert_load_fails(text, 7, "missing_key", "server.message_size", ())
