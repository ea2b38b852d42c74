"""Builders of scenarios with a `torch` workload."""

import numpy as np

from tests.workloads.torch import model_zoo

TRAIN_ROW_COUNT = 80  # The remaining rows of the model zoo's data are the test set.
BATCH_SIZE = 8
STEP_SIZE = 0.2
UPDATE_COUNT = 12


def save_dataset(x, y):
    """Write a training and a test set to the working directory, and return the `data` config."""
    x_train, x_test = np.split(x, [TRAIN_ROW_COUNT])
    y_train, y_test = np.split(y, [TRAIN_ROW_COUNT])
    np.savez("data.npz", x=x_train, y=y_train, x_test=x_test, y_test=y_test)
    return {"kind": "npz", "path": "data.npz"}


def make_scenario(model, data=None, workload=None, **overrides):
    """Return a one-worker scenario. `workload` and `overrides` update its keys at each level."""
    default_workload = {
        "kind": "torch",
        "model": model,
        "data": data or save_dataset(model_zoo.FEATURES, model_zoo.LABELS),
        "batch_size": BATCH_SIZE,
        "dtype": "float64",
    }
    return {
        "workers": {"all": {"compute": 1}},
        "workload": default_workload | (workload or {}),
        "algorithm": "asgd",
        "step_size": STEP_SIZE,
        "stop": {"updates": UPDATE_COUNT},
        "evaluate": {"points": 2},
    } | overrides


def make_case_scenario(case, **overrides):
    """Return the scenario of a `ModelCase`."""
    workload = {"task": case.task}
    if case.custom_loss:
        workload["loss"] = case.custom_loss
    return make_scenario(case.model, save_dataset(case.x, case.y), workload, **overrides)
