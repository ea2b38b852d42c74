"""Each algorithm's update rule as the manual states it, written against `ReferenceServer`."""

from collections import defaultdict

import numpy as np


def average_worker_means(gradients_by_worker):
    worker_means = [np.mean(gradients, axis=0) for gradients in gradients_by_worker.values()]
    return np.mean(worker_means, axis=0)


def average_deltas(jobs):
    deltas = [job.unweighted_delta for job in jobs]
    return np.average(deltas, axis=0, weights=[job.weight for job in jobs])


def run_asgd(server):
    for job in server.iter_arrivals():
        server.step(job.gradient)


def run_delay_adaptive(server):
    n = server.worker_count
    for job in server.iter_arrivals():
        server.step(job.gradient * n / max(n, job.staleness))


def run_rescaled(server):
    n = server.worker_count
    times = server.history.round_trip_times
    harmonic_mean = n / (1 / times).sum()
    for job in server.iter_arrivals():
        server.step(job.gradient * times[job.worker] * harmonic_mean / (n * times.max()))


def run_dc_asgd(server, compensation=0.04):
    for job in server.iter_arrivals():
        gradient = job.gradient
        server.step(gradient + compensation * gradient * gradient * (server.model - job.sent_model))


def run_ringmaster(server, threshold=None):
    for job in server.iter_arrivals():
        if job.staleness < (threshold or server.worker_count):
            server.step(job.gradient)


def run_rennala(server, batch=None):
    gradients = []
    for job in server.iter_arrivals():
        if job.staleness == 0:
            gradients.append(job.gradient)
        if len(gradients) == (batch or server.worker_count):
            server.step(np.mean(gradients, axis=0))
            gradients.clear()


def run_fedbuff(server, buffer=10, staleness_exponent=0):
    gradients = []
    for job in server.iter_arrivals():
        gradients.append(job.gradient * (1 + job.staleness) ** -staleness_exponent)
        if len(gradients) == buffer:
            server.step(np.mean(gradients, axis=0))
            gradients.clear()


def run_ca2fl(server, buffer=10):
    cache = np.zeros((server.worker_count, len(server.model)))
    cache_mean = 0
    differences = []
    for job in server.iter_arrivals():
        differences.append(job.gradient - cache[job.worker])
        cache[job.worker] = job.gradient
        if len(differences) == buffer:
            server.step(cache_mean + np.mean(differences, axis=0))
            cache_mean = cache.mean(axis=0)
            differences.clear()


def run_fedasync(server, mixing=0.5, staleness_exponent=0):
    for job in server.iter_arrivals():
        fraction = min(1, job.weight * mixing * (1 + job.staleness) ** -staleness_exponent)
        local_model = job.sent_model - job.unweighted_delta
        server.move(fraction * (server.model - local_model))


def run_dude(server, start="wait", wait_for=1):
    table = {}
    report_count = 0
    for job in server.iter_arrivals():
        table[job.worker] = job.gradient
        report_count += 1
        if report_count >= wait_for and (start == "zeros" or len(table) == server.worker_count):
            server.step(sum(table.values()) / server.worker_count)
            report_count = 0


def run_elastic_malenia(server):
    """Take the rounds from the events, since they depend on when workers are evicted."""
    for jobs in server.iter_rounds():
        gradients_by_worker = defaultdict(list)
        for job in jobs:
            gradients_by_worker[job.worker].append(job.gradient)
        server.step(average_worker_means(gradients_by_worker))


def run_malenia(server, threshold=1):
    if server.history.scenario["server"]["give_up_after"] != "never":
        run_elastic_malenia(server)
        return
    n = server.worker_count
    gradients_by_worker = defaultdict(list)
    for job in server.iter_arrivals():
        if job.staleness == 0:
            gradients_by_worker[job.worker].append(job.gradient)
        counts = [len(gradients) for gradients in gradients_by_worker.values()]
        if len(counts) == n and n / sum(1 / count for count in counts) >= threshold - 1e-9:
            server.step(average_worker_means(gradients_by_worker))
            gradients_by_worker.clear()


def run_ringleader(server):
    table, next_table = defaultdict(list), defaultdict(list)
    updated_workers = set()
    for job in server.iter_arrivals():
        if job.worker in updated_workers:
            next_table[job.worker].append(job.gradient)
            continue
        table[job.worker].append(job.gradient)
        if len(table) == server.worker_count:
            server.step(average_worker_means(table))
            updated_workers.add(job.worker)
        if len(updated_workers) == server.worker_count:
            table, next_table = next_table, defaultdict(list)
            updated_workers.clear()


def run_mifa(server):
    table = {}
    for jobs in server.iter_rounds():
        for job in jobs:
            table[job.worker] = job.gradient
        assert len(table) == server.worker_count
        server.step(sum(table.values()) / server.worker_count)


def run_sync(server):
    for jobs in server.iter_rounds():
        messages = [job.result.message for job in jobs]
        server.step(np.average(messages, axis=0, weights=[job.weight for job in jobs]))


def run_fedavg(server):
    for jobs in server.iter_rounds():
        server.apply_delta(average_deltas(jobs))


def run_scaffold(server):
    variates = np.zeros((server.worker_count, len(server.model)))
    for jobs in server.iter_rounds():
        server.corrections = np.average(variates, axis=0, weights=server.weights) - variates
        server.apply_delta(average_deltas(jobs))
        for job in jobs:
            variates[job.worker] = job.result.uncorrected_gradient


def run_fedadam(server, beta1=0.9, beta2=0.99, tau=0.001):
    m, v = 0, tau**2
    for jobs in server.iter_rounds():
        delta = average_deltas(jobs)
        m = beta1 * m + (1 - beta1) * delta
        v = beta2 * v + (1 - beta2) * delta**2
        server.move(m / (np.sqrt(v) + tau), default_rate=0.01)


def run_diloco(server, momentum=0.9):
    velocity = 0
    for jobs in server.iter_rounds():
        delta = average_deltas(jobs)
        velocity = momentum * velocity + delta
        server.move(delta + momentum * velocity, default_rate=0.7)


def run_async_diloco(server, momentum=0.9, buffer=None):
    buffer_size = buffer or server.worker_count
    velocity = mean_delta = 0
    for arrival_count, job in enumerate(server.iter_arrivals(), 1):
        change = job.weight * job.unweighted_delta / buffer_size
        mean_delta = mean_delta + change
        if arrival_count % buffer_size == 0:
            velocity = momentum * velocity + mean_delta
            mean_delta = 0
            change = change + momentum * velocity
        server.move(change, default_rate=0.7)


UPDATE_RULES = {
    "asgd": run_asgd,
    "async_diloco": run_async_diloco,
    "ca2fl": run_ca2fl,
    "dc_asgd": run_dc_asgd,
    "delay_adaptive": run_delay_adaptive,
    "diloco": run_diloco,
    "dude": run_dude,
    "fedadam": run_fedadam,
    "fedasync": run_fedasync,
    "fedavg": run_fedavg,
    "fedbuff": run_fedbuff,
    "fedprox": run_fedavg,  # the worker adds the proximal term
    "malenia": run_malenia,
    "mifa": run_mifa,
    "rennala": run_rennala,
    "rescaled": run_rescaled,
    "ringleader": run_ringleader,
    "ringmaster": run_ringmaster,
    "scaffold": run_scaffold,
    "shuffled": run_asgd,  # only the recipients differ
    "sync": run_sync,
    "uniform": run_asgd,  # only the recipients differ
}
