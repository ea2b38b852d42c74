"""Runs a function as the body of an algorithm's `on_arrival`."""

import des
from tests.helpers import make_constant_workers, simulate

# The gradient is w, which starts at (3, 4).
QUADRATIC = {"kind": "quadratic", "centers": [0], "start": [3, 4]}


class ScriptedAlgorithm(des.Algorithm):
    """Calls `script(self, job)` on each arrival, and then sends the model to the job's worker."""

    script = None

    def start(self):
        self.vector = self.server.vector()
        self.table = self.server.table()
        self.server.send_all()

    def on_arrival(self, job):
        self.script(job)
        self.server.send(job.worker)


def run_script(script, **overrides):
    """Simulate one worker, whose jobs arrive at 1 s and 2 s, with a step size of 1."""
    scenario = {
        "algorithm": ScriptedAlgorithm,
        "workers": make_constant_workers(1),
        "workload": QUADRATIC,
        "step_size": 1,
        "stop": {"time": 2},
    }
    ScriptedAlgorithm.script = script
    try:
        return simulate(**scenario | overrides)
    finally:
        ScriptedAlgorithm.script = None
