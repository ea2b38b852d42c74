"""A rule that changed after 0.1.0 is in the identity of exactly the runs that it affects."""

import pytest

from tests.des.scenario.builders import DEPARTING_WORKERS, build_training_identity
from tests.helpers import make_constant_workers

# These strings are hashed into run ids.
LOCAL_MESSAGE_RULE = "the message of local steps"
LOCAL_TIME_RULE = "the time of local steps"
CONCURRENCY_RULE = "`concurrency` in rounds"
OUTAGE_RULE = "workers that are down"
TRANSFER_RULE = "a worker's transfers"
BACKLOG_RULE = "jobs that wait for the server"
RING_RULE = "a ring's time"
QUANTIZATION_RULE = "a quantized message's size"
TOP_K_RULE = "ties under `top_k`"

RING = "{kind: sync, transport: ring}"
QUANTIZED = "{kind: asgd, compress: {kind: quantize, bits: 4}}"
TOP_K = "{kind: asgd, compress: {kind: top_k, fraction: 0.5}}"

TIMING_ONLY = {"workload": None}
FLOAT64_MODEL = {"workload": "quadratic"}
RANDOM_COMPUTE = {"workers": {"all": {"count": 4, "compute": {"kind": "exponential", "mean": 1}}}}
DEPARTURES = {"workers": DEPARTING_WORKERS}
LIMITED_BANDWIDTH = {"workers": make_constant_workers(1, 1, link={"bandwidth": ["1MB/s", "2MB/s"]})}
MESSAGE_SIZE = {"server": {"message_size": 9}}
HANDLING_TIME = {"server": {"handling_time": 1}}


@pytest.mark.parametrize(
    ("algorithm", "overrides", "expected"),
    [
        ("{kind: asgd, local_steps: 2}", {}, [LOCAL_MESSAGE_RULE]),
        ("{kind: asgd, local_steps: 2}", TIMING_ONLY, []),
        ("{kind: asgd, local_steps: 2}", TIMING_ONLY | RANDOM_COMPUTE, [LOCAL_TIME_RULE]),
        ("{kind: asgd, local_steps: 2, local_step_size: 0.1}", {}, []),
        ("{kind: fedasync, local_steps: 2}", {}, []),
        ("asgd", RANDOM_COMPUTE, []),
        ("{kind: sync, concurrency: 3}", {}, [CONCURRENCY_RULE]),
        ("{kind: mifa, concurrency: 3}", {}, [CONCURRENCY_RULE]),
        ("{kind: sync, concurrency: 4}", {}, []),
        ("{kind: fedbuff, concurrency: 3}", {}, []),
        ("sync", DEPARTURES, [OUTAGE_RULE]),
        ("asgd", DEPARTURES, []),
        ("dude", DEPARTURES, [OUTAGE_RULE]),
        ("{kind: dude, start: zeros}", DEPARTURES, []),
        ("uniform", LIMITED_BANDWIDTH, [TRANSFER_RULE]),
        ("dude", LIMITED_BANDWIDTH, []),
        ("ringleader", {"workers": make_constant_workers(1, link=1)}, []),
        ("ringleader", HANDLING_TIME, [BACKLOG_RULE]),
        ("uniform", HANDLING_TIME, []),
        (RING, {"workers": make_constant_workers(1, 1, link=1)}, []),
        (RING, LIMITED_BANDWIDTH, []),
        (RING, {"workers": make_constant_workers(1, 1, link=[1, 2])}, [RING_RULE]),
        (QUANTIZED, LIMITED_BANDWIDTH | MESSAGE_SIZE, []),
        (QUANTIZED, LIMITED_BANDWIDTH | MESSAGE_SIZE | FLOAT64_MODEL, [QUANTIZATION_RULE]),
        (QUANTIZED, LIMITED_BANDWIDTH | FLOAT64_MODEL, []),
        (TOP_K, {}, [TOP_K_RULE]),
        (TOP_K, TIMING_ONLY, []),
    ],
)
def test_identity_lists_only_rules_that_affect_run(algorithm, overrides, expected):
    assert list(build_training_identity(algorithm, **overrides).get("rules", ())) == expected
