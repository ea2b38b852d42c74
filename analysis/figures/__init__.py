"""The implementation of `analysis.plots`. Each `draw_*` function takes axes and a `StudyView`."""
