"""Empirical checks of DuDe's lemmas and theorem on simulated runs, for `des theory`.

docs/algorithms.md gives the statements. g is the mean of the cached gradients, ḡ is that mean with
exact gradients, and F is the objective.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from des.algorithms.dude import DuDe
from des.engine.backend import Backend
from des.scenario.config.optimizers import SgdConfig
from des.scenario.config.scenario_config import ScenarioConfig
from des.server.job import Job
from des.simulation.problem_factory import build_problem
from des.simulation.timeline import Timeline
from des.simulation.trainer import Trainer
from des.tape.vectors import defer_call
from des.theory.step_size import TheoremConstants
from workloads.common.errors import InputError
from workloads.common.type_aliases import Array
from workloads.data import Dataset
from workloads.models.problem import Problem

type Relation = Literal["<=", ">=", "="]

# The options that change only the timing, which the theory covers through τ.
_TIMING_OPTIONS = {"wait_for", "concurrency"}
# The statements that need η <= 1/(16Lτ) and η <= 1/(64Lτ), in units of `max_step_size`.
_MAX_STEP_SIZE_RATIOS = {"Proposition 1": 4.0, "Theorem 1": 1.0}

_MAX_STANDARD_ERRORS = 4  # by which a satisfied bound may be violated
_RELATIVE_TOLERANCE = 1e-9
_ABSOLUTE_TOLERANCE = 1e-20
_MIN_BATCH_LENGTH_PER_TAU = 5
_MAX_BATCHES_PER_RUN = 20
_EVENTS_PER_SEGMENT = 256


class NormSeries(NamedTuple):
    """The quantities that the statements bound, each with one element per update t.

    Attributes:
        noise_sq: ‖g^t − ḡ^t‖².
        drift_sq: ‖w^t − w^(t−τ_i(t))‖², maximised over the workers i.
        direction_sq: ‖g^t‖².
        exact_direction_sq: ‖ḡ^t‖².
        gradient_sq: ‖∇F(w^(t−1))‖².
        inner_product: ⟨∇F(w^(t−1)), g^t⟩.
    """

    noise_sq: Array
    drift_sq: Array
    direction_sq: Array
    exact_direction_sq: Array
    gradient_sq: Array
    inner_product: Array


class MeasuredRun(NamedTuple):
    """The inputs of the bounds from one seed's run."""

    constants: TheoremConstants
    step_size: float
    series: NormSeries


class BoundCheck(NamedTuple):
    """The comparison of one statement's two sides, averaged over the updates and the seeds.

    Attributes:
        name: The statement, such as `"Lemma S.1"`.
        measured: The left side.
        relation: The relation that the statement claims between `measured` and `bound`.
        bound: The right side.
        standard_error: That of `measured - bound`, or NaN if there are too few updates.
        is_applicable: Whether the step size meets the statement's condition.
    """

    name: str
    measured: float
    relation: Relation
    bound: float
    standard_error: float
    is_applicable: bool

    @property
    def is_satisfied(self) -> bool:
        """Whether the relation holds, up to sampling error and rounding."""
        tolerance = (
            _MAX_STANDARD_ERRORS * self.standard_error
            + _RELATIVE_TOLERANCE * abs(self.bound)
            + _ABSOLUTE_TOLERANCE
        )
        difference = self.measured - self.bound
        violation = {"<=": difference, ">=": -difference, "=": abs(difference)}[self.relation]
        return violation <= tolerance


class _NormRecorder:
    """Computes a `NormSeries` from the values of a run's vectors.

    The `record_` methods are called through `defer_call`, which requires them to return an array
    of the model's shape. That result is unused.
    """

    def __init__(self, problem: Problem, worker_count: int) -> None:
        self._problem = problem
        # For each cached gradient: the model at which it was computed, and the exact gradient.
        self._entry_models = np.zeros((worker_count, problem.parameter_count))
        self._exact_entries = np.zeros((worker_count, problem.parameter_count))
        self._previous_model = problem.initial_model.astype(float)
        self._rows: list[tuple[float, ...]] = []

    def record_arrival(self, sent_model: Array, worker: int) -> Array:
        """Record that the entry of `worker` is now a gradient at `sent_model`."""
        self._entry_models[worker] = sent_model
        self._exact_entries[worker] = self._problem.compute_exact_gradient(
            self._entry_models[worker], worker
        )
        return sent_model

    def record_update(self, new_model: Array, direction: Array) -> Array:
        """Record the update along `direction` that produced `new_model`."""
        exact_direction = self._exact_entries.mean(axis=0)
        gradient = self._problem.compute_exact_gradient(self._previous_model)
        noise = direction - exact_direction
        drift_sq = ((new_model - self._entry_models) ** 2).sum(axis=1).max()
        row = (  # in the order of the fields of `NormSeries`
            float(noise @ noise),
            float(drift_sq),
            float(direction @ direction),
            float(exact_direction @ exact_direction),
            float(gradient @ gradient),
            float(gradient @ direction),
        )
        self._rows.append(row)
        self._previous_model = new_model.astype(float)
        return new_model

    def build_series(self) -> NormSeries:
        return NormSeries(*np.array(self._rows).T)


class _InstrumentedDuDe(DuDe):
    """DuDe that passes every arrival and update to `recorder`."""

    keeps_models = True
    recorder: _NormRecorder

    def on_arrival(self, job: Job) -> None:
        server = self.server
        previous_version = server.version
        defer_call(self.recorder.record_arrival, job.model, job.worker)
        try:
            super().on_arrival(job)
        finally:  # the last update raises `StopRun`
            if server.version > previous_version:
                defer_call(self.recorder.record_update, server.model, self.table.mean)

    def count_averaged_entries(self) -> int:
        if len(self.table) < self.server.n:
            raise InputError(
                f"the theory requires gradients from all {self.server.n} workers in the first "
                f"step, but only {len(self.table)} had reported when the server gave up on the "
                "rest; set `server.give_up_after: never`",
                code="missing_first_gradient",
                key="server.give_up_after",
            )
        return self.server.n


def validate_theory_assumptions(config: ScenarioConfig) -> None:
    """Raise `InputError` unless the theory covers the workload and the algorithm of `config`."""

    def make_error(key: str, message: str) -> InputError:
        return InputError(message, code="theory_not_applicable", key=key)

    workload, algorithm = config.workload, config.algorithm
    if not (workload and workload.has_theory_constants):
        raise make_error(
            "workload",
            "the theory requires a `workload` with known constants: quadratic, logistic or softmax",
        )
    if algorithm.kind != "dude":
        raise make_error("algorithm", f"the theory covers only `dude`, not `{algorithm.name}`")
    options = algorithm.non_default_options | algorithm.non_default_shared_options
    unsupported_options = options.keys() - _TIMING_OPTIONS
    if unsupported_options - {"optimizer"}:  # its effective value is checked below
        names = ", ".join(sorted(unsupported_options))
        raise make_error("algorithm", f"the theory covers only `dude` without {names}")
    if config.server_optimizer != SgdConfig():
        raise make_error(
            "optimizer",
            "the theory covers only SGD with no momentum and no schedule; remove `optimizer`",
        )
    if workload.weights == "samples":
        raise make_error(
            "workload.weights",
            "the theory covers only workers of equal weight; remove `weights: samples`",
        )


def measure_run(
    config: ScenarioConfig, seed: int, dataset: Dataset | None, step_size: float | str
) -> MeasuredRun:
    """Run DuDe for one seed, and measure the quantities that the statements bound.

    Args:
        config: A config that passes `validate_theory_assumptions`.
        seed: The run's seed.
        dataset: The workload's data, if it has any.
        step_size: A number, or `"theory"` for the step size of Theorem 1.

    Raises:
        InputError: If the run makes no update, diverges, or first steps without some worker.
    """
    backend = Backend("plain")
    problem = build_problem(config, seed, dataset, backend.array_backend)
    constants = TheoremConstants.from_config(config, seed, problem)
    if not constants.update_count:
        raise InputError(
            f"the run with seed {seed} makes no update, so there is nothing to check",
            code="no_updates",
        )
    eta = constants.step_size if isinstance(step_size, str) else step_size
    algorithm = _InstrumentedDuDe(**config.algorithm.options)
    algorithm.recorder = _NormRecorder(problem, config.worker_count)
    timeline = Timeline(config, seed, problem, algorithm=algorithm)
    trainer = Trainer(backend, config, seed, problem, [eta], timeline.tape)
    while not timeline.stop_signal and not trainer.divergence_reasons:
        timeline.advance(_EVENTS_PER_SEGMENT)
        trainer.execute_tape()
        timeline.drain_job_records()  # discarded, so that memory stays bounded
    if trainer.divergence_reasons:
        raise InputError(
            f"step size {eta:g} diverges: {trainer.divergence_reasons[0]}",
            code="diverged",
            key="step_size",
        )
    return MeasuredRun(constants, eta, algorithm.recorder.build_series())


def compute_bound_sides(run: MeasuredRun) -> dict[str, tuple[Array, Array | float]]:
    """Return the left and the right side of each statement, at each update of `run`."""
    constants, eta, series = run
    # The symbols of the paper, so that the expressions can be compared with it.
    L, tau, T = constants.smoothness, constants.tau_max, constants.update_count  # noqa: N806
    noise_floor = constants.variance / constants.worker_count  # σ²/n
    exact_sq, gradient_sq = series.exact_direction_sq, series.gradient_sq
    recent_exact_sq = _compute_rolling_sum(exact_sq, tau)
    return {
        "Lemma S.1": (series.noise_sq, noise_floor),
        "Lemma S.2": (
            series.drift_sq,
            2 * tau**2 * eta**2 * noise_floor + 2 * tau * eta**2 * recent_exact_sq,
        ),
        "Lemma S.3": (
            series.direction_sq,
            (2 + 8 * (L * tau * eta) ** 2) * noise_floor
            + 4 * gradient_sq
            + 8 * L**2 * tau * eta**2 * recent_exact_sq,
        ),
        "Proposition 1": (
            series.inner_product,
            gradient_sq / 8
            - 2 * L * eta * _compute_rolling_sum(gradient_sq, tau)
            - 3 * L * tau * eta * noise_floor
            + exact_sq / 2
            - 6 * L**2 * tau * eta**2 * _compute_rolling_sum(exact_sq, 2 * tau),
        ),
        "Theorem 1": (
            gradient_sq,
            32 * constants.initial_gap / (eta * T)
            + 128 * (L * tau * eta + L**3 * tau**2 * eta**3) * noise_floor,
        ),
    }


def check_bounds(runs: Sequence[MeasuredRun]) -> list[BoundCheck]:
    """Return one check for each statement, over `runs`, which differ in their seeds."""
    sides_by_run = [compute_bound_sides(run) for run in runs]
    step_size_ratio = max(run.step_size / run.constants.max_step_size for run in runs)
    constants = runs[0].constants
    relations: dict[str, Relation] = {
        "Lemma S.1": "=" if constants.has_additive_noise else "<=",
        "Proposition 1": ">=",
    }
    checks = []
    for name in sides_by_run[0]:
        pairs = [sides[name] for sides in sides_by_run]
        run_means = [[np.mean(left), np.mean(right)] for left, right in pairs]
        measured, bound = np.mean(run_means, axis=0)
        differences = [left - right for left, right in pairs]
        max_ratio = _MAX_STEP_SIZE_RATIOS.get(name, np.inf)
        checks.append(
            BoundCheck(
                name,
                measured,
                relations.get(name, "<="),
                bound,
                standard_error=_estimate_standard_error(differences, constants.tau_max),
                is_applicable=step_size_ratio <= max_ratio * (1 + _RELATIVE_TOLERANCE),
            )
        )
    return checks


def _compute_rolling_sum(values: Array, window: int) -> Array:
    """Return, at each index, the sum of the last `window` of `values`, or of all so far."""
    prefix_sums = values.cumsum()
    sums: Array = prefix_sums - np.r_[np.zeros(window), prefix_sums][: len(values)]
    return sums


def _estimate_standard_error(series_by_run: list[Array], tau_max: int) -> float:
    """Estimate the standard error of the overall mean by batch means, or return NaN for one batch.

    A cached gradient correlates up to `tau_max` consecutive values, so batches are much longer.
    """
    batch_means: list[float] = []
    for series in series_by_run:
        max_batch_count = len(series) // (_MIN_BATCH_LENGTH_PER_TAU * tau_max)
        batch_count = min(max(max_batch_count, 1), _MAX_BATCHES_PER_RUN)
        batch_means += [batch.mean() for batch in np.array_split(series, batch_count)]
    if len(batch_means) < 2:
        return np.nan
    return float(np.std(batch_means, ddof=1) / len(batch_means) ** 0.5)
