import pytest

from workloads.data import load_dataset
from workloads.data.sources import TableSource


@pytest.fixture
def load_table(write_file):
    """Return a function that loads CSV text or Parquet bytes, by default with the label `y`."""

    def load_content(
        content, task="classes", site_column=None, test_fraction=0.0, standardize=None, **options
    ):
        path = write_file(content, "data.parquet" if isinstance(content, bytes) else "data.csv")
        return load_dataset(
            TableSource(path=path, **{"label": "y", **options}),
            task=task,
            test_fraction=test_fraction,
            site_column=site_column,
            standardize=standardize,
        )

    return load_content
