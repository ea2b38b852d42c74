"""The reference loop: runs any algorithm in NumPy, for one step size, along a `History`."""

import inspect
import math
from collections import defaultdict
from functools import cached_property, partial

import numpy as np

from tests.des.algorithms.reference.update_rules import UPDATE_RULES
from tests.des.algorithms.reference.worker import ReferenceWorker


def compute_final_model(history, step_size):
    server = ReferenceServer(history, step_size)
    run_rule = UPDATE_RULES[server.options["kind"]]
    parameters = inspect.signature(run_rule).parameters
    run_rule(server, **{key: value for key, value in server.options.items() if key in parameters})
    assert server.version == len(history.update_times)
    return server.model


class ReferenceJob:
    """A row of the events. It trains when first read, so an unused job changes no worker state."""

    def __init__(self, server, row):
        self._server = server
        self._job_index = row.job_index
        self.worker = row.worker
        self.staleness = row.staleness
        self.sent_model = server.models[row.model_version]
        self.weight = server.weights[row.worker]
        factor = server.compute_schedule_factor(row.model_version, row.sent_at)
        self.local_step_size = server.options.get("local_step_size", server.step_size * factor)

    @cached_property
    def result(self):
        correction = self._server.corrections[self.worker]
        return self._server.workers[self.worker].train(
            self._job_index, self.sent_model, self.local_step_size, correction
        )

    @property
    def is_used(self):
        return "result" in vars(self)

    @property
    def gradient(self):
        return self.weight * self.result.message

    @property
    def unweighted_delta(self):
        return self.local_step_size * self.result.message


class ReferenceServer:
    """The models so far, and the operations that the update rules are written in."""

    def __init__(self, history, step_size):
        scenario = history.scenario
        self.history = history
        self.step_size = step_size
        self.options = scenario["algorithm"]
        self.stop = scenario["stop"]
        scenario_optimizer = scenario.get("optimizer", {})
        self.optimizer = self.options.get("optimizer", scenario_optimizer)
        self.schedule = self.optimizer.get("schedule", scenario_optimizer.get("schedule", {}))
        self.m = self.v = 0  # the optimizer's state
        self.models = [history.initial_model]  # by version

        self.worker_count = len(history.shard_sizes)
        self.weights = np.ones(self.worker_count)
        if scenario["workload"]["weights"] == "samples":
            self.weights = history.shard_sizes / history.shard_sizes.mean()
        self.corrections = np.zeros(self.worker_count)
        self.workers = [
            ReferenceWorker(self.options, step_count, partial(history.compute_gradient, worker))
            for worker, step_count in enumerate(history.local_steps)
        ]

    @property
    def model(self):
        return self.models[-1]

    @property
    def version(self):
        return len(self.models) - 1

    def iter_arrivals(self):
        """Yield each handled job, and assert that the rule uses and updates as the events say."""
        for row in self.history.handled_jobs:
            assert row.model_version + row.staleness == self.version
            job = ReferenceJob(self, row)
            yield job
            assert job.is_used == (row.outcome == "used")

    def iter_rounds(self):
        """Yield the used jobs of each update, from the events. test_rounds.py verifies those."""
        rows_by_version = defaultdict(list)
        for row in self.history.handled_jobs:
            if row.outcome == "used":
                rows_by_version[row.model_version + row.staleness].append(row)
        for version in range(len(self.history.update_times)):
            yield [ReferenceJob(self, row) for row in rows_by_version[version]]

    def compute_schedule_factor(self, version, now):
        schedule, stop = self.schedule, self.stop
        progress = max(now / stop.get("time", math.inf), version / stop.get("updates", math.inf))
        period = schedule.get("every", 1)
        decay_factors = {
            "constant": 1,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "inverse_sqrt": (1 + version / period) ** -0.5,
            "step": schedule.get("factor", 0.1) ** (version // period),
        }
        warmup_factor = min(1, (version + 1) / schedule.get("warmup", 1))
        return decay_factors[schedule.get("kind", "constant")] * warmup_factor

    def apply_optimizer(self, gradient):
        if self.optimizer.get("kind") == "adam":
            self.m = 0.9 * self.m + 0.1 * gradient
            self.v = 0.999 * self.v + 0.001 * gradient * gradient
            m_hat = self.m / (1 - 0.9 ** (self.version + 1))
            v_hat = self.v / (1 - 0.999 ** (self.version + 1))
            return m_hat / (np.sqrt(v_hat) + self.optimizer.get("epsilon", 1e-8))
        momentum = self.optimizer.get("momentum", 0)
        self.m = momentum * self.m + gradient
        return gradient + momentum * self.m if self.optimizer.get("nesterov") else self.m

    def move(self, change, default_rate=1):
        """Subtract `change` times the server rate, bypassing the optimizer."""
        self.models.append(self.model - self.options.get("server_rate", default_rate) * change)

    def step(self, gradient):
        factor = self.compute_schedule_factor(self.version, self.history.update_times[self.version])
        self.move(self.step_size * factor * self.apply_optimizer(gradient))

    def apply_delta(self, delta):
        self.move(self.step_size * self.apply_optimizer(delta / self.step_size))
