"""The values that a plug-in reads are part of its run ids, and resuming names a changed one."""

import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import analysis
import des
from analysis.study.multi_results import open_results
from des.scenario.run_id import iter_user_plugins
from des.study.plan import Study
from tests.helpers import build_config, make_constant_workers, raises_error

BASE_SCENARIO = {
    "workers": make_constant_workers(1, 1),
    "workload": {"kind": "quadratic", "centers": [1, 1]},
    "step_size": 0.01,
    "stop": {"updates": 10},
}

# A script is this header, a body that defines `scale()`, and this algorithm.
SCRIPT_HEADER = """
import argparse, collections, dataclasses, enum, functools, logging, os, sys, threading
import numpy as np, pandas as pd, des, helpers
from random import random
args = argparse.Namespace(scale={scale}, seeds={seed_count})
"""
ALGORITHM_SOURCE = """
class Custom(des.Algorithm):
    def on_arrival(self, job):
        self.server.step(job.gradient, scale())
        self.server.send(job.worker)
"""
HELPERS_SOURCE = "SCALE = 1\nTABLE = {}\ndef scale(): return SCALE\n"
DATACLASS_SOURCE = """
@dataclasses.dataclass
class Config:
    scale: float
    seeds: int
    def get_scale(self): return self.scale
"""
# Each body reads `args.scale` in another way, and none depends on `args.seeds`.
SCRIPT_BODIES = {
    "namespace": "def scale(): return args.scale",
    "dataclass": DATACLASS_SOURCE + "cfg = Config(**vars(args))\ndef scale(): return cfg.scale",
    "method": DATACLASS_SOURCE + "cfg = Config(**vars(args))\ndef scale(): return cfg.get_scale()",
    "property": DATACLASS_SOURCE
    + "    rate = property(get_scale)\ncfg = Config(**vars(args))\ndef scale(): return cfg.rate",
    "closure": "scale = (lambda value: lambda: value)(args.scale)",
    "inner function": "def scale(): return sum(args.scale for _ in 'a')",
    "partial": "scale = functools.partial(float, args.scale)",
    "cached": "@functools.cache\ndef scale(): return args.scale",
    "default": DATACLASS_SOURCE + "def scale(cfg=Config(args.scale, 0)): return cfg.scale",
    "class": "class K: cfg = argparse.Namespace(a=args.scale)\ndef scale(): return K().cfg.a",
    "module": "helpers.SCALE = args.scale\ndef scale(): return helpers.SCALE",
    "key": "helpers.TABLE |= vars(args)\ndef scale(): return helpers.TABLE['scale']",
    "function": "helpers.SCALE = args.scale\nfrom helpers import scale",
    "import": "helpers.SCALE = args.scale\ndef scale():\n from helpers import SCALE\n return SCALE",
    "lazy import": "helpers.SCALE = args.scale\nlazy from helpers import scale",
    "dynamic import": "import importlib\nhelpers.SCALE = args.scale\n"
    "def scale(): return importlib.import_module('helpers').SCALE",
    "decorator": "class Wrapper:\n def __call__(self): return self.factor\n"
    "scale = functools.update_wrapper(Wrapper(), abs)\nscale.factor = args.scale",
    "frame": "rows = pd.DataFrame({'a': [args.scale], 'b': 'x'})\ndef scale(): return len(rows)",
    "enum": "member = enum.Enum('E', 'a b')(args.scale)\ndef scale(): return [member][0].value",
    "generator": "rng = np.random.default_rng(args.scale)\ndef scale(): return rng.random()",
    "environment": "os.environ['SCALE'] = str(args.scale)\ndef scale(): return os.getenv('SCALE')",
    "prefix": "os.environ['SCALE_1'] = str(args.scale)\n"
    "def scale(index=1):\n import os\n return os.environ[f'SCALE_{index}']",
    "argv": "sys.argv[:] = args.scale, args.seeds\ndef scale(): return sys.argv[0]",
}
NAMESPACE_BODY = SCRIPT_BODIES["namespace"]
STATEFUL_BODY = """
log, lock, out = logging.getLogger(str(random())), threading.Lock(), sys.stderr
stats = argparse.Namespace(calls=0)
def scale():
    with lock:
        stats.calls += 1
        helpers.TABLE[stats.calls] = log.debug(random(), out)
    return args.scale
"""
DISTRIBUTION_BODY = """
class ScaledDistribution:
    def sample(self, rng, size): return np.full(size, args.scale)
"""
WORKLOAD_BODY = """
class ScaledWorkload(des.Workload):
    def start(self, workers, rng): return np.full(1, args.scale)
"""
TORCH_BODY = """
import torch
weights, frozen = torch.full([2], args.scale), torch.nn.PReLU(init=args.scale)
def build_model(): return frozen
def compute_loss(outputs, targets): return outputs @ weights
"""
TORCH_WORKLOAD = {"kind": "torch", "model": "torch.nn:Identity", "data": "digits"}
# For each kind of plug-in: a body, and the scenario keys that use it from the script's module.
PLUGIN_KINDS = {
    "distribution": (
        DISTRIBUTION_BODY,
        lambda module: {"workers": make_constant_workers(1, {"kind": module.ScaledDistribution})},
    ),
    "workload": (WORKLOAD_BODY, lambda module: {"workload": module.ScaledWorkload}),
    "model": (
        TORCH_BODY,
        lambda module: {"workload": TORCH_WORKLOAD | {"model": module.build_model}},
    ),
    "loss": (
        TORCH_BODY,
        lambda module: {"workload": TORCH_WORKLOAD | {"loss": module.compute_loss}},
    ),
}
ENVIRONMENT_PLUGIN = f"""
import os, pathlib, des
HERE, SCALE, INSTANCES = pathlib.Path(__file__).parent, float(os.environ["SCALE"]), []
NAMES = {{"a", "b", "c", HERE}}
def scale(): return SCALE * len(NAMES)
{ALGORITHM_SOURCE}
    def __init__(self): INSTANCES.append(1)
"""


@pytest.fixture
def run_script(working_directory, monkeypatch):
    """Return a function that executes a script as in a fresh process, giving its module."""
    monkeypatch.setenv("SCALE", "")
    monkeypatch.setenv("SCALE_1", "")
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.syspath_prepend(working_directory)
    (working_directory / "helpers.py").write_text(HELPERS_SOURCE)

    def execute_script(body, scale=1, seed_count=1):
        sys.modules.pop("helpers", None)
        module = ModuleType("notebook")
        monkeypatch.setitem(sys.modules, "notebook", module)
        header = SCRIPT_HEADER.format(scale=scale, seed_count=seed_count)
        exec(header + body + ALGORITHM_SOURCE, vars(module))
        return module

    yield execute_script
    sys.modules.pop("helpers", None)


def build_scenario(module, **overrides):
    """Return a scenario with the algorithm and the number of seeds of a script's `module`."""
    return BASE_SCENARIO | {"algorithm": module.Custom, "replicates": module.args.seeds} | overrides


def get_model_inodes(directory):
    return {path.stem: path.stat().st_ino for path in Path(directory, "models").iterdir()}


@pytest.mark.parametrize("body", SCRIPT_BODIES.values(), ids=SCRIPT_BODIES)
def test_dependencies_are_exactly_the_values_that_are_read(run_script, body):
    def scan_dependencies(**arguments):
        scenario = build_scenario(run_script(body, **arguments))
        [prepared] = Study(des.Scenario(scenario)).prepared_configs
        return prepared.config_id

    expected = scan_dependencies()
    assert scan_dependencies(seed_count=2) == expected
    assert scan_dependencies(scale=2) != expected


@pytest.mark.parametrize(("body", "get_overrides"), PLUGIN_KINDS.values(), ids=PLUGIN_KINDS)
def test_every_kind_of_plugin_is_tracked(run_script, body, get_overrides):
    if body is TORCH_BODY:
        pytest.importorskip("torch")

    def scan_dependencies(**arguments):
        config = build_config(BASE_SCENARIO | get_overrides(run_script(body, **arguments)))
        return [plugin.scan_dependencies().values for _, plugin in iter_user_plugins(config)]

    expected = scan_dependencies()
    assert scan_dependencies(seed_count=2) == expected
    assert scan_dependencies(scale=2) != expected


def test_changed_dependency_is_rejected_and_only_its_runs_are_replaced(run_script):
    def run_study(scale, seed_count, **options):
        module = run_script(NAMESPACE_BODY, scale, seed_count)
        scenario = build_scenario(module, vary={"algorithm": ["asgd", module.Custom]})
        return des.run(scenario, "out", **options).runs.set_index("run")

    run_study(scale=1, seed_count=1)
    runs_before = run_study(scale=1, seed_count=2)
    inodes_before = get_model_inodes("out")
    mentions = ["`args.scale`", " 1 ", " 10", "--replace"]
    with raises_error("plugin_dependency_changed", key="algorithm", mentions=mentions):
        run_study(scale=10, seed_count=4)

    runs = run_study(scale=10, seed_count=2, replace=True)
    rerun_ids = {
        run_id
        for run_id, inode in get_model_inodes("out").items()
        if inode != inodes_before.get(run_id)
    }
    assert rerun_ids == set(runs.query("algorithm == 'Custom'").index)
    assert len(rerun_ids) == 2
    assert rerun_ids.isdisjoint(runs_before.index)
    assert runs.loc[list(rerun_ids), "loss"].max() < runs_before["loss"].min()


def test_runs_with_an_unhashable_dependency_are_never_reused(run_script):
    body = "ones = (1 for _ in range(99))\ndef scale(): return next(ones)"
    des.run(build_scenario(run_script(body)), "out")
    with raises_error("plugin_dependency_changed", mentions=["`ones`", "generator"]):
        des.run(build_scenario(run_script(body)), "out")


def test_counters_caches_and_loggers_of_a_plugin_do_not_prevent_resuming(run_script):
    des.run(build_scenario(run_script(STATEFUL_BODY)), "out")
    module = run_script(STATEFUL_BODY, seed_count=2)
    for seed_count in (2, 3, 4):
        assert len(des.run(build_scenario(module, replicates=seed_count), "out").runs) == seed_count
    module.args.scale = 3
    with raises_error("plugin_dependency_changed", mentions="`args.scale`"):
        des.run(build_scenario(module), "out")


@pytest.mark.parametrize(
    "body",
    [
        "calls = []\ndef scale(): return calls.append(1) or 1",
        "memo = {}\ndef scale():\n memo['a'] = 1\n return memo['a']",
        "del sys.modules['helpers']\nlazy from helpers import scale",
    ],
    ids=["counter", "cache", "lazy import"],
)
def test_self_modified_global_keeps_the_run_id(run_script, body):
    module = run_script(body)
    study = Study(des.Scenario(build_scenario(module)))
    module.scale()
    study.record_plugin_changes()
    assert Study(des.Scenario(build_scenario(module))).runs.keys() == study.runs.keys()


@pytest.mark.slow
def test_plugin_file_may_move_but_its_environment_variable_may_not_change(
    working_directory, monkeypatch
):
    for directory in (working_directory / "a", working_directory / "b"):
        directory.mkdir()
        (directory / "custom.py").write_text(ENVIRONMENT_PLUGIN)
    monkeypatch.setenv("SCALE", "1")
    for seed_count in (1, 2):
        overrides = {"algorithm": "a/custom.py:Custom", "replicates": seed_count}
        des.run(BASE_SCENARIO | overrides, "out")
    moved_scenario = BASE_SCENARIO | {"algorithm": "b/custom.py:Custom"}
    script = f"import des; des.run({moved_scenario}, 'out')"
    subprocess.run([sys.executable, "-c", script], check=True)

    (working_directory / "a").rename("c")
    monkeypatch.setenv("SCALE", "2")
    with raises_error("plugin_dependency_changed", mentions=["`SCALE`", "1.0", "2.0"]):
        des.run(BASE_SCENARIO | {"algorithm": "c/custom.py:Custom"}, "out")


@pytest.mark.slow
def test_analysis_does_not_pool_directories_with_different_dependencies(run_script):
    for out, scale, seed_count in [("a", 1, 1), ("b", 10, 2), ("c", 1, 3)]:
        des.run(build_scenario(run_script(NAMESPACE_BODY, scale, seed_count)), out)
    columns = ["seeds", "loss"]
    expected = [analysis.summary(out).loc[0, columns].tolist() for out in ("c", "b")]
    summary = analysis.summary(["a", "b", "c"]).set_index("algorithm")
    assert summary.loc[["Custom in a", "Custom in b"], columns].to_numpy().tolist() == expected

    merged = open_results(["a", "b"])
    assert merged.events["timeline"].nunique() == merged.metrics["run"].nunique() == 3
    assert analysis.timing(merged).filter(like="staleness").notna().all(axis=None)


def test_analysis_treats_different_cluster_dependencies_as_separate_cases(run_script):
    for out, scale in {"a": 1, "b": 2}.items():
        distribution = run_script(DISTRIBUTION_BODY, scale).ScaledDistribution
        des.run(BASE_SCENARIO | {"workers": make_constant_workers(1, {"kind": distribution})}, out)
    assert analysis.summary(["a", "b"])["folder"].tolist() == ["a", "b"]
