"""Loaders that turn row indices into the input and target tensors of a batch."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch

from workloads.common.type_aliases import Array
from workloads.data import Dataset, DataSplit
from workloads.models.array_backend import ArrayBackend
from workloads.torch import batches
from workloads.torch.batches import Batch

type SplitName = Literal["train", "test"]
# Each call returns new tensors, because a module may modify its input in place.
type BatchFactory = Callable[[], Batch]

# Data augmentation is seeded differently from the forward pass, or dropout would reuse its samples.
_AUGMENTATION_SEED_MASK = 0x5BD1E995


class InputEncoding(Enum):
    """The values and shape in which a module receives the features."""

    PREPROCESSED = auto()  # scaled floats, shaped as for the built-in models
    RAW_INTEGER = auto()  # the values and shape in the source file, as int64
    RAW_FLOAT = auto()  # likewise, in the workload's dtype


class InputFormat(NamedTuple):
    """How the data is passed to a module and its loss. The defaults match the built-in models.

    Attributes:
        encoding: The encoding of the features.
        has_raw_labels: Whether targets are the source file's numbers instead of class indices.
        has_label_column: Whether targets have the shape (batch, 1) instead of (batch,).
        has_float_labels: Whether targets have the workload's dtype instead of int64.
        is_channels_last: Whether images use the channels-last memory format, which speeds up
            convolutions. Their shape is unchanged.
    """

    encoding: InputEncoding = InputEncoding.PREPROCESSED
    has_raw_labels: bool = False
    has_label_column: bool = False
    has_float_labels: bool = False
    is_channels_last: bool = False


class BatchLoader:
    """The base class of the loaders.

    Attributes:
        row_bytes: The memory per row that a `BatchFactory` retains; by default one row index.
    """

    row_bytes = 8

    def __init__(
        self, backend: ArrayBackend, data: Dataset, dtype: str, input_format: InputFormat
    ) -> None:
        self._backend = backend
        self._data = data
        self._dtype = dtype
        self._format = input_format

    def prepare_batch(self, split: SplitName, rows: np.ndarray, seed: int) -> BatchFactory:
        """Return a factory of the batch of `rows`. `seed` determines any data augmentation.

        Call this inside `GlobalRngs.fork_rng`, while no replica is running.
        """
        raise NotImplementedError

    def _apply_memory_format(self, x: torch.Tensor) -> torch.Tensor:
        if not self._format.is_channels_last:
            return x
        flat_x = x.permute(0, 2, 3, 1).reshape(-1)
        return flat_x.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)


class ArrayLoader(BatchLoader):
    """Gathers each batch on demand from arrays that stay on the device."""

    def __init__(
        self, backend: ArrayBackend, data: Dataset, dtype: str, input_format: InputFormat
    ) -> None:
        super().__init__(backend, data, dtype, input_format)
        self._label_dtype = dtype if input_format.has_float_labels else "int64"
        splits = {"train": data.train, "test": data.test}
        self._arrays = {name: self._upload_split(split) for name, split in splits.items() if split}

    def prepare_batch(self, split: SplitName, rows: np.ndarray, seed: int) -> BatchFactory:
        return partial(self._gather_batch, *self._arrays[split], rows)

    def _upload_split(self, split: DataSplit) -> tuple[Array, Array]:
        """Return the features and the targets of `split`, on the device."""
        is_preprocessed = self._format.encoding is InputEncoding.PREPROCESSED
        features = split.x if is_preprocessed else get_raw_features(split)
        targets = split.y
        if self._format.has_raw_labels:
            targets = np.array(self._data.classes).astype(np.float64)[targets]
        if self._format.has_label_column:
            targets = targets[:, None]
        return self._backend.upload_shared(features), self._backend.upload(targets)

    def _gather_batch(self, features: Array, targets: Array, rows: np.ndarray) -> Batch:
        device_rows = self._backend.upload(rows)
        y = self._backend.take(targets, device_rows, self._label_dtype)
        return self._apply_memory_format(self._gather_inputs(features, device_rows)), as_tensor(y)

    def _gather_inputs(self, features: Array, rows: Array) -> torch.Tensor:
        data = self._data
        encoding = self._format.encoding
        row_shape = data.source_shape.x if data.source_shape else features.shape[1:]
        if encoding is InputEncoding.PREPROCESSED:
            x = self._backend.take(features, rows, self._dtype, data.scale, data.shift)
            return as_tensor(x.reshape(-1, *(data.image_shape or row_shape)))
        dtype = "int64" if encoding is InputEncoding.RAW_INTEGER else self._dtype
        x = self._backend.take(features, rows, dtype)
        if data.source_shape and data.source_shape.has_moved_channels and data.image_shape:
            # The source file has the channel axis last.
            return as_tensor(x.reshape(-1, *data.image_shape)).permute(0, 2, 3, 1).contiguous()
        return as_tensor(x.reshape(-1, *row_shape))


class DatasetLoader(BatchLoader):
    """Collates each batch from a user's `Dataset` in advance, once for all runs."""

    def __init__(
        self, backend: ArrayBackend, data: Dataset, dtype: str, input_format: InputFormat
    ) -> None:
        super().__init__(backend, data, dtype, input_format)
        self._device = get_device_name(backend)
        self.row_bytes = batches.count_bytes(data.torch_datasets.load_batch([0], seed=0))

    def prepare_batch(self, split: SplitName, rows: np.ndarray, seed: int) -> BatchFactory:
        item_indices = getattr(self._data, split).x[rows, 0].tolist()
        x, y = self._data.torch_datasets.load_batch(item_indices, seed ^ _AUGMENTATION_SEED_MASK)
        x = self._apply_memory_format(batches.map_tensors(self._cast_floats, x))
        return partial(batches.map_tensors, self._copy_to_device, (x, y))

    def _cast_floats(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(getattr(torch, self._dtype)) if tensor.is_floating_point() else tensor

    def _copy_to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, copy=True)


def make_batch_loader(
    backend: ArrayBackend, data: Dataset, dtype: str, input_format: InputFormat
) -> BatchLoader:
    loader_class = DatasetLoader if data.torch_datasets else ArrayLoader
    return loader_class(backend, data, dtype, input_format)


def get_raw_features(split: DataSplit) -> np.ndarray:
    """Return the features of `split` as they were before any standardization."""
    features: np.ndarray = split.x if split.unscaled_x is None else split.unscaled_x
    return features


def get_device_name(backend: ArrayBackend) -> str:
    """Return PyTorch's name for the device of `backend`."""
    return "cpu" if backend.is_on_host else "cuda"


def as_tensor(array: Array) -> torch.Tensor:
    """Return a tensor that shares the memory of a NumPy or CuPy `array`."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)
