"""Finds the pointer actions in a tool call or a model's text, and rewrites their coordinates in place."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal

from misclick.agents.profiles import Profile
from misclick.agents.profiles.actions import find_actions
from misclick.agents.profiles.candidates import NUMBER
from misclick.agents.profiles.syntax import find_coordinates, strip_reasoning
from misclick.records.schema import Json, Point

_BoundPoint = tuple[Point, Callable[[Point], None]]
"""A point in the screenshot's pixels, and a function that rewrites it."""

INTENT_KEYS = ("intent", "element", "element_description", "next_goal", "thought", "thinking", "reasoning")
"""Fields in which agents state what they mean to click, the most specific first."""
_MAX_INTENT_LENGTH = 1_000
_POINTER_ACTION = re.compile(
    r"click|long_?press|drag|hover|(^|_)tap|(^|_)move(_?(to|mouse|cursor|pointer)|$)|mouse_?(down|up|move)"
    r"|type_text_at|^type$|left_double|right_single",
    re.IGNORECASE,
)
_COORDINATE = re.compile(rf"(?<![A-Za-z_]){NUMBER}")
_CLICK_VARIANTS = ("left", "right", "middle", "single", "double", "triple")
"""Values of a click tool's `type` that select a button or a count, and do not name another action."""
_POINT_KEYS = (
    *("from", "start", "start_coordinate"),
    *("coordinate", "coordinates", "point", "point_2d", "position", "location", "target"),
    *("coordinate2", "end_coordinate", "end", "to"),
)
"""Fields that hold a point, in the order of a drag."""
_AXIS_KEYS = (
    ("x", "y"),
    ("coordinate_x", "coordinate_y"),
    ("start_x", "start_y"),
    ("end_x", "end_y"),
    ("destination_x", "destination_y"),
)
_POINT_TEXT = re.compile(rf"[\[(]?\s*(?P<x>{NUMBER})\s*,\s*(?P<y>{NUMBER})\s*[\])]?")
_ARGUMENT_KEYS = ("arguments", "args", "input", "params", "parameters", "action_input", "action_inputs")


@dataclass
class PointerAction:
    """One point of a pointer action. A drag has two."""

    name: str
    point: Point
    """In the screenshot's pixels."""
    move_to: Callable[[Point], None]
    """Rewrites the point in the response."""
    intent: str = ""
    batch: tuple[list[Any], int] | None = None
    """The list of actions that contains it, and its index there."""
    endpoint: Literal["start", "end"] | None = None
    """Which point of a drag it is."""

    def qualify_intent(self, intent: str) -> str:
        """Return the instruction for this point, given the intent of its whole action."""
        intent = intent[-_MAX_INTENT_LENGTH:]
        return f"The {self.endpoint} point of this drag: {intent}" if self.endpoint else intent


def find_json_actions(
    node: Any, name: str, scale: Point, intent: str = "", batch: tuple[list[Any], int] | None = None
) -> Iterator[PointerAction]:
    """Yield the pointer actions in a tool call's arguments or a structured output, in order.

    Args:
        node: The decoded JSON.
        name: The tool's name, or the key that holds `node`.
        scale: Screenshot pixels for one unit of the model's coordinates, by axis.
        intent: The intent that an enclosing object states.
        batch: The enclosing list of actions, and the index in it.
    """
    if isinstance(node, list):
        for index, child in enumerate(node):
            yield from find_json_actions(child, name, scale, intent, batch or (node, index))
    elif isinstance(node, dict):
        name = _get_action_name(node, name)
        intent = _get_string(node, INTENT_KEYS) or intent
        points = list(_find_points(node, scale)) if _POINTER_ACTION.search(name) else []
        for index, (point, move_to) in enumerate(points):
            endpoint: Literal["start", "end"] = "end" if index else "start"
            yield PointerAction(name, point, move_to, intent, batch, endpoint if len(points) > 1 else None)
        for key, child in () if points else node.items():
            yield from find_json_actions(child, name if key in _ARGUMENT_KEYS else key, scale, intent, batch)


def find_text_action(part: Json, profile: Profile, size: Point) -> Iterator[PointerAction]:
    """Yield the click that `part["text"]` states in the profile's own syntax, if there is one."""
    text = part["text"]
    point = profile.parse(text, size)
    if point is None or not _is_action_text(strip_reasoning(text), profile):
        return

    def move_to(new_point: Point) -> None:
        part["text"] = _replace_coordinates(text, new_point, profile, size)

    thought = re.split(r"Action:\s*\w+\(|<tool_call>|<answer>|```", text)[0]
    intent = re.sub(r"</?\w+>|Thought:|Action:", " ", thought).strip() if thought != text else ""
    yield PointerAction("click", point, move_to, intent)


def _is_action_text(answer: str, profile: Profile) -> bool:
    """Return whether `answer` is an action or a bare point, rather than prose that contains numbers."""
    return bool(find_actions(answer)) or answer.lstrip().startswith((*"<{[(`", profile.answer[:6]))


def _replace_coordinates(text: str, point: Point, profile: Profile, size: Point) -> str:
    """Return `text` with `point` in its selected point or box, keeping the action and its other arguments."""
    answer, replacement = strip_reasoning(text), profile.format(point, size)
    old, new = find_coordinates(answer, profile.answer), find_coordinates(replacement, profile.answer)
    assert old and new
    step = 1 if (old.axes or profile.axes) == (new.axes or profile.axes) else -1
    numbers = [number for span in new.spans for number in _COORDINATE.findall(replacement, *span)]
    values = cycle(numbers[:2][::step])
    offset, pieces, position = text.rindex(answer), [], 0
    for start, end in sorted(old.spans):
        # Digits in keys, such as x1, are not coordinates.
        pieces += [
            text[position : offset + start],
            _COORDINATE.sub(lambda _: next(values), answer[start:end]),
        ]
        position = offset + end
    return "".join(pieces) + text[position:]


def _find_points(node: Json, scale: Point) -> Iterator[_BoundPoint]:
    """Yield each point that an action has, as a pair of fields, a list, an object or text."""
    for keys in _AXIS_KEYS:
        # browser-use's coordinates are pixels with every model.
        yield from _bind_point(node, keys, (1.0, 1.0) if keys[0] == "coordinate_x" else scale)
    fields: list[tuple[Any, Any]] = [(node, key) for key in _POINT_KEYS if key in node]
    if isinstance(path := node.get("path"), list) and path:
        fields += [(path, 0), (path, -1)]
    for container, key in fields:
        value = container[key]
        if isinstance(value, str):
            yield from _bind_text_point(container, key, scale)
        else:
            yield from _bind_point(value, ("x", "y") if isinstance(value, dict) else (0, 1), scale)


def _bind_point(container: Any, keys: tuple[Any, Any], scale: Point) -> Iterator[_BoundPoint]:
    """Yield the point under `keys`, if both values are numbers."""

    def move_to(point: Point) -> None:
        container[keys[0]], container[keys[1]] = _to_model_frame(point, scale)

    try:
        point = float(container[keys[0]]) * scale[0], float(container[keys[1]]) * scale[1]
    except (TypeError, LookupError, ValueError):
        return
    yield point, move_to


def _bind_text_point(container: Any, key: Any, scale: Point) -> Iterator[_BoundPoint]:
    """Yield the point in `container[key]`, if that is text such as "[10, 20]"."""
    text = container[key]
    if not (match := _POINT_TEXT.fullmatch(text.strip())):
        return

    def move_to(point: Point) -> None:
        values = iter(_to_model_frame(point, scale))
        container[key] = _COORDINATE.sub(lambda _: str(next(values)), text)

    yield (float(match["x"]) * scale[0], float(match["y"]) * scale[1]), move_to


def _to_model_frame(point: Point, scale: Point) -> list[float]:
    """Only coordinates in fractions of the screen have decimals."""
    return [
        round(value / factor, 4) if factor > 100 else round(value / factor)
        for value, factor in zip(point, scale, strict=True)
    ]


def _get_action_name(node: Json, enclosing_name: str) -> str:
    """`name` is an action's name only beside its arguments. Elsewhere it may be that of the target."""
    has_arguments = not node.keys().isdisjoint(_ARGUMENT_KEYS)
    name = _get_string(node, ("action", "action_type", *("name", "tool") * has_arguments, "type"))
    return enclosing_name if not name or name.lower() in _CLICK_VARIANTS else name


def _get_string(node: Json, keys: tuple[str, ...]) -> str:
    return next((node[key] for key in keys if isinstance(node.get(key), str) and node[key].strip()), "")
