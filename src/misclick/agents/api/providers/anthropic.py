"""The Anthropic Messages API."""

import json
from collections.abc import Sequence
from itertools import takewhile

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

API_VERSION = "2023-06-01"
"""The SDK's own, later version rejects every temperature, and without one there is no greedy answer."""
_TRUNCATION_REASONS = ("max_tokens", "model_context_window_exceeded")
_HTTP_STATUS_BY_ERROR_TYPE = {"invalid_request_error": 400, "billing_error": 402, "not_found_error": 404}


class AnthropicService(VendorService):
    name = "anthropic"
    key_names = ("ANTHROPIC_API_KEY",)
    max_image_bytes = 10_000_000
    min_cache_tokens = 1024
    reasoning_parameters = frozenset({"thinking", "output_config"})

    def create_client(self) -> object:
        import anthropic

        version = {"anthropic-version": API_VERSION}
        return anthropic.Anthropic(
            api_key=self.get_api_key(),
            timeout=self.timeout,
            max_retries=0,
            default_headers=version,
            http_client=anthropic.DefaultHttpxClient(event_hooks={"response": [enforce_deadline]}),
        )

    def describe(self) -> Json:
        return {**super().describe(), "api_version": API_VERSION}

    def count_image_tokens(self, size: tuple[int, int]) -> int:
        return count_patches(size, 28)

    def build_sampling_parameters(self, request: Request) -> Json:
        parameters = self._build_thinking_parameters()
        if not self.accepts_temperature():
            return parameters
        # Only one of the two may be sent, and 1 is the default temperature.
        if request.temperature == 1 and request.top_p < 1:
            return {**parameters, "top_p": request.top_p}
        return {**parameters, "temperature": request.temperature}

    def _build_thinking_parameters(self) -> Json:
        if isinstance(self.reasoning, int):
            return {"thinking": {"type": "enabled", "budget_tokens": self.reasoning}}
        if self.reasoning != "none":
            return {"thinking": {"type": "adaptive"}, "output_config": {"effort": self.reasoning}}
        return {} if self.capabilities.default_reasoning == "none" else {"thinking": {"type": "disabled"}}

    def build_body(
        self, conversation: Conversation, image: EncodedImage, parameters: Json, max_tokens: int, cache: bool
    ) -> Json:
        image_block = {
            "type": "image",
            "source": {"type": "base64", "media_type": image.media_type, "data": image.data},
            # A silent resize would shift every click.
            "transformations": {"oversized_image": "error"},
            **({"cache_control": {"type": "ephemeral"}} if cache else {}),
        }
        body: Json = {"model": self.model, "max_tokens": max_tokens, "messages": [], **parameters}
        for role, parts in conversation.turns:
            if role == "system":
                body["system"] = parts[0]
            else:
                blocks = [
                    {"type": "text", "text": part} if isinstance(part, str) else image_block for part in parts
                ]
                body["messages"].append({"role": role, "content": blocks})
        return body

    def send_request(self, body: Json) -> Json:
        # `messages.create` has no temperature argument.
        return json.loads(
            self.api_client.post("/v1/messages", content=msgspec.json.encode(body), cast_to=bytes)
        )

    def parse_reply(self, reply: Json) -> ApiReply:
        answer = Answer(text="".join(block["text"] for block in reply["content"] if block["type"] == "text"))
        if reply["stop_reason"] == "refusal":
            answer.finish, answer.error = "refused", (reply.get("stop_details") or {}).get("category")
        elif reply["stop_reason"] in _TRUNCATION_REASONS:
            answer.finish = "length"
        counts = reply.get("usage") or {}
        usage = parse_usage(
            input_count=counts.get("input_tokens"),
            output_count=counts.get("output_tokens"),
            cache_read=counts.get("cache_read_input_tokens"),
            cache_write=counts.get("cache_creation_input_tokens"),
            input_includes_cache=False,
        )
        return ApiReply([answer], usage, reply.get("model"))

    def submit_batch(self, label: str, bodies: Sequence[tuple[str, Json]]) -> str:
        requests = [{"custom_id": key, "params": body} for key, body in bodies]
        return self.api_client.messages.batches.create(requests=requests).id

    def find_batches(self, label: str, count: int, since: float) -> list[str]:
        # Batches have no label here. The request ids in the results tell whether one is ours.
        batches = self.api_client.messages.batches.list(limit=100)
        recent = takewhile(lambda batch: batch.created_at.timestamp() >= since, batches)
        return [batch.id for batch in recent if sum(batch.request_counts.to_dict().values()) == count]

    def fetch_batch(self, batch: str) -> BatchResult | None:
        batches = self.api_client.messages.batches
        if batches.retrieve(batch).processing_status != "ended":
            return None
        # The SDK's warning about an unexpected value quotes it, and an error's body may hold the key.
        results = {line.custom_id: line.result.to_dict(warnings=False) for line in batches.results(batch)}
        return BatchResult(
            {request_id: _parse_batch_result(result) for request_id, result in results.items()}, "ended"
        )


def _parse_batch_result(result: Json) -> Json | ApiError:
    if result["type"] == "succeeded":
        return result["message"]
    if result["type"] == "errored":
        body = result["error"]
        return classify_error_response(
            _HTTP_STATUS_BY_ERROR_TYPE.get(body["error"]["type"], 500), json.dumps(body)
        )
    return ApiError("transient", f"the request was {result['type']} in its batch")
