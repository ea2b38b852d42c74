"""The CPUs that a batch system grants."""

import pytest

from des.study.resources import allocation


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 8),
        ({"SLURM_CPUS_PER_TASK": "1", "SLURM_CPUS_ON_NODE": "4"}, 1),
        ({"SLURM_CPUS_ON_NODE": "4"}, 4),
        ({"NSLOTS": "3"}, 3),
        ({"LSB_DJOB_NUMPROC": "64"}, 8),
        ({"SLURM_CPUS_PER_TASK": "", "NCPUS": "0", "NSLOTS": "all"}, 8),
    ],
)
def test_cpu_count_is_within_the_grant(monkeypatch, environment, expected):
    monkeypatch.setattr("loky.cpu_count", lambda: 8)
    monkeypatch.setattr("os.environ", environment)
    assert allocation.get_cpu_count() == expected
