import subprocess
import sys

from tests.helpers import raises_error
from tests.workloads.data.support import load_classes

IMPORT_CHECK_SCRIPT = """
import sys, workloads.data.partitions
from workloads.data import load_dataset, sources
load_dataset(sources.DigitsSource(), task="classes", standardize=True)
assert not {"sklearn", "scipy", "pandas", "pyarrow", "pooch", "des"} & set(sys.modules)
"""


def test_held_out_rows_are_stratified_by_site(load_table):
    sites = [10] * 10 + [9] * 5 + [200]
    content = "site,a,y\n" + "".join(f"{site},{site},{i}\n" for i, site in enumerate(sites))
    data = load_table(
        content, "regression", site_column="SITE", test_fraction=0.6, standardize=False
    )
    assert (data.sites, data.feature_names) == (("9", "10", "200"), ("a",))
    assert data.train.site.tolist() == [1, 1, 1, 1, 0, 0, 2]
    assert data.train.x[:, 0].tolist() == [10, 10, 10, 10, 9, 9, 200]
    assert sorted([*data.train.y, *data.test.y]) == list(range(16))


def test_sites_are_in_natural_sort_order(load_table):
    data = load_table("s,a,y\nn10,1,0\nn2,1,1\nn1,1,0\nn3,1,0\n", site_column="s")
    assert (data.sites, data.train.site.tolist()) == (("n1", "n2", "n3", "n10"), [3, 1, 0, 2])


def test_site_column_is_rejected_for_source_without_columns():
    with raises_error("unsupported_partition", mentions=["'user'", "`table`", "`npz`", "`text`"]):
        load_classes("digits", site_column="user")


def test_loading_digits_imports_no_slow_library():
    subprocess.run([sys.executable, "-c", IMPORT_CHECK_SCRIPT], check=True)
