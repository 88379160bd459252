import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from PIL import Image
from support.mock_backend import MockBackend

import misclick
from misclick import Guard, InputError
from misclick.agents.backend import Answer
from misclick.records.readers.loading import read_records


def test_sync_and_async_checks_match_gate_ask(mock_gate, mock_records):
    with Guard(mock_gate, MockBackend()) as guard:
        for record in mock_records[:40]:
            arguments = record.image, record.instruction
            expected = mock_gate.ask(MockBackend(), *arguments)
            for decision in guard.check(*arguments), asyncio.run(guard.check_async(*arguments)):
                if expected.calls < 16:  # Samples are drawn afresh.
                    assert decision.to_dict() | {"id": expected.id} == expected.to_dict()
        assert {action for _, action, _ in guard.counts} == {"click", "defer"}


def test_proposed_point_replaces_the_greedy_call(mock_run, confident_record):
    gate, backend = misclick.fit_gate(mock_run, 0.15, methods=["zoom_shift"], own_click=True), MockBackend()
    (x, y), arguments = confident_record.greedy.click, (confident_record.image, confident_record.instruction)
    with Guard(gate, backend) as guard:
        hit, miss = (
            guard.check(*arguments, (x + 1, y)),
            guard.check(*arguments, ((x + 80) % 160, (y + 50) % 100)),
        )
    assert (hit.action, hit.click, miss.action) == ("click", (x + 1, y), "defer")
    assert [request.picture.size for request in backend.requests] == [(80, 50)] * 2


@pytest.mark.parametrize(
    "methods",
    [
        ["p_true"],
        ["self_consistency"],
        ["msp", "zoom_shift"],
        None,
    ],
    ids=str,
)
def test_proposed_point_is_judged_under_any_methods(mock_run, confident_record, methods):
    with Guard(misclick.fit_gate(mock_run, 0.15, methods=methods), MockBackend()) as guard:
        decision = guard.check(
            confident_record.image, confident_record.instruction, confident_record.greedy.click
        )
    assert decision.cause in ("confident", "doubtful")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_unresponsive_model_defers_at_the_deadline(mock_gate, confident_record, asynchronous):
    release = threading.Event()
    with Guard(mock_gate, MockBackend(intercept=lambda _: release.wait() and None), deadline=0.05) as guard:
        arguments = confident_record.image, confident_record.instruction
        decision = asyncio.run(guard.check_async(*arguments)) if asynchronous else guard.check(*arguments)
        release.set()
    assert (decision.action, decision.cause) == ("defer", "timeout")


@pytest.mark.parametrize("fault", [lambda _: 1 / 0, lambda _: Answer(finish="failed", error="500")])
def test_failing_model_defers(mock_gate, confident_record, fault):
    with Guard(mock_gate, MockBackend(intercept=fault)) as guard:
        decision = guard.check(confident_record.image, confident_record.instruction)
    assert (decision.action, decision.cause) == ("defer", "failed")


def test_shadow_mode_does_not_block_and_logs_a_run(confident_record, tmp_path):
    release = threading.Event()
    backend = MockBackend(intercept=lambda _: release.wait() and None)
    with Guard(model=backend, shadow=True, log=tmp_path / "log") as guard:
        decision = guard.check(confident_record.image, confident_record.instruction, (3, 4))
        release.set()
        guard.report(decision.id, False)
    assert (decision.action, decision.click, decision.cause) == ("click", (3, 4), "shadow")
    (record,) = read_records(tmp_path / "log")
    assert (record.id, record.greedy.click, len(record.zooms)) == (decision.id, (3, 4), 1)
    assert Image.open(record.image).tobytes() == Image.open(confident_record.image).tobytes()
    assert json.loads((tmp_path / "log/outcomes.jsonl").read_text())["correct"] is False
    assert record.correct is None, "reported outcomes are no random sample"


def test_shadow_mode_counts_the_gates_decisions(mock_gate, mock_records):
    with Guard(mock_gate, MockBackend(), shadow=True) as guard:
        assert all(guard.check(record.image, record.instruction).execute for record in mock_records[:40])
    assert {action for kind, action, _ in guard.counts if kind == "shadow"} == {"click", "defer"}


def test_nothing_is_logged_without_a_log_directory(gate_file, confident_record, monkeypatch):
    monkeypatch.chdir(gate_file.parent)
    with Guard(gate_file, MockBackend()) as guard:
        guard.check(confident_record.image, confident_record.instruction)
    assert sorted(path.name for path in gate_file.parent.iterdir()) == ["gate.json", "gate.json.state"]
    assert confident_record.instruction.encode() not in gate_file.with_suffix(".json.state").read_bytes()


def test_log_stops_at_its_size_limit_and_clicks_continue(mock_records, tmp_path):
    with Guard(model=MockBackend(), shadow=True, log=tmp_path / "log", log_megabytes=0.02) as guard:
        assert all(
            guard.check(record.image, record.instruction, (5, 5)).execute for record in mock_records[:40]
        )
        assert guard.flush()
        assert guard.log_is_full
    log_paths = [
        path for path in (tmp_path / "log").rglob("*") if path.is_file() and "state" not in path.name
    ]
    assert sum(path.stat().st_size for path in log_paths) <= 20_000
    assert 0 < len(list(read_records(tmp_path / "log"))) < 40


def test_threads_share_a_guard_and_its_log(mock_gate, mock_records, tmp_path):
    with (
        Guard(mock_gate, MockBackend(concurrency=3), log=tmp_path / "log") as guard,
        ThreadPoolExecutor(6) as pool,
    ):
        decisions = list(
            pool.map(lambda record: guard.check(record.image, record.instruction), mock_records[:30])
        )
    assert {record.id for record in read_records(tmp_path / "log")} == {record.id for record in decisions}


def report_misses_until_stale(guard, record):
    """Return the first deferral. All clicks are on one screen."""
    for index in range(61):
        decision = guard.decide(replace(record, id=index))
        if not decision.execute:
            return decision
        guard.report(decision.id, False)
    raise AssertionError("60 misses did not make the certificate stale")


def test_stale_gate_defers_across_restarts_until_reset(gate_file, confident_record, cli):
    with Guard(gate_file) as guard:
        assert report_misses_until_stale(guard, confident_record).cause == "stale"
    with Guard(gate_file) as guard, Guard(gate_file, defer_when_stale=False) as warn_only_guard:
        assert guard.decide(confident_record).cause == "stale"
        assert warn_only_guard.decide(confident_record).execute
        assert warn_only_guard.alarm.stale
        assert "STALE" in cli("gate", "alarm", gate_file).out
        assert "no alarm" in cli("gate", "alarm", gate_file, "--reset").out
        assert guard.decide(confident_record).execute


def test_running_guard_loads_a_refitted_gate(gate_file, mock_run, confident_record, cli):
    with Guard(gate_file) as guard:
        report_misses_until_stale(guard, confident_record)
        (refitted_gate := misclick.fit_gate(mock_run, 0.2)).save(gate_file)
        assert "no alarm" in cli("gate", "alarm", gate_file).out
        assert (guard.alarm.stale, guard.gate.fingerprint) == (False, refitted_gate.fingerprint)
        assert guard.decide(confident_record).execute


def test_damaged_gate_file_leaves_the_previous_gate(gate_file, confident_record, caplog):
    with Guard(gate_file) as guard:
        gate_file.write_text("{")
        assert all(guard.decide(confident_record).execute for _ in range(2))
    assert caplog.text.count("previous gate continues") == 1


def test_every_outcome_counts_across_replicas(gate_file, confident_record):
    with (
        Guard(gate_file, defer_when_stale=False) as first,
        Guard(gate_file, defer_when_stale=False) as second,
    ):
        for index in range(199):
            guard = (first, second)[index % 2]
            decision = guard.decide(replace(confident_record, id=index, screen=f"page {index % 8}"))
            guard.report(decision.id, False)
        assert (first.alarm.outcomes, first.alarm.misses, first.alarm.stale) == (199, 199, True)
        assert (decision.execute, decision.certified) == (True, False)


def test_repeated_job_of_correct_steps_is_never_stopped(mock_gate, mock_records):
    steps = [record for record in mock_records if mock_gate.decide(record).execute][:8]
    with Guard(mock_gate) as guard:
        for _ in range(96):
            for decision in guard.decide_records(steps):
                assert decision.execute
                guard.report(decision.id, True)
        assert (guard.alarm.outcomes, guard.alarm.stale) == (768, False)


def test_recent_decisions_are_bounded(confident_record):
    with Guard(misclick.load_starter_gate()) as guard:
        for index in range(105):
            guard.check(confident_record.image, confident_record.instruction, (index, 5))
    entries = guard.list_recent_decisions()
    assert [(entry.sequence, entry.proposed_click) for entry in entries] == [
        (index + 1, (index, 5)) for index in range(5, 105)
    ]


def test_guard_with_a_model_and_no_gate_uses_the_starter_gate():
    with Guard(model=lambda image, instruction: (1, 2)) as guard:
        assert guard.gate.is_starter


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda gate: Guard(), "no gate"),
        (lambda gate: Guard(lambda *_: (1, 2)), "gate must be a Gate .* got function"),
        (lambda gate: Guard(gate, risk=0.01), "no level"),
        (lambda gate: Guard(gate, deadline=0), "deadline"),
        (lambda gate: Guard(gate, log_share=1.5), r"log_share must be in \(0, 1\], got 1.5"),
        (lambda gate: Guard(gate, audit_share=-1), "audit_share"),
        (lambda gate: Guard(gate, MockBackend(model="other")), "fitted for"),
        (lambda gate: Guard(gate).check(b"", "Save"), "no model"),
        (lambda gate: Guard(gate, MockBackend()).check(b"text", "Save"), "screenshot"),
        (lambda gate: Guard(gate).report("never given", True), "no decision"),
    ],
)
def test_invalid_arguments_raise_input_error(mock_gate, invalid_call, expected_message):
    with pytest.raises(InputError, match=expected_message):
        invalid_call(mock_gate)
