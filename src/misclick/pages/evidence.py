"""Builds the `page` field of a record from a scan, an instruction and the candidate clicks."""

from collections.abc import Iterable

from misclick.pages.embeddings import TextEmbedder
from misclick.pages.language import get_language_mismatch
from misclick.pages.matching import ControlMatcher
from misclick.pages.scanner import PageScan
from misclick.records.page import PageControl, PageEvidence, PagePoint
from misclick.records.schema import Box, Point

RIVAL_COUNT = 2
"""Per step of the instruction. The best control may be the clicked one, whose rival is then the second."""
_UNAVAILABLE_REASONS = {
    "opaque": "the point is on a canvas, video or image without controls in the DOM",
    "frame": "the point is in a frame that could not be read",
}


class EvidenceBuilder:
    """Matches an instruction with a scan once, and then gives the evidence for any clicks without the browser.

    Args:
        scan: The page, from `capture_state`.
        instruction: What the agent means to click.
        embedder: From `load_embedder`. None for lexical matching only.
    """

    def __init__(self, scan: PageScan, instruction: str, embedder: TextEmbedder | None) -> None:
        self._scan, self._has_embeddings = scan, embedder is not None
        self._matcher = ControlMatcher(scan.controls, instruction, embedder)
        if not any(control.is_interactive for control in scan.controls):
            self._unavailable: str | None = "the page has no controls in the DOM"
        elif not self._matcher.clauses:
            self._unavailable = "the instruction has no words"
        else:
            self._unavailable = get_language_mismatch(
                scan, instruction, embedder.is_in_vocabulary if embedder else None
            )
        self._rivals = [] if self._unavailable else self._matcher.rank_controls(RIVAL_COUNT)
        self._correction = None if self._unavailable else self._matcher.find_exact_match()

    def build_evidence(self, clicks: Iterable[Point]) -> PageEvidence:
        """Return the evidence about `clicks`, in screenshot pixels. The first is the agent's own click."""
        if self._unavailable:
            return PageEvidence(unavailable=self._unavailable)
        hits = {(float(x), float(y)): self._find_element((x, y)) for x, y in clicks}
        reasons = {
            click: _UNAVAILABLE_REASONS.get(self._scan.controls[index].role)
            for click, index in hits.items()
            if index is not None
        }
        indices = dict.fromkeys([*self._rivals, *(hits[click] for click in reasons if not reasons[click])])
        controls = {index: self._describe_control(index) for index in indices if index is not None}
        correction = self._correction
        if correction is not None:
            center = controls.setdefault(correction, self._describe_control(correction)).center
            # A smaller control can lie over the center, and the named control may be a label on a canvas.
            if self._find_element(center) == correction and not reasons.get(next(iter(hits), center)):
                hits[center] = correction
            else:
                correction = None
        order = sorted(controls, key=lambda index: -controls[index].score)
        positions: dict[int | None, int] = {index: position for position, index in enumerate(order)}
        return PageEvidence(
            controls=[controls[index] for index in order],
            points=[
                PagePoint(click=click, control=positions.get(index), unavailable=reasons.get(click))
                for click, index in hits.items()
            ],
            correction=positions.get(correction),
            has_embeddings=self._has_embeddings,
        )

    def _describe_control(self, index: int) -> PageControl:
        control = self._matcher.describe_control(index)
        scale, (left, top) = self._scan.scale, self._scan.offset
        x1, y1, x2, y2 = (
            round((value - origin) * scale, 1)
            for value, origin in zip(control.box, (left, top) * 2, strict=True)
        )
        control.box = (x1, y1, x2, y2)
        return control

    def _find_element(self, click: Point) -> int | None:
        """Return the index of the smallest control at `click`, or else of the smallest other element."""
        x, y = (
            value / self._scan.scale + origin for value, origin in zip(click, self._scan.offset, strict=True)
        )
        hits = [
            (not control.is_interactive, _get_area(box), index)
            for index, control in enumerate(self._scan.controls)
            for box in control.boxes
            if box[0] <= x <= box[2] and box[1] <= y <= box[3]
        ]
        return min(hits)[2] if hits else None


def _get_area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])
