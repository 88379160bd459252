"""What differs between model APIs: where screenshots, tool calls and usage are, and how they stream."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from misclick.agents.api.encoding import EncodedImage
from misclick.agents.profiles import Profile
from misclick.agents.profiles.syntax import strip_reasoning
from misclick.records.schema import Json

EventKind = Literal["keepalive", "text", "partial_call", "part_end", "end", "error"]
"""How a stream treats an event. Text is forwarded at once, and a part is inspected when it ends."""
JSON_START_CHARACTERS = frozenset("{[`")
"""JSON, or a code block of it, may begin at one of these."""
_CODE_FENCE = re.compile(r"```(?:json)?\s*(?P<json>[{\[].*?)```", re.DOTALL)
_OBJECT_START = re.compile(r'(?:\[\s*)?\{\s*"')


class Payload(NamedTuple):
    """The arguments of a tool call, or a structured output: `container[key]`, as an object or as JSON text."""

    name: str
    container: Json
    key: str
    embedded_index: int | None = None
    """Selects one of the JSON values within prose. The default is the whole text, or its first code block."""

    def decode_value(self) -> Any:
        """Return the value, decoded if it is JSON text, or None if that is invalid."""
        value = self.container.get(self.key)
        if not isinstance(value, str):
            return value
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value[self._locate_value(value)])
        return None

    def store_value(self, value: Any, *, drops_later_values: bool = False) -> None:
        """Write a value from `decode_value` back, in the form that it had.

        With `drops_later_values`, the text ends before any further JSON value.
        """
        if isinstance(text := self.container[self.key], str):
            span = self._locate_value(text)
            suffix = text[span.stop :]
            if drops_later_values and (later_value := _OBJECT_START.search(suffix)):
                suffix = suffix[: later_value.start()]
            self.container[self.key] = text[: span.start] + msgspec.json.encode(value).decode() + suffix

    def list_embedded_payloads(self) -> list["Payload"]:
        """Return a payload for each JSON object, or list of objects, in the text outside any reasoning."""
        text = self.container.get(self.key)
        spans = _find_embedded_json(text) if isinstance(text, str) else ()
        return [self._replace(embedded_index=index) for index in range(len(spans))]

    def _locate_value(self, text: str) -> slice:
        if self.embedded_index is not None:
            return _find_embedded_json(text)[self.embedded_index]
        match = None if text.lstrip().startswith(("{", "[")) else _CODE_FENCE.search(text)
        if match is None:
            return slice(0, len(text))
        return slice(match.start("json"), match.start("json") + len(match["json"].rstrip()))


@lru_cache(maxsize=1)
def _find_embedded_json(text: str) -> tuple[slice, ...]:
    """Return the span of each JSON value. Each value's payload looks up its span, so the result is cached."""
    # `int` rejects a long run of digits, and only the spans are needed.
    answer, decoder, spans = strip_reasoning(text), json.JSONDecoder(parse_int=str), []
    position = text.rindex(answer)
    end = position + len(answer)
    while match := _OBJECT_START.search(text, position, end):
        try:
            position = decoder.raw_decode(text, match.start())[1]
        except json.JSONDecodeError as error:
            position = max(error.pos, match.start() + 1)
        else:
            spans.append(slice(match.start(), position))
    return tuple(spans)


class ApiProtocol(ABC):
    """A model API. A response is a list of parts: text, reasoning and tool calls. Instances serve all requests."""

    path_suffixes: ClassVar[tuple[str, ...]]
    profile_family: ClassVar[str]
    """The profile with which the model is asked for evidence."""
    coordinate_range: ClassVar[int | None] = None
    """The extent of its tools' coordinates, or None for the screenshot's pixels."""
    usage_key: ClassVar[str] = "usage"
    has_named_events: ClassVar[bool] = True

    @abstractmethod
    def find_screenshot(self, request: Json) -> str | None:
        """Return the latest screenshot as base64 or a data URL, "" for a reference to one, or None."""

    @abstractmethod
    def find_user_text(self, request: Json) -> str:
        """Return the latest text that the user sent."""

    @abstractmethod
    def append_user_text(self, request: Json, text: str, *, allow_tools: bool) -> Json:
        """Return a copy of `request` that ends with `text` from the user."""

    @abstractmethod
    def build_grounding_request(self, request: Json, system: str, parts: list[str | EncodedImage]) -> Json:
        """Return a single-turn request to the same model."""

    @abstractmethod
    def is_structured(self, request: Json) -> bool:
        """Return whether the response's text will be JSON, which may contain actions."""

    @abstractmethod
    def get_parts(self, response: Json) -> list[Json]:
        """Return the response's parts. Changes to them take effect through `set_parts`."""

    @abstractmethod
    def set_parts(self, response: Json, parts: list[Json]) -> None:
        """Replace the response's parts, and keep its stop reason consistent with them."""

    @abstractmethod
    def get_text(self, part: Json) -> str:
        """Return the text or the readable reasoning of a part."""

    @abstractmethod
    def get_call(self, part: Json) -> Payload | None:
        """Return the arguments of a part that is a tool call for the client."""

    @abstractmethod
    def apply_event(self, response: Json, event: Json) -> EventKind:
        """Add a streamed event to the response that is being assembled."""

    @abstractmethod
    def render_events(self, response: Json, parts: list[Json], sent: "SentOutput") -> Iterator[Json]:
        """Yield the events that deliver `parts` and end the stream.

        If `sent.text` is not empty, the first of `parts` is open, and its text starts with `sent.text`.
        """

    def create_text_part(self, text: str) -> Json:
        """Return a part that holds `text`."""
        return {"type": "text", "text": text}

    def get_structured_output(self, part: Json) -> Payload:
        """Return where a part's answer text is. The payload of any other part has no value."""
        return Payload("", part, "text")

    def get_text_profile(self, request: Json, profile: Profile | None) -> Profile | None:
        """Return the profile in whose syntax and frame the model acts, if it has no computer tool."""
        return None

    def get_unsupported_reason(self, request: Json) -> str | None:
        """Return why the clicks in the response to `request` could not be withheld, or None."""
        return None

    def has_safety_check(self, part: Json) -> bool:
        """Return whether the vendor asks the user to confirm this call."""
        return False

    def prepare_request(self, request: Json) -> Json:
        """Return `request`, or a copy that is valid upstream despite earlier withheld actions."""
        return request

    def record_delivery(self, request: Json, attempts: list[Json], delivered: Json) -> None:  # noqa: B027
        """Remember what `prepare_request` needs about a turn that differs from the model's first attempt."""

    def disable_streaming(self, target: str, request: Json) -> tuple[str, Json]:
        """Return the path with its query, and the body, of the same request without streaming."""
        return target, {
            key: value for key, value in request.items() if key not in ("stream", "stream_options")
        }

    def encode_event(self, event: Json) -> bytes:
        """Return `event` as a server-sent event."""
        name = f"event: {event['type']}\n".encode() if self.has_named_events else b""
        return name + b"data: " + msgspec.json.encode(event) + b"\n\n"


class SentOutput(NamedTuple):
    """What a stream has delivered so far."""

    parts: list[Json]
    event_count: int
    text: str
    """Text of a part that has not ended yet."""


def list_blocks(content: Any) -> list[Json]:
    """Return a message's content as a list of blocks. APIs accept a string or an object for one block."""
    if isinstance(content, dict):
        return [content]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def find_last_user_text(messages: list[Json]) -> str:
    """Return the text of the last user message that has any."""
    for message in reversed(messages):
        blocks = (
            list_blocks(message.get("content", message.get("parts"))) if message.get("role") == "user" else []
        )
        if text := " ".join(block.get("text") or "" for block in blocks).strip():
            return text
    return ""
