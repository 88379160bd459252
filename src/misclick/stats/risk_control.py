"""Risk control by Learn-then-Test (Angelopoulos et al., arXiv 2110.01052) on groups of equal weight.

Thresholds are tested in a fixed sequence. With one item per group each test is an exact binomial test.
Otherwise it is a test by betting on the groups' means (Waudby-Smith and Ramdas, 2024).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import ceil

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, expit, log_ndtr, ndtr, ndtri, rel_entr

from misclick.errors import InputError
from misclick.stats.conformal import compute_quantile_ranks
from misclick.stats.logistic import fit_logistic
from misclick.stats.risk_validation import validate_risk_and_confidence
from misclick.utils.arrays import Floats, Ints, Mask, Objects
from misclick.utils.jit import compile_cached

_MAX_TRAINING_FRACTION = 0.2
_MAX_THRESHOLDS = 200
_MIN_ESTIMATION_ITEMS = 10

_SIMULATION_COUNT = 200
_KERNEL_BANDWIDTH = 0.3
"""In log-odds. It smooths the distribution of the training items' miss logits."""
_MAX_KERNEL_POINTS = 500
_PRIOR_PRECISION = np.diag([0.1, 4.0])
"""Of the intercept and the slope that map a miss logit to the true log-odds of a miss."""

# Any predictable bet is valid. These replicate a payoff that is positive exactly when a z-test would reject.
_Z_GRID = np.linspace(8, -8, 321)
_REQUIRED_LOG_WEALTH = -log_ndtr(_Z_GRID)
_BET_SIZES = np.exp(-(_Z_GRID**2) / 2 + _REQUIRED_LOG_WEALTH) / np.sqrt(2 * np.pi)
_VARIANCE_PRIOR_COUNT = 4.0
_MAX_BET_FRACTION = 0.99


def control_risk(
    scores: ArrayLike,
    miss: ArrayLike,
    risk: float,
    *,
    confidence: float = 0.95,
    screens: ArrayLike | None = None,
    seed: int = 0,
) -> float:
    """Find a threshold such that, with `confidence`, at most `risk` of the items at or below it miss.

    Args:
        scores: One per item. Higher is riskier, and NaN is never accepted.
        miss: Whether each item missed.
        risk: The highest miss rate, in (0, 1).
        confidence: The probability that the result is right, in (0, 1).
        screens: Items with the same value may depend on one another. Each screen has the same weight.
        seed: Splits the screens into those that choose the thresholds and those that test them.

    Returns:
        The threshold, or NaN, which accepts nothing, if none is certified.

    Raises:
        InputError: The arrays differ in shape, a label is not boolean, or a probability is out of range.
    """
    validate_risk_and_confidence([risk], confidence)
    values, labels = np.asarray(scores, float), np.asarray(miss)
    groups = np.arange(values.size) if screens is None else np.asarray(screens)
    if values.ndim != 1 or not values.shape == labels.shape == groups.shape:
        raise InputError("scores, miss and screens differ in shape", "Give one value per item in each.")
    if not np.isin(labels, (0, 1)).all():
        raise InputError("a label is neither true nor false", "Leave out unlabelled items.", field="miss")
    missed, order, delta = labels.astype(bool), shuffle_groups(groups, seed), 1 - confidence
    training_count = count_training_groups(order)
    is_training = order < training_count
    sorted_scores = np.sort(values[is_training & ~np.isnan(values)])
    thresholds = np.unique(np.append(sorted_scores[:: len(sorted_scores) // _MAX_THRESHOLDS + 1], np.inf))
    accepted = values[~is_training] <= thresholds[:, None]
    outcomes = ThresholdOutcomes(
        accepted, np.broadcast_to(missed[~is_training], accepted.shape), order[~is_training] - training_count
    )
    logits = _fit_miss_logits(values[is_training], missed[is_training], sorted_scores, thresholds)
    start = StartThresholdSelector(*logits, outcomes.groups).select_start(risk, delta)
    index = run_fixed_sequence_test([outcomes], start, risk, delta)
    return np.nan if index is None else float(thresholds[index])


def _fit_miss_logits(
    scores: Floats, missed: Mask, sorted_scores: Floats, thresholds: Floats
) -> tuple[Floats, Floats]:
    """Return the log-odds of a miss at `scores` and at `thresholds`, as an increasing linear function of rank."""
    ranks, threshold_ranks = (4 * compute_quantile_ranks(x, sorted_scores) - 2 for x in (scores, thresholds))
    # A pseudo-hit at the lowest rank and a pseudo-miss at the highest keep the slope finite.
    slope, intercept = fit_logistic(np.append(ranks, [-2, 2])[:, None], np.append(missed, [False, True]))
    slope = slope.clip(0.5)
    return np.where(np.isnan(scores), np.inf, ranks * slope + intercept), threshold_ranks * slope + intercept


@dataclass(frozen=True, eq=False)
class ThresholdOutcomes:
    """Thresholds × items: what each threshold, in increasing order, does with labelled items."""

    executed: Mask
    missed: Mask
    groups: Ints
    """Numbered from 0 without gaps, in a random order."""

    def rejects_null(self, index: int, risk: float, delta: float) -> bool:
        """Return whether threshold `index` is certified. The type I error rate is at most `delta`."""
        executed, missed, sizes = self.executed[index], self.missed[index], self._group_sizes
        if len(sizes) == len(self.groups):
            return compute_binomial_p_value(self.groups[executed], missed[executed], risk) <= delta
        return rejects_nonnegative_mean(
            np.bincount(self.groups, executed * (missed - risk)) / sizes, risk, delta
        )

    @cached_property
    def _group_sizes(self) -> Ints:
        return np.bincount(self.groups)


def compute_binomial_p_value(positions: Ints, missed: Mask, risk: float) -> float:
    """Return the exact p-value of independent items under a miss rate of `risk`.

    It is the probability of fewer misses, or of as many with the first no earlier. The second term breaks the
    ties that make the plain binomial test conservative. `positions` must order the items at random.
    """
    count, miss_count = len(missed), np.count_nonzero(missed)
    if not miss_count:
        return (1 - risk) ** count
    leading_hits = np.count_nonzero(positions < positions[missed].min())
    remaining_count = count - leading_hits
    all_fewer, fewer, at_most = bdtr(
        [miss_count - 1, miss_count - 1, miss_count], [count, remaining_count, remaining_count], risk
    )
    return float(all_fewer + (1 - risk) ** leading_hits * (at_most - fewer))


def run_fixed_sequence_test(
    outcomes: Sequence[ThresholdOutcomes], start: int, risk: float, delta: float
) -> int | None:
    """Return the last index before the first that fails on any of `outcomes`. `start` must not depend on them."""
    last_passed = None
    for index in range(start, len(outcomes[0].executed)):
        if not all(variant.rejects_null(index, risk, delta) for variant in outcomes):
            break
        last_passed = index
    return last_passed


def rejects_nonnegative_mean(values: Floats, risk: float, delta: float) -> bool:
    """Test independent values of at most 1 − `risk`. The type I error rate is at most `delta`."""
    values = np.ascontiguousarray(values, float)
    return bool(_run_betting_test(values, risk, -np.log(delta), _REQUIRED_LOG_WEALTH, _BET_SIZES))


@compile_cached()
def _run_betting_test(
    values: Floats, risk: float, required_log_wealth: float, log_wealth_grid: Floats, bet_sizes: Floats
) -> bool:
    sum_of_squares = _VARIANCE_PRIOR_COUNT * risk * (1 - risk)
    for index, value in enumerate(values):
        remaining_count = len(values) - index
        deviation = np.sqrt(remaining_count * sum_of_squares / (index + _VARIANCE_PRIOR_COUNT))
        bet_size = _interpolate_bet_size(required_log_wealth, log_wealth_grid, bet_sizes)
        # The second term is the smallest bet with which a run of hits still rejects.
        bet = max(
            bet_size / deviation,
            np.expm1(required_log_wealth / remaining_count) / risk,
        )
        required_log_wealth -= np.log1p(-min(bet, _MAX_BET_FRACTION / (1 - risk)) * value)
        if required_log_wealth <= 0:
            return True
        sum_of_squares += value**2
    return False


@compile_cached()
def _interpolate_bet_size(log_wealth: float, log_wealth_grid: Floats, bet_sizes: Floats) -> float:
    """Return `np.interp` of the arguments, which Numba takes seconds to compile."""
    low, high = 0, len(log_wealth_grid) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if log_wealth_grid[middle] <= log_wealth else (low, middle)
    fraction = (log_wealth - log_wealth_grid[low]) / (log_wealth_grid[high] - log_wealth_grid[low])
    return float(bet_sizes[low] + min(max(fraction, 0.0), 1.0) * (bet_sizes[high] - bet_sizes[low]))


class StartThresholdSelector:
    """Selects the first threshold of the sequence. Any choice from the training items alone is valid.

    A low start executes too few items to reject, and a high one has too many misses. So the sequence is run on
    simulated labels, and starts where the expected certified share is highest.

    Args:
        miss_logits: The training items' log-odds of a miss.
        thresholds: On the same scale, in increasing order.
        groups: The groups of the certifying items.
    """

    def __init__(self, miss_logits: Floats, thresholds: Floats, groups: Ints) -> None:
        logits, sizes = np.sort(miss_logits[np.isfinite(miss_logits)]), np.bincount(groups)
        self._last = len(thresholds) - 1
        self._first = (
            min(int(np.searchsorted(thresholds, logits[0])), self._last) if len(logits) else self._last
        )
        points = logits[:: len(logits) // _MAX_KERNEL_POINTS + 1]
        self._shares = ndtr((thresholds[:, None] - points) / _KERNEL_BANDWIDTH).sum(axis=1) / max(
            len(points), 1
        )
        self._shares *= len(logits) / max(len(miss_logits), 1)
        # The effective sample size is midway between those of identical and of independent items in a group.
        self._counts = self._shares * len(sizes) * (1 + len(sizes) / max((1 / sizes).sum(), 1e-9)) / 2
        self._kernel = np.exp(-(((thresholds[:, None] - thresholds) / _KERNEL_BANDWIDTH) ** 2) / 2)

        mean_logit, noise = logits.sum() / max(len(logits), 1), _get_normal_noise(len(thresholds) + 2)
        design = np.column_stack([np.ones(len(logits)), logits - mean_logit])
        precision = (design.T * expit(logits) * expit(-logits)) @ design + _PRIOR_PRECISION
        coefficients = [mean_logit, 1] + noise[:, :2] @ np.linalg.cholesky(np.linalg.inv(precision)).T
        probabilities = expit(coefficients[:, :1] + coefficients[:, 1:] * (thresholds - mean_logit))
        means = np.diff(self._counts, prepend=0).clip(0) * probabilities
        self._simulated_misses = (means + np.sqrt(means * (1 - probabilities)) * noise[:, 2:]).cumsum(axis=1)

    def select_start(self, risk: float, delta: float) -> int:
        min_count, counts = np.log(delta) / np.log1p(-risk), self._counts
        max_misses = risk * counts + ndtri(delta) * np.sqrt(counts * risk * (1 - risk)) - 0.5
        passes = (self._simulated_misses <= max_misses) & (counts >= min_count)
        failure_indices = np.where(passes, self._last + 1, np.arange(self._last + 1))
        next_failures = np.minimum.accumulate(failure_indices[:, ::-1], axis=1)[:, ::-1]
        expected_shares = (passes * self._shares[next_failures - 1]).mean(axis=0)
        if not expected_shares.any():
            return int(np.clip(np.searchsorted(counts, 2 * min_count), self._first, self._last))
        smoothed_shares = self._kernel @ expected_shares / self._kernel.sum(axis=1)
        return self._first + int(smoothed_shares[self._first :].argmax())


@cache
def _get_normal_noise(column_count: int) -> Floats:
    return np.random.default_rng(0).standard_normal((_SIMULATION_COUNT, column_count))


def compute_group_weights(groups: Ints) -> Floats:
    """Return each item's weight in a mean over groups, which are numbered without gaps."""
    sizes = np.bincount(groups)
    return 1 / (sizes[groups] * len(sizes))


def shuffle_groups(groups: Objects | Ints, seed: int) -> Ints:
    """Number the groups in a seeded order, which does not depend on the order of the items."""
    names, indices = np.unique(groups, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(names))[indices]


def count_training_groups(groups: Ints) -> int:
    """Return how many of the first groups are the training set. The others certify the policy.

    Training on m of n groups loses about 1/m of the share, and testing 1/√(n − m), so m grows as n to the ¾.
    """
    count = int(groups.max(initial=-1)) + 1
    return int(min(_MAX_TRAINING_FRACTION * count, 0.7 * count**0.75))


def estimate_required_groups(outcomes: ThresholdOutcomes, risk: float, delta: float) -> int | None:
    """Estimate the minimum number of labelled groups, or return None if every threshold exceeds `risk`."""
    counts, weights = outcomes.executed.sum(axis=1), compute_group_weights(outcomes.groups)
    shares, misses = outcomes.executed @ weights, (outcomes.executed & outcomes.missed) @ weights
    is_feasible = (misses < risk * shares) & (counts >= min(_MIN_ESTIMATION_ITEMS, counts.max()))
    if not is_feasible.any():
        return None
    rates = misses[is_feasible] / shares[is_feasible]
    divergences = shares[is_feasible] * (rel_entr(rates, risk) + rel_entr(1 - rates, 1 - risk))
    return ceil(-np.log(delta) / max(divergences.max(), 1e-12) / (1 - _MAX_TRAINING_FRACTION))
