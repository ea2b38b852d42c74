"""A user's PyTorch module with the CUDA executor."""

import numpy as np
import pytest

import des
from des.study.plan import Study
from des.study.resources import allocation
from tests.helpers import RANDOM_WORKERS, raises_error, simulate

torch = pytest.importorskip("torch")
nn = torch.nn


class LstmClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 16, batch_first=True)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        outputs, _ = self.lstm(x[:, 0])
        return self.head(outputs[:, -1])


def build_cnn():
    return nn.Sequential(
        nn.Conv2d(1, 64, 3),
        nn.BatchNorm2d(64),
        nn.Tanh(),
        nn.Conv2d(64, 64, 3),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(1024, 10),
    )


def make_scenario(factory_name):
    return {
        "workers": RANDOM_WORKERS,
        "workload": {"kind": "torch", "model": f"{__name__}:{factory_name}", "data": "digits"},
        "step_size": [0.01, 0.03],
        "stop": {"updates": 20},
        "evaluate": {"points": 2},
    }


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("factory_name", ["LstmClassifier", "build_cnn"])
def test_training_is_deterministic_and_in_full_precision(gpu, factory_name):
    scenario = make_scenario(factory_name)
    actual = simulate("cupy", **scenario)
    repeated = simulate("cupy", **scenario)
    expected = simulate("plain", **scenario)
    assert (actual.models == repeated.models).all()
    assert actual.run["loss"] < actual.metrics["loss"][0]
    np.testing.assert_allclose(actual.models, expected.models, rtol=0, atol=5e-7)
    for column in ("loss", "grad_norm_sq", "test_loss"):
        np.testing.assert_allclose(actual.metrics[column], expected.metrics[column], rtol=2e-5)


def test_local_pytorch_needs_cuda_only_for_local_runs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runs = list(Study(des.Scenario(make_scenario("LstmClassifier"))).runs.values())
    assert allocation.allocate_resources(runs, "cupy", None, is_remote=True).mode == "cupy"
    with raises_error("unsupported_on_gpu", mentions="PyTorch"):
        allocation.allocate_resources(runs, "cupy", None, is_remote=False)
