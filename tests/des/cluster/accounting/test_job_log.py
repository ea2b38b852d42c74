"""Invariants of the job log, and of the utilization that is computed from it."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given

from des.simulation.simulation import Simulation
from tests.coverage_counter import require_coverage
from tests.des.cluster.scenario_strategies import (
    HYPOTHESIS_SETTINGS,
    count_workers,
    is_ring,
    scenarios,
)
from tests.helpers import build_task, run_to_completion

STAGE_COLUMNS = ["sent_at", "delivered_at", "compute_started_at", "compute_ended_at", "arrived_at"]


def simulate_with_small_windows(scenario):
    """Return the result and the number of log windows, which are so small that jobs span them."""
    with mock.patch("des.cluster.accounting.job_log._MIN_WINDOW_ROWS", 0):
        update = Simulation(build_task(scenario), None, lambda: None).advance(np.inf)
    return run_to_completion(mock.Mock(advance=lambda _: update)), len(update.events)


def is_in_any_interval(times, starts, ends):
    """Return, for each of `times`, whether it lies in any of the half-open intervals."""
    is_inside = (starts.to_numpy()[:, None] <= times) & (times < ends.to_numpy()[:, None])
    return is_inside.any(axis=0)


def assert_rows_are_consistent(result):
    events = result.events
    timestamps = events[[*STAGE_COLUMNS, "handled_at"]]
    assert events["ended_at"].is_monotonic_increasing
    assert (timestamps.diff(axis=1).fillna(0) >= 0).all(axis=None)
    # No stage is reached after one that was not.
    assert (timestamps.notna().astype(int).diff(axis=1).fillna(0) <= 0).all(axis=None)
    assert (timestamps.max(axis=1) <= events["ended_at"]).all()
    is_handled = events["outcome"].isin(["used", "discarded"])
    assert (is_handled == events["handled_at"].notna()).all()
    assert events.loc[events["outcome"] != "used", "new_version"].isna().all()
    assert result.run["gradients"] == (events["outcome"] == "used").sum()
    assert result.workers["jobs"].sum() == len(events)


def assert_utilization_matches_rows(result, has_all_reduce):
    events = result.events
    end_time = result.run["ended_at"]
    timestamps = events[STAGE_COLUMNS].apply(lambda column: column.fillna(events["ended_at"]))
    # No worker changes its state between two consecutive breakpoints.
    breakpoints = np.unique(np.r_[0, end_time, timestamps.to_numpy().ravel()])
    midpoints = (breakpoints[1:] + breakpoints[:-1]) / 2
    lengths = np.diff(breakpoints)
    for row in result.workers.itertuples():
        sent, delivered, started, computed, arrived = (
            timestamps.loc[events["worker"] == row.worker, column] for column in STAGE_COLUMNS
        )
        is_computing = is_in_any_interval(midpoints, started, computed)
        is_downloading = is_in_any_interval(midpoints, sent, delivered)
        is_uploading = is_in_any_interval(midpoints, computed, arrived)
        state_times = [row.compute_time, row.network_time, row.idle_time, row.down_time]
        assert min(state_times) >= 0
        np.testing.assert_allclose(sum(state_times), end_time, atol=1e-9)
        np.testing.assert_allclose(row.compute_time, lengths @ is_computing, atol=1e-9)
        np.testing.assert_allclose((computed - started).sum(), row.compute_time, atol=1e-9)
        if not has_all_reduce:  # which counts as network time, but is not in the log
            is_communicating = (is_downloading | is_uploading) & ~is_computing
            np.testing.assert_allclose(row.network_time, lengths @ is_communicating, atol=1e-9)
        assert 0 <= row.standby_time + row.retry_time <= row.idle_time + 1e-9


@pytest.mark.slow
@require_coverage(multiple_windows=5, used=30, lost=30, unfinished=20)
@HYPOTHESIS_SETTINGS
@given(scenarios(is_interference_free=False))
def test_job_log_and_utilization_are_consistent(seen, scenario):
    result, window_count = simulate_with_small_windows(scenario)
    assert len(result.workers) == count_workers(scenario)
    assert_rows_are_consistent(result)
    assert_utilization_matches_rows(result, is_ring(scenario))
    seen.update(set(result.events["outcome"]))
    if window_count > 1:
        seen["multiple_windows"] += 1
