"""Results do not depend on threads, other step sizes, checkpoints, processes or Dask."""

import io
import random
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import des
from des.simulation.simulation import Simulation
from tests.helpers import (
    RANDOM_WORKERS,
    build_task,
    load_data,
    make_constant_workers,
    raises_error,
    run_to_completion,
    simulate,
)
from tests.workloads.torch import model_zoo
from tests.workloads.torch.model_zoo import MODEL_CASES
from tests.workloads.torch.scenario_builders import make_case_scenario, make_scenario

MULTI_WORKER_GRID = {
    "workers": RANDOM_WORKERS,
    "algorithm": "dude",
    "step_size": [0.1, 0.05],
    "stop": {"updates": 30},
}
FORWARD_THREADS = set()
GLOBAL_ACTIVATIONS = {}


class StepCountingBuffer(nn.Linear):
    """Its buffer counts the sequential training steps that produced it."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("step_count", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.step_count += 1
        return super().forward(x) * (1 + self.step_count.item() / 10)


class DelayedRngUse(StepCountingBuffer):
    """Uses the RNGs only after more steps than the dry run takes."""

    def forward(self, x):
        FORWARD_THREADS.add(threading.current_thread())
        if self.training and self.step_count > 4:
            x = x + (torch.rand(()) + np.random.rand())
        return super().forward(x)


class ThreadUnsafeGlobal(nn.Sequential):
    """Passes an activation through a global variable."""

    def __init__(self):
        super().__init__(*model_zoo.build_mlp())
        self[0].register_forward_hook(
            lambda layer, inputs, output: GLOBAL_ACTIVATIONS.update(first_layer=output)
        )

    def forward(self, x):
        return super().forward(x) + GLOBAL_ACTIVATIONS["first_layer"][:, :3]


class AugmentedDataset:
    """Adds noise from all three global RNGs."""

    def __len__(self):
        return model_zoo.ROW_COUNT

    def __getitem__(self, index):
        noise = torch.randn(6) * 0.1 + np.random.normal() * 0.1 + random.random() * 0.1
        return torch.tensor(model_zoo.FEATURES[index]) + noise, int(model_zoo.LABELS[index])


def assert_identical_results(actual, expected):
    assert (actual.models == expected.models).all()
    pd.testing.assert_frame_equal(actual.metrics, expected.metrics, check_exact=True)


def assert_independent_of_thread_count(scenario):
    expected = simulate("compiled", 1, **scenario)
    assert_identical_results(simulate("compiled", 3, **scenario), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case_name", ["dropout", "batch_norm", "mean_teacher", "checkpoint", "python_rng", "lstm"]
)
def test_thread_count_changes_no_result(case_name, working_directory):
    scenario = make_case_scenario(MODEL_CASES[case_name], **MULTI_WORKER_GRID)
    assert_independent_of_thread_count(scenario)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (DelayedRngUse, None),
        (ThreadUnsafeGlobal, None),
        (model_zoo.build_dropout_mlp, AugmentedDataset),
    ],
)
def test_thread_count_changes_no_result_with_global_state(model, data, working_directory):
    overrides = MULTI_WORKER_GRID | {"algorithm": {"kind": "asgd", "local_steps": 3}}
    FORWARD_THREADS.clear()
    assert_independent_of_thread_count(make_scenario(model, data, **overrides))
    if model is DelayedRngUse:
        assert len(FORWARD_THREADS) > 1


def test_other_step_sizes_and_evaluations_do_not_affect_training(working_directory):
    scenario = make_case_scenario(MODEL_CASES["spectral_norm"], **MULTI_WORKER_GRID)
    single_run = simulate(**scenario | {"step_size": 0.05, "evaluate": {"points": 7}})
    assert (single_run.w == simulate(**scenario).models[1]).all()


def get_global_state():
    return {
        "torch_rng": torch.get_rng_state().tolist(),
        "numpy_rng": np.random.get_state()[1].tolist(),
        "python_rng": random.getstate(),
        "thread_count": torch.get_num_threads(),
    }


@pytest.mark.slow
def test_global_rngs_and_thread_count_are_restored(working_directory):
    scenario = make_scenario(model_zoo.build_dropout_mlp, AugmentedDataset, **MULTI_WORKER_GRID)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = get_global_state()
        simulate("compiled", 2, **scenario)
        assert get_global_state() == expected
    finally:
        torch.set_num_threads(original_thread_count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "stop_time", "expected_step_count"),
    [
        ("asgd", 6.5, 1),  # The last job used is the slow worker's first.
        ("asgd", 7, 7),
        ({"kind": "asgd", "local_steps": 2}, 12, 12),
        ("sync", 20, 3),
        ("malenia", 14.5, 3),  # Its workers compute repeatedly from the same model.
    ],
)
def test_job_starts_from_buffers_sent_with_its_model(
    algorithm, stop_time, expected_step_count, working_directory
):
    scenario = make_scenario(
        StepCountingBuffer,
        workers=make_constant_workers(1, 6.5),
        algorithm=algorithm,
        stop={"time": stop_time},
    )
    results = des.run(scenario, "out")
    assert results.load_model(results.runs["run"][0]).step_count == expected_step_count


@pytest.mark.slow
def test_resuming_from_checkpoint_changes_no_result(working_directory):
    overrides = {"algorithm": {"kind": "dude", "local_steps": 2}, "stop": {"updates": 60}}
    scenario = make_scenario(StepCountingBuffer, AugmentedDataset, **MULTI_WORKER_GRID | overrides)
    task = build_task(scenario, "compiled", 2)

    def create_simulation():
        return Simulation(task, load_data(task.config), lambda: None)

    expected = run_to_completion(create_simulation())
    interrupted = create_simulation()
    resumed = create_simulation()
    assert 0.1 < interrupted.advance(0).progress < 0.9
    checkpoint = io.BytesIO()
    interrupted.save_checkpoint(checkpoint)
    resumed.load_checkpoint(io.BytesIO(checkpoint.getvalue()))
    assert_identical_results(run_to_completion(resumed), expected)


PLUGIN_SOURCE = """
import torch
from torch import nn

def build_model():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 8)), nn.Dropout(), nn.Linear(8, 2))

def build_datasets(row_count: int):
    class UnpicklableDataset:
        x = torch.randn(row_count, 4)

        def __len__(self):
            return row_count

        def __getitem__(self, index):
            return self.x[index] + torch.randn(4) / 9, int(self.x[index, 0] > 0)

    return torch.utils.data.random_split(UnpicklableDataset(), [0.75, 0.25])

def compute_margin(outputs, targets):
    return {"margin": outputs.diff().abs().mean()}
"""


@pytest.mark.slow
def test_processes_and_dask_change_no_result(working_directory):
    from distributed import Client

    (working_directory / "plugin.py").write_text(PLUGIN_SOURCE)
    scenario = make_scenario(
        "plugin.py:build_model",
        {"kind": "plugin.py:build_datasets", "row_count": 80},
        {"metrics": "plugin.py:compute_margin", "partition": {"kind": "dirichlet", "alpha": 1}},
        **MULTI_WORKER_GRID,
        replicates=2,
    )
    with Client(processes=False, n_workers=2, dashboard_address=None) as client:
        expected = des.run(scenario, "serial", jobs=1)
        process_results = des.run(scenario, "processes", jobs=2)
        dask_results = des.run(scenario, "dask", scheduler=client)
    columns = ["run", "loss", "grad_norm_sq", "test_loss", "test_accuracy", "test_margin"]
    run_id = expected.runs["run"][3]
    for actual in (process_results, dask_results):
        pd.testing.assert_frame_equal(actual.runs[columns], expected.runs[columns], rtol=1e-12)
        torch.testing.assert_close(
            actual.load_model(run_id).state_dict(), expected.load_model(run_id).state_dict()
        )


class DeepLinearRegressor(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 6), nn.Linear(6, 1))

    def forward(self, x):
        return super().forward(x)[:, 0]


def compute_gaussian_nll(mean, y):
    """Return the negative log-likelihood, or raise ValueError if `mean` has a NaN."""
    return -torch.distributions.Normal(mean, 1).log_prob(y).mean()


def test_exception_caused_by_nan_counts_as_divergence(working_directory):
    scenario = make_scenario(
        DeepLinearRegressor,
        workload={"loss": compute_gaussian_nll, "task": "regression"},
        step_size=[0.01, 1e6],
        stop={"updates": 200},
    )
    results = des.run(scenario, "out")
    assert results.runs["stop_reason"].tolist() == ["updates", "diverged"]
    with raises_error("run_has_no_model", mentions="diverged"):
        results.load_model(results.runs["run"][1])
