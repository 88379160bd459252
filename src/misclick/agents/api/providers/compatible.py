"""OpenAI-compatible servers. Each has its own parameters for unfiltered sampling."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import msgspec
from PIL import Image

from misclick.agents.api.deadline import enforce_deadline
from misclick.agents.api.encoding import EncodedImage, encode_image, get_padded_size
from misclick.agents.api.errors import ApiError, translate_api_errors
from misclick.agents.api.providers import chat_completions as chat
from misclick.agents.api.service import ApiReply, Service
from misclick.agents.backend import Picture, Request, Stopped
from misclick.agents.profiles import Conversation
from misclick.agents.profiles.resize import count_patches
from misclick.agents.special_tokens import restore_special_tokens
from misclick.errors import InputError, suggest_name
from misclick.records.schema import Json
from misclick.utils.redaction import register_url_secrets


@dataclass(frozen=True)
class ServerCapabilities:
    sampling_parameters: Json = field(default_factory=dict)
    supports_n: bool = False
    supports_prefill: bool = False
    supports_template_kwargs: bool = False
    """It takes `chat_template_kwargs`."""


_UNFILTERED_SAMPLING = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
SERVERS = {
    "vllm": ServerCapabilities(_UNFILTERED_SAMPLING, True, True, True),
    "sglang": ServerCapabilities(_UNFILTERED_SAMPLING, True, True, True),
    "llamacpp": ServerCapabilities(
        {"top_k": 0, "min_p": 0.0, "repeat_penalty": 1.0}, supports_template_kwargs=True
    ),
    "transformers": ServerCapabilities(supports_template_kwargs=True),
    "ollama": ServerCapabilities(),
    "generic": ServerCapabilities(),
}
_PREFILL_PARAMETERS = {"continue_final_message": True, "add_generation_prompt": False}
_KEEP_SPECIAL_TOKENS = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
_OLLAMA_MIN_IMAGE_TOKENS = 1024
_MAX_IMAGE_MARKER_TOKENS = 12
"""The maximum number of tokens that a chat template adds around an image."""


class CompatibleService(Service):
    """Uses plain HTTP, since OpenAI's SDK would add the account's headers from the environment."""

    name = "compatible"
    key_names = ("MISCLICK_SERVER_KEY",)
    needs_key = False

    def __init__(
        self, model: str, *service_arguments: Any, base_url: str, server: str | None, is_free: bool
    ) -> None:
        try:
            address = urlsplit(base_url.strip())
            if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
                raise ValueError
        except ValueError:
            remedy = "Write it as http://127.0.0.1:8000/v1."
            raise InputError("the server's address is not a URL", remedy, field="base_url") from None
        if server is not None and server not in SERVERS:
            raise InputError(f"there is no kind of server {server!r}", suggest_name(str(server), SERVERS))
        register_url_secrets(address)
        self._url = address._replace(path=address.path.rstrip("/").removesuffix("/chat/completions") or "/v1")
        self._is_free, self._checked_sizes = is_free, set[tuple[int, int]]()
        self._size_check_locks: dict[tuple[int, int], threading.Lock] = {}
        super().__init__(model, *service_arguments)
        try:
            self.server = server or self._detect_server()
            self._capabilities = SERVERS[self.server]
            if service_arguments[-1] is None and is_free and self.server != "transformers":
                self.logprobs = self._has_raw_logprobs()
            if self.server == "ollama" and self._needs_size_check():
                # Only some versions of Ollama have this minimum, and only for some architectures.
                token_count = self._measure_image_tokens((4 * self.profile.factor,) * 2)
                if token_count and token_count >= _OLLAMA_MIN_IMAGE_TOKENS:
                    self.min_image_tokens = _OLLAMA_MIN_IMAGE_TOKENS
        except (ApiError, Stopped) as error:
            self.close()
            remedy = (
                f"Check that it runs at that address, and that {self.key_names[0]} holds any key it needs."
            )
            raise InputError(str(error), remedy, field="base_url") from None

    def create_client(self) -> object:
        import httpx2

        key = self.get_api_key()
        headers = {"content-type": "application/json", **({"authorization": f"Bearer {key}"} if key else {})}
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        url, query = self._url._replace(query="").geturl(), self._url.query
        return httpx2.Client(
            base_url=url,
            params=query,
            headers=headers,
            timeout=self.timeout,
            limits=limits,
            event_hooks={"response": [enforce_deadline]},
        )

    def describe(self) -> Json:
        return {**super().describe(), "server": self.server}

    def has_logprobs(self, requested: bool | None) -> bool:
        return bool(requested)

    def supports_n(self) -> bool:
        return self._capabilities.supports_n

    def uses_prefill(self, parameters: Json) -> bool:
        return bool(parameters.get("continue_final_message"))

    def get_max_tokens(self, request: Request) -> int:
        # Without a prefill the model writes the opening itself.
        return super().get_max_tokens(request) + (
            0 if self._capabilities.supports_prefill else len(self.profile.prompts.prefill)
        )

    def count_image_tokens(self, size: tuple[int, int]) -> int:
        return count_patches(
            get_padded_size(size, self.profile.factor, self.min_image_tokens), self.profile.factor
        )

    def build_sampling_parameters(self, request: Request) -> Json:
        parameters: Json = {"temperature": request.temperature, "top_p": request.top_p, "seed": request.seed}
        parameters.update(self._capabilities.sampling_parameters)
        template = dict(self.profile.chat_template)
        if self.server == "transformers":
            # A temperature alone does not turn sampling on.
            settings = {"do_sample": request.temperature > 0, "top_k": 0, "repetition_penalty": 1.0}
            parameters["generation_config"] = json.dumps(settings)
            template.update({"processor_kwargs": self.profile.processor} if self.profile.processor else {})
        elif self.server == "vllm" and self.profile.processor:
            parameters["mm_processor_kwargs"] = self.profile.processor
        if self.server in ("vllm", "sglang"):
            # By default the text lacks tokens such as <|box_start|>, which a later turn must repeat.
            parameters.update(_KEEP_SPECIAL_TOKENS)
        if self.server == "ollama" and False in (template.get("thinking"), template.get("enable_thinking")):
            # Ollama ignores `chat_template_kwargs`.
            parameters["reasoning_effort"] = "none"
        if template and self._capabilities.supports_template_kwargs:
            parameters["chat_template_kwargs"] = template
        if self._capabilities.supports_prefill and self.profile.build_conversation(request).prefill:
            parameters.update(_PREFILL_PARAMETERS)
        # SGLang scales its log-probabilities by the temperature.
        if self.logprobs and (self.server != "sglang" or request.temperature in (0, 1)):
            parameters.update(chat.build_logprob_parameters(request))
        return parameters

    def build_body(
        self, conversation: Conversation, image: EncodedImage, parameters: Json, max_tokens: int, cache: bool
    ) -> Json:
        messages = chat.build_messages(conversation, image, **self._get_image_options())
        if self.uses_prefill(parameters):
            messages.append({"role": "assistant", "content": conversation.prefill})
        return {"model": self.model, "messages": messages, "max_tokens": max_tokens, **parameters}

    def _get_image_options(self) -> dict[str, str]:
        """Return the `detail` option for OpenAI's profiles only: other servers reject some values."""
        return {"detail": self.profile.detail} if self.profile.resize.startswith("openai") else {}

    def send_request(self, body: Json) -> Json:
        response = self.api_client.post("chat/completions", content=msgspec.json.encode(body))
        reply: Json = json.loads(response.raise_for_status().content)
        if self.server == "llamacpp":
            self._decode_special_tokens(reply)
        return reply

    def _decode_special_tokens(self, reply: Json) -> None:
        """Fill in the special tokens that llama.cpp lists as an id with empty text."""
        import httpx2

        url = self._url._replace(path=self._url.path.removesuffix("/v1") + "/detokenize", query="").geturl()
        # A proxy may not expose this endpoint, and `parse_reply` reports a malformed reply.
        with suppress(httpx2.HTTPStatusError, LookupError, TypeError):
            for choice in reply["choices"]:
                token_entries = choice["logprobs"]["content"]
                for token_entry in (
                    token_entries[:-1] if choice["finish_reason"] != "length" else token_entries
                ):
                    if not token_entry["token"] and not token_entry["bytes"]:
                        response = self.api_client.post(url, json={"tokens": [token_entry["id"]]})
                        token_entry["token"] = response.raise_for_status().json()["content"]

    def parse_reply(self, reply: Json) -> ApiReply:
        # The name in the reply can be a path on the server.
        result = chat.parse_completion(reply)._replace(model=None)
        for answer in result.answers:
            answer.text = restore_special_tokens(answer)
        return result

    def _needs_size_check(self) -> bool:
        return self.profile.frame == "pixels" and self.profile.resize == "qwen" and self._is_free

    def validate_image_size(self, size: tuple[int, int]) -> None:
        """Raise `Stopped` if the token count shows that the server resizes the image, which shifts clicks."""
        if self._needs_size_check():
            with self._size_check_locks.setdefault(size, threading.Lock()):
                if size not in self._checked_sizes:
                    self._check_image_token_count(size)
                    self._checked_sizes.add(size)

    def _measure_image_tokens(self, size: tuple[int, int]) -> int | None:
        """Return the prompt tokens that an image of `size` adds, or None if the server reports no usage."""
        blank = Picture("blank", size, partial(Image.new, "RGB", size, "white"))
        url = encode_image(blank, self.profile, 10**9, self.min_image_tokens).url
        image_part = {"type": "image_url", "image_url": {"url": url}}
        counts = [
            (self._send_probe(*parts).get("usage") or {}).get("prompt_tokens", 0)
            for parts in ((image_part,), ())
        ]
        return int(counts[0] - counts[1]) if all(counts) else None

    def _check_image_token_count(self, size: tuple[int, int]) -> None:
        actual, expected = self._measure_image_tokens(size), self.count_image_tokens(size)
        if actual is not None and not -2 <= actual - expected <= _MAX_IMAGE_MARKER_TOKENS:
            bound = "max_pixels" if actual < expected else "min_pixels"
            raise Stopped(
                f"the server resizes a {size[0]}×{size[1]} image from {expected:,} to about {actual:,} tokens, "
                f"which would shift every click. Change its limit, or give the profile the same {bound}"
            )

    def _detect_server(self) -> str:
        with translate_api_errors():
            response = self.api_client.get("models")
            if response.status_code in (404, 405):
                return "generic"
            models = response.raise_for_status().json()["data"] or []
        for entry in models:
            if (owner := entry.get("owned_by")) in ("vllm", "sglang", "llamacpp"):
                return owner
            if owner == "library" or isinstance(entry.get("status"), dict):
                return "ollama" if owner == "library" else "transformers"
        return "generic"

    def _has_raw_logprobs(self) -> bool:
        """Return whether log-probabilities precede greedy filtering, which would censor the second token."""
        try:
            reply = self._send_probe(logprobs=True, top_logprobs=2)
        except ApiError as error:
            if error.kind in ("fatal", "unreachable"):
                raise
            return False
        with suppress(KeyError, IndexError, TypeError):
            return (
                reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"][1]["logprob"]
                > chat.CENSORED_LOGPROB
            )
        return False

    def _send_probe(self, *parts: Json, **parameters: Any) -> Json:
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Name a colour."}]}]
        with translate_api_errors():
            return self.send_request(
                {"model": self.model, "messages": messages, "max_tokens": 1, "temperature": 0, **parameters}
            )
