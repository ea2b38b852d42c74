"""Saving a run's module as NumPy files, without pickle, and loading it again.

RUN.npy, which the result store writes, has the trainable weights. RUN.npz has a JSON header and the
other tensors that are specific to the run. The remaining tensors are identical in many runs, so
they are in a content-addressed file, shared-HASH.npz.
"""

import hashlib
import inspect
import io
import json
import sys
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import nn
from torch.nn.parameter import is_lazy

from workloads.common.errors import InputError
from workloads.plugins.loading import describe_failure
from workloads.torch import modules
from workloads.torch.config import FactoryPlugin
from workloads.torch.rng_state import GlobalRngs

type _Header = dict[str, Any]

_TENSOR_PREFIX = "tensor "
_HASH_LENGTH = 16
_USE_INTO_HINT = "create the module yourself and pass it as `into`"


def serialize_modules(
    factory: FactoryPlugin,
    seed: int,
    module: nn.Module,
    run_tensors: Mapping[str, Mapping[str, np.ndarray]],
) -> dict[str, bytes]:
    """Return the contents of the .npz files by file name.

    `run_tensors` maps each run id to that run's tensors. The other non-trainable tensors are read
    from `module`, which `factory` created with `seed`.
    """
    run_specific_names = next(iter(run_tensors.values()), {}).keys()
    shared_tensors = {
        name: modules.to_numpy(tensor)
        for name, tensor in modules.get_non_trainable_tensors(module).items()
        if name not in run_specific_names
    }
    shared_archive = _serialize_archive({}, shared_tensors)
    shared_file_name = f"shared-{hashlib.sha256(shared_archive).hexdigest()[:_HASH_LENGTH]}.npz"
    parameters = modules.get_trainable_parameters(module)
    header = {
        "model": factory.model_dump(mode="json"),
        "code": factory.checksum,
        "seed": seed,
        "trained": {name: parameter.shape for name, parameter in parameters.items()},
        "shared": shared_file_name if shared_tensors else None,
    }
    files = {
        f"{run_id}.npz": _serialize_archive(header, tensors)
        for run_id, tensors in run_tensors.items()
    }
    if files and shared_tensors:
        files[shared_file_name] = shared_archive
    return files


def load_module(directory: Path, run_id: str, into: nn.Module | None) -> nn.Module:
    """Load a run's module from `directory`, on the CPU and in eval mode.

    The tensors are loaded `into` the given module, or else into a new one from the run's plug-in.
    """
    try:
        header, arrays = _read_run_files(directory, run_id)
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{directory}: a model file of the run {run_id} is missing or corrupted: {error}",
            code="corrupt_file",
        ) from None
    if into is None:
        module = _recreate_module(header)
    else:
        module = modules.convert_module(into, header["dtype"])
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    unmatched_names = [
        *(tensors.keys() - arrays.keys()),
        *(header["trained"].keys() - tensors.keys()),
    ]
    if unmatched_names:
        raise InputError(
            f"the module does not match that of the run {run_id}: "
            f"only one of them has `{unmatched_names[0]}`",
            code="module_mismatch",
        )
    for name, tensor in tensors.items():
        value = torch.from_numpy(arrays[name].copy())
        if is_lazy(tensor):
            tensor.materialize(value.shape)
        elif isinstance(tensor, nn.Parameter) and tensor.shape != value.shape:
            raise InputError(
                f"`{name}` has the shape {tuple(value.shape)} in the run {run_id}, "
                f"but {tuple(tensor.shape)} in the module",
                code="module_mismatch",
            )
        if not tensor.is_sparse:
            tensor.data = value
    return module.eval()


def _serialize_archive(header: _Header, tensors: Mapping[str, np.ndarray]) -> bytes:
    header_bytes = np.frombuffer(json.dumps(header).encode(), np.uint8)
    arrays: dict[str, Any] = {_TENSOR_PREFIX + name: array for name, array in tensors.items()}
    buffer = io.BytesIO()
    np.savez(buffer, header=header_bytes, **arrays)
    return buffer.getvalue()


def _read_archive(path: Path) -> tuple[_Header, dict[str, np.ndarray]]:
    with np.load(path, allow_pickle=False) as archive:
        tensors = {
            name.removeprefix(_TENSOR_PREFIX): archive[name]
            for name in archive.files
            if name != "header"
        }
        return json.loads(archive["header"].tobytes()), tensors


def _read_run_files(directory: Path, run_id: str) -> tuple[_Header, dict[str, np.ndarray]]:
    """Return the run's header, with the weights' `dtype` added, and all its tensors by name."""
    header, tensors = _read_archive(directory / f"{run_id}.npz")
    if header["shared"]:
        _, shared_tensors = _read_archive(directory / Path(header["shared"]).name)
        tensors |= shared_tensors
    weights = np.load(directory / f"{run_id}.npy", allow_pickle=False)
    shapes = header["trained"]
    end_offsets = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
    for name, segment in zip(shapes, np.split(weights, end_offsets[:-1]), strict=True):
        tensors[name] = segment.reshape(shapes[name])
    return header | {"dtype": weights.dtype.name}, tensors


def _compute_format_2_checksum(factory: FactoryPlugin) -> str | None:
    """Return the checksum that result format 2 has for a file or a module. Comments count in it."""
    if factory.source_file:
        return factory.source_file.content_checksum
    with suppress(OSError, TypeError, KeyError):
        text = inspect.getsource(sys.modules[factory.target.__module__])
        return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()
    return None


def _recreate_module(header: _Header) -> nn.Module:
    """Create the module from the plug-in in `header`, whose code must be unchanged."""
    kind = header["model"]["kind"]
    try:
        factory = FactoryPlugin.model_validate(header["model"])
    except ValidationError as error:
        details = error.errors()[0]
        cause = details.get("ctx", {}).get("error", details["msg"])
        code = cause.code if isinstance(cause, InputError) else "invalid_value"
        raise InputError(f"{kind}: {cause}; {_USE_INTO_HINT}", code=code) from None
    if header["code"] not in (factory.checksum, _compute_format_2_checksum(factory)):
        raise InputError(
            f"the code of {kind} has changed since the run; restore it, or {_USE_INTO_HINT}",
            code="plugin_changed",
        )
    try:
        # The run's seed reproduces any tensors that are neither parameters nor buffers.
        with GlobalRngs().fork_rng():
            [module] = modules.create_modules(factory, header["dtype"], header["seed"], count=1)
    except Exception as error:
        raise InputError(
            f"{kind}: {describe_failure(error)}; {_USE_INTO_HINT}", code="plugin_failed"
        ) from error
    return module
