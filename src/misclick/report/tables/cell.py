"""The tables shown for one cell."""

from misclick.evaluation.tables import Row
from misclick.report.tables.model import (
    ReportTable,
    TableColumn,
    TableEntry,
    build_accuracy_entry,
    build_estimate_entry,
    build_number_entry,
    build_percent_entry,
    build_text_entry,
    format_percent,
)
from misclick.report.tables.models import build_second_model_table
from misclick.report.view import CellView
from misclick.scores.registry import COMBINED_METHODS

METRICS = {
    "auroc": TableColumn(
        "AUROC", "How often a miss scores above a hit. Guessing gives 0.5.", better="higher"
    ),
    "prr": TableColumn(
        "PRR", "The gain from deferring up to half of the clicks: 0 by chance, 1 at best.", better="higher"
    ),
    "aurc": TableColumn("AURC", "The mean miss rate along the risk–coverage curve.", better="lower"),
    "ause": TableColumn(
        "AUSE", "How far the score is from ordering the misses by their distance.", better="lower"
    ),
    "ece": TableColumn("ECE", "The mean gap between the predicted and the real miss rate.", better="lower"),
    "brier": TableColumn(
        "Brier", "The mean squared error of the predicted probability of a miss.", better="lower"
    ),
}
SCORE = TableColumn("Score", kind="code")
CALLS = TableColumn("Calls", "Model calls for each click, the click itself included.", better="lower")
_COVERAGE_COLUMN = TableColumn("Coverage", "How often the region held the target's centre.", better="higher")
_AREA_COLUMN = TableColumn("Area", "The mean fraction of the screen that the region takes.", better="lower")
_EXECUTED_COLUMN = TableColumn("Executed", "The fraction of items whose click is executed.", better="higher")
_SHOWN_ALPHA = 0.1


def build_cell_tables(view: CellView, score: str | None) -> dict[str, ReportTable]:
    """Return one cell's tables by name. `score` is the method whose AUROC is broken down by group."""
    tables = (
        _build_leaderboard_table(view),
        _build_breakdown_table(view, score),
        _build_published_table(view),
        _build_gate_risk_table(view),
        _build_gate_calls_table(view),
        build_second_model_table(view),
        _build_region_table(view),
        _build_region_breakdown_table(view),
    )
    return {table.name: table.drop_empty_columns() for table in tables}


def group_unavailable_methods(view: CellView) -> dict[str, list[str]]:
    """The methods that could not run, by reason."""
    by_reason: dict[str, list[str]] = {}
    for name, method in view.methods.items():
        if not method["available"]:
            by_reason.setdefault(method["reason"], []).append(name)
    return by_reason


def group_undefined_metrics(view: CellView) -> dict[str, list[str]]:
    """The leaderboard's empty metrics, by reason."""
    by_reason: dict[str, dict[str, None]] = {}
    for (name, metric), row in view.metrics.items():
        if row["reason"] and view.methods[name]["available"]:
            by_reason.setdefault(row["reason"], {})[METRICS[metric].title] = None
    return {reason: list(titles) for reason, titles in by_reason.items()}


def _build_leaderboard_table(view: CellView) -> ReportTable:
    available = (name for name, method in view.methods.items() if method["available"])
    names = list(dict.fromkeys([*view.aurocs, *available]))
    comparison_column = TableColumn(
        "Against the best", "Whether the data can tell it from the best single score.", "text"
    )
    auroc, *others = METRICS.values()
    return ReportTable(
        "leaderboard",
        "Leaderboard",
        [SCORE, auroc, comparison_column, TableColumn("Family", kind="text"), CALLS, *others],
        [_build_leaderboard_row(view, name) for name in names],
        "Means over the splits, with 95% intervals.",
        [view.methods[name]["family"] for name in names],
        "Family",
    )


def _build_leaderboard_row(view: CellView, name: str) -> list[TableEntry]:
    method, is_best = view.methods[name], name == view.row["best"]
    auroc, *others = (build_estimate_entry(view.metrics.get((name, metric))) for metric in METRICS)
    if (row := view.aurocs.get(name)) and row["low"] is not None:
        auroc = auroc._replace(span=(row["low"], row["high"]))
    missing = (
        f"{format_percent(method['missing_share'], 0)} of items unscored" if method["missing_share"] else ""
    )
    return [
        TableEntry(name, annotation=missing, tooltip=view.get_summary(name), is_bold=is_best),
        auroc._replace(is_bold=is_best),
        TableEntry("best single", is_bold=True)
        if is_best
        else _build_comparison_entry(view.comparisons.get(name)),
        TableEntry(
            method["family"], annotation="fitted" if method["fitted"] and name not in COMBINED_METHODS else ""
        ),
        build_number_entry(method["calls"], 0),
        *others,
    ]


def _build_comparison_entry(row: Row | None) -> TableEntry:
    if row is None or row["distinct"] is None:
        return build_text_entry(None)
    difference = build_estimate_entry(row, "difference")
    label = "cannot tell" if not row["distinct"] else "behind" if row["difference"] > 0 else "ahead"
    return TableEntry(
        label, tooltip=f"The best score's AUROC minus this one's: {difference.text} ({difference.annotation})"
    )


def _format_group_name(row: Row) -> str:
    return "target size" if row["by"] == "target_size" else row["by"]


def _build_group_entries(row: Row) -> list[TableEntry]:
    return [
        build_text_entry(_format_group_name(row)),
        build_text_entry(row["value"]),
        build_number_entry(row["items"], 0),
    ]


_GROUP_COLUMNS = [TableColumn("By", kind="text"), TableColumn("Group", kind="text"), TableColumn("Items")]


def _build_group_auroc_entry(row: Row) -> TableEntry:
    entry = build_estimate_entry(row | {"low": row["auroc_low"], "high": row["auroc_high"]}, "auroc")
    lacks_interval = entry.value is not None and not entry.annotation
    return entry._replace(annotation="too few for an interval") if lacks_interval else entry


def _build_breakdown_table(view: CellView, score: str | None) -> ReportTable:
    groups: dict[tuple[str, str], Row] = {}
    for row in view.get_rows("breakdowns"):
        if row["method"] == score:
            groups[row["by"], row["value"]] = row
        else:
            groups.setdefault((row["by"], row["value"]), row | {"auroc": None})
    return ReportTable(
        "breakdown",
        "By target size and tag",
        [
            *_GROUP_COLUMNS,
            TableColumn("Accuracy", better="higher"),
            TableColumn(f"AUROC of {score}", better="higher"),
        ],
        [
            [
                *_build_group_entries(row),
                build_accuracy_entry(row),
                _build_group_auroc_entry(row),
            ]
            for row in groups.values()
        ],
        "A target's size is the root of its area. With 95% intervals.",
        [_format_group_name(row) for row in groups.values()],
        "By",
    )


def _build_published_table(view: CellView) -> ReportTable:
    rows = sorted(view.get_rows("published"), key=lambda row: (row["mean"] is None, -row["published"]))
    auroc_columns = [
        TableColumn("Published AUROC", better="higher"),
        TableColumn("AUROC here", better="higher"),
    ]
    return ReportTable(
        "published",
        "Beside the published figures",
        [SCORE, TableColumn("Published as", kind="text"), *auroc_columns],
        [
            [
                build_text_entry(r["method"]),
                build_text_entry(r["cell"]),
                build_number_entry(r["published"]),
                build_estimate_entry(r),
            ]
            for r in rows
        ],
        "From the table that you supplied. Its items and splits may differ, so a gap need not be a fault."
        + ("" if rows and rows[0]["mean"] is not None else " None of its scores was measured here."),
    )


def _build_gate_risk_table(view: CellView) -> ReportTable:
    columns = [
        TableColumn("Risk", "The highest miss rate that the gate may allow among executed clicks."),
        _EXECUTED_COLUMN,
        TableColumn("Of those, missed", better="lower"),
        TableColumn("Splits that certified", "A gate that cannot certify its risk executes nothing."),
        CALLS,
    ]
    rows = [
        [
            build_percent_entry(r["risk"], 0),
            build_percent_entry(r["share"]),
            build_percent_entry(r["miss_rate"]),
            build_percent_entry(r["certified"], 0),
            build_number_entry(r["calls"], 1),
        ]
        for r in view.get_rows("gate_risk")
    ]
    description = "Means over the splits. One that certifies nothing counts as executing nothing."
    for row in view.get_rows("gate_fit")[:1]:
        description += f" With no gate, {format_percent(row['ungated_miss_rate'])} of the clicks miss."
    return ReportTable("gate_risk", "What runs at each risk", columns, rows, description)


def get_policy_name(row: Row) -> str:
    return "cascade" if row["policy"] == "cascade" else row["sources"]


def _build_gate_calls_table(view: CellView) -> ReportTable:
    rows = view.get_rows("gate_calls")
    if len({row["sources"] for row in rows}) < 2:
        rows = []
    return ReportTable(
        "gate_calls",
        "Effect of more calls",
        [
            TableColumn("Risk"),
            TableColumn("Calls made", kind="text"),
            CALLS,
            METRICS["auroc"],
            _EXECUTED_COLUMN,
        ],
        [
            [
                build_percent_entry(r["risk"], 0),
                build_text_entry(get_policy_name(r)),
                build_number_entry(r["calls"], 1),
                build_number_entry(r["auroc"]),
                build_percent_entry(r["share"]),
            ]
            for r in rows
        ],
        "The cascade stops calling once a decision is clear. The others always make the calls named.",
        [format_percent(row["risk"], 0) for row in rows],
        "Risk",
    )


def _build_region_table(view: CellView) -> ReportTable:
    measured_rows = [row for row in view.get_rows("regions") if row["coverage"] is not None]
    rows = [
        [
            build_text_entry(r["region"]),
            build_percent_entry(1 - r["alpha"], 0),
            build_percent_entry(r["coverage"]),
            build_percent_entry(r["area"]),
            build_number_entry(r["radius"], 0),
        ]
        for r in sorted(measured_rows, key=lambda row: -row["alpha"])
    ]
    columns = [
        TableColumn("Region", kind="code"),
        TableColumn("Nominal"),
        _COVERAGE_COLUMN,
        _AREA_COLUMN,
        TableColumn("Radius, px", better="lower"),
    ]
    return ReportTable("regions", "Coverage and area", columns, rows)


def _build_region_breakdown_table(view: CellView) -> ReportTable:
    groups: dict[tuple[str, str], dict[str, Row]] = {}
    for row in view.tables["region_breakdowns"].filter(alpha=_SHOWN_ALPHA).to_dicts():
        groups.setdefault((row["by"], row["value"]), {})[row["region"]] = row
    regions = list(dict.fromkeys(region for group in groups.values() for region in group))
    first_rows = [next(iter(group.values())) for group in groups.values()]
    return ReportTable(
        "region_breakdown",
        "Coverage by target size and tag",
        [*_GROUP_COLUMNS, *(_COVERAGE_COLUMN._replace(title=region) for region in regions)],
        [
            [*_build_group_entries(first), *(_build_coverage_entry(group.get(region)) for region in regions)]
            for first, group in zip(first_rows, groups.values(), strict=True)
        ],
        f"Of the {format_percent(1 - _SHOWN_ALPHA, 0)} regions. Coverage is marginal, not per group.",
        [_format_group_name(row) for row in first_rows],
        "By",
    )


def _build_coverage_entry(row: Row | None) -> TableEntry:
    if row is None:
        return build_text_entry(None)
    return build_percent_entry(row["coverage"])._replace(
        annotation="" if row["area"] is None else f"area {format_percent(row['area'])}"
    )
