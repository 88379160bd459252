"""The rounds of a cascade: what a gate reads from a record, in which order, and which records lack it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Set
from functools import cached_property, partial
from typing import Annotated

import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType

from misclick.click_models.candidates import CANDIDATE_SOURCES, CLICK_SOURCES, REVIEWER_SOURCES
from misclick.errors import InputError
from misclick.records.cell import Cell
from misclick.records.inputs import INPUTS, MODEL_INPUTS, InputSource
from misclick.records.schema import MAX_RESPONSES
from misclick.scores.discovery import (
    build_imported_method,
    get_all_methods,
    get_cell_methods,
    validate_method_names,
)
from misclick.scores.registry import COMBINED_METHODS, Method
from misclick.utils.arrays import Floats, Mask

_ROUND_SOURCES: tuple[tuple[InputSource, ...], ...] = (
    ("greedy", "page"),
    ("zooms",),
    ("p_true", "confidence_1s", "confidence_2s"),
    ("reviewers",),
    ("reviewer_zooms",),
    ("paraphrases", "perturbations"),
    ("samples",),
)
"""In descending order of information per call. The calls of one round are made together."""
_DEFAULT_METHODS = (
    *("perplexity", "sequence_probability", "mean_token_entropy", "place_entropy", "rauq"),
    *("mcnse", "p_true", "verbalized_1s", "verbalized_2s"),
)
"""The other unfitted methods are redundant with these, or with the candidates' features."""
_TOTAL_METHODS = frozenset({"mcnse", "p_true", "verbalized_1s", "verbalized_2s"})
"""Each gives a number for every item that has its inputs."""
_FEATURE_METHODS = ("zoom_shift", "reviewer_shift", "page_mismatch")
"""Naming one selects its inputs. The candidates' features contain the score, at any resolution."""
_GENERATION_INPUTS = frozenset({"tokens", "logprobs", "entropies", "hidden", "attention", "confidence_1s"})
"""They describe the model's own answer, so a proposed point does not have them."""
_IMPORTED_PREFIX = "scores."
_MIN_COVERAGE = 0.95
"""An item that lacks a required input is deferred, so an input is used only if nearly all items have it."""
_MIN_OPTIONAL_COVERAGE = 0.5

ResponseCount = Annotated[int, Meta(ge=1, le=MAX_RESPONSES)]


class Round(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """What one round of calls adds. Page evidence and reviewers are optional: an item without them is judged.

    Attributes:
        needs: Names in `records.inputs.INPUTS`.
        counts: The minimum and maximum number of responses of each source, for reviewers per reviewer.
        methods: The scores that become available.
        reviewers: The reviewers that the round asks.
        call_price: The price of one of its calls, in calls to the gate's own model. The default is 1.
    """

    needs: list[str]
    counts: dict[InputSource, tuple[ResponseCount, ResponseCount]]
    methods: list[str]
    reviewers: list[str] | UnsetType = UNSET
    call_price: Annotated[float, Meta(ge=0)] | UnsetType = UNSET

    def __post_init__(self) -> None:
        installed = {name for name, method in get_all_methods().items() if not method.fit}
        unknown = [
            name for name in self.methods if name not in installed and not name.startswith(_IMPORTED_PREFIX)
        ]
        for name in (*unknown, *(set(self.needs) - INPUTS.keys())):
            raise ValueError(f"{name!r} is not an installed method or input; load its plugin first")

    @cached_property
    def calls(self) -> int:
        return sum(maximum for _, maximum in self.counts.values()) * len(self.reviewers or [None])

    @property
    def cost(self) -> float:
        return self.calls * (1.0 if self.call_price is UNSET else self.call_price)

    @cached_property
    def candidate_sources(self) -> list[str]:
        return [source for source in CANDIDATE_SOURCES if source in self.counts or source in self.needs]

    @cached_property
    def model_needs(self) -> list[str]:
        """The inputs to ask the gate's own model for."""
        return [need for need in self.needs if need in MODEL_INPUTS]

    @property
    def reviewer_needs(self) -> list[str]:
        """The inputs to ask each reviewer for."""
        return ["click", "zooms"] if self.reviewer_zoom_count else ["click"] * ("reviewers" in self.counts)

    @property
    def reviewer_zoom_count(self) -> int:
        return self.counts.get("reviewer_zooms", (0, 0))[1]

    def compute_scores(self, cell: Cell, complete_inputs: Set[str] = frozenset()) -> dict[str, Floats]:
        """`complete_inputs` are those that every item is known to have, so their masks are not computed."""
        scores = {}
        for method in self._methods:
            if complete_inputs and method.needs <= complete_inputs and not method.imported_scores:
                scores[method.name] = method.compute_complete_scores(cell)
            else:
                scores[method.name] = method.compute_scores(cell)
        return scores

    def find_missing_inputs(self, cell: Cell, scores: dict[str, Floats]) -> Iterator[tuple[str, Mask]]:
        """Yield the description of each required input and score, and the items that lack it."""
        for description, compute_mask in self.required_inputs.items():
            yield description, ~compute_mask(cell)
        for name in self.methods:
            yield f"the score {name.removeprefix(_IMPORTED_PREFIX)}", np.isnan(scores[name])

    def find_missing_optional_input(self, cell: Cell, row: int) -> str | None:
        """Return the description of an optional input that item `row` lacks, if any."""
        if "page" in self.needs and cell.page[row] is None:
            return "page evidence"
        for name in self.reviewers or ():
            review = cell.reviewers.get(name)
            if review is None or not review.greedy.answered[row, 0]:
                return f"the answer of {name}"
            if (
                self.reviewer_zoom_count
                and review.greedy.clicked[row, 0]
                and not review.zooms.answered[row].any()
            ):
                return f"the zooms of {name}"
        return None

    @cached_property
    def required_inputs(self) -> dict[str, Callable[[Cell], Mask]]:
        """The description of each required input, with a function that returns the items that have it."""
        required: dict[str, Callable[[Cell], Mask]] = {
            INPUTS[need].description: INPUTS[need].compute_mask for need in self.model_needs
        }
        for source, (minimum, maximum) in self.counts.items():
            if source != "greedy" and source in CLICK_SOURCES:
                expected = maximum if minimum == maximum else f"{minimum} to {maximum}"
                is_valid_count = np.r_[np.arange(maximum + 1) >= minimum, False]
                description = f"the right number of {source} ({expected})"
                required[description] = partial(_has_valid_count, source, is_valid_count)
        return required

    @cached_property
    def has_partial_methods(self) -> bool:
        """Whether an item that has all of `required_inputs` can still lack a score."""
        return not all(
            method.name in _TOTAL_METHODS and method.needs.issubset(self.needs) for method in self._methods
        )

    @cached_property
    def input_checks(self) -> list[Callable[[Cell], Mask]]:
        """The functions of `required_inputs`, without those that the check of a response count implies."""
        implied = {INPUTS[source].description for source in CLICK_SOURCES[1:] if source in self.counts}
        return [check for description, check in self.required_inputs.items() if description not in implied]

    @cached_property
    def _methods(self) -> list[Method]:
        return [_get_method(name) for name in self.methods]


def plan_rounds(
    cell: Cell, names: Collection[str] | None = None, proposed: bool = False, reviewer_price: float = 1.0
) -> list[Round]:
    """Plan a cascade for a cell whose items all have a click.

    Args:
        cell: Items without labels.
        names: The methods whose inputs to use. The default is every input that enough items have.
        proposed: Leave out the inputs that only the model's own answer has.
        reviewer_price: The price of a call to a reviewer, in calls to the cell's model.

    Raises:
        InputError: A named method is unknown, needs fitting or lacks its inputs, or the price is invalid.
    """
    if not 0 <= reviewer_price < np.inf:
        problem = f"reviewer_price must be a finite number of at least 0, got {reviewer_price:g}"
        raise InputError(
            problem, "Give the price of a call relative to the agent's model.", field="reviewer_price"
        )
    uses_defaults = names is None or not set(names).isdisjoint(COMBINED_METHODS)
    if uses_defaults:
        default_names = *_DEFAULT_METHODS, *(_IMPORTED_PREFIX + column for column in sorted(cell.scores))
        methods, needs = list(map(_get_method, default_names)), set(CANDIDATE_SOURCES) - {"greedy"}
    else:
        methods, needs = _get_named_methods(cell, names or ()), set()
    if proposed:
        methods = [method for method in methods if method.needs and not method.needs & _GENERATION_INPUTS]
    if uses_defaults:
        methods = [method for method in methods if _is_available(method, cell)]
    required_needs = set().union(*(method.needs for method in methods))
    needs |= {"click", "size", *["reviewer_zooms"] * ("reviewers" in required_needs)}
    needs = required_needs | {need for need in needs if _has_coverage(INPUTS[need].get_mask(cell), [need])}
    rounds = []
    for sources in _ROUND_SOURCES:
        round_needs = sorted(need for need in needs if INPUTS[need].source in sources)
        called = [source for source in sources if source in {"greedy", *_get_sources(round_needs)} - {"page"}]
        if not called:
            continue
        counts = {source: _count_responses(cell, source) for source in called}
        scores = [
            method.name
            for method in methods
            if method.name not in _FEATURE_METHODS and _find_last_round(method) == sources
        ]
        if called[0] not in REVIEWER_SOURCES:
            rounds.append(Round(round_needs, counts, scores))
        elif reviewers := _list_reviewers(cell, called[0]):
            rounds.append(Round(round_needs, counts, scores, reviewers, float(reviewer_price)))
    return rounds


def is_common(has_input: Mask) -> bool:
    """Return whether enough items have an input for a gate to require it."""
    return _has_coverage(has_input, ())


def _has_valid_count(source: str, is_valid_count: Mask, cell: Cell) -> Mask:
    """`is_valid_count` is indexed by the number of answers. Its last entry applies to all higher numbers."""
    return is_valid_count.take(getattr(cell, source).answer_counts, mode="clip")


def _has_coverage(has_input: Mask, needs: Iterable[str]) -> bool:
    minimum = _MIN_COVERAGE if MODEL_INPUTS.issuperset(needs) else _MIN_OPTIONAL_COVERAGE
    return bool(has_input.any() and has_input.mean() >= minimum)


def _is_available(method: Method, cell: Cell) -> bool:
    return _has_coverage(~np.isnan(method.compute_scores(cell)), method.needs)


def _get_named_methods(cell: Cell, names: Collection[str]) -> list[Method]:
    cell_methods = get_cell_methods(cell)
    validate_method_names(names, cell_methods)
    methods = []
    for name in dict.fromkeys(names):
        if cell_methods[name].fit:
            remedy = "Name methods that need no fitting."
            raise InputError(f"a gate cannot use the probe {name}", remedy, field="methods")
        if cell_methods[name].family == "imported":
            name = _IMPORTED_PREFIX + (name if name in cell.scores else name.removesuffix("_imported"))
        methods.append(method := _get_method(name))
        if not _is_available(method, cell):
            minimum = _MIN_COVERAGE if method.needs <= MODEL_INPUTS else _MIN_OPTIONAL_COVERAGE
            problem = f"fewer than {minimum:.0%} of the labelled clicks have the inputs of {name}"
            raise InputError(problem, "Capture them, or leave it out.", field="methods")
    return methods


def _get_method(name: str) -> Method:
    if name.startswith(_IMPORTED_PREFIX):
        return build_imported_method(name, name.removeprefix(_IMPORTED_PREFIX))
    return get_all_methods()[name]


def _get_sources(needs: Iterable[str]) -> set[InputSource]:
    return {INPUTS[need].source for need in needs}


def _find_last_round(method: Method) -> tuple[InputSource, ...]:
    method_sources = {"greedy", *_get_sources(method.needs)}
    return next(sources for sources in reversed(_ROUND_SOURCES) if method_sources.intersection(sources))


def _list_reviewers(cell: Cell, source: InputSource) -> list[str]:
    """Return the reviewers that answered enough items for `source`."""
    column = "greedy" if source == "reviewers" else "zooms"
    return [
        name
        for name, review in sorted(cell.reviewers.items())
        if _has_coverage(getattr(review, column).answered.any(axis=1), [source])
    ]


def _count_responses(cell: Cell, source: InputSource) -> tuple[int, int]:
    if source == "reviewer_zooms":
        return 1, max(int(review.zooms.answer_counts.max()) for review in cell.reviewers.values())
    if source == "greedy" or source not in CLICK_SOURCES:
        return 1, 1
    counts = getattr(cell, source).answer_counts
    return max(1, int(np.quantile(counts, 1 - _MIN_COVERAGE, method="lower"))), int(counts.max())
