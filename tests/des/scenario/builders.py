"""Small scenarios, and functions that load and inspect them, for the tests of `des.scenario`."""

from pathlib import Path

import des
from des.scenario import yaml_io
from des.scenario.run_id import build_identity
from tests.helpers import build_config, make_constant_workers

BASE_YAML = """\
workers:
  fast:
    count: 2
    compute: 100ms
  slow:
    compute: {kind: lognormal, mean: 1s, std: 0.1}
workload: {kind: quadratic}
step_size: 0.1
stop: {time: 10}
"""
DIGITS_WORKLOAD = {"kind": "softmax", "data": "digits", "gap": False}
DEPARTING_WORKERS = make_constant_workers(1, 1, 1, 1, leaves_at=5)


def parse_data(text):
    """Return the YAML document in `text`."""
    data, _ = yaml_io.parse_yaml(text, "s.yaml")
    return data


def load_scenario(content, overrides=None):
    """Write the text or bytes `content` to s.yaml in the current directory, and load it."""
    Path("s.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return des.Scenario.load("s.yaml", overrides)


def write_scenario(data):
    """Write `data` to s.yaml in the current directory."""
    Path("s.yaml").write_text(yaml_io.dump_yaml(data))


def list_configs(scenario):
    return [point.config for point in scenario.sweep_points]


def list_identities(scenario):
    return [build_identity(config) for config in list_configs(scenario)]


def make_training_scenario(algorithm, **overrides):
    """Return the data of a short run of `algorithm`, which is an entry or its YAML text."""
    return {
        "workers": make_constant_workers(1, 1, 2, 4),
        "workload": DIGITS_WORKLOAD,
        "step_size": 0.1,
        "algorithm": parse_data(algorithm) if isinstance(algorithm, str) else algorithm,
        "stop": {"updates": 2},
        **overrides,
    }


def build_training_identity(algorithm, **overrides):
    return build_identity(build_config(make_training_scenario(algorithm, **overrides)))
