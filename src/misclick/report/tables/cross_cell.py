"""The tables that compare cells."""

from collections.abc import Callable

from misclick.evaluation.tables import Evaluation, Row
from misclick.report.answers import Recommendation
from misclick.report.tables.cell import CALLS, METRICS, SCORE
from misclick.report.tables.model import (
    ColourScale,
    ReportTable,
    TableColumn,
    TableEntry,
    build_accuracy_entry,
    build_estimate_entry,
    build_number_entry,
    build_text_entry,
)
from misclick.report.tables.models import build_model_comparison_table
from misclick.report.view import CellView

MAX_MATRIX_CELLS = 60
"""A matrix of more cells than this is left to its CSV file."""
_CELL_COLUMN = TableColumn("Cell", kind="text")
_AUROC_SCALE = ColourScale(0.5, 1, "AUROC")
_PAIR_LABELS = {
    "all": "all pairs",
    "same_model": "same model",
    "same_dataset": "same dataset",
    "open": "both open-weight",
    "api": "both API-only",
    "open_vs_api": "open-weight against API-only",
}


def build_overview_table(recommendations: list[Recommendation]) -> ReportTable:
    columns = [
        _CELL_COLUMN,
        TableColumn("Items"),
        TableColumn("Accuracy", better="higher"),
        SCORE._replace(title="Best single score"),
    ]
    columns += [METRICS["auroc"], CALLS, METRICS["auroc"]._replace(title="AUROC of fused")]
    rows = [
        [
            build_text_entry(recommendation.view.name),
            build_number_entry(recommendation.view.row["items"], 0),
            build_accuracy_entry(recommendation.view.row),
            build_text_entry(recommendation.view.row["best"]),
            build_estimate_entry(recommendation.view.aurocs.get(recommendation.view.row["best"])),
            build_number_entry(recommendation.best.calls if recommendation.best else None, 0),
            build_estimate_entry(recommendation.view.aurocs.get("fused")),
        ]
        for recommendation in recommendations
    ]
    description = "Means over the splits, with 95% intervals."
    return ReportTable("overview", "Every cell", columns, rows, description).drop_empty_columns()


def build_cross_cell_tables(evaluation: Evaluation, views: list[CellView]) -> dict[str, ReportTable]:
    if len(views) < 2:
        return {}
    names = [view.name for view in views]
    tables = (
        build_model_comparison_table(evaluation),
        _build_auroc_heat_map(views),
        _build_family_table(evaluation.families.to_dicts()),
        _build_transfer_table(evaluation.transfer.to_dicts(), names),
        _build_transfer_summary_table(evaluation.transfer_summary.to_dicts()),
        _build_regret_table(evaluation.regret.to_dicts(), names),
        _build_panel_table(evaluation.panel.to_dicts()),
        _build_fit_transfer_table(evaluation.carried.to_dicts()),
    )
    return {table.name: table for table in tables}


def _build_auroc_heat_map(views: list[CellView]) -> ReportTable:
    measured = [view for view in views if view.aurocs]
    families = {
        name: view.methods[name]["family"]
        for view in measured
        for name in view.methods
        if name in view.aurocs
    }
    order = list(dict.fromkeys(families.values()))
    names = sorted(families, key=lambda name: (families[name] == "combined", order.index(families[name])))

    def build_entry(view: CellView, name: str) -> TableEntry:
        value = view.aurocs[name]["mean"] if name in view.aurocs else None
        return build_number_entry(value, 2)._replace(is_bold=name == view.row["best"])

    return ReportTable(
        "heat_map",
        "AUROC of each score in each cell",
        [SCORE, *(TableColumn(view.name, better="higher") for view in measured)],
        [[build_text_entry(name), *(build_entry(view, name) for view in measured)] for name in names],
        "Each cell's best single score is marked.",
        [families[name] for name in names],
        "Family",
        _AUROC_SCALE,
    )


def _build_family_table(means: list[Row]) -> ReportTable:
    values = {(row["cell"], row["family"]): row["auroc"] for row in means}
    cells, families = (list(dict.fromkeys(row[key] for row in means)) for key in ("cell", "family"))
    return ReportTable(
        "families",
        "Mean AUROC of each family",
        [_CELL_COLUMN, *(TableColumn(family, better="higher") for family in families)],
        [
            [
                build_text_entry(cell),
                *(build_number_entry(values.get((cell, family)), 2) for family in families),
            ]
            for cell in cells
        ],
        scale=_AUROC_SCALE,
    )


def _build_matrix(
    names: list[str],
    values: dict[tuple[str, str], float | None],
    get_annotation: Callable[[str], str] = lambda name: "",
) -> tuple[list[TableColumn], list[list[TableEntry]]]:
    """Return columns and rows for the cells that have a value. Columns are titled by row number to stay narrow."""
    cells_with_values = {name for pair, value in values.items() if value is not None for name in pair}
    included_cells = [
        name for name in names if name in cells_with_values and len(cells_with_values) <= MAX_MATRIX_CELLS
    ]
    columns = [
        _CELL_COLUMN,
        *(TableColumn(str(number), name) for number, name in enumerate(included_cells, 1)),
    ]
    return columns, [
        [
            TableEntry(f"{number}. {name}", number, get_annotation(name)),
            *(build_number_entry(values.get((name, other)), 2) for other in included_cells),
        ]
        for number, name in enumerate(included_cells, 1)
    ]


def _build_transfer_table(pairs: list[Row], names: list[str]) -> ReportTable:
    rhos = {(row["cell_a"], row["cell_b"]): row["rho"] for row in pairs}
    return ReportTable(
        "transfer",
        "Do two cells rank the scores alike?",
        *_build_matrix(names, rhos | {(second, first): rho for (first, second), rho in rhos.items()}),
        "Spearman's ρ over the scores that both have: 1 is the same order, and 0 no relation.",
        scale=ColourScale(0, 1, "Spearman's ρ"),
    )


def _build_transfer_summary_table(summaries: list[Row]) -> ReportTable:
    return ReportTable(
        "transfer_summary",
        "Rank agreement by kind of pair",
        [
            TableColumn("Pairs of cells", kind="text"),
            TableColumn("Pairs"),
            TableColumn("Mean ρ", better="higher"),
        ],
        [
            [
                build_text_entry(_PAIR_LABELS.get(r["pairs_of"], r["pairs_of"])),
                build_number_entry(r["pairs"], 0),
                build_estimate_entry(r),
            ]
            for r in summaries
        ],
        "With 95% intervals, where there are three pairs or more.",
    )


def _build_regret_table(pairs: list[Row], names: list[str]) -> ReportTable:
    winners = {row["cell_a"]: row["method"] for row in pairs}
    return ReportTable(
        "regret",
        "Regret of using another cell's best score",
        *_build_matrix(
            names, {(row["cell_a"], row["cell_b"]): row["regret"] for row in pairs}, winners.__getitem__
        ),
        "Regret: the AUROC lost in the column's cell by using the best score of the row's cell.",
        # A loss takes the second hue.
        scale=ColourScale(0, -0.25, "AUROC lost"),
    )


def _build_panel_table(steps: list[Row]) -> ReportTable:
    return ReportTable(
        "panel",
        "Scores to try first on a new model",
        [TableColumn("Order"), SCORE, TableColumn("Regret so far", better="lower"), TableColumn("Cells")],
        [
            [
                build_number_entry(row["size"], 0),
                build_text_entry(row["method"]),
                build_number_entry(row["regret"]),
                build_number_entry(row["cells"], 0),
            ]
            for row in steps
            # A choice that no held-out cell could test is no recommendation.
            if any(step["cells"] for step in steps)
        ],
        "The mean AUROC lost by trying only the scores down to this row, in a cell left out of their choice. "
        "A cell that measured none of them is left out of the mean, as is a score that most cells lack.",
    )


def _build_fit_transfer_table(fits: list[Row]) -> ReportTable:
    cell_columns = [TableColumn(title, kind="text") for title in ("Fitted on", "Used on")]
    kinds = [row["carried"].replace("_", " ") for row in fits]
    return ReportTable(
        "carried",
        "Fits transferred to another dataset",
        [
            *cell_columns,
            SCORE._replace(title="Of"),
            TableColumn("Metric", kind="text"),
            TableColumn("Transferred"),
            TableColumn("Fitted there"),
        ],
        [
            [
                *(build_text_entry(row[key]) for key in ("cell_a", "cell_b", "method")),
                build_text_entry(METRICS[row["metric"]].title if row["metric"] in METRICS else row["metric"]),
                build_number_entry(row["value"]),
                build_number_entry(row["own"]),
            ]
            for row in fits
        ],
        "Between two cells of the same model.",
        kinds,
        "Kind of fit",
    )
