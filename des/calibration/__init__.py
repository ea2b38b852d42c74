"""Calibration: building a scenario from the job log of a real cluster."""

from des.calibration.api import Calibration, calibrate

__all__ = ["Calibration", "calibrate"]
