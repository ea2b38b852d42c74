"""The worker of the reference loop: local steps, clipping and top-k compression, in NumPy."""

import math
from typing import NamedTuple

import numpy as np

FEDAVG_KINDS = ("fedavg", "fedprox", "fedadam", "scaffold")
DILOCO_KINDS = ("diloco", "async_diloco")
ADAMW_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "weight_decay": 0.01}


def compute_local_steps(options, shard_sizes, batch_size, step_times):
    """Return each worker's number of local steps. `step_times` are their mean times per step."""
    kind = options["kind"]
    uses_epochs = "local_epochs" in options or kind in FEDAVG_KINDS
    if uses_epochs and "local_steps" not in options:
        epochs = options.get("local_epochs", 1)
        step_counts = [math.ceil(epochs * size / batch_size) for size in shard_sizes]
    else:
        default = 500 if kind in DILOCO_KINDS else 1
        step_counts = [options.get("local_steps", default)] * len(shard_sizes)
    if not options.get("balance_steps"):
        return step_counts
    return [
        max(1, int(count * min(step_times) / time))
        for count, time in zip(step_counts, step_times, strict=True)
    ]


class ReferenceLocalOptimizer:
    """SGD with momentum, or AdamW, with the defaults of the algorithm in `algorithm_options`."""

    def __init__(self, algorithm_options):
        kind = algorithm_options["kind"]
        defaults = {"kind": "sgd", "momentum": 0, "keep_state": kind not in FEDAVG_KINDS}
        defaults |= ADAMW_DEFAULTS
        if kind in DILOCO_KINDS:
            defaults |= {"kind": "adamw", "beta2": 0.95, "weight_decay": 0.1}
        self.options = defaults | algorithm_options.get("local_optimizer", {})
        self.m = self.v = self.step_count = 0

    def begin_job(self):
        if not self.options["keep_state"]:
            self.m = self.v = self.step_count = 0

    def compute_direction(self, gradient, model):
        options = self.options
        if options["kind"] == "sgd":
            self.m = options["momentum"] * self.m + gradient
            return self.m
        beta1, beta2 = options["beta1"], options["beta2"]
        self.step_count += 1
        self.m = beta1 * self.m + (1 - beta1) * gradient
        self.v = beta2 * self.v + (1 - beta2) * gradient * gradient
        m_hat = self.m / (1 - beta1**self.step_count)
        v_hat = self.v / (1 - beta2**self.step_count)
        return m_hat / (np.sqrt(v_hat) + options["epsilon"]) + options["weight_decay"] * model


class TrainingResult(NamedTuple):
    message: np.ndarray
    uncorrected_gradient: np.ndarray


class ReferenceWorker:
    """One worker. `compute_gradient(model, batch_index)` evaluates one of its mini-batches."""

    def __init__(self, options, step_count, compute_gradient):
        self.options = options
        self.step_count = step_count
        self.compute_gradient = compute_gradient
        self.optimizer = ReferenceLocalOptimizer(options)
        self.proximal = options.get("proximal", 0.1 if options["kind"] == "fedprox" else 0)
        self.residual = 0

    def train(self, job_index, sent_model, step_size, correction):
        model = sent_model
        direction_sum = gradient_sum = 0
        self.optimizer.begin_job()
        for batch_index in range(job_index * self.step_count, (job_index + 1) * self.step_count):
            proximal_term = self.proximal * (model - sent_model)
            gradient = self.compute_gradient(model, batch_index) + proximal_term
            direction = self.optimizer.compute_direction(gradient + correction, model)
            model = model - step_size * direction
            direction_sum = direction_sum + direction
            gradient_sum = gradient_sum + gradient
        message = self.clip_sum(direction_sum)
        if "local_step_size" in self.options:
            message = message / self.step_count
        return TrainingResult(self.compress_message(message), gradient_sum / self.step_count)

    def clip_sum(self, direction_sum):
        max_norm = self.options.get("clip", np.inf) * self.step_count
        return direction_sum * min(1, max_norm / np.linalg.norm(direction_sum))

    def compress_message(self, message):
        if "compress" not in self.options:
            return message
        total = message + self.residual
        kept_count = round(self.options["compress"]["fraction"] * len(total))
        min_magnitude = np.sort(np.abs(total))[-kept_count]
        sparse = np.where(np.abs(total) >= min_magnitude, total, 0)
        self.residual = total - sparse
        return sparse
