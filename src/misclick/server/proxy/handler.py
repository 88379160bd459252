"""Forwards each request upstream, and passes the responses of the model APIs through the guard."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

import httpx2
import msgspec
from fastapi import Request, Response
from starlette.responses import StreamingResponse

from misclick.agents.profiles import Profile
from misclick.guard.guard import Guard
from misclick.records.schema import Json
from misclick.server.hosting import build_json_response, read_body
from misclick.server.proxy.protocols.anthropic import AnthropicMessages
from misclick.server.proxy.protocols.base import ApiProtocol
from misclick.server.proxy.protocols.chat_completions import ChatCompletions
from misclick.server.proxy.protocols.gemini import GeminiContent
from misclick.server.proxy.protocols.openai_responses import OpenAIResponses
from misclick.server.proxy.streaming import apply_raw_event, guard_stream, split_events
from misclick.server.proxy.turn import GuardedTurn
from misclick.server.proxy.upstream import Headers, ModelClient, Upstream, filter_headers

MAX_BODY_BYTES = 256 * 2**20
_MAX_SHADOW_TASKS = 256
_MALFORMED_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading JSON of an unexpected shape raises."""

logger = logging.getLogger(__name__)


class ProxyHandler:
    """Forwards each request, and guards the responses of the model APIs."""

    def __init__(
        self, guard: Guard, upstream: Upstream, profile: Profile | None, max_retries: int, token: str | None
    ) -> None:
        self._guard, self._upstream, self._profile, self._max_retries = guard, upstream, profile, max_retries
        self._own_header = (b"authorization", f"Bearer {token}".encode()) if token else None
        self._protocols: list[ApiProtocol] = [
            AnthropicMessages(),
            OpenAIResponses(),
            GeminiContent(),
            ChatCompletions(),
        ]
        self._shadow_tasks: set[asyncio.Task[None]] = set()

    async def handle_request(self, request: Request) -> Response:
        """Return the upstream's response, guarded if it may contain a pointer action."""
        body = await read_body(request, MAX_BODY_BYTES)
        query = request.scope["query_string"]
        target = (request.scope["raw_path"] + (b"?" + query if query else b"")).decode("latin-1")
        headers = [header for header in filter_headers(request.headers.raw) if header != self._own_header]
        path = request.scope["path"].rstrip("/")
        protocol = next((one for one in self._protocols if path.endswith(one.path_suffixes)), None)
        try:
            if protocol is None or request.method != "POST" or "/threads/" in path:
                reply = await self._upstream.send_request(request.method, target, headers, body)
                return _UpstreamResponse(reply, reply.aiter_raw(), is_decoded=False)
            return await self._handle_completion(protocol, target, headers, body)
        except httpx2.HTTPError as error:
            status = 504 if isinstance(error, httpx2.TimeoutException) else 502
            return build_json_response(_build_error(f"the upstream failed ({type(error).__name__})"), status)

    async def close(self) -> None:
        """Finish the background work, and close the guard and the connections."""
        await asyncio.gather(*self._shadow_tasks, return_exceptions=True)
        await asyncio.to_thread(self._guard.close)
        await self._upstream.close()

    async def _handle_completion(
        self, protocol: ApiProtocol, target: str, headers: Headers, body: bytes
    ) -> Response:
        headers = [*filter_headers(headers, b"accept-encoding"), (b"accept-encoding", b"identity")]
        client = ModelClient(self._upstream, protocol, target, headers)
        if self._guard.shadow:
            reply = await self._upstream.send_request("POST", target, headers, body)
            return _UpstreamResponse(reply, self._observe_reply(client, body, reply))
        try:
            original = msgspec.json.decode(body, type=dict[str, Any])
            request = protocol.prepare_request(original)
            reason = (
                protocol.get_unsupported_reason(request)
                if protocol.find_screenshot(request) is not None
                else None
            )
        except _MALFORMED_ERRORS as error:
            reason = f"the body is not a valid uncompressed request of this API ({type(error).__name__})"
        if reason:
            return build_json_response(_build_error(reason), 400)
        turn = GuardedTurn(self._guard, client, request, self._profile, self._max_retries)
        turn.start_decoding()
        body = body if request is original else msgspec.json.encode(request)
        reply = await self._upstream.send_request("POST", target, headers, body)
        if not reply.is_success:
            return _UpstreamResponse(reply, reply.aiter_bytes())
        if _is_event_stream(reply):
            return _UpstreamResponse(
                reply, _report_stream_errors(protocol, guard_stream(turn, reply.aiter_bytes()))
            )
        try:
            content = await reply.aread()
            if delivered := await turn.guard_response(msgspec.json.decode(content, type=dict[str, Any])):
                content = msgspec.json.encode(delivered)
        except _MALFORMED_ERRORS as error:
            logger.debug("The upstream's response could not be read.", exc_info=True)
            return build_json_response(
                _build_error(f"the upstream's response is malformed ({type(error).__name__})"), 502
            )
        finally:
            await reply.aclose()
        response = Response(content, reply.status_code)
        response.raw_headers += filter_headers(reply.headers.raw, b"content-encoding")
        return response

    async def _observe_reply(
        self, client: ModelClient, body: bytes, reply: httpx2.Response
    ) -> AsyncIterator[bytes]:
        """Yield the reply unchanged, then pass its actions to the guard in the background."""
        chunks = []
        try:
            async for chunk in reply.aiter_bytes():
                chunks.append(chunk)
                yield chunk
        finally:
            # A client may disconnect as soon as it has read the last event.
            if len(self._shadow_tasks) >= _MAX_SHADOW_TASKS:
                logger.warning(
                    "A response was not observed: %d are waiting for the model.", _MAX_SHADOW_TASKS
                )
            elif reply.is_success:
                task = asyncio.create_task(self._observe_turn(client, body, chunks, _is_event_stream(reply)))
                self._shadow_tasks.add(task)
                task.add_done_callback(self._shadow_tasks.discard)

    async def _observe_turn(
        self, client: ModelClient, body: bytes, chunks: list[bytes], is_stream: bool
    ) -> None:
        async def replay_chunks() -> AsyncIterator[bytes]:
            for chunk in chunks:
                yield chunk

        try:
            response: Json = {} if is_stream else msgspec.json.decode(b"".join(chunks))
            if is_stream:
                async for event in split_events(replay_chunks()):
                    apply_raw_event(client.protocol, response, event)
            await GuardedTurn(
                self._guard, client, msgspec.json.decode(body), self._profile, 0
            ).observe_response(response)
        except _MALFORMED_ERRORS as error:
            logger.warning("A response was not observed, because it is malformed (%s).", type(error).__name__)


class _UpstreamResponse(StreamingResponse):
    """Streams `content` with the upstream's status and headers, and always releases its connection."""

    def __init__(
        self, reply: httpx2.Response, content: AsyncIterator[bytes], *, is_decoded: bool = True
    ) -> None:
        super().__init__(content, reply.status_code)
        self._reply = reply
        self.raw_headers = filter_headers(reply.headers.raw, *[b"content-encoding"] * is_decoded)

    async def __call__(self, *arguments: Any) -> None:
        try:
            await super().__call__(*arguments)
        finally:
            await self._reply.aclose()


async def _report_stream_errors(protocol: ApiProtocol, events: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    try:
        async for event in events:
            yield event
    except (httpx2.HTTPError, *_MALFORMED_ERRORS) as error:
        logger.debug("The upstream's stream could not be read.", exc_info=True)
        yield protocol.encode_event(_build_error(f"the upstream's stream failed ({type(error).__name__})"))


def _is_event_stream(reply: httpx2.Response) -> bool:
    return reply.headers.get("content-type", "").startswith("text/event-stream")


def _build_error(message: str) -> Json:
    """Return an error body that each vendor's SDK reads."""
    return {"type": "error", "error": {"type": "api_error", "message": f"misclick proxy: {message}"}}
