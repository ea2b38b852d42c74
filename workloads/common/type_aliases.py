"""Names for the types that several packages exchange."""

from typing import Any

from numpy.typing import NDArray

# An object with NumPy's array interface. In array code it may also be a CuPy array or a tracer.
type Array = NDArray[Any]
# A simulated time or duration. The clock is an integer, so that ties are exact.
type Nanoseconds = int
type Seconds = float
