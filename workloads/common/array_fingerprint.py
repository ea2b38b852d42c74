"""Array fingerprints which, unlike checksums, tolerate rounding differences between machines."""

from collections.abc import Sequence

import numpy as np

# The projection onto a fixed direction, and the Euclidean norm. Result directories store these.
ArrayFingerprint = tuple[float, float]

_CHUNK_SIZE = 2**20  # elements converted to float64 at a time
_RELATIVE_TOLERANCE = 2e-6
_MODULUS = 1009  # a prime; the direction's elements are its quadratic residues, scaled to [-1, 1]


def compute_array_fingerprint(values: np.ndarray) -> ArrayFingerprint:
    """Return the fingerprint of the real part of `values`. Non-finite elements count as 0."""
    elements = values.reshape(-1)
    projection = sum_of_squares = 0.0
    for start in range(0, len(elements), _CHUNK_SIZE):
        chunk = elements[start : start + _CHUNK_SIZE].real.astype(np.float64)
        np.nan_to_num(chunk, copy=False, nan=0, posinf=0, neginf=0)
        positions = np.arange(start + 1, start + 1 + len(chunk))
        direction = positions**2 % _MODULUS / (_MODULUS // 2) - 1
        projection += (chunk * direction).sum()
        sum_of_squares += (chunk**2).sum()
    return float(projection), float(sum_of_squares**0.5)


def match_fingerprints(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> bool:
    """Return whether two lists of fingerprints are equal, relative to the norms in `first`."""
    return len(first) == len(second) and all(
        max(abs(projection - other_projection), abs(norm - other_norm))
        <= _RELATIVE_TOLERANCE * norm
        for (projection, norm), (other_projection, other_norm) in zip(first, second, strict=True)
    )
