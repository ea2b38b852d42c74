import numpy as np

import des


@des.jit
def pull_towards(old, new, radius):
    """Plain array code: one run's vectors in, a vector out."""
    change = new - old
    return old + change * (radius / np.maximum(np.linalg.norm(change), radius))


class ClippedDuDe(des.Algorithm):
    """DuDe with `start: zeros`, but an arrival moves its worker's entry by at most `radius`."""

    def __init__(self, radius: float = 1.0):
        self.radius = radius

    def start(self):
        self.table = self.server.table()
        self.server.send_all()

    def on_arrival(self, job):
        entry = self.server.apply(pull_towards, self.table[job.worker], job.gradient, self.radius)
        self.table.replace(job, entry)
        self.server.step(self.table.mean)
        self.server.send(job.worker)
