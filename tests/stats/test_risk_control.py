"""The certificate's error rate, over 1,000 simulated calibrations of each kind."""

from itertools import product

import numpy as np
import pytest
from scipy.stats import binom

import misclick
from misclick.click_models.hit_model import HitModel
from misclick.gate.cascade import CascadeTrace, Stage
from misclick.gate.certificate import THRESHOLDS, Calibration
from misclick.stats.risk_control import (
    ThresholdOutcomes,
    compute_binomial_p_value,
    rejects_nonnegative_mean,
    shuffle_groups,
)

TRIAL_COUNT = 1000
MAX_ERROR_COUNT = binom.ppf(0.99, TRIAL_COUNT, 0.05)
"""The 99th percentile of the error count of a procedure whose error rate is exactly 5%."""


@pytest.mark.parametrize(("risk", "clicks"), [(0.1, 29), (0.05, 59), (0.01, 299)])
def test_minimum_number_of_hits_that_certifies_a_risk(risk, clicks):
    def rejects_null(count):
        return ThresholdOutcomes(
            np.ones((1, count), bool), np.zeros((1, count), bool), np.arange(count)
        ).rejects_null(0, risk, 0.05)

    assert (rejects_null(clicks - 1), rejects_null(clicks)) == (False, True)


@pytest.mark.parametrize("risk", [0.1, 0.4])
def test_binomial_p_value_is_exact_over_every_outcome(risk):
    outcomes = np.array(list(product([False, True], repeat=10)))
    positions, miss_counts = np.random.default_rng(0).permutation(10), outcomes.sum(axis=1)
    p_values = np.array([compute_binomial_p_value(positions, missed, risk) for missed in outcomes])
    is_as_extreme = p_values <= p_values[:, None] + 1e-15

    def compute_rejection_rates(miss_rate):
        return is_as_extreme @ (miss_rate**miss_counts * (1 - miss_rate) ** (10 - miss_counts))

    assert compute_rejection_rates(risk) == pytest.approx(p_values)
    assert (compute_rejection_rates(risk + 0.05) <= p_values + 1e-12).all()
    assert (p_values <= binom.cdf(miss_counts, 10, risk) + 1e-12).all()


@pytest.mark.slow
@pytest.mark.parametrize("executed", [1, 0.2])
def test_betting_rarely_rejects_a_mean_of_zero(executed):
    rng = np.random.default_rng(0)
    values = ((rng.random((TRIAL_COUNT, 150)) < 0.2) - 0.2) * (rng.random((TRIAL_COUNT, 150)) < executed)
    assert 10 < sum(rejects_nonnegative_mean(row, 0.2, 0.05) for row in values) <= MAX_ERROR_COUNT


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_error_rate_with_tied_scores(shared):
    """The second of five tied groups brings the rate just past the limit. A large screenshot misses less."""
    rng, miss_rates = np.random.default_rng(1), np.array([0.06, 0.345, 0.5, 0.7, 0.9])
    rates, thresholds = miss_rates.cumsum() / np.arange(1, 6), []
    for seed in range(TRIAL_COUNT):
        scores = rng.integers(5, size=400)
        miss = rng.random(400) < miss_rates[scores]
        screens = np.arange(400).repeat(np.where(miss, 1, rng.integers(1, 9, 400)) if shared else 1)
        thresholds.append(
            misclick.control_risk(scores[screens], miss[screens], 0.2, screens=screens, seed=seed)
        )
    certified = np.array(thresholds)[~np.isnan(thresholds)].clip(0, 4).astype(int)
    assert np.sum(rates[certified] > 0.2) <= MAX_ERROR_COUNT
    assert len(certified) > 0.4 * TRIAL_COUNT


def generate_trace(rng, screens, items_per_screen):
    """A cascade of three rounds whose miss logits are too low. A screenshot's items share their outcome."""
    steps = rng.normal([[-1], [0], [0]], [[1.2], [0.8], [0.4]], (3, screens)).cumsum(axis=0)
    missed = rng.random(screens) < 1 / (1 + np.exp(-0.8 * steps[-1] - 0.3))
    names = np.arange(screens).repeat(items_per_screen)
    stages = [Stage(HitModel(0, {}, {}, {}), margin) for margin in (1, 0.5, 0)]
    return CascadeTrace(stages, steps[:, names].round(1), np.tile(missed[names], (3, 1))), names


@pytest.mark.slow
@pytest.mark.parametrize(("risks", "items_per_screen"), [([0.25], 1), ([0.25], 3), ([0.2, 0.25, 0.3], 1)])
def test_familywise_error_rate_of_a_cascade(risks, items_per_screen):
    rng = np.random.default_rng(2)
    _, miss_logits, missed = generate_trace(rng, 100_000, 1)[0].apply_thresholds(THRESHOLDS)
    executed = miss_logits <= THRESHOLDS[:, None]
    rates = dict(zip(THRESHOLDS, (executed & missed).sum(1) / np.maximum(executed.sum(1), 1), strict=True))
    error_count = certified = 0
    for seed in range(TRIAL_COUNT):
        trace, names = generate_trace(rng, 400, items_per_screen)
        thresholds = Calibration(trace, shuffle_groups(names, seed)).certify_thresholds(risks, 0.95)
        error_count += any(
            t is not None and rates[t] > risk for t, risk in zip(thresholds, risks, strict=True)
        )
        certified += thresholds[-1] is not None
    assert error_count <= MAX_ERROR_COUNT
    assert certified > 0.5 * TRIAL_COUNT


def test_nothing_is_certified_from_too_few_labels_and_a_missing_score_is_never_accepted():
    assert np.isnan(misclick.control_risk(np.arange(20), np.zeros(20), 0.05))
    assert np.isnan(misclick.control_risk([], [], 0.05))
    assert misclick.control_risk([0] * 200 + [np.nan] * 200, [0] * 200 + [1] * 200, 0.05) == np.inf
