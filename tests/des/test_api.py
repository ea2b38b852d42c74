"""`run`, `run_async` and `stream`: in scripts, notebooks and event loops."""

import asyncio
import dataclasses
import inspect
import os
import signal
import subprocess
import sys
import threading
import time

import filelock
import pandas as pd
import pytest

import des
from des.api import run_coroutine_sync
from tests.des.study.helpers import DIGITS_STUDY, read_files
from tests.helpers import raises_error

requires_posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals or sockets")

# Some of its runs finish at once, and the others never do.
ENDLESS_STUDY = DIGITS_STUDY | {
    "vary": {"stop.time": [20, 10**8]},
    "evaluate": {"every": 1000},
    "replicates": 1,
}
SCRIPT = """
import des

class Custom(des.Algorithm):
    def on_arrival(self, job):
        self.server.step(job.gradient)
        self.server.send(job.worker)

scenario = {"workers": {"a": {"compute": 1}}, "algorithm": Custom, "stop": {"time": 7}}
print(des.run(scenario | {"replicates": 2}, "out", jobs=2).runs["updates"].tolist())
"""


@pytest.mark.parametrize("function", [des.run, des.run_async, des.stream])
def test_docstring_describes_every_argument(function):
    for name in inspect.signature(function).parameters:
        assert f"\n    {name}: " in inspect.getdoc(function)


def test_docstring_describes_every_field_of_progress():
    for field in dataclasses.fields(des.Progress):
        assert f"\n    {field.name}: " in inspect.getdoc(des.Progress)


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [("backend", "cuda", "invalid_value"), ("jobs", 1025, "out_of_range")],
)
def test_invalid_argument_is_rejected(working_directory, name, value, code):
    with raises_error(code, key=name, mentions=str(value)):
        des.run(DIGITS_STUDY, "out", **{name: value})
    assert not (working_directory / "out").exists()


@pytest.mark.slow
def test_run_async_does_not_block_the_loop_and_stops_when_cancelled(working_directory):
    async def run_and_cancel():
        task = asyncio.create_task(des.run_async(ENDLESS_STUDY, "out", jobs=1))
        while not (working_directory / "out").exists() or len(pd.read_parquet("out/metrics")) < 8:
            await asyncio.sleep(0.05)  # This never returns if the study blocks the loop.
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        expected_files = read_files(working_directory / "out")
        time.sleep(0.6)
        assert read_files(working_directory / "out") == expected_files
        with filelock.FileLock("out/.lock", blocking=False):
            assert not des.Results("out").manifest["complete"]

    asyncio.run(run_and_cancel())


def test_run_works_inside_a_running_loop(working_directory):
    async def run_study():
        return des.run(DIGITS_STUDY, "inside a running loop")

    assert len(asyncio.run(run_study()).runs) == 6


def test_stream_yields_progress_and_every_metric_row(working_directory):
    async def collect_progress():
        return [progress async for progress in des.stream(DIGITS_STUDY, "out")]

    snapshots = asyncio.run(collect_progress())
    first, *_, last = snapshots
    assert (first.fraction, first.done, first.runs) == (0, 0, 6)
    assert (last.fraction, last.done, last.runs) == (1, 6, 6)
    actual = sorted((row["run"], row["loss"]) for item in snapshots for row in item.metrics)
    assert actual == sorted(des.Results("out").metrics[["run", "loss"]].itertuples(index=False))


@pytest.mark.slow
def test_script_needs_no_main_guard_and_may_shadow_the_analysis_package(working_directory):
    (working_directory / "script.py").write_text(SCRIPT)
    (working_directory / "analysis.py").write_text("raise SystemExit('the wrong module')")
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("[7, 7]\n", "")


@pytest.mark.slow
@requires_posix
def test_run_works_in_a_jupyter_kernel(working_directory):
    from jupyter_client.manager import KernelManager

    outputs = []

    def record_output(message):
        outputs.append(message["content"].get("text", ""))

    manager = KernelManager(transport="ipc")
    manager.start_kernel(cwd=str(working_directory))
    client = manager.client()
    try:
        client.wait_for_ready(120)
        reply = client.execute_interactive(SCRIPT, timeout=120, output_hook=record_output)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert (reply["content"]["status"], "".join(outputs)) == ("ok", "[7, 7]\n")


@requires_posix
def test_sigint_on_another_thread_cancels_the_coroutine(request):
    # A shell starts a background job with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    finished = threading.Event()

    async def send_sigint_and_sleep():
        await asyncio.sleep(0.05)  # until the main thread is waiting
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        await asyncio.sleep(10)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        run_coroutine_sync(send_sigint_and_sleep())
    assert not finished.is_set()
