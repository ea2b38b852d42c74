"""A workload that cannot be simulated faithfully is rejected, with its cause, before it runs."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import des
from des.study.plan import Study
from tests.helpers import raises_error
from tests.workloads.torch import model_zoo
from tests.workloads.torch.scenario_builders import UPDATE_COUNT, make_scenario, save_dataset


def plan_study(scenario):
    return Study(des.Scenario(scenario))


class LinearWithAttributes(nn.Linear):
    """A supported module. Its subclasses use its two unregistered attributes."""

    def __init__(self):
        super().__init__(6, 3)
        self.step_count = 0
        self.state = torch.zeros(3)


class WeightClipping(LinearWithAttributes):
    def forward(self, x):
        self.weight.data.clamp_(-5, 5)
        return super().forward(x)


class UnregisteredStepCounter(LinearWithAttributes):
    def forward(self, x):
        self.step_count += 1
        return super().forward(x) * (2 if self.step_count > 1000 else 1)


class UnregisteredRecurrentState(LinearWithAttributes):
    def forward(self, x):
        logits = super().forward(x) + self.state
        self.state = logits.detach().mean(0)
        return logits


class CachedWeightView(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.transposed_weight = self.double().weight.t()

    def forward(self, x):
        return x @ self.transposed_weight


class AuxiliaryTrainingOutput(LinearWithAttributes):
    def forward(self, x):
        return (super().forward(x), x) if self.training else super().forward(x)


class FailingInTrainingMode(LinearWithAttributes):
    def forward(self, x):
        return super().forward(x.view(4, 6) if self.training else x)


FAILING_LINE = FailingInTrainingMode.forward.__code__.co_firstlineno + 1


def build_aliased_parameter_model():
    model = model_zoo.build_mlp(nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = nn.Parameter(model[1].weight.data)
    return model


def build_max_norm_embedding():
    return nn.Sequential(nn.Embedding(9, 3, max_norm=9))


def build_complex_model():
    return nn.Linear(6, 3, dtype=torch.cfloat)


def build_unseeded_model():
    model = nn.Linear(6, 3)
    model.bias.data = torch.tensor(np.random.default_rng().normal(size=3))
    return model


def build_frozen_model():
    return nn.Linear(6, 3).requires_grad_(False)


@pytest.mark.parametrize(
    ("model", "code", "mentions"),
    [
        (WeightClipping, "weight_mutation", ["`forward`", "`weight`"]),
        (build_max_norm_embedding, "weight_mutation", ["`max_norm`", "`0`"]),
        (UnregisteredStepCounter, "hidden_state", ["`step_count`"]),
        (UnregisteredRecurrentState, "hidden_state", ["`state`"]),
        (CachedWeightView, "hidden_state", ["`transposed_weight`"]),
        (build_aliased_parameter_model, "aliased_parameters", ["`1.weight`", "`2.weight`"]),
        (build_complex_model, "complex_parameter", ["`weight`"]),
        (build_unseeded_model, "nondeterministic_initialization", ["build_unseeded_model"]),
        (build_frozen_model, "no_trainable_parameters", []),
        (AuxiliaryTrainingOutput, "custom_loss_required", ["(float64 (8, 3), float64 (8, 6))"]),
        (model_zoo.AuxiliaryLossOutput, "custom_loss_required", ["(float64 (23, 3), float64 ())"]),
        (
            FailingInTrainingMode,
            "training_step_failed",
            ["size 48", f"test_unsupported_modules.py, line {FAILING_LINE}"],
        ),
        (model_zoo.build_batch_norm_cnn, "forward_failed", ["float64 (23, 6)", "RuntimeError"]),
    ],
)
def test_unsupported_model_is_rejected(model, code, mentions, working_directory):
    with raises_error(code, mentions=mentions):
        plan_study(make_scenario(model))


def test_dry_run_uses_actual_batch_size(working_directory):
    scenario = make_scenario(model_zoo.build_untracked_batch_norm_mlp, workload={"batch_size": 1})
    with raises_error("training_step_failed", mentions="float64 (1, 6)"):
        plan_study(scenario)


class TrainableLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.centers = nn.Parameter(torch.zeros(3))


def compute_unreduced_loss(logits, y):
    return nn.functional.cross_entropy(logits, y, reduction="none")


def build_data_loader():
    return DataLoader(TensorDataset(torch.zeros(9, 6), torch.zeros(9)))


def build_ragged_dataset():
    return [(torch.zeros(7 if index == 70 else 6), 0) for index in range(99)]


def build_dataset_of_triples():
    return TensorDataset(*torch.zeros(3, 9, 6))


class PrivateRngDataset:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return self.rng.normal(size=6), index % 3


def compute_unnamed_metric(logits, y):
    return 0.5


def compute_metric_named_loss(logits, y):
    return {"loss": 0.5}


def compute_vector_metric(logits, y):
    return {"means": logits.mean(0)}


@pytest.mark.parametrize(
    ("workload", "code", "mentions"),
    [
        ({"task": "regression"}, "output_shape_mismatch", ["float64 (23, 3)", "float64 (23,)"]),
        ({"loss": TrainableLoss}, "trainable_loss", ["`centers`"]),
        ({"loss": compute_unreduced_loss}, "non_scalar_loss", []),
        ({"data": build_data_loader}, "unsupported_data_loader", []),
        ({"data": build_ragged_dataset}, "collation_failed", []),
        ({"data": build_dataset_of_triples}, "invalid_dataset_item", []),
        ({"data": PrivateRngDataset}, "nondeterministic_dataset", []),
        ({"metrics": compute_unnamed_metric}, "invalid_metrics", []),
        ({"metrics": compute_metric_named_loss}, "duplicate_metric", ["test_loss"]),
        ({"metrics": compute_vector_metric}, "non_scalar_metric", ["'means'"]),
    ],
)
def test_unsupported_loss_data_or_metrics_is_rejected(workload, code, mentions, working_directory):
    with raises_error(code, mentions=mentions):
        plan_study(make_scenario(LinearWithAttributes, workload=workload))


class CountingLoss:
    def __init__(self):
        self.call_count = 0

    def __call__(self, outputs, targets):
        self.call_count += 1
        return nn.functional.cross_entropy(outputs, targets) * (1 + (self.call_count > 1000))


def build_model_with_submodule_named_loss():
    return nn.Sequential(OrderedDict(loss=nn.Linear(6, 3)))


def test_hidden_state_of_loss_is_rejected_beside_a_submodule_named_loss(working_directory):
    scenario = make_scenario(build_model_with_submodule_named_loss, workload={"loss": CountingLoss})
    with raises_error("hidden_state", key="workload.model", mentions="call_count"):
        plan_study(scenario)


def build_datasets_with_placeholder_test_labels():
    x = torch.zeros(6, 6)
    return TensorDataset(x, torch.arange(6) % 3), TensorDataset(x, torch.full([6], -1))


def test_placeholder_test_labels_are_rejected(working_directory):
    workload = {"data": build_datasets_with_placeholder_test_labels}
    with raises_error("invalid_test_labels", key="workload.data"):
        plan_study(make_scenario(LinearWithAttributes, workload=workload))


def test_token_outside_embedding_is_rejected(working_directory):
    tokens = model_zoo.TOKENS.reshape(-1, 1, 5).copy()
    tokens[37, 0, 2] = 11
    data = save_dataset(tokens, model_zoo.LABELS)
    with raises_error("forward_failed", mentions=["int64 (23, 1, 5)", "IndexError"]):
        plan_study(make_scenario(model_zoo.build_sparse_embedding_model, data))


def test_accuracy_target_requires_classifier(working_directory):
    scenario = make_scenario(
        LinearWithAttributes,
        save_dataset(model_zoo.FEATURES, model_zoo.FEATURES[:, :3]),
        {"loss": model_zoo.compute_squared_error},
        target={"test_accuracy": 0.5},
    )
    with raises_error("metric_unavailable", key="target.test_accuracy"):
        plan_study(scenario)


class WriteOnlyAttributes(LinearWithAttributes):
    def forward(self, x):
        self.step_count += 1
        self.state = x.detach()
        return super().forward(x)


def test_attributes_that_do_not_affect_gradient_are_accepted(working_directory):
    assert des.run(make_scenario(WriteOnlyAttributes), "out").runs["updates"][0] == UPDATE_COUNT


class LateFrozenParameterChange(nn.Linear):
    """Modifies a frozen parameter after more steps than the dry run takes."""

    def __init__(self):
        super().__init__(6, 3)
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)
        self.register_buffer("step_count", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.step_count += 1
        if self.step_count == 9:
            self.scale.data *= 2
        return super().forward(x) * self.scale


def test_state_change_after_dry_run_fails_run(working_directory):
    with raises_error("all_runs_failed", mentions="`scale`", error_type=des.RunError):
        des.run(make_scenario(LateFrozenParameterChange), "out")
