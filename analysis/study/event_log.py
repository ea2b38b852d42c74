"""Queries on the `events` table. It may be larger than memory, so it is scanned in batches."""

from collections.abc import Iterable, Iterator

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from analysis.errors import AnalysisError
from analysis.study.multi_results import iter_source_ids
from analysis.study.study_view import StudyView
from des import Results
from des.results import schemas
from des.results.commit_log import open_committed_table
from workloads.common.type_aliases import Seconds

# The columns that hold the start and the end time of each phase of a job.
JOB_PHASES = {
    "download": ("sent_at", "delivered_at"),
    "compute": ("compute_started_at", "compute_ended_at"),
    "upload": ("compute_ended_at", "arrived_at"),
    "server": ("arrived_at", "handled_at"),
}


def _open_dataset(source: Results) -> ds.Dataset:
    return open_committed_table(source.path, "events")


def _iter_batches(
    study_view: StudyView,
    timelines: Iterable[str],
    row_filter: ds.Expression,
    columns: list[str] | None,
) -> Iterator[pa.Table]:
    """Yield the events of `timelines` that match `row_filter`, with merged timeline ids."""
    for source, id_map in iter_source_ids(study_view.results, "timeline", timelines):
        source_ids = pa.array(id_map.keys(), pa.string())
        merged_ids = pa.array(id_map.values(), pa.string())
        batches = _open_dataset(source).to_batches(
            columns,
            row_filter & ds.field("timeline").isin(source_ids),
            batch_readahead=2,
            fragment_readahead=1,
        )
        for batch in batches:
            if not batch.num_rows:
                continue
            table = pa.Table.from_batches([batch])
            field = table.field("timeline")
            ids = merged_ids.take(pc.index_in(table["timeline"], source_ids)).cast(field.type)
            yield table.set_column(table.column_names.index("timeline"), field, ids)


def _find_timelines_without_events(study_view: StudyView, timelines: Iterable[str]) -> set[str]:
    """Return those of `timelines` that ran with `events: false`.

    Result format 1 has no `has_events` column: there, only an empty table reveals it.
    """
    unlogged: set[str] = set()
    for source, id_map in iter_source_ids(study_view.results, "timeline", timelines):
        runs = source.runs
        if not _open_dataset(source).head(1, columns=["sequence"], fragment_readahead=1):
            unlogged.update(id_map.values())
        elif "has_events" in runs:
            source_ids = runs.loc[runs["has_events"].isin([False]), "timeline"]
            unlogged.update(id_map[source_id] for source_id in source_ids if source_id in id_map)
    return unlogged


def has_events(study_view: StudyView) -> bool:
    """Return whether the best runs of all selected settings logged their events."""
    return not _find_timelines_without_events(study_view, study_view.selected_best_runs["timeline"])


def require_events(study_view: StudyView, timelines: Iterable[str] | None = None) -> None:
    """Raise `AnalysisError` unless `timelines`, by default all selected ones, logged events."""
    if timelines is None:
        timelines = study_view.selected_best_runs["timeline"]
    unlogged = _find_timelines_without_events(study_view, timelines)
    if not unlogged:
        return
    runs = study_view.best_runs
    scope = ""
    if set(runs["timeline"]) - _find_timelines_without_events(study_view, runs["timeline"]):
        # Other runs do have events, so name one that does not.
        run = runs[runs["timeline"].isin(unlogged)].iloc[0]
        scope = f" for seed {run['seed']} of {study_view.get_algorithm(run['setting'])}"
    raise AnalysisError(
        f"The results have no events{scope}: run the scenario with `events: true`.",
        code="no_events",
    )


def count_staleness(study_view: StudyView) -> pd.Series:
    """Return the number of used jobs over all seeds, indexed by selected setting and staleness.

    A setting is omitted if any of its seeds has no events, so that all columns of a table row
    describe the same seeds.
    """
    runs = study_view.selected_best_runs.drop_duplicates("timeline")
    unlogged = _find_timelines_without_events(study_view, runs["timeline"])
    incomplete_settings = runs.loc[runs["timeline"].isin(unlogged), "setting"]
    runs = runs[~runs["setting"].isin(incomplete_settings)]

    timelines = pa.array(list(runs["timeline"]), pa.string())
    setting_ids = pa.array(runs["setting"])
    keys = ["setting", "staleness"]
    counts = pa.schema([(name, pa.int64()) for name in [*keys, "jobs"]]).empty_table()
    is_used = ds.field("outcome") == "used"
    for batch in _iter_batches(study_view, runs["timeline"], is_used, ["timeline", "staleness"]):
        batch_settings = setting_ids.take(pc.index_in(batch["timeline"], timelines))
        columns = [batch_settings, batch["staleness"], pa.repeat(1, len(batch))]
        jobs = pa.table(columns, counts.schema.names).cast(counts.schema)
        sums = pa.concat_tables([counts, jobs]).group_by(keys).aggregate([("jobs", "sum")])
        counts = sums.select([*keys, "jobs_sum"]).rename_columns([*keys, "jobs"])
    return counts.to_pandas().set_index(keys)["jobs"].sort_index()


def select_run(study_view: StudyView, seed: int | None) -> pd.Series:
    """Return the first selected best run that did not fail, and has `seed` unless that is None."""
    runs = study_view.selected_best_runs
    runs = runs[runs["stop_reason"] != "failed"]
    if runs.empty:
        raise AnalysisError(
            "All selected runs failed, so there is no timeline.", code="all_runs_failed"
        )
    if seed is None:
        return runs.iloc[0]
    if seed not in runs["seed"].to_numpy():
        choices = ", ".join(map(str, runs["seed"].unique()))
        raise AnalysisError(
            f"No run has seed {seed}. Choose from: {choices}.", code="unknown_seed", key="seed"
        )
    return runs[runs["seed"] == seed].iloc[0]


def get_workers(study_view: StudyView, timeline: str) -> pd.DataFrame:
    """Return the rows of the `workers` table for `timeline`, indexed by worker."""
    workers = study_view.results.workers
    return workers[workers["timeline"] == timeline].set_index("worker").sort_index()


def read_jobs(
    study_view: StudyView,
    timeline: str,
    start: Seconds,
    end: Seconds,
    max_jobs: int,
    workers: Iterable[int] | None = None,
) -> pd.DataFrame:
    """Return the first `max_jobs` jobs, in dispatch order, that overlap `start` to `end`.

    If `workers` is given, only the jobs of those workers are read.
    """
    require_events(study_view, [timeline])
    if not 0 <= start < end:
        raise AnalysisError(
            f"The time window must satisfy 0 ≤ start < end; got start={start:g} s, end={end:g} s.",
            code="invalid_window",
        )
    row_filter = (ds.field("sent_at") <= end) & (ds.field("ended_at") >= start)
    if workers is not None:
        row_filter &= ds.field("worker").isin(list(workers))
    jobs = schemas.get_schema("events").empty_table()
    for batch in _iter_batches(study_view, [timeline], row_filter, None):
        jobs = pa.concat_tables([jobs, batch])
        if len(jobs) > max_jobs:
            jobs = jobs.sort_by([("sent_at", "ascending"), ("sequence", "ascending")])[:max_jobs]
    return jobs.to_pandas().sort_values(["sent_at", "sequence"], ignore_index=True)


def split_job_phases(jobs: pd.DataFrame) -> pd.DataFrame:
    """Return a row, with `phase`, `start` and `end`, for each phase of `jobs` that took time."""
    phases = [
        jobs.assign(phase=phase, start=jobs[start], end=jobs[end].fillna(jobs["ended_at"]))
        for phase, (start, end) in JOB_PHASES.items()
    ]
    spans = pd.concat(phases, ignore_index=True)
    return spans[spans["end"] > spans["start"]].sort_values("start", kind="stable")
