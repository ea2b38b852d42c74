"""Rounding errors do not accumulate in the incrementally updated mean of a worker table."""

import numpy as np
import pytest

import des
from des.tape.vectors import defer_call
from tests.helpers import make_constant_workers, simulate

WORKER_COUNT = 5
UPDATE_COUNT = 20_037

final_table = {}


class DuDeWithOutlier(des.Algorithm):
    """DuDe with one temporarily huge table entry, which captures the table at the last update."""

    def start(self):
        self.table = self.server.table()
        self.server.send_all()

    def on_arrival(self, job):
        version = self.server.version
        self.table.replace(job, job.gradient * 1e9 if version == 100 else None)
        if version == UPDATE_COUNT - 1:
            entries = [self.table[worker] for worker in range(WORKER_COUNT)]
            defer_call(self.capture_table, self.table.mean, *entries)
        # The model is frozen until the outlier has been replaced.
        self.server.step(self.table.mean, 0.0 if 100 <= version < 200 else 1.0)
        self.server.send(job.worker)

    def capture_table(self, mean, *entries):
        final_table.update(mean=mean.copy(), entries=np.array(entries, np.float64))
        return mean


@pytest.mark.slow
def test_running_mean_equals_mean_of_entries_after_outlier():
    simulate(
        "compiled",
        workers=make_constant_workers(1, 1.3, 1.7, 2.9, 7),
        workload={"kind": "quadratic", "dim": 8, "noise": 1, "dtype": "float32"},
        algorithm=DuDeWithOutlier,
        step_size=0.01,
        stop={"updates": UPDATE_COUNT},
        evaluate={"points": 1},
    )
    assert final_table["mean"].dtype == np.float32
    assert 0.1 < np.abs(final_table["entries"]).max() < 10
    np.testing.assert_allclose(final_table["mean"], final_table["entries"].mean(axis=0), atol=1e-6)
