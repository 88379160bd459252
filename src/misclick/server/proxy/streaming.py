"""Server-sent events: text is forwarded as it arrives, and everything from a pointer action on is held."""

import re
from collections.abc import AsyncIterator
from copy import deepcopy
from typing import Any

import msgspec

from misclick.records.schema import Json
from misclick.server.proxy.protocols.base import JSON_START_CHARACTERS, ApiProtocol, EventKind, SentOutput
from misclick.server.proxy.protocols.chat_completions import STREAM_END, ChatCompletions
from misclick.server.proxy.turn import GuardedTurn

_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")
_DATA_LINE = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)


class IncompleteStreamError(ValueError):
    """The upstream closed a stream before its last event."""


async def split_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield each server-sent event, with its terminator."""
    remainder = b""
    async for chunk in chunks:
        *events, remainder = _EVENT_END.split(remainder + chunk)
        for event in events:
            yield event
    if remainder.strip():
        yield remainder


def apply_raw_event(protocol: ApiProtocol, response: Json, event: bytes) -> EventKind:
    """Add an encoded event to `response`, and return its kind."""
    data = b"\n".join(_DATA_LINE.findall(event))
    if data == b"[DONE]":
        return "end"
    return (
        protocol.apply_event(response, msgspec.json.decode(data, type=dict[str, Any]))
        if data
        else "keepalive"
    )


async def guard_stream(turn: GuardedTurn, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield the events for the client.

    Raises:
        IncompleteStreamError: The stream ended early. What was held is not delivered.
    """
    protocol, is_chat = turn.protocol, isinstance(turn.protocol, ChatCompletions)
    response: Json = {}
    held_events: list[bytes] = []
    sent = SentOutput([], 0, "")
    is_blocked = protocol.is_structured(turn.request)
    async for event in split_events(chunks):
        kind = apply_raw_event(protocol, response, event)
        if kind == "error":
            yield event
            return
        if kind == "keepalive":
            sent = sent._replace(event_count=sent.event_count + event.count(b"data:"))
            yield event
            continue
        held_events.append(event)
        if kind == "end":
            break
        if turn.has_image and not (is_blocked or is_chat):
            text = _get_open_text(protocol, response, sent)
            # An empty part is held, so that `sent.text` is empty only if no text part is open.
            if kind == "text" and text is not None and not text.strip():
                continue
            is_blocked = not JSON_START_CHARACTERS.isdisjoint(text or "")
        if kind == "part_end" and not is_blocked:
            new_parts = protocol.get_parts(response)[len(sent.parts) :]
            calls = [part for part in new_parts if protocol.get_call(part)]
            is_blocked = any(turn.find_actions(calls))
            sent = sent if is_blocked else sent._replace(parts=sent.parts + deepcopy(new_parts))
        if kind != "partial_call" and not is_blocked:
            text = _get_open_text(protocol, response, sent) or ""
            sent = sent._replace(event_count=sent.event_count + len(held_events), text=text)
            yield b"".join(held_events)
            held_events.clear()
    else:
        if not (is_chat and response and response["choices"][0].get("finish_reason")):
            raise IncompleteStreamError("the stream ended before its last event")
    delivered = await turn.guard_response(response)
    if delivered is None:
        yield b"".join(held_events)
        return
    parts = _remove_sent_parts(protocol.get_parts(delivered), sent.parts)
    if sent.text and not is_chat:
        parts = _continue_open_part(protocol, protocol.get_parts(response)[len(sent.parts)], sent.text, parts)
    yield b"".join(map(protocol.encode_event, protocol.render_events(delivered, parts, sent)))
    if is_chat:
        yield STREAM_END


def _get_open_text(protocol: ApiProtocol, response: Json, sent: SentOutput) -> str | None:
    """Return the text of the parts that are not fully delivered, or None if none of them is answer text."""
    texts = [
        protocol.get_text(part)
        for part in protocol.get_parts(response)[len(sent.parts) :]
        if part.get("type", "text") in ("text", "message") and not part.get("thought")
    ]
    return "".join(texts) if texts else None


def _continue_open_part(
    protocol: ApiProtocol, open_part: Json, sent_text: str, parts: list[Json]
) -> list[Json]:
    """Return `parts`, preceded by `open_part` cut to `sent_text` unless the first of them continues it."""
    is_same_part = parts and all(parts[0].get(key) == open_part.get(key) for key in ("type", "id"))
    if is_same_part and protocol.get_text(parts[0]).startswith(sent_text):
        return parts
    output = protocol.get_structured_output(truncated_part := deepcopy(open_part))
    output.container[output.key] = sent_text
    return [truncated_part, *parts]


def _remove_sent_parts(parts: list[Json], sent_parts: list[Json]) -> list[Json]:
    """Each sent part removes one match only, since a turn can repeat a call that has no id."""
    remaining_parts = list(parts)
    for sent in sent_parts:
        for index, part in enumerate(remaining_parts):
            if part == sent or part.get("id", False) == sent.get("id", True):
                del remaining_parts[index]
                break
    return remaining_parts
