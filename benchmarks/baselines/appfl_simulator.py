"""APPFL's virtual-time simulator on the same problem, with one local step for each arrival.

APPFL has no DuDe, so it runs FedAsync, which does less work. It is tuned in its favour: no
validation, no logging, no garbage collection after each step, and batches sliced from tensors.
"""

import logging
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
from appfl.agent import ClientAgent, ServerAgent
from appfl.vsim import AsyncSimDriver, ClientProfile
from omegaconf import OmegaConf

from benchmarks.baselines.torch_loop import MODEL_FACTORIES
from benchmarks.harness import cases
from benchmarks.harness.formatting import (
    format_microseconds,
    format_ratios,
    print_header,
    print_row,
)
from benchmarks.harness.measure import CORE_COUNT, measure_interleaved, measure_simulator_rate

_WORKER_COUNT = cases.DEFAULT_CLUSTER.worker_count
_WARMUP_UPDATE_COUNT = 20
_TRIAL_UPDATE_COUNT = 150
_APPROXIMATE_UPDATES_PER_SECOND = 400
_NO_GARBAGE_COLLECTION = {"optimize_memory": False}


class TensorLoader:
    """Samples batches from tensors. It replaces a DataLoader, which would collate row by row."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor, batch_size: int) -> None:
        self.x = x
        self.y = y
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self.y) // self.batch_size

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        while True:
            rows = torch.randint(len(self.y), (self.batch_size,))
            yield self.x.index_select(0, rows), self.y[rows]


def _build_client(case: cases.BenchmarkCase, worker: int, log_directory: str) -> ClientAgent:
    x, y = (
        torch.from_numpy(array[worker::_WORKER_COUNT].copy())
        for array in cases.load_training_arrays(case.kind)
    )

    class Client(ClientAgent):
        model = MODEL_FACTORIES[case.kind]()
        metric = staticmethod(lambda *_: 0.0)
        loss_fn = torch.nn.CrossEntropyLoss()

        def _load_data(self) -> None:
            self.train_dataset = torch.utils.data.TensorDataset(x, y)
            self.val_dataset = None

    train_config = {
        "trainer": "VanillaTrainer",
        "mode": "step",
        "num_local_steps": 1,
        "optim": "SGD",
        "optim_args": {"lr": case.step_size},
        "logging_output_dirname": log_directory,
        **_NO_GARBAGE_COLLECTION,
    }
    config = {"client_id": str(worker), "train_configs": train_config, **_NO_GARBAGE_COLLECTION}
    client = Client(OmegaConf.create(config))
    client.trainer.train_dataloader = TensorLoader(x, y, case.batch_size)
    return client


def _build_server(case: cases.BenchmarkCase, update_count: int, log_directory: str) -> ServerAgent:
    class Server(ServerAgent):
        def _load_model(self) -> None:
            self.model = MODEL_FACTORIES[case.kind]()

    config = {
        "num_clients": _WORKER_COUNT,
        "num_global_epochs": update_count,
        "scheduler": "AsyncScheduler",
        "scheduler_kwargs": _NO_GARBAGE_COLLECTION,
        "aggregator": "FedAsyncAggregator",
        "aggregator_kwargs": _NO_GARBAGE_COLLECTION,
        "logging_output_dirname": log_directory,
        **_NO_GARBAGE_COLLECTION,
    }
    return Server(OmegaConf.create({"server_configs": config, "client_configs": {}}))


def measure_appfl_rate(case: cases.BenchmarkCase, thread_count: int, update_count: int) -> float:
    """Return APPFL's jobs per second over `update_count` updates."""
    torch.set_num_threads(thread_count)
    with tempfile.TemporaryDirectory() as log_directory:
        clients = [_build_client(case, worker, log_directory) for worker in range(_WORKER_COUNT)]
        profiles = {
            str(worker): ClientProfile(mean_seconds)
            for worker, mean_seconds in enumerate(cases.DEFAULT_CLUSTER.mean_compute_times)
        }
        server = _build_server(case, update_count, log_directory)
        logger = logging.getLogger(__name__)
        driver = AsyncSimDriver(
            server, clients, profiles, _WORKER_COUNT, logger, base_step_time=1.0
        )
        start_time = time.perf_counter()
        driver.run()
        job_count = update_count + _WORKER_COUNT  # includes those in flight at the end
        return job_count / (time.perf_counter() - start_time)


def compare_with_appfl(repeat_count: int, seconds: float) -> None:
    """Print a table of APPFL's time per update and the simulator's."""
    logging.disable(logging.WARNING)
    print_header("against APPFL", "APPFL threads", "APPFL, µs", "simulator, µs", "ratio")
    for name in ("softmax", "mlp"):
        case = cases.BENCHMARK_CASES[name]
        measure_appfl_rate(case, 1, _WARMUP_UPDATE_COUNT)
        thread_count = max(
            {1, CORE_COUNT}, key=partial(measure_appfl_rate, case, update_count=_TRIAL_UPDATE_COUNT)
        )
        update_count = int(_APPROXIMATE_UPDATES_PER_SECOND * seconds)
        appfl_rates, simulator_rates = measure_interleaved(
            repeat_count,
            partial(measure_appfl_rate, case, thread_count, update_count),
            partial(measure_simulator_rate, cases.build_scenario(case), seconds),
        )
        print_row(
            name,
            thread_count,
            format_microseconds(appfl_rates),
            format_microseconds(simulator_rates),
            format_ratios(simulator_rates, appfl_rates),
        )
