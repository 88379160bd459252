"""A request to a model. `misclick.agents.backend` exports these types."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from PIL.Image import Image

from misclick.utils.arrays import Pixels

Question = Literal["click", "click_with_confidence", "confidence", "p_true"]


@dataclass(frozen=True)
class Picture:
    """A screenshot, or a perturbed copy or crop of one, before resizing. Equal keys mean equal pixels."""

    key: str
    size: tuple[int, int]
    render: Callable[[], Image] = field(compare=False)
    file: bytes | Path | None = field(default=None, compare=False)
    """The file that the pixels come from unchanged, if there is one."""
    render_array: Callable[[], Pixels] | None = field(default=None, compare=False)
    """Returns the pixels of `render`, if an array is cheaper to compute than an image."""


@dataclass(frozen=True)
class Request:
    """One question to a model about one picture."""

    picture: Picture
    instruction: str
    question: Question = "click"
    proposal: str | None = None
    """The greedy answer's text, which `confidence` and `p_true` ask about in a second turn."""
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int = 0
    """Set by the run's seed, the item and the call, so that draws do not depend on order or batching."""
    wants: frozenset[str] = frozenset()
    """The expensive observations to compute: `hidden`, `attention`."""
