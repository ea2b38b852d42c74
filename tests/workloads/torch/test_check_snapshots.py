"""The sentences that `des check` prints about a `torch` workload."""

import des
from tests.workloads.torch.model_zoo import MODEL_CASES
from tests.workloads.torch.scenario_builders import make_case_scenario


def test_check_prints_batch_shapes_and_eval_mode_layers(working_directory, run_cli):
    scenario = des.Scenario(make_case_scenario(MODEL_CASES["eval_mode_in_init"]))
    (working_directory / "scenario.yaml").write_text(scenario.to_yaml())
    output = run_cli("check", "scenario.yaml").stdout
    assert "A batch: float64 (8, 6), with targets of int64 (8,)." in output
    assert "Kept in eval mode: '1', '2'." in output
