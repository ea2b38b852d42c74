"""Control characters in a user's text never reach the terminal or a figure."""

import json
from xml.etree import ElementTree

import pytest

from workloads.common.text import escape_control_characters

# It would set the terminal's title, clear the screen, and begin an 8-bit control sequence.
HOSTILE_TEXT = "a\x1b]0;b\x07\x1b[2J\x9b"


def find_control_characters(text):
    return {character for character in text if not (character.isprintable() or character == "\n")}


def test_escaping_keeps_printable_text_tabs_and_newlines():
    assert escape_control_characters("é\t\x1b\n\r\x9b≤") == "é\t\\x1b\n\\x0d\\x9b≤"


@pytest.mark.slow
def test_commands_escape_control_characters(run_cli, working_directory):
    scenario = {
        "workers": {HOSTILE_TEXT: {"count": 2, "compute": 1}},
        "stop": {"time": 5},
        "vary": {
            "algorithm": [{"kind": "asgd", "label": HOSTILE_TEXT}, "sync"],
            "size": {HOSTILE_TEXT: {"server.message_size": 1}},
        },
    }
    (working_directory / "s.yaml").write_text(json.dumps(scenario))
    for arguments in (
        ["check", "s.yaml"],
        ["run", "s.yaml", "--out", "out"],
        ["summary", "out", "--table", "workers"],
        ["summary", "out", "--format", "csv"],
        ["summary", "out", "--baseline", "missing"],
    ):
        result = run_cli(*arguments)
        output = result.stdout + result.stderr
        assert "\\x1b" in output
        assert find_control_characters(output) == set()
    for kind in ("time-split", "timeline"):
        assert run_cli("plot", "out", kind, "--out", "figure.svg").returncode == 0
        ElementTree.parse(working_directory / "figure.svg")  # XML forbids control characters.
