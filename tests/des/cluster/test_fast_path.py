"""The allow-list of the single-event fast path, and its parity with the general path."""

from unittest import mock

import pytest
from hypothesis import given
from pydantic import create_model

import des
from des.cluster.fast_path import _ALLOWED_FIELDS, needs_staged_jobs
from des.cluster.worker_profiles import WorkerProfiles
from des.scenario.config.distributions import Distribution
from tests.coverage_counter import require_coverage
from tests.des.cluster.helpers import LOGNORMAL, make_outage
from tests.des.cluster.scenario_strategies import HYPOTHESIS_SETTINGS, scenarios
from tests.helpers import build_config, simulate

BASE_SCENARIO = {
    "workers": {"a": {"count": 2, "compute": LOGNORMAL, "region": "far", "uplink": {"latency": 1}}},
    "regions": {"far": {"latency": 1}},
    "server": {"message_size": 1},
    "algorithm": "asgd",
    "stop": {"time": 10},
}


def build_base_config(overrides):
    return des.Scenario(BASE_SCENARIO, overrides).sweep_points[0].config


def uses_fast_path(config):
    return not needs_staged_jobs(WorkerProfiles(config, 1, None, des.Algorithm()))


@pytest.mark.slow
@require_coverage(compared=60)
@HYPOTHESIS_SETTINGS
@given(scenarios(is_interference_free=True))
def test_fast_path_matches_general_path(seen, scenario):
    actual = simulate(**scenario)
    with mock.patch("des.cluster.cluster.needs_staged_jobs", return_value=True) as condition:
        expected = simulate(**scenario)
    assert actual.events.equals(expected.events)
    assert actual.workers.equals(expected.workers)
    # Continuous workers take the general path without a call of the condition.
    if condition.called and len(actual.events) and not needs_staged_jobs(*condition.call_args.args):
        seen["compared"] += 1


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"server.handling_time": 1, "server.retry_after": 5, "workers.a.price_per_hour": 2},
        {"workers.a.link.bandwidth": {"kind": "uniform", "low": "1B/s", "high": "2B/s"}},
        {"workers.a.link.drop_probability": 0, "workers.a.joins_at": 0},
        {"server.ingress": "1B/s", "server.message_size": 0},
        {
            "workers.a.link.drop_probability": 0.5,
            "workers.a.uplink.drop_probability": 0,
            "workers.a.downlink.drop_probability": 0,
        },
    ],
    ids=str,
)
def test_scenario_without_interference_takes_the_fast_path(overrides):
    assert uses_fast_path(build_base_config(overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        {"incidents": [make_outage(1)]},
        {"workers.a.failures": {"uptime": 5, "downtime": 1}},
        {"workers.a.joins_at": 1},
        {"workers.a.leaves_at": 1},
        {"workers.a.link.drop_probability": 0.5},
        {"server.egress": "1B/s"},
        {"regions.far.bandwidth": "1B/s"},
    ],
    ids=str,
)
def test_scenario_with_interference_takes_the_general_path(overrides):
    assert not uses_fast_path(build_base_config(overrides))


def add_field(config, path, value):
    """Return a copy of `config` in which the config at `path` has a new field set to `value`."""
    if not path:
        extended_type = create_model("Extended", __base__=type(config), new_field=(object, None))
        extended = config.model_copy(update={"new_field": value})
        object.__setattr__(extended, "__class__", extended_type)  # keeps the private attributes
        return extended
    name, *remaining_path = path
    if isinstance(config, dict):
        return config | {name: add_field(config[name], remaining_path, value)}
    return config.model_copy(update={name: add_field(getattr(config, name), remaining_path, value)})


@pytest.mark.parametrize(
    "key",
    ["", "algorithm", "server", "regions.far", "workers.a", "workers.a.link", "workers.a.compute"],
)
def test_new_field_selects_the_general_path_once_it_is_set(key):
    config = build_config(BASE_SCENARIO)
    path = key.split(".") if key else []
    assert uses_fast_path(add_field(config, path, None))
    assert not uses_fast_path(add_field(config, path, 0))


def test_every_distribution_field_is_allowed():
    """A new field must be classified: listed in `fast_path`, or as an exception here."""
    config_types = [Distribution]
    for config_type in config_types:
        config_types += config_type.__subclasses__()
    field_names = {
        name
        for config_type in config_types
        if config_type.__module__.startswith("des.")
        for name in config_type.model_fields
    }
    assert field_names == _ALLOWED_FIELDS[Distribution]
