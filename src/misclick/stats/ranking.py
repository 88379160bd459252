"""The order of scores, and how well it separates misses from hits."""

import numpy as np

from misclick.utils.arrays import Floats, Mask


def to_finite_scores(scores: Floats) -> Floats:
    """Return finite numbers in the same order as `scores`. NaN becomes the highest score."""
    return np.fmin(np.minimum(np.maximum(scores, -1e300), 1e300), 2e300)


def compute_auroc(scores: Floats, miss: Mask) -> float:
    """Return the AUROC with misses as positives and ties counted half, or NaN if there is one class.

    NaN is the highest score.
    """
    hits, misses = scores[~miss], scores[miss]
    if not (pair_count := len(hits) * len(misses)):
        return np.nan
    hits.sort()
    misses.sort()
    return int((hits.searchsorted(misses, "left") + hits.searchsorted(misses, "right")).sum()) / (
        2 * pair_count
    )


def select_best_by_auroc(aurocs: dict[str, float]) -> str | None:
    """Return the first name with the highest AUROC, ignoring NaN, or None if there is none."""
    return max((name for name in aurocs if not np.isnan(aurocs[name])), key=aurocs.__getitem__, default=None)
