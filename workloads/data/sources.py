"""The data sources that a scenario can name. Their docstrings generate docs/reference.md."""

from typing import Annotated, Literal

from pydantic import Field

from workloads.common.config_base import BaseConfig, PositiveInt, ResolvedPath, TaggedUnion
from workloads.data.base import DataSource, LoadOptions, TableOptions
from workloads.data.dataset import Dataset
from workloads.data.readers import images, npz, text
lazy from workloads.data.readers import libsvm, table


class DigitsSource(DataSource):
    """1,797 handwritten digits of 8×8 pixels, which come with scikit-learn."""

    kind: Literal["digits"] = "digits"
    """The kind of data."""

    def _read_files(self) -> Dataset:
        return images.read_digits()


class MnistSource(DataSource):
    """70,000 handwritten digits of 28×28 pixels."""

    kind: Literal["mnist"] = "mnist"
    """The kind of data."""
    path: ResolvedPath | None = None
    """A directory with the four IDX files. By default they are downloaded once."""

    def _read_files(self) -> Dataset:
        return images.read_idx_dataset(self.kind, self.path)


class FashionMnistSource(DataSource):
    """70,000 images of clothes, of 28×28 pixels."""

    kind: Literal["fashion-mnist"] = "fashion-mnist"
    """The kind of data."""
    path: ResolvedPath | None = None
    """A directory with the four IDX files. By default Debian's copy, or else a download."""

    def _read_files(self) -> Dataset:
        return images.read_idx_dataset(self.kind, self.path)


class Cifar10Source(DataSource):
    """60,000 colour images of 32×32 pixels, in ten classes."""

    kind: Literal["cifar10"] = "cifar10"
    """The kind of data."""
    path: ResolvedPath | None = None
    """cifar-10-binary.tar.gz, or a directory with it or its files. By default it is downloaded."""

    def _read_files(self) -> Dataset:
        return images.read_cifar(self.path)


class LibsvmSource(DataSource):
    """Lines of `label index:value ...`, plain or compressed with gzip, bzip2 or xz."""

    kind: Literal["libsvm"] = "libsvm"
    """The kind of data."""
    path: ResolvedPath
    """The file of training rows."""
    test_path: ResolvedPath | None = None
    """A file of test rows. Without it, some rows are held out."""

    def _read_files(self) -> Dataset:
        return libsvm.read_libsvm(self.path, self.test_path)


class NpzSource(DataSource):
    """NumPy arrays `x` and `y`, and optionally `x_test` and `y_test`."""

    kind: Literal["npz"] = "npz"
    """The kind of data."""
    path: ResolvedPath
    """The file that `numpy.savez` wrote."""
    channels: Literal["first", "last"] | None = None
    """Whether images are (n, c, h, w) or (n, h, w, c), if their shape is ambiguous."""

    def read_dataset(self, options: LoadOptions) -> Dataset:
        return npz.read_npz(self.path, self.channels, options)


class TableSource(TableOptions):
    """A CSV, Parquet or JSON table with one example per row."""

    def read_dataset(self, options: LoadOptions) -> Dataset:
        return table.read_table_dataset(self, options)


class TextSource(DataSource):
    """For a `torch` workload: UTF-8 text, in which each byte is predicted from those before it."""

    kind: Literal["text"] = "text"
    """The kind of data."""
    path: ResolvedPath
    """A file, or a directory of files, whose names are the column `file`."""
    context: Annotated[PositiveInt, Field(le=2**20)] = 64
    """The number of bytes per row."""

    def read_dataset(self, options: LoadOptions) -> Dataset:
        return text.read_text_dataset(self.path, self.context, options)


DATA_SOURCES: dict[str, type[BaseConfig]] = {
    "digits": DigitsSource,
    "fashion-mnist": FashionMnistSource,
    "mnist": MnistSource,
    "cifar10": Cifar10Source,
    "libsvm": LibsvmSource,
    "npz": NpzSource,
    "table": TableSource,
    "text": TextSource,
}
DataSourceField = Annotated[DataSource, TaggedUnion(DATA_SOURCES)]
