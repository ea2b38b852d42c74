"""Scenarios, plug-ins and helpers that the tests of studies and result directories share."""

import asyncio
import time
from contextlib import aclosing, suppress
from pathlib import Path

import psutil

import des
from tests.helpers import RANDOM_WORKERS

# Six runs in four timelines, with rows in every table.
DIGITS_STUDY = {
    "replicates": 2,
    "workers": RANDOM_WORKERS,
    "workload": {
        "kind": "softmax",
        "data": "digits",
        "gap": False,
        "partition": {"kind": "dirichlet", "alpha": 1},
    },
    "step_size": [0.01, 0.1],
    "stop": {"time": 30},
    "evaluate": {"points": 3},
    "vary": {"algorithm": ["dude", {"kind": "fedbuff", "buffer": 5, "step_size": 0.5}]},
}
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "results" / "format-1"


def read_files(directory):
    """Return the contents of all files under `directory`, by their relative paths."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def read_checkpoints(directory):
    """Return the name and modification time of each checkpoint in a result directory."""
    checkpoints = set()
    for path in Path(directory).glob("state/*.npz"):
        with suppress(FileNotFoundError):
            checkpoints.add((path.name, path.stat().st_mtime_ns))
    return checkpoints


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.01)


def has_exited(process):
    """Return whether the `psutil.Process` has exited."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_until(should_stop, scenario, out, **options):
    """Run `scenario`, and interrupt it at the first `Progress` that satisfies `should_stop`."""

    async def drain_until_stop():
        async with aclosing(des.stream(scenario, out, **options)) as progress_stream:
            async for progress in progress_stream:
                if should_stop(progress):
                    return

    asyncio.run(drain_until_stop())
