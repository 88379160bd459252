"""Compares the models of a dataset, paired on the items that they share and resampled by screen."""

import logging
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import combinations

import numpy as np

from misclick.evaluation.config import EvaluationConfig
from misclick.evaluation.tables import Row, Tables, decode_unfitted_scores
from misclick.records.cell import Cell
from misclick.records.item_matching import match_items
from misclick.stats.metrics import METRICS, MetricCalculator, compute_weighted_sums, divide_or_nan
from misclick.stats.resampling import (
    INTERVAL_INFLATION,
    GroupIndex,
    compute_bootstrap_interval,
    draw_bootstrap_weights,
)
from misclick.utils.arrays import Floats

_logger = logging.getLogger(__name__)


def build_model_comparison_rows(tables: Mapping[Cell, Tables], config: EvaluationConfig) -> Iterator[Row]:
    """Yield `model_a` minus `model_b`, for accuracy and for the AUROC of each method that both have."""
    for dataset in dict.fromkeys(cell.dataset for cell in tables):
        cells = sorted((cell for cell in tables if cell.dataset == dataset), key=lambda cell: cell.model)
        if len(cells) > 1:
            yield from _compare_dataset({cell: tables[cell] for cell in cells}, config)


def _compare_dataset(tables: Mapping[Cell, Tables], config: EvaluationConfig) -> Iterator[Row]:
    labelled = {cell: cell.take_by_id(cell.labelled) for cell in tables}
    scores = {cell: _collect_scores(labelled[cell], tables[cell]) for cell in tables}

    @cache
    def resample_metrics(
        cell: Cell, item_rows: tuple[int, ...], screens: tuple[str, ...]
    ) -> dict[str, Floats]:
        """Return each metric on `item_rows`, then on each draw. Equal `screens` give equal draws."""
        rows = np.array(item_rows)
        hit, clicked = labelled[cell].hit[rows], np.flatnonzero(labelled[cell].clicked[rows])
        groups = GroupIndex.from_names(np.array(screens, object), ~hit)
        weights = draw_bootstrap_weights(groups, config.draws if len(groups) > 1 else 0, config.seed)
        indices = np.arange(len(rows))
        hits, totals = (compute_weighted_sums(indices, mask, weights) for mask in (hit, indices >= 0))
        metrics = {"accuracy": divide_or_nan(hits, totals)}
        if 0 < hit[clicked].sum() < len(clicked):
            calculator = MetricCalculator(clicked, ~hit, np.full(len(rows), np.nan), weights)
            for name, values in scores[cell].items():
                metrics[name] = calculator(values[rows][clicked]).metrics[METRICS.index("auroc")]
        return metrics

    unpaired = []
    for first, second in combinations(tables, 2):
        rows_a, rows_b = match_items(labelled[first], labelled[second])
        if not len(rows_a):
            unpaired.append((first.name, second.name))
            continue
        hit_a, hit_b = labelled[first].hit[rows_a], labelled[second].hit[rows_b]
        # A file without screens has one per item, so the coarser grouping is the informative one.
        screens = min(
            (tuple(labelled[first].screens[rows_a]), tuple(labelled[second].screens[rows_b])),
            key=lambda names: len(set(names)),
        )
        metrics_a = resample_metrics(first, tuple(rows_a.tolist()), screens)
        metrics_b = resample_metrics(second, tuple(rows_b.tolist()), screens)
        inflation = GroupIndex.from_names(np.array(screens, object), ~hit_a).small_sample_inflation
        fitted = set(tables[first]["methods"].filter("fitted")["method"])
        counts = {"only_a_hits": int(np.sum(hit_a & ~hit_b)), "only_b_hits": int(np.sum(hit_b & ~hit_a))}
        for metric in filter(metrics_b.__contains__, metrics_a):
            differences = metrics_a[metric] - metrics_b[metric]
            low, high = compute_bootstrap_interval(
                "difference",
                differences[0],
                differences[1:],
                inflation * (INTERVAL_INFLATION if metric in fitted else 1),
            )
            yield {
                "dataset": first.dataset,
                "model_a": first.model,
                "model_b": second.model,
                "metric": metric,
                "difference": differences[0],
                "low": low,
                "high": high,
                "items": len(rows_a),
                **(counts if metric == "accuracy" else {}),
            }
    if unpaired:
        _logger.warning(
            "Pairs of models that are not compared, because no items are known to be shared: %d, such as %s and "
            "%s. If they answered the same items, give them the same ids and name their dataset.",
            len(unpaired),
            *unpaired[0],
        )


def _collect_scores(cell: Cell, tables: Tables) -> dict[str, Floats]:
    """Return each measured method's score for every item. A fitted method's scores are out-of-sample."""
    measured = set(tables["metrics"].filter(metric="auroc").drop_nulls("mean")["method"]) - {"accuracy"}
    click_scores = {
        name: values for name, values in decode_unfitted_scores(tables).items() if name in measured
    }
    for (name,), rows in tables["fitted_scores"].partition_by("method", as_dict=True).items():
        by_id = dict(rows.select("id", "p_miss").rows())
        values = np.array([by_id.get(id) for id in cell.ids[cell.clicked]], float)
        # With few splits, some items are never tested.
        if name in measured and not np.isnan(values).any():
            click_scores[str(name)] = values
    scores = {name: np.full(len(cell), np.nan) for name in click_scores}
    for name, values in click_scores.items():
        scores[name][cell.clicked] = values
    return scores
