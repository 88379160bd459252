"""An evaluation's tables, partitioned by cell."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from misclick.errors import InputError
from misclick.evaluation.tables import SCHEMAS, Evaluation, Row, Tables, build_table
from misclick.records.cell import UNKNOWN_DATASET, Cell
from misclick.records.item_matching import match_items
from misclick.scores.discovery import get_all_methods
from misclick.scores.registry import COMBINED_METHODS, COMBINED_SUMMARIES

_PER_CELL_TABLES = [name for name, columns in SCHEMAS.items() if "model" in columns]


@dataclass(frozen=True, eq=False)
class CellView:
    row: Row
    """Its row of the table `cells`."""
    tables: Tables
    records: Cell | None

    @property
    def name(self) -> str:
        return f"{self.row['model']}/{self.row['dataset']}"

    def get_rows(self, table: str) -> list[Row]:
        return self.tables[table].to_dicts()

    @cached_property
    def methods(self) -> dict[str, Row]:
        return {row["method"]: row for row in self.get_rows("methods")}

    @cached_property
    def metrics(self) -> dict[tuple[str, str], Row]:
        return {(row["method"], row["metric"]): row for row in self.get_rows("metrics")}

    @cached_property
    def aurocs(self) -> dict[str, Row]:
        """The AUROC row of each method that has one, highest first."""
        rows = [row for row in self.metrics.values() if row["metric"] == "auroc" and row["mean"] is not None]
        rows.sort(key=lambda row: (-round(row["mean"], 12), row["method"] != self.row["best"]))
        return {row["method"]: row for row in rows}

    @cached_property
    def comparisons(self) -> dict[str, Row]:
        return {row["method"]: row for row in self.get_rows("comparisons")}

    @property
    def single_methods(self) -> list[str]:
        """The measured methods that are not made of others, the best first."""
        return [name for name in self.aurocs if name not in COMBINED_METHODS]

    def get_summary(self, method: str) -> str:
        if method in COMBINED_METHODS:
            return COMBINED_SUMMARIES[method]
        registered = get_all_methods().get(method)
        is_same_family = registered and registered.family == self.methods[method]["family"]
        return (
            registered.summary
            if registered and is_same_family
            else "Computed elsewhere, and read from the records."
        )


def build_cell_views(evaluation: Evaluation) -> list[CellView]:
    """Return a view per cell, or raise InputError if `evaluation` came from `transfer`."""
    if "cells" not in evaluation.tables:
        raise InputError("`evaluation` holds only the transfer tables", "Give the result of `evaluate`.")
    partitions = {
        name: evaluation.tables[name].partition_by("model", "dataset", as_dict=True)
        for name in _PER_CELL_TABLES
        if name in evaluation.tables
    }
    empty: dict[str, pl.DataFrame] = {name: build_table(name, ()) for name in _PER_CELL_TABLES}
    records = {(cell.model, cell.dataset): cell for cell in evaluation.records}
    views = []
    for row in evaluation.cells.to_dicts():
        key = row["model"], row["dataset"]
        cell_tables = {name: by_cell[key] for name, by_cell in partitions.items() if key in by_cell}
        views.append(CellView(row, empty | cell_tables, records.get(key)))
    return views


def group_by_dataset(views: list[CellView]) -> dict[str, list[CellView]]:
    """Return the views of each dataset. Cells that name none are grouped only if they share items."""
    groups: dict[str, list[CellView]] = {}
    unnamed_groups: list[list[CellView]] = []
    for view in views:
        if view.row["dataset"] != UNKNOWN_DATASET:
            groups.setdefault(view.row["dataset"], []).append(view)
        elif group := next((group for group in unnamed_groups if _have_common_items(group[0], view)), None):
            group.append(view)
        else:
            unnamed_groups.append([view])
    return groups | {
        UNKNOWN_DATASET + f" ({number})" * (number > 1): group
        for number, group in enumerate(unnamed_groups, 1)
    }


def _have_common_items(first: CellView, second: CellView) -> bool:
    return bool(first.records and second.records and len(match_items(first.records, second.records)[0]))
