"""Planning a study: the configs, timelines and runs of a scenario, with their ids and datasets."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from des.cluster.local_steps import compute_local_steps
from des.results.schemas import RUN_RESULT_COLUMNS, VARIED_PREFIX
from des.scenario import yaml_io
from des.scenario.config.algorithm import StepSize
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.config.targets import MetricDirection
from des.scenario.dotted_keys import format_key, split_key
from des.scenario.run_id import build_identity, compute_digest, iter_user_plugins
from des.scenario.scenario import Scenario
from des.scenario.sweep import SweepPoint
from des.scenario.yaml_io import KeyPath
from des.simulation.problem_factory import create_build_context
from des.simulation.worker_weights import compute_worker_weights
from workloads.common.errors import InputError, format_suggestion
from workloads.common.units import parse_quantity
from workloads.data import Dataset
from workloads.models.array_backend import ArrayBackend
from workloads.models.problem import ProblemInfo
from workloads.plugins.config import PluginConfig
from workloads.plugins.loading import describe_failure
from workloads.plugins.state import PluginState

# The JSON form of a config that run ids are computed from. plan.json stores it as "identity".
type CanonicalConfig = dict[str, Any]

_SERVER_RATE_COLUMN = "tuned.server_rate"
# Varying these keys adds no column, since `runs` always has `seed` and `step_size`.
_KEYS_WITHOUT_COLUMN = ("seed", "replicates", "step_size", "algorithm.step_size")
# The value under "rules" in a canonical config for each rule that has changed since 0.1.0.
_RULE_REVISION = 2
_METRIC_REQUIREMENTS = {
    "gap": "needs a known optimum: a convex workload, with `gap: true` if the data is large",
    "test_loss": "needs test rows",
    "test_accuracy": "needs a classifier with test rows, whose outputs have a score for each class",
}


@dataclass(frozen=True)
class PreparedConfig:
    """The config of one sweep point, with its dataset and the values derived from both.

    Attributes:
        plugin_dependencies: What each plug-in reads, by the plug-in's dotted key.
        varied_values: Its value of each varied key but `algorithm`, as `runs` stores it.
        algorithm_columns: Its values in the columns of `runs` for `algorithm` and tuned options.
        mean_local_steps: The local steps per job, averaged over workers, before `balance_steps`.
        sweep_index: The index of its sweep point in the scenario.
        needs_server_rate_tuning: Whether the algorithm needs a tuned `server_rate`, and the
            scenario specifies none.
    """

    config: ScenarioConfig
    dataset: Dataset | None
    problem_info: ProblemInfo
    canonical_config: CanonicalConfig
    plugin_dependencies: dict[str, dict[str, str]]
    varied_values: dict[str, Any]
    algorithm_columns: dict[str, Any]
    mean_local_steps: float
    sweep_index: int
    needs_server_rate_tuning: bool

    @cached_property
    def config_id(self) -> str:
        return compute_digest(self.canonical_config)

    @property
    def columns(self) -> dict[str, Any]:
        """The values that distinguish it from the study's other configs, for messages."""
        return self.varied_values | self.algorithm_columns

    @property
    def seeds(self) -> range:
        return range(self.config.seed, self.config.seed + self.config.replicates)

    @property
    def has_server_rate_search(self) -> bool:
        return self.needs_server_rate_tuning and self.config.has_step_size_search

    def get_timeline_id(self, seed: int) -> str:
        return compute_digest(self.config_id, seed)

    def find_ineffective_options(self) -> dict[str, str]:
        """Return the options that have no effect in this config, each with the reason.

        They are not errors, because they may have an effect at other points of the same sweep.
        """
        algorithm = self.config.algorithm
        server = self.config.server
        local_optimizer = algorithm.local_optimizer
        reasons = {}
        if self.mean_local_steps == 1:
            reasons = dict.fromkeys(algorithm.multi_step_option_keys, "a job has one local step")
        default_keep_state = algorithm.default_shared_options.local_optimizer.keep_state
        is_stateless = not local_optimizer.state_vector_count
        if is_stateless and local_optimizer.keep_state != default_keep_state:
            reasons["local_optimizer.keep_state"] = "sgd without momentum has no state"
        if (self.config.concurrency or 0) >= self.config.worker_count:
            reasons["concurrency"] = "it is not below the number of workers"
        if server.give_up_after and not algorithm.create_instance().is_elastic:
            reasons["server.give_up_after"] = "the algorithm never evicts a worker"
        if server.restart_time and not algorithm.create_instance().serverless:
            reasons["server.restart_time"] = "the algorithm does not use a ring"
        return reasons


class RunSpec(NamedTuple):
    """What defines one run. `step_size` is None in a timing-only run."""

    prepared_config: PreparedConfig
    timeline: str
    seed: int
    step_size: StepSize | None

    def get_config_columns(self, run_id: str) -> dict[str, Any]:
        """Return the columns of `runs` that are known before the run is executed."""
        prepared = self.prepared_config
        is_searched = prepared.config.has_step_size_search
        return {
            "run": run_id,
            "timeline": self.timeline,
            "seed": self.seed,
            **{VARIED_PREFIX + key: value for key, value in prepared.varied_values.items()},
            **prepared.algorithm_columns,
            "theory_step": self.step_size == "theory",
            "searched": is_searched,
            "untuned_rate": prepared.needs_server_rate_tuning and not is_searched,
            # A canonical config omits defaults, so it has this key only for `events: false`.
            "has_events": "events" not in prepared.canonical_config,
        }


class Study:
    """The configs and runs that a scenario requests.

    The constructor loads each dataset and builds each workload once, so that invalid input is
    reported before any run starts.

    Args:
        scenario: The validated scenario.
        has_ids_with_events: Whether the result directory was created with `events: true`. It then
            keeps those run ids when it is resumed with `events: false`.

    Attributes:
        prepared_configs: One per sweep point.
        runs: The requested runs by id. A step-size search adds to them as it proceeds.
        retained_runs: The finished runs in the result directory that are not requested, by id.
        datasets: The datasets by their dataset key. The key None stands for no dataset.
        plugin_state: What the plug-ins read, and need in another process.
        varied_keys: The keys under `vary` that have a column in `runs`.
        is_numeric_by_key: For each of those but `algorithm`, whether all values are numbers.
        tuned_columns: The columns of `runs` for tuned options.
        custom_metrics: The names of the metrics that plug-ins add.
    """

    def __init__(self, scenario: Scenario, has_ids_with_events: bool = False) -> None:
        self.scenario = scenario
        points = scenario.sweep_points
        has_events = any(point.config.events for point in points)
        self._should_omit_events_key = has_ids_with_events and not has_events

        # Identities come first, because building a workload runs plug-in code.
        plugins = [list(iter_user_plugins(point.config)) for point in points]
        self.plugin_state = PluginState(
            [(format_key(key), plugin) for key, plugin in itertools.chain(*plugins)]
        )
        identities = [
            self._build_identity(point.config, plugins[index]) for index, point in enumerate(points)
        ]

        self.varied_keys = [
            key for key in points[0].varied_values if key not in _KEYS_WITHOUT_COLUMN
        ]
        self.is_numeric_by_key = {
            key: all(parse_quantity(point.varied_values[key]) is not None for point in points)
            for key in self.varied_keys
            if key != "algorithm"
        }

        self.datasets: dict[str | None, Dataset | None] = {None: None}
        self._problem_infos: dict[str, ProblemInfo] = {}
        self._yaml_by_object_id: dict[int, str] = {}
        self.prepared_configs = [
            self._prepare_config(point, index, *identities[index])
            for index, point in enumerate(points)
        ]
        self.tuned_columns = self._list_tuned_columns()
        metric_names = dict.fromkeys(
            name for info in self._problem_infos.values() for name in info.metric_names
        )
        self.custom_metrics = [name for name in metric_names if name not in RUN_RESULT_COLUMNS]

        # The configs that searches derive, by sweep index and `server_rate`.
        self._derived_configs: dict[tuple[int, float], PreparedConfig] = {}
        self._configs_by_family: dict[str, list[PreparedConfig]] = defaultdict(list)
        for prepared in self.prepared_configs:
            self._configs_by_family[_compute_family_id(prepared.canonical_config)].append(prepared)

        self.runs: dict[str, RunSpec] = {}
        self.retained_runs: dict[str, RunSpec] = {}
        self._add_grid_runs()
        self._validate_disjoint_searches()

    def add_run(self, prepared: PreparedConfig, seed: int, step_size: StepSize | None) -> str:
        """Request a run unless it is requested already, and return its id."""
        timeline_id = prepared.get_timeline_id(seed)
        run_id = compute_digest(timeline_id, step_size)
        self.runs.setdefault(run_id, RunSpec(prepared, timeline_id, seed, step_size))
        return run_id

    def get_run_spec(self, run_id: str) -> RunSpec:
        """Return the spec of a requested or retained run."""
        return self.runs.get(run_id) or self.retained_runs[run_id]

    def get_dataset(self, config: ScenarioConfig) -> Dataset | None:
        return self.datasets[config.workload.get_dataset_key() if config.workload else None]

    def list_dataset_checksums(self) -> list[str]:
        return sorted({dataset.checksum for dataset in self.datasets.values() if dataset})

    def derive_config(self, prepared: PreparedConfig, server_rate: float) -> PreparedConfig:
        """Return a cached copy of `prepared` whose algorithm has `server_rate`."""
        cache_key = (prepared.sweep_index, server_rate)
        if cache_key not in self._derived_configs:
            algorithm = prepared.config.algorithm.model_copy(update={"server_rate": server_rate})
            config = prepared.config.model_copy(update={"algorithm": algorithm})
            # A plug-in's inputs count as they were at the start of the study.
            canonical_algorithm = build_identity(config)["algorithm"] | {
                key: value
                for key, value in prepared.canonical_config["algorithm"].items()
                if key in ("inputs", "options")
            }
            self._derived_configs[cache_key] = replace(
                prepared,
                config=config,
                canonical_config=prepared.canonical_config | {"algorithm": canonical_algorithm},
                algorithm_columns=prepared.algorithm_columns | {_SERVER_RATE_COLUMN: server_rate},
            )
        return self._derived_configs[cache_key]

    def list_all_configs(self) -> list[PreparedConfig]:
        """Return the configs of the sweep points, then those that searches have derived."""
        return [*self.prepared_configs, *self._derived_configs.values()]

    def find_configs(self, canonical_config: CanonicalConfig) -> list[PreparedConfig]:
        """Return the configs that equal `canonical_config`, deriving any that a search could."""
        config_id = compute_digest(canonical_config)
        matches = []
        for prepared in self._configs_by_family.get(_compute_family_id(canonical_config), ()):
            candidate = prepared
            if prepared.has_server_rate_search:
                default_rate = prepared.config.algorithm.server_rate
                server_rate = canonical_config["algorithm"].get("server_rate", default_rate)
                candidate = self.derive_config(prepared, server_rate)
            if candidate.config_id == config_id:
                matches.append(candidate)
        return matches

    def record_plugin_changes(self) -> None:
        """Record what plug-ins changed of their own dependencies, so the next study accepts it."""
        self.plugin_state.record_changes()

    # Preparing configs

    def _build_identity(
        self, config: ScenarioConfig, plugins: list[tuple[KeyPath, PluginConfig]]
    ) -> tuple[CanonicalConfig, dict[str, dict[str, str]]]:
        """Return the canonical config, with a digest of each plug-in's dependencies, and those."""
        canonical_config = build_identity(config)
        values_by_key = {}
        for key, plugin in plugins:
            dependencies = self.plugin_state.get_dependencies(plugin)
            values_by_key[format_key(key)] = dependencies.storable_values
            section: Any = canonical_config
            for name in key:
                section = section[name]
            section["inputs"] = compute_digest(dependencies.values)
        return canonical_config, values_by_key

    def _prepare_config(
        self,
        point: SweepPoint,
        sweep_index: int,
        canonical_config: CanonicalConfig,
        plugin_dependencies: dict[str, dict[str, str]],
    ) -> PreparedConfig:
        config = point.config
        dataset, problem_info = self._load_workload(config)
        if config.workload:
            self._validate_metrics(config, dataset, problem_info)
        self._complete_canonical_config(canonical_config, dataset, problem_info)

        varied_values = {
            key: self._convert_varied_value(key, point.varied_values[key])
            for key in self.is_numeric_by_key
        }
        with self._attribute_errors_to("workload", "weights"):
            compute_worker_weights(config, problem_info.shard_sizes)  # only to validate them
        with self._attribute_errors_to("algorithm", "local_epochs"):
            mean_local_steps = compute_local_steps(config, problem_info.shard_sizes).mean()
        return PreparedConfig(
            config=config,
            dataset=dataset,
            problem_info=problem_info,
            canonical_config=canonical_config,
            plugin_dependencies=plugin_dependencies,
            varied_values=varied_values,
            algorithm_columns={"algorithm": point.algorithm_label, **point.tuned_values},
            mean_local_steps=mean_local_steps,
            sweep_index=sweep_index,
            needs_server_rate_tuning=point.needs_server_rate_tuning(mean_local_steps),
        )

    def _load_workload(self, config: ScenarioConfig) -> tuple[Dataset | None, ProblemInfo]:
        """Return the dataset and the problem info of the workload of `config`. Both are cached."""
        workload = config.workload
        if not workload:
            return None, ProblemInfo()
        dataset_key = workload.get_dataset_key()
        if dataset_key not in self.datasets:
            self.datasets[dataset_key] = workload.load_dataset()
        dataset = self.datasets[dataset_key]

        groups = [(group.count, group.sites) for group in config.workers.values()]
        problem_key = repr((workload, groups))
        if problem_key not in self._problem_infos:
            try:
                context = create_build_context(config, config.seed, dataset, ArrayBackend())
                problem_info = workload.get_problem_info(context)
                cpu_only_reason = workload.get_cpu_only_reason(dataset)
            except Exception as error:  # A plug-in may raise anything.
                code = error.code if isinstance(error, InputError) else "workload_build_failed"
                key = error.key if isinstance(error, InputError) and error.key else "workload"
                problem = describe_failure(error).removeprefix(f"{key}: ")
                raise self.scenario.build_error(split_key(key), problem, code=code) from error
            self._problem_infos[problem_key] = problem_info._replace(
                cpu_only_reason=cpu_only_reason
            )
        return dataset, self._problem_infos[problem_key]

    def _complete_canonical_config(
        self, canonical_config: CanonicalConfig, dataset: Dataset | None, problem_info: ProblemInfo
    ) -> None:
        """Update the entries that depend on the result directory and on the loaded workload."""
        if self._should_omit_events_key:
            del canonical_config["events"]
        if problem_info.rule_revisions:
            revisions = dict.fromkeys(problem_info.rule_revisions, _RULE_REVISION)
            canonical_config["rules"] = canonical_config.get("rules", {}) | revisions
        if dataset:
            canonical_config["workload"]["data"]["contents"] = dataset.checksum

    def _convert_varied_value(self, key: str, value: object) -> float | str | None:
        """Return `value` as the column `key` of `runs` stores it: a number, or one line of YAML."""
        if self.is_numeric_by_key[key]:
            return parse_quantity(value)
        if isinstance(value, str):
            return value
        # Dumping YAML is slow, and many sweep points share the same value object.
        if id(value) not in self._yaml_by_object_id:
            self._yaml_by_object_id[id(value)] = yaml_io.dump_yaml(value, one_line=True)
        return self._yaml_by_object_id[id(value)]

    def _list_tuned_columns(self) -> list[str]:
        columns = [column for point in self.scenario.sweep_points for column in point.tuned_values]
        if any(prepared.has_server_rate_search for prepared in self.prepared_configs):
            columns.append(_SERVER_RATE_COLUMN)
        return list(dict.fromkeys(columns))

    # Validation

    @contextmanager
    def _attribute_errors_to(self, *key_path: str) -> Iterator[None]:
        """Re-raise an `InputError` of the block with the source location of `key_path`."""
        try:
            yield
        except InputError as error:
            raise self.scenario.build_error(key_path, str(error), code=error.code) from None

    def _validate_metrics(
        self, config: ScenarioConfig, dataset: Dataset | None, problem_info: ProblemInfo
    ) -> None:
        """Raise unless the workload provides the metrics that `target` and `tune` name."""
        metrics_by_key_path: dict[tuple[str, ...], str] = {}
        if config.target:
            metrics_by_key_path["target", config.target.metric] = config.target.metric
        if isinstance(config.tune, MetricDirection):
            metrics_by_key_path["tune",] = config.tune.metric
        available_metrics = ("loss", *problem_info.metric_names)
        for key_path, metric in metrics_by_key_path.items():
            if metric in available_metrics:
                continue
            if requirement := _METRIC_REQUIREMENTS.get(metric):
                raise self.scenario.build_error(key_path, requirement, code="metric_unavailable")
            problem = f"{metric} is not measured; {format_suggestion(metric, available_metrics)}"
            raise self.scenario.build_error(key_path, problem, code="unknown_metric")

        sample_size = config.evaluate.rows
        is_sampled = dataset and sample_size and sample_size < len(dataset.train)
        if is_sampled and ("target", "gap") in metrics_by_key_path:
            raise self.scenario.build_error(
                ("target", "gap"),
                f"is unknown on a sample of {sample_size:,} rows; "
                "remove `evaluate.rows`, or use a `loss` target",
                code="gap_on_sample",
            )

    def _add_grid_runs(self) -> None:
        """Request the runs with explicit step sizes. Raise if two have the same id or label."""
        configs_by_run: dict[tuple[str, StepSize | None], PreparedConfig] = {}
        labels: set[tuple[object, ...]] = set()
        for prepared in self.prepared_configs:
            columns = (*prepared.varied_values.items(), *prepared.algorithm_columns.items())
            for seed, step_size in itertools.product(prepared.seeds, prepared.config.step_sizes):
                timeline_id = prepared.get_timeline_id(seed)
                first = configs_by_run.setdefault((timeline_id, step_size), prepared)
                if first is not prepared:
                    raise self.scenario.build_error(
                        ("vary",),
                        "two combinations give the same run: "
                        f"{first.columns} and {prepared.columns}",
                        code="duplicate_run",
                    )
                label = (columns, seed, step_size)
                if label in labels:
                    raise self.scenario.build_error(
                        ("vary",),
                        f"two different runs would both be called {prepared.columns}; "
                        "give them distinct `label`s",
                        code="duplicate_label",
                    )
                labels.add(label)
                if step_size != "auto":
                    self.add_run(prepared, seed, step_size)

    def _validate_disjoint_searches(self) -> None:
        """Raise if a search could request a run that belongs to another sweep point."""
        for family in self._configs_by_family.values():
            searches = [prepared for prepared in family if prepared.config.has_step_size_search]
            for searched, other in itertools.product(searches, family):
                if other is not searched and _can_search_overlap(searched, other):
                    raise self.scenario.build_error(
                        ("vary",),
                        f"the search for {searched.columns} could request the runs of "
                        f"{other.columns}; give it a `step_size` or a `server_rate`",
                        code="overlapping_search",
                    )


def _compute_family_id(canonical_config: CanonicalConfig) -> str:
    """Return an id that is shared by the configs that differ at most in `server_rate`."""
    algorithm = dict(canonical_config["algorithm"])
    algorithm.pop("server_rate", None)
    return compute_digest(canonical_config | {"algorithm": algorithm})


def _can_search_overlap(searched: PreparedConfig, other: PreparedConfig) -> bool:
    """Return whether a search of `searched` could request a run of `other`, of the same family."""
    can_match = searched.needs_server_rate_tuning or searched.config_id == other.config_id
    return can_match and not set(searched.seeds).isdisjoint(other.seeds)
