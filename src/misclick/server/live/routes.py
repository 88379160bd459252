"""The live page's routes, which the service and the proxy share."""

import hmac
import secrets
from collections import Counter
from pathlib import Path
from shlex import quote
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from misclick.guard.guard import Guard
from misclick.guard.recent import RecentDecision
from misclick.server.hosting import build_json_response, resolve_token
from misclick.server.live.frame_error import detect_frame_error
from misclick.server.static_files import add_static_routes

_KEY = secrets.token_urlsafe(16)


def get_live_url(url: str, prefix: str) -> str:
    """Return the page's address on the server at `url`, which this process runs."""
    return f"{url}{prefix}#token={'TOKEN' if resolve_token(None) else _KEY}"


def get_live_assets(prefix: str) -> dict[str, str]:
    """Return the page's static files by URL path. They hold no data, and need no token."""
    return {prefix: "live.html", f"{prefix}live.js": "live.js", f"{prefix}live.css": "live.css"}


def add_live_routes(app: FastAPI, guard: Guard, prefix: str, token: str | None) -> None:
    """Serve the page for `guard` under `prefix`, which ends in a slash.

    Its data needs `token` or, without one, this process's own key: other users of the machine can reach
    loopback too, and screenshots are private to their owner.
    """

    def require_token(request: Request) -> None:
        if not token and not hmac.compare_digest(
            request.headers.get("x-misclick-token", "").encode(), _KEY.encode()
        ):
            raise HTTPException(401, "open the live page at the address that the server printed")

    options: dict[str, Any] = {"include_in_schema": False, "dependencies": [Depends(require_token)]}
    label_command = guard.log_directory and f"misclick label {quote(str(guard.log_directory))}"
    add_static_routes(app, Path(__file__).parent, get_live_assets(prefix))

    @app.get(prefix + "state", **options)
    def get_state() -> Response:
        return build_json_response(_describe_guard(guard) | {"label_command": label_command})

    @app.get(prefix + "screenshots/{sequence}", **options)
    def get_screenshot(sequence: int) -> Response:
        for recent in guard.list_recent_decisions():
            if recent.sequence == sequence:
                content, image_format = recent.encode_screenshot()
                return Response(
                    content, headers={"cache-control": "no-store"}, media_type=f"image/{image_format}"
                )
        raise HTTPException(404, f"decision {sequence} is not among the recent ones")


def _describe_guard(guard: Guard) -> dict[str, Any]:
    decisions = [_describe_decision(recent) for recent in reversed(guard.list_recent_decisions())]
    pairs = [(row["proposed"], row["click"]) for row in decisions if row["proposed"] and row["click"]]
    frame_error = detect_frame_error([pair[0] for pair in pairs], [pair[1] for pair in pairs])
    totals: Counter[str] = Counter()
    for key, count in dict(guard.counts).items():
        if key[0] == ("shadow" if guard.shadow else "decision"):
            totals[key[1]] += count
    return {
        "shadow": guard.shadow,
        "gate": guard.gate.summary() if guard.gate else None,
        "totals": totals,
        "decisions": decisions,
        "frame_error": frame_error and frame_error._asdict(),
        "alarm": guard.alarm,
        "audits": guard.get_audit_summary(),
        "problems": guard.find_health_problems(),
    }


def _describe_decision(recent: RecentDecision) -> dict[str, Any]:
    decision = recent.shadow_decision or recent.decision
    outcome = "withheld" if not decision.execute else "corrected" if decision.moved else "passed"
    return {
        "sequence": recent.sequence,
        "time": recent.time,
        "instruction": recent.instruction,
        "size": recent.size,
        "proposed": recent.proposed_click,
        "click": decision.click,
        "outcome": "unjudged" if decision.cause == "shadow" else outcome,
        "reason": decision.feedback or decision.reason,
        "calls": recent.extra_call_count + recent.caller_call_count,
        "dollars": recent.dollars,
        "seconds": recent.seconds,
    }
