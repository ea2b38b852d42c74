"""The HTML report: its structure, its escaping, and its layout in a browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import analysis
import des
from tests.analysis.helpers import get_messages, iter_figure_texts, read_report
from tests.analysis.result_builders import (
    INF,
    MARKUP_NAMES,
    NAN,
    TARGET,
    make_failed_run,
    make_markup_results,
    make_results,
    make_run,
    make_seed_runs,
)

STALLED_COLUMNS = {
    "stop_reason": "stalled",
    "stop_detail": "all are down",
    "updates": 0,
    "gradients": 0,
}
# Loads the report at two widths. The report's own content security policy forbids scripts.
PROBE_PAGE = """<iframe src="report.html" style="width: 360px"></iframe>
<iframe src="report.html" style="width: 1400px"></iframe><script>
onload = () => document.title = JSON.stringify([...document.querySelectorAll("iframe")].map(f => {
  const page = f.contentDocument, root = page.documentElement;
  const loadedImages = [...page.images].filter(image => image.naturalWidth);
  return [root.scrollWidth <= root.clientWidth, loadedImages.length];
}));</script>"""
CHROMIUM_FLAGS = [
    "--headless",
    "--dump-dom",
    "--enable-logging=stderr",
    "--allow-file-access-from-files",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def markup_report(tmp_path_factory):
    """Return the path of a report whose names contain markup."""
    return analysis.write_report(make_markup_results(tmp_path_factory.mktemp("out")))


@pytest.mark.slow
def test_markup_in_names_is_escaped(markup_report):
    page = read_report(markup_report)
    assert not re.search("<(b|i|script)>", page)
    assert all(f"<td>{html.escape(name)}</td>" in page for name in MARKUP_NAMES)
    figures = dict(iter_figure_texts(page))
    assert {"Loss against time", "Staleness", "The first jobs", "The label split"} <= set(figures)
    for texts in figures.values():
        # A name that was parsed as mathtext would be split into single glyphs.
        assert all(any(text.startswith(name) for text in texts) for name in MARKUP_NAMES)
        assert any("$c$<i>" in text for text in texts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runs", "options", "pattern_by_code"),
    [
        ([make_run(drop_time=7)], {"target": TARGET}, {"single_setting": r"loss ≤ 0\.5\D+7 s"}),
        (
            [make_run(loss=NAN, step_size=NAN)],
            {"workload": None},
            {"single_setting": r"\b1 gradients", "timing_only": ""},
        ),
        ([make_run(curve={0: INF})], {}, {"single_setting": "dude diverged.*1 of 1"}),
        (
            [make_run(curve={0: 1.0}, **STALLED_COLUMNS)],
            {},
            {"runs_stalled": "1 of 1.*all are down"},
        ),
        ([make_failed_run()], {}, {"all_runs_failed": "", "runs_failed": "injected error"}),
        (
            [
                *make_seed_runs("dude", step_size=[0.1, 0.2], loss=[0.1, INF]),
                make_failed_run("sync"),
            ],
            {"is_complete": False, "target": {"loss": 0.01}},
            {"unfinished_study": "", "runs_diverged": "1 of 3", "grid_edge": "smallest.*dude"},
        ),
    ],
    ids=["single", "timing only", "diverged", "stalled", "failed", "unfinished"],
)
def test_report_opens_with_the_answer(tmp_path, runs, options, pattern_by_code):
    results = make_results(runs, tmp_path, **options)
    page = read_report(analysis.write_report(results))
    opening = html.unescape(page[: page.index("<nav>")])
    messages = get_messages(results)
    for code, pattern in pattern_by_code.items():
        assert re.search(pattern, messages[code])
        assert messages[code] in opening
    assert not re.search(r"<td>[^<]*\b(nan|None|inf)\b", page)


@pytest.mark.slow
def test_main_figure_and_assumptions_precede_all_tables(working_directory):
    scenario = {
        "workers": {"remote": {"count": 3, "compute": "2s", "link": {"bandwidth": "100Mbit/s"}}},
        "server": {"message_size": "2GB"},
        "stop": {"time": "1h"},
    }
    results = des.run(scenario, "out")
    page = read_report(analysis.write_report(results))
    conclusion = get_messages(results)["single_setting"]
    parts = [conclusion, "<img", 'class="assumptions"', "3 workers", "100 Mbit/s", "2 GB"]
    offsets = [*map(page.index, parts), page.rindex("<img"), page.index("<table")]
    assert offsets == sorted(offsets)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_report_fits_the_viewport_and_makes_no_request(markup_report, tmp_path):
    probe_path = markup_report.with_name("probe.html")
    probe_path.write_text(PROBE_PAGE)
    arguments = ["chromium", *CHROMIUM_FLAGS, f"--user-data-dir={tmp_path}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        arguments.append("--no-sandbox")
    process = subprocess.run(
        [*arguments, probe_path.as_uri()], capture_output=True, text=True, timeout=120
    )
    page = markup_report.read_text(encoding="utf-8")
    # The policy blocks every request, and Chromium would log a blocked one to the console.
    assert "default-src 'none'" in page
    assert "CONSOLE" not in process.stderr
    image_count = page.count("<img ")
    assert image_count > 0
    actual = json.loads(re.search("<title>(.*)</title>", process.stdout)[1])
    assert actual == [[True, image_count]] * 2
