"""A time-stepped reference for `Rounds`, for scenarios in which every time is an integer."""

import math
from collections import defaultdict

import des
from des.cluster.timed_job import DOWNLOAD_DROPPED
from des.cluster.worker_profiles import WorkerProfiles
from tests.helpers import build_config


def pop_due_workers(due_times, now):
    """Remove and yield the workers whose time in `due_times` is `now`, in ascending order."""
    for worker in sorted(worker for worker, time in due_times.items() if time == now):
        del due_times[worker]
        yield worker


class ReferenceRounds:
    """Predicts the jobs and updates of `scenario`. Only sampled members are read from `events`.

    Attributes:
        sent_jobs: A tuple (worker, time of sending, model version) for each job.
        used_jobs: A tuple (worker, time of handling, model version) for each job that is used.
        update_times: The time of each update.
    """

    def __init__(self, scenario, events):
        config = build_config(scenario)
        self.scenario = scenario
        self.options = scenario["algorithm"]
        self.server = scenario["server"]
        give_up_after = self.server["give_up_after"]
        self.give_up_after = math.inf if give_up_after == "never" else give_up_after
        self.workers = range(config.worker_count)
        profiles = WorkerProfiles(config, config.seed, None, des.Algorithm())
        self.job_samples = [profiles.iter_job_samples(worker) for worker in self.workers]
        self.logged_recipients = defaultdict(list)  # by time and version; `send_job` consumes them
        for job in events.itertuples():
            self.logged_recipients[job.sent_at, job.model_version].append(job.worker)
        self.sent_jobs = []
        self.used_jobs = []
        self.update_times = []
        self.now = 0
        self.crash_times = {}  # of the workers that are down

    @property
    def version(self):
        return len(self.update_times)

    def run(self):
        self.begin_round()
        while self.now < self.scenario["stop"]["time"]:
            self.now += 1
            self.handle_arrivals()
            self.fire_timers()
            self.apply_incidents()
            self.finish_time_step()

    def begin_round(self):
        """Cancel all jobs, select the members, and send to those that are up."""
        self.arrival_times = {}
        self.retry_times = {}
        self.handling_end_times = {}  # of the messages in the server's queue
        self.server_free_at = self.now
        self.reported_workers = set()
        self.deadline = self.now + self.options.get("deadline", math.inf)
        self.is_overdue = False

        up_workers = [worker for worker in self.workers if worker not in self.crash_times]
        self.members = {worker for worker in self.workers if not self.has_timed_out(worker)}
        if concurrency := self.options.get("concurrency"):
            member_count = min(concurrency, len(up_workers))
            self.members = set(self.logged_recipients[self.now, self.version][:member_count])
            assert self.members <= set(up_workers)
            assert len(self.members) == member_count
        for worker in self.members.intersection(up_workers):
            self.send_job(worker)

    def has_timed_out(self, worker):
        if worker not in self.crash_times:
            return False
        return self.now - self.crash_times[worker] >= self.give_up_after

    def send_job(self, worker):
        self.sent_jobs.append((worker, self.now, self.version))
        recipients = self.logged_recipients[self.now, self.version]
        assert worker in recipients, self.sent_jobs[-1]
        recipients.remove(worker)
        _, download_ns, compute_ns, upload_ns, dropped = next(self.job_samples[worker])
        duration_ns = download_ns
        if dropped != DOWNLOAD_DROPPED:
            duration_ns += compute_ns + upload_ns
        end_time = self.now + duration_ns // 10**9
        if dropped:
            self.retry_times[worker] = end_time + self.server["retry_after"]
        else:
            self.arrival_times[worker] = end_time

    def handle_arrivals(self):
        for worker in pop_due_workers(self.arrival_times, self.now):
            self.server_free_at = max(self.server_free_at, self.now) + self.server["handling_time"]
            self.handling_end_times[worker] = self.server_free_at
        # One message at a time, because the end of a round empties the queue.
        while due := [worker for worker, end in self.handling_end_times.items() if end == self.now]:
            worker = due[0]
            del self.handling_end_times[worker]
            self.reported_workers.add(worker)
            self.used_jobs.append((worker, self.now, self.version))
            self.end_round_if_complete()

    def fire_timers(self):
        self.is_overdue = self.now >= self.deadline
        if self.is_overdue:
            self.end_round_if_complete()
        self.evict_members()
        for worker in pop_due_workers(self.retry_times, self.now):
            self.send_job(worker)

    def apply_incidents(self):
        for incident in self.scenario["incidents"]:
            worker = incident["workers"]
            if incident["at"] == self.now:
                self.crash_times[worker] = self.now
                self.arrival_times.pop(worker, None)
                self.retry_times.pop(worker, None)
            elif incident["at"] + incident["duration"] == self.now:
                del self.crash_times[worker]
                if worker in self.members and not self.has_delivered(worker):
                    self.send_job(worker)

    def has_delivered(self, worker):
        """Return whether the message of `worker` has reached the server in this round."""
        return worker in self.reported_workers or worker in self.handling_end_times

    def evict_members(self):
        self.members = {
            worker
            for worker in self.members
            if self.has_delivered(worker) or not self.has_timed_out(worker)
        }

    def finish_time_step(self):
        self.evict_members()
        self.end_round_if_complete()
        if not self.members and len(self.crash_times) < len(self.workers):
            self.begin_round()

    def end_round_if_complete(self):
        quorum = min(self.options.get("wait_for", math.inf), len(self.members))
        if self.reported_workers and (self.is_overdue or len(self.reported_workers) >= quorum):
            self.update_times.append(self.now)
            self.begin_round()
