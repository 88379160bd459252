"""What each method needs and costs."""

from collections.abc import Iterator

import polars as pl

from misclick.evaluation.tables import Row
from misclick.records.cell import Cell
from misclick.records.inputs import count_calls, count_reviewer_calls
from misclick.records.readers.entries import FieldMapping
from misclick.records.readers.loading import CellSource, load_cells
from misclick.scores.discovery import get_all_methods, get_cell_methods
from misclick.scores.registry import COMBINED_METHODS, COMBINED_SUMMARIES


def methods(records: CellSource | None = None, *, fields: FieldMapping | None = None) -> pl.DataFrame:
    """List every method with its inputs and model calls per item.

    Args:
       records: Paths, cells, data frames, records or dicts, as for `read`, on which to check availability.
       fields: The field names of another tool's result file, by role, as for `read`.

    Returns:
       A row per method or, with `records`, per cell and method, with `available` and `reason`.

    Raises:
       InputError: If `records` cannot be read.
    """
    if records is None:
        return pl.DataFrame(_build_method_rows(None), infer_schema_length=None).drop("available", "reason")
    rows = [
        {"model": cell.model, "dataset": cell.dataset} | row
        for cell in load_cells(records, fields=fields)
        for row in _build_method_rows(cell)
    ]
    return pl.DataFrame(rows, infer_schema_length=None, schema_overrides={"reason": pl.String})


def _build_method_rows(cell: Cell | None) -> Iterator[Row]:
    reasons = []
    for name, method in (get_all_methods() if cell is None else get_cell_methods(cell)).items():
        reasons.append(None if cell is None else method.get_unavailable_reason(cell))
        calls = (
            None
            if method.family == "imported"
            else count_calls(method.sources, cell) + count_reviewer_calls(method.needs, cell)
        )
        needs = ", ".join(sorted(method.needs))
        yield _build_method_row(
            name, method.family, needs, calls, method.fit is not None, method.summary, reasons[-1]
        )
    for name in COMBINED_METHODS:
        reason = "needs another method that is available" if all(reasons) else None
        yield _build_method_row(
            name, "combined", "other methods", None, True, COMBINED_SUMMARIES[name], reason
        )


def _build_method_row(
    name: str, family: str, needs: str, calls: int | None, fitted: bool, summary: str, reason: str | None
) -> Row:
    row = {"method": name, "family": family, "needs": needs, "calls": calls, "fitted": fitted}
    return row | {"summary": summary, "available": reason is None, "reason": reason}
