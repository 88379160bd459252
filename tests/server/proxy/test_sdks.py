"""The vendors' real SDKs through the proxy, with only the base URL changed."""

import base64
import json
import re
from typing import NamedTuple

import anthropic
import openai
import pytest
from google import genai
from support.vendors.scripted_upstream import (
    INTENT,
    SIZE,
    TARGET,
    TARGET_BOX,
    TOKENS_PER_CALL,
    encode_screenshot,
)

SCREENSHOT = encode_screenshot()
SCREENSHOT_URL = f"data:image/png;base64,{SCREENSHOT}"
FAR_MISS = (60, 660)
KEY = "key-of-the-client"


class Turn(NamedTuple):
    points: list
    text: str
    input_tokens: int


def call_anthropic(url, stream):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": SCREENSHOT}}
    messages = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0).beta.messages
    request = {
        "model": "claude-sonnet-4-6",
        "max_tokens": 1000,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "TASK"}, image]}],
        "tools": [
            {
                "type": "computer_20251124",
                "name": "computer",
                "display_width_px": 1280,
                "display_height_px": 720,
            }
        ],
    }
    if stream:
        with messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = messages.create(**request)
    points = [block.input["coordinate"] for block in message.content if block.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if points else "end_turn")
    assert all(block.signature for block in message.content if block.type == "thinking")
    return Turn(
        points,
        " ".join(block.text for block in message.content if block.type == "text"),
        message.usage.input_tokens,
    )


def create_response(url, stream, **request):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0).responses
    content = [{"type": "input_text", "text": "TASK"}, {"type": "input_image", "image_url": SCREENSHOT_URL}]
    request = {
        "model": "gpt-5.4",
        "tools": [{"type": "computer"}],
        "input": [{"role": "user", "content": content}],
    } | request
    if not stream:
        return responses.create(**request)
    with responses.stream(**request) as events:
        sequence_numbers = [event.sequence_number for event in events]
        assert sequence_numbers == list(range(len(sequence_numbers)))
        return events.get_final_response()


def call_responses(url, stream):
    response = create_response(url, stream)
    actions = [action for item in response.output if item.type == "computer_call" for action in item.actions]
    return Turn(
        [(action.x, action.y) for action in actions], response.output_text, response.usage.input_tokens
    )


def call_gemini(url, stream):
    with genai.Client(api_key=KEY, http_options={"base_url": url}) as client:
        request = {
            "model": "gemini-2.5-computer-use-preview",
            "contents": [
                "TASK",
                genai.types.Part.from_bytes(data=base64.b64decode(SCREENSHOT), mime_type="image/png"),
            ],
            "config": {"tools": [{"computer_use": {"environment": "ENVIRONMENT_BROWSER"}}]},
        }
        models = client.models
        chunks = (
            list(models.generate_content_stream(**request))
            if stream
            else [models.generate_content(**request)]
        )
    parts = [part for chunk in chunks for part in chunk.parts or ()]
    assert all(part.thought_signature for part in parts if part.function_call)
    calls = [part.function_call.args for part in parts if part.function_call]
    points = [(call["x"] * SIZE[0] / 1000, call["y"] * SIZE[1] / 1000) for call in calls]
    return Turn(
        points, "".join(part.text or "" for part in parts), chunks[-1].usage_metadata.prompt_token_count
    )


def create_chat_completion(url, stream, **request):
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0).chat.completions
    content = [{"type": "text", "text": "TASK"}, {"type": "image_url", "image_url": {"url": SCREENSHOT_URL}}]
    request["messages"] = [{"role": "user", "content": content}]
    if not stream:
        return completions.create(**request)
    with completions.stream(**request) as events:
        return events.get_final_completion()


def call_chat_tool(url, stream):
    tools = [{"type": "function", "function": {"name": "computer", "parameters": {}}}]
    completion = create_chat_completion(url, stream, model="unlisted", tools=tools)
    message = completion.choices[0].message
    points = [json.loads(call.function.arguments)["coordinate"] for call in message.tool_calls or ()]
    assert completion.choices[0].finish_reason == ("tool_calls" if points else "stop")
    return Turn(points, message.content or "", completion.usage.prompt_tokens)


def call_chat_text(url, stream):
    completion = create_chat_completion(url, stream, model="bytedance-seed/ui-tars-1.5-7b")
    text = completion.choices[0].message.content
    points = [
        tuple(map(int, pair)) for pair in re.findall(r"left_double\(start_box='\((\d+),(\d+)\)'\)", text)
    ]
    return Turn(points, text, completion.usage.prompt_tokens)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(params=[call_anthropic, call_responses, call_gemini, call_chat_tool, call_chat_text])
def take_turn(request, proxy_url, stream):
    return lambda: request.param(proxy_url, stream)


def is_hit(point):
    return TARGET_BOX[0] <= point[0] <= TARGET_BOX[2] and TARGET_BOX[1] <= point[1] <= TARGET_BOX[3]


def test_correct_click_passes_and_usage_includes_evidence_calls(upstream, take_turn):
    turn = take_turn()
    [point] = turn.points
    assert is_hit(point)
    assert len(upstream.turns) == 1
    assert INTENT in json.dumps(upstream.grounding_requests)
    assert turn.input_tokens == TOKENS_PER_CALL * len(upstream.headers) > TOKENS_PER_CALL
    assert all(KEY in str(headers.values()) for headers in upstream.headers)


def test_withheld_click_is_retried_with_feedback(upstream, take_turn):
    upstream.reset([FAR_MISS, TARGET])
    turn = take_turn()
    [point] = turn.points
    assert is_hit(point)
    assert ["misclick withheld" in json.dumps(body) for body in upstream.turns] == [False, True]
    assert turn.input_tokens == TOKENS_PER_CALL * len(upstream.headers)


def test_exhausted_retries_give_a_turn_without_a_click(upstream, take_turn):
    upstream.reset([FAR_MISS])
    turn = take_turn()
    assert turn.points == []
    assert "misclick withheld" in turn.text
    assert len(upstream.turns) == 3


@pytest.mark.parametrize("call_api", [call_anthropic, call_responses, call_gemini, call_chat_tool])
def test_missing_intent_is_requested_from_the_model(upstream, proxy_url, call_api):
    upstream.reset(text="")
    assert len(call_api(proxy_url, stream=False).points) == 1
    assert INTENT in json.dumps(upstream.grounding_requests)


@pytest.mark.parametrize(
    "points", [[FAR_MISS, TARGET], [FAR_MISS] * 3 + [TARGET]], ids=["retried", "exhausted"]
)
@pytest.mark.parametrize("uses_previous_id", [True, False])
def test_responses_conversation_stays_valid(upstream, proxy_url, stream, points, uses_previous_id):
    upstream.reset(points)
    first = create_response(proxy_url, stream)
    screenshot = {"type": "computer_screenshot", "image_url": SCREENSHOT_URL}
    items = [
        {"type": "computer_call_output", "call_id": item.call_id, "output": screenshot}
        for item in first.output
        if item.type == "computer_call"
    ] or [{"role": "user", "content": [{"type": "input_image", "image_url": SCREENSHOT_URL}]}]
    if uses_previous_id:
        second = create_response(proxy_url, stream, previous_response_id=first.id, input=items)
    else:
        history = [item.model_dump(exclude_none=True) for item in first.output]
        second = create_response(proxy_url, stream, input=history + items)
    assert second.output[-1].type == "computer_call"


def test_withheld_click_with_safety_check_is_not_retried(upstream, proxy_url):
    upstream.reset([FAR_MISS, TARGET])
    upstream.safety_checks = [{"id": "check", "code": "malicious_instructions"}]
    assert call_responses(proxy_url, stream=False).points == []
    assert len(upstream.turns) == 1


def test_safety_check_reaches_the_client(upstream, proxy_url):
    upstream.safety_checks = [{"id": "check", "code": "malicious_instructions"}]
    assert create_response(proxy_url, stream=True).output[-1].pending_safety_checks[0].id == "check"


def test_text_click_of_a_model_without_a_profile_is_withheld(upstream, proxy_url, stream):
    text = create_chat_completion(proxy_url, stream, model="unlisted").choices[0].message.content
    assert "start_box" not in text
    assert "profile" in text
