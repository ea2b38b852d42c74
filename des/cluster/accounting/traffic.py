"""The number of messages that jobs have transferred between each worker and the server."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from des.cluster.network.link_parameters import LinkParameters
from des.cluster.timed_job import UPLOAD_DROPPED, TimedJob
from des.cluster.worker_profiles import WorkerProfiles
from workloads.common.type_aliases import Array, Nanoseconds


class MessageCounts(NamedTuple):
    """The messages transferred for each worker. A partial transfer counts as a fraction."""

    downloads: Array
    uploads: Array


class TrafficCounter:
    """Counts two full messages for each job, minus the parts that were not transferred.

    A job that completes normally therefore costs only the increment of `job_counts`.

    Attributes:
        job_counts: The number of jobs created for each worker, which the cluster increments.
    """

    def __init__(self, profiles: WorkerProfiles) -> None:
        worker_count = len(profiles.worker_index)
        self._profiles = profiles
        self.job_counts = [0] * worker_count
        self._skipped_download_counts: dict[int, int] = defaultdict(int)
        self._untransferred_downloads = np.zeros(worker_count)  # of aborted jobs
        self._untransferred_uploads = np.zeros(worker_count)

    def record_abort(self, job: TimedJob, now: Nanoseconds, is_dropped: bool) -> None:
        """Subtract what an aborted `job` did not transfer. A dropped message counts in full."""
        if is_dropped:
            download_fraction = 1.0
            upload_fraction = 1.0 if job.dropped_message == UPLOAD_DROPPED else 0.0
        else:
            download_fraction, upload_fraction = self._get_transferred_fractions(job, now)
        if job.has_download:
            self._untransferred_downloads[job.worker] += 1 - download_fraction
        self._untransferred_uploads[job.worker] += 1 - upload_fraction

    def skip_download(self, job: TimedJob) -> None:
        """Record that `job` reuses the model that its worker holds."""
        job.has_download = False
        self._skipped_download_counts[job.worker] += 1

    def count_messages(self, jobs_in_flight: Iterable[TimedJob], now: Nanoseconds) -> MessageCounts:
        """Return the downloads and uploads until `now`, including those in progress."""
        if self._profiles.is_serverless:
            return MessageCounts(np.zeros(len(self.job_counts)), np.zeros(len(self.job_counts)))
        job_counts = np.array(self.job_counts)
        downloads = job_counts - self._untransferred_downloads
        uploads = job_counts - self._untransferred_uploads
        skipped_counts = self._skipped_download_counts
        downloads[list(skipped_counts)] -= list(skipped_counts.values())
        for job in jobs_in_flight:
            download_fraction, upload_fraction = self._get_transferred_fractions(job, now)
            if job.has_download:
                downloads[job.worker] -= 1 - download_fraction
            uploads[job.worker] -= 1 - upload_fraction
        return MessageCounts(np.maximum(downloads, 0), np.maximum(uploads, 0))

    def _get_transferred_fractions(self, job: TimedJob, now: Nanoseconds) -> tuple[float, float]:
        """Return the fractions of the download and the upload of `job` transferred by `now`.

        This compares timestamps, since `job.stage` does not advance on the fast path.
        """
        profiles = self._profiles
        if job.sent_ns == now:
            return 0, 0
        if job.delivered_ns > now:
            return self._get_transferred_fraction(profiles.downlink, job, job.sent_ns, now), 0
        if job.computed_ns > now:
            return 1, 0
        if job.arrived_ns <= now:
            return 1, 1
        group_name = profiles.worker_index[job.worker].group_name
        if not job.current_link and profiles.uplink.get_shared_bandwidth(group_name) < math.inf:
            return 1, 0  # on a shared link, the latency of an upload precedes its transfer
        return 1, self._get_transferred_fraction(profiles.uplink, job, job.computed_ns, now)

    def _get_transferred_fraction(
        self, link: LinkParameters, job: TimedJob, start_ns: Nanoseconds, now: Nanoseconds
    ) -> float:
        """Return the transferred fraction of a message that was sent on `link` at `start_ns`."""
        if job.current_link:
            return job.current_link.get_transferred_fraction(job, now)
        group_name = self._profiles.worker_index[job.worker].group_name
        transfer_seconds = link.get_fixed_transfer_time(job.worker, group_name)
        return min((now - start_ns) / 1e9 / transfer_seconds, 1) if transfer_seconds else 1
