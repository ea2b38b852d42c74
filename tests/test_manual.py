"""Runs every example of the manual and every file in scenarios/, and checks the manual's links."""

import re
import runpy
import shlex
import shutil
import sys
from types import ModuleType

import numpy as np
import pytest

import des
from des.results import schemas
from des.scenario import search_space, yaml_io
from des.scenario.config.scenario_config import EvaluationConfig, StopConfig
from des.scenario.sweep import Sweep
from tests.helpers import ROOT
from workloads import configs
from workloads.data import Dataset, DataSplit

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCENARIO_PATHS = sorted(ROOT.glob("scenarios/*.yaml"))
BASE_SCENARIO = {
    "workers": {"all": {"count": 4, "compute": 1}},
    "step_size": 0.1,
    "stop": {"time": 99},
}
# The examples on these pages have answers only at full length, and are fast.
FULL_LENGTH_PAGES = ("analysis", "find", "tuning")
HOSPITALS = ["Cleveland", "Hungary", "Switzerland", "VA Long Beach"]
INPUT_FILES = {
    "heart_disease.csv": "id,age,dataset,num\n"
    + "".join(f"{i},{30 + i % 41},{HOSPITALS[i % 4]},{i % 5}\n" for i in range(80)),
    "operations.csv": "rank,step,optype,duration\n0,1,forward-compute,1\n1,1,backward-compute,2\n",
    "churn.csv": "0,add,a\n0,add,b\n5000,remove,a\n6000,add,c\n",
}


def shorten_config(config):
    """Return `config` with few updates, seeds and step sizes, and no step-size search."""
    max_time = 3600 if config.regions else 150  # a message between continents takes minutes
    time = config.stop.time and min(config.stop.time, max_time)
    step_sizes = [0.01] if config.has_step_size_search else config.step_size
    changes = {
        "step_size": step_sizes and step_sizes[:2],
        "replicates": min(config.replicates, 2),
        "evaluate": EvaluationConfig(
            points=2, rows=config.evaluate.rows, grad_norm=config.evaluate.grad_norm
        ),
        "stop": StopConfig(time=time, updates=6, target=config.stop.target),
    }
    return config.model_copy(update=changes)


def make_random_images(kind):
    """Return a dataset of noise with the image shape of the dataset `kind`."""
    image_shape = (3, 32, 32) if kind == "cifar10" else (1, 28, 28)
    x = np.random.default_rng(0).integers(256, size=(100, np.prod(image_shape)), dtype=np.uint8)
    train = DataSplit(x, np.arange(100, dtype=np.int32) % 10)
    return Dataset(train, None, kind, tuple("0123456789"), image_shape=image_shape, scale=1 / 255)


@pytest.fixture
def single_cpu(monkeypatch):
    monkeypatch.setattr("des.study.resources.allocation.get_cpu_count", lambda: 1)


@pytest.fixture
def shortened_runs(working_directory, single_cpu, monkeypatch):
    """Shorten every scenario, and replace the datasets that need a download by noise."""
    shutil.copytree(ROOT / "scenarios", working_directory / "scenarios")
    for name, text in INPUT_FILES.items():
        for directory in (working_directory, working_directory / "scenarios"):
            (directory / name).write_text(text)
    build_config = Sweep._build_config
    load_dataset = configs.load_dataset
    find_tuned_options = search_space.find_tuned_options

    def build_short_config(sweep, assignments):
        return shorten_config(build_config(sweep, assignments))

    def find_first_two_choices(data):
        return {key: values[:2] for key, values in find_tuned_options(data).items()}

    def load_offline(source, **options):
        if source.kind in ("mnist", "fashion-mnist", "cifar10"):
            return make_random_images(source.kind)
        return load_dataset(source, **options)

    monkeypatch.setattr(Sweep, "_build_config", build_short_config)
    monkeypatch.setattr(search_space, "find_tuned_options", find_first_two_choices)
    monkeypatch.setattr(configs, "load_dataset", load_offline)
    # Finding the optimum would take longer than the runs.
    monkeypatch.setattr("workloads.models.convex.compute_min_loss", lambda _: 0.0)


def assert_complete(results):
    assert results.manifest["complete"]
    assert (results.runs["stop_reason"] != "stalled").all()
    assert results.runs["updates"].max() > 0


def find_code_blocks(page):
    """Return the language and the text of each fenced block of `page`."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def has_examples(page):
    return any(language != "text" for language, _ in find_code_blocks(page))


def find_links(page):
    """Return the file and the anchor of each relative link of `page`."""
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))


def list_anchors(page):
    titles = re.findall("^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.slow
@pytest.mark.parametrize("path", SCENARIO_PATHS, ids=lambda path: path.stem)
def test_bundled_scenario_runs(path, shortened_runs, run_cli):
    text = path.read_text()
    if "kind: torch" in text:
        pytest.importorskip("torch")
    assert run_cli("init", path.stem).returncode == 0
    overrides = {}
    if "--set workload.data=fashion-mnist" in text:
        assert run_cli("check", path.name).returncode == 0
        overrides = {"workload.data": "fashion-mnist", "workload.batch_size": 2, "replicates": 1}
    if "kind: cnn" in text:
        overrides |= {"workload.batch_size": 2, "replicates": 1}
    assert_complete(des.run(des.Scenario.load(path.name, overrides), "out"))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.stem)
def test_page_examples_run(page, run_cli, working_directory, monkeypatch, request):
    """Save each block whose first line names a file as that file, and run the other blocks."""
    if page.stem == "pytorch":
        pytest.importorskip("torch")
    is_full_length = page.stem in FULL_LENGTH_PAGES
    request.getfixturevalue("single_cpu" if is_full_length else "shortened_runs")
    notebook = ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    for index, (language, text) in enumerate(find_code_blocks(page)):
        assert language in ("python", "yaml", "sh", "text", "csv"), "nothing would run this block"
        if file_name := re.match(r"# ([\w-]+\.(?:py|yaml|csv))\n", text):
            (working_directory / file_name[1]).write_text(text[file_name.end() :])
        elif language == "python":
            exec(compile(text, str(page), "exec"), vars(notebook))
        elif language == "yaml":
            scenario = BASE_SCENARIO | yaml_io.parse_yaml(text, page.name)[0]
            assert_complete(des.run(scenario, f"block{index}"))
        elif language == "sh":
            for line in text.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "des"
                result = run_cli(*arguments)
                may_lack_answer = arguments[0] == "find" and not is_full_length
                assert result.returncode in ((0, 1) if may_lack_answer else (0,)), result.stderr


def test_documented_plugin_equals_bundled_file():
    plugin = (ROOT / "scenarios/clipped_dude.py").read_text("utf-8")
    assert plugin in (ROOT / "docs/extending.md").read_text("utf-8")


def test_reference_is_current():
    expected = runpy.run_path(str(ROOT / "docs/make_reference.py"))["build_reference"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == expected, "run `make reference`"


def test_scenarios_examples_and_links_are_discovered():
    """An empty parameter list would skip the tests of each without a failure."""
    assert len(SCENARIO_PATHS) > 10
    assert sum(map(has_examples, PAGES)) > 5
    assert sum(1 for page in PAGES for _, anchor in find_links(page) if anchor) > 5


@pytest.mark.parametrize("page", list(filter(find_links, PAGES)), ids=lambda page: page.stem)
def test_links_resolve(page):
    for file_name, anchor in find_links(page):
        target = page.parent / file_name if file_name else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)


def test_public_names_and_columns_are_documented():
    commands_page = (ROOT / "docs/commands.md").read_text("utf-8")
    assert all(getattr(des, name) and f"`{name}" in commands_page for name in des.__all__)
    results_page = (ROOT / "docs/results.md").read_text("utf-8")
    columns = [
        *schemas.RUN_CONFIG_COLUMNS,
        *schemas.RUN_RESULT_COLUMNS,
        *(column for table in schemas.TABLE_COLUMNS.values() for column in table),
    ]
    assert [column for column in columns if f"`{column}`" not in results_page] == []
