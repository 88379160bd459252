"""Each source's systematic offset from the target's centre, and its spread, estimated from labelled targets.

A model's clicks are often off by a few pixels in one direction, which hides its agreement with another model
and misses small targets. Distances are in the units of `candidates`.
"""

from collections.abc import Mapping
from math import exp
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from misclick.records.columns import ResponseColumns
from misclick.utils.arrays import Floats, Ints, Mask
from misclick.utils.jit import tiered_compiler

MAX_OFFSET = 12.0
"""A click further than this from the centre, on either axis, says nothing about the offset."""

_PRIOR_OFFSET_COUNT = 3.0
"""The prior is this many items with no offset."""
_PRIOR_DEVIATION, _PRIOR_DEVIATION_COUNT = 3.0, 5.0
_BLEND_RADIUS = 6.0
"""The standard deviation of the Gaussian that weights a neighbouring click."""

_Offset = Annotated[float, Meta(ge=-MAX_OFFSET, le=MAX_OFFSET)]
_Deviation = Annotated[float, Meta(ge=1e-3, le=2 * MAX_OFFSET)]


class ClickError(Struct, frozen=True, forbid_unknown_fields=True):
    """The mean (x, y) of a source's click minus the target's centre, and the mean absolute deviation from it."""

    offset: tuple[_Offset, _Offset] = (0.0, 0.0)
    deviation: tuple[_Deviation, _Deviation] = (_PRIOR_DEVIATION, _PRIOR_DEVIATION)


ClickErrors = Mapping[str, ClickError]
"""By source, such as `zooms`, or by source and reviewer, such as `reviewer_zooms/NAME`."""


def fit_click_error(responses: ResponseColumns, centres: Floats, scales: Floats) -> ClickError:
    """Estimate the error of `responses`. Each item has the same weight, and one with a NaN centre has none."""
    residuals = (responses.clicks - centres[:, None]) / scales[:, None, None]
    is_near = responses.clicked & (np.abs(residuals) < MAX_OFFSET).all(axis=2)
    residuals, rows = residuals[is_near], np.nonzero(is_near)[0]
    weights = 1 / np.bincount(rows)[rows]
    offset = weights @ residuals / (weights.sum() + _PRIOR_OFFSET_COUNT)
    deviation = (weights @ np.abs(residuals - offset) + _PRIOR_DEVIATION * _PRIOR_DEVIATION_COUNT) / (
        weights.sum() + _PRIOR_DEVIATION_COUNT
    )
    return ClickError(tuple(offset.round(1).tolist()), tuple(np.maximum(deviation, 0.1).round(2).tolist()))


@tiered_compiler.register_kernel(seconds_per_element=5e-6, nogil=False)
def subtract_offsets(usable: Mask, points: Floats, sizes: Floats, scales: Floats, offsets: Floats) -> None:
    """Subtract each candidate's row of `offsets` from its usable `points` in place, without leaving the screen."""
    for item in range(usable.shape[0]):
        for slot in range(usable.shape[1]):
            for axis in range(2 if usable[item, slot] else 0):
                value = points[item, slot, axis]
                upper_bound = max(sizes[item, axis], value)
                points[item, slot, axis] = min(
                    max(value - offsets[slot, axis] * scales[item], 0.0), upper_bound
                )


@tiered_compiler.register_kernel(seconds_per_element=40e-6, nogil=False)
def blend_points(
    usable: Mask, blended: Floats, points: Floats, scales: Floats, precisions: Floats, parts: Ints
) -> None:
    """Set each usable candidate of `blended` but the first to a weighted mean of the `points` that are near it.

    An item's usable candidates with the same index in `parts` share their precision.
    """
    usable_counts = np.empty(len(parts))
    for item in range(usable.shape[0]):
        usable_counts[:] = 0
        for slot in range(usable.shape[1]):
            usable_counts[parts[slot]] += usable[item, slot]
        decay = -0.5 / (_BLEND_RADIUS * scales[item]) ** 2
        for slot in range(1, usable.shape[1]):
            if not usable[item, slot]:
                continue
            x, y = points[item, slot, 0], points[item, slot, 1]
            x_sum = y_sum = x_weight = y_weight = 0.0
            for other in range(usable.shape[1]):
                x_offset, y_offset = points[item, other, 0] - x, points[item, other, 1] - y
                exponent = decay * (x_offset * x_offset + y_offset * y_offset)
                if usable[item, other] and exponent > -12:
                    proximity = exp(exponent) / usable_counts[parts[other]]
                    x_sum += proximity * precisions[other, 0] * x_offset
                    y_sum += proximity * precisions[other, 1] * y_offset
                    x_weight += proximity * precisions[other, 0]
                    y_weight += proximity * precisions[other, 1]
            blended[item, slot, 0], blended[item, slot, 1] = x + x_sum / x_weight, y + y_sum / y_weight
