"""Telling logs of training in rounds from asynchronous ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from des.calibration.log_file import LogFile
from des.calibration.log_validation import load_validated_rows
from tests.des.calibration.job_logs import COLUMNS, make_fifo_server_log
from tests.helpers import raises_error, simulate

pytestmark = pytest.mark.usefixtures("working_directory")

LOGNORMAL = {"kind": "lognormal", "mean": 1, "std": 0.3}
CONSTANTS = [1, 2] * 4
STALLS = {"kind": "mixture", "components": [0.001, 5], "weights": [9, 1]}


def simulate_log(algorithm, compute=LOGNORMAL, handling_time=0):
    return simulate(
        workers={"all": {"count": 8, "compute": compute}},
        server={"handling_time": handling_time},
        algorithm=algorithm,
        stop={"time": 60 if handling_time != STALLS else 300},
    ).events[[*COLUMNS, "outcome"]]


def validate_log(log):
    log.to_csv("log.csv", index=False)
    load_validated_rows(LogFile(Path("log.csv"), {}, {}, None, {}))


def assert_is_rejected(log):
    with raises_error("synchronous_log"):
        validate_log(log)


@pytest.mark.parametrize(
    ("algorithm", "compute"),
    [
        ("sync", LOGNORMAL),
        ("sync", CONSTANTS),
        ({"kind": "sync", "wait_for": 4}, LOGNORMAL),
        ({"kind": "sync", "wait_for": 1}, LOGNORMAL),
        ({"kind": "sync", "concurrency": 3}, LOGNORMAL),
        ({"kind": "fedavg", "local_steps": 5}, LOGNORMAL),
        ({"kind": "dude", "wait_for": 2}, LOGNORMAL),
        ("mifa", LOGNORMAL),
    ],
)
def test_barrier_in_send_times_is_rejected(algorithm, compute):
    log = simulate_log(algorithm, compute, handling_time=0.001)
    assert_is_rejected(log)
    assert_is_rejected(log.drop(columns="handled_at"))


@pytest.mark.parametrize("step_count", [1, 5])
def test_barrier_in_handling_times_is_rejected_with_a_row_per_step(step_count):
    rng = np.random.default_rng(0)
    rows = []
    start_time = 0
    for _ in range(8):
        end_times = start_time + rng.uniform(1, 2, (4, step_count)).cumsum(axis=1)
        round_end_time = end_times.max() + 0.2
        for worker, arrivals in enumerate(end_times):
            sends = [start_time + 0.002 * worker, *arrivals[:-1]]
            handlings = [*arrivals[:-1], round_end_time]
            rows += zip([worker] * step_count, sends, arrivals, handlings, strict=True)
        start_time = round_end_time
    assert_is_rejected(pd.DataFrame(rows, columns=COLUMNS))


@pytest.mark.parametrize(
    ("algorithm", "compute", "handling_time"),
    [
        ("fedbuff", LOGNORMAL, 0),
        ("dude", LOGNORMAL, 0.01),
        ("asgd", 1, 0),
        ("asgd", CONSTANTS, 0.01),
        ("asgd", CONSTANTS, 0.25),
        ("asgd", LOGNORMAL, {"kind": "exponential", "mean": 0.25}),
        ("asgd", LOGNORMAL, STALLS),
    ],
)
def test_asynchronous_log_is_accepted_at_any_resolution(algorithm, compute, handling_time):
    log = simulate_log(algorithm, compute, handling_time)
    validate_log(log.drop(columns="handled_at"))
    for decimals in (9, 1, 0):
        validate_log(log.round(decimals))


@pytest.mark.parametrize("gap", [0.3, 10])
def test_gaps_between_jobs_are_not_a_barrier(gap):
    rng = np.random.default_rng(0)
    samplers = [lambda: rng.uniform(0.9, 1.1)] * 8
    validate_log(make_fifo_server_log(samplers, lambda: 0.01, 300, gap))
