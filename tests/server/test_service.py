import base64
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import msgspec
import polars as pl
import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.manual import ROOT, run_examples
from support.mock_backend import MockBackend
from support.serving import run_server

import misclick
from misclick.guard.audits import AuditLog
from misclick.server.service import MAX_RECORD_BODY

TOKEN = "0123456789abcdef"
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(["click", "crop", "text", "logprobs", "box"]), inner, max_size=3)
    ),
    max_leaves=6,
)


def create_client(gate, token=None):
    return TestClient(misclick.gate_app(misclick.Guard(gate, MockBackend()), token), "http://127.0.0.1:8765")


@pytest.fixture(scope="module")
def client(mock_gate):
    with create_client(mock_gate) as client:
        yield client


def build_check_body(record):
    return {
        "screenshot": base64.b64encode(Path(record.image).read_bytes()).decode(),
        "instruction": record.instruction,
    }


@pytest.mark.slow
def test_library_cli_and_http_give_equal_decisions(
    mock_gate, mock_run, mock_records, gate_file, cli, tmp_path
):
    expected = [mock_gate.decide(record).to_dict() for record in mock_records]
    assert cli("gate", "decide", gate_file, mock_run, "--out", tmp_path / "out.csv").code == 0
    table = pl.read_csv(tmp_path / "out.csv").select("id", "action", "x", "y", "p_error")
    assert table.to_dicts() == [{name: row[name] for name in table.columns} for row in expected]
    with (
        run_server("gate", "serve", gate_file) as url,
        httpx.Client(base_url=url) as http,
        ThreadPoolExecutor(8) as pool,
    ):
        responses = pool.map(
            lambda record: http.post("/decide", content=msgspec.json.encode(record)), mock_records
        )
        assert [response.json() for response in responses] == expected


@pytest.mark.slow
def test_acknowledged_outcomes_survive_a_kill(gate_file, confident_record):
    for restart_count in range(2):
        with run_server("gate", "serve", gate_file) as url, httpx.Client(base_url=url) as http:
            assert http.get("/alarm").json()["outcomes"] == 3 * restart_count
            for count in range(3):
                name = f"{restart_count}-{count}"
                http.post(
                    "/decide", json=msgspec.to_builtins(confident_record) | {"id": name, "screen": name}
                )
                assert http.post("/outcome", json={"id": name, "correct": True}).status_code == 200
    assert misclick.alarm_status(gate_file)[0.15].outcomes == 6


def test_check_is_judged_and_counted(mock_gate, confident_record):
    with create_client(mock_gate) as client:
        decision = client.post("/check", json=build_check_body(confident_record)).json()
        assert (decision["action"], (decision["x"], decision["y"])) == (
            "click",
            mock_gate.decide(confident_record).click,
        )
        assert 'misclick_decisions_total{action="click",cause="confident"} 1.0' in client.get("/metrics").text
        assert client.get("/health").json() == {"status": "ok"}
        assert client.get("/live/").status_code == 200
        assert client.get("/gate").json()["fingerprint"] == mock_gate.fingerprint


def test_openapi_examples_are_valid_requests(client):
    document = client.get("/openapi.json").json()
    for path, schema_name in (
        ("/decide", "DecisionResponse"),
        ("/check", "DecisionResponse"),
        ("/outcome", "AlarmStatus"),
    ):
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        response = client.post(path, json=body["example"]).json()
        assert response.keys() == document["components"]["schemas"][schema_name]["properties"].keys()


@pytest.mark.slow
def test_docs_page_sends_its_example_with_no_other_host(chromium, tmp_path):
    (tmp_path / "agent.py").write_text("def click(image, instruction):\n    return 60, 70\n")
    with run_server("gate", "serve", "--reviewer", f"python:{tmp_path / 'agent.py'}:click") as url:
        page, requested_urls = chromium.new_page(), []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(f"{url}/docs")
        section = page.locator("section", has_text="POST /check")
        section.get_by_role("button").click()
        section.get_by_role("status").filter(has_text='"certified":false').wait_for()
        page.close()
        assert 'misclick_reviews_total{result="answered"} 1.0' in httpx.get(f"{url}/metrics").text
    assert all(requested_url.startswith(url) for requested_url in requested_urls)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_guides_service_commands_run_after_its_steps(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    run_examples(ROOT / "docs/guard.md", cli)
    screenshot = Image.new("RGB", (320, 200), "white")
    screenshot.paste("black", (40, 60, 80, 80))
    screenshot.save("screen.png")
    page = (ROOT / "docs/service.md").read_text("utf-8")
    server_script, request_script = re.findall(r"```sh\n(.*?)```", page, re.S)[:2]
    with run_server(*server_script.split("misclick ")[1].split()) as url:
        response = subprocess.check_output(["sh", "-ec", request_script.replace("localhost:8765", url)])
    assert json.loads(response).items() >= {"action": "click", "certified": True}.items()


def test_check_accepts_a_data_url(client, confident_record):
    body = build_check_body(confident_record)
    body["screenshot"] = f"data:image/png;base64,{body['screenshot']}"
    assert client.post("/check", json=body).json()["action"] == "click"


def test_health_fails_when_the_log_cannot_be_written(mock_gate, tmp_path):
    guard = misclick.Guard(mock_gate, MockBackend(), log=tmp_path / "log")
    with TestClient(misclick.gate_app(guard), "http://127.0.0.1") as client:
        (tmp_path / "log/images").rmdir()
        response = client.get("/health")
        assert (response.status_code, response.json()["status"]) == (503, "failing")
        assert str(tmp_path) not in response.text


def test_metrics_show_the_bound_from_audits(mock_gate, confident_record, tmp_path):
    guard = misclick.Guard(mock_gate, MockBackend(), log=tmp_path / "log", audit_share=1)
    with TestClient(misclick.gate_app(guard), "http://127.0.0.1") as client:
        decision_id = client.post("/check", json=build_check_body(confident_record)).json()["id"]
        guard.flush()
        assert "misclick_audits_pending 1.0" in client.get("/metrics").text
        AuditLog(tmp_path / "log").add_label(decision_id, correct=False)
        assert "misclick_miss_rate_upper_bound 1.0" in client.get("/metrics").text


def test_path_in_a_request_is_not_opened(client, confident_record):
    assert (
        client.post(
            "/check", json=build_check_body(confident_record) | {"screenshot": confident_record.image}
        ).status_code
        == 422
    )
    record = msgspec.to_builtins(confident_record) | {"size": None}
    with_path, without_path = (
        client.post("/decide", json=record | {"image": image}) for image in (confident_record.image, None)
    )
    assert with_path.json() == without_path.json()


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.example"},
        {"origin": "null"},
        {"sec-fetch-site": "same-site"},
        {"host": "other.example"},
    ],
)
def test_cross_origin_request_is_refused(client, headers):
    assert client.post("/alarm/reset").status_code == 200
    assert client.post("/alarm/reset", headers=headers).status_code == 403


def test_token_is_required_except_for_health(mock_gate):
    with create_client(mock_gate, TOKEN) as client:
        assert client.get("/health").status_code == 200
        for headers in {}, {"authorization": "Bearer wrong"}, {"x-misclick-token": "wrong"}:
            assert client.get("/metrics", headers=headers).status_code == 401
        for headers in (
            {"authorization": f"Bearer {TOKEN}"},
            {"x-misclick-token": TOKEN, "authorization": "Bearer key"},
        ):
            assert client.get("/metrics", headers=headers).status_code == 200


def test_other_hosts_need_a_token(gate_file, cli, monkeypatch):
    monkeypatch.delenv("MISCLICK_TOKEN", raising=False)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("the server started listening"))
    outcome = cli("gate", "serve", gate_file, "--host", "0.0.0.0")
    assert (outcome.code, "MISCLICK_TOKEN" in outcome.err) == (2, True)


@pytest.mark.parametrize("chunked", [False, True])
def test_large_body_is_refused(client, chunked):
    body = b" " * (MAX_RECORD_BODY + 1)
    assert client.post("/decide", content=iter([body]) if chunked else body).status_code == 413


@settings(max_examples=300)
@given(data=st.data())
def test_no_body_crashes_the_service(client, confident_record, data):
    valid_bodies = {
        "/decide": msgspec.to_builtins(confident_record),
        "/check": build_check_body(confident_record) | {"click": [1, 1], "screen": "a"},
        "/outcome": {"id": "x", "correct": True},
    }
    path = data.draw(st.sampled_from(list(valid_bodies)))
    changes = st.dictionaries(st.sampled_from(list(valid_bodies[path])), JSON_VALUES, min_size=1, max_size=2)
    body = data.draw(
        changes.map(lambda changed: json.dumps(valid_bodies[path] | changed))
        | st.binary()
        | st.just("[" * 50_000)
        | JSON_VALUES.map(json.dumps)
    )
    response = client.post(path, content=body)
    assert (response.status_code, "error" in response.json()) in {(200, False), (404, True), (422, True)}
