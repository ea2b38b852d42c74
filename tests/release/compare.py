"""Checks that this checkout simulates the same as an older one.

    python -m tests.release.compare OLD_CHECKOUT [--count 300] [--cache DIR] [--only NAME ...]

Both run the older one's bundled scenarios, shortened, and random ones. Run ids, events and workers
must be equal, and other numbers must agree to rounding. This checkout may have more columns.
Scenarios that the older one rejects, and those whose ids differ because of an entry in the table
of changed rules, are counted and not compared. Runs of plug-ins may have other ids, and are paired
by their settings.
"""

import argparse
import contextlib
import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from enum import StrEnum
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd

import des
from des.scenario.rule_revisions import get_changed_rules
from tests.release.bundled_scenarios import load_bundled_scenarios, write_substitute_data
from tests.release.random_scenarios import generate_scenario

DIRECTORY = Path(__file__).resolve().parent
SORT_COLUMNS = {
    "events": ["timeline", "sequence"],
    "workers": ["timeline", "worker"],
    "shards": ["timeline", "worker", "label"],
    "runs": ["run"],
    "metrics": ["run", "evaluated_at", "version"],
    "worker_metrics": ["run", "worker"],
}
INEXACT_COLUMNS = {"loss", "grad_norm_sq", "gap", "test_loss", "test_accuracy", "step_size"}
# These hold version numbers and messages, which may change between releases.
IGNORED_COLUMNS = {"versions", "stop_detail"}


class Verdict(StrEnum):
    EQUAL = "equal"
    EQUAL_WITH_NEW_IDS = "equal, with new ids for a plug-in"
    DIFFERENT = "different"
    REJECTED = "rejected by both"
    UNSUPPORTED = "rejected by the older checkout alone"
    RULE_CHANGED = "under a changed rule"


def get_tolerance(scenario):
    """Return the relative tolerance for the precision of the workload of `scenario`."""
    workload = scenario.get("workload", {})
    default_dtype = "float64" if workload.get("kind") == "quadratic" else "float32"
    return 1e-7 if workload.get("dtype", default_dtype) == "float64" else 2e-3


def compare_columns(old, new, rtol):
    """Return whether each row of two columns is equal. A null equals only a null."""
    if old.name not in INEXACT_COLUMNS:
        return ((old == new).fillna(False) | (old.isna() & new.isna())).to_numpy(bool)
    # Rounding may flip the prediction for a row whose scores nearly tie.
    atol = 5 * rtol if old.name == "test_accuracy" else rtol / 100
    expected, actual = (column.to_numpy(float, na_value=np.nan) for column in (old, new))
    return np.isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def describe_table_difference(name, old, new, rtol):
    """Return the first difference between two versions of the table `name`, or None."""
    if missing_columns := [column for column in old if column not in new]:
        return f"{name} lacks the columns {missing_columns}"
    columns = [column for column in old if column not in IGNORED_COLUMNS]
    old, new = (
        table[columns].sort_values(SORT_COLUMNS[name], ignore_index=True) for table in (old, new)
    )
    row_count = min(len(old), len(new))
    is_equal = pd.DataFrame(
        {key: compare_columns(old[key][:row_count], new[key][:row_count], rtol) for key in columns}
    )
    row = next(iter(np.flatnonzero(~is_equal.all(axis=1))), row_count)
    if row == len(old) == len(new):
        return None
    cause = list(is_equal.columns[~is_equal.loc[row]]) if row < row_count else "one table ends"
    context = pd.concat({"old": old.loc[row - 2 : row + 1], "new": new.loc[row - 2 : row + 1]})
    return (
        f"{name} ({len(old)} rows, now {len(new)}) first differs in row {row}: {cause}\n"
        + context.to_string(float_format="{:.12g}".format)
    )


def has_changed_rules(scenario, input_directory):
    with contextlib.chdir(input_directory):
        return any(get_changed_rules(point.config) for point in des.Scenario(scenario).sweep_points)


def replace_ids(tables, old_runs):
    """Return `tables` with the ids of the runs in `old_runs` that have the same settings."""
    settings = list(old_runs.loc[:, :"step_size"].columns.drop(["run", "timeline"]))
    new_runs, old_runs = (runs.sort_values(settings) for runs in (tables["runs"], old_runs))
    old_ids = {
        column: dict(zip(new_runs[column], old_runs[column], strict=False))
        for column in ("run", "timeline")
    }
    return {
        name: table.assign(**{key: table[key].map(old_ids[key]) for key in old_ids if key in table})
        for name, table in tables.items()
    }


def compare_outputs(scenario, old, new, input_directory):
    """Return the verdict on two outputs of run_checkout.py, and the first difference or None."""
    if old is None:
        return Verdict.REJECTED if new is None else Verdict.UNSUPPORTED, None
    if new is None:
        return Verdict.DIFFERENT, "this checkout rejects the scenario"
    for label, output in (("old", old), ("new", new)):
        if isinstance(output, str):
            return Verdict.DIFFERENT, f"the {label} checkout raised an error:\n{output}"
        if errors := list(output["runs"].query("stop_reason == 'failed'")["stop_detail"]):
            return Verdict.DIFFERENT, f"a run of the {label} checkout failed: {errors[0]}"
    return compare_tables(scenario, old, new, input_directory)


def compare_tables(scenario, old, new, input_directory):
    """Do as `compare_outputs`, for two outputs in which no run failed."""
    old_ids, new_ids = (sorted(output["runs"]["run"]) for output in (old, new))
    if old_ids != new_ids and ".py:" in json.dumps(scenario):
        new = replace_ids(new, old["runs"])
    elif old_ids != new_ids:
        if has_changed_rules(scenario, input_directory):
            return Verdict.RULE_CHANGED, None
        return Verdict.DIFFERENT, f"the run ids were {old_ids[:4]} and are {new_ids[:4]}"
    rtol = get_tolerance(scenario)
    for name in SORT_COLUMNS:
        if difference := describe_table_difference(name, old[name], new[name], rtol):
            return Verdict.DIFFERENT, difference
    return Verdict.EQUAL if old_ids == new_ids else Verdict.EQUAL_WITH_NEW_IDS, None


def prepare_inputs(directory, old_checkout):
    shutil.copytree(DIRECTORY / "inputs", directory, ignore=shutil.ignore_patterns("__pycache__"))
    for path in old_checkout.glob("scenarios/*.py"):
        shutil.copy(path, directory)
    shutil.copytree(DIRECTORY.parents[1] / "scenarios/texts", directory / "texts")
    write_substitute_data(directory)


def compute_cache_salt(old_checkout, input_directory):
    """Return a hash of everything but the scenario that the older checkout's outputs depend on."""
    source_paths = [
        path for package in ("des", "workloads") for path in (old_checkout / package).rglob("*.py")
    ]
    input_paths = [path for path in input_directory.rglob("*") if path.is_file()]
    paths = [DIRECTORY / "run_checkout.py", *sorted(source_paths), *sorted(input_paths)]
    versions = [metadata.version(name) for name in ("numpy", "pandas")]
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths)) + str(versions).encode()).digest()


def run_checkout(checkout, scenarios, input_directory, output_directory, salt=b""):
    """Run the `scenarios` that `output_directory` lacks, and return each one's output path."""
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = {}
    for name, scenario in scenarios.items():
        key = hashlib.sha256(salt + json.dumps(scenario).encode()).hexdigest()[:20]
        paths[name] = output_directory / f"{key}.pkl"
    missing = {str(path): scenarios[name] for name, path in paths.items() if not path.exists()}
    print(f"{checkout}: running {len(missing)} of {len(paths)} scenarios", flush=True)
    request_path = input_directory.parent / "request.json"
    request_path.write_text(json.dumps(missing))
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": str(checkout)}
    command = [sys.executable, "-B", "-P", DIRECTORY / "run_checkout.py", checkout, request_path]
    subprocess.run(command, cwd=input_directory, env=environment, check=True)
    return paths


def compare_checkouts(old_checkout, scenarios, scratch_directory, cache_directory):
    """Print each scenario that differs, and return the scenarios' names by verdict."""
    inputs = scratch_directory / "inputs"
    prepare_inputs(inputs, old_checkout)
    salt = compute_cache_salt(old_checkout, inputs)
    old_directory = cache_directory or scratch_directory / "old"
    old_paths = run_checkout(old_checkout, scenarios, inputs, old_directory, salt)
    new_paths = run_checkout(DIRECTORY.parents[1], scenarios, inputs, scratch_directory / "new")
    names_by_verdict = defaultdict(list)
    for name, scenario in scenarios.items():
        old, new = (pickle.loads(paths[name].read_bytes()) for paths in (old_paths, new_paths))
        verdict, difference = compare_outputs(scenario, old, new, inputs)
        names_by_verdict[verdict].append(name)
        if difference:
            print(f"\n== {name}: {json.dumps(scenario)}\n{difference}")
    return names_by_verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("old", type=Path, help="the older checkout")
    parser.add_argument("--count", type=int, default=300, help="the number of random scenarios")
    parser.add_argument("--cache", type=Path, help="a directory for the older one's results")
    parser.add_argument("--only", nargs="+", help="indices of random scenarios, or bundled names")
    options = parser.parse_args()
    old_checkout = options.old.resolve()
    bundled = load_bundled_scenarios(old_checkout)
    names = options.only or [*bundled, *map(str, range(options.count))]
    if unknown := [name for name in names if name not in bundled and not name.isdecimal()]:
        parser.error(f"{old_checkout} has no bundled scenario {unknown[0]}")
    scenarios = {name: bundled.get(name) or generate_scenario(int(name)) for name in names}
    with tempfile.TemporaryDirectory() as scratch_directory:
        names_by_verdict = compare_checkouts(
            old_checkout,
            scenarios,
            Path(scratch_directory),
            options.cache and options.cache.resolve(),
        )
    print(f"\n{len(names_by_verdict.pop(Verdict.EQUAL, []))} {Verdict.EQUAL}")
    for verdict, verdict_names in names_by_verdict.items():
        print(f"{len(verdict_names)} {verdict}:", *verdict_names)
    return 1 if Verdict.DIFFERENT in names_by_verdict else 0


if __name__ == "__main__":
    sys.exit(main())
