"""A discrete-event simulator of asynchronous distributed SGD."""

from des.version import VERSION
lazy from des.algorithms.common.rounds import Rounds
lazy from des.api import RunError, run, run_async, stream
lazy from des.calibration import Calibration, calibrate
lazy from des.results.reader import Results
lazy from des.scenario.scenario import Scenario
lazy from des.server.algorithm import Algorithm
lazy from des.server.job import Job
lazy from des.study.execution import Progress
lazy from des.tape.jit import jit
lazy from workloads.common.errors import InputError
lazy from workloads.common.units import Duration
lazy from workloads.models.custom_workload import Workload
lazy from workloads.plugins.option_files import OutputPath

__version__ = VERSION

__all__ = [
    "Algorithm",
    "Calibration",
    "Duration",
    "InputError",
    "Job",
    "OutputPath",
    "Progress",
    "Results",
    "Rounds",
    "RunError",
    "Scenario",
    "Workload",
    "calibrate",
    "jit",
    "run",
    "run_async",
    "stream",
]
