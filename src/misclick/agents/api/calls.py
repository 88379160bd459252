"""Group requests into API calls, build their bodies, and extract answers from the replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import Struct, field

from misclick.agents.api.encoding import AttachmentCache, ImageAttachment
from misclick.agents.api.errors import ApiError
from misclick.agents.api.service import Service
from misclick.agents.backend import Answer, Request, Usage
from misclick.agents.profiles import Profile
from misclick.records.schema import Json

_MAX_CHOICES = 8
_TURN_OVERHEAD_TOKENS = 8
_CHARACTERS_PER_TOKEN = 3.5


@dataclass(frozen=True)
class ApiCall:
    """One API call. It answers several requests if they are samples that differ only in their seed."""

    indices: tuple[int, ...]
    request: Request
    attachment: ImageAttachment
    cache: bool = False
    writes_cache: bool = False
    """Whether it writes the prompt cache that the picture's other calls read."""


class RequestMetadata(Struct):
    """The data needed to parse a call's reply. It is stored in `batches.json`."""

    parameters: Json
    image: Json
    prefill: str
    max_tokens: int = field(name="cap")
    asks_p_true: bool
    is_sampled: bool = False
    """A greedy answer was requested, but temperature 0 was not sent."""


def plan_api_calls(
    requests: Sequence[Request], service: Service, attachments: AttachmentCache
) -> list[ApiCall]:
    """Return the API calls that answer `requests`, grouped by picture."""
    groups: dict[object, list[int]] = {}
    supports_n = service.supports_n() and "n" not in service.omitted_parameters
    for index, request in enumerate(requests):
        groups.setdefault(
            replace(request, seed=0) if supports_n and request.temperature else index, []
        ).append(index)
    calls_by_picture: dict[str, list[ApiCall]] = {}
    for group in groups.values():
        for start in range(0, len(group), _MAX_CHOICES):
            first = requests[group[start]]
            api_call = ApiCall(
                tuple(group[start : start + _MAX_CHOICES]), first, attachments.get_or_create(first.picture)
            )
            calls_by_picture.setdefault(first.picture.key, []).append(api_call)
    return [
        api_call
        for api_calls in calls_by_picture.values()
        for api_call in _apply_prompt_caching(api_calls, service)
    ]


def _apply_prompt_caching(api_calls: list[ApiCall], service: Service) -> list[ApiCall]:
    """Enable prompt caching for one picture's calls, unless it is used once: a cache write costs extra."""
    attachment, profile = api_calls[0].attachment, service.profile
    tokens = service.count_image_tokens(profile.seen_size(api_calls[0].request.picture.size))
    is_cacheable = profile.image_first and service.min_cache_tokens and tokens >= service.min_cache_tokens
    if not is_cacheable or not (attachment.is_cached or len(api_calls) > 1):
        return api_calls
    is_new, attachment.is_cached = not attachment.is_cached, True
    return [
        replace(api_call, cache=True, writes_cache=is_new and api_call is api_calls[0])
        for api_call in api_calls
    ]


def build_request_body(api_call: ApiCall, service: Service) -> tuple[Json, RequestMetadata]:
    request, image = api_call.request, api_call.attachment.get_encoded_image()
    conversation = service.profile.build_conversation(request)
    parameters, max_tokens = (
        service.build_parameters(request, len(api_call.indices)),
        service.get_max_tokens(request),
    )
    prefill = conversation.prefill if service.uses_prefill(parameters) else ""
    is_sampled = request.temperature == 0 and parameters.get("temperature") != 0
    metadata = RequestMetadata(
        parameters, image.sent, prefill, max_tokens, request.question == "p_true", is_sampled
    )
    return service.build_body(conversation, image, parameters, max_tokens, api_call.cache), metadata


def extract_answers(
    reply: Json, metadata: RequestMetadata, service: Service
) -> tuple[list[Answer], Usage | None]:
    """Return a reply's answers, from 1 to the requested `n`, and its usage.

    Raises:
       ApiError: The reply is malformed.
    """
    try:
        answers, usage, model = service.parse_reply(reply)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ApiError("malformed", f"the reply is malformed ({type(error).__name__}: {error})") from None
    if not answers:
        raise ApiError("malformed", "the reply holds no answer")
    sent_parameters = {
        **metadata.image,
        **metadata.parameters,
        "max_tokens": metadata.max_tokens,
        **({"model": model} if model else {}),
    }
    sent_parameters.pop("prompt_cache_key", None)
    if metadata.is_sampled:
        sent_parameters["greedy"] = False
    for answer in answers:
        if not answer.text.startswith(metadata.prefill):
            answer.text = metadata.prefill + answer.text
        if not metadata.asks_p_true:
            answer.p_yes = None
        answer.sent = dict(sent_parameters)
    return answers[: metadata.parameters.get("n", 1)], usage


def compute_max_usage(api_call: ApiCall, service: Service) -> Usage:
    """Return an upper bound on the call's tokens, counting one token per byte of text."""
    texts = _get_prompt_texts(api_call.request, service.profile)
    image_tokens = service.count_image_tokens(service.profile.seen_size(api_call.request.picture.size))
    text_tokens = sum(len(text.encode(errors="replace")) + _TURN_OVERHEAD_TOKENS for text in texts)
    return Usage(
        input=image_tokens + text_tokens,
        output=service.get_max_tokens(api_call.request) * len(api_call.indices),
    )


def estimate_usage(api_call: ApiCall, service: Service) -> Usage:
    """Estimate the call's tokens, assuming that every cache read hits."""
    request, profile = api_call.request, service.profile
    image_tokens = service.count_image_tokens(profile.seen_size(request.picture.size))
    text_tokens = sum(
        round(len(text) / _CHARACTERS_PER_TOKEN) + 4 for text in _get_prompt_texts(request, profile)
    )
    answer_tokens = {"click": len(profile.answer) * 2 // 3, "click_with_confidence": len(profile.answer)}
    output = (answer_tokens.get(request.question, 3) + service.estimated_reasoning_tokens) * len(
        api_call.indices
    )
    image_token_kind = "cache_write" if api_call.writes_cache else "cache_read" if api_call.cache else "input"
    counts = {"input": 0, image_token_kind: image_tokens}
    counts["input"] += text_tokens
    return Usage(**counts, output=output)


def _get_prompt_texts(request: Request, profile: Profile) -> list[str]:
    conversation = profile.build_conversation(request)
    parts = [part for turn in conversation.turns for part in turn.parts]
    return [part for part in (*parts, conversation.prefill) if part and isinstance(part, str)]
