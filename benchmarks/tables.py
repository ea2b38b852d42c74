"""The speed and peak memory of loading a CSV file as a workload's data."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness.formatting import (
    print_header,
    print_row,
)
from workloads.data import load_dataset
from workloads.data.sources import TableSource

# The kind of columns, and the file's size in MB.
_GENERATED_FILES = (
    ("6 digits", 20),
    ("6 digits", 200),
    ("17 digits", 200),
    ("pixels", 200),
    ("missing values and text", 200),
)


def _generate_chunk(kind: str, rng: np.random.Generator) -> pd.DataFrame:
    """Return a few megabytes of random rows, with features of `kind` and the label `y`."""
    if kind == "pixels":
        features = pd.DataFrame(rng.integers(256, size=(500, 784)))
    else:
        digit_count = 17 if kind == "17 digits" else 6
        features = pd.DataFrame(rng.normal(size=(10_000, 20)).round(digit_count))
    row_count = len(features)
    if kind == "missing values and text":
        cities = rng.choice(["Bern", "Pécs"], row_count)
        features = features.mask(features > 1.5).assign(city=cities)
    return features.add_prefix("x").assign(y=rng.choice(["no", "yes"], row_count))


def write_csv(path: Path, kind: str, megabytes: float) -> None:
    """Write a CSV file of at least `megabytes`, with features of `kind`."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            _generate_chunk(kind, rng).to_csv(file, index=False, header=file.tell() == 0)


def run_load_benchmark(path: Path) -> None:
    """Load `path` and print its row. The memory is valid only for a process's first call."""
    # Loading a tiny file first excludes lazy imports from the time and the memory.
    with tempfile.TemporaryDirectory() as directory:
        warmup_path = Path(directory, "tiny.csv")
        warmup_path.write_text("x,y\n1,no\n2,yes\n")
        load_dataset(TableSource(path=warmup_path, label="y"), task="classes")

    before = resource.getrusage(resource.RUSAGE_SELF)
    start_time = time.perf_counter()
    dataset = load_dataset(TableSource(path=path, label="y"), task="classes")
    seconds = time.perf_counter() - start_time
    after = resource.getrusage(resource.RUSAGE_SELF)

    assert dataset.test
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    file_megabytes = path.stat().st_size / 1e6
    array_megabytes = (dataset.train.x.nbytes + dataset.test.x.nbytes) / 1e6
    peak_megabytes = (after.ru_maxrss - before.ru_maxrss) * 1024 / 1e6
    values = (
        file_megabytes,
        seconds,
        cpu_seconds,
        file_megabytes / seconds,
        array_megabytes,
        peak_megabytes / array_megabytes,
    )
    print_row(path.stem, *(f"{value:.3g}" for value in values))


def run_generated_files_benchmark() -> None:
    """Generate each file, and load it in a new process."""
    print_header("columns", "MB", "seconds", "CPU seconds", "MB/s", "array, MB", "peak / array")
    for kind, megabytes in _GENERATED_FILES:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"{kind}.csv")
            write_csv(path, kind, megabytes)
            subprocess.run([sys.executable, "-m", "benchmarks.tables", path], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, help="CSV files with the label `y`; default: generated files"
    )
    paths = parser.parse_args().files
    if not paths:
        run_generated_files_benchmark()
    for path in paths:
        run_load_benchmark(path)


if __name__ == "__main__":
    main()
