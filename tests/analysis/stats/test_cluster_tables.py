"""The timing table and the worker table."""

from pytest import approx

import analysis
from tests.analysis.helpers import get_only_row
from tests.analysis.result_builders import NAN, make_job, make_results, make_run, make_seed_runs


def test_timing_table_aggregates_workers_and_events(tmp_path):
    time_columns = [
        f"{name}_time" for name in ("compute", "network", "idle", "down", "server", "wasted")
    ]
    workers = [
        dict(zip(time_columns, [60, 10, 30, 0, 5, 20], strict=True)),
        dict(zip(time_columns, [20, 10, 50, 20, 5, 0], strict=True)),
    ]
    workers[0] |= {"used_jobs": 75, "mean_staleness": 1.0}
    workers[1] |= {"used_jobs": 25, "mean_staleness": 5.0, "max_staleness": 9}
    staleness_values = [0] * 50 + [1] * 39 + [3] * 10 + [9]
    jobs = [make_job(0, 0.0, staleness=staleness) for staleness in staleness_values]
    jobs += [make_job(0, 0.0, staleness=99, outcome="discarded")] * 20
    run = make_run(workers=workers, jobs=jobs, gradients=300, updates=150, tau_max=11)
    row = get_only_row(analysis.timing(make_results([run], tmp_path)))
    expected = {
        "throughput": 3,
        "update_rate": 1.5,
        "mean_staleness": 2,
        "staleness_p50": 0,
        "staleness_p90": 3,
        "staleness_p99": 3,
        "max_staleness": 9,
        "tau_max": 11,
        "wasted_share": 0.25,
        "compute_share": 0.4,
        "links_share": 0.1,
        "server_share": 0.05,
        "barrier_share": 0.35,
        "down_share": 0.1,
    }
    assert dict(row[list(expected)]) == approx(expected)


def test_percentiles_pool_the_seeds_of_each_setting(tmp_path):
    def make_jobs(count, staleness):
        return [make_job(0, 0.0, staleness=staleness)] * count

    runs = make_seed_runs("asgd", jobs=[make_jobs(2, staleness=1), make_jobs(3, staleness=7)])
    runs += [make_run("dude", jobs=make_jobs(1, staleness=4)), make_run("sync")]
    table = analysis.timing(make_results(runs, tmp_path))
    assert list(table.staleness_p50) == approx([7, 4, NAN], nan_ok=True)


def test_worker_table_averages_over_seeds():
    first_seed = [{"used_jobs": 30, "loss": 0.1}, {"used_jobs": 10, "loss": 0.7}]
    second_seed = [{"used_jobs": 100, "loss": 0.3}, {"used_jobs": 100, "loss": 0.9}]
    runs = make_seed_runs("asgd", workers=[first_seed, second_seed])
    table = analysis.by_worker(make_results(runs))
    assert list(table.update_share) == [0.625, 0.375]
    assert list(table.loss) == approx([0.2, 0.8])
