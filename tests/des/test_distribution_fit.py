"""Fitting distributions to measured times, directly and through `des fit`."""

import re

import numpy as np
import pandas as pd
import pytest

from des.distribution_fit import fit_distributions, get_rejection_reason
from des.scenario import yaml_io
from tests.helpers import simulate


def parse_suggested_groups(output):
    """Return each `compute: ...` line that `des fit` printed, as the data of a worker group."""
    return [yaml_io.parse_yaml(line, "")[0] for line in re.findall("compute: .*", output)]


def test_fitted_normal_has_parameters_before_truncation():
    samples = np.random.default_rng(0).normal(1, 1, 20_000)
    best_fit = fit_distributions(samples[samples > 0])[0]
    assert best_fit.kind == "normal"
    assert best_fit.options == pytest.approx({"mean": 1, "std": 1}, abs=0.04)


@pytest.mark.parametrize(("straggler_fraction", "is_rejected"), [(0, False), (0.05, True)])
def test_fit_that_misses_tail_is_not_suggested(
    working_directory, run_cli, straggler_fraction, is_rejected
):
    rng = np.random.default_rng(0)
    times = rng.lognormal(0, 0.3, 2000) * np.where(rng.random(2000) < straggler_fraction, 4, 1)
    (working_directory / "t.csv").write_text("\n".join(map(str, times)))
    output = run_cli("fit", "t.csv").stdout
    kinds = [group["compute"]["kind"] for group in parse_suggested_groups(output)]
    best_fit = fit_distributions(times)[0]
    reason = get_rejection_reason(best_fit, times)
    if is_rejected:
        assert "p99" in reason
        assert reason in output
        assert kinds == ["trace"]
    else:
        assert reason is None
        assert kinds == [best_fit.kind, "trace"]


@pytest.mark.parametrize(
    ("kind", "sample"),
    [
        ("lognormal", lambda rng: rng.lognormal(4, 0.8, 3000)),
        ("pareto", lambda rng: 50 * (1 + rng.pareto(2, 3000))),
        ("uniform", lambda rng: rng.uniform(20, 90, 3000)),
        ("constant", lambda rng: np.full(9, 7.0)),
    ],
)
def test_suggested_lines_reproduce_measured_percentiles(run_cli, kind, sample):
    times_ms = sample(np.random.default_rng(0))
    pd.DataFrame({"ms": times_ms, "other": 1}).to_csv("t.csv", index=False)
    output = run_cli("fit", "t.csv", "--column", "ms", "--unit", "ms").stdout
    groups = parse_suggested_groups(output)
    assert [group["compute"]["kind"] for group in groups] == [kind, "trace"]
    expected = np.percentile(times_ms, [50, 90]) / 1000
    for group in groups:
        events = simulate(workers={"a": group}, stop={"updates": 4000}).events
        jobs = events.query("outcome == 'used'")
        compute_times = jobs["compute_ended_at"] - jobs["compute_started_at"]
        np.testing.assert_allclose(np.percentile(compute_times, [50, 90]), expected, rtol=0.08)
