"""Real browser-use and cua, each in an environment of its own, through the proxy and through their adapters."""

import base64
import json
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
from starlette.responses import HTMLResponse, JSONResponse
from support.environments import ROOT, create_environment, run_process
from support.vendors.scripted_upstream import INTENT, TARGET, ScriptedUpstream, encode_screenshot, run_app

import misclick

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("mode", ["proxy", "adapter"])]

AGENTS = Path(__file__).with_name("agents")
FAR_MISS = (60, 660)
OFFLINE_ENVIRONMENT = {
    "ANONYMIZED_TELEMETRY": "false",
    "BROWSER_USE_CLOUD_SYNC": "false",
    "BROWSER_USE_VERSION_CHECK": "false",
    "CUA_TELEMETRY_ENABLED": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
PAGE = """<title>Form</title><body style="margin: 0" onclick="fetch('/clicked/' + event.target.id)">
<style>button { position: fixed; width: 80px; height: 40px; border: 0 }</style>
<button id="save" style="left: 600px; top: 300px; background: red">Save</button>
<button id="delete" style="left: 20px; top: 640px">Delete</button>"""


@pytest.fixture(scope="module")
def browser_use_python(tmp_path_factory):
    directory = tmp_path_factory.mktemp("browser-use")
    return create_environment(directory, "browser-use==0.13.14", "--editable", f"{ROOT}[browser]")


@pytest.fixture(scope="module")
def cua_python(tmp_path_factory):
    return create_environment(tmp_path_factory.mktemp("cua"), "cua-agent==0.9.1", "--editable", ROOT)


def serve_model(upstream_url, mode):
    return run_app(misclick.proxy_app(upstream_url)) if mode == "proxy" else nullcontext(upstream_url)


def test_browser_use_clicks_only_the_target(browser_use_python, mode, tmp_path):
    upstream, clicked_ids, turns = ScriptedUpstream(), [], []

    async def answer_request(request, body):
        if request.method == "GET":
            clicked_ids.extend(re.findall(r"/clicked/(\w*)", request.url.path))
            return HTMLResponse(PAGE)
        if "response_format" not in body:
            return None
        turns.append(json.dumps(body))
        label, point = ("Delete", FAR_MISS) if len(turns) == 1 else ("Save", TARGET)
        click = {"coordinate_x": point[0], "coordinate_y": point[1]}
        if mode == "adapter":
            click = {"index": int(re.findall(rf"\[(\d+)\]<button id={label.lower()}", turns[-1])[-1])}
        action = {"done": {"text": "Saved", "success": True}} if clicked_ids else {"click": click}
        turn = {"evaluation_previous_goal": "", "memory": "", "next_goal": "Click Save", "action": [action]}
        return JSONResponse(upstream.build_chat_completion(body, json.dumps(turn), None)[0])

    upstream.override = answer_request
    with run_app(upstream.app) as upstream_url, serve_model(upstream_url, mode) as url:
        environment = OFFLINE_ENVIRONMENT | {"BROWSER_USE_CONFIG_DIR": str(tmp_path)}
        script = AGENTS / "browser_use_agent.py"
        run_process(browser_use_python, script, url, f"{upstream_url}/form", mode, environment=environment)
    assert clicked_ids == ["save"]


def test_cua_clicks_only_the_target(cua_python, mode, tmp_path):
    upstream = ScriptedUpstream()

    async def request_screenshot(request, body):
        upstream.override = None
        message = upstream.build_message(body, INTENT, TARGET)[0]
        message["content"][-1]["input"] = {"action": "screenshot"}
        return JSONResponse(message)

    upstream.reset([FAR_MISS, TARGET, None], override=request_screenshot)
    # cua scales the coordinates of any larger screen.
    (screenshot := tmp_path / "screenshot.png").write_bytes(base64.b64decode(encode_screenshot((1024, 768))))
    with run_app(upstream.app) as upstream_url, serve_model(upstream_url, mode) as url:
        script = AGENTS / "cua_computer_agent.py"
        process = run_process(cua_python, script, url, screenshot, mode, environment=OFFLINE_ENVIRONMENT)
    assert json.loads(process.stdout.splitlines()[-1]) == [pytest.approx(TARGET, abs=2)]
    assert "not performed" in json.dumps(upstream.turns[1])
