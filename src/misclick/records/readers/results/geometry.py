"""Infers which fields of a result file hold the click and the target, and in which coordinate frame.

Each candidate is a field with a box format and a scale. The pair of candidates whose hits best reproduce the
file's own labels is selected.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import numpy as np

from misclick.records.columns import TargetColumns
from misclick.records.diagnostics.misread_clicks import find_best_hypothesis, subsample_rows
from misclick.records.readers.entries import Entries, parse_coordinates
from misclick.records.readers.results.clicks import (
    ClickCandidate,
    count_unreadable_clicks,
    iter_click_candidates,
    iter_frames,
)
from misclick.utils.arrays import Floats, Mask, any_along_axis

_CORNERS, _XYWH = "corners", "x, y, width, height"
_ABSENT_TYPES = ("negative", "refusal")
_MAX_CONFLICT_FRACTION = 0.1
_MAX_CLASS_CONFLICT_FRACTION = 0.2
_MIN_HITS_FOR_UNKNOWN_FIELD = 5
_MAX_CANDIDATES = 48
_SHAPE_SAMPLE_SIZE = 50
_MIN_BOXES_TO_INFER_CORNERS = 20
_MAX_INVERTED_FRACTION = 0.1
_MAX_UNREADABLE_FRACTION = 0.05
_MIN_HIT_GAIN = 3


@dataclass(frozen=True)
class TargetCandidate:
    field: str
    frame: str
    box_format: str
    """`corners` or `x, y, width, height`."""
    targets: TargetColumns

    def list_targets(self) -> list[dict[str, Any] | None]:
        """Return each row's `target` field of a record."""
        columns = self.targets
        rows = zip(
            columns.absent.tolist(),
            columns.polygons,
            columns.present.tolist(),
            columns.boxes.tolist(),
            strict=True,
        )
        return [
            {"absent": True}
            if absent
            else {"polygon": polygon}
            if polygon
            else {"box": box}
            if present
            else None
            for absent, polygon, present, box in rows
        ]


@dataclass(frozen=True)
class Geometry:
    click: ClickCandidate
    target: TargetCandidate
    hits: Mask
    conflicts: Mask
    """The rows whose label differs from `hits`."""

    def reproduces_labels(self, labels: Floats) -> bool:
        """Return whether conflicts are rare among both hits and misses, so that predicting one class fails."""
        conflicts = self.conflicts
        return bool(conflicts.sum() <= max(1, _MAX_CONFLICT_FRACTION * len(labels))) and all(
            conflicts[labels == label].sum() <= _MAX_CLASS_CONFLICT_FRACTION * (labels == label).sum()
            for label in (0, 1)
        )

    def describe_mapping(self) -> str:
        click, target = self.click, self.target
        return (
            f"the click as {click.field!r} in {click.frame}, and the target as {target.field!r} "
            f"({target.box_format}) in {target.frame}"
        )


def parse_sizes(entries: Entries) -> Floats:
    """Return each row's screenshot width and height, or NaN."""
    sizes = map(parse_coordinates, entries.get_column(entries.find_field("size")))
    return np.array([size if size and len(size) == 2 else (np.nan, np.nan) for size in sizes])


def find_closest_geometry(entries: Entries, sizes: Floats, labels: Floats) -> Geometry | None:
    """Return the click and target fields that reproduce `labels`, which are 1, 0 or NaN.

    If none do, return the closest among the fields with standard or mapped names, or None if these cannot be
    compared.
    """
    click_fields, target_fields = entries.find_fields("click"), entries.find_fields("target")
    geometries = []
    for geometry in _iter_geometries(entries, click_fields, target_fields, sizes, labels):
        geometries.append(geometry)
        if not geometry.conflicts.any():
            break
    closest = min(geometries, key=lambda geometry: geometry.conflicts.sum(), default=None)
    if closest and closest.reproduces_labels(labels):
        return closest
    if (labels == 1).sum() < _MIN_HITS_FOR_UNKNOWN_FIELD or not (labels == 0).any():
        return closest
    click_fields = click_fields if "click" in entries.mapping else _list_fields_by_length(entries, (2, 4))
    target_fields = target_fields if "target" in entries.mapping else _list_fields_by_length(entries, (4,))
    geometries = list(_iter_geometries(entries, click_fields, target_fields, sizes, labels))
    consistent = (geometry for geometry in geometries if geometry.reproduces_labels(labels))
    return min(consistent, key=lambda geometry: geometry.conflicts.sum(), default=closest)


def infer_unlabelled_geometry(entries: Entries, sizes: Floats) -> Geometry | None:
    """Return the click and target with standard or mapped names, or None if they cannot be compared.

    The most probable frame of the clicks is used, unless another gains far more hits than it loses.

    Raises:
        InputError: Two fields could be the click, or the hits would depend on a guess.
    """
    click_fields, no_labels = entries.find_fields("click"), np.full(len(entries.rows), np.nan)
    geometries = _iter_geometries(entries, click_fields, entries.find_fields("target"), sizes, no_labels)
    if (best := next(geometries, None)) is None:
        return None
    _reject_ambiguous_clicks(entries, best.click, click_fields, sizes)
    for other in geometries:
        gained, lost = (other.hits & ~best.hits).sum(), (best.hits & ~other.hits).sum()
        is_same_field = other.click.field == best.click.field and other.target is best.target
        if is_same_field and gained >= _MIN_HIT_GAIN * (1 + lost):
            best = other
    if "click" not in entries.mapping:
        _reject_misread_clicks(entries, best, sizes)
    return best


def _reject_misread_clicks(entries: Entries, geometry: Geometry, sizes: Floats) -> None:
    click, targets = geometry.click, geometry.target.targets
    if (count := count_unreadable_clicks(entries, click)) > _MAX_UNREADABLE_FRACTION * len(entries.rows):
        raise entries.build_mapping_error(
            f"there are no labels, and {count:,} values of {click.field!r} are not one point or box"
        )
    rows = subsample_rows(click.points, np.flatnonzero(targets.present & ~np.isnan(click.points[:, 0])))
    no_crops = np.full((len(rows), 4), np.nan)
    if len(rows) and (best := find_best_hypothesis(targets[rows], click.points[rows], sizes[rows], no_crops)):
        hypothesis, gain = best
        raise entries.build_mapping_error(
            f"there are no labels, and {click.field!r} seems to be in another frame than the targets: with "
            f"{hypothesis.change}, {gain} (to read it as it is, map click={click.field})"
        )


def _iter_geometries(
    entries: Entries, click_fields: list[str], target_fields: list[str], sizes: Floats, labels: Floats
) -> Iterator[Geometry]:
    clicks = (click for name in click_fields for click in iter_click_candidates(entries, name, sizes))
    has_labels = not np.isnan(labels).all()
    targets = (
        target
        for name in target_fields
        for target in islice(iter_target_candidates(entries, name, sizes), None if has_labels else 1)
    )
    for click, target in product(islice(clicks, _MAX_CANDIDATES), islice(targets, _MAX_CANDIDATES)):
        is_comparable = not np.isnan(sizes).all() or (click.frame == "fractions") == (
            target.frame == "fractions"
        )
        if click.field != target.field and is_comparable:
            points, absent = click.points, target.targets.absent
            is_on_screen = ~any_along_axis((points < 0) | (points > sizes), 1)
            hits = target.targets.contains_points(points[:, None])[:, 0] & is_on_screen
            # Without a click, only the label distinguishes an abstention from a parse error.
            hits |= absent & (click.is_abstention | np.isnan(points[:, 0]) & (labels == 1))
            yield Geometry(click, target, hits, (absent | target.targets.present) & (labels == ~hits))


def _reject_ambiguous_clicks(
    entries: Entries, click: ClickCandidate, names: list[str], sizes: Floats
) -> None:
    for name in names:
        for other in islice(iter_click_candidates(entries, name, sizes), 1):
            if other.frame == click.frame and not np.allclose(
                other.points, click.points, atol=1, equal_nan=True
            ):
                raise entries.build_mapping_error(
                    f"both {click.field!r} and {name!r} could be the click, and there are no labels to decide"
                )


def _list_fields_by_length(entries: Entries, lengths: tuple[int, ...]) -> list[str]:
    sample = Entries(entries.rows[:_SHAPE_SAMPLE_SIZE])
    return [
        name
        for name in sample.field_paths
        if any(len(parse_coordinates(value) or ()) in lengths for value in sample.get_column(name))
    ]


def iter_target_candidates(entries: Entries, name: str, sizes: Floats) -> Iterator[TargetCandidate]:
    """Yield the field `name` as targets in each possible box format and frame, the most probable first."""
    values = [numbers or [] for numbers in map(parse_coordinates, entries.get_column(name))]
    boxes = np.array([numbers if len(numbers) == 4 else [np.nan] * 4 for numbers in values])
    target_types = entries.get_column(entries.find_field("target_type"))
    absent = np.array([str(value).lower() in _ABSENT_TYPES for value in target_types]) | (boxes <= 0).all(
        axis=1
    )
    boxes[absent] = np.nan
    polygon_rows = [row for row, numbers in enumerate(values) if len(numbers) >= 6 and len(numbers) % 2 == 0]
    if np.isnan(boxes).all() and not polygon_rows and not absent.any():
        return
    for box_format in _rank_box_formats(entries, name, boxes[~np.isnan(boxes[:, 0])]):
        corners = boxes
        if box_format != _CORNERS:
            # Rounded, so that 0.1 + 0.7 does not move the edge off a click at 0.8.
            corners = np.hstack([boxes[:, :2], (boxes[:, :2] + boxes[:, 2:]).round(6)])
        for frame, scale in iter_frames(corners[:, 2:], sizes):
            targets = TargetColumns(corners * np.tile(scale, 2), np.full(len(boxes), None), absent)
            for row in polygon_rows:
                vertices = np.reshape(values[row], (-1, 2)) * scale[row]
                targets.polygons[row] = vertices.tolist()
                targets.boxes[row] = *vertices.min(axis=0), *vertices.max(axis=0)
            yield TargetCandidate(name, frame, box_format, targets)


def _rank_box_formats(entries: Entries, name: str, boxes: Floats) -> tuple[str, ...]:
    """Return the possible box formats, the most probable first. A width and height rarely both exceed x and y."""
    inverted_count = any_along_axis(boxes[:, 2:] < boxes[:, :2], 1).sum()
    # The original ScreenSpot and OSWorld-G layouts use widths and heights, but converted copies keep their names.
    is_xywh_layout = name == "box_coordinates" or {"img_filename", "data_type"} <= entries.field_paths.keys()
    if name.endswith("xywh"):
        return _XYWH, _CORNERS
    if inverted_count > _MAX_INVERTED_FRACTION * len(boxes):
        return _XYWH, _CORNERS
    if len(np.unique(boxes, axis=0)) >= _MIN_BOXES_TO_INFER_CORNERS:
        return (_CORNERS,)
    return (_XYWH, _CORNERS) if is_xywh_layout else (_CORNERS, _XYWH)
