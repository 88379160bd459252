"""Charts and heat maps as PDF and SVG. Only this file imports Matplotlib."""

import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from misclick.report.charts import Chart, ChartSeries
from misclick.report.tables.model import ColourScale, ReportTable
from misclick.report.tables.text_formats import to_single_line

# Okabe and Ito's colours, and a dash and a marker for each, for greyscale printing.
_LINE_STYLES = (
    ("#0072b2", "-", "o"),
    ("#d55e00", "--", "s"),
    ("#009e73", "-.", "^"),
    ("#cc79a7", (0, (4, 1, 1, 1, 1, 1)), "D"),
    ("#e69f00", (0, (6, 2)), "v"),
    ("#56b4e9", (0, (2, 1)), "P"),
)
_HEAT_COLOURMAP = LinearSegmentedColormap.from_list("heat", ["#f0a050", "#ffffff", "#5aa5dc"])
_RC_PARAMS: Any = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "misclick",
    "text.parse_math": False,
    "text.usetex": False,
}
_UNDATED_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_MAX_LABEL_LENGTH = 60


def render_chart(chart: Chart, scores: list[str], formats: Iterable[str]) -> dict[str, bytes]:
    """Render `chart` at a paper's column width in each format. A per-score chart shows only `scores`."""
    with _apply_style():
        figure = Figure((3.4, 2.6))
        axes = figure.subplots()
        score_indices = {name: index for index, name in enumerate(scores)}
        for index, series in enumerate(chart.series):
            if not chart.by_score or series.look == "guide":
                _draw_series(axes, series, *_get_line_style(index))
            elif series.name in score_indices:
                _draw_series(axes, series, *_get_line_style(score_indices[series.name]))
        if not axes.lines:
            return {}
        for axis_index, (axis, plot_axis) in enumerate(((chart.x, axes.xaxis), (chart.y, axes.yaxis))):
            plot_axis.set_label_text(axis.label)
            axes.update_datalim(
                [(value, value) for value in axis.span], updatex=axis_index == 0, updatey=axis_index == 1
            )
            if axis.percent:
                plot_axis.set_major_formatter(PercentFormatter(1))
        axes.autoscale_view()
        axes.grid(color="0.92")
        # Explicit labels keep a name that starts with an underscore.
        names = [str(line.get_label()) for line in axes.lines]
        axes.legend(axes.lines, names, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, fontsize=7)
        return _encode_figure(figure, formats)


def render_heat_map(table: ReportTable, scale: ColourScale, formats: Iterable[str]) -> dict[str, bytes]:
    with _apply_style():
        columns = table.columns[1:]
        figure = Figure((0.36 * len(columns), 0.2 * len(table.rows)))
        axes = figure.add_axes((0, 0, 1, 1))
        intensities = [
            [np.nan if e.value is None else scale.get_intensity(e.value) for e in row[1:]]
            for row in table.rows
        ]
        mesh = axes.pcolormesh(intensities, cmap=_HEAT_COLOURMAP, vmin=-1, vmax=1)
        width, height = figure.get_size_inches()
        bar_axes = figure.add_axes((1 + 0.1 / width, 1 - 1.2 / height, 0.1 / width, 1.2 / height))
        ticks = [scale.neutral + step * (scale.saturated - scale.neutral) for step in (-1, 0, 1)]
        colour_bar = figure.colorbar(mesh, bar_axes, label=scale.label)
        colour_bar.set_ticks([-1, 0, 1], labels=[f"{tick:g}" for tick in ticks])
        if scale.saturated < scale.neutral:
            bar_axes.invert_yaxis()
        for y, row in enumerate(table.rows):
            for x, entry in enumerate(row[1:]):
                weight = "bold" if entry.is_bold else "normal"
                alignment: Any = {"ha": "center", "va": "center", "in_layout": False}
                axes.text(x + 0.5, y + 0.5, entry.text, size=6.5, weight=weight, **alignment)
        titles = [_truncate_label(column.title) for column in columns]
        axes.set_xticks(np.arange(len(titles)) + 0.5, titles, rotation=90 * (max(map(len, titles)) > 2))
        axes.set_yticks(
            np.arange(len(table.rows)) + 0.5, [_truncate_label(row[0].text) for row in table.rows]
        )
        axes.invert_yaxis()
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.set_frame_on(False)
        return _encode_figure(figure, formats)


def _get_line_style(index: int) -> tuple[str, Any, str]:
    """Return a colour, dash and marker. When the colours repeat, each gets another dash and marker."""
    repetition, position = divmod(index, len(_LINE_STYLES))
    _, dash, marker = _LINE_STYLES[(position + 2 * repetition + repetition // 3) % len(_LINE_STYLES)]
    return _LINE_STYLES[position][0], dash, marker


def _draw_series(axes: Axes, series: ChartSeries, colour: str, dash: Any, marker: str) -> None:
    styles: dict[str, Any] = {
        "line": {"color": colour, "linestyle": dash},
        "marked": {"color": colour, "linestyle": dash, "marker": marker},
        "guide": {"color": "0.5", "linestyle": ":"},
        "dots": {"color": "0.65", "linestyle": "", "marker": "o"},
        "labelled": {"color": _LINE_STYLES[0][0], "marker": "o", "linewidth": 0.4},
    }
    if series.x:
        axes.plot(series.x, series.y, label=_truncate_label(series.name), **styles[series.look])
    if series.look == "labelled":
        # No point lies above the frontier, so a label there cannot be taken for another point's.
        for x, y, label in zip(series.x, series.y, series.labels, strict=True):
            offset, side = (0, 4), "left" if x < max(series.x[-1], axes.get_xlim()[1]) / 4 else "right"
            axes.annotate(
                _truncate_label(label), (x, y), offset, textcoords="offset points", ha=side, size=6.5
            )


def _truncate_label(text: str) -> str:
    """Shorten the middle of `text`, since a cell's name ends with its dataset."""
    half = _MAX_LABEL_LENGTH // 2
    return to_single_line(text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:half]}…{text[-half:]}")


@contextmanager
def _apply_style() -> Iterator[None]:
    with mpl.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _encode_figure(figure: Figure, formats: Iterable[str]) -> dict[str, bytes]:
    files = {}
    for format in formats:
        figure.savefig(
            buffer := io.BytesIO(), format=format, bbox_inches="tight", metadata=_UNDATED_METADATA[format]
        )
        files[format] = buffer.getvalue()
    return files
