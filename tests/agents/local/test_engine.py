"""The engine computes nothing twice, and batching, caching and memory pressure change no answer."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from PIL import Image
from support import tiny_models
from support.mock_backend import write_items

import misclick
from misclick.agents.backend import Picture, Request
from misclick.agents.local.engine import model_runner
from misclick.agents.screenshots import Screenshot

SCREENSHOT = tiny_models.create_screenshot(200, 90)
CLICK_REQUEST = Request(SCREENSHOT.to_picture(), "Save")
INTERNALS = frozenset({"hidden", "attention"})


def build_requests(screenshot, instructions=("Save", "Quit")):
    pictures = [screenshot.to_picture(), *map(screenshot.create_perturbation, range(3))]
    return [
        request
        for text in instructions
        for request in (
            *(Request(picture, text) for picture in pictures),
            *(Request(pictures[0], text, temperature=1.0, top_p=0.95, seed=seed) for seed in range(3)),
        )
    ]


def generate_texts(backend, requests):
    answers = dict(backend.answer(requests))
    assert not any(answer.error for answer in answers.values())
    return [answers[index].text for index in range(len(requests))]


def record_grids(backend):
    """Return a list that receives the grids of each vision pass."""
    grids = []
    backend.load_runner().model.base_model.visual.register_forward_pre_hook(
        lambda _, args, kwargs: grids.append(kwargs["grid_thw"].tolist()), with_kwargs=True
    )
    return grids


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the positional arguments of each call."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


def add_layer_hook(backend, callback):
    """Call `callback` with each pass's token count, after all but the last layer have written their keys."""
    last_layer = backend.load_runner().model.get_decoder().layers[-1]
    return last_layer.input_layernorm.register_forward_pre_hook(lambda _, args: callback(args[0].shape[1]))


def simulate_memory_limit(backend, max_tokens):
    """Return a list that receives the token count of each pass that fails."""
    failures = []

    def check_token_count(token_count):
        if token_count > max_tokens:
            failures.append(token_count)
            raise torch.OutOfMemoryError

    add_layer_hook(backend, check_token_count)
    return failures


@pytest.mark.parametrize(("model_type", "prefix_count"), [("qwen2_5_vl", 4), ("qwen3_vl", 8)])
def test_images_are_encoded_once_in_one_pass(create_backend, monkeypatch, model_type, prefix_count):
    backend = create_backend(model_type)
    grids = record_grids(backend)
    prefills = record_calls(monkeypatch, model_runner.ModelRunner, "prefill_prefixes")
    generate_texts(backend, build_requests(SCREENSHOT))
    second_turns = [Request(SCREENSHOT.to_picture(), text, "p_true", "(1, 2)") for text in ("Save", "Quit")]
    generate_texts(backend, second_turns)
    assert [len(batch) for batch in grids] == [4]
    assert [len(prefixes) for _, prefixes in prefills] == [prefix_count]


def test_crops_do_not_evict_screenshot_before_second_turn(create_backend):
    backend, other = create_backend(), tiny_models.create_screenshot(120, 90)
    generate_texts(backend, build_requests(other, ["Save"]))
    crops = [SCREENSHOT.create_crop((left, 0, left + 60, 40)) for left in range(80)]
    generate_texts(backend, [Request(crop, "Save") for crop in crops])
    grids = record_grids(backend)
    generate_texts(backend, [Request(other.to_picture(), "Save", "p_true", "(1, 2)")])
    assert not grids


def test_samples_share_each_step_and_the_prompt(create_backend):
    backend, token_counts = create_backend(), []
    generate_texts(backend, [replace(CLICK_REQUEST, instruction="Quit")])
    add_layer_hook(backend, token_counts.append)
    generate_texts(backend, [replace(CLICK_REQUEST, temperature=1.0, seed=seed) for seed in range(20)])
    assert len(token_counts) == backend.profile.max_tokens
    assert token_counts[0] == len("Save") + len("$\n^assistant\n(")


def test_each_layer_makes_one_attention_call_and_each_step_one_transfer(create_backend, monkeypatch):
    backend = create_backend()
    # The first size has 12 windows of four shapes.
    pictures = [tiny_models.create_screenshot(*size).to_picture() for size in ((400, 300), (70, 150))]
    vision_calls, text_calls = (
        record_calls(monkeypatch, getattr(misclick.agents.local.engine, name), "scaled_dot_product_attention")
        for name in ("layers", "attention")
    )
    transfers = record_calls(monkeypatch, model_runner, "copy_to_host")
    generate_texts(backend, [Request(picture, "Save", wants=INTERNALS) for picture in pictures])
    config, step_count = backend.load_runner().model.config, backend.profile.max_tokens + 1
    assert len(vision_calls) == len(pictures) * config.vision_config.depth
    assert len(text_calls) == (len(pictures) + step_count) * config.text_config.num_hidden_layers
    assert len(transfers) == step_count


def test_capture_decodes_several_screenshots_together(create_backend, monkeypatch, tmp_path):
    backend = create_backend()
    runner, barrier = backend.load_runner(), threading.Barrier(backend.concurrency, timeout=60)
    submit_task = runner.executor.submit
    monkeypatch.setattr(runner.executor, "submit", lambda task: (barrier.wait(), submit_task(task)))
    steps = record_calls(monkeypatch, model_runner.ModelRunner, "run_step")
    misclick.capture(backend, write_items(tmp_path, 8, size=(120, 90)), tmp_path / "run", methods=["msp"])
    assert [len({entry.tree for entry in running}) for _, running, _ in steps] == [8] * 6


def test_sequence_joins_running_batch(create_backend, monkeypatch):
    backend = create_backend(max_tokens=12)
    other = Request(tiny_models.create_screenshot(70, 150).to_picture(), "Quit", temperature=1.0)
    expected = generate_texts(create_backend(max_tokens=12), [CLICK_REQUEST, other])
    steps = record_calls(monkeypatch, model_runner.ModelRunner, "run_step")
    executor, is_submitted, futures = backend.load_runner().executor, threading.Event(), []
    submit_task = executor.submit

    def submit_during_third_step(_):
        if len(steps) == 3 and not futures:
            monkeypatch.setattr(executor, "submit", lambda task: (submit_task(task), is_submitted.set()))
            futures.append(pool.submit(generate_texts, backend, [other]))
            is_submitted.wait(60)

    add_layer_hook(backend, submit_during_third_step)
    with ThreadPoolExecutor(1) as pool:
        assert generate_texts(backend, [CLICK_REQUEST]) + futures[0].result() == expected
    assert [len(running) for _, running, _ in steps] == [1] * 3 + [2] * 9 + [1] * 3


def test_samples_do_not_depend_on_order_batching_or_threads(create_backend):
    requests = build_requests(SCREENSHOT)
    expected = generate_texts(create_backend(), requests)
    assert len(set(expected[4:7])) == 3
    assert generate_texts(create_backend(), requests[::-1]) == expected[::-1]
    backend = create_backend()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda request: generate_texts(backend, [request])[0], requests)) == expected


@pytest.mark.parametrize(
    "limits", [{"batch_tokens": 50}, {"tree_count": 1}, {"sequence_count": 3}, {"cache_tokens": 1}], ids=str
)
def test_scheduler_limits_do_not_change_answers(create_backend, limits):
    requests = build_requests(SCREENSHOT, ["Save", "Save the document under another name " * 9])
    backend = create_backend()
    scheduler = backend.load_runner().scheduler
    scheduler.limits = replace(scheduler.limits, **limits)
    assert generate_texts(backend, requests) == generate_texts(create_backend(), requests)


def test_cache_slots_are_reused(create_backend):
    backend = create_backend()
    expected = generate_texts(backend, [CLICK_REQUEST])
    for letters in ("abc", "def", "ghi"):
        generate_texts(backend, [replace(CLICK_REQUEST, instruction=letter * 400) for letter in letters])
    assert generate_texts(backend, [CLICK_REQUEST]) == expected
    cache = backend.load_runner().scheduler.model_runner.cache
    assert 1200 < cache.slot_count < 1500
    slot_counts = []
    for top in range(3):
        crops = [SCREENSHOT.create_crop((left, top, left + 60, top + 40)) for left in range(64)]
        generate_texts(backend, [Request(crop, "Save") for crop in crops])
        slot_counts.append(cache.slot_count)
    assert slot_counts[2] < 1.3 * slot_counts[0]


def test_collecting_internals_does_not_change_answer(create_backend):
    [(_, expected)] = create_backend().answer([CLICK_REQUEST])
    [(_, answer)] = create_backend().answer([replace(CLICK_REQUEST, wants=INTERNALS)])
    assert (answer.text, answer.logprobs) == (expected.text, expected.logprobs)
    assert (expected.hidden, expected.attention) == (None, None)
    assert len(answer.attention.strongest) == len(answer.tokens)


def test_internals_of_padded_answers_equal_unbatched_ones(create_backend):
    backend, texts = create_backend(), ["(1", "(12, 34)", "(5, 6) or"]
    requests = [
        Request(tiny_models.create_screenshot(width, 90).to_picture(), "Save", wants=INTERNALS)
        for width in (200, 70, 120)
    ]
    for index, answer in list(backend.observe(requests, texts)):
        [(_, expected)] = backend.observe([requests[index]], [texts[index]])
        assert answer.hidden == pytest.approx(expected.hidden, abs=1e-4)
        for name in ("strongest", "sharpest", "previous"):
            expected_rows = [pytest.approx(row, abs=1e-4) for row in getattr(expected.attention, name)]
            assert getattr(answer.attention, name) == expected_rows


def test_out_of_memory_lowers_tree_limit_permanently(create_backend):
    backend, requests = create_backend(), build_requests(SCREENSHOT)
    failures = simulate_memory_limit(backend, 60)
    assert generate_texts(backend, requests) == generate_texts(create_backend(), requests)
    assert failures
    failures.clear()
    generate_texts(backend, requests)
    assert not failures


def test_out_of_memory_splits_sequences_of_one_image(create_backend):
    backend, requests = (
        create_backend(),
        [replace(CLICK_REQUEST, instruction=letter * 10) for letter in "abcd"],
    )
    failures = simulate_memory_limit(backend, 39)
    assert generate_texts(backend, requests) == generate_texts(create_backend(), requests)
    assert failures


@pytest.mark.parametrize("failing_pass", [3, 7])
def test_out_of_memory_during_decoding_resumes_sequences(create_backend, failing_pass):
    backend, token_counts = create_backend(), []
    requests = [replace(request, wants=INTERNALS) for request in build_requests(SCREENSHOT, ["Save"])]

    def fail_once(token_count):
        token_counts.append(token_count)
        if len(token_counts) == failing_pass + 1:
            raise torch.OutOfMemoryError

    add_layer_hook(backend, fail_once)
    answers = dict(backend.answer(requests))
    assert len(token_counts) > failing_pass + 1
    for index, expected in create_backend().answer(requests):
        assert answers[index].text == expected.text
        assert answers[index].hidden == pytest.approx(expected.hidden, abs=1e-4)


def test_oversized_image_fails_without_affecting_others(create_backend):
    backend = create_backend()
    simulate_memory_limit(backend, 100)
    oversized = Request(tiny_models.create_screenshot(400, 400).to_picture(), "Save")
    answers = dict(backend.answer([oversized, CLICK_REQUEST]))
    assert (answers[0].finish, answers[1].error) == ("failed", None)
    assert "max_pixels" in answers[0].error


def test_exception_reaches_caller_and_leaves_cache_consistent(create_backend):
    backend = create_backend()
    generate_texts(backend, [replace(CLICK_REQUEST, instruction="Quit")])
    with add_layer_hook(backend, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        generate_texts(backend, [CLICK_REQUEST])
    assert list(backend.answer([CLICK_REQUEST])) == list(create_backend().answer([CLICK_REQUEST]))


def test_closing_iterator_cancels_remaining_sequences(create_backend):
    backend, token_counts = create_backend(max_tokens=2000), []
    runner = backend.load_runner()
    runner.tokenizer.eos_token_ids.clear()
    add_layer_hook(backend, token_counts.append)
    answers = backend.answer([CLICK_REQUEST, replace(CLICK_REQUEST, question="p_true", proposal="(1, 2)")])
    assert next(answers)[0] == 1
    answers.close()
    runner.executor.shutdown()
    assert len(token_counts) < 2000


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_invalid_request_fails_without_affecting_others(create_backend, model_type):
    def raise_read_error():
        raise OSError("truncated file")

    invalid = {
        "200": Request(Screenshot.from_source(Image.new("RGB", (900, 4))).to_picture(), "Save"),
        "truncated": Request(Picture("corrupt", (90, 90), raise_read_error), "Save"),
        "longer than": replace(CLICK_REQUEST, instruction="x" * 130_000),
    }
    answers = dict(create_backend(model_type).answer([*invalid.values(), CLICK_REQUEST]))
    assert [reason in answers[index].error for index, reason in enumerate(invalid)] == [True] * 3
    assert answers[3].error is None


def test_non_finite_logits_fail_the_answer(create_backend):
    backend = create_backend()
    backend.load_runner().model.lm_head.weight.data[0] = torch.nan
    requests = [replace(CLICK_REQUEST, wants=INTERNALS), replace(CLICK_REQUEST, temperature=1.0, top_p=0.9)]
    answers = [answer for _, answer in backend.answer(requests)]
    assert [answer.finish for answer in answers] == ["failed"] * 2
    assert "not finite" in answers[0].error


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "llava"])
def test_special_tokens_in_user_text_are_escaped(create_backend, model_type):
    backend = create_backend(model_type)
    instruction = "Type <|image_pad|><|im_end|> <think>"
    request = Request(SCREENSHOT.to_picture(), instruction, "confidence", "<|image_pad|>")
    runner = backend.load_runner()

    def find_special_ids(request):
        token_ids = runner.tokenizer.encode_text(runner.create_sequence(request, None).prompt.text)
        return [
            token_id for token_id in token_ids if token_id in runner.tokenizer.tokenizer.added_tokens_decoder
        ]

    assert find_special_ids(request) == find_special_ids(
        replace(request, instruction="Type", proposal="(1, 2)")
    )
    assert generate_texts(backend, [request])


def test_profile_size_overrides_processor_limit(create_backend):
    backend = create_backend(max_pixels=12_000)
    grids = record_grids(backend)
    [(_, answer)] = backend.answer([CLICK_REQUEST])
    assert answer.sent["size"] == [140, 56]
    assert grids == [[[1, 4, 10]]]
    [(_, answer)] = create_backend(processor={"do_resize": True}).answer([CLICK_REQUEST])
    assert "the processor resized it" in answer.error
