"""Builders of small tables and datasets for the tests of `workloads.data`."""

import numpy as np
from pydantic import TypeAdapter

from workloads.data import Dataset, DataSourceField, DataSplit, load_dataset
from workloads.data.partitions import PartitionField

MIXED_TYPES_CSV = "n,colour,ok,y\n1,red,TRUE,no\n,blue,FALSE,yes\n3,,TRUE,no\n8,red,FALSE,yes\n"


def make_csv(column_name, values):
    """Return CSV text with one feature column of `values`, and alternating labels in `y`."""
    rows = "".join(f"{value},{index % 2}\n" for index, value in enumerate(values))
    return f"{column_name},y\n{rows}"


def load_classes(source_config, **options):
    """Validate the raw `source_config`, and load it for classification."""
    source = TypeAdapter(DataSourceField).validate_python(source_config)
    return load_dataset(source, task="classes", **options)


def make_labelled_dataset(class_sizes):
    """Return shuffled rows without features, whose classes a, b, c, ... are also their sites."""
    y = np.random.default_rng(0).permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    names = tuple("abcdefghij"[: len(class_sizes)])
    return Dataset(DataSplit(None, y, y), None, "", classes=names, sites=names)


def split_rows(partition_config, data, shard_count, groups=(), seed=1):
    """Partition `data`, and assert that the shards are non-empty and contain each row once."""
    partitioner = TypeAdapter(PartitionField).validate_python(partition_config)
    shards = partitioner.split_rows(data, shard_count, np.random.default_rng(seed), groups)
    assert len(shards) == shard_count
    assert min(map(len, shards)) > 0
    np.testing.assert_array_equal(np.sort(np.concatenate(shards)), np.arange(len(data.train)))
    return shards


def format_shard_labels(data, shards):
    """Return each shard's sorted labels as a string, such as "aab"."""
    return ["".join(sorted(data.classes[label] for label in data.train.y[rows])) for rows in shards]
