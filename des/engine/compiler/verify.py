"""Cached compilation, which checks each new executable against eager execution."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from des.engine.compiler.executable import Executable
from des.engine.compiler.ir import Program
from des.engine.compiler.tracer import UnsupportedOperationError, trace_function
from workloads.common.type_aliases import Array
from workloads.models.array_backend import ArrayBackend

_MAX_CACHED_EXECUTABLES = 64
_VERIFICATION_SEED_COUNT = 3
_MODEL_ARGUMENT_INDEX = 0
_MODEL_NOISE_SCALE = 0.01
_OUTPUT_NOISE_SCALE = 1e-6

# Keyed by the executable's class, the program's repr, and whether the caller verifies it itself.
# None marks a failed verification.
_executable_cache: dict[tuple[type[Executable], str, bool], Executable | None] = {}
_cache_lock = threading.Lock()


def compile_and_verify[E: Executable](
    executable_class: type[E],
    array_backend: ArrayBackend,
    function: Callable[..., None],
    examples: Sequence[Array],
) -> E:
    """Compile `function(array_backend, *examples)`, where `examples[0]` is the model.

    Raises:
        UnsupportedOperationError: If tracing or verification fails.
    """
    program = trace_function(function, examples)
    if not program.has_valid_row_indices(examples):
        raise UnsupportedOperationError(
            "a row index is out of bounds for its table", code="row_index_out_of_bounds"
        )
    is_correct = partial(_matches_function, array_backend, function, examples)
    return compile_program(executable_class, program, is_correct)


def compile_program[E: Executable](
    executable_class: type[E],
    program: Program,
    is_correct: Callable[[E, int], bool] | None = None,
) -> E:
    """Return the executable of `program`, which is compiled on its first use.

    Raises:
        UnsupportedOperationError: If `is_correct` is given, and `verify_executable` raises for it.
            The verdict is cached with the program.
    """
    key = executable_class, repr(program), is_correct is None
    with _cache_lock:
        if key not in _executable_cache:
            if len(_executable_cache) >= _MAX_CACHED_EXECUTABLES:
                oldest_key = next(iter(_executable_cache))
                del _executable_cache[oldest_key]
            candidate = executable_class(program)
            try:
                if is_correct:
                    verify_executable(candidate, is_correct)
                _executable_cache[key] = candidate
            except UnsupportedOperationError:
                _executable_cache[key] = None
        executable = _executable_cache[key]
    if not isinstance(executable, executable_class):
        _raise_verification_failed()
    return executable


def verify_executable[E: Executable](executable: E, is_correct: Callable[[E, int], bool]) -> None:
    """Raise `UnsupportedOperationError` if `is_correct(executable, seed)` fails for every seed."""
    # Rounding can flip a ReLU for one seed, whereas a miscompilation fails for all.
    if not any(is_correct(executable, seed) for seed in range(_VERIFICATION_SEED_COUNT)):
        _raise_verification_failed()


def _raise_verification_failed() -> NoReturn:
    raise UnsupportedOperationError(
        "the results of the compiled code differ from those of eager execution",
        code="verification_failed",
    )


def _matches_function(
    array_backend: ArrayBackend,
    function: Callable[..., None],
    examples: Sequence[Array],
    executable: Executable,
    seed: int,
) -> bool:
    """Return whether `executable` and `function` write the same outputs for a perturbed model.

    Many models start at zero, where most miscompilations would have no effect.
    """
    rng = np.random.default_rng(seed)
    output_indices = executable.program.output_indices
    actual = list(examples)
    expected = list(examples)
    for index in {_MODEL_ARGUMENT_INDEX, *output_indices}:
        example = examples[index]
        values = rng.standard_normal(example.shape, example.dtype)
        if index == _MODEL_ARGUMENT_INDEX:
            values *= _MODEL_NOISE_SCALE
            values += np.nan_to_num(array_backend.download(example))
        else:
            values *= _OUTPUT_NOISE_SCALE
        for arguments in (actual, expected):
            arguments[index] = array_backend.empty_like(example)
            arguments[index][...] = array_backend.upload(values)
    with np.errstate(all="ignore"):
        executable(*actual)
        function(array_backend, *expected)
        download = array_backend.download
        return all(
            is_numerically_close(download(actual[index]), download(expected[index]))
            for index in output_indices
        )


def is_numerically_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether all errors are within √eps times the largest finite `abs(expected)`."""
    max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = np.finfo(expected.dtype).eps ** 0.5 * max_magnitude
    return np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
