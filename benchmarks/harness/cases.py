"""The training problems and clusters that both the simulator and the baseline loops run."""

import math
import os
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

lazy import des  # `numpy_script` imports this module, and must not load the simulator

type Scenario = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
SCENARIO_DIRECTORY = ROOT / "scenarios"

LINK_SECONDS = 0.01  # the mean of a link's exponential latency
COMPUTE_RELATIVE_STD = 0.2  # of the compute time under `Speeds.LOGNORMAL`
STUDY_STEP_SIZE_COUNT = 8
STEP_SIZE_DECAY = 0.7  # the ratio of consecutive step sizes in a study
UNREACHED_UPDATE_COUNT = 10**7  # a measurement ends long before this many updates


class BenchmarkCase(NamedTuple):
    """A model with its hyperparameters. `step_size` is for 10 workers."""

    kind: str
    batch_size: int
    step_size: float


BENCHMARK_CASES = {
    "logistic": BenchmarkCase("logistic", 16, 0.01),
    "softmax": BenchmarkCase("softmax", 64, 0.001),
    "mlp": BenchmarkCase("mlp", 64, 0.001),
    "mlp-4": BenchmarkCase("mlp", 4, 0.0003),
    "cnn": BenchmarkCase("cnn", 64, 0.001),
}
TRANSFORMER_CASES = {
    kind: BenchmarkCase(kind, 8, 0.001) for kind in ("transformer", "transformer-dropout")
}


class Speeds(StrEnum):
    """How compute times are distributed."""

    LOGNORMAL = "lognormal"  # both across workers and across one worker's jobs
    LINEAR = "1 to n"  # worker i always takes i seconds


class Cluster(NamedTuple):
    """A number of workers and their compute times."""

    worker_count: int
    speeds: Speeds = Speeds.LOGNORMAL

    @property
    def mean_compute_times(self) -> list[float]:
        if self.speeds is Speeds.LINEAR:
            return [float(seconds) for seconds in range(1, self.worker_count + 1)]
        return np.random.default_rng(0).lognormal(0, 0.5, self.worker_count).tolist()

    @property
    def compute_relative_std(self) -> float:
        """The standard deviation of one worker's compute time, divided by its mean."""
        return COMPUTE_RELATIVE_STD if self.speeds is Speeds.LOGNORMAL else 0

    @property
    def compute_sigma(self) -> float:
        """The standard deviation of the logarithm of one worker's compute time."""
        return math.log1p(self.compute_relative_std**2) ** 0.5


DEFAULT_CLUSTER = Cluster(10)
CLUSTERS = [DEFAULT_CLUSTER, Cluster(100, Speeds.LINEAR)]


def scale_step_size(case: BenchmarkCase, cluster: Cluster) -> float:
    """Return the step size of `case`, scaled inversely with the worker count of `cluster`."""
    return case.step_size / (cluster.worker_count / 10)


def build_step_sizes(max_step_size: float) -> list[float]:
    """Return the geometric sequence of a study's step sizes."""
    return (max_step_size * STEP_SIZE_DECAY ** np.arange(STUDY_STEP_SIZE_COUNT)).tolist()


def get_torch_model_reference(kind: str) -> str:
    """Return the `workload.model` that builds the PyTorch module of `kind`, "mlp" or "cnn"."""
    return f"{ROOT}/benchmarks/harness/torch_models.py:build_{kind}"


def build_workload(case: BenchmarkCase) -> dict[str, Any]:
    """Return the `workload` section for `case`."""
    if case.kind in TRANSFORMER_CASES:
        model = {
            "kind": f"{SCENARIO_DIRECTORY}/tiny_transformer.py:Transformer",
            "dropout": 0.1 if case.kind == "transformer-dropout" else 0.0,
        }
        texts = {"kind": "text", "path": SCENARIO_DIRECTORY / "texts", "context": 32}
        return {"kind": "torch", "model": model, "data": texts, "batch_size": case.batch_size}
    workload = {"kind": case.kind, "batch_size": case.batch_size, "test_fraction": 0}
    if case.kind == "logistic":
        path = Path(os.environ.get("DES_TEST_DATA", ".")) / "a9a"
        return workload | {"data": {"kind": "libsvm", "path": path}, "gap": False}
    return workload | {"data": "fashion-mnist"}


def build_workers(cluster: Cluster = DEFAULT_CLUSTER) -> dict[str, Any]:
    """Return the `workers` section for `cluster`, with the single group "all"."""
    group = {
        "count": cluster.worker_count,
        "compute": {"kind": "lognormal", "mean": 1, "std": cluster.compute_relative_std},
        "slowdown": cluster.mean_compute_times,
        "link": {"kind": "exponential", "mean": LINK_SECONDS},
    }
    return {"all": group}


def build_scenario(
    case: BenchmarkCase, cluster: Cluster = DEFAULT_CLUSTER, **overrides: Any
) -> Scenario:
    """Return one practically endless run, which is evaluated only at its start and end."""
    return {
        "workers": build_workers(cluster),
        "workload": build_workload(case),
        "step_size": scale_step_size(case, cluster),
        "stop": {"updates": UNREACHED_UPDATE_COUNT},
        "evaluate": {"points": 1},
    } | overrides


def build_study(case: BenchmarkCase, cluster: Cluster = DEFAULT_CLUSTER) -> Scenario:
    """Return the run of `build_scenario` with 8 step sizes and 2 seeds."""
    step_sizes = build_step_sizes(scale_step_size(case, cluster))
    return build_scenario(case, cluster, step_size=step_sizes, replicates=2)


@cache
def load_training_arrays(kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the training inputs (float32) and labels of the model `kind`, for a baseline loop."""
    case = (BENCHMARK_CASES | TRANSFORMER_CASES)[kind]
    config = des.Scenario(build_scenario(case)).sweep_points[0].config
    dataset = config.workload.load_dataset()
    return dataset.train.x.astype(np.float32) * dataset.scale, dataset.train.y.astype(int)
