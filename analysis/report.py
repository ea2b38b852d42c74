"""The public entry point of the HTML report."""

from os import PathLike
from pathlib import Path
from typing import Unpack

from analysis.output.redaction import Redactor
from analysis.stats.comparisons import Baseline
from analysis.study.multi_results import ResultsSource, open_results
from analysis.study.objective import AnalysisOptions
from analysis.study.study_view import StudyView
lazy from analysis.output import html, report_builder


def write_report(
    results: ResultsSource,
    path: str | PathLike[str] | None = None,
    baseline: Baseline = None,
    **options: Unpack[AnalysisOptions],
) -> Path:
    """Write a self-contained HTML page with the answer, its assumptions, figures and tables.

    So that it can be shared, the page shows file names without their directories, and masks the
    values of options that are named like secrets, such as `token`.

    Args:
        results: A `des.Results`, the path of a result directory, or a list of those.
        path: The file to write. By default `report.html` in the first result directory.
        baseline: An algorithm's label, or a mapping from varied keys to values, which compares
            each setting with the one that differs only in those keys. By default `sync`, or else
            the first algorithm.
        **options: A target instead of the scenario's (`loss`, `gap`, `test_loss`,
            `test_accuracy`, or a custom `test_NAME={"at_least": x}`); `tune`, the rule that
            selects step sizes (`"loss"`, `"time_to_target"`, `{"highest": METRIC}` or
            `{"lowest": METRIC}`); and `where`, a mapping from varied keys or `"algorithm"` to
            the value or values to select.

    Returns:
        The path of the file.

    Raises:
        AnalysisError: `baseline` matches no run, or an option does not fit the results.
        OSError: The file cannot be written.
    """
    results = open_results(results)
    redactor = Redactor(results)
    # The options and the baseline may contain paths, which must match the redacted runs.
    study_view = StudyView(redactor.redact_results(results), **redactor.redact_value(options))
    page = report_builder.build_report_page(study_view, redactor.redact_value(baseline))
    path = Path(path or results.path / "report.html")
    path.write_text(html.render_page(page), encoding="utf-8")
    return path
