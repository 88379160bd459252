"""A backend that gathers the guard's evidence from the agent's own model, with the agent's credentials."""

import asyncio
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import httpx2

from misclick.agents.api.encoding import encode_image
from misclick.agents.backend import Answer, Request
from misclick.agents.profiles import Profile
from misclick.records.schema import Json
from misclick.server.proxy.response_actions import find_response_actions
from misclick.server.proxy.upstream import ModelClient
from misclick.utils.redaction import redact_secrets

_MAX_IMAGE_BYTES = 5 * 2**20


class EvidenceContext(NamedTuple):
    """The client request on whose behalf the guard is asking."""

    client: ModelClient
    request: Json
    profile: Profile
    loop: asyncio.AbstractEventLoop


EVIDENCE_CONTEXT: ContextVar[EvidenceContext] = ContextVar("evidence_context")


class UpstreamBackend:
    """Asks the model of the request in `EVIDENCE_CONTEXT` where it would click."""

    interface: Literal["open", "api"] = "api"
    deterministic = False
    concurrency = 64
    observes = frozenset({"click", "size", "paraphrases", "perturbations", "zooms"})
    profile = Profile(name="proxy", frame="pixels")

    def describe(self) -> dict[str, Any]:
        return {"kind": "proxy", "model": "proxy"}

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        context = EVIDENCE_CONTEXT.get()
        calls = [
            asyncio.run_coroutine_threadsafe(
                context.client.request_completion(_build_request(context, request)), context.loop
            )
            for request in requests
        ]
        for index, (request, call) in enumerate(zip(requests, calls, strict=True)):
            try:
                yield index, self._parse_response(context, call.result(), request.picture.size)
            except httpx2.HTTPError as error:
                yield index, Answer(finish="failed", error=redact_secrets(f"{type(error).__name__}: {error}"))

    def _parse_response(self, context: EvidenceContext, response: Json, size: tuple[int, int]) -> Answer:
        protocol = context.client.protocol
        parts = protocol.get_parts(response)
        actions = find_response_actions(protocol, parts, size, protocol.get_text_profile({}, context.profile))
        if action := next(actions, None):
            point = action.action.point
        else:
            parsed = context.profile.parse_answer(protocol.get_text(parts[-1]) if parts else "", size)
            if parsed.click is None:
                return Answer(text=self.profile.abstentions[0] if parsed.status == "abstained" else "")
            point = parsed.click
        return Answer(text=self.profile.format(point, size), point=point)


def _build_request(context: EvidenceContext, request: Request) -> Json:
    *system_turns, user_turn = context.profile.build_conversation(request).turns
    system = "".join(str(part) for turn in system_turns for part in turn.parts)
    parts = [
        part if isinstance(part, str) else encode_image(part, context.profile, _MAX_IMAGE_BYTES)
        for part in user_turn.parts
    ]
    return context.client.protocol.build_grounding_request(context.request, system, parts)
