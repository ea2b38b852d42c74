import numpy as np
import pytest

from tests.helpers import raises_error
from tests.workloads.data.support import format_shard_labels, make_labelled_dataset, split_rows
from workloads.data import Dataset, DataSplit

BY_SITE = {"kind": "by_column", "column": "site"}


def test_iid_shards_are_balanced_and_determined_by_seed():
    data = make_labelled_dataset([50, 53])
    assert sorted(map(len, split_rows("iid", data, 4))) == [25, 26, 26, 26]
    first, same_seed, other_seed = (
        split_rows("iid", data, 4, seed=seed)[0].tolist() for seed in (1, 1, 2)
    )
    assert first == same_seed != other_seed


def test_iid_supports_100_000_shards():
    assert set(map(len, split_rows("iid", make_labelled_dataset([200_000]), 100_000))) == {2}


@pytest.mark.parametrize("partition", ["iid", "by_label", {"kind": "dirichlet", "alpha": 1}])
def test_shard_count_is_limited_by_row_count(partition):
    data = make_labelled_dataset([1, 0, 5])
    split_rows(partition, data, 6)
    with raises_error("too_few_rows", mentions=["7 ", " 6 "]):
        split_rows(partition, data, 7)


@pytest.mark.parametrize("equal_size", [False, True])
@pytest.mark.parametrize("alpha", [1e-320, 1e-6, 1e-2, 1, 1e6, 1e308])
def test_dirichlet_fills_1000_shards_for_any_alpha(alpha, equal_size):
    partition = {"kind": "dirichlet", "alpha": alpha, "equal_size": equal_size}
    shards = split_rows(partition, make_labelled_dataset([150] * 10), 1000)
    if equal_size:
        assert set(map(len, shards)) == {1, 2}


@pytest.mark.parametrize("alpha", [0.3, 5])
def test_dirichlet_proportions_have_theoretical_variance(alpha):
    data = make_labelled_dataset([500] * 10)
    partition = {"kind": "dirichlet", "alpha": alpha}
    shards = [rows for seed in range(30) for rows in split_rows(partition, data, 4, seed=seed)]
    proportions = [np.bincount(data.train.y[rows], minlength=10) / 500 for rows in shards]
    assert np.var(proportions) == pytest.approx(1 / 4 * 3 / 4 / (4 * alpha + 1), rel=0.15)


def test_equal_size_dirichlet_ranges_from_single_class_to_iid():
    data = make_labelled_dataset([9000, 1000])

    def compute_minority_fractions(alpha):
        shards = split_rows({"kind": "dirichlet", "alpha": alpha, "equal_size": True}, data, 10)
        return sorted(data.train.y[rows].mean() for rows in shards)

    assert compute_minority_fractions(1e-6) == [0] * 9 + [1]
    assert compute_minority_fractions(1e6) == pytest.approx([0.1] * 10, abs=0.04)


@pytest.mark.parametrize("partition", ["by_label", BY_SITE])
@pytest.mark.parametrize(
    "expected",
    [
        ["aa", "bbbbbb", "c"],
        ["aabbbbbb", "c"],
        ["aa", "bbb", "bbb", "c"],
        ["a", "a", "bb", "bb", "bb", "c"],
    ],
)
def test_labels_and_sites_are_assigned_in_order(partition, expected):
    data = make_labelled_dataset([2, 6, 1])
    assert format_shard_labels(data, split_rows(partition, data, len(expected))) == expected


def test_regression_targets_are_binned_by_quantile():
    y = np.random.default_rng(0).permutation(100) ** 2.0
    data = Dataset(DataSplit(None, y), None, "")
    quartiles = split_rows("by_label", data, 4)
    assert [y[rows].max() for rows in quartiles] == [24**2, 49**2, 74**2, 99**2]
    deciles = split_rows({"kind": "dirichlet", "alpha": 1e-6, "equal_size": True}, data, 10)
    assert [np.ptp(y[rows] ** 0.5) for rows in deciles] == [9] * 10


def test_labels_option_is_rejected_for_regression():
    data = Dataset(DataSplit(None, np.arange(9.0)), None, "")
    with raises_error("unsupported_partition", key="workload.partition.labels"):
        split_rows({"kind": "by_label", "labels": 2}, data, 2)


def test_groups_get_their_listed_sites():
    data = make_labelled_dataset([1, 2, 1, 1, 1])
    shards = split_rows(BY_SITE, data, 5, [(1, None), (2, ["B"]), (1, ["e", "a"]), (1, None)])
    assert format_shard_labels(data, shards) == ["c", "b", "b", "ae", "d"]


@pytest.mark.parametrize(
    ("groups", "code", "mentions"),
    [
        ([(1, ["z"]), (1, None)], "unknown_site", ["'z'", "a, b"]),
        ([(1, ["a"]), (1, ["a", "b"])], "duplicate_site", ["'a'"]),
        ([(1, ["a"])], "unassigned_site", ["'b'"]),
        ([(1, ["a", "b"]), (1, None)], "no_remaining_site", []),
        ([(3, ["a"]), (1, None)], "too_few_rows", ["3 ", " 2 ", "'a'"]),
    ],
)
def test_invalid_site_assignment_is_rejected(groups, code, mentions):
    worker_count = sum(count for count, _ in groups)
    with raises_error(code, mentions=mentions):
        split_rows(BY_SITE, make_labelled_dataset([2, 5]), worker_count, groups)
