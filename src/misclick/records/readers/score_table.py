"""Reads a table with an id, a label and a column per score, or with another tool's results."""

import re
from dataclasses import replace
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from misclick.records.field_names import BOOLEAN_VALUES, canonicalize_field_name, match_misspelled_field
from misclick.records.file_input import NotRecordsError, format_value
from misclick.records.readers.entries import STANDARD_NAMES, Entries, FieldMapping
from misclick.records.readers.json_file import NumberedRecords, read_entries
from misclick.records.readers.results.containers import is_result
from misclick.records.readers.results.conversion import read_results
from misclick.records.readers.score_columns import SCORE_PREFIX, get_exclusion_reason
from misclick.records.readers.table import Table, read_table
from misclick.records.readers.table_files import convert_data_frame
from misclick.records.schema import Record
from misclick.utils.arrays import Floats

_ID_COLUMNS = ("id", "item_id")
_TEXT_COLUMNS = ("model", "dataset", "screen", "instruction", "image")
_IGNORED_COLUMNS = {"dist", "d_pix", "greedy_x", "greedy_y", "gold_x", "gold_y", "image_w", "image_h"}
_GEOMETRY_COLUMN = re.compile(r"((click|pred|target|box|bbox)_?)?[xy][012]?|width|height")
_TOTAL_ROW_TITLE = re.compile(r"((grand )?total|sum|mean|average|overall):?", re.IGNORECASE)
_RECORD_SCORE_NAMES = {"p_true", "confidence_1s", "confidence_2s", "attention", "samples", "page"}
"""Record fields that are ordinary columns in a table."""
_MAX_TAG_VALUES = 50


def read_table_file(
    path: Path, notes: set[str], mapping: FieldMapping, require_labels: bool
) -> NumberedRecords:
    """Read a delimited, Parquet or .xlsx file."""
    header_names = [
        *_ID_COLUMNS,
        *STANDARD_NAMES["correct"],
        "bbox",
        *map(canonicalize_field_name, mapping.values()),
    ]
    table = _drop_total_row(read_table(path, set(header_names) - {""}), mapping, notes)
    return _read_rows(table, notes, mapping, require_labels)


def _drop_total_row(table: Table, mapping: FieldMapping, notes: set[str]) -> Table:
    """Drop a spreadsheet's last row of sums or means, unless it has a label and so may be an item."""
    if len(table) < 2:
        return table
    last_row = Entries([table.frame.row(-1, named=True)], table.path, mapping=mapping)
    [label] = last_row.get_column(last_row.find_field("correct"))
    title = str(table.frame[-1, 0]).strip()
    if not _TOTAL_ROW_TITLE.fullmatch(title) or str(label).strip().lower() in BOOLEAN_VALUES:
        return table
    notes.add(f"ignored the last row, {format_value(title)}")
    return replace(table, frame=table.frame[:-1], lines=table.lines[:-1])


def read_data_frame(
    frame: Any, notes: set[str], mapping: FieldMapping, require_labels: bool
) -> NumberedRecords:
    """Read a pandas or Polars frame, with the same columns as a table file."""
    frame = convert_data_frame(frame)
    return _read_rows(Table(None, frame, range(1, len(frame) + 1)), notes, mapping, require_labels)


def _read_rows(table: Table, notes: set[str], mapping: FieldMapping, require_labels: bool) -> NumberedRecords:
    header = Entries([dict.fromkeys(table.columns)], table.path, mapping=mapping)
    if not len(table):
        return iter(())
    if any(
        name in table.columns and table.frame[name].dtype in (pl.Struct, pl.Object)
        for name in ("greedy", "scores")
    ):
        return read_entries(Entries(table.frame.to_dicts(), table.path, table.lines, mapping=mapping), notes)
    has_standard_columns = table.find_column(*_ID_COLUMNS) and table.find_column("correct")
    is_result_table = is_result(
        Entries([dict.fromkeys(set(header.field_paths) - _RECORD_SCORE_NAMES)], mapping=mapping)
    )
    if is_result_table and (
        mapping or not has_standard_columns or header.find_field("click") in table.columns
    ):
        return read_results(_convert_to_entries(table, header, notes), notes)
    return _read_score_rows(table, notes, require_labels)


def _convert_to_entries(table: Table, header: Entries, notes: set[str]) -> Entries:
    """Return the rows as entries. Numeric columns without a role become scores, as in a score table."""
    columns_by_role = {
        role: [header.field_paths[name][0] for names in header.find_fields(role) for name in names.split(",")]
        for role in (*STANDARD_NAMES, "score", "confidence")
    }
    mapped_columns = {column for columns in columns_by_role.values() for column in columns}
    extra_columns = {
        canonicalize_field_name(column): column for column in table.columns if column not in mapped_columns
    }
    scores, _ = _parse_extra_columns(
        table,
        {
            name: column
            for name, column in extra_columns.items()
            if name not in _IGNORED_COLUMNS and table.is_numeric(column)
        },
        notes,
    )
    rows = table.frame.to_dicts()
    for role in ("click", "target", "size", "score", "confidence"):
        is_scalar = role in ("score", "confidence") or any("," in name for name in header.find_fields(role))
        for column in filter(table.is_numeric, columns_by_role[role] if is_scalar else ()):
            for row, value in zip(rows, table.parse_numbers(column).tolist(), strict=True):
                row[column] = None if isnan(value) else value
    for index, row in enumerate(rows):
        row["scores"] = {
            name: None if isnan(values[index]) else float(values[index]) for name, values in scores.items()
        }
    return Entries(rows, table.path, table.lines, mapping=header.mapping)


def _read_score_rows(table: Table, notes: set[str], require_labels: bool) -> NumberedRecords:
    extra_columns = {
        canonicalize_field_name(column): column
        for column in table.columns
        if canonicalize_field_name(column) not in {*_ID_COLUMNS, *_TEXT_COLUMNS, "correct", *_IGNORED_COLUMNS}
    }
    _validate_header(table, extra_columns, require_labels)
    ids = table.parse_strings(table.require_column(*_ID_COLUMNS), required=True)
    label_column = table.require_column("correct") if require_labels else table.find_column("correct")
    labels = (
        table.parse_booleans(label_column, required=require_labels) if label_column else [None] * len(table)
    )
    texts = {
        name: table.parse_strings(column, required=name in ("model", "dataset"))
        for name in _TEXT_COLUMNS
        if (column := table.find_column(name))
    }
    scores, tags = _parse_extra_columns(table, extra_columns, notes)
    matrix = np.array(list(scores.values())).reshape(len(scores), len(table)).T
    for row, line in enumerate(table.lines):
        record = Record(
            id=ids[row] or "",
            correct=labels[row],
            scores={
                name: None if isnan(value) else value
                for name, value in zip(scores, matrix[row].tolist(), strict=True)
            },
            tags={name: tag for name, values in tags.items() if (tag := values[row]) is not None},
        )
        for name, column_values in texts.items():
            setattr(record, name, column_values[row])
        yield line, record


def _parse_extra_columns(
    table: Table, extra_columns: dict[str, str], notes: set[str]
) -> tuple[dict[str, Floats], dict[str, list[str | None]]]:
    """Return the scores and the tags among `extra_columns`, which maps canonical names to columns."""
    scores, tags = {}, {}
    for name, column in extra_columns.items():
        values = table.frame[column]
        if name.startswith("_"):
            continue
        if _GEOMETRY_COLUMN.fullmatch(name):
            notes.add(
                f"ignored the column {format_value(column)}: it is a coordinate (to read it, see `fields`)"
            )
        elif table.is_numeric(column):
            # The name is tested first, so that a column of dates is not refused as malformed numbers.
            if not (reason := get_exclusion_reason(column, np.empty(0))):
                numbers = table.parse_numbers(column)
                if not (reason := get_exclusion_reason(column, numbers)):
                    scores[name] = numbers
                    continue
            remedy = f"to keep it as a score, start its name with {SCORE_PREFIX}"
            notes.add(f"ignored the column {format_value(column)}, which {reason} ({remedy})")
        elif values.dtype in (pl.String, pl.Boolean, pl.Categorical) and values.n_unique() <= _MAX_TAG_VALUES:
            tags[name] = table.parse_strings(column)
        else:
            notes.add(f"ignored the column {format_value(column)}, which holds no numbers")
    return scores, tags


def _validate_header(table: Table, extra_columns: dict[str, str], require_labels: bool) -> None:
    missing = [name for name in ("correct", "model", "dataset", "screen") if not table.find_column(name)]
    if "screen" in missing and not table.find_column("image"):
        missing.append("image")
    if (
        require_labels
        and "correct" in missing
        and not any(match_misspelled_field(name, ["correct"]) for name in extra_columns)
    ):
        remedy = (
            "A table of records has id, correct and scores. "
            + Entries([dict.fromkeys(table.columns)]).describe_mapping_options()
        )
        raise NotRecordsError("this column is missing", remedy, file=table.path, field="correct")
    for name, column in extra_columns.items():
        if field := match_misspelled_field(name, missing):
            remedy = (
                f"Did you mean {field!r}? To keep a column of your own, start its name with an underscore."
            )
            raise table.build_error("there is no such column", remedy, column=column)
