"""Collect the evidence for a click from live models, one round of the gate's cascade at a time."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol

import msgspec
from PIL.Image import Image

from misclick.agents.backend import Answer, Backend, Request, SupportsClose
from misclick.agents.connect import Model, connect, get_model_name
from misclick.agents.profiles import Profile
from misclick.agents.screenshots import IMAGE_READ_ERRORS, Screenshot, format_image_error
from misclick.capturing.calls import iter_calls
from misclick.capturing.item_state import ItemState
from misclick.capturing.planner import CallPlan, get_required_inputs, override_config
from misclick.errors import InputError
from misclick.gate.decision import Decision
from misclick.gate.signals import Round
from misclick.records.inputs import DEFAULT_CALLS, INPUTS, MODEL_INPUTS
from misclick.records.runs.item_calls import ItemCalls
from misclick.records.runs.schema import COUNTED_SOURCES, Call, CaptureConfig, Manifest
from misclick.records.schema import MAX_REVIEWERS, Item, Point, Record, Response, Review
from misclick.records.validation import MAX_COORDINATE
from misclick.scores.discovery import get_all_methods, validate_method_names
from misclick.utils.redaction import redact_secrets

MAX_INSTRUCTION_LENGTH = 20_000
_REVIEWER_TIME_FRACTION = 0.5
"""A round waits this fraction of the remaining time for its reviewers, so later rounds can still run."""
_GREEDY_INPUTS = frozenset({"click", "size", "tokens", "logprobs", "entropies"})
"""The inputs that cost no further call."""

ScreenshotSource = Image | bytes | str | Path | Screenshot
EvidenceCallback = Callable[[Record], None]
ReviewSubmitter = Callable[[str, Callable[[], ItemState], float], futures.Future[ItemState] | None]
"""Starts a function for the named reviewer with a deadline, or returns None if it is overloaded."""

logger = logging.getLogger(__name__)


class RoundPolicy(Protocol):
    """The members of `Gate` that this module uses. `Gate.ask` imports this module."""

    settings: dict[str, Any]
    reviewers: tuple[str, ...]
    is_starter: bool

    def get_rounds(self, risk: float | None = None, proposed: bool = False) -> list[Round]: ...

    def decide_round(
        self, record: Record, round_count: int, risk: float | None = None, proposed: bool = False
    ) -> Decision | None: ...

    def find_mismatch(self, model: str | None, settings: Mapping[str, Any]) -> tuple[str, str] | None: ...


class NoModelBackend:
    """The backend for an agent that cannot be called. It observes only the proposed point."""

    name = "agent"
    profile = Profile(name="function", frame="pixels")
    interface: Literal["open", "api"] = "api"
    deterministic, concurrency = False, 8
    observes = frozenset({"click", "size"})

    def describe(self) -> dict[str, Any]:
        return {"kind": "none", "model": self.name}

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        return ((index, Answer(finish="failed", error="there is no model")) for index in range(len(requests)))


@dataclass
class LiveItem:
    """A screenshot and an instruction, with the calls made for them so far."""

    state: ItemState
    proposed_click: Point | None = None
    add_evidence: EvidenceCallback | None = None
    reviewer_states: dict[str, ItemState] = field(default_factory=dict)
    failed_reviewers: dict[str, str] = field(default_factory=dict)
    """The error of each reviewer that failed or timed out."""
    record: Record | None = None
    """The result of the last `build_record`."""

    @property
    def item_id(self) -> str:
        return str(self.state.item.id)

    @property
    def greedy_click(self) -> Point | None:
        return self.state.calls.greedy.click if self.state.calls.greedy else None

    def build_record(self) -> Record:
        record = self.state.build_record()
        record.reviewers = {name: Review(greedy=Response(status="failed")) for name in self.failed_reviewers}
        for name, reviewer_state in self.reviewer_states.items():
            answers = reviewer_state.build_record()
            record.reviewers[name] = Review(greedy=answers.greedy, zooms=answers.zooms)
        if self.add_evidence:
            self.add_evidence(record)
        self.record = record
        return record

    def list_model_calls(self) -> list[Call]:
        """Return the calls that were made to the model and the reviewers."""
        states = (self.state, *self.reviewer_states.values())
        calls = [call for state in states for call in state.calls.latest.values()]
        return [call for call in calls if not (call.given or call.copied)]

    def create_snapshot(self) -> "LiveItem":
        """Return a copy that a worker still running on this item does not change."""
        return replace(
            self,
            state=_copy_state(self.state),
            reviewer_states=self.reviewer_states.copy(),
            failed_reviewers=self.failed_reviewers.copy(),
        )


class EvidenceCollector:
    """Calls a model and its reviewers for one gate. Threads can share it.

    Args:
        gate: The gate, or None to collect only for a log.
        backend: The agent's model.
        reviewers: Other models, by name.
        methods: The methods whose inputs are collected, besides those that a fitted gate needs.
        submit_review: Runs a reviewer's calls. The default runs them in the calling thread.
    """

    def __init__(
        self,
        gate: RoundPolicy | None,
        backend: Backend,
        reviewers: Mapping[str, Backend],
        methods: Collection[str] | None = None,
        submit_review: ReviewSubmitter | None = None,
    ) -> None:
        self._gate, self.backend, self._reviewers = gate, backend, reviewers
        self._submit_review = submit_review or _run_review
        self._config = override_config(get_capture_config(gate) if gate else None)
        rounds = _list_all_rounds(gate) if gate else []
        self._reviewer_zoom_count = max([1, *(current.reviewer_zoom_count for current in rounds)])
        self._inputs = set(_GREEDY_INPUTS)
        if gate and not (gate.is_starter and methods is not None):
            self._inputs.update(name for current in rounds for name in (*current.needs, *current.counts))
            self._inputs &= INPUTS.keys()
        if methods is not None:
            self._inputs |= _get_method_inputs(methods, backend, self._config)
        else:
            self._inputs.update(("reviewers", "page", *(() if gate else ("zooms", "reviewer_zooms"))))
        self.complete_plan = CallPlan.from_inputs(backend, self._inputs, self._config)

    def create_item(
        self,
        screenshot: ScreenshotSource,
        instruction: str,
        click: Point | None,
        item_id: str | None = None,
        screen: str | None = None,
        add_evidence: EvidenceCallback | None = None,
    ) -> LiveItem:
        """Validate a check's arguments. `click` replaces the greedy answer; the default id is a hash."""
        if not isinstance(instruction, str) or not 0 < len(instruction.strip()) <= MAX_INSTRUCTION_LENGTH:
            problem = f"instruction must be a non-empty str of at most {MAX_INSTRUCTION_LENGTH:,} characters"
            raise InputError(f"{problem}, got {instruction!r:.60}", field="instruction")
        try:
            image = screenshot if isinstance(screenshot, Screenshot) else Screenshot.from_source(screenshot)
        except (*IMAGE_READ_ERRORS, TypeError) as error:
            remedy = "Pass a complete PNG or JPEG image."
            raise InputError(format_image_error(error), remedy, field="screenshot") from None
        item = Item(
            id=item_id or image.key[:16],
            instruction=_replace_surrogates(instruction),
            screen=None if screen is None else _replace_surrogates(str(screen)),
        )
        state = ItemState(item, image)
        if click is not None:
            state.set_proposed_click(click := validate_point(click), self.backend.profile)
        return LiveItem(state, click, add_evidence if "page" in self._inputs else None)

    def run_cascade(self, item: LiveItem, risk: float | None, deadline: float = math.inf) -> Decision:
        """Collect evidence until the gate decides. No call starts after `deadline`, a monotonic time."""
        assert self._gate
        needs: set[str] = set()
        is_proposed = item.proposed_click is not None
        for round_number, current_round in enumerate(self._gate.get_rounds(risk, is_proposed), 1):
            needs.update(current_round.model_needs)
            self.ask_model(item, needs, deadline)
            if item.state.calls.greedy is None:
                return Decision.deferred(item.item_id, "no_click", "the model was not called")
            if current_round.reviewer_needs:
                names = current_round.reviewers or self._reviewers
                self._ask_reviewers(item, names, current_round.reviewer_zoom_count, deadline)
            decision = self._gate.decide_round(item.build_record(), round_number, risk, is_proposed)
            logger.debug(
                "Item %s, round %d: %d calls so far, %s",
                item.item_id,
                round_number,
                len(item.list_model_calls()),
                f"{decision.cause} at p_error {decision.p_error:.3f}" if decision else "undecided",
            )
            if decision is not None:
                return decision
        raise AssertionError("the last round always decides")

    def iter_remaining_calls(self, item: LiveItem, timeout: float) -> Iterator[None]:
        """Make the calls that the cascade skipped, yielding after each source.

        A log needs every input for every item, because the cascade's calls depend on the item's difficulty.
        """
        for source in DEFAULT_CALLS:
            needs = [need for need in self._inputs if INPUTS[need].source in ("greedy", source)]
            if self.ask_model(item, needs):
                yield
        self._ask_reviewers(item, self._reviewers, self._reviewer_zoom_count, time.monotonic() + timeout)

    def ask_model(self, item: LiveItem, needs: Collection[str], deadline: float = math.inf) -> int:
        """Make the calls for `needs` that the item lacks, and return their number."""
        plan = CallPlan.from_inputs(self.backend, self._inputs.intersection(needs), self._config)
        return len(list(iter_calls(self.backend, plan, [item.state], lambda: time.monotonic() < deadline)))

    def _ask_reviewers(
        self, item: LiveItem, names: Collection[str], zoom_count: int, deadline: float
    ) -> None:
        """Ask the reviewers concurrently. One that fails or times out is not asked again for this item."""
        if "reviewers" not in self._inputs:
            return
        needs = ["click", "zooms"] if zoom_count and "reviewer_zooms" in self._inputs else ["click"]
        timeout = (deadline - time.monotonic()) * _REVIEWER_TIME_FRACTION
        deadline = time.monotonic() + timeout
        config = msgspec.structs.replace(CaptureConfig(), zooms=zoom_count)
        pending_reviews = {}
        for name in self._reviewers.keys() & set(names) - item.failed_reviewers.keys():
            backend = self._reviewers[name]
            state = item.reviewer_states.get(name) or ItemState(item.state.item, item.state.screenshot)
            if (plan := CallPlan.from_inputs(backend, needs, config)).get_ready_calls(state):
                review = partial(_complete_review, backend, plan, _copy_state(state), deadline)
                pending_reviews[name] = self._submit_review(name, review, deadline)
        futures.wait(filter(None, pending_reviews.values()), None if math.isinf(timeout) else timeout)
        for name, future in pending_reviews.items():
            if future is None or future.cancel() or not future.done():
                problem: str | None = f"no answer within {timeout:.3g} s"
            elif error := future.exception():
                problem = format_exception(error)
            else:
                item.reviewer_states[name] = future.result()
                problem = find_call_error(future.result())
            if problem:
                item.failed_reviewers[name] = problem
                logger.debug("The reviewer %s failed on item %s: %s", name, item.item_id, problem)


def ask_and_decide(
    gate: RoundPolicy,
    model: Model | None,
    screenshot: ScreenshotSource,
    instruction: str,
    click: Point | None,
    risk: float | None,
    reviewer: Model | Sequence[Model] | None = None,
) -> Decision:
    """Implement `Gate.ask`. Backends that are created here are closed before it returns."""
    for specifier in (model, *_list_models(reviewer)):
        if isinstance(specifier, str | PathLike):
            remedy = f"Create it once, with misclick.connect({str(specifier)!r}), and pass that."
            raise InputError("the gate needs a backend or a function, not a model's name", remedy)
    with ExitStack() as stack:
        backend = open_backend(model, stack)
        reviewers = open_reviewers(reviewer, stack)
        validate_reviewers(gate, reviewers)
        collector = EvidenceCollector(gate, backend, reviewers)
        item = collector.create_item(screenshot, instruction, click)
        if mismatch := find_backend_mismatch(gate, backend):
            return Decision.deferred(item.item_id, *mismatch, item.greedy_click)
        return collector.run_cascade(item, risk)


def open_backend(model: Model | None, stack: ExitStack) -> Backend:
    """Connect to `model`. `stack` closes the backend, unless `model` already is one."""
    backend: Backend = NoModelBackend() if model is None else connect(model)
    if backend is not model and isinstance(backend, SupportsClose):
        stack.callback(backend.close)
    return backend


def open_reviewers(reviewer: Model | Sequence[Model] | None, stack: ExitStack) -> dict[str, Backend]:
    """Connect to each reviewer, and return the backends under the names that `capture` gives their runs."""
    models = _list_models(reviewer)
    backends = [open_backend(model, stack) for model in models]
    names = [get_model_name(model) for model in models]
    if len(set(names)) < len(names) or len(names) > MAX_REVIEWERS:
        problem = f"reviewer must be at most {MAX_REVIEWERS} models with distinct names, got {names}"
        raise InputError(problem, field="reviewer")
    return dict(zip(names, backends, strict=True))


def validate_reviewers(gate: RoundPolicy, names: Collection[str]) -> None:
    """Raise `InputError` unless `names` has every reviewer that `gate` was fitted with."""
    if not set(gate.reviewers) <= set(names):
        problem = (
            f"reviewer must include {list(gate.reviewers)}, which the gate was fitted with, got {list(names)}"
        )
        raise InputError(problem, "Pass those models, or refit the gate.", field="reviewer")


def validate_point(click: Point) -> Point:
    """Return `click` as two floats, or raise `InputError`."""
    try:
        x, y = map(float, click)
        if abs(x) + abs(y) < MAX_COORDINATE:
            return x, y
    except (TypeError, ValueError):
        pass
    raise InputError(f"click must be a finite point (x, y) in pixels, got {click!r:.60}", field="click")


def get_capture_config(gate: RoundPolicy) -> CaptureConfig:
    """Return the settings with which the gate's calibration items were captured."""
    counts = {
        source: high for current in _list_all_rounds(gate) for source, (_, high) in current.counts.items()
    }
    sampling_options: dict[str, Any] = {
        name: gate.settings.get(name) or None for name in ("temperature", "top_p", "rewordings")
    }
    return override_config(
        None, **sampling_options, **{str(source): counts.get(source, 0) for source in COUNTED_SOURCES}
    )


def find_backend_mismatch(gate: RoundPolicy, backend: Backend) -> tuple[str, str] | None:
    """Return the cause and reason if `gate` was fitted for another backend.

    A gate fitted on a run has the backend's full description. One fitted on a record file has only its name.
    """
    if gate.is_starter:
        return None
    if not gate.settings:
        return gate.find_mismatch(get_model_name(backend), {})
    manifest = Manifest(
        model="",
        dataset="",
        backend=backend.describe(),
        profile=backend.profile.describe(),
        settings=get_capture_config(gate),
    )
    return gate.find_mismatch(None, manifest.get_compatibility_fields())


def find_call_error(state: ItemState) -> str | None:
    """Return the error of the item's first failed call."""
    failed_calls = (call for call in state.calls.latest.values() if call.status == "failed")
    return next((call.answer.error or "unknown error" for call in failed_calls), None)


def format_exception(error: BaseException) -> str:
    return redact_secrets(f"{type(error).__name__}: {error}")


def _get_method_inputs(methods: Collection[str], backend: Backend, config: CaptureConfig) -> set[str]:
    """Return the inputs of `methods`, or raise `InputError` if `backend` cannot supply one."""
    validate_method_names(list(methods))
    all_methods = get_all_methods()
    external_inputs = {
        name: all_methods[name].needs - MODEL_INPUTS for name in methods if name in all_methods
    }
    model_methods = [name for name in methods if not external_inputs.get(name)]
    # No gate reads the hidden state, and it is large.
    return get_required_inputs(model_methods, backend, config).union(*external_inputs.values()) - {"hidden"}


def _list_all_rounds(gate: RoundPolicy) -> list[Round]:
    return [*gate.get_rounds(proposed=True), *gate.get_rounds()]


def _list_models(models: Model | Sequence[Model] | None) -> list[Model]:
    if isinstance(models, list | tuple):
        return list(models)
    return [] if models is None else [models]  # type: ignore[list-item]


def _run_review(name: str, review: Callable[[], ItemState], deadline: float) -> futures.Future[ItemState]:
    future: futures.Future[ItemState] = futures.Future()
    try:
        future.set_result(review())
    except Exception as error:
        future.set_exception(error)
    return future


def _complete_review(backend: Backend, plan: CallPlan, state: ItemState, deadline: float) -> ItemState:
    list(iter_calls(backend, plan, [state], lambda: time.monotonic() < deadline))
    return state


def _copy_state(state: ItemState) -> ItemState:
    calls = ItemCalls(state.calls.latest.copy().values())
    return replace(state, calls=calls, failed_slots=state.failed_slots.copy())


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
