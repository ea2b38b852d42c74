"""The simulation rules that changed after release 0.1.0, and the configs that they affect.

A run that a changed rule affects gets a different run id, so that a resumed result directory never
mixes results of the old rule and the new one.
"""

from des.scenario.config.algorithm import QuantizeConfig, TopKConfig
from des.scenario.config.distributions import CONSTANT_ZERO
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.per_worker import get_worker_value
from des.scenario.traces.failure_trace import FailureTrace


def get_changed_rules(config: ScenarioConfig) -> list[str]:
    """Return the names of the changed rules that affect `config`.

    Each condition is as narrow as the config allows, so that unaffected results stay resumable.
    """
    options = config.algorithm
    algorithm = options.create_instance()
    has_workload = config.workload is not None
    has_local_steps = options.local_steps != 1
    # fedasync summed its local steps in 0.1.0 too.
    sums_local_steps = (
        has_local_steps and not options.local_step_size and options.kind != "fedasync"
    )
    samples_workers = (config.concurrency or config.worker_count) < config.worker_count
    can_overlap_transfers = options.can_overlap_jobs and not algorithm.serverless
    can_build_backlog = algorithm.continuous or (algorithm.queues_jobs and config.has_outages)
    has_handling_time = config.server.handling_time != CONSTANT_ZERO
    # The names are hashed into run ids: do not reword them.
    is_affected_by_rule = {
        "the message of local steps": sums_local_steps and has_workload,
        "the time of local steps": has_local_steps and _has_random_compute_times(config),
        "`concurrency` in rounds": algorithm.has_rounds and samples_workers,
        "workers that are down": algorithm.is_elastic and config.has_outages,
        "a worker's transfers": can_overlap_transfers and _has_transfer_times(config),
        "jobs that wait for the server": can_build_backlog and has_handling_time,
        "a ring's time": algorithm.serverless and _has_heterogeneous_hops(config),
        "a quantized message's size": _has_quantized_float64_transfers(config),
        "ties under `top_k`": isinstance(options.compress, TopKConfig) and has_workload,
        "repeated states in a failure trace": _has_repeated_states(config),
    }
    return [rule for rule, is_affected in is_affected_by_rule.items() if is_affected]


def _has_random_compute_times(config: ScenarioConfig) -> bool:
    return any(
        not group.compute.is_constant(worker_rank)
        for group in config.workers.values()
        for worker_rank in group.get_representative_ranks()
    )


def _has_repeated_states(config: ScenarioConfig) -> bool:
    return any(
        isinstance(group.failures, FailureTrace) and group.failures.metadata.has_repeated_states
        for group in config.workers.values()
    )


def _has_transfer_times(config: ScenarioConfig) -> bool:
    """Return whether non-empty messages cross a link of finite bandwidth."""
    has_bandwidth_limit = any(map(config.has_bandwidth_limit, config.workers.values()))
    return has_bandwidth_limit and config.server.message_size != 0


def _has_heterogeneous_hops(config: ScenarioConfig) -> bool:
    """Return whether the hops of a ring differ in a way that changes its all-reduce time.

    With zero latency the slowest link determines the time, under the old rule and the new one.
    """
    latencies = set()
    bandwidths = set()
    for group in config.workers.values():
        uplink = group.resolve_link("uplink")
        downlink = group.resolve_link("downlink")
        for worker_rank in group.get_representative_ranks():
            if not uplink.effective_latency.is_constant(worker_rank):
                return config.worker_count > 1
            latencies.add(uplink.effective_latency.get_mean(worker_rank))
            pair = [get_worker_value(link.bandwidth, worker_rank) for link in (uplink, downlink)]
            bandwidths.add(repr(pair))  # a SampledBandwidth may be unhashable
    return len(latencies) > 1 or (latencies != {0} and len(bandwidths) > 1)


def _has_quantized_float64_transfers(config: ScenarioConfig) -> bool:
    """Return whether a float64 model is quantized and an explicit `message_size` takes time."""
    return (
        isinstance(config.algorithm.compress, QuantizeConfig)
        and config.has_float64_model
        and config.server.message_size is not None
        and _has_transfer_times(config)
    )
