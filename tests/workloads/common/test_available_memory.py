"""The available memory respects the limits of cgroups and Slurm."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest

from workloads.common import memory

GIB = 2**30
USABLE_FRACTION = 0.8


class ProcFiles(NamedTuple):
    """The contents of two files in /proc/self."""

    cgroup: str
    mountinfo: str


CGROUP_V2 = ProcFiles(
    "0::/slurm/job/step", "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"
)
CGROUP_V1 = ProcFiles(
    "5:cpu:/other\n4:memory:/slurm/job/step\n0::/",
    "30 20 0:26 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
    "31 20 0:27 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory",
)
DOCKER = ProcFiles(
    "4:memory:/docker/a", "31 20 0:27 /docker/a /sys/fs/cgroup/memory ro - cgroup x rw,memory"
)
# The files in /proc/self, those under /sys/fs/cgroup, and the free memory in GiB.
CGROUP_CASES = {
    "v2 limit of an ancestor": (
        CGROUP_V2,
        {
            "slurm/job/step/memory.max": "max",
            "slurm/job/memory.max": 8 * GIB,
            "slurm/job/memory.current": 5 * GIB,
            "slurm/job/memory.stat": f"anon 1\ninactive_file {GIB}\nactive_file {GIB}",
            "slurm/other/memory.max": GIB,
        },
        5,
    ),
    "v2 limit of the leaf": (
        CGROUP_V2,
        {"slurm/job/step/memory.high": 2 * GIB, "slurm/memory.max": 9 * GIB},
        2,
    ),
    "v1": (
        CGROUP_V1,
        {
            "memory/slurm/job/step/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/job/memory.limit_in_bytes": 4 * GIB,
            "memory/slurm/job/memory.usage_in_bytes": 2 * GIB,
            "memory/slurm/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
        },
        3,
    ),
    "container": (DOCKER, {"memory/memory.stat": f"hierarchical_memory_limit {6 * GIB}"}, 6),
    "no limit": (CGROUP_V2, {"slurm/memory.max": "max"}, 500),
}


@pytest.fixture
def fake_root(tmp_path, monkeypatch):
    """Return the root of a machine with 500 GiB free, on which this process uses 1 GiB."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=GIB, vms=GIB))
    monkeypatch.setattr("os.environ", {})
    return tmp_path


@pytest.mark.parametrize(
    ("proc_files", "cgroup_files", "free_gib"), CGROUP_CASES.values(), ids=CGROUP_CASES
)
def test_cgroup_limits_available_memory(fake_root, proc_files, cgroup_files, free_gib):
    files = {f"sys/fs/cgroup/{name}": content for name, content in cgroup_files.items()}
    files |= {"proc/self/cgroup": proc_files.cgroup, "proc/self/mountinfo": proc_files.mountinfo}
    for name, content in files.items():
        (fake_root / name).parent.mkdir(parents=True, exist_ok=True)
        (fake_root / name).write_text(f"{content}\n")
    expected = USABLE_FRACTION * free_gib * GIB
    assert memory.get_available_memory(fake_root) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("environment", "free_gib"),
    [
        ({"SLURM_MEM_PER_NODE": "4096"}, 3),
        ({"SLURM_MEM_PER_CPU": "2048", "SLURM_CPUS_ON_NODE": "4"}, 7),
        ({"SLURM_MEM_PER_NODE": "0"}, 500),
    ],
)
def test_slurm_limits_available_memory(fake_root, monkeypatch, environment, free_gib):
    monkeypatch.setattr("os.environ", environment)
    expected = USABLE_FRACTION * free_gib * GIB
    assert memory.get_available_memory(fake_root) == pytest.approx(expected)
