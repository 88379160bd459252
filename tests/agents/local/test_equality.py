"""The engine's results equal those of one `generate` for each response."""

import gc

import numpy as np
import pytest
import torch
from support import tiny_models

from misclick.agents.backend import Request
from misclick.agents.local import LocalBackend
from misclick.agents.profiles import profile

INTERNALS = frozenset({"hidden", "attention"})
REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FULL_SIZE_CASES = [
    pytest.param(model_type, True, marks=[REQUIRES_GPU, pytest.mark.slow])
    for model_type in tiny_models.FULL_TEXT_CONFIGS
]


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    """By default, cuDNN rounds the baseline's patch convolution to a 10-bit mantissa."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def release_gpu_memory():
    """Free unreferenced models. Two full-size ones in float32 do not fit one GPU."""
    if DEVICE == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def approximate(expected):
    return pytest.approx(np.asarray(expected).tolist(), rel=1e-3, abs=3e-4)


def compute_reference_attention(steps, length):
    """Reduce `generate`'s attention matrices by the formulas of docs/methods.md."""
    rows = [np.array([layer[0, :, -1].cpu().numpy() for layer in step]) for step in steps[:length]]
    start, layers = rows[0].shape[-1], len(rows[0])
    entropy = np.mean([-(row * np.log(np.maximum(row, 1e-30))).sum(-1) for row in rows], axis=0)
    sharpest_heads = [(layer, head) for layer in range(layers) for head in entropy[layer].argsort()[:5]]
    strongest = [row[:, :, start + j].max() for t, row in enumerate(rows) for j in range(t)]
    sharpest = [
        max(row[head][start + j] for head in sharpest_heads) for t, row in enumerate(rows) for j in range(t)
    ]
    previous = []
    for layer in range(layers // 3, 2 * layers // 3 + 1):
        heads = np.array([rows[t][layer, :, start + t - 1] for t in range(1, length)]).T
        previous.append(heads[heads.mean(1).argmax()])
    return strongest, sharpest, previous


def assert_equals_baseline(baseline, request, answer):
    tokenizer, length = baseline.processor.tokenizer, len(answer.tokens)
    token_ids = [tokenizer.encode(token, add_special_tokens=False)[0] for token in answer.tokens]
    options = {"output_hidden_states": True, "output_attentions": "attention" in request.wants}
    if request.temperature:
        forced = iter(token_ids)
        options["prefix_allowed_tokens_fn"] = lambda *_: [next(forced)]
    output = baseline.generate(request, length, **options)
    assert output.sequences[0, -length:].tolist() == token_ids
    logprobs = torch.cat(output.logits).double().log_softmax(-1).cpu()
    assert answer.logprobs == approximate(logprobs[range(length), token_ids])
    assert answer.entropies == approximate(-(logprobs.exp() * logprobs).sum(-1))
    if request.question == "p_true":
        token_texts = {token: tokenizer.decode(token).removeprefix(" ") for token in range(len(tokenizer))}
        yes, no = (
            logprobs[-1, [token for token, text in token_texts.items() if text in forms]].exp().sum()
            for forms in (["Yes", "yes", "YES"], ["No", "no", "NO"])
        )
        assert answer.p_yes == approximate(yes / (yes + no))
    if "hidden" in request.wants:
        assert answer.hidden == approximate(
            torch.stack([step[-1][0, -1] for step in output.hidden_states]).mean(0).cpu()
        )
    if "attention" in request.wants:
        strongest, sharpest, previous = compute_reference_attention(output.attentions, length)
        assert [len(row) for row in answer.attention.strongest] == list(range(length))
        assert np.concatenate(answer.attention.strongest) == approximate(strongest)
        assert np.concatenate(answer.attention.sharpest) == approximate(sharpest)
        assert np.concatenate(answer.attention.previous) == approximate(np.concatenate(previous))


def answer_two_rounds(backend, wants=INTERNALS):
    """Answer a batch with two image sizes, then second turns on the cached prefixes."""
    wide, tall = tiny_models.create_screenshot(200, 90), tiny_models.create_screenshot(70, 150)
    first = [
        Request(wide.to_picture(), "Save", wants=wants),
        Request(tall.to_picture(), "Open the menu", wants=wants),
        Request(wide.to_picture(), "Save all", "click_with_confidence"),
        Request(wide.create_perturbation(1), "Save"),
        *(Request(wide.to_picture(), "Save", temperature=1.0, top_p=0.95, seed=seed) for seed in range(2)),
    ]
    second = [
        Request(wide.to_picture(), "Save", "p_true", "(12, 34)"),
        Request(tall.to_picture(), "Open the menu", "confidence", "(5, 6)"),
    ]
    return [(batch[index], answer) for batch in (first, second) for index, answer in backend.answer(batch)]


@pytest.mark.parametrize(
    ("model_type", "full_size"),
    [
        *((model_type, False) for model_type in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")),
        *((model_type, False) for model_type in ("qwen3_5", "qwen3_5_moe")),
        *FULL_SIZE_CASES,
    ],
)
def test_qwen_equals_generate_and_ignores_generation_config(get_checkpoint, model_type, full_size):
    release_gpu_memory()
    directory = get_checkpoint(model_type, full_size)
    model_profile = profile(
        tiny_models.PROFILE_BY_MODEL_TYPE[model_type],
        system="The screen is {width}x{height}.",
        min_pixels=1024,
        max_tokens=6,
    )
    results = answer_two_rounds(LocalBackend(directory, model_profile, dtype="float32", device=DEVICE))
    release_gpu_memory()
    baseline = tiny_models.GenerateBaseline(
        directory, model_profile, dtype="float32", device_map=DEVICE, attn_implementation="eager"
    )
    assert len(results) == 8
    for request, answer in results:
        assert_equals_baseline(baseline, request, answer)


@pytest.mark.parametrize(("model_type", "full_size"), [("qwen2_5_vl", False), *FULL_SIZE_CASES])
def test_bfloat16_error_is_at_most_twice_that_of_generate(get_checkpoint, model_type, full_size):
    """The error is that of the mean hidden state against `generate` in float32, for one forced answer."""
    release_gpu_memory()
    directory, text = get_checkpoint(model_type, full_size), "123,456)"
    model_profile = profile(tiny_models.PROFILE_BY_MODEL_TYPE[model_type], system="", prefill="(")
    picture = tiny_models.create_screenshot(*((1920, 1080) if full_size else (200, 130))).to_picture()
    request = Request(picture, "Save", wants=INTERNALS)

    def compute_baseline_state(dtype):
        release_gpu_memory()
        baseline = tiny_models.GenerateBaseline(directory, model_profile, dtype=dtype, device_map=DEVICE)
        forced = iter(baseline.processor.tokenizer.encode(text))
        output = baseline.generate(
            request, len(text), output_hidden_states=True, prefix_allowed_tokens_fn=lambda *_: [next(forced)]
        )
        return torch.stack([step[-1][0, -1] for step in output.hidden_states]).float().mean(0).cpu()

    expected = compute_baseline_state("float32")
    baseline_error = (compute_baseline_state("bfloat16") - expected).norm() / expected.norm()
    backend = LocalBackend(directory, model_profile, dtype="bfloat16", device=DEVICE)
    _, answer = next(backend.observe([request], [f"({text}"]))
    error = (torch.tensor(answer.hidden) - expected).norm() / expected.norm()
    print(f"Relative error: {error:.4f}; of generate: {baseline_error:.4f}")
    assert 0 < error <= 2 * baseline_error


def test_generic_architecture_equals_generate_without_attention(create_backend, get_checkpoint):
    llava = create_backend("llava")
    assert "attention" not in llava.observes
    baseline = tiny_models.GenerateBaseline(get_checkpoint("llava"), llava.profile)
    for request, answer in answer_two_rounds(llava, frozenset({"hidden"})):
        assert_equals_baseline(baseline, request, answer)


@pytest.mark.slow
def test_real_smolvlm_equals_generate():
    model_profile, picture = profile("smolvlm"), tiny_models.create_screenshot(640, 360).to_picture()
    backend = LocalBackend(tiny_models.SMOLVLM, model_profile, device="cpu")
    click = Request(picture, "Sign in", wants=INTERNALS)
    other_requests = [Request(picture, "Sign out"), Request(picture, "Sign in", temperature=1.0)]
    greedy = dict(backend.answer([click, *other_requests]))[0]
    p_true_request = Request(picture, "Sign in", "p_true", greedy.text)
    baseline = tiny_models.GenerateBaseline(
        tiny_models.SMOLVLM, model_profile, dtype="float32", attn_implementation={"text_config": "eager"}
    )
    assert_equals_baseline(baseline, click, greedy)
    assert_equals_baseline(baseline, p_true_request, next(backend.answer([p_true_request]))[1])


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "llava"])
def test_teacher_forcing_equals_generation(create_backend, model_type):
    backend = create_backend(model_type)
    wants = INTERNALS & backend.observes
    picture = tiny_models.create_screenshot(200, 90).to_picture()
    requests = [Request(picture, "Save", temperature=1.0, seed=seed, wants=wants) for seed in range(3)]
    generated = dict(backend.answer(requests))
    texts = [generated[index].text for index in range(3)]
    forced = dict(create_backend(model_type).observe([Request(picture, "Save", wants=wants)] * 3, texts))
    for index, answer in generated.items():
        assert (forced[index].text, forced[index].tokens) == (answer.text, answer.tokens)
        for name in ("logprobs", "entropies", "hidden"):
            assert getattr(forced[index], name) == approximate(getattr(answer, name))
        for name in ("strongest", "sharpest", "previous") if "attention" in wants else ():
            expected = np.concatenate(getattr(answer.attention, name))
            assert np.concatenate(getattr(forced[index].attention, name)) == approximate(expected)
