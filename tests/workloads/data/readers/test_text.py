import pytest

from tests.helpers import raises_error
from workloads.data import load_dataset
from workloads.data.sources import TextSource


def load_text(path, **options):
    """Load `path` in rows of three bytes, by default without holding out any."""
    options = {"test_fraction": 0, "any_shape": True} | options
    return load_dataset(TextSource(path=path, context=3), task="classes", **options)


@pytest.mark.parametrize("content", [b"ab\ncd\xc3\xa9f", b"\xef\xbb\xbfab\r\ncd\xc3\xa9f"])
def test_target_is_next_byte_regardless_of_bom_and_newlines(write_file, content):
    train = load_text(write_file(content, "a.txt")).train
    assert list(map(bytes, train.x)) == [b"ab\n", b"cd\xc3"]
    assert list(map(bytes, train.y)) == [b"b\nc", b"d\xc3\xa9"]


def test_files_in_directory_are_sites(write_file, tmp_path):
    for name, text in {"b.txt": "b" * 31, "nested/a": "a" * 16, ".DS_Store": "\0"}.items():
        write_file(text, name)
    data = load_text(tmp_path, site_column="file", test_fraction=0.2)
    assert data.sites == ("b.txt", "nested/a")
    assert (data.train.site.tolist(), data.test.site.tolist()) == ([0] * 8 + [1] * 4, [0, 0, 1])
    assert (data.train.y == ord("b") - data.train.site[:, None]).all()


@pytest.mark.parametrize(
    ("content", "options", "code", "mentions"),
    [
        (b"abc", {}, "text_too_short", ["3 bytes"]),
        ("abcdef".encode("utf-16"), {}, "invalid_encoding", []),
        (b"abcdef", {"site_column": "author"}, "missing_column", ["'author'"]),
        (b"abcdef", {"any_shape": False}, "unsupported_data", ["`torch`"]),
    ],
)
def test_invalid_text_is_rejected(write_file, content, options, code, mentions):
    with raises_error(code, mentions=mentions):
        load_text(write_file(content, "a.txt"), **options)
