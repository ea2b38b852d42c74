"""Exports the jobs of one run in the Chrome trace event format, which Perfetto opens.

The server and each worker group are a trace process, and each worker is one or more threads.
"""

import heapq
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Literal, Unpack

import pandas as pd

from analysis.common import formatting
from analysis.errors import AnalysisError
from analysis.study import event_log
from analysis.study.multi_results import ResultsSource
from analysis.study.objective import AnalysisOptions
from analysis.study.study_view import StudyView
from workloads.common.type_aliases import Seconds

type _TraceEvent = dict[str, object]

_SERVER_PID = 1  # The groups' process ids follow, and then the thread ids.


def write_trace(
    results: ResultsSource,
    path: str | PathLike[str],
    *,
    seed: int | None = None,
    start: float = 0.0,
    end: float | None = None,
    max_jobs: int = 100_000,
    **options: Unpack[AnalysisOptions],
) -> str:
    """Write the jobs of the first selected run as a Chrome trace, to open in Perfetto.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        path: The JSON file to write.
        seed: The seed of the run. By default the first.
        start: The start of the time window, in simulated seconds. Every job that overlaps the
            window is included.
        end: The end of the time window. By default the end of the run.
        max_jobs: The maximum number of jobs. The earliest are kept.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        A line that describes the trace, such as `3 jobs of dude, seed 1`.

    Raises:
        AnalysisError: No run has `seed`, the run has no event log, the window or `max_jobs` is
            invalid, or an option does not fit the results.
        OSError: The file cannot be written.
    """
    if max_jobs < 1:
        raise AnalysisError(
            f"`max_jobs` must be at least 1, got {max_jobs}.", code="out_of_range", key="max_jobs"
        )
    study_view = StudyView(results, **options)
    run = event_log.select_run(study_view, seed)
    window_end = math.inf if end is None else end
    # One extra job is read, to detect truncation.
    jobs = event_log.read_jobs(study_view, run["timeline"], start, window_end, max_jobs + 1)
    is_truncated = len(jobs) > max_jobs
    jobs = jobs[:max_jobs]

    run_name = f"{study_view.format_setting_name(run['setting'])}, seed {run['seed']}"
    group_by_worker = event_log.get_workers(study_view, run["timeline"])["group"]
    events = [*_iter_server_events(jobs, run_name), *_iter_worker_events(jobs, group_by_worker)]
    Path(path).write_text(json.dumps({"traceEvents": events}, separators=(",", ":")), "utf-8")
    description = f"{formatting.format_count(len(jobs), 'job')} of {run_name}"
    return f"the first {description}" if is_truncated else description


def _to_microseconds(seconds: Seconds) -> float:
    """Convert to microseconds, rounded to the simulator's nanosecond resolution."""
    return round(seconds * 1e9) / 1e3


def _build_name_event(kind: Literal["process", "thread"], name: str, **ids: int) -> _TraceEvent:
    """Return the metadata event that names the process or thread with `ids`."""
    return {"ph": "M", "name": f"{kind}_name", "args": {"name": name}, **ids}


def _iter_server_events(jobs: pd.DataFrame, run_name: str) -> Iterator[_TraceEvent]:
    """Yield the server's process, with a counter for the model version."""
    yield _build_name_event("process", f"server: {run_name}", pid=_SERVER_PID)
    for job in jobs.dropna(subset="new_version").sort_values("new_version").itertuples():
        yield {
            "ph": "C",
            "name": "model",
            "pid": _SERVER_PID,
            "ts": _to_microseconds(job.ended_at),
            "args": {"version": int(job.new_version)},
        }


def _iter_worker_events(jobs: pd.DataFrame, group_by_worker: pd.Series) -> Iterator[_TraceEvent]:
    """Yield the groups' processes, the workers' threads, and a slice for each phase of a job."""
    pids = {group: pid for pid, group in enumerate(group_by_worker.unique(), _SERVER_PID + 1)}
    for group, pid in pids.items():
        yield _build_name_event("process", group, pid=pid)
    first_tid = _SERVER_PID + len(pids) + 1
    spans = event_log.split_job_phases(jobs)
    spans["track"] = _assign_tracks(spans)
    spans["pid"] = spans["worker"].map(group_by_worker).map(pids)
    spans["tid"] = spans.groupby(["worker", "track"]).ngroup() + first_tid
    for thread in spans.drop_duplicates("tid").itertuples():
        suffix = " (overlap)" if thread.track > 0 else ""
        name = f"worker {thread.worker}{suffix}"
        yield _build_name_event("thread", name, pid=thread.pid, tid=thread.tid)
    yield from _iter_slice_events(spans)


def _assign_tracks(spans: pd.DataFrame) -> list[int]:
    """Return the lowest free track of its worker for each of `spans`, which are sorted by start.

    This is greedy interval partitioning: a worker's jobs may overlap, but a thread's slices cannot.
    """
    tracks = []
    # For each worker, a min-heap of (end time, track) and a min-heap of free tracks.
    busy_by_worker: dict[int, list[tuple[float, int]]] = defaultdict(list)
    free_by_worker: dict[int, list[int]] = defaultdict(list)
    for worker, start, end in zip(spans["worker"], spans["start"], spans["end"], strict=True):
        busy = busy_by_worker[worker]
        free = free_by_worker[worker]
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        track = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (end, track))
        tracks.append(track)
    return tracks


def _iter_slice_events(spans: pd.DataFrame) -> Iterator[_TraceEvent]:
    for span in spans.itertuples():
        args = {"outcome": span.outcome, "model_version": int(span.model_version)}
        if pd.notna(span.staleness):
            args["staleness"] = int(span.staleness)
        yield {
            "ph": "X",
            "name": span.phase if span.outcome == "used" else f"{span.phase} ({span.outcome})",
            "pid": span.pid,
            "tid": span.tid,
            "ts": _to_microseconds(span.start),
            "dur": _to_microseconds(span.end - span.start),
            "args": args,
        }
