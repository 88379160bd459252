"""Detects clicks that would hit far more often in another coordinate frame."""

from collections.abc import Iterator

import numpy as np

from misclick.records.cell import Cell
from misclick.records.columns import TargetColumns
from misclick.records.diagnostics.frame_hypotheses import (
    FrameHypothesis,
    HitGain,
    compute_hit_gain,
    iter_fitted_hypotheses,
    iter_fixed_hypotheses,
)
from misclick.records.schema import RESPONSE_LISTS
from misclick.utils.arrays import Floats, Ints

_MAX_ITEMS = 3000
_MIN_GROUP_SIZE = 40
_SOURCES = ("greedy", *RESPONSE_LISTS)


def detect_misread_clicks(cell: Cell) -> Iterator[tuple[str, str]]:
    """Yield one finding for the greedy clicks, or else one for each other source in a wrong frame."""
    for name in _SOURCES:
        answers = getattr(cell, name)
        if not answers.clicks.size:
            continue
        rows = subsample_rows(
            answers.clicks[:, 0], np.flatnonzero(cell.targets.present & answers.clicked[:, 0])
        )
        for group_text, group in _iter_size_groups(cell.sizes, rows):
            clicks, sizes, crops = answers.clicks[group, 0], cell.sizes[group], answers.crops[group, 0]
            if best := find_best_hypothesis(cell.targets[group], clicks, sizes, crops):
                (finding, change, remedy, _), gain = best
                source_text = "" if name == "greedy" else f" in {name}"
                yield finding, f"With {change}{source_text}{group_text}, {gain}. {remedy}"
                if name == "greedy":
                    return
                break


def subsample_rows(points: Floats, rows: Ints) -> Ints:
    """Return at most `_MAX_ITEMS` of `rows`, selected and ordered by their points and not by their index."""
    rows = rows[np.argsort(points[rows, 0] + points[rows, 1] / 12345.678, kind="stable")]
    return rows[:: len(rows) // _MAX_ITEMS + 1]


def _iter_size_groups(sizes: Floats, rows: Ints) -> Iterator[tuple[str, Ints]]:
    """Yield all rows, then those of each common size, because a resize may affect only large screenshots."""
    if len(rows) >= 5:
        yield "", rows
    unique_sizes, counts = np.unique(sizes[rows], axis=0, return_counts=True)
    for size in unique_sizes[(counts >= _MIN_GROUP_SIZE) & (counts < len(rows))]:
        yield " on screenshots of {:g} × {:g}".format(*size), rows[(sizes[rows] == size).all(axis=1)]


def find_best_hypothesis(
    targets: TargetColumns, clicks: Floats, sizes: Floats, crops: Floats
) -> tuple[FrameHypothesis, HitGain] | None:
    """Return the transformation of `clicks` under which significantly more would hit, if there is one."""
    with np.errstate(all="ignore"):
        hypotheses = [
            *iter_fixed_hypotheses(clicks, sizes, crops),
            *iter_fitted_hypotheses(targets.centres, clicks, sizes),
        ]
        gains = [
            (hypothesis, compute_hit_gain(targets, clicks, hypothesis.clicks)) for hypothesis in hypotheses
        ]
    significant = [(hypothesis, gain) for hypothesis, gain in gains if gain.is_significant]
    max_hits = max((gain.after for _, gain in significant), default=0)
    # Prefer the simplest hypothesis: a fitted one always scores slightly above the true one.
    return next((pair for pair in significant if pair[1].after >= 0.9 * max_hits), None)
