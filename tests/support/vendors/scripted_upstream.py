"""A loopback server that plays a scripted computer-use model in four protocols, and clients for it.

The model's target is the red rectangle. It answers grounding requests truthfully, and each agent turn with the
next point of its script.
"""

import base64
import io
import json
import re
import socket
import threading
import time
from contextlib import contextmanager
from itertools import count

import numpy as np
import uvicorn
from PIL import Image
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

SIZE = (1280, 720)
TARGET_BOX = (600, 300, 680, 340)
TARGET = (640, 320)
INTENT = "I will click the red Save button."
TOKENS_PER_CALL = 100


def encode_screenshot(size=SIZE):
    image, file = Image.new("RGB", size, "white"), io.BytesIO()
    image.paste("red", TARGET_BOX)
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


@contextmanager
def run_app(app):
    """Serve an ASGI application in a thread, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.01)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)


class ScriptedUpstream:
    def __init__(self):
        self.app = Starlette(routes=[Route("/{path:path}", self.handle_request, methods=["GET", "POST"])])
        self.ids = count()
        self.reset()

    def reset(self, points=(TARGET,), text=INTENT, override=None):
        """The last of `points` repeats. `override(request, body)` may return a response of its own."""
        self.points, self.text, self.override = list(points), text, override
        self.turns, self.grounding_requests, self.headers = [], [], []
        self.pending_calls, self.safety_checks = {}, []

    async def handle_request(self, request):
        raw = (await request.body()).decode()
        body, path = json.loads(raw or "{}"), request.url.path
        self.headers.append(request.headers)
        if self.override and (response := await self.override(request, body)):
            return response
        point, text = None, self.text
        if "has not been performed yet" in raw:
            text = INTENT
        elif "Reply with JSON" in raw or ("chat" in path and "TASK" not in raw):
            self.grounding_requests.append(body)
            text = self.locate_target(raw, path)
        else:
            self.turns.append(body)
            point = self.points.pop(0) if len(self.points) > 1 else self.points[0]
        build = next(value for key, value in self.get_builders().items() if key in path)
        response, events = build(body, text, point)
        if response is None:
            return JSONResponse({"error": {"message": events}}, 400)
        if not (body.get("stream") or "stream" in path):
            return JSONResponse(response, headers={"x-request-id": "mock"})
        lines = [
            (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
            for event in events
        ]
        return StreamingResponse(
            iter(lines + ["data: [DONE]\n\n"] * ("chat" in path)), media_type="text/event-stream"
        )

    def get_builders(self):
        return {
            "messages": self.build_message,
            "responses": self.build_response,
            "enerateContent": self.build_content,
            "chat": self.build_chat_completion,
        }

    def locate_target(self, raw, path):
        image = Image.open(io.BytesIO(base64.b64decode(re.search(r"iVBORw0K[\w+/=]+", raw)[0])))
        pixels = np.asarray(image.convert("RGB"))
        rows, columns = np.nonzero((pixels[..., 0] > 200) & (pixels[..., 1] < 50))
        if not len(rows):
            return "[]" if "enerateContent" in path else '{"x": null, "y": null}'
        x, y = round(columns.mean()), round(rows.mean())
        if "enerateContent" in path:
            return json.dumps([{"point": [round(1000 * y / image.height), round(1000 * x / image.width)]}])
        return f"Action: click(start_box='({x},{y})')" if "ui-tars" in raw else json.dumps({"x": x, "y": y})

    def build_message(self, body, text, point):
        number = next(self.ids)
        content = [{"type": "text", "text": text}] if text else []
        if point:
            thinking = [{"type": "thinking", "thinking": "Hm.", "signature": f"signature-{number}"}] * bool(
                text
            )
            arguments = {"action": "left_click", "coordinate": list(point)}
            content = [
                *thinking,
                *content,
                {"type": "tool_use", "id": f"toolu_{number}", "name": "computer", "input": arguments},
            ]
        usage = {"input_tokens": TOKENS_PER_CALL, "output_tokens": 10}
        message = {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "usage": usage,
        }
        stop = {"stop_reason": "tool_use" if point else "end_turn", "stop_sequence": None}
        events = [{"type": "message_start", "message": message | {"content": []}}, {"type": "ping"}]
        for index, block in enumerate(content):
            if block["type"] == "tool_use":
                encoded, start = json.dumps(block["input"]), block | {"input": {}}
                deltas = [
                    {"type": "input_json_delta", "partial_json": part} for part in (encoded[:9], encoded[9:])
                ]
            else:
                fields = [key for key in block if key != "type"]
                start = block | dict.fromkeys(fields, "")
                deltas = [{"type": f"{key}_delta", key: block[key]} for key in fields]
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events += [
            {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 10}},
            {"type": "message_stop"},
        ]
        return message | stop | {"content": content, "unknown_field": 1}, events

    def build_response(self, body, text, point):
        items = body["input"]
        answered = {item.get("call_id") for item in items if item.get("type") == "computer_call_output"}
        called = {item["call_id"] for item in items if item.get("type") == "computer_call"}
        if answered != called | self.pending_calls.get(body.get("previous_response_id"), set()):
            return None, "No tool output found for a computer call, or no call for an output."
        for item, following in zip(items, [*items[1:], {}], strict=True):
            if item.get("type") == "reasoning" and following.get("id") != item["id"].replace("rs", "cu"):
                return None, "A reasoning item was provided without its required following item."
        number = next(self.ids)
        self.pending_calls[f"resp_{number}"] = {f"call_{number}"} if point else set()
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output = [
            {
                "type": "message",
                "id": f"msg_{number}",
                "role": "assistant",
                "status": "completed",
                "content": content,
            }
        ]
        if point:
            call = {
                "type": "computer_call",
                "id": f"cu_{number}",
                "call_id": f"call_{number}",
                "status": "completed",
            }
            call["actions"] = [{"type": "click", "button": "left", "x": point[0], "y": point[1]}]
            summary = [{"type": "summary_text", "text": text}] * bool(text)
            output = [
                {"type": "reasoning", "id": f"rs_{number}", "summary": summary},
                call | {"pending_safety_checks": self.safety_checks},
            ]
        response = {"id": f"resp_{number}", "object": "response", "status": "completed", "output": output}
        response["usage"] = {"input_tokens": TOKENS_PER_CALL, "output_tokens": 10}
        events = [{"type": "response.created", "response": response | {"output": [], "usage": None}}]
        for index, item in enumerate(output):
            events += [
                {"type": f"response.output_item.{end}", "output_index": index, "item": item}
                for end in ("added", "done")
            ]
        events.append({"type": "response.completed", "response": response})
        return response, [event | {"sequence_number": index} for index, event in enumerate(events)]

    def build_content(self, body, text, point):
        parts = [{"text": text}] if text else []
        if point:
            arguments = {"x": round(1000 * point[0] / SIZE[0]), "y": round(1000 * point[1] / SIZE[1])}
            parts.append(
                {"functionCall": {"name": "click_at", "args": arguments}, "thoughtSignature": "c2ln"}
            )

        def build_chunk(chunk_parts, **fields):
            candidate = {"content": {"role": "model", "parts": chunk_parts}, **fields}
            return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": TOKENS_PER_CALL}}

        chunks = [build_chunk([part]) for part in parts] + [build_chunk([{"text": ""}], finishReason="STOP")]
        return build_chunk(parts, finishReason="STOP"), chunks

    def build_chat_completion(self, body, text, point):
        number, deltas = next(self.ids), [{"role": "assistant", "content": text}]
        message = dict(deltas[0])
        if point and body.get("tools"):
            function = {
                "name": "computer",
                "arguments": json.dumps({"action": "left_click", "coordinate": point}),
            }
            message["tool_calls"] = [{"id": f"call_{number}", "type": "function", "function": function}]
            deltas.append({"tool_calls": [message["tool_calls"][0] | {"index": 0}]})
        elif point:
            # UI-TARS answers in the pixels of its resized screenshot.
            point = [
                round(value * seen / side) for value, seen, side in zip(point, (1288, 728), SIZE, strict=True)
            ]
            message["content"] = f"Thought: {text}\nAction: left_double(start_box='({point[0]},{point[1]})')"
            deltas = [
                {"role": "assistant"},
                *({"content": word} for word in re.split(r"(?<=\s)", message["content"])),
            ]
        finish = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        common = {
            "id": f"chat_{number}",
            "object": "chat.completion.chunk",
            "created": 1,
            "model": body["model"],
        }
        usage = {"usage": {"prompt_tokens": TOKENS_PER_CALL, "completion_tokens": 10, "total_tokens": 110}}
        events = [common | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        events += [common | {"choices": [finish | {"delta": {}}]}, common | {"choices": []} | usage]
        return common | {
            "object": "chat.completion",
            "choices": [finish | {"message": message}],
        } | usage, events
