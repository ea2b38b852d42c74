"""The latency and bandwidth of a worker's link."""

import pytest
from pytest import approx

import des
from des.scenario import yaml_io
from des.scenario.run_id import build_identity
from tests.helpers import build_config, make_constant_workers, simulate


@pytest.mark.parametrize(
    ("message_size", "transfer_seconds"), [("1MB", 8), ("2MB", 16), ("1MiB", 8.388608)]
)
def test_upload_takes_latency_plus_size_over_bandwidth(message_size, transfer_seconds):
    workers = make_constant_workers(1, uplink={"latency": "250ms", "bandwidth": "1Mbit/s"})
    result = simulate(workers=workers, server={"message_size": message_size}, stop={"updates": 1})
    job = result.events.iloc[0]
    assert job.delivered_at == 0
    assert job.arrived_at == approx(1.25 + transfer_seconds, abs=1e-12)


def simulate_upload_times(bandwidth, worker_count):
    """Return the seconds that each worker needs to upload 1 MB.

    Also assert that they are the same in each job, and that `bandwidth` survives a YAML round trip.
    """
    group = {"count": worker_count, "compute": 1, "uplink": {"bandwidth": bandwidth}}
    scenario = {
        "workers": {"phones": group},
        "server": {"message_size": "1MB"},
        "algorithm": "sync",
        "stop": {"updates": 2},
    }
    reloaded = yaml_io.parse_yaml(des.Scenario(scenario).to_yaml(), "reloaded")[0]
    assert build_identity(build_config(reloaded)) == build_identity(build_config(scenario))
    events = simulate(**scenario).events
    upload_times = (events["arrived_at"] - events["compute_ended_at"]).groupby(events["worker"])
    assert list(upload_times.min()) == approx(list(upload_times.max()))
    return upload_times.min()


def test_bandwidth_is_sampled_from_a_trace(working_directory):
    (working_directory / "speeds.csv").write_text("phone,mbit\na,8\nb,80\n")
    trace = {"kind": "trace", "path": "speeds.csv", "column": "mbit", "unit": "Mbit/s"}
    assert list(simulate_upload_times(trace | {"worker": "phone"}, 2)) == approx([1, 0.1])
    assert sorted(set(simulate_upload_times(trace, 30).round(6))) == [0.1, 1]


def test_bandwidth_is_sampled_from_a_distribution():
    distribution = {"kind": "uniform", "low": "8Mbit/s", "high": "3MB/s"}
    rates = 1 / simulate_upload_times(distribution, 400)  # in MB/s
    assert (rates.min(), rates.mean(), rates.max()) == approx((1, 2, 3), abs=0.08)
