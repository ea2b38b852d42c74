"""Counter-based random streams, keyed by seed, group name, purpose and rank within the group.

A stream is sampled in blocks, any of which can be generated without those before it. The
`purpose` strings are hashed into the keys, so changing one changes results.
"""

import hashlib
import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from des.cluster.environment import to_nanosecond_array
from des.scenario.config.distributions import Distribution, SampleRequest
from des.scenario.per_worker import WorkerRank, has_per_worker_values
from workloads.common.type_aliases import Array, Nanoseconds

# The sizes of a stream's first blocks; all later blocks have the last size. They grow so that a
# worker with few jobs samples little, and one with many needs few blocks. Samples depend on these
# sizes, so they must never change.
_BLOCK_SIZES = (16, 64, 256)
_PHILOX_KEY_BYTES = 16


class SampleBlock(NamedTuple):
    """The `size` consecutive samples of a stream that begin at sample index `start`."""

    block_index: int
    start: int
    size: int


@lru_cache(maxsize=256)
def get_sample_block(sample_index: int) -> SampleBlock:
    """Return the block that contains `sample_index`."""
    block_index = start = 0
    for size in _BLOCK_SIZES[:-1]:
        if sample_index < start + size:
            return SampleBlock(block_index, start, size)
        block_index += 1
        start += size
    max_size = _BLOCK_SIZES[-1]
    skipped_count = (sample_index - start) // max_size
    return SampleBlock(block_index + skipped_count, start + skipped_count * max_size, max_size)


def iter_sample_blocks(first_sample_index: int = 0) -> Iterator[SampleBlock]:
    """Yield the block that contains `first_sample_index`, and all later blocks."""
    block = get_sample_block(first_sample_index)
    while True:
        yield block
        block_index = block.block_index + 1
        size = _BLOCK_SIZES[min(block_index, len(_BLOCK_SIZES) - 1)]
        block = SampleBlock(block_index, block.start + block.size, size)


@lru_cache(maxsize=4096)
def derive_stream_key(seed: int, group_name: str, purpose: str) -> Array:
    """Return the Philox key, as two uint64 words, of a group's streams for `purpose`."""
    # "replace" is part of the key's definition: a group name may contain a lone surrogate.
    text = f"{seed}/{purpose}/{group_name}".encode("utf-8", "replace")
    return np.frombuffer(hashlib.sha256(text).digest()[:_PHILOX_KEY_BYTES], "<u8")


def create_generator(seed: int, purpose: str) -> np.random.Generator:
    """Return a generator for a stream that belongs to no worker."""
    return np.random.Generator(np.random.Philox(key=derive_stream_key(seed, "", purpose)))


class RandomStreams:
    """All workers' streams for one seed, served by a single Philox generator.

    The generator is repositioned before each block is sampled, so no state is kept per worker.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._bit_generator = np.random.Philox(0)
        self._rng = np.random.Generator(self._bit_generator)
        # The state holds lists, which NumPy's setter reads several times faster than arrays.
        self._counter = [0, 0, 0, 0]  # the last two words are the block index and the rank
        self._position = {"counter": self._counter, "key": [0, 0]}
        self._state: Any = {
            **self._bit_generator.state,
            "state": self._position,
            "buffer": [0, 0, 0, 0],
        }

    def create_request(self, rank: WorkerRank, purpose: str, block: SampleBlock) -> SampleRequest:
        """Position the generator at `block`, and return a request that is valid until the next."""
        self._position["key"] = derive_stream_key(self._seed, rank.group_name, purpose).tolist()
        self._counter[2:] = block.block_index, rank.rank
        self._bit_generator.state = self._state
        return SampleRequest(self._rng, rank, block.start, block.size)

    def sample_block(
        self, distribution: Distribution, rank: WorkerRank, purpose: str, block: SampleBlock
    ) -> Array | float:
        """Return the samples of `block`, or a scalar for a constant `distribution`."""
        if distribution.kind == "constant":
            return distribution.get_mean(rank)
        return distribution.sample(self.create_request(rank, purpose, block))

    def sample_value(
        self, distribution: Distribution, rank: WorkerRank, purpose: str, sample_index: int
    ) -> float:
        """Return the sample at `sample_index` of a worker's stream."""
        block = get_sample_block(sample_index)
        samples = self.sample_block(distribution, rank, purpose, block)
        if isinstance(samples, np.ndarray):
            value: float = samples.item(sample_index - block.start)
            return value
        return samples

    def sample_first_values(
        self, distribution: Distribution, group_name: str, group_size: int, purpose: str
    ) -> Array:
        """Return the first sample of the stream of each worker in a group."""
        if has_per_worker_values(distribution):
            ranks = (WorkerRank(rank, group_size, group_name) for rank in range(group_size))
            samples = (self.sample_value(distribution, rank, purpose, 0) for rank in ranks)
            return np.fromiter(samples, float)
        first_rank = WorkerRank(0, group_size, group_name)
        if distribution.kind == "constant":
            return np.full(group_size, distribution.get_mean(first_rank))
        request = self.create_request(first_rank, purpose, get_sample_block(0))
        return distribution.sample_first_values(request, self._iter_rank_positions(group_size))

    def _iter_rank_positions(self, group_size: int) -> Iterator[None]:
        """Position the generator as for the last request, at each rank in turn."""
        counter = self._counter
        bit_generator = self._bit_generator
        state = self._state
        for rank in range(group_size):
            counter[3] = rank
            bit_generator.state = state
            yield

    def sample_per_worker(
        self, distribution: Distribution, group_name: str, group_size: int, purpose: str
    ) -> Array:
        """Return one sample for each worker in a group.

        Workers with identical parameters take consecutive samples from the stream of rank 0.
        """
        if has_per_worker_values(distribution):
            return self.sample_first_values(distribution, group_name, group_size, purpose)
        first_rank = WorkerRank(0, group_size, group_name)
        blocks = itertools.takewhile(lambda block: block.start < group_size, iter_sample_blocks())
        samples = [
            distribution.sample(self.create_request(first_rank, purpose, block)) for block in blocks
        ]
        return np.concatenate(samples)[:group_size]

    def iter_sums(
        self,
        distribution: Distribution,
        rank: WorkerRank,
        purpose: str,
        term_count: int,
        first_sum_index: int,
    ) -> Iterator[float]:
        """Yield sums of `term_count` consecutive samples endlessly, from `first_sum_index` on."""
        first_sample_index = first_sum_index * term_count

        def iter_chunks() -> Iterator[Array]:
            for block in iter_sample_blocks(first_sample_index):
                block_samples = distribution.sample(self.create_request(rank, purpose, block))
                yield block_samples[max(first_sample_index - block.start, 0) :]

        chunks = iter_chunks()
        remainder = next(chunks)
        while True:
            buffered_chunks = [remainder]
            buffered_count = len(remainder)
            while buffered_count < term_count:
                buffered_chunks.append(next(chunks))
                buffered_count += len(buffered_chunks[-1])
            samples = np.concatenate(buffered_chunks)
            used_count = buffered_count - buffered_count % term_count
            remainder = samples[used_count:]
            yield from samples[:used_count].reshape(-1, term_count).sum(axis=1).tolist()

    def sample_sum(
        self,
        distribution: Distribution,
        rank: WorkerRank,
        purpose: str,
        term_count: int,
        sum_index: int,
    ) -> float:
        """Return the item at `sum_index` of `iter_sums`, faster if it lies within one block."""
        block = get_sample_block(sum_index * term_count)
        offset = sum_index * term_count - block.start
        if offset + term_count > block.size:
            return next(self.iter_sums(distribution, rank, purpose, term_count, sum_index))
        samples = distribution.sample(self.create_request(rank, purpose, block))
        return float(samples[offset : offset + term_count].sum())

    def iter_samples_ns(
        self, distribution: Distribution, rank: WorkerRank, purpose: str
    ) -> Iterator[Nanoseconds]:
        """Yield a worker's samples endlessly, converted from seconds to nanoseconds."""
        for block in iter_sample_blocks():
            samples = to_nanosecond_array(self.sample_block(distribution, rank, purpose, block))
            yield from np.broadcast_to(samples, block.size).tolist()
