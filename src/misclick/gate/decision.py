"""The result of a gate for one click."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import dist
from typing import Any, Literal

import numpy as np

from misclick.click_models.mixture import Mixture
from misclick.gate.file import REGION_COVERAGE
from misclick.pages import feedback as page_feedback
from misclick.records.page import PageEvidence
from misclick.records.schema import Box, Point

EXECUTED_CAUSES = ("confident", "unchecked")
_GRID_STEPS = 64
_MIN_SUGGESTION_DISTANCE_PX = 20


class Region:
    """A prediction set for the target's centre, with 90% coverage. It may have several components, or none.

    It does not imply that a point in it is safe to click. It is computed on first use.
    """

    coverage = REGION_COVERAGE

    def __init__(self, density: Callable[[], Mixture], cutoff: float) -> None:
        self._build_density, self._cutoff = density, cutoff

    def __reduce__(self) -> tuple[Any, ...]:
        # The lazy callable refers to every record of its batch, and to the gate's methods.
        return Region, (partial(copy, self._density), self._cutoff)

    def contains(self, x: float, y: float) -> bool:
        """Return whether the point, in screenshot pixels, is in the region."""
        width, height = self._density.sizes[0]
        on_screen = 0 <= x <= width and 0 <= y <= height
        return bool(on_screen and self._density.evaluate_density(np.array([[x, y]]))[0] >= self._cutoff)

    @property
    def area(self) -> float:
        """The fraction of the screen, measured on a grid."""
        return self._extent[0]

    @property
    def box(self) -> Box | None:
        """The bounding box of all components, measured on a grid. None if the region is empty."""
        return self._extent[1]

    @cached_property
    def _density(self) -> Mixture:
        return self._build_density()

    @cached_property
    def _extent(self) -> tuple[float, Box | None]:
        positions, widths = self._density.build_grid(_GRID_STEPS)
        is_inside = next(self._density.evaluate_on_grid(positions))[1][0] >= self._cutoff
        if not is_inside.any():
            return 0.0, None
        bounds = []
        for axis, size in enumerate(self._density.sizes[0].tolist()):
            occupied, edges = (
                np.flatnonzero(is_inside.any(axis=1 - axis)),
                [0.0, *positions[0, axis].tolist(), size],
            )
            bounds.append((round(edges[occupied[0]], 1), round(edges[occupied[-1] + 2], 1)))
        (left, right), (top, bottom) = bounds
        return min(float(widths[0, 0] @ is_inside @ widths[0, 1]), 1.0), (left, top, right, bottom)


@dataclass(frozen=True, kw_only=True)
class Decision:
    """Whether to execute a click, and where."""

    id: str
    action: Literal["click", "defer"]
    click: Point | None
    """The best candidate, also when it is deferred."""
    p_error: float
    """The estimated probability that the click misses; 1 where it cannot be judged. This is not certified."""
    cause: str
    """The reason as one word, for programs."""
    reason: str
    risk: float | None = None
    """The level that decided."""
    calls: int = 0
    """The calls that the decision rests on, the greedy one included."""
    certified: bool = False
    """Whether a certificate covers the decision."""
    original_click: Point | None = None
    """The proposed point, or the model's greedy click."""
    feedback: str | None = None
    """For a deferral, text for the agent: what is under its point, and where the target more likely is."""
    region: Region | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def deferred(id: str | int, cause: str, reason: str, click: Point | None = None) -> "Decision":
        """Return the deferral of a click that could not be judged."""
        return Decision(
            id=str(id),
            action="defer",
            click=click,
            p_error=1.0,
            cause=cause,
            reason=reason,
            original_click=click,
            feedback=format_feedback(cause, reason, click, click),
        )

    @property
    def moved(self) -> bool:
        """Whether `x` and `y` differ from `original_click`."""
        return self.original_click is not None and self.click != self.original_click

    @property
    def execute(self) -> bool:
        return self.action == "click"

    @property
    def x(self) -> float | None:
        return self.click[0] if self.click else None

    @property
    def y(self) -> float | None:
        return self.click[1] if self.click else None

    def to_dict(self, region: bool = False) -> dict[str, Any]:
        """Return the decision as JSON values. With `region`, also the region's coverage, area and box."""
        names = (
            "id",
            "action",
            "x",
            "y",
            "p_error",
            "reason",
            "cause",
            "risk",
            "calls",
            "certified",
            "moved",
            "feedback",
        )
        values = {name: getattr(self, name) for name in names}
        if region:
            values["region"] = self.region and {
                name: getattr(self.region, name) for name in ("coverage", "area", "box")
            }
        return values

    def format_feedback(self, page: PageEvidence | None = None, scale: float = 1.0) -> str | None:
        """Return `feedback` in the agent's coordinates, where one pixel is `scale` screenshot pixels."""
        if self.execute:
            return None
        return format_feedback(self.cause, self.reason, self.original_click, self.click, page, scale)


def format_feedback(
    cause: str,
    reason: str,
    original_click: Point | None,
    best_click: Point | None,
    page: PageEvidence | None = None,
    scale: float = 1.0,
) -> str | None:
    """Return the text for the agent about a deferral, or None if `cause` is that of an executed click."""
    if cause in EXECUTED_CAUSES:
        return None
    if cause != "doubtful" or original_click is None or best_click is None:
        return f"The click was not executed: {reason}."
    if page and (text := page_feedback.format_feedback(page, original_click, scale=scale)):
        return text
    text = f"The point {_format_point(original_click, scale)} could not be confirmed."
    if dist(original_click, best_click) >= _MIN_SUGGESTION_DISTANCE_PX:
        return f"{text} The target is more likely at {_format_point(best_click, scale)}."
    return f"{text} Check that it is on the target, or describe the target more precisely."


def _format_point(point: Point, scale: float) -> str:
    return f"({point[0] / scale:.0f}, {point[1] / scale:.0f})"
