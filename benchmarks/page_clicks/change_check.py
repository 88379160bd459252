"""False and missed `page_changed` on the real applications, by page state and by the agent's screenshot."""

import io
import random
from collections import Counter
from typing import Any

from applications import LAUNCHERS, open_page
from measuring import QUICK, print_table
from PIL import Image

from misclick.datasets.chromium import launch_chromium
from misclick.pages.changes import compare_screenshot, find_change, find_change_after_hover
from misclick.pages.scanner import capture_state, release_state
from misclick.pages.steps import run_steps
from misclick.records.schema import Point
from page_clicks.scenarios import VISITORS
from page_clicks.snapshots import find_reference_controls

METHODS = ("Page state", "PNG screenshot", "JPEG screenshot at 80% size")
THINKING_TIME_MS = 1100
POINTS_PER_PAGE = 1 if QUICK else 4
MOVES_PER_LIST = 2 if QUICK else 25
# By application: the scenario, the selector of the rows, and that of the click's target within a row.
LISTS = {
    "Django admin": ("users", "#result_list tbody tr", "a:last-child"),
    "AdminLTE": ("projects", "tbody tr:nth-child(-n+5)", ".btn-danger"),
    "JupyterLab": ("launcher", ".jp-DirListing-item", ".jp-DirListing-itemText"),
    "MiniWoB++": ("email-inbox 0", ".email-thread", ".trash"),
}
# Either the elements move, or they stay and their text moves, as when a framework keys rows by index.
_ROTATE_ROWS = """(rows, inPlace) => {
  if (!inPlace) return rows[0].before(rows.at(-1));
  const getTextNodes = (node) => node.nodeType === Node.TEXT_NODE ? [node] : [...node.childNodes].flatMap(getTextNodes);
  const nodes = rows.map(row => getTextNodes(row).filter(node => node.data.trim()));
  const texts = nodes.map(row => row.map(node => node.data));
  nodes.forEach((row, i) => row.forEach((node, j) => node.data = texts.at(i - 1)[j] ?? node.data));
}"""


def measure_change_check() -> None:
    rng, counts = random.Random(0), Counter()
    with launch_chromium() as browser:
        for name, launch in LAUNCHERS.items():
            with launch() as application, open_page(browser, application) as page:
                for scenario in VISITORS[name](page, application):
                    for is_errors in _find_false_changes(page, rng):
                        _count_errors(counts, "false", is_errors, name, scenario.name)
                # Moving rows corrupts the application's own state, so it comes last.
                list_name, *selectors = LISTS[name]
                next(scenario for scenario in VISITORS[name](page, application) if scenario.name == list_name)
                page.wait_for_timeout(500)
                for move in range(MOVES_PER_LIST):
                    reasons = _move_rows(page, *selectors, move % 2 == 1, rng)
                    _count_errors(counts, "missed", [reason is None for reason in reasons], name, list_name)
    print_table(
        ("Compared with", "False page_changed", "Missed"),
        (
            (method, *(f"{counts[error, method]} of {counts[error]}" for error in ("false", "missed")))
            for method in METHODS
        ),
    )


def _find_false_changes(page: Any, rng: random.Random) -> list[list[bool]]:
    page.wait_for_timeout(500)
    controls = find_reference_controls(page)
    boxes = [control.boxes[0] for control in rng.sample(controls, min(len(controls), POINTS_PER_PAGE))]
    points = [((x1 + x2) / 2, (y1 + y2) / 2) for x1, y1, x2, y2 in boxes]
    results = _check_points(page, points, lambda: page.wait_for_timeout(THINKING_TIME_MS))
    errors = []
    for point, reasons in zip(points, results, strict=True):
        # Every method repeats the test when the button is pressed, under the page's hover effects.
        state = run_steps(page, capture_state(page))
        page.mouse.move(*point)
        hover_reason = run_steps(page, find_change_after_hover(page, state, point))
        run_steps(page, release_state(state))
        page.wait_for_timeout(400)
        errors.append([bool(reason or hover_reason) for reason in reasons])
    return errors


def _count_errors(counts: Counter, error: str, is_errors: list[bool], *page_names: str) -> None:
    counts[error] += 1
    for method, is_error in zip(METHODS, is_errors, strict=True):
        counts[error, method] += is_error
        if is_error:
            print(f"{error}: {method} on {', '.join(page_names)}", flush=True)


def _move_rows(
    page: Any, row_selector: str, target_selector: str, in_place: bool, rng: random.Random
) -> list[str | None]:
    rows = page.locator(row_selector)
    box = rows.nth(rng.randrange(3)).locator(target_selector).last.bounding_box()
    point = (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return _check_points(page, [point], lambda: rows.evaluate_all(_ROTATE_ROWS, in_place))[0]


def _check_points(page: Any, points: list[Point], while_thinking: Any) -> list[list[str | None]]:
    """Return, for each point, the result of each of `METHODS` after `while_thinking` has run."""
    seen_state = run_steps(page, capture_state(page))
    png, jpeg = page.screenshot(caret="initial"), io.BytesIO()
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.resize((round(0.8 * image.width), round(0.8 * image.height)), Image.Resampling.LANCZOS).save(
        jpeg, "JPEG", quality=80
    )
    while_thinking()
    current_state = run_steps(page, capture_state(page))
    results = [
        [
            run_steps(page, find_change(seen_state, point)),
            *(
                run_steps(page, compare_screenshot(page, current_state, point, data))
                for data in (png, jpeg.getvalue())
            ),
        ]
        for point in points
    ]
    for state in (seen_state, current_state):
        run_steps(page, release_state(state))
    return results
