"""A real parameter server, with worker processes on loopback. It shares no code with `des`."""

import csv
import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy import real_cluster_worker
from benchmarks.accuracy.real_cluster_worker import (
    GRADIENT_HEADER,
    MESSAGE_BYTES,
    TIMEOUT_SECONDS,
    receive_message,
    sample_duration,
)

# Workers cycle through these means. The server saturates at about (150 + 20) / 20 = 8.5 workers.
_MEAN_COMPUTE_SECONDS = (0.120, 0.135, 0.165, 0.180)
_MEAN_HANDLING_SECONDS = 0.020

# Items are (worker, arrival time, compute time), or None when a connection has closed.
type ArrivalQueue = queue.SimpleQueue[tuple[int, float, float] | None]


class JobRecord(NamedTuple):
    """A row of the log that `des calibrate` reads."""

    worker: int
    sent_at: float
    arrived_at: float
    handled_at: float
    compute_time: float
    staleness: int


def record_job_log(worker_count: int, seconds: float, log_path: Path) -> None:
    """Exchange the messages of asynchronous SGD for `seconds`, and log each job to `log_path`."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(TIMEOUT_SECONDS)
        connections = [_start_worker(stack, listener, worker) for worker in range(worker_count)]
        records = _serve_workers(connections, seconds)
    with log_path.open("w", newline="") as file:
        csv.writer(file).writerows([JobRecord._fields, *records])


def _start_worker(stack: ExitStack, listener: socket.socket, worker: int) -> socket.socket:
    """Start the process of `worker`, and return its connection. `stack` closes both."""
    port = listener.getsockname()[1]
    mean_seconds = _MEAN_COMPUTE_SECONDS[worker % len(_MEAN_COMPUTE_SECONDS)]
    command = [sys.executable, "-I", real_cluster_worker.__file__, str(port), str(mean_seconds)]
    process = stack.enter_context(subprocess.Popen(command))
    stack.callback(process.kill)
    connection = stack.enter_context(listener.accept()[0])
    connection.settimeout(TIMEOUT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _receive_gradients(worker: int, connection: socket.socket, arrivals: ArrivalQueue) -> None:
    """Enqueue arrivals. It runs in a thread, to timestamp them even while the server is busy."""
    with suppress(OSError):
        while True:
            gradient = receive_message(connection)
            arrivals.put((worker, time.monotonic(), GRADIENT_HEADER.unpack_from(gradient)[0]))
    arrivals.put(None)


def _serve_workers(connections: list[socket.socket], seconds: float) -> list[JobRecord]:
    """Handle arrivals one at a time for `seconds`, and answer each with the model."""
    arrivals: ArrivalQueue = queue.SimpleQueue()
    model = bytes(MESSAGE_BYTES)
    in_flight: dict[int, tuple[float, int]] = {}  # by worker: the send time and the model version
    records: list[JobRecord] = []  # its length is the model version

    def send_model(worker: int) -> None:
        in_flight[worker] = (time.monotonic(), len(records))
        connections[worker].sendall(model)

    deadline = time.monotonic() + seconds
    for worker, connection in enumerate(connections):
        arguments = (worker, connection, arrivals)
        threading.Thread(target=_receive_gradients, args=arguments, daemon=True).start()
        send_model(worker)
    while time.monotonic() < deadline:
        arrival = arrivals.get(timeout=TIMEOUT_SECONDS)
        if arrival is None:
            raise ConnectionError("a worker's connection closed or timed out")
        worker, arrived_at, compute_time = arrival
        time.sleep(sample_duration(_MEAN_HANDLING_SECONDS))
        handled_at = time.monotonic()
        sent_at, version = in_flight[worker]
        staleness = len(records) - version
        records.append(JobRecord(worker, sent_at, arrived_at, handled_at, compute_time, staleness))
        send_model(worker)
    return records
