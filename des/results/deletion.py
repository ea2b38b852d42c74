"""Deleting runs and timelines from a result directory, and archiving the directory beforehand."""

import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from des.results import atomic_write, layout, schemas
from des.results.commit_log import IdsByColumn


def archive_results(directory: Path) -> Path:
    """Copy `directory` to the next numbered subdirectory of its archive, and return the copy.

    The copy appears atomically. It can use hard links, since no file is ever modified in place.
    """
    archive_root = directory / layout.ARCHIVE_DIRECTORY
    archive_root.mkdir(exist_ok=True)
    numbered_paths = (archive_root / str(number) for number in itertools.count(1))
    destination = next(path for path in numbered_paths if not path.exists())
    staging_directory = archive_root / ".partial"
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    ignore = shutil.ignore_patterns(".*", Path(layout.SHARED_DATASET_PATTERN).name)
    for name in layout.SUBDIRECTORIES:
        (directory / name).mkdir(exist_ok=True)  # Git and some archivers omit empty directories.
        shutil.copytree(
            directory / name, staging_directory / name, ignore=ignore, copy_function=_link_or_copy
        )
    for name in (layout.MANIFEST_FILE, layout.SCENARIO_FILE):
        shutil.copy2(directory / name, staging_directory)
    for path in (*staging_directory.rglob("*"), staging_directory):
        atomic_write.sync_path(path)
    atomic_write.retry_while_in_use(lambda: staging_directory.rename(destination))
    atomic_write.sync_path(archive_root)
    return destination


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # The file system does not support hard links.
        shutil.copy2(source, destination)


def delete_rows(
    part_paths: Iterable[Path], ids_by_column: IdsByColumn, temporary_directory: Path
) -> None:
    """Rewrite each part in `part_paths` without the rows of the given runs and timelines."""
    for part_path in part_paths:
        id_column = schemas.get_id_column(part_path.parent.name)
        ids = ids_by_column[id_column]
        if not ids:
            continue
        with pq.ParquetFile(part_path) as part:  # Windows cannot replace an open file.
            is_deleted = pc.is_in(part.read([id_column])[id_column], pa.array(ids, pa.string()))
            if not pc.any(is_deleted).as_py():
                continue
            content = schemas.encode_parquet(part.read().filter(pc.invert(is_deleted)))
        atomic_write.write_atomic(part_path, content, temporary_directory)


def delete_models(directory: Path, run_ids: Iterable[str]) -> None:
    for run_id in run_ids:
        atomic_write.delete_file(directory / layout.get_weights_path(run_id))
        atomic_write.delete_file(directory / layout.get_module_state_path(run_id))


def has_rows(part_path: Path) -> bool:
    return bool(pq.read_metadata(part_path).num_rows)
