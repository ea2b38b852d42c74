"""Deterministic use of the global random number generators (RNGs), which all threads share."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

USE_GLOBAL_RNGS_HINT = (
    "use the global generator of PyTorch, NumPy or Python, which are seeded for you"
)

_FORK_LOCK = threading.RLock()  # Studies may run in several threads.


class GlobalRngs:
    """The global RNGs of PyTorch, NumPy and Python, and optionally of the current CUDA device."""

    def __init__(self, includes_gpu: bool = False) -> None:
        self._torch_generators = [torch.default_generator]
        if includes_gpu:
            torch.cuda.init()
            device_index = torch.cuda.current_device()
            self._torch_generators.append(torch.cuda.default_generators[device_index])

    def seed(self, seed: int) -> None:
        for generator in self._torch_generators:
            generator.manual_seed(seed)
        np.random.seed(_derive_numpy_seed(seed))
        random.seed(seed)

    def get_torch_states(self) -> list[bytes]:
        return [generator.get_state().numpy().tobytes() for generator in self._torch_generators]

    @contextmanager
    def fork_rng(self) -> Iterator[None]:
        """Take exclusive use of the RNGs, and restore their states on exit.

        PyTorch is also limited to one intra-op thread, which fixes its order of summation.
        """
        with _FORK_LOCK:
            torch_states = [generator.get_state() for generator in self._torch_generators]
            numpy_state = np.random.get_state()
            python_state = random.getstate()
            thread_count = torch.get_num_threads()
            torch.set_num_threads(1)
            try:
                yield
            finally:
                torch.set_num_threads(thread_count)
                np.random.set_state(numpy_state)
                random.setstate(python_state)
                for generator, state in zip(self._torch_generators, torch_states, strict=True):
                    generator.set_state(state)


def _derive_numpy_seed(seed: int) -> int:
    """Return a 32-bit seed. With `seed` itself, NumPy would produce the same bits as PyTorch."""
    return (seed >> 32 ^ seed ^ 0x9E3779B9) % 2**32


class RngUseDetector:
    """Seeds the global RNGs, and detects whether any code has used them since."""

    def __init__(self, rngs: GlobalRngs, seed: int = 0) -> None:
        rngs.seed(seed)
        self._rngs = rngs
        self._initial_torch_states = rngs.get_torch_states()
        self._numpy_mirror = np.random.RandomState(_derive_numpy_seed(seed))
        self._python_mirror = random.Random(seed)

    def has_used_torch_rng(self) -> bool:
        return self._rngs.get_torch_states() != self._initial_torch_states

    def has_used_non_torch_rng(self) -> bool:
        """Return whether NumPy's or Python's RNG was used. This consumes a sample from each.

        Comparing a sample with a private mirror's is 100 times faster than comparing states.
        """
        return (
            np.random.random() != self._numpy_mirror.random()
            or random.random() != self._python_mirror.random()
        )


class RngGuard:
    """Gives each forward and backward pass, in any thread, the random numbers of its own seed.

    This is optimistic concurrency control. Passes run in parallel and unseeded until any RNG use is
    detected. The passes in progress are then repeated, and from then on each forward pass seeds
    the RNGs and holds a lock.

    Args:
        rngs: The RNGs to guard.
        uses_rng: Whether passes are already known to use them.
        locks_backward: Whether the backward pass must hold the lock too.
    """

    def __init__(self, rngs: GlobalRngs, uses_rng: bool, locks_backward: bool) -> None:
        self._rngs = rngs
        self._locks_backward = locks_backward
        self._detector: RngUseDetector | None = None
        self._rng_lock = threading.Lock()
        self._state_lock = threading.Lock()  # guards the two attributes below
        self._uses_rng = uses_rng
        self._optimistic_pass_count = 0
        self._optimistic_pass_ended = threading.Condition(self._state_lock)

    def reset_detector(self) -> None:
        """Start detecting RNG use. Call this before the threads start their passes."""
        self._detector = RngUseDetector(self._rngs)

    def run_pass[S, T](self, seed: int, forward: Callable[[], S], backward: Callable[[S], T]) -> T:
        """Return `backward(forward())`, as computed with the RNGs seeded by `seed`.

        The pass may be repeated, so `forward` must reload any state that it modifies.
        """
        if self._try_begin_optimistic_pass():
            try:
                result = backward(forward())
            finally:
                is_valid = self._end_optimistic_pass()
            if is_valid:
                return result
        with self._state_lock:
            self._optimistic_pass_ended.wait_for(lambda: self._optimistic_pass_count == 0)
        with self._rng_lock:
            self._rngs.seed(seed)
            forward_result = forward()
            if self._locks_backward:
                return backward(forward_result)
        return backward(forward_result)

    def _try_begin_optimistic_pass(self) -> bool:
        with self._state_lock:
            if self._uses_rng:
                return False
            self._optimistic_pass_count += 1
            return True

    def _end_optimistic_pass(self) -> bool:
        """Return whether the pass is valid, which it is if no thread has used an RNG yet."""
        detector = self._detector
        assert detector
        has_used_torch_rng = detector.has_used_torch_rng()
        with self._state_lock:
            self._optimistic_pass_count -= 1
            if self._uses_rng or has_used_torch_rng or detector.has_used_non_torch_rng():
                self._uses_rng = True
                self._optimistic_pass_ended.notify_all()
            return not self._uses_rng
