"""The runtime around a gate: it calls the models under a deadline, records decisions, and monitors them."""

import asyncio
import atexit
import logging
import secrets
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack

from misclick.agents.connect import Model
from misclick.errors import InputError
from misclick.gate.decision import Decision
from misclick.gate.evaluators import run_decision_kernels
from misclick.gate.live import (
    EvidenceCallback,
    EvidenceCollector,
    NoModelBackend,
    ScreenshotSource,
    find_backend_mismatch,
    open_backend,
    open_reviewers,
    validate_reviewers,
)
from misclick.gate.policy import Gate
from misclick.gate.starter import load_starter_gate
from misclick.guard import browser
from misclick.guard.audits import AuditLog, AuditSummary
from misclick.guard.browser import PageCheckOptions, PointerOptions
from misclick.guard.decision_store import AlarmStatus, DecisionStore, get_state_path
from misclick.guard.modes import EnforcingMode, GuardMode, PendingCheck, ShadowMode
from misclick.guard.recent import RecentDecision
from misclick.guard.recorder import DecisionRecorder
from misclick.guard.traffic_log import STATE_FILE, TrafficLog
from misclick.guard.worker_pool import MAX_STALLED_WORKERS, WorkerPool
from misclick.pages.steps import run_steps
from misclick.records.decoding import decode_record
from misclick.records.schema import Point, Record
from misclick.utils.arguments import parse_method_names
from misclick.utils.forking import ForkAware
from misclick.utils.jit import tiered_compiler

MAX_DEADLINE_SECONDS = 3_600

logger = logging.getLogger(__name__)


class CheckOptions(TypedDict, total=False):
    """The keyword arguments of `Guard.check`, which documents them."""

    screen: str | None
    deadline: float | None
    add_evidence: EvidenceCallback | None
    tags: Mapping[str, str]


class Guard(ForkAware):
    """Judges an agent's clicks. Threads, coroutines and forked processes can share one.

    Args:
        gate: A gate, or its file, which is reloaded when it changes. With a model or a reviewer, the
            default is the starter gate, except in shadow mode, which can log without a gate.
        model: The agent's model, in any form that `connect` takes. The guard's own threads call it.
        reviewer: A second model, or a list of them, whose clicks are evidence.
        risk: Selects the gate's level. The default is the strictest.
        shadow: Execute every click at once, and judge and log it in the background.
        deadline: Seconds after which a click is deferred.
        log: A directory for a run of the decisions and their screenshots.
        log_megabytes: The size at which the log stops growing.
        log_share: The probability that a decision is logged, in (0, 1].
        audit_share: The probability that a logged, executed click is marked as an audit, in [0, 1].
        methods: Limits the evidence of the starter gate, or of a log without a gate. With a fitted gate, the
            log collects the inputs of these methods besides the gate's.
        state: The alarm's file. The default is `GATE.state`; for a `Gate` object, the log or else memory.
        defer_when_stale: If False, a stale certificate is only reported.

    Raises:
        InputError: An argument is out of range, or the gate was fitted for other models.
    """

    def __init__(
        self,
        gate: Gate | str | PathLike[str] | None = None,
        model: Model | None = None,
        *,
        reviewer: Model | Sequence[Model] | None = None,
        risk: float | None = None,
        shadow: bool = False,
        deadline: float = 30.0,
        log: str | PathLike[str] | None = None,
        log_megabytes: float = 1_000,
        log_share: float = 1.0,
        audit_share: float = 0.05,
        methods: Collection[str] | None = None,
        state: str | PathLike[str] | None = None,
        defer_when_stale: bool = True,
    ) -> None:
        if not isinstance(gate, Gate | str | PathLike | None):
            problem = f"gate must be a Gate or the path of a gate file, got {type(gate).__name__}"
            raise InputError(problem, "Pass a model as `model`.", field="gate")
        if gate is None and not shadow and (model is not None or reviewer is not None):
            gate = load_starter_gate()
        if gate is None and not (shadow and log):
            remedy = "Pass a gate or a model, or collect traffic for a gate with `shadow` and `log`."
            raise InputError("there is no gate", remedy)
        _validate_range("log_share", log_share, 0 < log_share <= 1, "in (0, 1]")
        _validate_range("audit_share", audit_share, 0 <= audit_share <= 1, "in [0, 1]")
        _validate_range("log_megabytes", log_megabytes, log_megabytes > 0, "positive")
        self.risk, self.shadow, self.deadline = risk, shadow, _validate_deadline(deadline)
        self._methods, self._is_closed = parse_method_names(methods, allow_empty=True), False
        self._reload_lock = threading.Lock()
        self._gate_path = None if gate is None or isinstance(gate, Gate) else Path(gate).absolute()
        self._gate_signature = self._get_gate_signature()
        if state is None:
            state = get_state_path(self._gate_path) if self._gate_path else log and Path(log) / STATE_FILE
        with ExitStack() as stack:
            self._backend = open_backend(model, stack)
            self.backend = None if model is None else self._backend
            self._reviewers = open_reviewers(reviewer, stack)
            self._workers = stack.enter_context(closing(WorkerPool(self._backend.concurrency, deadline)))
            self._reviewer_workers = {
                name: stack.enter_context(closing(WorkerPool(backend.concurrency, deadline)))
                for name, backend in self._reviewers.items()
            }
            gate = Gate.load(gate) if isinstance(gate, str | PathLike) else gate
            collector = self._create_collector(gate, has_log=bool(log))
            traffic_log = None
            if log:
                traffic_log = TrafficLog(
                    Path(log), log_megabytes * 1e6, self._backend, collector.complete_plan
                )
                stack.callback(traffic_log.close)
            self._audit_log = AuditLog(traffic_log.directory) if traffic_log else None
            store = stack.enter_context(
                closing(DecisionStore(Path(state) if state else None, defer_when_stale))
            )
            self._recorder = DecisionRecorder(store, traffic_log, log_share, audit_share)
            self.counts = self._recorder.counts
            self._activate_mode(gate, collector)
            self._resources = stack.pop_all()
        tiered_compiler.enable_background_compilation(run_decision_kernels)
        self.register_for_fork()
        atexit.register(self.close)

    def check(
        self,
        screenshot: ScreenshotSource,
        instruction: str,
        click: Point | None = None,
        **options: Unpack[CheckOptions],
    ) -> Decision:
        """Judge a click.

        Args:
            screenshot: A PIL image, an image file's bytes, or its path.
            instruction: What the agent is to click.
            click: The proposed point, in the screenshot's pixels. The default is the model's own click.
            **options: `deadline` overrides the guard's, in seconds. `screen` names the page, and `tags`
                are further strings, for the log. `add_evidence(record)` sets `record.page` after each round.

        Returns:
            The decision. If it is to execute, click at its `x` and `y`, which may differ from `click`.

        Raises:
            InputError: An argument is invalid, the gate needs a model, or the guard is closed.
        """
        return self.start_check(screenshot, instruction, click, **options).record_decision()

    async def check_async(
        self,
        screenshot: ScreenshotSource,
        instruction: str,
        click: Point | None = None,
        **options: Unpack[CheckOptions],
    ) -> Decision:
        """Judge a click without blocking the event loop. See `check` for arguments, result and errors."""
        return (await self.start_check_async(screenshot, instruction, click, **options)).record_decision()

    def start_check(
        self,
        screenshot: ScreenshotSource,
        instruction: str,
        click: Point | None = None,
        **options: Unpack[CheckOptions],
    ) -> PendingCheck:
        """Judge a click as `check` does, and return the decision for amendment before it is recorded."""
        pending = self._submit_check(screenshot, instruction, click, **options)
        if pending.future:
            futures.wait([pending.future], pending.remaining_seconds)
        pending.resolve_decision()
        return pending

    async def start_check_async(
        self,
        screenshot: ScreenshotSource,
        instruction: str,
        click: Point | None = None,
        **options: Unpack[CheckOptions],
    ) -> PendingCheck:
        """Run `start_check` without blocking the event loop."""
        pending = await asyncio.to_thread(self._submit_check, screenshot, instruction, click, **options)
        if pending.future and not pending.future.done():
            future = asyncio.wrap_future(pending.future)
            # Retrieve the exception, so that asyncio does not log it.
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([future], timeout=pending.remaining_seconds)
        pending.resolve_decision()
        return pending

    def observe_page(self, page: Any) -> Any:
        """Capture the state of a Playwright page, at the time of the screenshot that the agent is shown.

        Args:
            page: A sync or async Playwright page.

        Returns:
            The state, to pass as `observation`. Await it if the page is async. A page's last 8 states are valid.
        """
        return run_steps(page, browser.observe_page(page))

    def check_page(
        self, page: Any, instruction: str, point: Point | None = None, **options: Unpack[PageCheckOptions]
    ) -> Any:
        """Judge a point on a Playwright page, with page evidence. Nothing is clicked.

        Args:
            page: A sync or async Playwright page.
            instruction: What the agent is to click.
            point: The proposed point, in the CSS pixels of `page.mouse`. The default is the model's own click.
            **options: `observation` is the agent's screenshot of the viewport, or a result of `observe_page`;
                a target that has changed since then is deferred. `screen` and `deadline` are as for `check`.

        Returns:
            The decision, with `x`, `y` and `feedback` in CSS pixels. Await it if the page is async.

        Raises:
            InputError: As for `check`, or `observation` is invalid.
        """
        return run_steps(page, browser.check_point(self, page, (instruction, point), options))

    def click(
        self, page: Any, instruction: str, point: Point | None = None, **options: Unpack[PointerOptions]
    ) -> Any:
        """Judge a click on a Playwright page, and perform it unless it is deferred.

        Args:
            page: A sync or async Playwright page.
            instruction: What the agent is to click.
            point: The proposed point, in the CSS pixels of `page.mouse`. The default is the model's own click.
            **options: Those of `check_page`, and `on_defer`, which is called with a deferred decision.

        Returns:
            The decision, with `x` and `y` in the screenshot's pixels and `feedback` in CSS pixels. Await it if
            the page is async.

        Raises:
            Deferred: The click is deferred, and `on_defer` is None.
            InputError: As for `check_page`.
        """
        return run_steps(page, browser.perform_action(self, page, "click", (instruction, point), options))

    def double_click(
        self, page: Any, instruction: str, point: Point | None = None, **options: Unpack[PointerOptions]
    ) -> Any:
        """Judge and perform a double click. See `click` for arguments, result and errors."""
        return run_steps(
            page, browser.perform_action(self, page, "double_click", (instruction, point), options)
        )

    def right_click(
        self, page: Any, instruction: str, point: Point | None = None, **options: Unpack[PointerOptions]
    ) -> Any:
        """Judge and perform a right click. See `click` for arguments, result and errors."""
        return run_steps(
            page, browser.perform_action(self, page, "right_click", (instruction, point), options)
        )

    def hover(
        self, page: Any, instruction: str, point: Point | None = None, **options: Unpack[PointerOptions]
    ) -> Any:
        """Judge a point and move the pointer to it. See `click` for arguments, result and errors."""
        return run_steps(page, browser.perform_action(self, page, "hover", (instruction, point), options))

    def drag(
        self,
        page: Any,
        instruction: str,
        point: Point | None,
        end_point: Point,
        *,
        end_instruction: str | None = None,
        **options: Unpack[PointerOptions],
    ) -> Any:
        """Judge and perform a drag from `point` to `end_point`, both in CSS pixels.

        `end_point` is judged too if `end_instruction` describes it. See `click` for the rest.
        """
        steps = browser.perform_action(
            self,
            page,
            "drag",
            (instruction, point),
            options,
            end_point=end_point,
            end_instruction=end_instruction,
        )
        return run_steps(page, steps)

    def type_text(
        self, page: Any, instruction: str, point: Point | None, text: str, **options: Unpack[PointerOptions]
    ) -> Any:
        """Click as `click` does, and type `text` only if the click was executed. `text` is not logged."""
        steps = browser.perform_action(self, page, "click", (instruction, point), options, text=text)
        return run_steps(page, steps)

    def decide(self, record: Record | Mapping[str, Any]) -> Decision:
        """Decide one record that holds its evidence. See `decide_records`."""
        return self.decide_records([record])[0]

    def decide_records(self, records: Iterable[Record | Mapping[str, Any]]) -> list[Decision]:
        """Decide as `Gate.decide_records` does, under the alarm. Records are not logged.

        Args:
            records: Records that hold their evidence.

        Returns:
            One decision a record.

        Raises:
            InputError: A record is invalid, there is no gate, or the guard is closed.
        """
        self._require_open()
        mode = self._get_mode()
        if mode.gate is None:
            raise InputError("there is no gate to decide on a record", "Pass one, or check a screenshot.")
        decisions = mode.decide_records(
            [record if isinstance(record, Record) else decode_record(record) for record in records]
        )
        self._recorder.count_decisions(decisions)
        return decisions

    def report(self, id: str | int, correct: bool) -> None:
        """Store whether a decision's click hit. Report hits as well as misses: the alarm assumes a fair sample.

        Args:
            id: The decision's id.
            correct: Whether the click hit its target.

        Raises:
            InputError: `id` is unknown, `correct` is not a bool, or the guard is closed.
        """
        self._require_open()
        _validate_range("correct", correct, correct in (True, False), "True or False")
        self._recorder.record_outcome(str(id), bool(correct))

    @property
    def gate(self) -> Gate | None:
        """The current gate."""
        return self._get_mode().gate

    @property
    def alarm(self) -> AlarmStatus:
        """The current gate's alarm."""
        self._get_mode()
        return self._recorder.store.get_status()

    @property
    def log_directory(self) -> Path | None:
        """The absolute path of the log."""
        return self._recorder.log.directory if self._recorder.log else None

    @property
    def log_is_full(self) -> bool:
        """Whether the log has reached `log_megabytes`."""
        return bool(self._recorder.log and self._recorder.log.is_full)

    def reset_alarm(self) -> None:
        """Clear `stale` and `drift_suspected`, and restart both tests."""
        self._get_mode()
        self._recorder.store.reset_alarm()

    def get_audit_summary(self) -> AuditSummary | None:
        """Return the live miss rate that the log's labelled audits show, or None without a log."""
        return self._audit_log.get_summary() if self._audit_log else None

    def list_recent_decisions(self) -> list[RecentDecision]:
        """Return the latest checks with their screenshots, oldest first."""
        return self._recorder.recent.list_entries()

    def find_health_problems(self) -> list[str]:
        """Return what prevents the guard from deciding or recording. An empty list means that it works."""
        if self._is_closed:
            return ["the guard is closed"]
        problems = self._recorder.find_problems()
        if (stalled_count := self._workers.count_stalled_workers()) >= MAX_STALLED_WORKERS:
            problems.append(f"{stalled_count} calls to the model have not returned")
        return problems

    def flush(self) -> bool:
        """Wait for the background work.

        Returns:
            False if a call to the model has passed its deadline and has not returned.
        """
        return self._workers.wait_for_tasks()

    def close(self) -> None:
        """Finish the log and release the models. This also runs when the interpreter exits."""
        if not self._is_closed:
            self._is_closed = True
            atexit.unregister(self.close)
            with self._resources:
                self.flush()
                self._recorder.record_dropped_entries(self._workers.close())

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset_child(self) -> None:
        """Replace the reload lock in a forked process."""
        self._reload_lock = threading.Lock()

    def _submit_check(
        self,
        screenshot: ScreenshotSource,
        instruction: str,
        click: Point | None,
        *,
        screen: str | None = None,
        deadline: float | None = None,
        add_evidence: EvidenceCallback | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> PendingCheck:
        self._require_open()
        timeout, mode = self.deadline if deadline is None else _validate_deadline(deadline), self._get_mode()
        self._require_models(mode.gate, has_click=click is not None)
        item = mode.collector.create_item(
            screenshot, instruction, click, secrets.token_hex(8), screen, add_evidence
        )
        return PendingCheck(mode, item, timeout, tags or {})

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError("the guard is closed", "Create another.")

    def _require_models(self, gate: Gate | None, has_click: bool = True) -> None:
        if gate:
            validate_reviewers(gate, self._reviewers)
        if self.backend is not None:
            return
        if gate and not gate.is_starter and gate.model != NoModelBackend.name:
            raise InputError("there is no model, and the gate needs its answers", "Pass one.", field="model")
        if not has_click:
            raise InputError(
                "there is no model to choose a point", "Pass `click`, or a model.", field="model"
            )

    def _create_collector(self, gate: Gate | None, has_log: bool) -> EvidenceCollector:
        """Validate `gate` against the risk and the models, once, since describing a backend may be slow."""
        if gate and gate.level(self.risk) is None:
            remedy = f"Its strictest is {gate.levels[0].risk:g}."
            raise InputError(f"the gate has no level within risk {self.risk:g}", remedy, field="risk")
        if gate and self.backend and (mismatch := find_backend_mismatch(gate, self.backend)):
            raise InputError(
                mismatch[1], "Pass the model that it was fitted for, or refit it.", field="model"
            )
        if has_log or self.backend or self._reviewers:
            self._require_models(gate)
        unused_reviewers = (
            self._reviewers.keys() - set(gate.reviewers) if gate and not gate.is_starter else ()
        )
        if unused_reviewers and not has_log:
            remedy = "Collect its answers in a `log`, and refit the gate."
            raise InputError(
                f"the gate was fitted without {sorted(unused_reviewers)}", remedy, field="reviewer"
            )
        return EvidenceCollector(
            gate,
            self._backend,
            self._reviewers,
            self._methods,
            lambda name, review, deadline: self._reviewer_workers[name].submit_task(review, deadline),
        )

    def _activate_mode(self, gate: Gate | None, collector: EvidenceCollector) -> None:
        if gate:
            self._recorder.store.select_alarm(gate, self.risk)
        mode_type = ShadowMode if self.shadow else EnforcingMode
        self._mode: GuardMode = mode_type(
            gate, collector, self.risk, self._recorder, self._workers, self.deadline
        )

    def _get_mode(self) -> GuardMode:
        """Return the current mode, after loading the gate's file if it has changed."""
        if self._gate_path and not self._is_closed and self._get_gate_signature() != self._gate_signature:
            with self._reload_lock:
                if (signature := self._get_gate_signature()) != self._gate_signature:
                    self._reload_gate(self._gate_path)
                    self._gate_signature = signature
        return self._mode

    def _get_gate_signature(self) -> tuple[int, ...] | None:
        try:
            status = self._gate_path.stat() if self._gate_path else None
        except OSError:
            return None
        return status and (status.st_ino, status.st_mtime_ns, status.st_size)

    def _reload_gate(self, path: Path) -> None:
        try:
            collector = self._create_collector(gate := Gate.load(path), has_log=bool(self._recorder.log))
            if self._recorder.log:
                self._recorder.log.update_plan(self._backend, collector.complete_plan)
        except (InputError, OSError) as error:
            logger.warning("The changed gate file cannot be used, so the previous gate continues: %s", error)
        else:
            self._activate_mode(gate, collector)
            logger.info("Loaded the changed gate file %s.", path)


def _validate_range(name: str, value: object, is_valid: bool, valid_range: str) -> None:
    if not is_valid:
        raise InputError(f"{name} must be {valid_range}, got {value!r:.40}", field=name)


def _validate_deadline(seconds: float) -> float:
    valid_range = f"in (0, {MAX_DEADLINE_SECONDS}] seconds"
    _validate_range("deadline", seconds, 0 < seconds <= MAX_DEADLINE_SECONDS, valid_range)
    return seconds
