"""The error that an analysis request raises."""

from workloads.common.errors import CodedError


class AnalysisError(CodedError, ValueError):
    """The request does not fit the results. The message says what to request instead.

    Attributes:
        code: The cause, such as `"unknown_metric"`.
        key: The argument at fault, or None.
    """
