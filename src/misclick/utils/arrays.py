"""Type aliases for the arrays that pass between packages."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Pixels = NDArray[np.uint8]
Objects = NDArray[np.object_]
FittedParameters = dict[str, NDArray[Any]]
"""The result of a fit: plain arrays, which can be stored without pickle."""


def any_along_axis(mask: Mask, axis: int) -> Mask:
    """Return `mask.any(axis)`, typed as an array and not as a possible scalar."""
    return np.logical_or.reduce(mask, axis)
