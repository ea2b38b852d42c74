"""Fixtures for the tests that interrupt real processes."""

import pytest

from des.scenario import yaml_io
from tests.helpers import RANDOM_WORKERS

# It sleeps while the flag file exists, so that a study lasts until a test has interrupted it.
SLOW_PLUGIN = """
import os, time
from des.algorithms.dude import DuDe
from constants import SLEEP_SECONDS

class Slow(DuDe):
    def on_arrival(self, job):
        if os.path.exists({flag_path!r}):
            time.sleep(SLEEP_SECONDS)
        super().on_arrival(job)
"""


@pytest.fixture
def slow_flag(working_directory):
    """Return the path of the file whose existence slows the plug-in. It does not exist yet."""
    return working_directory / "slow"


@pytest.fixture
def slow_scenario_path(working_directory, slow_flag):
    """Write a scenario with 8 runs, its data and its plug-in, and return its path."""
    directory = working_directory / "inputs"
    directory.mkdir()
    (directory / "slow.py").write_text(SLOW_PLUGIN.format(flag_path=str(slow_flag)))
    (directory / "constants.py").write_text("SLEEP_SECONDS = 0.003")
    rows = "".join(f"{i % 7},{i % 5},{int(i % 7 + i % 3 > 3)}\n" for i in range(200))
    (directory / "table.csv").write_text("a,b,y\n" + rows)
    scenario = {
        "replicates": 2,
        "workers": RANDOM_WORKERS,
        "workload": {
            "kind": "logistic",
            "gap": False,
            "data": {"kind": "table", "path": "table.csv", "label": "y"},
        },
        "step_size": [0.01, 0.1],
        "stop": {"updates": 1000},
        "vary": {"algorithm": ["asgd", "slow.py:Slow"]},
    }
    path = directory / "scenario.yaml"
    path.write_text(yaml_io.dump_yaml(scenario))
    return path
