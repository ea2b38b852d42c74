"""The Chrome trace export."""

import json
import re

import analysis
from tests.analysis.result_builders import make_overlapping_results


def write_and_read_trace(results, **options):
    """Return the description and the events of the trace of `results`."""
    path = results.path / "trace.json"
    description = analysis.write_trace(results, path, **options)
    return description, json.loads(path.read_text())["traceEvents"]


def test_overlapping_slices_get_separate_threads(tmp_path):
    _, events = write_and_read_trace(make_overlapping_results(tmp_path))
    thread_names = {
        event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"
    }
    slices = {name: [] for name in thread_names.values()}
    for event in events:
        if event["ph"] == "X":
            thread_name = thread_names[event["tid"]]
            slices[thread_name].append((event["name"], event["ts"] / 1e6, event["dur"] / 1e6))
    assert slices == {
        "worker 0": [("download", 0, 1), ("compute", 1, 2), ("compute (discarded)", 3, 4)],
        "worker 0 (overlap)": [("upload", 3, 2), ("server", 5, 1)],
        "worker 1": [("download (lost)", 0.5, 0.5), ("compute (lost)", 1, 1)],
    }
    counters = [(event["ts"], event["args"]) for event in events if event["ph"] == "C"]
    assert counters == [(6e6, {"version": 1})]
    assert {"name": "<b>x"} in [event["args"] for event in events]


def test_description_counts_the_jobs_and_shows_truncation(tmp_path):
    results = make_overlapping_results(tmp_path)
    assert re.match("3 jobs .*dude, seed 1", write_and_read_trace(results, max_jobs=3)[0])
    assert re.match("1 job .*dude, seed 1", write_and_read_trace(results, start=6.5)[0])
    description, events = write_and_read_trace(results, max_jobs=2)
    assert re.match(".+ 2 jobs", description)  # Only a truncated trace has a prefix.
    assert "discarded" not in str(events)
