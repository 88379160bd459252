"""`misclick evaluate` and `misclick transfer`."""

import gc
from pathlib import Path
from typing import Annotated

import typer

import misclick
from misclick.cli.output import JsonOption, MethodNames, Plugins, ReviewerPaths, load_plugins, parse_name_list
from misclick.cli.score import AgreePx, CoordinatesOnly, FieldNames, RecordPaths, parse_field_options
from misclick.cli.summary import print_evaluation
from misclick.errors import InputError

Out = Annotated[Path, typer.Option(metavar="DIR", help="The directory for the results.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same results.")]


def evaluate(
    paths: RecordPaths,
    out: Out,
    methods: MethodNames = None,
    splits: Annotated[int, typer.Option(help="How many splits into calibration and test.")] = 50,
    calibration: Annotated[float, typer.Option(help="The fraction of screenshots to calibrate on.")] = 0.2,
    seed: Seed = 0,
    draws: Annotated[int, typer.Option(help="Bootstrap draws behind each interval.")] = 500,
    disk_score: Annotated[
        str | None,
        typer.Option(metavar="METHOD", help="The score that sizes disks. [default: the best]"),
    ] = None,
    agree_px: AgreePx = 50.0,
    coordinates_only: CoordinatesOnly = False,
    fields: FieldNames = None,
    reviewers: ReviewerPaths = None,
    price: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL=PRICE", help="The price of one call, to cost second models. Repeatable."),
    ] = None,
    plugins: Plugins = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Spread cells over a Ray cluster; `local` starts one."),
    ] = None,
    screenshots: Annotated[bool, typer.Option(help="Embed some of the screenshots in the report.")] = True,
    published: Annotated[
        list[Path] | None,
        typer.Option(metavar="TABLE", help="Published AUROCs to show beside ours, as for `transfer`."),
    ] = None,
    published_cells: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model and dataset of each published column.")
    ] = None,
    export: Annotated[
        str | None, typer.Option(metavar="A,B", help="Also write tables (tex, md) and figures (pdf, svg).")
    ] = None,
    name: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH=MODEL/DATASET", help="Name the cell of one input file. Repeatable."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure which uncertainty score to trust, and write a report."""
    # The records' objects live until the command ends, and each full collection would traverse all of them.
    gc.set_threshold(*gc.get_threshold()[:2], 1_000)
    load_plugins(plugins)
    evaluation = misclick.evaluate(
        paths,
        out,
        methods=parse_name_list(methods),
        splits=splits,
        calibration=calibration,
        seed=seed,
        draws=draws,
        disk_score=disk_score,
        agree_px=agree_px,
        coordinates_only=coordinates_only,
        fields=parse_field_options(fields),
        ray=ray,
        reviewers=reviewers,
        prices=dict(map(_parse_price_option, price or ())),
        screenshots=screenshots,
        published=published,
        published_cells=published_cells,
        export=parse_name_list(export) or (),
        names=dict(map(_parse_name_option, name or ())),
    )
    print_evaluation(evaluation, out, as_json)


def _parse_name_option(value: str) -> tuple[str, str]:
    path, _, cell_name = value.rpartition("=")
    if not path:
        raise InputError(f"expected PATH=MODEL/DATASET, got {value!r}", field="--name")
    return path, cell_name


def _parse_price_option(value: str) -> tuple[str, float]:
    model, _, price = value.rpartition("=")
    try:
        return model, float(price)
    except ValueError:
        raise InputError(f"expected MODEL=PRICE, got {value!r}", field="--price") from None


def transfer(
    tables: Annotated[
        list[Path],
        typer.Argument(metavar="TABLE...", help="AUROCs by method and cell, wide or long."),
    ],
    out: Out,
    cells: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of cell, model, dataset and interface.")
    ] = None,
    seed: Seed = 0,
    as_json: JsonOption = False,
) -> None:
    """Measure how rankings of methods transfer between cells."""
    print_evaluation(misclick.transfer(tables, out, cells=cells, seed=seed), out, as_json)
