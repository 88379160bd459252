"""Gemini's generateContent API."""

from collections.abc import Iterator
from typing import Any

from misclick.agents.api.encoding import EncodedImage
from misclick.records.schema import Json
from misclick.server.proxy.protocols.base import (
    JSON_START_CHARACTERS,
    ApiProtocol,
    EventKind,
    Payload,
    SentOutput,
    find_last_user_text,
    list_blocks,
)


class GeminiContent(ApiProtocol):
    path_suffixes = (":generateContent", ":streamGenerateContent")
    profile_family = "gemini"
    coordinate_range = 1_000
    usage_key = "usageMetadata"
    has_named_events = False

    def find_screenshot(self, request: Json) -> str | None:
        contents = list_blocks(request["contents"])
        for part in reversed([part for content in contents for part in list_blocks(content.get("parts"))]):
            result_parts = _get_field(part, "function_response").get("parts") or []
            for child in reversed([part, *result_parts]):
                media = _get_field(child, "inline_data") or _get_field(child, "file_data")
                if str(_get_field(media, "mime_type")).startswith("image/"):
                    return media.get("data", "")
        return None

    def find_user_text(self, request: Json) -> str:
        return find_last_user_text(
            [{"role": "user"} | content for content in list_blocks(request["contents"])]
        )

    def append_user_text(self, request: Json, text: str, *, allow_tools: bool) -> Json:
        return request | {
            "contents": [*list_blocks(request["contents"]), {"role": "user", "parts": [{"text": text}]}]
        }

    def build_grounding_request(self, request: Json, system: str, parts: list[str | EncodedImage]) -> Json:
        content = [
            {"text": part}
            if isinstance(part, str)
            else {"inlineData": {"mimeType": part.media_type, "data": part.data}}
            for part in parts
        ]
        body: Json = {"contents": [{"role": "user", "parts": content}]}
        # The computer-use models accept no request without their tool.
        if tools := [
            tool
            for tool in list_blocks(request.get("tools"))
            if {"computerUse", "computer_use"} & tool.keys()
        ]:
            body["tools"] = tools
        return body | ({"systemInstruction": {"parts": [{"text": system}]}} if system else {})

    def is_structured(self, request: Json) -> bool:
        return (
            _get_field(_get_field(request, "generation_config"), "response_mime_type") == "application/json"
        )

    def get_unsupported_reason(self, request: Json) -> str | None:
        count = _get_field(_get_field(request, "generation_config"), "candidate_count") or 1
        return f"candidateCount must be 1, got {count}" if count != 1 else None

    def get_parts(self, response: Json) -> list[Json]:
        return list((response.get("candidates") or [{}])[0].get("content", {}).get("parts", ()))

    def set_parts(self, response: Json, parts: list[Json]) -> None:
        response.setdefault("candidates", [{}])[0]["content"] = {"role": "model", "parts": parts}

    def get_text(self, part: Json) -> str:
        return part.get("text", "")

    def get_call(self, part: Json) -> Payload | None:
        call = part.get("functionCall")
        return Payload(call["name"], call, "args") if call else None

    def create_text_part(self, text: str) -> Json:
        return {"text": text}

    def get_structured_output(self, part: Json) -> Payload:
        return Payload("", {} if part.get("thought") else part, "text")

    def has_safety_check(self, part: Json) -> bool:
        return "safety_decision" in (part.get("functionCall", {}).get("args") or {})

    def disable_streaming(self, target: str, request: Json) -> tuple[str, Json]:
        return target.replace(":streamGenerateContent", ":generateContent").replace(
            "alt=sse", "alt=json"
        ), request

    def apply_event(self, response: Json, event: Json) -> EventKind:
        if "error" in event:
            return "error"
        parts = self.get_parts(response) + self.get_parts(event)
        response.update(event)
        self.set_parts(response, parts)
        is_finished = response["candidates"][0].get("finishReason") or "blockReason" in event.get(
            "promptFeedback", {}
        )
        if is_finished:
            self.set_parts(response, _join_json_fragments(parts))
        return "end" if is_finished else "part_end"

    def render_events(self, response: Json, parts: list[Json], sent: SentOutput) -> Iterator[Json]:
        # A text that was joined, because it may contain JSON, starts with the fragments that were sent.
        sent_text = "".join(self.get_text(part) for part in sent.parts if not part.get("thought"))
        if parts and not JSON_START_CHARACTERS.isdisjoint(text := self.get_text(parts[-1])):
            parts = [*parts[:-1], parts[-1] | {"text": text.removeprefix(sent_text)}]
        yield response | {
            "candidates": [response["candidates"][0] | {"content": {"role": "model", "parts": parts}}]
        }


def _join_json_fragments(parts: list[Json]) -> list[Json]:
    """Return `parts` with a streamed text that may contain JSON as one part, which keeps its thought signature."""
    thoughts = [part for part in parts if part.get("thought")]
    fragments = [part for part in parts if not part.get("thought")]
    text = "".join(part.get("text", "") for part in fragments)
    if JSON_START_CHARACTERS.isdisjoint(text) or not all("text" in part for part in fragments):
        return parts
    return [*thoughts, {key: value for part in fragments for key, value in part.items()} | {"text": text}]


def _get_field(message: Json, name: str) -> Any:
    """Return a field under its snake_case or camelCase name, both of which the API accepts, or else {}."""
    first, *rest = name.split("_")
    return message.get(name) or message.get(first + "".join(map(str.title, rest))) or {}
