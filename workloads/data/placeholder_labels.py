"""Detection of test labels that are placeholders, as where a benchmark hides the true ones."""

import re
from collections.abc import Sequence

import numpy as np

from workloads.common.errors import InputError
from workloads.data.dataset import Dataset
from workloads.io.name_matching import (
    encode_categories,
    find_matching_names,
    format_name_list,
    quote_value,
)

_PLACEHOLDER_PATTERN = re.compile(r"(?i)\W*|unknown|unlabell?ed|hidden|none|nan?|n/a|null")
# A label that only test rows have is a rare class, unless it reaches both of these minimums and
# its absence from the training rows is less probable than `_MAX_ABSENCE_PROBABILITY`.
_MIN_ROW_COUNT = 3
_MIN_TEST_FRACTION = 0.2
_MAX_ABSENCE_PROBABILITY = 0.01
_MAX_CONSTANT_PROBABILITY = 1e-4  # that all test rows have one label by chance


def make_hidden_labels_error(
    location: object, problem: str, *, can_skip: bool = False
) -> InputError:
    """Return the error for test rows without true labels. `problem` describes the evidence."""
    advice = "; if these labels are correct, set `check_test_labels: false`" if can_skip else ""
    return InputError(
        f"{location}: {problem}. Label the test rows as the training rows are, or if their labels "
        "are hidden, remove `test_path` or the test arrays, so that `test_fraction` of the "
        f"training rows is held out{advice}",
        code="invalid_test_labels",
    )


def validate_test_labels(
    data: Dataset, is_regression: bool, positive: Sequence[str], location: str
) -> None:
    """Raise an `InputError` if the unencoded test labels of `data` look like placeholders."""
    if data.test is None:
        return
    train_y = data.train.y
    test_y = data.test.y
    has_classes = train_y.ndim == 1 and (bool(positive) or not is_regression)
    problem = _describe_unseen_labels(train_y, test_y, positive) if has_classes else None
    if problem := problem or _describe_constant_labels(train_y, test_y):
        raise make_hidden_labels_error(location, problem, can_skip=True)


def _describe_unseen_labels(
    train_y: np.ndarray, test_y: np.ndarray, positive: Sequence[str]
) -> str | None:
    """Describe the labels that only test rows have, unless they are plausible as rare classes."""
    codes, labels = encode_categories(np.concatenate([train_y, test_y]))
    train_counts = np.bincount(codes[: len(train_y)], minlength=len(labels))
    test_counts = np.bincount(codes[len(train_y) :], minlength=len(labels))
    listed_labels = {match for name in positive for match in find_matching_names(name, labels)}
    unseen_indices = [
        i for i in np.flatnonzero(train_counts == 0) if labels[i] not in listed_labels
    ]
    train_labels = [labels[i] for i in np.flatnonzero(train_counts)]
    suffix = f"the training rows, whose labels are {format_name_list(train_labels)}"
    if test_counts[unseen_indices].sum() == len(test_y):
        test_labels = format_name_list([labels[i] for i in unseen_indices])
        return f"no test label ({test_labels}) occurs in {suffix}"

    has_negative_labels = any(label.startswith("-") for label in train_labels)
    has_marker_labels = any(map(_is_marker, train_labels))
    for index in unseen_indices:
        label = labels[index]
        count = int(test_counts[index])
        is_frequent = (
            count >= max(_MIN_ROW_COUNT, _MIN_TEST_FRACTION * len(test_y))
            and (len(test_y) / len(codes)) ** count < _MAX_ABSENCE_PROBABILITY
        )
        is_negative = label.startswith("-") and not has_negative_labels
        is_marker = _is_marker(label) and not has_marker_labels
        if is_frequent or is_negative or is_marker:
            return (
                f"the label {quote_value(label)} of {count:,} of the {len(test_y):,} test rows "
                f"does not occur in {suffix}"
            )
    return None


def _is_marker(label: str) -> bool:
    """Return whether `label` is punctuation such as "?", or a word for an unknown label."""
    return _PLACEHOLDER_PATTERN.fullmatch(label) is not None


def _describe_constant_labels(train_y: np.ndarray, test_y: np.ndarray) -> str | None:
    """Describe test rows that all have one label, if the training rows make that improbable."""
    label = test_y.ravel()[:1].tolist()[0]
    if len(test_y) < _MIN_ROW_COUNT or (test_y != label).any():
        return None
    has_label = (train_y == label).reshape(len(train_y), -1).all(axis=1)
    if has_label.mean() ** len(test_y) >= _MAX_CONSTANT_PROBABILITY:
        return None
    return (
        f"all {len(test_y):,} test rows have the label {quote_value(label)}, "
        f"but only {has_label.sum():,} of the {len(train_y):,} training rows do"
    )
