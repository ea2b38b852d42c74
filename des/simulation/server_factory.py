"""Builds the server and its components from a scenario's config."""

import math
from typing import Any, NamedTuple

from des.cluster.random_streams import create_generator, derive_stream_key
from des.optim.compression import ClipByNorm, Quantize, SparsifyTopK
from des.optim.local_update import LocalUpdate, LocalUpdateConfig
from des.optim.optimizers import AdamOptimizer, MomentumOptimizer, StepSizeSchedule
from des.optim.transformation import GradientTransformation
from des.scenario.config.algorithm import AlgorithmConfig, QuantizeConfig, TopKConfig
from des.scenario.config.optimizers import AdamConfig, LocalAdamWConfig, LocalSgdConfig, SgdConfig
from des.scenario.config.scenario_config import ScenarioConfig
from des.server.algorithm import Algorithm
from des.server.dispatcher import Dispatcher
from des.server.job_results import JobResults
from des.server.membership import ConcurrencyLimiter
from des.server.model import GlobalModel
from des.server.protocols import Transport
from des.server.run_statistics import StalenessTracker
from des.server.server import Server, ServerOptions
from des.simulation.worker_weights import compute_worker_weights
from des.tape.tape import Tape
from workloads.common.type_aliases import Nanoseconds
from workloads.common.units import to_nanoseconds
from workloads.models.problem import Problem


class ServerComponents(NamedTuple):
    """The components of the server that a timeline uses directly."""

    model: GlobalModel
    job_results: JobResults
    dispatcher: Dispatcher


def build_server(
    config: ScenarioConfig,
    seed: int,
    problem: Problem | None,
    algorithm: Algorithm,
    transport: Transport,
    tape: Tape,
) -> ServerComponents:
    """Build the server, assign it to `algorithm.server`, and return its components."""
    options = config.algorithm
    shard_sizes = problem.shard_sizes if problem else None
    schedule = _build_schedule(config)
    optimizer = _build_optimizer(config.server_optimizer)
    model = GlobalModel(tape, transport, optimizer, schedule, options.server_rate)

    local_config = _build_local_update_config(options, algorithm, transport.local_steps, schedule)
    job_results = JobResults(
        tape,
        LocalUpdate(tape, local_config),
        _build_message_transformations(options, seed),
        compute_worker_weights(config, shard_sizes),
        StalenessTracker(model),
    )

    concurrency_limiter = None
    if config.concurrency and not algorithm.has_rounds:  # a round samples its workers itself
        concurrency_limiter = ConcurrencyLimiter(
            transport.worker_count, config.concurrency, create_generator(seed, "concurrency")
        )
    give_up_after = config.server.give_up_after
    dispatcher = Dispatcher(
        algorithm,
        transport,
        tape,
        model,
        job_results,
        concurrency_limiter,
        to_nanoseconds(config.server.retry_after),
        None if give_up_after == "never" else to_nanoseconds(give_up_after),
    )

    server_options = ServerOptions(
        concurrency=config.concurrency,
        give_up_after=math.inf if give_up_after == "never" else give_up_after,
        restart_time=config.server.restart_time,
        shard_sizes=None if shard_sizes is None else shard_sizes.tolist(),
    )
    rng = create_generator(seed, "algorithm")
    algorithm.server = Server(transport, tape, model, job_results, dispatcher, rng, server_options)
    return ServerComponents(model, job_results, dispatcher)


def _build_schedule(config: ScenarioConfig) -> StepSizeSchedule | None:
    """Return the function that gives the step size's factor, or None if that is always 1."""
    schedule = config.server_optimizer.schedule
    stop = config.stop
    if schedule.kind == "constant" and not schedule.warmup:
        return None

    def compute_factor(version: int, time_ns: Nanoseconds) -> float:
        return schedule.compute_factor(version, stop.compute_progress(version, time_ns / 1e9))

    return compute_factor


def _build_optimizer(
    config: SgdConfig | AdamConfig | LocalSgdConfig | LocalAdamWConfig,
) -> GradientTransformation[Any] | None:
    """Return the optimizer for `config`, or None for SGD without momentum."""
    if isinstance(config, AdamConfig | LocalAdamWConfig):
        return AdamOptimizer(config.beta1, config.beta2, config.epsilon)
    is_nesterov = isinstance(config, SgdConfig) and config.nesterov
    return MomentumOptimizer(config.momentum, is_nesterov) if config.momentum else None


def _build_local_update_config(
    options: AlgorithmConfig,
    algorithm: Algorithm,
    local_steps: list[int],
    schedule: StepSizeSchedule | None,
) -> LocalUpdateConfig:
    optimizer = options.local_optimizer
    return LocalUpdateConfig(
        local_steps=local_steps,
        schedule=schedule,
        local_step_size=options.local_step_size,
        proximal=options.proximal,
        get_correction=algorithm.local_correction if algorithm.has_local_correction else None,
        optimizer=_build_optimizer(optimizer),
        weight_decay=optimizer.weight_decay if isinstance(optimizer, LocalAdamWConfig) else 0.0,
        keep_state=optimizer.keep_state,
    )


def _build_message_transformations(
    options: AlgorithmConfig, seed: int
) -> list[GradientTransformation[Any]]:
    """Return the transformations of each upload, in order: clipping, then compression."""
    transformations: list[GradientTransformation[Any]] = []
    if options.clip:
        # Under `local_step_size` a message is the mean of its steps, and otherwise their sum.
        transformations.append(ClipByNorm(options.clip, is_per_step=not options.local_step_size))
    match options.compress:
        case TopKConfig(fraction=fraction):
            transformations.append(SparsifyTopK(fraction))
        case QuantizeConfig(bits=bits):
            transformations.append(Quantize(bits, derive_stream_key(seed, "", "quantize")[0]))
    return transformations
