"""Isotonic calibration of a score to P(miss)."""

import numpy as np

from misclick.stats.ranking import to_finite_scores
from misclick.utils.arrays import FittedParameters, Floats, Mask
from misclick.utils.jit import tiered_compiler


def fit_isotonic(scores: Floats, miss: Mask) -> FittedParameters | None:
    """Fit an isotonic regression on the scores' quantiles. Return None unless `can_fit(miss)`."""
    if not can_fit(miss):
        return None
    scores = to_finite_scores(scores)
    order = scores.argsort()
    knots, probabilities = _pool_adjacent_violators(scores[order], miss[order])
    return {"knots": knots, "probabilities": probabilities}


@tiered_compiler.register_kernel(seconds_per_element=3e-6)
def _pool_adjacent_violators(scores: Floats, miss: Mask) -> tuple[Floats, Floats]:
    """Return the lowest and highest score of each constant block, and its miss rate. `scores` are sorted."""
    ends, miss_totals = np.zeros(len(scores) + 1, np.int64), np.zeros(len(scores) + 1, np.int64)
    block_count = miss_total = 0
    for end in range(1, len(scores) + 1):
        miss_total += int(miss[end - 1])
        if end < len(scores) and scores[end] == scores[end - 1]:
            continue
        while block_count:
            start, previous_start = ends[block_count], ends[block_count - 1]
            previous_misses = miss_totals[block_count] - miss_totals[block_count - 1]
            if previous_misses * (end - start) < (miss_total - miss_totals[block_count]) * (
                start - previous_start
            ):
                break
            block_count -= 1
        block_count += 1
        ends[block_count], miss_totals[block_count] = end, miss_total
    knots, probabilities, knot_count = np.zeros(2 * block_count), np.zeros(2 * block_count), 0
    for block in range(block_count):
        rate = (miss_totals[block + 1] - miss_totals[block]) / (ends[block + 1] - ends[block])
        for knot in (scores[ends[block]], scores[ends[block + 1] - 1]):
            if not knot_count or knot > knots[knot_count - 1]:
                knots[knot_count], probabilities[knot_count] = knot, rate
                knot_count += 1
    return knots[:knot_count], probabilities[:knot_count]


def predict_isotonic(fitted: FittedParameters, scores: Floats) -> Floats:
    """Return P(miss) for each score, from the result of `fit_isotonic`."""
    # The quantile transform and the regression are both linear between the same knots, so one step does both.
    probabilities = np.interp(to_finite_scores(scores), fitted["knots"], fitted["probabilities"])
    return np.minimum(np.maximum(probabilities, 0), 1)


def can_fit(miss: Mask) -> bool:
    """Return whether there are at least three hits and three misses, which every fit requires."""
    return 3 <= int(np.count_nonzero(miss)) <= len(miss) - 3
