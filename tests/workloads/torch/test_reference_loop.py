"""With one worker, the weights and the metrics equal those of a plain PyTorch training loop."""

import random

import numpy as np
import pytest
import torch

import des
from des.cluster.random_streams import create_generator
from des.cluster.worker_profiles import derive_batch_keys
from tests.helpers import build_config, simulate
from tests.workloads.torch.model_zoo import MODEL_CASES, EvalModeInTrain
from tests.workloads.torch.scenario_builders import (
    BATCH_SIZE,
    STEP_SIZE,
    TRAIN_ROW_COUNT,
    UPDATE_COUNT,
    make_case_scenario,
)
from workloads.common.counter_rng import derive_key, sample_integers


def train_reference_model(
    case, scenario, step_count, optimizer_class=torch.optim.SGD, **optimizer_options
):
    """Train in a plain loop that takes only its seeds and row indices from the simulator."""
    x, y = torch.tensor(case.x), torch.tensor(case.y)
    initialization_seed = int(create_generator(1, "start").integers(2**63))
    torch.manual_seed(initialization_seed)
    model = case.model().double()
    if case is MODEL_CASES["lazy_layers"]:
        torch.manual_seed(initialization_seed + 1)
        model(x)
    if isinstance(model, EvalModeInTrain):
        model.train()
    optimizer = optimizer_class(model.parameters(), STEP_SIZE, **optimizer_options)
    worker_key = derive_batch_keys(build_config(scenario), 1)
    for key in derive_key(worker_key, np.arange(step_count, dtype=np.uint64)):
        rows = sample_integers(key[None], BATCH_SIZE, np.array([TRAIN_ROW_COUNT]))[0]
        torch.manual_seed(int(key))
        random.seed(int(key))
        optimizer.zero_grad()
        case.reference_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model


def get_trainable_parameters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).numpy()


def assert_tensors_close(actual, expected):
    np.testing.assert_allclose(flatten_tensors(actual), flatten_tensors(expected), atol=1e-12)


def assert_metrics_match_model(run, model, case):
    """Recompute the metrics in `run` from `model`, on whole splits at once."""
    x_train, x_test = torch.tensor(case.x).tensor_split([TRAIN_ROW_COUNT])
    y_train, y_test = torch.tensor(case.y).tensor_split([TRAIN_ROW_COUNT])
    loss = case.reference_loss(model(x_train), y_train)
    gradients = torch.autograd.grad(loss, get_trainable_parameters(model), allow_unused=True)
    grad_norm_sq = sum(grad.to_dense().square().sum() for grad in gradients if grad is not None)
    assert run["loss"] == pytest.approx(loss.item(), rel=1e-9)
    assert run["grad_norm_sq"] == pytest.approx(grad_norm_sq.item(), rel=1e-9)

    outputs = model(x_test)
    assert run["test_loss"] == pytest.approx(case.reference_loss(outputs, y_test).item(), rel=1e-9)
    accuracy = np.nan
    if case.match_predictions:
        accuracy = case.match_predictions(outputs, y_test).double().mean().item()
    assert run["test_accuracy"] == pytest.approx(accuracy, nan_ok=True)


@pytest.fixture(autouse=True)
def minimal_slice_length(monkeypatch):
    """Make every evaluation use several slices."""
    monkeypatch.setattr("workloads.torch.evaluation.chunks._TARGET_SLICE_BYTES", 1)


@pytest.mark.slow
@pytest.mark.parametrize("case_name", MODEL_CASES)
def test_weights_and_metrics_match_plain_pytorch(case_name, working_directory):
    case = MODEL_CASES[case_name]
    scenario = make_case_scenario(case)
    results = des.run(scenario, "out")
    run = results.runs.iloc[0]
    expected = train_reference_model(case, scenario, UPDATE_COUNT)
    actual = results.load_model(run["run"])
    assert not any(layer.training for layer in actual.modules())
    assert_tensors_close(actual.parameters(), expected.parameters())
    if case_name != "batch_norm" and list(actual.buffers()):  # Batch norm is recalibrated.
        assert_tensors_close(actual.buffers(), expected.buffers())
    assert_metrics_match_model(run, actual, case)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case_name", ["spectral_norm", "mean_teacher", "tied_embedding_with_padding"]
)
@pytest.mark.parametrize("kind", ["sync", "dude"])
def test_local_steps_match_plain_steps(case_name, kind, working_directory):
    case = MODEL_CASES[case_name]
    algorithm = {"kind": kind, "local_steps": 3, "local_optimizer": {"momentum": 0.5}}
    scenario = make_case_scenario(case, algorithm=algorithm, stop={"updates": 3})
    model = train_reference_model(case, scenario, step_count=9, momentum=0.5)
    expected = flatten_tensors(get_trainable_parameters(model))
    np.testing.assert_allclose(simulate(**scenario).w, expected, atol=1e-12)


def test_adam_matches_plain_pytorch_with_unused_layer(working_directory):
    case = MODEL_CASES["rebound_buffer_and_unused_layer"]
    scenario = make_case_scenario(case, optimizer="adam")
    model = train_reference_model(case, scenario, UPDATE_COUNT, torch.optim.Adam)
    expected = flatten_tensors(get_trainable_parameters(model))
    np.testing.assert_allclose(simulate(**scenario).w, expected, atol=1e-9)


def test_batch_norm_is_recalibrated_for_final_weights(working_directory):
    case = MODEL_CASES["batch_norm"]
    results = des.run(make_case_scenario(case), "out")
    convolution, norm, *_ = results.load_model(results.runs["run"][0])
    features = convolution(torch.tensor(case.x[:TRAIN_ROW_COUNT])).detach()
    np.testing.assert_allclose(norm.running_mean, features.mean((0, 2, 3)), atol=0.02)
    np.testing.assert_allclose(norm.running_var, features.var((0, 2, 3)), rtol=0.05)
