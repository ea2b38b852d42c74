"""Identification of the bottleneck from the workers' times."""

import pytest

import analysis
from tests.analysis.helpers import get_only_row
from tests.analysis.result_builders import make_results, make_run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "expected"),
    [  # The worker also computes for 10 s.
        ({"down_time": 5}, "compute"),
        ({"down_time": 9}, "down"),
        ({"down_time": 50, "idle_time": 20, "standby_time": 20}, "compute"),  # Spare capacity.
        ({"idle_time": 20, "retry_time": 11}, "links"),
        ({"network_time": 11, "region": "asia", "region_time": 5}, "links"),
        ({"network_time": 11, "region": "asia", "region_time": 6}, "link of asia"),
        ({"network_time": 11}, "links"),
        ({"idle_time": 20, "server_time": 11}, "server"),
        ({"idle_time": 20, "server_time": 9}, "barrier"),
        ({"idle_time": 5, "server_time": 50}, "compute"),  # The waits overlap with computing.
    ],
)
def test_bottleneck_is_the_dominant_activity(worker, expected):
    results = make_results([make_run(workers=[worker])])
    assert get_only_row(analysis.summary(results)).bottleneck == expected
