"""Seeded simulations of the 95% intervals of differences and of a group's AUROC."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtr

import misclick
from misclick.evaluation.config import EvaluationConfig
from misclick.evaluation.cross_cell.model_comparisons import build_model_comparison_rows
from misclick.evaluation.leaderboard import Leaderboard
from misclick.evaluation.per_split.metrics import measure_cell
from misclick.evaluation.prepared_cell import PreparedCell
from misclick.evaluation.tables import UNFITTED_SCORES, build_table, encode_unfitted_scores
from misclick.stats.analytic_intervals import compute_auroc_interval
from misclick.stats.ranking import compute_auroc

CONFIG = EvaluationConfig(methods=("strong", "weak"), splits=3, draws=200)
SEPARATIONS = {"strong": 1.4, "weak": 0.6}
SCREEN_SIZES = {
    "one item each": np.ones(200, int),
    "few even screens": np.full(15, 12),
    "uneven screens": np.ceil(60 / np.arange(1, 61)).astype(int),
}


def draw_dependent_noise(rng, screens):
    """Standard normal noise, half of whose variance is shared within a screen."""
    return (rng.normal(size=screens.max() + 1)[screens] + rng.normal(size=len(screens))) / 2**0.5


def draw_scores(rng, screens, miss, separation):
    hit_noise, miss_noise = (draw_dependent_noise(rng, screens) for _ in range(2))
    return np.where(miss, separation + miss_noise, hit_noise)


def get_true_auroc(separation):
    return ndtr(separation / 2**0.5)


def create_cell(rng, screens, difficulty, model, skill, gain):
    """The accuracy is ndtr(`skill`), and `gain` multiplies the scores' separations."""
    miss = (difficulty + draw_dependent_noise(rng, screens)) / 2**0.5 > skill
    scores = {name: draw_scores(rng, screens, miss, gain * value) for name, value in SEPARATIONS.items()}
    records = [
        misclick.Record(
            id=str(row),
            model=model,
            dataset="synthetic",
            screen=str(screen),
            correct=not miss[row],
            scores={name: float(values[row]) for name, values in scores.items()},
        )
        for row, screen in enumerate(screens)
    ]
    return misclick.read(records)[0]


def simulate_differences(screen_sizes, trial_count):
    """Return the coverage of the intervals of two models' accuracy and AUROC, and of two methods' AUROC."""
    rng, screens = np.random.default_rng(0), np.repeat(np.arange(len(screen_sizes)), screen_sizes)
    tables = {
        "metrics": build_table("metrics", [{"method": "strong", "metric": "auroc", "mean": 0.5}]),
        **{name: build_table(name, ()) for name in ("methods", "fitted_scores")},
    }
    strong, weak = SEPARATIONS.values()
    expected = (ndtr(0.5) - ndtr(0.2), get_true_auroc(strong) - get_true_auroc(strong / 2))
    expected += (get_true_auroc(strong) - get_true_auroc(weak),)
    covered = []
    for seed in range(trial_count):
        config, difficulty = replace(CONFIG, seed=seed), draw_dependent_noise(rng, screens)
        cells = [create_cell(rng, screens, difficulty, *model) for model in (("a", 0.5, 1), ("b", 0.2, 0.5))]
        prepared, other = (PreparedCell.from_cell(cell, config) for cell in cells)
        tables_by_cell = {
            cell: tables | {UNFITTED_SCORES: encode_unfitted_scores(scores)}
            for cell, scores in zip(cells, (prepared.unfitted_scores, other.unfitted_scores), strict=True)
        }
        rows = [
            *build_model_comparison_rows(tables_by_cell, config),
            *Leaderboard(prepared, measure_cell(prepared, [], lambda steps: None)).build_method_pair_rows(),
        ]
        covered.append(
            [row["low"] <= value <= row["high"] for row, value in zip(rows, expected, strict=True)]
        )
    return np.mean(covered, axis=0)


def simulate_group_auroc(screen_sizes, separation, miss_threshold, trial_count):
    rng, screens = np.random.default_rng(0), np.repeat(np.arange(len(screen_sizes)), screen_sizes)
    covered = []
    for _ in range(trial_count):
        miss = draw_dependent_noise(rng, screens) > miss_threshold
        scores = draw_scores(rng, screens, miss, separation)
        low, high = compute_auroc_interval(compute_auroc(scores, miss), scores, miss, screens)
        covered += [] if np.isnan(low) else [low <= get_true_auroc(separation) <= high]
    return np.mean(covered)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["few even screens", "uneven screens"])
def test_difference_intervals_cover(layout):
    coverage = simulate_differences(SCREEN_SIZES[layout], trial_count=200)
    # The standard error of each rate is 0.015, and that of their mean 0.009.
    assert coverage.min() >= 0.9
    assert 0.92 <= coverage.mean() <= 0.98


@pytest.mark.parametrize("layout", SCREEN_SIZES)
@pytest.mark.parametrize(("separation", "miss_threshold"), [(0, 0.3), (1.4, 0.3), (2.5, 1.2)])
def test_group_auroc_interval_covers(layout, separation, miss_threshold):
    assert 0.915 <= simulate_group_auroc(SCREEN_SIZES[layout], separation, miss_threshold, 500) <= 0.99
