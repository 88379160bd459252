import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.gate.evidence import create_record

import misclick
from misclick import Cell
from misclick.click_models.candidates import CANDIDATE_SOURCES, build_candidates, fit_click_errors
from misclick.click_models.click_errors import ClickError
from misclick.records.schema import Record, Response, Review

MODEL_OFFSET, REVIEWER_OFFSET = np.array([-4.0, -3.0]), np.array([0.0, 5.0])
OFFSETS = st.tuples(st.floats(-12, 12), st.floats(-12, 12))
POINTS = st.tuples(st.floats(0, 20), st.floats(1060, 1080))


def generate_offset_records(count, seed=0, scale=1):
    """Synthetic 10 px targets. Each model finds 80% of them, and clicks beside the centre."""
    rng, records = np.random.default_rng(seed), []
    for index in range(count):
        centre = rng.uniform(100, 900, 2)
        greedy, review = (
            {"click": (scale * rng.normal(centre + offset, 1.5 if rng.random() < 0.8 else 30)).tolist()}
            for offset in (MODEL_OFFSET, REVIEWER_OFFSET)
        )
        records.append(
            {
                "id": str(index),
                "size": [1920 * scale, 1080 * scale],
                "target": {"box": (scale * np.append(centre - 5, centre + 5)).tolist()},
                "greedy": greedy,
                "reviewers": {"reviewer": {"greedy": review}},
            }
        )
    return records


def build_cell(records):
    return misclick.read(records)[0]


@pytest.mark.parametrize("scale", [1, 2])
def test_offsets_are_recovered_at_any_resolution(scale):
    cell = build_cell(generate_offset_records(300, scale=scale))
    errors = fit_click_errors(cell, CANDIDATE_SOURCES, ["reviewer"])
    assert errors["greedy"].offset == pytest.approx(MODEL_OFFSET, abs=0.3)
    assert errors["reviewers/reviewer"].offset == pytest.approx(REVIEWER_OFFSET, abs=0.3)


def test_no_targets_give_no_offset():
    cell = build_cell(generate_offset_records(20)).without_labels()
    assert set(fit_click_errors(cell, CANDIDATE_SOURCES, ["reviewer"]).values()) == {ClickError()}


def test_candidate_is_the_precision_weighted_mean_of_corrected_clicks():
    cell = Cell.from_records([create_record((96.0, 100.0), (800.0, 100.0), Response(click=(106.0, 105.0)))])
    errors = {
        "greedy": ClickError((-4, 0), (2, 2)),
        "reviewers/reviewer": ClickError((0, 5), (1, 1)),
    }
    candidates = build_candidates(cell, errors=errors)
    greedy_weight = np.exp(-0.5) / 4
    expected_x = (106 + 100 * greedy_weight) / (1 + greedy_weight)
    assert candidates.points[0] == pytest.approx(np.array([[96, 100], [800, 100], [expected_x, 100]]))
    assert candidates.get_feature("other_model_full_agree_12")[0, 0] == pytest.approx(1 / (1 + 0.25))


@given(POINTS, POINTS, POINTS, OFFSETS, OFFSETS)
def test_corrected_candidates_stay_on_the_screen(greedy, zoom, review, zoom_offset, review_offset):
    cell = Cell.from_records([create_record(greedy, zoom, Response(click=review))])
    errors = {"zooms": ClickError(zoom_offset), "reviewers/reviewer": ClickError(review_offset)}
    points = build_candidates(cell, errors=errors).points
    assert tuple(points[0, 0]) == greedy
    assert not cell.is_off_screen(points).any()


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.booleans()), min_size=2, max_size=3))
def test_candidates_do_not_depend_on_the_other_items(shapes):
    def create_responses(count):
        return [Response(click=(103.0 + index, 98.0), crop=(0, 0, 500, 500)) for index in range(count)]

    records = [
        Record(
            id=index,
            greedy=create_responses(1)[0],
            zooms=create_responses(zoom_count),
            samples=create_responses(sample_count),
            reviewers={"reviewer": Review(greedy=Response(click=(100.0, 100.0)))} if has_review else {},
        )
        for index, (zoom_count, sample_count, has_review) in enumerate(shapes)
    ]
    errors = {"zooms": ClickError((1, 2)), "samples": ClickError((-2, 0))}
    batch = build_candidates(Cell.from_records(records), errors=errors)
    for row, record in enumerate(records):
        single = build_candidates(Cell.from_records([record]), errors=errors)
        for name in ("points", "features"):
            expected = getattr(single, name)[single.usable]
            np.testing.assert_allclose(getattr(batch, name)[row, batch.usable[row]], expected, atol=1e-12)


def test_saved_gate_hits_small_targets_that_both_models_miss(tmp_path):
    misclick.fit_gate(generate_offset_records(500), 0.1).save(tmp_path / "gate.json")
    gate, cell = misclick.Gate.load(tmp_path / "gate.json"), build_cell(generate_offset_records(500, seed=1))
    decisions = gate.decide_cell(cell)
    executed = np.array([decision.execute for decision in decisions])
    hits = cell.would_hit(np.array([[decision.click] for decision in decisions]))[:, 0]
    assert cell.hit.mean() < 0.6 and cell.would_hit(cell.reviewers["reviewer"].greedy.clicks).mean() < 0.5
    assert executed.mean() > 0.55 and hits[executed].mean() > 0.9
    assert executed.mean() == pytest.approx(gate.level().share, abs=0.08)


def test_own_click_is_never_corrected():
    records = generate_offset_records(300)
    decisions = misclick.fit_gate(records, 0.45, own_click=True).decide_records(records)
    assert any(decision.execute for decision in decisions)
    assert [list(decision.click) for decision in decisions] == [
        record["greedy"]["click"] for record in records
    ]
