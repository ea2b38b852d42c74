"""Reading and resuming earlier result formats. Never regenerate `format-*`: releases wrote them."""

import numpy as np
import pandas as pd
import pytest

import analysis
import des
from tests.des.study.helpers import FORMAT_1_DIRECTORY, read_files
from tests.helpers import TABLES


def test_format_1_is_read_completely_and_left_unchanged(format_1_copy):
    results = des.Results(format_1_copy)
    assert (results.manifest["format"], results.manifest["complete"]) == (1, True)
    assert {name: len(getattr(results, name)) for name in TABLES} == {
        "runs": 2,
        "metrics": 6,
        "events": 47 + 46,
        "workers": 4,
        "worker_metrics": 4,
        "shards": 0,
    }
    model_paths = [format_1_copy / "models" / f"{run_id}.npy" for run_id in results.runs["run"]]
    weights = [np.load(path)[0] for path in model_paths]
    assert weights == pytest.approx([0.722335, 1.7440], abs=1e-4)
    assert analysis.summary(results)["algorithm"].tolist() == ["dude", "asgd"]
    assert results.runs["computed_by"].isna().all()
    assert results.workers["cost"].isna().all()
    assert read_files(format_1_copy) == read_files(FORMAT_1_DIRECTORY)


def test_format_1_study_gains_a_seed(format_1_copy):
    runs_before = des.Results(format_1_copy).runs
    scenario = des.Scenario.load(format_1_copy / "scenario.yaml", {"replicates": 2})
    runs = des.run(scenario, format_1_copy).runs
    assert len(runs) == 4
    filled_columns = ["has_events", "versions"]
    first_seed_runs = runs.query("seed == 1").reset_index(drop=True)
    assert first_seed_runs.drop(columns=filled_columns).equals(
        runs_before.drop(columns=filled_columns)
    )
    releases = [versions.split(",")[0] for versions in runs.sort_values("seed")["versions"]]
    assert releases == ["dude-des 0.1.0"] * 2 + [f"dude-des {des.__version__}"] * 2
    assert runs.query("seed == 2")["computed_by"].tolist() == ["plain", "plain"]

    results = des.Results(format_1_copy)
    assert results.manifest["format"] == 3
    assert (results.workers["bytes_up"].count(), len(results.workers)) == (4, 8)
    assert pd.read_parquet(format_1_copy / "metrics")["cost"].count() == 6
    assert len(results.metrics) == 12
    assert analysis.timing(results)["bottleneck"].notna().all()


def test_resuming_without_missing_runs_keeps_the_recorded_versions(format_1_copy):
    expected = des.Results(format_1_copy).manifest["versions"]
    for _ in range(2):
        results = des.run(format_1_copy / "scenario.yaml", format_1_copy, backend="plain")
        assert results.manifest["versions"] == expected
        assert results.runs["versions"].str.startswith("dude-des 0.1.0, python 3").all()


def test_format_2_is_read_completely_and_left_unchanged(format_2_copy):
    files_before = read_files(format_2_copy)
    results = des.Results(format_2_copy)
    assert (results.manifest["format"], results.manifest["complete"]) == (2, True)
    for name in TABLES:
        stored = pd.read_parquet(format_2_copy / name)
        new_names = results.varied_columns if name == "runs" else {}
        stored = stored.rename(columns=new_names)
        pd.testing.assert_frame_equal(getattr(results, name)[stored.columns], stored)
    summary = analysis.summary(results, where={"goodput": "high"})
    # Workers of 1 s and 2 s deliver 12 + 6 gradients in 12 s, and cost 1 per second each.
    assert summary[["algorithm", "updates", "cost"]].iloc[1].tolist() == ["asgd", 18, 24]
    assert read_files(format_2_copy) == files_before


def test_format_2_study_gains_a_seed_and_loses_its_leftovers(format_2_copy):
    leftovers = ["state/data0.shared", "events/.batch000001-000000.parquet.partial"]
    for name in leftovers:
        (format_2_copy / name).write_bytes(b"x")
    runs_before = des.Results(format_2_copy).runs
    scenario = des.Scenario.load(format_2_copy / "scenario.yaml", {"replicates": 2})
    results = des.run(scenario, format_2_copy)
    assert (results.manifest["format"], len(results.runs)) == (3, 8)
    pd.testing.assert_frame_equal(
        results.runs.query("seed == 1").reset_index(drop=True), runs_before, check_like=True
    )
    assert not any((format_2_copy / name).exists() for name in leftovers)
