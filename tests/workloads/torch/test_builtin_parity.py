"""A `torch` workload gives the same results as the equivalent built-in model."""

import numpy as np
import pytest
import torch
from torch import nn

from des.algorithms import BUILT_IN_ALGORITHMS
from tests.helpers import simulate
from tests.workloads.torch.builtin_mlp import DIGITS, SCENARIO, EquivalentMlp, build_digits_problem
from workloads.models.problem import EvaluationOptions

BUILTIN_MLP = {"kind": "mlp", "hidden": 5}
TORCH_MLP = {"kind": "torch", "model": EquivalentMlp}
NON_IID = {"partition": {"kind": "dirichlet", "alpha": 0.1}}


def train_on_digits(workload, mode="plain", **overrides):
    result = simulate(mode, **SCENARIO | overrides, workload=DIGITS | workload)
    assert all(run["loss"] < result.metrics["loss"][0] for run in result.runs)
    return result


@pytest.mark.parametrize("mode", ["plain", "compiled"])
def test_training_matches_builtin_mlp(mode):
    step_sizes = [0.05, 0.1]
    workload = {"kind": "torch", "model": {"kind": EquivalentMlp, "hidden": 9}}
    actual = train_on_digits(workload, mode, step_size=step_sizes)
    expected = train_on_digits({"kind": "mlp", "hidden": 9}, step_size=step_sizes)
    np.testing.assert_allclose(actual.models, expected.models, atol=1e-12)
    columns = ["loss", "grad_norm_sq", "test_loss", "test_accuracy"]
    np.testing.assert_allclose(
        actual.metrics[columns], expected.metrics[columns], rtol=1e-10, equal_nan=False
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", BUILT_IN_ALGORITHMS)
def test_every_algorithm_matches_builtin_mlp(kind):
    algorithm = {"kind": kind}
    if "diloco" in kind or kind in ("fedavg", "fedprox", "fedadam", "scaffold"):
        algorithm["local_steps"] = 2
    scenario = SCENARIO | {
        "algorithm": algorithm,
        "step_size": [0.1, 0.05],
        "stop": {"updates": 4},
        "evaluate": {"points": 1},
    }
    data_options = {"data": "digits", "dtype": "float64", "test_fraction": 0.9}
    actual = simulate("compiled", 2, **scenario, workload=TORCH_MLP | data_options)
    expected = simulate(**scenario, workload=BUILTIN_MLP | data_options)
    np.testing.assert_allclose(actual.models, expected.models, atol=1e-9)


def compute_doubled_loss(outputs, targets):
    return 2 * nn.functional.cross_entropy(outputs, targets)


def test_doubled_custom_loss_equals_doubled_step_size():
    workload = TORCH_MLP | {"l2": 0}
    actual = train_on_digits(workload | {"loss": f"{__name__}:compute_doubled_loss"})
    expected = train_on_digits(workload, step_size=2 * SCENARIO["step_size"])
    np.testing.assert_allclose(actual.w, expected.w, atol=1e-12)


def test_parameters_are_views_of_engine_vector():
    problem = build_digits_problem(TORCH_MLP)
    vector = np.zeros(problem.parameter_count)
    [[job_input]] = problem.sample_inputs(np.zeros(1, int), np.zeros(1, np.uint64))
    problem.run_parallel(
        lambda index: problem.compute_gradient(index, vector, job_input, problem.initial_buffers)
    )
    vector[0] = 7
    assert next(problem._replica_pool.replicas[0].module.parameters())[0, 0] == 7


class DropoutBatchNormCnn(nn.Module):
    """Shifts and scales its input, so that batch norm's initial statistics are far off."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.head = nn.Sequential(nn.ReLU(), nn.Dropout(0.3), nn.Linear(144, 10))
        self.frozen_scale = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, x):
        features = self.norm(self.convolution(100 * x + 50))
        return self.head(features.view(len(x), -1)) * self.frozen_scale


@pytest.mark.slow
def test_dropout_and_batch_norm_depend_only_on_job():
    workload = {"kind": "torch", "model": DropoutBatchNormCnn}
    rng_state = torch.get_rng_state()
    single_run = train_on_digits(workload)
    grid = train_on_digits(workload, step_size=[0.2, 0.05], evaluate={"points": 7})
    assert (single_run.w == grid.models[1]).all()
    assert single_run.run["loss"] == grid.runs[1]["loss"]
    assert single_run.run["test_accuracy"] > 0.8  # This requires recalibrated statistics.
    assert torch.equal(rng_state, torch.get_rng_state())


def test_weighted_shards_match_builtin_objective():
    options = NON_IID | {"shards": 3, "weights": "samples"}
    builtin_problem = build_digits_problem(BUILTIN_MLP | options)
    model_name = f"{EquivalentMlp.__module__}:EquivalentMlp"
    torch_problem = build_digits_problem({"kind": "torch", "model": model_name} | options)
    w = builtin_problem.initial_model[None].copy()
    for method in ("evaluate", "evaluate_per_worker"):
        expected = getattr(builtin_problem, method)(w)
        actual = getattr(torch_problem, method)(w)
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-6, strict=True)

    shards = builtin_problem.shards
    shard_weights = shards.sizes * [2, 2, 1]  # Five workers hold the three shards.
    calibration_counts = np.bincount(shards.row_shard_indices[torch_problem._calibration_rows])
    np.testing.assert_allclose(
        calibration_counts / 4096, shard_weights / shard_weights.sum(), atol=0.025
    )


def test_sampled_evaluation_matches_builtin_objective():
    builtin_problem = build_digits_problem(BUILTIN_MLP | NON_IID)
    torch_problem = build_digits_problem(TORCH_MLP | NON_IID)
    w = builtin_problem.initial_model[None]
    expected = builtin_problem.evaluate(w.copy(), EvaluationOptions(row_count=100))
    actual = torch_problem.evaluate(w.copy(), EvaluationOptions(row_count=100))
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-9)
