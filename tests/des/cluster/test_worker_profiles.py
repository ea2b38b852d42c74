"""Message sizes, slowdowns and job samples."""

from itertools import islice

import numpy as np
import pytest

import des
from des.cluster.random_streams import RandomStreams
from des.cluster.worker_profiles import WorkerProfiles
from des.scenario.per_worker import WorkerRank
from tests.des.cluster.helpers import LOGNORMAL, RING, make_phone_scenario, simulate_update_times
from tests.helpers import build_config, make_constant_workers, simulate


def test_message_size_defaults_to_the_model_size():
    events = simulate(
        workers=make_constant_workers(1, link={"bandwidth": "40B/s"}, downlink="1s"),
        workload={"kind": "quadratic", "dim": 10},
        step_size=0.1,
        stop={"updates": 1},
    ).events
    assert events.iloc[0][["delivered_at", "arrived_at"]].tolist() == [3, 6]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("message_bits", "quantized_bits", "upload_seconds"), [(16, 8, 8), (16, 16, 16), (None, 8, 4)]
)
def test_quantized_size_depends_on_message_bits_and_not_on_dtype(
    dtype, message_bits, quantized_bits, upload_seconds
):
    scenario = {
        "server": {"message_size": "2GB", "message_bits": message_bits},
        "workload": {"kind": "quadratic", "dtype": dtype},
        "step_size": 0.1,
        "stop": {"updates": 1},
    }
    compression = {"compress": {"kind": "quantize", "bits": quantized_bits}}
    for algorithm, compute_times in (({"kind": "asgd"}, [1]), (RING, [1, 1])):
        workers = make_constant_workers(*compute_times, uplink={"bandwidth": "1Gbit/s"})
        actual = simulate_update_times(
            **scenario, workers=workers, algorithm=algorithm | compression
        )
        assert actual == [1 + upload_seconds]


@pytest.mark.parametrize("local_steps", [1, 5, 40])
def test_job_samples_resume_from_any_index(local_steps):
    link = {"latency": LOGNORMAL, "bandwidth": "3B/s", "drop_probability": 0.3}
    scenario = make_phone_scenario(2, None, compute=LOGNORMAL, link=link, slowdown=1.7)
    scenario["server"] = {"message_size": 1}
    scenario["algorithm"] = {"kind": "asgd", "local_steps": local_steps}
    profiles = WorkerProfiles(build_config(scenario), 1, None, des.Algorithm())
    expected = list(islice(profiles.iter_job_samples(1, 0), 700))
    for start in (1, 15, 16, 17, 79, 80, 335, 336, 600):  # blocks start at 16, 80, 336 and 592
        assert list(islice(profiles.iter_job_samples(1, start), 20)) == expected[start : start + 20]
    assert [profiles.sample_job(1, job_index) for job_index in range(400)] == expected[:400]


@pytest.mark.parametrize(
    "slowdown",
    [
        LOGNORMAL | {"shift": 1},
        LOGNORMAL | {"mean": {"from": 1, "to": 2}},
        {"kind": "normal", "mean": 0.1, "std": 1},
        {"kind": "gamma", "mean": 1, "std": 2},
        {"kind": "mixture", "components": [1, LOGNORMAL]},
        {"kind": "uniform", "low": 1, "high": 2},
        {"kind": "half_normal", "scale": 1},
        {"kind": "exponential", "mean": 1},
        {"kind": "weibull", "mean": 1, "shape": 2},
        {"kind": "pareto", "mean": 1, "shape": 2},
    ],
)
def test_slowdown_is_the_first_sample_of_each_workers_stream(slowdown):
    config = build_config(make_phone_scenario(5, None, slowdown=slowdown))
    distribution = config.workers["phones"].slowdown
    streams = RandomStreams(1)
    expected = [
        next(streams.iter_samples_ns(distribution, WorkerRank(rank, 5, "phones"), "slowdown")) / 1e9
        for rank in range(5)
    ]
    actual = WorkerProfiles(config, 1, None, des.Algorithm()).slowdown_factors
    np.testing.assert_allclose(actual, expected, atol=1e-9)
