"""Splits the workers' time into activities, and identifies the bottleneck."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from des import Results

ACTIVITIES = ("compute", "links", "server", "barrier", "standby", "down")
# The activities of a worker that is up and has been selected for work.
BUSY_ACTIVITIES = ("compute", "links", "server", "barrier")
# The part of the activity `links` that is due to the link of a region.
REGION_LINK = "region_link"
SERVER_REGION = ""  # The region name of workers that have no region.

_WORKER_COLUMNS = [
    "timeline",
    "region",
    "used_jobs",
    "mean_staleness",
    "max_staleness",
    "bytes_up",
    "bytes_down",
    "compute_time",
    "network_time",
    "idle_time",
    "down_time",
    "wasted_time",
    "server_time",
    "region_time",
    "retry_time",
    "standby_time",
]
# Above this ratio of standby to busy time, spare workers replace those that are down.
_SPARE_CAPACITY_RATIO = 0.25
# From this fraction of the time on, downtime is the bottleneck even if another activity is longer.
_DOWNTIME_BOTTLENECK_FRACTION = 0.4


class Bottleneck(NamedTuple):
    """The activity that limits a setting's throughput.

    Attributes:
        activity: One of `ACTIVITIES`, or `REGION_LINK`.
        fraction: The fraction of the workers' time that it takes.
        region: The region, if `activity` is `REGION_LINK`.
        is_via_barrier: Whether the other workers wait at the barrier for those of `region`.
            `fraction` then refers to the workers of that region only.
    """

    activity: str
    fraction: float
    region: str | None = None
    is_via_barrier: bool = False

    @property
    def label(self) -> str:
        """The value in the `bottleneck` column of the public tables."""
        return f"link of {self.region}" if self.activity == REGION_LINK else self.activity


def compute_totals(results: Results) -> pd.DataFrame:
    """Return activity times and job counters, summed over workers, by timeline and region."""
    chunks = results.pieces("workers", _WORKER_COLUMNS)
    return _aggregate_by(pd.concat(map(_sum_worker_chunk, chunks)), ["timeline", "region"])


def _aggregate_by(totals: pd.DataFrame, keys: list[str] | list[pd.Series]) -> pd.DataFrame:
    """Group `totals` by `keys`, and sum every column except `max_staleness`."""
    groups = totals.groupby(keys)
    return groups.sum(min_count=1).assign(max_staleness=groups["max_staleness"].max())


def _sum_worker_chunk(workers: pd.DataFrame) -> pd.DataFrame:
    """Compute the totals of `compute_totals` for some rows of the `workers` table."""
    # Overlapping jobs can wait at the server for longer than their worker was idle.
    server_time = np.minimum(workers["server_time"], workers["idle_time"])
    retry_time = workers["retry_time"].fillna(0.0)
    standby_time = workers["standby_time"].fillna(0.0)
    columns = {
        "compute": workers["compute_time"],
        "links": workers["network_time"] + retry_time,
        "server": server_time,
        "barrier": (workers["idle_time"] - server_time - retry_time - standby_time).clip(lower=0),
        "standby": standby_time,
        "down": workers["down_time"],
        REGION_LINK: workers["region_time"].fillna(0.0),
        "wasted": workers["wasted_time"],
        "used_jobs": workers["used_jobs"],
        "staleness_sum": workers["mean_staleness"] * workers["used_jobs"],
        "bytes": workers["bytes_up"] + workers["bytes_down"],
        "max_staleness": workers["max_staleness"],
    }
    keys = [workers["timeline"], workers["region"].fillna(SERVER_REGION)]
    return _aggregate_by(pd.DataFrame(columns).astype(float), keys)


def compute_timeline_metrics(totals: pd.DataFrame) -> pd.DataFrame:
    """Return each timeline's time shares, wasted share, staleness and bytes, from `totals`."""
    sums = _aggregate_by(totals, ["timeline"])
    times = sums[list(ACTIVITIES)]
    shares = times.div(times.sum(axis=1), axis=0).add_suffix("_share")
    return shares.assign(
        wasted_share=sums["wasted"] / sums["compute"],
        mean_staleness=sums["staleness_sum"] / sums["used_jobs"],
        max_staleness=sums["max_staleness"],
        bytes=sums["bytes"],
    )


def compute_region_link_time(region_totals: pd.DataFrame) -> pd.Series:
    """Return the time that each region's workers spent on its link.

    Under ring all-reduce, `REGION_LINK` also includes the delay to other regions' workers, so it
    is capped at the region's `links` time.
    """
    return region_totals[REGION_LINK].clip(upper=region_totals["links"])


def find_bottleneck(region_totals: pd.DataFrame) -> Bottleneck | None:
    """Return the bottleneck, given one setting's totals by region, or None if no time passed.

    Standby time delays nobody, so it is excluded. So is downtime, if there are spare workers.
    """
    times = region_totals[[*BUSY_ACTIVITIES, "down"]]
    busy_time = times.drop(columns="down").sum(axis=None)
    if region_totals["standby"].sum() > _SPARE_CAPACITY_RATIO * busy_time:
        times = times.assign(down=0.0)
    total_time = times.sum(axis=None)
    if not total_time:
        return None

    fractions = times.sum() / total_time
    activity = "down" if fractions["down"] >= _DOWNTIME_BOTTLENECK_FRACTION else fractions.idxmax()
    link_times = region_totals[REGION_LINK]
    if activity == "links" and link_times.sum() > region_totals["links"].sum() / 2:
        return Bottleneck(REGION_LINK, link_times.max() / total_time, link_times.idxmax())
    if activity == "barrier" and (straggler := _find_straggler_link(region_totals, times)):
        return straggler
    return Bottleneck(activity, fractions[activity])


def _find_straggler_link(region_totals: pd.DataFrame, times: pd.DataFrame) -> Bottleneck | None:
    """Return the link of the region that the barrier waits for, if that link makes it slow."""
    region_times = times.sum(axis=1)
    fractions = times.div(region_times, axis=0)
    region = fractions["barrier"].idxmin()  # The stragglers are those who wait the least.
    link_fraction = (compute_region_link_time(region_totals) / region_times)[region]
    is_longest_activity = link_fraction > fractions.loc[region].drop("links").max()
    if is_longest_activity and link_fraction > fractions.at[region, "links"] / 2:
        return Bottleneck(REGION_LINK, link_fraction, region, is_via_barrier=True)
    return None
