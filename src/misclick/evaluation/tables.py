"""The result tables of an evaluation, and their schemas."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from typing import Any

import polars as pl

from misclick.records.cell import Cell
from misclick.utils.arrays import Floats

Row = dict[str, Any]
Tables = dict[str, pl.DataFrame]

UNFITTED_SCORES = "unfitted_scores"
"""The table of a cell that cross-cell steps read instead of scoring the cell again. It is not an output."""

_CELL_COLUMNS = "model:s dataset:s"
_COLUMNS = {
    # `best` is the single method with the highest mean AUROC; `selected` shows what choosing one really gives.
    "cells": f"{_CELL_COLUMNS} items:i accuracy no_click:i labelled:i evaluated:i screens:i failed:i "
    "label_conflicts:i best:s interface:s note:s accuracy_low accuracy_high",
    "metrics": f"{_CELL_COLUMNS} method:s metric:s mean low high splits:i reason:s",
    "methods": f"{_CELL_COLUMNS} method:s family:s fitted:b calls:i available:b reason:s missing_share auroc_complete",
    # `difference` is the best method's AUROC minus this one's; `distinct` says that its interval excludes 0.
    "comparisons": f"{_CELL_COLUMNS} best:s method:s difference low high distinct:b",
    # `accuracy` is over the group's labelled `items`; `auroc` is over the `evaluated` ones, which have a click.
    "breakdowns": f"{_CELL_COLUMNS} by:s value:s items:i accuracy method:s auroc evaluated:i "
    "accuracy_low accuracy_high auroc_low auroc_high",
    # `difference` is the AUROC of `method_a` minus that of `method_b`. Each interval holds on its own.
    "method_comparisons": f"{_CELL_COLUMNS} method_a:s method_b:s difference low high",
    # Each click's mean P(miss) under each fitted method, over the splits that tested it.
    "fitted_scores": f"{_CELL_COLUMNS} id:s method:s p_miss",
    # `curve` is risk_coverage, sparsification or reliability. The first two also have the method `oracle`.
    "curves": f"{_CELL_COLUMNS} method:s curve:s x y",
    "regions": f"{_CELL_COLUMNS} region:s alpha coverage radius area splits:i reason:s",
    "region_breakdowns": f"{_CELL_COLUMNS} region:s alpha by:s value:s items:i coverage area",
    # Each click's mean, over the splits that tested it, of the best method's P(miss) and of the 90% radii.
    "clicks": f"{_CELL_COLUMNS} id:s miss:b p_miss disk_fixed disk_normalized disk_cqr",
    # The rectangles that make up the 90% `level_set` of the most confident misses and of some other items.
    "level_sets": f"{_CELL_COLUMNS} id:s x1 y1 x2 y2",
    # A gate fitted on half of the screenshots, on the other half. `certified` is a share of the splits.
    "gate_risk": f"{_CELL_COLUMNS} risk confidence share miss_rate certified calls splits:i",
    # `policy` is cascade, or fixed for a gate that always makes the calls of `sources`.
    "gate_calls": f"{_CELL_COLUMNS} policy:s sources:s calls auroc share risk splits:i",
    # What `fit_gate` gives on the whole cell, for one risk at a time. `unaided`: the risk is met with no gate.
    "gate_fit": f"{_CELL_COLUMNS} risk confidence share ungated_miss_rate unaided:b methods:s",
    # As `gate_risk`, on the items shared with `reviewer`. `calls` includes `reviewer_calls`.
    "second_models": f"{_CELL_COLUMNS} reviewer:s items:i ungated_miss_rate risk share miss_rate certified calls "
    "reviewer_calls cost model_alone_share model_alone_calls model_alone_cost reviewer_alone_share "
    "reviewer_alone_calls reviewer_alone_cost splits:i",
    # `metric` is accuracy, or the method whose AUROC is compared. `difference` is `model_a` minus `model_b`.
    "model_comparisons": "dataset:s model_a:s model_b:s metric:s difference low high items:i only_a_hits:i "
    "only_b_hits:i",
    "calibration_size": f"{_CELL_COLUMNS} method:s calibration_items auroc",
    "findings": f"{_CELL_COLUMNS} finding:s message:s",
    # Only where a published table was given. `cell` is its column; `mean`, `low` and `high` are our AUROC.
    "published": f"{_CELL_COLUMNS} cell:s method:s published mean low high",
    "transfer": "cell_a:s cell_b:s methods:i rho",
    "transfer_summary": "pairs_of:s pairs:i mean low high",
    "families": "cell:s family:s methods:i auroc",
    "family_change": "model_a:s model_b:s family:s datasets:i change",
    "winners": "cell:s winner:s auroc ause_winner:s agree:b",
    "regret": "cell_a:s cell_b:s method:s regret",
    # The first `size` rows are the panel of that size; `regret` is its mean over the `cells` that measured it.
    "panel": "size:i method:s regret cells:i",
    "carried": "cell_a:s cell_b:s carried:s method:s metric:s own value",
}
_DTYPES = {"s": pl.String, "i": pl.Int64, "b": pl.Boolean, "": pl.Float64}
SCHEMAS = {
    table: {name: _DTYPES[kind] for name, _, kind in (column.partition(":") for column in columns.split())}
    for table, columns in _COLUMNS.items()
}
_DISPLAY_OPTIONS: dict[str, Any] = {
    "tbl_rows": -1,
    "float_precision": 3,
    "fmt_str_lengths": 80,
    "tbl_hide_dataframe_shape": True,
    "tbl_hide_column_data_types": True,
}


def encode_unfitted_scores(scores: Mapping[str, Floats]) -> pl.DataFrame:
    """Return the `UNFITTED_SCORES` table, with a row per method."""
    values = [pl.Series(values, dtype=pl.Float64) for values in scores.values()]
    return pl.DataFrame(
        [list(scores), values], {"method": pl.String, "scores": pl.List(pl.Float64)}, orient="col"
    )


def decode_unfitted_scores(tables: Tables) -> dict[str, Floats]:
    """Return the `unfitted_scores` of the `PreparedCell` that `tables` were computed from."""
    table = tables[UNFITTED_SCORES]
    return {
        name: values.to_numpy(writable=True)
        for name, values in zip(table["method"], table["scores"], strict=True)
    }


def build_table(table: str, rows: Iterable[Row]) -> pl.DataFrame:
    """Build the named table from `rows`, with NaN converted to null."""
    return pl.DataFrame(list(rows), schema=SCHEMAS[table]).fill_nan(None)


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Every table as a Polars data frame, also by attribute: `evaluation.metrics`. `str` gives a summary."""

    tables: Mapping[str, pl.DataFrame]
    records: list[Cell] = field(default_factory=list)
    """The cells that were evaluated. In the transfer tables each goes by its `name`."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """`versions`, `settings` and `inputs` (file to SHA-256): what reproduces it."""
    screenshots: int = 0
    """How many screenshots are embedded in the report that was written with it."""

    @cached_property
    def outlines(self) -> dict[tuple[str, str], dict[str, list[list[float]]]]:
        """The `level_sets` table by cell and by item."""
        outlines: dict[tuple[str, str], dict[str, list[list[float]]]] = {}
        for model, dataset, id, *box in self.tables["level_sets"].iter_rows():
            outlines.setdefault((model, dataset), {}).setdefault(id, []).append(box)
        return outlines

    def __getattr__(self, name: str) -> pl.DataFrame:
        if name not in SCHEMAS or name not in self.tables:
            raise AttributeError(name)
        return self.tables[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tables]

    def leaderboard(self) -> pl.DataFrame:
        """Summarise the `metrics` table.

        Returns:
           A row per cell and measured method, highest AUROC first, with a column per metric.
        """
        keys = ["model", "dataset", "method"]
        table = self.methods.select(*keys, "family", "calls")
        for metric in self.metrics["metric"].unique(maintain_order=True):
            bounds = {f"auroc_{end}": end for end in ("low", "high") if metric == "auroc"}
            means = self.metrics.filter(metric=metric).select(*keys, **{metric: "mean"}, **bounds)
            table = table.join(means, keys, maintain_order="left")
        if self.metrics.is_empty():
            return table.clear()
        # Polars prints only the first and last four columns of a wide frame.
        table = table.select(*keys, "auroc", pl.exclude(*keys, "auroc"))
        return table.sort(*keys[:2], -pl.col("auroc"), nulls_last=True, maintain_order=True)

    def _build_summary(self) -> tuple[list[pl.DataFrame], list[str]]:
        """Return each cell's best single method, a lone cell's leaderboard, and the notes that qualify them."""
        if "cells" not in self.tables:
            return [self.winners], []
        keys = ["model", "dataset", "best"]
        aurocs = self.metrics.filter(metric="auroc").rename({"method": "best", "mean": "auroc"})
        joined = self.cells.join(aurocs, keys, "left", maintain_order="left")
        frames = [joined.select("model", "dataset", "items", "accuracy", "best", "auroc", "low", "high")]
        if len(self.cells) == 1 and len(aurocs):
            leaderboard = self.leaderboard().rename({"auroc_low": "low", "auroc_high": "high"})
            frames.append(leaderboard.select("method", "auroc", "low", "high", "calls"))
        notes = self.cells.select("model", "dataset", "note").drop_nulls().rows()
        notes += self.findings.select("model", "dataset", "message").rows()
        return frames, ["{}/{}: {}".format(*note) for note in notes]

    def _repr_html_(self) -> str:
        frames, notes = self._build_summary()
        lines = [*notes, f"Tables: {', '.join(self.tables)}."]
        with pl.Config(**_DISPLAY_OPTIONS):
            tables = "".join(frame._repr_html_() for frame in frames)
        return tables + "".join(f"<p>{escape(line)}</p>" for line in lines)

    def __str__(self) -> str:
        frames, notes = self._build_summary()
        with pl.Config(tbl_formatting="ASCII_MARKDOWN", tbl_width_chars=-1, **_DISPLAY_OPTIONS):
            return "\n\n".join([*map(str, frames), *notes])

    def __repr__(self) -> str:
        return f"<Evaluation with the tables {', '.join(self.tables)}>"
