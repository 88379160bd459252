"""Evaluates a gate on a cell: fitted on half of the screenshots and tested on the other half."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from misclick.evaluation.per_split.metrics import SplitMeans
from misclick.evaluation.prepared_cell import PreparedCell
from misclick.evaluation.tables import Row
from misclick.gate.cascade import CascadeTrace, Stage
from misclick.gate.certificate import Calibration, CalibrationData, calibrate_cascade
from misclick.gate.fitting import fit_outlook
from misclick.gate.signals import Round, is_common, plan_rounds
from misclick.records.cell import Cell
from misclick.records.runs.schema import LOG_DATASET
from misclick.stats.ranking import compute_auroc
from misclick.stats.resampling import GroupIndex
from misclick.stats.risk_control import compute_group_weights
from misclick.utils.arrays import Floats, Ints
from misclick.utils.parallel import parallel_map

RISKS = (0.01, 0.05, 0.1, 0.2, 0.3)
LEADING_RISKS = (0.1, 0.05)
CONFIDENCE = 0.95
_MAX_SPLITS = 10


class GatePolicy(NamedTuple):
    kind: Literal["cascade", "fixed"]
    round_count: int
    """The maximum number of rounds. A fixed policy always makes all of them."""


def build_gate_tables(full_cell: Cell, prepared: PreparedCell) -> dict[str, list[Row]]:
    """Return the rows of `gate_fit`, and of `gate_risk` and `gate_calls` over at most `_MAX_SPLITS` splits."""
    if len(prepared.screens) < 2:
        return {"gate_risk": [], "gate_calls": [], "gate_fit": []}
    config = prepared.config
    cell, screens = _subsample_screens(full_cell.take_by_id(full_cell.labelled), config.seed)
    method_names = [name for name, scores in prepared.unfitted_scores.items() if is_common(~np.isnan(scores))]
    use_all_methods = config.methods is None or config.includes_method("fused")
    methods = None if use_all_methods else method_names
    rounds = plan_rounds(prepared.unlabelled_cell, methods)
    evaluate_split = partial(
        _evaluate_gate_split, CalibrationData.from_cell(cell, rounds), screens, config.seed
    )
    splits = min(_MAX_SPLITS, config.splits)
    means = SplitMeans(parallel_map(evaluate_split, range(splits), may_fork=prepared.may_fork))
    rows = [row | {"splits": splits} for row in _build_policy_rows(means, rounds)]
    # A guard's log is certified by its draws, which the cell does not hold.
    can_fit = len(cell) == full_cell.labelled.sum() and cell.dataset != LOG_DATASET
    return {
        "gate_risk": [row for row in rows if row["policy"] == "cascade"],
        "gate_calls": rows,
        "gate_fit": _build_fit_rows(full_cell, methods, config.seed) if can_fit else [],
    }


def measure_cascade(labelled_cell: Cell, seed: int, splits: int) -> Floats:
    """Return a column per risk: fraction executed, executed and missed, certified, calls and reviewer calls."""
    cell, screens = _subsample_screens(labelled_cell, seed)
    rounds = plan_rounds(cell.take(cell.clicked).without_labels(), None)
    items = CalibrationData.from_cell(cell, rounds)
    reviewer_calls = np.cumsum([current.calls * bool(current.reviewers) for current in rounds])

    def measure_split(index: int) -> dict[str, Floats]:
        _, calibration, test, groups = _calibrate_split(items, screens, seed, index)
        thresholds, trace = _certify_risks(calibration), test.build_trace(calibration.trace.stages)
        total, reviewer = (
            _measure_thresholds(thresholds, trace, groups, calls) for calls in (items.calls, reviewer_calls)
        )
        return {"cascade": np.vstack([total[:4], reviewer[3]])}

    return SplitMeans(map(measure_split, range(splits)))["cascade"]


def _subsample_screens(cell: Cell, seed: int) -> tuple[Cell, GroupIndex]:
    screens = GroupIndex.from_names(cell.screens, ~cell.hit)
    if len(sampled_rows := screens.subsample_rows(np.arange(len(cell)), (seed,))) < len(cell):
        cell = cell.take(sampled_rows)
        screens = GroupIndex.from_names(cell.screens, ~cell.hit)
    return cell, screens


def _build_fit_rows(cell: Cell, methods: list[str] | None, seed: int) -> list[Row]:
    outlook, info = fit_outlook(cell, CONFIDENCE, methods, seed)
    return [
        {
            "risk": risk,
            "confidence": CONFIDENCE,
            "share": share,
            "ungated_miss_rate": info.ungated_miss_rate,
            "unaided": risk in info.unaided_risks,
            "methods": None if methods is None else ",".join(methods),
        }
        for risk, share in outlook
        if risk in RISKS
    ]


def _calibrate_split(
    items: CalibrationData, screens: GroupIndex, seed: int, index: int
) -> tuple[CalibrationData, Calibration, CalibrationData, Ints]:
    """Return the labelled half, the cascade fitted on it, the corrected test half, and that half's groups."""
    split = screens.build_split(0.5, seed, index)
    labelled, calibration = calibrate_cascade(items[split.calibration], seed + index)
    test = items[split.test].correct_clicks(labelled.click_errors)
    return labelled, calibration, test, np.unique(test.screens, return_inverse=True)[1]


def _evaluate_gate_split(
    items: CalibrationData, screens: GroupIndex, seed: int, index: int
) -> dict[GatePolicy, Floats]:
    labelled, calibration, test, test_groups = _calibrate_split(items, screens, seed, index)
    stages, calls = calibration.trace.stages, items.calls
    cascade = _measure_thresholds(_certify_risks(calibration), test.build_trace(stages), test_groups, calls)
    metrics = {GatePolicy("cascade", len(calls)): cascade}
    # A fixed policy has no later round to wait for, so its stage judges every item.
    fixed_stages = [Stage(stage.model) for stage in stages]
    calibration_trace, test_trace = labelled.build_trace(fixed_stages), test.build_trace(fixed_stages)
    for last_round in range(len(calls)):
        fixed = replace(calibration, trace=_select_stage(calibration_trace, last_round))
        metrics[GatePolicy("fixed", last_round + 1)] = _measure_thresholds(
            _certify_risks(fixed),
            _select_stage(test_trace, last_round),
            test_groups,
            calls[last_round : last_round + 1],
        )
    return metrics


def _select_stage(trace: CascadeTrace, stage: int) -> CascadeTrace:
    """Return the trace of a policy that always makes the calls up to `stage`, and no more."""
    rows = slice(stage, stage + 1)
    return CascadeTrace(trace.stages[rows], trace.miss_logits[rows], trace.misses[rows])


def _certify_risks(calibration: Calibration) -> Floats:
    """Return the threshold of each of `RISKS`, certified alone, or NaN."""
    return np.array([calibration.certify_thresholds([risk], CONFIDENCE)[0] for risk in RISKS], float)


def _measure_thresholds(thresholds: Floats, test: CascadeTrace, screens: Ints, calls: Ints) -> Floats:
    """Return a column per risk: fraction executed, fraction executed and missed, certified, calls, AUROC."""
    weights = compute_group_weights(screens)
    stop_rounds, miss_logits, missed = test.apply_thresholds(thresholds)
    executed, certified = miss_logits <= thresholds[:, None], ~np.isnan(thresholds)
    mean_calls = np.where(certified | (len(calls) == 1), calls[stop_rounds] @ weights, np.nan)
    aurocs = [
        compute_auroc(logits[logits < np.inf], miss[logits < np.inf])
        for logits, miss in zip(miss_logits, missed, strict=True)
    ]
    return np.array([executed @ weights, (executed & missed) @ weights, certified, mean_calls, aurocs])


def _build_policy_rows(means: SplitMeans[GatePolicy], rounds: list[Round]) -> Iterator[Row]:
    for policy in means.counts:
        # The calls behind an imported score are unknown.
        has_known_cost = not any(
            name.startswith("scores.") for current in rounds[: policy.round_count] for name in current.methods
        )
        sources = [source for round_ in rounds[: policy.round_count] for source in round_.counts]
        for risk, (executed_fraction, missed, certified, calls, auroc) in zip(
            RISKS, means[policy].T, strict=True
        ):
            yield {
                "policy": policy.kind,
                "sources": " + ".join(sources),
                "risk": risk,
                "confidence": CONFIDENCE,
                "share": executed_fraction,
                "miss_rate": missed / executed_fraction if executed_fraction else None,
                "certified": certified,
                "calls": calls if has_known_cost else None,
                "auroc": auroc if certified or policy.kind == "fixed" else None,
            }
