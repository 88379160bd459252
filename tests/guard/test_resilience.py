"""A guard keeps working, or says why it cannot."""

import errno
import json
import multiprocessing
import os
import sqlite3
import subprocess
import sys
import threading
from contextvars import ContextVar

import pytest
from support.mock_backend import MockBackend, find_red_centre

import misclick
from misclick import Guard, InputError
from misclick.guard.worker_pool import MAX_QUEUE_SIZE
from misclick.records.readers.loading import read_records
from misclick.utils.jit import tiered_compiler

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="POSIX processes and locks")


@pytest.fixture
def release_event():
    yield (event := threading.Event())
    event.set()


def find_target(image, instruction):
    return find_red_centre(image)


async def find_target_async(image, instruction):
    return find_red_centre(image)


def test_checks_work_after_a_call_hangs(mock_gate, confident_record, release_event, tmp_path):
    backend = MockBackend(intercept=lambda _: len(backend.requests) == 1 and release_event.wait() and None)
    with Guard(mock_gate, backend, log=tmp_path / "log") as guard:
        assert (
            guard.check(confident_record.image, confident_record.instruction, deadline=0.2).cause == "timeout"
        )
        assert [
            guard.check(confident_record.image, confident_record.instruction).cause for _ in range(3)
        ] == ["confident"] * 3
        assert guard.find_health_problems() == []
    assert len(list(read_records(tmp_path / "log"))) == 4


def test_agent_with_concurrency_one_stays_on_one_thread(confident_record, tmp_path):
    thread_ids, variable = set(), ContextVar("credentials")

    def record_thread(image, instruction):
        thread_ids.add((threading.get_ident(), variable.get()))
        return find_red_centre(image)

    variable.set("secret")
    with Guard(misclick.load_starter_gate(), record_thread, log=tmp_path / "log") as guard:
        for _ in range(20):
            guard.check(confident_record.image, confident_record.instruction)
    assert [value for _, value in thread_ids] == ["secret"]


def test_health_fails_while_the_model_fails(mock_gate, confident_record):
    backend = MockBackend(intercept=lambda _: 1 / 0)
    with Guard(mock_gate, backend) as guard:
        for _ in range(5):
            guard.check(confident_record.image, confident_record.instruction)
        assert guard.find_health_problems() == ["the last 5 checks failed or timed out"]
        backend.intercept = None
        guard.check(confident_record.image, confident_record.instruction)
        assert guard.find_health_problems() == []


def test_worker_survives_an_agent_that_exits(confident_record, tmp_path):
    backend = MockBackend(intercept=lambda _: len(backend.requests) == 1 and sys.exit())
    with Guard(model=backend, shadow=True, log=tmp_path / "log") as guard:
        for _ in range(2):
            guard.check(confident_record.image, confident_record.instruction, (5, 5))
    assert (guard.counts["log", "failed"], guard.counts["log", "written"]) == (1, 1)


def test_full_disk_fails_health_and_warns(confident_record, tmp_path, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Guard(model=MockBackend(), shadow=True, log=tmp_path / "log") as guard:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", raise_disk_full)
            assert guard.check(confident_record.image, confident_record.instruction, (5, 5)).execute
            guard.flush()
            assert guard.find_health_problems()
        assert "No space left" in caplog.text
        guard.check(confident_record.image, confident_record.instruction, (5, 5))
        guard.flush()
        assert guard.find_health_problems() == []


def test_full_queue_warns_and_counts_dropped_entries(confident_record, release_event, tmp_path, caplog):
    backend = MockBackend(intercept=lambda _: release_event.wait() and None)
    with Guard(model=backend, shadow=True, log=tmp_path / "log") as guard:
        for _ in range(MAX_QUEUE_SIZE + 10):
            assert guard.check(confident_record.image, confident_record.instruction, (5, 5)).execute
        release_event.set()
    assert caplog.text.count("not logged") == 1
    assert guard.counts["log", "dropped"] in (9, 10)
    assert guard.counts["log", "dropped"] + guard.counts["log", "written"] == MAX_QUEUE_SIZE + 10


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("agent", "concurrency"), [(find_target, 1), (find_target_async, 2)])
def test_forked_processes_share_the_guard(agent, concurrency, confident_record, tmp_path):
    def check_and_report():
        decision = guard.check(confident_record.image, confident_record.instruction)
        assert decision.execute
        guard.report(decision.id, True)
        assert guard.flush()

    backend = misclick.connect(agent, concurrency=concurrency)
    with Guard(misclick.load_starter_gate(), backend, log=tmp_path / "log", deadline=10) as guard:
        check_and_report()
        children = [multiprocessing.get_context("fork").Process(target=check_and_report) for _ in range(2)]
        for child in children:
            child.start()
        check_and_report()
        for child in children:
            child.join()
        assert ([child.exitcode for child in children], guard.alarm.outcomes) == ([0, 0], 4)
    backend.close()
    assert len(list(read_records(tmp_path / "log"))) == 4


@needs_fork
def test_opening_the_state_again_keeps_the_first_guards_locks(gate_file, mock_gate, confident_record):
    """Without the locks, another process takes itself for the last user, and deletes the write-ahead log."""
    state_path = gate_file.with_suffix(".json.state")
    script = (
        "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('SELECT * FROM alarms'); c.close()"
    )
    with Guard(gate_file) as guard:
        guard.decide(confident_record)
        Guard(gate_file).close()
        misclick.alarm_status(gate_file)
        with pytest.raises(InputError):
            mock_gate.save(state_path)
        subprocess.run([sys.executable, "-S", "-c", script, state_path], check=True)
        assert gate_file.with_suffix(".json.state-wal").exists()


def test_state_never_replaces_another_file(gate_file, tmp_path):
    connection = sqlite3.connect(database_path := tmp_path / "other.db")
    connection.execute("CREATE TABLE orders (id)")
    connection.close()
    for path in gate_file, database_path:
        content = path.read_bytes()
        with pytest.raises(InputError):
            Guard(gate_file, state=path)
        assert path.read_bytes() == content


def test_ask_leaves_no_thread_of_an_async_agent(confident_record, monkeypatch):
    # A background compilation would be another new thread.
    monkeypatch.setattr(tiered_compiler, "is_hot", True)
    previous_threads = set(threading.enumerate())
    for _ in range(5):
        assert (
            misclick.load_starter_gate()
            .ask(find_target_async, confident_record.image, confident_record.instruction)
            .execute
        )
    for thread in set(threading.enumerate()) - previous_threads:
        thread.join(5)
        assert not thread.is_alive()


def test_backend_is_not_described_for_each_click(mock_gate, confident_record):
    with Guard(mock_gate, backend := MockBackend()) as guard:
        backend.describe = lambda: pytest.fail("describe() may hash the weights")
        assert guard.check(confident_record.image, confident_record.instruction).execute


def test_stopped_click_is_recorded_as_deferred(mock_gate, confident_record, tmp_path):
    with Guard(mock_gate, MockBackend(), log=tmp_path / "log", audit_share=1) as guard:
        with guard.start_check(confident_record.image, confident_record.instruction) as pending:
            assert pending.decision.execute
            pending.defer("page_changed", "the row moved")
        guard.report(pending.decision.id, False)
        assert guard.alarm.outcomes == 0
    extra = json.loads((tmp_path / "log/items.jsonl").read_text())["extra"]
    assert (extra["decision"]["cause"], "audit" in extra) == ("page_changed", False)
    assert [key for key in guard.counts if key[0] == "decision"] == [("decision", "defer", "page_changed")]
    assert [entry.decision for entry in guard.list_recent_decisions()] == [pending.decision]
    assert "the row moved" in pending.decision.feedback
