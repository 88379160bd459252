"""A bounded buffer of a guard's latest checks, with their screenshots. It is kept only in memory."""

import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from misclick.agents.screenshots import Screenshot
from misclick.gate.decision import Decision
from misclick.gate.live import LiveItem
from misclick.guard.traffic_log import encode_screenshot
from misclick.records.schema import Point
from misclick.utils.forking import ForkAware

MAX_RECENT_DECISIONS = 100
MAX_RECENT_BYTES = 64 * 2**20


@dataclass(kw_only=True)
class RecentDecision:
    """One check.

    Attributes:
        decision: What the caller received.
        shadow_decision: In shadow mode, what the gate would have decided, once it is known.
        extra_call_count: The calls to the model and the reviewers for the decision.
        caller_call_count: The caller's own calls because of the check, such as the proxy's intent and retry calls.
        dollars: The cost of the guard's calls, or None if no call has a price.
        seconds: How long the caller waited.
        sequence: Increases by 1 with each check.
    """

    instruction: str
    size: Point
    proposed_click: Point | None
    decision: Decision
    seconds: float
    tags: Mapping[str, str]
    screenshot: Screenshot = field(repr=False)
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    shadow_decision: Decision | None = None
    extra_call_count: int = 0
    caller_call_count: int = 0
    dollars: float | None = None
    is_audit: bool = False
    sequence: int = 0

    def update_cost(self, item: LiveItem) -> None:
        calls = item.list_model_calls()
        usages = [call.answer.usage for call in calls if call.answer.usage]
        prices = [usage.dollars for usage in usages if usage.dollars is not None]
        self.extra_call_count, self.dollars = len(calls), sum(prices) if prices else None

    def encode_screenshot(self) -> tuple[bytes, str]:
        """Return the screenshot as a file's bytes and its extension."""
        return encode_screenshot(self.screenshot)


class RecentDecisionBuffer(ForkAware):
    """Evicts the oldest entries beyond `MAX_RECENT_DECISIONS` or `MAX_RECENT_BYTES`. Thread-safe."""

    def __init__(self) -> None:
        self._entries: deque[RecentDecision] = deque()
        self._lock = threading.Lock()
        self.register_for_fork()

    def reset_child(self) -> None:
        self._lock = threading.Lock()

    def add_entry(self, entry: RecentDecision) -> None:
        # A new object drops the decoded pixels of an encoded screenshot.
        entry.screenshot = Screenshot(entry.screenshot.key, entry.screenshot.size, entry.screenshot.source)
        with self._lock:
            entry.sequence = self._entries[-1].sequence + 1 if self._entries else 1
            self._entries.append(entry)
            while len(self._entries) > MAX_RECENT_DECISIONS or (
                len(self._entries) > 1 and sum(map(_get_byte_count, self._entries)) > MAX_RECENT_BYTES
            ):
                self._entries.popleft()

    def list_entries(self) -> list[RecentDecision]:
        with self._lock:
            return list(self._entries)


def _get_byte_count(entry: RecentDecision) -> int:
    source, (width, height) = entry.screenshot.source, entry.screenshot.size
    return len(source) if isinstance(source, bytes) else 4 * width * height
