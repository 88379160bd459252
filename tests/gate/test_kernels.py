import random
import subprocess
import sys
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.synthetic import generate_synthetic_records

import misclick
from misclick.click_models.hit_model import ScoreTerm, compute_normal_scores
from misclick.records.schema import RESPONSE_LISTS
from misclick.utils import jit

TESTS_DIRECTORY = Path(__file__).parents[1]
DEFECTS = ({"click": None}, {"status": "failed"}, {"click": (-3.0, 5.0)}, {"logprobs": None})


@pytest.fixture(scope="module")
def gate():
    return misclick.fit_gate(list(generate_synthetic_records(400, width=0)), 0.3)


def generate_irregular_records(count):
    rng = random.Random(0)
    for record in generate_synthetic_records(count, seed=1, width=0):
        name = rng.choice(RESPONSE_LISTS)
        first, *others = getattr(record, name)
        responses = rng.choice([[first, *others], [replace(first, **rng.choice(DEFECTS)), *others], others])
        yield replace(record, **{name: responses})


@pytest.mark.parametrize("is_starter", [False, True])
def test_interpreted_single_decisions_equal_a_compiled_batch(gate, is_starter, monkeypatch):
    gate, records = misclick.load_starter_gate() if is_starter else gate, list(generate_irregular_records(40))
    monkeypatch.setattr(jit.tiered_compiler, "is_hot", True)
    expected = gate.decide_records(records)
    monkeypatch.setattr(jit.tiered_compiler, "is_hot", False)
    monkeypatch.setattr(jit, "_MAX_INTERPRETED_SECONDS", inf)
    assert [gate.decide(record) for record in records] == expected
    assert len({decision.cause for decision in expected}) > 1


def test_nan_logprobs_of_a_late_round_defer_an_early_decision(gate):
    records = generate_synthetic_records(50, seed=1, width=0)
    record = next(record for record in records if (d := gate.decide(record)).execute and d.calls < 16)
    samples = [replace(sample, logprobs=[nan] * len(sample.tokens)) for sample in record.samples]
    assert gate.decide(replace(record, samples=samples)).cause == "missing_input"


@given(
    st.lists(st.integers(-5, 5), min_size=1, max_size=6, unique=True).map(sorted),
    st.lists(st.floats(-6, 6) | st.sampled_from([inf, -inf, 0.0, 5.0]), min_size=1, max_size=8),
)
def test_normal_scores_equal_numpy_interpolation(knots, values):
    term = ScoreTerm([float(knot) for knot in knots], [knot**3 / 10 for knot in knots])
    (actual,) = compute_normal_scores({"score": term}, {"score": np.array([*values, nan])})
    np.testing.assert_allclose(actual, [*np.interp(values, knots, term.normal_scores), 0], atol=1e-12)


@pytest.mark.slow
def test_no_decision_compiles_after_compile_decision_kernels(gate, tmp_path):
    gate.save(tmp_path / "gate.json")
    program = (
        "import sys, misclick\n"
        "from numba.core.dispatcher import Dispatcher\n"
        "from support.synthetic import generate_synthetic_records\n"
        "from misclick.gate.evaluators import compile_decision_kernels\n"
        "compile_decision_kernels()\n"
        "Dispatcher.compile = None\n"
        "records = list(generate_synthetic_records(50, width=0))\n"
        "for gate in misclick.Gate.load(sys.argv[1]), misclick.load_starter_gate():\n"
        "    assert gate.decide_records(records) == [gate.decide(record) for record in records]\n"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "gate.json"], cwd=TESTS_DIRECTORY, check=True)
