import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Outline
from support.synthetic import generate_synthetic_records

from misclick.records.cell import Cell, build_lazy_cell
from misclick.records.columns import ResponseState
from misclick.records.decoding import parse_record

BOX, ABSENT = {"box": [10, 10, 20, 20]}, {"absent": True}
CONCAVE_POLYGON = [[0, 0], [30, 0], [30, 30], [20, 30], [20, 10], [0, 10]]
RECORDS = list(generate_synthetic_records(6, width=3))


def create_cell(*records):
    return Cell.from_records(parse_record({"id": n} | record) for n, record in enumerate(records))


@pytest.mark.parametrize(
    ("record", "clicked", "labelled", "hit"),
    [
        ({"target": BOX, "greedy": {"click": [20, 10]}}, True, True, True),
        ({"target": BOX, "greedy": {"click": [20.01, 10]}}, True, True, False),
        ({"target": BOX, "greedy": {"click": None}}, False, True, False),
        ({"target": BOX, "greedy": {"click": [15, 15], "status": "truncated"}}, False, True, False),
        ({"target": BOX, "greedy": {"status": "failed"}, "correct": False}, False, False, False),
        ({"target": BOX, "greedy": {"click": [19, 15]}, "size": [18, 18]}, True, True, False),
        ({"target": ABSENT, "greedy": {"click": None}}, False, True, True),
        ({"target": ABSENT, "greedy": {"status": "unparsed"}}, False, True, False),
        ({"target": ABSENT, "greedy": {"click": [15, 15]}}, True, True, False),
        ({"target": {"polygon": CONCAVE_POLYGON}, "greedy": {"click": [20, 20]}}, True, True, True),
        ({"target": {"polygon": CONCAVE_POLYGON}, "greedy": {"click": [15, 15]}}, True, True, False),
        ({"greedy": {"click": [15, 15]}}, True, False, False),
        ({"correct": True}, True, True, True),
    ],
)
def test_hit_and_label_masks(record, clicked, labelled, hit):
    cell = create_cell(record)
    assert (cell.clicked[0], cell.labelled[0], cell.hit[0]) == (clicked, labelled, hit)


def test_the_target_overrules_a_label_and_that_is_counted():
    cell = create_cell(
        *(
            {"target": BOX, "greedy": {"click": [15, 15]}, "correct": stated_label}
            for stated_label in (True, False)
        )
    )
    assert (cell.hit.tolist(), cell.label_conflicts.tolist()) == ([True, True], [False, True])
    assert not cell.without_labels().labelled.any()


@given(st.integers(0, 10**6), st.integers(3, 9))
def test_polygons_agree_with_matplotlib(seed, corners):
    rng = np.random.default_rng(seed)
    polygon, points = rng.uniform(0, 100, (corners, 2)), rng.uniform(0, 100, (50, 2))
    targets = create_cell({"target": {"polygon": polygon}, "correct": True}).targets
    assert (
        targets.contains_points(points[None])[0].tolist() == Outline(polygon).contains_points(points).tolist()
    )


def test_heterogeneous_records_align_by_row():
    samples = [{"click": [1, 2], "logprobs": [-1, -3]}, {"status": "failed"}, {"logprobs": [-5]}]
    cell = create_cell(
        {"correct": True, "tags": {"a": "b"}}, {"correct": True, "samples": samples, "hidden": [1, 2]}
    )
    assert cell.samples.states.tolist() == [
        [ResponseState.NOT_ASKED] * 3,
        [ResponseState.OK, ResponseState.FAILED, ResponseState.ABSTAINED],
    ]
    assert cell.tags["a"].tolist() == ["b", None]
    np.testing.assert_array_equal(cell.samples.logprobs.mean(), [[np.nan] * 3, [-2, np.nan, -5]])
    np.testing.assert_array_equal(cell.samples.average_per_item(cell.samples.clicked), [np.nan, 0.5])
    np.testing.assert_array_equal(cell.hidden.values, [[np.nan] * 2, [1, 2]])


@given(st.lists(st.integers(0, 5), min_size=1))
def test_taking_rows_equals_building_from_those_records(rows):
    def list_columns(cell):
        answers = (cell.samples.clicks, cell.samples.logprobs.sum(np.exp), cell.greedy.entropies.at(0))
        return cell.ids, cell.hit, cell.tags["ui_type"], cell.hidden.values, cell.zooms.crops, *answers

    taken, built = (
        Cell.from_records(RECORDS).take(np.array(rows)),
        Cell.from_records(RECORDS[n] for n in rows),
    )
    for actual, expected in zip(list_columns(taken), list_columns(built), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_target_sizes():
    targets = create_cell(
        *({"target": t, "correct": True} for t in ({"box": [5, 0, 5, 9]}, {"polygon": CONCAVE_POLYGON}))
    ).targets
    assert (targets.centres.tolist(), targets.sides.tolist()) == ([[5, 4.5], [15, 15]], [3, 30])


@pytest.mark.parametrize("build_cell", [Cell.from_records, build_lazy_cell])
def test_responses_align_by_row_across_conversion_chunks(build_cell):
    records = list(generate_synthetic_records(300, width=0))
    for index, record in enumerate(records):
        record.samples = record.samples[: index % 6]
        if index % 7 == 0 and record.samples:
            record.samples[0].status = "failed"
    samples = build_cell(records).samples
    np.testing.assert_array_equal(samples.answer_counts, samples.answered.sum(axis=1))
    for row, record in enumerate(records):
        assert (samples.states[row, len(record.samples) :] == ResponseState.NOT_ASKED).all()
        for slot, response in enumerate(record.samples):
            assert samples.texts[row, slot] == response.text
            assert samples.logprobs.at(row, slot).tolist() == response.logprobs
            np.testing.assert_array_equal(
                samples.clicks[row, slot], np.nan if response.status else response.click
            )
