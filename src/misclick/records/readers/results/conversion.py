"""Converts the entries of another tool's result file to records."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import isnan
from pathlib import PureWindowsPath
from typing import Any, TypeVar

import msgspec
import numpy as np

from misclick.errors import InputError
from misclick.records.decoding import parse_record
from misclick.records.field_names import normalize_name
from misclick.records.file_input import format_value
from misclick.records.readers.entries import TAG_ROLES, Entries
from misclick.records.readers.results.clicks import iter_click_candidates
from misclick.records.readers.results.geometry import Geometry, TargetCandidate, parse_sizes
from misclick.records.readers.results.labels import infer_labels_and_geometry
from misclick.records.schema import Item, Record
from misclick.utils.arrays import Floats

ItemType = TypeVar("ItemType", bound=Item)
_SCORE_NAME = re.compile(r"score|conf($|_|id)|prob|entropy|uncertain")
_EMPTY_TARGETS = {str(value) for value in (None, "", [], [None] * 4)}
RESPONSE_FIELDS = set(Record.__struct_fields__) - {
    *Item.__struct_fields__,
    "model",
    "dataset",
    "correct",
    "scores",
}
_ACCURACY_TOLERANCE = 0.006
"""A harness may round its accuracy to two decimals."""
_ROLE_BY_RECORD_FIELD = {"greedy": "click"}


def read_results(entries: Entries, notes: set[str]) -> Iterator[tuple[int, Record]]:
    """Yield the line number, or 0, and the record of each entry. The accuracy is that of the file's labels.

    Raises:
        InputError: An entry is invalid, or the fields cannot be mapped consistently with the labels.
    """
    sizes = parse_sizes(entries)
    labels, geometry = infer_labels_and_geometry(entries, sizes, notes)
    rows = build_item_fields(entries, sizes, ("model", "dataset", "screen"))
    if geometry and (geometry.click.frame != "fractions" or not np.isnan(sizes).all()):
        _add_clicks(entries, geometry, labels, rows, notes)
    else:
        labels = _get_labels_without_geometry(entries, geometry, labels, notes)
        _add_unchecked_clicks(entries, sizes, rows)
    for row, label, scores in zip(rows, labels.tolist(), _parse_scores(entries, notes), strict=True):
        row |= {"correct": None if isnan(label) else bool(label), "scores": scores}
    records = parse_rows(entries, rows, lambda row: _parse_result_row(row, notes))
    if geometry and geometry.conflicts.any():
        # A target would overrule the label.
        for index in np.flatnonzero(geometry.conflicts):
            records[index].target = None
        notes.add(
            f"kept the label and left out the target of {geometry.conflicts.sum():,} entries where they conflict"
        )
    if ignored_names := sorted(RESPONSE_FIELDS.intersection(entries.field_paths)):
        notes.add(
            f"ignored the fields {format_value(ignored_names)}, which only a record with greedy can have"
        )
    _check_stated_accuracy(entries, labels, geometry, notes)
    return zip(entries.lines or [0] * len(records), records, strict=True)


def build_item_fields(
    entries: Entries, sizes: Floats, extra_roles: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Return each entry's item fields, except `id` and `target`."""
    rows: list[dict[str, Any]] = [{"tags": {}} for _ in entries.rows]
    for role in ("image", "instruction", *extra_roles, *TAG_ROLES):
        if name := entries.find_field(role):
            for row, value in zip(rows, entries.get_column(name), strict=True):
                if role in TAG_ROLES and value is not None:
                    row["tags"][role] = value
                elif isinstance(value, str):
                    row[role] = value
    for row, size in zip(rows, sizes.tolist(), strict=True):
        row["size"] = None if isnan(size[0]) else size
    return rows


def build_targets(
    entries: Entries, name: str, candidate: TargetCandidate | None
) -> list[dict[str, Any] | None]:
    """Return each entry's `target`. Raises `InputError` if the field `name` has a value that is not a target."""
    targets: list[dict[str, Any] | None] = (
        candidate.list_targets() if candidate else [None] * len(entries.rows)
    )
    for index, (target, value) in enumerate(zip(targets, entries.get_column(name), strict=True)):
        if target is None and str(value) not in _EMPTY_TARGETS:
            problem = f"a target must have 4 numbers, or 6 or more for a polygon, got {format_value(value)}"
            raise entries.build_error(problem, "Write the box in pixels.", index, name)
    return targets


def parse_rows(
    entries: Entries, rows: list[dict[str, Any]], parse: Callable[[dict[str, Any]], ItemType]
) -> list[ItemType]:
    """Apply `parse` to each row, and assign ids. Errors name the entry and its own field."""
    ids, items = _get_unique_ids(entries, rows), []
    for index, (row, item_id) in enumerate(zip(rows, ids, strict=True)):
        if not isinstance(entries.rows[index], dict):
            raise entries.build_error("this is not an object", "Write each entry as an object.", index)
        try:
            items.append(parse(row | {"id": index if item_id is None else item_id}))
        except InputError as error:
            name = re.split(r"[.\[]", error.field or "")[0]
            source_name = entries.find_field(_ROLE_BY_RECORD_FIELD.get(name, name)) or name
            raise entries.build_error(error.problem, error.remedy, index, source_name) from None
    _assign_content_ids([item for item, item_id in zip(items, ids, strict=True) if item_id is None])
    return items


def _parse_result_row(row: dict[str, Any], notes: set[str]) -> Record:
    """Use the faster JSON path of `parse_record`, unless encoding could turn an infinite score into null."""
    if not row["scores"]:
        with suppress(TypeError, UnicodeError, OverflowError, RecursionError):
            return parse_record(msgspec.json.encode(row), notes)
    return parse_record(row, notes)


def _get_unique_ids(entries: Entries, rows: list[dict[str, Any]]) -> list[Any]:
    """Return the stated ids, or None for each if different items have the same id."""
    ids, tasks = (entries.get_column(entries.find_field(role)) for role in ("id", "task"))
    if None in ids or len(set(map(str, ids))) == len(ids):
        return ids
    # Some harnesses number the items of each task file from 0.
    qualified_ids = [f"{task}/{item_id}" for task, item_id in zip(tasks, ids, strict=True)]
    if len(set(qualified_ids)) == len(ids):
        return qualified_ids
    contents = {
        (str(item_id), row.get("image"), row.get("instruction"))
        for item_id, row in zip(ids, rows, strict=True)
    }
    return [None] * len(ids) if len(contents) == len(ids) else ids


def _assign_content_ids(items: Sequence[Item]) -> None:
    """Derive each id from the item, so that it is the same in every model's file and in any row order.

    The screenshot's directory is left out, because it differs between machines.
    """
    counts: Counter[str] = Counter()
    # Sorted, so that the suffixes of repeated items do not depend on the row order either.
    for item in sorted(
        items, key=lambda item: (item.image or "", msgspec.json.encode(getattr(item, "greedy", None)))
    ):
        image = PureWindowsPath(item.image or "item")
        content = msgspec.json.encode(
            [normalize_name(image.name), normalize_name(item.instruction), item.target]
        )
        content_id = f"{normalize_name(image.stem)}-{hashlib.sha256(content).hexdigest()[:12]}"
        counts[content_id] += 1
        item.id = content_id if counts[content_id] == 1 else f"{content_id}-{counts[content_id]}"


def _check_stated_accuracy(
    entries: Entries, labels: Floats, geometry: Geometry | None, notes: set[str]
) -> None:
    """Add a note if the document's summary differs, as when a harness omits its unparsed answers."""
    hits = np.where(np.isnan(labels), geometry.hits, labels) if geometry else labels[~np.isnan(labels)]
    if (stated := entries.stated_accuracy) is not None and len(hits):
        accuracy = hits.mean()
        if min(abs(accuracy - stated), abs(accuracy - stated / 100)) > _ACCURACY_TOLERANCE:
            notes.add(f"its summary states an accuracy of {stated:g}, but its entries give {accuracy:.4f}")


def _get_labels_without_geometry(
    entries: Entries, geometry: Geometry | None, labels: Floats, notes: set[str]
) -> Floats:
    if geometry:
        notes.add("left out the clicks and targets, which are fractions of an unknown screenshot size")
        targets = geometry.target.targets
        return np.where(np.isnan(labels) & (targets.present | targets.absent), geometry.hits, labels)
    if not np.isnan(labels).all():
        notes.add("read the labels unchecked, because there is no click and target to compare in pixels")
    elif entries.find_field("target") or not entries.find_field("click"):
        raise entries.build_mapping_error("there is no label, and no click and target to compare in pixels")
    return labels


def _add_unchecked_clicks(entries: Entries, sizes: Floats, rows: list[dict[str, Any]]) -> None:
    """Add the clicks of entries that have no targets, unless they are fractions of an unknown size."""
    name = None if entries.find_field("target") else entries.find_field("click")
    click = next(iter_click_candidates(entries, name, sizes), None) if name else None
    if click and (click.frame != "fractions" or not np.isnan(sizes).all()):
        for row, point in zip(rows, click.points.tolist(), strict=True):
            row["greedy"] = {"status": "unparsed"} if isnan(point[0]) else {"click": point}


def _add_clicks(
    entries: Entries, geometry: Geometry, labels: Floats, rows: list[dict[str, Any]], notes: set[str]
) -> None:
    click, target = geometry.click, geometry.target
    if {click.frame, target.frame, target.box_format} != {"pixels", "corners"} or not (
        click.field in entries.find_fields("click") and target.field in entries.find_fields("target")
    ):
        notes.add(f"read {geometry.describe_mapping()}")
    for index in np.flatnonzero(~(target.targets.present | target.targets.absent) & np.isnan(labels)):
        problem = "the entry has neither a target nor a label"
        raise entries.build_error(problem, "Complete the entry, or delete it.", int(index), target.field)
    texts = entries.get_column(entries.find_field("text"))
    is_abstention = (target.targets.absent & geometry.hits).tolist()
    columns = zip(
        rows,
        build_targets(entries, target.field, target),
        click.points.tolist(),
        texts,
        is_abstention,
        strict=True,
    )
    for row, row_target, point, text, has_abstained in columns:
        has_click = not (has_abstained or isnan(point[0]))
        row["target"] = row_target
        row["greedy"] = {
            "click": point if has_click else None,
            "text": text if isinstance(text, str) else None,
            "status": None if has_click or has_abstained else "unparsed",
        }


def _parse_scores(entries: Entries, notes: set[str]) -> list[dict[str, Any]]:
    """Return each entry's `scores` object, with the mapped score fields and the negated confidence fields."""
    objects = entries.get_column("scores" if "scores" in entries.field_paths else None)
    rows = [dict(scores) if isinstance(scores, dict) else {} for scores in objects]
    for role, sign in (("score", 1), ("confidence", -1)):
        for name in filter(None, (entries.find_field(role) or "").split(",")):
            for index, value in enumerate(entries.get_column(name)):
                if not isinstance(value, int | float | None):
                    problem = f"a {role} must be a number, got {format_value(value)}"
                    raise entries.build_error(problem, "Write a number, or null.", index, name)
                rows[index][name] = None if value is None else sign * value
    names = [name for name in entries.field_paths if _SCORE_NAME.search(name)]
    if not any(rows) and (names := [name for name in names if float in map(type, entries.get_column(name))]):
        notes.add(
            f"ignored the fields {format_value(names)}: map them as score=NAME if higher is riskier, "
            "or as confidence=NAME if higher is safer"
        )
    return rows
