"""Checks that the target of a pointer action is still what the agent saw, and performs the action."""

import io
import math
from contextlib import suppress
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image, ImageFilter

from misclick.pages.scanner import FrameState, PageState
from misclick.pages.steps import Steps
from misclick.records.schema import Box, Point
from misclick.utils.images import convert_to_rgb, open_screenshot

PointerAction = Literal["click", "double_click", "right_click", "hover", "drag"]

LOSSLESS_TOLERANCE = 10
"""Largest difference of a color channel, out of 255 and after a 3 × 3 box blur, that is rendering noise."""
LOSSY_TOLERANCE = 28
"""The same for the luminance of a screenshot that was resized or saved with lossy compression."""
MEAN_TOLERANCE = 10
"""The same for the mean difference, which a translucent overlay raises."""
HOVER_SETTLE_MS = 250
DRAG_STEP_COUNT = 5
_NAVIGATED = "the page navigated"


def perform_action(
    page: Any, state: PageState, point: Point, action: PointerAction = "click", end_point: Point | None = None
) -> Steps[str | None]:
    """Perform `action` at `point` unless its target differs from the one in `state`.

    The target is tested before the pointer moves, after it has moved, and inside the event that presses the
    button, before that event reaches any element. A hover has only the first test.

    Args:
        page: A sync or async Playwright page.
        state: The page as the agent saw it.
        point: In the CSS pixels that Playwright's mouse takes.
        action: The pointer action.
        end_point: Where a drag ends. Its target is tested before the drag starts.

    Returns:
        None if the action was performed. Otherwise what changed.

    Raises:
        ValueError: If `action` is unknown, or `end_point` is not given exactly for a drag.
    """
    from playwright.sync_api import Error

    if action not in get_args(PointerAction):
        raise ValueError(f"action must be one of {get_args(PointerAction)}, got {action!r}")
    if (action == "drag") != (end_point is not None):
        raise ValueError(
            f"end_point must be given if and only if action is 'drag', got {end_point!r} for {action!r}"
        )
    if end_point and (reason := (yield from find_change(state, end_point))):
        return reason
    if reason := (yield from find_change(state, point)):
        return reason
    yield page.mouse.move(*point)
    if action == "hover":
        return None
    armed: list[FrameState] = []
    try:
        reason = yield from find_change_after_hover(page, state, point, armed)
        if reason is None:
            yield from press_button(page, point, action, end_point)
    finally:
        blocked_reasons = []
        for frame in armed:
            # The handle is gone if the action itself made the page navigate.
            with suppress(Error):
                blocked_reasons.append((yield frame.handle.evaluate("state => state.disarm()")))
    return reason or next(filter(None, blocked_reasons), None)


def find_change(state: PageState, point: Point) -> Steps[str | None]:
    """Return how the target at `point` (CSS pixels) differs from the one in `state`, or None if it does not."""
    return (yield from _test_point(state, point, None))


def find_change_after_hover(
    page: Any, state: PageState, point: Point, armed: list[FrameState] | None = None
) -> Steps[str | None]:
    """Like `find_change`, for a pointer that has just moved to `point`.

    A hover effect can displace its element briefly, for example while an image loads, so a failed test is
    repeated once after `HOVER_SETTLE_MS`. If `armed` is a list, the frames at `point` are armed and appended.
    """
    if (yield from _test_point(state, point, armed)) is None:
        return None
    yield page.wait_for_timeout(HOVER_SETTLE_MS)
    return (yield from _test_point(state, point, armed))


def compare_screenshot(
    page: Any, state: PageState, point: Point, screenshot: bytes | Image.Image
) -> Steps[str | None]:
    """Compare the target at `point` in the agent's `screenshot` with the live page.

    Only the control and its row count, without spinners, clocks and the field that has the caret.

    Args:
        page: A sync or async Playwright page.
        state: A state that was captured after `screenshot`. Pass the same one to `perform_action`, which
            detects any later change.
        point: In the CSS pixels that Playwright's mouse takes.
        screenshot: The whole viewport as the agent saw it. It may be resized or compressed.

    Returns:
        None if the target looks the same. Otherwise what changed.

    Raises:
        InputError: If `screenshot` cannot be decoded.
    """
    from playwright.sync_api import Error

    is_lossless = isinstance(screenshot, bytes) and screenshot.startswith(b"\x89PNG")
    expected = (
        open_screenshot(io.BytesIO(screenshot))
        if isinstance(screenshot, bytes)
        else convert_to_rgb(screenshot)
    )
    try:
        included, excluded = yield from _get_target_regions(state.frames[0], _to_layout_point(state, point))
    except Error:
        return _NAVIGATED
    actual = open_screenshot(io.BytesIO((yield page.screenshot())))
    if not math.isclose(expected.width / expected.height, actual.width / actual.height, rel_tol=0.05):
        return f"the screenshot's size {expected.size} does not have the aspect ratio of the viewport, {actual.size}"
    scale_x, scale_y = (state.scan.scale * a / b for a, b in zip(expected.size, actual.size, strict=True))
    left, top = state.scan.offset
    mask = np.zeros((expected.height, expected.width), bool)
    for boxes, value, margin in ((included, True, 0), (excluded, False, 3)):
        for box in boxes:
            x1, y1, x2, y2 = _transform_box(box, (scale_x, scale_y, -left * scale_x, -top * scale_y))
            rows = slice(max(0, round(y1) - margin), max(0, round(y2) + margin))
            mask[rows, max(0, round(x1) - margin) : max(0, round(x2) + margin)] = value
    is_exact = is_lossless and expected.size == actual.size
    differs = _has_difference(
        expected, actual.resize(expected.size, Image.Resampling.BICUBIC), mask, is_exact
    )
    return "the target looks different from the agent's screenshot" if differs else None


def is_opaque_at(state: PageState, point: Point) -> bool:
    """Return whether `point` (CSS pixels) is on a canvas, video or unreadable frame, and on no control."""
    x, y = _to_layout_point(state, point)
    roles = {
        control.role
        for control in state.scan.controls
        if any(x1 <= x <= x2 and y1 <= y <= y2 for x1, y1, x2, y2 in control.boxes)
    }
    return bool(roles) and roles <= {"opaque", "frame"}


def _has_difference(expected: Image.Image, actual: Image.Image, mask: Any, is_exact: bool) -> bool:
    bounds = Image.fromarray(mask).getbbox()
    if bounds is None:
        return False
    first, second = (
        np.asarray(
            image.crop(bounds).convert("RGB" if is_exact else "L").filter(ImageFilter.BoxBlur(1)), np.int16
        )
        for image in (expected, actual)
    )
    differences = np.abs(first - second)[mask[bounds[1] : bounds[3], bounds[0] : bounds[2]]]
    tolerance = LOSSLESS_TOLERANCE if is_exact else LOSSY_TOLERANCE
    return bool(differences.max() > tolerance or differences.mean() > MEAN_TOLERANCE)


def _test_point(state: PageState, point: Point, armed: list[FrameState] | None) -> Steps[str | None]:
    """Test `point` in each frame from the main one inward. If `armed` is a list, arm them and append them."""
    from playwright.sync_api import Error

    frame: FrameState | None = state.frames[0]
    point = _to_layout_point(state, point)
    while frame:
        try:
            result = yield frame.handle.evaluate(
                "(state, values) => state.arm(...values)", [*point, armed is not None]
            )
        except Error:
            return _NAVIGATED
        if result["reason"]:
            return result["reason"]
        if armed is not None:
            armed.append(frame)
        if frame := frame.children.get(result["frameIndex"]):
            point = _to_child_point(frame, point)
    return None


def _get_target_regions(frame: FrameState, point: Point) -> Steps[tuple[list[Box], list[Box]]]:
    regions = yield frame.handle.evaluate("(state, point) => state.getTargetRegions(...point)", list(point))
    child = frame.children.get(regions["frameIndex"])
    if child is None:
        return regions["included"], regions["excluded"]
    included, excluded = yield from _get_target_regions(child, _to_child_point(child, point))
    return (
        [_transform_box(box, child.transform) for box in included],
        [_transform_box(box, child.transform) for box in excluded],
    )


def press_button(page: Any, point: Point, action: PointerAction, end_point: Point | None) -> Steps[None]:
    """Send the button events of `action`, without any test. The pointer must be at `point` already."""
    if action == "hover":
        return
    if action == "double_click":
        yield page.mouse.dblclick(*point)
    elif end_point:
        yield page.mouse.down()
        yield page.mouse.move(*end_point, steps=DRAG_STEP_COUNT)
        yield page.mouse.up()
    else:
        yield page.mouse.click(*point, button="right" if action == "right_click" else "left")


def _to_layout_point(state: PageState, point: Point) -> Point:
    return point[0] + state.scan.offset[0], point[1] + state.scan.offset[1]


def _to_child_point(child: FrameState, point: Point) -> Point:
    scale_x, scale_y, left, top = child.transform
    return (point[0] - left) / scale_x, (point[1] - top) / scale_y


def _transform_box(box: Box, transform: Box) -> Box:
    scale_x, scale_y, left, top = transform
    return left + scale_x * box[0], top + scale_y * box[1], left + scale_x * box[2], top + scale_y * box[3]
