"""Training data: the sources that a scenario can name, and `load_dataset`, which reads one."""

from workloads.data.base import DataSource
from workloads.data.dataset import Dataset, DataSplit
from workloads.data.labels import LearningTask
from workloads.data.loading import load_dataset
from workloads.data.sources import DataSourceField

__all__ = ["DataSource", "DataSourceField", "DataSplit", "Dataset", "LearningTask", "load_dataset"]
