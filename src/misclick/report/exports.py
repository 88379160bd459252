"""The report's tables and figures as files for a paper."""

import re
from collections.abc import Iterable, Iterator
from itertools import count

from misclick.errors import InputError, suggest_name
from misclick.evaluation.tables import Evaluation
from misclick.report.answers import Recommendation, build_recommendation
from misclick.report.charts import build_cell_charts, build_model_overlay_chart, get_default_scores
from misclick.report.tables.cell import build_cell_tables
from misclick.report.tables.cross_cell import build_cross_cell_tables, build_overview_table
from misclick.report.tables.model import ReportTable
from misclick.report.tables.models import build_accuracy_tables
from misclick.report.tables.text_formats import to_latex, to_markdown
from misclick.report.view import build_cell_views, group_by_dataset
from misclick.utils.progress import show_progress

_WRITERS = {"tex": to_latex, "md": to_markdown}
_FIGURE_FORMATS = ("pdf", "svg")
FORMATS = (*_WRITERS, *_FIGURE_FORMATS)


def validate_formats(formats: Iterable[str]) -> list[str]:
    """Return the distinct format names in lower case, or raise InputError for one not in `FORMATS`."""
    requested = formats.split(",") if isinstance(formats, str) else formats
    names = list(dict.fromkeys(name.strip().lower() for name in requested))
    for name in names:
        if name not in FORMATS:
            raise InputError(f"unknown export format {name!r}", suggest_name(name, FORMATS), field="export")
    return names


def export(evaluation: Evaluation, formats: Iterable[str] = FORMATS) -> dict[str, bytes]:
    """Render the report's tables and figures in memory. Nothing is written.

    Args:
       evaluation: The result of `evaluate`.
       formats: Any of `tex` and `md` for tables, and `pdf` and `svg` for figures.

    Returns:
       Each file's content, by relative path.

    Raises:
       InputError: If a format is unknown, or `evaluation` has only the transfer tables.
    """
    names, views = validate_formats(formats), build_cell_views(evaluation)
    recommendations = dict(
        zip(_build_file_stems(view.name for view in views), map(build_recommendation, views), strict=True)
    )
    accuracy_tables = build_accuracy_tables(views)
    cross_cell_tables = {
        "overview": build_overview_table(list(recommendations.values())),
        **build_cross_cell_tables(evaluation, views),
        **{
            f"accuracy_{stem}": table
            for stem, table in zip(_build_file_stems(accuracy_tables), accuracy_tables.values(), strict=True)
        },
    }
    files = {
        f"tables/{stem}.{format}": _WRITERS[format](table, caption).encode()
        for stem, table, caption in _iter_tables(cross_cell_tables, recommendations)
        for format in names
        if table and format in _WRITERS
    }
    if figure_formats := [name for name in names if name in _FIGURE_FORMATS]:
        for stem, by_format in _iter_figures(cross_cell_tables, recommendations, figure_formats):
            files |= {f"figures/{stem}.{format}": data for format, data in by_format.items()}
    return files


def _iter_tables(
    cross_cell_tables: dict[str, ReportTable], recommendations: dict[str, Recommendation]
) -> Iterator[tuple[str, ReportTable, str]]:
    for name, table in cross_cell_tables.items():
        yield name, table, f"{table.title.rstrip('?')}. {table.description}".strip()
    for stem, recommendation in recommendations.items():
        for name, table in build_cell_tables(
            recommendation.view, recommendation.recommended.name if recommendation.recommended else None
        ).items():
            yield (
                f"{stem}-{name}",
                table,
                f"{table.title}, for {recommendation.view.name}. {table.description}".strip(),
            )


def _iter_figures(
    cross_cell_tables: dict[str, ReportTable], recommendations: dict[str, Recommendation], formats: list[str]
) -> Iterator[tuple[str, dict[str, bytes]]]:
    from misclick.report.figures import render_chart, render_heat_map

    with show_progress("Drawing figures", len(recommendations) + 1) as on_progress:
        for stem, recommendation in recommendations.items():
            for name, chart in build_cell_charts(recommendation).items():
                yield f"{stem}-{name}", render_chart(chart, get_default_scores(recommendation), formats)
            on_progress(1)
        by_view = {recommendation.view: recommendation for recommendation in recommendations.values()}
        by_dataset = group_by_dataset(list(by_view))
        for stem, group in zip(_build_file_stems(by_dataset), by_dataset.values(), strict=True):
            if len(group) > 1:
                chart = build_model_overlay_chart([by_view[view] for view in group])
                yield f"models_{stem}", render_chart(chart, [], formats)
        for name, table in cross_cell_tables.items():
            if table and table.scale:
                yield name, render_heat_map(table, table.scale, formats)


def _build_file_stems(names: Iterable[str]) -> list[str]:
    """Distinct on any file system, and safe in a path and in LaTeX's `\\input`."""
    stems: list[str] = []
    for name in names:
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:80].strip("-") or "cell"
        numbered = (f"{slug}-{number}" if number > 1 else slug for number in count(1))
        stems.append(next(stem for stem in numbered if stem not in stems))
    return stems
