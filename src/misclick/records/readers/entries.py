"""The entries of another tool's file, and the mapping from their field names to ours."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from misclick.errors import FileFormatError, InputError, suggest_name
from misclick.records.file_input import format_value

FieldMapping = Mapping[str, str]
"""The file's field name by role. A dot selects a nested field, a comma joins fields, and "" selects none."""

_BOX_PARTS = (("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom"), ("x", "y", "width", "height"))
_CLICK_PREFIXES = ("pred", "predicted", "prediction", "click", "greedy", "parsed", "final", "model")
_TARGET_PREFIXES = ("gt", "gold", "target", "true", "ground_truth", "label")
_POINT_NOUNS = ("click", "point", "coordinate", "coordinates", "coord", "coords", "xy", "position", "center")


def _combine_names(prefixes: Iterable[str], nouns: Iterable[str]) -> list[str]:
    return [f"{prefix}_{noun}" for prefix in prefixes for noun in nouns]


STANDARD_NAMES: dict[str, Sequence[str]] = {
    "id": ("id", "item_id", "sample_id", "question_id", "data_id", "uid"),
    "model": ("model", "model_name"),
    "dataset": ("dataset",),
    "screen": ("screen",),
    "image": (
        *_combine_names(("img", "image", "screenshot"), ("path", "filename", "file", "name")),
        *("image", "img", "screenshot", "file_name", "filename"),
    ),
    "instruction": ("prompt_to_evaluate", "instruction", "query", "question", "prompt", "description"),
    "size": (
        *_combine_names(("original", "image", "img", "screen"), ("size", "resolution", "wh")),
        *("size", "resolution", "width,height"),
        *(f"{prefix}_width,{prefix}_height" for prefix in ("original", "image", "img")),
        *(f"{prefix}_w,{prefix}_h" for prefix in ("image", "img")),
    ),
    "target": (
        *("bbox", "box", "box_coordinates", "target", "gt", "ground_truth", "polygon"),
        *_combine_names(_TARGET_PREFIXES, ("bbox", "box")),
        *_combine_names(("bbox",), ("gt", "xyxy", "x1y1x2y2", "xywh")),
        *map(",".join, _BOX_PARTS[:2]),
        *(",".join(_combine_names([prefix], _BOX_PARTS[0])) for prefix in ("bbox", "box", "gt", "target")),
    ),
    "click": (
        *("pred", "prediction", "click", "point", "coordinate", "coordinates", "click_point", "pred_norm"),
        *_combine_names(_CLICK_PREFIXES, _POINT_NOUNS),
        *(f"{prefix}_x,{prefix}_y" for prefix in _CLICK_PREFIXES),
        *_combine_names(("pred", "predicted"), ("bbox", "box")),
    ),
    "correct": (
        *("correctness", "is_correct", "correct", "is_hit", "hit", "hit_top1", "matched", "match"),
        *("in_box", "in_bbox", "is_in_bbox", "point_in_bbox", "corr_action"),
    ),
    "text": ("raw_response", "response", "raw_output", "model_output", "output_text", "output"),
    "scale": ("scale",),
    "target_type": ("gt_type", "box_type"),
    "task": ("task_filename",),
    "ui_type": ("ui_type", "data_type", "element_type", "type"),
    "group": ("group",),
    "platform": ("platform",),
    "application": ("application",),
    "source": ("data_source", "source"),
    "category": ("category",),
}
"""The field names that other tools use for each role, in order of preference."""
TAG_ROLES = ("ui_type", "group", "platform", "application", "source", "category")
_EXPLICIT_ROLES = ("entries", "score", "confidence")
_NESTED_ROLES = ("target", "click", "correct")
_SEQUENCE_TYPES = (list, tuple)
_MAX_DEPTH = 3
_SCHEMA_SAMPLE_SIZE = 200
_MAX_LISTED_FIELDS = 30
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])|[\s-]+")


def validate_field_mapping(mapping: FieldMapping) -> None:
    """Raise `InputError` for an unknown role, or a field name that is not a string."""
    for role, name in mapping.items():
        if role not in (roles := [*STANDARD_NAMES, *_EXPLICIT_ROLES]):
            raise InputError(
                f"`fields` has the unknown key {format_value(role)}", suggest_name(str(role), roles)
            )
        if not isinstance(name, str):
            raise InputError(
                f"`fields` must map {role} to a str, got {type(name).__name__}", "Give a field name."
            )


def convert_to_snake_case(name: object) -> str:
    return _WORD_BOUNDARY.sub("_", str(name).strip()).lower()


@dataclass
class Entries:
    """JSON objects or table rows, accessed by column."""

    rows: Sequence[Any]
    path: Path | None = None
    lines: Sequence[int] = ()
    """Each row's line number, if the format has lines."""
    key: str = ""
    """The key of the list that contains the rows, if they are nested in a document."""
    mapping: FieldMapping = field(default_factory=dict)
    stated_accuracy: float | None = None
    """The accuracy in the document's summary, as a fraction or a percentage."""

    @cached_property
    def field_paths(self) -> dict[str, tuple[str, ...]]:
        """The keys that lead to each field, by its dotted snake-case name."""
        rows = [row for row in self.rows if isinstance(row, dict)]
        key_paths: list[tuple[str, ...]] = [
            (key,) for keys in dict.fromkeys(map(tuple, rows)) for key in keys
        ]
        key_paths += [keys for row in rows[:_SCHEMA_SAMPLE_SIZE] for keys in _iter_key_paths(row)]
        return {".".join(map(convert_to_snake_case, keys)): keys for keys in dict.fromkeys(key_paths)}

    def find_fields(self, role: str) -> list[str]:
        """Return the field that `mapping` gives for `role`, or else those with a standard name for it."""
        if role in self.mapping:
            names = [convert_to_snake_case(name) for name in self.mapping[role].split(",") if name.strip()]
            for name in set(names) - set(self.field_paths):
                raise self.build_mapping_error(f"there is no field {format_value(name)} for {role}")
            return [",".join(names)] if names else []
        standard_names = STANDARD_NAMES.get(role, ())
        names = [name for name in standard_names if all(map(self.field_paths.__contains__, name.split(",")))]
        if role in _NESTED_ROLES:
            names += [
                name for name in self.field_paths if "." in name and name.rpartition(".")[2] in standard_names
            ]
        if role == "click" and not names and self.field_paths.keys() >= {"x", "y", *_BOX_PARTS[0]}:
            return ["x,y"]
        if role == "click" and not names and "output" in self.field_paths:
            # Other harnesses use this name for the raw text, so it is the click only where nothing else is.
            return ["output"] * any(map(parse_coordinates, self.get_column("output")))
        return names

    def find_field(self, role: str) -> str | None:
        return next(iter(self.find_fields(role)), None)

    def get_column(self, name: str | None) -> list[Any]:
        """Return each row's value of the field `name`, or None. Comma-joined fields give a list per row."""
        if name is None:
            return [None] * len(self.rows)
        if name not in self.field_paths:
            return list(map(list, zip(*map(self.get_column, name.split(",")), strict=True)))
        values = list(self.rows)
        for key in self.field_paths[name]:
            values = [value.get(key) if isinstance(value, dict) else None for value in values]
        return values

    def build_error(self, problem: str, remedy: str, row: int, name: str | None = None) -> InputError:
        """Return an error that names the line or list index of `row`, and the field `name`."""
        line = self.lines[row] if self.lines else None
        location = name if line else f"{self.key}[{row}].{name or ''}".rstrip(".")
        return FileFormatError(problem, remedy, file=self.path, line=line, field=location)

    def describe_mapping_options(self) -> str:
        """Return a remedy that lists the fields, and says how to map them."""
        names = [format_value(name)[1:-1] for name in self.field_paths]
        listed_names = ", ".join(names[:_MAX_LISTED_FIELDS]) + ", ..." * (len(names) > _MAX_LISTED_FIELDS)
        return (
            f"The entries have the fields: {listed_names or 'none'}. Map them with `fields`, as in "
            "click=NAME, target=NAME, correct=NAME and size=NAME; an empty NAME ignores that field."
        )

    def build_mapping_error(self, problem: str) -> InputError:
        return FileFormatError(problem, self.describe_mapping_options(), file=self.path)


def _iter_key_paths(value: Mapping[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for key, child in value.items():
        if prefix:
            yield (*prefix, key)
        if isinstance(child, dict) and len(prefix) + 1 < _MAX_DEPTH:
            yield from _iter_key_paths(child, (*prefix, key))


def parse_coordinates(value: Any) -> list[float] | None:
    """Return the numbers of a point, size, box or polygon, or None if `value` is not one.

    It may be a flat or nested list, an object with named parts, or such a list written as a string.
    """
    if isinstance(value, str):
        value = re.findall(r"[^\s,;()\[\]]+", value) if len(value) < 10_000 else None
    elif isinstance(value, dict):
        layouts = (*_BOX_PARTS, ("x", "y"), ("width", "height"))
        value = next(([value[key] for key in keys] for keys in layouts if value.keys() >= set(keys)), None)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, _SEQUENCE_TYPES) or not value:
        return None
    try:
        if isinstance(value[0], _SEQUENCE_TYPES):
            value = [number for point in value for number in point]
        return list(map(float, value))
    except (TypeError, ValueError, OverflowError):
        return None
