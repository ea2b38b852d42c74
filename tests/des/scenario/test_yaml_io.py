"""YAML syntax, encodings, aliases and the limits on a scenario file."""

import re

import pytest

from des.cli.options import parse_overrides
from tests.des.scenario.builders import (
    BASE_YAML,
    list_configs,
    list_identities,
    load_scenario,
    parse_data,
)
from tests.helpers import raises_error

pytestmark = pytest.mark.usefixtures("working_directory")

# Each level refers to the previous one nine times.
EXPONENTIAL_ALIASES = "a0: &a0 [1, 1]\n" + "".join(
    f"a{level}: &a{level} [{f'*a{level - 1}, ' * 9}1]\n" for level in range(1, 12)
)


@pytest.mark.parametrize(
    ("old", "new", "line", "code", "mentions"),
    [
        ("count: 2", "count: 2\n    count: 3", 4, "duplicate_key", ["'count'", "line 3"]),
        ("    count: 2", "\tcount: 2", 3, "tab_indentation", ()),
        ("count: 2", "count: 2\x1a", 3, "invalid_yaml", "U+001A"),
        ("std: 0.1}", "std: 0.1", 7, "invalid_yaml", "line 6"),
        ("100ms", "!!python/object/apply:os.getcwd []", 4, "invalid_yaml", "!!python"),
        ("100ms", "!ms [1, 2]", 4, "invalid_yaml", "!ms"),
        ("100ms", "!ms 1", 4, "invalid_yaml", "!ms"),
        ("{time: 10}", "!limit {time: 10}", 9, "invalid_yaml", "!limit"),
        ("{time: 10}", "{!limit time: 10}", 9, "invalid_yaml", "!limit"),
        ("step_size: ", "step_size:\xa0", 8, "lookalike_character", "U+00A0"),
        ("  slow", "  \u200bslow", 5, "lookalike_character", "U+200B"),
        ("slow", "sl\xadow", 5, "lookalike_character", "U+00AD"),
        ("quadratic", "\u201cquadratic\u201d", 7, "lookalike_character", "U+201C"),
        ("step_size: 0.1", "step_size: 1e\u22123", 8, "lookalike_character", "U+2212"),
        ("size: 0.1", "size:\n\u2013 1\n\u2013 2", 9, "lookalike_character", "U+2013"),
        ("step_size: ", "step_size\uff1a", 8, "lookalike_character", "U+FF1A"),
    ],
)
def test_invalid_yaml_is_rejected_with_its_line(old, new, line, code, mentions):
    with raises_error(code, mentions=mentions) as caught:
        load_scenario(BASE_YAML.replace(old, new))
    assert str(caught.value).startswith(f"s.yaml, line {line}: ")


def test_no_break_space_is_located_in_place_of_any_space():
    for match in re.finditer(" ", BASE_YAML):
        index = match.start()
        line = BASE_YAML.count("\n", 0, index) + 1
        with raises_error("lookalike_character", mentions=f"line {line}: "):
            parse_data(f"{BASE_YAML[:index]}\xa0{BASE_YAML[index + 1 :]}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:\t1\t# \xa0\u201c\n\t\n\t# comment\nb: [2,\t3]\t", {"a": 1, "b": [2, 3]}),
        ('{\n\t"a": "\t\xa0"\n}', {"a": "\t\xa0"}),
        ("a: '\u201cb\u201d\u200b'", {"a": "\u201cb\u201d\u200b"}),
        ("a: |\n  \u2013 b\tc\xa0\n", {"a": "\u2013 b\tc\xa0\n"}),
        ("a: \u201cb\u201d\xa0\u2013 1\u20132", {"a": "\u201cb\u201d\xa0\u2013 1\u20132"}),
        ("a: \u0645\u200c\u0631", {"a": "\u0645\u200c\u0631"}),
        ("a: !!seq [!!str 1]", {"a": ["1"]}),
    ],
)
def test_tabs_separate_tokens_and_text_stays_text(text, expected):
    assert parse_data(text) == expected


@pytest.mark.parametrize(
    ("content", "code", "mentions"),
    [
        pytest.param("", "expected_mapping", (), id="empty"),
        pytest.param("- 1", "expected_mapping", (), id="list"),
        pytest.param(b"\xff\xfe\x00", "invalid_encoding", (), id="utf-16"),
        pytest.param("#" * 1_000_001, "limit_exceeded", "1,000,000", id="too long"),
        pytest.param("a: " + "[" * 5000, "limit_exceeded", " 32 ", id="too deep"),
        pytest.param("a: &a [*a]", "limit_exceeded", " 32 ", id="recursive alias"),
        pytest.param(EXPONENTIAL_ALIASES, "limit_exceeded", "600,000", id="exponential aliases"),
    ],
)
def test_unusable_file_is_rejected(content, code, mentions):
    with raises_error(code, mentions=mentions):
        load_scenario(content)


@pytest.mark.parametrize(("text", "expected"), [("1e-3", 0.001), ("1.0e3", 1000), ("010", 10)])
def test_scalars_follow_yaml_1_2_in_file_override_and_vary(text, expected):
    base = BASE_YAML.replace("fast", "no")  # a boolean in YAML 1.1
    scenarios = [
        load_scenario(base.replace("count: 2", f"slowdown: {text}")),
        load_scenario(base, parse_overrides([f"workers.no.slowdown={text}"])),
        load_scenario(base + f"vary: {{workers.no.slowdown: [{text}]}}"),
    ]
    for scenario in scenarios:
        assert list_configs(scenario)[0].workers["no"].slowdown.value == expected


def test_merged_keys_can_be_overridden_and_aliases_are_independent():
    text = """\
workers:
  a: &a {count: 2, compute: {kind: exponential, mean: 1}}
  b: {<<: *a, count: 3}
stop: {time: 1}
"""
    (config,) = list_configs(load_scenario(text, {"workers.b.compute.mean": 5}))
    actual = [(group.count, group.compute.mean) for group in config.workers.values()]
    assert actual == [(2, 1), (3, 5)]


def test_byte_order_mark_and_crlf_do_not_change_identity():
    content = b"\xef\xbb\xbf" + BASE_YAML.replace("\n", "\r\n").encode()
    assert list_identities(load_scenario(content)) == list_identities(load_scenario(BASE_YAML))
