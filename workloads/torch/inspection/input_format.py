"""Inference of the `InputFormat` that a module and its loss expect, by trying the candidates."""

import itertools
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from workloads.common.errors import InputError
from workloads.torch import batches, losses
from workloads.torch.batch_loaders import InputEncoding, InputFormat, get_raw_features
from workloads.torch.batches import TensorTree
from workloads.torch.inspection.probe_context import (
    PROBE_ROW_COUNT,
    ProbeContext,
    disable_grad,
    make_call_error,
)
from workloads.torch.losses import LossFunction

_DEFAULT_FORMAT = InputFormat()
_LOOKUP_FUNCTIONS = (
    functional.embedding,
    functional.embedding_bag,
    torch.embedding,
    functional.one_hot,
)
_INDEXING_FUNCTIONS = (torch.Tensor.__getitem__, torch.Tensor.index_select, torch.index_select)
# Functions whose names contain one of these return shapes or positions, not their input's values.
_VALUE_DISCARDING_NAMES = (
    "_like",
    "_as",
    "new_",
    "arg",
    "topk",
    "sort",
    "bucketize",
    "searchsorted",
)
_PERMUTATION_COUNT = 4


class _IndexUseDetector(TorchFunctionMode):  # type: ignore[misc]  # mypy skips torch.
    """Detects the use of input values as indices, such as token ids, by taint tracking.

    A tensor is tainted if it is computed from `inputs` without involving any parameter.

    Attributes:
        max_index: The largest tainted value that was used as an index, or None if none was.
    """

    def __init__(self, inputs: TensorTree) -> None:
        super().__init__()
        self._tainted = {id(inputs): inputs}  # The references keep the ids from being reused.
        self.max_index: int | None = None

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        operands = batches.get_tensors((args, kwargs))
        tainted_operands = [tensor for tensor in operands if id(tensor) in self._tainted]
        is_table_indexing = function in _INDEXING_FUNCTIONS and args[0].is_floating_point()
        if function in _LOOKUP_FUNCTIONS or is_table_indexing:
            for tensor in tainted_operands:
                if tensor.dtype in (torch.int64, torch.int32) and tensor.numel():
                    self.max_index = max(self.max_index or 0, int(tensor.max()))

        result = function(*args, **kwargs)
        has_parameter = any(isinstance(tensor, nn.Parameter) for tensor in operands)
        function_name = getattr(function, "__name__", "")
        discards_values = any(name in function_name for name in _VALUE_DISCARDING_NAMES)
        if tainted_operands and not has_parameter and not discards_values:
            for tensor in batches.get_tensors(result):
                if tensor.dtype != torch.bool:
                    self._tainted[id(tensor)] = tensor
        return result


def infer_input_format(context: ProbeContext) -> tuple[InputFormat, LossFunction | None]:
    """Return the input format, and the task's default loss, or None if the user has set one."""
    errors = []
    for candidate in _find_accepted_encodings(context):
        try:
            input_format, task_loss = _infer_label_format(context, candidate)
        except InputError as error:
            errors.append(error)
        else:
            loss = losses.make_loss(context.options, task_loss)
            return _try_channels_last(context, input_format, loss), task_loss
    raise errors[0]


@disable_grad
def _find_accepted_encodings(context: ProbeContext) -> list[InputFormat]:
    """Return a format for each encoding on which `forward` succeeds, the most likely first."""
    candidates = _list_encodings(context)
    errors = {}
    max_indices = {}  # of the candidates whose values the module uses as indices
    for candidate in candidates:
        inputs = context.load_probe_inputs(candidate)
        call_module = batches.make_caller(context.get_scratch_module(), inputs)
        detector = _IndexUseDetector(inputs)
        try:
            with detector:
                call_module(inputs)
        except Exception as error:
            errors[candidate] = make_call_error(
                "the model", inputs, error, code="forward_failed", key="workload.model"
            )
        if detector.max_index is not None:
            max_indices[candidate] = detector.max_index
    if max_indices and context.options.standardize:
        raise InputError(
            "the model uses its inputs as token indices, so remove `standardize`",
            code="standardized_tokens",
            key="workload.standardize",
        )

    ranked = _rank_encodings(context, candidates, max_indices, errors.keys())
    accepted = [candidate for candidate in ranked if candidate not in errors]
    if not accepted:
        raise errors[ranked[0]]
    return accepted


def _list_encodings(context: ProbeContext) -> list[InputFormat]:
    """Return a format for each encoding that applies to the data, starting with the default."""
    data = context.data
    has_no_raw_form = data.torch_datasets or (data.image_shape and not data.source_shape)
    if has_no_raw_form or context.options.standardize:
        return [_DEFAULT_FORMAT]
    tables = [get_raw_features(split) for split in (data.train, data.test) if split]
    candidates = [_DEFAULT_FORMAT]
    if all(table.dtype.kind == "u" or (table == np.floor(table)).all() for table in tables):
        candidates.append(InputFormat(InputEncoding.RAW_INTEGER))
    candidates.append(InputFormat(InputEncoding.RAW_FLOAT))
    return candidates


def _rank_encodings(
    context: ProbeContext,
    candidates: list[InputFormat],
    max_indices: Mapping[InputFormat, int],
    failed_candidates: Collection[InputFormat],
) -> list[InputFormat]:
    """Return the plausible `candidates`, the most likely first.

    If the module uses its inputs as indices, only the encodings in which it does are plausible.
    """
    token_formats = [candidate for candidate in max_indices if candidate != _DEFAULT_FORMAT]
    # Scaled token ids truncate to 0 or 1. Larger indices mean that the module quantizes pixels.
    if max_indices.get(_DEFAULT_FORMAT, 0) > 1:
        token_formats.append(_DEFAULT_FORMAT)
    if token_formats:
        return token_formats
    accepts_default_and_raw = (
        len(candidates) > 1
        and candidates[0] not in failed_candidates
        and candidates[-1] not in failed_candidates
    )
    if accepts_default_and_raw and _is_sensitive_to_channel_axis(context):
        return candidates[::-1]
    return candidates


def _is_sensitive_to_channel_axis(context: ProbeContext) -> bool:
    """Return whether adding an image's channel axis to 2-D rows changes the module's outputs.

    Such rows may be sequences, for which `x.mean(1)`, say, would then reduce the wrong axis.
    """
    images: torch.Tensor = context.load_probe_inputs(_DEFAULT_FORMAT)
    source_shape = context.data.source_shape
    if not source_shape or len(source_shape.x) != 2:
        return False
    with suppress(Exception):
        module = context.get_scratch_module()
        outputs = []
        for inputs in (images, images[:, 0]):
            torch.default_generator.manual_seed(0)
            outputs.append(batches.get_tensors(module(inputs.clone()))[0].flatten())
        if outputs[0].shape != outputs[1].shape:
            return True
        return not torch.allclose(*outputs, rtol=1e-3, atol=1e-5)
    return False


@disable_grad
def _infer_label_format(
    context: ProbeContext, input_format: InputFormat
) -> tuple[InputFormat, LossFunction | None]:
    """Return `input_format` with its label fields set, and the task's loss if it is used."""
    options = context.options
    inputs = context.load_probe_inputs(input_format)
    call_module = batches.make_caller(context.get_scratch_module(), inputs)
    outputs = call_module(inputs)
    candidates = _list_label_formats(context, input_format, batches.find_scores(outputs))
    if not options.loss:
        candidates = candidates[:1]  # The default losses are defined for the most likely format.
    broadcasting_candidates = []
    errors = []
    for candidate in candidates:
        batch = context.prepare_probe_batch(candidate)()
        _, targets = batch
        task_loss = None
        if not options.loss:
            task_loss = losses.select_task_loss(options.task, call_module, batch, outputs)
        loss = losses.wrap_with_cloning(losses.make_loss(options, task_loss))
        try:
            # PyTorch warns of broadcasting, which is tested for here.
            with warnings.catch_warnings(action="ignore"):
                loss(outputs, targets)
                if task_loss or _is_sensitive_to_target_order(loss, outputs, targets):
                    return candidate, task_loss
        except Exception as error:
            errors.append(
                make_call_error(
                    "the loss", (outputs, targets), error, code="loss_failed", key="workload.loss"
                )
            )
        else:
            broadcasting_candidates.append(candidate)
    if not broadcasting_candidates:
        raise errors[0]
    return broadcasting_candidates[0], None


def _list_label_formats(
    context: ProbeContext, input_format: InputFormat, scores: torch.Tensor | None
) -> list[InputFormat]:
    """Return `input_format` with each applicable label format, the most likely first."""
    data = context.data
    if data.torch_datasets:
        return [input_format]
    y = data.train.y
    prefers_floats = context.options.task != "classes" or (y.ndim > 1 and y.dtype.kind == "f")
    raw_labels = _parse_integer_labels(data.classes)
    if scores is not None and scores.numel() == PROBE_ROW_COUNT and _is_ordinal(data.classes):
        # One output per row cannot distinguish many classes, so this is a regression.
        prefers_floats = True
        raw_label_choices = [True]
    elif raw_labels and not prefers_floats:
        # Prefer the raw labels if the module has an output for each of them.
        output_count = scores.shape[-1] if scores is not None and scores.ndim == 2 else 0
        raw_label_choices = [True, False] if max(raw_labels) < output_count else [False, True]
    else:
        raw_label_choices = [False]
    requires_floats = prefers_floats and (y % 1).any()
    float_choices = [True] if requires_floats else [prefers_floats, not prefers_floats]
    column_choices = [False, True] if y.ndim == 1 else [False]
    return [
        input_format._replace(
            has_raw_labels=is_raw, has_float_labels=is_float, has_label_column=is_column
        )
        for is_raw, is_float, is_column in itertools.product(
            raw_label_choices, float_choices, column_choices
        )
    ]


def _parse_integer_labels(classes: tuple[str, ...]) -> list[int]:
    """Return `classes` as integers if they are valid indices other than 0, 1, 2, ..., else []."""
    if not all(name.isdecimal() or name == str(batches.IGNORE_INDEX) for name in classes):
        return []
    labels = [int(name) for name in classes]
    return [] if labels == list(range(len(labels))) else labels


def _is_ordinal(classes: tuple[str, ...]) -> bool:
    """Return whether there are more than two `classes`, all of them numbers."""
    return len(classes) > 2 and all(re.fullmatch(r"-?[\d.]+", name) for name in classes)


def _is_sensitive_to_target_order(
    loss: LossFunction, outputs: TensorTree, targets: torch.Tensor
) -> bool:
    """Return whether permuting `targets` changes the loss, or True if that cannot be tested.

    It does not if the loss broadcasts a column against a row, pairing all outputs and targets.
    """
    with suppress(Exception):
        with batches.replace_scores(outputs, torch.rand_like(batches.get_scores(outputs))):
            values = [
                loss(outputs, targets[torch.randperm(len(targets))])
                for _ in range(_PERMUTATION_COUNT)
            ]
        return not torch.allclose(min(values), max(values), rtol=1e-5)
    return True


def _try_channels_last(
    context: ProbeContext, input_format: InputFormat, loss: LossFunction
) -> InputFormat:
    """Return `input_format` as channels-last if the module is convolutional and supports that."""
    module = context.get_scratch_module()
    inputs = context.load_probe_inputs(input_format)
    has_convolution = any(isinstance(layer, nn.Conv2d) for layer in module.modules())
    has_images = (
        isinstance(inputs, torch.Tensor) and inputs.ndim == 4 and inputs.is_floating_point()
    )
    if not (has_convolution and has_images):
        return input_format
    channels_last_format = input_format._replace(is_channels_last=True)
    with suppress(Exception):  # `Tensor.view` fails on this memory format.
        for is_training in (False, True):
            batch: tuple[torch.Tensor, torch.Tensor]
            batch = context.prepare_probe_batch(channels_last_format)()
            images, targets = batch
            loss(module.train(is_training)(images[:2]), targets[:2]).backward()
        return channels_last_format
    return input_format
