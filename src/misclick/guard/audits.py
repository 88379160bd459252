"""Audits: a random sample of the executed clicks in a log, whose labels bound the live miss rate."""

import threading
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import log
from os import PathLike
from pathlib import Path

import numpy as np
from msgspec import Struct

from misclick.errors import InputError
from misclick.guard.traffic_log import AUDITS_FILE, append_label
from misclick.records.cell import Cell
from misclick.records.runs.append_log import LogReader, list_log_files
from misclick.records.runs.reader import read_labels, read_manifest, resolve_image_path
from misclick.records.runs.schema import ITEMS_FILE, LABELS_FILE, Label
from misclick.records.schema import Point, Record, Response, Target
from misclick.records.validation import validate_item
from misclick.utils.arrays import Floats

_BET_FRACTIONS = np.array([0.9, 0.7, 0.5, 0.3, 0.15, 0.05])
"""Relative to the first click's audit probability. The small ones remain valid when the probability falls."""
_BISECTION_STEPS = 20


class AuditMark(Struct):
    """The `audit` entry in the `extra` of every executed click in a log."""

    gate: str
    """The gate's fingerprint and risk."""
    probability: float
    selected: bool
    click: Point
    """The executed point."""
    is_moved: bool


class _ItemExtra(Struct):
    audit: AuditMark | None = None


class _ItemLine(Struct):
    id: str | int
    image: str = ""
    instruction: str = ""
    size: Point = (0, 0)
    extra: _ItemExtra | None = None


@dataclass(frozen=True)
class Audit:
    """An executed click to label. `correct` is None until it has a label."""

    id: str
    image: Path
    size: Point
    instruction: str
    click: Point
    probability: float
    correct: bool | None = None


@dataclass(frozen=True)
class AuditSummary:
    """The audits of the gate that logged last.

    Attributes:
        executed_count: Its executed clicks in the log.
        covered_count: Those before the first unlabelled audit. The rate and the bound are for these.
        labelled_count: The audits with a label.
        pending_count: The audits without one.
        miss_count: The audits labelled as misses.
        miss_rate: The inverse-probability-weighted estimate, or None without a label.
        upper_bound: With probability `confidence`, the miss rate never exceeds this at any time.
        confidence: The level of the bound.
    """

    executed_count: int
    covered_count: int
    labelled_count: int
    pending_count: int
    miss_count: int
    miss_rate: float | None
    upper_bound: float | None
    confidence: float


@dataclass
class _ExecutedClicks:
    """One gate's executed clicks, in the order of logging.

    Attributes:
        probabilities: The audit probability of each click.
        audits: The selected clicks.
        audit_indexes: The index of each audit in `probabilities`.
        moved_ids: The audits whose point is not the agent's own.
    """

    probabilities: "array[float]" = field(default_factory=lambda: array("d"))
    audits: list[Audit] = field(default_factory=list)
    audit_indexes: list[int] = field(default_factory=list)
    moved_ids: set[str] = field(default_factory=set)


class AuditLog:
    """The audits in a guard's log, which may be growing. Threads can share it.

    Args:
        log_directory: The guard's log.
        confidence: The level of the upper bound, in (0, 1).

    Raises:
        InputError: `log_directory` is not a run, or `confidence` is out of range.
    """

    def __init__(self, log_directory: str | PathLike[str], confidence: float = 0.95) -> None:
        if not 0 < confidence < 1:
            raise InputError(f"confidence must be in (0, 1), got {confidence}", field="confidence")
        self._directory, self._confidence = Path(log_directory), confidence
        read_manifest(self._directory)
        self._lock = threading.Lock()
        self._sizes_by_inode: dict[str, dict[int, int]] = {}
        self._reset_items()

    def list_audits(self) -> list[Audit]:
        """Return the audits of the gate that logged last, oldest first."""
        with self._lock:
            self._read_changes()
            return list(self._clicks.audits)

    def list_pending(self) -> list[Audit]:
        """Return the unlabelled audits, oldest first. The bound advances only if they are labelled in order."""
        return [audit for audit in self.list_audits() if audit.correct is None]

    def add_label(self, id: str, *, correct: bool | None = None, target: Target | None = None) -> None:
        """Label an audit's executed point and its repeats. With neither argument, remove the label.

        Raises:
            InputError: `id` is not an audit, both arguments are given, or `target` is off the screen.
        """
        audit = next((audit for audit in self.list_audits() if audit.id == id), None)
        if audit is None:
            raise InputError(f"no audit has the id {id!r:.60}", field="id")
        if correct is not None and target is not None:
            raise InputError("a label takes `correct` or `target`, got both")
        validate_item(Record(id=id, size=audit.size, target=target))
        append_label(self._directory / AUDITS_FILE, Label(id=id, correct=correct, target=target, by="audit"))

    def get_summary(self) -> AuditSummary:
        """Return the counts, the estimated miss rate and its upper bound."""
        with self._lock:
            self._read_changes()
            probabilities, audits = np.array(self._clicks.probabilities), list(self._clicks.audits)
            audit_indexes = [*self._clicks.audit_indexes, len(probabilities)]
        pending_indexes = [index for index, audit in enumerate(audits) if audit.correct is None]
        prefix_length = min(pending_indexes, default=len(audits))
        covered_count = audit_indexes[prefix_length]
        miss_rate = upper_bound = None
        if covered_audits := audits[:prefix_length]:
            miss_probabilities = [audit.probability for audit in covered_audits if not audit.correct]
            total_weight = sum(1 / audit.probability for audit in covered_audits)
            miss_rate = sum(1 / probability for probability in miss_probabilities) / total_weight
            upper_bound = max(
                compute_upper_bound(probabilities[:covered_count], miss_probabilities, self._confidence),
                miss_rate,
            )
        return AuditSummary(
            executed_count=len(probabilities),
            covered_count=covered_count,
            labelled_count=len(audits) - len(pending_indexes),
            pending_count=len(pending_indexes),
            miss_count=sum(audit.correct is False for audit in audits),
            miss_rate=miss_rate,
            upper_bound=upper_bound,
            confidence=self._confidence,
        )

    def _reset_items(self) -> None:
        self._items_offset, self._item_ids = 0, set[str]()
        self._clicks_by_gate: dict[str, _ExecutedClicks] = defaultdict(_ExecutedClicks)
        self._clicks = _ExecutedClicks()
        self._applied_labels: dict[str, Label | None] = {}

    def _read_changes(self) -> None:
        """Read the items that were appended since the last call, and the labels if they may apply anew."""
        file_sizes = {
            name: {
                (status := path.stat()).st_ino: status.st_size
                for path in list_log_files(self._directory / name)
            }
            for name in (ITEMS_FILE, LABELS_FILE, AUDITS_FILE)
        }
        previous_sizes, sizes = self._sizes_by_inode.get(ITEMS_FILE, {}), file_sizes[ITEMS_FILE]
        if any(sizes.get(inode, -1) < size for inode, size in previous_sizes.items()):
            # The file was replaced or truncated.
            self._reset_items()
        previous_clicks, audit_count = self._clicks, len(self._clicks.audits)
        if sizes != previous_sizes:
            self._read_new_items()
        has_new_audits = self._clicks is not previous_clicks or len(self._clicks.audits) > audit_count
        if has_new_audits or any(
            file_sizes[name] != self._sizes_by_inode.get(name) for name in (LABELS_FILE, AUDITS_FILE)
        ):
            # If reading fails, the next call reads the labels again.
            self._sizes_by_inode = {ITEMS_FILE: sizes}
            self._apply_labels()
        self._sizes_by_inode = file_sizes

    def _read_new_items(self) -> None:
        with LogReader(self._directory / ITEMS_FILE, _ItemLine, self._items_offset) as reader:
            for line in reader.iter_latest():
                if line.extra and (mark := line.extra.audit) and str(line.id) not in self._item_ids:
                    self._add_click(line, mark)
            self._items_offset = reader.end_offset

    def _add_click(self, line: _ItemLine, mark: AuditMark) -> None:
        clicks = self._clicks = self._clicks_by_gate[mark.gate]
        self._item_ids.add(item_id := str(line.id))
        if mark.selected:
            image = resolve_image_path(self._directory, line.image)
            clicks.audits.append(
                Audit(item_id, image, line.size, line.instruction, mark.click, mark.probability)
            )
            clicks.audit_indexes.append(len(clicks.probabilities))
            if mark.is_moved:
                clicks.moved_ids.add(item_id)
        clicks.probabilities.append(mark.probability)

    def _apply_labels(self) -> None:
        """Give each audit the last label of any of its repeats, or else a calibration label that applies."""
        audits = self._clicks.audits
        keys = {audit.id: (audit.image, audit.instruction, audit.click) for audit in audits}
        calibration_labels, labels = read_labels(self._directory), {}
        for audit in audits:
            # A calibration label's `correct` is about the agent's point, not about a moved one.
            label = calibration_labels.get(audit.id)
            if label and (label.target or audit.id not in self._clicks.moved_ids):
                labels[keys[audit.id]] = label
        with LogReader(self._directory / AUDITS_FILE, Label) as reader:
            labels.update((keys[label.id], label) for label in reader.iter_lines() if label.id in keys)
        for index, audit in enumerate(audits):
            if (label := labels.get(keys[audit.id])) != self._applied_labels.get(audit.id):
                audits[index] = replace(audit, correct=_resolve_label(audit, label))
                self._applied_labels[audit.id] = label


def compute_upper_bound(
    probabilities: Floats, miss_probabilities: Sequence[float], confidence: float
) -> float:
    """Return an anytime-valid upper bound on the fraction of a sequence of clicks that miss.

    A miss audited with probability π contributes the factor (1 − κ/π) / (1 − κ) if it is selected, and
    1 / (1 − κ) otherwise. Its mean is 1 for any π > κ, so the product is a martingale over our own draws,
    however the clicks depend on one another. It increases with the unknown number of misses, and the bound is
    the number at which a mixture over κ reaches 1 / (1 − confidence).

    Args:
        probabilities: The audit probability of every click, in order.
        miss_probabilities: The audit probabilities of the audits that are misses.
        confidence: The probability that the bound holds for every prefix of the sequence.
    """
    bets = _BET_FRACTIONS * probabilities[0]
    bets = bets[bets < np.min(probabilities)]
    log_losses = np.log1p(-bets[:, None] / np.array(miss_probabilities)).sum(axis=1)
    log_threshold = log(len(_BET_FRACTIONS) / (1 - confidence))
    low, high = 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        rate = (low + high) / 2
        log_wealth = np.logaddexp.reduce(log_losses - rate * len(probabilities) * np.log1p(-bets))
        low, high = (low, rate) if log_wealth >= log_threshold else (rate, high)
    return high


def _resolve_label(audit: Audit, label: Label | None) -> bool | None:
    if label is None or label.target is None:
        return label.correct if label else None
    record = Record(id=audit.id, size=audit.size, target=label.target, greedy=Response(click=audit.click))
    return bool(Cell.from_records([record]).hit[0])
