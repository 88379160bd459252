"""Certifies a gate on labelled records: the cascade is fitted on some screens and tested on the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from misclick.click_models.candidates import fit_click_errors
from misclick.click_models.click_errors import ClickError
from misclick.click_models.hit_model import HitModel
from misclick.gate.cascade import (
    CascadeTrace,
    RoundFeatureIterator,
    RoundFeatures,
    Stage,
    StagePrediction,
    fit_stages,
    iter_round_candidates,
)
from misclick.gate.record_sample import group_screens
from misclick.gate.signals import Round
from misclick.records.cell import Cell
from misclick.stats.risk_control import (
    StartThresholdSelector,
    ThresholdOutcomes,
    count_training_groups,
    estimate_required_groups,
    run_fixed_sequence_test,
    shuffle_groups,
)
from misclick.utils.arrays import Floats, Ints, Mask

MAX_THRESHOLD = 0.0
"""No click with a miss probability over one half is executed."""
THRESHOLDS = np.arange(-80, 1) / 10
"""On the miss logit. They are fixed in advance, so tied values always fall on the same side."""
_MAX_UNTARGETED_FRACTION = 0.03


def has_enough_targets(target_count: int, untargeted_count: int) -> bool:
    """Return whether the labels can certify moved clicks.

    A label without a target says nothing about a moved click, which then counts as a miss. So only a few such
    labels are tolerated.
    """
    limit = max(1, _MAX_UNTARGETED_FRACTION * (target_count + untargeted_count))
    return untargeted_count <= limit and untargeted_count < target_count


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """Items with their evidence and their candidates' outcomes after each round.

    Attributes:
        screens: The index of each item's group. Items of one group may depend on one another.
        own_click: Whether only the greedy click can be executed.
        proposed: Whether the greedy click is judged as a proposed point.
        click_errors: Those that the candidates are corrected for.
    """

    cell: Cell
    features: list[RoundFeatures]
    outcomes: list[Floats]
    screens: Ints
    rounds: Sequence[Round]
    own_click: bool
    proposed: bool
    click_errors: dict[str, ClickError] | None = None

    @staticmethod
    def from_cell(
        cell: Cell, rounds: Sequence[Round], own_click: bool = False, proposed: bool = False
    ) -> "CalibrationData":
        """For a cell whose items all have a label. `own_click` is also set if too many lack a target."""
        has_target = (cell.targets.present | cell.targets.absent)[cell.clicked]
        own_click = own_click or not has_enough_targets(int(has_target.sum()), int(np.sum(~has_target)))
        return CalibrationData.from_groups(cell, rounds, group_screens(cell), own_click, proposed)

    @staticmethod
    def from_groups(
        cell: Cell, rounds: Sequence[Round], groups: Ints, own_click: bool, proposed: bool
    ) -> "CalibrationData":
        features = list(RoundFeatureIterator(cell.without_labels(), rounds))
        outcomes = [current.candidates.compute_outcomes(cell) for current in features]
        return CalibrationData(cell, features, outcomes, groups, rounds, own_click, proposed)

    def __getitem__(self, rows: Ints | Mask) -> "CalibrationData":
        return replace(
            self,
            cell=self.cell.take(rows),
            features=[current[rows] for current in self.features],
            outcomes=[hits[rows] for hits in self.outcomes],
            screens=self.screens[rows],
        )

    @property
    def calls(self) -> Ints:
        """The number of calls made by the end of each round."""
        return np.cumsum([current.calls for current in self.rounds])

    def fit_click_errors(self, rows: Mask) -> dict[str, ClickError] | None:
        """Estimate the sources' errors on `rows`. Return None if there is no click to correct.

        Page evidence is about the points as they were given, so those are never corrected.
        """
        sources = [source for current in self.rounds for source in current.candidate_sources]
        cell = self.cell.take(rows)
        if "page" in sources or self.outcomes[-1].shape[1] == 1 or not cell.targets.present.any():
            return None
        return fit_click_errors(
            cell, sources, [name for current in self.rounds for name in current.reviewers or ()]
        )

    def correct_clicks(self, errors: dict[str, ClickError] | None) -> "CalibrationData":
        """Return the data with its candidates corrected for `errors`."""
        if errors is None:
            return self
        all_candidates = list(iter_round_candidates(self.cell, self.rounds, errors))
        return replace(
            self,
            features=[
                RoundFeatures(candidates, current.scores, current.missing_input)
                for candidates, current in zip(all_candidates, self.features, strict=True)
            ],
            outcomes=[candidates.compute_outcomes(self.cell) for candidates in all_candidates],
            click_errors=errors,
        )

    def predict_stages(self, stages: Sequence[Stage]) -> list[StagePrediction]:
        return [
            stage.predict(features, self.own_click)
            for stage, features in zip(stages, self.features, strict=True)
        ]

    def build_trace(self, stages: Sequence[Stage]) -> CascadeTrace:
        return CascadeTrace.from_predictions(stages, self.predict_stages(stages), self.outcomes)


def list_executed_variants(trace: CascadeTrace, executed: Mask) -> list[Mask]:
    """Return the sets of executed items that must all pass, each as thresholds × items.

    A complete record that lacks a late round's input is deferred, while a gate that makes its own calls may
    execute it before that round.
    """
    from_complete_records = executed & np.isfinite(trace.miss_logits[-1])
    return (
        [executed] if np.array_equal(executed, from_complete_records) else [executed, from_complete_records]
    )


@dataclass(frozen=True, eq=False)
class Calibration:
    """A cascade that is fitted on the training items only, and its trace on all items."""

    trace: CascadeTrace
    order: Ints
    """The index of each item's screen in a seeded order. The first screens are the training set."""

    @cached_property
    def is_training(self) -> Mask:
        return self.order < count_training_groups(self.order)

    def certify_thresholds(self, risks: Sequence[float], confidence: float) -> list[float | None]:
        """Return a threshold, or None, for each of the increasing `risks`. They hold simultaneously."""
        delta = (1 - confidence) / len(risks)
        best_index, thresholds = -1, []
        for risk in risks:
            start = self._start_selector.select_start(risk, delta)
            index = run_fixed_sequence_test([*self._screen_tests, *self._click_tests], start, risk, delta)
            # A threshold that is certified for a lower risk is certified for this one too.
            best_index = max(best_index, -1 if index is None else index)
            thresholds.append(float(THRESHOLDS[best_index]) if best_index >= 0 else None)
        return thresholds

    def estimate_required_screens(self, risk: float, delta: float) -> int | None:
        """Estimate the labelled screens that `risk` needs, or return None if no number would be enough."""
        estimates = [
            estimate_required_groups(outcomes, risk, delta)
            for outcomes in (self._screen_tests[-1], *self._click_tests[:1])
        ]
        return None if None in estimates else estimates[0]

    @cached_property
    def _start_selector(self) -> StartThresholdSelector:
        training_logits = self.trace.miss_logits[-1, self.is_training]
        return StartThresholdSelector(training_logits, THRESHOLDS, self._screen_tests[0].groups)

    @cached_property
    def _screen_tests(self) -> list[ThresholdOutcomes]:
        groups = self.order[~self.is_training] - count_training_groups(self.order)
        return self._build_outcomes(self.trace[~self.is_training], groups)

    @cached_property
    def _click_tests(self) -> list[ThresholdOutcomes]:
        """The tests in which every click has the same weight, if any screen has several.

        They run on the certifying items, and on all items, since a busy screen may be in the training set.
        """
        if self.order.max(initial=-1) + 1 == len(self.order):
            return []
        return [
            outcomes
            for trace in (self.trace[~self.is_training], self.trace)
            for outcomes in self._build_outcomes(trace, shuffle_groups(np.arange(trace.misses.shape[1]), 0))
        ]

    @staticmethod
    def _build_outcomes(trace: CascadeTrace, groups: Ints) -> list[ThresholdOutcomes]:
        _, miss_logits, missed = trace.apply_thresholds(THRESHOLDS)
        variants = list_executed_variants(trace, miss_logits <= THRESHOLDS[:, None])
        return [ThresholdOutcomes(executed, missed, groups) for executed in variants]


def calibrate_cascade(
    data: CalibrationData, seed: int, starter: HitModel | None = None
) -> tuple[CalibrationData, Calibration]:
    """Fit a cascade on a seeded training set. Also return `data` corrected for that set's click errors."""
    order = shuffle_groups(data.screens, seed)
    is_training = order < count_training_groups(order)
    data = data.correct_clicks(data.fit_click_errors(is_training))
    training = data[is_training]
    stages = fit_stages(
        training.features, training.outcomes, data.rounds, data.own_click, data.proposed, starter
    )
    return data, Calibration(data.build_trace(stages), order)
