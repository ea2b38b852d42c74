"""Transactional writing of a result directory, under a file lock.

Every Parquet part is named after its owner: a task, or a batch of short tasks. The `runs` table is
a single file, whose metadata (the commit log) lists the committed owners and their parts. Replacing
that file commits them. A part of any other owner is left over from an interruption, and is deleted
on resuming. Files with other names are the user's, and are neither read nor deleted.

A commit survives a power failure: the parts and their directories are synced before `runs` is
replaced, and its own directory is synced before anything that the commit supersedes is deleted.
"""

import json
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from des.results import atomic_write, deletion, layout, manifest, migration, schemas
from des.results.commit_log import (
    CommitLog,
    TimelineEnd,
    build_altered_error,
    create_empty_ids,
    read_runs,
)
from des.results.directory_lock import DirectoryLock
from des.results.schemas import Row
from workloads.common.errors import InputError

# Rows of the `runs` table, by run id.
type RunRows = Mapping[str, Row]
# The contents of plan.json: one entry per config.
type Plan = list[dict[str, Any]]
# The entries of the manifest that say which software, device and data produce the runs.
type Provenance = dict[str, Any]

# The provenance that describes the latest execution that computed runs.
_EXECUTION_KEYS = ("versions", "backend", "device")


class StoreManifest(Protocol):
    """The study that a `ResultStore` holds, as far as the store needs to know it."""

    scenario_yaml: str
    varied_keys: list[str]
    tuned_columns: list[str]
    is_numeric_by_column: dict[str, bool]  # by varied key but `algorithm`
    custom_metrics: list[str]
    missing_run_ids: list[str]  # the runs to execute first; valid after `set_finished_runs`

    def build_plan(self) -> Plan:
        """Return the plan, which a later execution gets as `previous_plan`. It only grows."""

    def find_outdated_runs(self, previous_plan: Plan, finished_runs: RunRows) -> set[str]:
        """Return the ids of the `finished_runs` to delete, or raise to reject the directory."""

    def can_resume_checkpoints(self, previous_plan: Plan) -> bool:
        """Return whether checkpoints that were written under `previous_plan` are still valid."""

    def set_finished_runs(self, finished_runs: RunRows) -> None:
        """Record the finished runs that stay in the directory, and update `missing_run_ids`."""

    def get_config_columns(self, run_ids: Collection[str]) -> dict[str, dict[str, Any]]:
        """Return the config columns of each of `run_ids`, in the row order of the `runs` table.

        The value of each varied key is under `schemas.VARIED_PREFIX + key`.
        """

    def is_complete(self, run_ids: Collection[str], timeline_ids: Collection[str]) -> bool:
        """Return whether these finished runs and logged timelines cover the study."""


class ResultStore:
    """The single writer of a result directory. Its methods may be called from several threads.

    Attributes:
        path: The absolute path of the directory.
        runs: The committed rows of `runs` by run id, including this execution's failed runs.
        archive_directory: Where `open` copied the directory before deleting outdated runs, if any.
    """

    def __init__(self, path: Path, study: StoreManifest) -> None:
        self.path = path.absolute()
        self.runs: dict[str, dict[str, Any]] = {}
        self.archive_directory: Path | None = None
        self._study = study
        self._log = CommitLog()
        self._provenance: Provenance = {}
        self._saved_plan_length = 0
        self._directory_lock = DirectoryLock(self.path)
        self._write_lock = threading.RLock()
        self._is_closed = False

    @property
    def logged_timelines(self) -> Mapping[str, TimelineEnd | None]:
        """The committed timelines; see `CommitLog.logged_timelines`."""
        return self._log.logged_timelines

    # Opening and closing

    def open(self, reserve_resources: Callable[[], Provenance]) -> None:
        """Create or resume the directory, and lock it. A rejected directory is left unchanged.

        Args:
            reserve_resources: Called once the missing runs are known and before anything is
                written; twice for a new directory. It raises if the runs do not fit.

        Raises:
            InputError: The directory is locked, damaged, or holds other files or another study.
        """
        with self._lock_for_writing():
            if not self.path.exists():
                self._study.set_finished_runs({})
                self._provenance = reserve_resources()
                self._create_directory()
            self._validate_directory()  # Before the lock's files are created in it.
            self._directory_lock.acquire()
            previous_manifest = manifest.read_manifest(self.path) or {}
            previous_plan = self._load_previous_state(previous_manifest)
            outdated_run_ids = self._study.find_outdated_runs(previous_plan, self.runs)
            if outdated_run_ids:
                self._mark_outdated(outdated_run_ids)
            self._study.set_finished_runs(self.runs)
            self._provenance = reserve_resources()

            self._directory_lock.verify()
            if outdated_run_ids:
                self.archive_directory = deletion.archive_results(self.path)
            # Other library versions may draw other random numbers, and so replay another timeline.
            has_same_versions = previous_manifest.get("versions") == self._provenance["versions"]
            should_keep_checkpoints = (
                has_same_versions
                and not outdated_run_ids
                and self._study.can_resume_checkpoints(previous_plan)
            )
            self._delete_leftovers(should_keep_checkpoints)
            if not self._study.missing_run_ids:
                for key in previous_manifest.keys() & _EXECUTION_KEYS:
                    self._provenance[key] = previous_manifest[key]
            self._write_skeleton(self.path)
            self._apply_pending_deletions()

    def close(self) -> None:
        """Release the directory. Any later write raises `InterruptedError`."""
        with self._write_lock:
            self._is_closed = True
            self._directory_lock.release()

    @contextmanager
    def _lock_for_writing(self) -> Iterator[None]:
        with self._write_lock:
            if self._is_closed:
                raise InterruptedError(f"cannot write to {self.path}: the study has stopped")
            self._directory_lock.verify()
            yield

    def _create_directory(self) -> None:
        """Create the directory atomically, so that even an early kill leaves readable tables."""
        new_paths = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        staging_directory = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex[:8]}")
        staging_directory.mkdir()
        try:
            self._write_skeleton(staging_directory)
            atomic_write.retry_while_in_use(lambda: os.rename(staging_directory, self.path))
        except OSError:
            if not self.path.exists():  # Otherwise another process created it first.
                raise
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        for path in new_paths:
            atomic_write.sync_path(path.parent)

    def _validate_directory(self) -> None:
        """Raise unless `path` is a result directory or an empty directory."""
        if not self.path.is_dir():
            raise InputError(
                f"{self.path} is a file; --out must be a directory",
                code="not_a_directory",
                key="out",
            )
        if manifest.read_manifest(self.path) is not None:
            return
        # An execution that was killed before it wrote the manifest may have left these.
        temporary_name = layout.get_temporary_name(layout.MANIFEST_FILE)
        ignored_names = {layout.LOCK_FILE, layout.LOCK_HOLDER_FILE, temporary_name}
        if set(os.listdir(self.path)) - ignored_names:
            raise InputError(
                f"{self.path} is neither empty nor a result directory; choose another --out",
                code="output_directory_not_empty",
                key="out",
            )

    def _load_previous_state(self, previous_manifest: Mapping[str, Any]) -> Plan:
        """Load the commit log and the runs that did not fail, and return the stored plan."""
        if not (self.path / layout.RUNS_FILE).exists() and not any(self._iter_parts()):
            return []
        runs, self._log = read_runs(self.path)
        # The study supplies the varied values. Their stored names may be those of newer columns.
        varied_columns = migration.get_stored_varied_columns(self._log, previous_manifest).values()
        other_columns = [column for column in runs.column_names if column not in varied_columns]
        rows = runs.select(other_columns).to_pylist()
        self.runs = {row["run"]: row for row in rows if row["stop_reason"] != "failed"}
        versions = migration.format_manifest_versions(previous_manifest)
        for row in self.runs.values():
            row.setdefault("versions", versions)
        try:
            plan: Plan = json.loads((self.path / layout.PLAN_FILE).read_bytes())
        except FileNotFoundError, ValueError:
            problem = f"{layout.PLAN_FILE} is missing or damaged"
            raise build_altered_error(self.path, problem) from None
        return plan

    def get_leftover_bytes(self) -> int:
        """Return the size of the uncommitted parts, which `open` deletes."""
        return sum(path.stat().st_size for path in self._list_uncommitted_parts())

    def _delete_leftovers(self, should_keep_checkpoints: bool) -> None:
        """Delete the uncommitted parts and the temporary files of an earlier execution."""
        paths = self._list_uncommitted_parts()
        for name in layout.SUBDIRECTORIES:  # Formats 1 and 2 have temporary files in each.
            paths += filter(layout.is_temporary_file, self.path.glob(f"{name}/.*"))
        paths += self.path.glob(layout.SHARED_DATASET_PATTERN)
        paths += self.path.glob(layout.FAILURES_FILE.as_posix())
        if not should_keep_checkpoints:
            paths += self.list_checkpoints()
        for path in paths:
            atomic_write.delete_file(path)
        if paths:  # An outdated checkpoint must not reappear beside the next manifest.
            _sync_directories(self.path)

    # Deleting runs and timelines

    def delete_timelines(self, timeline_ids: Set[str]) -> None:
        """Delete the committed `events`, `workers` and `shards` rows of `timeline_ids`."""
        with self._lock_for_writing():
            self._mark_for_deletion(set(), timeline_ids)
            self._apply_pending_deletions()

    def _mark_outdated(self, run_ids: Set[str]) -> None:
        """Mark `run_ids` for deletion, and the timelines that have no other run."""
        timelines_in_use = {
            row["timeline"] for run_id, row in self.runs.items() if run_id not in run_ids
        }
        self._mark_for_deletion(run_ids, self._log.logged_timelines.keys() - timelines_in_use)

    def _mark_for_deletion(self, run_ids: Set[str], timeline_ids: Set[str]) -> None:
        """Remove runs and timelines from the state in memory, and queue their rows for deletion."""
        log = self._log
        self.runs = {run_id: row for run_id, row in self.runs.items() if run_id not in run_ids}
        log.logged_timelines = {
            timeline_id: end
            for timeline_id, end in log.logged_timelines.items()
            if timeline_id not in timeline_ids
        }
        log.timelines_without_events -= timeline_ids
        log.pending_deletions["run"] += sorted(run_ids)
        log.pending_deletions["timeline"] += sorted(timeline_ids)

    def _apply_pending_deletions(self) -> None:
        """Delete the queued rows. The ids are committed first, so a kill only delays this."""
        log = self._log
        if not any(log.pending_deletions.values()):
            return
        self.flush()
        part_paths = [self.path / name for name in sorted(log.parts)]
        deletion.delete_rows(part_paths, log.pending_deletions, self.path / layout.STATE_DIRECTORY)
        deletion.delete_models(self.path, log.pending_deletions["run"])
        # A task without rows stops being an owner, since it may run again under the same name.
        owners_with_rows = {
            layout.parse_part_owner(path) for path in part_paths if deletion.has_rows(path)
        }
        log.owners = [
            owner
            for owner in log.owners
            if owner in owners_with_rows or owner.startswith(layout.BATCH_PREFIX)
        ]
        log.parts = {
            name for name in log.parts if layout.parse_part_owner(Path(name)) in log.owners
        }
        log.pending_deletions = create_empty_ids()
        self.flush()
        for path in part_paths:
            if layout.parse_part_owner(path) not in log.owners:
                atomic_write.delete_file(path)

    # Parts, models and checkpoints

    def get_schema(self, table_name: str) -> pa.Schema:
        return schemas.get_schema(table_name, *self._study.custom_metrics)

    def get_checkpoint_path(self, task_name: str) -> Path:
        return self.path / layout.get_checkpoint_path(task_name)

    def list_checkpoints(self) -> list[Path]:
        return sorted(self.path.glob(layout.CHECKPOINT_PATTERN))

    def get_next_batch_name(self) -> str:
        """Return the owner name that follows the last committed batch."""
        for owner in reversed(self._log.owners):
            if owner.startswith(layout.BATCH_PREFIX):
                return layout.get_batch_name(int(owner.removeprefix(layout.BATCH_PREFIX)) + 1)
        return layout.get_batch_name(0)

    def write_file(self, relative_path: Path, content: bytes | str) -> None:
        with self._lock_for_writing():
            _write_file(self.path, relative_path, content)

    def write_part(self, table_name: str, owner: str, part_index: int, rows: pa.Table) -> None:
        """Write or overwrite a part. It stays provisional until `owner` is committed."""
        part_path = layout.get_part_path(table_name, owner, part_index)
        self.write_file(part_path, schemas.encode_parquet(rows))

    def delete_parts(self, owner: str) -> None:
        """Delete all parts of `owner`, which must not be committed."""
        with self._lock_for_writing():
            for path in self._list_parts({owner}):
                atomic_write.delete_file(path)

    def _iter_parts(self) -> Iterator[tuple[str, Path]]:
        """Yield the owner and the path of each file that is named like a part."""
        for table_name in layout.PARTITIONED_TABLES:
            for path in self.path.glob(f"{table_name}/*.parquet"):
                if owner := layout.parse_part_owner(path):
                    yield owner, path

    def _list_parts(self, owners: Set[str]) -> list[Path]:
        return [path for owner, path in self._iter_parts() if owner in owners]

    def _list_uncommitted_parts(self) -> list[Path]:
        committed_owners = set(self._log.owners)
        return [path for owner, path in self._iter_parts() if owner not in committed_owners]

    # Committing

    def commit(
        self,
        runs: dict[str, dict[str, Any]],
        owners: list[str],
        logged_timelines: Mapping[str, TimelineEnd | None],
        timelines_without_events: Set[str],
    ) -> None:
        """Atomically add `runs` and the parts of `owners`, then delete the owners' checkpoints."""
        with self._lock_for_writing():
            part_paths = self._list_parts(set(owners))
            self.runs |= runs
            self._log.owners += owners
            self._log.parts.update(f"{path.parent.name}/{path.name}" for path in part_paths)
            self._log.logged_timelines.update(logged_timelines)
            self._log.timelines_without_events |= timelines_without_events
            if len(self._study.build_plan()) > self._saved_plan_length:
                self._write_plan(self.path)
            self._write_runs(self.path)
            for owner in owners:
                atomic_write.delete_file(self.get_checkpoint_path(owner))
            if self._is_complete():
                self._write_manifest(self.path)

    def flush(self) -> None:
        """Rewrite the `runs` table and the manifest.

        They can change without a commit, when a search ends or requests a run that has finished.
        """
        with self._lock_for_writing():
            self._write_runs(self.path)
            self._write_manifest(self.path)

    def _is_complete(self) -> bool:
        finished_run_ids = {
            run_id for run_id, row in self.runs.items() if row["stop_reason"] != "failed"
        }
        return self._study.is_complete(finished_run_ids, self._log.logged_timelines)

    def _write_skeleton(self, root: Path) -> None:
        """Write all subdirectories, and every file but the data parts and models, under `root`."""
        # The stored rows depend on the previous manifest and plan, so they are replaced first.
        if self.runs or self._log.pending_deletions["run"]:
            self._write_runs(root)
        self._write_manifest(root)
        for name in layout.SUBDIRECTORIES:
            (root / name).mkdir(exist_ok=True)
        atomic_write.write_atomic(root / layout.SCENARIO_FILE, self._study.scenario_yaml)
        for table_name in layout.PARTITIONED_TABLES:
            content = schemas.encode_parquet(self.get_schema(table_name).empty_table())
            _write_file(root, Path(table_name, layout.SCHEMA_PART_NAME), content)
        self._write_plan(root)
        self._write_runs(root)

    def _write_plan(self, root: Path) -> None:
        plan = self._study.build_plan()
        _write_file(root, layout.PLAN_FILE, json.dumps(plan))
        self._saved_plan_length = len(plan)

    def _write_manifest(self, root: Path) -> None:
        content = {
            "product": manifest.PRODUCT_NAME,
            "format": manifest.FORMAT_VERSION,
            **self._provenance,
            "varied": self._study.varied_keys,
            "tuned": self._study.tuned_columns,
            "own_metrics": self._study.custom_metrics,
            "complete": self._is_complete(),
        }
        atomic_write.write_atomic(root / layout.MANIFEST_FILE, json.dumps(content, indent=2) + "\n")
        atomic_write.sync_path(root)

    def _write_runs(self, root: Path) -> None:
        """Write the `runs` table with the commit log. This is the commit point."""
        content = schemas.encode_parquet(self._build_runs_table())
        _sync_directories(root)
        _write_file(root, layout.RUNS_FILE, content)
        atomic_write.sync_path(root / layout.RUNS_TABLE)

    def _build_runs_table(self) -> pa.Table:
        """Return the `runs` table, with the commit log as its metadata."""
        study = self._study
        study_columns = [*study.tuned_columns, *study.custom_metrics]
        varied_columns = schemas.assign_varied_columns(study.varied_keys, study_columns)
        rows = []
        for run_id, config_columns in study.get_config_columns(self.runs).items():
            row = self.runs[run_id] | config_columns
            row |= {
                column: config_columns[schemas.VARIED_PREFIX + key]
                for key, column in varied_columns.items()
            }
            if row["timeline"] in self._log.timelines_without_events:
                row["has_events"] = False
            rows.append(row)

        is_numeric_by_column = {
            column: study.is_numeric_by_column[key] for key, column in varied_columns.items()
        }
        is_numeric_by_column |= dict.fromkeys(study.tuned_columns, True)
        schema = schemas.build_runs_schema(is_numeric_by_column, study.custom_metrics)
        self._log.varied_columns = varied_columns
        return pa.Table.from_pylist(rows, schema.with_metadata(self._log.to_metadata()))


def _write_file(root: Path, relative_path: Path, content: bytes | str) -> None:
    """Write a file of a subdirectory, without a temporary file that a Parquet reader would see."""
    atomic_write.write_atomic(root / relative_path, content, root / layout.STATE_DIRECTORY)


def _sync_directories(root: Path) -> None:
    """Make every rename and deletion so far in the result directory `root` durable."""
    for directory in (*(root / name for name in layout.SUBDIRECTORIES), root):
        if directory.is_dir():  # Git and some archivers omit empty directories.
            atomic_write.sync_path(directory)
