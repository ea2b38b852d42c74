"""Line styles. Each algorithm has a unique color, and one of 60 pairs of dashes and a marker."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from matplotlib.colors import hsv_to_rgb, to_hex

from analysis.study.study_view import StudyView
from des.algorithms import BUILT_IN_ALGORITHMS

# Keyword arguments for Matplotlib.
type Style = dict[str, Any]

# The Okabe-Ito palette, without its yellow. It suits the common kinds of color blindness.
BLUE = "#0072B2"
BLACK = "#000000"
VERMILION = "#D55E00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
ORANGE = "#E69F00"
SKY = "#56B4E9"
_PALETTE = [BLUE, BLACK, VERMILION, GREEN, PURPLE, ORANGE, SKY]
GREY = "#777777"

# The order for other lines: the palette, with the colors of `dude`, `sync` and `asgd` last, and
# then the colors that are most distinct from it.
_FALLBACK_COLORS = [
    *(GREEN, PURPLE, ORANGE, SKY, BLUE, VERMILION, BLACK),
    *("#882255", "#999933", "#332288", "#8C510A", "#AA44EE", "#115522", "#EE2266"),
]
# Irrational increments (the golden ratio and √2, modulo 1) give a low-discrepancy sequence.
_HUE_INCREMENT = 0.618034
_BRIGHTNESS_INCREMENT = 0.414214

# The lengths of these two are coprime, so that consecutive style indices use all pairs.
_DASHES = ["-", (0, (5, 2)), (0, (5, 1.5, 1, 1.5)), (0, (1, 1.2)), (0, (4, 1, 1, 1, 1, 1))]
_MARKERS = "os^Dv<>Pp*hd"
# A built-in algorithm's style index is its position here, so its style is equal in all studies.
_BUILT_IN_INDICES = {kind: index for index, kind in enumerate(BUILT_IN_ALGORITHMS)}


def build_algorithm_styles(study_view: StudyView) -> dict[str, Style]:
    """Return the style of each algorithm label. It does not depend on the selection."""
    return _build_styles(_assign_style_indices(study_view.settings["algorithm"].unique()))


def build_sequential_styles(names: Iterable[str]) -> dict[str, Style]:
    """Return a style for each of `names`, for lines that do not represent algorithms."""
    return _build_styles({name: index for index, name in enumerate(names, len(_BUILT_IN_INDICES))})


def to_hollow_style(style: Style) -> Style:
    """Return `style` with an unfilled marker and no line, for a bound or an uncertain point."""
    return style | {"linestyle": "", "markerfacecolor": "white"}


def _assign_style_indices(labels: Iterable[str]) -> dict[str, int]:
    """Give each label the index of its built-in kind if that is free, or else an unreserved one."""
    indices: dict[str, int] = {}
    unreserved_indices = count(len(_BUILT_IN_INDICES))
    for label in sorted(labels):
        index = _BUILT_IN_INDICES.get(label.partition("(")[0])
        if index is None or index in indices.values():
            index = next(unreserved_indices)
        indices[label] = index
    return indices


def _iter_fallback_colors() -> Iterator[str]:
    """Yield an endless sequence of distinct colors."""
    yield from _FALLBACK_COLORS
    for index in count():
        hue = index * _HUE_INCREMENT % 1
        brightness = 0.5 + index * _BRIGHTNESS_INCREMENT % 1 * 0.4
        yield to_hex(tuple(hsv_to_rgb((hue, 0.8, brightness))))


def _assign_colors(style_indices: Iterable[int]) -> dict[int, str]:
    """Give each index a unique color: a built-in's palette color if free, or else a fallback."""
    indices = sorted(style_indices)
    colors: dict[int, str] = {}
    for index in indices:
        palette_color = _PALETTE[index % len(_PALETTE)]
        if index < len(_BUILT_IN_INDICES) and palette_color not in colors.values():
            colors[index] = palette_color
    free_colors = (color for color in _iter_fallback_colors() if color not in colors.values())
    for index in indices:
        if index not in colors:
            colors[index] = next(free_colors)
    return colors


def _build_styles(index_by_label: dict[str, int]) -> dict[str, Style]:
    colors = _assign_colors(index_by_label.values())
    return {
        label: {
            "color": colors[index],
            "linestyle": _DASHES[index % len(_DASHES)],
            "marker": _MARKERS[index % len(_MARKERS)],
            "markersize": 4.5,
            "linewidth": 1.5,
        }
        for label, index in index_by_label.items()
    }
