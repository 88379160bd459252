"""A client for a vendor's batch API that tolerates connection failures."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from misclick.agents.api.calls import extract_answers
from misclick.agents.api.client import RetryingClient
from misclick.agents.api.errors import ApiError, translate_api_errors
from misclick.agents.api.service import BatchResult, BatchService
from misclick.agents.backend import Answer, Stopped
from misclick.capturing.pending_batches import BatchRequest, PendingBatch
from misclick.records.runs.writer import PENDING_BATCHES
from misclick.records.schema import Json

logger = logging.getLogger(__name__)
_POLL_INTERVAL_FACTOR = 30
_MAX_SUBMIT_FAILURES, _MAX_POLL_FAILURES = 5, 20
_MAX_CLOCK_SKEW_SECONDS = 3600


class BatchApiClient:
    def __init__(self, client: RetryingClient) -> None:
        self._client, self._service = client, cast(BatchService, client.service)
        self._submit_failure_count = self._poll_failure_count = 0
        self._unconfirmed_labels: set[str] = set()

    def wait_for_next_poll(self, min_seconds: float = 0.0) -> None:
        time.sleep(max(min_seconds, _POLL_INTERVAL_FACTOR * self._client.backoff))

    def submit_batch(self, label: str, bodies: Sequence[tuple[str, Json]]) -> str | None:
        """Return the batch's id, or None if it is unknown whether it was created. A rejection raises `ApiError`."""
        try:
            with translate_api_errors():
                batch_id = self._service.submit_batch(label, bodies)
        except ApiError as error:
            if error.kind in ("rejected", "fatal"):
                raise
            self._submit_failure_count += 1
            if self._submit_failure_count >= _MAX_SUBMIT_FAILURES:
                raise Stopped(f"no batch can be submitted: {error}") from None
            logger.debug("Retrying a batch submission after a %s error: %s", error.kind, error)
            self.wait_for_next_poll(min(error.retry_after or 0, _MAX_CLOCK_SKEW_SECONDS))
            return None
        self._submit_failure_count = 0
        return batch_id

    def fetch_batch(self, batch: PendingBatch) -> BatchResult | None:
        """Return the result, or None until the batch ends. One that was never created has no results."""
        try:
            with translate_api_errors():
                batch_result = (
                    self._service.fetch_batch(batch.id) if batch.id else self._find_unconfirmed_batch(batch)
                )
        except ApiError as error:
            self._poll_failure_count += 1
            if error.kind in ("rejected", "fatal") or self._poll_failure_count >= _MAX_POLL_FAILURES:
                remedy = f"If it no longer exists, delete {PENDING_BATCHES} in the run"
                raise Stopped(
                    f"batch {batch.id or batch.label} cannot be fetched: {error}. {remedy}"
                ) from None
            return None
        self._poll_failure_count = 0
        return batch_result

    def _find_unconfirmed_batch(self, batch: PendingBatch) -> BatchResult | None:
        candidates = self._service.find_batches(
            batch.label, len(batch.entries), batch.created - _MAX_CLOCK_SKEW_SECONDS
        )
        is_running = False
        for batch_result in map(self._service.fetch_batch, candidates):
            if batch_result and batch_result.results.keys() & batch.entries.keys():
                return batch_result
            is_running |= batch_result is None
        # A new batch can take a moment to be listed, so it is looked for twice.
        if is_running or batch.label not in self._unconfirmed_labels:
            self._unconfirmed_labels.add(batch.label)
            return None
        return BatchResult({}, "")

    def extract_answers(self, result: Json | ApiError, entry: BatchRequest) -> list[Answer]:
        """Return priced answers for the entry's first calls. The remaining calls are submitted again."""
        try:
            if isinstance(result, ApiError):
                raise result
            with translate_api_errors():
                answers, usage = extract_answers(result, entry.metadata, self._service)
        except ApiError as error:
            if self._service.drop_unsupported_parameters(error, entry.metadata.parameters):
                return []
            return [Answer(finish="failed", error=str(error)) for _ in entry.call_templates]
        self._client.record_usage(answers[0], usage, entry.max_cost, batch=True)
        return answers

    def delete_batch_files(self, batch: PendingBatch) -> None:
        # An upload that cannot be deleted expires by itself.
        with suppress(ApiError), translate_api_errors():
            self._service.delete_batch_files(batch.label)
