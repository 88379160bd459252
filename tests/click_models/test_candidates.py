import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.gate.evidence import create_record, generate_reviewed_records

from misclick import Cell
from misclick.click_models.candidates import build_candidates
from misclick.click_models.hit_model import load_starter_model
from misclick.click_models.hit_model_fitting import fit_hit_model
from misclick.records.schema import Response

RECORDS = list(generate_reviewed_records(200))
POINTS = st.tuples(st.integers(300, 700).map(float), st.integers(300, 700).map(float))


def build_from_records(*records):
    return build_candidates(Cell.from_records(records))


def test_agreement_is_one_half_at_the_kernels_radius():
    candidates = build_from_records(
        create_record((100.0, 100.0), (100.0, 112.0), Response(click=(130.0, 100.0)))
    )
    expected = {
        "same_model_zoom_agree_12": 0.5,
        "other_model_full_agree_line": 0.5,
        "other_model_zoom_present": 0,
        "is_supported": 1,
    }
    assert {name: candidates.get_feature(name)[0, 0] for name in expected} == pytest.approx(expected)
    assert candidates.get_feature("magnification")[0] == pytest.approx([0, np.log(2), 0])


@given(POINTS, POINTS, POINTS, st.integers(-300, 300), st.integers(-300, 300))
def test_starter_model_does_not_depend_on_the_position_on_the_screen(click, zoom, review, x_shift, y_shift):
    def compute_logits(x_offset, y_offset):
        points = [(x + x_offset, y + y_offset) for x, y in (click, zoom, review)]
        candidates = build_from_records(create_record(*points[:2], Response(click=points[2])))
        return load_starter_model().compute_logits(candidates, {})

    np.testing.assert_allclose(compute_logits(x_shift, y_shift), compute_logits(0, 0))


def test_features_depend_on_neither_model_names_nor_other_items():
    record = RECORDS[0]
    renamed = replace(record, model="other", reviewers={"z": record.reviewers["reviewer"]})
    together = build_from_records(renamed, replace(RECORDS[1], samples=[RECORDS[1].greedy] * 3))
    np.testing.assert_allclose(
        together.features[0, together.usable[0]], build_from_records(record).features[0]
    )


def test_fit_without_labels_is_the_starter_model():
    candidates = build_from_records(*RECORDS)
    model = fit_hit_model(candidates[:0], {}, np.empty((0, 4)))
    np.testing.assert_allclose(
        model.compute_logits(candidates, {}), load_starter_model().compute_logits(candidates, {})
    )


def test_fit_learns_that_a_reviewer_is_unreliable():
    def invert_reviewer(record):
        review = record.reviewers["reviewer"]
        wrong = Response(click=(5.0, 5.0))
        return replace(record, reviewers={"reviewer": replace(review, greedy=wrong, zooms=[wrong])})

    cell = Cell.from_records(map(invert_reviewer, RECORDS))
    candidates = build_candidates(cell)
    model = fit_hit_model(candidates, {}, candidates.compute_outcomes(cell))
    prior_logits, logits = (
        one.compute_logits(candidates, {})[:, 2:] for one in (load_starter_model(), model)
    )
    assert prior_logits.mean() > -1.5 and logits.max() < -2
