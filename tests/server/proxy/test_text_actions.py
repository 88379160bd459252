"""Actions outside tool calls: JSON within prose, and the deprecated `function_call`."""

import json
import re

import anthropic
import httpx2
import openai
import pytest
from google import genai
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.responses import JSONResponse, StreamingResponse
from support.vendors.scripted_upstream import INTENT, SIZE, TARGET, encode_screenshot

from misclick.server.live.routes import get_live_url
from misclick.server.proxy.protocols.anthropic import AnthropicMessages
from misclick.server.proxy.protocols.gemini import GeminiContent
from misclick.server.proxy.response_actions import find_response_actions

SCREENSHOT = encode_screenshot()
SCREENSHOT_URL = f"data:image/png;base64,{SCREENSHOT}"
FAR_MISS = (60, 660)
PROSE = "I see the form. "
CHAT_MESSAGES = [
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "TASK"},
            {"type": "image_url", "image_url": {"url": SCREENSHOT_URL}},
        ],
    }
]


def format_click(point, **fields):
    return json.dumps({"action": "click", "x": point[0], "y": point[1], **fields})


def build_reply(response, events, is_stream):
    if not is_stream:
        return JSONResponse(response)
    lines = [
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    ]
    return StreamingResponse(iter(lines), media_type="text/event-stream")


def script_turns(upstream, points, build_turn):
    """Answer each agent turn with `build_turn(path, body, point)`. The last of `points` repeats."""

    async def override_response(request, body):
        encoded = json.dumps(body)
        if "TASK" not in encoded or "has not been performed yet" in encoded:
            return None
        upstream.turns.append(body)
        point = points[min(len(upstream.turns), len(points)) - 1]
        response, events = build_turn(request.url.path, body, point)
        return build_reply(response, events, body.get("stream") or "stream" in request.url.path)

    upstream.reset(override=override_response)


def build_text_turn(upstream, template, path, body, point):
    """Return a text answer, streamed in fragments of five characters."""
    if "Content" in path:
        point = [round(1000 * value / side) for value, side in zip(point, SIZE, strict=True)]
    text = PROSE + template.format(format_click(point, intent=INTENT))
    fragments = re.findall(r"(?s).{1,5}", text)
    if "messages" in path:
        response, events = upstream.build_message(body, text, None)
        deltas = [events[3] | {"delta": {"type": "text_delta", "text": part}} for part in fragments]
        return response, [*events[:3], *deltas, *events[4:]]
    if "responses" in path:
        response, (created, added, *final_events) = upstream.build_response(body, text, None)
        location = {"output_index": 0, "content_index": 0, "item_id": added["item"]["id"]}
        block = {"type": "output_text", "text": "", "annotations": []}
        return response, [
            created,
            added | {"item": added["item"] | {"content": []}},
            {"type": "response.content_part.added", "part": block, **location},
            *({"type": "response.output_text.delta", "delta": part, **location} for part in fragments),
            *final_events,
        ]
    response, events = upstream.build_content(body, text, None)
    return response, [*(upstream.build_content(body, part, None)[1][0] for part in fragments), events[-1]]


def stream_anthropic_text(url):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": SCREENSHOT}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "TASK"}, image]}]
    client = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0)
    with client.messages.stream(model="claude-sonnet-4-6", max_tokens=99, messages=messages) as events:
        fragments = list(events.text_stream)
        assert "".join(block.text for block in events.get_final_message().content) == "".join(fragments)
    return fragments


def stream_responses_text(url):
    content = [{"type": "input_text", "text": "TASK"}, {"type": "input_image", "image_url": SCREENSHOT_URL}]
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
    with client.responses.stream(model="gpt-5.4", input=[{"role": "user", "content": content}]) as events:
        return [event.delta for event in events if event.type == "response.output_text.delta"]


def stream_gemini_text(url):
    parts = [{"text": "TASK"}, {"inline_data": {"mime_type": "image/png", "data": SCREENSHOT}}]
    with genai.Client(api_key="key", http_options={"base_url": url}) as client:
        chunks = client.models.generate_content_stream(model="gemini-3.1-pro", contents=[{"parts": parts}])
        return [chunk.text or "" for chunk in chunks]


@pytest.mark.parametrize("stream_text", [stream_anthropic_text, stream_responses_text, stream_gemini_text])
@pytest.mark.parametrize(
    ("template", "points"),
    [("```json\n{}\n```", [TARGET]), ("{} Done.", [FAR_MISS, TARGET]), ("```json\n{}\n```", [FAR_MISS])],
    ids=["passed", "retried", "withheld"],
)
def test_streamed_json_after_prose_is_judged(upstream, proxy_url, stream_text, template, points):
    script_turns(upstream, points, lambda *arguments: build_text_turn(upstream, template, *arguments))
    fragments = stream_text(proxy_url)
    text = "".join(fragments)
    assert fragments[:3] == ["I see", " the ", "form."]
    # A retry's message has another id in the Responses API, so it cannot continue the one that is open.
    is_repeated = stream_text is stream_responses_text and len(points) > 1
    assert text.count("I see") == 1 + is_repeated
    if points[-1] == TARGET:
        point = (500, 444) if stream_text is stream_gemini_text else TARGET
        expected = (
            "I see the form." * is_repeated + PROSE + template.format(format_click(point, intent=INTENT))
        )
        assert text.replace(" ", "") == expected.replace(" ", "")
        assert len(upstream.turns) == len(points)
    else:
        assert "{" not in text and "misclick withheld" in text


def build_function_turn(upstream, body, point):
    response, events = upstream.build_chat_completion(body, "", None)
    call = {"name": "computer", "arguments": format_click(point)}
    finish = {"index": 0, "finish_reason": "function_call"}
    response["choices"] = [
        finish | {"message": {"role": "assistant", "content": None, "function_call": call}}
    ]
    fragments = [
        {"name": "computer"},
        {"arguments": call["arguments"][:9]},
        {"arguments": call["arguments"][9:]},
    ]
    choices = [{"index": 0, "delta": {"function_call": fragment}} for fragment in fragments]
    return response, [events[0] | {"choices": [choice]} for choice in (*choices, finish | {"delta": {}})]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("points", [[FAR_MISS, TARGET], [FAR_MISS]], ids=["retried", "withheld"])
def test_function_call_is_judged_and_the_live_page_counts_every_call(upstream, proxy_url, is_stream, points):
    script_turns(upstream, points, lambda _, body, point: build_function_turn(upstream, body, point))
    completions = openai.OpenAI(base_url=f"{proxy_url}/v1", api_key="key", max_retries=0).chat.completions
    request = {"model": "unlisted", "messages": CHAT_MESSAGES, "functions": [{"name": "computer"}]}
    if is_stream:
        with completions.stream(**request) as events:
            [choice] = events.get_final_completion().choices
    else:
        [choice] = completions.create(**request).choices
    if points[-1] == TARGET:
        assert json.loads(choice.message.function_call.arguments) == json.loads(format_click(TARGET))
        assert choice.finish_reason == "function_call"
    else:
        assert (choice.message.function_call, choice.finish_reason) == (None, "stop")
        assert "misclick withheld" in choice.message.content
    token = get_live_url(proxy_url, "/misclick/").rpartition("=")[2]
    state = httpx2.get(f"{proxy_url}/misclick/state", headers={"x-misclick-token": token}).json()
    call_counts = [decision["calls"] for decision in state["decisions"][: len(upstream.turns)]]
    assert sum(call_counts) == len(upstream.headers) - 1


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["", "Next: ", "\n```json\n", "\n```\n", " {name} ", "[3] "]), min_size=4, max_size=4
    ),
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999)), min_size=1, max_size=3),
)
def test_every_json_action_in_a_text_is_found_and_moved(separators, points):
    values = [*map(format_click, points), ""]
    parts = [{"type": "text", "text": "".join(map("".join, zip(separators, values, strict=False)))}]
    actions = list(find_response_actions(AnthropicMessages(), parts, SIZE, None))
    assert [action.action.point for action in actions] == points
    for action in actions:
        action.move_to((1234, 5))
    assert parts[0]["text"].count('"x":1234,"y":5') == len(points)


def test_json_in_reasoning_is_no_action():
    text = f"Maybe {format_click(TARGET)}"
    assert not list(find_response_actions(GeminiContent(), [{"text": text, "thought": True}], SIZE, None))
    parts = [{"type": "text", "text": f"<think>{text}</think>Done."}]
    assert not list(find_response_actions(AnthropicMessages(), parts, SIZE, None))


def test_withheld_action_of_a_batch_removes_the_json_after_it():
    text = f"First [{format_click((1, 2))}, {format_click((3, 4))}], then {format_click((5, 6))}"
    protocol, parts = AnthropicMessages(), [{"type": "text", "text": text}]
    remaining_parts = list(find_response_actions(protocol, parts, SIZE, None))[1].truncate_parts(
        protocol, parts, "no"
    )
    assert [one.action.point for one in find_response_actions(protocol, remaining_parts, SIZE, None)] == [
        (1, 2)
    ]


def test_long_integer_in_prose_does_not_hide_an_action():
    parts = [{"type": "text", "text": f'{PROSE}{{"id": {"1" * 5_000}}} {format_click(TARGET)}'}]
    [action] = find_response_actions(AnthropicMessages(), parts, SIZE, None)
    assert action.action.point == TARGET


def test_prose_with_many_json_values_is_parsed_once(monkeypatch):
    starts, raw_decode = [], json.JSONDecoder.raw_decode
    monkeypatch.setattr(
        json.JSONDecoder,
        "raw_decode",
        lambda *arguments: starts.append(arguments[2]) or raw_decode(*arguments),
    )
    parts = [{"type": "text", "text": PROSE + '{"row": 1}\n' * 50 + format_click(TARGET)}]
    [action] = find_response_actions(AnthropicMessages(), parts, SIZE, None)
    assert action.action.point == TARGET
    assert len(starts) == 51
