"""Scans each scenario once and caches it on disk, with ground truth that does not come from the scanner."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
from applications import CACHE_DIRECTORY, LAUNCHERS, open_page

from misclick.datasets.chromium import launch_chromium
from misclick.pages.scanner import PageScan, capture_state, load_script, release_state
from misclick.pages.steps import run_steps
from misclick.records.schema import Box
from page_clicks.scenarios import VISITORS, Scenario

REFERENCE_SELECTOR = (
    "a[href], button, input, select, textarea, summary, jp-button, [role=button], [role=tab], .lm-MenuBar-item, "
    ".lm-Menu-item[data-type=command], .alink, .email-thread .star, .email-thread .trash, .media .controls > span"
)
# A control counts if a click at its center reaches it. A field's labels are part of it.
_DESCRIBE_ELEMENTS = """elements => elements.filter(element => element.getRootNode() === document).flatMap(element => {
  const parts = [element, ...(element.labels ?? [])].filter(part => {
    const { x, y, width, height } = part.getBoundingClientRect();
    return width > 4 && height > 4 && part.contains(document.elementFromPoint(x + width / 2, y + height / 2));
  });
  const boxes = parts.map(part => part.getBoundingClientRect()).map(
    ({ left, top, right, bottom }) =>
      [Math.max(left, 0), Math.max(top, 0), Math.min(right, innerWidth), Math.min(bottom, innerHeight)]);
  const text = (element.labels?.[0]?.innerText || element.innerText?.trim()
    || (element.type === "submit" && element.value) || element.placeholder || element.title || "")
    .trim().split(/[\\n\\t]/)[0].replace(/:$/, "");
  return boxes.length ? [{ text, boxes, is_field: element.matches("input:not([type=submit]), select, textarea") }] : [];
})"""


class ReferenceControl(msgspec.Struct):
    """A visible control, as a fixed CSS selector finds it."""

    text: str
    boxes: list[Box]
    is_field: bool


class Task(msgspec.Struct):
    """An instruction with the boxes in which a click is right. An absent target has none."""

    kind: str
    instruction: str
    boxes: list[Box]


class Snapshot(msgspec.Struct):
    application: str
    name: str
    scan: PageScan
    text: str
    references: list[ReferenceControl]
    tasks: list[Task]


def find_reference_controls(page: Any, selector: str = REFERENCE_SELECTOR) -> list[ReferenceControl]:
    return msgspec.convert(page.locator(selector).evaluate_all(_DESCRIBE_ELEMENTS), list[ReferenceControl])


def load_snapshots(application_name: str) -> list[Snapshot]:
    """Return the snapshots of one application. They are taken again if the scanner or a scenario changed."""
    sources = [
        load_script(),
        Path(__file__).read_text(),
        Path(__file__).with_name("scenarios.py").read_text(),
    ]
    digest = hashlib.sha256("".join(sources).encode()).hexdigest()[:12]
    path = CACHE_DIRECTORY / "snapshots" / f"{application_name}-{digest}.json"
    if not path.exists():
        with (
            launch_chromium() as browser,
            LAUNCHERS[application_name]() as application,
            open_page(browser, application) as page,
        ):
            scenarios = VISITORS[application_name](page, application)
            snapshots = [_take_snapshot(page, application_name, scenario) for scenario in scenarios]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(snapshots))
    return msgspec.json.decode(path.read_bytes(), type=list[Snapshot])


def _take_snapshot(page: Any, application_name: str, scenario: Scenario) -> Snapshot:
    page.wait_for_timeout(400)
    state = run_steps(page, capture_state(page))
    run_steps(page, release_state(state))
    tasks = []
    for kind in ("label", "paraphrase", "row"):
        for instruction, selector in getattr(scenario, kind).items():
            if boxes := [box for control in find_reference_controls(page, selector) for box in control.boxes]:
                tasks.append(Task(kind, instruction, boxes))
            else:
                print(f"Skipped: no visible {selector!r} in {application_name}, {scenario.name}")
    return Snapshot(
        application_name,
        scenario.name,
        state.scan,
        page.inner_text("body"),
        find_reference_controls(page),
        tasks,
    )
