"""Builds small results from explicit values, without running the simulator."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import des
from des.results import layout
from des.results.commit_log import CommitLog

NAN = np.nan
INF = np.inf
TARGET = {"loss": 0.5}
# Names that are markup in HTML, mathtext, a spreadsheet, Rich, Markdown or a Matplotlib legend.
MARKUP_NAMES = ["<b>x", "$a_b$", "=1+1", "[red]", "a|b", "_x"]

# Columns of both the `runs` table and the `metrics` table.
_METRIC_DEFAULTS = dict.fromkeys(
    ["grad_norm_sq", "gap", "test_loss", "test_accuracy", "tau_max", "rho_max"], NAN
)
_RUN_DEFAULTS = _METRIC_DEFAULTS | {
    "step_size": 0.1,
    "theory_step": False,
    "stop_reason": "time",
    "stop_detail": None,
    "updates": 100,
    "gradients": 100,
    "local_training": "1 step of sgd",
    "remarks": None,
    "cost": 0.0,
    "bytes": NAN,
    "asked": True,
    "searched": False,
    "untuned_rate": False,
    "search_limit": None,
}
_WORKER_DEFAULTS = {
    "group": "all",
    "region": None,
    "slowdown": 1.0,
    "samples": NAN,
    "jobs": 10,
    "used_jobs": 10,
    "mean_staleness": 1.0,
    "max_staleness": 1,
    "compute_time": 10.0,
    "network_time": 0.0,
    "idle_time": 0.0,
    "down_time": 0.0,
    "wasted_time": 0.0,
    "server_time": 0.0,
    "region_time": 0.0,
    "retry_time": 0.0,
    "standby_time": 0.0,
    "bytes_up": 0.0,
    "bytes_down": 0.0,
    "cost": 0.0,
}
_JOB_TIME_COLUMNS = [
    "sent_at",
    "delivered_at",
    "compute_started_at",
    "compute_ended_at",
    "arrived_at",
    "handled_at",
    "ended_at",
]
_EVENT_DTYPES = {
    "timeline": "str",
    "sequence": "int64",
    "worker": "int64",
    **dict.fromkeys(_JOB_TIME_COLUMNS, "float64"),
    "model_version": "int64",
    "staleness": "Int64",
    "outcome": "str",
    "new_version": "Int64",
}
_TABLE_COLUMNS = {
    "metrics": ["run", "evaluated_at", "version", "gradients", "cost", "loss", *_METRIC_DEFAULTS],
    "workers": ["timeline", "worker", *_WORKER_DEFAULTS],
    "worker_metrics": ["run", "worker", "site", "loss", "test_accuracy"],
    "shards": ["timeline", "worker", "label", "samples"],
    "events": list(_EVENT_DTYPES),
}


def make_run(algorithm="dude", seed=1, *, curve=None, drop_time=100, loss=0.5, **columns):
    """Return a run with the losses `curve`, by time.

    By default it is evaluated every second for 100 s, and drops from 1 to `loss` at `drop_time`.
    `columns` may include its `workers`, `jobs` and `shards`, as lists of rows.
    """
    if curve is None:
        times = np.arange(0.0, 101.0)
        curve = dict(zip(times, np.where(times < drop_time, 1.0, loss), strict=True))
    ended_at = max(curve, default=NAN)
    run = _RUN_DEFAULTS | {"algorithm": algorithm, "seed": seed, "curve": curve}
    run |= {"ended_at": ended_at, "loss": curve.get(ended_at, NAN)}
    if run["loss"] == INF:
        run["stop_reason"] = "diverged"
    return run | columns


def make_failed_run(algorithm="dude", seed=1):
    columns = {"updates": NAN, "gradients": NAN, "stop_detail": "injected error"}
    return make_run(algorithm, seed, curve={}, stop_reason="failed", **columns)


def make_seed_runs(algorithm, **options):
    """Return `make_run` for the seeds 1, 2, ... An option that is a list has a value per seed."""
    per_seed = {name: values for name, values in options.items() if isinstance(values, list)}
    return [
        make_run(algorithm, seed, **options | dict(zip(per_seed, values, strict=True)))
        for seed, values in enumerate(zip(*per_seed.values(), strict=True), start=1)
    ]


def make_grid_runs(algorithm, losses_by_step_size, **options):
    """Return runs for each step size, given the final loss of each of its seeds."""
    return [
        run
        for step_size, losses in losses_by_step_size.items()
        for run in make_seed_runs(algorithm, loss=losses, step_size=step_size, **options)
    ]


def add_diverging_neighbors(runs):
    """Add a smaller and a larger step size that diverge, so that `runs` count as tuned."""
    divergence = {"curve": {0: 1.0, 1: INF}, "loss": INF, "ended_at": 1, "stop_reason": "diverged"}
    neighbors = [run if run["stop_reason"] == "failed" else run | divergence for run in runs]
    return runs + [
        run | {"step_size": run["step_size"] * factor} for run in neighbors for factor in (0.5, 2)
    ]


def make_job(worker, *times, outcome="used", staleness=0, **columns):
    """Return an event with `times` from `sent_at` on. By default it ends at the last of them."""
    job = {"worker": worker, "model_version": 0, "staleness": staleness, "outcome": outcome}
    job |= dict(zip(_JOB_TIME_COLUMNS, times, strict=False))
    return job | {"ended_at": times[-1]} | columns


class FakeResults(des.Results):
    """Results in memory. Only the events are written to `path`, and only if that is given."""

    def __init__(self, runs, path, varied, is_complete, scenario):
        self.path = path or Path("nonexistent")
        self.own_metrics = []
        self.tuned = []
        self.manifest = {"complete": is_complete, "varied": ["algorithm", *varied], "versions": {}}
        self.settings = {"workload": {}, "target": None, "tune": "loss"} | scenario
        self.scenario_text = "seed: 1\n"

        table = pd.DataFrame(runs).assign(run=[f"r{index}" for index in range(len(runs))])
        timeline_indices = table.groupby(["algorithm", "seed", *varied], sort=False).ngroup()
        table["timeline"] = "t" + timeline_indices.astype(str)
        self.runs = table.drop(columns=["curve", "workers", "jobs", "shards"], errors="ignore")
        tables = _build_tables(runs, table["run"], table["timeline"])
        self.metrics = tables["metrics"]
        self.workers = tables["workers"]
        self.worker_metrics = tables["worker_metrics"]
        self.shards = tables["shards"]
        if path is not None:
            _write_events(tables["events"].astype(_EVENT_DTYPES), path)

    def pieces(self, name, columns):
        """Yield two interleaved chunks, so that callers must combine them."""
        table = getattr(self, name)[columns]
        yield table[::2]
        yield table[1::2]


def make_results(runs, path=None, *, varied=(), is_complete=True, **scenario):
    """Return results whose `runs` vary the keys `varied`. `scenario` sets top-level keys."""
    return FakeResults(runs, path, varied, is_complete, scenario)


def make_overlapping_results(path):
    """Return a run in which worker 0 computes during its upload, and worker 1 crashes."""
    jobs = [
        make_job(0, 0.0, 1.0, 1.0, 3.0, 5.0, 6.0, new_version=1),
        make_job(0, 3.0, 3.0, 3.0, 7.0, 7.0, 7.0, outcome="discarded", staleness=1),
        make_job(1, 0.5, 1.0, 1.0, ended_at=2.0, outcome="lost", staleness=None),
    ]
    return make_results([make_run(workers=[{}, {"group": "<b>x"}], jobs=jobs)], path)


def make_markup_results(path):
    """Return results with markup in the names of algorithms, groups, labels and the case."""
    tables = {
        "workers": [{"group": name} for name in MARKUP_NAMES],
        "jobs": [make_job(worker, 0, 1, 1, 2, 3, 4) for worker in range(len(MARKUP_NAMES))],
        "shards": [{"worker": 0, "label": name, "samples": 1} for name in MARKUP_NAMES],
    }
    runs = [
        make_run(name, drop_time=10 + index, region="$c$<i>", **tables)
        for index, name in enumerate(MARKUP_NAMES)
    ]
    results = make_results(runs, path, varied=["region"], target=TARGET)
    results.scenario_text = "name: </pre><script>alert(1)</script>"
    return results


def _build_tables(runs, run_ids, timeline_ids):
    """Return the tables in `_TABLE_COLUMNS`. A timeline's rows come from its first run."""
    rows = {name: [] for name in _TABLE_COLUMNS}
    seen_timelines = set()
    for run, run_id, timeline_id in zip(runs, run_ids, timeline_ids, strict=True):
        if run["stop_reason"] == "failed":
            continue
        rows["metrics"] += [_make_evaluation(run, time) | {"run": run_id} for time in run["curve"]]
        workers = [
            _WORKER_DEFAULTS | {"worker": index} | worker
            for index, worker in enumerate(run.get("workers", [{}]))
        ]
        defaults = {"run": run_id, "site": None, "loss": NAN, "test_accuracy": NAN}
        rows["worker_metrics"] += [defaults | worker for worker in workers]
        if timeline_id in seen_timelines:
            continue
        seen_timelines.add(timeline_id)
        timeline = {"timeline": timeline_id}
        rows["workers"] += [timeline | worker for worker in workers]
        rows["shards"] += [timeline | shard for shard in run.get("shards", [])]
        rows["events"] += [
            timeline | {"sequence": index} | job for index, job in enumerate(run.get("jobs", []))
        ]
    return {name: pd.DataFrame(rows[name], columns=_TABLE_COLUMNS[name]) for name in rows}


def _make_evaluation(run, time):
    """Return a row of `metrics`. The run makes one update, of two gradients, per second."""
    return {
        "evaluated_at": float(time),
        "version": int(time),
        "gradients": int(2 * time),
        "cost": run["cost"] * time / run["ended_at"] if time else 0.0,
        "loss": run["curve"][time],
        **{name: run[name] for name in _METRIC_DEFAULTS},
    }


def _write_events(events, directory):
    """Commit an empty part and two interleaved ones, so that readers cannot rely on row order."""
    log = CommitLog()
    for table_name in ("events", "runs"):
        (directory / table_name).mkdir(parents=True)
    for index, part in enumerate([events[:0], events[::2], events[1::2]]):
        part.to_parquet(directory / f"events/{index}.parquet", index=False)
        log.parts.add(f"events/{index}.parquet")
    pq.write_table(
        pa.table({"run": [""]}, metadata=log.to_metadata()), directory / layout.RUNS_FILE
    )
