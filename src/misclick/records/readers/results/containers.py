"""Recognizes another tool's result entries, and finds them in a JSON document."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from misclick.errors import FileFormatError
from misclick.records.field_names import match_misspelled_field
from misclick.records.file_input import NotRecordsError, format_value
from misclick.records.readers.entries import Entries, FieldMapping
from misclick.records.readers.results.conversion import RESPONSE_FIELDS
from misclick.records.readers.results.labels import list_possible_label_fields

_IDENTIFYING_ROLES = ("id", "image", "instruction", "target", "click")
_ACCURACY_NAMES = ("accuracy", "acc", "overall_accuracy", "summary.accuracy", "metrics.overall.action_acc")
_MAX_LIST_DEPTH = 3
_SAMPLE_SIZE = 20


def is_result(entries: Entries) -> bool:
    """Return whether the entries have another tool's click or label field, judging by the first few."""
    entries = replace(entries, rows=entries.rows[:_SAMPLE_SIZE])
    standard = replace(entries, mapping={})
    has_foreign_target = standard.find_field("target") not in (None, "target")
    if (RESPONSE_FIELDS.intersection(entries.field_paths) and not has_foreign_target) or any(
        name == "greedy" or match_misspelled_field(name, ["greedy"]) for name in entries.field_paths
    ):
        return False
    if has_foreign_target and (standard.find_field("text") or list_possible_label_fields(standard)):
        return True
    if {"click", "correct"} & entries.mapping.keys() or standard.find_field("click"):
        return True
    label_field = standard.find_field("correct")
    if label_field != "correct":
        return label_field is not None
    has_foreign_name = any(standard.find_field(role) not in (None, role) for role in _IDENTIFYING_ROLES)
    return (
        bool(entries.mapping)
        or has_foreign_name
        or ("id" not in entries.field_paths and "image" in entries.field_paths)
    )


def find_nested_entries(document: Any, path: Path, mapping: FieldMapping, notes: set[str]) -> Entries | None:
    """Return the list of results in `document`, under any key."""
    lists = dict(_iter_object_lists(document))
    if requested_keys := [key.strip() for key in mapping.get("entries", "").split(",") if key.strip()]:
        keys = requested_keys
    else:
        keys = [
            key
            for key, rows in lists.items()
            if "greedy" in rows[0] or is_result(Entries(rows, mapping=mapping))
        ]
        keys = ["details"] if "details" in keys else keys
    is_ambiguous = len(keys) > 1 and not requested_keys
    if is_ambiguous and (selected_keys := _select_lists({key: lists[key] for key in keys})):
        keys, is_ambiguous = selected_keys, False
        notes.add(f"read the entries under {format_value(keys)}")
    if is_ambiguous or not lists.keys() >= set(keys):
        remedy = "Select one, or several joined by commas, with `fields`, as in entries=KEY."
        raise FileFormatError(
            f"the file has lists of entries under {format_value(list(lists))}", remedy, file=path
        )
    if keys:
        # A single result can have a list of intermediate clicks.
        is_single_result = Entries([document]).find_field("target") in document
        rows = [row for key in keys for row in lists[key]]
        accuracy = None if requested_keys else _get_stated_accuracy(document)
        entries = Entries(rows, path, key=",".join(keys), mapping=mapping, stated_accuracy=accuracy)
        return None if is_single_result else entries
    if lists and "id" not in document:
        key = max(lists, key=lambda key: len(lists[key]))
        remedy = Entries(lists[key]).describe_mapping_options()
        raise NotRecordsError("the entries have no known click or label field", remedy, file=path, field=key)
    return None


def _select_lists(lists: dict[str, list[Any]]) -> list[str]:
    """Return every key if the lists are disjoint splits, or the key of the list that contains all the others.

    Otherwise, as with two models' answers to the same items, return none.
    """
    items = {key: _identify_items(rows) for key, rows in lists.items()}
    all_items: set[str] = set().union(*items.values())
    if all(items.values()) and len(all_items) == sum(map(len, items.values())):
        return list(lists)
    *other_keys, longest_key = sorted(lists, key=lambda key: len(lists[key]))
    longest_rows = set(map(repr, lists[longest_key]))
    return [longest_key] * all(longest_rows.issuperset(map(repr, lists[key])) for key in other_keys)


def _identify_items(rows: list[Any]) -> set[str]:
    """Return the screenshot and instruction of each entry, or nothing if a field is missing."""
    entries = Entries(rows)
    names = [entries.find_field(role) for role in ("image", "instruction")]
    return set(map(repr, zip(*map(entries.get_column, names), strict=True))) if all(names) else set()


def _get_stated_accuracy(document: Any) -> float | None:
    summary = Entries([document])
    values = (summary.get_column(name)[0] for name in _ACCURACY_NAMES if name in summary.field_paths)
    return next((value for value in values if isinstance(value, float)), None)


def _iter_object_lists(value: Any, keys: Sequence[str] = ()) -> Iterator[tuple[str, list[Any]]]:
    """Yield each list of objects with its dotted key. An object of objects is a list, keyed by id."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        yield ".".join(keys), value
    elif isinstance(value, dict) and len(keys) < _MAX_LIST_DEPTH:
        children = list(value.values())
        if len(children) > 1 and all(isinstance(child, dict) for child in children):
            sample = Entries(children[:1])
            if any(sample.find_field(role) in children[0] for role in ("target", "image")):
                yield ".".join(keys), [{"id": key} | child for key, child in value.items()]
                return
        for key, child in value.items():
            yield from _iter_object_lists(child, (*keys, key))


def drop_summary_rows(entries: Entries, notes: set[str]) -> Entries:
    """Drop a first or last line that describes no item, such as the run's configuration or accuracy."""
    names = [name.split(",")[0] for role in _IDENTIFYING_ROLES for name in entries.find_fields(role)]
    keys = {entries.field_paths[name][0] for name in names}
    is_summary = [
        bool(keys) and isinstance(row, dict) and keys.isdisjoint(row)
        for row in (entries.rows[0], entries.rows[-1])
    ]
    if not any(is_summary):
        return entries
    notes.add("ignored a first or last line that describes no item")
    item_rows = slice(int(is_summary[0]), len(entries.rows) - is_summary[1])
    return replace(entries, rows=entries.rows[item_rows], lines=entries.lines[item_rows])
