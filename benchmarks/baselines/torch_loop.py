"""DuDe as an idiomatic heapq and PyTorch loop."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.harness.cases import (
    LINK_SECONDS,
    TRANSFORMER_CASES,
    BenchmarkCase,
    Cluster,
    load_training_arrays,
    scale_step_size,
)
from benchmarks.harness.torch_models import build_cnn, build_mlp
from scenarios.tiny_transformer import Transformer

MODEL_FACTORIES: dict[str, Callable[[], nn.Module]] = {
    "logistic": lambda: nn.Linear(123, 1),
    "softmax": lambda: nn.Linear(784, 10),
    "mlp": build_mlp,
    "cnn": build_cnn,
    "transformer": Transformer,
    "transformer-dropout": lambda: Transformer(dropout=0.1),
}
_UPDATES_PER_YIELD = 10
_UPDATES_PER_GPU_SYNC = 100


def compute_next_byte_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(
    case: BenchmarkCase, cluster: Cluster, device: str = "cpu"
) -> Iterator[tuple[int, nn.Module]]:
    """Yield the update count and the model every 10 updates."""
    x, y = (torch.from_numpy(array).to(device) for array in load_training_arrays(case.kind))
    compute_loss = nn.functional.cross_entropy
    if case.kind == "logistic":
        y = y.float()[:, None]
        compute_loss = nn.functional.binary_cross_entropy_with_logits
    elif case.kind in TRANSFORMER_CASES:
        x = x.long()
        compute_loss = compute_next_byte_loss
    model = MODEL_FACTORIES[case.kind]().to(device)
    parameters = list(model.parameters())
    worker_count = cluster.worker_count
    step_size = scale_step_size(case, cluster)
    sigma = cluster.compute_sigma
    mean_times = cluster.mean_compute_times
    shards = torch.randperm(len(y), device=device).tensor_split(worker_count)
    gradient_sum = [torch.zeros_like(parameter) for parameter in parameters]
    latest_gradients = [list(map(torch.zeros_like, parameters)) for _ in range(worker_count)]
    arrivals: list[tuple[float, int, tuple[Tensor, ...]]] = []  # a heap: time, worker, gradient

    def dispatch_job(worker: int, now: float) -> None:
        shard = shards[worker]
        rows = shard[torch.randint(len(shard), (case.batch_size,), device=device)]
        batch = x.index_select(0, rows)
        if case.kind == "cnn":
            batch = batch.view(-1, 28, 28, 1).permute(0, 3, 1, 2)  # channels-last strides
        gradient = torch.autograd.grad(compute_loss(model(batch), y[rows]), parameters)
        latency = random.expovariate(1 / LINK_SECONDS) + random.expovariate(1 / LINK_SECONDS)
        compute_time = random.lognormvariate(math.log(mean_times[worker]) - sigma**2 / 2, sigma)
        heapq.heappush(arrivals, (now + latency + compute_time, worker, gradient))

    for worker in range(worker_count):
        dispatch_job(worker, 0.0)
    for update_count in itertools.count(1):
        now, worker, gradient = heapq.heappop(arrivals)
        with torch.no_grad():
            torch._foreach_add_(gradient_sum, gradient)
            torch._foreach_sub_(gradient_sum, latest_gradients[worker])
            torch._foreach_add_(parameters, gradient_sum, alpha=-step_size / worker_count)
        latest_gradients[worker] = gradient
        dispatch_job(worker, now)
        if update_count % _UPDATES_PER_YIELD == 0:
            if device != "cpu" and update_count % _UPDATES_PER_GPU_SYNC == 0:
                torch.cuda.synchronize()
            yield update_count, model
