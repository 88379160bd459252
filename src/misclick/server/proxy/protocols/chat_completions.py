"""OpenAI's Chat Completions API, in which a model acts by tool calls, by JSON, or in its profile's syntax."""

from collections.abc import Iterator
from contextlib import suppress

from misclick.agents.api.encoding import EncodedImage
from misclick.agents.profiles import Profile, find_model_profile
from misclick.errors import InputError
from misclick.records.schema import Json
from misclick.server.proxy.protocols.base import (
    ApiProtocol,
    EventKind,
    Payload,
    SentOutput,
    find_last_user_text,
    list_blocks,
)

_ACTION_CHARACTERS = frozenset("0123456789{[(<`")
"""Streamed text is held from the first of these, since an action may begin there."""
_RENDERED_FIELDS = ("role", "content", "tool_calls", "function_call")
_LEGACY_CALL = "function_call"
"""The field of the deprecated `functions` interface, and the type of the part that stands for it."""
STREAM_END = b"data: [DONE]\n\n"


class ChatCompletions(ApiProtocol):
    path_suffixes = ("/chat/completions",)
    profile_family = "gpt"
    has_named_events = False

    def find_screenshot(self, request: Json) -> str | None:
        for message in reversed(request["messages"]):
            for block in reversed(list_blocks(message.get("content"))):
                if block["type"] == "image_url":
                    url = block["image_url"]
                    return url if isinstance(url, str) else url["url"]
        return None

    def find_user_text(self, request: Json) -> str:
        return find_last_user_text(request["messages"])

    def append_user_text(self, request: Json, text: str, *, allow_tools: bool) -> Json:
        messages = list(request["messages"])
        # Some chat templates require alternating roles.
        blocks = list_blocks(messages.pop()["content"]) if messages[-1]["role"] == "user" else []
        messages.append({"role": "user", "content": [*blocks, self.create_text_part(text)]})
        choices = {
            choice_key: "none"
            for key, choice_key in (("tools", "tool_choice"), ("functions", _LEGACY_CALL))
            if request.get(key) and not allow_tools
        }
        return request | {"messages": messages} | choices

    def build_grounding_request(self, request: Json, system: str, parts: list[str | EncodedImage]) -> Json:
        content = [
            self.create_text_part(part)
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": part.url}}
            for part in parts
        ]
        messages = [{"role": "system", "content": system}] if system else []
        return {"model": request["model"], "messages": [*messages, {"role": "user", "content": content}]}

    def is_structured(self, request: Json) -> bool:
        return (request.get("response_format") or {}).get("type", "text") != "text"

    def get_text_profile(self, request: Json, profile: Profile | None) -> Profile | None:
        with suppress(InputError):
            return profile or find_model_profile(str(request.get("model")))
        return None

    def get_unsupported_reason(self, request: Json) -> str | None:
        return f"n must be 1, got {request['n']}" if (request.get("n") or 1) != 1 else None

    def get_parts(self, response: Json) -> list[Json]:
        message = response["choices"][0]["message"]
        text_parts = [self.create_text_part(message["content"])] if message.get("content") else []
        legacy_calls = [
            {"type": _LEGACY_CALL, "function": call} for call in [message.get(_LEGACY_CALL)] if call
        ]
        return [*text_parts, *legacy_calls, *(message.get("tool_calls") or ())]

    def set_parts(self, response: Json, parts: list[Json]) -> None:
        choice = response["choices"][0]
        choice["message"]["content"] = "\n".join(filter(None, map(self.get_text, parts))) or None
        calls = [part for part in parts if self.get_call(part)]
        fields = {
            "tool_calls": [call for call in calls if call.get("type") != _LEGACY_CALL],
            _LEGACY_CALL: next(
                (call["function"] for call in calls if call.get("type") == _LEGACY_CALL), None
            ),
        }
        for key, value in fields.items():
            if value:
                choice["message"][key] = value
            elif choice["message"].pop(key, None) and not calls:
                choice["finish_reason"] = "stop"

    def get_text(self, part: Json) -> str:
        return part.get("text", "")

    def get_call(self, part: Json) -> Payload | None:
        return (
            Payload(part["function"]["name"], part["function"], "arguments") if "function" in part else None
        )

    def apply_event(self, response: Json, event: Json) -> EventKind:
        if "error" in event:
            return "error"
        response.update(
            {key: value for key, value in event.items() if key != "choices" and value is not None}
        )
        choice = response.setdefault(
            "choices", [{"index": 0, "message": {"role": "assistant", "content": ""}}]
        )[0]
        message = choice["message"]
        for update in event.get("choices") or ():
            choice["finish_reason"] = update.get("finish_reason") or choice.get("finish_reason")
            delta = update.get("delta") or {}
            message["content"] += delta.get("content") or ""
            for fragment in delta.get("tool_calls") or ():
                _add_call_fragment(message.setdefault("tool_calls", []), fragment)
            if fragment := delta.get(_LEGACY_CALL):
                _extend_function(message.setdefault(_LEGACY_CALL, {}), fragment)
        is_held = choice.get("finish_reason") or "tool_calls" in message or _LEGACY_CALL in message
        has_action = "Action" in message["content"] or not _ACTION_CHARACTERS.isdisjoint(message["content"])
        if not (is_held or has_action):
            return "text"
        # A held event may be rendered again, and its other fields can hold reasoning and signatures.
        for update in event.get("choices") or ():
            for key, value in (update.get("delta") or {}).items():
                if value and key not in _RENDERED_FIELDS:
                    is_fragment = key in message and isinstance(value, str | list)
                    message[key] = message[key] + value if is_fragment else value
        return "partial_call"

    def render_events(self, response: Json, parts: list[Json], sent: SentOutput) -> Iterator[Json]:
        choice = response["choices"][0]
        text = choice["message"].get("content") or ""
        delta: Json = {"role": "assistant"} if not sent.event_count else {}
        delta |= {
            key: value for key, value in choice["message"].items() if value and key not in _RENDERED_FIELDS
        }
        delta["content"] = text.removeprefix(sent.text) if text.startswith(sent.text) else f"\n{text}"
        if calls := choice["message"].get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        if legacy_call := choice["message"].get(_LEGACY_CALL):
            delta[_LEGACY_CALL] = legacy_call
        chunk = response | {"object": "chat.completion.chunk"}
        yield chunk | {
            "choices": [{"index": 0, "delta": delta, "finish_reason": choice.get("finish_reason")}]
        }


def _add_call_fragment(calls: list[Json], fragment: Json) -> None:
    """Compatible servers may omit `index`, start it at 1, or give every call the same one."""
    index, call_id = fragment.get("index"), fragment.get("id")
    starts_call = call_id and (fragment.get("function") or {}).get("name")
    matches = [
        call
        for call in calls
        if call.get("index") == index and (not starts_call or call.get("id") == call_id)
    ]
    if not matches:
        calls.append(fragment | {"function": {}})
    call = (matches or calls)[-1]
    call.update({key: value for key, value in fragment.items() if value and key != "function"})
    _extend_function(call["function"], fragment.get("function") or {})


def _extend_function(function: Json, fragment: Json) -> None:
    for key in ("name", "arguments"):
        function[key] = function.get(key, "") + (fragment.get(key) or "")
