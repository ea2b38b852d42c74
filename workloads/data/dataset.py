"""The in-memory form of a dataset, which every model reads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class DataSplit:
    """The training rows or the test rows of a dataset.

    Attributes:
        x: The features, with shape (rows, features): a C-contiguous uint8, float32 or float64
            array, or a SciPy CSR array.
        y: int32 indices into `Dataset.classes`, or float64 regression targets. With several
            targets per row, they have the source's dtype and shape.
        site: int32 indices into `Dataset.sites`, if the rows have sites.
        unscaled_x: A table's `x` without standardization, which a PyTorch module may need.
    """

    x: Any
    y: np.ndarray
    site: np.ndarray | None = None
    unscaled_x: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)


@dataclass(frozen=True)
class SourceShape:
    """The shape of one row in the source file, which a PyTorch module may expect."""

    x: tuple[int, ...]
    y: tuple[int, ...] = ()
    has_moved_channels: bool = False  # the file is channels-last, and `DataSplit.x` channels-first


@dataclass(frozen=True)
class Dataset:
    """Training and test rows with their metadata. A model's input is `x * scale + shift`.

    Attributes:
        train: The training rows.
        test: The test rows, if there are any.
        checksum: The SHA-256 of the contents of the source files. It is part of run ids.
        classes: The class names; empty for regression.
        feature_names: The feature names, if the source has them.
        sites: The site names.
        image_shape: (channels, height, width), if the rows are images.
        scale: The factor applied to `x`.
        shift: The offset added after scaling.
        source_shape: The shape of a row before it was flattened.
        columns: A table's feature columns until they are encoded. `x` then holds row indices.
        torch_datasets: The user's PyTorch datasets. `x` then holds item indices.
    """

    train: DataSplit
    test: DataSplit | None
    checksum: str
    classes: tuple[str, ...] = ()
    feature_names: tuple[str, ...] = ()
    sites: tuple[str, ...] = ()
    image_shape: tuple[int, int, int] | None = None
    scale: float = 1.0
    shift: float = 0.0
    source_shape: SourceShape | None = None
    columns: dict[str, pd.Series] | None = None
    torch_datasets: Any = None  # its class is in `workloads.torch`, a higher layer
