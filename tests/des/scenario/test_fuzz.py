"""Fuzz tests: every scenario either runs or raises `InputError`."""

import copy
import os
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import des
from des.cli.options import parse_overrides
from des.scenario.dotted_keys import format_key
from des.simulation.simulation import Simulation
from des.simulation.task import Task
from des.study.plan import Study
from des.study.resources import allocation
from des.study.run_queue import list_expected_runs
from des.study.task_factory import resolve_step_size
from tests.coverage_counter import require_coverage
from tests.des.scenario.builders import parse_data
from workloads.common import units

EXAMPLE_COUNT = int(os.environ.get("DES_FUZZ_EXAMPLES", 400))
FUZZ_SETTINGS = settings(max_examples=EXAMPLE_COUNT, deadline=None, derandomize=True, database=None)
VALID_YAML = """\
seed: 1
replicates: 2
workers:
  fast:
    count: 2
    compute: {kind: lognormal, mean: 100ms, std: [20ms, 10ms]}
    downlink: {kind: mixture, components: [5ms, {kind: weibull, mean: 1, shape: 2}], weights: [1,2]}
    uplink: {latency: {kind: gamma, mean: 1, std: 1}, bandwidth: 1Gbit/s, drop_probability: 0.1}
    joins_at: {from: 1, to: 2, power: 1}
  slow:
    compute: {kind: pareto, p50: 100ms, p99: 1s, shift: 1ms}
    slowdown: {kind: normal, mean: 4, std: 1}
    failures: {uptime: {kind: uniform, low: 1, high: 2}, downtime: 1s}
server: {handling_time: 1ms, ingress: 10Gbit/s, egress: 10Gbit/s, message_size: 1MB, retry_after: 1}
incidents: [{at: 1, duration: 1, workers: fast, slowdown: 10}]
workload: {kind: quadratic, dim: 3, condition: 2, heterogeneity: 1, noise: 1, start: 0}
algorithm: {kind: dude, wait_for: 1, clip: 5, local_steps: 2, compress: {kind: top_k, fraction: 1}}
optimizer: {momentum: 0.5, schedule: {kind: step, every: 5, factor: 0.5, warmup: 1}}
step_size: [0.01, 0.1]
stop: {time: 5, updates: 20}
evaluate: {points: 3, spacing: log}
target: {loss: 0.3}
vary:
  workers.slow.link: [1ms, 2ms]
  region: {near: {workers.fast.count: 2}}
"""
VALID_DATA = parse_data(VALID_YAML)


def iter_keys(node, parent_key=()):
    """Yield the key path of each value below `node`."""
    if not isinstance(node, dict | list):
        return
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield (*parent_key, name)
        yield from iter_keys(child, (*parent_key, name))


KEYS = list(iter_keys(VALID_DATA))
DIGIT_INDICES = [index for index, character in enumerate(VALID_YAML) if character.isdigit()]
EDGE_CASE_VALUES = [
    *(None, True, 0, -1, 1, 3, 0.5, 1e-300, 1e-9, 1e9, 1e300, 10**400, np.nan, np.inf),
    *("", "x", "1", "a:b", "1e999s", "0ms", "theory", "sync", "mifa", "exponential", "trace"),
    *("x.py:Y", "\0", "\ud800", "[b]"),
    *([], [[]], [None], [1, 2]),
    *({}, {"kind": 1}, {"kind": []}, {"from": 0, "to": 1, "power": -1}, {1: 2}),
]
DELETE_KEY = object()


def try_scenario(build_scenario):
    """Validate, plan and briefly run the scenario that `build_scenario` returns.

    Returns:
        "rejected" on an `InputError`, "unchanged" if it equals the valid scenario, or else "ran".
    """
    try:
        scenario = build_scenario()
        run_specs = list_expected_runs(Study(scenario))
        allocation.allocate_resources(run_specs, "auto", None, is_remote=False)
    except des.InputError as error:
        assert str(error)
        return "rejected"
    assert des.Scenario(parse_data(scenario.to_yaml().encode().decode()))
    prepared, timeline, seed, step_size = run_specs[0]
    runs = {"run": 0.1 if step_size == "auto" else resolve_step_size(step_size)}
    simulation = Simulation(Task(timeline, prepared.config, seed, runs), None, bool)
    for _ in range(3):  # a valid scenario may be too long to finish
        if simulation.advance(0).result:
            break
    return "unchanged" if scenario.to_yaml() == dump_valid_scenario() else "ran"


@cache
def dump_valid_scenario():
    return des.Scenario(VALID_DATA).to_yaml()


def apply_mutation(data, key, value):
    """Set or delete `key` in `data`, unless an earlier mutation has removed its parent."""
    with suppress(LookupError, TypeError):
        parent = data
        for name in key[:-1]:
            parent = parent[name]
        if value is DELETE_KEY:
            del parent[key[-1]]
        else:
            parent[key[-1]] = copy.deepcopy(value)


MUTATIONS = st.tuples(st.sampled_from(KEYS), st.sampled_from([*EDGE_CASE_VALUES, DELETE_KEY]))


@pytest.mark.slow
@require_coverage(ran=EXAMPLE_COUNT // 40, rejected=EXAMPLE_COUNT // 10)
@FUZZ_SETTINGS
@given(st.lists(MUTATIONS, min_size=1, max_size=2))
def test_mutated_data_runs_or_is_rejected(seen, mutations):
    data = copy.deepcopy(VALID_DATA)
    for key, value in mutations:
        apply_mutation(data, key, value)
    seen[try_scenario(lambda: des.Scenario(data))] += 1


# An edit is the start index, the number of characters to delete, and the text to insert.
SYNTAX_EDITS = st.tuples(
    st.integers(0, len(VALID_YAML)),
    st.integers(0, 9),
    st.text("{}[]:,-&*!|>'\"#%?<\n\t .ae1", max_size=3),
)
# Unlike a syntax edit, this often leaves the scenario valid.
DIGIT_EDITS = st.tuples(
    st.sampled_from(DIGIT_INDICES), st.just(1), st.text("0237.e-", min_size=1, max_size=2)
)


@pytest.mark.slow
@require_coverage(ran=EXAMPLE_COUNT // 200, rejected=EXAMPLE_COUNT // 40)
@settings(FUZZ_SETTINGS, max_examples=EXAMPLE_COUNT // 4)
@given(SYNTAX_EDITS | DIGIT_EDITS)
def test_edited_text_runs_or_is_rejected(seen, edit):
    start, length, replacement = edit
    text = VALID_YAML[:start] + replacement + VALID_YAML[start + length :]
    seen[try_scenario(lambda: des.Scenario(parse_data(text)))] += 1


@pytest.mark.slow
@require_coverage(ran=EXAMPLE_COUNT // 40, rejected=EXAMPLE_COUNT // 10)
@FUZZ_SETTINGS
@given(
    st.sampled_from([format_key(key) for key in KEYS]),
    st.just("") | st.sampled_from([".", ".0", ".kind", ".x.y", ".99", ".²", " "]),
    st.text("={}[]:,&*!'01.ems ", max_size=6) | st.sampled_from(["0", "2", "0.5", "3ms", "[1, 2]"]),
)
def test_override_runs_or_is_rejected(seen, key, suffix, value):
    assignment = f"{key}{suffix}={value}"
    seen[try_scenario(lambda: des.Scenario(VALID_DATA, parse_overrides([assignment])))] += 1


NUMBERS = st.text("0123456789.eE+-_ ", max_size=5) | st.floats(0).map(str)
UNITS = st.sampled_from(["ms", "µs", "d", "kB", "GiB", "B/s", "Gbit/s"])
QUANTITY_PARSERS = (units.parse_duration, units.parse_size, units.parse_bandwidth)


@require_coverage(**{parse.__name__: EXAMPLE_COUNT // 200 for parse in QUANTITY_PARSERS})
@FUZZ_SETTINGS
@given(
    st.text("0123456789.eE+-_ msBkGbit/µ٣", max_size=9)
    | st.text(max_size=5)
    | st.floats()
    | st.builds(str.__add__, NUMBERS, UNITS)
)
def test_quantity_is_finite_and_non_negative_or_rejected(seen, value):
    for parse in QUANTITY_PARSERS:
        with suppress(ValueError):
            assert 0 <= parse(value) < np.inf
            seen[parse.__name__] += 1
