"""The condition for the fast path, on which a job is a single event.

The fast path computes all of a job's timestamps when it is sent. That is correct only if nothing
but a cancellation can affect the job afterwards. The general path has an event for each stage,
and is always correct. The condition is an allow-list, so a config field that is added later
selects the general path, whenever it is set, until it is listed here.
"""

from collections.abc import Iterator

from des.cluster.worker_profiles import WorkerProfiles
from des.scenario.config.algorithm import AlgorithmConfig
from des.scenario.config.bandwidths import SampledBandwidth
from des.scenario.config.cluster import LinkConfig, RegionConfig, ServerConfig, WorkerGroupConfig
from des.scenario.config.distributions import Distribution
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.config_tree import iter_config_values
from workloads.common.config_base import BaseConfig

# The fields that may have any value on the fast path, by config class, subclasses included.
# Bandwidths are listed because `needs_staged_jobs` checks separately that none is contended.
_ALLOWED_FIELDS: dict[type[BaseConfig], set[str]] = {
    ScenarioConfig: {
        *("seed", "replicates", "workers", "regions", "server", "workload", "algorithm"),
        *("optimizer", "step_size", "stop", "evaluate", "target", "tune", "events", "vary"),
    },
    AlgorithmConfig: {
        *("kind", "label", "step_size", "optimizer", "server_rate", "concurrency"),
        *("local_steps", "local_epochs", "balance_steps", "local_optimizer", "local_step_size"),
        *("proximal", "clip", "compress"),
    },
    ServerConfig: {
        *("handling_time", "ingress", "egress", "message_size", "message_bits"),
        *("retry_after", "give_up_after", "restart_time"),
    },
    RegionConfig: {"latency", "bandwidth", "price_per_gb"},
    WorkerGroupConfig: {
        *("count", "compute", "slowdown", "link", "downlink", "uplink"),
        *("region", "price_per_hour", "sites"),
    },
    LinkConfig: {"latency", "bandwidth"},
    SampledBandwidth: {"law", "unit"},
    Distribution: {
        *("kind", "shift", "value", "mean", "std", "low", "high", "scale", "shape", "p50", "p99"),
        *("components", "weights", "of"),
        # The fields of a trace.
        *("path", "unit", "where", "header", "decimal", "delimiter", "missing", "rows", "column"),
        *("differences", "sum_by", "worker", "cycle", "replay", "step"),
        *("exact_text", "not_missing"),
    },
}
# Unlisted fields for which 0 has the same effect as the default.
_DISABLED_BY_ZERO = {"drop_probability", "joins_at"}


def needs_staged_jobs(profiles: WorkerProfiles) -> bool:
    """Return whether the scenario of `profiles` requires the general path."""
    return profiles.is_contended or any(
        _has_unlisted_field(config) for config in _iter_timing_configs(profiles.config)
    )


def _iter_timing_configs(config: ScenarioConfig) -> Iterator[BaseConfig]:
    """Yield `config`, its algorithm's config, and the configs at any depth of its cluster."""
    yield config
    yield config.algorithm
    groups = map(_resolve_links, config.workers.values())
    for section in (config.server, *config.regions.values(), *groups):
        for _, value in iter_config_values(section):
            if isinstance(value, BaseConfig):
                yield value


def _resolve_links(group: WorkerGroupConfig) -> WorkerGroupConfig:
    """Return `group` without the values of `link` that both directions override."""
    links = {
        "link": LinkConfig(),
        "downlink": group.resolve_link("downlink"),
        "uplink": group.resolve_link("uplink"),
    }
    return group.model_copy(update=links)


def _has_unlisted_field(config: BaseConfig) -> bool:
    """Return whether a field of `config` that is not on the allow-list has been set."""
    fields = type(config).model_fields
    allowed_names = (_ALLOWED_FIELDS.get(base, ()) for base in type(config).__mro__)
    for name in set(fields).difference(*allowed_names):
        value = getattr(config, name)
        is_disabled = name in _DISABLED_BY_ZERO and value == 0
        if not is_disabled and value != fields[name].get_default(call_default_factory=True):
            return True
    return False
