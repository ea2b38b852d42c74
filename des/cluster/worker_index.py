"""The mapping between worker ids and ranks within groups."""

import bisect
import itertools
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from des.scenario.config.cluster import WorkerGroupConfig
from des.scenario.per_worker import WorkerRank, has_per_worker_values
from workloads.common.type_aliases import Array


class WorkerIndex:
    """A sequence of each worker's `WorkerRank`, by id, that stores nothing per worker.

    Attributes:
        ids_by_group: The worker ids of each group, by group name.
    """

    def __init__(self, groups: Mapping[str, WorkerGroupConfig]) -> None:
        self._groups = groups
        self._group_names = list(groups)
        # The first id of each group, followed by the worker count.
        self._offsets = [0, *itertools.accumulate(group.count for group in groups.values())]
        id_ranges = itertools.starmap(range, itertools.pairwise(self._offsets))
        self.ids_by_group = dict(zip(groups, id_ranges, strict=True))

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, worker_id: int) -> WorkerRank:
        group_name = self._group_names[bisect.bisect(self._offsets, worker_id) - 1]
        ids = self.ids_by_group[group_name]
        return WorkerRank(worker_id - ids.start, len(ids), group_name)

    def broadcast_group_values(
        self, get_value: Callable[[str], object], dtype: DTypeLike = object
    ) -> Array:
        """Return an array that holds `get_value(group_name)` for each worker."""
        group_values: Array = np.fromiter(map(get_value, self._group_names), dtype)
        return group_values.repeat(np.diff(self._offsets))

    def get_region_names(self) -> Array:
        """Return each worker's region name, which is None in the server's region."""
        return self.broadcast_group_values(lambda group_name: self._groups[group_name].region)

    def map_group_workers(
        self, group_name: str, get_value: Callable[[WorkerRank], float], config: object
    ) -> Array:
        """Return `get_value(rank)` for each worker in `group_name`.

        `config` is the part of the group's config that `get_value` reads. If it has no per-worker
        values, `get_value` is evaluated once and broadcast.
        """
        group_size = len(self.ids_by_group[group_name])
        if has_per_worker_values(config):
            ranks = (WorkerRank(rank, group_size, group_name) for rank in range(group_size))
            return np.fromiter(map(get_value, ranks), float, group_size)
        return np.full(group_size, get_value(WorkerRank(0, group_size, group_name)), float)

    def map_workers(
        self,
        get_value: Callable[[WorkerRank], float],
        get_config: Callable[[WorkerGroupConfig], object],
    ) -> Array:
        """Return `map_group_workers` for all groups, each with the config `get_config(group)`."""
        return np.concatenate(
            [
                self.map_group_workers(group_name, get_value, get_config(group))
                for group_name, group in self._groups.items()
            ]
        )
