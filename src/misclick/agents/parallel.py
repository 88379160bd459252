"""Run calls in other threads, and collect their answers."""

import heapq
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from misclick.agents.backend import Answer

Result = TypeVar("Result")
IndexedAnswers = Sequence[tuple[int, Answer]]
"""The answers of one API call, each with its request's index."""


class WorkResult(NamedTuple):
    answers: IndexedAnswers
    follow_ups: Sequence["Work"] = ()
    """Work to submit now that these answers have arrived."""


Work = Callable[[], WorkResult]


class PriorityThreadPool:
    """A thread pool that starts the queued task with the lowest `priority` first, and ties in submission order."""

    def __init__(self, thread_count: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(thread_count, name)
        self._queue: list[tuple[int, int, Callable[[], Any], Future[Any]]] = []
        self._sequence_numbers, self._lock = itertools.count(), threading.Lock()

    def submit_task(self, priority: int, task: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            heapq.heappush(self._queue, (priority, next(self._sequence_numbers), task, future))
        self._pool.submit(self._run_next_task)
        return future

    def close(self) -> None:
        """Reject new tasks. The threads exit when the queue is empty."""
        self._pool.shutdown(wait=False)

    def _run_next_task(self) -> None:
        with self._lock:
            _, _, task, future = heapq.heappop(self._queue)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)


def iter_completed(
    submit: Callable[[Work], Future[WorkResult]], work: Iterable[Work]
) -> Iterator[IndexedAnswers]:
    """Yield replies in completion order. An error is raised last, so that no paid reply is lost."""
    completed: SimpleQueue[Future[WorkResult]] = SimpleQueue()
    running: set[Future[WorkResult]] = set()
    errors = []

    def submit_all(work_items: Iterable[Work]) -> None:
        for future in map(submit, work_items):
            running.add(future)
            future.add_done_callback(completed.put)

    try:
        submit_all(work)
        while running:
            running.remove(future := completed.get())
            if error := future.exception():
                errors.append(error)
            else:
                if reply := future.result().answers:
                    yield reply
                submit_all(future.result().follow_ups)
    finally:
        for future in running:
            future.cancel()
    if errors:
        raise errors[0]
