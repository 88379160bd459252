"""A cell: the records of one model on one dataset, as columns."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np

from misclick.records.builder import ColumnBuilder
from misclick.records.columns import (
    HiddenStates,
    ResponseColumns,
    ResponseState,
    ReviewColumns,
    TargetColumns,
)
from misclick.records.schema import Record
from misclick.utils.arrays import Floats, Ints, Mask, Objects, any_along_axis
from misclick.utils.lazy import LazyAttribute

UNKNOWN_DATASET = "default"
"""The dataset of records that state none. Two cells with this name need not share a dataset."""


@dataclass(frozen=True)
class CellOrigin:
    """The provenance of a cell."""

    files: dict[str, str] = field(default_factory=dict)
    """Each file that it was read from, with its SHA-256."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The capture settings of a run."""
    interface: Literal["open", "api"] | None = None
    note: str = ""
    model_from_file_name: bool = False
    """No record stated a model, so the cell's model is only its file's name."""


@dataclass(frozen=True, eq=False, repr=False)
class Cell:
    """The records of one model on one dataset. Each array has a row per item; missing values are NaN or None."""

    model: str
    dataset: str
    origin: CellOrigin
    ids: Objects
    screens: Objects
    sizes: Floats
    instructions: Objects
    images: Objects
    tags: dict[str, Objects]
    targets: TargetColumns
    stated_correct: Floats
    greedy: ResponseColumns
    samples: ResponseColumns
    paraphrases: ResponseColumns
    perturbations: ResponseColumns
    zooms: ResponseColumns
    p_true: Floats
    confidence_1s: Floats
    confidence_2s: Floats
    hidden: HiddenStates
    attention: Objects
    scores: dict[str, Floats]
    reviewers: dict[str, ReviewColumns]
    page: Objects
    """Each item's `PageEvidence`."""

    @staticmethod
    def from_records(
        records: Iterable[Record],
        model: str = "model",
        dataset: str = UNKNOWN_DATASET,
        origin: CellOrigin | None = None,
    ) -> "Cell":
        """Build a cell from records, without validating them.

        Args:
           records: One record per item.
           model: The model's name.
           dataset: The dataset's name.
           origin: The provenance of the records.

        Returns:
           The cell, with the items in the order of `records`.

        Raises:
           ValueError: The hidden states differ in width, or there are too many reviewers.
        """
        return _build_cell(records, model, dataset, origin or CellOrigin(), lazy=False)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Cell {self.name}: {len(self)} items>"

    def take(self, rows: Ints | Mask) -> "Cell":
        """Return a cell with the items that `rows`, an index array or a mask, selects, in that order."""
        columns: dict[str, Any] = {}
        for name in _COLUMNS:
            column = getattr(self, name)
            columns[name] = (
                {k: v[rows] for k, v in column.items()} if isinstance(column, dict) else column[rows]
            )
        return replace(self, **columns)

    def take_by_id(self, mask: Mask) -> "Cell":
        """Return a cell with the items in `mask`, sorted by id so that the file's row order has no effect."""
        rows = np.flatnonzero(mask)
        return self.take(rows[sorted(range(len(rows)), key=self.ids[rows].tolist().__getitem__)])

    def without_labels(self) -> "Cell":
        """Return a copy without targets and labels, to pass to a method."""
        return replace(
            self, targets=TargetColumns.create_unknown(len(self)), stated_correct=np.full(len(self), np.nan)
        )

    @property
    def name(self) -> str:
        return f"{self.model}/{self.dataset}"

    @property
    def click(self) -> Floats:
        """The greedy click, items × 2."""
        return self.greedy.clicks[:, 0]

    @LazyAttribute
    def input_mask_cache(self) -> dict[str, Mask]:
        """The cache of `MethodInput.get_mask`, shared by all methods."""
        return {}

    @LazyAttribute
    def diagonals(self) -> Floats:
        return np.hypot(self.sizes[:, 0], self.sizes[:, 1])

    @LazyAttribute
    def clicked(self) -> Mask:
        """Items with something to execute. A record with only `correct` counts as having a click."""
        return (
            self.greedy.clicked[:, 0]
            | (self.greedy.states[:, 0] == ResponseState.NOT_ASKED) & self._has_stated_label
        )

    @LazyAttribute
    def labelled(self) -> Mask:
        """Items known to be a hit or a miss. A failed call is neither."""
        return self._is_labelled_by_target | self._has_stated_label & (
            self.greedy.states[:, 0] != ResponseState.FAILED
        )

    @LazyAttribute
    def hit(self) -> Mask:
        """False also where the item is not `labelled`."""
        abstained = self.targets.absent & (self.greedy.states[:, 0] == ResponseState.ABSTAINED)
        hit_by_target = self.would_hit(self.greedy.clicks)[:, 0] | abstained
        return np.where(self._is_labelled_by_target, hit_by_target, self.stated_correct == 1) & self.labelled

    @property
    def label_conflicts(self) -> Mask:
        """Items whose target overrules their `correct`."""
        return self._is_labelled_by_target & self._has_stated_label & (self.hit != (self.stated_correct == 1))

    def is_off_screen(self, points: Floats) -> Mask:
        """Return which `points` (items × points × 2) are off the screen. Without a size, only negative ones are."""
        return any_along_axis((points < 0) | (points > self.sizes[:, None]), 2)

    def would_hit(self, points: Floats) -> Mask:
        """Return which `points` (items × points × 2) are on the screen and inside their item's target."""
        return self.targets.contains_points(points) & ~self.is_off_screen(points)

    @property
    def _has_stated_label(self) -> Mask:
        return ~np.isnan(self.stated_correct)

    @property
    def _is_labelled_by_target(self) -> Mask:
        return (self.targets.present | self.targets.absent) & self.greedy.answered[:, 0]


def build_lazy_cell(records: Iterable[Record]) -> Cell:
    """Return an unnamed cell that converts each array of the responses on first use.

    It retains the responses, which must not change while it is in use.
    """
    return _build_cell(records, "model", UNKNOWN_DATASET, _UNKNOWN_ORIGIN, lazy=True)


def _build_cell(records: Iterable[Record], model: str, dataset: str, origin: CellOrigin, lazy: bool) -> Cell:
    builder = ColumnBuilder()
    for record in records:
        builder.add(record)
    # A frozen dataclass's `__init__` takes longer than the columns of one record do.
    cell = object.__new__(Cell)
    cell.__dict__.update(builder.build_columns(lazy), model=model, dataset=dataset, origin=origin)
    return cell


_UNKNOWN_ORIGIN = CellOrigin()
_COLUMNS = [field.name for field in fields(Cell) if field.name not in ("model", "dataset", "origin")]
