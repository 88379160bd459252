"""Rate limits, failures and keys."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.api import (
    collect_answers,
    connect_mock_backend,
    make_click_requests,
    make_picture,
    parametrize_vendors,
)
from support.vendors import KEY, run_mock_server
from support.vendors.base import HttpError

from misclick.agents.api.client import AdaptiveConcurrencyLimiter
from misclick.agents.api.errors import classify_error_response
from misclick.agents.backend import Stopped


@parametrize_vendors
def test_transient_faults_do_not_change_answers(vendor):
    kinds = ["rate_limit", "server_error", "broken_body", "cut_off"]
    with connect_mock_backend(vendor) as (backend, _):
        baseline_answers = collect_answers(backend, make_click_requests(6))
    faults = [fault for kind in kinds for fault in (kind, None)]
    with connect_mock_backend(vendor, {"concurrency": 1}, faults=faults) as (backend, server):
        faulty_answers = collect_answers(backend, make_click_requests(6))
    assert [answer.text for answer in faulty_answers] == [answer.text for answer in baseline_answers]
    assert len(server.billed) == 6 + 2
    assert sum(answer.sent.get("lost_attempts", 0) for answer in faulty_answers) == 2
    assert sum(answer.usage.dollars for answer in faulty_answers) >= server.dollars


@parametrize_vendors
def test_repeated_timeout_fails_call_and_counts_cost(vendor):
    with connect_mock_backend(vendor, {"timeout": 0.1}, faults=itertools.repeat("timeout"), stall=60) as (
        backend,
        _,
    ):
        (answer,) = collect_answers(backend, make_click_requests(1))
    assert answer.finish == "failed"
    assert "Timeout" in answer.error
    assert answer.usage.dollars > 0


@parametrize_vendors
def test_retry_after_delays_every_call(vendor):
    with connect_mock_backend(vendor, {"concurrency": 1}, faults=["rate_limit"], retry_after=0.3) as (
        backend,
        server,
    ):
        collect_answers(backend, make_click_requests(3))
    refused, *later = server.arrivals
    assert len(later) == 3
    assert min(later) - refused >= 0.3


@parametrize_vendors
def test_spending_limit_stops_after_in_flight_answers(vendor):
    faults = itertools.chain([None] * 3, itertools.repeat("spend_limit"))
    with connect_mock_backend(vendor, {"concurrency": 4}, faults=faults, latency=0.05) as (backend, server):
        answers = []
        with pytest.raises(Stopped, match="daily or spending limit"):
            for _, answer in backend.answer(make_click_requests(40)):
                answers.append(answer)
        assert [answer.finish for answer in answers] == ["stop"] * 3
        assert len(server.arrivals) <= 3 + 8
        server.faults = iter(())
        assert collect_answers(backend, make_click_requests(1))[0].finish == "stop"


def test_excessive_retry_after_stops_capture():
    with (
        connect_mock_backend("anthropic", faults=["rate_limit"], retry_after=7200) as (backend, _),
        pytest.raises(Stopped, match="7,200"),
    ):
        collect_answers(backend, make_click_requests(1))


def test_concurrency_limit_holds_across_threads():
    with (
        connect_mock_backend("generic", {"concurrency": 4}, latency=0.01) as (backend, server),
        ThreadPoolExecutor(8) as pool,
    ):
        list(pool.map(lambda _: collect_answers(backend, make_click_requests(5)), range(8)))
    assert server.max_in_flight <= 4
    assert len(server.billed) == 40


def test_low_capacity_server_answers_all_requests():
    with connect_mock_backend("generic", {"concurrency": 32}, latency=0.01, capacity=3) as (backend, server):
        answers = collect_answers(backend, make_click_requests(100))
    assert {answer.finish for answer in answers} == {"stop"}
    assert len(server.rejections) < 70


def test_concurrency_limit_decreases_once_per_burst_and_recovers():
    limiter = AdaptiveConcurrencyLimiter(10)
    for generation in [limiter.acquire_slot(lambda: None) for _ in range(10)]:
        limiter.release_slot(generation, False, delay=0)
    assert limiter.limit == 7
    for _ in range(30):
        limiter.release_slot(limiter.acquire_slot(lambda: None), True)
    assert limiter.limit == 10


def test_cancel_pending_drops_unsent_calls_and_keeps_in_flight_answers():
    def mock_model(prompt):
        backend.cancel_pending()
        return "(1, 2)"

    with connect_mock_backend("generic", {"concurrency": 1}, model=mock_model) as (backend, server):
        answers = backend.answer(make_click_requests(20))
        assert next(answers)[1].text == "(1, 2)"
        with pytest.raises(Stopped):
            next(answers)
    assert len(server.billed) == 1


def test_unreachable_server_stops_capture():
    with connect_mock_backend("generic") as (backend, server):
        backend.service.close()
        server.shutdown()
        server.server_close()
        with pytest.raises(Stopped, match="cannot be reached"):
            collect_answers(backend, make_click_requests(2))


@parametrize_vendors
@pytest.mark.parametrize("key", ["another-invented-key", "two\nlines-of-key", ""])
def test_invalid_key_stops_capture_and_is_redacted(vendor, key, monkeypatch):
    with connect_mock_backend(vendor) as (backend, server), monkeypatch.context() as patch:
        for name in server.env:
            if name.endswith("KEY"):
                patch.setenv(name, key)
        with pytest.raises(Stopped, match="key") as stop:
            collect_answers(backend, make_click_requests(2))
    assert "mock-model" not in str(stop.value)
    assert "lines" not in str(stop.value)


@parametrize_vendors
def test_key_in_error_body_is_redacted(vendor):
    def mock_model(prompt):
        raise HttpError(400, {"error": {"message": f"bad request from {KEY}\x1b[2J"}})

    with connect_mock_backend(vendor, model=mock_model) as (backend, _):
        assert (
            collect_answers(backend, make_click_requests(1))[0].error == "HTTP 400: bad request from [key][2J"
        )


@parametrize_vendors
def test_cross_origin_redirect_does_not_forward_key(vendor):
    def mock_model(prompt):
        raise HttpError(307, {}, {"location": f"{other.url}/elsewhere"})

    with (
        run_mock_server("generic") as other,
        connect_mock_backend(vendor, model=mock_model) as (backend, _),
        pytest.raises(Stopped),
    ):
        collect_answers(backend, make_click_requests(1))
    assert KEY not in str(other.headers)


@pytest.mark.parametrize(
    ("status", "body", "headers", "kind", "retry_after"),
    [
        (429, '{"error": {"details": [{"retryDelay": "38s"}]}}', {}, "rate_limited", 38),
        (429, '{"error": {"status": "RESOURCE_EXHAUSTED"}}', {}, "rate_limited", None),
        (429, "", {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, "rate_limited", 0),
        (429, "", {"retry-after": "nan"}, "rate_limited", None),
        (400, '{"error": {"message": "Your credit balance is too low"}}', {}, "fatal", None),
        (502, "<html>Bad gateway</html>", {}, "transient", None),
        (504, "[]", {}, "response_lost", None),
        (413, '{"error": "too large"}', {}, "rejected", None),
    ],
)
def test_error_responses_are_classified(status, body, headers, kind, retry_after):
    error = classify_error_response(status, body, headers)
    assert (error.kind, error.retry_after) == (kind, retry_after)


def test_retries_and_cache_hits_are_logged_at_debug_level(caplog):
    caplog.set_level("DEBUG", "misclick")
    with connect_mock_backend("openai", {"concurrency": 1}, faults=["server_error"]) as (backend, _):
        collect_answers(backend, make_click_requests(2, make_picture((1280, 960))))
    for expected in ("Retry 1 in", "transient error: HTTP 500", "Image cache hit", "Prompt cache hit"):
        assert expected in caplog.text
