"""The columns of the result tables, and their conversion to Arrow and Parquet."""

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from des.cluster.accounting.job_record import OUTCOME_NAMES, JobOutcome
from des.cluster.environment import NEVER
from workloads.common.metrics import BUILT_IN_METRICS
from workloads.common.type_aliases import Array

# One row of a table, by column name.
type Row = Mapping[str, Any]
# A timeline id, the `sequence` of the first job record, and consecutive job records of its log.
type EventChunk = tuple[str, int, Array]

STRING = pa.string()
FLOAT = pa.float64()
INTEGER = pa.int64()
BOOLEAN = pa.bool_()

# `VARIED_PREFIX + key` names a varied key without conflict: no other column has this prefix.
VARIED_PREFIX = "vary."

_NANOSECONDS_PER_SECOND = 1e9
_ROW_GROUP_SIZE = 2**17  # bounds the memory for writing and reading a long table

# The columns of `metrics` whose final values `runs` repeats.
_METRIC_COLUMNS = {
    **dict.fromkeys(BUILT_IN_METRICS, FLOAT),
    "tau_max": INTEGER,
    "rho_max": INTEGER,
    "cost": FLOAT,
    "bytes": FLOAT,
}
# `runs` has these columns, then the varied keys and tuned options, then `RUN_RESULT_COLUMNS`.
RUN_CONFIG_COLUMNS = {"run": STRING, "timeline": STRING, "seed": INTEGER, "algorithm": STRING}
RUN_RESULT_COLUMNS = {
    "step_size": FLOAT,
    "theory_step": BOOLEAN,
    "stop_reason": STRING,
    "stop_detail": STRING,
    "updates": INTEGER,
    "gradients": INTEGER,
    "ended_at": FLOAT,
    **_METRIC_COLUMNS,
    "local_training": STRING,
    "remarks": STRING,
    "computed_by": STRING,
    "fallback_reason": STRING,
    "search_limit": STRING,
    **dict.fromkeys(["asked", "searched", "untuned_rate", "has_events"], BOOLEAN),
    "versions": STRING,
}
# The columns of each table in `layout.PARTITIONED_TABLES`.
TABLE_COLUMNS = {
    "metrics": {
        "run": STRING,
        "evaluated_at": FLOAT,
        "version": INTEGER,
        "gradients": INTEGER,
        **_METRIC_COLUMNS,
    },
    "events": {
        "timeline": STRING,
        "sequence": INTEGER,
        "worker": INTEGER,
        "sent_at": FLOAT,
        "delivered_at": FLOAT,
        "compute_started_at": FLOAT,
        "compute_ended_at": FLOAT,
        "arrived_at": FLOAT,
        "handled_at": FLOAT,
        "ended_at": FLOAT,
        "model_version": INTEGER,
        "staleness": INTEGER,
        "outcome": STRING,
        "new_version": INTEGER,
    },
    "workers": {
        "timeline": STRING,
        "worker": INTEGER,
        "group": STRING,
        "slowdown": FLOAT,
        **dict.fromkeys(["samples", "jobs", "used_jobs"], INTEGER),
        **dict.fromkeys(["compute_time", "network_time", "idle_time", "down_time"], FLOAT),
        "wasted_time": FLOAT,
        "server_time": FLOAT,
        "mean_staleness": FLOAT,
        "max_staleness": INTEGER,
        "region": STRING,
        **dict.fromkeys(["region_time", "retry_time", "standby_time"], FLOAT),
        **dict.fromkeys(["bytes_up", "bytes_down", "cost"], FLOAT),
    },
    "worker_metrics": {
        "run": STRING,
        "worker": INTEGER,
        "site": STRING,
        "loss": FLOAT,
        "test_accuracy": FLOAT,
    },
    "shards": {"timeline": STRING, "worker": INTEGER, "label": STRING, "samples": INTEGER},
}
# These columns get pandas metadata. Without it, pandas reads integers with nulls as floats.
_NULLABLE_INTEGER_COLUMNS = {
    "events": ("staleness", "new_version"),
    "workers": ("samples", "max_staleness"),
}
# The field of the job record behind each timestamp column of `events`.
_TIMESTAMP_FIELDS = {
    "sent_at": "sent",
    "delivered_at": "delivered",
    "compute_started_at": "started",
    "compute_ended_at": "computed",
    "arrived_at": "arrived",
    "ended_at": "ended",
}


@cache
def get_schema(table_name: str, *custom_metrics: str) -> pa.Schema:
    """Return the schema of a partitioned table. Only `metrics` gains the `custom_metrics`."""
    column_types = TABLE_COLUMNS[table_name]
    if table_name == "metrics":
        column_types = column_types | dict.fromkeys(custom_metrics, FLOAT)
    if table_name not in _NULLABLE_INTEGER_COLUMNS:
        return pa.schema(column_types)
    pandas_columns = [
        {
            "name": column,
            "field_name": column,
            "pandas_type": "int64",
            "numpy_type": "Int64",
            "metadata": None,
        }
        for column in _NULLABLE_INTEGER_COLUMNS[table_name]
    ]
    pandas_metadata = {"index_columns": [], "column_indexes": [], "columns": pandas_columns}
    return pa.schema(column_types, {"pandas": json.dumps(pandas_metadata)})


def assign_varied_columns(keys: Iterable[str], study_columns: Iterable[str]) -> dict[str, str]:
    """Return the column of `runs` for each of the varied `keys` but `algorithm`.

    It is the key itself, or `vary.KEY` if `runs` has another column of that name. `study_columns`
    are the study's tuned options and custom metrics.
    """
    used_names = {*RUN_CONFIG_COLUMNS, *RUN_RESULT_COLUMNS, *study_columns}
    return {key: get_varied_column(key, used_names) for key in keys if key != "algorithm"}


def get_varied_column(key: str, used_names: Container[str]) -> str:
    """Return a name for the varied `key` that is neither in `used_names` nor another key's."""
    needs_prefix = key in used_names or key.startswith(VARIED_PREFIX)
    return VARIED_PREFIX + key if needs_prefix else key


def build_runs_schema(
    is_numeric_by_column: Mapping[str, bool], custom_metrics: Sequence[str]
) -> pa.Schema:
    """Return the schema of `runs`, with a study's varied and tuned columns and custom metrics."""
    study_columns = {
        column: FLOAT if is_numeric else STRING
        for column, is_numeric in is_numeric_by_column.items()
    }
    custom_columns = dict.fromkeys(custom_metrics, FLOAT)
    return pa.schema(RUN_CONFIG_COLUMNS | study_columns | RUN_RESULT_COLUMNS | custom_columns)


def get_id_column(table_name: str) -> str:
    """Return the column, `run` or `timeline`, that a partitioned table's rows belong to."""
    return "run" if "run" in TABLE_COLUMNS[table_name] else "timeline"


def build_worker_table(table_name: str, chunks: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Concatenate `chunks` into a table that has a `worker` column.

    Each chunk maps a column to an array, or to one value for all of its rows. NaN and missing
    columns become null.
    """
    columns = [
        pa.chunked_array(
            [_build_array(chunk.get(column), len(chunk["worker"]), dtype) for chunk in chunks]
        )
        for column, dtype in TABLE_COLUMNS[table_name].items()
    ]
    return pa.Table.from_arrays(columns, schema=get_schema(table_name))


def _build_array(values: Array | float | str | None, length: int, dtype: pa.DataType) -> pa.Array:
    """Convert `values` to an Arrow array, broadcasting a scalar. Numeric arrays are not copied."""
    if values is None:
        return pa.nulls(length, dtype)
    if np.ndim(values) == 0:
        return pa.repeat(pa.scalar(values, dtype, from_pandas=True), length)
    return pa.array(values, dtype, from_pandas=True)


def build_events_table(chunks: Sequence[EventChunk]) -> pa.Table:
    """Convert the job records in `chunks` into rows of the `events` table."""
    timeline_ids, first_sequences, record_arrays = zip(*chunks, strict=True)
    row_counts = [len(records) for records in record_arrays]
    fields = _split_fields(record_arrays)
    chunk_indices = np.repeat(np.arange(len(chunks), dtype=np.int32), row_counts)
    sequences = [
        np.arange(first, first + row_count)
        for first, row_count in zip(first_sequences, row_counts, strict=True)
    ]
    was_handled = fields["outcome"] <= JobOutcome.DISCARDED
    columns = {
        "timeline": pa.array(timeline_ids).take(chunk_indices),
        "sequence": np.concatenate(sequences),
        "worker": fields["worker"],
        "handled_at": _build_masked_array(fields["ended"] / _NANOSECONDS_PER_SECOND, was_handled),
        "model_version": fields["model_version"],
        "outcome": pa.array(OUTCOME_NAMES).take(fields["outcome"]),
    }
    for column, field in _TIMESTAMP_FIELDS.items():
        times_ns = fields[field]
        columns[column] = _build_masked_array(times_ns / _NANOSECONDS_PER_SECOND, times_ns != NEVER)
    for column in _NULLABLE_INTEGER_COLUMNS["events"]:
        columns[column] = _build_masked_array(fields[column], fields[column] >= 0)
    return pa.Table.from_pydict(columns, get_schema("events"))


def _split_fields(record_arrays: Sequence[Array]) -> dict[str, Array]:
    """Concatenate structured arrays of int64 fields into one contiguous array per field."""
    field_names = record_arrays[0].dtype.names or ()
    # NumPy concatenates plain integers much faster than structured arrays.
    values = np.concatenate([records.view(np.int64) for records in record_arrays])
    by_field = np.ascontiguousarray(values.reshape(-1, len(field_names)).T)
    return dict(zip(field_names, by_field, strict=True))


def _build_masked_array(values: Array, is_valid: Array) -> pa.Array:
    """Wrap `values` in an Arrow array without copying, with nulls where not `is_valid`."""
    bitmap = None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    dtype = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(dtype, len(values), [bitmap, pa.py_buffer(values)])


def encode_parquet(table: pa.Table) -> bytes:
    """Serialize `table` as a compressed Parquet file."""
    encodings = {FLOAT: "BYTE_STREAM_SPLIT", INTEGER: "DELTA_BINARY_PACKED"}
    # Parquet reads a dotted name, such as a varied key, as the path of a nested column.
    fields = [field for field in table.schema if field.name.isidentifier()]
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        row_group_size=_ROW_GROUP_SIZE,
        compression="zstd",
        use_dictionary=[field.name for field in fields if field.type == STRING],
        column_encoding={
            field.name: encodings[field.type] for field in fields if field.type in encodings
        },
        write_statistics=["timeline", "run"],  # the columns that readers filter by
    )
    content: bytes = sink.getvalue()  # An Arrow buffer, which is bytes-like and saves a copy.
    return content


def release_memory() -> None:
    """Return freed memory to the OS, since Arrow's allocator and malloc do not share it."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()
