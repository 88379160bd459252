"""A guard as an HTTP service. No path or URL in a request is ever opened."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from time import perf_counter

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST

from misclick.gate.evaluators import compile_decision_kernels
from misclick.guard.decision_store import AlarmStatus
from misclick.guard.guard import Guard
from misclick.records.decoding import decode_record
from misclick.records.schema import Record
from misclick.server.batching import DecisionBatcher
from misclick.server.hosting import (
    MAX_SMALL_BODY,
    build_json_response,
    create_app,
    read_body,
    read_json,
    resolve_token,
    run_server,
)
from misclick.server.live.routes import add_live_routes, get_live_assets
from misclick.server.messages import (
    OUTCOME_EXAMPLE,
    RECORD_EXAMPLE,
    CheckRequest,
    DecisionResponse,
    OutcomeRequest,
    build_check_example,
    build_openapi_components,
    describe_route,
)
from misclick.server.metrics import GuardMetrics

MAX_RECORD_BODY = 4 * 2**20
MAX_CHECK_BODY = 48 * 2**20
_LIVE_PATH = "/live/"
_PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")


def serve(
    guard: Guard,
    *,
    host: str = "127.0.0.1",
    port: int = 8765,
    token: str | None = None,
    ready: Callable[[str], None] | None = None,
) -> None:
    """Serve a guard over HTTP until interrupted.

    Args:
        guard: The guard. It is closed when the service stops.
        host: The address to listen on. Any but loopback needs a token.
        port: The port. 0 selects a free one.
        token: The secret that requests must carry. The default is $MISCLICK_TOKEN.
        ready: Called with the service's URL once it accepts connections.

    Raises:
        InputError: The address cannot be used, or the token is missing or too short.
    """
    token = resolve_token(token)
    run_server(gate_app(guard, token), host, port, token, ready)


def gate_app(guard: Guard, token: str | None = None) -> FastAPI:
    """Create the service as an ASGI application.

    Args:
        guard: The guard. It is closed when the application shuts down.
        token: The secret that requests must carry. Without one, only local requests are served.

    Returns:
        The application.

    Raises:
        InputError: `token` is too short.
    """

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(guard.close)

    app = create_app(
        token,
        (*_PUBLIC_PATHS, *get_live_assets(_LIVE_PATH)),
        title="misclick gate",
        version=version("misclick"),
        lifespan=manage_lifespan,
        docs_url=None,
    )
    compile_decision_kernels()
    batcher, metrics = DecisionBatcher(guard), GuardMetrics(guard)
    decide_latency, check_latency = metrics.latency.labels("decide"), metrics.latency.labels("check")

    @app.post("/decide", **describe_route(Record, DecisionResponse, RECORD_EXAMPLE))
    async def decide_record(request: Request) -> Response:
        """Execute or defer the click of one record, which holds the evidence."""
        body = await read_body(request, MAX_RECORD_BODY)
        start_time = perf_counter()
        if len(body) <= MAX_SMALL_BODY:
            decision = await batcher.submit_record(decode_record(body))
        else:
            decision = await asyncio.to_thread(lambda: guard.decide(decode_record(body)))
        decide_latency.observe(perf_counter() - start_time)
        return build_json_response(decision.to_dict())

    @app.post("/check", **describe_route(CheckRequest, DecisionResponse, build_check_example()))
    async def check_click(request: Request) -> Response:
        """Judge a click on a screenshot. The service asks its model and reviewers for the evidence."""
        body = await read_json(request, CheckRequest, MAX_CHECK_BODY)
        with check_latency.time():
            screenshot = await asyncio.to_thread(body.decode_screenshot)
            decision = await guard.check_async(
                screenshot, body.instruction, body.click, screen=body.screen, deadline=body.deadline
            )
        return build_json_response(decision.to_dict())

    @app.post("/outcome", **describe_route(OutcomeRequest, AlarmStatus, OUTCOME_EXAMPLE))
    async def report_outcome(request: Request) -> Response:
        """Report whether a click hit. It is stored before the response is sent."""
        body = await read_json(request, OutcomeRequest)
        await asyncio.to_thread(guard.report, body.id, body.correct)
        return build_json_response(guard.alarm)

    @app.get("/alarm", **describe_route(None, AlarmStatus))
    def get_alarm() -> Response:
        """Get whether the certificate is stale, and whether drift is suspected."""
        return build_json_response(guard.alarm)

    @app.post("/alarm/reset", **describe_route(None, AlarmStatus))
    def reset_alarm() -> Response:
        """Clear the alarm, and restart its tests."""
        guard.reset_alarm()
        return build_json_response(guard.alarm)

    @app.get("/gate")
    def get_certificate() -> Response:
        """Get the certificate, or null without a gate."""
        gate = guard.gate
        return build_json_response(gate and gate.to_dict() | {"fingerprint": gate.fingerprint})

    @app.get("/health")
    def get_health() -> Response:
        """Get 503 if the guard cannot decide or record, and otherwise 200, also for a stale certificate."""
        return build_health_response(guard)

    @app.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        """Get the Prometheus metrics."""
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    def get_docs_page() -> Response:
        page = Path(__file__).with_name("docs_page.html").read_bytes()
        return HTMLResponse(page, headers={"x-frame-options": "DENY"})

    add_live_routes(app, guard, _LIVE_PATH, token)
    app.openapi().update(components=build_openapi_components(), security=[{"token": []}] if token else [])
    return app


def build_health_response(guard: Guard) -> Response:
    """Return 503 with the guard's problems, or else 200. A restart would not cure a stale certificate."""
    if problems := guard.find_health_problems():
        return build_json_response({"status": "failing", "problems": problems}, 503)
    return build_json_response({"status": "stale" if guard.alarm.stale else "ok"})
