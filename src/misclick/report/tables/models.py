"""The tables that compare the models of a dataset."""

from dataclasses import replace

import numpy as np

from misclick.evaluation.cross_cell.second_models import MAX_PARTNERS
from misclick.evaluation.gate_tables import LEADING_RISKS
from misclick.evaluation.tables import Evaluation, Row
from misclick.records.cell import Cell
from misclick.report.tables.model import (
    ReportTable,
    TableColumn,
    TableEntry,
    build_estimate_entry,
    build_number_entry,
    build_percent_entry,
    build_text_entry,
    format_decimal,
    format_percent,
)
from misclick.report.view import CellView, group_by_dataset

_GROUP_TAGS, _TYPE_TAGS = ("group", "platform"), ("ui_type", "data_type")
_MAX_GROUPS = 12


def build_second_model_table(view: CellView) -> ReportTable:
    rows = sorted(
        view.get_rows("second_models"),
        key=lambda row: (
            row["risk"] not in LEADING_RISKS,
            row["risk"] != LEADING_RISKS[0],
            row["risk"],
            -row["share"],
        ),
    )
    columns = [
        TableColumn("Second model", kind="text"),
        TableColumn("Risk"),
        TableColumn("Missed with no gate", "This cell's own clicks, on the shared items."),
        TableColumn("Executed with both", better="higher"),
        TableColumn("Of those, missed", better="lower"),
        TableColumn("Calls to it", "Calls to the second model for each decision.", better="lower"),
        TableColumn("This model alone", better="higher"),
        TableColumn("Second model alone", better="higher"),
    ]
    return ReportTable(
        "second_models",
        "Which second model is worth its calls?",
        columns,
        [
            [
                TableEntry(row["reviewer"], annotation=f"{row['items']:,} items"),
                build_percent_entry(row["risk"], 0),
                build_percent_entry(row["ungated_miss_rate"]),
                _build_share_entry(row, ""),
                build_percent_entry(row["miss_rate"]),
                build_number_entry(row["reviewer_calls"], 1),
                _build_share_entry(row, "model_alone_"),
                _build_share_entry(row, "reviewer_alone_"),
            ]
            for row in rows
        ],
        "The share executed by a gate, with its calls for each decision, on the items that both models answered. "
        f"Means over {rows[0]['splits'] if rows else 0} splits, so small gaps are noise. "
        f"It lists each reviewer, and up to {MAX_PARTNERS} other cells of the dataset, the most accurate ones.",
        [format_percent(row["risk"], 0) for row in rows],
        "Risk",
    )


def _build_share_entry(row: Row, prefix: str) -> TableEntry:
    calls, cost = row[f"{prefix}calls"], row[f"{prefix}cost"]
    parts = [] if calls is None else [f"{format_decimal(calls, 1)} calls"]
    parts += [] if cost is None else [f"cost {cost:.3g}"]
    return build_percent_entry(row[f"{prefix}share"])._replace(annotation=", ".join(parts))


def build_model_comparison_table(evaluation: Evaluation) -> ReportTable:
    rows = evaluation.model_comparisons.to_dicts() if "model_comparisons" in evaluation.tables else []
    metrics = [row["metric"] if row["metric"] == "accuracy" else f"AUROC of {row['metric']}" for row in rows]
    columns = [TableColumn(title, kind="text") for title in ("Dataset", "Model A", "Model B", "Metric")]
    return ReportTable(
        "model_comparisons",
        "One model against another",
        [*columns, *map(TableColumn, ("A minus B", "Shared items", "Only A hits", "Only B hits"))],
        [
            [
                *map(build_text_entry, (row["dataset"], row["model_a"], row["model_b"], metric)),
                build_estimate_entry(row, "difference")._replace(
                    is_bold=row["low"] is not None and row["low"] * row["high"] > 0
                ),
                *(build_number_entry(row[key], 0) for key in ("items", "only_a_hits", "only_b_hits")),
            ]
            for row, metric in zip(rows, metrics, strict=True)
        ],
        "Paired on shared items and resampled by screen. A 95% interval that excludes zero is marked, "
        "with no correction for the number of comparisons. Models without shared items have no row.",
        metrics,
        "Metric",
    )


def build_accuracy_tables(views: list[CellView]) -> dict[str, ReportTable]:
    """Return each dataset's table of accuracy, with a row per model and a column per group and element type."""
    labelled_views = [view for view in views if view.records is not None and view.records.labelled.any()]
    return {
        dataset: replace(_build_accuracy_table(group), title=f"Accuracy on {dataset}")
        for dataset, group in group_by_dataset(labelled_views).items()
    }


def _build_accuracy_table(views: list[CellView]) -> ReportTable:
    cells = [view.records for view in views if view.records is not None]
    (group_tag, groups), (type_tag, types) = (_find_tag(cells, names) for names in (_GROUP_TAGS, _TYPE_TAGS))
    types.sort(key=lambda name: name.lower() != "text")
    kinds: list[str | None] = [*types] or [None]
    subsets = [(group, kind) for group in groups for kind in kinds]
    subsets_with_totals = [*subsets, *((None, kind) for kind in types), (None, None)]

    def build_entry(cell: Cell, group: str | None, kind: str | None) -> TableEntry:
        members = cell.labelled.copy()
        for tag, value in (group_tag, group), (type_tag, kind):
            if value is not None:
                members &= cell.tags.get(tag, np.full(len(cell), None)) == value
        return build_number_entry(100 * cell.hit[members].mean() if members.any() else None, 1)

    titles = [" ".join(filter(None, (group or "All", kind))) for group, kind in subsets_with_totals]
    return ReportTable(
        "accuracy",
        "Accuracy",
        [
            TableColumn("Model", kind="text"),
            *(TableColumn(title, better="higher") for title in titles),
            *map(TableColumn, ("95% interval", "Items")),
        ],
        [
            [
                build_text_entry(cell.model),
                *(build_entry(cell, *subset) for subset in subsets_with_totals),
                build_text_entry(_format_accuracy_interval(view.row)),
                build_number_entry(view.row["labelled"], 0),
            ]
            for view, cell in zip(views, cells, strict=True)
        ],
        "In percent of each model's labelled items.",
    ).drop_empty_columns()


def _format_accuracy_interval(row: Row) -> str | None:
    low, high = row["accuracy_low"], row["accuracy_high"]
    return None if low is None else f"{100 * low:.1f}–{100 * high:.1f}"


def _find_tag(cells: list[Cell], names: tuple[str, ...]) -> tuple[str, list[str]]:
    """Return the first of the tags `names` that has 1 to `_MAX_GROUPS` values, with those values."""
    for name in names:
        values = {value for cell in cells for value in cell.tags.get(name, ()) if value is not None}
        if 0 < len(values) <= _MAX_GROUPS:
            return name, sorted(values)
    return "", []
