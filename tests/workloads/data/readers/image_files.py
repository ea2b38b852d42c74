"""Builders of tiny IDX and CIFAR-10 files."""

import gzip
import io
import struct
import tarfile


def encode_idx(shape, values):
    return struct.pack(f">I{len(shape)}I", 0x800 + len(shape), *shape) + bytes(values)


def make_idx_files(first_pixel=0):
    """Return the files of an MNIST-like dataset by name: two training images and a test image."""
    contents = {
        "train-images-idx3-ubyte.gz": encode_idx((2, 2, 3), range(first_pixel, first_pixel + 12)),
        "train-labels-idx1-ubyte.gz": encode_idx((2,), [1, 0]),
        "t10k-images-idx3-ubyte.gz": encode_idx((1, 2, 3), [255] * 6),
        "t10k-labels-idx1-ubyte.gz": encode_idx((1,), [1]),
    }
    return {name: gzip.compress(content, mtime=0) for name, content in contents.items()}


def make_cifar_record(label):
    """Return a record whose red, green and blue planes are 10 + `label`, 20 and 30."""
    return bytes([label] + [10 + label] * 1024 + [20] * 1024 + [30] * 1024)


def make_cifar_batches():
    """Return the batch files by name, with the training labels 0 to 4 and test labels 4 and 0."""
    batches = {f"data_batch_{label + 1}.bin": make_cifar_record(label) for label in range(5)}
    batches["test_batch.bin"] = make_cifar_record(4) + make_cifar_record(0)
    return {f"cifar-10-batches-bin/{name}": content for name, content in batches.items()}


def make_tar(files):
    """Return a tar archive of `files` in reverse order, which a reader must not depend on."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in reversed(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
