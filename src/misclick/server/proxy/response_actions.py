"""The pointer actions of a response, in any protocol, and how to correct or remove one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from misclick.agents.pointer_actions import INTENT_KEYS, PointerAction, find_json_actions, find_text_action
from misclick.agents.profiles import Profile
from misclick.records.schema import Json, Point
from misclick.server.proxy.protocols.base import ApiProtocol, Payload


@dataclass
class ResponseAction:
    """A pointer action, and where it is among a response's parts."""

    action: PointerAction
    part_index: int
    payload: Payload | None = None
    arguments: Any = None
    """The decoded payload, which `action` points into."""

    def move_to(self, point: Point) -> None:
        """Rewrite the action's point in its part."""
        self.action.move_to(point)
        if self.payload:
            self.payload.store_value(self.arguments)

    def has_earlier_action(self, protocol: ApiProtocol, parts: list[Json]) -> bool:
        """Return whether the client has something to execute before this action."""
        is_later_in_batch = self.action.batch is not None and self.action.batch[1] > 0
        return is_later_in_batch or any(map(protocol.get_call, parts[: self.part_index]))

    def truncate_parts(self, protocol: ApiProtocol, parts: list[Json], reason: str) -> list[Json]:
        """Return `parts` without this action and those after it, and with `reason` in their place."""
        kept_parts = parts[: self.part_index]
        if self.payload and self.action.batch:
            batch, index = self.action.batch
            del batch[index:]
            if isinstance(self.arguments, dict) and self.arguments.get("action") is batch:
                # A structured agent turn, as in browser-use, must follow its schema and have an action.
                batch += [] if batch else [{"wait": {"seconds": 1}}]
                self.arguments.update(
                    {key: reason for key in (*INTENT_KEYS, "memory") if key in self.arguments}
                )
                self.payload.store_value(self.arguments, drops_later_values=True)
                return parts[: self.part_index + 1]
            if batch:
                self.payload.store_value(self.arguments, drops_later_values=True)
                kept_parts = parts[: self.part_index + 1]
        return [*kept_parts, protocol.create_text_part(reason)]


def find_response_actions(
    protocol: ApiProtocol, parts: list[Json], size: Point, profile: Profile | None, *, reads_text: bool = True
) -> Iterator[ResponseAction]:
    """Yield the pointer actions in `parts`, with their points in the pixels of a screenshot of `size`.

    `profile` gives the syntax and frame of a model that has no computer tool. Without `reads_text`, only
    tool calls are read.
    """
    extent = profile.get_frame_size(size) if profile else size
    if protocol.coordinate_range:
        extent = (protocol.coordinate_range, protocol.coordinate_range)
    scale = size[0] / extent[0], size[1] / extent[1]

    def find_in_payloads(payloads: list[Payload], index: int) -> list[ResponseAction]:
        return [
            ResponseAction(action, index, payload, arguments)
            for payload in payloads
            for arguments in [payload.decode_value()]
            for action in find_json_actions(arguments, payload.name, scale)
        ]

    has_calls = any(map(protocol.get_call, parts))
    for index, part in enumerate(parts):
        if call := protocol.get_call(part):
            yield from find_in_payloads([call], index)
        elif reads_text:
            output = protocol.get_structured_output(part)
            actions = find_in_payloads([output], index)
            if not actions and profile and "text" in part:
                actions = [ResponseAction(action, index) for action in find_text_action(part, profile, size)]
            # JSON beside a tool call only describes it, and the profile's own syntax has precedence.
            if not has_calls and all(action.payload for action in actions):
                embedded_actions = find_in_payloads(output.list_embedded_payloads(), index)
                actions = max(actions, embedded_actions, key=len)
            yield from actions
