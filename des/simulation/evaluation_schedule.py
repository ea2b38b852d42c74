"""The times and versions at which the model is evaluated, and the `stop.updates` condition."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from des.cluster.cluster import Cluster
from des.cluster.environment import (
    EVALUATION_PRIORITY,
    MAX_TIME_NS,
    NEVER,
    PriorityEvent,
    SimulationEnvironment,
)
from des.scenario.config.scenario_config import MAX_EVALUATIONS, ScenarioConfig
from des.server.termination import StopRun
from des.simulation.server_factory import ServerComponents
from des.simulation.task import EvaluationKey
from des.tape.tape import Tape
from workloads.common.errors import InputError
from workloads.common.type_aliases import Nanoseconds, Seconds
from workloads.common.units import to_nanoseconds

_LOG_SPACING_RATIO = 1000  # `spacing: log` covers the last three decades of the run


class EvaluationPoint(NamedTuple):
    """The state of a timeline at an evaluation. The fields are columns of the `metrics` table."""

    evaluated_at: Seconds
    version: int
    gradients: int
    tau_max: int
    rho_max: int
    cost: float
    bytes: float | None  # only under `stop.target`; otherwise the `workers` table has the total

    @property
    def key(self) -> EvaluationKey:
        return self.evaluated_at, self.version


class EvaluationScheduler:
    """Records evaluation points, in `evaluation_points` and on the tape.

    The engine pauses at each point on the tape, so that the `Trainer` can evaluate the models.
    """

    def __init__(
        self,
        config: ScenarioConfig,
        environment: SimulationEnvironment,
        components: ServerComponents,
        tape: Tape,
        cluster: Cluster,
    ) -> None:
        self.evaluation_points: list[EvaluationPoint] = []
        self._environment = environment
        self._tape = tape
        self._cluster = cluster
        self._model = components.model
        self._job_results = components.job_results
        self._should_count_bytes = config.stops_at_target
        self._final_version = config.stop.updates or NEVER
        self._triggers = _iter_evaluation_triggers(config)
        self._timeout_event: PriorityEvent | None = None

    def start(self) -> None:
        """Record the first point, and schedule the next."""
        self._handle_trigger()

    def record_point(self) -> None:
        """Record a point for the current time and version, unless it is the latest point."""
        now = self._environment.now / 1e9
        version = self._model.version
        if self.evaluation_points and self.evaluation_points[-1].key == (now, version):
            return
        if len(self.evaluation_points) > MAX_EVALUATIONS + 1:  # the first and last are extra
            raise InputError(
                f"evaluate: the run exceeds the limit of {MAX_EVALUATIONS:,} evaluations",
                code="limit_exceeded",
                key="evaluate",
            )
        tau_max, rho_max = self._job_results.staleness_tracker.compute_max_delays()
        point = EvaluationPoint(
            evaluated_at=now,
            version=version,
            gradients=self._job_results.gradient_count,
            tau_max=tau_max,
            rho_max=rho_max,
            cost=self._cluster.compute_total_cost(),
            bytes=self._cluster.compute_total_bytes() if self._should_count_bytes else None,
        )
        self.evaluation_points.append(point)
        self._tape.record_call(point)

    def _handle_trigger(self, _: PriorityEvent | None = None) -> None:
        """Record a point and schedule the next trigger, or stop the run at its final version."""
        now = self._environment.now
        version = self._model.version
        if version == self._final_version:
            raise StopRun("updates")
        self.record_point()

        future_triggers = (
            (trigger_ns, trigger_version)
            for trigger_ns, trigger_version in self._triggers
            if trigger_ns > now and trigger_version > version
        )
        next_ns, next_version = next(future_triggers, (NEVER, NEVER))
        self._model.set_version_callback(
            min(next_version, self._final_version), self._handle_trigger
        )
        if self._timeout_event:
            self._environment.cancel_event(self._timeout_event)
        self._timeout_event = None
        if next_ns < NEVER:
            self._timeout_event = self._environment.schedule_after(
                next_ns - now, EVALUATION_PRIORITY, self._handle_trigger
            )


def _iter_evaluation_triggers(config: ScenarioConfig) -> Iterator[tuple[Nanoseconds, int]]:
    """Yield a time and a version for each evaluation between the first and the last.

    The evaluation happens at whichever is reached first. One that does not apply is NEVER.
    """
    evaluate = config.evaluate
    stop = config.stop
    if evaluate.every:
        interval_ns = to_nanoseconds(evaluate.every)
        for time_ns in range(interval_ns, MAX_TIME_NS, interval_ns):
            yield time_ns, NEVER
    elif evaluate.every_updates:
        for version in itertools.count(evaluate.every_updates, evaluate.every_updates):
            yield NEVER, version
    elif point_count := evaluate.points:
        for index in range(1, point_count):
            if evaluate.spacing == "linear":
                fraction = index / point_count
            else:
                fraction = _LOG_SPACING_RATIO ** ((index - point_count) / (point_count - 1))
            time_ns = to_nanoseconds(stop.time * fraction) if stop.time else NEVER
            # Rounding first keeps a floating-point error from raising the ceiling by 1.
            version = math.ceil(round(stop.updates * fraction, 6)) if stop.updates else NEVER
            yield time_ns, version
