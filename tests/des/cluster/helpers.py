"""Scenario fragments and result accessors that the cluster's tests share."""

from tests.helpers import simulate

RING = {"kind": "sync", "transport": "ring"}
LOGNORMAL = {"kind": "lognormal", "mean": 1, "std": 0.5}
FAST_COMPUTE = {"kind": "lognormal", "mean": 0.1, "std": 0.01}
DAILY_FAILURES = {"period": 24, "uptime": 8, "offset": {"kind": "uniform", "low": 0, "high": 24}}


def make_outage(at, duration=None, workers=0):
    return {"at": at, "duration": duration, "workers": workers, "down": True}


def make_phone_scenario(count, failures, stop_time=20, **group_options):
    """Return an ASGD scenario with one group, `phones`, whose jobs take 2 s by default."""
    group = {"count": count, "compute": 2, "failures": failures, **group_options}
    return {"workers": {"phones": group}, "algorithm": "asgd", "stop": {"time": stop_time}}


def get_job_outcomes(result):
    """Return the end time and the outcome of each job, in log order."""
    return list(zip(result.events["ended_at"], result.events["outcome"], strict=True))


def simulate_update_times(**scenario):
    """Run `scenario`, and return the time of each update."""
    metrics = simulate(**scenario, evaluate={"every_updates": 1}).metrics
    return list(metrics["evaluated_at"][1:])
