"""The cache that maps the tape's function calls to compiled functions."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from des.engine.compiler.executable import Executable
from des.engine.compiler.function_jit.compiled_function import CallBatch, CompiledFunction
from des.engine.compiler.tracer import UnsupportedOperationError
from des.tape.jit import is_jitted
from des.tape.tape import FunctionCall
from workloads.models.problem import Problem

# Without a limit, an algorithm that creates a closure for each call would compile indefinitely.
_MAX_COMPILATIONS = 24


class FunctionCache[E: Executable]:
    """The compiled functions of one simulation. Each is compiled for its first call."""

    def __init__(self, executable_class: type[E], problem: Problem) -> None:
        self._executable_class = executable_class
        self._problem = problem
        # A signature is a function, its `is_vector` and its number of outputs.
        self._functions_by_signature: dict[Hashable, list[CompiledFunction[E]]] = {}
        self._failed_signatures: set[Hashable] = set()
        self._compilation_count = 0

    def iter_batches(
        self, calls: Sequence[FunctionCall]
    ) -> Iterator[tuple[E, np.ndarray, CallBatch]]:
        """Yield executables, each with the indices of its calls and their arguments.

        Calls that cannot be compiled are omitted.
        """
        if not calls:
            return
        functions, is_vector_flags, _, outputs = zip(*calls, strict=True)
        signatures = zip(functions, is_vector_flags, map(len, outputs), strict=True)
        indices_by_signature = defaultdict(list)
        for index, signature in enumerate(signatures):
            indices_by_signature[signature].append(index)

        for signature, indices in indices_by_signature.items():
            pending = np.array(indices)
            compiled_functions = iter(self._functions_by_signature.get(signature, []).copy())
            while len(pending):
                pending_calls = list(map(calls.__getitem__, pending.tolist()))
                function = next(compiled_functions, None) or self._try_compile(
                    signature, pending_calls[0]
                )
                if function is None:
                    break
                batch = function.build_batch(pending_calls)
                if len(batch.indices):
                    yield function.executable, pending[batch.indices], batch
                pending = np.delete(pending, batch.indices)

    def _try_compile(self, signature: Hashable, call: FunctionCall) -> CompiledFunction[E] | None:
        """Return a new compiled form for `call`, or None. A failure is final for `signature`."""
        is_exhausted = self._compilation_count == _MAX_COMPILATIONS
        if is_exhausted or signature in self._failed_signatures or not is_jitted(call.function):
            return None
        self._compilation_count += 1
        try:
            function = CompiledFunction(self._executable_class, self._problem, call)
        except UnsupportedOperationError:
            self._failed_signatures.add(signature)
            return None
        self._functions_by_signature.setdefault(signature, []).append(function)
        return function
