"""Capture on open weights, against Transformers' `generate`.

Both sides generate answers of the same fixed lengths. `capture` is timed from the screenshot files to the
stored run, and also collects the hidden state and the attention, which the baselines omit.

With no option, it measures memory and speed on the CPU. `--operators` counts PyTorch operator calls at the depth
of Qwen2.5-VL-7B. `--gpu` measures speed with that model's shape and random weights.
"""

import gc
import random
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import transformers
from measuring import QUICK, get_peak_megabytes, print_table, time_call
from support import tiny_models
from support.mock_backend import write_items
from torch.utils._python_dispatch import TorchDispatchMode

import misclick
from misclick.agents.local import LocalBackend
from misclick.agents.local.checkpoint import Checkpoint
from misclick.agents.local.preprocessing import QwenPreprocessor
from misclick.agents.profiles import ParsedAnswer, Profile
from misclick.agents.screenshots import Screenshot
from misclick.capturing.item_state import ItemState
from misclick.capturing.planner import CallPlan, override_config
from misclick.records.runs.reader import read_calls

CLICK_TOKEN_COUNT = 8
"""As in `123,456)`."""
TOKEN_COUNTS = {
    "click": CLICK_TOKEN_COUNT,
    "click_with_confidence": CLICK_TOKEN_COUNT + 6,
    "confidence": 3,
    "p_true": 1,
}
PAPER_CALL_COUNT = 15
FULL_HD = (1920, 1080)
QWEN_VOCABULARY_SIZE = 152_064
QWEN_PROMPTS = {"system": "Use the mouse. " * 20, "prefill": "("}
"""The synthetic tokenizer has a token for each character, so this has about the real prompt's token count."""
BASELINE_BATCH_SIZE = 24
SCRATCH_DIRECTORY = tempfile.TemporaryDirectory()
RNG = random.Random(0)


class AlwaysClickingProfile(Profile):
    """Parses every answer as a click. An unparsed answer would skip the second turns and the zoom."""

    def parse_answer(self, text, size):
        return ParsedAnswer("ok", (RNG.uniform(0.25, 0.75) * size[0], RNG.uniform(0.25, 0.75) * size[1]))

    def is_complete(self, text, question):
        return False


def create_fixed_length_backend(source, profile, **options):
    fields = {name: getattr(profile, name) for name in profile.__struct_fields__}
    backend = LocalBackend(source, AlwaysClickingProfile(**fields), **options)
    runner = backend.load_runner()
    runner.tokenizer.eos_token_ids.clear()
    create_sequence = runner.create_sequence

    def create_fixed_length_sequence(request, forced_text):
        sequence = create_sequence(request, forced_text)
        sequence.max_tokens = TOKEN_COUNTS[request.question]
        return sequence

    runner.create_sequence = create_fixed_length_sequence
    return backend


def create_directory():
    return Path(tempfile.mkdtemp(dir=SCRATCH_DIRECTORY.name))


def write_uncached_items(screen_count, items_per_screen, size):
    return write_items(create_directory(), screen_count, items_per_screen, size, seed=RNG.random())


def time_capture(backend, screen_count, items_per_screen, zooms, size):
    """Return the seconds per item."""
    items, item_count = (
        write_uncached_items(screen_count, items_per_screen, size),
        screen_count * items_per_screen,
    )
    seconds = time_call(lambda: misclick.capture(backend, items, items.parent / "run", zooms=zooms))
    calls = [
        call for _, item_calls in read_calls(items.parent / "run") for call in item_calls.latest.values()
    ]
    assert sum(call.status != "failed" for call in calls) == (PAPER_CALL_COUNT + zooms) * item_count
    assert median(len(call.answer.tokens) for call in calls) == CLICK_TOKEN_COUNT
    return seconds / item_count


def plan_requests(backend, item_count, size):
    """Return the source and request of every call, zoom included, for items on separate screenshots."""
    plan, requests = CallPlan.from_methods(backend, None, override_config()), []
    assert len(plan.slots) == PAPER_CALL_COUNT + 1
    for item in misclick.load_items(write_uncached_items(item_count, 1, size)).items:
        state = ItemState(item, Screenshot.from_source(item.image))
        state.set_proposed_click((size[0] / 2, size[1] / 2), backend.profile)
        requests += [(source, plan.plan_call(state, source, index).request) for source, index in plan.slots]
    return requests


def time_sequential_generate(baseline, backend, item_count, size):
    """Return the seconds per item of one `generate` for each call, without and with the zoom."""
    seconds = Counter()
    for source, request in plan_requests(backend, item_count, size):
        length = TOKEN_COUNTS[request.question]
        seconds[source == "zooms"] += time_call(
            partial(baseline.generate, request, length, min_new_tokens=length)
        )
    return seconds[False] / item_count, seconds.total() / item_count


@torch.inference_mode()
def time_batched_generate(model, backend, item_count, size):
    """Return the seconds per item of a script that batches `generate` across items.

    It preprocesses images in threads, encodes each image once, and skips the paraphrase that repeats the greedy
    call. Its batches hold one kind of question, which minimizes padding.
    """
    preprocessor = QwenPreprocessor(backend.checkpoint, backend.profile)
    tokenizer = preprocessor.create_chat_tokenizer(model)
    requests_by_kind = defaultdict(dict)
    for source, request in plan_requests(backend, item_count, size):
        if source != "zooms":
            key = request.picture, request.instruction, request.temperature and request.seed
            requests_by_kind[request.question, request.temperature, request.top_p][key] = request
    pictures = list(dict.fromkeys(key[0] for requests in requests_by_kind.values() for key in requests))

    def encode_pictures():
        with ThreadPoolExecutor(8) as pool:
            images = pool.map(
                lambda picture: preprocessor.preprocess_image(backend.profile.render_resized(picture)),
                pictures,
            )
            for picture, (pixel_values, grid, placeholder) in zip(pictures, images, strict=True):
                output = model.get_image_features(pixel_values.to(model.device), grid.to(model.device))
                yield picture, (output.pooler_output[0], grid, placeholder)

    def generate_batch(requests, images):
        features, grids, placeholders = zip(*(images[request.picture] for request in requests), strict=True)
        texts = [
            tokenizer.build_prompt(backend.profile, request, None).text.replace(
                tokenizer.image_token, placeholder
            )
            for request, placeholder in zip(requests, placeholders, strict=True)
        ]
        inputs = tokenizer.tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(
            model.device
        )
        request, length = requests[0], TOKEN_COUNTS[requests[0].question]
        sampling = {"temperature": request.temperature, "top_p": request.top_p, "top_k": 0}
        output = model.generate(
            **inputs,
            mm_token_type_ids=(inputs["input_ids"] == model.config.image_token_id).int(),
            image_grid_thw=torch.cat(grids).to(model.device),
            mm_encoder_outputs={
                "image": transformers.modeling_outputs.BaseModelOutputWithPooling(pooler_output=features)
            },
            **(sampling if request.temperature else {}),
            do_sample=request.temperature > 0,
            min_new_tokens=length,
            max_new_tokens=length,
        )
        assert output.cpu().shape == (len(requests), inputs["input_ids"].shape[1] + length)

    def generate_all():
        images = dict(encode_pictures())
        for requests in (list(requests.values()) for requests in requests_by_kind.values()):
            for start in range(0, len(requests), BASELINE_BATCH_SIZE):
                generate_batch(requests[start : start + BASELINE_BATCH_SIZE], images)

    tokenizer.tokenizer.pad_token = tokenizer.tokenizer.eos_token
    model.generation_config = transformers.GenerationConfig(pad_token_id=tokenizer.tokenizer.pad_token_id)
    return time_call(generate_all) / item_count


def count_item_flops(config, profile, size):
    """Return the matrix FLOPs to encode and prefill an item's four images. Later tokens are not counted."""
    vision, text = config.vision_config, config.text_config
    width, height = profile.seen_size(size)
    patch_count = width * height // vision.patch_size**2
    image_token_count = patch_count // vision.spatial_merge_size**2
    token_count = image_token_count + len(profile.prompts.system)
    window_patch_count = (vision.window_size // vision.patch_size) ** 2
    full_layer_count = len(vision.fullatt_block_indexes)
    vision_keys = full_layer_count * patch_count + (vision.depth - full_layer_count) * window_patch_count
    vision_weights = vision.depth * (4 * vision.hidden_size + 3 * vision.intermediate_size)
    vision_products = patch_count * vision.hidden_size * (vision_weights + 2 * vision_keys)
    key_width = text.hidden_size * text.num_key_value_heads // text.num_attention_heads
    text_weights = 2 * text.hidden_size + 2 * key_width + 3 * text.intermediate_size
    text_products = text.num_hidden_layers * token_count * text.hidden_size * (text_weights + token_count)
    # The last layer's MLP contributes no keys or values.
    text_products -= token_count * text.hidden_size * 3 * text.intermediate_size
    return 4 * 2 * (vision_products + text_products)


def measure_matrix_rate(size=8192, repeats=50):
    """Return the GPU's FLOP/s on a large bfloat16 matrix product."""
    left, right = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)

    def multiply_matrices():
        for _ in range(repeats):
            left @ right
        torch.cuda.synchronize()

    return 2 * size**3 * repeats / time_call(multiply_matrices, 3)


def create_in_memory_backend(device, **options):
    """Return a backend whose Qwen2.5-VL weights are built by `build_model` and never saved."""
    model, tokenizer = tiny_models.build_model("qwen2_5_vl", vocab_size=QWEN_VOCABULARY_SIZE, **options)
    model.config.save_pretrained(directory := create_directory())
    tiny_models.write_processor(directory, model.config, tokenizer)

    def load_model(checkpoint, auto_class, attn_implementation):
        model.set_attn_implementation(attn_implementation)
        return model

    with patch.object(Checkpoint, "load_model", load_model):
        return create_fixed_length_backend(
            directory, misclick.profile("qwen2.5-vl", **QWEN_PROMPTS), device=device
        )


def measure_gpu_speed():
    options = {"full_size": True, "dtype": "bfloat16"}
    backend, item_count = create_in_memory_backend("cuda", **options), 8 if QUICK else 72
    flops, rate = (
        count_item_flops(backend.load_runner().model.config, backend.profile, FULL_HD),
        measure_matrix_rate(),
    )
    print(f"{torch.cuda.get_device_name()}: {rate / 1e12:.0f} TFLOP/s; {flops / 1e12:.0f} TFLOP an item\n")
    time_capture(backend, 8, 1, 0, FULL_HD)
    seconds = {"misclick": time_capture(backend, item_count, 1, 0, FULL_HD)}
    backend = LocalBackend(backend.checkpoint.model, backend.profile)
    gc.collect()
    model, _ = tiny_models.build_model("qwen2_5_vl", vocab_size=QWEN_VOCABULARY_SIZE, **options)
    # The first run builds a kernel for each prompt length.
    seconds["Batched `generate`"] = min(time_batched_generate(model, backend, 8, FULL_HD) for _ in range(2))
    for name, value in seconds.items():
        yield name, f"{value:.3f} s", f"{value * rate / flops:.2f}", f"{value / seconds['misclick']:.1f}×"


class OperatorCounter(TorchDispatchMode):
    """Counts the calls that are not views, on the threads that enter it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += not operator.is_view
        return operator(*args, **(kwargs or {}))


def count_operator_calls():
    depth = {"depth": 32, "fullatt_block_indexes": [7, 15, 23, 31]}
    for item_count in (1, 8):
        backend = create_in_memory_backend("cpu", vision_overrides=depth, num_hidden_layers=28)
        # Every model operator runs on the engine's thread.
        executor, counter = backend.load_runner().executor, OperatorCounter()
        executor.submit(counter.__enter__).result()
        time_capture(backend, item_count, 1, 0, (320, 200) if QUICK else FULL_HD)
        executor.submit(counter.__exit__, None, None, None).result()
        counts = counter.counts.total(), counter.counts["scaled_dot_product_attention"]
        yield item_count, *(f"{count / item_count:,.0f}" for count in counts)


def measure_memory(source):
    backend, megabytes = create_fixed_length_backend(source, misclick.profile("holo1"), device="cpu"), []
    for item_count in (5, 10) if QUICK else (40, 80, 160):
        time_capture(backend, item_count // 5, 5, 1, (320, 200))
        megabytes.append(get_peak_megabytes())
        yield (
            "Qwen2.5-VL, tiny",
            item_count,
            f"{megabytes[-1]:,.0f} MB",
            f"{megabytes[-1] / megabytes[0]:.2f}×",
        )


def measure_cpu_speed(name, source, profile, size):
    backend, results = create_fixed_length_backend(source, profile, device="cpu"), []
    # The first pass of each side loads its kernels.
    misclick.capture(
        backend, items := write_uncached_items(1, 1, size), items.parent / "run", methods=["msp"]
    )
    for items_per_screen, screen_count in ((1, 1), (5, 1)) if QUICK else ((1, 3), (5, 2)):
        for zooms in (0, 1):
            results.append(
                (items_per_screen, zooms, time_capture(backend, screen_count, items_per_screen, zooms, size))
            )
    backend = LocalBackend(source, profile)
    gc.collect()
    baseline = tiny_models.GenerateBaseline(source, profile, device_map="cpu", dtype="float32")
    baseline.generate(plan_requests(backend, 1, size)[0][1], 2)
    baseline_seconds = time_sequential_generate(baseline, backend, 1 if QUICK else 2, size)
    for items_per_screen, zooms, seconds in results:
        times = (
            f"{baseline_seconds[zooms]:.2f} s",
            f"{seconds:.2f} s",
            f"{baseline_seconds[zooms] / seconds:.1f}×",
        )
        yield name, items_per_screen, f"{PAPER_CALL_COUNT}{' and the zoom' * zooms}", *times


def main():
    transformers.logging.disable_progress_bar()
    if "--gpu" in sys.argv:
        rows = list(measure_gpu_speed())
        print_table(["Qwen2.5-VL-7B's shape", "Time an item", "Time ÷ floor", "Against misclick"], rows)
    elif "--operators" in sys.argv:
        print_table(["Items", "Operator calls an item", "Attention calls an item"], count_operator_calls())
    else:
        tiny_checkpoint = tiny_models.write_checkpoint(create_directory(), "qwen2_5_vl")
        print_table(["Model", "Items", "Peak memory", "Against the first"], measure_memory(tiny_checkpoint))
        if QUICK:
            model = "Qwen2.5-VL, tiny", tiny_checkpoint, misclick.profile("holo1"), (320, 200)
        else:
            model = "SmolVLM-256M, CPU", tiny_models.SMOLVLM, misclick.profile("smolvlm"), (1280, 720)
        header = ["Model", "Items a screenshot", "Calls", "One `generate` each", "misclick", "Speed-up"]
        print_table(header, measure_cpu_speed(*model))


if __name__ == "__main__":
    main()
