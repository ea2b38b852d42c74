"""Runs scenarios with the `des` on the import path, through its public interface alone.

Arguments: the checkout that `des` must come from, and a JSON file of {output path: scenario}.
Each output is a pickle of the result tables, of None if the scenario was rejected, or of the
traceback of any other error.
"""

import json
import pickle
import sys
import tempfile
import traceback
from pathlib import Path

import des

TABLES = ("runs", "events", "workers", "shards", "metrics", "worker_metrics")


def run_scenario(scenario):
    try:
        with tempfile.TemporaryDirectory() as directory:
            results = des.run(scenario, Path(directory, "out"), backend="numpy", jobs=1)
            return {name: getattr(results, name) for name in TABLES}
    except des.InputError:
        return None
    except Exception:
        return traceback.format_exc(limit=-4)


def main(checkout, request_path):
    if not Path(des.__file__).resolve().is_relative_to(checkout):
        sys.exit(f"des was imported from {des.__file__}, not from {checkout}")
    for output_path, scenario in json.loads(Path(request_path).read_text()).items():
        # The write is atomic, so that an interruption cannot corrupt the cache.
        temporary_path = Path(output_path).with_suffix(".partial")
        temporary_path.write_bytes(pickle.dumps(run_scenario(scenario)))
        temporary_path.replace(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
