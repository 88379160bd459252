"""The interface that each API provider implements. Retries, limits and cost accounting are shared."""

import logging
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from misclick.agents.api.encoding import EncodedImage
from misclick.agents.api.errors import ApiError
from misclick.agents.backend import Answer, Request, Stopped, Usage
from misclick.agents.profiles import Conversation, Profile
from misclick.records.schema import Json

logger = logging.getLogger(__name__)
_UNSUPPORTED = re.compile(
    r"unsupported|not supported|not enabled|deprecated|unexpected|unknown|unrecognized|not permitted", re.I
)
_CONFIDENCE_TOKENS = 32


class ApiReply(NamedTuple):
    answers: list[Answer]
    usage: Usage | None
    model: str | None
    """The version that answered."""


class Service(ABC):
    name: ClassVar[str]
    key_names: ClassVar[tuple[str, ...]]
    """The environment variables that may hold its key."""
    needs_key = True
    max_image_bytes = 19_000_000
    min_image_tokens = 0
    """The server would enlarge an image of fewer tokens, so such an image is padded."""
    min_cache_tokens: int | None = None
    """The minimum tokens of an image that the server caches. Its calls then wait for the first one."""
    estimated_reasoning_tokens = 0
    """The assumed reasoning tokens per answer, for cost estimates."""

    def __init__(
        self, model: str, profile: Profile, timeout: float, extra: Json, logprobs: bool | None
    ) -> None:
        self.model, self.profile, self.timeout, self.extra = model, profile, timeout, extra
        self.logprobs = self.has_logprobs(logprobs)
        self.omitted_parameters = frozenset(name for name, value in extra.items() if value is None)
        """The parameters that are omitted from requests."""
        self._client: Any = None
        self._warned_temperatures: set[float] = set()
        self._lock = threading.Lock()

    @abstractmethod
    def create_client(self) -> Any:
        """Create an HTTP or SDK client, with its own retries disabled."""

    @abstractmethod
    def build_sampling_parameters(self, request: Request) -> Json:
        """Return the request's sampling parameters. A model may reject any of them."""

    @abstractmethod
    def build_body(
        self, conversation: Conversation, image: EncodedImage, parameters: Json, max_tokens: int, cache: bool
    ) -> Json:
        """Return the JSON request body, for a live call or a batch."""

    @abstractmethod
    def send_request(self, body: Json) -> Json: ...

    @abstractmethod
    def parse_reply(self, reply: Json) -> ApiReply: ...

    @abstractmethod
    def count_image_tokens(self, size: tuple[int, int]) -> int: ...

    def has_logprobs(self, requested: bool | None) -> bool:
        return False

    def supports_n(self) -> bool:
        return False

    def uses_prefill(self, parameters: Json) -> bool:
        return False

    def get_max_tokens(self, request: Request) -> int:
        """Return the output token limit of one answer."""
        return self.profile.max_tokens + _CONFIDENCE_TOKENS * (request.question == "click_with_confidence")

    def validate_image_size(self, size: tuple[int, int]) -> None:  # noqa: B027
        """Raise `Stopped` if the server would resize an image of this size."""

    def describe(self) -> Json:
        return {"kind": self.name, "model": self.model, "extra": self.extra}

    def build_parameters(self, request: Request, count: int) -> Json:
        all_parameters = {
            **self.build_sampling_parameters(request),
            **({"n": count} if count > 1 else {}),
            **self.extra,
        }
        parameters = {
            name: value for name, value in all_parameters.items() if name not in self.omitted_parameters
        }
        if parameters.get("temperature", 1) != request.temperature:
            self._warn_about_temperature(request.temperature)
        return parameters

    def _warn_about_temperature(self, temperature: float) -> None:
        """Log, once per value, that a requested temperature is not sent."""
        with self._lock:
            if temperature in self._warned_temperatures:
                return
            self._warned_temperatures.add(temperature)
        consequence = "its greedy clicks are samples" if temperature == 0 else "it samples at another one"
        message = "%s does not get temperature %g with these settings, so %s."
        logger.warning(message, self.model, temperature, consequence)

    def drop_unsupported_parameters(self, error: ApiError, sent_names: Iterable[str]) -> bool:
        """Omit from later calls the parameters that `error` rejects, except those in `extra`. Return if any."""
        if error.kind != "rejected" or not _UNSUPPORTED.search(message := str(error)):
            return False
        default_names = set(sent_names) - set(self.extra)
        rejected_names = {
            name for name in default_names if re.search(rf"(?<![\w\\]){re.escape(name)}\b", message)
        }
        if "logprobs" in rejected_names:
            rejected_names.add("top_logprobs")
        with self._lock:
            new_names, self.omitted_parameters = (
                rejected_names - self.omitted_parameters,
                self.omitted_parameters | rejected_names,
            )
        if new_names:
            warning = "%s does not support %s, which is left out from now on. The run records what was sent."
            logger.warning(warning, self.model, " or ".join(sorted(new_names)))
        return bool(rejected_names)

    @property
    def api_client(self) -> Any:
        with self._lock:
            if self._client is None:
                self._client = self.create_client()
            return self._client

    def get_api_key(self) -> str:
        key = next(filter(None, (os.environ.get(name, "").strip() for name in self.key_names)), "")
        if not re.fullmatch(r"[!-~]+" if self.needs_key else r"[!-~]*", key):
            raise Stopped(f"there is no usable key. Set {self.key_names[0]} in the environment")
        return key

    def discard_client(self) -> None:
        """Drop the client without closing it. A forked process must not use its parent's connections."""
        self._client, self._lock = None, threading.Lock()

    def close(self) -> None:
        with self._lock:
            if self._client is not None:
                self._client.close()
            self._client = None


class BatchResult(NamedTuple):
    results: dict[str, Json | ApiError]
    """By request id."""
    reason: str
    """Why any request has no result."""
    exceeded_queue_limit: bool = False
    """The batch did not run, because the account would have had too many enqueued tokens."""


class BatchService(Service):
    """A service with a batch API."""

    @abstractmethod
    def submit_batch(self, label: str, bodies: Sequence[tuple[str, Json]]) -> str:
        """Submit (request id, body) pairs as a batch, and return the batch's id."""

    @abstractmethod
    def find_batches(self, label: str, count: int, since: float) -> list[str]:
        """Return the ids of the batches that may match a submission whose response was lost."""

    @abstractmethod
    def fetch_batch(self, batch: str) -> BatchResult | None:
        """Return the batch's result, or None while it is running."""

    def delete_batch_files(self, label: str) -> None:
        """Delete the uploads of a batch that has ended."""
