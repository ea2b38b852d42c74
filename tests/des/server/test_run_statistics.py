"""The maximum delays `tau_max` and `rho_max`, under DuDe."""

import pytest

from tests.helpers import RANDOM_WORKERS, make_constant_workers, simulate


@pytest.mark.parametrize(
    ("compute_times", "expected"), [((1, 2), 5), ((1, 1), 3), ((1,) * 7, 13), ((1,), 1)]
)
def test_tau_max_with_constant_compute_times(compute_times, expected):
    result = simulate(workers=make_constant_workers(*compute_times), stop={"time": 100})
    assert result.run["tau_max"] == expected


def test_max_delays_match_those_recomputed_from_events():
    result = simulate(workers=RANDOM_WORKERS, stop={"updates": 500})
    # For each cached gradient: the version of its model, and that of the first update to use it.
    sent_versions, entry_versions = {}, {}
    taus, rhos = [], []
    for job in result.events.query("outcome == 'used'").itertuples():
        sent_versions[job.worker] = job.model_version
        entry_versions[job.worker] = job.model_version + job.staleness + 1
        if len(sent_versions) == len(result.workers):
            taus.append(job.new_version - min(sent_versions.values()))
            rhos.append(job.new_version - min(entry_versions.values()))
    assert (result.run["tau_max"], result.run["rho_max"]) == (max(taus), max(rhos))
