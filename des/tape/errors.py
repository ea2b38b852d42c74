"""The error raised for misuse of the algorithm interface."""

from workloads.common.errors import CodedError


class AlgorithmError(CodedError):
    """An algorithm used the server's interface in a way that the simulator does not support.

    Attributes:
        code: The cause, such as `"vector_expired"`.
        key: The argument or option at fault, or None.
    """
