"""The versions of the software on which a run's results may depend."""

import hashlib
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from des.version import VERSION

_NON_SOURCE_DIRECTORIES = ("__pycache__", "scenarios")


def compute_code_version(root: Path) -> str:
    """Return the version of dude-des with a checksum of its source files under `root`.

    The version alone does not tell a release from the commits that follow it.
    """
    checksum = hashlib.sha256()
    for package in ("des", "workloads"):
        # Every command runs this, and `os.walk` is several times faster than `Path.glob`.
        for directory, directory_names, file_names in os.walk(root / package):
            # Editors leave files that are not modules, and only a wheel has des/scenarios.
            directory_names[:] = sorted(
                name
                for name in directory_names
                if name.isidentifier() and name not in _NON_SOURCE_DIRECTORIES
            )
            for name in sorted(file_names):
                if name.endswith(".py") and name.removesuffix(".py").isidentifier():
                    with open(os.path.join(directory, name), "rb") as file:
                        checksum.update(file.read().replace(b"\r\n", b"\n"))
    python_version = ".".join(platform.python_version_tuple()[:2])
    return f"{VERSION} (source {checksum.hexdigest()[:8]}, Python {python_version})"


# Computed on import, so that it describes the loaded code even if the files change later.
CODE_VERSION = compute_code_version(Path(__file__).parents[2])


def get_code_version() -> str:
    """Return `CODE_VERSION`. A Dask client calls this in other processes."""
    return CODE_VERSION


@cache
def get_core_versions() -> dict[str, str]:
    """Return the versions of dude-des, Python and the core libraries, by name."""
    versions = {"dude-des": VERSION, "python": platform.python_version()}
    for name in ("numpy", "simpy", "pyarrow", "llvmlite"):
        with suppress(metadata.PackageNotFoundError):  # runs also work without llvmlite
            versions[name] = metadata.version(name)
    return versions


def format_run_versions(*optional_libraries: str) -> str:
    """Return the `versions` column of a run. `optional_libraries` must have been imported."""
    optional_versions = {
        name: getattr(sys.modules[name], "__version__", "") for name in optional_libraries
    }
    versions = get_core_versions() | optional_versions
    return ", ".join(f"{name} {version}" for name, version in versions.items())
