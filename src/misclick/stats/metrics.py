"""The six metrics, computed for the sample and for every bootstrap draw in one pass over the items."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from misclick.utils.arrays import Floats, Ints, Mask
from misclick.utils.jit import compile_cached

METRICS = ("auroc", "prr", "aurc", "ause", "ece", "brier")
ECE_BINS = 20
CURVE_FRACTIONS = np.arange(1, 51) / 50

_MAX_INT32 = 2**31 - 1
_compile_kernel = compile_cached(nogil=True, error_model="numpy")


@_compile_kernel
def compute_weighted_sums(rows: Ints, values: Floats | Mask, weights: Ints) -> Floats:
    """Return the weighted sum of `values`, which are aligned with `rows`, for each column of `weights`."""
    sums = np.zeros(weights.shape[1])
    for position, row in enumerate(rows):
        value = 1.0 * values[position]
        for column in range(len(sums)):
            sums[column] += value * weights[row, column]
    return sums


@_compile_kernel
def _compute_error_sums(order: Ints, rows: Ints, bins: Ints, errors: Floats, weights: Ints) -> Floats:
    """Return the weighted sum of `errors` in each bin, then that of their squares, as (bins + 1) × columns.

    `order` sorts `errors`. Calibrated probabilities repeat, so the weights of equal errors are added as integers.
    """
    columns = weights.shape[1]
    sums, counts = np.zeros((ECE_BINS + 1, columns)), np.zeros(columns, np.int32)
    for position, item in enumerate(order):
        row, error, bin_index = rows[item], errors[item], bins[item]
        for column in range(columns):
            counts[column] += weights[row, column]
        next_item = order[min(position + 1, len(order) - 1)]
        if next_item == item or errors[next_item] != error or bins[next_item] != bin_index:
            bin_sums, square_sums = sums[bin_index], sums[ECE_BINS]
            for column in range(columns):
                bin_sums[column] += error * counts[column]
                square_sums[column] += error * error * counts[column]
                counts[column] = 0
    return sums


@_compile_kernel
def _integrate_losses(
    scores: Floats, rows: Ints, losses: Floats, weights: Ints, harmonic_sums: Floats, cuts: Ints
) -> tuple[Floats, Floats]:
    """Integrate the loss over the cumulative weight c, for rows that are sorted by score.

    Tied rows share their mean loss. Summation by parts needs work only where the loss changes.

    Returns:
        Five rows with an entry per column of `weights`: the integrals of the loss against `harmonic_sums[c]`, c
        and c², then the first two up to c = `cuts`. The last three are valid only if `cuts` is not empty.
        Second, the unweighted cumulative loss after each row.
    """
    row_count, columns = len(rows), weights.shape[1]
    integrals, cumulative_losses = np.zeros((5, columns)), np.zeros(row_count + 1)
    harmonic, linear, quadratic = integrals[0], integrals[1], integrals[2]
    counts, start_counts, tied_losses = (
        np.zeros(columns, np.int32),
        np.zeros(columns, np.int32),
        np.zeros(columns),
    )
    pending_cuts = cuts.copy()
    start, previous_loss = 0, 0.0
    while start <= row_count:
        end, is_uniform, loss_sum = start, True, 0.0
        for position in range(start, row_count):
            if scores[position] > scores[start] or np.isnan(scores[position]) > np.isnan(scores[start]):
                break
            is_uniform &= losses[position] == losses[start]
            loss_sum += losses[position]
            end += 1
        loss = losses[start] if is_uniform and end > start else 0.0
        if loss != previous_loss or not is_uniform or end == start:
            reached_count = 0
            for column in range(len(cuts)):
                reached_count += pending_cuts[column] <= counts[column]
            for column in range(columns if reached_count else 0):
                if pending_cuts[column] <= counts[column]:
                    cut = cuts[column]
                    integrals[3, column] = harmonic[column] + previous_loss * harmonic_sums[cut]
                    integrals[4, column] = linear[column] + previous_loss * cut
                    pending_cuts[column] = _MAX_INT32
            # The loops are separate so that all but the look-ups in `harmonic_sums` are vectorised.
            change, previous_loss = previous_loss - loss, loss
            for column in range(columns if change else 0):
                harmonic[column] += change * harmonic_sums[np.uint32(counts[column])]
            for column in range(len(cuts) if change else 0):
                term = change * counts[column]
                linear[column] += term
                quadratic[column] += term * counts[column]
        for column in range(0 if is_uniform else columns):
            start_counts[column], tied_losses[column] = counts[column], 0.0
        for position in range(start, end):
            row, row_loss = rows[position], losses[position]
            cumulative_losses[position + 1] = cumulative_losses[position] + loss_sum / (end - start)
            for column in range(columns):
                counts[column] += weights[row, column]
            for column in range(columns if row_loss and not is_uniform else 0):
                tied_losses[column] += row_loss * weights[row, column]
        for column in range(0 if is_uniform else columns):
            low, high = np.uint32(start_counts[column]), np.uint32(counts[column])
            mean = tied_losses[column] / max(counts[column] - start_counts[column], 1)
            if len(cuts) and pending_cuts[column] <= counts[column]:
                cut = cuts[column]
                integrals[3, column] = harmonic[column] + mean * (harmonic_sums[cut] - harmonic_sums[low])
                integrals[4, column] = linear[column] + mean * (cut - start_counts[column])
                pending_cuts[column] = _MAX_INT32
            harmonic[column] += mean * (harmonic_sums[high] - harmonic_sums[low])
            linear[column] += tied_losses[column]
            quadratic[column] += tied_losses[column] * (low + high)
        start = max(end, start + 1)
    return integrals, cumulative_losses


class MetricResult(NamedTuple):
    metrics: Floats
    """`METRICS` × columns of weights, NaN where undefined."""
    risk_coverage: Floats
    sparsification: Floats


def divide_or_nan(numerator: Floats, denominator: Floats) -> Floats:
    """Divide elementwise, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 1e-9, denominator, np.nan)


class _RiskStatistics(NamedTuple):
    """With Rₖ the mean loss of the k least uncertain items. All but `curve` have an entry per column of weights."""

    risk_sums: Floats
    """Σ Rₖ."""
    tail_risk_sums: Floats
    """Σ Rₖ over the upper half of k."""
    concordant_pairs: Floats
    """The number of (miss, hit) pairs in the right order."""
    curve: Floats


class _WeightedLosses:
    """The losses of a set of rows, prepared for ranking by many scores.

    With H the harmonic numbers, the loss at position p of n enters Σ Rₖ with the factor H[n] − H[p − 1], and
    H[0] + … + H[c − 1] = c·(H[c] − 1).
    """

    def __init__(self, rows: Ints, losses: Floats | Mask, weights: Ints) -> None:
        self._rows, self._losses, self._weights = rows, losses.astype(float), weights
        self.counts = compute_weighted_sums(rows, np.ones(len(rows)), weights)
        self.totals = compute_weighted_sums(rows, self._losses, weights)
        counts = self.counts.astype(np.int32)
        harmonic = np.append(0, np.cumsum(1 / np.arange(1, counts.max() + 1)))
        self._harmonic_sums = np.arange(len(harmonic)) * (harmonic - 1)
        halves = (counts + 1) // 2
        self._cuts = halves if losses.dtype == bool else halves[:0]
        self._total_harmonic, self._half_harmonic = harmonic[counts], harmonic[halves]
        self._curve_counts = np.ceil(CURVE_FRACTIONS * len(rows) - 1e-9).astype(int)
        self._curve_scales = divide_or_nan(np.ones(len(CURVE_FRACTIONS)), 1.0 * self._curve_counts)

    def compute_statistics(self, scores: Floats) -> _RiskStatistics:
        """NaN is the highest score. Unless the losses are boolean, only `risk_sums` and `curve` are valid."""
        order = scores.argsort()
        (harmonic, linear, quadratic, head_harmonic, head_linear), cumulative_losses = _integrate_losses(
            scores[order],
            self._rows[order],
            self._losses[order],
            self._weights,
            self._harmonic_sums,
            self._cuts,
        )
        risk_sums = self._total_harmonic * self.totals - harmonic
        return _RiskStatistics(
            risk_sums,
            risk_sums - (self._half_harmonic * head_linear - head_harmonic),
            (quadratic - linear * linear) / 2,
            cumulative_losses[self._curve_counts] * self._curve_scales,
        )

    @cached_property
    def oracle_statistics(self) -> _RiskStatistics:
        return self.compute_statistics(self._losses)


class MetricCalculator:
    """Measures scores on the items `rows`. `severity` is NaN where an item has none.

    `weights` is items × columns of bytes, and says how often each column counts each item.
    """

    def __init__(self, rows: Ints, miss: Mask, severity: Floats, weights: Ints) -> None:
        self._rows, self._miss, self._weights = rows, miss[rows], weights
        self._has_severity = self._miss & ~np.isnan(severity[rows])
        self._misses = _WeightedLosses(rows, self._miss, weights)
        self._severities = _WeightedLosses(
            rows[self._has_severity], severity[rows[self._has_severity]], weights
        )
        counts, miss_counts = self._misses.counts, self._misses.totals
        pair_counts = miss_counts * (counts - miss_counts)
        self._random_tail_sums = divide_or_nan(miss_counts, counts) * (counts // 2)
        oracle_gains = (self._random_tail_sums - self._misses.oracle_statistics.tail_risk_sums) * (
            pair_counts > 0
        )
        denominators = np.array(
            [pair_counts, oracle_gains, counts, self._severities.counts - 1, counts, counts]
        )
        self._denominators = np.where(denominators > 1e-9, denominators, np.nan)

    def __call__(self, scores: Floats, p_miss: Floats | None = None) -> MetricResult:
        """The scores and probabilities are those of `rows`, in their order."""
        misses = self._misses.compute_statistics(scores)
        severities = self._severities.compute_statistics(scores[self._has_severity])
        numerators = [
            misses.concordant_pairs,
            self._random_tail_sums - misses.tail_risk_sums,
            np.maximum(misses.risk_sums, 0),
            np.maximum(severities.risk_sums - self._severities.oracle_statistics.risk_sums, 0),
            *self._sum_calibration_errors(p_miss),
        ]
        return MetricResult(np.array(numerators) / self._denominators, misses.curve, severities.curve)

    def get_oracle_curves(self) -> tuple[Floats, Floats]:
        return self._misses.oracle_statistics.curve, self._severities.oracle_statistics.curve

    def _sum_calibration_errors(self, p_miss: Floats | None) -> list[Floats]:
        if p_miss is None:
            return [np.full(self._weights.shape[1], np.nan)] * 2
        errors = p_miss - self._miss
        sums = _compute_error_sums(
            errors.argsort(), self._rows, assign_bins(p_miss, ECE_BINS), errors, self._weights
        )
        return [np.abs(sums[:-1]).sum(axis=0), sums[-1]]


def assign_bins(probabilities: Floats, bin_count: int) -> Ints:
    return np.minimum((probabilities * bin_count).astype(int), bin_count - 1)


def get_undefined_reason(metric: str, miss: Mask, severity: Floats) -> str | None:
    """Return why `metric` is undefined on every subset of these items, or None if it is defined."""
    if not len(miss):
        return "no labelled item has a click"
    if metric == "ause" and np.sum(miss & ~np.isnan(severity)) < 2:
        return "needs two or more misses with a click and a target"
    if metric in ("auroc", "prr") and miss.all() == miss.any():
        return f"every click is a {'miss' if miss.any() else 'hit'}"
    return None
