"""The Gemini API."""

import io
import json
import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import msgspec

from misclick.agents.api.deadline import enforce_deadline
from misclick.agents.api.encoding import EncodedImage
from misclick.agents.api.errors import ApiError, classify_error_response
from misclick.agents.api.service import ApiReply, BatchResult
from misclick.agents.api.token_counts import parse_usage
from misclick.agents.api.vendor_service import VendorService
from misclick.agents.backend import Answer, Request
from misclick.agents.profiles import Conversation
from misclick.agents.profiles.resize import count_patches
from misclick.records.schema import Json

_TERMINAL_STATES = ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")
_HTTP_STATUS_BY_GRPC_CODE = {3: 400, 5: 404, 8: 429}
"""Errors in a batch carry gRPC's codes."""


class GoogleService(VendorService):
    name = "google"
    key_names = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    reasoning_parameters = frozenset({"thinkingConfig"})
    _http_client: Any = None

    def create_client(self) -> object:
        import httpx2
        from google import genai

        self._http_client = httpx2.Client(
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            follow_redirects=True,
            event_hooks={
                "response": [_reject_cross_origin_redirect, enforce_deadline, _break_reference_cycle]
            },
        )
        options = genai.types.HttpOptions(timeout=round(1000 * self.timeout), httpx_client=self._http_client)
        return genai.Client(api_key=self.get_api_key(), vertexai=False, http_options=options)

    def close(self) -> None:
        super().close()
        # The SDK does not close a client that it was given.
        if self._http_client:
            self._http_client.close()

    def count_image_tokens(self, size: tuple[int, int]) -> int:
        if not self.capabilities.tile_tokens:
            return 1120
        base_tokens, tile_tokens = self.capabilities.tile_tokens
        tile_side = max(1, math.floor(min(size) / 1.5))
        return base_tokens + tile_tokens * count_patches(size, tile_side)

    def get_max_reasoning_tokens(self) -> int:
        # The profile's `max_tokens` already covers the default level.
        is_default = self.reasoning == self.capabilities.default_reasoning
        return 0 if is_default else super().get_max_reasoning_tokens()

    def build_sampling_parameters(self, request: Request) -> Json:
        thinking: Json
        if isinstance(self.reasoning, int):
            thinking = {"thinkingBudget": self.reasoning}
        elif self.reasoning == "none":
            thinking = {"thinkingBudget": 0}
        else:
            thinking = {"thinkingLevel": self.reasoning.upper()}
        parameters = {"seed": request.seed, "thinkingConfig": thinking}
        if not self.accepts_temperature():
            return parameters
        top_p = {"topP": request.top_p} if request.top_p < 1 else {}
        return {"temperature": request.temperature, **top_p, **parameters}

    def build_body(
        self, conversation: Conversation, image: EncodedImage, parameters: Json, max_tokens: int, cache: bool
    ) -> Json:
        image_part = {"inlineData": {"mimeType": image.media_type, "data": image.data}}
        body: Json = {"contents": [], "generationConfig": {"maxOutputTokens": max_tokens, **parameters}}
        for role, parts in conversation.turns:
            turn = {"parts": [{"text": part} if isinstance(part, str) else image_part for part in parts]}
            if role == "system":
                body["systemInstruction"] = turn
            else:
                body["contents"].append({"role": "user" if role == "user" else "model", **turn})
        return body

    def send_request(self, body: Json) -> Json:
        # As typed contents, the image would be decoded and encoded again in every call.
        config = {
            "http_options": {"extra_body": body},
            "should_return_http_response": True,
            "automatic_function_calling": {"disable": True},
        }
        response = self.api_client.models.generate_content(model=self.model, contents="-", config=config)
        return json.loads(response.sdk_http_response.body)

    def parse_reply(self, reply: Json) -> ApiReply:
        if block_reason := reply.get("promptFeedback", {}).get("blockReason"):
            answer = Answer(finish="refused", error=block_reason)
        else:
            candidate = reply["candidates"][0]
            parts = candidate.get("content", {}).get("parts", ())
            answer = Answer(text="".join(part.get("text", "") for part in parts if not part.get("thought")))
            if (reason := candidate.get("finishReason", "STOP")) == "MAX_TOKENS":
                answer.finish = "length"
            elif reason != "STOP":
                answer.finish, answer.error = "refused", reason
        counts = reply.get("usageMetadata") or {}
        usage = parse_usage(
            input_count=counts.get("promptTokenCount"),
            # Gemini omits a count of 0.
            output_count=counts.get("candidatesTokenCount", 0),
            cache_read=counts.get("cachedContentTokenCount"),
            reasoning_count=counts.get("thoughtsTokenCount"),
            input_includes_cache=True,
        )
        return ApiReply([answer], usage, reply.get("modelVersion"))

    def submit_batch(self, label: str, bodies: Sequence[tuple[str, Json]]) -> str:
        lines = msgspec.json.Encoder().encode_lines([{"key": key, "request": body} for key, body in bodies])
        file = self.api_client.files.upload(
            file=io.BytesIO(lines), config={"name": label, "mime_type": "jsonl"}
        )
        return self.api_client.batches.create(
            model=self.model, src=file.name, config={"display_name": label}
        ).name

    def find_batches(self, label: str, count: int, since: float) -> list[str]:
        batches = self.api_client.batches.list(config={"page_size": 100})
        recent = takewhile(lambda batch: batch.create_time.timestamp() >= since, batches)
        return [batch.name for batch in recent if batch.display_name == label]

    def fetch_batch(self, batch: str) -> BatchResult | None:
        job = self.api_client.batches.get(name=batch)
        if not job.state.name.endswith(_TERMINAL_STATES):
            return None
        data = (
            self.api_client.files.download(file=job.dest.file_name)
            if job.dest and job.dest.file_name
            else b""
        )
        reason = f"{job.state.name} {job.error.message if job.error else ''}"
        return BatchResult(
            {line["key"]: _parse_batch_result(line) for line in map(json.loads, data.splitlines())}, reason
        )

    def delete_batch_files(self, label: str) -> None:
        self.api_client.files.delete(name=f"files/{label}")


def _parse_batch_result(line: Json) -> Json | ApiError:
    if "response" in line:
        return line["response"]
    error = line.get("error") or line.get("status") or {}
    code = error.get("code", 500)
    return classify_error_response(
        code if code >= 400 else _HTTP_STATUS_BY_GRPC_CODE.get(code, 500), json.dumps({"error": error})
    )


def _reject_cross_origin_redirect(response: Any) -> None:
    """Raise on a redirect to another origin: the SDK would forward the API key header."""
    if response.has_redirect_location:
        source_url, target_url = response.url, response.url.join(response.headers["location"])
        if (source_url.scheme, source_url.netloc) != (target_url.scheme, target_url.netloc):
            raise ApiError("fatal", f"the API redirected to {target_url.host}, which must not get the key")


def _break_reference_cycle(response: Any) -> None:
    """Replace the response's stream: their cycle would retain each image until a garbage collection."""
    import httpx2

    response.stream = httpx2.ByteStream(response.read())
