"""Finds the labels of a result file, and the geometry that reproduces them."""

import re
from typing import Any, NamedTuple

import numpy as np

from misclick.records.field_names import BOOLEAN_VALUES
from misclick.records.file_input import format_value
from misclick.records.readers.entries import Entries
from misclick.records.readers.results.geometry import (
    Geometry,
    find_closest_geometry,
    infer_unlabelled_geometry,
)
from misclick.utils.arrays import Floats

_LABEL_VALUES = {
    **BOOLEAN_VALUES,
    **dict.fromkeys(("success", "pass"), True),
    **dict.fromkeys(
        ("wrong_format", "format_error", "parse_error", "error", "fail", "failed", "failure"), False
    ),
}
_POSSIBLE_LABEL_NAME = re.compile(
    r"(^|[_.])(correct(ness)?|hit|acc(uracy)?|success|match(ed)?|inside|result|score|reward)($|[_\d])"
)
_FORMAT_CHECK_NAME = re.compile(r"format|pars|valid|api")
_PREFIXED_LABEL_NAME = re.compile(r"_correct(ness)?$")
_UNAMBIGUOUS_LABEL_NAME = re.compile(r"correct|hit")
_MAX_HIT_FRACTION_IN_OTHER_FRAME = 0.5


class LabelledGeometry(NamedTuple):
    labels: Floats
    """1 for a hit, 0 for a miss, or NaN."""
    geometry: Geometry | None


def infer_labels_and_geometry(entries: Entries, sizes: Floats, notes: set[str]) -> LabelledGeometry:
    """Return the file's own labels, and its clicks and targets if they can be compared.

    Raises:
        InputError: A label is invalid or contradicted by the geometry, or the mapping is ambiguous.
    """
    name = _find_label_field(entries)
    labels = _parse_labels(entries, name)
    if name is None or np.isnan(labels).all():
        inferred = None if "correct" in entries.mapping else _infer_label_field(entries, sizes, notes)
        return inferred or LabelledGeometry(labels, infer_unlabelled_geometry(entries, sizes))
    geometry = find_closest_geometry(entries, sizes, labels)
    if geometry is None or geometry.reproduces_labels(labels):
        return LabelledGeometry(labels, geometry)
    problem = (
        f"no mapping reproduces the labels: {geometry.conflicts.sum():,} of {(~np.isnan(labels)).sum():,} differ "
        f"with the closest, which reads {geometry.describe_mapping()}"
    )
    if "click" in entries.mapping or not (
        _UNAMBIGUOUS_LABEL_NAME.search(name) and _suggests_other_frame(geometry, labels)
    ):
        raise entries.build_mapping_error(problem)
    notes.add(f"{problem}. {entries.describe_mapping_options().rstrip('.')}")
    return LabelledGeometry(labels, None)


def list_possible_label_fields(entries: Entries) -> dict[str, Floats]:
    """Return the fields that have a label's name and values, and both classes, with those values."""
    labels_by_field = {}
    for name in entries.field_paths:
        if _POSSIBLE_LABEL_NAME.search(name) and not _FORMAT_CHECK_NAME.search(name):
            labels = list(map(_parse_label, entries.get_column(name)))
            if None not in labels and 0 in labels and 1 in labels:
                labels_by_field[name] = np.array(labels)
    return labels_by_field


def _find_label_field(entries: Entries) -> str | None:
    """Return the preferred field with a standard name. Nested or prefixed ones, as of two stages, must agree."""
    names = entries.find_fields("correct")
    has_preference = bool(names) and "." not in names[0]
    if not names and "correct" not in entries.mapping:
        names = list(filter(_PREFIXED_LABEL_NAME.search, list_possible_label_fields(entries)))
    if len(names) > 1 and not has_preference:
        _reject_different_labels(entries, {name: _parse_labels(entries, name) for name in names})
    return next(iter(names), None)


def _infer_label_field(entries: Entries, sizes: Floats, notes: set[str]) -> LabelledGeometry | None:
    """Accept a label field without a standard name only if clicks and targets reproduce it."""
    labels_by_field = list_possible_label_fields(entries)
    reproduced = {
        name: LabelledGeometry(labels, geometry)
        for name, labels in labels_by_field.items()
        if (geometry := find_closest_geometry(entries, sizes, labels)) and geometry.reproduces_labels(labels)
    }
    if not labels_by_field:
        return None
    if not reproduced:
        raise entries.build_mapping_error(
            f"{format_value(next(iter(labels_by_field)))} could be the label, but no click and target confirm it"
        )
    _reject_different_labels(entries, {name: labels_by_field[name] for name in reproduced})
    name = next(iter(reproduced))
    notes.add(f"read {format_value(name)} as the label")
    return reproduced[name]


def _reject_different_labels(entries: Entries, labels_by_field: dict[str, Floats]) -> None:
    first, *others = labels_by_field
    for name in others:
        if not np.array_equal(labels_by_field[first], labels_by_field[name], equal_nan=True):
            raise entries.build_mapping_error(
                f"both {format_value(first)} and {format_value(name)} could be the label, and they differ"
            )


def _suggests_other_frame(geometry: Geometry, labels: Floats) -> bool:
    """Return whether few clicks hit, whatever their label. Wrong labels would leave the hits as they are."""
    hit_count, miss_count = (labels == 1).sum(), (labels == 0).sum()
    return bool(
        min(hit_count, miss_count) > 1 and geometry.hits.sum() <= _MAX_HIT_FRACTION_IN_OTHER_FRAME * hit_count
    )


def _parse_labels(entries: Entries, name: str | None) -> Floats:
    values = entries.get_column(name)
    labels = list(map(_parse_label, values))
    if None in labels:
        index = labels.index(None)
        problem = f"a label must be true or false, got {format_value(values[index])}"
        raise entries.build_error(problem, entries.describe_mapping_options(), index, name)
    return np.array(labels, float)


def _parse_label(value: Any) -> float | None:
    """Return 1 or 0, NaN for a missing value, or None for a value that is not a label."""
    return np.nan if value is None else _LABEL_VALUES.get(str(value).strip().lower())
