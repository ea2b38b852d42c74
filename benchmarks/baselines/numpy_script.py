"""The NumPy loop as a standalone script with 50 evaluations: `DATA_DIRECTORY MODEL UPDATES`.

Its whole process is timed, so it reads Fashion-MNIST itself and does not import the simulator.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

from benchmarks.baselines import numpy_loop
from benchmarks.harness.cases import BENCHMARK_CASES, DEFAULT_CLUSTER

type Split = tuple[np.ndarray, np.ndarray]  # inputs and labels

_EVALUATION_COUNT = 50
_EVALUATION_BATCH_SIZE = 2000
_IMAGE_HEADER_BYTES = 16
_LABEL_HEADER_BYTES = 8
_LOGIT_FUNCTIONS = {
    "softmax": numpy_loop.compute_softmax_logits,
    "mlp": numpy_loop.compute_mlp_logits,
}


def _read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def read_split(directory: Path, prefix: str) -> Split:
    """Read the IDX files in `directory` whose names start with `prefix`."""
    pixels = _read_idx(directory / f"{prefix}-images-idx3-ubyte.gz", _IMAGE_HEADER_BYTES)
    labels = _read_idx(directory / f"{prefix}-labels-idx1-ubyte.gz", _LABEL_HEADER_BYTES)
    return np.multiply(pixels.reshape(-1, 784), 1 / 255, dtype=np.float32), labels.astype(int)


def evaluate_model(kind: str, w: np.ndarray, train: Split, test: Split) -> tuple[float, ...]:
    """Return the simulator's metrics: loss, squared gradient norm, test loss and test accuracy."""
    x, y = train
    compute_gradient = numpy_loop.GRADIENT_FUNCTIONS[kind]
    batches = [
        slice(start, start + _EVALUATION_BATCH_SIZE)
        for start in range(0, len(y), _EVALUATION_BATCH_SIZE)
    ]
    losses: list[float] = []
    gradient = sum(compute_gradient(w, x[rows], y[rows], losses) for rows in batches) / len(batches)

    test_x, test_y = test
    test_logits = _LOGIT_FUNCTIONS[kind](w, test_x)
    test_losses: list[float] = []
    numpy_loop.compute_cross_entropy_gradient(test_logits, test_y, test_losses)
    test_accuracy = np.mean(test_logits.argmax(axis=1) == test_y)
    return np.mean(losses), gradient @ gradient, test_losses[0], test_accuracy


def main() -> None:
    data_directory = Path(sys.argv[1])
    case = BENCHMARK_CASES[sys.argv[2]]
    max_update_count = int(sys.argv[3])
    train = read_split(data_directory, "train")
    test = read_split(data_directory, "t10k")
    next_evaluation = 0.0
    for update_count, w in numpy_loop.train(case, DEFAULT_CLUSTER, train):
        if update_count >= next_evaluation:
            print(update_count, *evaluate_model(case.kind, w, train, test))
            next_evaluation += max_update_count / _EVALUATION_COUNT
        if update_count >= max_update_count:
            return


if __name__ == "__main__":
    main()
