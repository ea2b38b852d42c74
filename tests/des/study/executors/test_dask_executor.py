"""Studies on a real Dask cluster on the loopback interface."""

import asyncio
import glob
import logging
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

import des
from des.api import drain_progress, run_coroutine_sync
from des.study import retry_policy
from des.study.executors import dask_executor, dask_worker, task_runner
from tests.des.study.helpers import has_exited, read_checkpoints, run_until, wait_until
from tests.helpers import assert_same_results, make_constant_workers, raises_error

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

TIMING_SCENARIO = {"workers": make_constant_workers(1), "stop": {"time": 9}}
GREEDY_PLUGIN = """
import time, des

class Greedy(des.Algorithm):
    def on_arrival(self, job):
        self.ballast = b"x" * 400_000_000
        time.sleep(60)
"""


class Cluster:
    """A Dask scheduler in this process, whose workers are by default in this process too."""

    def __init__(self, local_cluster):
        self.address = local_cluster.scheduler_address
        self.workers = []
        self._local_cluster = local_cluster

    def add_worker(self, worker_class=distributed.Worker, memory_limit=0):
        async def start_worker():
            options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "nthreads": 1}
            return await worker_class(
                self.address, local_directory="cluster", memory_limit=memory_limit, **options
            )

        self.workers.append(self._local_cluster.sync(start_worker))
        return self.workers[-1]

    def add_broken_worker(self):
        """Add a worker that fails every task, since it has lost its disk."""
        shutil.rmtree(self.add_worker().local_directory)

    def remove_workers(self):
        async def close_workers():
            await asyncio.gather(*(worker.close() for worker in self.workers))

        self._local_cluster.sync(close_workers)
        self.workers = []


@pytest.fixture
def cluster(working_directory):
    with distributed.LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address=None,
        silence_logs=logging.CRITICAL,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as local_cluster:
        cluster = Cluster(local_cluster)
        yield cluster
        cluster.remove_workers()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_study_survives_five_replacements_of_all_workers_beside_a_broken_one(
    cluster, slow_scenario_path, slow_flag, monkeypatch
):
    overrides = {"replicates": 1, "stop.updates": 3000}
    scenario = des.Scenario.load(slow_scenario_path, overrides)
    des.run(scenario, "local", jobs=1)
    for name in ("slow.py", "constants.py"):  # The workers must get these from the client.
        slow_scenario_path.with_name(name).unlink()
    monkeypatch.setattr(task_runner, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(dask_worker, "CHUNK_BYTES", 5000)
    slow_flag.touch()

    # The first worker is a daemonic process under a nanny, and is killed with its child running.
    nanny = cluster.add_worker(distributed.Nanny)
    children = []
    checkpoints = set()
    waits = []

    def replace_workers_after_each_checkpoint(progress):
        if not cluster.workers and progress.waiting_for:
            waits.append(progress.waiting_for)
            checkpoints.update(read_checkpoints("dask"))
            if len(waits) == 5:
                slow_flag.unlink()
            cluster.add_broken_worker()
            cluster.add_worker()
        elif cluster.workers and len(waits) < 5 and read_checkpoints("dask") - checkpoints:
            if not waits:
                children.extend(psutil.Process(nanny.pid).children())
                nanny.status = distributed.Status.closing_gracefully  # It must not restart it.
                os.kill(nanny.pid, signal.SIGKILL)
            cluster.remove_workers()

    progress_stream = des.stream(scenario, "dask", scheduler=cluster.address, backend="plain")
    progress = run_coroutine_sync(
        drain_progress(progress_stream, replace_workers_after_each_checkpoint)
    )
    assert (progress.done, progress.failed, progress.waiting_for, len(waits)) == (4, 0, None, 5)
    assert all(cluster.address in message for message in waits)
    assert_same_results("local", "dask")

    assert children
    wait_until(lambda: all(map(has_exited, children)))
    wait_until(lambda: not glob.glob("cluster/*/*/des-*"))


def test_other_version_is_refused_before_anything_is_written(cluster, monkeypatch):
    # The study waits for a first worker, and then rejects it.
    def add_other_worker(progress):
        if not cluster.workers:
            assert cluster.address in progress.waiting_for
            cluster.add_worker().handlers["run"] = lambda **_: {"status": "OK", "result": "0.1"}

    with raises_error("version_mismatch", key="scheduler"):
        run_until(add_other_worker, TIMING_SCENARIO, "waited", scheduler=cluster.address)
    with raises_error("version_mismatch", mentions=cluster.workers[0].address):
        des.run(TIMING_SCENARIO, "out", scheduler=cluster.address)

    monkeypatch.setattr(dask_executor, "CODE_VERSION", "0.1")
    with raises_error("version_mismatch", mentions=cluster.address):
        des.run(TIMING_SCENARIO, "out", scheduler=cluster.address)
    assert not Path("out").exists()


@pytest.mark.slow
def test_memory_limit_is_the_workers_own(cluster, monkeypatch):
    monkeypatch.setattr(dask_executor, "JOIN_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(retry_policy, "_MAX_PROCESS_DEATHS", 1)
    memory_limit = psutil.Process().memory_info().rss + 300_000_000
    with dask.config.set({"distributed.worker.memory.pause": False}):  # It shares this process.
        cluster.add_worker(memory_limit=memory_limit)

    workload = {"workload": {"kind": "quadratic", "dim": 1000}, "step_size": 0.1}
    large_scenario = (
        TIMING_SCENARIO | workload | {"workers": {"a": {"count": 30_000, "compute": 1}}}
    )
    with raises_error("out_of_memory", key="scheduler", mentions=f"{memory_limit / 1e9:.2f} GB"):
        des.run(large_scenario, "out", scheduler=cluster.address)

    # No estimate knows of a plug-in's memory. Its run fails, and the worker goes on.
    Path("greedy.py").write_text(GREEDY_PLUGIN)
    scenario = TIMING_SCENARIO | {"algorithm": "greedy.py:Greedy"}
    with raises_error("all_runs_failed", mentions="--memory-limit", error_type=des.RunError):
        des.run(scenario, "out", scheduler=cluster.address)
    assert cluster.workers[0].status is distributed.Status.running
