"""Errors from loading an algorithm's class from a plug-in file."""

import pytest

import des
from tests.helpers import make_constant_workers, raises_error


@pytest.mark.parametrize(
    ("source", "code", "mentions"),
    [
        (None, "plugin_import_failed", ["plugin.py"]),
        ("class Custom(:", "plugin_import_failed", ["SyntaxError"]),
        ("\nimport nowhere", "plugin_import_failed", ["'nowhere'", "plugin.py, line 2"]),
        ("class Cusotm: pass", "plugin_not_found", ["Custom", "'Cusotm'"]),
        ("class Custom: pass", "invalid_plugin", ["des.Algorithm"]),
        (
            "import des\nclass Custom(des.Algorithm):\n def __init__(self, rate: float): pass",
            "missing_key",
            ["algorithm.rate"],
        ),
    ],
)
def test_invalid_plugin_file_is_rejected(working_directory, source, code, mentions):
    if source:
        (working_directory / "plugin.py").write_text(source)
    scenario = {
        "workers": make_constant_workers(1),
        "algorithm": "plugin.py:Custom",
        "stop": {"time": 1},
    }
    with raises_error(code, mentions=mentions):
        des.Scenario(scenario)
