"""Helpers that inspect the tables, sentences, figures and errors of `analysis`."""

import base64
import re
from xml.etree import ElementTree

import analysis
from analysis.figures import canvas
from analysis.study.study_view import StudyView
from analysis.text.summary_text import build_answer
from tests.helpers import raises_error


def raises_analysis_error(code, *, key=None, mentions=()):
    """Return `raises_error` for an `AnalysisError`."""
    return raises_error(code, key=key, mentions=mentions, error_type=analysis.AnalysisError)


def get_messages(results, **options):
    """Return the sentences of the answer by code. Several with one code are joined by newlines."""
    messages = {}
    for sentence in build_answer(StudyView(results, **options)).sentences:
        messages.setdefault(sentence.code, []).append(sentence.message)
    return {code: "\n".join(lines) for code, lines in messages.items()}


def get_only_row(table):
    assert len(table) == 1
    return table.iloc[0]


def draw_plot(plot_function, results, *args, **options):
    """Call a public plot function on new axes that pyplot does not manage, and return them."""
    return plot_function(results, *args, ax=canvas.create_detached_axes(), **options)


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def read_report(path):
    """Return the HTML of a report, without the attributes of its table cells."""
    return re.sub("<t([dh]) [^>]*>", r"<t\1>", path.read_text(encoding="utf-8"))


def iter_figure_texts(page):
    """Yield the caption and the SVG text elements of each figure in the HTML `page`."""
    for caption, data in re.findall(r'<img alt="(.*?)" src="data:.*?base64,(.*?)"', page):
        svg = ElementTree.fromstring(base64.b64decode(data))
        yield caption, [node.text or "" for node in svg.iter("{http://www.w3.org/2000/svg}text")]
