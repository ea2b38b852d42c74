"""Downloading and caching the public image datasets."""

import os
from dataclasses import dataclass
from pathlib import Path

lazy import pooch
lazy from rich.console import Console
lazy from rich.progress import DownloadColumn, Progress

from workloads.common.errors import InputError

_CHUNK_BYTES = 2**16
_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class DownloadSpec:
    """Where to get the files of a dataset.

    Attributes:
        base_url: The prefix of each file's URL.
        checksums: The SHA-256 of each file, by file name.
        system_directory: The directory in which a system package installs the files.
    """

    base_url: str
    checksums: dict[str, str]
    system_directory: Path | None = None


IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"

_MNIST_CHECKSUMS = (
    "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
)
_FASHION_MNIST_CHECKSUMS = (
    "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
)
DOWNLOAD_SPECS = {
    "mnist": DownloadSpec(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        dict(zip(IDX_FILES, _MNIST_CHECKSUMS, strict=True)),
    ),
    "fashion-mnist": DownloadSpec(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        dict(zip(IDX_FILES, _FASHION_MNIST_CHECKSUMS, strict=True)),
        Path("/usr/share/datasets/fashion-mnist"),
    ),
    "cifar10": DownloadSpec(
        "https://www.cs.toronto.edu/~kriz/",
        {CIFAR_ARCHIVE: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
}


def fetch_dataset(kind: str) -> Path:
    """Return a directory with the files of the dataset `kind`.

    This is the system package's directory if it is complete. Otherwise it is the cache, into which
    missing files are downloaded.
    """
    spec = DOWNLOAD_SPECS[kind]
    if spec.system_directory and not _find_missing_files(spec, spec.system_directory):
        return spec.system_directory
    directory = _get_cache_directory() / kind
    for name in _find_missing_files(spec, directory):
        try:
            _download_file(spec.base_url + name, spec.checksums[name], directory / name)
        except (OSError, ValueError) as error:
            raise _make_download_error(kind, directory, error) from error
    return directory


def _get_cache_directory() -> Path:
    return Path(os.environ.get("DES_CACHE") or pooch.os_cache("dude-des")).expanduser()


def _find_missing_files(spec: DownloadSpec, directory: Path) -> list[str]:
    return [name for name in spec.checksums if not os.path.isfile(directory / name)]


def _download_file(url: str, sha256: str, path: Path) -> None:
    """Download `url`. `path` is created only once the file is complete and matches `sha256`."""
    pooch.get_logger().setLevel("WARNING")
    progress_bar = _ProgressBar(path.name)
    downloader = pooch.HTTPDownloader(
        progressbar=progress_bar, chunk_size=_CHUNK_BYTES, timeout=_TIMEOUT_SECONDS
    )
    with progress_bar.progress:
        pooch.retrieve(url, sha256, path.name, path.parent, downloader=downloader)


def _make_download_error(kind: str, directory: Path, error: Exception) -> InputError:
    """Return an error that lists the files to download manually."""
    if type(error) is ValueError:  # pooch raises exactly this type; network errors are subclasses
        code = "checksum_mismatch"
        cause = "a file has the wrong checksum"
    else:
        code = "download_failed"
        cause = getattr(error, "strerror", None) or type(error).__name__
    spec = DOWNLOAD_SPECS[kind]
    urls = "".join(f"\n  {spec.base_url}{name}" for name in _find_missing_files(spec, directory))
    return InputError(
        f"could not download {kind} ({cause}). Put these files in {directory}, "
        f"or set the data's `path` to a directory with the complete dataset:{urls}",
        code=code,
    )


class _ProgressBar:
    """Adapts a Rich progress bar to pooch's tqdm-style interface. It shows only on a terminal."""

    def __init__(self, description: str) -> None:
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns(), DownloadColumn())
        self.progress = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self._task_id = self.progress.add_task(description, total=None)
        self.total = 0  # pooch sets it to the file's size

    def update(self, byte_count: int) -> None:
        self.progress.update(self._task_id, advance=byte_count, total=self.total or None)

    def reset(self) -> None:
        self.progress.reset(self._task_id)

    def close(self) -> None:
        self.progress.remove_task(self._task_id)
