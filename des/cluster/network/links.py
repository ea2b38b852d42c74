"""The downloads and uploads of jobs on the general path, where each stage is an event."""

import math
from array import array
from dataclasses import dataclass
from typing import NamedTuple

from des.cluster.environment import (
    ARRIVAL_PRIORITY,
    NEVER,
    PROGRESS_PRIORITY,
    SimulationEnvironment,
)
from des.cluster.network.fair_share import FairShareLink, RegionLink
from des.cluster.network.link_parameters import LinkParameters
from des.cluster.network.transfer_queue import TransferQueue
from des.cluster.timed_job import (
    DOWNLOAD_DROPPED,
    UPLOAD_DROPPED,
    JobCallback,
    JobStage,
    TimedJob,
)
from des.cluster.worker_index import WorkerIndex
from workloads.common.type_aliases import Nanoseconds

type NamedRegionLink = tuple[str | None, RegionLink]  # the name is None for the server's region


class NetworkCallbacks(NamedTuple):
    """The functions that the network calls with a job."""

    on_delivery: JobCallback  # its download has reached the worker
    on_arrival: JobCallback  # its upload has reached the server
    on_drop: JobCallback  # its dropped message would have arrived at this time
    on_dequeue: JobCallback | None  # its message has left a `TransferQueue`


@dataclass(slots=True)
class _Route:
    """How the messages of a group with a contended link enter that link."""

    entry_callbacks: tuple[JobCallback]  # a tuple, so that it can serve as an event's callbacks
    transfer_queue: TransferQueue | None
    is_shared: bool  # with other workers


class ClusterNetwork:
    """Moves each message through its transfer and its latency, and can cancel it at any point.

    The transfer precedes the latency, except for an upload over a shared link. A worker whose
    link is not contended has no route, and a single event covers both.

    Attributes:
        region_links: The contended links of both directions, each with its region's name.
    """

    def __init__(
        self,
        environment: SimulationEnvironment,
        worker_index: WorkerIndex,
        downlink: LinkParameters,
        uplink: LinkParameters,
        callbacks: NetworkCallbacks,
        is_serverless: bool,
    ) -> None:
        self._environment = environment
        self._on_dequeue = callbacks.on_dequeue
        # All jobs share these tuples as their event callbacks, which saves a list for each stage.
        self._delivery_callbacks = (callbacks.on_delivery,)
        self._arrival_callbacks = (callbacks.on_arrival,)
        self._drop_callbacks = (callbacks.on_drop,)
        self.region_links: list[NamedRegionLink] = []
        download_routes: dict[str, _Route] = {}
        upload_routes: dict[str, _Route] = {}
        if not is_serverless:
            download_routes = self._build_routes(downlink, self._on_download_transferred)
            upload_routes = self._build_routes(uplink, self._on_upload_transferred)
        # Both lists are indexed by worker id.
        self._download_routes: list[_Route | None] = worker_index.broadcast_group_values(
            download_routes.get
        ).tolist()
        self._upload_routes: list[_Route | None] = worker_index.broadcast_group_values(
            upload_routes.get
        ).tolist()

    def _build_routes(
        self, parameters: LinkParameters, on_transferred: JobCallback
    ) -> dict[str, _Route]:
        """Create the links of one direction, and return the route of each contended group."""
        group_names = [name for name in parameters.link_configs if parameters.is_contended(name)]
        if not group_names:
            return {}
        worker_bandwidths = array("d", parameters.worker_bandwidths.tobytes())  # fast to index
        server_link = None
        links_by_region: dict[str | None, RegionLink] = {}
        routes = {}
        for group_name in group_names:
            region_name = parameters.region_names[group_name]
            if region_name not in links_by_region:
                # Without a limit at the server, regions are independent and are rebalanced apart.
                if server_link is None or parameters.server_bandwidth == math.inf:
                    server_link = FairShareLink(
                        self._environment,
                        parameters.server_bandwidth,
                        parameters.message_bytes,
                        worker_bandwidths,
                        on_transferred,
                    )
                region_bandwidth = parameters.region_configs[group_name].bandwidth or math.inf
                links_by_region[region_name] = server_link.add_region_link(region_bandwidth)
            region_link = links_by_region[region_name]
            queue = TransferQueue(region_link) if parameters.can_overlap_transfers else None
            routes[group_name] = _Route(
                entry_callbacks=((queue or region_link).add_transfer,),
                transfer_queue=queue,
                is_shared=parameters.get_shared_bandwidth(group_name) < math.inf,
            )
        self.region_links += links_by_region.items()
        return routes

    def start_download(self, job: TimedJob) -> None:
        job.stage = JobStage.DOWNLOADING
        job.delivered_ns = job.started_ns = job.computed_ns = job.arrived_ns = NEVER
        if route := self._download_routes[job.worker]:
            route.entry_callbacks[0](job)
        else:
            self._schedule_delivery(job)

    def _on_download_transferred(self, job: TimedJob) -> None:
        self._schedule_delivery(job)
        route = self._download_routes[job.worker]
        assert route is not None
        if route.transfer_queue:
            self._dequeue_transfer(job, route.transfer_queue)

    def _schedule_delivery(self, job: TimedJob) -> None:
        if job.dropped_message == DOWNLOAD_DROPPED:
            job.callbacks = self._drop_callbacks
        else:
            job.callbacks = self._delivery_callbacks
        self._environment.schedule(job, PROGRESS_PRIORITY, job.download_duration)

    def start_upload(self, job: TimedJob) -> None:
        route = self._upload_routes[job.worker]
        if route is None:
            self._schedule_arrival(job, job.upload_duration)
        elif route.is_shared:  # the latency comes first
            job.callbacks = route.entry_callbacks
            self._environment.schedule(job, PROGRESS_PRIORITY, job.upload_duration)
        else:
            route.entry_callbacks[0](job)

    def _on_upload_transferred(self, job: TimedJob) -> None:
        route = self._upload_routes[job.worker]
        assert route is not None
        self._schedule_arrival(job, 0 if route.is_shared else job.upload_duration)
        if route.transfer_queue:
            self._dequeue_transfer(job, route.transfer_queue)

    def _schedule_arrival(self, job: TimedJob, delay: Nanoseconds) -> None:
        if job.dropped_message == UPLOAD_DROPPED:
            job.callbacks = self._drop_callbacks
            self._environment.schedule(job, PROGRESS_PRIORITY, delay)
        else:
            job.arrived_ns = self._environment.now + delay
            job.callbacks = self._arrival_callbacks
            self._environment.schedule(job, ARRIVAL_PRIORITY + job.worker, delay)

    def _dequeue_transfer(self, job: TimedJob, queue: TransferQueue) -> None:
        queue.start_next_transfer(job)
        if self._on_dequeue:
            self._on_dequeue(job)

    def cancel_transfer(self, job: TimedJob) -> None:
        """Remove `job` from its `current_link`, which is a link or the queue for one."""
        routes = self._download_routes if job.stage is JobStage.DOWNLOADING else self._upload_routes
        route = routes[job.worker]
        assert route is not None and job.current_link is not None
        job.current_link.remove_transfer(job)
        if route.transfer_queue:
            self._dequeue_transfer(job, route.transfer_queue)
