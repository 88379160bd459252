"""`fused`: one probability of a miss, from every score and the geometry of the clicks."""

import numpy as np

from misclick.click_models.hit_model_fitting import fit_hit_model
from misclick.evaluation.per_split.scores import SplitScores
from misclick.evaluation.prepared_cell import PreparedCell
from misclick.stats.isotonic import can_fit
from misclick.stats.logistic import sigmoid
from misclick.stats.resampling import Split


def compute_fused_scores(
    prepared: PreparedCell, split: Split, split_scores: dict[str, SplitScores]
) -> SplitScores | None:
    """Fit the hit model on the calibration set and return P(miss), or None with too few hits or misses.

    A probe's score is NaN on its own training rows, so only the holdout rows determine its weight.
    """
    rows = split.screens.subsample_rows(split.calibration, split.seed)
    if not can_fit(prepared.miss[rows]):
        return None
    scores = {
        name: method_scores.staged
        for name, method_scores in split_scores.items()
        if len(method_scores.holdout_rows)
    }
    calibration_scores = {name: values[rows] for name, values in scores.items()}
    model = fit_hit_model(prepared.candidates[rows], calibration_scores, prepared.outcomes[rows])
    probabilities = sigmoid(-model.compute_logits(prepared.candidates.greedy, scores)[:, 0])
    return SplitScores(probabilities, probabilities, np.empty(0, int), is_probability=True)
