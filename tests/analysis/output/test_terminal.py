"""The summary in a terminal."""

import os
import re
import subprocess
import sys

import pytest

import des
from des.cli.analysis_commands import print_summary
from tests.analysis.result_builders import MARKUP_NAMES, make_markup_results
from tests.helpers import DES_COMMAND


def test_markup_in_labels_is_printed_literally_in_80_columns(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    print_summary(make_markup_results(tmp_path))
    lines = capsys.readouterr().out.splitlines()
    for index, name in enumerate(MARKUP_NAMES):
        assert any(line.startswith(name) and f" {10 + index} s " in line for line in lines)


@pytest.mark.slow
def test_summary_imports_no_heavy_library():
    script = """
import sys
import analysis
from des.cli.analysis_commands import print_summary
from tests.analysis.result_builders import make_results, make_run

print_summary(make_results([make_run("dude"), make_run("sync")]))
assert not {"matplotlib", "jinja2", "scipy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.slow
def test_summary_succeeds_if_the_output_encoding_lacks_a_symbol(working_directory):
    scenario = {
        "workers": {"all": {"compute": 1}},
        "workload": "quadratic",
        "step_size": 0.1,
        "stop": {"time": 3},
        "target": {"gap": 9},  # It is printed with "≤", which cp1252 lacks.
    }
    des.run(scenario, "out")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run([*DES_COMMAND, "summary", "out"], env=environment, capture_output=True)
    assert process.returncode == 0
    assert re.search(rb"gap \S+ 9", process.stdout)
