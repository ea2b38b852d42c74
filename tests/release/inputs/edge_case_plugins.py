"""Plug-ins that use the manual's verbs as no built-in algorithm does.

This file's text is part of run ids, so an edit changes those in test_stored_values.py.
"""

import numpy as np

import des


class Pipeline(des.Algorithm):
    """Keeps `depth` jobs queued at each worker, and refills the queue all at once."""

    def __init__(self, depth: int = 3):
        self.depth = depth

    def start(self):
        for _ in range(self.depth):
            self.server.send_all()

    def on_arrival(self, job):
        self.server.step(job.gradient, 1 / self.depth)
        self.on_return(job.worker)

    def on_return(self, worker):
        if not self.server.busy(worker):
            for _ in range(self.depth):
                self.server.send(worker)


class Restart(des.Algorithm):
    """Every few updates it cancels a worker and sends to it again at the same instant."""

    def __init__(self, every: int = 2, sends: int = 1):
        self.every, self.sends = every, sends

    def on_arrival(self, job):
        server = self.server
        server.step(job.gradient)
        server.send(job.worker)
        if server.version % self.every == 0:
            worker = int(server.rng.integers(server.n))  # at times the one just sent to
            server.cancel(worker)
            for _ in range(self.sends):
                server.send(worker)


class Watchdog(des.Algorithm):
    """Steps on a clock, and restarts any job that has been out for `patience`."""

    def __init__(self, tick: des.Duration = 1.0, patience: des.Duration = 4.0):
        self.tick, self.patience = tick, patience

    def start(self):
        self.total, self.count, self.timers = self.server.vector(), 0, {}
        for worker in reversed(range(self.server.n)):
            self.watch(worker)
        self.server.after(self.tick, self.on_tick)

    def watch(self, worker):
        if worker in self.timers:
            self.timers[worker].cancel()
        self.server.cancel(worker)
        self.server.send(worker)
        self.timers[worker] = self.server.after(self.patience, lambda: self.watch(worker))

    def on_arrival(self, job):
        self.total.add(job.gradient, 1 / (1 + self.server.now - job.sent_at))
        self.count += 1
        if job.worker % 2 == 0:  # the others wait for the clock
            self.watch(job.worker)

    def on_tick(self):
        server = self.server
        server.after(self.tick, self.on_tick)
        server.step(self.total, 1 / max(self.count, 1))
        self.total *= 0.25
        self.count = 0
        for worker in range(server.n):
            if server.waiting(worker):
                self.watch(worker)


class Stream(des.Algorithm):
    """Workers never idle; they get new models in bursts, and are stopped now and then."""

    continuous = True

    def __init__(self, every: int = 3):
        self.every = every

    def start(self):
        self.table, self.count = self.server.table(), 0
        self.server.send_all()

    def on_arrival(self, job):
        server = self.server
        self.count += 1
        if job.staleness < 6:
            self.table.add(job)
        if self.count % self.every:
            return
        server.step(self.table.mean)
        self.table.remove(job.worker)
        if server.version % 4 == 0:
            server.cancel((job.worker + 1) % server.n)
        server.send_all([job.worker, (job.worker + 1) % server.n, job.worker])


class Forgetful(des.Algorithm):
    """Averages a few gradients a worker, forgets crashed workers, and reroutes lost jobs."""

    def __init__(self, most: int = 3):
        self.most = most

    def start(self):
        self.table = self.server.table()
        self.server.send_all()

    def on_arrival(self, job):
        server, table = self.server, self.table
        if table.count(job.worker) == self.most:
            table.remove(job.worker)
        table.add(job, job.gradient - table[job.worker] / 4)
        server.step(table.mean, server.n / len(table))
        server.send(job.worker if server.jobs_out % 3 else self.anyone(job.worker))

    def anyone(self, otherwise):
        return self.server.up.draw(self.server.rng) if len(self.server.up) else otherwise

    def on_crash(self, worker):
        self.table.remove(worker)
        self.server.send(self.anyone(worker))

    def on_lost(self, worker):
        self.server.send(self.anyone(worker))


def compensate(gradient, now, then, strength):
    return gradient + strength * np.tanh(gradient * gradient * (now - then)), now - then


class Compensated(des.Algorithm):
    """Reads the model that a job was sent, discards some jobs, and updates twice for others."""

    keeps_models = True

    def __init__(self, strength: float = 0.5):
        self.strength = strength

    def on_arrival(self, job):
        server = self.server
        server.send(job.worker)  # before the update
        if job.staleness % 4 == 3:
            return
        arguments = job.gradient, server.model, job.model, self.strength
        direction, drift = server.apply(compensate, *arguments, outputs=2)
        server.step(direction + server.noise() * 0.01)
        if job.model_version % 3 == 0:
            server.update((server.model + job.local_model) / 2 - drift * 0.01)


class Gossip(des.Algorithm):
    """Starts an all-reduce after every n arrivals, while the workers go on."""

    serverless = True

    def start(self):
        self.table, self.count, self.reducing = self.server.table(), 0, False
        self.server.send_all()

    def on_arrival(self, job):
        self.table.replace(job)
        self.count += 1
        if self.count >= self.server.n and not self.reducing:
            self.count, self.reducing = 0, True
            self.server.all_reduce(self.on_reduced)
        self.server.send(job.worker)

    def on_reduced(self):
        self.reducing = False
        self.server.step(self.table.mean)


class Retries:
    """A distribution."""

    def __init__(self, attempt: des.Duration):
        self.attempt = attempt

    def sample(self, rng, size):
        return self.attempt * rng.geometric(0.7, size)
