"""`misclick score` and `misclick methods`."""

from pathlib import Path
from typing import Annotated

import typer

import misclick
from misclick.cli.output import (
    JsonOption,
    MethodNames,
    Plugins,
    ReviewerPaths,
    load_plugins,
    parse_name_list,
    print_result,
)
from misclick.cli.summary import align_columns
from misclick.errors import InputError

RecordPaths = Annotated[
    list[Path], typer.Argument(metavar="PATH...", help="Record files, runs, or directories of either.")
]
FieldNames = Annotated[
    list[str] | None,
    typer.Option("--fields", metavar="ROLE=NAME", help="Map a field of another tool's results. Repeatable."),
]
AgreePx = Annotated[float, typer.Option(help="Two clicks agree within this many pixels.")]
CoordinatesOnly = Annotated[
    bool, typer.Option("--coordinates-only", help="Score only the tokens of each answer's coordinates.")
]


def parse_field_options(values: list[str] | None) -> dict[str, str]:
    """Return the `ROLE=NAME` options as a mapping."""
    for value in values or ():
        if "=" not in value:
            raise InputError(f"expected ROLE=NAME, such as click=pred, got {value!r}", field="fields")
    return dict(value.split("=", 1) for value in values or ())


def score(
    paths: RecordPaths,
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The table to write.")],
    methods: MethodNames = None,
    agree_px: AgreePx = 50.0,
    coordinates_only: CoordinatesOnly = False,
    fields: FieldNames = None,
    reviewers: ReviewerPaths = None,
    plugins: Plugins = None,
    as_json: JsonOption = False,
) -> None:
    """Score each item with the methods that need no fitting."""
    load_plugins(plugins)
    table = misclick.score(
        paths,
        out,
        methods=parse_name_list(methods),
        agree_px=agree_px,
        coordinates_only=coordinates_only,
        fields=parse_field_options(fields),
        reviewers=reviewers,
    )
    method_names = [name for name in table.columns if name not in ("id", "model", "dataset")]
    method_list = ", ".join(method_names) or "none; `misclick methods` says why"
    text = f"Wrote {out}. Items: {len(table)}. Methods: {method_list}."
    print_result(text, {"out": out, "items": len(table), "methods": method_names}, as_json)


def methods(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="[PATH...]", help="Also say what these records can serve.")
    ] = None,
    fields: FieldNames = None,
    plugins: Plugins = None,
    as_json: JsonOption = False,
) -> None:
    """List the methods, with what each needs and costs."""
    load_plugins(plugins)
    rows = misclick.methods(paths or None, fields=parse_field_options(fields)).to_dicts()
    lines = []
    for cell in dict.fromkeys((row.get("model"), row.get("dataset")) for row in rows):
        table = [("Method", "Family", "Calls", "Needs", "/".join(map(str, cell)) if paths else "Score")]
        for row in rows:
            if (row.get("model"), row.get("dataset")) == cell:
                state = f"unavailable: {row['reason']}" if row.get("reason") else "available"
                needs = ", ".join(filter(None, (row["needs"], "labels" if row["fitted"] else "")))
                table.append(
                    (row["method"], row["family"], row["calls"], needs, state if paths else row["summary"])
                )
        lines += [*align_columns(table), ""]
    print_result("\n".join([*lines, "Calls are per item, with the greedy one."]), rows, as_json)
