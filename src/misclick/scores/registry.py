"""Methods declare their inputs; availability, cost and the capture plan follow from that."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any, TypeVar

import numpy as np

from misclick.errors import InputError, suggest_name
from misclick.records.cell import Cell
from misclick.records.inputs import INPUTS, CallSource, get_call_sources
from misclick.stats.isotonic import can_fit
from misclick.utils.arguments import normalize_names
from misclick.utils.arrays import FittedParameters, Floats, Mask

Definition = TypeVar("Definition", bound=Callable[..., Any])

COMBINED_METHODS = ("selected", "fused")
"""The methods that consume other methods' scores. They are in `evaluation`, which owns the splits."""
COMBINED_SUMMARIES = {
    "selected": "The single method with the best out-of-sample AUROC on calibration.",
    "fused": "One model of P(miss) over every available signal and the clicks' geometry.",
}
REGISTRY: dict[str, "Method"] = {}


@dataclass(frozen=True)
class ScoreOptions:
    """A method receives those of these that it names as keyword parameters."""

    agree_px: float = 50.0
    """Two clicks agree within this distance."""
    coordinates_only: bool = False
    """Narrow every answer to the tokens of its coordinates."""

    def __post_init__(self) -> None:
        if not 0 <= self.agree_px < np.inf:
            raise InputError(
                f"agree_px must be a finite distance of 0 or more, got {self.agree_px}", field="agree_px"
            )


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    family: str
    needs: frozenset[str]
    summary: str
    function: Callable[..., Floats]
    """`function(cell)`, or `function(fitted, cell)` for a method that has a `fit`."""
    fit: Callable[[Cell, Mask], FittedParameters] | None = None
    option_names: tuple[str, ...] = ()
    imported_scores: tuple[str, ...] = ()
    """The keys of `cell.scores` that it reads."""

    @property
    def is_builtin(self) -> bool:
        return str(self.function.__module__).startswith("misclick.")

    @property
    def sources(self) -> set[CallSource]:
        return get_call_sources(self.needs)

    def get_complete_mask(self, cell: Cell) -> Mask:
        """Return the mask of the items that have every input."""
        masks = [INPUTS[need].get_mask(cell) for need in self.needs]
        masks += [
            ~np.isnan(cell.scores.get(name, np.full(len(cell), np.nan))) for name in self.imported_scores
        ]
        return reduce(and_, masks or [np.ones(len(cell), bool)])

    def get_unavailable_reason(self, cell: Cell) -> str | None:
        if self.get_complete_mask(cell).any():
            return None
        missing_inputs = [
            INPUTS[need].description for need in sorted(self.needs) if not INPUTS[need].get_mask(cell).any()
        ]
        missing_inputs += [
            f"the imported score {name}" for name in self.imported_scores if name not in cell.scores
        ]
        return f"needs {' and '.join(missing_inputs)}" if missing_inputs else "no item has all of its inputs"

    def fit_parameters(self, cell: Cell, miss: Mask) -> FittedParameters | None:
        """Fit on the items that have every input. None without three hits and three misses among them."""
        assert self.fit is not None
        complete = self.get_complete_mask(cell)
        if not can_fit(miss[complete]):
            return None
        return self.fit(cell if complete.all() else cell.take(complete), miss[complete])

    def compute_scores(
        self, cell: Cell, fitted: FittedParameters | None = None, options: ScoreOptions | None = None
    ) -> Floats:
        """Return a score for each item, or NaN where an input is missing. The function gets only complete items."""
        complete = self.get_complete_mask(cell)
        scores = np.full(len(cell), np.nan)
        if count := np.count_nonzero(complete):
            complete_cell = cell if count == len(cell) else cell.take(complete)
            scores[complete] = self.compute_complete_scores(complete_cell, fitted, options)
        return scores

    def compute_complete_scores(
        self, cell: Cell, fitted: FittedParameters | None = None, options: ScoreOptions | None = None
    ) -> Floats:
        """Return the scores of a non-empty `cell` whose items all have every input."""
        if self.fit or self.option_names:
            keywords = {name: getattr(options or ScoreOptions(), name) for name in self.option_names}
            values = self.function(*((fitted, cell) if self.fit else (cell,)), **keywords)
        else:
            values = self.function(cell)
        scores = np.asarray(values, float)
        if scores.shape != cell.ids.shape:
            problem = f"method {self.name!r} returned shape {scores.shape} for {len(cell)} items"
            raise InputError(problem, "Return one number for each item.")
        return scores


def method(
    undecorated: None = None,
    /,
    *,
    needs: Iterable[str] | None = None,
    family: str = "custom",
    fit: Callable[[Cell, Mask], FittedParameters] | None = None,
) -> Callable[[Definition], Definition]:
    """Return a decorator that registers a scoring function under its own name.

    The function maps a cell to one score for each item, higher meaning riskier.

    Args:
        undecorated: Never given. It receives the function of a bare `@method`, to raise a clear error.
        needs: Required. The names of the inputs that it reads, such as `samples` or `hidden`. `scores.NAME` is the
            imported score `cell.scores["NAME"]`.
        family: The family under which reports list it.
        fit: `fit(cell, miss)`, which returns a dict of arrays. The function then takes that dict before the cell.

    Returns:
        A decorator that returns the function unchanged.

    Raises:
        InputError: `needs` is missing, an input is unknown, or the function's name belongs to another method.
    """
    if undecorated is not None or needs is None:
        remedy = (
            'Name the inputs that the function reads, as in @misclick.method(needs={"click", "samples"}).'
        )
        raise InputError("method requires the keyword argument `needs`", remedy, field="needs")
    names = normalize_names(needs) or ()
    imported_scores = tuple(name.removeprefix("scores.") for name in names if name.startswith("scores."))
    required_inputs = frozenset(name for name in names if not name.startswith("scores."))
    for need in required_inputs - INPUTS.keys():
        raise InputError(f"{need!r} is not an input that a method can need", suggest_name(need, INPUTS))

    def register_method(function: Definition) -> Definition:
        name = function.__name__
        is_duplicate = name in REGISTRY and REGISTRY[name].function.__module__ != function.__module__
        if is_duplicate or name in COMBINED_METHODS or not re.fullmatch(r"\w+", name):
            raise InputError(f"a method cannot be called {name!r}", "Give the function a name of its own.")
        option_names = tuple(
            name for name in inspect.signature(function).parameters if hasattr(ScoreOptions, name)
        )
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        REGISTRY[name] = Method(
            name, family, required_inputs, summary, function, fit, option_names, imported_scores
        )
        return function

    return register_method
