"""The OpenAI API, through chat completions, since only they support `n` and `seed`."""

import json
import math
from collections.abc import Sequence
from itertools import takewhile

import msgspec

from misclick.agents.api.deadline import enforce_deadline
from misclick.agents.api.encoding import EncodedImage
from misclick.agents.api.errors import ApiError, classify_error_response
from misclick.agents.api.providers import chat_completions as chat
from misclick.agents.api.service import ApiReply, BatchResult
from misclick.agents.api.vendor_service import MAX_REASONING_TOKENS, VendorService
from misclick.agents.backend import Request
from misclick.agents.profiles import Conversation
from misclick.agents.profiles.resize import count_patches
from misclick.records.schema import Json

_ENDPOINT = "/v1/chat/completions"
_UPLOAD_EXPIRY = {"anchor": "created_at", "seconds": 3 * 86_400}


class OpenAIService(VendorService):
    name = "openai"
    key_names = ("OPENAI_API_KEY",)
    min_cache_tokens = 1024
    reasoning_parameters = frozenset({"reasoning_effort"})

    def create_client(self) -> object:
        import openai

        http_client = openai.DefaultHttpxClient(event_hooks={"response": [enforce_deadline]})
        return openai.OpenAI(
            api_key=self.get_api_key(), timeout=self.timeout, max_retries=0, http_client=http_client
        )

    def has_logprobs(self, requested: bool | None) -> bool:
        uses_reasoning = self.extra.get("reasoning_effort", self.reasoning) != "none"
        return not uses_reasoning and (self.capabilities.logprobs if requested is None else requested)

    def supports_n(self) -> bool:
        return True

    def get_max_reasoning_tokens(self) -> int:
        # A model that gets no `reasoning_effort`, or an unlisted one, may reason.
        effort = (
            None
            if "reasoning_effort" in self.omitted_parameters
            else self.extra.get("reasoning_effort", self.reasoning)
        )
        return MAX_REASONING_TOKENS.get(str(effort), MAX_REASONING_TOKENS["medium"])

    def count_image_tokens(self, size: tuple[int, int]) -> int:
        if self.capabilities.tile_tokens:
            base_tokens, tile_tokens = self.capabilities.tile_tokens
            return base_tokens + tile_tokens * count_patches(size, 512)
        return math.ceil(self.capabilities.patch_tokens * count_patches(size, 32))

    def build_sampling_parameters(self, request: Request) -> Json:
        parameters: Json = {"seed": request.seed, "prompt_cache_key": request.picture.key[:32]}
        if self.capabilities.reasoning_levels:
            parameters["reasoning_effort"] = self.reasoning
        if not self.accepts_temperature():
            return parameters
        # Even an explicit 1 can be rejected.
        top_p = {"top_p": request.top_p} if request.top_p < 1 else {}
        logprobs = (
            chat.build_logprob_parameters(request, self.capabilities.max_top_logprobs)
            if self.logprobs
            else {}
        )
        return {**parameters, "temperature": request.temperature, **top_p, **logprobs}

    def build_body(
        self, conversation: Conversation, image: EncodedImage, parameters: Json, max_tokens: int, cache: bool
    ) -> Json:
        messages = chat.build_messages(conversation, image, detail=self.profile.detail)
        return {
            "model": self.model,
            "messages": messages,
            "max_completion_tokens": max_tokens,
            "store": False,
            **parameters,
        }

    def send_request(self, body: Json) -> Json:
        # The typed method validates and encodes the body slowly; `post` accepts encoded bytes.
        return json.loads(
            self.api_client.post("/chat/completions", content=msgspec.json.encode(body), cast_to=bytes)
        )

    def parse_reply(self, reply: Json) -> ApiReply:
        return chat.parse_completion(reply)

    def submit_batch(self, label: str, bodies: Sequence[tuple[str, Json]]) -> str:
        lines = [{"custom_id": key, "method": "POST", "url": _ENDPOINT, "body": body} for key, body in bodies]
        upload = f"{label}.jsonl", msgspec.json.Encoder().encode_lines(lines)
        file = self.api_client.files.create(file=upload, purpose="batch", expires_after=_UPLOAD_EXPIRY)
        return self.api_client.batches.create(
            input_file_id=file.id, endpoint=_ENDPOINT, completion_window="24h", metadata={"label": label}
        ).id

    def find_batches(self, label: str, count: int, since: float) -> list[str]:
        recent = takewhile(lambda batch: batch.created_at >= since, self.api_client.batches.list(limit=100))
        return [batch.id for batch in recent if (batch.metadata or {}).get("label") == label]

    def fetch_batch(self, batch: str) -> BatchResult | None:
        state = self.api_client.batches.retrieve(batch)
        if state.status not in ("completed", "failed", "expired", "cancelled"):
            return None
        files = filter(None, (state.output_file_id, state.error_file_id))
        lines = [
            json.loads(line)
            for file in files
            for line in self.api_client.files.content(file).content.splitlines()
        ]
        errors = (state.errors and state.errors.data) or []
        return BatchResult(
            {line["custom_id"]: _parse_batch_result(line) for line in lines},
            " ".join([state.status, *(error.message or "" for error in errors)]),
            exceeded_queue_limit=any(error.code == "token_limit_exceeded" for error in errors),
        )


def _parse_batch_result(line: Json) -> Json | ApiError:
    if not (response := line.get("response")):
        return classify_error_response(500, json.dumps(line))
    status, body = response["status_code"], response["body"]
    return body if status == 200 else classify_error_response(status, json.dumps(body))
