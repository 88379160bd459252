"""Reads an item file, in our format or in another tool's layout."""

import logging
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
from msgspec.structs import asdict

from misclick.datasets.benchmark import find_images
from misclick.errors import InputError
from misclick.records.cell import Cell
from misclick.records.decoding import load_json, parse_item
from misclick.records.diagnostics.file_checks import find_file_problems
from misclick.records.file_input import SPREADSHEET_SUFFIXES, TABLE_SUFFIXES, format_value, get_suffix
from misclick.records.readers.discovery import resolve_image
from misclick.records.readers.entries import Entries
from misclick.records.readers.json_objects import parse_json_objects
from misclick.records.readers.results.conversion import build_item_fields, build_targets, parse_rows
from misclick.records.readers.results.geometry import iter_target_candidates, parse_sizes
from misclick.records.schema import Item, Record
from misclick.utils.images import read_screenshot_size

_REQUIRED_FIELDS = {
    "instruction": "Say what to click.",
    "image": "Give the screenshot's path, relative to this file.",
}
_logger = logging.getLogger(__name__)


def read_item_file(path: Path) -> list[Item]:
    """Read and validate the items of a JSON or JSON Lines file. Each `image` becomes an absolute path."""
    if get_suffix(path) in (*TABLE_SUFFIXES, *SPREADSHEET_SUFFIXES):
        remedy = 'Write JSON Lines: {"id": 1, "instruction": "Open the menu", "image": "1.png"}.'
        raise InputError("items are not read from a table", remedy, file=path)
    notes: set[str] = set()
    lines: dict[str, int] = {}
    items = []
    image_directory, numbered_items = _parse_items(path, notes)
    for line, item in numbered_items:
        for name, remedy in _REQUIRED_FIELDS.items():
            if not (getattr(item, name) or "").strip():
                raise InputError("this field is missing", remedy, file=path, line=line, field=name)
        if str(item.id) in lines:
            problem = f"the id {format_value(item.id)} is a duplicate of line {lines[str(item.id)]}"
            raise InputError(problem, "Give each item an id of its own.", file=path, line=line, field="id")
        lines[str(item.id)] = line
        resolve_image(item, str(image_directory))
        items.append(item)
    if not items:
        raise InputError("the file is empty: it holds no items", "Write one item a line.", file=path)
    for rows, name, problem, remedy in find_file_problems(
        Cell.from_records(Record(**asdict(item)) for item in items)
    ):
        raise InputError(problem, remedy, file=path, line=list(lines.values())[rows.argmax()], field=name)
    if notes:
        _logger.warning(f"{path}: {'; '.join(sorted(notes))}.")
    return items


def _parse_items(path: Path, notes: set[str]) -> tuple[Path, Iterable[tuple[int, Item]]]:
    """Return the directory that `image` is relative to, and each item with its line number."""
    directory = path.absolute().parent
    head = Entries([value for _, value in islice(parse_json_objects(path, load_json), 1)])
    if head.find_field("image") in (None, "image"):
        return directory, parse_json_objects(path, lambda data: parse_item(data, notes))
    lines, objects = zip(*parse_json_objects(path, load_json), strict=True)
    entries = Entries(objects, path, lines)
    sizes = parse_sizes(entries)
    rows = build_item_fields(entries, sizes, ("screen",))
    directory = find_images(directory, [row.get("image", "") for row in rows]) or directory
    if name := entries.find_field("target"):
        candidate = next(iter_target_candidates(entries, name, sizes), None)
        if candidate and candidate.frame == "fractions":
            for index in np.flatnonzero(np.isnan(sizes[:, 0])):
                sizes[index] = read_screenshot_size(directory / rows[index].get("image", ""))
            candidate = next(iter_target_candidates(entries, name, sizes))
        for row, target in zip(rows, build_targets(entries, name, candidate), strict=True):
            row["target"] = target
        if candidate:
            notes.add(f"read the target as {name!r} ({candidate.box_format}) in {candidate.frame}")
    return directory, zip(lines, parse_rows(entries, rows, lambda row: parse_item(row, notes)), strict=True)
