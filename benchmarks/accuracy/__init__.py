"""Checks of predictions and searches against measurements, grids and closed forms."""
