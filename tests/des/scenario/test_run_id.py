"""Which configs share an identity, and how the differences between identities are reported."""

import pytest

import des
from des.scenario.run_id import build_identity, find_differences
from tests.des.scenario.builders import (
    DIGITS_WORKLOAD,
    build_training_identity,
    make_training_scenario,
    parse_data,
)
from tests.helpers import build_config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("diloco", "{kind: diloco, local_steps: 500, server_rate: 0.7, momentum: 0.9}", True),
        ("diloco", "{kind: diloco, local_optimizer: adamw}", True),
        ("diloco", "{kind: diloco, local_optimizer: {beta2: 0.95}}", True),
        ("diloco", "{kind: diloco, local_steps: 1}", False),
        ("diloco", "{kind: diloco, server_rate: 1}", False),
        ("diloco", "{kind: diloco, local_optimizer: sgd}", False),
        ("diloco", "{kind: diloco, local_optimizer: {beta2: 0.999, weight_decay: 0.01}}", False),
        ("fedavg", "{kind: fedavg, local_epochs: 1, local_steps: null}", True),
        ("fedavg", "{kind: fedavg, local_steps: 1}", False),
        ("fedprox", "{kind: fedprox, proximal: 0}", False),
        ("sync", "{kind: sync, local_steps: 1, server_rate: 1, local_optimizer: sgd}", True),
        ("{kind: sync, local_steps: 2}", "{kind: sync, local_epochs: 2}", False),
        ("{kind: sync, optimizer: sgd}", "{kind: sync, optimizer: {schedule: constant}}", False),
    ],
)
def test_identity_omits_algorithm_specific_defaults(first, second, is_same):
    optimizer = {"schedule": "cosine"}
    identities = [build_training_identity(entry, optimizer=optimizer) for entry in (first, second)]
    assert (identities[0] == identities[1]) == is_same
    # The scenario.yaml of a result directory must have the same identity.
    for entry, expected in zip((first, second), identities, strict=True):
        text = des.Scenario(make_training_scenario(entry, optimizer=optimizer)).to_yaml()
        assert build_identity(build_config(parse_data(text))) == expected


def test_identity_omits_explicit_equal_weights():
    default = build_training_identity("sync")
    equal, by_samples = (
        build_training_identity("sync", workload=DIGITS_WORKLOAD | {"weights": weights})
        for weights in ("equal", "samples")
    )
    assert equal == default
    assert by_samples != default


def test_each_difference_has_code_and_key():
    old = {"algorithm": {"kind": "A", "code": "1"}, "workload": {"data": {"contents": "1"}}}
    new = {
        "algorithm": {"kind": "A", "code": "2"},
        "workload": {"data": {"contents": "2"}},
        "stop": {"time": 5},
        "rules": {"a ring's time": 2},
    }
    assert find_differences(old, old) == []
    assert [(difference.code, difference.key) for difference in find_differences(old, new)] == [
        ("code_changed", "algorithm"),
        ("contents_changed", "workload.data"),
        ("value_changed", "stop.time"),
        ("rule_changed", "rules.a ring's time"),
    ]
