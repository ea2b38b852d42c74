"""Builds the optimization problem of a scenario's workload for one seed."""

from functools import partial

from des.cluster.random_streams import create_generator
from des.scenario.config.scenario_config import ScenarioConfig
from workloads.data import Dataset
from workloads.models.array_backend import ArrayBackend
from workloads.models.problem import BuildContext, Problem


def create_build_context(
    config: ScenarioConfig, seed: int, dataset: Dataset | None, array_backend: ArrayBackend
) -> BuildContext:
    """Return what a workload needs from the rest of the scenario: worker groups and seeded RNGs."""
    groups = [(group.count, group.sites) for group in config.workers.values()]
    return BuildContext(array_backend, dataset, groups, partial(create_generator, seed))


def build_problem(
    config: ScenarioConfig, seed: int, dataset: Dataset | None, array_backend: ArrayBackend
) -> Problem:
    """Return the problem of `config.workload`, which must not be None."""
    assert config.workload
    return config.workload.build_problem(create_build_context(config, seed, dataset, array_backend))
