"""Studies in real processes, which are killed or interrupted by signals."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas as pd
import psutil
import pytest

import des
from tests.des.study.helpers import has_exited, read_checkpoints, wait_until
from tests.helpers import TABLES, assert_same_results

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

# `des`, writing checkpoints, parts and commits as often as it can, so that kills hit writes.
FREQUENT_WRITES_MAIN = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
from des.study.executors import task_runner
from des.study import recorder
task_runner.CHECKPOINT_SECONDS = recorder._REFRESH_SECONDS = recorder._MAX_COMMIT_SECONDS = 0
recorder.EVENTS_PER_PART = 100
from des.cli import main
main()
"""
# Ctrl-C arrives after the first child is forked, and before it is sent what to run.
INTERRUPT_AT_FORK_PRELUDE = """
import os, signal, time
from loky.backend import fork_exec

def fork_and_interrupt(*args, fork=fork_exec.fork_exec, **kwargs):
    fork_exec.fork_exec = fork
    pid = fork(*args, **kwargs)
    os.killpg(0, signal.SIGINT)
    time.sleep(1)
    return pid

fork_exec.fork_exec = fork_and_interrupt
"""


@pytest.fixture
def start_des_run(working_directory):
    """Return a function that starts `des run` in a new session, which the fixture kills."""
    processes = []
    (working_directory / "tmp").mkdir()

    def start(*arguments, prelude=""):
        code = prelude + FREQUENT_WRITES_MAIN
        argv = [sys.executable, "-P", "-c", code, "run", *map(str, arguments)]
        environment = os.environ | {
            "PYTHONHASHSEED": str(len(processes)),
            "TMPDIR": str(working_directory / "tmp"),
        }
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            argv, text=True, start_new_session=True, env=environment, **pipes
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process, suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def wait_for_exit(processes):
    for process in processes:
        wait_until(partial(has_exited, process))


def wait_for_new_checkpoint(previous_checkpoints):
    wait_until(lambda: read_checkpoints("out") - previous_checkpoints)


@pytest.mark.slow
def test_results_survive_kills_with_any_process_count_and_hash_seed(
    slow_scenario_path, slow_flag, start_des_run
):
    des.run(slow_scenario_path, "clean", jobs=1)
    slow_flag.touch()
    rng = random.Random(0)
    for process_count in (1, 2, 1):
        checkpoints = read_checkpoints("out")
        process = start_des_run(slow_scenario_path, "--out", "out", "--jobs", process_count)
        wait_for_new_checkpoint(checkpoints)
        time.sleep(rng.uniform(0, 0.4))
        children = psutil.Process(process.pid).children()
        process.kill()
        assert process.wait() == -signal.SIGKILL
        wait_for_exit(children)

        tables = {name: pd.read_parquet(f"out/{name}") for name in TABLES}
        assert not tables["events"].duplicated(["timeline", "sequence"]).any()
        assert not tables["metrics"].duplicated(["run", "version"]).any()
        # No copy of the data is left.
        state_files = {path.suffix for path in Path("out/state").glob("[!.]*")}
        assert (state_files, os.listdir("tmp")) == ({".json", ".npz"}, [])
    assert all(len(tables[name]) for name in ("events", "metrics"))

    slow_flag.unlink()
    process = start_des_run(slow_scenario_path, "--out", "out", "--jobs", 2, "--quiet")
    assert (process.wait(), process.stderr.read()) == (0, "")
    assert_same_results("out", "clean")
    assert os.listdir("out/state") == ["plan.json"]


@pytest.mark.slow
def test_killed_parallel_search_equals_a_sequential_one(
    slow_scenario_path, slow_flag, start_des_run
):
    overrides = {"step_size": "auto", "target.loss": 0.4, "stop": {"updates": 150, "target": True}}
    scenario_path = slow_scenario_path.with_name("search.yaml")
    scenario_path.write_text(des.Scenario.load(slow_scenario_path, overrides).to_yaml())
    sequential = des.run(scenario_path, "one", jobs=1)
    assert {"target", "updates"} <= set(sequential.runs["stop_reason"])

    slow_flag.touch()
    process = start_des_run(scenario_path, "--out", "two", "--jobs", 2, "--quiet")
    wait_until(lambda: any(Path("two/models").glob("*.npy")))
    wait_until(lambda: len(pd.read_parquet("two/runs")))
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert not des.Results("two").manifest["complete"]
    slow_flag.unlink()
    des.run(scenario_path, "two", jobs=2)
    assert_same_results("one", "two")


@pytest.mark.slow
@pytest.mark.parametrize("process_count", [1, 2])
def test_ctrl_c_terminates_all_processes(
    slow_scenario_path, slow_flag, start_des_run, process_count
):
    slow_flag.touch()
    overrides = ["--set", "stop.updates=1e9", "--set", "events=false"]
    options = ["--jobs", process_count, "--backend", "plain"]
    process = start_des_run(slow_scenario_path, "--out", "out", *options, *overrides)
    children = set()
    while not read_checkpoints("out"):  # A child must ignore Ctrl-C at every moment of its start.
        assert process.poll() is None
        for child in psutil.Process(process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "--pipe" in child.cmdline():  # It is not one of loky's resource trackers.
                    children.add(child)
                    child.send_signal(signal.SIGINT)
        time.sleep(0.02)
    assert len(children) == (process_count if process_count > 1 else 0)
    assert not any(map(has_exited, children))
    children.update(psutil.Process(process.pid).children(recursive=True))

    os.killpg(process.pid, signal.SIGINT)  # A terminal signals the whole process group.
    assert process.wait(60) == 130
    _, *messages = process.stderr.read().splitlines()
    assert len(messages) == 1  # No process has printed a traceback.
    assert messages[0].startswith("Interrupted")
    wait_for_exit(children)


@pytest.mark.slow
def test_ctrl_c_as_a_child_starts_prints_one_line(start_des_run):
    Path("s.yaml").write_text("workers: {a: {compute: 1}}\nstop: {time: 9}\nreplicates: 2")
    process = start_des_run("s.yaml", "--jobs", 2, "--quiet", prelude=INTERRUPT_AT_FORK_PRELUDE)
    stdout, stderr = process.communicate(timeout=120)  # It also waits for orphans.
    assert (process.returncode, stdout, len(stderr.splitlines())) == (130, "", 1)
