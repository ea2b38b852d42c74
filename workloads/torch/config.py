"""The plug-ins that a `torch` workload names. This module must not import PyTorch."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from workloads.data import LearningTask
from workloads.plugins.config import PluginConfig


class FactoryPlugin(PluginConfig):
    """A class or function that creates a module or a Dataset. Its parameters are its options."""

    accepts_any_option = True
    # The items and the start weights are compared instead, so a factory may download into one.
    counts_directories = False


class MetricPlugin(PluginConfig):
    """A function of (outputs, targets), or a class whose instances are such functions.

    Its remaining parameters are its options.
    """

    call_argument_count = 2

    def create_instance(self) -> Callable[..., Any]:
        """Return the function of (outputs, targets), with the options bound."""
        function: Callable[..., Any] = self.target
        is_factory = inspect.isclass(function) or not inspect.signature(function).parameters
        if is_factory:
            instance: Callable[..., Any] = super().create_instance()
            return instance
        return partial(function, **self.options) if self.options else function


class TorchOptions(Protocol):
    """The fields of `workloads.configs.TorchConfig`, which is in a higher layer."""

    model: FactoryPlugin
    data: Any  # a `DataSource` or a `FactoryPlugin`
    loss: MetricPlugin | None
    metrics: MetricPlugin | None
    task: LearningTask
    batch_size: int
    l2: float
    standardize: bool | None

    @property
    def dtype(self) -> str: ...
