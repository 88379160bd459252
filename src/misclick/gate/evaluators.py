"""Runs records through a cascade, and builds their decisions."""

from collections.abc import Sequence
from functools import cached_property, partial
from math import exp, inf

import numpy as np
from msgspec import UNSET

from misclick.click_models.candidates import Candidates, build_candidates
from misclick.click_models.click_errors import ClickError
from misclick.click_models.hit_model import load_starter_model
from misclick.click_models.mixture import Mixture
from misclick.click_models.target_density import TargetDensityModel
from misclick.gate.cascade import RoundFeatureIterator, RoundFeatures, Stage, StagePrediction
from misclick.gate.decision import EXECUTED_CAUSES, Decision, Region, format_feedback
from misclick.gate.file import GateSpec, RiskLevel
from misclick.records.cell import Cell, build_lazy_cell
from misclick.records.columns import ResponseState
from misclick.records.schema import RESPONSE_LISTS, Record, Response
from misclick.utils.arrays import Floats
from misclick.utils.jit import tiered_compiler

_NO_CLICK_REASONS = {
    ResponseState.FAILED: "the call failed",
    ResponseState.ABSTAINED: "the model abstained",
    ResponseState.UNPARSED: "its answer could not be read",
    ResponseState.TRUNCATED: "its answer was cut off",
    ResponseState.REFUSED: "the model refused",
}
_STARTER_NOTE = "the starter gate is not certified"


def compile_decision_kernels() -> None:
    """Compile the kernels of a decision now, so that requests use them from the start."""
    tiered_compiler.is_hot = True
    run_decision_kernels()


def run_decision_kernels() -> None:
    """Call each kernel of a decision once, with the argument types of any decision."""
    response = Response(click=(1.0, 1.0), logprobs=[-1.0])
    cell = build_lazy_cell([Record(id=0, greedy=response, samples=[response])])
    cell.samples.average_per_item(cell.samples.logprobs.mean())
    features = RoundFeatures(build_candidates(cell, errors={"greedy": ClickError()}), {}, ~cell.clicked)
    Stage(load_starter_model()).predict(features, own_click=False)


def to_miss_probability(miss_logit: float) -> float:
    """Return the probability to 6 decimals. NaN, which is an item that cannot be judged yet, gives 1."""
    return round(1e6 / (1 + exp(-miss_logit))) / 1e6 if miss_logit < inf else 1.0


def to_miss_probabilities(miss_logits: Floats) -> Floats:
    return np.array([to_miss_probability(miss_logit) for miss_logit in miss_logits.tolist()])


class CascadeEvaluator:
    """Applies a fitted cascade to a cell. `round_count` is the number of rounds made so far, if not all."""

    def __init__(
        self, spec: GateSpec, level: RiskLevel | None, cell: Cell, round_count: int | None = None
    ) -> None:
        self.spec, self.level, self.cell = spec, level, cell
        self.threshold = level.threshold if level else None
        format1 = spec.stages[0].model.hidden_layer is UNSET
        self.round_features = RoundFeatureIterator(
            cell, spec.rounds[:round_count], format1, spec.click_errors or None
        )

    def compute_decisions(self) -> list[Decision | None]:
        """Return each item's decision, or None where it needs another round."""
        decisions: list[Decision | None] = [None] * len(self.cell)
        pending_rows: Sequence[int] = range(len(decisions))
        last_index = len(self.round_features.rounds) - 1
        for index, features in enumerate(self.round_features):
            stage, undecided_rows = self.spec.stages[index], []
            # An item that lacks a later round's input is not judged on an earlier one.
            features.missing_input = self.round_features.missing_input[-1]
            prediction = stage.predict(features, self.spec.own_click)
            miss_logits = prediction.miss_logit.tolist()
            for row in pending_rows:
                if self.threshold is not None:
                    should_stop = stage.should_stop(miss_logits[row], self.threshold)
                else:
                    # No call can change the action, but those already made improve `p_error`.
                    should_stop = miss_logits[row] == inf or index == last_index
                if should_stop:
                    decisions[row] = self._decide_item(row, index, features, prediction)
                else:
                    undecided_rows.append(row)
            if not (pending_rows := undecided_rows):
                break
        return decisions

    def _decide_item(
        self, row: int, index: int, features: RoundFeatures, prediction: StagePrediction
    ) -> Decision:
        rounds, miss_logit = self.spec.rounds[: index + 1], prediction.miss_logit.item(row)
        p_error, region, certified = to_miss_probability(miss_logit), None, False
        if miss_logit == inf:
            cause, reason = _find_invalid_click(self.cell, row) or (
                "missing_input",
                self._format_missing_input(row),
            )
        else:
            cause, reason = self._compare_with_threshold(miss_logit, p_error)
            certified = self.threshold is not None
            for current in rounds if certified else ():
                if missing := current.find_missing_optional_input(self.cell, row):
                    certified, reason = False, f"{reason}; not certified without {missing}"
                    break
            if self.level and self.spec.centre_models and _has_greedy_click(self.cell, row):
                model = self.spec.centre_models[index]
                build_density = partial(_build_density, model, features.candidates, prediction.logits, row)
                region = Region(build_density, self.level.region_cutoff)
        return _build_decision(
            self.cell,
            features.candidates,
            prediction,
            row,
            cause=cause,
            reason=reason,
            p_error=p_error,
            calls=sum([current.calls for current in rounds]),
            risk=self.level.risk if self.level else None,
            certified=certified,
            region=region,
        )

    def _compare_with_threshold(self, miss_logit: float, p_error: float) -> tuple[str, str]:
        if self.level is None:
            return "uncertified", f"the gate's strictest risk is {self.spec.levels[0].risk:g}"
        if self.threshold is None:
            return "uncertified", f"risk {self.level.risk:g} is not certified, so every click is deferred"
        if miss_logit <= self.threshold:
            return "confident", f"sure enough for risk {self.level.risk:g}"
        return "doubtful", f"not sure enough for risk {self.level.risk:g}: {p_error:.0%} chance of a miss"

    def _format_missing_input(self, row: int) -> str:
        fallback = "independent evidence" if self.spec.stages[-1].without_evidence else "finite values"
        return f"the record lacks {self.round_features.describe_missing_input(row) or fallback}"


class StarterEvaluator:
    """Applies the starter gate to all the evidence in a cell. No input is required.

    `round_count` is the number of rounds made so far, if not all.
    """

    def __init__(self, spec: GateSpec, level: RiskLevel, cell: Cell, round_count: int | None = None) -> None:
        self.cell, self.stage = cell, spec.stages[:round_count][-1]
        self.features = RoundFeatures(build_candidates(cell), {}, ~cell.greedy.clicked[:, 0])
        self.prediction = self.stage.predict(self.features, spec.own_click)
        # With page evidence the logit is centred on the page model's own threshold.
        has_page = self.features.candidates.get_feature("has_page")[:, 0].tolist()
        self.thresholds = [0.0 if value else level.threshold or 0.0 for value in has_page]

    def compute_decisions(self) -> list[Decision | None]:
        """Return each item's decision, or None where it needs another round."""
        stops = map(self.stage.should_stop, self.prediction.miss_logit.tolist(), self.thresholds)
        return [self._decide_item(row) if stop else None for row, stop in enumerate(stops)]

    def _decide_item(self, row: int) -> Decision:
        miss_logit, page = self.prediction.miss_logit.item(row), self.cell.page[row]
        p_error = to_miss_probability(miss_logit)
        if miss_logit <= self.thresholds[row]:
            cause, reason = "confident", f"{p_error:.0%} chance of a miss; {_STARTER_NOTE}"
        elif miss_logit < inf:
            cause, reason = "doubtful", f"not sure enough: {p_error:.0%} chance of a miss; {_STARTER_NOTE}"
        elif invalid_click := _find_invalid_click(self.cell, row):
            cause, reason = invalid_click
        elif not _has_greedy_click(self.cell, row):
            cause, reason = "missing_input", "the record lacks the greedy answer"
        elif page and (unavailable := page.get_unavailable_reason(tuple(self.cell.click[row].tolist()))):
            cause, reason, p_error = "unchecked", f"not checked: {unavailable}; {_STARTER_NOTE}", 0.5
        else:
            cause, reason = (
                "missing_input",
                "the record lacks independent evidence: a zoom, a sample, a reviewer or the page",
            )
        return _build_decision(
            self.cell,
            self.features.candidates,
            self.prediction,
            row,
            cause=cause,
            reason=reason,
            p_error=p_error,
            calls=self._call_counts[row],
        )

    @cached_property
    def _call_counts(self) -> list[int]:
        sources = [getattr(self.cell, name) for name in ("greedy", *RESPONSE_LISTS)]
        sources += [part for review in self.cell.reviewers.values() for part in (review.greedy, review.zooms)]
        return list(map(sum, zip(*[source.answer_counts.tolist() for source in sources], strict=True)))


def _find_invalid_click(cell: Cell, row: int) -> tuple[str, str] | None:
    """Return the cause and reason if item `row` has no greedy click on the screen."""
    if reason := _NO_CLICK_REASONS.get(cell.greedy.states[row, 0]):
        return "no_click", f"there is no click: {reason}"
    click = cell.click[row]
    if ((click < 0) | (click > cell.sizes[row])).any():
        return "off_screen", "the click is off the screen"
    return None


def _has_greedy_click(cell: Cell, row: int) -> bool:
    return cell.greedy.states.item(row, 0) == ResponseState.OK


def _build_density(model: TargetDensityModel, candidates: Candidates, logits: Floats, row: int) -> Mixture:
    rows = slice(row, row + 1)
    return model.build_density(candidates[rows], logits[rows])


def _build_decision(
    cell: Cell,
    candidates: Candidates,
    prediction: StagePrediction,
    row: int,
    *,
    cause: str,
    reason: str,
    p_error: float,
    calls: int,
    risk: float | None = None,
    certified: bool = False,
    region: Region | None = None,
) -> Decision:
    """Return the decision on item `row`: at its best candidate, or at its greedy click if it is not judged."""
    original_click = click = (
        tuple(cell.greedy.clicks[row, 0].tolist()) if _has_greedy_click(cell, row) else None
    )
    if (index := prediction.candidate_index.item(row)) and prediction.miss_logit.item(row) != inf:
        click = tuple(candidates.points[row, index].tolist())
    return Decision(
        id=cell.ids[row],
        action="click" if cause in EXECUTED_CAUSES else "defer",
        click=click,
        p_error=p_error,
        cause=cause,
        reason=reason,
        risk=risk,
        calls=calls,
        certified=certified,
        original_click=original_click,
        feedback=format_feedback(cause, reason, original_click, click, cell.page[row]),
        region=region,
    )
