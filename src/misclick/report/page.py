"""`report.html`: one file that opens offline."""

import base64
import hashlib
import json
import os
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import msgspec
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup

from misclick.evaluation.tables import Evaluation
from misclick.report import gallery, screenshots
from misclick.report.answers import Recommendation, build_recommendation, get_shared_note
from misclick.report.charts import Chart, build_cell_charts, get_default_scores
from misclick.report.commands import build_commands
from misclick.report.tables.cell import (
    METRICS,
    build_cell_tables,
    group_unavailable_methods,
    group_undefined_metrics,
)
from misclick.report.tables.cross_cell import MAX_MATRIX_CELLS, build_cross_cell_tables
from misclick.report.tables.model import ReportTable, format_decimal, format_percent
from misclick.report.tables.models import build_accuracy_tables
from misclick.report.view import CellView, build_cell_views

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("elements.js", "tables.js", "charts.js", "drawing.js", "gallery.js", "page.js")


class Page(NamedTuple):
    html: bytes
    screenshots: int
    """The number of embedded screenshots."""


@dataclass(frozen=True)
class _CellPanel:
    """Everything shown about one cell."""

    view: CellView
    recommendation: Recommendation
    tables: dict[str, ReportTable]
    charts: dict[str, Chart]
    clicks: list[dict[str, Any]]

    @property
    def script_data(self) -> Markup:
        scores = {"scores": list(self.view.aurocs), "shown": get_default_scores(self.recommendation)}
        counts = {"evaluated": self.view.row["evaluated"], "rankedBy": self.view.row["best"] or "fused"}
        return _encode_script_data({"charts": self.charts, "clicks": self.clicks, **scores, **counts})


def build_page(evaluation: Evaluation, *, with_screenshots: bool = True) -> Page:
    """Render `evaluation` as a self-contained HTML page, embedding screenshots if `with_screenshots`."""
    views = build_cell_views(evaluation)
    ranked = [gallery.rank_clicks(view) for view in views]
    screenshot_paths = [
        screenshots.filter_existing_paths(clicks["image"].to_list()) for clicks in ranked if with_screenshots
    ]
    embedded = screenshots.embed_screenshots(screenshot_paths)
    max_items = min(gallery.MAX_CLICKS_PER_CELL, gallery.MAX_CLICKS // len(views))
    panels = [
        _build_cell_panel(view, gallery.build_gallery(view, clicks, embedded, max_items))
        for view, clicks in zip(views, ranked, strict=True)
    ]
    script = "".join((_ASSETS / name).read_text("utf-8") for name in _SCRIPTS)
    html = _load_template().render(
        panels=panels,
        commands={
            panel.view: build_commands(panel.recommendation, views, evaluation.provenance.get("settings", {}))
            for panel in panels
        },
        accuracy_tables=build_accuracy_tables(views).values(),
        note=get_shared_note(views),
        winners=Counter(view.row["best"] for view in views if view.row["best"]).most_common(),
        cross_cell=build_cross_cell_tables(evaluation, views),
        none_published="published" in evaluation.tables and evaluation.published.is_empty(),
        provenance=evaluation.provenance,
        inputs=_strip_parent_directories(evaluation.provenance.get("inputs", {})),
        screenshot_count=len(embedded),
        screenshots_left_out=not with_screenshots,
        screenshots=_encode_script_data([screenshot.url for screenshot in embedded.values()]),
        style=Markup((_ASSETS / "style.css").read_text("utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return Page(html.encode(errors="replace"), len(embedded))


def _build_cell_panel(view: CellView, clicks: list[dict[str, Any]]) -> _CellPanel:
    recommendation = build_recommendation(view)
    return _CellPanel(
        view,
        recommendation,
        build_cell_tables(view, recommendation.recommended.name if recommendation.recommended else None),
        build_cell_charts(recommendation),
        clicks,
    )


def _encode_script_data(data: object) -> Markup:
    """Encode `data` as JSON with `<` escaped, so that no text can close the script element."""
    return Markup(msgspec.json.encode(data).decode().replace("<", "\\u003c"))


def _strip_parent_directories(inputs: dict[str, str]) -> list[tuple[str, str]]:
    """Drop each input's leading directories, which may identify the user when the report is shared."""
    paths = [Path(name).absolute().resolve().parts for name in inputs]
    common_length = len(os.path.commonprefix([parts[:-1] for parts in paths]))  # noqa: RUF071
    suffixes = [parts[max(common_length, len(parts) - 2) :] for parts in paths]
    return [
        (PurePath(*parts).as_posix(), digest) for parts, digest in zip(suffixes, inputs.values(), strict=True)
    ]


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "decimal": format_decimal,
        "percent": format_percent,
        "setting": lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
    }
    environment.globals |= {
        "METRICS": METRICS,
        "MAX_MATRIX_CELLS": MAX_MATRIX_CELLS,
        "group_unavailable_methods": group_unavailable_methods,
        "group_undefined_metrics": group_undefined_metrics,
    }
    return environment.get_template("page.html")
