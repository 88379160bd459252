"""Scans a Playwright page for its controls and text, through frames and open shadow roots."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

from misclick.pages.steps import Steps
from misclick.records.page import NON_CONTROL_ROLES
from misclick.records.schema import Box, Point


class ScannedControl(msgspec.Struct, gc=False):
    """A control, or a text element, frame or opaque element, as `role` says.

    Attributes:
        role: An ARIA widget role; "clickable" for an element with a click handler or a pointer cursor; "text";
            "opaque" for a canvas, video or plug-in; "frame" for a frame that could not be scanned.
        names: The accessible name, followed by other texts that name the control, such as its tooltip.
        icon: Words from the icon's class or file name. Without a name or an icon, words from the markup.
        context: Text of the control's row or card, or the heading of its section.
        boxes: Uncovered parts of the control and its labels, in CSS pixels of the layout viewport.
        disabled: Whether the control is disabled.
        frame_index: Index into `PageState.frames`.
        element_index: Index of the element within its frame's state.
    """

    role: str
    names: tuple[str, ...]
    icon: str
    context: str
    boxes: list[Box]
    disabled: bool = False
    frame_index: int = 0
    element_index: int = 0

    @property
    def name(self) -> str:
        """The accessible name, or else the icon's name."""
        return self.names[0] if self.names else self.icon

    @property
    def is_interactive(self) -> bool:
        """Whether this is a control, as opposed to text or an opaque element."""
        return self.role not in NON_CONTROL_ROLES


class PageScan(msgspec.Struct, gc=False):
    """The serializable result of a scan.

    Attributes:
        controls: Elements of all frames.
        language: The main document's `lang` attribute.
        scale: Screenshot pixels per CSS pixel.
        offset: Origin of the visual viewport in the layout viewport. It is (0, 0) without pinch zoom.
        size: Width and height of the layout viewport in CSS pixels.
    """

    controls: list[ScannedControl]
    language: str = ""
    scale: float = 1.0
    offset: Point = (0.0, 0.0)
    size: Point = (0.0, 0.0)


@dataclass
class FrameState:
    """The in-page state of one frame.

    Attributes:
        handle: `JSHandle` of the object that `createFrameState` in state.js returns.
        transform: x scale, y scale, x offset and y offset from this frame's pixels to its parent's.
        children: Scanned child frames, by the index of their frame element.
    """

    handle: Any
    transform: Box = (1.0, 1.0, 0.0, 0.0)
    children: dict[int, "FrameState"] = field(default_factory=dict)


@dataclass
class PageState:
    """A scan, with the handles that let the change check compare the live page with it."""

    scan: PageScan
    frames: list[FrameState]
    """The main frame first."""


def capture_state(page: Any, *, include_offscreen: bool = False) -> Steps[PageState]:
    """Scan `page` once. The page is not modified, and no value of a field is read.

    Args:
        page: A sync or async Playwright page.
        include_offscreen: Whether to include the elements that are scrolled out of view.

    Returns:
        The state. Pass it to `release_state` when it is no longer needed.

    Raises:
        playwright.sync_api.Error: If the main frame navigates or closes during the scan.
    """
    frames: list[FrameState] = []
    scan = yield from _scan_frame(page.main_frame, frames, include_offscreen)
    return PageState(scan, frames)


def release_state(state: PageState) -> Steps[None]:
    """Free the page's memory that `state` holds."""
    from playwright.sync_api import Error

    for frame in state.frames:
        with suppress(Error):
            yield frame.handle.dispose()


def get_element_handle(state: PageState, control: ScannedControl) -> Steps[Any]:
    """Return the `JSHandle` of the element that `control` describes."""
    handle = state.frames[control.frame_index].handle
    return (yield handle.evaluate_handle("(state, index) => state.getElement(index)", control.element_index))


@cache
def load_script(body: str = "return createFrameState;") -> str:
    """Return the source of a JavaScript function that runs `body` with the scanner's functions in scope."""
    sources = (
        files(__package__).joinpath(name).read_text("utf-8")
        for name in ("describe.js", "scan.js", "state.js")
    )
    return "() => {\n" + "\n".join(sources) + f"\n{body}}}"


def _create_frame_state(frame: Any, include_offscreen: bool) -> Steps[Any]:
    """Return the handle of a new state. The script is compiled once per document."""
    from playwright.sync_api import Error

    call = "(create, includesOffscreen) => create(includesOffscreen)"
    # The handle refers to its frame, so a WeakKeyDictionary would keep every frame alive.
    if factory := getattr(frame, "_misclick_state_factory", None):
        # It is invalid after a navigation.
        with suppress(Error):
            return (yield factory.evaluate_handle(call, include_offscreen))
    factory = frame._misclick_state_factory = yield frame.evaluate_handle(load_script())
    return (yield factory.evaluate_handle(call, include_offscreen))


def _scan_frame(frame: Any, frames: list[FrameState], include_offscreen: bool) -> Steps[PageScan]:
    from playwright.sync_api import Error

    state = FrameState((yield from _create_frame_state(frame, include_offscreen)))
    scan = msgspec.json.decode((yield state.handle.evaluate("state => state.serialize()")), type=PageScan)
    for index, control in enumerate(scan.controls):
        control.frame_index, control.element_index = len(frames), index
    frames.append(state)
    nested: list[ScannedControl] = []
    has_frames = any(control.role == "frame" for control in scan.controls)
    # A lazy frame has no URL until it loads, and evaluating a script in it would wait until then.
    for child in [child for child in frame.child_frames if has_frames and child.url]:
        # A frame that detaches or navigates meanwhile keeps its "frame" entry.
        with suppress(Error):
            element = yield child.frame_element()
            location = yield state.handle.evaluate("(state, frame) => state.locateFrame(frame)", element)
            yield element.dispose()
            if location is None:
                continue
            element_index, transform = location
            child_index = len(frames)
            child_scan = yield from _scan_frame(child, frames, include_offscreen)
            mapped = yield state.handle.evaluate(
                "(state, [index, controls]) => state.mapFrameControls(index, controls)",
                [element_index, msgspec.json.encode(child_scan.controls).decode()],
            )
            nested += msgspec.json.decode(mapped, type=list[ScannedControl])
            frames[child_index].transform = tuple(transform)
            state.children[element_index] = frames[child_index]
    scan.controls = [
        control for control in scan.controls if control.element_index not in state.children
    ] + nested
    return scan
