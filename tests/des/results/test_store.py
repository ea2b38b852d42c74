"""Keeping a result directory consistent when writes fail or the power does."""

import errno
import os
import stat
from pathlib import Path

import pandas as pd
import pytest

import des
from des.results import atomic_write
from tests.des.study.helpers import DIGITS_STUDY
from tests.helpers import TABLES, assert_same_results, make_constant_workers, raises_error

SCENARIO = {"workers": make_constant_workers(1, 2), "stop": {"time": 4}}


def test_directory_with_other_files_is_left_unchanged(working_directory):
    (working_directory / "manifest.json").write_text("{}")
    with raises_error("output_directory_not_empty", key="out"):
        des.run(DIGITS_STUDY, working_directory)
    assert os.listdir(working_directory) == ["manifest.json"]


@pytest.mark.slow
@pytest.mark.parametrize("successful_write_count", [3, 10, 12, 15, 17])
def test_directory_can_be_resumed_after_a_full_disk(
    working_directory, monkeypatch, successful_write_count
):
    scenario = DIGITS_STUDY | {"replicates": 1, "stop": {"time": 5}}
    (working_directory / "out").mkdir()
    original_fsync = os.fsync
    descriptors = []

    def sync_until_disk_is_full(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            descriptors.append(descriptor)
        if len(descriptors) > successful_write_count:
            raise OSError(errno.ENOSPC, "No space left on device")
        original_fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(os, "fsync", sync_until_disk_is_full)
        des.run(scenario, str(working_directory / "out"))
    assert caught.value.errno == errno.ENOSPC
    assert str(working_directory / "out") in str(caught.value)
    has_all_tables = successful_write_count > 3
    if has_all_tables:
        for name in TABLES:
            assert pd.read_parquet(f"out/{name}").shape[1] > 3
    assert_same_results(des.run(scenario, "out").path, des.run(scenario, "clean").path)


def test_commits_are_synced_in_order_and_tables_never_hold_temporary_files(
    format_2_copy, monkeypatch
):
    # A change of a directory is durable once that directory is synced. Both are inode numbers.
    unsynced_directories = set()
    synced_inodes = set()
    commit_count = 0
    original_fsync = os.fsync
    original_replace = os.replace

    def record_fsync(descriptor):
        original_fsync(descriptor)
        synced_inodes.add(os.fstat(descriptor).st_ino)
        unsynced_directories.discard(os.fstat(descriptor).st_ino)

    def check_replace(source, destination):
        nonlocal commit_count
        assert Path(source).parent.name not in TABLES
        synced_inodes.remove(os.stat(source).st_ino)
        assert (format_2_copy / "runs").stat().st_ino not in unsynced_directories
        if destination.name == "runs.parquet":
            assert not unsynced_directories
            assert (format_2_copy / "replaced/1/events").stat().st_ino in synced_inodes
            commit_count += 1
        original_replace(source, destination)
        unsynced_directories.add(destination.parent.stat().st_ino)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(os, "replace", check_replace)
    overrides = {"vary.algorithm": ["asgd", "sync"]}
    scenario = des.Scenario.load(format_2_copy / "scenario.yaml", overrides)
    assert len(des.run(scenario, format_2_copy, replace=True).runs) == 4
    assert commit_count > 2
    assert not unsynced_directories


def test_new_directory_is_synced_into_its_parents(working_directory, monkeypatch):
    synced_paths = []
    monkeypatch.setattr(atomic_write, "sync_path", synced_paths.append)
    des.run(SCENARIO, "a/b")
    assert {working_directory, working_directory / "a"} <= set(synced_paths)


def test_file_system_that_cannot_sync_directories_is_accepted(working_directory, monkeypatch):
    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync_only_files)
    assert des.run(SCENARIO, "out").manifest["complete"]


def test_replacing_a_file_that_is_in_use_is_retried(working_directory, monkeypatch):
    original_replace = os.replace
    remaining_refusals = 3

    def refuse_replace(source, destination):
        nonlocal remaining_refusals
        if remaining_refusals:
            remaining_refusals -= 1
            raise PermissionError(errno.EACCES, "Access is denied")
        original_replace(source, destination)

    monkeypatch.setattr(os, "replace", refuse_replace)
    monkeypatch.setattr(atomic_write, "_RETRY_DELAYS_SECONDS", [0, 0, 0])
    path = working_directory / "file"
    atomic_write.write_atomic(path, "first")
    remaining_refusals = 4
    with pytest.raises(PermissionError):
        atomic_write.write_atomic(path, "second")
    assert (os.listdir(working_directory), path.read_text()) == (["file"], "first")
