"""The modules and batches that inspection uses: on the CPU, and the same for every seed."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from workloads.common.errors import InputError
from workloads.common.type_aliases import Array
from workloads.data import Dataset
from workloads.models.array_backend import ArrayBackend
from workloads.plugins.loading import describe_failure
from workloads.torch import batches, modules
from workloads.torch.batch_loaders import (
    BatchFactory,
    InputFormat,
    get_raw_features,
    make_batch_loader,
)
from workloads.torch.batches import TensorTree
from workloads.torch.config import TorchOptions

PROBE_ROW_COUNT = 23  # a prime, so that no other axis is likely to have the same length
PROBE_MODULE_COUNT = 3  # a scratch module, and two for the dry run

# Hints by a substring of PyTorch's message, since its exception types are generic.
_ERROR_HINTS = {
    "does not require grad": "; to differentiate in `forward`, use `with torch.enable_grad()`",
    "dtype": "; all of the model's floats are converted to the workload's `dtype`",
}


class ProbeContext:
    """Creates modules and batches for inspection. Use it inside `GlobalRngs.fork_rng`.

    Attributes:
        options: The workload's config.
        data: The dataset.
        dry_run_modules: Two identically seeded modules, reserved for the dry run.
        has_lazy_layers: Whether a newly created module has lazy layers.
    """

    def __init__(self, options: TorchOptions, data: Dataset) -> None:
        self.options = options
        self.data = data
        self._scratch_module, *self.dry_run_modules = self._create_modules(PROBE_MODULE_COUNT)
        self.has_lazy_layers = modules.has_lazy_layers(self._scratch_module)
        self._probe_rows = _select_probe_rows(data)

    def get_scratch_module(self) -> nn.Module:
        """Return a module in eval mode, whose state the caller may modify.

        A lazy module is recreated, or it would keep the shapes of an earlier, rejected input.
        """
        if self.has_lazy_layers:
            [self._scratch_module] = self._create_modules(1)
        return self._scratch_module.eval()

    def prepare_probe_batch(self, input_format: InputFormat) -> BatchFactory:
        """Return a factory of the probe batch, which has `PROBE_ROW_COUNT` training rows."""
        return self._prepare_batch(input_format, self._probe_rows)

    def load_probe_inputs(self, input_format: InputFormat) -> TensorTree:
        inputs, _ = self.prepare_probe_batch(input_format)()
        return inputs

    def prepare_training_batch(
        self, input_format: InputFormat, batch_size: int, seed: int
    ) -> BatchFactory:
        """Return a factory of a mini-batch that is sampled uniformly from the training set."""
        rows = np.random.default_rng(seed).integers(len(self.data.train), size=batch_size)
        return self._prepare_batch(input_format, rows)

    def _create_modules(self, count: int) -> list[nn.Module]:
        return modules.create_modules(self.options.model, self.options.dtype, seed=0, count=count)

    def _prepare_batch(self, input_format: InputFormat, rows: np.ndarray) -> BatchFactory:
        loader = make_batch_loader(ArrayBackend(), self.data, self.options.dtype, input_format)
        return loader.prepare_batch("train", rows, seed=int(rows[0]))


def _select_probe_rows(data: Dataset) -> np.ndarray:
    """Return the rows with the extreme features and targets, plus random ones, sorted by label."""
    y = data.train.y
    tables = [get_raw_features(data.train)]
    if y.size:
        target_table = y.reshape(len(y), y[0].size)
        tables += [target_table, target_table.sum(axis=1, keepdims=True)]
    extreme_rows = [
        flat_index // table.shape[1]
        for table in tables
        for flat_index in (table.argmin(), table.argmax())
    ]
    random_row_count = PROBE_ROW_COUNT - len(extreme_rows)
    random_rows = np.random.default_rng(0).integers(len(y), size=random_row_count)
    rows: Array = np.concatenate([extreme_rows, random_rows])
    if y.ndim > 1:
        return rows
    labels: Array = y[rows]
    return rows[np.argsort(labels, kind="stable")]


def disable_grad[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` with `torch.no_grad`, preserving its signature for mypy."""
    decorated_function: Callable[P, T] = torch.no_grad()(function)
    return decorated_function


def make_call_error(
    subject: str, arguments: object, cause: Exception, *, code: str, key: str | None = None
) -> InputError:
    """Return an error that says that `subject`, which is user code, raised on `arguments`."""
    hint = next((hint for substring, hint in _ERROR_HINTS.items() if substring in str(cause)), "")
    message = f"{subject} failed on {batches.format_shapes(arguments)}: {describe_failure(cause)}"
    error = InputError(message + hint, code=code, key=key)
    error.__cause__ = cause
    return error
