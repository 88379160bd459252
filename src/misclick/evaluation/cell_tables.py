"""Builds every table of one cell."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from misclick.evaluation.config import EvaluationConfig
from misclick.evaluation.gate_tables import build_gate_tables
from misclick.evaluation.groups import BreakdownGroup, build_breakdown_groups
from misclick.evaluation.leaderboard import SINGLE_SCREEN_REASON, Leaderboard
from misclick.evaluation.per_split.level_set import build_outline_rows
from misclick.evaluation.per_split.metrics import MetricKey, SplitMeans, measure_cell
from misclick.evaluation.per_split.regions import ALPHAS, REGIONS, get_region_unavailable_reason
from misclick.evaluation.prepared_cell import PreparedCell, can_fork_per_cell
from misclick.evaluation.tables import (
    SCHEMAS,
    UNFITTED_SCORES,
    Row,
    Tables,
    build_table,
    encode_unfitted_scores,
)
from misclick.records.cell import Cell
from misclick.records.columns import ResponseState
from misclick.records.diagnostics.findings import find_faults
from misclick.stats.analytic_intervals import compute_rate_interval
from misclick.stats.conformal import DISKS
from misclick.stats.resampling import GroupIndex
from misclick.utils.arrays import Floats, Mask
from misclick.utils.parallel import fork_map, limit_blas_threads


def evaluate_cell(
    cell: Cell, config: EvaluationConfig, on_progress: Callable[[int], None] = lambda steps: None
) -> Tables:
    """Evaluate every method, region and gate policy on one cell.

    Args:
       cell: The records of one model on one dataset.
       config: The evaluation's options.
       on_progress: Called with the number of splits just completed.

    Returns:
       The per-cell tables, by name.
    """
    return _build_tables(cell, _compute_results(cell, config, on_progress))


def evaluate_cells(
    cells: list[Cell], config: EvaluationConfig, on_progress: Callable[[int], None]
) -> list[Tables]:
    """Return `evaluate_cell` of each cell. Many small cells run in parallel with each other, not split by split."""
    if not can_fork_per_cell([[cell] for cell in cells]):
        return [evaluate_cell(cell, config, on_progress) for cell in cells]
    results = fork_map(
        lambda index: _compute_results(cells[index], config, lambda steps: None),
        [len(cell) for cell in cells],
        lambda steps: on_progress(steps * config.splits),
    )
    return [_build_tables(*pair) for pair in zip(cells, results, strict=True)]


class _CellResults(NamedTuple):
    """The tables' contents without Polars objects, so that a forked worker can compute them."""

    rows: dict[str, list[Row]]
    click_ids: list[str]
    click_columns: dict[str, Floats | Mask]
    fitted_scores: dict[str, Floats]
    unfitted_scores: dict[str, Floats]


def _compute_results(
    cell: Cell, config: EvaluationConfig, on_progress: Callable[[int], None]
) -> _CellResults:
    with limit_blas_threads():
        prepared = PreparedCell.from_cell(cell, config)
        # Accuracy counts answers without a click. Scores and regions are measured on the clicks only.
        labelled = cell.take_by_id(cell.labelled)
        labelled_groups = build_breakdown_groups(labelled)
        groups = [group._replace(members=group.members[labelled.clicked]) for group in labelled_groups]
        means = measure_cell(prepared, groups, on_progress)
        leaderboard = Leaderboard(prepared, means)
        p_miss = means.get(("p_miss", leaderboard.best or "fused"), len(prepared.cell))
        outline_rows = list(build_outline_rows(prepared, p_miss)) if ("region", "level_set") in means else []
        gate_rows = build_gate_tables(cell, prepared)
    rows: dict[str, Iterable[Row]] = {
        "cells": [_build_overview_row(cell, prepared, leaderboard.best)],
        "metrics": leaderboard.build_metric_rows(),
        "methods": leaderboard.build_method_rows(),
        "comparisons": leaderboard.build_comparison_rows(),
        "method_comparisons": leaderboard.build_method_pair_rows(),
        "breakdowns": leaderboard.build_breakdown_rows(labelled, labelled_groups),
        "curves": leaderboard.build_curve_rows(),
        "calibration_size": leaderboard.build_calibration_size_rows(),
        "regions": _build_region_rows(prepared, means),
        "region_breakdowns": _build_region_breakdown_rows(prepared, means, groups),
        "level_sets": outline_rows,
        **gate_rows,
        "findings": ({"finding": fault.finding, "message": fault.message} for fault in find_faults(cell)),
    }
    return _CellResults(
        {name: list(rows[name]) for name in rows},
        prepared.cell.ids.tolist(),
        _build_click_columns(prepared, means, leaderboard.best),
        leaderboard.get_fitted_scores(),
        prepared.unfitted_scores,
    )


def _build_tables(cell: Cell, results: _CellResults) -> Tables:
    tables = {name: build_table(name, rows) for name, rows in results.rows.items()}
    ids = pl.Series(results.click_ids, dtype=pl.String)
    tables["clicks"] = pl.DataFrame({"id": ids, **results.click_columns}).fill_nan(None)
    tables["fitted_scores"] = pl.concat(
        [
            build_table("fitted_scores", ()).select("id", "method", "p_miss"),
            *(
                pl.DataFrame({"id": ids, "method": name, "p_miss": values}).fill_nan(None)
                for name, values in results.fitted_scores.items()
            ),
        ]
    )
    names = {"model": pl.lit(cell.model), "dataset": pl.lit(cell.dataset)}
    tables = {name: table.with_columns(**names).select(*SCHEMAS[name]) for name, table in tables.items()}
    return tables | {UNFITTED_SCORES: encode_unfitted_scores(results.unfitted_scores)}


def _build_overview_row(cell: Cell, prepared: PreparedCell, best: str | None) -> Row:
    failed, labelled = cell.greedy.states[:, 0] == ResponseState.FAILED, int(cell.labelled.sum())
    hit = cell.hit[cell.labelled]
    low, high = compute_rate_interval(
        hit, GroupIndex.from_names(cell.screens[cell.labelled], hit).item_groups
    )
    return {
        "accuracy_low": low,
        "accuracy_high": high,
        "items": len(cell),
        "accuracy": cell.hit.sum() / labelled if labelled else None,
        "no_click": int(np.sum(cell.greedy.answered[:, 0] & ~cell.clicked)),
        "labelled": labelled,
        "evaluated": len(prepared.cell),
        "screens": len(prepared.screens),
        "failed": int(failed.sum()),
        "label_conflicts": int(cell.label_conflicts.sum()),
        "best": best,
        "interface": cell.origin.interface,
        "note": cell.origin.note or None,
    }


def _count_region_splits(
    prepared: PreparedCell, means: SplitMeans[MetricKey], region: str
) -> tuple[int, bool]:
    """Return the number of splits that produced `region`, and whether that is at least half of them."""
    count = int(means.counts["region", region][0, 0, 0]) if ("region", region) in means else 0
    return count, 2 * count >= prepared.config.splits


def _build_region_rows(prepared: PreparedCell, means: SplitMeans[MetricKey]) -> Iterator[Row]:
    for region in REGIONS:
        splits, has_enough_splits = _count_region_splits(prepared, means, region)
        for alpha_index, alpha in enumerate(ALPHAS):
            row: Row = {"region": region, "alpha": alpha, "splits": splits}
            if has_enough_splits:
                coverage, area, radius = means["region", region][:, alpha_index, 0]
                reason = "the area needs the screenshots' sizes" if np.isnan(area) else None
                yield row | {"coverage": coverage, "area": area, "radius": radius, "reason": reason}
            else:
                default_reason = (
                    SINGLE_SCREEN_REASON
                    if len(prepared.screens) < 2
                    else "most splits have too few items for it"
                )
                yield row | {"reason": get_region_unavailable_reason(prepared, region) or default_reason}


def _build_region_breakdown_rows(
    prepared: PreparedCell, means: SplitMeans[MetricKey], groups: list[BreakdownGroup]
) -> Iterator[Row]:
    for region in (region for region in REGIONS if _count_region_splits(prepared, means, region)[1]):
        coverage, area, _ = means["region", region]
        for column, group in enumerate(groups, 1):
            items = int(np.sum(group.members & ~np.isnan(prepared.errors)))
            for alpha_index, alpha in enumerate(ALPHAS if items else ()):
                yield {
                    "region": region,
                    "alpha": alpha,
                    "by": group.by,
                    "value": group.value,
                    "items": items,
                    "coverage": coverage[alpha_index, column],
                    "area": area[alpha_index, column],
                }


def _build_click_columns(
    prepared: PreparedCell, means: SplitMeans[MetricKey], best: str | None
) -> dict[str, Floats | Mask]:
    keys = {"p_miss": ("p_miss", best or "fused"), **{disk: ("radius", disk) for disk in DISKS}}
    columns = {name: means.get(key, len(prepared.cell)) for name, key in keys.items()}
    return {"miss": prepared.miss, **columns}
