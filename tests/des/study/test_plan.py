"""The runs that a scenario requests, and their ids."""

import sys
from types import ModuleType

import pytest

import des
from des.study.plan import Study
from tests.des.study.helpers import DIGITS_STUDY
from tests.helpers import make_constant_workers, raises_error

NOTEBOOK_SOURCE = """
import des
RATE = 1
def helper(): return 1
class Base(des.Algorithm):
    factor = 1
    def on_arrival(self, job): self.server.step(job.gradient, RATE * helper() * self.factor)
class Custom(Base):
    def __init__(self, code=1): pass
"""


@pytest.mark.parametrize(
    ("second_algorithm", "code"),
    [
        ({"kind": "dude", "wait_for": 1}, "duplicate_run"),
        ({"kind": "asgd", "label": "dude"}, "duplicate_label"),
    ],
)
def test_runs_with_the_same_id_or_label_are_rejected(working_directory, second_algorithm, code):
    with raises_error(code, key="vary"):
        des.run(DIGITS_STUDY | {"vary": {"algorithm": ["dude", second_algorithm]}}, "out")


@pytest.mark.parametrize("edit", ["RATE = 1", "return 1", "factor = 1", "code=1", "unrelated"])
def test_editing_a_notebook_class_changes_its_run_ids(monkeypatch, edit):
    def get_run_ids(source):
        module = ModuleType("notebook")
        monkeypatch.setitem(sys.modules, "notebook", module)
        exec(source, vars(module))
        scenario = {
            "workers": make_constant_workers(1),
            "stop": {"time": 1},
            "algorithm": module.Custom,
        }
        return set(Study(des.Scenario(scenario)).runs)

    edited_source = "other = 2\n" + NOTEBOOK_SOURCE.replace(edit, edit.replace("1", "2"))
    has_same_ids = get_run_ids(NOTEBOOK_SOURCE) == get_run_ids(edited_source)
    assert has_same_ids == (edit == "unrelated")
