"""The user's `metrics` function of the test set's outputs and targets."""

from collections.abc import Collection

from workloads.common.errors import InputError
from workloads.models import custom_metrics
from workloads.torch import batches
from workloads.torch.batches import TensorTree
from workloads.torch.config import MetricPlugin
from workloads.torch.inspection.probe_context import make_call_error

_KEY = "workload.metrics"
_MAX_OUTPUT_BYTES = 2**32


class CustomMetrics:
    """Calls the user's function and validates its result.

    Attributes:
        names: The column names, which the first call determines; None before that.
    """

    def __init__(
        self, plugin: MetricPlugin, reserved_columns: Collection[str], output_bytes: float
    ) -> None:
        self._function = plugin.create_instance()
        self._function_name = plugin.name
        self._reserved_columns = reserved_columns
        self._takes_scores_only = False
        self.names: list[str] | None = None
        if output_bytes > _MAX_OUTPUT_BYTES:
            raise InputError(
                f"`metrics` would receive {output_bytes / 1e9:.1f} GB of test outputs, and the "
                f"limit is {_MAX_OUTPUT_BYTES / 1e9:.1f} GB; use a smaller test set",
                code="limit_exceeded",
                key=_KEY,
            )

    def compute_metrics(self, outputs: TensorTree, targets: TensorTree) -> dict[str, float]:
        """Return the function's metrics by column name."""
        if self.names is None:
            metrics = self._call_with_fallback(outputs, targets)
        elif self._takes_scores_only:
            metrics = self._function(batches.get_scores(outputs), targets)
        else:
            metrics = self._function(outputs, targets)
        columns = custom_metrics.convert_to_columns(
            metrics, self._function_name, self._reserved_columns
        )
        if self.names is None:
            self.names = list(columns)
        custom_metrics.validate_columns(columns, self.names, self._function_name)
        return columns

    def _call_with_fallback(self, outputs: TensorTree, targets: TensorTree) -> object:
        """Call the function. If it fails on a tuple or dict, pass only the scores from now on."""
        try:
            return self._function(outputs, targets)
        except Exception as error:
            scores = batches.find_scores(outputs)
            if scores is None or scores is outputs:
                raise make_call_error(
                    self._function_name, (outputs, targets), error, code="metrics_failed", key=_KEY
                ) from error
        self._takes_scores_only = True
        return self._call_with_fallback(scores, targets)
