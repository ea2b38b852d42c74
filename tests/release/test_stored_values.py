"""Scenarios keep the ids, events and losses that release 0.1.0 gave them."""

import hashlib
import json
from pathlib import Path

import pytest

import des

DIRECTORY = Path(__file__).parent
EVENT_COLUMNS = [
    *("sequence", "worker", "sent_at", "delivered_at", "compute_started_at", "compute_ended_at"),
    *("arrived_at", "handled_at", "ended_at", "model_version", "staleness", "outcome"),
    "new_version",
]
WORKER_COLUMNS = [
    *("worker", "slowdown", "jobs", "used_jobs", "compute_time", "network_time", "idle_time"),
    *("down_time", "wasted_time", "server_time", "max_staleness"),
]
QUADRATIC = {"kind": "quadratic", "dim": 6, "condition": 4, "heterogeneity": 2, "noise": 0.5}
DIGITS = {"data": "digits", "dtype": "float64", "batch_size": 8}
ROUND_TIME_WORKERS = {
    "near": {"count": 3, "compute": [1, 1, 2]},
    "far": {"count": 2, "compute": [1, 3], "link": 0.5},
}
RANDOM_TIME_WORKERS = {
    "fast": {
        "count": 3,
        "compute": {"kind": "lognormal", "mean": {"from": 0.5, "to": 1}, "std": 0.3},
        "link": {"kind": "exponential", "mean": 0.1},
    },
    "slow": {
        "count": 2,
        "compute": [{"kind": "pareto", "p50": 1, "p99": 6}, {"kind": "half_normal", "scale": 2}],
        "slowdown": {"kind": "normal", "mean": 1.5, "std": 0.5},
        "uplink": {"kind": "uniform", "low": 0.1, "high": 0.4, "shift": 0.05},
    },
}
UNRELIABLE_WORKERS = {
    "steady": {"count": 2, "compute": [1, 2], "link": {"drop_probability": 0.15}},
    "spot": {"count": 2, "compute": 1, "link": 0.5, "failures": {"uptime": [6, 9], "downtime": 2}},
    "guest": {"compute": 1, "joins_at": 4, "leaves_at": 30},
}
INCIDENTS = [
    {"at": 5, "duration": 10, "workers": [0, 3], "slowdown": 2},
    {"at": 12, "duration": 0, "workers": 1, "down": True},
    {"at": 20, "duration": 4, "workers": "steady", "down": True},
]

SCENARIOS = {
    "ties": {
        "workers": ROUND_TIME_WORKERS,
        "workload": QUADRATIC,
        "step_size": 0.05,
        "stop": {"time": 40},
        "vary": {
            "algorithm": [
                *("dude", "sync", "asgd", "delay_adaptive", "uniform", "shuffled", "rescaled"),
                *("ringmaster", "rennala", "malenia", "ringleader", "fedbuff", "fedasync"),
                *("ca2fl", "mifa"),
            ]
        },
    },
    "own options": {
        "seed": 7,
        "workers": RANDOM_TIME_WORKERS,
        "workload": QUADRATIC,
        "step_size": 0.1,
        "stop": {"updates": 25},
        "evaluate": {"every_updates": 10},
        "vary": {
            "algorithm": [
                {"kind": "dude", "wait_for": 2, "max_age": 3},
                {"kind": "sync", "wait_for": 4, "deadline": 1.5},
                {"kind": "ringmaster", "threshold": 3},
                {"kind": "rennala", "batch": 3},
                {"kind": "malenia", "threshold": 2},
                {"kind": "fedbuff", "buffer": 3, "staleness_exponent": 0.5},
                {"kind": "fedasync", "mixing": 0.8, "staleness_exponent": 0.5},
                {"kind": "ca2fl", "buffer": 4},
                {"kind": "mifa", "deadline": 2},
            ]
        },
    },
    "outages and losses": {
        "workers": UNRELIABLE_WORKERS,
        "server": {"handling_time": 0.25, "retry_after": 2},
        "incidents": INCIDENTS,
        "workload": QUADRATIC,
        "step_size": 0.05,
        "stop": {"time": 45},
        "vary": {
            "algorithm": [
                {"kind": "dude", "start": "zeros"},
                {"kind": "asgd", "concurrency": 3},
                {"kind": "fedbuff", "buffer": 2},
                "rennala",
            ]
        },
    },
    "shared links": {
        "workers": {
            "wide": {"count": 3, "compute": [1, 1, 2]},
            "narrow": {"count": 2, "compute": 1, "link": {"latency": 0.5, "bandwidth": "1kB/s"}},
        },
        "server": {"message_size": "1kB", "ingress": "2kB/s", "egress": "4kB/s"},
        "stop": {"time": 60},
        "vary": {"algorithm": ["dude", "asgd", "sync", {"kind": "sync", "deadline": 3}]},
    },
    "crashes on shared links": {
        "workers": {
            "all": {
                "count": 6,
                "compute": {"kind": "gamma", "mean": 1, "std": 0.5},
                "link": {"latency": "20ms", "bandwidth": "80Mbit/s", "drop_probability": 0.05},
                "failures": {
                    "uptime": {"kind": "weibull", "mean": 15, "shape": 0.8},
                    "downtime": {"kind": "mixture", "components": [1, 8], "weights": [3, 1]},
                },
            }
        },
        "server": {
            "message_size": "5MB",
            "ingress": "100Mbit/s",
            "egress": "200Mbit/s",
            "handling_time": {"kind": "exponential", "mean": "50ms"},
        },
        "algorithm": "delay_adaptive",
        "replicates": 2,
        "stop": {"time": 90},
    },
    "ring": {
        "workers": {
            "all": {
                "count": 4,
                "compute": {"kind": "exponential", "mean": 1},
                "link": {"latency": "10ms", "bandwidth": "1kB/s"},
            }
        },
        "workload": {"kind": "quadratic", "centers": [4, -3, 1, 0], "curvatures": [2, 4, 1, 1]},
        "algorithm": {"kind": "sync", "transport": "ring"},
        "optimizer": {"momentum": 0.5, "schedule": "cosine"},
        "step_size": [0.02, 5],
        "stop": {"time": 60, "updates": 20},
        "evaluate": {"points": 5},
    },
    "traces": {
        "workers": {
            "replayed": {
                "count": 2,
                "compute": {"kind": "trace", "path": "times.csv", "replay": True},
                "failures": {"path": "outages.csv"},
            },
            "resampled": {"count": 2, "compute": {"kind": "trace", "path": "times.csv"}},
        },
        "algorithm": "ringmaster",
        "stop": {"time": 30},
    },
    "everyone leaves": {
        "workers": {"all": {"count": 3, "compute": [1, 2, 3], "leaves_at": [6, 9, 12]}},
        "algorithm": "asgd",
        "stop": {"updates": 100},
    },
    "softmax, compressed": {
        "workers": ROUND_TIME_WORKERS | {"thin": {"compute": 1, "uplink": {"bandwidth": "2kB/s"}}},
        "workload": {"kind": "softmax", **DIGITS, "partition": "by_label", "gap": False},
        "optimizer": {"schedule": {"kind": "step", "every": 20, "factor": 0.5, "warmup": 4}},
        "step_size": [0.03, 0.1],
        "stop": {"time": 25},
        "evaluate": {"every": 10},
        "vary": {
            "algorithm": [
                {"kind": "dude", "clip": 2},
                {"kind": "asgd", "compress": {"kind": "quantize", "bits": 4}},
                {"kind": "fedbuff", "buffer": 3, "local_steps": 2, "local_step_size": 0.05},
            ]
        },
    },
    "mlp with adam": {
        "workers": RANDOM_TIME_WORKERS,
        "workload": {
            "kind": "mlp",
            **DIGITS,
            "hidden": [12],
            "l2": 0.01,
            "partition": {"kind": "dirichlet", "alpha": 0.5},
        },
        "algorithm": "ringleader",
        "optimizer": {"kind": "adam", "schedule": "inverse_sqrt"},
        "step_size": 0.01,
        "stop": {"updates": 40},
        "evaluate": {"points": 4, "spacing": "log"},
    },
    "cnn": {
        "workers": ROUND_TIME_WORKERS,
        "workload": {"kind": "cnn", **DIGITS, "channels": [3], "kernel": 3, "hidden": [8]},
        "algorithm": "dude",
        "optimizer": {"schedule": "linear"},
        "step_size": 0.05,
        "stop": {"updates": 60},
        "evaluate": {"points": 1},
    },
    "plug-ins": {
        "workers": UNRELIABLE_WORKERS,
        "incidents": INCIDENTS,
        "workload": QUADRATIC,
        "step_size": 0.03,
        "stop": {"time": 40},
        "vary": {
            "algorithm": [
                f"edge_case_plugins.py:{name}"
                for name in (
                    "Pipeline",
                    "Restart",
                    "Watchdog",
                    "Stream",
                    "Forgetful",
                    "Compensated",
                )
            ]
        },
    },
}


def hash_table(table, columns):
    text = table[columns].to_csv(index=False, float_format="%.9f", lineterminator="\n")
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def summarize_runs(results):
    """Return a summary of each run by its id, in the form of stored_values.json."""
    summaries = {}
    for run in results.runs.sort_values(["algorithm", "seed", "step_size"]).itertuples():
        events = results.events[results.events["timeline"] == run.timeline].sort_values("sequence")
        workers = results.workers[results.workers["timeline"] == run.timeline].sort_values("worker")
        summaries[run.run] = {
            "algorithm": run.algorithm,
            "stop_reason": run.stop_reason,
            "updates": run.updates,
            "ended_at": run.ended_at,
            "jobs": len(events),
            "used": int((events["outcome"] == "used").sum()),
            "events": hash_table(events, EVENT_COLUMNS),
            "workers": hash_table(workers, WORKER_COLUMNS),
        }
        if run.loss < float("inf"):
            summaries[run.run]["loss"] = run.loss
    return summaries


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_matches_stored_values(name, tmp_path, monkeypatch):
    monkeypatch.chdir(DIRECTORY / "inputs")
    stored = json.loads((DIRECTORY / "stored_values.json").read_text())[name]
    actual = summarize_runs(des.run(SCENARIOS[name], tmp_path / "out", backend="numpy", jobs=1))
    if name != "plug-ins":  # Their ids depend on how their code is hashed.
        assert list(actual) == list(stored)
    for summary, expected in zip(actual.values(), stored.values(), strict=True):
        if "loss" in expected:
            expected["loss"] = pytest.approx(expected["loss"], rel=1e-9)
        assert summary == expected
