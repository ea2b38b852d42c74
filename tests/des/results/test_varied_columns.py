"""A varied key may have the name of any column, including one that a later format adds."""

import shutil

import pandas as pd
import pytest

import analysis
import des
from des.results import schemas
from tests.des.study.helpers import FORMAT_1_DIRECTORY
from tests.helpers import TWO_QUADRATICS, make_constant_workers

SLOWDOWN_CASES = {"low": {"workers.all.slowdown": 3}, "high": {"workers.all.slowdown": 1}}
SCENARIO = {"workers": make_constant_workers(1, 1), "algorithm": "asgd", "stop": {"time": 6}}


@pytest.fixture
def format_1_with_column_names(working_directory):
    """Return a copy of a study of release 0.1.0 whose keys are named like columns of 0.2.0.

    It is `SCENARIO` with `SLOWDOWN_CASES` under `cost`, and with one case for each other key.
    """
    source = FORMAT_1_DIRECTORY.with_name("format-1-column-names")
    return shutil.copytree(source, working_directory / "stored")


def test_format_1_keys_are_renamed_for_newer_columns(format_1_with_column_names):
    results = des.Results(format_1_with_column_names)
    assert results.varied_columns["cost"] == "vary.cost"
    assert results.runs["vary.cost"].tolist() == ["low", "high"]
    assert results.runs["vary.asked"].tolist() == ["never", "never"]
    assert results.runs["asked"].tolist() == [True, True]
    assert results.runs[["cost", "has_events", "versions"]].isna().all(axis=None)
    table = analysis.speedup(results, "cost=low", where={"cost": "high"})
    assert table[["cost", "speedup"]].iloc[0].tolist() == ["high", pytest.approx(3)]


def test_format_1_study_with_such_keys_gains_a_seed(format_1_with_column_names):
    directory = format_1_with_column_names
    des.run(des.Scenario.load(directory / "scenario.yaml", {"replicates": 2}), directory)
    runs = pd.read_parquet(directory / "runs")
    assert runs["vary.cost"].tolist() == ["low", "low", "high", "high"]
    assert runs["updates"].tolist() == [4, 4, 12, 12]
    assert runs["cost"].isna().tolist() == [True, False] * 2
    assert runs["versions"].str.startswith("dude-des 0.1.0").tolist() == [True, False] * 2
    assert set(runs["vary.versions"]) == {"old"}
    assert runs[["asked", "has_events"]].all(axis=None)


@pytest.mark.slow
def test_keys_named_like_every_column_change_no_value(working_directory):
    scenario = SCENARIO | {
        "workers": make_constant_workers(1, 2, price_per_hour=3600),
        "workload": TWO_QUADRATICS,
        "optimizer": {"kind": "sgd", "momentum": {"tune": [0, 0.1]}},
        "step_size": 0.01,
        "target": {"loss": 50},
    }
    reference = des.run(scenario, "reference")
    functions = [analysis.summary, analysis.best_runs, analysis.by_worker]
    expected_tables = [reference.runs, *(function(reference) for function in functions)]
    names = {"case", "setting", "candidate", "vary.cost"}
    names.update(*expected_tables, *schemas.TABLE_COLUMNS.values())
    keys = sorted(names - {"algorithm", "seed", "step_size"})  # These vary scenario keys.

    results = des.run(scenario | {"vary": {key: {f"my {key}": {}} for key in keys}}, "out")
    actual_tables = [results.runs, *(function(results) for function in functions)]
    for actual, expected in zip(actual_tables, expected_tables, strict=True):
        pd.testing.assert_frame_equal(actual[expected.columns], expected)
        for key in keys:
            column = f"vary.{key}" if key in expected or key == "vary.cost" else key
            assert set(actual[column]) == {f"my {key}"}


def test_key_is_renamed_for_a_column_that_is_added_later(format_2_copy, monkeypatch):
    monkeypatch.setitem(schemas.RUN_RESULT_COLUMNS, "goodput", schemas.FLOAT)
    runs = des.Results(format_2_copy).runs
    assert runs["vary.goodput"].tolist() == ["low", "high"] * 2
    assert runs["goodput"].isna().all()


def test_merged_directories_keep_keys_apart_from_columns(format_1_with_column_names):
    priced = SCENARIO | {"workers": make_constant_workers(1, 1, price_per_hour=3600)}
    des.run(priced | {"vary": {"folder": {"mine": {}}, "source_name": {"x": {}}}}, "priced")
    table = analysis.summary([format_1_with_column_names, "priced"])
    assert table["result_folder"].tolist() == ["priced", "stored", "stored"]
    assert table["vary.cost"].tolist()[1:] == ["low", "high"]
    assert table[["folder", "source_name", "cost"]].iloc[0].tolist() == ["mine", "x", 12]
