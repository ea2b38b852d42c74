import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.coverage_counter import require_coverage
from tests.helpers import raises_error
from tests.workloads.data.support import format_shard_labels, make_labelled_dataset, split_rows
from workloads.common.errors import InputError


def test_two_labels_per_shard_reproduces_mcmahan_partition():
    data = make_labelled_dataset([600] * 10)
    partition = {"kind": "by_label", "labels": 2}
    shards, same_seed, other_seed = (
        split_rows(partition, data, 100, seed=seed) for seed in (1, 1, 2)
    )
    assert all(sorted(np.bincount(data.train.y[rows]))[-2:] == [30, 30] for rows in shards)
    labels = format_shard_labels(data, shards)
    assert labels == format_shard_labels(data, same_seed) != format_shard_labels(data, other_seed)
    assert len(set(labels)) > 30  # of the 45 possible pairs


@require_coverage(feasible=50, infeasible=30)
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.integers(1, 9), st.integers(1, 4))
def test_each_shard_gets_label_count_if_feasible(seen, class_sizes, shard_count, label_count):
    data = make_labelled_dataset([0, *class_sizes])
    partition = {"kind": "by_label", "labels": label_count}
    max_piece_count = sum(min(size, shard_count) for size in class_sizes)
    if len(class_sizes) <= shard_count * label_count <= max_piece_count:
        shards = split_rows(partition, data, shard_count)
        assert {len(set(data.train.y[rows])) for rows in shards} == {label_count}
        seen["feasible"] += 1
    else:
        with pytest.raises(InputError) as caught:
            split_rows(partition, data, shard_count)
        assert caught.value.code in ("too_many_labels", "too_few_labels", "too_few_rows")
        seen["infeasible"] += 1


@pytest.mark.parametrize(
    ("class_sizes", "label_count", "code", "mentions"),
    [
        ([5, 5], 3, "too_many_labels", [" 3", " 2 "]),
        ([5] * 5, 2, "too_few_labels", [" 5 ", " 3"]),
        ([1, 9], 2, "too_few_rows", []),
    ],
)
def test_infeasible_label_count_is_rejected(class_sizes, label_count, code, mentions):
    partition = {"kind": "by_label", "labels": label_count}
    with raises_error(code, key="workload.partition.labels", mentions=mentions):
        split_rows(partition, make_labelled_dataset(class_sizes), 2)
