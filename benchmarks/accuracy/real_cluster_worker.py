"""A worker of the real cluster, which sleeps instead of computing: `PORT MEAN_SECONDS`."""

import random
import socket
import struct
import sys
import time
from contextlib import suppress

MESSAGE_BYTES = 64_000
GRADIENT_HEADER = struct.Struct("d")  # the compute time in seconds
TIMEOUT_SECONDS = 30  # of every socket operation, in both the server and the workers
_GAMMA_SHAPE = 16  # the standard deviation is a quarter of the mean


def sample_duration(mean_seconds: float) -> float:
    """Return a gamma-distributed duration. It is unseeded, so that no seed can be cherry-picked."""
    return random.gammavariate(_GAMMA_SHAPE, mean_seconds / _GAMMA_SHAPE)


def receive_message(connection: socket.socket) -> bytes:
    message = b""
    while len(message) < MESSAGE_BYTES:
        chunk = connection.recv(MESSAGE_BYTES - len(message))
        if not chunk:
            raise ConnectionError("the peer closed the connection")
        message += chunk
    return message


def run_worker(port: int, mean_seconds: float) -> None:
    """Answer models until the connection closes or times out, so that no worker is orphaned."""
    connection = socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)
    with connection, suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            model = receive_message(connection)
            start_time = time.monotonic()
            time.sleep(sample_duration(mean_seconds))
            header = GRADIENT_HEADER.pack(time.monotonic() - start_time)
            connection.sendall(header + model[GRADIENT_HEADER.size :])


if __name__ == "__main__":
    run_worker(int(sys.argv[1]), float(sys.argv[2]))
