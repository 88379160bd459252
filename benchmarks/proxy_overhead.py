"""The time that the proxy adds to a call with a 1080p screenshot, beside a direct call to a mock upstream.

The zoom call's own time is that of the same request sent directly. Decoding the screenshot and encoding the crop
count as the proxy's time.
"""

import asyncio
import base64
import io
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx2
import msgspec
from measuring import QUICK, ROOT, print_table
from PIL import Image
from support.serving import run_server
from support.vendors.scripted_upstream import TARGET, TARGET_BOX, ScriptedUpstream, run_app

REQUEST_COUNT = 5 if QUICK else 50
AGENT_COUNT = 32
CALL_SECONDS = (0.0, 0.1)
MODEL_SECONDS = 0.1 if QUICK else 2.0


def build_body():
    """Return a request whose screenshot is a tiled page of the demo, with the mock model's red target."""
    screenshot, file = Image.new("RGB", (1920, 1080)), io.BytesIO()
    pages = sorted((ROOT / "src/misclick/demo_cells/familiar/images").glob("*.png"))
    for index, path in enumerate(pages):
        screenshot.paste(
            Image.open(path).convert("L").resize((480, 270)), (index % 4 * 480, index // 4 * 270)
        )
    screenshot.paste("red", TARGET_BOX)
    screenshot.save(file, "PNG")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file.getvalue()).decode()}
    message = {"role": "user", "content": [{"type": "image", "source": source}]}
    return msgspec.json.encode({"model": "claude-sonnet-4-6", "max_tokens": 99, "messages": [message]})


def time_request(client, url, body):
    expected_type = "text" if b"Reply with JSON" in body else "tool_use"
    start = time.perf_counter()
    content = client.post(f"{url}/v1/messages", content=body).json()["content"]
    seconds = time.perf_counter() - start
    assert content[-1]["type"] == expected_type, content
    return seconds


if __name__ == "__main__":
    body, upstream, rows = build_body(), ScriptedUpstream(), []
    # The mock finds the target by decoding the crop, which is the model's time and not the proxy's.
    locate_target, answers = upstream.locate_target, {}
    upstream.locate_target = lambda raw, path: (
        answers.get(raw) or answers.setdefault(raw, locate_target(raw, path))
    )

    def delay_responses(seconds):
        async def delay_response(request, _):
            await asyncio.sleep(seconds)

        upstream.reset([TARGET], override=delay_response)

    with run_app(upstream.app) as upstream_url, httpx2.Client(timeout=120) as client:

        def time_calls(url, call_seconds, pause=0.0, content=body):
            delay_responses(call_seconds)
            return 1e3 * median(
                time.sleep(pause) or time_request(client, url, content) for _ in range(REQUEST_COUNT)
            )

        def time_agents(url):
            delay_responses(MODEL_SECONDS)
            with ThreadPoolExecutor(AGENT_COUNT) as pool:
                return f"{max(pool.map(lambda _: time_request(client, url, body), range(AGENT_COUNT))):.1f} s"

        direct = {seconds: time_calls(upstream_url, seconds) for seconds in CALL_SECONDS}
        concurrency_rows = [("Direct", time_agents(upstream_url))]
        for name, options in (("Shadow", ["--shadow"]), ("Enforcing", [])):
            with run_server("proxy", "--upstream", upstream_url, *options) as url:
                for seconds in CALL_SECONDS:
                    # The pause lets shadow mode finish its background work.
                    elapsed = time_calls(url, seconds, pause=0.1 + seconds if options else 0.0)
                    added = overhead = elapsed - direct[seconds]
                    if not options:
                        assert len(upstream.grounding_requests) == REQUEST_COUNT, (
                            f"expected {REQUEST_COUNT} zoom calls, got {len(upstream.grounding_requests)}"
                        )
                        zoom_body = msgspec.json.encode(upstream.grounding_requests[0])
                        overhead -= time_calls(upstream_url, seconds, content=zoom_body)
                    figures = (1e3 * seconds, direct[seconds], elapsed, added, overhead)
                    rows.append((name, *(f"{figure:.1f} ms" for figure in figures)))
                concurrency_rows.append((name, time_agents(url)))
            # The upstream finishes shadow mode's calls in flight, which the next mode must not count.
            time.sleep(MODEL_SECONDS)
    print(f"Medians for a request of {len(body) / 1e6:.1f} MB.\n")
    print_table(["Mode", "A model call", "Direct", "Proxied", "Added", "Added without the zoom call"], rows)
    print_table(
        ["Mode", f"Slowest of {AGENT_COUNT} agents, {MODEL_SECONDS} s a model call"], concurrency_rows
    )
