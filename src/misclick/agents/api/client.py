"""The retry loop: send one API call within the concurrency limit and the cost budget."""

import logging
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from misclick.agents.api.calls import (
    ApiCall,
    RequestMetadata,
    build_request_body,
    compute_max_usage,
    extract_answers,
)
from misclick.agents.api.cost import CostBudget, Price
from misclick.agents.api.deadline import limit_response_time
from misclick.agents.api.errors import ApiError, ApiErrorKind, translate_api_errors
from misclick.agents.api.service import Service
from misclick.agents.backend import Answer, Stopped, Usage
from misclick.agents.screenshots import IMAGE_READ_ERRORS, format_image_error
from misclick.records.schema import Json

logger = logging.getLogger(__name__)
_DECREASE_FACTOR = 0.7


class AdaptiveConcurrencyLimiter:
    """Limits the calls in flight: multiplicative decrease after a 429, additive increase on success."""

    def __init__(self, max_limit: int) -> None:
        self.max_limit, self.limit = max_limit, float(max_limit)
        self._in_flight, self._generation, self._resume_time = 0, 0, 0.0
        self._condition = threading.Condition()

    def acquire_slot(self, check_cancelled: Callable[[], None], not_before: float = 0.0) -> int:
        """Wait for a slot and return its generation, for `release_slot`. `check_cancelled` raises to abort."""
        with self._condition:
            while True:
                check_cancelled()
                delay = max(self._resume_time, not_before) - time.monotonic()
                if delay <= 0 and self._in_flight < int(self.limit):
                    self._in_flight += 1
                    return self._generation
                self._condition.wait(delay if delay > 0 else None)

    def release_slot(self, generation: int, succeeded: bool, delay: float | None = None) -> None:
        """Free a slot. `delay` is a rate limit's wait in seconds, and applies to every call."""
        with self._condition:
            if delay is not None:
                self._resume_time = max(self._resume_time, time.monotonic() + delay)
                # Calls that were sent under the same limit decrease it only once.
                if generation == self._generation:
                    self._generation += 1
                    self.limit = max(1.0, _DECREASE_FACTOR * min(self.limit, self._in_flight))
            elif succeeded:
                self.limit = min(self.max_limit, self.limit + 1 / self.limit)
            self._in_flight -= 1
            self._condition.notify(max(1, int(self.limit) - self._in_flight))

    def notify_waiters(self) -> None:
        """Wake every waiting call, so that it checks for cancellation."""
        with self._condition:
            self._condition.notify_all()


CancellationCheck = Callable[[], None]
_MAX_ATTEMPTS: dict[ApiErrorKind, int] = {
    "rate_limited": 20,
    "transient": 5,
    "unreachable": 5,
    "response_lost": 3,
    "malformed": 1,
    "rejected": 1,
    "fatal": 1,
}
_MAX_BACKOFF_SECONDS, _MAX_RETRY_AFTER_SECONDS = 60, 900


class RetryingClient:
    """Sends API calls with exponential backoff, and accounts for their cost."""

    def __init__(self, service: Service, price: Price | None, concurrency: int, backoff: float) -> None:
        self.service, self.price, self.backoff = service, price, backoff
        self.budget, self.limiter = CostBudget(), AdaptiveConcurrencyLimiter(concurrency)
        self._last_stop = Stopped()

    def create_cancellation_check(self) -> CancellationCheck:
        """Return a function that raises after the next `stop`. Later work is unaffected, so a gate recovers."""
        previous_stop = self._last_stop

        def check_cancelled() -> None:
            if self._last_stop is not previous_stop:
                raise Stopped(*self._last_stop.args)

        return check_cancelled

    def stop_calls(self, reason: str) -> None:
        self._last_stop = Stopped(reason)
        self.limiter.notify_waiters()

    def compute_max_cost(self, api_call: ApiCall, batch: bool = False) -> float:
        return (
            self.price.compute_max_cost(compute_max_usage(api_call, self.service), batch)
            if self.price
            else 0.0
        )

    def record_usage(
        self, answer: Answer, usage: Usage | None, max_cost: float, batch: bool = False
    ) -> float:
        """Store a call's usage on `answer` and return its cost, which is `max_cost` if it reports no usage."""
        answer.usage = usage
        if not self.price:
            return 0.0
        answer.usage = usage or Usage()
        answer.usage.dollars = self.price.compute_cost(usage, batch) if usage else max_cost
        return answer.usage.dollars

    def send_with_retries(self, api_call: ApiCall, check_cancelled: CancellationCheck) -> list[Answer]:
        """Send a call, retrying each kind of error up to its limit in `_MAX_ATTEMPTS`.

        Returns:
           Answers for the call's first requests: fewer than all if the server ignores `n`.

        Raises:
           Stopped: An error affects every call, or the cost limit is reached.
        """
        lost_costs: list[float] = []
        try:
            answers = self._run_retry_loop(api_call, check_cancelled, lost_costs)
        except Stopped as stop:
            # Only a new reason stops the other calls.
            with suppress(Stopped):
                check_cancelled()
                self.stop_calls(str(stop))
            if not any(lost_costs):
                raise
            answers = [Answer(finish="failed", error="no whole answer came back")]
        if any(lost_costs):
            # The vendor may have billed them, so each counts at its maximum cost.
            usage = answers[0].usage = answers[0].usage or Usage()
            usage.dollars = (usage.dollars or 0) + sum(lost_costs)
            answers[0].sent["lost_attempts"] = len(lost_costs)
        return answers

    def _run_retry_loop(
        self, api_call: ApiCall, check_cancelled: CancellationCheck, lost_costs: list[float]
    ) -> list[Answer]:
        error_kinds: list[ApiErrorKind] = []
        not_before = 0.0
        while True:
            check_cancelled()
            if len(api_call.indices) > 1 and "n" in self.service.omitted_parameters:
                api_call = ApiCall(
                    api_call.indices[:1], api_call.request, api_call.attachment, api_call.cache
                )
            try:
                body, metadata = build_request_body(api_call, self.service)
            except IMAGE_READ_ERRORS as error:
                return _build_failed_answers(api_call, format_image_error(error))
            delay = min(_MAX_BACKOFF_SECONDS, self.backoff * 2 ** len(error_kinds)) * random.uniform(0.75, 1)
            try:
                return self._send_once(
                    api_call, body, metadata, check_cancelled, not_before, delay, lost_costs
                )
            except ApiError as error:
                if self.service.drop_unsupported_parameters(error, metadata.parameters):
                    continue
                error_kinds.append(error.kind)
                if error_kinds.count(error.kind) >= _MAX_ATTEMPTS[error.kind]:
                    if error.kind in ("fatal", "unreachable", "rate_limited"):
                        raise Stopped(str(error)) from None
                    return _build_failed_answers(api_call, str(error))
                delay = delay if error.retry_after is None else error.retry_after
                logger.debug(
                    "Retry %d in %.2f s after a %s error: %s", len(error_kinds), delay, error.kind, error
                )
                not_before = time.monotonic() + delay

    def _send_once(
        self,
        api_call: ApiCall,
        body: Json,
        metadata: RequestMetadata,
        check_cancelled: CancellationCheck,
        not_before: float,
        delay: float,
        lost_costs: list[float],
    ) -> list[Answer]:
        generation = self.limiter.acquire_slot(check_cancelled, not_before)
        max_cost, cost, succeeded, rate_limit_delay = self.compute_max_cost(api_call), 0.0, False, None
        try:
            self.budget.reserve_cost(max_cost)
            try:
                check_cancelled()
                with translate_api_errors():
                    self.service.validate_image_size(tuple(metadata.image["size"]))
                    with limit_response_time(self.service.timeout):
                        reply = self.service.send_request(body)
                    answers, usage = extract_answers(reply, metadata, self.service)
                if usage and usage.cache_read:
                    logger.debug("Prompt cache hit: %d tokens.", usage.cache_read)
                cost, succeeded = self.record_usage(answers[0], usage, max_cost), True
                return answers
            except ApiError as error:
                if (error.retry_after or 0) > _MAX_RETRY_AFTER_SECONDS:
                    raise Stopped(
                        f"the server asks for a wait of {error.retry_after:,.0f} s ({error})"
                    ) from None
                if error.kind == "rate_limited":
                    rate_limit_delay = delay if error.retry_after is None else error.retry_after
                elif error.kind in ("response_lost", "malformed"):
                    lost_costs.append(cost := max_cost)
                raise
            finally:
                self.budget.settle_cost(max_cost, cost)
        finally:
            self.limiter.release_slot(generation, succeeded, rate_limit_delay)


def _build_failed_answers(api_call: ApiCall, reason: str) -> list[Answer]:
    return [Answer(finish="failed", error=reason) for _ in api_call.indices]
