import hashlib

import pytest

from tests.helpers import raises_error
from tests.workloads.data.readers.image_files import make_idx_files
from tests.workloads.data.support import load_classes


def test_datasets_are_downloaded_once_and_cached_separately(dataset_server):
    dataset_server.add_dataset("mnist", make_idx_files())
    dataset_server.add_dataset("fashion-mnist", make_idx_files(first_pixel=100))
    for _ in range(2):
        data = load_classes("mnist")
        assert data.train.x.tolist() == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]
        assert (data.train.y.tolist(), data.test.y.tolist()) == ([1, 0], [1])
        assert (data.image_shape, data.test.x[0, 0] * data.scale) == ((1, 2, 3), 1)
        assert load_classes("fashion-mnist").train.x[0, 0] == 100
        dataset_server.files.clear()  # the second iteration must use the cache


def test_progress_bar_is_shown_on_terminal(dataset_server, monkeypatch, capsys):
    dataset_server.add_dataset("mnist", make_idx_files())
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    load_classes("mnist")
    assert "train-images" in capsys.readouterr().err


def test_system_directory_is_used_without_download(dataset_server, write_file, tmp_path):
    files = make_idx_files(first_pixel=50)
    for name, content in files.items():
        write_file(content, f"system/{name}")
    dataset_server.add_dataset("fashion-mnist", make_idx_files(), tmp_path / "system")
    dataset_server.files.clear()
    data = load_classes("fashion-mnist")
    assert data.train.x[0, 0] == 50
    assert data.checksum == hashlib.sha256(b"".join(files.values())).hexdigest()


@pytest.mark.parametrize(
    ("response", "code", "mentions"),
    [(None, "download_failed", ["HTTPError"]), (b"wrong", "checksum_mismatch", [])],
)
def test_failed_download_lists_missing_files_and_cache_directory(
    dataset_server, write_file, tmp_path, response, code, mentions
):
    name = "t10k-labels-idx1-ubyte.gz"
    dataset_server.add_dataset("mnist", make_idx_files())
    dataset_server.files[f"/mnist/{name}"] = response
    with raises_error(code, mentions=[str(tmp_path / "cache" / "mnist"), *mentions]) as caught:
        load_classes("mnist")
    urls = [line.strip() for line in str(caught.value).splitlines()[1:]]
    assert urls == [f"http://127.0.0.1:{dataset_server.server_port}/mnist/{name}"]

    write_file(make_idx_files()[name], f"cache/mnist/{name}")
    assert len(load_classes("mnist").test) == 1
