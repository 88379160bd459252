"""The schema of an item and a record, as stored on one line of a record file."""

from math import nan
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from misclick.records.field_names import normalize_name
from misclick.records.page import PageEvidence

MAX_RESPONSES = 128
"""The most responses that one item may have from one source."""
MAX_REVIEWERS = 8
RESPONSE_LISTS = ("samples", "paraphrases", "perturbations", "zooms")

Point = tuple[float, float]
Box = tuple[float, float, float, float]
Json = dict[str, Any]
Probability = Annotated[float, Meta(ge=0, le=1)]
Status = Literal["ok", "abstained", "unparsed", "truncated", "refused", "failed"]


class JsonStruct(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """The base of everything that is stored as JSON."""


class Target(JsonStruct, kw_only=True):
    """The region in which a click is correct: a box, a polygon, or none if `absent`."""

    box: Box | None = None
    polygon: Annotated[list[Point], Meta(min_length=3)] | None = None
    absent: bool = False

    def __post_init__(self) -> None:
        if (self.box is not None) + (self.polygon is not None) + self.absent != 1:
            raise ValueError("a target needs exactly one of box, polygon and absent")
        if self.box and (self.box[2] < self.box[0] or self.box[3] < self.box[1]):
            raise ValueError(f"the box {list(self.box)} is inverted")

    @property
    def bounds(self) -> Box:
        """The bounding box, or NaN if the target is absent."""
        if self.polygon:
            xs, ys = zip(*self.polygon, strict=True)
            return min(xs), min(ys), max(xs), max(ys)
        return self.box or (nan, nan, nan, nan)


class Response(JsonStruct, kw_only=True):
    """One answer of the model. `tokens`, `logprobs` and `entropies` have one entry a token, in nats."""

    click: Point | None = None
    text: str | None = None
    tokens: list[str] | None = None
    logprobs: list[float] | None = None
    entropies: list[float] | None = None
    status: Status | None = None
    crop: Box | None = None


class Attention(JsonStruct, kw_only=True):
    """The greedy answer's attention on its own T tokens, reduced to what the methods use.

    Row t of `strongest` and `sharpest` has t entries: the attention on each earlier token in the pass that
    predicts token t, maximised over all heads, and over each layer's five heads of lowest entropy.
    `previous` has a row for each middle layer, with T − 1 entries: the attention on token t − 1, for t from
    1, of the head where its mean is highest.
    """

    strongest: list[list[float]]
    sharpest: list[list[float]]
    previous: list[list[float]]


Responses = Annotated[list[Response], Meta(max_length=MAX_RESPONSES)]


class Review(JsonStruct, kw_only=True):
    """Another model's responses to the same item, in the same screenshot pixels."""

    greedy: Response | None = None
    zooms: Responses = []


class Item(JsonStruct, kw_only=True):
    """A screenshot and an instruction, with a target if it is labelled."""

    id: str | int
    screen: str | int | None = None
    size: Point | None = None
    instruction: str | None = None
    image: str | None = None
    target: Target | None = None
    tags: dict[str, str] = {}

    @property
    def screen_name(self) -> str:
        """The key that groups items by screen. A group is never divided by a split."""
        screen = "" if self.screen is None else str(self.screen).strip()
        return normalize_name(screen or str(self.image or self.id))


class Record(Item, kw_only=True):
    """An item with everything that one model answered about it."""

    model: str | None = None
    dataset: str | None = None
    correct: bool | None = None
    greedy: Response | None = None
    samples: Responses = []
    paraphrases: Responses = []
    perturbations: Responses = []
    zooms: Responses = []
    p_true: Probability | None = None
    confidence_1s: Probability | None = None
    confidence_2s: Probability | None = None
    hidden: list[float] | None = None
    attention: Attention | None = None
    scores: dict[str, float | None] = {}
    reviewers: dict[str, Review] = {}
    page: PageEvidence | None = None

    def list_clicks(self) -> list[Point]:
        """Return the click of every response, including the reviewers'. The greedy click comes first."""
        responses = [self.greedy, *(response for name in RESPONSE_LISTS for response in getattr(self, name))]
        for review in self.reviewers.values():
            responses += (review.greedy, *review.zooms)
        return [response.click for response in responses if response and response.click]
