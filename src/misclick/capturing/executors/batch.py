"""Make the planned calls through a vendor's batch API, in rounds, since some depend on the greedy click."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from misclick.agents.api import ApiBackend
from misclick.agents.api.calls import ApiCall, build_request_body
from misclick.agents.api.cost import build_limit_error
from misclick.agents.api.errors import ApiError
from misclick.agents.api.service import BatchResult, BatchService
from misclick.agents.backend import Answer, BackendInfo, Stopped
from misclick.agents.screenshots import IMAGE_READ_ERRORS, format_image_error
from misclick.capturing.batch_client import BatchApiClient
from misclick.capturing.early_stop import PROBE_ITEM_COUNT
from misclick.capturing.item_state import PlannedCall, ScreenshotJob, parse_call, sanitize_answer
from misclick.capturing.pending_batches import (
    BatchRequest,
    PendingBatch,
    read_pending_batches,
    write_pending_batches,
)
from misclick.capturing.session import CaptureSession
from misclick.errors import InputError
from misclick.records.runs.append_log import LogReader
from misclick.records.runs.schema import CALLS_FILE, Call, Slot
from misclick.records.runs.spending import settle_reservations
from misclick.records.schema import Json
from misclick.utils.progress import show_progress

logger = logging.getLogger(__name__)
MAX_BATCH_BYTES, MAX_BATCH_REQUESTS = 100_000_000, 10_000
"""Within every vendor's limits."""
_MAX_PENDING_BATCHES = 100
_REQUEST_OVERHEAD_BYTES = 8_000
_WAITING_MESSAGE = (
    "Waiting up to a day for %s requests. You may stop this; the same command collects them later."
)


def require_batch_backend(backend: BackendInfo) -> ApiBackend:
    if not isinstance(backend, ApiBackend) or not isinstance(backend.service, BatchService):
        raise InputError("only OpenAI, Anthropic and Google have a batch API", "Leave it out.", field="batch")
    return backend


@dataclass(frozen=True)
class BatchExecutor:
    """Runs jobs in batches, keeping the run's total within `max_cost` dollars."""

    backend: ApiBackend
    max_cost: float = math.inf

    def run_session(self, session: CaptureSession) -> None:
        """Submit the first items on their own, since a batch is billed before any answer is checked."""
        probe_ids: set[str | int] = set()

        def iter_probe_jobs() -> Iterator[ScreenshotJob]:
            for job in session.iter_jobs():
                if len(probe_ids) < PROBE_ITEM_COUNT:
                    probe_ids.update(item_state.item.id for item_state in job)
                if job[0].item.id in probe_ids:
                    yield job

        if session.early_stop.has_unverified_source:
            self._run_rounds(session, iter_probe_jobs)
            session.early_stop.check_run()
        self._run_rounds(
            session, lambda: (job for job in session.iter_jobs() if job[0].item.id not in probe_ids)
        )

    def _run_rounds(self, session: CaptureSession, iter_jobs: Callable[[], Iterable[ScreenshotJob]]) -> None:
        """Collect the pending batches, then submit and collect rounds until no job needs a call."""
        scheduler = _BatchScheduler(self.backend, session, self.max_cost)
        scheduler.collect_batches()
        while scheduler.submit_batches(iter_jobs()):
            scheduler.collect_batches()


class _BatchScheduler:
    """Submits and collects the batches of one set of jobs."""

    def __init__(self, backend: ApiBackend, session: CaptureSession, limit: float) -> None:
        self._backend, self._plan, self._run_directory = backend, session.plan, session.directory
        self._on_calls_completed = session.on_calls_completed
        self._client = BatchApiClient(backend.client)
        self._pending = read_pending_batches(session.directory)
        self._limit, self._spent = limit, settle_reservations(session.directory)
        self._round_request_count = 0
        self._max_round_requests: int | None = None
        self._failed_slots: set[tuple[str, Slot]] = set()
        # A kill can come between storing a batch's answers and removing it from the pending list.
        with LogReader(session.directory / CALLS_FILE, Call) as log:
            entries = [entry for batch in self._pending for entry in batch.entries.values()]
            stored_calls = (
                call
                for key in {entry.call_templates[0].id for entry in entries}
                for call in log.read_lines(key)
            )
            self._stored_slots = {(call.answer.sent.get("batch_request"), call.slot) for call in stored_calls}

    def submit_batches(self, jobs: Iterable[ScreenshotJob]) -> bool:
        """Submit batches until a cost or queue limit is reached. Return False if no call is needed."""
        batch_requests: list[tuple[BatchRequest, Json]] = []
        size, has_submitted, reserved_cost = 0, False, 0.0
        for entry, body, length in islice(self._iter_batch_requests(jobs), self._max_round_requests):
            if batch_requests and (
                size + length > MAX_BATCH_BYTES or len(batch_requests) == MAX_BATCH_REQUESTS
            ):
                has_submitted, is_confirmed = True, self._submit_batch(batch_requests)
                batch_requests, size = [], 0
                if not is_confirmed or len(self._pending) >= _MAX_PENDING_BATCHES:
                    break
            if self._spent + reserved_cost + entry.max_cost > self._limit:
                if not reserved_cost:
                    raise build_limit_error(self._spent, entry.max_cost, self._limit)
                break
            reserved_cost += entry.max_cost
            batch_requests.append((entry, body))
            size += length
        if batch_requests:
            self._submit_batch(batch_requests)
        return has_submitted or bool(batch_requests)

    def collect_batches(self) -> None:
        self._round_request_count = request_count = sum(len(batch.entries) for batch in self._pending)
        if request_count:
            logger.warning(_WAITING_MESSAGE, f"{request_count:,}")
        with show_progress("Waiting for batches", len(self._pending)) as on_progress:
            while self._pending:
                for batch in list(self._pending):
                    if (batch_result := self._client.fetch_batch(batch)) is not None:
                        self._store_results(batch, batch_result)
                        on_progress(1)
                if self._pending:
                    self._client.wait_for_next_poll()

    def _iter_batch_requests(self, jobs: Iterable[ScreenshotJob]) -> Iterator[tuple[BatchRequest, Json, int]]:
        for job in jobs:
            planned_calls = [
                planned_call for item_state in job for planned_call in self._plan.get_ready_calls(item_state)
            ]
            planned_calls = [
                planned_call
                for planned_call in planned_calls
                if (planned_call.call_template.id, planned_call.call_template.slot) not in self._failed_slots
            ]
            for api_call in self._backend.build_api_calls(
                [planned_call.request for planned_call in planned_calls]
            ):
                yield from self._build_batch_request(
                    api_call, [planned_calls[index] for index in api_call.indices]
                )

    def _build_batch_request(
        self, api_call: ApiCall, planned_calls: list[PlannedCall]
    ) -> Iterator[tuple[BatchRequest, Json, int]]:
        call_templates, screenshot = (
            [planned_call.call_template for planned_call in planned_calls],
            planned_calls[0].item_state.screenshot,
        )
        try:
            screenshot.validate_file()
            body, metadata = build_request_body(api_call, self._backend.service)
        except IMAGE_READ_ERRORS as error:
            for call_template in call_templates:
                self._store_answer(
                    call_template, Answer(finish="failed", error=format_image_error(error)), screenshot.size
                )
        else:
            entry = BatchRequest(
                call_templates,
                screenshot.size,
                metadata,
                self._backend.client.compute_max_cost(api_call, batch=True),
            )
            yield entry, body, len(api_call.attachment.get_encoded_image().data) + _REQUEST_OVERHEAD_BYTES

    def _submit_batch(self, batch_requests: list[tuple[BatchRequest, Json]]) -> bool:
        self._backend.service.get_api_key()
        label = f"misclick-{secrets.token_hex(8)}"
        keys = [f"{label}-{index}" for index in range(len(batch_requests))]
        entries = {key: entry for key, (entry, _) in zip(keys, batch_requests, strict=True)}
        # Written before submission, so that a kill cannot lose track of a paid batch.
        self._pending.append(batch := PendingBatch(label=label, created=time.time(), entries=entries))
        write_pending_batches(self._run_directory, self._pending)
        try:
            batch.id = self._client.submit_batch(
                label, [(key, body) for key, (_, body) in zip(keys, batch_requests, strict=True)]
            )
        except ApiError as error:
            self._pending.remove(batch)
            raise Stopped(f"the batch was refused: {error}") from None
        finally:
            write_pending_batches(self._run_directory, self._pending)
        return batch.id is not None

    def _store_results(self, batch: PendingBatch, batch_result: BatchResult) -> None:
        cost, stop = 0.0, None
        if batch_result.exceeded_queue_limit:
            # Nothing ran or was billed. The limit covers all pending batches, so the whole round is halved.
            self._max_round_requests = self._round_request_count // 2
            if not self._max_round_requests:
                stop = Stopped(
                    f"a batch of 1 request exceeds the account's queue limit: {batch_result.reason}"
                )
        for key, entry in batch.entries.items():
            result = batch_result.results.get(key)
            if result is None and batch.id and not batch_result.exceeded_queue_limit:
                result = ApiError("transient", f"its batch ended without an answer: {batch_result.reason}")
            if isinstance(result, ApiError) and result.kind == "fatal":
                stop = Stopped(str(result))
            answers = [] if result is None else self._client.extract_answers(result, entry)
            for call_template, answer in zip(entry.call_templates, answers, strict=False):
                if (key, call_template.slot) not in self._stored_slots:
                    answer.sent["batch_request"] = key
                    self._store_answer(call_template, answer, entry.size)
                    cost += (answer.usage and answer.usage.dollars) or 0.0
        self._pending.remove(batch)
        write_pending_batches(self._run_directory, self._pending)
        self._spent += cost
        self._client.delete_batch_files(batch)
        if stop:
            raise stop

    def _store_answer(self, call_template: Call, answer: Answer, size: tuple[int, int]) -> None:
        self._on_calls_completed(
            [parse_call(replace(call_template, answer=sanitize_answer(answer)), self._plan.profile, size)]
        )
        if answer.finish == "failed":
            self._failed_slots.add((call_template.id, call_template.slot))
