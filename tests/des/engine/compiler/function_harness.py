"""Calls functions through a tape and an engine, without a simulation."""

from types import SimpleNamespace

import numpy as np

import des
from des.engine.backend import Backend
from des.engine.engine import Engine
from des.tape.tape import Tape
from des.tape.vectors import Vector, defer_call

RUN_COUNT = 2


class EngineHarness:
    """A tape and an engine, whose slots hold `inputs` of shape (vectors, runs, parameters)."""

    def __init__(self, mode, inputs):
        backend = Backend(mode)
        self._array_backend = backend.array_backend
        self._tape = Tape(is_recording=True)
        self._jitted = {}
        self._vectors = [Vector(self._tape, self._tape.allocate_slot()) for _ in inputs]
        problem = SimpleNamespace(
            array_backend=self._array_backend,
            parameter_count=inputs.shape[2],
            dtype=inputs.dtype,
            initial_model=inputs[0, 0],
            flops=1,
            supports_batching=False,
            is_traceable=False,
            job_input_bytes=1,
            sample_inputs=lambda *_: (),
        )
        self._engine = Engine(
            backend,
            problem,
            step_sizes=[1.0] * RUN_COUNT,
            worker_keys=np.zeros(1, np.uint64),
            slot_count=self._tape.slot_count,
            private_slot_count=0,
        )
        self._engine.vectors[1 : 1 + len(inputs)] = self._array_backend.upload(inputs)

    def record_call(self, function, *constants):
        """Record `function(*inputs, *constants)` under `des.jit`, and return its result."""
        if function not in self._jitted:
            self._jitted[function] = des.jit(function)
        return defer_call(self._jitted[function], *self._vectors, *constants)

    def evaluate_vectors(self, vectors):
        """Execute the tape, and return the values of each of `vectors` for all runs."""
        segment = self._tape.take_segment()
        markers = list(self._engine.execute_segment(segment, self._tape.slot_count))
        assert not markers
        download = self._array_backend.download
        return [download(self._engine.vectors[vector.slot]).copy() for vector in vectors]


def make_inputs(vector_count, length, dtype="float64"):
    shape = vector_count, RUN_COUNT, length
    return np.random.default_rng(length).standard_normal(shape).astype(dtype)


def apply_with_engine(mode, function, inputs, *constants):
    harness = EngineHarness(mode, inputs)
    (values,) = harness.evaluate_vectors([harness.record_call(function, *constants)])
    return values


def apply_with_numpy(function, inputs, *constants):
    return np.array([function(*inputs[:, run], *constants) for run in range(RUN_COUNT)])
