"""Asynchronous SGD with uniformly sampled recipients."""

from des.server.algorithm import Algorithm
from des.server.job import Job


class Uniform(Algorithm):
    """ASGD that sends each new model to a uniformly drawn worker, even if that worker is busy.

    Jobs queue at their workers, so all workers contribute equally. The number of jobs in flight is
    kept at the number of workers that are up.

    References:
        Koloskova, Stich and Jaggi 2022.
    """

    queues_jobs = True
    vectors_per_worker = 1

    def on_arrival(self, job: Job) -> None:
        self.server.step(job.gradient)
        self.send_missing_jobs()

    def on_crash(self, worker: int) -> None:
        self.send_missing_jobs()

    def on_return(self, worker: int) -> None:
        if self.server.busy(worker):
            # Its message is queued at the server. A new job per recovery would grow that queue.
            self.send_missing_jobs()
        else:
            self.server.send(worker)

    def send_missing_jobs(self) -> None:
        """Send jobs until as many are in flight as there are workers up."""
        while self.server.jobs_out < len(self.server.up):
            self.server.send(self.select_recipient())

    def select_recipient(self) -> int:
        """Return the worker for the next job, from among those that are up."""
        return self.server.up.draw(self.server.rng)

    def refuses(self) -> dict[str, str]:
        return {"concurrency": "it selects the recipients of its jobs itself"}
