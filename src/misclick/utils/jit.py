"""Numba compilation: at the first call, or only once a kernel is hot. Importing this module does not import Numba."""

import logging
import threading
from collections.abc import Callable
from functools import wraps
from time import monotonic
from typing import Any, TypeVar, cast

import numpy as np

from misclick.utils.forking import ForkAware

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_INTERPRETED_SECONDS = 0.2
"""About half the time that it takes to import Numba and load cached kernels."""
_HALF_LIFE_SECONDS = 1.0

logger = logging.getLogger(__name__)


def compile_cached(**options: Any) -> Callable[[Function], Function]:
    """Return `njit(**options)` with a disk cache, or without one if Numba finds no writable directory."""
    from numba import njit

    def decorate(function: Function) -> Function:
        try:
            return cast(Function, njit(cache=True, **options)(function))
        except RuntimeError:
            return cast(Function, njit(**options)(function))

    return decorate


class TieredCompiler(ForkAware):
    """Runs kernels in the interpreter until they are hot, and compiled from then on.

    An agent that makes a few decisions a second thus never imports Numba and never waits for a compilation.
    The kernels are hot once their estimated recent time in the interpreter exceeds `_MAX_INTERPRETED_SECONDS`.

    Attributes:
        is_hot: Whether calls use compiled code. Set it to skip the interpreter.
    """

    def __init__(self) -> None:
        self.is_hot = False
        self._recent_seconds = self._last_call_time = 0.0
        self._unregistered_helpers: list[Callable[..., Any]] = []
        self._warm_up: Callable[[], None] | None = None
        self._warm_up_thread: threading.Thread | None = None
        self._lock, self._warm_up_permit = threading.Lock(), threading.Lock()
        self.register_for_fork()

    def enable_background_compilation(self, warm_up: Callable[[], None]) -> None:
        """Compile in another thread once the kernels are hot, and interpret small calls until it ends.

        Without a cache, compilation takes seconds, which a caller with a timeout must not wait for.
        `warm_up` calls the kernels to compile.
        """
        self._warm_up = warm_up

    def prepare_fork(self) -> None:
        """Wait for a compilation, since the child would inherit Numba's locks without their thread."""
        self._lock.acquire()

    def resume_parent(self) -> None:
        self._lock.release()

    def reset_child(self) -> None:
        self._warm_up_thread, self._warm_up_permit = None, threading.Lock()
        self._lock.release()

    def register_kernel(
        self, seconds_per_element: float, nogil: bool = True
    ) -> Callable[[Function], Function]:
        """Return a decorator for a kernel that takes `seconds_per_element` of its first argument to interpret.

        Numba's cache tracks only the kernel's own file, so the constants and helpers that it uses belong there.
        A kernel that usually runs for microseconds sets `nogil` to False: with another busy thread, regaining the
        GIL takes milliseconds.
        """

        def decorate(function: Function) -> Function:
            compiled: Callable[..., Any] | None = None

            @wraps(function)
            def run_kernel(*arguments: Any) -> Any:
                nonlocal compiled
                if not (self.is_hot or self._record_work(arguments[0].size * seconds_per_element)):
                    with np.errstate(all="ignore"):
                        return function(*arguments)
                if compiled is None:
                    with self._lock:
                        # Numba compiles at the first call.
                        dispatcher = compiled or self._create_dispatcher(function, nogil)
                        result = dispatcher(*arguments)
                        compiled = dispatcher
                    return result
                return compiled(*arguments)

            return cast(Function, run_kernel)

        return decorate

    def register_helper(self, function: Function) -> Function:
        """Let kernels call `function`, which remains a plain function."""
        self._unregistered_helpers.append(function)
        return function

    def _record_work(self, seconds: float) -> bool:
        """Add `seconds` to the decaying total, and return whether this call uses compiled code."""
        if threading.current_thread() is self._warm_up_thread:
            return True
        now = monotonic()
        decay = 0.5 ** (max(now - self._last_call_time, 0) / _HALF_LIFE_SECONDS)
        self._recent_seconds, self._last_call_time = self._recent_seconds * decay + seconds, now
        if self._recent_seconds <= _MAX_INTERPRETED_SECONDS:
            return False
        if self._warm_up is None:
            logger.info("Switching to compiled kernels. Their first use after installation takes seconds.")
            self.is_hot = True
        elif self._warm_up_permit.acquire(blocking=False):
            self._warm_up_thread = threading.Thread(None, self._run_warm_up, "compile", [self._warm_up])
            self._warm_up_thread.start()
        return self.is_hot or seconds > _MAX_INTERPRETED_SECONDS

    def _run_warm_up(self, warm_up: Callable[[], None]) -> None:
        warm_up()
        self.is_hot = True

    def _create_dispatcher(self, function: Function, nogil: bool) -> Function:
        from numba.extending import register_jitable

        while self._unregistered_helpers:
            register_jitable(error_model="numpy", forceinline=True)(self._unregistered_helpers.pop())
        return compile_cached(error_model="numpy", nogil=nogil)(function)


tiered_compiler = TieredCompiler()
