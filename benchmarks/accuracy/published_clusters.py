"""The simulator's predictions against published measurements of two clusters.

It uses only the public interface, so it runs on any release:
`PYTHONPATH=CHECKOUT python -P benchmarks/accuracy/published_clusters.py`.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import des

# The median seconds of an all-reduce, by Mbit/s: four AWS nodes, NCCL over TCP, links shaped with
# tc. From github.com/Adnan082/diloco-measured (Apache-2.0).
RING_SECONDS = {50: 37.46, 200: 8.257, 1000: 1.505, 5000: 0.3174}
RING_MESSAGE_BYTES = 123_386_880

# The median updates per second with 1 to 8 workers and one parameter server, on Google Cloud.
# From github.com/cake-lab/CM-DARE (Li, Walls and Guo, ICDCS 2020; Apache-2.0).
SERVER_UPDATE_RATES = {
    "K80 ResNet-15": [9.89, 18.86, 28.40, 37.80, 46.92, 57.36, 64.35, 75.67],
    "K80 ResNet-32": [4.51, 9.05, 13.54, 18.12, 22.44, 26.90, 31.41, 36.03],
    "K80 Shake-Shake small": [2.53, 5.10, 7.63, 10.07, 12.62, 15.05, 17.43, 19.86],
    "K80 Shake-Shake big": [0.68, 1.35, 2.05, 2.64, 3.31, 3.96, 4.36, 4.97],
    "P100 ResNet-15": [21.08, 46.76, 62.05, 78.43, 91.97, 95.42, 95.74, 104.85],
    "P100 ResNet-32": [11.46, 22.60, 34.64, 40.70, 44.49, 43.99, 47.11, 43.10],
    "P100 Shake-Shake small": [6.75, 13.66, 19.54, 24.79, 27.25, 27.44, 28.37, 27.00],
    "P100 Shake-Shake big": [2.10, 3.97, 4.95, 6.03, 6.18, 5.98, 4.62, 6.49],
}
PREDICTED_WORKER_COUNTS = range(2, 8)  # the rates with 1 and 8 workers are used for fitting
# With constant times the schedule repeats every round. This is a multiple of every worker count.
_SERVER_UPDATE_COUNT = 420


def simulate_update_rates(
    base_scenario: dict[str, Any], cases: list[dict[str, Any]], update_count: int
) -> np.ndarray:
    """Return each case's updates per second over `update_count` updates, after an equal warm-up."""
    scenario = base_scenario | {
        "stop": {"updates": 2 * update_count},
        "evaluate": {"every_updates": update_count},
        "events": False,
        "vary": {"case": {f"case{index:02}": case for index, case in enumerate(cases)}},
    }
    with tempfile.TemporaryDirectory() as output_directory:
        results = des.run(scenario, output_directory, jobs=1)
        timestamps = results.metrics.pivot(index="run", columns="version", values="evaluated_at")
        timestamps = timestamps.loc[results.runs.sort_values("case")["run"]]
    return update_count / (timestamps[2 * update_count] - timestamps[update_count]).to_numpy()


def compute_ring_errors() -> np.ndarray:
    """Return the relative error of the all-reduce time at each bandwidth.

    Nothing is fitted: the only inputs are the message size and the nominal bandwidth.
    """
    base_scenario = {
        "workers": {"all": {"count": 4, "compute": "1ns"}},
        "server": {"message_size": RING_MESSAGE_BYTES},
        "algorithm": {"kind": "sync", "transport": "ring"},
    }
    cases = [{"workers.all.link": {"bandwidth": f"{mbits}Mbit/s"}} for mbits in RING_SECONDS]
    predicted_seconds = 1 / simulate_update_rates(base_scenario, cases, 1)
    return predicted_seconds / list(RING_SECONDS.values()) - 1


def compute_server_errors() -> np.ndarray:
    """Return the relative errors of the update rate, with axes (model, worker count).

    The server is assumed saturated with 8 workers, which gives `handling_time`. The rate with one
    worker then gives `compute`.
    """
    cases = [
        {
            "workers": {"all": {"count": worker_count, "compute": 1 / rates[0] - 1 / rates[-1]}},
            "server": {"handling_time": 1 / rates[-1]},
        }
        for rates in SERVER_UPDATE_RATES.values()
        for worker_count in PREDICTED_WORKER_COUNTS
    ]
    measured_rates = np.array(list(SERVER_UPDATE_RATES.values()))[:, 1:-1]
    predicted_rates = simulate_update_rates({"algorithm": "asgd"}, cases, _SERVER_UPDATE_COUNT)
    return predicted_rates.reshape(measured_rates.shape) / measured_rates - 1


def main() -> None:
    print(f"dude-des {des.__version__} in {Path(des.__file__).parent}\n\nRing, by Mbit/s")
    for (mbits, seconds), error in zip(RING_SECONDS.items(), compute_ring_errors(), strict=True):
        print(f"{mbits:>24} {seconds * (1 + error):8.4g} s {error:+7.1%}")
    print("\nParameter server, with 2 to 7 workers")
    errors = compute_server_errors()
    for name, model_errors in zip(SERVER_UPDATE_RATES, errors, strict=True):
        print(f"{name:>24}", *(f"{error:+7.1%}" for error in model_errors))
    p100_errors = errors[[name.startswith("P100") for name in SERVER_UPDATE_RATES]]
    print(f"Mean error {abs(errors).mean():.2%}; on the P100 rows {abs(p100_errors).mean():.2%}")


if __name__ == "__main__":
    main()
