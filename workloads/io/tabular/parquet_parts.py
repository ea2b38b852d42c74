"""The parts of a Parquet table that is a directory, as Spark, Dask and PyArrow write one."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from workloads.common.errors import InputError
from workloads.io import files, limits
from workloads.io.name_matching import get_natural_sort_key

PARQUET_SUFFIXES = (".parquet", ".pq")
_MAGIC_BYTES = b"PAR1"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_SPLIT_PATTERN = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")


class ParquetPart(NamedTuple):
    """A file, with the column values that its directories give, as in `site=A/0.parquet`."""

    path: Path
    partition_values: dict[str, str | None]


def list_parts(path: Path) -> list[ParquetPart]:
    """Return the file `path`, or the Parquet files under it in natural sort order.

    Raises:
        InputError: If the directory holds no table or several, or is over a limit.
    """
    if not path.is_dir():
        return [ParquetPart(path, {})]
    if (path / "_delta_log").exists():
        raise InputError(
            f"{path}: a Delta Lake table, whose files may include deleted rows; "
            "export it as plain Parquet",
            code="unsupported_format",
        )
    paths = files.list_files(path, hidden_prefixes=(".", "_"))
    names = sorted((name for name in paths if _is_part(paths[name])), key=get_natural_sort_key)
    if not names:
        raise InputError(
            f"{path}: a directory without Parquet files; give the path of the file itself",
            code="not_a_file",
        )
    _reject_mixed_splits(names, path)
    byte_count = sum(paths[name].stat().st_size for name in names)
    limits.check_limit(path, byte_count, limits.MAX_BYTES, "bytes")
    return [ParquetPart(paths[name], _parse_partition_values(name)) for name in names]


def _is_part(path: Path) -> bool:
    """Return whether `path` has a Parquet suffix, or as Hive writes it, no suffix but the magic."""
    if path.suffix:
        return files.get_format_suffix(path) in PARQUET_SUFFIXES
    with files.open_file(path) as file:
        return bool(file.read(len(_MAGIC_BYTES)) == _MAGIC_BYTES)


def _reject_mixed_splits(names: list[str], path: Path) -> None:
    """Raise an `InputError` if `names` belong to several splits, as `train-0` and `test-0` do."""
    names_by_split = {
        match[1]: name
        for name in names
        if (match := _SPLIT_PATTERN.search(re.sub(r"[^/]*=[^/]*/", "", name).lower()))
    }
    if len(names_by_split) > 1:
        first, second, *_ = names_by_split.values()
        raise InputError(
            f"{path}: {first} and {second} are parts of different splits; "
            "give the file or the directory of one split",
            code="mixed_splits",
        )


def _parse_partition_values(name: str) -> dict[str, str | None]:
    pairs = [directory.split("=", 1) for directory in name.split("/")[:-1] if "=" in directory]
    return {
        unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs
    }
