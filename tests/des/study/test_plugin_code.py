"""Which of a plug-in's modules, options and files count in its run ids, and how they are loaded."""

import copy
import importlib
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import des
from des.scenario.run_id import compute_digest
from des.study.plan import Study
from des.study.resume import StudyManifest
from des.study.run_queue import RunQueue
from tests.helpers import ROOT, make_constant_workers, raises_error
from workloads.plugins.module_source import PLUGIN_MODULE_PREFIX

# One gradient step of size 1 reaches the center, which is also the loss.
WORKLOAD_SOURCE = """
import numpy as np, des
class Bowl(des.Workload):
    def __init__(self, {parameters}): self.center = {center}
    def start(self, workers, rng): return np.zeros(1)
    def gradient(self, w, worker, rng): return w - self.center
    def loss(self, w, worker): return w[0]
"""
MODULE_NAMES = ("bowl", "settings", "project", "vendored", "side_effect")


@pytest.fixture(autouse=True)
def isolate_modules(working_directory, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    yield
    unload_modules()


def unload_modules():
    for name in list(sys.modules):
        if name.partition(".")[0] in MODULE_NAMES or name.startswith(PLUGIN_MODULE_PREFIX):
            del sys.modules[name]
    importlib.invalidate_caches()


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_plugin(center, *, header="", parameters="", path="bowl.py"):
    write_file(path, header + WORKLOAD_SOURCE.format(center=center, parameters=parameters))


def make_scenario(kind="bowl.py:Bowl", **options):
    return {
        "workers": make_constant_workers(1),
        "workload": {"kind": kind, **options},
        "step_size": 1,
        "stop": {"updates": 1},
    }


def plan_study(*arguments, **options):
    return Study(des.Scenario(make_scenario(*arguments, **options)))


def get_run_id(*arguments, **options):
    [run_id] = plan_study(*arguments, **options).runs
    return run_id


def get_center(*arguments, **options):
    [point] = des.Scenario(make_scenario(*arguments, **options)).sweep_points
    return point.config.workload.create_instance().center


@pytest.mark.parametrize("kind", ["source/bowl.py:Bowl", "bowl:Bowl"])
@pytest.mark.parametrize("directory", ["source", "library"])
def test_comments_and_docstrings_do_not_count(kind, directory, monkeypatch):
    def get_id_of_version(comment, value):
        unload_modules()
        body = f"  class Inner:\n    {comment}\n    value = {value}\n  return Inner.value"
        write_file(f"{directory}/settings.py", f"{comment}\ndef get():\n  {comment}\n{body}")
        header = f"{comment}\nimport settings\nidentity = lambda value: value"
        write_plugin("identity(settings.get())", header=header, path="source/bowl.py")
        return get_run_id(kind)

    monkeypatch.syspath_prepend("source")
    monkeypatch.syspath_prepend("library")
    expected = get_id_of_version("", 1)
    assert get_id_of_version("# A comment.\n\n", 1) == expected
    assert get_id_of_version('"""A docstring."""', 1) == expected
    assert get_id_of_version("", 2) != expected


@pytest.mark.parametrize("statement", ["def debug(): import {}", "lazy import {}"])
def test_unused_import_is_not_executed_but_counts(statement, working_directory, monkeypatch):
    monkeypatch.syspath_prepend(working_directory / "library")
    header = (
        statement.format("side_effect") + "\ndef get(): return 1 if np else (debug, side_effect)"
    )
    run_ids = set()
    for version in range(2):
        write_file("library/side_effect.py", f"raise SystemExit({version})")
        importlib.invalidate_caches()
        write_plugin("get()", header=header)
        run_ids.add(get_run_id())
    assert len(run_ids) == 2
    assert "side_effect" not in sys.modules


def test_function_imports_a_module_beside_its_file():
    for center in (1, 2):
        write_file(f"{center}/settings.py", f"CENTER = {center}")
        header = "def get():\n import settings\n return settings.CENTER"
        write_plugin("get()", header=header, path=f"{center}/bowl.py")
    assert [get_center(f"{center}/bowl.py:Bowl") for center in (1, 2, 1)] == [1, 2, 1]
    vary = {"workload": ["1/bowl.py:Bowl", "2/bowl.py:Bowl"]}
    with raises_error("ambiguous_import", key="workload"):
        Study(des.Scenario(make_scenario("1/bowl.py:Bowl") | {"vary": vary}))


@pytest.mark.parametrize("has_init_file", [False, True])
def test_plugin_file_may_have_relative_imports(has_init_file):
    header = "from .blocks import ONE\nfrom ..shared import TEN"
    write_plugin("ONE + TEN", header=header, path="project/models/bowl.py")
    write_file("project/models/blocks.py", "from project.shared import TEN\nONE = TEN / 10")
    if has_init_file:
        write_file("project/__init__.py", "")
    for value in (10, 20):
        write_file("project/shared.py", f"TEN = {value}")
        assert get_center("project/models/bowl.py:Bowl") == value + value / 10


def test_plugin_file_shares_the_modules_that_the_script_imported(working_directory, monkeypatch):
    monkeypatch.syspath_prepend(working_directory)
    write_file("settings.py", "CENTER = 1")
    os.utime("settings.py", (0, 0))
    write_plugin("settings.CENTER", header="import settings")
    importlib.import_module("settings").CENTER = 7
    assert get_center() == 7
    write_file("settings.py", "CENTER = 3")
    assert get_center() == 3


@pytest.mark.parametrize("directory", [".", "target"])
def test_package_installed_in_any_directory_is_not_scanned(directory, monkeypatch):
    write_file(f"{directory}/vendored/__init__.py", "VALUE = 1\ndef get(): return VALUE")
    write_file(f"{directory}/vendored-1.0.dist-info/RECORD", "vendored/__init__.py,,\n")
    monkeypatch.syspath_prepend(Path(directory).absolute())
    write_plugin("get()", header="from vendored import get")
    study = plan_study()
    assert not any(
        "VALUE" in name for name in study.prepared_configs[0].plugin_dependencies["workload"]
    )
    assert "vendored" not in study.plugin_state.build_snapshot(include_files=False).sources


def test_options_count_by_value_and_not_by_their_repr():
    header = "import dataclasses\nclass Box:\n def __init__(self, value): self.value = value"
    defaults = "function=lambda: 1, box=Box(1), array=np.zeros(5000), names: set[int] = {0}"
    write_plugin(1, header=header, parameters=f"{defaults}, cls=dataclasses.Field")
    expected = get_run_id()
    Path("bowl.py").rename("moved.py")  # It is executed again, so all addresses differ.
    assert get_run_id("moved.py:Bowl") == expected
    # 0 and 8 collide in a small hash table, so the order of insertion is the order of the `repr`.
    assert get_run_id("moved.py:Bowl", names=[0, 8]) == get_run_id("moved.py:Bowl", names=[8, 0])

    header = "from pydantic import AfterValidator\nfrom typing import Annotated"
    write_plugin(1, header=header, parameters="array: Annotated[list, AfterValidator(np.array)]")
    run_ids = {get_run_id(array=[0] * 1000 + [middle] + [0] * 1000) for middle in (1, 1, 2)}
    assert len(run_ids) == 2


def test_writing_a_default_changes_no_id():
    write_plugin(1, parameters="rate: float = 0.5, mode: str = 'a'")
    assert get_run_id() == get_run_id(rate=0.5, mode="a") != get_run_id(mode="b")


@pytest.mark.parametrize(
    ("parameters", "options"),
    [
        ("source: str", {"source": "inputs/center.txt"}),
        ("source: Path", {"source": "inputs/center.txt"}),
        ("source='inputs/center.txt'", {}),
        ("source: dict", {"source": {"files": ["inputs/center.txt"]}}),
        ("path: str", {"path": "inputs"}),
    ],
)
def test_file_that_an_option_names_counts_by_its_contents(parameters, options):
    def get_id_of_contents(text):
        write_file("inputs/center.txt", text)
        return get_run_id(**options)

    write_plugin(1, header="from pathlib import Path", parameters=parameters)
    assert get_id_of_contents("1") == get_id_of_contents("1") != get_id_of_contents("70")


def test_option_file_may_move_but_not_change():
    write_plugin("np.loadtxt(path)", parameters="path: str")
    write_file("a.txt", "1")
    des.run(make_scenario(path="a.txt"), "out")
    Path("a.txt").rename("b.txt")
    study = plan_study(path="b.txt")
    assert len(des.run(make_scenario(path="b.txt") | {"replicates": 2}, "out").runs) == 2
    write_file("b.txt", "70")
    with raises_error("contents_changed", key="workload.path"):
        des.run(make_scenario(path="b.txt"), "out")
    with raises_error("option_file_changed", key="workload.path"):
        study.plugin_state.check_files()


def test_output_path_does_not_count():
    center = "log.write_text(str(np.random.rand()))"
    write_plugin(center, parameters="log: des.OutputPath | None = None")
    assert get_run_id(log="log.txt") == get_run_id(log="log.txt")


def test_environment_is_not_stored_in_clear(monkeypatch):
    secrets = {"BOWL_TOKEN": "hunter2hunter2", "BOWL_PIN": "8675309"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("BOWL_OTHER", "1")
    header = "import os\nPIN = int(os.environ['BOWL_PIN'])"
    write_plugin("PIN and 1", header=header, parameters="token=os.environ['BOWL_TOKEN'], pin=PIN")
    des.run(make_scenario(), "out")
    stored = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert not any(secret.encode() in stored for secret in secrets.values())
    assert plan_study().plugin_state.build_snapshot(include_files=False).variables == secrets


def test_plugin_runs_of_an_earlier_release_are_refused():
    write_plugin(1)
    study = plan_study()
    manifest = StudyManifest(study, RunQueue(study), Path("out"), should_replace=False)
    [entry] = copy.deepcopy(manifest.build_plan())
    del entry["identity"]["workload"]["inputs"]
    timeline = compute_digest(compute_digest(entry["identity"]), 0)
    with raises_error("plugin_ids_changed", key="workload", mentions="--replace"):
        manifest.find_outdated_runs([entry], {"old": {"seed": 0, "timeline": timeline}})


@pytest.mark.parametrize(
    "edit",
    [("w - self", "w + self"), ("\n    def loss", "\n    def extra(self): pass\n    def loss")],
)
def test_module_edited_after_its_import_stays_in_one_process(edit, monkeypatch):
    monkeypatch.syspath_prepend("source")
    write_plugin(1, path="source/bowl.py")
    path = Path("source/bowl.py")
    run_id = get_run_id("bowl:Bowl")
    path.write_text("# A comment.\n" + path.read_text())
    assert plan_study("bowl:Bowl").plugin_state.find_transfer_error() is None

    path.write_text(path.read_text().replace(*edit))
    study = plan_study("bowl:Bowl")
    with raises_error("plugin_not_transferable", key="workload", mentions="bowl.py"):
        study.plugin_state.build_snapshot(include_files=False)
    unload_modules()
    assert len({run_id, *study.runs, get_run_id("bowl:Bowl")}) == 3


def test_unpicklable_value_stays_in_one_process():
    write_plugin("next(ONES)", header="ONES = (1 for _ in range(99))")
    with raises_error("plugin_not_transferable", key="workload", mentions="`ONES`"):
        plan_study().plugin_state.build_snapshot(include_files=False)


@pytest.mark.parametrize("name", ["gap", "grad_norm_sq"])
def test_unprefixed_metric_must_be_a_scalar(name):
    write_plugin(f"1\n    def metrics(self, w): return {{{name!r}: np.ones(2)}}")
    with raises_error("non_scalar_metric", mentions=name):
        plan_study()


@pytest.mark.slow
def test_thread_processes_and_dask_give_the_same_runs(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.syspath_prepend("source")
    write_file("source/settings.py", "DATA, TRANSFORM = [1], abs")
    write_file("offset.txt", "20")
    center = (
        "settings.TRANSFORM(np.mean(settings.DATA)) + np.loadtxt(path) + int(os.getenv('BOWL'))"
    )
    write_plugin(center, header="import os, settings", parameters="path", path="source/bowl.py")
    settings = importlib.import_module("settings")
    settings.DATA = np.full(600_000, 49.0)
    settings.TRANSFORM = np.sqrt
    monkeypatch.setenv("BOWL", "100")
    scenario = make_scenario("bowl:Bowl", path="offset.txt") | {"replicates": 2}
    options = {"processes": False, "protocol": "tcp://", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, host="127.0.0.1", **options) as cluster:
        executors = [{"jobs": 1}, {"jobs": 2}, {"scheduler": cluster.scheduler_address}]
        tables = [
            des.run(scenario, f"out{index}", **executor).runs
            for index, executor in enumerate(executors)
        ]
    expected = dict.fromkeys(tables[0]["run"], 127)
    assert [runs.set_index("run")["loss"].to_dict() for runs in tables] == [expected] * 3


SETTINGS_SOURCE = """
import functools, logging, os, threading
import numpy as np
DATA, TRANSFORM, RATE = np.ones(1), abs, 1
STATE = {"lock": threading.Lock(), "log": logging.getLogger("bowl"), "value": 1}
OUTPUT = {"file": open(os.devnull, "w")}
AT_IMPORT = float(os.environ["BOWL_AT_IMPORT"])
class Constants: VALUE = 1
def get_one(): return 1
def get_by_name(): return globals()["BY_NAME"]
def scale_by(factor):
    return lambda function: functools.wraps(function)(lambda: factor * function())
"""
READER_HEADER = """
import functools, os, settings
@functools.cache
def get_default(rate=settings.RATE): return rate
@settings.scale_by(settings.RATE)
def get_decorated(): return 1
def get_deferred():
    from project import deferred
    return deferred.VALUE
"""
READ_VALUES = """[
    settings.DATA.mean(), settings.TRANSFORM(49), settings.STATE.get("value"), settings.AT_IMPORT,
    settings.Constants.VALUE, settings.get_one(), get_default(), get_decorated(), get_deferred(),
    float(os.environ["BOWL_SET"]), float(os.getenv("BOWL_UNSET", 7)), np.loadtxt(path),
    7 * len(settings.OUTPUT), settings.get_by_name(), settings.scale_by.factor,
]"""
REMOTE_SCRIPT = """
import pickle, sys
snapshot, config = pickle.load(sys.stdin.buffer)
with snapshot.activate("."):
    print([float(value) for value in pickle.loads(config).create_instance().center])
"""


@pytest.mark.slow
def test_snapshot_reproduces_the_plugin_on_a_machine_with_other_files(monkeypatch):
    """Each value is 7 in the study's process, and would be 1 or missing in the other one."""
    for name in ("BOWL_AT_IMPORT", "BOWL_SET"):
        monkeypatch.setenv(name, "7")
    monkeypatch.syspath_prepend("source")
    write_file("source/settings.py", SETTINGS_SOURCE)
    write_file("source/project/deferred.py", "VALUE = 7")
    write_file("source/center.txt", "7")
    write_plugin(READ_VALUES, header=READER_HEADER, parameters="path: str", path="source/bowl.py")
    settings = importlib.import_module("settings")
    settings.DATA = np.full(600_000, 7.0)
    settings.TRANSFORM = np.sqrt
    settings.STATE["value"] = settings.Constants.VALUE = settings.RATE = 7
    settings.BY_NAME = settings.scale_by.factor = 7
    settings.get_one = lambda: 7
    scenario = des.Scenario(make_scenario("bowl:Bowl", path="source/center.txt"))
    snapshot = Study(scenario).plugin_state.build_snapshot(include_files=True)
    message = pickle.dumps((snapshot, cloudpickle.dumps(scenario.sweep_points[0].config.workload)))
    settings.OUTPUT["file"].close()

    shutil.rmtree("source")
    write_file("remote/settings.py", "raise ImportError('an outdated version')")
    environment = os.environ | {"BOWL_SET": "1", "BOWL_UNSET": "1", "PYTHONPATH": str(ROOT)}
    del environment["BOWL_AT_IMPORT"]
    output = subprocess.check_output(
        [sys.executable, "-c", REMOTE_SCRIPT], input=message, cwd="remote", env=environment
    )
    assert json.loads(output) == [7] * 15
