"""The text of the `local_training` and `remarks` columns of the `runs` table.

These sentences are stored in result files, so rewording one changes results.
"""

import numpy as np

from des.cluster.accounting.costs import WorkersTable
from des.cluster.worker_index import WorkerIndex
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.per_worker import get_worker_value
from des.server.algorithm import Algorithm
from workloads.common.text import pluralize

_DOWN_FRACTION_THRESHOLD = 0.2  # of the run's duration
_SERVER_LOAD_THRESHOLD = 0.85
_MAX_LISTED_NAMES = 6


def format_local_training(config: ScenarioConfig, step_counts: list[int]) -> str:
    """Return a summary of the workers' local training, such as "5 to 20 steps of adamw"."""
    min_count = min(step_counts)
    max_count = max(step_counts)
    count_text = f"{min_count:,}" if min_count == max_count else f"{min_count:,} to {max_count:,}"
    optimizer = config.algorithm.local_optimizer
    text = f"{count_text} {pluralize('step', max_count)} of {optimizer.kind}"
    if optimizer.kind == "sgd" and optimizer.state_vector_count:
        text += " with momentum"
    return text


def collect_diagnostics(
    config: ScenarioConfig, algorithm: Algorithm, workers_table: WorkersTable, server_load: float
) -> list[str]:
    """Return the warnings about a finished timeline, including the algorithm's `remarks`."""
    messages = []
    if config.workload and _has_step_count_bias(config, algorithm):
        messages.append(
            "Workers take different numbers of local steps, and one with more pulls harder than "
            "its weight in `loss`"
        )
    messages += algorithm.remarks()
    cache_policy = algorithm.remark_on_absences()
    if cache_policy and config.has_outages:
        absent_ids = _find_absent_workers(config, workers_table)
        if absent_ids:
            messages.append(
                f"{_format_workers(absent_ids, workers_table)} spent over "
                f"{_DOWN_FRACTION_THRESHOLD:.0%} of the run down, "
                f"with cached entries {cache_policy}"
            )
    if server_load > _SERVER_LOAD_THRESHOLD:
        messages.append(
            f"The server was busy over {_SERVER_LOAD_THRESHOLD:.0%} of the time, "
            "so more workers would queue"
        )
    return messages


def _has_step_count_bias(config: ScenarioConfig, algorithm: Algorithm) -> bool:
    """Return whether workers with more local steps get more weight than the objective gives."""
    step_counts = algorithm.server.local_steps
    is_corrected = algorithm.has_local_correction or config.algorithm.local_step_size
    return min(step_counts) != max(step_counts) and not is_corrected


def _find_absent_workers(config: ScenarioConfig, workers_table: WorkersTable) -> list[int]:
    """Return the workers that contributed a gradient, and were down for long after joining."""
    duration = sum(
        workers_table[column][0]
        for column in ("compute_time", "network_time", "idle_time", "down_time")
    )
    join_times = WorkerIndex(config.workers).map_workers(
        lambda rank: get_worker_value(config.workers[rank.group_name].joins_at, rank) or 0,
        lambda group: group.joins_at,
    )
    is_absent = workers_table["down_time"] - join_times > _DOWN_FRACTION_THRESHOLD * duration
    worker_ids: list[int] = np.flatnonzero(is_absent & (workers_table["used_jobs"] > 0)).tolist()
    return worker_ids


def _format_workers(worker_ids: list[int], workers_table: WorkersTable) -> str:
    """Return the ids, or their count if there are many, and groups: "Workers 1, 2 (slow)"."""
    group_names = list(dict.fromkeys(workers_table["group"][worker_ids]))
    groups_text = ", ".join(group_names[:_MAX_LISTED_NAMES])
    if len(worker_ids) > _MAX_LISTED_NAMES:
        return f"{len(worker_ids):,} workers ({groups_text})"
    ids_text = ", ".join(map(str, worker_ids))
    return f"{pluralize('Worker', len(worker_ids))} {ids_text} ({groups_text})"
