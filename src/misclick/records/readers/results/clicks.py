"""Interprets a field of a result file as clicks, in each coordinate frame that it could be in."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from misclick.records.diagnostics.frame_hypotheses import are_fractions, are_thousandths
from misclick.records.readers.entries import Entries, parse_coordinates
from misclick.utils.arrays import Floats, Mask, any_along_axis

_NUMBER_IN_TEXT = re.compile(r"(?<![\w.])-?\d{1,9}(?:\.\d+)?(?!\w)")
_MAX_INVERTED_FRACTION = 0.5


@dataclass(frozen=True)
class ClickCandidate:
    field: str
    frame: str
    """`pixels`, `fractions`, `thousandths`, or a description of another conversion."""
    points: Floats
    """In pixels, unless the file has no sizes to convert fractions with. NaN for no click."""
    is_abstention: Mask
    """Negative points, by which some models state that there is no target."""


def iter_frames(points: Floats, sizes: Floats) -> Iterator[tuple[str, Floats]]:
    """Yield each frame that `points` could be in, the most probable first, with its scale to pixels."""
    has_sizes, unit_scale = not np.isnan(sizes).all(), np.ones_like(sizes)
    if are_fractions(points):
        yield "fractions", sizes if has_sizes else unit_scale
        return
    if not are_thousandths(points, sizes):
        yield "pixels", unit_scale
    if has_sizes:
        yield "thousandths", sizes / 1000


def iter_click_candidates(entries: Entries, name: str, sizes: Floats) -> Iterator[ClickCandidate]:
    """Yield the field `name` as clicks in each possible frame, the most probable first."""
    values = entries.get_column(name)
    points = _parse_points(values)
    is_abstention = ~any_along_axis(~(points < 0), 1)
    points[any_along_axis(~np.isfinite(points), 1)] = np.nan
    if np.isnan(points).all() and any(values):
        return
    if not are_fractions(points) and (scales := _parse_scales(entries)) is not None:
        yield ClickCandidate(name, "pixels of the scaled image", points / scales[:, None], is_abstention)
    for frame, scale in iter_frames(points, sizes):
        yield ClickCandidate(name, frame, points * scale, is_abstention)
    is_fraction = ~any_along_axis(~((points > 0) & (points < 1)), 1)
    if is_fraction.any() and not are_fractions(points) and not np.isnan(sizes).all():
        mixed_points = np.where(is_fraction[:, None], points * sizes, points)
        yield ClickCandidate(name, "pixels or fractions", mixed_points, is_abstention)


def count_unreadable_clicks(entries: Entries, click: ClickCandidate) -> int:
    """Return the number of entries whose click field has coordinates that could not be reduced to one point."""
    values = entries.get_column(click.field)
    return sum(
        len(_NUMBER_IN_TEXT.findall(str(values[row]))) >= 2
        for row in np.flatnonzero(np.isnan(click.points[:, 0]))
    )


def _parse_scales(entries: Entries) -> Floats | None:
    """Return the factor by which each screenshot was resized for the model, or None if none was."""
    values = entries.get_column(entries.find_field("scale"))
    scales = np.array(
        [value if isinstance(value, int | float) and 0 < value < 100 else 1 for value in values]
    )
    return scales if (scales != 1).any() else None


def _parse_points(values: list[Any]) -> Floats:
    """Return each value's point, or NaN. A box gives its centre, and a ranked list of points its first."""
    numbers = list(map(_parse_click_numbers, values))
    boxes = np.array([(row * 2)[:4] if len(row) in (2, 4) else [np.nan] * 4 for row in numbers])
    inverted_count = any_along_axis(boxes[:, 2:] < boxes[:, :2], 1).sum()
    is_box = np.array([len(row) == 4 for row in numbers])
    if inverted_count > _MAX_INVERTED_FRACTION * is_box.sum():
        # The four numbers are not corners: they are two ranked points, or x, y, width and height.
        is_xywh = is_box & ~np.array(list(map(_is_point_list, values)))
        return boxes[:, :2] + np.where(is_xywh[:, None], boxes[:, 2:] / 2, 0)
    return boxes[:, :2] / 2 + boxes[:, 2:] / 2


def _parse_click_numbers(value: Any) -> list[float]:
    """Return the numbers of `value`, which may also be an action such as `click(x=10, y=20)`."""
    numbers = parse_coordinates(value[0] if _is_point_list(value) and len(value) > 2 else value)
    if numbers is None and isinstance(value, str):
        return list(map(float, _NUMBER_IN_TEXT.findall(value)))
    return numbers or []


def _is_point_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], list | tuple)
