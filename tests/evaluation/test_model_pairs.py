"""Comparisons between the models of a dataset."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import misclick
from misclick.evaluation.cross_cell.method_selection import build_panel_rows
from misclick.records.item_matching import match_items
from misclick.scores.registry import REGISTRY, Method
from misclick.stats.analytic_intervals import compute_rate_interval

CLICKS_DIRECTORY = Path(__file__).parents[3] / "shared" / "data" / "clicks"


def create_cell(model, accuracy, seed, item_count=600):
    """Return synthetic clicks that hit, or land at random, independently of any other model's."""
    targets = np.random.default_rng(0).uniform(50, 950, (item_count, 2))
    rng = np.random.default_rng(seed)
    is_hit = rng.random((item_count, 1)) < accuracy
    clicks = np.where(
        is_hit, targets + rng.uniform(-2, 2, targets.shape), rng.uniform(0, 1000, targets.shape)
    )
    records = [
        {
            "model": model,
            "dataset": "toy",
            "id": str(index),
            "size": [1000, 1000],
            "target": {"box": [x - 10, y - 10, x + 10, y + 10]},
            "greedy": {"click": click},
            "tags": {"group": "ab"[index % 2], "ui_type": "icon" if index % 3 else "text"},
            "scores": {"oracle_like": float(~is_hit[index, 0]) * (model == "strong") + rng.random()},
        }
        for index, ((x, y), click) in enumerate(zip(targets.tolist(), clicks.tolist(), strict=True))
    ]
    return misclick.read(records)[0]


@pytest.fixture(scope="module")
def cells():
    return [create_cell("agent", 0.6, 1), create_cell("strong", 0.8, 2), create_cell("weak", 0.02, 3, 500)]


@pytest.fixture(scope="module")
def evaluation(cells):
    return misclick.evaluate(cells, splits=2, draws=100, prices={"agent": 1, "strong": 10, "weak": 0.5})


def test_second_models_rank_a_useful_reviewer_first(evaluation):
    rows = evaluation.second_models.filter(model="agent", risk=0.1).rows_by_key(
        "reviewer", named=True, unique=True
    )
    strong, weak = rows["strong"], rows["weak"]
    assert (strong["items"], weak["items"]) == (600, 500)
    assert strong["share"] > 0.3 > max(weak["share"], strong["model_alone_share"])
    assert strong["cost"] == pytest.approx(1 + 10 * strong["reviewer_calls"])


def test_prices_must_cover_every_model(cells):
    with pytest.raises(misclick.InputError, match="no price for strong, weak"):
        misclick.evaluate(cells, prices={"agent": 1})


def test_model_comparisons_are_paired_on_shared_items(evaluation, cells):
    comparisons = evaluation.model_comparisons.filter(model_a="agent")
    accuracy = comparisons.filter(model_b="weak", metric="accuracy").row(0, named=True)
    assert accuracy["difference"] == pytest.approx(cells[0].hit[:500].mean() - cells[2].hit.mean())
    assert 0 < accuracy["low"] < accuracy["difference"] < accuracy["high"]
    auroc = comparisons.filter(model_b="strong", metric="oracle_like").row(0, named=True)
    assert auroc["low"] < -0.5 < auroc["high"] < 0


def test_method_comparisons_and_fitted_scores(evaluation):
    aurocs = dict(evaluation.metrics.filter(model="agent", metric="auroc").select("method", "mean").rows())
    pairs = evaluation.method_comparisons.filter(model="agent").to_dicts()
    assert len(pairs) == len(aurocs) * (len(aurocs) - 1) / 2 > 0
    for pair in pairs:
        assert pair["difference"] == pytest.approx(aurocs[pair["method_a"]] - aurocs[pair["method_b"]])
    assert evaluation.fitted_scores.filter(model="agent", method="fused")["id"].n_unique() == 600


def test_accuracy_export_has_groups_and_element_types(evaluation, cells):
    lines = misclick.export(evaluation, ["md"])["tables/accuracy_toy.md"].decode().splitlines()
    assert (
        lines[2]
        == "| Model | a text | a icon | b text | b icon | All text | All icon | All | 95% interval | Items |"
    )
    assert lines[4].startswith(f"| agent | {100 * cells[0].hit[::6].mean():.1f} |")


def test_rate_interval_covers_with_dependent_uneven_screens():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(500):
        screens = np.repeat(np.arange(60), rng.integers(1, 12, 60))
        low, high = compute_rate_interval(rng.random(len(screens)) < rng.beta(1.4, 0.6, 60)[screens], screens)
        covered_count += low <= 0.7 <= high
    assert 0.92 <= covered_count / 500 <= 0.98


def test_panel_leaves_out_unmeasured_methods():
    aurocs = {name: {"strong": 0.9, "weak": 0.7} for name in "abc"} | {"d": {"weak": 0.7}}
    first, second = build_panel_rows(aurocs)
    assert first == {"size": 1, "method": "strong", "regret": 0, "cells": 3}
    assert (second["regret"], second["cells"]) == (0, 4)


@pytest.mark.slow
@pytest.mark.skipif(not CLICKS_DIRECTORY.exists(), reason="needs the public click data")
def test_qwen_models_differ_on_screenspot_pro():
    paths = [
        CLICKS_DIRECTORY / f"{model}_screenspot-pro.jsonl" for model in ("qwen3-vl-8b", "qwen2.5-vl-72b")
    ]
    row = misclick.evaluate(paths, splits=1).model_comparisons.filter(metric="accuracy").row(0, named=True)
    assert (row["model_b"], row["only_b_hits"], row["only_a_hits"]) == ("qwen3-vl-8b", 225, 153)
    assert row["high"] < 0


def test_a_method_reads_imported_scores(cells, monkeypatch):
    def negated(cell):
        return -cell.scores["oracle_like"]

    def unavailable(cell):
        return cell.scores["absent"]

    for function, need in (negated, "scores.oracle_like"), (unavailable, "scores.absent"):
        monkeypatch.setitem(
            REGISTRY, function.__name__, Method(function.__name__, "", frozenset(), "", function)
        )
        misclick.method(needs=[need])(function)
    scores = misclick.score(cells[0])
    assert scores["negated"].to_list() == (-scores["oracle_like"]).to_list()
    with pytest.raises(misclick.InputError, match="needs the imported score absent"):
        misclick.score(cells[0], methods=["unavailable"])


def test_breakdowns_have_auroc_intervals(evaluation):
    rows = evaluation.breakdowns.filter(model="agent", by="group").to_dicts()
    assert {row["method"] for row in rows} == {"oracle_like", "selected", "fused"}
    for row in rows:
        assert row["auroc_low"] < row["auroc"] < row["auroc_high"] < row["auroc_low"] + 0.25


def test_items_with_other_ids_are_matched_by_their_targets(cells):
    first, second = cells[:2]
    renumbered = replace(second, ids=np.roll(second.ids, 1))
    rows = match_items(first, renumbered)
    assert rows[0].tolist() == rows[1].tolist() == list(range(600))


def test_row_numbers_of_unnamed_datasets_are_not_paired(caplog):
    frames = {
        model: pl.DataFrame({"id": range(40), "correct": np.arange(40) % period > 0})
        for model, period in (("a", 2), ("b", 4))
    }
    named_frames = [frame.with_columns(model=pl.lit(model)) for model, frame in frames.items()]
    evaluation = misclick.evaluate(named_frames, splits=1, draws=0)
    assert evaluation.model_comparisons.is_empty()
    assert "not compared" in caplog.text
    assert {"tables/accuracy_default.md", "tables/accuracy_default-2.md"} <= misclick.export(
        evaluation, "md"
    ).keys()
    assert misclick.evaluate(frames, splits=1, draws=0).model_comparisons["difference"].item() == -0.25
    with pytest.raises(misclick.InputError, match="a model column"):
        misclick.read(list(frames.values()))
