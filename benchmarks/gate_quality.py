"""Regions, `fused` and the gate, on the real cells and on the demo cells, over 20 seeds. Nothing is timed.

For a real cell, the starter model that every fit begins with is refitted without that cell's model.
"""

import warnings
from unittest.mock import patch

import numpy as np
import polars as pl
from mapie.risk_control import BinaryClassificationController
from measuring import QUICK, print_table
from reviewers import (
    DATA_DIRECTORY,
    build_training_sets,
    fit_starter_model,
    load_records,
    measure_gate,
    split_screens,
)

import misclick
from misclick.click_models import hit_model_fitting
from misclick.scores.discovery import compute_unfitted_scores, get_cell_methods
from misclick.stats.conformal import compute_quantile_ranks
from misclick.stats.ranking import compute_auroc

SEED_COUNT = 2 if QUICK else 20
RISKS = (0.3, 0.2, 0.1)


def measure_mapie_fractions(labelled, test):
    """Use the score that is best on `labelled`. MAPIE treats a screenshot's items as independent."""
    labelled_scores, test_scores = (
        compute_unfitted_scores(half, get_cell_methods(half).values()) for half in (labelled, test)
    )
    misses = ~labelled.hit[labelled.clicked]
    best = max(
        labelled_scores, key=lambda name: compute_auroc(labelled_scores[name][labelled.clicked], misses)
    )

    def predict_probabilities(scores):
        ranks = compute_quantile_ranks(np.ravel(scores), labelled_scores[best])
        return np.column_stack([ranks, 1 - ranks])

    for risk in RISKS:
        controller = BinaryClassificationController(
            predict_probabilities, "precision", 1 - risk, confidence_level=0.95
        )
        with warnings.catch_warnings(action="ignore"):
            controller.calibrate(labelled_scores[best][:, None], labelled.hit.astype(int))
        certified = controller.best_predict_param is not None
        yield np.mean(controller.predict(test_scores[best][:, None]) * test.clicked) if certified else 0.0


def measure_cell(cell):
    """Return the cell's figures by column name, and its evaluation."""
    evaluation = misclick.evaluate(cell, splits=SEED_COUNT, draws=0)
    aurocs = dict(evaluation.metrics.filter(metric="auroc").select("method", "mean").rows())
    regions = evaluation.regions.filter(alpha=0.1)
    areas = dict(regions.select("region", "area").rows())
    figures = {
        "fused − selected": aurocs["fused"] - aurocs["selected"],
        "disk_normalized ÷ fixed": areas["disk_normalized"] / areas["disk_fixed"],
        "level_set ÷ fixed": areas["level_set"] / areas["disk_fixed"],
        "Its coverage": regions.filter(region="level_set")["coverage"].item(),
    }
    splits = [split_screens(cell.take_by_id(cell.labelled), seed) for seed in range(SEED_COUNT)]
    mapie_fractions = np.mean([list(measure_mapie_fractions(*split)) for split in splits], axis=0)
    for risk, mapie_share in zip(RISKS, mapie_fractions, strict=True):
        outcomes = [
            measure_gate(misclick.fit_gate(labelled, risk, seed=seed), test)
            for seed, (labelled, test) in enumerate(splits)
        ]
        share, missed, _ = np.mean(outcomes, axis=0)
        figures |= {f"Gate at {risk}": share, f"Missed at {risk}": missed, f"MAPIE at {risk}": mapie_share}
    return figures, evaluation


def measure_real_cells(cells):
    training_sets = build_training_sets(load_records(DATA_DIRECTORY))
    starters = {model: fit_starter_model(training_sets, [model]) for model in {cell.model for cell in cells}}
    for cell in cells:
        with patch.object(hit_model_fitting, "load_starter_model", return_value=starters[cell.model]):
            figures, _ = measure_cell(cell)
        yield figures


def print_quality(cells, figures):
    table = pl.DataFrame(list(figures))
    table = pl.concat([table, table.mean()]).with_columns(
        (pl.col(f"Missed at {risk}") / pl.col(f"Gate at {risk}")).fill_nan(None) for risk in RISKS
    )
    names = [*(cell.name for cell in cells), "**Mean**"]
    for part in (table[:, :4], table[:, 4:]):
        texts = [["–" if value is None else f"{value:.3f}" for value in row] for row in part.rows()]
        print_table(["Cell", *part.columns], ([name, *row] for name, row in zip(names, texts, strict=True)))


def build_cascade_rows(evaluations):
    """Compare the cascade with a gate that always makes every call."""
    policies = pl.concat(evaluation.gate_calls for evaluation in evaluations).filter(
        pl.col("risk").is_in(RISKS)
    )
    for (model, dataset, risk), rows in policies.group_by("model", "dataset", "risk", maintain_order=True):
        cascade, full = rows.filter(policy="cascade").row(0, named=True), rows.row(-1, named=True)
        if cascade["share"]:
            shares = f"{cascade['share']:.3f} of {full['share']:.3f}"
            yield f"{model}/{dataset}", risk, shares, f"{cascade['calls']:.1f} of {full['calls']:.0f}"


if __name__ == "__main__":
    if DATA_DIRECTORY.is_dir():
        real_cells = misclick.read(DATA_DIRECTORY / "clicks")[: 1 if QUICK else None]
        print_quality(real_cells, measure_real_cells(real_cells))
    demo_cells = misclick.read(misclick.demo_cells())
    demo_figures, demo_evaluations = zip(*map(measure_cell, demo_cells), strict=True)
    print_quality(demo_cells, demo_figures)
    print_table(["Cell", "Risk", "The cascade's share", "Its calls"], build_cascade_rows(demo_evaluations))
