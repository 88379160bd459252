"""Measures how fits from one cell perform on another cell of the same model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from operator import itemgetter

import numpy as np
import polars as pl

from misclick.evaluation.config import EvaluationConfig
from misclick.evaluation.per_split.metrics import SplitMeans
from misclick.evaluation.per_split.regions import select_rows_with_target
from misclick.evaluation.prepared_cell import PreparedCell, can_fork_per_cell
from misclick.evaluation.tables import Row, Tables, build_table, decode_unfitted_scores
from misclick.records.cell import Cell
from misclick.stats.conformal import compute_conformal_quantile
from misclick.stats.isotonic import fit_isotonic, predict_isotonic
from misclick.stats.metrics import METRICS, MetricCalculator
from misclick.stats.ranking import compute_auroc, select_best_by_auroc
from misclick.stats.resampling import Split
from misclick.utils.arrays import FittedParameters, Floats
from misclick.utils.parallel import fork_map, limit_blas_threads, parallel_map

_MAX_SPLITS = 4
_ALPHA = 0.1

CellPair = tuple[Cell, Cell]
"""A source and a target."""
TransferMeans = dict[tuple[str, str], float]
"""Means over splits, by (metric, method or region)."""


def evaluate_fit_transfers(
    pairs: Sequence[CellPair], tables_by_cell: Mapping[Cell, Tables], config: EvaluationConfig
) -> dict[CellPair, pl.DataFrame]:
    """Return each pair's `carried` table: fits from the source tested on the target, against the target's own."""
    models = dict.fromkeys(source.model for source, _ in pairs)
    jobs = [[pair for pair in pairs if pair[0].model == model] for model in models]
    job_cells = [list(dict.fromkeys(chain.from_iterable(job))) for job in jobs]
    scores = {cell: decode_unfitted_scores(tables_by_cell[cell]) for cell in chain.from_iterable(job_cells)}

    def measure_job(index: int) -> list[TransferMeans]:
        with limit_blas_threads():
            prepared = {
                cell: PreparedCell.from_cell(cell, config, scores[cell], use_gram=False)
                for cell in job_cells[index]
            }
            return [
                means
                for source, group in groupby(jobs[index], itemgetter(0))
                for means in _measure_source(prepared[source], [prepared[target] for _, target in group])
            ]

    results: Iterable[list[TransferMeans]] = map(measure_job, range(len(jobs)))
    if can_fork_per_cell(job_cells):
        costs = [sum(len(cell) + cell.hidden.matrix.size for cell in cells) for cells in job_cells]
        results = fork_map(measure_job, costs, lambda steps: None)
    tables = {}
    for (source, target), means in zip(chain.from_iterable(jobs), chain.from_iterable(results), strict=True):
        names = {"cell_a": source.name, "cell_b": target.name}
        rows = (
            names | _build_transfer_row(*key, value, tables_by_cell[target]) for key, value in means.items()
        )
        tables[source, target] = build_table("carried", rows)
    return tables


def _measure_source(source: PreparedCell, targets: list[PreparedCell]) -> list[TransferMeans]:
    """Fit on each split of `source` once, and test the fits on every target."""
    if len(source.screens) < 2:
        return [{} for _ in targets]
    # The isotonic fit is transferred for one score, selected on the source's labels only.
    aurocs = {name: compute_auroc(scores, source.miss) for name, scores in source.unfitted_scores.items()}
    isotonic_methods = [
        select_best_by_auroc({name: aurocs[name] for name in aurocs if name in target.unfitted_scores})
        for target in targets
    ]
    needs_probes = any(_select_shared_probes(source, target) for target in targets)

    def measure_split(split: Split) -> list[dict[tuple[str, str], Floats]]:
        fits = source.fit_probes(split.calibration) if needs_probes else {}
        return [
            dict(_measure_transfer(source, target, split, fits, isotonic_method))
            for target, isotonic_method in zip(targets, isotonic_methods, strict=True)
        ]

    splits = [source.build_split(index) for index in range(min(_MAX_SPLITS, source.config.splits))]
    split_metrics = parallel_map(measure_split, splits, job_bytes=source.split_bytes)
    target_means = map(SplitMeans, zip(*split_metrics, strict=True))
    return [{key: float(means[key]) for key in means.counts} for means in target_means]


def _measure_transfer(
    source: PreparedCell,
    target: PreparedCell,
    split: Split,
    fits: Mapping[str, FittedParameters],
    isotonic_method: str | None,
) -> Iterator[tuple[tuple[str, str], Floats]]:
    calibration = split.calibration
    calibration_screens = set(source.cell.screens[calibration].tolist())
    test = np.flatnonzero([screen not in calibration_screens for screen in target.cell.screens.tolist()])
    if not len(test) or len(target.screens) < 2:
        return
    shared_fits = {name: fits[name] for name in fits if name in _select_shared_probes(source, target)}
    for name, scores in target.apply_probes(shared_fits, test).items():
        yield ("auroc", name), np.array(compute_auroc(scores[test], target.miss[test]))
    if isotonic_method and (
        fitted := fit_isotonic(source.unfitted_scores[isotonic_method][calibration], source.miss[calibration])
    ):
        calculator = MetricCalculator(
            test, target.miss, target.severity, np.ones((len(target.cell), 1), np.uint8)
        )
        scores = target.unfitted_scores[isotonic_method][test]
        metrics = calculator(scores, predict_isotonic(fitted, scores)).metrics
        yield from (
            ((metric, isotonic_method), metrics[METRICS.index(metric), 0]) for metric in ("ece", "brier")
        )
    calibration_errors, errors = (
        source.errors[select_rows_with_target(source, calibration)],
        target.errors[select_rows_with_target(target, test)],
    )
    if len(calibration_errors) and len(errors):
        yield (
            ("coverage", "disk_fixed"),
            np.array(np.mean(errors <= compute_conformal_quantile(calibration_errors, _ALPHA))),
        )


def _select_shared_probes(source: PreparedCell, target: PreparedCell) -> set[str]:
    if source.unlabelled_cell.hidden.matrix.shape[1] != target.unlabelled_cell.hidden.matrix.shape[1]:
        return set()
    return {probe.name for probe in target.probes}


def _build_transfer_row(metric: str, name: str, value: float, target_tables: Tables) -> Row:
    if metric == "coverage":
        fit_kind, baseline = "radius", target_tables["regions"].filter(region=name, alpha=_ALPHA)["coverage"]
    else:
        fit_kind = "probe" if metric == "auroc" else "probability_map"
        baseline = target_tables["metrics"].filter(method=name, metric=metric)["mean"]
    return {"carried": fit_kind, "method": name, "metric": metric, "own": baseline.first(), "value": value}
