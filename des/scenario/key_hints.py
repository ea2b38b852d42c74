"""The hint for an unknown key: the key that means it, the one it misspells, or where it belongs."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache

from des.scenario import schema
from des.scenario.dotted_keys import format_key, has_prefix, split_key
from des.scenario.schema import JsonSchema
from des.scenario.yaml_io import KeyPath
from workloads.common.errors import find_misspelled_name, format_choices

_MAX_LISTED_KEYS = 3
_MAX_NAME_LENGTH = 100
_NAME_PLACEHOLDER = "NAME"
_KIND_SYNONYMS = ("type", "name", "class", "distribution")

# For keys of a scenario, their names in Flower, PyTorch, Hugging Face and papers.
_SYNONYMS = {
    "step_size": "lr learning_rate eta stepsize base_lr client_lr local_lr inner_lr eta_l "
    "client_learning_rate local_learning_rate",
    "algorithm.server_rate": "server_lr server_learning_rate global_lr outer_lr eta_g",
    "algorithm.local_optimizer.weight_decay": "weight_decay wd",
    "workload.l2": "weight_decay wd regularization reg lambda l2_reg penalty",
    "workers": "clients nodes devices machines participants gpus",
    "workers.NAME.count": "clients nodes devices machines participants gpus num_clients n_clients "
    "num_workers n_workers num_nodes num_supernodes num_users num_gpus num_partitions world_size n",
    "replicates": "seeds num_seeds n_seeds repeats repetitions trials runs num_runs",
    "seed": "random_seed random_state manual_seed",
    "stop.updates": "rounds num_rounds n_rounds num_server_rounds max_rounds global_rounds "
    "comm_rounds communication_rounds iterations iters max_iter max_iters steps max_steps "
    "num_steps total_steps",
    "stop.time": "duration max_time time_limit until horizon epochs num_epochs max_epochs",
    "stop.target": "early_stopping",
    "algorithm": "strategy method aggregator algo",
    "algorithm.concurrency": "fraction_fit fraction_train clients_per_round num_clients_per_round "
    "participation participation_rate client_fraction cohort_size frac sample_rate min_fit_clients",
    "algorithm.local_steps": "steps inner_steps local_iterations local_iters local_updates "
    "sync_every h gradient_accumulation_steps",
    "algorithm.local_epochs": "epochs num_epochs n_epochs local_ep num_local_epochs",
    "algorithm.local_optimizer": "client_optimizer inner_optimizer",
    "algorithm.proximal": "mu proximal_mu prox_mu",
    "algorithm.clip": "max_grad_norm max_norm clip_norm clip_grad_norm grad_clip clipping "
    "gradient_clipping gradient_clip_val",
    "algorithm.compress": "compression compressor quantization quantize top_k topk",
    "algorithm.buffer": "buffer_size",
    "algorithm.deadline": "timeout round_timeout",
    "algorithm.wait_for": "quorum min_results",
    "optimizer": "optim server_optimizer outer_optimizer",
    "optimizer.momentum": "momentum server_momentum outer_momentum",
    "algorithm.local_optimizer.momentum": "momentum client_momentum local_momentum",
    "optimizer.beta1": "betas beta_1 b1",
    "optimizer.beta2": "betas beta_2 b2",
    "optimizer.epsilon": "eps",
    "optimizer.schedule": "scheduler lr_scheduler lr_schedule lr_scheduler_type lr_decay",
    "optimizer.schedule.warmup": "warmup_steps num_warmup_steps warmup_rounds warmup_ratio",
    "optimizer.schedule.factor": "gamma decay_rate",
    "workload": "model task problem",
    "workload.data": "dataset",
    "workload.batch_size": "batch bs local_bs local_batch_size minibatch_size train_batch_size "
    "per_device_train_batch_size",
    "workload.partition": "partitioner split non_iid iid",
    "workload.partition.alpha": "dirichlet_alpha concentration",
    "workload.test_fraction": "test_size test_split test_ratio",
    "workload.hidden": "hidden_size hidden_sizes hidden_dim hidden_layers layers",
    "workload.standardize": "normalize",
    "workload.dim": "dimension",
    "evaluate": "eval evaluation",
    "evaluate.every_updates": "eval_every eval_steps eval_interval eval_freq every_rounds",
    "target.test_accuracy": "accuracy acc target_accuracy",
    "vary": "sweep grid matrix",
    "workers.NAME.compute": "compute_time step_time speed",
    "workers.NAME.link": "network",
    "workers.NAME.link.latency": "delay rtt ping",
    "workers.NAME.link.drop_probability": "packet_loss loss_rate drop_rate",
    "workers.NAME.failures": "churn availability dropout faults",
    "workers.NAME.failures.uptime": "mttf mtbf",
    "workers.NAME.failures.downtime": "mttr repair_time",
    "workers.NAME.compute.std": "sigma sd stddev stdev",
    "workers.NAME.link.bandwidth": "bandwidth",
    "server.ingress": "bandwidth",
    "server.egress": "bandwidth",
    "server.message_size": "model_size",
}
# What a user of the synonym must also know.
_NOTES = {
    "replicates": "the number of seeds",
    "stop.updates": "a round is one update",
    "algorithm.concurrency": "a count, or a percentage such as 10%",
    "algorithm.local_optimizer.weight_decay": "with `kind: adamw`",
    "workload.l2": "a penalty in the loss",
    "workers.NAME.link.latency": "one way",
}


def suggest_key(key: KeyPath, known_keys: Collection[str]) -> str:
    """Return the hint for the unknown `key`, in whose mapping only `known_keys` are valid."""
    raw_name = str(key[-1])[:_MAX_NAME_LENGTH]
    if ":" in raw_name:  # YAML parses `{count:4}` as the single key "count:4"
        return "write a space after the colon"
    if "=" in raw_name:
        return "write `key: value`, with a colon"
    if raw_name[:1].isdecimal():  # YAML parses `{count: 1,000}` as two entries
        return "a comma ends a value, so write numbers as 1000 and 0.5"
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", raw_name).lower()
    key = (*key[:-1], name)
    if name in known_keys:
        return _format_suggestion([repr(name)])
    synonyms = _find_synonyms(name, key)
    if local_keys := _find_local_keys(name, synonyms, known_keys):
        return _format_suggestion(local_keys)

    kinds_by_key = {
        _insert_group_name(other, key): kinds
        for other, kinds in _index_keys().get(name, {}).items()
    }
    kinds = kinds_by_key.pop(format_key(key), None)
    if not (synonyms or kinds or kinds_by_key):
        typo_match = find_misspelled_name(name, " ".join(_SYNONYMS.values()).split())
        synonyms = _find_synonyms(typo_match, key) if typo_match else []
    hints = [f"it is a key of another `kind`: {', '.join(kinds)}"] if kinds else []
    other_keys = synonyms or ([] if kinds else _select_nearest_keys(kinds_by_key, key))
    if other_keys:
        hints.append(_format_suggestion([_describe_key(other, key) for other in other_keys]))
    return "; or ".join(hints) or format_choices(known_keys)


def _format_suggestion(descriptions: list[str]) -> str:
    return f"did you mean {' or '.join(descriptions)}?"


def _format_note(dotted_key: str) -> str:
    return f" ({_NOTES[dotted_key]})" if dotted_key in _NOTES else ""


def _describe_key(dotted_key: str, unknown_key: KeyPath) -> str:
    """Return `dotted_key` as a hint names it, if it is in another mapping than `unknown_key`."""
    location = "" if "." in dotted_key or len(unknown_key) == 1 else " at the top level"
    return f"{_insert_group_name(dotted_key, unknown_key)!r}{location}{_format_note(dotted_key)}"


def _insert_group_name(dotted_key: str, unknown_key: KeyPath) -> str:
    """Return `dotted_key` with the name of the worker group that `unknown_key` is in, if any."""
    if unknown_key[0] != "workers" or len(unknown_key) == 1:
        return dotted_key
    return dotted_key.replace(f"workers.{_NAME_PLACEHOLDER}", f"workers.{unknown_key[1]}")


def _find_synonyms(name: str, unknown_key: KeyPath) -> list[str]:
    """Return the dotted keys that mean `name`, except `unknown_key` and the sections it is in."""
    return [
        dotted_key
        for dotted_key, synonyms in _SYNONYMS.items()
        if name in synonyms.split() and not has_prefix(unknown_key, split_key(dotted_key))
    ]


def _find_local_keys(name: str, synonyms: list[str], known_keys: Collection[str]) -> list[str]:
    """Describe those of `known_keys` that `name` means, or else misspells, or else abbreviates."""
    if name in _KIND_SYNONYMS and "kind" in known_keys:
        return ["'kind'"]
    synonyms_by_name = {split_key(synonym)[-1]: synonym for synonym in synonyms}
    descriptions = [
        f"{known!r}{_format_note(synonyms_by_name[known])}"
        for known in known_keys
        if known in synonyms_by_name
    ]
    if synonyms:  # a word with a meaning is no typo
        return descriptions
    if match := find_misspelled_name(name, known_keys):
        return [repr(match)]
    return [repr(known) for known in known_keys if name in known.split("_")]


def _select_nearest_keys(keys: Collection[str], key: KeyPath) -> list[str]:
    """Return those of the dotted `keys` with the fewest steps from `key` in the scenario's tree."""

    def get_distance(other: str) -> int:
        parts = split_key(other)
        shared_count = sum(has_prefix(key, parts[: index + 1]) for index in range(len(parts)))
        return len(parts) - 2 * shared_count

    min_distance = min(map(get_distance, keys), default=0)
    return sorted(other for other in keys if get_distance(other) == min_distance)[:_MAX_LISTED_KEYS]


@cache
def _index_keys() -> dict[str, dict[str, list[str]]]:
    """Return, for each name of a key, its dotted keys, each with the kinds that have it."""
    schemas = schema.build_config_schemas()
    index: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))

    def add_class(class_name: str, prefix: str) -> None:
        properties = schemas[class_name].get("properties", {})
        kind = properties.get("kind", {}).get("const")
        for name, field in properties.items():
            index[name][prefix + name] += [kind] if kind else []
            if "shift" in properties:  # a distribution may contain distributions, without end
                continue
            for infix, child_name in _iter_child_classes(field):
                add_class(child_name, f"{prefix}{name}.{infix}")

    add_class("ScenarioConfig", "")
    for kind, options in schema.build_algorithm_option_schemas().items():
        for name in options:
            index[name][f"algorithm.{name}"].append(kind)
    return index


def _iter_child_classes(field: JsonSchema) -> Iterator[tuple[str, str]]:
    """Yield each class that `field` may hold, after the name or index that leads to it, if any."""
    for infix, child in (
        ("", field),
        (f"{_NAME_PLACEHOLDER}.", field.get("additionalProperties")),
        ("0.", field.get("items")),
    ):
        if isinstance(child, dict):
            for class_name in schema.list_referenced_classes(child):
                yield infix, class_name
