import gzip
import os

import pytest

from tests.helpers import raises_error
from workloads.io import files, limits
from workloads.io.tabular.reader import read_table


def test_missing_file_suggests_closest_name(write_file):
    directory = write_file("1", "data.csv").parent
    with raises_error("file_not_found", mentions=["dta.csv", "'data.csv'"]):
        read_table(directory / "dta.csv")


def test_directory_is_rejected(tmp_path):
    with raises_error("not_a_file"):
        read_table(tmp_path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with raises_error("not_a_file"):
        read_table(tmp_path / "pipe")


def test_workbook_is_rejected(write_file):
    with raises_error("unsupported_format", mentions="data.xlsx"):
        read_table(write_file(b"PK\x03\x04", "data.xlsx"))


def test_truncated_gzip_file_is_rejected(write_file):
    content = gzip.compress(b"a,b\n1,2\n3,4\n")[:-9]
    with raises_error("corrupt_file", mentions="data.csv.GZ"):
        read_table(write_file(content, "data.csv.GZ"))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("a\n1\né\n".encode("latin-1"), id="latin-1"),
        pytest.param("a\n1\n".encode("utf-16"), id="utf-16"),
        pytest.param(b"a\n" + b"1\n" * 3_000_000 + b"\xe9\n", id="invalid byte in the last chunk"),
    ],
)
def test_non_utf8_text_is_rejected(write_file, content):
    with raises_error("invalid_encoding", mentions="data.csv"):
        read_table(write_file(content))


def test_byte_limit_applies_after_decompression(write_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    path = write_file(gzip.compress(b"1\n" * 501), "a.gz")
    assert path.stat().st_size < 1000
    with raises_error("limit_exceeded", mentions="1,000"):
        read_table(path)


@pytest.mark.parametrize("chunk_bytes", [1, 2, 3, 1000])
@pytest.mark.parametrize("content", [b"", b"a", b"a\n", b"a\r\nb\r\n", b"a\rb\n\r\n\rc"])
def test_line_count_is_independent_of_chunk_size(write_file, monkeypatch, content, chunk_bytes):
    monkeypatch.setattr(files, "_CHUNK_BYTES", chunk_bytes)
    assert files.count_lines(write_file(content)) == len(content.splitlines())
