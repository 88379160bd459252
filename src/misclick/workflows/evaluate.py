"""`evaluate`: from records to result tables."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import permutations
from os import PathLike
from pathlib import Path

import polars as pl

from misclick.errors import InputError
from misclick.evaluation.cache import EvaluationCache, get_library_versions
from misclick.evaluation.cell_tables import evaluate_cells
from misclick.evaluation.config import EvaluationConfig
from misclick.evaluation.cross_cell.fit_transfer import evaluate_fit_transfers
from misclick.evaluation.cross_cell.model_comparisons import build_model_comparison_rows
from misclick.evaluation.cross_cell.rank_transfer import CellRanking, build_transfer_tables
from misclick.evaluation.cross_cell.second_models import (
    add_costs,
    evaluate_model_pairs,
    list_model_pairs,
    validate_prices,
)
from misclick.evaluation.tables import UNFITTED_SCORES, Evaluation, Tables, build_table
from misclick.records.cell import Cell
from misclick.records.readers.entries import FieldMapping
from misclick.records.readers.loading import CellSource, list_inputs, load_cells
from misclick.records.readers.reviewers import ReviewerSource, join_reviewers, load_reviewer_cells
from misclick.scores.discovery import get_all_methods, get_cell_methods, validate_method_names
from misclick.scores.registry import COMBINED_METHODS, ScoreOptions
from misclick.utils.arguments import parse_method_names
from misclick.utils.progress import show_progress
from misclick.workflows.outputs import validate_report_directory
from misclick.workflows.report import ReportOptions
from misclick.workflows.transfer import Paths

_UNRANKED_METHODS = ("perplexity_exp", *COMBINED_METHODS)
"""A monotone copy of another method, and those that are made of others."""


def evaluate(
    records: CellSource,
    out: str | PathLike[str] | None = None,
    *,
    methods: Iterable[str] | None = None,
    splits: int = 50,
    calibration: float = 0.2,
    seed: int = 0,
    draws: int = 500,
    disk_score: str | None = None,
    agree_px: float = 50.0,
    coordinates_only: bool = False,
    ray: str | None = None,
    screenshots: bool = True,
    published: Paths | None = None,
    published_cells: str | PathLike[str] | None = None,
    export: Iterable[str] = (),
    names: Mapping[str, str] | None = None,
    fields: FieldMapping | None = None,
    reviewers: ReviewerSource | None = None,
    prices: Mapping[str, float] | None = None,
) -> Evaluation:
    """Measure every method and region on each cell, and how the ranking transfers between cells.

    Args:
       records: Paths, cells, data frames, records or dicts, as for `read`.
       out: Directory for the tables and `report.html`. Cells cached there with the same options are reused.
       methods: Method ids to evaluate. By default, all.
       splits: Number of random calibration/test splits.
       calibration: Fraction of screenshots in each calibration set, in (0, 1).
       seed: Seed of the splits and the bootstrap.
       draws: Number of bootstrap draws per interval.
       disk_score: The method that sizes the adaptive disks. By default, the best unfitted one.
       agree_px: Maximum distance, in pixels, at which two clicks agree.
       coordinates_only: Whether token scores use only the coordinates' tokens.
       ray: Address of a Ray cluster to distribute cells over; `"local"` starts one.
       screenshots: Whether the report embeds some screenshots.
       published: Tables of published AUROCs to compare with, as for `transfer`.
       published_cells: A table of the model and dataset of each published column.
       export: Additional formats to write: `tex`, `md`, `pdf` and `svg`.
       names: Maps the path of a file or run to its `"MODEL/DATASET"`, as for `read`.
       fields: The names of another tool's fields by role, as for `read`.
       reviewers: Other models' runs, record files or cells, joined by id as evidence.
       prices: The price of one call to each model and reviewer, for the costs in `second_models`.

    Returns:
       The result tables, with the evaluated cells and the provenance.

    Raises:
       InputError: If an option or file is invalid, no item is labelled, or `out` cannot be written safely.
    """
    options = ScoreOptions(agree_px, coordinates_only)
    config = EvaluationConfig(
        parse_method_names(methods), splits, calibration, seed, draws, disk_score, options
    )
    output_directory = None if out is None else Path(out)
    report_options = ReportOptions.from_arguments(screenshots, published, published_cells, export)
    if report_options.formats and not output_directory:
        raise InputError("`export` requires an output directory", "Give `out`.", field="export")
    inputs = list_inputs(records)
    unjoined_cells = load_cells(inputs, names=names, fields=fields)
    # The cache identifies a cell by its files, so it holds only cells that their files alone determine.
    passed_cell_count = sum(isinstance(value, Cell) for value in inputs)
    loaded_cells = [cell for cell in unjoined_cells[passed_cell_count:] if cell.origin.files and not fields]
    sources = [reviewers] if isinstance(reviewers, str | PathLike | Cell) else list(reviewers or ())
    cells = join_reviewers(unjoined_cells, sources, fields)
    if sources:
        # The cache identifies a cell by its files, which a reviewer that is given as a `Cell` may not match.
        is_cacheable = all(isinstance(source, str | PathLike) for source in sources)
        pairs = zip(cells, unjoined_cells, strict=True)
        loaded_cells = [cell for cell, unjoined in pairs if is_cacheable and unjoined in loaded_cells]
    if output_directory:
        record_paths = [path for cell in cells for path in cell.origin.files]
        validate_report_directory(output_directory, [*report_options.published_paths, *record_paths])
    _validate_inputs(cells, config)
    validate_prices(prices or {}, cells)
    cache = EvaluationCache(output_directory, config, loaded_cells)
    tables_by_cell = _evaluate_cells(cells, config, cache, ray)
    tables = {
        name: pl.concat([cell_tables[name] for cell_tables in tables_by_cell.values()])
        for name in tables_by_cell[cells[0]]
        if name != UNFITTED_SCORES
    }
    families = {name: method.family for name, method in get_all_methods().items()}
    tables |= build_transfer_tables(
        [_build_cell_ranking(cell, tables_by_cell[cell]) for cell in cells], families, seed
    )
    tables["carried"] = pl.concat(
        [build_table("carried", ()), *_iter_fit_transfer_tables(tables_by_cell, config, cache)]
    )
    tables["model_comparisons"] = build_table(
        "model_comparisons", build_model_comparison_rows(tables_by_cell, config)
    )
    reviewer_cells = [cell for source in sources for cell in load_reviewer_cells(source, fields)]
    tables["second_models"] = add_costs(
        _build_second_model_table(cells, reviewer_cells, config, cache), prices or {}
    )
    evaluation = Evaluation(tables, cells, _build_provenance(cells, config, fields))
    return report_options.write_outputs(evaluation, output_directory, cache.files)


def _validate_inputs(cells: list[Cell], config: EvaluationConfig) -> None:
    cell_methods = {name for cell in cells for name in get_cell_methods(cell)}
    validate_method_names(config.methods or (), cell_methods)
    if config.disk_score in COMBINED_METHODS:
        raise InputError(f"disk_score must be a single method, got {config.disk_score!r}", field="disk_score")
    validate_method_names([config.disk_score] if config.disk_score else (), cell_methods, field="disk_score")
    if not any(cell.labelled.any() for cell in cells):
        remedy = "Give items a target or correct, and answers. `misclick score` needs no labels."
        file = next(iter(cells[0].origin.files), None)
        raise InputError("no item is known to be a hit or a miss", remedy, file=file, field="target")


def _evaluate_cells(
    cells: list[Cell], config: EvaluationConfig, cache: EvaluationCache, ray: str | None
) -> dict[Cell, Tables]:
    completed = {cell: tables for cell in cells if (tables := cache.get_tables(cell))}
    pending_cells = [cell for cell in cells if cell not in completed]
    # A refresh thread for the progress bar would prevent forking.
    with show_progress("Evaluating", len(pending_cells) * config.splits, ticking=False) as on_progress:
        if ray:
            from misclick.workflows.evaluate_on_ray import evaluate_on_ray

            results = evaluate_on_ray(ray, pending_cells, config, on_progress)
        else:
            results = evaluate_cells(pending_cells, config, on_progress)
    for cell, tables in zip(pending_cells, results, strict=True):
        completed[cell] = cache.store_tables(tables, cell)
    return {cell: completed[cell] for cell in cells}


def _build_cell_ranking(cell: Cell, tables: Tables) -> CellRanking:
    ranked = tables["metrics"].drop_nulls("mean").filter(~pl.col("method").is_in(_UNRANKED_METHODS))
    aurocs, auses = (dict(ranked.filter(metric=m).select("method", "mean").rows()) for m in ("auroc", "ause"))
    return CellRanking(cell.name, aurocs, auses, cell.model, cell.dataset, cell.origin.interface)


def _iter_fit_transfer_tables(
    tables_by_cell: dict[Cell, Tables], config: EvaluationConfig, cache: EvaluationCache
) -> Iterator[pl.DataFrame]:
    cached = {
        (source, target): cache.get_tables(source, target)
        for model in dict.fromkeys(cell.model for cell in tables_by_cell)
        for source, target in permutations([cell for cell in tables_by_cell if cell.model == model], 2)
    }
    computed = evaluate_fit_transfers([pair for pair in cached if not cached[pair]], tables_by_cell, config)
    for pair, tables in cached.items():
        yield (tables or cache.store_tables({"carried": computed[pair]}, *pair))["carried"]


def _build_second_model_table(
    cells: list[Cell], reviewer_cells: list[Cell], config: EvaluationConfig, cache: EvaluationCache
) -> pl.DataFrame:
    pairs = list(list_model_pairs(cells, reviewer_cells))
    keys = {pair: [pair.cell, *(cell for cell in cells if cell is pair.reviewer_cell)] for pair in pairs}
    cached = {pair: cache.get_tables(*keys[pair], reviewer=pair.reviewer) for pair in pairs}
    pending = [pair for pair in pairs if not cached[pair]]
    for pair, table in zip(pending, evaluate_model_pairs(pending, config), strict=True):
        cached[pair] = cache.store_tables({"second_models": table}, *keys[pair], reviewer=pair.reviewer)
    parts = [tables["second_models"] for tables in cached.values() if tables]
    return pl.concat([build_table("second_models", ()), *parts])


def _build_provenance(
    cells: list[Cell], config: EvaluationConfig, fields: Mapping[str, str] | None
) -> dict[str, object]:
    options = asdict(config)
    options |= options.pop("options")
    return {
        "versions": get_library_versions(),
        "settings": options | ({"fields": dict(fields)} if fields else {}),
        "inputs": {file: digest for cell in cells for file, digest in cell.origin.files.items()},
    }
