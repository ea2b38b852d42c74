"""Job logs with known parameters, made without the simulator, for the calibration tests."""

import heapq

import pandas as pd

import des

COLUMNS = ["worker", "sent_at", "arrived_at", "handled_at"]
UNIX_TIME = 1_700_000_000
# The worker, and its downlink, compute, uplink and handling times, in `make_periodic_log`.
PERIODIC_STAGE_TIMES = [("a", 4, 4, 0, 2), ("b", 2, 4, 0, 3)]


def make_periodic_log():
    """Return a log of two workers over six periods of 10 s.

    Worker a computes for 4 s and is handled for 2 s. Worker b computes for 4 s, queues for 1 s and
    is handled for 3 s. So their gaps are 4 s and 2 s, and their jobs have staleness 0 and 1.
    """
    first_period = [("a", 0, 4, 6), ("b", 1, 5, 9)]
    rows = [
        (worker, *(10 * period + time for time in times))
        for period in range(6)
        for worker, *times in first_period
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def make_fifo_server_log(compute_samplers, sample_handling_time, job_count, gap=0.0):
    """Return the log of a FIFO server, with one worker for each of `compute_samplers`."""
    in_flight = [(sample(), worker, 0.0) for worker, sample in enumerate(compute_samplers)]
    heapq.heapify(in_flight)
    rows = []
    handled_at = 0.0
    for _ in range(job_count):
        arrived_at, worker, sent_at = heapq.heappop(in_flight)
        handled_at = max(handled_at, arrived_at) + sample_handling_time()
        rows.append((f"node{worker}", sent_at, arrived_at, handled_at))
        next_sent_at = handled_at + gap
        heapq.heappush(in_flight, (next_sent_at + compute_samplers[worker](), worker, next_sent_at))
    return pd.DataFrame(rows, columns=COLUMNS)


def convert_to_dates(log):
    timestamps = log[COLUMNS[1:]] + UNIX_TIME + 0.25
    dates = timestamps.apply(lambda column: pd.to_datetime(column, unit="s"))
    return dates.assign(worker=log["worker"])


def convert_to_unix_milliseconds(log):
    return log.assign(**(log[COLUMNS[1:]] + UNIX_TIME) * 1000)


def calibrate_log(log, **options):
    """Write `log` to log.csv in the current directory, and calibrate c.yaml from it."""
    log.to_csv("log.csv", index=False)
    return des.calibrate("log.csv", "c.yaml", **options)


def read_stage_times(path):
    """Return the distinct `(worker, downlink, compute, uplink, handling)` rows in `path`."""
    table = pd.read_parquet(path).round(4).drop_duplicates()
    return sorted(table.set_index("worker").itertuples(name=None))
