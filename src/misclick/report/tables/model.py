"""Format-independent tables, rendered as HTML, LaTeX and Markdown."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from misclick.evaluation.tables import Row

MISSING_VALUE = "–"


class TableColumn(NamedTuple):
    title: str
    tooltip: str = ""
    kind: Literal["text", "code", "number"] = "number"
    better: Literal["higher", "lower"] | None = None


class TableEntry(NamedTuple):
    text: str
    value: float | None = None
    """What a number is sorted and shaded by."""
    annotation: str = ""
    """Secondary text, such as an interval."""
    tooltip: str = ""
    is_bold: bool = False
    span: tuple[float, float] | None = None
    """An interval within 0 to 1, to be drawn."""


class ColourScale(NamedTuple):
    """A diverging heat map scale: no colour at `neutral`, and full intensity at `saturated`."""

    neutral: float
    saturated: float
    label: str

    def get_intensity(self, value: float) -> float:
        return max(-1, min(1, (value - self.neutral) / (self.saturated - self.neutral)))


@dataclass(frozen=True)
class ReportTable:
    name: str
    title: str
    columns: list[TableColumn]
    rows: list[list[TableEntry]]
    description: str = ""
    groups: list[str] = field(default_factory=list)
    """Each row's value for the page's filter, whose label is `grouped_by`."""
    grouped_by: str = ""
    scale: ColourScale | None = None

    def __bool__(self) -> bool:
        return bool(self.rows)

    def drop_empty_columns(self) -> "ReportTable":
        column_indices = [
            index
            for index in range(len(self.columns))
            if any(row[index].text != MISSING_VALUE for row in self.rows)
        ]
        rows = [[row[index] for index in column_indices] for row in self.rows]
        return replace(self, columns=[self.columns[index] for index in column_indices], rows=rows)


def format_decimal(value: float | None, decimals: int = 3) -> str:
    return MISSING_VALUE if value is None else f"{value:z,.{decimals}f}".replace("-", "−")


def format_percent(value: float | None, decimals: int = 1) -> str:
    """Format a fraction as a percentage, never rounding an intermediate value to 0% or 100%."""
    if value is None:
        return MISSING_VALUE
    step = 10 ** -(decimals + 2)
    if 1e-9 < value < step / 2:
        return f"<{step:.{decimals}%}"
    return f">{1 - step:.{decimals}%}" if 1 - step / 2 < value < 1 - 1e-9 else f"{value:.{decimals}%}"


def build_text_entry(value: str | None) -> TableEntry:
    return TableEntry(MISSING_VALUE if value is None else value)


def build_number_entry(value: float | None, decimals: int = 3) -> TableEntry:
    return TableEntry(format_decimal(value, decimals), value)


def build_percent_entry(value: float | None, decimals: int = 1) -> TableEntry:
    return TableEntry(format_percent(value, decimals), value)


def build_accuracy_entry(row: Row) -> TableEntry:
    low, high = row["accuracy_low"], row["accuracy_high"]
    bounds = "" if low is None else f"{format_percent(low)} to {format_percent(high)}"
    return TableEntry(format_percent(row["accuracy"]), row["accuracy"], bounds)


def build_estimate_entry(row: Row | None, mean: str = "mean") -> TableEntry:
    """Return a mean with its interval or, if it is undefined, the reason."""
    if row is None or row[mean] is None:
        return TableEntry(MISSING_VALUE, tooltip=(row or {}).get("reason") or "")
    bounds = "" if row["low"] is None else f"{format_decimal(row['low'])} to {format_decimal(row['high'])}"
    return TableEntry(format_decimal(row[mean]), row[mean], bounds)
