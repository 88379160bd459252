import threading

import pytest

from misclick.agents.parallel import PriorityThreadPool


def test_queued_tasks_start_by_priority_and_then_in_submission_order():
    pool, is_released, order = PriorityThreadPool(1, "test"), threading.Event(), []
    pool.submit_task(-1, is_released.wait)
    futures = [
        pool.submit_task(priority, lambda name=name: order.append(name))
        for priority, name in ((2, "d"), (1, "b"), (0, "a"), (1, "c"), (0, "cancelled"))
    ]
    futures.pop().cancel()
    failure = pool.submit_task(3, lambda: 1 / 0)
    is_released.set()
    with pytest.raises(ZeroDivisionError):
        failure.result()
    pool.close()
    assert order == ["a", "b", "c", "d"]
