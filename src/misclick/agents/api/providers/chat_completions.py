"""OpenAI's chat protocol, which compatible servers share."""

import json
import math
import re

from misclick.agents.api.encoding import EncodedImage
from misclick.agents.api.service import ApiReply
from misclick.agents.api.token_counts import parse_usage
from misclick.agents.backend import Answer, Request
from misclick.agents.profiles import Conversation
from misclick.agents.profiles.syntax import count_reasoning_tokens
from misclick.records.schema import Json

CENSORED_LOGPROB = -9999.0
_SPECIAL_TOKEN = re.compile(r"(<\S*>)?")


def build_messages(conversation: Conversation, image: EncodedImage, **image_options: str) -> list[Json]:
    image_part = {"type": "image_url", "image_url": {"url": image.json_url, **image_options}}
    return [
        {
            "role": role,
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else image_part for part in parts
            ]
            if role == "user"
            else parts[0],
        }
        for role, parts in conversation.turns
    ]


def build_logprob_parameters(request: Request, max_top_logprobs: int = 20) -> Json:
    if request.question == "p_true":
        return {"logprobs": True, "top_logprobs": max_top_logprobs}
    return {"logprobs": True} if request.question == "click" else {}


def parse_completion(reply: Json) -> ApiReply:
    counts = reply.get("usage") or {}
    details = counts.get("prompt_tokens_details") or {}
    usage = parse_usage(
        input_count=counts.get("prompt_tokens"),
        output_count=counts.get("completion_tokens"),
        cache_read=details.get("cached_tokens"),
        cache_write=details.get("cache_write_tokens"),
        input_includes_cache=True,
    )
    return ApiReply([_parse_choice(choice) for choice in reply["choices"]], usage, reply.get("model"))


def _parse_choice(choice: Json) -> Answer:
    message, reason = choice["message"], choice.get("finish_reason")
    text = message.get("content") or ""
    if message.get("refusal") or reason == "content_filter":
        return Answer(text=message.get("refusal") or text, finish="refused", error=reason)
    if reason in ("error", "abort"):
        return Answer(text=text, finish="failed", error=f"the server ended the answer with {reason!r}")
    tool_calls = message.get("tool_calls") or []
    text = "\n".join(filter(None, [text, *map(_format_tool_call, tool_calls)]))
    token_entries = _select_answer_tokens(
        (choice.get("logprobs") or {}).get("content") or [], text, reason == "length"
    )
    if tool_calls:
        # The tokens have the model's own whitespace. If they differ otherwise, they are incomplete.
        generated_text = "".join(entry["token"] for entry in token_entries)
        if "".join(generated_text.split()) == "".join(text.split()):
            text = generated_text
        else:
            token_entries = []
    answer = Answer(text=text, finish="length" if reason == "length" else "stop")
    if token_entries and all(
        entry["logprob"] is not None and entry["logprob"] > CENSORED_LOGPROB for entry in token_entries
    ):
        answer.tokens = [entry["token"] for entry in token_entries]
        answer.logprobs = [min(0.0, entry["logprob"]) for entry in token_entries]
        answer.p_yes = _compute_p_yes(token_entries)
    return answer


def _format_tool_call(tool_call: Json) -> str:
    """Restore the text that a server such as Ollama parsed out of `content` into `tool_calls`."""
    function = tool_call["function"]
    name = json.dumps(function["name"])
    return f'<tool_call>\n{{"name": {name}, "arguments": {function["arguments"]}}}\n</tool_call>'


def _select_answer_tokens(token_entries: list[Json], text: str, is_truncated: bool) -> list[Json]:
    """Drop the reasoning tokens, and the end token, which some servers list."""
    last_token = token_entries[-1]["token"] if token_entries else ""
    is_end_token = (
        not is_truncated
        and _SPECIAL_TOKEN.fullmatch(last_token)
        and not (last_token and text.endswith(last_token))
    )
    token_entries = token_entries[:-1] if is_end_token else token_entries
    tokens = [entry["token"] for entry in token_entries]
    return token_entries[count_reasoning_tokens(tokens, "".join(tokens)) :]


def _compute_p_yes(token_entries: list[Json]) -> float | None:
    """Return P(yes) / (P(yes) + P(no)) at the first word, summed over the spellings in `top_logprobs`."""
    first_word = next((entry for entry in token_entries if any(map(str.isalpha, entry["token"]))), {})
    mass = {"yes": 0.0, "no": 0.0}
    for option in first_word.get("top_logprobs") or ():
        if (word := option["token"].strip().lower()) in mass and option["logprob"] is not None:
            mass[word] += math.exp(min(0.0, option["logprob"]))
    return mass["yes"] / total if (total := sum(mass.values())) else None
