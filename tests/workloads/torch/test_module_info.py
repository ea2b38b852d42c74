"""What inspection reports of a supported module, and that it leaves the user's objects intact."""

import numpy as np
import pytest
from torch import nn

import des
from des.study.plan import Study
from tests.workloads.torch.model_zoo import MODEL_CASES, ModelCase, build_dropout_mlp
from tests.workloads.torch.scenario_builders import make_case_scenario, make_scenario

GLOBAL_BACKBONE = nn.Linear(6, 6)


def build_model_with_global_backbone():
    return nn.Sequential(GLOBAL_BACKBONE, nn.Linear(6, 3))


def test_global_submodule_is_not_modified(working_directory):
    expected = GLOBAL_BACKBONE.weight.detach().numpy().copy()
    des.run(make_scenario(build_model_with_global_backbone), "out")
    np.testing.assert_array_equal(GLOBAL_BACKBONE.weight.detach(), expected, strict=True)


def compute_label_smoothing_loss(logits, y):
    return nn.functional.cross_entropy(logits, y, label_smoothing=0.1)


# The revisions' names are stored data: they are hashed into run ids.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "expected_revisions"),
    [
        (MODEL_CASES["dropout"], None),
        (MODEL_CASES["batch_norm"], None),
        (MODEL_CASES["random_features"], None),
        (ModelCase(build_dropout_mlp, compute_label_smoothing_loss), None),
        (MODEL_CASES["eval_mode_in_train"], ["a module's buffers and frozen layers"]),
        (MODEL_CASES["spectral_norm"], ["a module's buffers and frozen layers"]),
        (MODEL_CASES["python_rng"], ["a module's random numbers"]),
        (MODEL_CASES["lazy_layers"], ["a module's random numbers"]),
        (MODEL_CASES["non_contiguous_labels"], ["a module's inputs"]),
        (MODEL_CASES["class_weights"], ["a module's scores"]),
        (MODEL_CASES["sigmoid_output"], ["a module's scores"]),
    ],
)
def test_run_id_includes_only_applicable_rule_revisions(
    case, expected_revisions, working_directory
):
    [prepared_config] = Study(des.Scenario(make_case_scenario(case))).prepared_configs
    identity = prepared_config.canonical_config
    if expected_revisions is None:
        assert "rules" not in identity
    else:
        assert list(identity["rules"]) == expected_revisions
