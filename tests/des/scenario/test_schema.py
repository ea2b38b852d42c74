"""The JSON Schema that `des schema` prints."""

import json
import re

import jsonschema
import pytest

import des
from des.scenario.schema import build_json_schema
from tests.des.scenario.builders import BASE_YAML, parse_data
from tests.helpers import ROOT

BASE_DATA = parse_data(BASE_YAML)


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft202012Validator(build_json_schema())


def add_group(fields):
    return f"workers: {{all: {{compute: 1, {fields}}}}}"


@pytest.mark.slow
def test_printed_schema_accepts_bundled_scenarios_and_the_manual(run_cli):
    schema = json.loads(run_cli("schema").stdout)
    validator = jsonschema.Draft202012Validator(schema)
    validator.check_schema(schema)
    paths = list(ROOT.glob("scenarios/*.yaml"))
    blocks = [
        block
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for block in re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text("utf-8"))
    ]
    assert min(len(paths), len(blocks)) > 10
    for path in paths:
        validator.validate(parse_data(path.read_text("utf-8")))
    for block in blocks:
        validator.validate(BASE_DATA | parse_data(block))


@pytest.mark.parametrize(
    "text",
    [
        "algorithm: {kind: fedbuff, buffer: {tune: [2, 4]}, concurrency: 50%}",
        "algorithm: {kind: sync, deadline: {tune: [1s]}, wait_for: {tune: [80%]}}",
        "algorithm: {kind: diloco, local_optimizer: {weight_decay: {tune: [0, 0.1]}}}",
        "algorithm: {kind: asgd, compress: {kind: top_k, fraction: {tune: [0.1, 5%]}}}",
        "optimizer: {momentum: {tune: [0.5]}, schedule: {kind: step, every: {tune: [5]}}}",
        "target: {loss: {at_most: 0.3}}",
        "target: {test_accuracy: 90%}",
        "workload: {kind: mlp, data: digits, hidden: 8, partition: {by_column: site}}",
        "vary:",
        add_group("link: {from: 1ms, to: 2ms}, failures: {period: 2, uptime: 1}"),
        add_group("uplink: {drop_probability: 1%, bandwidth: 100Gb/s}, slowdown: [2]"),
    ],
)
def test_valid_scenario_and_its_dump_match_the_schema(validator, text):
    data = BASE_DATA | parse_data(text)
    validator.validate(data)
    validator.validate(parse_data(des.Scenario(data).to_yaml()))


@pytest.mark.parametrize(
    "text",
    [
        "algorithm: fedbuf",
        "algorithm: {kind: fedbuff, bufer: 2}",
        "algorithm: {kind: asgd, buffer: 2}",
        "algorithm: {kind: fedbuff, buffer: {tuen: [2]}}",
        "algorithm: {kind: fedbuff, buffer: {tune: [0]}}",
        "algorithm: {kind: sync, concurrency: 0.8}",
        "algorithm: {kind: sync, step_size: {tune: [1]}}",
        "optimizer: {momentun: 0.9}",
        "optimizer: adma",
        "optimizer: {schedule: cosin}",
        "workload: quadratc",
        "workload: {kind: quadratic, dim: {tune: [2]}}",
        "target: {los: {at_most: 1}}",
        add_group("cuont: 2"),
        add_group("link: {latancy: 1ms}"),
        add_group("slowdown: {kind: gamma, mean: 1, sdt: 1}"),
        add_group("joins_at: {from: 1, to: 2, pwer: 2}"),
        add_group("failures: {uptime: 1, downtme: 1}"),
    ],
)
def test_invalid_scenario_does_not_match_the_schema(validator, text):
    data = BASE_DATA | parse_data(text)
    assert not validator.is_valid(data)
    with pytest.raises(des.InputError):
        des.Scenario(data)
