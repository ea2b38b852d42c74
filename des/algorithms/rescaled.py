"""Rescaled asynchronous SGD."""

import math
from statistics import harmonic_mean

from des.server.algorithm import Algorithm
from des.server.job import Job
from workloads.common.errors import InputError


class Rescaled(Algorithm):
    """ASGD with longer steps for slower workers, so that all contribute equally over time.

        w ← w − ηg · s_i·s_H / (n·s_max)

    s_i is the configured mean round-trip time of worker i, and s_H is their harmonic mean.

    References:
        arXiv 2605.13434.
    """

    vectors_per_worker = 1

    def start(self) -> None:
        round_trip_times = self.server.mean_round_trips
        max_time = max(round_trip_times)
        if max_time == math.inf:
            raise InputError(
                "rescaled requires round-trip times with a finite mean, but that of worker "
                f"{round_trip_times.index(max_time)} is infinite",
                code="infinite_mean",
            )
        factor = harmonic_mean(round_trip_times) / (self.server.n * max_time)
        self.step_scales = [time * factor for time in round_trip_times]
        self.server.send_all()

    def on_arrival(self, job: Job) -> None:
        self.server.step(job.gradient, self.step_scales[job.worker])
        self.server.send(job.worker)

    def refuses(self) -> dict[str, str]:
        return {"concurrency": "its step sizes assume that every worker is always busy"}
