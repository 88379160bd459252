"""Loads delimited text, Parquet and spreadsheets into Polars frames."""

import csv
import io
import re
import warnings
import zipfile
from array import array
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from misclick.errors import InputError
from misclick.records.field_names import BOOLEAN_VALUES, canonicalize_field_name
from misclick.records.file_input import (
    MAX_BLANK_LINES,
    MAX_DOCUMENT_BYTES,
    SAVE_AS_UTF8,
    NotRecordsError,
    build_blank_lines_error,
    format_value,
)

MAX_COLUMNS = 1024
MAX_ROWS = 5_000_000
MAX_CELLS = 50_000_000
_BLOCK_CELLS = 500_000
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 30
_INDEX_COLUMN = re.compile(r"|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


def read_parquet(path: Path, data: bytes) -> pl.DataFrame:
    try:
        scan = pl.scan_parquet(io.BytesIO(data))
        _validate_table_size(path, scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
        frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        raise InputError("this is not a whole Parquet file", "Write or copy it again.", file=path) from None
    _validate_column_names(path, frame.columns, None)
    return pl.DataFrame([frame[name] for name in frame.columns if not _INDEX_COLUMN.fullmatch(name)])


def convert_workbook_to_csv(path: Path, data: bytes, expected_names: Collection[str]) -> bytes:
    """Return as CSV the only sheet of an .xlsx file that has one of `expected_names`, or else its first."""
    import openpyxl

    sheets: dict[str, list[Any]] = {}
    try:
        if (
            sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
            > MAX_DOCUMENT_BYTES
        ):
            raise ValueError(f"it expands to more than {MAX_DOCUMENT_BYTES >> 20} MiB")
        with warnings.catch_warnings(action="ignore"):
            for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
                # Some writers store wrong dimensions, which would truncate or pad the rows.
                sheet.reset_dimensions()
                rows = islice(sheet.iter_rows(values_only=True), MAX_ROWS + 1)
                sheets[sheet.title] = [row[: MAX_COLUMNS + 1] for row in rows]
    except Exception as error:  # openpyxl documents no exception types for a corrupt file.
        problem = f"the workbook cannot be read ({error!s:.80})"
        raise NotRecordsError(problem, "Save the sheet as CSV.", file=path) from None
    titles = [
        title
        for title, rows in sheets.items()
        if any(
            canonicalize_field_name(str(cell)) in expected_names
            for row in rows[:_HEADER_SEARCH_ROWS]
            for cell in row
        )
    ]
    if len(titles) > 1:
        raise InputError(
            f"the sheets {format_value(titles)} each hold a table", "Save each to its own file.", file=path
        )
    table_rows = sheets[titles[0]] if titles else next(iter(sheets.values()), [])
    width, text = max(map(len, table_rows), default=0), io.StringIO()
    _validate_table_size(path, len(table_rows), width)
    csv.writer(text).writerows([*row, *[None] * (width - len(row))] for row in table_rows)
    return text.getvalue().encode()


def convert_data_frame(frame: Any) -> pl.DataFrame:
    """Return a pandas or Polars frame as a Polars one. A named pandas index becomes a column."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    frame = frame.reset_index(drop=not any(name not in (None, *frame.columns) for name in frame.index.names))
    _validate_column_names(None, list(map(str, frame.columns)), None)
    # Column by column, because `pl.from_pandas` needs PyArrow for strings.
    columns = frame.astype(object).where(frame.notna(), None).to_dict("list")
    return pl.DataFrame([_convert_column(str(name), values) for name, values in columns.items()])


def name_data_frame(frame: Any, model: str) -> pl.DataFrame:
    """Return `frame` with `model` as its model column, and with the dataset `data` unless it has that column."""
    frame = convert_data_frame(frame)
    columns = {canonicalize_field_name(name): name for name in frame.columns}
    names = {columns.get("model", "model"): model} | ({} if "dataset" in columns else {"dataset": "data"})
    return frame.with_columns(pl.lit(value).alias(name) for name, value in names.items())


def _convert_column(name: str, values: list[Any]) -> pl.Series:
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    types = set(map(type, values)) - {type(None)}
    if types & {list, tuple, dict}:
        return pl.Series(name, values, dtype=pl.Object)
    if len(types) > 1:
        return pl.Series(name, [None if value is None else str(value) for value in values])
    return pl.Series(name, values)


def read_delimited(
    path: Path, data: bytes, expected_names: Collection[str]
) -> tuple[pl.DataFrame, Sequence[int], str]:
    """Return a frame of string columns, each row's line number, and the delimiter."""
    _validate_encoding(path, data)
    delimiter, start = _find_header(path, data[: 2**20], expected_names)
    rows = (row for row in _iter_rows(path, data, delimiter, strict=True) if row[0] >= start)
    header = [name.strip() for name in next(rows, (0, [""]))[1]]
    width = len(header)
    _validate_table_size(path, max(data.count(b"\n"), data.count(b"\r")) - start, width)
    _validate_column_names(path, header, start)
    # A table of methods by cells may leave its corner empty; elsewhere a nameless column is a row index.
    column_names = {index: name for index, name in enumerate(header) if not _INDEX_COLUMN.fullmatch(name)}
    min_width = max(column_names, default=0) + 1
    if not set(expected_names) & set(map(canonicalize_field_name, header)):
        column_names = {0: header[0]} | column_names
    cells: list[str] = []
    blocks, lines = [], array("q")
    for line, row in rows:
        if len(row) != width:
            if len(row) < min_width and _is_comment(row):
                continue
            if len(row) < min_width or "".join(row[width:]).strip():
                remedy = f"Complete a cut-off row, and put quotes around a value that holds {delimiter!r}."
                raise InputError(
                    f"the row has {len(row)} cells, and the header {width}", remedy, file=path, line=line
                )
            row = (row + [""] * width)[:width]
        if row != header:
            cells += row
            lines.append(line)
        if len(cells) >= _BLOCK_CELLS:
            blocks.append(_build_block(cells, column_names, width))
            cells = []
    return pl.concat([*blocks, _build_block(cells, column_names, width)]), lines, delimiter


def _is_comment(row: list[str]) -> bool:
    """Whether a short row is prose after `#`, and not a truncated row with an id such as `#12`."""
    has_value = any(
        cell.strip().lower() in BOOLEAN_VALUES or re.fullmatch(r"[\d.,+-]+", cell) for cell in row[1:]
    )
    return re.match(r"#+\s*$|#\S*\s+\S*[^\W\d]", row[0]) is not None and not has_value


def _build_block(cells: list[str], column_names: dict[int, str], width: int) -> pl.DataFrame:
    columns = [pl.Series(values=cells[index::width], dtype=pl.String) for index in column_names]
    # The apostrophe is how a spreadsheet, and our own output, keep text from being a formula.
    cleaned = [c.str.strip_chars().str.replace(r"^'([=+\-@])", "${1}").replace("", None) for c in columns]
    return pl.DataFrame(dict(zip(column_names.values(), cleaned, strict=True)))


def _validate_encoding(path: Path, data: bytes) -> None:
    # UTF-16 without a byte-order mark decodes, with a zero byte beside each letter.
    error_offset = data.find(b"\0")
    try:
        (data if error_offset < 0 else data[:error_offset]).decode()
    except UnicodeDecodeError as error:
        error_offset = error.start
    if error_offset >= 0:
        raise InputError(
            "the text is not UTF-8", SAVE_AS_UTF8, file=path, line=data.count(b"\n", 0, error_offset) + 1
        )


def _iter_rows(path: Path, data: bytes, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each non-blank row."""
    reader = csv.reader(
        io.TextIOWrapper(io.BytesIO(data), "utf-8", "ignore", newline=""),
        delimiter=delimiter,
        skipinitialspace=delimiter != "\t",
        strict=strict,
    )
    line, last_line = 1, 0
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
                last_line = reader.line_num
            elif line - last_line > MAX_BLANK_LINES:
                raise build_blank_lines_error(path, last_line + 1)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            remedy = "Close every quote, and double a quote inside a value."
            raise InputError(f"the row is broken ({error})", remedy, file=path, line=line) from None


def _find_header(path: Path, head: bytes, expected_names: Collection[str]) -> tuple[str, int]:
    """Return the delimiter and line with the most expected names, then with the most names in a full row."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows = list(islice(_iter_rows(path, head, delimiter, strict=False), _HEADER_SEARCH_ROWS))
        for (line, row), (_, next_row) in zip(rows, [*rows[1:], *rows[-1:]], strict=True):
            names = {canonicalize_field_name(cell) for cell in row if any(map(str.isalpha, cell))}
            match_count = len(names & set(expected_names))
            is_plausible = match_count > 0 or len(row) == len(next_row) > 1
            candidates.append(((match_count, is_plausible, len(names), -line), delimiter, line))
    if not candidates:
        raise InputError("the table has no header", "Name the columns in its first row.", file=path)
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _validate_column_names(path: Path | None, names: list[str], line: int | None) -> None:
    previous_names = set()
    for name in filter(None, map(canonicalize_field_name, names)):
        if name in previous_names:
            raise InputError(
                f"two columns are named {format_value(name)}", "Rename one.", file=path, line=line
            )
        previous_names.add(name)


def _validate_table_size(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        problem = f"the table has more than {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells"
        raise InputError(problem, "Split it, or leave out columns.", file=path)
