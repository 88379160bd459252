"""Writes clicked controls as items, without the values that were typed."""

import hashlib
import io
import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import ImageDraw

from misclick.datasets.harvest.collect import ITEM_FILE
from misclick.datasets.harvest.loading import get_url_template
from misclick.datasets.harvest.survey import Control, PageSurvey
from misclick.datasets.harvest.views import mark_moved_controls
from misclick.errors import InputError
from misclick.pages.steps import Steps
from misclick.records.schema import Box
from misclick.utils.images import open_screenshot

MASK_COLOR = (200, 200, 200)
_ID_PREFIX = "recorded/"
_MIN_SUBSTRING_LENGTH = 4
"""A shorter typed value is matched only as a whole word."""
_open_private = partial(os.open, mode=0o600)


@dataclass(frozen=True)
class PageSnapshot:
    """An unmasked screenshot with its controls and texts. It exists only in memory."""

    url: str
    png: bytes
    scale: float
    controls: dict[str, Control]
    texts: list[dict[str, Any]]


def capture_snapshot(page: Any, survey: PageSurvey) -> Steps[PageSnapshot]:
    """Capture `page`. Controls and texts are read before and after the screenshot, in case they move."""
    controls, texts = (yield from survey.list_controls()), (yield from survey.list_texts())
    png = yield page.screenshot(caret="initial")
    texts += yield from survey.list_texts()
    controls = mark_moved_controls(controls, (yield from survey.list_controls()))
    scale = yield page.evaluate("devicePixelRatio")
    return PageSnapshot(page.url, png, scale, {control.id: control for control in controls}, texts)


class ClickRecorder:
    """Appends items to `items.jsonl` in a directory. Several processes can share the directory.

    Args:
        output_directory: It is created if necessary. Only the owner can read what is written.

    Attributes:
        path: The item file.
        item_count: The number of items that this recorder wrote.
        skipped_counts: The clicks that gave no item, by reason.
        typed_values: Texts that must not be stored.

    Raises:
        InputError: The directory has an item file that is not a recording.
    """

    def __init__(self, output_directory: str | Path) -> None:
        self.path = Path(output_directory).absolute() / ITEM_FILE
        self.item_count = 0
        self.skipped_counts: Counter[str] = Counter()
        self.typed_values: set[str] = set()
        content = self.path.read_bytes() if self.path.exists() else b""
        if content and not content.startswith(f'{{"id": "{_ID_PREFIX}'.encode()):
            raise InputError("this file is not a recording", "Choose another directory.", file=self.path)
        for directory in (self.path.parent, self.path.parent / "images"):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def add_click(self, snapshot: PageSnapshot | None, control_id: str | None) -> None:
        """Write the item for a click on the control `control_id` of `snapshot`, or count why there is none."""
        control = snapshot.controls.get(control_id or "") if snapshot else None
        if snapshot is None or control is None:
            problem: str | None = "not a known control"
        else:
            problem = control.problem or self._write_item(snapshot, control)
        if problem:
            self.skipped_counts[problem] += 1

    def format_summary(self) -> str:
        """Return one line with the item file and the counts."""
        skipped = ", ".join(f"{count} {reason}" for reason, count in self.skipped_counts.most_common())
        return f"Recorded {self.item_count} items in {self.path}" + (
            f" (skipped: {skipped})" if skipped else ""
        )

    def _contains_typed_value(self, text: str) -> bool:
        text = " ".join(text.casefold().split())
        values = {
            " ".join(line.casefold().split()) for value in self.typed_values for line in value.splitlines()
        }
        # A page may truncate a long value, so its beginning identifies it.
        return any(
            value[:16] in text
            if len(value) >= _MIN_SUBSTRING_LENGTH
            else re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text)
            for value in values
            if value
        )

    def _write_item(self, snapshot: PageSnapshot, control: Control) -> str | None:
        """Write the item and return None, or return the reason for which it is skipped."""
        if self._contains_typed_value(f"{control.name} {control.context if control.qualifier else ''}"):
            return "named by a typed value"
        masked_texts = [
            text
            for text in snapshot.texts
            if text.get("problem") != "hidden"
            and (text["isField"] or self._contains_typed_value(text["text"]))
        ]
        if any(
            text["id"] != control.id and _covers_center(text["box"], control.box) for text in masked_texts
        ):
            return "masked"
        image, buffer = open_screenshot(io.BytesIO(snapshot.png)), io.BytesIO()
        for text in masked_texts:
            ImageDraw.Draw(image).rectangle([value * snapshot.scale for value in text["box"]], MASK_COLOR)
        image.save(buffer, "png")
        box = [round(value * snapshot.scale, 1) for value in control.box]
        digest = hashlib.sha256(buffer.getvalue() + control.instruction.encode()).hexdigest()[:16]
        item = {
            "id": _ID_PREFIX + digest,
            # A hash, because a URL can contain a typed value.
            "screen": hashlib.sha256(get_url_template(snapshot.url).encode()).hexdigest()[:8],
            "image": f"images/{digest}.png",
            "instruction": control.instruction,
            "target": {"box": box},
            "tags": {"ui_type": control.role_noun},
        }
        try:
            # Exclusive creation keeps ids unique across processes and runs.
            with open(self.path.parent / f"images/{digest}.png", "xb", opener=_open_private) as file:
                file.write(buffer.getvalue())
        except FileExistsError:
            return "duplicate"
        with open(self.path, "ab", opener=_open_private) as file:
            file.write(json.dumps(item).encode() + b"\n")
        self.item_count += 1
        return None


def _covers_center(mask: Box, box: Box) -> bool:
    return mask[0] <= (box[0] + box[2]) / 2 <= mask[2] and mask[1] <= (box[1] + box[3]) / 2 <= mask[3]
