import os
import threading

import numpy as np
import pytest

from misclick.utils import jit


@pytest.fixture
def clock(monkeypatch):
    """The monotonic time that `jit` reads, as a list of one value."""
    now = [1_000.0]
    monkeypatch.setattr(jit, "monotonic", lambda: now[0])
    return now


def register_counting_kernel(compiler, monkeypatch):
    """Return a kernel that costs 10 ms per element, and the list of the functions that were compiled."""
    compiled = []
    monkeypatch.setattr(
        jit, "compile_cached", lambda **_: lambda function: compiled.append(function) or function
    )
    return compiler.register_kernel(seconds_per_element=0.01)(lambda values: values.sum()), compiled


def test_infrequent_calls_are_never_compiled(clock, monkeypatch):
    kernel, compiled = register_counting_kernel(jit.TieredCompiler(), monkeypatch)
    for _ in range(1_000):
        assert kernel(np.ones(1)) == 1
        clock[0] += 0.5
    assert not compiled


@pytest.mark.parametrize(("element_count", "call_count"), [(1, 30), (30, 1)])
def test_frequent_or_large_calls_are_compiled_once(clock, monkeypatch, element_count, call_count):
    kernel, compiled = register_counting_kernel(jit.TieredCompiler(), monkeypatch)
    for _ in range(call_count):
        assert kernel(np.ones(element_count)) == element_count
    assert len(compiled) == 1
    clock[0] += 1_000
    kernel(np.ones(1))
    assert len(compiled) == 1


@pytest.fixture
def blocked_compilation(monkeypatch):
    """Events: a compilation sets the first, and waits for the second. Compiled kernels return "compiled"."""
    has_started, may_finish = threading.Event(), threading.Event()

    def run_compiled(values):
        has_started.set()
        assert may_finish.wait(30)
        return "compiled"

    monkeypatch.setattr(jit, "compile_cached", lambda **_: lambda function: run_compiled)
    yield has_started, may_finish
    may_finish.set()


def test_small_calls_do_not_wait_for_a_background_compilation(clock, blocked_compilation):
    (has_started, may_finish), compiler = blocked_compilation, jit.TieredCompiler()
    kernel = compiler.register_kernel(seconds_per_element=0.01)(lambda values: "interpreted")
    compiler.enable_background_compilation(lambda: kernel(np.ones(1)))
    assert {kernel(np.ones(1)) for _ in range(30)} == {"interpreted"}
    assert has_started.wait(30)
    assert kernel(np.ones(1)) == "interpreted"
    may_finish.set()
    compiler._warm_up_thread.join()
    assert kernel(np.ones(1)) == "compiled"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fork_waits_for_a_compilation(blocked_compilation):
    has_started, may_finish = blocked_compilation
    kernel = jit.TieredCompiler().register_kernel(seconds_per_element=1)(lambda values: "interpreted")
    threading.Thread(target=kernel, args=[np.ones(1)]).start()
    assert has_started.wait(30)
    threading.Timer(0.1, may_finish.set).start()
    if not (process_id := os.fork()):
        os._exit(0 if may_finish.is_set() else 1)
    assert os.waitpid(process_id, 0)[1] == 0
