"""`Scenario`: overrides, and serialization with the defaults filled in."""

import pytest

from tests.des.scenario.builders import (
    BASE_YAML,
    list_configs,
    list_identities,
    load_scenario,
    parse_data,
)
from tests.helpers import raises_error

pytestmark = pytest.mark.usefixtures("working_directory")

VARIED_YAML = f"""\
{BASE_YAML}vary:
  algorithm: [dude, asgd]
  region: {{near: , far: {{workers.slow.link: 1}}}}
"""


def test_overrides_expand_short_forms():
    text = BASE_YAML.replace("count: 2", "link: 5ms")
    text += "algorithm: fedbuff\nvary: {stop.time: [1, 2]}"
    overrides = {
        "algorithm.buffer": 3,
        "workers.fast.link.bandwidth": "8Mbit/s",
        "stop.time": 7,
        "workers.fast.compute.shift": "1s",
    }
    (config,) = list_configs(load_scenario(text, overrides))
    group = config.workers["fast"]
    uplink = group.resolve_link("uplink")
    assert (uplink.latency.value, uplink.bandwidth) == (0.005, 1e6)
    assert (group.compute.value, group.compute.shift) == (0.1, 1)
    assert config.algorithm.format_label() == "fedbuff(buffer=3)"
    assert config.stop.time == 7


def test_error_in_override_is_located_at_its_option():
    with raises_error("invalid_duration", key="stop.time") as caught:
        load_scenario(BASE_YAML, {"stop.time": "soon"})
    assert str(caught.value).startswith("--set stop.time: stop.time: ")


def test_override_applies_to_every_sweep_point():
    configs = list_configs(load_scenario(VARIED_YAML, {"algorithm.clip": 2, "region": "far"}))
    labels = [config.algorithm.format_label() for config in configs]
    assert labels == ["dude(clip=2)", "asgd(clip=2)"]
    assert {config.workers["slow"].link.latency.value for config in configs} == {1}


def test_override_applies_to_default_algorithm():
    (config,) = list_configs(load_scenario(BASE_YAML, {"algorithm.clip": 2}))
    assert config.algorithm.format_label() == "dude(clip=2)"


@pytest.mark.parametrize(
    ("text", "key", "value", "code", "mentions"),
    [
        (VARIED_YAML, "algorithm.clp", 2, "unknown_key", "'clip'"),
        (VARIED_YAML, "workers.slow.link", 3, "overwritten_by_vary", "vary.region"),
        (VARIED_YAML, "region", "fat", "unknown_case", "'far'"),
        (BASE_YAML, "algorithm", ["dude", "asgd"], "unexpected_list", "`vary`"),
        (BASE_YAML, "workers.slow.slowdown", "4x", "invalid_factor", "'4x'"),
    ],
    ids=["unknown key", "varied key", "unknown case", "list", "slowdown"],
)
def test_invalid_override_is_rejected(text, key, value, code, mentions):
    with raises_error(code, mentions=mentions):
        load_scenario(text, {key: value})


def test_option_that_vary_would_overwrite_is_rejected():
    with raises_error("overwritten_by_vary", key="algorithm.clip"):
        load_scenario(VARIED_YAML + "algorithm: {kind: dude, clip: 1}")


@pytest.mark.parametrize(
    "vary",
    [
        "",
        "vary: {algorithm: [dude, {kind: sync, deadline: 1s}], workers.slow.link: [1ms, 2ms]}",
        "vary: {workers.slow.compute.kind: [lognormal, gamma], algorithm.kind: [dude, asgd]}",
    ],
)
def test_to_yaml_fills_defaults_and_preserves_identities(vary):
    fields = "count: 2\n    uplink: {bandwidth: {from: 1MB/s, to: 2MB/s}}\n    slowdown: [1, 2]"
    scenario = load_scenario(BASE_YAML.replace("count: 2", fields) + vary)
    text = scenario.to_yaml()
    assert list_identities(load_scenario(text)) == list_identities(scenario)
    assert parse_data(text)["evaluate"]["points"] == 50
