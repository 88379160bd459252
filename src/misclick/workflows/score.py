"""Scores for each item, without labels."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

import polars as pl

from misclick.errors import InputError
from misclick.records.cell import Cell
from misclick.records.readers.entries import FieldMapping
from misclick.records.readers.loading import CellSource, load_cells
from misclick.records.readers.reviewers import ReviewerSource, join_reviewers
from misclick.scores.discovery import compute_unfitted_scores, get_cell_methods, validate_method_names
from misclick.scores.registry import COMBINED_METHODS, ScoreOptions
from misclick.utils.arguments import parse_method_names
from misclick.utils.files import validate_output_file, write_file
from misclick.utils.spreadsheets import to_csv


def score(
    records: CellSource,
    out: str | PathLike[str] | None = None,
    *,
    methods: Iterable[str] | None = None,
    agree_px: float = 50.0,
    coordinates_only: bool = False,
    fields: FieldMapping | None = None,
    reviewers: ReviewerSource | None = None,
) -> pl.DataFrame:
    """Score each item with the methods that need no fitting.

    Args:
       records: Paths, cells, data frames, records or dicts, as for `read`. Labels are not required.
       out: A CSV file to write.
       methods: Method ids. By default, all that are available.
       agree_px: Maximum distance, in pixels, at which two clicks agree.
       coordinates_only: Whether token scores use only the coordinates' tokens.
       fields: The names of another tool's fields by role, as for `read`.
       reviewers: Other models' runs, record files or cells, joined by id as evidence.

    Returns:
       `id`, then `model` and `dataset` if there are several cells, then a column per method.
       A score is null where the item lacks an input.

    Raises:
       InputError: If a requested method is unknown, fitted or unavailable, or `out` is another kind of file.
    """
    options, requested = ScoreOptions(agree_px, coordinates_only), parse_method_names(methods)
    cells = join_reviewers(load_cells(records, fields=fields), reviewers, fields)
    method_names = {name for cell in cells for name in get_cell_methods(cell)}
    validate_method_names(requested or (), method_names)

    def is_score_table(head: bytes) -> bool:
        """Return whether the header is one that `score` writes. Any other file may be an input."""
        first_column, *other_columns = head.partition(b"\n")[0].decode(errors="replace").split(",")
        return first_column == "id" and set(other_columns) <= {"model", "dataset", *method_names}

    if out is not None:
        validate_output_file(
            Path(out), is_score_table, [path for cell in cells for path in cell.origin.files]
        )
    table = pl.concat([_build_score_table(cell, requested, options) for cell in cells], how="diagonal")
    for name in requested or ():
        if name not in table.columns:
            raise _build_unavailable_error(name, cells)
    if len(cells) == 1:
        table = table.drop("model", "dataset")
    if out is not None:
        write_file(Path(out), to_csv(table), is_score_table)
    return table


def _build_score_table(cell: Cell, requested: tuple[str, ...] | None, options: ScoreOptions) -> pl.DataFrame:
    methods = [
        method for name, method in get_cell_methods(cell).items() if requested is None or name in requested
    ]
    names = {
        "id": pl.Series(cell.ids.tolist(), dtype=pl.String),
        "model": cell.model,
        "dataset": cell.dataset,
    }
    scores = compute_unfitted_scores(cell, methods, options)
    return pl.DataFrame(names | {f"{n}_imported" if n in names else n: scores[n] for n in scores}).fill_nan(
        None
    )


def _build_unavailable_error(name: str, cells: list[Cell]) -> InputError:
    method = next((get_cell_methods(cell)[name] for cell in cells if name in get_cell_methods(cell)), None)
    if name in COMBINED_METHODS or (method and method.fit):
        return InputError(f"{name} has to be fitted on labels", "Use `misclick evaluate`.", field="methods")
    reason = (method and method.get_unavailable_reason(cells[0])) or "its inputs are missing"
    return InputError(f"{name} is unavailable: {reason}", "Capture that, or leave it out.", field="methods")
