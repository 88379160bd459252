"""The gate's policy on arrays: after each round of calls, execute, defer, or continue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isnan
from statistics import NormalDist
from typing import Annotated, Literal

import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from misclick.click_models.candidates import Candidates, build_candidates
from misclick.click_models.click_errors import ClickErrors
from misclick.click_models.format1_features import build_format1_candidates
from misclick.click_models.hit_model import HitModel
from misclick.click_models.hit_model_fitting import fit_hit_model
from misclick.gate.signals import Round
from misclick.records.cell import Cell
from misclick.utils.arrays import Floats, Ints, Mask
from misclick.utils.jit import tiered_compiler

MAX_MISS_LOGIT = 30.0
"""The bound on the log-odds of a miss. An item that cannot be judged has infinity."""
_MAX_UNSUPPORTED_LOGIT = -0.1
"""The highest log-odds of a hit for a candidate that needs support and has none. No threshold admits it."""
_POINT_METHODS = ("p_true", "verbalized_2s")
"""Each is the stated probability that the greedy click misses, from a separate call about that point."""
_MIN_GAIN_PER_CALL = 0.01
_MIN_GAIN_PER_REVIEWER_CALL = 0.04
"""A call is made if it is expected to move the miss logit this far past the threshold, times its price."""
_NORMAL_GAPS = np.linspace(4, 0, 81)
_EXPECTED_EXCESS = np.array([NormalDist().pdf(gap) - gap * NormalDist().cdf(-gap) for gap in _NORMAL_GAPS])
"""E[max(Z − gap, 0)] for a standard normal Z."""


@dataclass(eq=False, slots=True)
class RoundFeatures:
    """The evidence about some items after a round."""

    candidates: Candidates
    scores: dict[str, Floats]
    missing_input: Mask

    def __getitem__(self, rows: Ints | Mask) -> "RoundFeatures":
        scores = {name: values[rows] for name, values in self.scores.items()}
        return RoundFeatures(self.candidates[rows], scores, self.missing_input[rows])


class RoundFeatureIterator:
    """A cell's evidence after each round, without that of later rounds.

    Attributes:
        missing_input: For each round, the items that lack an input or a score of it or of an earlier round.
    """

    def __init__(
        self, cell: Cell, rounds: Sequence[Round], format1: bool = False, errors: ClickErrors | None = None
    ) -> None:
        self.cell, self.rounds, self._format1, self._errors = cell, rounds, format1, errors
        self.missing_input = [np.zeros(len(cell), bool)] * len(rounds)
        self._scores_by_round: list[dict[str, Floats]] = []
        self._missing_masks: list[tuple[str, Mask]] = []
        self._complete_inputs: set[str] = set()
        masks = [check(cell) for current in rounds for check in current.input_checks]
        if len(cell) and 0 not in b"".join(map(np.ndarray.tobytes, masks)):
            self._complete_inputs.update(*[current.model_needs for current in rounds])
        # Scores wait for their round, unless an item may lack one.
        for index, current in enumerate(rounds):
            if current.has_partial_methods or not self._complete_inputs:
                self._add_scores(index)

    def describe_missing_input(self, row: int) -> str | None:
        """Return the description of the first required input or score that item `row` lacks."""
        return next((description for description, mask in self._missing_masks if mask[row]), None)

    def __iter__(self) -> Iterator[RoundFeatures]:
        all_candidates = iter_round_candidates(self.cell, self.rounds, self._errors, self._format1)
        for index, candidates in enumerate(all_candidates):
            self._add_scores(index)
            yield RoundFeatures(candidates, self._scores_by_round[index], self.missing_input[index])

    def _add_scores(self, last_index: int) -> None:
        """Extend the scores and `missing_input` to the round at `last_index`."""
        for index in range(len(self._scores_by_round), last_index + 1):
            current = self.rounds[index]
            scores = current.compute_scores(self.cell, self._complete_inputs)
            self._scores_by_round.append(self._scores_by_round[-1] | scores if index else scores)
            if not self._complete_inputs or (scores and np.count_nonzero(np.isnan([*scores.values()]))):
                masks = dict(current.find_missing_inputs(self.cell, scores))
                self._missing_masks += masks.items()
                is_missing = np.logical_or.reduce([self.missing_input[index], *masks.values()])
                self.missing_input[index:] = [is_missing] * (len(self.rounds) - index)


def iter_round_candidates(
    cell: Cell, rounds: Sequence[Round], errors: ClickErrors | None, format1: bool = False
) -> Iterator[Candidates]:
    """Candidates are expensive, so those of a round are built only when it is reached."""
    sources: list[str] = []
    reviewers: list[str] = []
    for current in rounds:
        sources += current.candidate_sources
        reviewers += current.reviewers or ()
        if current.candidate_sources and format1:
            candidates = build_format1_candidates(cell, sources)
        elif current.candidate_sources:
            candidates = build_candidates(cell, sources, reviewers, errors)
        yield candidates


@dataclass(eq=False, slots=True)
class StagePrediction:
    """A stage's output.

    Attributes:
        logits: The log-odds of a hit, items × candidates.
        candidate_index: The candidate that would be executed.
        miss_logit: Its log-odds of a miss. Infinity if it cannot be judged, and NaN if it cannot be judged yet.
    """

    logits: Floats
    candidate_index: Ints
    miss_logit: Floats


class Stage(Struct, frozen=True, forbid_unknown_fields=True):
    """The model that is applied after one round.

    Attributes:
        model: P(hit) of each candidate.
        margin: The cascade stops here if the miss logit is at least this far from the threshold.
        without_evidence: What happens to an item without another response or page evidence. If unset, it is
            judged on its scores.
        requires_support: Execute a candidate only if another response or the page confirms it.
    """

    model: HitModel
    margin: Annotated[float, Meta(ge=0, le=1e3)] = 0.0
    without_evidence: Literal["continue", "defer"] | UnsetType = UNSET
    requires_support: bool | UnsetType = UNSET

    def predict(self, features: RoundFeatures, own_click: bool) -> StagePrediction:
        """With `own_click`, only the greedy click can be executed."""
        candidates = features.candidates
        logits = self.model.compute_logits(candidates, features.scores)
        eligible = _cap_unsupported_logits(logits, features) if self.requires_support else logits
        indices, miss_logit = np.empty(len(logits), np.int64), np.empty(len(logits))
        slot_count = 1 if own_click else logits.shape[1]
        _select_candidates(
            eligible, slot_count, candidates.usable, features.missing_input, indices, miss_logit
        )
        if self.without_evidence and features.scores.keys().isdisjoint(_POINT_METHODS):
            evidence = candidates.get_feature("is_compared")[:, 0] + candidates.get_feature("has_page")[:, 0]
            if np.count_nonzero(evidence) < len(evidence):
                lacks_evidence = (evidence == 0) & (miss_logit < np.inf)
                miss_logit[lacks_evidence] = np.nan if self.without_evidence == "continue" else np.inf
        return StagePrediction(logits, indices, miss_logit)

    def should_stop(self, miss_logit: float | Floats, threshold: float | Floats) -> bool | Mask:
        gap = miss_logit - threshold
        return (gap >= self.margin) | (gap <= -self.margin)


@tiered_compiler.register_kernel(seconds_per_element=2e-6, nogil=False)
def _select_candidates(
    logits: Floats, slot_count: int, usable: Mask, missing_input: Mask, indices: Ints, miss_logits: Floats
) -> None:
    """Fill `indices` and `miss_logits` for the best of each item's first `slot_count` candidates."""
    for item in range(len(logits)):
        best, is_valid = 0, usable[item, 0] and not missing_input[item]
        for slot in range(slot_count):
            is_valid = is_valid and not isnan(logits[item, slot])
            if logits[item, slot] > logits[item, best]:
                best = slot
        miss_logit = min(max(-logits[item, best], -MAX_MISS_LOGIT), MAX_MISS_LOGIT)
        indices[item], miss_logits[item] = best, miss_logit if is_valid else np.inf


def _cap_unsupported_logits(logits: Floats, features: RoundFeatures) -> Floats:
    candidates = features.candidates
    is_supported = (candidates.get_feature("is_supported") > 0) | (candidates.get_feature("page_logit") > 0)
    # The model's opinion of the point counts only if no click contradicts it.
    if opinions := [features.scores[name] for name in _POINT_METHODS if name in features.scores]:
        is_supported[:, 0] |= (np.max(opinions, axis=0) < 0.5) & (
            candidates.get_feature("is_compared")[:, 0] == 0
        )
    return np.where(is_supported, logits, np.minimum(logits, _MAX_UNSUPPORTED_LOGIT))


def fit_stages(
    features: Sequence[RoundFeatures],
    outcomes: Sequence[Floats],
    rounds: Sequence[Round],
    own_click: bool,
    proposed: bool = False,
    starter: HitModel | None = None,
) -> list[Stage]:
    """Fit a stage for each round on the same training items. Without items, each is `starter`.

    Args:
        features: The training items' evidence after each round.
        outcomes: Their candidates' outcomes after each round.
        rounds: From `plan_rounds`.
        own_click: Whether only the greedy click can be executed.
        proposed: Whether the greedy click is another agent's, and so needs independent evidence.
        starter: The prior model. The default is the shipped one.
    """
    stages = []
    for index, (evidence, hits) in enumerate(zip(features, outcomes, strict=True)):
        usable_hits = np.where(evidence.missing_input[:, None], np.nan, hits)
        stage = Stage(fit_hit_model(evidence.candidates, evidence.scores, usable_hits, starter))
        is_last = index + 1 == len(rounds)
        if proposed:
            stage = replace(stage, requires_support=True, without_evidence="defer" if is_last else "continue")
        elif not (stage.model.scores or is_last):
            stage = replace(stage, without_evidence="continue")
        stages.append(stage)
    miss_logits = np.array(
        [
            stage.predict(evidence, own_click).miss_logit
            for stage, evidence in zip(stages, features, strict=True)
        ]
    )
    min_gains = np.cumsum(
        [
            current.cost * (_MIN_GAIN_PER_REVIEWER_CALL if current.reviewers else _MIN_GAIN_PER_CALL)
            for current in rounds
        ]
    )
    return [
        replace(stage, margin=_compute_margin(miss_logits[index:], min_gains[index + 1 :] - min_gains[index]))
        for index, stage in enumerate(stages)
    ]


def _compute_margin(miss_logits: Floats, min_gains: Floats) -> float:
    """Return the distance from the threshold beyond which no later round is worth its cost.

    `miss_logits` is rounds × items, starting with the current round, and `min_gains` is for the later rounds.
    """
    miss_logits = miss_logits[:, np.isfinite(miss_logits[0]) & np.isfinite(miss_logits[-1])]
    # One pseudo-item that moves by 1 keeps a small training set from making a round look useless.
    squared_moves = 1 + np.nansum((miss_logits[1:] - miss_logits[0]) ** 2, axis=1)
    move_deviations = np.sqrt(squared_moves / (1 + miss_logits.shape[1]))
    gaps = np.interp(min_gains / move_deviations, _EXPECTED_EXCESS, _NORMAL_GAPS)
    return round(float((gaps * move_deviations).max(initial=0)), 4)


@dataclass(frozen=True, eq=False)
class CascadeTrace:
    """Rounds × items: each stage's prediction for labelled items, whether or not the cascade reaches it."""

    stages: Sequence[Stage]
    miss_logits: Floats
    misses: Mask

    @staticmethod
    def from_predictions(
        stages: Sequence[Stage], predictions: Sequence[StagePrediction], outcomes: Sequence[Floats]
    ) -> "CascadeTrace":
        chosen_outcomes = [
            hits[np.arange(len(hits)), prediction.candidate_index]
            for prediction, hits in zip(predictions, outcomes, strict=True)
        ]
        miss_logits = np.array([prediction.miss_logit for prediction in predictions])
        return CascadeTrace(stages, miss_logits, np.array(chosen_outcomes) != 1)

    def __getitem__(self, rows: Ints | Mask) -> "CascadeTrace":
        return CascadeTrace(self.stages, self.miss_logits[:, rows], self.misses[:, rows])

    def apply_thresholds(self, thresholds: Floats) -> tuple[Ints, Floats, Mask]:
        """Return thresholds × items: the stage where the cascade stops, and its miss logit and outcome there."""
        stop_indices = np.full((len(thresholds), self.miss_logits.shape[1]), len(self.stages) - 1, np.int8)
        for index in reversed(range(len(self.stages) - 1)):
            stop_indices[self.stages[index].should_stop(self.miss_logits[index], thresholds[:, None])] = index
        items = np.arange(stop_indices.shape[1])
        return stop_indices, self.miss_logits[stop_indices, items], self.misses[stop_indices, items]
