"""Encoding of labels as class indices or regression targets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from workloads.common.errors import InputError
from workloads.data import features
from workloads.data.dataset import Dataset
from workloads.io import limits
from workloads.io.name_matching import encode_categories, find_name_indices, format_name_list

LearningTask = Literal["binary", "classes", "regression"]

_POSITIVE_KEY = "workload.data.positive"
_MAX_FRACTIONAL_CLASSES = 20  # a few fractional labels are classes, such as half-star ratings


def encode_labels(
    data: Dataset, task: LearningTask, positive: Sequence[str], source_name: str
) -> Dataset:
    """Return `data` with its labels encoded for `task`. Classes are numbered in sorted order.

    If `positive` lists labels, they become 1 and all others 0. Rows with several targets are
    returned unchanged.
    """
    if data.train.y.ndim > 1:
        if positive:
            raise InputError(
                f"{source_name}: `positive` needs one label per row, but each row has several",
                code="multiple_targets",
                key=_POSITIVE_KEY,
            )
        return data
    y = np.concatenate([split.y for split in features.get_splits(data)])
    classes: tuple[str, ...] = ()
    if positive:
        y, classes = _encode_one_vs_rest(y, positive, source_name)
    elif task != "regression":
        y, classes = _encode_classes(y, task, source_name)
    elif y.dtype.kind not in "biuf":
        raise InputError(
            f"{source_name}: the labels are text, but regression needs numbers; "
            "use the `softmax` workload, or set `positive`",
            code="non_numeric_label",
        )
    if task == "regression":
        y = y.astype(np.float64)
        classes = ()
    return replace(features.replace_split_field(data, "y", y), classes=classes)


def _encode_classes(
    y: np.ndarray, task: LearningTask, source_name: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's class index and the class names, if their number suits `task`."""
    codes, classes = encode_categories(y)
    if len(classes) == 1:
        raise InputError(
            f"{source_name}: every label is {format_name_list(classes)}; "
            "at least two classes are needed",
            code="single_class",
        )
    summary = f"{source_name}: {len(classes):,} distinct labels ({format_name_list(classes)})"
    if y.dtype.kind == "f" and len(classes) > _MAX_FRACTIONAL_CLASSES and (y % 1).any():
        raise InputError(
            f"{summary}, which look continuous; "
            "use the `linear` workload, or `task: regression` with `mlp` or `torch`",
            code="continuous_labels",
        )
    if len(classes) > limits.MAX_CLASSES:
        raise InputError(
            f"{summary}, more than the limit of {limits.MAX_CLASSES:,} classes; check the label",
            code="limit_exceeded",
        )
    if task == "binary" and len(classes) > 2:
        raise InputError(
            f"{summary}, but a binary task needs two; list those that count as 1 under the data's "
            "`positive`, or use the `softmax` workload",
            code="non_binary_labels",
        )
    return codes, classes


def _encode_one_vs_rest(
    y: np.ndarray, positive: Sequence[str], source_name: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return 1 for each label in `positive` and 0 for others, and the two classes' names."""
    codes, labels = encode_categories(y)
    positive_indices = find_name_indices(
        positive,
        labels,
        f"{source_name}: `positive`: no row has the label",
        code="unknown_label",
        key=_POSITIVE_KEY,
    )
    class_by_label = np.zeros(len(labels), np.int32)
    class_by_label[positive_indices] = 1
    if class_by_label.all():
        raise InputError(
            f"{source_name}: `positive` lists every label; remove those that count as 0",
            code="single_class",
            key=_POSITIVE_KEY,
        )
    class_names = tuple(
        "|".join(labels[i] for i in np.flatnonzero(class_by_label == class_index))
        for class_index in (0, 1)
    )
    return class_by_label[codes], class_names
