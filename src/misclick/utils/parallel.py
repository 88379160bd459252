"""A parallel map whose results do not depend on the number of workers."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numba
from threadpoolctl import threadpool_limits

Job = TypeVar("Job")
Result = TypeVar("Result")

_MEMORY_BUDGET_BYTES = 1_500_000_000
"""The number of workers is reduced to keep their total working memory within this budget."""
_MIN_JOBS_PER_CORE = 3
_core_limit: ContextVar[int | None] = ContextVar("cores", default=None)
_worker_function: ContextVar[Callable[[Any], Any]] = ContextVar("inherited")


@contextmanager
def limit_to_one_core() -> Iterator[None]:
    token = _core_limit.set(1)
    try:
        yield
    finally:
        _core_limit.reset(token)


def limit_blas_threads() -> threadpool_limits:
    """Limit BLAS to one thread, to avoid oversubscription and rounding that depends on the core count."""
    # SciPy has its own copy of BLAS, and only a loaded library can be limited.
    import scipy.linalg  # noqa: F401

    return threadpool_limits(1)


def parallel_map(
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    on_progress: Callable[[int], None] = lambda steps: None,
    may_fork: bool = False,
    job_bytes: int = 1,
) -> Iterator[Result]:
    """Yield `function(job)` in the order of `jobs`, with a bounded number of jobs submitted ahead.

    Args:
       function: The function to apply.
       jobs: Its arguments.
       on_progress: Called with 1 after each job.
       may_fork: Use forked processes where that is safe, for jobs that hold the GIL.
       job_bytes: The working memory of one job.
    """
    worker_count = min(_get_core_count(), len(jobs))
    if "NUMBA_NUM_THREADS" not in os.environ:
        worker_count = min(worker_count, max(2, _MEMORY_BUDGET_BYTES // job_bytes))
    if worker_count <= 1:
        for job in jobs:
            yield function(job)
            on_progress(1)
        return
    pool: AbstractContextManager[Executor]
    if may_fork and _can_fork():
        # The first job loads and compiles what every worker then inherits.
        yield function(jobs[0])
        on_progress(1)
        pool, function, jobs = _open_fork_pool(function, worker_count), _run_worker_function, jobs[1:]
    else:
        pool = ThreadPoolExecutor(worker_count)
    pending_futures: deque[Future[Result]] = deque()
    with pool as executor:
        for job in jobs:
            pending_futures.append(executor.submit(function, job))
            pending_futures[-1].add_done_callback(lambda _: on_progress(1))
            if len(pending_futures) > worker_count + 1:
                yield pending_futures.popleft().result()
        yield from (future.result() for future in pending_futures)


def can_fork_per_job(job_count: int, job_bytes: int) -> bool:
    """Return whether `fork_map` is safe, keeps every core busy, and fits the memory budget."""
    core_count = _get_core_count()
    return (
        1 < core_count <= job_count // _MIN_JOBS_PER_CORE
        and core_count * job_bytes <= _MEMORY_BUDGET_BYTES
        and _can_fork()
    )


def fork_map(
    function: Callable[[int], Result], costs: Sequence[int], on_progress: Callable[[int], None]
) -> list[Result]:
    """Return `function(index)` for each index of `costs`, from forked workers that each use one core.

    Unlike a `parallel_map` inside each job, this also overlaps the jobs' serial parts. The cheapest job runs first,
    in this process, and then the others in descending order of cost. `function` must not use Polars, whose thread
    pool does not survive a fork.
    """
    *others, cheapest = sorted(range(len(costs)), key=lambda index: -costs[index])
    order = [cheapest, *others]
    results = dict(zip(order, parallel_map(function, order, on_progress, may_fork=True), strict=True))
    return [results[index] for index in range(len(costs))]


def _get_core_count() -> int:
    return _core_limit.get() or int(numba.config.NUMBA_NUM_THREADS)


def _can_fork() -> bool:
    """Return whether forking is safe: on Linux, with no other thread that could hold a lock."""
    is_single_threaded = threading.active_count() == 1
    return sys.platform == "linux" and is_single_threaded and not multiprocessing.current_process().daemon


@contextmanager
def _open_fork_pool(function: Callable[[Job], Result], worker_count: int) -> Iterator[Executor]:
    """Yield a pool whose workers are killed on an error or interrupt, without waiting for their jobs."""
    context, other_children = multiprocessing.get_context("fork"), set(multiprocessing.active_children())
    with ProcessPoolExecutor(worker_count, context, _initialize_worker, (function,)) as pool:
        # Python also warns of the idle threads of BLAS and Polars, which the workers do not use.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pool.submit(int)
        workers = set(multiprocessing.active_children()) - other_children
        try:
            yield pool
        except BaseException:
            for worker in workers:
                worker.kill()
            raise


def _initialize_worker(function: Callable[[Job], Result]) -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    _worker_function.set(function)
    _core_limit.set(1)
    # Garbage collection would otherwise traverse, and so copy, every page of inherited objects.
    gc.freeze()
    # Freeing a block just under 32 MiB raises glibc's mmap and trim thresholds, so that NumPy's temporary arrays
    # reuse heap pages instead of faulting in new ones.
    bytes(31 * 2**20)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_worker_function(job: object) -> Any:
    return _worker_function.get()(job)
