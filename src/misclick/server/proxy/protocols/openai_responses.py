"""OpenAI's Responses API, whose server may store the conversation."""

import secrets
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache

from misclick.agents.api.encoding import EncodedImage
from misclick.records.schema import Json
from misclick.server.proxy.protocols.base import (
    ApiProtocol,
    EventKind,
    Payload,
    SentOutput,
    find_last_user_text,
    list_blocks,
)

_OWN_MESSAGE_PREFIX = "msg_misclick_"
_MAX_CONTINUATION_BYTES = 32 * 2**20
_MAX_REMEMBERED_IDS = 10_000
_CALL_TYPES = ("computer_call", "function_call")


class _Continuation(NamedTuple):
    """How to continue from a response that the client received in another form than the server stored."""

    previous_response_id: str | None
    input_items: bytes


class OpenAIResponses(ApiProtocol):
    path_suffixes = ("/responses",)
    profile_family = "gpt"

    def __init__(self) -> None:
        self._continuations: LRUCache[str, _Continuation] = LRUCache(
            _MAX_CONTINUATION_BYTES, lambda continuation: len(continuation.input_items) + 1_000
        )
        self._orphaned_reasoning_ids: LRUCache[str, None] = LRUCache(_MAX_REMEMBERED_IDS)

    def find_screenshot(self, request: Json) -> str | None:
        for item in reversed(_list_input_items(request)):
            content = item.get("output", item.get("content"))
            for block in reversed([content] if isinstance(content, dict) else list_blocks(content)):
                if block.get("type") in ("input_image", "computer_screenshot"):
                    return block.get("image_url") or ""
        return None

    def find_user_text(self, request: Json) -> str:
        return find_last_user_text(_list_input_items(request))

    def append_user_text(self, request: Json, text: str, *, allow_tools: bool) -> Json:
        items = [
            *_list_input_items(request),
            {"role": "user", "content": [{"type": "input_text", "text": text}]},
        ]
        return request | {"input": items} | ({} if allow_tools else {"tool_choice": "none", "store": False})

    def build_grounding_request(self, request: Json, system: str, parts: list[str | EncodedImage]) -> Json:
        content = [
            {"type": "input_text", "text": part}
            if isinstance(part, str)
            else {"type": "input_image", "image_url": part.url}
            for part in parts
        ]
        body = {"model": request["model"], "store": False, "input": [{"role": "user", "content": content}]}
        width, height = next(part.sent["size"] for part in parts if not isinstance(part, str))
        # computer-use-preview accepts no request without its tool.
        for tool in request.get("tools") or ():
            if tool["type"] == "computer_use_preview":
                body |= {
                    "tools": [tool | {"display_width": width, "display_height": height}],
                    "truncation": "auto",
                }
        return body | ({"instructions": system} if system else {})

    def is_structured(self, request: Json) -> bool:
        return ((request.get("text") or {}).get("format") or {}).get("type", "text") != "text"

    def get_unsupported_reason(self, request: Json) -> str | None:
        for name in ("background", "conversation"):
            if request.get(name):
                return f"`{name}` is not supported. Use previous_response_id, or send the whole input"
        return None

    def get_parts(self, response: Json) -> list[Json]:
        return list(response["output"])

    def set_parts(self, response: Json, parts: list[Json]) -> None:
        # The server rejects a reasoning item that is sent back without the item that followed it.
        while len(parts) > 1 and _is_own_message(parts[-1]) and parts[-2]["type"] == "reasoning":
            parts = [*parts[:-2], parts[-1]]
        response["output"] = parts

    def get_text(self, part: Json) -> str:
        return " ".join(block.get("text", "") for block in part.get("summary") or part.get("content") or ())

    def get_call(self, part: Json) -> Payload | None:
        if part["type"] == "computer_call":
            return Payload("", part, "actions" if part.get("actions") else "action")
        return Payload(part["name"], part, "arguments") if part["type"] == "function_call" else None

    def get_structured_output(self, part: Json) -> Payload:
        content = part.get("content") if part["type"] == "message" else None
        return Payload("", (content or [{}])[0], "text")

    def create_text_part(self, text: str) -> Json:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        identifier = _OWN_MESSAGE_PREFIX + secrets.token_hex(12)
        return {
            "type": "message",
            "id": identifier,
            "role": "assistant",
            "status": "completed",
            "content": content,
        }

    def has_safety_check(self, part: Json) -> bool:
        return bool(part.get("pending_safety_checks"))

    def prepare_request(self, request: Json) -> Json:
        original_items = items = _list_input_items(request)
        previous_id = request.get("previous_response_id")
        if previous_id and previous_id in self._continuations:
            previous_id, earlier_items = self._continuations[previous_id]
            items = msgspec.json.decode(earlier_items) + items
        items = [
            {"role": "assistant", "content": self.get_text(item)} if _is_own_message(item) else item
            for item in items
            if item.get("id") not in self._orphaned_reasoning_ids
        ]
        if items == original_items and previous_id == request.get("previous_response_id"):
            return request
        return request | {"input": items, "previous_response_id": previous_id}

    def record_delivery(self, request: Json, attempts: list[Json], delivered: Json) -> None:
        delivered_ids = {item.get("id") for item in delivered["output"]}
        for attempt in attempts:
            for item, following in pairwise(attempt["output"]):
                if item["type"] == "reasoning" and following.get("id") not in delivered_ids:
                    self._orphaned_reasoning_ids[item["id"]] = None
        if request.get("stream") and len(attempts) > 1:
            # The stream has announced the first attempt's id, which now stands for the last attempt.
            delivered["id"] = attempts[0]["id"]
            self._continuations[delivered["id"]] = _Continuation(attempts[-1]["id"], b"[]")
        if any(item.get("id") not in delivered_ids for item in attempts[-1]["output"]):
            # The stored response has a call that will get no output, so the next turn branches before it.
            items = msgspec.json.encode(_list_input_items(request) + delivered["output"])
            if len(items) < _MAX_CONTINUATION_BYTES // 2:
                self._continuations[delivered["id"]] = _Continuation(
                    request.get("previous_response_id"), items
                )

    def apply_event(self, response: Json, event: Json) -> EventKind:
        match event["type"]:
            case "response.created":
                response.update(event["response"], output=[])
                return "keepalive"
            case "response.output_item.added":
                response["output"].append(event["item"])
            case "response.output_text.delta":
                item = response["output"][event["output_index"]]
                item["content"] = [{"type": "output_text", "text": self.get_text(item) + event["delta"]}]
            case "response.output_item.done":
                response["output"][event["output_index"]] = event["item"]
                return "part_end"
            case "response.completed" | "response.incomplete":
                response.update(event["response"])
                return "end"
            case "error" | "response.failed":
                return "error"
        if "output_index" not in event:
            return "keepalive"
        return "partial_call" if response["output"][event["output_index"]]["type"] in _CALL_TYPES else "text"

    def render_events(self, response: Json, parts: list[Json], sent: SentOutput) -> Iterator[Json]:
        events = [
            event | {"output_index": index}
            for index, item in enumerate(parts, len(sent.parts))
            for event in _render_item(item, sent.text if index == len(sent.parts) else "")
        ]
        status = "incomplete" if response.get("status") == "incomplete" else "completed"
        events.append({"type": f"response.{status}", "response": response})
        return (event | {"sequence_number": number} for number, event in enumerate(events, sent.event_count))


def _render_item(item: Json, sent_text: str) -> Iterator[Json]:
    """Yield the events of `item`. With `sent_text`, the item and its first block have been opened."""
    empty_fields: dict[str, Any] = {"message": {"content": []}, "function_call": {"arguments": ""}}
    if not sent_text:
        yield {"type": "response.output_item.added", "item": item | empty_fields.get(item["type"], {})}
    if item["type"] == "function_call":
        yield {
            "type": "response.function_call_arguments.delta",
            "item_id": item.get("id"),
            "delta": item["arguments"],
        }
        arguments = {"item_id": item.get("id"), "name": item["name"], "arguments": item["arguments"]}
        yield {"type": "response.function_call_arguments.done", **arguments}
    for index, block in enumerate(item["content"] if item["type"] == "message" else ()):
        location = {"item_id": item["id"], "content_index": index}
        if index or not sent_text:
            yield {"type": "response.content_part.added", "part": block | {"text": ""}, **location}
        if "text" in block:
            delta = block["text"].removeprefix("" if index else sent_text)
            yield {"type": "response.output_text.delta", "delta": delta, "logprobs": [], **location}
            yield {"type": "response.output_text.done", "text": block["text"], "logprobs": [], **location}
        yield {"type": "response.content_part.done", "part": block, **location}
    yield {"type": "response.output_item.done", "item": item}


def _list_input_items(request: Json) -> list[Json]:
    items = request.get("input") or []
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


def _is_own_message(item: Json) -> bool:
    return str(item.get("id")).startswith(_OWN_MESSAGE_PREFIX)
