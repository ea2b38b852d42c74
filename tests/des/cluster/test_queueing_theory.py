"""The simulated cluster against closed forms from queueing theory."""

import math

import pytest
from pytest import approx

from tests.helpers import simulate


def make_exponential_workers(count, mean):
    return {"all": {"count": count, "compute": {"kind": "exponential", "mean": mean}}}


def compute_repairman_throughput(customer_count, think_time, service_time):
    """Return the throughput of the machine repairman queue, M/M/1//n."""
    normalizer = sum(
        math.perm(customer_count, queue_length) * (service_time / think_time) ** queue_length
        for queue_length in range(customer_count + 1)
    )
    return (1 - 1 / normalizer) / service_time


def test_update_rate_is_the_sum_of_worker_rates():
    workers = make_exponential_workers(3, [1, 2, 4])
    result = simulate(workers=workers, algorithm="asgd", stop={"time": 20_000})
    assert result.run["updates"] / 20_000 == approx(1.75, rel=0.02)


def test_mean_staleness_of_identical_workers_is_n_minus_one():
    workers = make_exponential_workers(8, 1)
    result = simulate(workers=workers, algorithm="asgd", stop={"updates": 20_000})
    assert result.events["staleness"].mean() == approx(7, rel=0.005)


def test_round_duration_is_the_mean_times_the_harmonic_number():
    workers = make_exponential_workers(6, 2)
    result = simulate(workers=workers, algorithm="sync", stop={"updates": 6000})
    assert result.run["ended_at"] / 6000 == approx(2 * 2.45, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("service_time", [0.05, 0.2, 0.5])
def test_server_queue_matches_the_machine_repairman_model(service_time):
    result = simulate(
        workers=make_exponential_workers(6, 1),
        server={"handling_time": {"kind": "exponential", "mean": service_time}},
        algorithm="asgd",
        stop={"updates": 30_000},
    )
    throughput = compute_repairman_throughput(6, 1, service_time)
    assert 30_000 / result.run["ended_at"] == approx(throughput, rel=0.02)
    assert result.workers["server_time"].sum() / 30_000 == approx(6 / throughput - 1, rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("server_link", ["ingress", "egress"])
def test_shared_link_matches_processor_sharing(server_link):
    """Processor sharing is insensitive: fixed sizes give the exponential queue's throughput."""
    result = simulate(
        workers=make_exponential_workers(6, 1),
        server={server_link: "5B/s", "message_size": 1},
        algorithm="asgd",
        stop={"updates": 20_000},
    )
    expected = compute_repairman_throughput(6, 1, 0.2)
    assert 20_000 / result.run["ended_at"] == approx(expected, rel=0.015)
