"""Anthropic's Messages API."""

from collections.abc import Iterator

import msgspec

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

_MAX_GROUNDING_TOKENS = 4_096
_STREAMED_FIELDS = {"text": ("text",), "thinking": ("thinking", "signature")}


class AnthropicMessages(ApiProtocol):
    path_suffixes = ("/messages",)
    profile_family = "claude"

    def find_screenshot(self, request: Json) -> str | None:
        blocks = [block for message in request["messages"] for block in list_blocks(message["content"])]
        # The result of a zoom is a crop, and later coordinates still refer to the whole screenshot.
        zoom_ids = {
            block["id"]
            for block in blocks
            if block["type"] == "tool_use" and "zoom" in (block["name"], block["input"].get("action"))
        }
        for block in reversed(blocks):
            is_result = block["type"] == "tool_result" and block["tool_use_id"] not in zoom_ids
            for child in reversed(list_blocks(block.get("content")) if is_result else [block]):
                if child["type"] == "image":
                    return child["source"].get("data", "")
        return None

    def find_user_text(self, request: Json) -> str:
        return find_last_user_text(request["messages"])

    def append_user_text(self, request: Json, text: str, *, allow_tools: bool) -> Json:
        messages = list(request["messages"])
        index = max(index for index, message in enumerate(messages) if message["role"] == "user")
        blocks = [*list_blocks(messages[index]["content"]), self.create_text_part(text)]
        messages[index] = messages[index] | {"content": blocks}
        tool_choice = {"tool_choice": {"type": "none"}} if request.get("tools") and not allow_tools else {}
        return request | {"messages": messages} | tool_choice

    def build_grounding_request(self, request: Json, system: str, parts: list[str | EncodedImage]) -> Json:
        content = [
            self.create_text_part(part)
            if isinstance(part, str)
            else {
                "type": "image",
                "source": {"type": "base64", "media_type": part.media_type, "data": part.data},
            }
            for part in parts
        ]
        body = {"model": request["model"], "max_tokens": _MAX_GROUNDING_TOKENS}
        return (
            body
            | {"messages": [{"role": "user", "content": content}]}
            | ({"system": system} if system else {})
        )

    def is_structured(self, request: Json) -> bool:
        return bool(request.get("output_format") or (request.get("output_config") or {}).get("format"))

    def get_parts(self, response: Json) -> list[Json]:
        return list(response["content"])

    def set_parts(self, response: Json, parts: list[Json]) -> None:
        response["content"] = parts
        if response.get("stop_reason") == "tool_use" and not any(map(self.get_call, parts)):
            response["stop_reason"] = "end_turn"

    def get_text(self, part: Json) -> str:
        return part.get("text") or part.get("thinking") or ""

    def get_call(self, part: Json) -> Payload | None:
        return Payload(part["name"], part, "input") if part["type"] == "tool_use" else None

    def apply_event(self, response: Json, event: Json) -> EventKind:
        match event["type"]:
            case "message_start":
                response.update(event["message"])
                return "keepalive"
            case "content_block_start":
                response["content"].append(event["content_block"])
            case "content_block_delta":
                block = response["content"][-1]
                for key, value in event["delta"].items():
                    if key != "type" and isinstance(value, str):
                        block[key] = block.get(key, "") + value
            case "content_block_stop":
                if arguments := response["content"][-1].pop("partial_json", None):
                    response["content"][-1]["input"] = (
                        Payload("", {"json": arguments}, "json").decode_value() or {}
                    )
                return "part_end"
            case "message_delta":
                usage = {key: value for key, value in (event.get("usage") or {}).items() if value is not None}
                response.update(event["delta"], usage=(response.get("usage") or {}) | usage)
                return "partial_call"
            case "message_stop":
                return "end"
            case "error":
                return "error"
            case _:
                return "keepalive"
        return "partial_call" if response["content"][-1]["type"] == "tool_use" else "text"

    def render_events(self, response: Json, parts: list[Json], sent: SentOutput) -> Iterator[Json]:
        for index, block in enumerate(parts, len(sent.parts)):
            fields = _STREAMED_FIELDS.get(block["type"], ())
            deltas = [{"type": f"{field}_delta", field: block.get(field, "")} for field in fields]
            start = block | dict.fromkeys(fields, "")
            if "input" in block:
                start["input"] = {}
                deltas = [
                    {"type": "input_json_delta", "partial_json": msgspec.json.encode(block["input"]).decode()}
                ]
            if sent.text and index == len(sent.parts):
                deltas = [{"type": "text_delta", "text": block["text"].removeprefix(sent.text)}]
            else:
                yield {"type": "content_block_start", "index": index, "content_block": start}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        delta = {key: value for key, value in response.items() if key.startswith("stop_")}
        yield {"type": "message_delta", "delta": delta, "usage": response.get("usage", {})}
        yield {"type": "message_stop"}
