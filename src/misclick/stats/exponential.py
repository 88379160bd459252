"""A double-precision exponential that is vectorised. Without AVX-512, NumPy's is scalar and several times slower."""

from collections.abc import Callable
from functools import cache
from math import factorial

import numpy as np

from misclick.utils.arrays import Floats
from misclick.utils.jit import compile_cached

_MIN_COMPILED_SIZE = 1_000
"""The arrays of one decision are smaller, so a decision does not import Numba."""
_TAYLOR_COEFFICIENTS = tuple(1 / factorial(degree) for degree in range(12, -1, -1))
_LOG2_HIGH, _LOG2_LOW = 0.693147180369123816490, 1.90821492927058770002e-10
"""Their sum is ln 2, and an integer multiple of the first is exact."""
_ROUNDING_OFFSET = 2.0**52 + 1023
"""Adding it rounds to an integer, and leaves that integer plus the exponent's bias in the lowest bits."""


def exponentiate_in_place(values: Floats) -> Floats:
    """Overwrite `values` with their exponentials, and return them.

    The relative error is below 1e-15 for `values` in [-700, 700]. Others may be clipped.
    """
    if values.size < _MIN_COMPILED_SIZE or not values.flags.c_contiguous:
        return np.exp(values, out=values)
    _compile_kernel()(values.reshape(-1))
    return values


@cache
def _compile_kernel() -> Callable[[Floats], None]:
    return compile_cached(nogil=True, fastmath={"contract"})(_evaluate_series)


def _evaluate_series(values: Floats) -> None:
    for index in range(len(values)):
        value = -700.0 if values[index] < -700 else 700.0 if values[index] > 700 else values[index]
        shifted = value * 1.4426950408889634 + _ROUNDING_OFFSET
        power = shifted - _ROUNDING_OFFSET
        remainder, series = value - power * _LOG2_HIGH - power * _LOG2_LOW, 0.0
        for degree in range(len(_TAYLOR_COEFFICIENTS)):
            series = series * remainder + _TAYLOR_COEFFICIENTS[degree]
        values[index] = series * np.int64(np.float64(shifted).view(np.int64) << 52).view(np.float64)
