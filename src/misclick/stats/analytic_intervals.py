"""Closed-form confidence intervals, for items that are dependent within groups."""

import numpy as np

from misclick.stats.ranking import to_finite_scores
from misclick.utils.arrays import Floats, Ints, Mask

_MAX_SIZE_PER_GROUP = 3
"""An uninformative score has the variance 1 / (12 m) with m items in the rarer class, like a rate over 3 m."""


def compute_rate_interval(outcomes: Mask, groups: Ints) -> tuple[float, float]:
    """Return the 95% Wilson interval of a rate, at the effective size of a sample of `groups`.

    It is NaN with fewer than two groups.
    """
    sizes = np.bincount(groups)
    group_count = int(np.count_nonzero(sizes))
    if group_count < 2:
        return np.nan, np.nan
    rate = float(outcomes.mean())
    residuals = np.bincount(groups, outcomes) - rate * sizes
    variance = residuals @ residuals / len(outcomes) ** 2 * group_count / (group_count - 1)
    count = min(rate * (1 - rate) / variance, len(outcomes)) if variance > 1e-18 else group_count
    return compute_wilson_interval(rate, count)


def compute_wilson_interval(rate: float, count: float) -> tuple[float, float]:
    """Return the 95% Wilson interval of a `rate` that was observed in `count` independent trials."""
    prior_count = 1.959964**2
    centre = (count * rate + prior_count / 2) / (count + prior_count)
    radius = np.sqrt(prior_count * (count * rate * (1 - rate) + prior_count / 4)) / (count + prior_count)
    return max(float(centre - radius), 0.0), min(float(centre + radius), 1.0)


def compute_auroc_interval(
    auroc: float, scores: Floats, miss: Mask, groups: Ints, inflation: float = 1.0
) -> tuple[float, float]:
    """Return a 95% Wilson interval around `auroc`, at the effective size that DeLong's variance implies.

    The variance is summed by group, with a jackknife correction for large groups.

    Args:
        auroc: The estimate, which may be a mean over subsets of these items.
        scores: Each item's score. NaN is the highest.
        miss: The positive class.
        groups: Each item's group number.
        inflation: A factor on the standard error.

    Returns:
        The bounds, or NaNs unless each class occurs in two or more groups.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    miss_counts, hit_counts = np.bincount(groups, miss), np.bincount(groups, ~miss)
    group_count = int(min(np.count_nonzero(miss_counts), np.count_nonzero(hit_counts)))
    if group_count < 2 or np.isnan(auroc):
        return np.nan, np.nan
    ranks = np.unique(to_finite_scores(scores), return_inverse=True)[1]
    hits_below, misses_below = (_compute_fractions_below(ranks, members) for members in (~miss, miss))
    placements = np.where(miss, hits_below, 1 - misses_below)
    pooled_auroc = placements[miss].mean()
    residuals = sum(
        np.bincount(groups, (placements - pooled_auroc) * members) / (counts.sum() - counts)
        for members, counts in ((miss, miss_counts), (~miss, hit_counts))
    )
    variance = float(np.sum(np.square(residuals)))
    size = pooled_auroc * (1 - pooled_auroc) / variance if variance > 1e-18 else group_count
    return compute_wilson_interval(auroc, min(size, _MAX_SIZE_PER_GROUP * group_count) / inflation**2)


def _compute_fractions_below(ranks: Ints, members: Mask) -> Floats:
    """Return the fraction of `members` that rank below each item. A tie counts half."""
    counts = np.bincount(ranks, members)
    return ((counts.cumsum() - counts / 2) / counts.sum())[ranks]
