"""Make the planned calls of some items on a backend. The executors, the gate and the guard share this loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from misclick.agents.backend import Backend, Request, SupportsGroupedReplies
from misclick.agents.parallel import IndexedAnswers
from misclick.agents.screenshots import IMAGE_READ_ERRORS
from misclick.capturing.item_state import ItemState, build_unreadable_call
from misclick.capturing.planner import CallPlan
from misclick.records.runs.schema import Call


def complete_items(backend: Backend, plan: CallPlan, item_states: Sequence[ItemState]) -> None:
    """Make every call that these items lack, in memory. `ItemState.build_record` then has the answers."""
    for _ in iter_calls(backend, plan, item_states):
        pass


def iter_calls(
    backend: Backend,
    plan: CallPlan,
    item_states: Sequence[ItemState],
    should_continue: Callable[[], bool] = lambda: True,
) -> Iterator[Call]:
    """Yield each call after adding it to its item. `should_continue` is checked before each round."""
    return (call for reply in iter_call_groups(backend, plan, item_states, should_continue) for call in reply)


def iter_call_groups(
    backend: Backend,
    plan: CallPlan,
    item_states: Sequence[ItemState],
    should_continue: Callable[[], bool] = lambda: True,
) -> Iterator[list[Call]]:
    """Yield the calls of `iter_calls` grouped by API call, so that they are stored atomically."""
    while True:
        for item_state in item_states:
            for call in plan.get_derived_calls(item_state):
                item_state.add_call(call)
                yield [call]
        planned_calls = [
            planned_call for item_state in item_states for planned_call in plan.get_ready_calls(item_state)
        ]
        if not planned_calls or not should_continue():
            return
        for screenshot in {planned_call.item_state.screenshot for planned_call in planned_calls}:
            try:
                # An API may be sent the file as it is.
                screenshot.validate_file() if backend.interface == "api" else screenshot.load_image()
            except IMAGE_READ_ERRORS as error:
                for item_state in (
                    item_state for item_state in item_states if item_state.screenshot is screenshot
                ):
                    item_state.add_call(call := build_unreadable_call(item_state.item.id, error))
                    yield [call]
                planned_calls = [
                    planned_call
                    for planned_call in planned_calls
                    if planned_call.item_state.screenshot is not screenshot
                ]
                item_states = [
                    item_state for item_state in item_states if item_state.screenshot is not screenshot
                ]
        pending_calls = dict(enumerate(planned_calls))
        for reply in (
            _iter_replies(backend, [planned_call.request for planned_call in planned_calls])
            if planned_calls
            else ()
        ):
            calls = []
            for index, answer in reply:
                planned_call = pending_calls.pop(index)
                calls.append(planned_call.build_call(answer, plan.profile))
                planned_call.item_state.add_call(calls[-1])
            yield calls
        if pending_calls and should_continue():
            raise RuntimeError(
                f"the backend left {len(pending_calls)} of {len(planned_calls)} requests without an answer"
            )


def _iter_replies(backend: Backend, requests: Sequence[Request]) -> Iterable[IndexedAnswers]:
    if isinstance(backend, SupportsGroupedReplies):
        return backend.iter_replies(requests)
    return ([pair] for pair in backend.answer(requests))
