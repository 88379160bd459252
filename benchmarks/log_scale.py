"""The guard, the live page, labelling, `gate fit` and reviewers on a small and a large synthetic log.

A guard logs 400 checks, whose lines are then repeated with new ids and instructions.
"""

import io
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from fastapi.testclient import TestClient
from measuring import QUICK, print_table, time_call, write_records
from PIL import Image, ImageChops

import misclick
from misclick.records.readers.reviewers import join_reviewers
from misclick.records.runs.reader import read_run_records
from misclick.server.label_page.routes import create_label_app

DECISION_COUNTS = [int(argument) for argument in sys.argv[1:] if argument.isdigit()] or (
    [400, 800] if QUICK else [2_000, 100_000]
)
CHECK_COUNT = 50 if QUICK else 400
REPEATS, MAX_LABELS, RISK = 20, 400, 0.2
SIZE, TARGET_SIZE = (1280, 800), 30


def locate_target(image: Image.Image, instruction: str) -> tuple[float, float] | None:
    """The model: it clicks the center of whatever is not white."""
    box = ImageChops.invert(image).getbbox()
    return box and ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)


def generate_check(rng: random.Random) -> tuple[bytes, tuple[float, float], list[int]]:
    """Return a screenshot, the agent's click, which misses one time in ten, and the target's box."""
    x, y = (rng.randrange(side - TARGET_SIZE) for side in SIZE)
    image, box = Image.new("RGB", SIZE, "white"), [x, y, x + TARGET_SIZE, y + TARGET_SIZE]
    image.paste("blue", box)
    image.save(file := io.BytesIO(), "PNG")
    click = (x + rng.uniform(13, 17), y + rng.uniform(13, 17))
    return (
        file.getvalue(),
        click if rng.random() > 0.1 else (rng.randrange(SIZE[0]), rng.randrange(SIZE[1])),
        box,
    )


def open_guard(directory: Path) -> misclick.Guard:
    return misclick.Guard(misclick.load_starter_gate(), locate_target, log=directory, log_megabytes=10_000)


def write_log(directory: Path, decision_count: int) -> dict[str, list[int]]:
    """Write the log, and return the target's box by the prefix of an id."""
    rng, boxes = random.Random(0), {}
    with open_guard(directory) as guard:
        for _ in range(CHECK_COUNT):
            screenshot, click, box = generate_check(rng)
            boxes[guard.check(screenshot, "Open the order", click).id] = box
            guard.flush()
    for name in ("items.jsonl", "calls.jsonl"):
        lines = [json.loads(line) for line in (directory / name).read_text().splitlines()]
        write_records(
            directory / name,
            (
                line
                | {"id": f"{line['id']}-{index}"}
                | ({"instruction": f"Open order {index}"} if name == "items.jsonl" else {})
                for index in range(decision_count // CHECK_COUNT)
                for line in lines
            ),
        )
    return boxes


def time_median(function: Callable[[], object], prepare: Callable[[], object] = lambda: None) -> float:
    return median((prepare(), time_call(function))[1] for _ in range(REPEATS))


def time_guard(directory: Path) -> dict[str, float]:
    rng, seconds, start = random.Random(1), {}, time.perf_counter()
    with open_guard(directory) as guard:
        seconds["Open a guard"] = time.perf_counter() - start
        screenshot, click, _ = generate_check(rng)

        def log_check() -> None:
            guard.check(screenshot, "Open the order", click)
            guard.flush()

        seconds["Check and log a click"] = time_median(log_check)
        seconds["Audit summary, first"] = time_call(guard.get_audit_summary)
        seconds["Audit summary after a click"] = time_median(guard.get_audit_summary, log_check)
    return seconds


def time_labelling(directory: Path, boxes: dict[str, list[int]]) -> dict[str, float]:
    start = time.perf_counter()
    labelling = misclick.Labelling(directory, risk=RISK)
    client = TestClient(create_label_app(labelling), base_url="http://127.0.0.1")
    state = client.get("/state").raise_for_status().json()
    seconds = {"Open the labelling page": time.perf_counter() - start}
    times: dict[str, list[float]] = {"draw": [], "audit": []}
    while not labelling.is_certified and len(times["draw"]) < MAX_LABELS:
        is_audit = len(times["audit"]) < REPEATS and state["items"][0]["kind"] == "audit"
        item_id = state["items"][0]["id"] if is_audit else labelling.get_next_item().id
        target = {"box": boxes.get(item_id.partition("-")[0], [0, 0, 9, 9])}
        label = {"id": item_id, "kind": "audit" if is_audit else "draw", "target": target}
        start = time.perf_counter()
        state = client.post("/label", json=label).raise_for_status().json()
        times[label["kind"]].append(time.perf_counter() - start)
    return seconds | {
        "Label a draw": median(times["draw"]),
        "Label a draw, slowest": max(times["draw"]),
        "Label an audit": median(times["audit"] or [float("nan")]),
        "List the labels": time_call(lambda: client.get("/labels").raise_for_status()),
    }


def time_reviewers(directory: Path) -> dict[str, float]:
    records = list(read_run_records(directory))
    reviews = (
        {"id": record.id, "model": "reviewer", "size": record.size, "greedy": {"click": record.greedy.click}}
        for record in records
    )
    reviewer_file = write_records(directory.with_name("reviewer.jsonl"), reviews)
    return {
        "Read the log": time_call(lambda: misclick.read(directory)),
        "Read it and join a reviewer": time_call(
            lambda: join_reviewers(misclick.read(directory), reviewer_file)
        ),
    }


def time_log(decision_count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "log")
        boxes = write_log(directory, decision_count)
        seconds = time_guard(directory) | time_labelling(directory, boxes)
        seconds["`gate fit`"] = time_call(lambda: misclick.fit_gate(directory, RISK))
        return seconds | time_reviewers(directory)


if __name__ == "__main__":
    # The first run loads modules and compiled kernels.
    _, *results = map(time_log, [400, *DECISION_COUNTS])
    print_table(
        ["Work", *(f"{count:,} decisions" for count in DECISION_COUNTS), "Ratio"],
        (
            [
                name,
                *(f"{1e3 * result[name]:,.1f} ms" for result in results),
                f"{results[-1][name] / seconds:.1f}×",
            ]
            for name, seconds in results[0].items()
        ),
    )
