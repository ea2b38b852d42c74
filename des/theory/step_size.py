"""The constants and the step size of DuDe's Theorem 1, for `step_size: theory`."""

import math
from typing import NamedTuple

from des.scenario.config.scenario_config import ScenarioConfig
from des.simulation.timeline import Timeline
from workloads.models.problem import Problem

_EVENTS_PER_HEARTBEAT = 2**14


class TheoremConstants(NamedTuple):
    """The quantities of one run that appear in the bounds.

    Attributes:
        worker_count: n.
        smoothness: L, the Lipschitz constant of each worker's gradient.
        variance: σ², the bound on the variance of a stochastic gradient.
        initial_gap: Δ = F(w⁰) − F*.
        tau_max: τ, the maximum delay, which is at least 1.
        update_count: T.
        has_additive_noise: Whether the variance equals σ² at every model.
    """

    worker_count: int
    smoothness: float
    variance: float
    initial_gap: float
    tau_max: int
    update_count: int
    has_additive_noise: bool

    @classmethod
    def from_config(cls, config: ScenarioConfig, seed: int, problem: Problem) -> TheoremConstants:
        """Compute the constants, taking τ and T from a timing-only simulation with `seed`."""
        timeline = Timeline(config, seed, problem, should_record_tape=False)
        while not timeline.stop_signal:
            problem.array_backend.heartbeat()
            timeline.advance(_EVENTS_PER_HEARTBEAT)
            timeline.drain_job_records()  # discarded, so that memory stays bounded
        final_point = timeline.evaluation_points[-1]
        problem_constants = problem.compute_theory_constants()
        initial_models = problem.array_backend.upload(problem.initial_model[None])
        initial_loss = problem.evaluate(initial_models)["loss"][0]
        return cls(
            worker_count=config.worker_count,
            smoothness=float(problem_constants.smoothness),
            variance=float(problem_constants.variance),
            initial_gap=max(float(initial_loss - problem_constants.min_loss), 0.0),
            tau_max=max(final_point.tau_max, 1),
            update_count=final_point.version,
            has_additive_noise=problem_constants.has_additive_noise,
        )

    @property
    def max_step_size(self) -> float:
        """1/(64Lτ), the largest step size for which Theorem 1 holds."""
        return 1 / (64 * self.smoothness * self.tau_max)

    @property
    def step_size(self) -> float:
        """The step size that the theorem prescribes, η = min(1/(64Lτ), ½√(nΔ/(Lσ²τT)))."""
        denominator = self.smoothness * self.variance * self.tau_max * self.update_count
        if not denominator or not self.initial_gap:
            return self.max_step_size
        noise_limit = math.sqrt(self.worker_count * self.initial_gap / denominator) / 2
        return min(self.max_step_size, noise_limit)


def compute_theory_step_size(config: ScenarioConfig, seed: int, problem: Problem) -> float:
    """Return the step size of Theorem 1 for the run of `config` with `seed`."""
    return TheoremConstants.from_config(config, seed, problem).step_size
