"""The user's `metrics` function of a `torch` workload."""

import pytest
import torch

import des
from tests.workloads.torch.model_zoo import MODEL_CASES, SEQUENCES
from tests.workloads.torch.scenario_builders import TRAIN_ROW_COUNT, make_case_scenario


def compute_metrics_from_scores(scores, targets):
    return {"max_score": scores.max(), "row_count": len(targets)}


def compute_metrics_from_tuple(outputs, targets):
    scores, (hidden_state, _) = outputs
    return {"max_score": scores.max(), "row_count": hidden_state.shape[1]}


@pytest.mark.slow
@pytest.mark.parametrize("function", [compute_metrics_from_scores, compute_metrics_from_tuple])
def test_function_receives_outputs_of_all_slices(function, working_directory, monkeypatch):
    monkeypatch.setattr("workloads.torch.evaluation.chunks._TARGET_SLICE_BYTES", 1)
    scenario = make_case_scenario(
        MODEL_CASES["lstm"], evaluate={"points": 2, "rows": 30, "grad_norm": False}
    )
    scenario["workload"] |= {"metrics": function, "loss": None}
    results = des.run(scenario, "out")
    model = results.load_model(results.runs["run"][0])
    scores, _ = model(torch.tensor(SEQUENCES[TRAIN_ROW_COUNT:]))
    assert results.runs["test_max_score"][0] == pytest.approx(scores.max().item())
    assert results.metrics["test_row_count"].tolist() == [30, 30, 40]
    assert results.metrics["grad_norm_sq"].isna().all()
