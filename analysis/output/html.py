"""The data model of the report, and its rendering with the template page.html."""

import base64
import io
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Concatenate

import jinja2
import pandas as pd
from matplotlib.axes import Axes

from analysis.figures import canvas

_MAX_ROW_COUNT = 1000
_MAX_UNWRAPPED_LENGTH = 24  # A cell with more characters may wrap anywhere.
_REM_PER_CHARACTER = 0.5
_REM_PER_CELL = 1.0
_WIDTH_STEP_REM = 5  # Widths are rounded up, so that tables share CSS container queries.
_INTERVAL_SEPARATOR = re.compile(r" (?=[±[])")  # The space before an interval may wrap.


@dataclass
class ReportTable:
    """A table of text cells."""

    caption: str
    cells: pd.DataFrame
    note: str = ""

    @property
    def width(self) -> int:
        """The estimated width in rem. In a narrower container, the rows are stacked as blocks."""
        character_count = 0
        for heading, column in self.cells.head(_MAX_ROW_COUNT).items():
            lines = [line for cell in column for line in _INTERVAL_SEPARATOR.split(str(cell))]
            max_length = max(map(len, [*str(heading).split(), *lines]), default=0)
            character_count += min(max_length, _MAX_UNWRAPPED_LENGTH)
        width = _REM_PER_CHARACTER * character_count + _REM_PER_CELL * len(self.cells.columns)
        return _WIDTH_STEP_REM * math.ceil(width / _WIDTH_STEP_REM)


@dataclass(frozen=True)
class ReportFigure:
    """A rendered figure. Equality ignores `note`, so that duplicates can be removed."""

    caption: str
    svg_base64: str
    note: str = field(default="", compare=False)

    def with_note(self, note: str) -> ReportFigure:
        return replace(self, note=note)


@dataclass
class ReportSection:
    """A titled group of figures. The tables of all sections are shown after the last figure."""

    title: str
    note: str = ""
    tables: list[ReportTable] = field(default_factory=list)
    figures: list[ReportFigure] = field(default_factory=list)


@dataclass
class ReportPage:
    """The content of the report.

    Attributes:
        name: The title.
        study_size: The numbers of runs, algorithms, cases and seeds.
        conclusions: The conclusions of the `Answer`.
        explanations: Its explanations.
        warnings: Its warnings.
        main_figure: The figure beside them, or None.
        assumptions: Lines by topic.
        sections: The remaining figures and the tables.
        scenario_text: The scenario as YAML.
        environment: The backend, the device and the library versions, by name.
    """

    name: str
    study_size: str
    conclusions: list[str]
    explanations: list[str]
    warnings: list[str]
    main_figure: ReportFigure | None
    assumptions: dict[str, list[str]]
    sections: list[ReportSection]
    scenario_text: str
    environment: dict[str, object]


def render_figure[**P](
    caption: str, draw: Callable[Concatenate[Axes, P], None], *args: P.args, **kwargs: P.kwargs
) -> ReportFigure:
    """Call `draw(ax, *args, **kwargs)` on new axes, and return the result as an SVG figure."""
    svg = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser renders the text.
        ax = canvas.draw_figure(canvas.create_detached_axes(narrow=True), draw, *args, **kwargs)
        canvas.save_figure(ax, svg, "svg", keep_text=True)
    return ReportFigure(caption, base64.b64encode(svg.getvalue()).decode())


def render_page(page: ReportPage) -> str:
    """Return `page` as a self-contained HTML document."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("analysis.output", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        page=page,
        sections=[section for section in page.sections if section.figures],
        tables=[table for section in page.sections for table in section.tables],
        max_row_count=_MAX_ROW_COUNT,
        max_unwrapped_length=_MAX_UNWRAPPED_LENGTH,
    )
