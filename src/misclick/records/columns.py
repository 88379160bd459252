"""The column types of a cell. Indexing one by rows gives the same type, for those items."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from math import isnan
from typing import Self

import numpy as np

from misclick.utils.arrays import Floats, Ints, Mask, Objects
from misclick.utils.jit import tiered_compiler
from misclick.utils.lazy import LazyAttribute


class ResponseState:
    """A response's status, or that it was never asked for. NumPy is slow to compare with an enum."""

    NAMES = ("not_asked", "failed", "ok", "abstained", "unparsed", "truncated", "refused")
    NOT_ASKED, FAILED, OK, ABSTAINED, UNPARSED, TRUNCATED, REFUSED = range(len(NAMES))


_FAILED = np.array(ResponseState.FAILED, np.int32)
"""A comparison with an array takes half the time of one with a Python integer."""


@dataclass(eq=False)
class RaggedArray:
    """One value per token of each response, stored in a flat array with offsets."""

    values: Floats
    starts: Ints
    lengths: Ints

    def __getitem__(self, rows: Ints) -> "RaggedArray":
        return RaggedArray(self.values, self.starts[rows], self.lengths[rows])

    def at(self, item: int, response: int = 0) -> Floats:
        start = self.starts.item(item, response)
        return self.values[start : start + self.lengths.item(item, response)]

    def sum(self, transform: Callable[[Floats], Floats] | None = None) -> Floats:
        """Return each response's sum of the elementwise `transform(values)`, or NaN if it has no values."""
        return (
            self._sums_and_means[0]
            if transform is None
            else self._compute_sums_and_means(transform(self.values))[0]
        )

    def mean(self, transform: Callable[[Floats], Floats] | None = None) -> Floats:
        return (
            self._sums_and_means[1]
            if transform is None
            else self._compute_sums_and_means(transform(self.values))[1]
        )

    @LazyAttribute
    def _sums_and_means(self) -> tuple[Floats, Floats]:
        return self._compute_sums_and_means(self.values)

    def _compute_sums_and_means(self, values: Floats) -> tuple[Floats, Floats]:
        sums, means = np.empty(self.lengths.shape), np.empty(self.lengths.shape)
        _aggregate_segments(sums, means, values, self.starts, self.lengths)
        return sums, means


@tiered_compiler.register_kernel(seconds_per_element=4e-6, nogil=False)
def _aggregate_segments(sums: Floats, means: Floats, values: Floats, starts: Ints, lengths: Ints) -> None:
    for item in range(sums.shape[0]):
        for slot in range(sums.shape[1]):
            total = 0.0 if lengths[item, slot] else np.nan
            for index in range(starts[item, slot], starts[item, slot] + lengths[item, slot]):
                total += values[index]
            sums[item, slot], means[item, slot] = total, total / max(lengths[item, slot], 1)


@dataclass(frozen=True, eq=False)
class ResponseColumns:
    """One source's responses: arrays of items × responses. A missing click or crop is NaN."""

    answer_counts: Ints
    """Each item's number of `answered` responses."""
    states: Ints
    clicks: Floats
    crops: Floats
    texts: Objects
    tokens: Objects
    logprobs: RaggedArray
    entropies: RaggedArray

    def __getitem__(self, rows: Ints) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def take_or_empty(self, rows: Ints) -> Self:
        """Return these rows, where a row of -1 is an item that was not asked."""
        columns, is_absent = self[rows], rows < 0
        columns.states[is_absent] = ResponseState.NOT_ASKED
        columns.clicks[is_absent] = columns.crops[is_absent] = np.nan
        columns.texts[is_absent] = columns.tokens[is_absent] = None
        columns.logprobs.lengths[is_absent] = columns.entropies.lengths[is_absent] = 0
        columns.answer_counts[is_absent] = 0
        return columns

    @LazyAttribute
    def answered(self) -> Mask:
        """Where the model answered. A failed call says nothing about the model."""
        return self.states > _FAILED

    @LazyAttribute
    def clicked(self) -> Mask:
        return self.states == ResponseState.OK

    def average_per_item(self, values: Floats | Mask) -> Floats:
        """Return each item's mean of `values` over its answered responses, ignoring NaN."""
        means = np.empty(len(self.states))
        _fill_row_means(np.where(self.answered, values, np.nan), means)
        return means


@tiered_compiler.register_kernel(seconds_per_element=1e-6, nogil=False)
def _fill_row_means(values: Floats, means: Floats) -> None:
    """Fill `means` with the mean of each row of `values`, ignoring NaN."""
    for item in range(values.shape[0]):
        total, count = 0.0, 0
        for slot in range(values.shape[1]):
            if not isnan(values[item, slot]):
                total, count = total + values[item, slot], count + 1
        means[item] = total / count if count else np.nan


@dataclass(eq=False)
class ReviewColumns:
    """One reviewer's responses."""

    greedy: ResponseColumns
    zooms: ResponseColumns

    def __getitem__(self, rows: Ints) -> "ReviewColumns":
        return ReviewColumns(self.greedy[rows], self.zooms[rows])


@dataclass(eq=False)
class TargetColumns:
    """`boxes` holds a polygon's bounding box, and NaN where the target is absent or unknown."""

    boxes: Floats
    polygons: Objects
    absent: Mask

    def __getitem__(self, rows: Ints) -> "TargetColumns":
        return TargetColumns(self.boxes[rows], self.polygons[rows], self.absent[rows])

    @staticmethod
    def create_unknown(item_count: int) -> "TargetColumns":
        return TargetColumns(
            np.full((item_count, 4), np.nan), np.full(item_count, None), np.zeros(item_count, bool)
        )

    @property
    def present(self) -> Mask:
        return ~np.isnan(self.boxes[:, 0])

    @property
    def centres(self) -> Floats:
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / 2

    @property
    def sides(self) -> Floats:
        """√(width · height), with each side at least a pixel."""
        return np.sqrt(np.maximum(self.boxes[:, 2:] - self.boxes[:, :2], 1).prod(axis=1))

    def contains_points(self, points: Floats) -> Mask:
        """Return which `points` (items × points × 2) are inside their item's target, edges included."""
        inside = np.logical_and.reduce(
            (points >= self.boxes[:, None, :2]) & (points <= self.boxes[:, None, 2:]), 2
        )
        for item in np.flatnonzero(self.polygons.astype(bool) & inside.any(axis=1)):
            inside[item] &= _test_points_in_polygon(points[item], np.array(self.polygons[item]))
        return inside


def _test_points_in_polygon(points: Floats, corners: Floats) -> Mask:
    start = corners[None] - points[:, None]
    end = np.roll(start, -1, axis=1)
    cross = start[..., 0] * end[..., 1] - start[..., 1] * end[..., 0]
    on_edge = (np.abs(cross) < 1e-9) & ((start * end).sum(axis=2) <= 0)
    crosses_ray = ((start[..., 1] > 0) != (end[..., 1] > 0)) & ((cross > 0) == (end[..., 1] > 0))
    return on_edge.any(axis=1) | (crosses_ray.sum(axis=1) % 2 == 1)


@dataclass(eq=False, slots=True, weakref_slot=True)
class HiddenStates:
    """Hidden states. Subsets share one matrix; `rows` points into it, with −1 for an item without a state."""

    matrix: Floats
    rows: Ints
    gram: Floats | None = None
    """`matrix @ matrix.T`, precomputed for repeated fits."""

    def __getitem__(self, rows: Ints) -> "HiddenStates":
        return HiddenStates(self.matrix, self.rows[rows], self.gram)

    @property
    def values(self) -> Floats:
        """Items × width, NaN for an item without a state."""
        values = np.full((len(self.rows), self.matrix.shape[1]), np.nan, self.matrix.dtype)
        values[self.rows >= 0] = self.matrix[self.rows[self.rows >= 0]]
        return values
