"""The few lines that `evaluate`, `demo` and `transfer` print."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from misclick.cli.output import print_result

if TYPE_CHECKING:
    from misclick.evaluation.tables import Evaluation

_JSON_TABLES = (
    "cells",
    "metrics",
    "regions",
    "findings",
    "transfer",
    "transfer_summary",
    "winners",
    "panel",
    "gate_fit",
    "second_models",
    "model_comparisons",
)


def print_evaluation(evaluation: "Evaluation", out: Path, as_json: bool, **extra_fields: Any) -> None:
    tables = evaluation.tables
    lines = (
        [
            *_format_cell_table(evaluation),
            *_format_gate_table(evaluation),
            *_format_second_model_table(evaluation),
            *_format_warnings(evaluation),
        ]
        if "cells" in tables
        else []
    )
    output_message = (
        f"Wrote {out / 'report.html'} and the tables beside it." if lines else f"Wrote the tables to {out}."
    )
    data = {name: tables[name].to_dicts() for name in _JSON_TABLES if name in tables}
    text = "\n".join(
        [*lines, *_format_transfer_table(evaluation), output_message, *_format_notices(evaluation)]
    )
    print_result(text, {"out": out, "screenshots": evaluation.screenshots, **data, **extra_fields}, as_json)


def _format_notices(evaluation: "Evaluation") -> Iterator[str]:
    if "published" in evaluation.tables and evaluation.published.is_empty():
        yield "No published column is one of these cells. Give their models and datasets in --published-cells."
    if count := evaluation.screenshots:
        yield (
            f"The report holds {count} screenshot{'s' * (count > 1)}. "
            "To leave them out, use `misclick evaluate --no-screenshots`."
        )


def align_columns(rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    """Return the lines of a plain-text table, never wrapped, with None shown as a dash."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text("-" if value is None else " ".join(str(value).split())) for value in row))
    lines = Console(width=sys.maxsize).render_lines(table, pad=False)
    return ("".join(segment.text for segment in line).rstrip() for line in lines)


def _format_estimate(row: dict[str, Any]) -> str:
    bounds = "" if row["low"] is None else f" ({row['low']:.3f} to {row['high']:.3f})"
    return f"{row['mean']:.3f}{bounds}"


def _format_cell_table(evaluation: "Evaluation") -> Iterator[str]:
    rows: list[Sequence[Any]] = [
        ("Cell", "Items", "Accuracy", "Best single score", "AUROC (95% interval)", "fused")
    ]
    for cell in evaluation.cells.to_dicts():
        metrics = evaluation.metrics.filter(model=cell["model"], dataset=cell["dataset"], metric="auroc")
        aurocs = {row["method"]: row for row in metrics.to_dicts()}
        reason = next((row["reason"] for row in aurocs.values() if row["reason"]), "no method is available")
        best = _format_estimate(aurocs[cell["best"]]) if cell["best"] else None
        fused = aurocs.get("fused", {}).get("mean")
        accuracy = None if cell["accuracy"] is None else f"{cell['accuracy']:.1%}"
        name = f"{cell['model']}/{cell['dataset']}"
        reason = reason if cell["evaluated"] else "no labelled item has a click"
        rows.append(
            (
                name,
                cell["items"],
                accuracy,
                cell["best"],
                best or (None if fused else reason),
                fused and f"{fused:.3f}",
            )
        )
    yield from align_columns(rows)
    yield ""


def _format_gate_table(evaluation: "Evaluation") -> Iterator[str]:
    from misclick.evaluation.gate_tables import LEADING_RISKS
    from misclick.report.tables.model import format_percent

    rows = []
    for (model, dataset), fit in evaluation.gate_fit.partition_by("model", "dataset", as_dict=True).items():
        shares = dict(fit.select("risk", "share").rows())
        unaided_risks = fit.filter("unaided")["risk"].to_list()
        remarks = []
        if (lowest_risk := min(filter(shares.get, shares), default=0)) > max(LEADING_RISKS):
            remarks.append(f"{format_percent(shares[lowest_risk], 0)} at risk {lowest_risk:.0%}")
        if unaided_risks:
            remarks.append(f"meets risk {min(unaided_risks):.0%} unaided")
        rows.append(
            (
                f"{model}/{dataset}",
                f"{fit['ungated_miss_rate'][0]:.1%}",
                *(format_percent(shares[risk], 0) if shares[risk] else "none" for risk in LEADING_RISKS),
                "; ".join(remarks),
            )
        )
    if rows:
        titles = (f"Executed at risk {risk:.0%}" for risk in LEADING_RISKS)
        yield from [*align_columns([("Gate for", "Missed with no gate", *titles, ""), *rows]), ""]


def _format_second_model_table(evaluation: "Evaluation") -> Iterator[str]:
    from misclick.evaluation.gate_tables import LEADING_RISKS

    pairs = evaluation.second_models.filter(risk=LEADING_RISKS[0])
    best_pairs = pairs.sort("share", descending=True, maintain_order=True).unique(
        ["model", "dataset"], keep="first", maintain_order=True
    )
    rows = [
        (
            f"{row['model']}/{row['dataset']}",
            row["reviewer"],
            *(
                None if row[key] is None else f"{row[key]:.0%}"
                for key in ("share", "model_alone_share", "reviewer_alone_share")
            ),
            row["calls"] and f"{row['calls']:.1f}",
        )
        for row in best_pairs.to_dicts()
        if row["share"]
    ]
    if rows:
        yield f"Executed at risk {LEADING_RISKS[0]:.0%} with a second model, by a gate on half of the labels:"
        header = ("Cell", "Best second model", "Both", "First alone", "Second alone", "Calls")
        yield from [*align_columns([header, *rows]), ""]


def _format_warnings(evaluation: "Evaluation") -> Iterator[str]:
    warnings = [f"{r['model']}/{r['dataset']}: {r['message']}" for r in evaluation.findings.to_dicts()]
    for cell in evaluation.cells.to_dicts():
        counts_by_label = {
            "failed calls (left out)": cell["failed"],
            "items without a label (left out)": cell["items"] - cell["labelled"] - cell["failed"],
            "answers without a click (in the accuracy only)": cell["no_click"],
            "labels that their target overrules": cell["label_conflicts"],
        }
        if counts := [f"{label}: {count}" for label, count in counts_by_label.items() if count]:
            warnings.append(f"{cell['model']}/{cell['dataset']}: {'; '.join(counts)}.")
    yield from [*warnings, ""] if warnings else ()


def _format_transfer_table(evaluation: "Evaluation") -> Iterator[str]:
    if summaries := evaluation.transfer_summary.to_dicts():
        rows = [(row["pairs_of"], row["pairs"], _format_estimate(row)) for row in summaries]
        yield from align_columns(
            [("Pairs of cells", "Pairs", "Rank agreement of methods, mean ρ (95% interval)"), *rows]
        )
        yield ""
