"""Escaping in CSV, Markdown and LaTeX."""

import csv
import html
import io
import re
import shutil
import subprocess

import pandas as pd
import pytest
from markdown_it import MarkdownIt

import analysis
from tests.analysis.result_builders import MARKUP_NAMES, NAN

UNICODE_NAMES = [
    "α ≤ 0.5 ± 1 µs × τ_max",
    "Pécs – Łódź «x»",
    "北京 😀 ∞ *",
    "a--b!`",
    *MARKUP_NAMES,
]


def test_csv_escapes_spreadsheet_expressions():
    table = pd.DataFrame({"@key": ["=1+1", "+a", " -b", "a,b", None], "n": [-1.5] * 5})
    rows = list(csv.reader(io.StringIO(analysis.export(table, "csv"))))
    assert [row[0] for row in rows] == ["'@key", "'=1+1", "'+a", "' -b", "a,b", ""]
    assert rows[1][1] == "-1.5"


def test_markdown_escapes_markup():
    names = [*MARKUP_NAMES, "*a* `b` [c](d) &amp; ~~e~~ \\"]
    text = analysis.export(pd.DataFrame({"name": names}), "markdown")
    page = MarkdownIt().enable(["table", "strikethrough"]).render(text)
    assert re.findall("<td>(.*)</td>", page) == list(map(html.escape, names))


def test_latex_escapes_markup():
    table = pd.DataFrame({"a_b": ["[x] $a$ & 5%", r"\end{x} <"], "n": [0.123456, NAN]})
    assert analysis.export(table, "latex").splitlines()[2:6] == [
        r"a\_b & n \\",
        r"\midrule",
        r"{[}x{]} \$a\$ \& 5\% & 0.1235 \\",
        r"\textbackslash{}end\{x\} \textless{} & -- \\",
    ]


def test_latex_converts_unicode_symbols_to_macros():
    text = analysis.export(pd.DataFrame({"name": UNICODE_NAMES}), "latex")
    assert text.isascii()
    for macro in (r"\alpha", r"\leq", r"\tau"):
        assert macro in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_latex_compiles(tmp_path):
    table = analysis.export(pd.DataFrame({"≥": UNICODE_NAMES}), "latex")
    template = r"\documentclass{article}\usepackage{booktabs}\begin{document}%s\end{document}"
    (tmp_path / "table.tex").write_text(template % table, encoding="ascii")
    arguments = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "table.tex"]
    assert subprocess.run(arguments, cwd=tmp_path, capture_output=True).returncode == 0
