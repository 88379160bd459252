"""What the proxy leaves alone, and how it fails."""

import asyncio
import gc
import json
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from playwright.sync_api import expect
from starlette.responses import JSONResponse, Response, StreamingResponse
from support.serving import run_server
from support.vendors.scripted_upstream import INTENT, TARGET, encode_screenshot, run_app

import misclick
from misclick.server.live.routes import get_live_url

IMAGE = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": encode_screenshot()},
}
REQUEST = {"model": "claude-sonnet-4-6", "max_tokens": 99, "messages": [{"role": "user", "content": [IMAGE]}]}
KEY = "key-of-the-client"
TOKEN = "token-of-the-proxy"


def post_message(url, headers=None, **fields):
    return httpx2.post(
        f"{url}/v1/messages", json=REQUEST | fields, headers={"x-api-key": KEY} | (headers or {}), timeout=60
    )


def get_click(response):
    return tuple(response.json()["content"][-1]["input"]["coordinate"])


def answer_once(upstream, create_response):
    async def override_response(request, body):
        upstream.override = None
        return await create_response(request)

    upstream.override = override_response


def test_headers_and_unknown_fields_pass(upstream, proxy_url):
    response = post_message(proxy_url, {"x-custom": "1"}, unknown_field=2)
    assert (response.headers["x-request-id"], response.json()["unknown_field"]) == ("mock", 1)
    assert (upstream.headers[0]["x-custom"], upstream.turns[0]["unknown_field"]) == ("1", 2)


@pytest.mark.parametrize("path", ["/v1/messages?beta=true", "/v1/models/a%2Fb?x=1", "/docs"])
def test_errors_and_other_paths_pass(upstream, proxy_url, path):
    async def reject(request):
        target = request.scope["raw_path"].decode() + (f"?{request.url.query}" if request.url.query else "")
        return JSONResponse({"target": target}, 429, {"retry-after": "7"})

    answer_once(upstream, reject)
    response = httpx2.post(proxy_url + path, json=REQUEST)
    assert (response.status_code, response.headers["retry-after"], response.json()) == (
        429,
        "7",
        {"target": path},
    )


def test_text_streams_before_the_turn_ends_and_a_cut_stream_delivers_no_click(upstream, proxy_url):
    text_received = threading.Event()

    async def stream_events(request):
        async def generate():
            for event in upstream.build_message(REQUEST, INTENT, TARGET)[1][:-1]:
                if event.get("content_block", {}).get("type") == "tool_use":
                    assert await asyncio.to_thread(text_received.wait, 20)
                yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

        return StreamingResponse(generate(), media_type="text/event-stream")

    answer_once(upstream, stream_events)
    received = ""
    with httpx2.stream(
        "POST", f"{proxy_url}/v1/messages", json=REQUEST | {"stream": True}, timeout=10
    ) as response:
        for text in response.iter_text():
            received += text
            if INTENT in received:
                text_received.set()
    assert "tool_use" not in received
    assert "event: error" in received


@pytest.mark.parametrize("fault", ["malformed", "hung", "disconnected"])
def test_a_fault_costs_one_request(upstream, fault):
    async def misbehave(request):
        await asyncio.sleep(0 if fault == "malformed" else 2.5)
        return Response('{"content": 3}', media_type="application/json")

    with run_app(misclick.proxy_app(upstream.url, timeout=2)) as url:
        answer_once(upstream, misbehave)
        if fault == "disconnected":
            with pytest.raises(httpx2.TimeoutException):
                httpx2.post(f"{url}/v1/messages", json=REQUEST, timeout=0.5)
        else:
            assert post_message(url).status_code == {"malformed": 502, "hung": 504}[fault]
        assert get_click(post_message(url)) == pytest.approx(TARGET, abs=2)
        assert httpx2.get(f"{url}/health").status_code == 200


def test_click_without_an_inline_screenshot_is_withheld(upstream, proxy_url):
    reference = {"type": "image", "source": {"type": "file", "file_id": "file_1"}}
    content = post_message(proxy_url, messages=[{"role": "user", "content": [reference]}]).json()["content"]
    assert [block["type"] for block in content] == ["thinking", "text", "text"]
    assert "screenshot" in content[-1]["text"]


def test_shadow_mode_changes_nothing_and_logs_no_key(upstream, tmp_path):
    upstream.reset([(60, 660)])
    with run_app(misclick.proxy_app(upstream.url, shadow=True, log=tmp_path / "log")) as url:
        response = post_message(url)
        assert "660" in post_message(url, stream=True).text
    assert (get_click(response), response.json()["usage"]["input_tokens"]) == ((60, 660), 100)
    [cell] = misclick.read(tmp_path / "log")
    assert cell.click.tolist() == [[60, 660]] * 2
    assert cell.zooms.answered.any(axis=1).all()
    assert misclick.Labelling(tmp_path / "log", risk=0.1).progress()
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_token_is_required_and_not_forwarded(upstream):
    with run_app(misclick.proxy_app(upstream.url, token=TOKEN)) as url:
        assert post_message(url).status_code == httpx2.get(f"{url}/misclick/state").status_code == 401
        for header in ({"x-misclick-token": TOKEN}, {"authorization": f"Bearer {TOKEN}"}):
            assert post_message(url, header).status_code == 200
    assert TOKEN not in str([headers.values() for headers in upstream.headers])


def test_request_from_another_site_is_refused(upstream, proxy_url):
    assert post_message(proxy_url, {"origin": "http://example.test"}).status_code == 403
    assert upstream.headers == []


@pytest.mark.parametrize("upstream_url", ["localhost:1", "ftp://localhost", "http://user:secret@localhost"])
def test_invalid_upstream_is_rejected(upstream_url):
    with pytest.raises(misclick.InputError, match="upstream") as error:
        misclick.proxy_app(upstream_url)
    assert "secret" not in str(error.value)


@pytest.mark.slow
def test_command_serves_32_agents_at_once(upstream):
    arrivals = threading.Barrier(32, timeout=30)
    pool = ThreadPoolExecutor(64)

    async def wait_for_all(request, body):
        await asyncio.wrap_future(pool.submit(arrivals.wait))

    upstream.override = wait_for_all
    with pool, run_server("proxy", "--upstream", upstream.url) as url:
        clicks = list(pool.map(lambda _: get_click(post_message(url)), range(32)))
    assert clicks == [pytest.approx(TARGET, abs=2)] * 32


@pytest.mark.slow
def test_memory_is_flat_over_200_turns(upstream, proxy_url):
    messages, usage = list(REQUEST["messages"]), {}
    tracemalloc.start()
    try:
        for turn in range(1, 201):
            content = post_message(proxy_url, messages=messages).json()["content"]
            result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": [IMAGE]}
            messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
            upstream.reset()
            if turn in (110, 200):
                gc.collect()
                usage[turn] = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    # The 90 requests between the two readings hold over 50 MB.
    assert usage[200] - usage[110] < 8e6


def test_live_page_needs_its_key_and_shows_a_withheld_click(upstream, proxy_url, chromium):
    upstream.reset([(60, 660), TARGET], text="Click <b>Save</b>")
    post_message(proxy_url)
    assert httpx2.get(f"{proxy_url}/misclick/state").status_code == 401
    page = chromium.new_page()
    page.goto(get_live_url(proxy_url, "/misclick/"))
    expect(page.locator("li").nth(1).locator("strong")).to_have_text("withheld")
    expect(page.locator("li").first.locator(".instruction")).to_contain_text("Click <b>Save</b>")
    expect(page.locator("li").first.locator("image")).to_have_attribute("href", re.compile("blob:"))
