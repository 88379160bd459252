"""Detects capture and conversion errors in a cell. They are reported, and the cell is not modified."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from misclick.records.cell import Cell
from misclick.records.columns import ResponseColumns, ResponseState
from misclick.records.diagnostics.mismatched_items import detect_mismatched_answers, detect_unrelated_clicks
from misclick.records.diagnostics.misread_clicks import detect_misread_clicks
from misclick.records.file_input import format_value
from misclick.records.schema import RESPONSE_LISTS
from misclick.stats.ranking import compute_auroc
from misclick.utils.arrays import Floats, Mask

_MIN_AFFECTED_FRACTION = 0.2
_PERFECT_AUROC = 0.99
_MIN_CLASS_COUNT = 8
_NO_CLICK_MESSAGES = {
    ResponseState.UNPARSED: ("do not parse", "Check that the profile is this model's."),
    ResponseState.TRUNCATED: ("are cut off", "Allow more output tokens: thinking uses them too."),
    ResponseState.REFUSED: ("are refusals", "Check the prompt and the screenshots."),
    ResponseState.FAILED: (
        "are failed calls",
        "They count as neither hit nor miss. Run the capture again to retry them.",
    ),
}


class Finding(NamedTuple):
    finding: str
    """A short name, such as `swapped_axes`."""
    message: str


def find_faults(cell: Cell) -> list[Finding]:
    """Return the findings that suggest an error in how `cell` was captured or converted."""
    geometry_findings = [*detect_misread_clicks(cell), *detect_mismatched_answers(cell)] or [
        *_detect_off_screen_clicks(cell),
        *detect_unrelated_clicks(cell),
    ]
    checks = (
        _detect_missing_clicks,
        _detect_repeated_point,
        _detect_constant_samples,
        _detect_zero_logprobs,
        _detect_inverted_scores,
        _detect_perfect_scores,
    )
    return [
        Finding(*finding)
        for finding in (*geometry_findings, *(finding for check in checks for finding in check(cell)))
    ]


def _detect_missing_clicks(cell: Cell) -> Iterator[tuple[str, str]]:
    for state, (description, remedy) in _NO_CLICK_MESSAGES.items():
        counts, example = [], ""
        for name in ("greedy", *RESPONSE_LISTS):
            answers: ResponseColumns = getattr(cell, name)
            has_state, requested_count = answers.states == state, np.count_nonzero(answers.states)
            if has_state.sum() >= max(min(2, requested_count), 1, _MIN_AFFECTED_FRACTION * requested_count):
                counts.append(
                    f"{has_state.sum():,} of {requested_count:,} {'greedy answers' if name == 'greedy' else name}"
                )
                example = example or min(filter(None, answers.texts[has_state]), default="")
        if counts:
            example_text = f", such as {format_value(example)}" if example else ""
            yield ResponseState.NAMES[state], f"{', '.join(counts)} {description}{example_text}. {remedy}"


def _detect_off_screen_clicks(cell: Cell) -> Iterator[tuple[str, str]]:
    off_screen_count, clicks = cell.is_off_screen(cell.greedy.clicks).sum(), cell.greedy.clicked.sum()
    if off_screen_count >= max(3, _MIN_AFFECTED_FRACTION * clicks):
        remedy = "Check the coordinate frame, and that the size is in the screenshot's own pixels."
        yield "off_screen", f"{off_screen_count:,} of {clicks:,} clicks are off the screen. {remedy}"


def _detect_repeated_point(cell: Cell) -> Iterator[tuple[str, str]]:
    missed = cell.click[cell.greedy.clicked[:, 0] & ~cell.hit]
    click_count = cell.greedy.clicked.sum()
    if (origin_count := (missed == 0).all(axis=1).sum()) >= max(3, 0.05 * click_count):
        remedy = "Some parsers return that when they fail: write null for no click."
        yield "one_point", f"{origin_count:,} of {click_count:,} clicks are at (0, 0). {remedy}"
    elif len(missed := cell.click[cell.greedy.clicked[:, 0] & cell.labelled & ~cell.hit]):
        # A point that holds over half of them is their median.
        x, y = point = np.median(missed, axis=0)
        if (repeat_count := (missed == point).all(axis=1).sum()) >= max(6, 0.6 * click_count):
            remedy = "Check that the screenshot and the instruction reach the model."
            yield (
                "one_point",
                f"{repeat_count:,} of {click_count:,} clicks miss at the same point, ({x:g}, {y:g}). {remedy}",
            )


def _detect_constant_samples(cell: Cell) -> Iterator[tuple[str, str]]:
    samples = cell.samples
    rows = np.count_nonzero(samples.clicked, axis=1) >= 2
    if rows.sum() < 5:
        return
    clicks = samples.clicks[rows]
    is_identical = (np.nanmax(clicks, axis=1) == np.nanmin(clicks, axis=1)).all(axis=1)
    is_identical &= (samples.clicked == samples.answered)[rows].all(axis=1)
    if is_identical.mean() >= 0.99:
        yield (
            "samples_never_vary",
            f"The samples are identical on {is_identical.sum():,} of {rows.sum():,} items, so the sampling methods "
            "measure nothing. Check that no top_k of 1, temperature of 0, fixed seed or cache applies.",
        )


def _detect_zero_logprobs(cell: Cell) -> Iterator[tuple[str, str]]:
    sums = cell.greedy.logprobs.sum()[:, 0]
    if len(sums := sums[~np.isnan(sums)]) >= 5 and not sums.any():
        remedy = "The server probably reports them after its sampling settings: ask it for raw ones."
        yield "processed_logprobs", f"Every log-probability of the greedy answers is 0. {remedy}"


def _detect_inverted_scores(cell: Cell) -> Iterator[tuple[str, str]]:
    confidences = {name: -getattr(cell, name) for name in ("p_true", "confidence_1s", "confidence_2s")}
    score_groups = (
        (cell.scores, "Higher must mean riskier: if it is a confidence, negate it."),
        (confidences, "Higher must mean more confident: check that it is not the probability of a miss."),
    )
    for scores, remedy in score_groups:
        for name, values in sorted(scores.items()):
            rows = cell.labelled & cell.clicked & ~np.isnan(values)
            if (auroc := _get_inverted_auroc(values[rows], cell.hit[rows])) is not None:
                problem = f"{format_value(name)} looks inverted: its AUROC is {auroc:.2f}, and it is used as it stands"
                yield "inverted_score", f"{problem}. {remedy}"


def _detect_perfect_scores(cell: Cell) -> Iterator[tuple[str, str]]:
    for name, values in sorted(cell.scores.items()):
        rows = cell.labelled & cell.clicked & ~np.isnan(values)
        hit = cell.hit[rows]
        if min(hit.sum(), (~hit).sum()) < _MIN_CLASS_COUNT:
            continue
        auroc = compute_auroc(values[rows], ~hit)
        if max(auroc, 1 - auroc) >= _PERFECT_AUROC:
            yield (
                "perfect_score",
                f"{format_value(name)} separates hits from misses almost perfectly (AUROC {auroc:.3f}), which "
                "suggests label leakage. Remove it if it was computed from the target or the label.",
            )


def _get_inverted_auroc(scores: Floats, hit: Mask) -> float | None:
    if not (pair_count := int(hit.sum()) * int((~hit).sum())):
        return None
    auroc = compute_auroc(scores, ~hit)
    null_standard_deviation = np.sqrt((len(scores) + 1) / (12 * pair_count))
    return auroc if auroc < 0.5 - max(0.08, 3.3 * null_standard_deviation) else None
