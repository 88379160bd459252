"""The backend for every API: schedules concurrent calls through a `RetryingClient`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

from misclick.agents.api.calls import ApiCall, plan_api_calls
from misclick.agents.api.client import CancellationCheck, RetryingClient
from misclick.agents.api.cost import Price
from misclick.agents.api.encoding import AttachmentCache
from misclick.agents.api.service import Service
from misclick.agents.backend import Answer, Request
from misclick.agents.parallel import IndexedAnswers, PriorityThreadPool, Work, WorkResult, iter_completed
from misclick.records.schema import Json
from misclick.utils.forking import ForkAware

_TEXT_INPUTS = frozenset(
    {"click", "size", "samples", "sample_texts", "paraphrases", "perturbations", "zooms"}
    | {"confidence_1s", "confidence_2s"}
)
_LOGPROB_INPUTS = _TEXT_INPUTS | {"tokens", "logprobs", "sample_logprobs", "p_true"}


class ApiBackend(ForkAware):
    interface: Literal["open", "api"] = "api"
    deterministic = False

    def __init__(self, service: Service, price: Price | None, concurrency: int, backoff: float) -> None:
        self.service, self.profile = service, service.profile
        # Spare threads prepare the next pictures while the others wait for the server.
        self.concurrency = concurrency + min(concurrency, 16)
        self.observes = _LOGPROB_INPUTS if service.logprobs else _TEXT_INPUTS
        self.client = RetryingClient(service, price, concurrency, backoff)
        self._attachments = AttachmentCache(
            self.profile, service.max_image_bytes, self.concurrency, service.min_image_tokens
        )
        self.reset_child()
        self.register_for_fork()

    def reset_child(self) -> None:
        self.service.discard_client()
        self._attachments.encoder.reset_pool()
        self._pool = PriorityThreadPool(self.concurrency, "api")

    def describe(self) -> Json:
        return self.service.describe()

    def build_api_calls(self, requests: Sequence[Request]) -> list[ApiCall]:
        return plan_api_calls(requests, self.service, self._attachments)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        return (pair for reply in self.iter_replies(requests) for pair in reply)

    def iter_replies(self, requests: Sequence[Request]) -> Iterator[IndexedAnswers]:
        """Yield the answers of each API call together, since they are billed together."""
        api_calls, check_cancelled = self.build_api_calls(requests), self.client.create_cancellation_check()
        # The oldest screenshot goes first, so that caches stay warm and a stop leaves complete items.
        priority = min((api_call.attachment.sequence_number for api_call in api_calls), default=0)
        # Concurrent calls would all miss the prompt cache, so followers wait for the call that writes it.
        followers: dict[int, list[ApiCall]] = {
            id(api_call.attachment): [] for api_call in api_calls if api_call.writes_cache
        }
        initial_calls: list[ApiCall] = []
        for api_call in api_calls:
            (
                initial_calls
                if api_call.writes_cache
                else followers.get(id(api_call.attachment), initial_calls)
            ).append(api_call)

        work = [
            partial(self._execute_call, requests, followers, check_cancelled, api_call)
            for api_call in initial_calls
        ]
        return iter_completed(partial(self._pool.submit_task, priority), work)

    def cancel_pending(self) -> None:
        """Make unsent calls raise `Stopped`. Calls in flight still return their answers."""
        self.client.stop_calls("the capture was interrupted")

    def close(self) -> None:
        self.cancel_pending()
        self._pool.close()
        self._attachments.encoder.reset_pool()
        self.service.close()

    def _execute_call(
        self,
        requests: Sequence[Request],
        followers: dict[int, list[ApiCall]],
        check_cancelled: CancellationCheck,
        api_call: ApiCall,
    ) -> WorkResult:
        """Send one call. As a recursive closure, this would retain screenshots until a garbage collection."""

        def raise_if_cancelled() -> WorkResult:
            check_cancelled()
            return WorkResult(())

        answers = self.client.send_with_retries(api_call, check_cancelled)
        # Samples that the reply lacks, despite `n`, are requested one at a time.
        remaining_calls = [
            ApiCall((i,), requests[i], api_call.attachment, api_call.cache)
            for i in api_call.indices[len(answers) :]
        ]
        remaining_calls += followers.pop(id(api_call.attachment), []) if api_call.writes_cache else []
        follow_ups: list[Work] = [
            partial(self._execute_call, requests, followers, check_cancelled, next_call)
            for next_call in remaining_calls
        ]
        if any(answer.finish == "failed" for answer in answers):
            follow_ups.append(raise_if_cancelled)
        return WorkResult(list(zip(api_call.indices, answers, strict=False)), follow_ups)
