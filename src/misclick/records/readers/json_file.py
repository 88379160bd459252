"""Detects the format of a JSON file or of in-memory objects, and selects the reader."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from misclick.errors import InputError
from misclick.records.decoding import load_json, parse_record
from misclick.records.field_names import canonicalize_field_name, match_misspelled_field
from misclick.records.file_input import NotRecordsError, get_suffix
from misclick.records.readers.call_log import is_call, read_call_log
from misclick.records.readers.entries import Entries, FieldMapping
from misclick.records.readers.inspect_log import is_inspect_log, read_json_log
from misclick.records.readers.json_objects import parse_json_objects
from misclick.records.readers.results.containers import drop_summary_rows, find_nested_entries, is_result
from misclick.records.readers.results.conversion import RESPONSE_FIELDS, read_results
from misclick.records.schema import Record

NumberedRecords = Iterator[tuple[int, Record]]
"""Each record with its line number, or 0 if the format has no lines."""

_ANSWER_FIELDS = RESPONSE_FIELDS | {"correct", "scores"}


def read_json_records(path: Path, notes: set[str], mapping: FieldMapping) -> NumberedRecords:
    """Read a record file, a call log, an Inspect log, or another tool's results."""
    objects = parse_json_objects(path, load_json)
    head = list(islice(objects, 1))
    first: Any = head[0][1] if head else None
    if is_call(first):
        return read_call_log(path, notes)
    if is_inspect_log(first):
        return read_json_log(path, first, notes)
    if head and not _is_record(first, mapping):
        head += islice(objects, 1)
        if len(head) == 1 and (entries := find_nested_entries(first, path, mapping, notes)):
            return read_entries(entries, notes)
        entries = Entries([value for _, value in head], path, mapping=mapping)
        if is_result(entries):
            lines, rows = zip(*head, *objects, strict=True)
            return read_results(drop_summary_rows(replace(entries, rows=rows, lines=lines), notes), notes)
        if _has_no_answers(path, first):
            remedy = (
                "A record has an id, and greedy or correct. To get a model's answers, run misclick capture. "
                + entries.describe_mapping_options()
            )
            raise NotRecordsError("this file holds no records", remedy, file=path, line=1, field="greedy")
    return parse_json_objects(path, lambda data: parse_record(data, notes))


def read_entries(entries: Entries, notes: set[str]) -> NumberedRecords:
    """Read objects that are already decoded, as records or as another tool's results."""
    if not _is_record(entries.rows[0], entries.mapping) and is_result(entries):
        yield from read_results(entries, notes)
        return
    for index, row in enumerate(entries.rows):
        try:
            yield 0, row if isinstance(row, Record) else parse_record(row, notes)
        except InputError as error:
            raise entries.build_error(error.problem, error.remedy, index, error.field) from None


def _is_record(value: Any, mapping: FieldMapping) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, Record)
    return "greedy" in value or (
        not mapping and {"id", "correct"} <= value.keys() <= set(Record.__struct_fields__)
    )


def _has_no_answers(path: Path, first: Any) -> bool:
    """Return whether the file holds items or unrelated data, and not records with an error."""
    if _has_answers(first):
        return False
    objects = (value for _, value in parse_json_objects(path, load_json))
    if get_suffix(path) == ".json":
        return not any(map(_has_answers, objects))
    return all(
        isinstance(value, dict)
        and not _has_answers(value)
        and ({"instruction", "image"} <= set(value) or "id" not in value)
        for value in objects
    )


def _has_answers(value: Any) -> bool:
    names = map(canonicalize_field_name, value) if isinstance(value, dict) else ()
    return any(
        name in _ANSWER_FIELDS or match_misspelled_field(name, ["greedy", "correct"]) for name in names
    )
