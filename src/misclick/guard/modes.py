"""A guard's two modes, and the life cycle of a check in them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from misclick.gate.decision import Decision
from misclick.gate.live import EvidenceCollector, LiveItem, find_call_error, format_exception
from misclick.gate.policy import Gate
from misclick.guard.decision_store import DecisionRow, defer_decision
from misclick.guard.recent import RecentDecision
from misclick.guard.recorder import DecisionRecorder
from misclick.guard.worker_pool import WorkerPool
from misclick.records.schema import Point, Record


@dataclass(frozen=True)
class GuardMode(ABC):
    """Decides with one gate. A guard replaces its mode when the gate's file changes."""

    gate: Gate | None
    collector: EvidenceCollector
    risk: float | None
    recorder: DecisionRecorder
    workers: WorkerPool
    timeout: float
    """Seconds for each background step."""

    @property
    @abstractmethod
    def enforced_gate(self) -> str | None:
        """The fingerprint and risk of the gate whose decisions are enforced."""

    @abstractmethod
    def submit_item(self, item: LiveItem, deadline: float) -> Future[Decision] | None:
        """Start the decision for the caller, or return None if the queue is full."""

    @abstractmethod
    def decide_records(self, records: Sequence[Record]) -> list[Decision]:
        """Return the decisions for records that already hold their evidence."""

    @abstractmethod
    def submit_follow_up(self, item: LiveItem, entry: RecentDecision, is_logged: bool) -> None:
        """Queue the work that the caller does not wait for."""

    def _run_cascade(self, item: LiveItem, deadline: float) -> Decision:
        decision = self.collector.run_cascade(item, self.risk, deadline)
        self.recorder.count_reviews(item)
        if decision.p_error == 1 and (error := find_call_error(item.state)):
            return _create_deferral(item, "failed", f"a call to the model failed: {error}")
        return decision

    def _evaluate_records(self, records: Sequence[Record]) -> list[Decision]:
        assert self.gate
        decisions = self.gate.decide_records(records, self.risk)
        is_enforced = bool(self.enforced_gate)
        return self.recorder.store_decisions([DecisionRow(decision, is_enforced) for decision in decisions])

    def _iter_log_steps(self, item: LiveItem, entry: RecentDecision) -> Iterator[None]:
        yield from self.collector.iter_remaining_calls(item, self.timeout)
        self.recorder.write_log_entry(item, entry, self.enforced_gate)

    def _submit_steps(self, steps: Iterator[None]) -> None:
        def iter_guarded_steps() -> Iterator[None]:
            try:
                yield from steps
            except (Exception, SystemExit) as error:
                self.recorder.record_log_failure(error)

        if not self.workers.submit_background_task(iter_guarded_steps()):
            self.recorder.record_dropped_entries()


class EnforcingMode(GuardMode):
    """The caller waits for the gate's decision."""

    @property
    def enforced_gate(self) -> str:
        assert self.gate
        level = self.gate.level(self.risk)
        return f"{self.gate.fingerprint[:16]} {level and level.risk}"

    def submit_item(self, item: LiveItem, deadline: float) -> Future[Decision] | None:
        return self.workers.submit_task(lambda: self._run_cascade(item, deadline), deadline)

    def decide_records(self, records: Sequence[Record]) -> list[Decision]:
        return self._evaluate_records(records)

    def submit_follow_up(self, item: LiveItem, entry: RecentDecision, is_logged: bool) -> None:
        if is_logged:
            self._submit_steps(self._iter_log_steps(item, entry))


class ShadowMode(GuardMode):
    """Every click is executed at once. The gate, if there is one, judges it in the background."""

    @property
    def enforced_gate(self) -> None:
        return None

    def submit_item(self, item: LiveItem, deadline: float) -> Future[Decision] | None:
        if item.proposed_click is None:
            return self.workers.submit_task(lambda: self._request_click(item, deadline), deadline)
        future: Future[Decision] = Future()
        future.set_result(_create_shadow_decision(item.item_id, item.proposed_click))
        return future

    def decide_records(self, records: Sequence[Record]) -> list[Decision]:
        self.recorder.count_decisions(self._evaluate_records(records), "shadow")
        return [
            _create_shadow_decision(str(record.id), record.greedy.click if record.greedy else None)
            for record in records
        ]

    def submit_follow_up(self, item: LiveItem, entry: RecentDecision, is_logged: bool) -> None:
        if is_logged or self.gate:
            self._submit_steps(self._iter_follow_up_steps(item, entry, is_logged))

    def _request_click(self, item: LiveItem, deadline: float) -> Decision:
        self.collector.ask_model(item, ["click"], deadline)
        if error := find_call_error(item.state):
            return _create_deferral(item, "failed", f"a call to the model failed: {error}")
        return _create_shadow_decision(item.item_id, item.greedy_click)

    def _iter_follow_up_steps(self, item: LiveItem, entry: RecentDecision, is_logged: bool) -> Iterator[None]:
        if self.gate:
            decision = self._run_cascade(item, time.monotonic() + self.timeout)
            # Outcomes belong to the decision that the caller received, so this row has no id.
            row = DecisionRow(replace(decision, id=""), False, False, item.proposed_click is not None)
            entry.shadow_decision = replace(self.recorder.store_decisions([row])[0], id=decision.id)
            entry.update_cost(item)
            self.recorder.count_decisions([entry.shadow_decision], "shadow")
            yield
        if is_logged:
            yield from self._iter_log_steps(item, entry)


class PendingCheck:
    """A decision that may still be amended. `record_decision`, or leaving its `with` block, records it once.

    Attributes:
        decision: The decision, with the alarm applied.
        recent_entry: Its entry among the guard's recent decisions, once it is recorded.
    """

    decision: Decision
    recent_entry: RecentDecision

    def __init__(self, mode: GuardMode, item: LiveItem, timeout: float, tags: Mapping[str, str]) -> None:
        self._mode, self._item, self._tags = mode, item, tags
        self._start_time = time.monotonic()
        self._deadline = self._start_time + timeout
        self._is_logged, self._was_executed, self._is_recorded = mode.recorder.draw_for_log(), False, False
        self.future = mode.submit_item(item, self._deadline)

    @property
    def remaining_seconds(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    @property
    def record(self) -> Record:
        """The evidence that the decision is based on."""
        return self._item.record or self._item.state.build_record()

    def resolve_decision(self) -> None:
        """Stop waiting for `future`, and set `decision`."""
        decision = self._get_result()
        # After a timeout, a worker may still add calls to the original.
        self._item = item = self._item.create_snapshot()
        is_enforced, is_proposed = bool(self._mode.enforced_gate), item.proposed_click is not None
        row = DecisionRow(decision, is_enforced, self._is_logged, is_proposed)
        (self.decision,) = self._mode.recorder.store_decisions([row])
        self._was_executed = self.decision.execute

    def defer(self, cause: str, reason: str) -> None:
        """Turn the decision into a deferral, because the caller stopped the click."""
        self.decision = defer_decision(self.decision, cause, reason)

    def record_decision(self) -> Decision:
        """Count and log the decision, and return it."""
        if not self._is_recorded:
            self._is_recorded, item = True, self._item
            if self._was_executed and not self.decision.execute:
                self._mode.recorder.mark_not_executed(self.decision.id)
            entry = self.recent_entry = RecentDecision(
                instruction=item.state.item.instruction or "",
                size=item.state.screenshot.size,
                proposed_click=item.proposed_click,
                decision=self.decision,
                seconds=time.monotonic() - self._start_time,
                tags=self._tags,
                screenshot=item.state.screenshot,
            )
            entry.update_cost(item)
            self._mode.recorder.record_check(entry)
            self._mode.submit_follow_up(item, entry, self._is_logged)
        return self.decision

    def __enter__(self) -> "PendingCheck":
        return self

    def __exit__(self, *_: object) -> None:
        self.record_decision()

    def _get_result(self) -> Decision:
        future, item = self.future, self._item
        if future is None:
            return _create_deferral(item, "overloaded", "too many clicks are waiting for the model")
        is_ready = not future.cancel() and future.done()
        if is_ready and (error := future.exception()):
            return _create_deferral(item, "failed", format_exception(error))
        # A cascade that reached the deadline may have skipped calls.
        if is_ready and (self.remaining_seconds or future.result().cause == "shadow"):
            return future.result()
        return _create_deferral(item, "timeout", "the model did not answer before the deadline")


def _create_deferral(item: LiveItem, cause: str, reason: str) -> Decision:
    return Decision.deferred(item.item_id, cause, reason, item.greedy_click)


def _create_shadow_decision(decision_id: str, click: Point | None) -> Decision:
    if click is None:
        return Decision.deferred(decision_id, "no_click", "there is no click")
    return Decision(
        id=decision_id,
        action="click",
        click=click,
        original_click=click,
        p_error=1.0,
        cause="shadow",
        reason="shadow mode: not judged",
    )
