"""The inputs that the reference loop takes from the simulator: data, random draws and events."""

from itertools import islice

import numpy as np

import des
from des.cluster.worker_profiles import WorkerProfiles, derive_batch_keys
from des.results import schemas
from des.simulation.problem_factory import build_problem
from des.simulation.timeline import Timeline
from tests.des.algorithms.reference.worker import compute_local_steps
from tests.des.engine.test_reference_loop import compute_mlp_gradient
from tests.helpers import build_config, load_data
from workloads.common.counter_rng import derive_key
from workloads.models.array_backend import ArrayBackend

_MAX_PIXEL_VALUE = 16  # of the digits dataset


def simulate_timing(config, problem=None):
    """Return the events and the time of each update. `config` must evaluate after every update."""
    timeline = Timeline(config, config.seed, problem, should_record_tape=False)
    while not timeline.stop_signal:
        timeline.advance(1000)
    records = np.concatenate(timeline.drain_job_records(True))
    events = schemas.build_events_table([("timeline", 0, records)]).to_pandas()
    # In reverse, so that the first evaluation of each version wins.
    times = {point.version: point.evaluated_at for point in reversed(timeline.evaluation_points)}
    return events, [times[version] for version in range(1, max(times) + 1)]


class History:
    """The timing and the gradient oracle of a scenario.

    The workload must be an MLP with 7 hidden units on the digits, and every compute time and link
    latency must be a distribution with a `mean`.
    """

    def __init__(self, scenario):
        self.scenario = scenario
        config = build_config(scenario | {"evaluate": {"every_updates": 1}})
        self._dataset = load_data(config)
        self._batch_keys = derive_batch_keys(config, config.seed)
        self._problem = build_problem(config, config.seed, self._dataset, ArrayBackend())
        self._batch_size = scenario["workload"]["batch_size"]
        self._l2 = scenario["workload"]["l2"]
        self.initial_model = self._problem.initial_model
        self.shard_sizes = self._problem.shards.sizes

        workers = [group for group in scenario["workers"].values() for _ in range(group["count"])]
        step_times = [worker["compute"]["mean"] * worker.get("slowdown", 1) for worker in workers]
        link_times = [2 * worker.get("link", {}).get("mean", 0) for worker in workers]
        handling_time = scenario.get("server", {}).get("handling_time", 0)
        self.local_steps = compute_local_steps(
            scenario["algorithm"], self.shard_sizes, self._batch_size, step_times
        )
        compute_times = np.multiply(step_times, self.local_steps)
        self.round_trip_times = compute_times + link_times + handling_time

        self.events, self.update_times = simulate_timing(config, self._problem)
        jobs = self.events.assign(job_index=self._infer_job_indices())
        self.handled_jobs = list(jobs.dropna(subset="handled_at").itertuples())

    def compute_gradient(self, worker, model, batch_index):
        key = derive_key(self._batch_keys[[worker]], np.uint64(batch_index))
        rows = self._problem.shards.sample_batches(np.array([worker]), key, self._batch_size)[0]
        train = self._dataset.train
        inputs = train.x[rows] / _MAX_PIXEL_VALUE
        return compute_mlp_gradient(model, inputs, train.y[rows]) + self._l2 * model

    def _infer_job_indices(self):
        """Return each handled job's index on its worker, or -1 for the other jobs.

        The events omit the index, so it is found by matching the job's compute time against the
        worker's random stream. The result must agree with the order of sending.
        """
        one_step_config = build_config(self.scenario | {"algorithm": "asgd"})
        profiles = WorkerProfiles(
            one_step_config, one_step_config.seed, self._problem, des.Algorithm()
        )
        job_indices = np.full(len(self.events), -1)
        for worker, jobs in self.events.groupby("worker"):
            step_count = self.local_steps[worker]
            samples = islice(profiles.iter_job_samples(worker), len(jobs) * step_count)
            step_times_ns = [compute_ns for _, _, compute_ns, *_ in samples]
            expected = np.reshape(step_times_ns, (len(jobs), -1)).sum(axis=1) / 1e9
            handled = jobs.dropna(subset="handled_at")
            actual = (handled["compute_ended_at"] - handled["compute_started_at"]).to_numpy()
            matches = np.abs(actual[:, None] - expected).argmin(axis=1)
            np.testing.assert_allclose(actual, expected[matches], rtol=0, atol=1e-9 * step_count)
            assert (np.sort(jobs["sent_at"])[matches] == handled["sent_at"]).all()
            job_indices[handled.index] = matches
        return job_indices
