"""Invalid combinations of `tune`, `target` and `stop.target`."""

import pytest

import des
from tests.helpers import make_constant_workers, raises_error

BASE_SCENARIO = {
    "workers": make_constant_workers(1),
    "workload": {"kind": "quadratic"},
    "stop": {"time": 3},
}
STOP_AT_TARGET = {"stop": {"time": 3, "target": True}}


@pytest.mark.parametrize(
    ("overrides", "code", "key"),
    [
        (
            {"algorithm": {"kind": "fedbuff", "buffer": {"tune": []}}},
            "invalid_tune",
            "algorithm.buffer",
        ),
        (
            {"algorithm": {"kind": "fedbuff", "buffer": {"tune": [2, 0]}}},
            "invalid_value",
            "algorithm.buffer",
        ),
        (
            {"algorithm": {"kind": "asgd", "step_size": {"tune": [1]}}},
            "redundant_tune",
            "algorithm.step_size",
        ),
        (
            {"algorithm": {"kind": "fedbuff", "buffer": {"tune": [2, 4]}}, "workload": None},
            "workload_required",
            "algorithm.buffer",
        ),
        ({"workload": {"kind": "quadratic", "dim": {"tune": [2]}}}, "invalid_tune", "workload.dim"),
        (STOP_AT_TARGET, "missing_target", "stop.target"),
        (STOP_AT_TARGET | {"target": {"gap": 0.02}, "tune": "loss"}, "conflicting_keys", "tune"),
    ],
)
def test_invalid_tuning_is_rejected(overrides, code, key):
    with raises_error(code, key=key):
        des.Scenario(BASE_SCENARIO | overrides)
