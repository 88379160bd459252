"""Joins other models' records to a cell by id, as its reviewers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike

import numpy as np

from misclick.errors import InputError
from misclick.records.cell import UNKNOWN_DATASET, Cell
from misclick.records.columns import ReviewColumns
from misclick.records.item_matching import find_item_conflict
from misclick.records.readers.entries import FieldMapping
from misclick.records.readers.loading import load_cells
from misclick.records.schema import MAX_REVIEWERS
from misclick.utils.arrays import Ints

ReviewerSource = str | PathLike[str] | Cell | Iterable[str | PathLike[str] | Cell]


def join_reviewers(
    cells: Sequence[Cell], reviewers: ReviewerSource | None, fields: FieldMapping | None = None
) -> list[Cell]:
    """Add each reviewer's greedy and zoom responses to the items with the same id.

    A reviewer joins every cell of another model that has ids in common with it, unless both name a dataset and
    the names differ. An item that it lacks has no review. Its labels are used only to verify the join.

    Args:
        cells: The cells to review.
        reviewers: Record files, runs, directories or cells.
        fields: The field names of the reviewers that are result files, as for `load_cells`.

    Returns:
        The cells, in the same order. One that no reviewer joins is returned as it is.

    Raises:
        InputError: A source joins no cell, or its items are not the cell's items.
    """
    joined = list(cells)
    for source in [reviewers] if isinstance(reviewers, str | PathLike | Cell) else reviewers or ():
        source_cells = load_reviewer_cells(source, fields)
        matches = [
            (index, reviewer)
            for reviewer in source_cells
            for index, cell in enumerate(cells)
            if _can_review(reviewer, cell)
        ]
        if not matches:
            raise InputError(
                f"the reviewer {_format_names(source_cells)} joins none of the cells {_format_names(cells)}",
                "A reviewer must be another model's clicks on the same dataset, with the same item ids.",
                field="reviewers",
            )
        for index, reviewer in matches:
            joined[index] = _join_reviewer(joined[index], reviewer)
    return joined


def load_reviewer_cells(source: str | PathLike[str] | Cell, fields: FieldMapping | None) -> list[Cell]:
    """Load a reviewer, which needs no labels, and none of the scores that `fields` imports."""
    mapping = {role: name for role, name in (fields or {}).items() if role not in ("score", "confidence")}
    return load_cells(source, fields=mapping, require_labels=False)


def _format_names(cells: Sequence[Cell]) -> str:
    return ", ".join(cell.name for cell in cells[:4]) + ", ..." * (len(cells) > 4)


def _can_review(reviewer: Cell, cell: Cell) -> bool:
    return (
        reviewer.model != cell.model
        and (reviewer.dataset == cell.dataset or UNKNOWN_DATASET in (reviewer.dataset, cell.dataset))
        and bool(reviewer.greedy.answered.any())
        and not set(reviewer.ids).isdisjoint(cell.ids)
    )


def _join_reviewer(cell: Cell, reviewer: Cell) -> Cell:
    if reviewer.model in cell.reviewers:
        problem = f"{cell.name} has the reviewer {reviewer.model} twice"
        raise InputError(problem, "Give each reviewer once.", field="reviewers")
    if len(cell.reviewers) == MAX_REVIEWERS:
        problem = f"a cell can have at most {MAX_REVIEWERS} reviewers, and {cell.name} has more"
        raise InputError(problem, "Give fewer.", field="reviewers")
    row_by_id = {item_id: row for row, item_id in enumerate(reviewer.ids)}
    rows = np.array([row_by_id.get(item_id, -1) for item_id in cell.ids])
    _validate_same_items(cell, reviewer, rows)
    review = ReviewColumns(reviewer.greedy.take_or_empty(rows), reviewer.zooms.take_or_empty(rows))
    # A cell without files was built in memory, and the reviewer's files alone must not identify it.
    files = cell.origin.files and cell.origin.files | reviewer.origin.files
    return replace(
        cell, reviewers=cell.reviewers | {reviewer.model: review}, origin=replace(cell.origin, files=files)
    )


def _validate_same_items(cell: Cell, reviewer: Cell, rows: Ints) -> None:
    """Refuse ids that coincide by accident, such as row numbers, and clicks in another coordinate frame."""
    items, reviews = cell.take(rows >= 0), reviewer.take(rows[rows >= 0])
    if conflict := find_item_conflict(items, reviews):
        name, differs = conflict
        raise InputError(
            f"{differs.sum():,} of the {len(items):,} ids that {reviewer.name} shares with {cell.name} "
            f"have another {name}, such as {items.ids[differs.argmax()]!r}",
            "Give a reviewer's records of the same items, in the same screenshot pixels.",
            file=next(iter(reviewer.origin.files), None),
            field="reviewers",
        )
