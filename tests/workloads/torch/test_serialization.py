"""Saving and loading a run's module, and extending a result directory that contains one."""

import shutil

import pytest
import torch
from torch import nn

import des
from tests.helpers import raises_error
from tests.workloads.torch.model_zoo import FEATURES, LABELS
from tests.workloads.torch.scenario_builders import TRAIN_ROW_COUNT, make_scenario

PLUGIN_SOURCE = """
import torch
from torch import nn

def build_model(class_count: int):
    model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, class_count))
    model[1].bias.data = torch.load("bias.pt")
    return model
"""
MODEL = {"kind": "plugin.py:build_model", "class_count": 3}


@pytest.fixture
def results(working_directory):
    (working_directory / "plugin.py").write_text(PLUGIN_SOURCE)
    torch.save(torch.zeros(3), "bias.pt")
    return des.run(make_scenario(MODEL, step_size=[0.1, 0.2]), "out")


@pytest.mark.slow
def test_extending_study_requires_unchanged_initial_weights(results):
    extended_scenario = make_scenario(MODEL, step_size=[0.1, 0.2], replicates=2)
    torch.save(torch.full([3], 1e-3), "bias.pt")
    with raises_error("start_weights_changed", mentions="workload.model"):
        des.run(extended_scenario, "out")
    torch.save(torch.zeros(3), "bias.pt")
    assert len(des.run(extended_scenario, "out").runs) == 4
    # The runs of each seed share one file of frozen layers.
    assert len(list(results.path.glob("models/shared-*"))) == 2


def test_loading_without_original_plugin_requires_into(results, working_directory):
    run = results.runs.iloc[1]
    moved_results = des.Results(shutil.move("out", "moved"))
    (working_directory / "plugin.py").write_text(PLUGIN_SOURCE + "# a comment")
    moved_results.load_model(run["run"])
    (working_directory / "plugin.py").write_text(PLUGIN_SOURCE + "IS_EDITED = True")
    with raises_error("plugin_changed"):
        moved_results.load_model(run["run"])
    (working_directory / "plugin.py").unlink()
    with raises_error("plugin_import_failed", mentions="`into`"):
        moved_results.load_model(run["run"])
    with raises_error("module_mismatch"):
        moved_results.load_model(run["run"], into=nn.Linear(6, 3))

    module = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))
    model = moved_results.load_model(run["run"], into=module)
    x, y = torch.tensor(FEATURES[TRAIN_ROW_COUNT:]), torch.tensor(LABELS[TRAIN_ROW_COUNT:])
    assert nn.functional.cross_entropy(model(x), y).item() == pytest.approx(run["test_loss"])


def test_load_model_rejects_runs_without_readable_module(results):
    with raises_error("unknown_run", mentions="'best'"):
        results.load_model("best")

    run_id = results.runs["run"][0]
    (results.path / "models" / f"{run_id}.npy").write_bytes(b"truncated")
    with raises_error("corrupt_file", mentions=run_id):
        results.load_model(run_id)

    builtin_scenario = make_scenario(MODEL) | {"workload": {"kind": "mlp", "data": "digits"}}
    builtin_results = des.run(builtin_scenario, "mlp")
    with raises_error("module_not_saved"):
        builtin_results.load_model(builtin_results.runs["run"][0])
