import json

import numpy as np
import pytest
from support.mock_backend import MockBackend

import misclick
from misclick.guard.audits import AuditLog, compute_upper_bound
from misclick.records.schema import Target

CLICK_COUNT = 2_000
_STEPS = np.arange(CLICK_COUNT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("miss_rates", "probabilities"),
    [
        (np.full(CLICK_COUNT, 0.1), np.full(CLICK_COUNT, 0.05)),
        (np.where(_STEPS < 1_000, 0.3, 0.0), np.where(_STEPS < 1_000, 0.05, 0.25)),
        (np.where(_STEPS < 1_000, 0.0, 0.4), np.where(_STEPS < 1_000, 0.25, 0.05)),
        ((_STEPS // 10 % 8 == 0) * 1.0, np.full(CLICK_COUNT, 0.05)),
    ],
    ids=["constant", "more audits of better traffic", "fewer audits of worse traffic", "runs of misses"],
)
def test_upper_bound_is_anytime_valid(miss_rates, probabilities):
    rng, violation_count, final_margins = np.random.default_rng(0), 0, []
    for _ in range(1_000):
        missed = rng.random(CLICK_COUNT) < miss_rates
        is_audited_miss = missed & (rng.random(CLICK_COUNT) < probabilities)
        margins = [
            compute_upper_bound(probabilities[:end], probabilities[:end][is_audited_miss[:end]], 0.95)
            - missed[:end].mean()
            for end in (300, 700, 1_300, CLICK_COUNT)
        ]
        violation_count += min(margins) < 0
        final_margins.append(margins[-1])
    assert violation_count <= 50
    assert np.median(final_margins) < 0.25


@pytest.fixture
def audited_guard(mock_gate, mock_records, tmp_path):
    with misclick.Guard(mock_gate, MockBackend(), log=tmp_path / "log", audit_share=1) as guard:
        for record in mock_records[:20] * 2:
            guard.check(record.image, record.instruction)
        guard.flush()
        yield guard


def test_labels_of_audits_give_the_live_miss_rate(audited_guard, tmp_path):
    audit_log = AuditLog(tmp_path / "log")
    executed_count = audited_guard.counts["decision", "click", "confident"]
    assert 0 < len(audit_log.list_pending()) == executed_count < 40
    assert audited_guard.get_audit_summary().upper_bound is None
    first_audit = audit_log.list_pending()[0]
    audit_log.add_label(first_audit.id, target=Target(absent=True))
    assert len(audit_log.list_pending()) == executed_count - 2, "a repeat is labelled once"
    while pending := audit_log.list_pending():
        audit_log.add_label(pending[0].id, correct=True)
    summary = audited_guard.get_audit_summary()
    assert (summary.covered_count, summary.miss_count) == (executed_count, 2)
    assert summary.miss_rate == pytest.approx(2 / executed_count)
    assert summary.miss_rate < summary.upper_bound < 0.6
    audit_log.add_label(first_audit.id)
    assert audited_guard.get_audit_summary().covered_count == 0
    assert (tmp_path / "log/labels.jsonl").read_bytes() == b""


def test_calibration_label_resolves_an_audit(audited_guard, tmp_path):
    audit_log = AuditLog(tmp_path / "log")
    audit = audit_log.list_pending()[0]
    x, y = audit.click
    misclick.Labelling(tmp_path / "log").add_label(audit.id, target=Target(box=(x - 2, y - 2, x + 2, y + 2)))
    assert audit_log.list_audits()[0].correct is True


def test_suspected_drift_increases_audits_and_stops_nothing(mock_gate, confident_record, tmp_path, caplog):
    with misclick.Guard(mock_gate, MockBackend(), log=tmp_path / "log") as guard:
        guard.check(confident_record.image, confident_record.instruction)
        guard.flush()
        assert all(decision.execute for decision in guard.decide_records([confident_record] * 2_000))
        assert (guard.alarm.drift_suspected, guard.alarm.stale) == (True, False)
        assert guard.check(confident_record.image, confident_record.instruction).execute
    items = map(json.loads, (tmp_path / "log/items.jsonl").read_text().splitlines())
    assert [item["extra"]["audit"]["probability"] for item in items] == [0.05, 0.25]
    assert caplog.text.count("Drift suspected") == 1


def test_audit_log_follows_appended_truncated_and_replaced_items(audited_guard, tmp_path):
    audit_log, path = AuditLog(tmp_path / "log"), tmp_path / "log" / "items.jsonl"
    audit_log.add_label(audit_log.list_pending()[-1].id, correct=False)
    content, counts = path.read_bytes(), []
    # The cuts fall inside lines, and the last content repeats every id.
    for current in (content[: len(content) // 3], content[: len(content) // 2], content, content * 2):
        path.write_bytes(current)
        expected = AuditLog(tmp_path / "log")
        assert audit_log.list_audits() == expected.list_audits()
        assert audit_log.get_summary() == expected.get_summary()
        counts.append(audit_log.get_summary().executed_count)
    assert 0 < counts[0] < counts[1] < counts[2] == counts[3]
    path.with_suffix(".new").write_bytes(content.replace(b'"selected":true', b'"selected":false') * 2)
    path.with_suffix(".new").replace(path)
    assert audit_log.list_audits() == []
