"""The error for an unknown key names the key that means it, wherever it was written."""

import re

import pytest

import des
from des.scenario import key_hints
from tests.des.scenario.builders import BASE_YAML, parse_data
from tests.helpers import raises_error

BASE_DATA = parse_data(BASE_YAML)
SECTIONS = ["", "algorithm.", "optimizer.", "workload.", "stop.", "server.", "workers.fast."]


def get_suggested_keys(dotted_key):
    """Return the quoted keys in the error for setting the unknown `dotted_key`."""
    with raises_error("unknown_key", key=dotted_key) as caught:
        des.Scenario(BASE_DATA, {dotted_key: 1})
    return re.findall(r"'([\w.]+)'", str(caught.value))


@pytest.mark.parametrize(
    ("word", "expected_names"),
    [
        ("lr", {"step_size"}),
        ("weight_decay", {"weight_decay", "l2"}),
        ("clients", {"workers", "count"}),
        ("seeds", {"replicates"}),
        ("rounds", {"updates"}),
        ("fraction-fit", {"concurrency"}),
        ("learningRate", {"step_size"}),
    ],
)
def test_synonym_is_recognized_in_every_section(word, expected_names):
    for section in SECTIONS:
        names = {key.rpartition(".")[2] for key in get_suggested_keys(section + word)}
        assert names
        assert names <= expected_names


@pytest.mark.parametrize(
    ("dotted_key", "expected"),
    [
        ("stop.rounds", ["updates"]),
        ("rounds", ["stop.updates"]),
        ("learning_rat", ["step_size"]),
        ("batch_size", ["workload.batch_size"]),
        ("algorithm.batch_size", ["workload.batch_size"]),
        ("optimizer.step_size", ["step_size"]),
        ("workers.fast.uptime", ["workers.fast.failures.uptime"]),
        ("workers.fast.link.drop", ["drop_probability"]),
        ("server.bandwidth", ["ingress", "egress"]),
        ("workload.weight", ["weights"]),
        ("workload.weight_init", []),
        ("identity", []),
    ],
)
def test_hint_names_the_right_key_or_none(dotted_key, expected):
    assert get_suggested_keys(dotted_key) == expected


def test_option_of_another_kind_names_its_kinds():
    with raises_error("unknown_key", key="algorithm.buffer", mentions=["fedbuff", "ca2fl"]):
        des.Scenario(BASE_DATA | {"algorithm": {"kind": "asgd", "buffer": 2}})


def test_every_suggested_key_exists():
    existing_keys = {key for keys in key_hints._index_keys().values() for key in keys}
    assert key_hints._NOTES.keys() <= key_hints._SYNONYMS.keys() <= existing_keys
