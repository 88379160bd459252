"""Generates seeded synthetic clicks on the snapshots, with their page evidence."""

import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from misclick.pages.embeddings import TextEmbedder
from misclick.pages.evidence import EvidenceBuilder
from misclick.records.page import PageEvidence
from misclick.records.schema import Box, Point
from page_clicks.scenarios import VISITORS
from page_clicks.snapshots import Snapshot, Task, load_snapshots

KINDS = ("label", "paraphrase", "row", "absent")
REAL_CELLS = Path(__file__).parents[3] / "shared" / "data" / "clicks"
LABEL_TEMPLATES = (
    'Click "{}"',
    "Click {}",
    'Click the "{}" {noun}',
    "I'll click on {} to continue.",
    "Press the {} {noun}",
)
ABSENT_LABELS = (
    "Export to PDF", "Checkout", "Billing", "Invite a teammate", "Undo", "Archive", "Upgrade plan", "Add to cart",
    "Privacy policy", "Zoom in", "Import", "Publish", "Delete account", "Save as template", "Approve", "Language",
)  # fmt: skip
RIGHT_CLICKS_PER_TASK = 4


@dataclass(frozen=True)
class Click:
    application: str
    task: Task
    point: Point
    evidence: PageEvidence
    size: Point

    def is_in_target(self, point: Point) -> bool:
        return _is_in_boxes(point, self.task.boxes)

    @property
    def is_correct(self) -> bool:
        return self.is_in_target(self.point)


def generate_clicks(embedder: TextEmbedder | None, seed: int = 0) -> list[Click]:
    """Return, for each task, right clicks, a click at a real model's miss offset and one on another control."""
    rng, offsets, clicks = random.Random(seed), load_miss_offsets(), []
    for application_name in VISITORS:
        for snapshot in load_snapshots(application_name):
            for task in (*snapshot.tasks, *_generate_tasks(snapshot, rng)):
                builder = EvidenceBuilder(snapshot.scan, task.instruction, embedder)
                points = _generate_points(snapshot, task, offsets, rng)
                clicks += [
                    Click(application_name, task, point, builder.build_evidence([point]), snapshot.scan.size)
                    for point in points
                ]
    return clicks


def _generate_tasks(snapshot: Snapshot, rng: random.Random) -> Iterator[Task]:
    counts = Counter(control.text.lower() for control in snapshot.references)
    unique = [
        control
        for control in snapshot.references
        if counts[control.text.lower()] == 1
        and any(map(str.isalpha, control.text))
        and len(control.text) <= 40
    ]
    for control in rng.sample(unique, min(len(unique), 1 + len(snapshot.references) // 10, 6)):
        noun = "field" if control.is_field else "button"
        template = rng.choice(LABEL_TEMPLATES[: 4 if control.is_field else 5])
        yield Task(
            "label", template.format(control.text, noun=noun).replace('" field', '" input'), control.boxes
        )
    absent = [label for label in ABSENT_LABELS if label.lower() not in snapshot.text.lower()]
    for label in rng.sample(absent, 3 if len(snapshot.references) > 20 else 1):
        yield Task("absent", rng.choice(LABEL_TEMPLATES).format(label, noun="button"), [])


def _generate_points(
    snapshot: Snapshot, task: Task, offsets: list[Point], rng: random.Random
) -> Iterator[Point]:
    other_boxes = [
        control.boxes[0]
        for control in snapshot.references
        if not any(_is_in_boxes(_get_center(box), task.boxes) for box in control.boxes)
    ]
    for _ in range(RIGHT_CLICKS_PER_TASK if task.boxes else 0):
        yield _sample_point(rng.choice(task.boxes), rng)
    if not other_boxes:
        return
    origin = _get_center(rng.choice(task.boxes or other_boxes))
    width, height = snapshot.scan.size
    while True:
        dx, dy = rng.choice(offsets)
        x, y = origin[0] + dx * width, origin[1] + dy * width
        if 0 <= x < width and 0 <= y < height and not _is_in_boxes((x, y), task.boxes):
            yield x, y
            break
    # Half of the other controls are among the five nearest, such as the same action in the next row.
    other_boxes.sort(key=lambda box: sum((a - b) ** 2 for a, b in zip(_get_center(box), origin, strict=True)))
    yield _sample_point(rng.choice(other_boxes[: rng.choice((5, None))]), rng)


def load_miss_offsets() -> list[Point]:
    """Return the offset of each greedy miss from its target's center, in screenshot widths."""
    offsets = []
    for path in sorted(REAL_CELLS.glob("*.jsonl")):
        for record in map(json.loads, path.read_text().splitlines()):
            click, box = record.get("greedy", {}).get("click"), record["target"].get("box")
            if click and box and not _is_in_boxes(click, [box]):
                (x, y), width = _get_center(box), record["size"][0]
                offsets.append(((click[0] - x) / width, (click[1] - y) / width))
    if not offsets:
        raise SystemExit(f"The real cells are not in {REAL_CELLS}.")
    return offsets


def _sample_point(box: Box, rng: random.Random) -> Point:
    x, y = (
        low + (high - low) * min(max(rng.gauss(0.5, 0.18), 0.05), 0.95) for low, high in (box[::2], box[1::2])
    )
    return x, y


def _get_center(box: Box) -> Point:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def _is_in_boxes(point: Point, boxes: list[Box]) -> bool:
    return any(x1 <= point[0] <= x2 and y1 <= point[1] <= y2 for x1, y1, x2, y2 in boxes)
