"""The inputs that a method can require, their sources, and which items have them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from misclick.records.cell import Cell
from misclick.utils.arrays import Floats, Mask, any_along_axis

CallSource = Literal[
    "greedy", "samples", "paraphrases", "perturbations", "zooms", "p_true", "confidence_1s", "confidence_2s"
]
"""A kind of call. Each fills the record field of the same name."""

InputSource = CallSource | Literal["reviewers", "reviewer_zooms", "page"]
"""A call to the cell's model, or evidence from outside it."""

DEFAULT_CALLS: dict[CallSource, int] = {
    "greedy": 1,
    "samples": 5,
    "paraphrases": 3,
    "perturbations": 3,
    "zooms": 1,
    "p_true": 1,
    "confidence_1s": 1,
    "confidence_2s": 1,
}


@dataclass(frozen=True)
class MethodInput:
    source: InputSource
    description: str
    compute_mask: Callable[[Cell], Mask]

    def get_mask(self, cell: Cell) -> Mask:
        if (mask := cell.input_mask_cache.get(self.description)) is None:
            mask = cell.input_mask_cache[self.description] = self.compute_mask(cell)
        return mask


def _is_number(values: Floats) -> Mask:
    """Return `~np.isnan(values)` in one operation."""
    return np.equal(values, values)


def _has_sample_texts(cell: Cell) -> Mask:
    return (cell.samples.answered & np.not_equal(cell.samples.texts, np.array(None))).sum(axis=1) >= 2


def _has_review(cell: Cell, source: str) -> Mask:
    answered = (getattr(review, source).answered for review in cell.reviewers.values())
    return any_along_axis(np.hstack([np.zeros((len(cell), 1), bool), *answered]), 1)


def _has_page(cell: Cell) -> Mask:
    pages = zip(cell.page, cell.click.tolist(), strict=True)
    return np.array([bool(page and not page.get_unavailable_reason(click)) for page, click in pages], bool)


INPUTS = {
    "click": MethodInput("greedy", "the greedy answer", lambda cell: cell.greedy.answered[:, 0]),
    "size": MethodInput("greedy", "the screenshot's size", lambda cell: _is_number(cell.sizes[:, 0])),
    "tokens": MethodInput(
        "greedy", "the greedy answer's tokens", lambda cell: cell.greedy.tokens[:, 0].astype(bool)
    ),
    "logprobs": MethodInput(
        "greedy", "token log-probabilities", lambda cell: cell.greedy.logprobs.lengths[:, 0].astype(bool)
    ),
    "entropies": MethodInput(
        "greedy", "token entropies", lambda cell: cell.greedy.entropies.lengths[:, 0].astype(bool)
    ),
    "hidden": MethodInput("greedy", "the hidden state", lambda cell: cell.hidden.rows >= 0),
    "attention": MethodInput("greedy", "attention", lambda cell: cell.attention.astype(bool)),
    "samples": MethodInput("samples", "samples", lambda cell: cell.samples.answer_counts.astype(bool)),
    "sample_texts": MethodInput("samples", "the text of two or more samples", _has_sample_texts),
    "sample_logprobs": MethodInput(
        "samples",
        "the samples' log-probabilities",
        lambda cell: np.vecdot(cell.samples.answered, cell.samples.logprobs.lengths.astype(bool)),
    ),
    "paraphrases": MethodInput(
        "paraphrases", "paraphrases", lambda cell: cell.paraphrases.answer_counts.astype(bool)
    ),
    "perturbations": MethodInput(
        "perturbations", "perturbed screenshots", lambda cell: cell.perturbations.answer_counts.astype(bool)
    ),
    "zooms": MethodInput("zooms", "zooms", lambda cell: cell.zooms.answer_counts.astype(bool)),
    "p_true": MethodInput("p_true", "P(True)", lambda cell: _is_number(cell.p_true)),
    "confidence_1s": MethodInput(
        "confidence_1s", "one-stage confidence", lambda cell: _is_number(cell.confidence_1s)
    ),
    "confidence_2s": MethodInput(
        "confidence_2s", "two-stage confidence", lambda cell: _is_number(cell.confidence_2s)
    ),
    "reviewers": MethodInput("reviewers", "a reviewer's answer", lambda cell: _has_review(cell, "greedy")),
    "reviewer_zooms": MethodInput(
        "reviewer_zooms", "a reviewer's zooms", lambda cell: _has_review(cell, "zooms")
    ),
    "page": MethodInput("page", "page evidence", _has_page),
}
MODEL_INPUTS = frozenset(name for name, definition in INPUTS.items() if definition.source in DEFAULT_CALLS)
"""The inputs that calls to the cell's own model supply."""


def get_call_sources(needs: Iterable[str]) -> set[CallSource]:
    """Return the call sources that supply the inputs in `needs`. The greedy source is always included."""
    sources = {"greedy", *(INPUTS[need].source for need in needs)}
    return {source for source in DEFAULT_CALLS if source in sources}


def count_calls(sources: Iterable[CallSource], cell: Cell | None = None) -> int:
    """Return the calls per item for `sources`: the counts in `cell`, or else the capture defaults."""
    total = 0
    for source in sources:
        states = getattr(getattr(cell, source, None), "states", None)
        total += (states.shape[1] if states is not None else 0) or DEFAULT_CALLS[source]
    return total


def count_reviewer_calls(needs: Collection[str], cell: Cell | None = None) -> int:
    """Return the calls per item to reviewers if `needs` includes them: the count in `cell`, or else 1."""
    if "reviewers" not in needs and "reviewer_zooms" not in needs:
        return 0
    reviews = () if cell is None else cell.reviewers.values()
    return sum(1 + review.zooms.states.shape[1] for review in reviews) or 1
