"""Lists the controls of an open page with their boxes and instructions, and the reason if one is unusable."""

from collections import defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

from misclick.pages.feedback import get_role_noun
from misclick.pages.scanner import load_script
from misclick.pages.steps import Steps
from misclick.records.schema import Box

_SCROLL_DELAY_MS = 100
_CONTEXT_WORD_COUNTS = range(3, 13)
_MAX_NAME_LENGTH = 80
_STYLE_WORDS = frozenset(
    {
        "btn",
        "button",
        "icon",
        "primary",
        "secondary",
        "default",
        "form",
        "control",
        "nav",
        "link",
        "item",
        "sm",
        "lg",
    }
)
_SCRIPT_BODY = files(__package__).joinpath("survey.js").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Control:
    """A control in the viewport's CSS pixels. `problem` is the reason for which it cannot be an item."""

    frame: Any
    id: str
    name: str
    icon: str
    context: str
    role: str
    box: Box
    problem: str | None
    qualifier: str = ""
    """The part of `context` that distinguishes this control from others of the same name."""

    @property
    def role_noun(self) -> str:
        return get_role_noun(self.role)

    @property
    def icon_name(self) -> str:
        return " ".join(word for word in self.icon.split() if word not in _STYLE_WORDS and len(word) > 1)

    @property
    def instruction(self) -> str:
        if self.name:
            subject = f'"{self.name[:_MAX_NAME_LENGTH]}" {self.role_noun}'
        else:
            is_icon = self.icon_name and self.role in ("button", "link", "clickable")
            subject = f"{self.icon_name} {'icon' if is_icon else self.role_noun}".strip()
        return f'Click the {subject} for "{self.qualifier}"' if self.qualifier else f"Click the {subject}"


class PageSurvey:
    """Inspects a sync or async page. A control keeps its id for the lifetime of its document.

    Args:
        page: The Playwright page.
        click_binding: The name of an exposed binding that receives the id of each control that is pressed.
    """

    def __init__(self, page: Any, click_binding: str | None = None) -> None:
        self._page, self._click_binding = page, click_binding
        self._scripts: dict[Any, Any] = {}

    def list_controls(self) -> Steps[list[Control]]:
        """Return the controls of all frames."""
        entries = yield from self._collect_entries("describeControls")
        return _qualify_names([Control(**entry) for entry in entries])

    def list_texts(self) -> Steps[list[dict[str, Any]]]:
        """Return the `text`, `box`, `id` and `isField` of each text in the viewport.

        Raises:
            playwright.sync_api.Error: A frame could not be read, so the list would be incomplete.
        """
        return (yield from self._collect_entries("listTexts", requires_all_frames=True))

    def get_receiver_id(self, element: Any) -> Steps[str | None]:
        """Return the id of the listed control that receives a click on the `ElementHandle`."""
        return (yield from self._call_script((yield element.owner_frame()), "getReceiverId", element))

    def scroll_to_control(self, control: Control) -> Steps[None]:
        """Scroll `control` to the center of the viewport."""
        if not control.frame.is_detached():
            yield from self._call_script(control.frame, "scrollToControl", control.id)
            yield self._page.wait_for_timeout(_SCROLL_DELAY_MS)

    def release_scripts(self) -> Steps[None]:
        """Free the page's memory that this survey holds."""
        while self._scripts:
            yield self._scripts.popitem()[1].dispose()

    def _call_script(self, frame: Any, method: str, argument: Any = None) -> Steps[Any]:
        from playwright.sync_api import Error

        call = f"(script, argument) => script.{method}(argument)"
        if frame in self._scripts:
            # The handle is invalid after a navigation.
            with suppress(Error):
                return (yield self._scripts[frame].evaluate(call, argument))
        script = self._scripts[frame] = yield frame.evaluate_handle(load_script(_SCRIPT_BODY))
        if self._click_binding:
            yield script.evaluate("(script, name) => script.reportClicks(name)", self._click_binding)
        return (yield script.evaluate(call, argument))

    def _collect_entries(self, method: str, requires_all_frames: bool = False) -> Steps[list[dict[str, Any]]]:
        from playwright.sync_api import Error

        main_frame, *child_frames = self._page.frames
        entries = yield from self._collect_frame_entries(main_frame, method)
        # A lazy frame has no URL until it loads, and any frame may detach while it is read.
        for frame in [frame for frame in child_frames if frame.url]:
            with nullcontext() if requires_all_frames else suppress(Error):
                entries += yield from self._collect_frame_entries(frame, method)
        return entries

    def _collect_frame_entries(self, frame: Any, method: str) -> Steps[list[dict[str, Any]]]:
        # Unlike evaluating a script, this times out on an unresponsive page.
        yield frame.locator(":root").first.wait_for(state="attached")
        entries, child = (yield from self._call_script(frame, method)), frame
        while entries and (parent := child.parent_frame):
            entries = yield from self._call_script(
                parent, "mapFromFrame", [(yield child.frame_element()), entries]
            )
            child = parent
        return [entry | {"frame": frame, "box": tuple(entry["box"])} for entry in entries]


def _qualify_names(controls: list[Control]) -> list[Control]:
    """Give each repeated or unnamed control its row or section, or else a `problem`."""
    groups = defaultdict(list)
    for control in controls:
        if control.problem not in ("hidden", "off screen"):
            groups[_get_name_key(control)].append(control)

    def qualify_name(control: Control) -> Control:
        group = groups[_get_name_key(control)]
        has_name = bool(control.name or control.icon_name)
        if control.problem or (has_name and len(group) == 1):
            return control
        if (has_name or control.role in ("checkbox", "radio")) and (
            qualifier := _find_qualifier(control, group)
        ):
            return replace(control, qualifier=qualifier)
        return replace(control, problem="same name" if has_name else "unnamed")

    return list(map(qualify_name, controls))


def _get_name_key(control: Control) -> str:
    name = control.name[:_MAX_NAME_LENGTH].casefold() or control.icon_name or f"<{control.role}>"
    # A field and its submit button often share a name, and the role noun distinguishes them.
    return f"{name} <field>" if control.role_noun == "field" else name


def _find_qualifier(control: Control, group: list[Control]) -> str:
    """Return the shortest prefix of the control's context that is in no other context of `group`, or ""."""
    other_contexts = [f" {other.context.casefold()} " for other in group if other is not control]
    words = control.context.split()
    # The row's own controls follow its description.
    if control.name in words[1:]:
        words = words[: words.index(control.name, 1)]
    for count in _CONTEXT_WORD_COUNTS:
        prefix = " ".join(words[:count])
        if prefix != control.name and not any(f" {prefix.casefold()} " in other for other in other_contexts):
            return prefix
    return ""
