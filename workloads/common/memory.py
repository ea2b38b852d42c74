"""The memory available to this process under the machine's, Slurm's, cgroups' and rlimit's caps."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from workloads.common.errors import InputError

USABLE_FRACTION = 0.8  # leaves a margin, because memory estimates are approximate
_BYTES_PER_MIB = 2**20


class _CgroupLayout(NamedTuple):
    """The file names of one cgroup version's memory controller."""

    limit_files: tuple[str, ...]
    usage_file: str
    stat_prefix: str  # of the keys in memory.stat that include descendant cgroups


# Keyed by file system type, as in /proc/self/mountinfo.
_CGROUP_LAYOUTS = {
    "cgroup2": _CgroupLayout(("memory.max", "memory.high"), "memory.current", ""),
    "cgroup": _CgroupLayout(("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def get_available_memory(root: Path = Path("/")) -> float:
    """Return the bytes that this process may still allocate. `root` contains /proc and /sys."""
    process = psutil.Process()
    usage = process.memory_info()
    free_bytes = [psutil.virtual_memory().available, _get_slurm_limit(os.environ) - usage.rss]
    with suppress(OSError, ValueError):  # only Linux has cgroups
        free_bytes += [
            _read_cgroup_free_bytes(directory, layout) for directory, layout in _iter_cgroups(root)
        ]
    if hasattr(psutil, "RLIMIT_AS"):
        soft_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if soft_limit != psutil.RLIM_INFINITY:
            free_bytes.append(soft_limit - usage.vms)
    return USABLE_FRACTION * max(float(min(free_bytes)), 0)


def require_memory(required_bytes: float, free_bytes: float, subject: str, advice: str) -> None:
    """Raise an `InputError` about `subject`, ending in `advice`, if it exceeds `free_bytes`."""
    if required_bytes > free_bytes:
        raise InputError(
            f"{subject} needs about {required_bytes / 1e9:.1f} GB of memory, and "
            f"{free_bytes / 1e9:.1f} GB is free; {advice}",
            code="out_of_memory",
        )


def _get_slurm_limit(environment: Mapping[str, str]) -> float:
    """Return the Slurm job's memory limit in bytes, which Slurm may enforce without a cgroup."""

    def get_integer(name: str) -> int:
        text = environment.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    cpu_count = get_integer("CPUS_ON_NODE") or get_integer("CPUS_PER_TASK") or 1
    limit_mib = get_integer("MEM_PER_NODE") or get_integer("MEM_PER_CPU") * cpu_count
    return limit_mib * _BYTES_PER_MIB if limit_mib else math.inf  # 0 means the entire node


def _read_cgroup_paths(root: Path) -> dict[str, Path]:
    """Return this process's memory cgroup in each hierarchy, keyed by file system type."""
    paths = {}
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = Path(path)
        elif "memory" in controllers.split(","):
            paths["cgroup"] = Path(path)
    return paths


def _iter_cgroups(root: Path) -> Iterator[tuple[Path, _CgroupLayout]]:
    """Yield the directory and layout of this process's memory cgroup and of its ancestors."""
    cgroup_paths = _read_cgroup_paths(root)
    for line in (root / "proc/self/mountinfo").read_text().splitlines():
        mount_fields, _, file_system_fields = line.partition(" - ")
        mount_root, mount_point = mount_fields.split()[3:5]
        file_system, *_, options = file_system_fields.split()
        has_memory_controller = file_system == "cgroup2" or "memory" in options.split(",")
        if file_system not in cgroup_paths or not has_memory_controller:
            continue
        # A container may mount only its subtree of the hierarchy.
        path = cgroup_paths[file_system]
        relative_path = path.relative_to(mount_root) if path.is_relative_to(mount_root) else Path()
        for ancestor in (relative_path, *relative_path.parents):
            yield root / mount_point.lstrip("/") / ancestor, _CGROUP_LAYOUTS[file_system]


def _read_cgroup_free_bytes(directory: Path, layout: _CgroupLayout) -> float:
    """Return the cgroup's limit minus its usage, not counting the reclaimable page cache."""
    tokens = _read_tokens(directory / "memory.stat")
    stats = dict(zip(tokens[::2], map(int, tokens[1::2]), strict=False))
    limits = [stats.get("hierarchical_memory_limit", math.inf)]
    for name in layout.limit_files:
        limits += [int(token) for token in _read_tokens(directory / name) if token.isdecimal()]
    usage = sum(map(int, _read_tokens(directory / layout.usage_file)))
    page_cache = sum(
        stats.get(layout.stat_prefix + key, 0) for key in ("active_file", "inactive_file")
    )
    return min(limits) - max(usage - page_cache, 0)


def _read_tokens(path: Path) -> list[str]:
    """Return the whitespace-separated tokens in `path`, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []
