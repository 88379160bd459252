"""Fits a gate on a guard's log or on labelled records, and assembles its certificate."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict
from scipy.special import bdtr

from misclick.click_models.hit_model import HitModel
from misclick.click_models.target_density import TargetDensityModel, fit_target_density
from misclick.errors import InputError
from misclick.gate.cascade import CascadeTrace
from misclick.gate.certificate import Calibration, CalibrationData, calibrate_cascade
from misclick.gate.evaluators import to_miss_probabilities
from misclick.gate.file import MAX_LEVELS, REGION_COVERAGE, Cascade, CertificateInfo, GateSpec, RiskLevel
from misclick.gate.log.certificate import LogCertifier
from misclick.gate.log.labels import LabelledLog
from misclick.gate.log.plan import PILOT_STREAM, PLAN_FILE, shuffle_rows
from misclick.gate.log.snapshot import load_plan
from misclick.gate.policy import Gate
from misclick.gate.record_sample import find_biased_signal
from misclick.gate.signals import Round, plan_rounds
from misclick.records.cell import Cell
from misclick.records.readers.entries import FieldMapping
from misclick.records.readers.loading import CellSource, load_single_cell
from misclick.records.readers.reviewers import ReviewerSource, join_reviewers
from misclick.records.runs.reader import read_labels
from misclick.records.runs.schema import LOG_DATASET, MANIFEST_FILE
from misclick.stats.conformal import compute_conformal_quantile
from misclick.stats.risk_validation import validate_risk_and_confidence
from misclick.utils.arguments import parse_method_names
from misclick.utils.arrays import Floats, Ints, Mask

_OUTLOOK_RISKS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)
_MAX_REFERENCE_SIZE = 1_000
_MIN_REGION_TARGETS = 10


def fit_gate(
    labelled: CellSource,
    risk: float | Iterable[float],
    *,
    confidence: float = 0.95,
    own_click: bool = False,
    methods: Collection[str] | None = None,
    cell: str | None = None,
    seed: int = 0,
    reviewers: ReviewerSource | None = None,
    reviewer_price: float = 1.0,
    starter: Gate | None = None,
    fields: FieldMapping | None = None,
) -> Gate:
    """Fit a gate such that, with `confidence`, at most `risk` of the clicks that it executes miss.

    A guard's log, or any run that was labelled through `Labelling`, is certified by those draws, and the result
    agrees with `Labelling.is_certified`. Other records must pass a test per screen and a test per click.

    Args:
        labelled: A run, a record file, a cell or records.
        risk: One risk, or several that are certified together. One that is not certified defers every click.
        confidence: The probability that the whole certificate is right.
        own_click: Never replace the agent's click with a better candidate.
        methods: Use only the inputs of these methods, and so only their calls.
        cell: The cell's `model/dataset`, or either half, if `labelled` holds several.
        seed: Splits records into training and certifying screens. A log's draws do not depend on it.
        reviewers: Other models' runs or record files, joined by id.
        reviewer_price: The price of a call to a reviewer, in calls to the gate's own model.
        starter: The gate whose model is the prior. The default is the shipped starter gate.
        fields: The field names of another tool's result file, by role, as for `read`.

    Returns:
        The gate. See `levels` for what is certified.

    Raises:
        InputError: A parameter is out of range, the records cannot be read, or no click has a label.
    """
    risks = normalize_risks(risk, confidence)
    if seed < 0:
        raise InputError(f"seed must be at least 0, got {seed}", "Give another seed.", field="seed")
    (whole,) = join_reviewers([load_single_cell(labelled, cell, fields)], reviewers, fields)
    if not (whole.labelled & whole.clicked).any():
        remedy = (
            "Give records a `target` or `correct`, or label a run with `misclick label` or `Labelling`. "
            "A guard's reported outcomes become labels only with `use_outcomes`."
        )
        raise InputError(
            f"{whole.name} has no labelled click", remedy, file=next(iter(whole.origin.files), None)
        )
    options = _FitOptions(
        risks,
        float(confidence),
        own_click,
        parse_method_names(methods, allow_empty=True),
        int(seed),
        reviewer_price,
        starter.spec.stages[0].model if starter else None,
    )
    run_directory = _find_run_directory(whole) if isinstance(labelled, str | PathLike) else None
    if run_directory and _uses_draws(run_directory, whole):
        return Gate(_fit_log(LabelledLog(run_directory, whole), options))
    return Gate(_RecordFit(whole, options).build_spec())


def fit_outlook(
    cell: Cell, confidence: float, methods: Collection[str] | None, seed: int
) -> tuple[list[tuple[float, float]], CertificateInfo]:
    """Return the outlook and certificate that `fit_gate` gives on `cell`, without fitting the rest of the gate."""
    fit = _RecordFit(cell, _FitOptions([], confidence, False, methods, seed, 1.0, None))
    return fit.compute_outlook(), fit.build_certificate()


def normalize_risks(risk: float | Iterable[float], confidence: float) -> list[float]:
    """Return the distinct risks in increasing order, after validating them and `confidence`."""
    risks = sorted(set(np.ravel(list(risk) if isinstance(risk, Iterable) else risk).astype(float).tolist()))
    validate_risk_and_confidence(risks, confidence)
    if not 1 <= len(risks) <= MAX_LEVELS:
        problem = f"risk must have 1 to {MAX_LEVELS} values, got {len(risks)}"
        raise InputError(problem, "Give a risk such as 0.05.", field="risk")
    return risks


def _uses_draws(run_directory: Path, cell: Cell) -> bool:
    """Return whether the run is a guard's log, or got most of its labels from draws and not from its dataset."""
    if cell.dataset == LOG_DATASET:
        return True
    return (run_directory / PLAN_FILE).exists() and 2 * len(read_labels(run_directory)) > cell.labelled.sum()


def _find_run_directory(cell: Cell) -> Path | None:
    manifests = [path for path in map(Path, cell.origin.files) if path.name == MANIFEST_FILE]
    return manifests[0].parent if len(manifests) == 1 else None


@dataclass(frozen=True)
class _FitOptions:
    risks: list[float]
    confidence: float
    own_click: bool
    methods: Collection[str] | None
    seed: int
    reviewer_price: float
    starter: HitModel | None

    @property
    def outlook_risks(self) -> list[float]:
        return sorted({*_OUTLOOK_RISKS, *self.risks})

    def plan_rounds(self, cell: Cell, proposed: bool) -> list[Round]:
        clicks = cell.take(cell.clicked).without_labels()
        return plan_rounds(clicks, self.methods, proposed=proposed, reviewer_price=self.reviewer_price)


@dataclass(frozen=True, eq=False)
class _CascadeBuilder:
    """Computes the figures and region models of a fitted cascade.

    Attributes:
        sample_rows: The items that the figures are measured on, in random order.
    """

    cell: Cell
    data: CalibrationData
    trace: CascadeTrace
    is_training: Mask
    sample_rows: Ints

    def build_cascade(
        self, risks: Sequence[float], thresholds: Sequence[float | None], more_labels: Sequence[int | None]
    ) -> Cascade:
        return Cascade(
            levels=[
                self._build_level(*values) for values in zip(risks, thresholds, more_labels, strict=True)
            ],
            rounds=list(self.data.rounds),
            stages=list(self.trace.stages),
            centre_models=self._regions[0],
            click_errors=self.data.click_errors or UNSET,
        )

    def compute_executed_fraction(self, threshold: float | None) -> float:
        return 0.0 if threshold is None else _round_mean(self._apply_threshold(threshold)[1] <= threshold)

    def _build_level(self, risk: float, threshold: float | None, more_labels: int | None) -> RiskLevel:
        stop_indices, miss_logits, missed = self._apply_threshold(threshold)
        executed = miss_logits <= (-np.inf if threshold is None else threshold)
        labelled_misses = missed[executed & self.cell.labelled[self.sample_rows]]
        densities = self._regions[1][stop_indices, self.sample_rows][np.isfinite(miss_logits)]
        cutoff = -compute_conformal_quantile(-densities[~np.isnan(densities)], 1 - REGION_COVERAGE)
        return RiskLevel(
            risk=risk,
            threshold=threshold,
            share=_round_mean(executed),
            miss_rate=_round_mean(labelled_misses) if len(labelled_misses) else None,
            calls=1.0 if threshold is None else _round_mean(self.data.calls[stop_indices]),
            more_labels=more_labels if threshold is None else None,
            region_cutoff=max(0.0, cutoff),
            reference=to_miss_probabilities(miss_logits[:_MAX_REFERENCE_SIZE]).tolist(),
            reference_executed=executed[:_MAX_REFERENCE_SIZE].tolist(),
        )

    def _apply_threshold(self, threshold: float | None) -> tuple[Ints, Floats, Mask]:
        """Without a threshold, a record is judged on all of its rounds."""
        thresholds = np.array([np.nan if threshold is None else threshold])
        stop_indices, miss_logits, missed = self.trace[self.sample_rows].apply_thresholds(thresholds)
        return stop_indices[0], miss_logits[0], missed[0]

    @cached_property
    def _regions(self) -> tuple[list[TargetDensityModel], Floats]:
        """A model for each round, and rounds × items: its density at the centre of a held-out target."""
        centres = self.cell.targets.centres
        has_target = self.cell.targets.present & ~np.isnan(self.cell.click[:, 0])
        held_out = has_target & ~self.is_training
        models, densities = [], np.full((len(self.data.rounds), len(self.cell)), np.nan)
        if held_out.sum() >= _MIN_REGION_TARGETS:
            predictions = self.data.predict_stages(self.trace.stages)
            for features, prediction, density in zip(self.data.features, predictions, densities, strict=True):
                rows = has_target & self.is_training & np.isfinite(prediction.miss_logit)
                model = fit_target_density(features.candidates[rows], prediction.logits[rows], centres[rows])
                mixture = model.build_density(features.candidates[held_out], prediction.logits[held_out])
                density[held_out] = mixture.evaluate_density(centres[held_out])
                models.append(model)
        return models, densities


class _RecordFit:
    """The cascade that is fitted on labelled records. Its regions and the proposed cascade are fitted on demand."""

    def __init__(self, whole: Cell, options: _FitOptions) -> None:
        self._items, self._options = whole.take_by_id(whole.labelled), options
        rounds = options.plan_rounds(self._items, proposed=False)
        self._biased_signal = find_biased_signal(whole, rounds)
        self._builder, self._calibration = self._calibrate_rounds(rounds, proposed=False)

    def build_spec(self) -> GateSpec:
        proposed_rounds = self._options.plan_rounds(self._items, proposed=True)
        return _build_spec(
            self._builder,
            self._build_cascade(self._builder, self._calibration),
            self._build_cascade(*self._calibrate_rounds(proposed_rounds, proposed=True)),
            self.build_certificate(),
            self.compute_outlook(),
            self._options,
        )

    def build_certificate(self) -> CertificateInfo:
        items, options = self._items, self._options
        own_misses = ~items.hit[items.clicked]
        # Clicks on one screen are dependent, so the bound is as wide as for one click per screen.
        screen_count = len(np.unique(self._calibration.order[items.clicked]))
        return CertificateInfo(
            basis="records",
            ungated_miss_rate=_round_mean(own_misses),
            ungated_label_count=len(own_misses),
            unaided_risks=[]
            if self._biased_signal
            else _list_unaided_risks(own_misses, screen_count, options),
            biased_signal=self._biased_signal,
            lacks_targets=self._builder.data.own_click and not options.own_click,
        )

    def compute_outlook(self) -> list[tuple[float, float]]:
        return [
            (risk, self._builder.compute_executed_fraction(*self._certify_risks(self._calibration, [risk])))
            for risk in self._options.outlook_risks
        ]

    def _calibrate_rounds(self, rounds: list[Round], proposed: bool) -> tuple[_CascadeBuilder, Calibration]:
        options = self._options
        data = CalibrationData.from_cell(self._items, rounds, options.own_click, proposed)
        data, calibration = calibrate_cascade(data, options.seed, options.starter)
        sample_rows = np.random.default_rng(options.seed).permutation(
            np.flatnonzero(~calibration.is_training)
        )
        return _CascadeBuilder(
            self._items, data, calibration.trace, calibration.is_training, sample_rows
        ), calibration

    def _build_cascade(self, builder: _CascadeBuilder, calibration: Calibration) -> Cascade:
        risks = self._options.risks
        delta = (1 - self._options.confidence) / len(risks)
        more_labels = [
            None if self._biased_signal else _estimate_more_screens(calibration, risk, delta)
            for risk in risks
        ]
        return builder.build_cascade(risks, self._certify_risks(calibration, risks), more_labels)

    def _certify_risks(self, calibration: Calibration, risks: Sequence[float]) -> list[float | None]:
        if self._biased_signal:
            return [None] * len(risks)
        return calibration.certify_thresholds(risks, self._options.confidence)


def _fit_log(log: LabelledLog, options: _FitOptions) -> GateSpec:
    plan = load_plan(log)
    cell = log.get_labelled_cell().take(np.arange(plan.snapshot.clicks))
    is_training = np.isin(np.arange(len(cell)), plan.training_rows)
    sample_rows = shuffle_rows(plan.seed, PILOT_STREAM, len(cell))

    def fit_cascade(proposed: bool) -> tuple[Cascade, _CascadeBuilder, LogCertifier]:
        certifier = LogCertifier(
            log, plan, proposed, options.methods, options.own_click, options.reviewer_price, options.starter
        )
        statuses, tester = (
            certifier.get_level_statuses(options.risks, options.confidence),
            certifier.get_tester(),
        )
        builder = _CascadeBuilder(cell, tester.data, tester.trace, is_training, sample_rows)
        thresholds, more_labels = [s.threshold for s in statuses], [s.more_labels for s in statuses]
        return builder.build_cascade(options.risks, thresholds, more_labels), builder, certifier

    cascade, builder, certifier = fit_cascade(plan.proposed)
    # The pilot's order is uniform over the snapshot, so its labelled prefix is a random sample.
    click_rows = sample_rows[(cell.clicked & ~log.is_unusable[: len(cell)])[sample_rows]]
    own_misses = ~cell.hit[click_rows[np.logical_and.accumulate(cell.labelled[click_rows])]]
    unaided_risks = set(_list_unaided_risks(own_misses, len(own_misses), options))
    unaided_risks.update(
        level.risk for level in cascade.levels if level.share == 1 and builder.data.own_click
    )
    certificate = CertificateInfo(
        basis="log",
        snapshot=plan.snapshot,
        later_clicks=len(log.cell) - len(cell),
        ungated_miss_rate=_round_mean(own_misses) if len(own_misses) else None,
        ungated_label_count=len(own_misses),
        unaided_risks=sorted(unaided_risks),
        lacks_targets=builder.data.own_click and not options.own_click,
    )
    outlook = [
        (risk, certifier.get_level_statuses([risk], options.confidence)[0].share)
        for risk in options.outlook_risks
    ]
    proposed = None if plan.proposed else fit_cascade(True)[0]
    return _build_spec(builder, cascade, proposed, certificate, outlook, replace(options, seed=plan.seed))


def _build_spec(
    builder: _CascadeBuilder,
    cascade: Cascade,
    proposed: Cascade | None,
    certificate: CertificateInfo,
    outlook: list[tuple[float, float]],
    options: _FitOptions,
) -> GateSpec:
    cell, screens = builder.cell, builder.data.screens
    return GateSpec(
        **asdict(cascade),
        model=None if cell.origin.model_from_file_name else cell.model,
        dataset=cell.dataset,
        settings=cell.origin.settings,
        confidence=options.confidence,
        own_click=builder.data.own_click,
        items=int(cell.labelled.sum()),
        screens=len(np.unique(screens[cell.labelled])),
        certifying_screens=len(np.unique(screens[cell.labelled & ~builder.is_training])),
        seed=options.seed,
        outlook=outlook,
        certificate=certificate,
        proposed=proposed or UNSET,
    )


def _estimate_more_screens(calibration: Calibration, risk: float, delta: float) -> int | None:
    screen_count = int(calibration.order.max()) + 1
    required_count = calibration.estimate_required_screens(risk, delta)
    # The estimate is used only after a failure, which shows that the present count is too low.
    return required_count and max(required_count - screen_count, screen_count // 4, 1)


def _list_unaided_risks(own_misses: Mask, effective_count: int, options: _FitOptions) -> list[float]:
    """Return the risks that exceed the upper confidence bound on the miss rate with no gate."""
    miss_count = int(np.ceil(own_misses.sum() * effective_count / max(len(own_misses), 1)))
    return [
        risk
        for risk in options.outlook_risks
        if effective_count and bdtr(miss_count, effective_count, risk) <= 1 - options.confidence
    ]


def _round_mean(values: Ints | Mask) -> float:
    return round(float(values.mean()), 6)
