"""Finds the items that two cells have in common."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from misclick.records.cell import UNKNOWN_DATASET, Cell
from misclick.utils.arrays import Ints, Mask

_BOX_TOLERANCE_PX = 3.0
_MAX_CONFLICT_FRACTION = 0.05
"""Copies of a benchmark differ in a few corrected labels. Unrelated items differ in nearly all."""
_MIN_MATCHED_TARGET_FRACTION = 0.5


def find_item_conflict(first: Cell, second: Cell) -> tuple[str, Mask] | None:
    """Return a field that differs in too many rows for these to be the same items, with those rows."""
    instructions = zip(first.instructions, second.instructions, strict=True)
    conflicts = {
        "size": (np.abs(first.sizes - second.sizes) > 1).any(axis=1),
        "target": (np.abs(first.targets.boxes - second.targets.boxes) > _BOX_TOLERANCE_PX).any(axis=1),
        "instruction": np.array([bool(a and b and a.split() != b.split()) for a, b in instructions]),
    }
    for name, differs in conflicts.items():
        if differs.mean() > _MAX_CONFLICT_FRACTION:
            return name, np.asarray(differs)
    return None


def match_items(first: Cell, second: Cell) -> tuple[Ints, Ints]:
    """Return the rows of the shared items in each cell, in the order of `first`.

    Items are matched by id, unless the ids coincide by accident. Otherwise, as when two harnesses number a
    benchmark differently, they are matched by target box, if that identifies most of the smaller cell's items.
    """
    rows = _match_unique_keys(first.ids.tolist(), second.ids.tolist())
    if len(rows[0]) and _are_same_items(first.take(rows[0]), second.take(rows[1])):
        return rows
    has_instructions = all(first.instructions) and all(second.instructions)
    rows = _match_unique_keys(*(_build_target_keys(cell, has_instructions) for cell in (first, second)))
    is_sufficient = len(rows[0]) >= _MIN_MATCHED_TARGET_FRACTION * min(len(first), len(second))
    return rows if is_sufficient else (rows[0][:0], rows[1][:0])


def _are_same_items(first: Cell, second: Cell) -> bool:
    """Return whether rows with equal ids agree. Without a named dataset, row numbers alone are no evidence."""
    has_evidence = (
        first.dataset != UNKNOWN_DATASET
        or not all(item_id.isdigit() for item_id in first.ids)
        or (first.targets.present & second.targets.present).any()
        or any(a and b for a, b in zip(first.instructions, second.instructions, strict=True))
    )
    return bool(has_evidence) and find_item_conflict(first, second) is None


def _build_target_keys(cell: Cell, has_instructions: bool) -> list[Hashable]:
    rows = zip(cell.targets.present, cell.targets.boxes.round().tolist(), cell.instructions, strict=True)
    return [
        (*box, text if has_instructions else None) if is_present else None for is_present, box, text in rows
    ]


def _match_unique_keys(first: Sequence[Hashable], second: Sequence[Hashable]) -> tuple[Ints, Ints]:
    """Return the indices of the keys, other than None, that occur exactly once in each sequence."""
    first_counts, second_counts = Counter(first), Counter(second)
    second_rows = {key: row for row, key in enumerate(second) if key is not None and second_counts[key] == 1}
    rows = [row for row, key in enumerate(first) if first_counts[key] == 1 and key in second_rows]
    return np.array(rows, int), np.array([second_rows[first[row]] for row in rows], int)
