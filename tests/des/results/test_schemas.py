"""The columns and types of the result tables, as pandas reads them without this package."""

import numpy as np
import pandas as pd
import pytest

import des
from tests.des.study.helpers import DIGITS_STUDY
from tests.helpers import TABLES, assert_same_results, make_constant_workers


@pytest.mark.slow
def test_every_table_opens_with_pandas(working_directory):
    vary = DIGITS_STUDY["vary"] | {
        "workers.slow.link": ["10ms", 1],
        "region": {"near": None, "far": {"workers.fast.downlink": "80ms"}},
    }
    results = des.run(DIGITS_STUDY | {"vary": vary}, "out")
    runs, metrics, events, workers, worker_metrics, shards = (
        pd.read_parquet(f"out/{name}") for name in TABLES
    )
    assert runs.groupby("algorithm")["step_size"].agg(set).to_dict() == {
        "dude": {0.01, 0.1},
        "fedbuff(buffer=5)": {0.5},
    }
    assert (len(runs), runs["timeline"].nunique(), len(workers)) == (24, 16, 80)
    assert set(runs["workers.slow.link"]) == {0.01, 1}
    assert set(runs["region"]) == {"near", "far"}
    assert metrics.groupby("run")["evaluated_at"].agg(list).tolist() == [[0, 10, 20, 30]] * 24
    assert (events["staleness"].dtype, events["sent_at"].dtype) == ("Int64", "float64")
    assert (events["sequence"] == events.groupby("timeline").cumcount()).all()
    mean_worker_losses = worker_metrics.groupby("run")["loss"].mean()
    np.testing.assert_allclose(mean_worker_losses[runs["run"]], runs["loss"], rtol=1e-6)
    assert set(shards.groupby("timeline")["samples"].sum()) == {1438}
    assert np.load(f"out/models/{runs['run'][0]}.npy").shape == (650,)
    assert results.manifest["complete"]
    assert len(results.manifest["data_checksums"]) == 1
    assert_same_results("out", des.run("out/scenario.yaml", "rerun").path)


def test_timing_only_run_without_events_keeps_all_columns(working_directory):
    scenario = {"workers": make_constant_workers(1, 2), "stop": {"time": 10}, "events": False}
    results = des.run(scenario, "out")
    assert results.events.shape == (0, 14)
    assert results.runs.loc[0, ["loss", "step_size"]].isna().all()
    # The faster worker waits for the slower one's first gradient.
    assert results.workers["compute_time"].tolist() == [9, 10]


def test_numeric_varied_column_becomes_text_when_it_gains_a_distribution(working_directory):
    scenario = {"workers": make_constant_workers(1), "stop": {"time": 5}}
    des.run(scenario | {"vary": {"workers.all.link": ["1ms"]}}, "out")
    links = ["1ms", {"kind": "exponential", "mean": 1}]
    runs = des.run(scenario | {"vary": {"workers.all.link": links}}, "out").runs
    assert runs["workers.all.link"].tolist() == ["1ms", "{kind: exponential, mean: 1}"]
