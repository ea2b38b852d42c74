"""`WorkerTable` against a dict of lists, under a random sequence of operations."""

import numpy as np
import pytest

import des
from des.tape.vectors import defer_call
from tests.helpers import RANDOM_WORKERS, simulate

WORKER_COUNT = 5
DIMENSION = 3
TABLE_COUNT = 2
OPERATIONS_PER_ARRIVAL = 4

# Each key is a method and, if it is passed one, a name for its `value`.
OPERATIONS = {
    "replace": lambda table, job: table.replace(job),
    "replace tripled": lambda table, job: table.replace(job, 3 * job.gradient),
    "replace mean": lambda table, job: table.replace(job, table.mean),
    "add": lambda table, job: table.add(job),
    "add tripled": lambda table, job: table.add(job, 3 * job.gradient),
    "add mean": lambda table, job: table.add(job, table.mean),
    "remove": lambda table, job: table.remove(job.worker),
    "clear": lambda table, job: table.clear(),
}

observations = []


def record_values(*arguments):
    """Append copies of the arrays to `observations`, under the tag in the last argument."""
    *arrays, tag = arguments
    observations.append((tag, [array.copy() for array in arrays]))
    return arrays[0]


class RandomTableOperations(des.Algorithm):
    """Applies random operations to its tables, and records the vectors after each."""

    def start(self):
        self.tables = [self.server.table() for _ in range(TABLE_COUNT)]
        self.server.send_all()

    def on_arrival(self, job):
        server = self.server
        first_handle = job.gradient  # obtained before a table can take the job's slot
        defer_call(record_values, first_handle, ("arrival", job.worker))
        for _ in range(OPERATIONS_PER_ARRIVAL):
            table_index = server.rng.integers(TABLE_COUNT)
            operation = server.rng.choice(list(OPERATIONS))
            table = self.tables[table_index]
            OPERATIONS[operation](table, job)
            vectors = first_handle, job.gradient, table[job.worker], table.mean
            defer_call(record_values, *vectors, (operation, table_index))
        server.step(job.gradient)
        server.send(job.worker)


class ReferenceTable:
    """Stores every vector, and recomputes entries and the mean on demand."""

    def __init__(self):
        self.values_by_worker = {}

    def get_entry(self, worker):
        return np.mean(self.values_by_worker.get(worker, [np.zeros(DIMENSION)]), axis=0)

    def compute_mean(self):
        return np.mean([self.get_entry(worker) for worker in range(WORKER_COUNT)], axis=0)

    def apply_operation(self, operation, worker, gradient):
        method, _, value_name = operation.partition(" ")
        value = {"": gradient, "tripled": 3 * gradient, "mean": self.compute_mean()}[value_name]
        match method:
            case "replace":
                self.values_by_worker[worker] = [value]
            case "add":
                self.values_by_worker.setdefault(worker, []).append(value)
            case "remove":
                self.values_by_worker.pop(worker, None)
            case "clear":
                self.values_by_worker.clear()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "compiled"])
def test_operations_match_reference_and_preserve_job_gradient(mode):
    observations.clear()
    simulate(
        mode,
        workers=RANDOM_WORKERS,
        workload={"kind": "quadratic", "dim": DIMENSION, "noise": 1},
        algorithm=RandomTableOperations,
        step_size=0.01,
        stop={"updates": 300},
    )
    assert len(observations) == 300 * (1 + OPERATIONS_PER_ARRIVAL)

    tables = [ReferenceTable() for _ in range(TABLE_COUNT)]
    for tag, actual in observations:
        match tag:
            case ("arrival", worker):
                [gradient] = actual
            case (operation, table_index):
                table = tables[table_index]
                table.apply_operation(operation, worker, gradient)
                expected = [gradient, gradient, table.get_entry(worker), table.compute_mean()]
                np.testing.assert_allclose(actual, expected, atol=1e-12)
