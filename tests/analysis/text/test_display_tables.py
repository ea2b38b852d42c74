"""The display table of workers, by site or by group."""

import pytest

import analysis
from analysis.output.table_registry import build_display_table
from analysis.study.study_view import StudyView
from des.cli.analysis_commands import print_summary
from tests.analysis.helpers import read_report
from tests.analysis.result_builders import make_results, make_run


@pytest.mark.slow
def test_each_site_has_a_row(tmp_path, capsys):
    workers = [{"site": "Bern", "test_accuracy": 0.5}, {"site": "Pécs", "test_accuracy": 0.75}]
    results = make_results([make_run(workers=workers)], tmp_path)
    table = build_display_table(StudyView(results), "workers", None)
    assert table[["site", "accuracy"]].to_numpy().tolist() == [["Bern", "50.0%"], ["Pécs", "75.0%"]]
    assert "<td>Pécs</td>" in read_report(analysis.write_report(results))
    print_summary(results)
    assert "--table workers\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "sites", [[None, None], [f"s{index}" for index in range(33)]], ids=["no sites", "33 sites"]
)
def test_no_sites_or_too_many_give_a_row_for_each_group(sites, capsys):
    results = make_results([make_run(workers=[{"site": site} for site in sites])])
    table = build_display_table(StudyView(results), "workers", None)
    assert list(table.workers) == [str(len(sites))]
    print_summary(results)
    assert ("--table workers --format csv" in capsys.readouterr().out) == any(sites)
