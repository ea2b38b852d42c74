"""At most one process writes a result directory, whether or not its file system has locks."""

import errno
import json
import os
import socket
from contextlib import contextmanager

import pytest

import des
from des.results import layout
from des.results.directory_lock import DirectoryLock
from tests.des.study.helpers import run_until
from tests.helpers import make_constant_workers, raises_error

fcntl = pytest.importorskip("fcntl")

SCENARIO = {"workers": make_constant_workers(1, 2), "stop": {"time": 4}}
UNUSED_PID = 2**31 - 2


def break_flock(monkeypatch, error_number):
    def reject_lock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", reject_lock)


@contextmanager
def hold_lock(directory):
    lock = DirectoryLock(directory)
    try:
        lock.acquire()
        yield lock
    finally:
        lock.release()


@pytest.mark.parametrize("error_number", [None, errno.ENOLCK, errno.ENOSYS, 524])
def test_only_one_writer_runs_at_a_time(working_directory, monkeypatch, error_number):
    if error_number:
        break_flock(monkeypatch, error_number)
    directory = working_directory / "out"
    directory.mkdir()
    with hold_lock(directory) as lock:
        with raises_error("output_directory_locked", key="out"):
            des.run(SCENARIO, directory)
        lock.verify()
    assert des.run(SCENARIO, directory).manifest["complete"]


@pytest.mark.parametrize(
    ("host", "holder_has_flock", "has_flock", "should_run"),
    [
        ("node7", True, True, True),
        ("node7", True, False, False),
        ("node7", False, True, False),
        ("node7", False, False, False),
        (socket.gethostname(), False, False, True),
    ],
    ids=range(5),
)
def test_recorded_holder_is_replaced_only_if_it_is_known_to_have_ended(
    working_directory, monkeypatch, host, holder_has_flock, has_flock, should_run
):
    if not has_flock:
        break_flock(monkeypatch, errno.ENOLCK)
    holder_path = working_directory / layout.LOCK_HOLDER_FILE
    holder = {"host": host, "pid": UNUSED_PID, "has_os_lock": holder_has_flock, "token": "1"}
    holder_path.write_text(json.dumps(holder))
    if not should_run:
        mentions = [host, str(UNUSED_PID), str(holder_path)]
        with raises_error("output_directory_locked", mentions=mentions):
            des.run(SCENARIO, working_directory)
        holder_path.unlink()
    with hold_lock(working_directory) as lock:
        lock.verify()
    assert not holder_path.exists()


def test_writer_stops_once_its_lock_is_taken_over(working_directory, monkeypatch):
    # A lock that each machine grants locally does not exclude a writer on another one.
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    second_lock = DirectoryLock(working_directory / "out")

    def take_over_lock(_):
        if not second_lock._holder:
            second_lock.acquire()

    with raises_error("output_directory_lock_lost", key="out"):
        run_until(take_over_lock, SCENARIO, "out")
    second_lock.verify()
    second_lock.release()
    assert des.Results("out").runs.empty
