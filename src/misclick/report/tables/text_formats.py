"""Renders tables as LaTeX and Markdown, with users' text escaped."""

import re
import textwrap
import unicodedata
from collections.abc import Callable

from misclick.report.tables.model import ReportTable, TableColumn, TableEntry

_LATEX_ESCAPES = str.maketrans(
    {
        **{char: f"\\{char}" for char in "&%$#_{}"},
        # After the end of a row, these would be read as its options.
        **{char: f"{{{char}}}" for char in "[]*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "–": "--",
        "−": "$-$",
        "ρ": r"$\rho$",
    }
)
_LATEX_ANNOTATED_ENTRY = (
    r"\begin{{tabular}}[t]{{@{{}}{align}@{{}}}}{}\\[-3pt]{{\scriptsize ({})}}\end{{tabular}}"
)
"""Sets the annotation below the value, which stays on the row's baseline."""
_MAX_COLUMNS_WITHOUT_WRAPPING = 5
_MAX_TITLE_WIDTH = 12
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
_PDFLATEX_CHARACTERS = "ßæÆøØœŒłŁ\u2018\u2019“”—…×"
_PDFLATEX_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
# An underscore within a word is never emphasis.
_MARKDOWN_SPECIAL = re.compile(
    r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE
)


def to_single_line(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def escape_latex(text: str) -> str:
    escaped = unicodedata.normalize("NFC", to_single_line(text)).translate(_LATEX_ESCAPES)
    return _NON_ASCII.sub(lambda match: _escape_non_ascii(match[0]), escaped)


def _escape_non_ascii(char: str) -> str:
    """Return `char`. If pdfLaTeX would stop at it, only a Unicode engine gets it, and pdfLaTeX its code point."""
    accents = unicodedata.normalize("NFD", char)[1:]
    is_accented_latin = ord(char) < 0x180 and len(accents) == 1 and accents[0] in _PDFLATEX_ACCENTS
    if is_accented_latin or char in _PDFLATEX_CHARACTERS:
        return char
    return rf"\ifdefined\Umathchar{{{char}}}\else{{[U+{ord(char):04X}]}}\fi{{}}"


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", to_single_line(text))


def to_latex(table: ReportTable, caption: str) -> str:
    """Return a `tabular` environment without a float. It requires the booktabs package.

    If graphicx is loaded, a table that is wider than the line is scaled down.
    """
    header, *rows = _format_rows(table, escape_latex, r"\textbf{{{}}}", _LATEX_ANNOTATED_ENTRY)
    if len(header) > _MAX_COLUMNS_WITHOUT_WRAPPING:
        header = [_wrap_latex_title(column) for column in table.columns]
    lines = [
        f"% {escape_latex(caption)}",
        r"\begingroup\setlength{\tabcolsep}{4pt}\setbox0=\hbox{%",
        rf"\begin{{tabular}}{{{''.join(map(_get_alignment, table.columns))}}}",
        r"\toprule",
        " & ".join(header) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}}%",
        r"\ifdim\wd0>\linewidth\ifdefined\resizebox\setbox0=\hbox{\resizebox{\linewidth}{!}{\box0}}\fi\fi",
        r"\noindent\box0\endgroup",
    ]
    return "\n".join(lines) + "\n"


def _wrap_latex_title(column: TableColumn) -> str:
    words = re.findall(r"[^\s/]*/|[^\s/]+", column.title)
    lines = (
        words if len(words) <= 2 else textwrap.wrap(column.title, _MAX_TITLE_WIDTH, break_long_words=False)
    )
    if len(lines) < 2:
        return escape_latex(column.title)
    stacked = r"\\".join(map(escape_latex, lines))
    return rf"\shortstack[{_get_alignment(column)}]{{{stacked}}}"


def to_markdown(table: ReportTable, caption: str) -> str:
    header, *rows = _format_rows(table, escape_markdown, "**{}**", "{} ({})")
    rule = ["---:" if _get_alignment(column) == "r" else "---" for column in table.columns]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([escape_markdown(caption), "", *lines]) + "\n"


def _get_alignment(column: TableColumn) -> str:
    return "r" if column.kind == "number" else "l"


def _format_rows(
    table: ReportTable, escape: Callable[[str], str], bold_template: str, annotation_template: str
) -> list[list[str]]:
    def format_entry(entry: TableEntry, column: TableColumn) -> str:
        main = bold_template.format(escape(entry.text)) if entry.is_bold else escape(entry.text)
        align = _get_alignment(column)
        return (
            annotation_template.format(main, escape(entry.annotation), align=align)
            if entry.annotation
            else main
        )

    return [
        [escape(column.title) for column in table.columns],
        *([*map(format_entry, row, table.columns)] for row in table.rows),
    ]
