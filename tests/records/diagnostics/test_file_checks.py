"""Bad input, and mistakes that would give a plausible wrong answer."""

import gzip
import json
import shutil

import msgspec
import numpy as np
import pytest
from support.lines import get_input_error, write_lines
from support.synthetic import generate_synthetic_records

import misclick

VALID_RECORD = {
    "id": 1,
    "size": [800, 600],
    "target": {"box": [10, 10, 50, 30]},
    "greedy": {"click": [20, 20]},
}
SCREEN = np.array([1920, 1080])


def create_second_line(**changes):
    return json.dumps(VALID_RECORD | {"id": 2} | changes)


def create_greedy_line(**fields):
    return create_second_line(greedy={"click": [20, 20], **fields})


INVALID_LINES = {
    "cut off": (create_second_line()[:-9], None, "cut off"),
    "NaN": (create_greedy_line(click=[np.nan, 2]), "greedy.click", "not a finite"),
    "NaN as text": (create_second_line(scores={"mine": "nan"}), "scores.mine", "not a finite"),
    "infinite": (create_second_line(hidden=[1, np.inf]), "hidden", "not a finite"),
    "duplicate id": (create_second_line(id="1"), "id", "duplicate of line 1"),
    "no id": ('{"correct": true}', "id", "missing"),
    "no answer": ('{"id": 2}', "greedy", "neither"),
    "no object": ("[1, 2]", None, "expected object"),
    "Python's repr": (str(VALID_RECORD), None, "not valid JSON"),
    "inverted box b16": (create_second_line(target={"box": [50, 10, 10, 30]}), "target", "inverted"),
    "x, y, w, h b16": (
        create_second_line(target={"box": [300, 200, 40, 20]}),
        "target",
        "not x, y, width, height",
    ),
    "box off the image b16": (create_second_line(target={"box": [900, 10, 950, 30]}), "target", "outside"),
    "bare box": (create_second_line(target=[10, 10, 50, 30]), "target", "box"),
    "two targets": (
        create_second_line(target={"box": [1, 1, 2, 2], "absent": True}),
        "target",
        "exactly one",
    ),
    "confidence to 100": (create_second_line(confidence_1s=85), "confidence_1s", "divide a percentage"),
    "misspelt": (create_second_line(sampels=[]), "sampels", "'samples'"),
    "misspelt inside": (create_second_line(greedy={"clik": [1, 2]}), "greedy.clik", "'click'"),
    "another tool's name": (create_second_line(hidden_state=[1.0]), "hidden_state", "'hidden'"),
    "three numbers": (create_second_line(samples=[{"click": [1, 2, 3]}]), "samples[0].click", "[x, y]"),
    "probabilities": (create_greedy_line(logprobs=[0.9, 0.8]), "greedy.logprobs", "logarithm"),
    "uneven lists": (
        create_greedy_line(logprobs=[-1], entropies=[1, 2]),
        "greedy.entropies",
        "1 logprobs, 2 entropies",
    ),
    "status": (create_greedy_line(status="good"), "greedy.status", "abstained"),
    "label": (create_second_line(correct="maybe"), "correct", "true or false"),
    "cell in other letters": (create_second_line(model="R"), "model", "only in letter case"),
}


@pytest.mark.parametrize("case", INVALID_LINES)
def test_invalid_line_error_has_field_and_remedy(tmp_path, case):
    line, field, expected_message = INVALID_LINES[case]
    (path := tmp_path / "r.jsonl").write_text(f"{json.dumps(VALID_RECORD)}\n\n{line}\n")
    error = get_input_error(path)
    assert (error.file, error.line, error.field) == (path, 3, field)
    assert expected_message in str(error)


@pytest.mark.parametrize("command", ["evaluate", "score"])
@pytest.mark.parametrize(
    "case", ["cut off", "NaN", "duplicate id", "inverted box b16", "empty", "unknown method"]
)
def test_a_command_exits_with_2_and_writes_nothing(tmp_path, cli, command, case):
    lines = [json.dumps(VALID_RECORD), *INVALID_LINES.get(case, ())[:1]]
    (path := tmp_path / "r.jsonl").write_text("" if case == "empty" else "\n".join(lines))
    methods = ["--methods", "cpp"] if case == "unknown method" else []
    outcome = cli(command, path, "--out", tmp_path / "out.csv", *methods)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert ("'cpp'" if methods else str(path)) in outcome.err
    assert list(tmp_path.iterdir()) == [path]


def test_an_error_in_an_array_names_its_line(tmp_path):
    text = json.dumps([VALID_RECORD, VALID_RECORD | {"id": 2, "p_true": 7}], indent=1)
    (path := tmp_path / "r.json").write_text(text)
    assert get_input_error(path).line == text.splitlines().index(" {", 2) + 1
    path.write_text(text[:-30])
    assert "cut off" in get_input_error(path).problem


@pytest.mark.parametrize(
    ("text", "line", "field", "expected_message"),
    [
        ("id,correct,s\na,1,0.5\nb,0,inf\n", 3, "s", "not a finite"),
        ("id,correct,s\na,1,0.5\nb,0,#DIV/0!\n", 3, "s", "not a finite"),
        ("id,correct,s\na,1,0.5\na,0,0.1\n", 3, "id", "duplicate of line 2"),
        ("id,correct,s\na,1,0.5\nb,0.5,0.1\n", 3, "correct", "not true or false"),
        ("id,correct,s\na,1,0.5\nb,,0.5\n", 3, "correct", "empty"),
        ("id,correct,s\na,1,0.5\nb,0", 3, None, "2 cells"),
        ("id,corect,s\na,1,0.5\n", None, "corect", "'correct'"),
        ("id,correct,scren\na,1,5\n", None, "scren", "'screen'"),
        ("name,correct\na,1\n", None, "id", "missing"),
        ("id,correct\n", None, None, "no records"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, text, line, field, expected_message):
    (path := tmp_path / "s.csv").write_text(text)
    error = get_input_error(path)
    assert (error.line, error.field, expected_message in str(error)) == (line, field, True), error


@pytest.mark.parametrize(
    ("name", "data", "expected_message"),
    [
        ("r.jsonl", b" \n", "empty"),
        ("r.json", b"[]", "empty"),
        ("r.jsonl", json.dumps(VALID_RECORD).encode("utf-16"), "UTF-8"),
        ("r.jsonl", '{"id": "é", "correct": true}'.encode("cp1252"), "UTF-8"),
        ("r.jsonl.gz", gzip.compress(json.dumps(VALID_RECORD).encode())[:-12], "gzip"),
        ("r.parquet", b"PAR1 cut off", "Parquet"),
        ("r.xlsx", b"PK", "CSV"),
        ("r.jsonl", b'{"id": 1, "instruction": "Save", "image": "1.png"}', "misclick capture"),
        ("r.json", b'{"details": [{"bbox": [1, 1, 5, 5], "correctness": "?"}]}', "details[0].correctness"),
        ("r.json", b'{"details": [{"bbox": [1, 1, 5, 5], "pred": "left"}]}', "fields: bbox, pred"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected(tmp_path, name, data, expected_message):
    (tmp_path / name).write_bytes(data)
    assert expected_message in str(get_input_error(tmp_path / name))


def test_path_without_records_is_rejected(tmp_path):
    assert "holds no records" in get_input_error(tmp_path).problem
    assert "no such file" in get_input_error(tmp_path / "r.jsonl").problem


def test_hidden_state_width_mismatch_is_rejected(tmp_path):
    path = write_lines(
        tmp_path / "r.jsonl",
        [VALID_RECORD | {"hidden": [1, 2]}, VALID_RECORD | {"id": 2, "hidden": [1, 2, 3]}],
    )
    assert (get_input_error(path).line, get_input_error(path).field) == (2, "hidden")


@pytest.mark.parametrize("named", [{}, {"model": "m", "dataset": "d"}])
def test_duplicate_cell_is_rejected(tmp_path, named):
    path = write_lines(tmp_path / "r.jsonl", [VALID_RECORD | named])
    copy = shutil.copy(path, tmp_path / "r (copy).jsonl")
    for paths in ([path, path], [path, copy], [tmp_path]):
        assert "given twice" in get_input_error(paths).problem


def test_files_that_only_share_their_name_are_not_joined(tmp_path):
    for number in range(2):
        write_lines(tmp_path / f"agent {number}" / "records.jsonl", [VALID_RECORD | {"id": number}])
    assert "given twice" in get_input_error(tmp_path).problem


def create_records_in_frames(items, clicks=SCREEN, boxes=SCREEN, omitted_fields=()):
    """Return synthetic records whose screen's far corner has these coordinates."""
    for record in msgspec.to_builtins(list(generate_synthetic_records(items, width=0))):
        fields = {
            "id": record["id"],
            "size": record["size"],
            "target": {
                "box": (np.reshape(record["target"]["box"], (2, 2)) / SCREEN * boxes).ravel().tolist()
            },
            "greedy": {"click": (record["greedy"]["click"] / SCREEN * clicks).tolist()},
        }
        yield {name: value for name, value in fields.items() if name not in omitted_fields}


@pytest.mark.parametrize(
    ("items", "frames", "field", "expected_message"),
    [
        (3, {"clicks": 1}, "greedy.click", "0 to 1,"),
        (3, {"boxes": 1}, "target", "0 to 1,"),
        (3, {"clicks": 1, "boxes": 1}, "target", "0 to 1,"),
        (20, {"clicks": 1000}, "greedy.click", "0 to 1000"),
        (20, {"boxes": 1000}, "target", "0 to 1000"),
        (150, {"clicks": 1000, "boxes": 1000}, "target", "0 to 1000"),
        (150, {"clicks": 1000, "omitted_fields": ["size"]}, "greedy.click", "0 to 1000"),
        (150, {"clicks": 1000, "omitted_fields": ["target"]}, "greedy.click", "0 to 1000"),
    ],
    ids=str,
)
def test_non_pixel_coordinates_are_rejected(tmp_path, items, frames, field, expected_message):
    error = get_input_error(write_lines(tmp_path / "r.jsonl", create_records_in_frames(items, **frames)))
    assert (error.field, expected_message in error.problem) == (field, True)


@pytest.mark.parametrize("size", [(512, 512), (1000, 1000), (1024, 768), (1280, 720), (3840, 2160)])
def test_a_model_that_clicks_at_random_is_not_refused(tmp_path, size):
    rng = np.random.default_rng(0)
    for items in (10, 40, 400):
        corners, clicks = rng.uniform(0, 0.9, (items, 2)) * size, rng.random((items, 2)) * size
        records = [
            {"id": n, "size": size, "target": {"box": [x, y, x + 90, y + 50]}, "greedy": {"click": click}}
            for n, ((x, y), click) in enumerate(zip(corners.tolist(), clicks.tolist(), strict=True))
        ]
        assert len(misclick.read(write_lines(tmp_path / "r.jsonl", records))[0]) == items
