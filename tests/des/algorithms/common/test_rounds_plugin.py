"""The interface in docs/extending.md suffices to reimplement SCAFFOLD as a plug-in."""

import numpy as np
import pytest

import des
from tests.helpers import RANDOM_WORKERS, simulate

UNRELIABLE_GROUP_OPTIONS = {
    "failures": {"uptime": {"kind": "exponential", "mean": 30}, "downtime": 2},
    "uplink": {"bandwidth": "10kB/s", "drop_probability": 0.1},
    "downlink": {"bandwidth": "20kB/s"},
}
UNEQUAL_SHARDS_WORKLOAD = {
    "kind": "softmax",
    "data": "digits",
    "dtype": "float64",
    "gap": False,
    "batch_size": 96,
    "partition": {"kind": "dirichlet", "alpha": 0.3},
    "weights": "samples",
}


class PluginScaffold(des.Rounds):
    shared_defaults = {"local_epochs": 1, "local_optimizer": {"keep_state": False}}
    message_vectors = 2
    vectors_per_worker = 3

    def start(self):
        self.variates = self.server.table()
        self.weighted_variates = self.server.table()
        # A copy, so that a job that is resent in mid-round gets the value from the round's start.
        self.server_variate = self.server.vector()
        super().start()

    def local_correction(self, worker):
        return self.server_variate - self.variates[worker]

    def message(self, job):
        self.variates.replace(job, job.uncorrected_gradient)
        self.weighted_variates.replace(job, job.uncorrected_gradient * job.weight)
        return job.delta

    def update(self, mean):
        self.server_variate.set(self.weighted_variates.mean)
        self.server.move(mean)


@pytest.mark.parametrize("options", [{}, {"wait_for": 2, "local_optimizer": {"momentum": 0.5}}])
def test_plugin_scaffold_equals_built_in(options):
    def train(kind):
        return simulate(
            workers={
                name: group | UNRELIABLE_GROUP_OPTIONS for name, group in RANDOM_WORKERS.items()
            },
            server={"give_up_after": 3},
            workload=UNEQUAL_SHARDS_WORKLOAD,
            algorithm={"kind": kind, "concurrency": 3} | options,
            step_size=0.05,
            stop={"updates": 25},
            evaluate={"points": 1},
        )

    actual, expected = train(PluginScaffold), train("scaffold")
    assert actual.events.equals(expected.events)
    np.testing.assert_allclose(actual.w, expected.w, rtol=0, atol=1e-12)
    # The scenario must have lost jobs, unequal weights and progress.
    assert (actual.events["outcome"] == "lost").any()
    assert actual.workers["samples"].max() > 2 * actual.workers["samples"].min()
    assert actual.run["loss"] < 0.9 * actual.metrics["loss"][0]
