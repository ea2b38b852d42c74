"""The report reveals no directory and no secret."""

import re

import pytest

import analysis
import des
from analysis.output.secret_masking import SecretMasker
from tests.analysis.helpers import iter_figure_texts, read_report


@pytest.mark.slow
def test_report_shows_file_names_without_directories(working_directory):
    home_directory = working_directory / "home of ann"
    home_directory.mkdir()
    traces = []
    for name, duration in [("a.csv", 1.94), ("b.csv", 1.96)]:
        (home_directory / name).write_text(f"t\n1\n{duration}\n")
        traces.append({"kind": "trace", "path": str(home_directory / name)})
    scenario = {
        "workers": {"all": {"compute": traces[0]}},
        "stop": {"time": 9},
        "vary": {"workers.all.compute": traces},
    }
    page = read_report(analysis.write_report(des.run(scenario, "out")))
    content = page + " ".join(text for _, texts in iter_figure_texts(page) for text in texts)
    assert "a.csv" in content
    assert "b.csv" in content
    assert "ann" not in re.sub('base64,[^"]*', "", content)
    assert working_directory.name not in content


class Authenticated(des.Algorithm):
    def __init__(self, token: str = "", password: str = "", token_dropout: str = ""):
        self.token = token

    def on_arrival(self, job):
        self.server.step(job.gradient)
        self.server.send(job.worker)

    def remarks(self):
        return [f"it logged in with {self.token}"]


@pytest.mark.slow
def test_report_masks_secrets_and_keeps_their_cases_apart(working_directory):
    tokens = ["hf_firstSecretValue", "hf_secondSecretValue"]
    scenario = {
        "workers": {"auth": {"compute": 1}},
        "algorithm": {"kind": Authenticated, "password": "qzqz7", "token_dropout": "visible"},
        "stop": {"time": 3},
        "vary": {"algorithm.token": tokens},
    }
    page = read_report(analysis.write_report(des.run(scenario, "out")))
    figure_text = " ".join(text for _, texts in iter_figure_texts(page) for text in texts)
    content = re.sub('base64,[^"]*', "", page) + figure_text
    assert [secret for secret in ("SecretValue", "qzqz7") if secret in content] == []
    assert "visible" in content
    assert "2 cases" in content


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"hfToken": "a", "API_KEY": "a"}, {"hfToken": "***", "API_KEY": "***"}),
        ({"workload.data.password": 1234}, {"workload.data.password": "***"}),
        ({"kind": "x", "credentials": {"id": "a"}}, {"kind": "x", "credentials": {"id": "***"}}),
        ({"eos_token": 2, "tokens": "1T", "key": "a", "author": "a"}, None),
        ({"workers": {"secret": {"compute": "1s"}}}, None),
    ],
)
def test_only_options_named_like_secrets_are_masked(options, expected):
    assert SecretMasker(options).mask_option("", options) == (expected or options)


def test_url_credentials_are_masked():
    text = "cannot open https://ann:hunter2@example.org/data"
    assert SecretMasker({}).mask_text(text) == "cannot open https://***@example.org/data"
