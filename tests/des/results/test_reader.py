"""`Results` reads only committed rows, and rejects directories that it cannot read correctly."""

import json
import shutil

import pandas as pd
import pytest

import analysis
import des
from des.results import deletion
from tests.des.study.helpers import read_files
from tests.helpers import TABLES, raises_error


def test_stray_files_are_neither_read_nor_deleted(format_2_copy):
    clean = des.Results(shutil.copytree(format_2_copy, "clean"))
    original_paths = read_files(format_2_copy).keys()
    for path in list(format_2_copy.glob("*/*.parquet")):
        copy_names = [
            f"{path.stem} (conflicted copy).parquet",
            "batch000001-000000 2.parquet",  # named after the next batch
            "batch000000-000001.parquet",  # named after a committed batch
        ]
        for name in copy_names:
            shutil.copy(path, path.with_name(name))
        for name in (f"{path.name}.partial", ".notes.txt.partial"):
            path.with_name(name).write_text("no Parquet")
    (format_2_copy / "state/weights.npz").write_text("no checkpoint")
    stray_paths = read_files(format_2_copy).keys() - original_paths

    def assert_equals_clean():
        results = des.Results(format_2_copy)
        for name in TABLES:
            assert getattr(results, name).equals(getattr(des.Results(clean.path), name))
        assert sum(map(len, results.pieces("events", ["worker"]))) == len(results.events)
        assert analysis.write_trace(results, "a.json") == analysis.write_trace(clean.path, "b.json")

    assert_equals_clean()
    for directory in (format_2_copy, clean.path):
        des.run(des.Scenario.load(directory / "scenario.yaml", {"replicates": 2}), directory)
    assert_equals_clean()
    assert stray_paths <= read_files(format_2_copy).keys()


def test_rows_of_an_interrupted_deletion_are_not_read(format_2_copy, monkeypatch):
    def fail_deletion(*_):
        raise InterruptedError

    monkeypatch.setattr(deletion, "delete_rows", fail_deletion)
    scenario = des.Scenario.load(format_2_copy / "scenario.yaml", {"vary.algorithm": ["asgd"]})
    with pytest.raises(InterruptedError):
        des.run(scenario, format_2_copy, replace=True)
    results = des.Results(format_2_copy)
    assert pd.read_parquet(format_2_copy / "events")["timeline"].nunique() == 4
    assert results.runs["algorithm"].tolist() == ["asgd", "asgd"]
    assert set(results.events["timeline"]) == set(results.runs["timeline"])
    assert set(results.metrics["run"]) == set(results.runs["run"])
    assert analysis.timing(results)["staleness_p50"].notna().all()


def test_directory_without_manifest_is_rejected(working_directory):
    with raises_error("not_a_result_directory", mentions=str(working_directory)):
        des.Results(working_directory)


def test_newer_format_is_rejected(format_1_copy):
    manifest_path = format_1_copy / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"format": 99}))
    with raises_error("unsupported_result_format", mentions="format 99"):
        des.Results(format_1_copy)


def test_missing_part_is_rejected_for_reading_and_resuming(format_1_copy):
    part_path = next(format_1_copy.glob("metrics/*-*.parquet"))
    part_path.unlink()
    with raises_error("result_directory_altered", mentions=f"metrics/{part_path.name}"):
        des.Results(format_1_copy)
    with raises_error("result_directory_altered", mentions=f"metrics/{part_path.name}"):
        des.run(format_1_copy / "scenario.yaml", format_1_copy)


def test_scenario_file_that_is_not_utf_8_is_rejected(format_1_copy):
    (format_1_copy / "scenario.yaml").write_bytes("# café".encode("latin-1"))
    with raises_error("result_directory_altered", mentions="scenario.yaml"):
        _ = des.Results(format_1_copy).scenario_text
