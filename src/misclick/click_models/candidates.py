"""Every click that a model gave for an item is a candidate. Its features are its agreement with the others.

Distances are in pixels of a screenshot scaled to a shorter side of 1080, so no feature depends on the resolution.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from math import log, log1p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from misclick.click_models.click_errors import (
    ClickError,
    ClickErrors,
    blend_points,
    fit_click_error,
    subtract_offsets,
)
from misclick.pages.features import compute_hit_logit, load_page_models
from misclick.records.cell import Cell
from misclick.records.columns import ResponseColumns, ResponseState
from misclick.records.inputs import CallSource
from misclick.utils.arrays import Floats, Ints, Mask
from misclick.utils.jit import tiered_compiler

CLICK_SOURCES: tuple[CallSource, ...] = ("greedy", "zooms", "samples", "paraphrases", "perturbations")
REVIEWER_SOURCES = ("reviewers", "reviewer_zooms")
CANDIDATE_SOURCES = (*CLICK_SOURCES, *REVIEWER_SOURCES, "page")
MAX_CANDIDATES_PER_SOURCE = 8
DEFAULT_SCREEN_SIZE = (1920.0, 1080.0)

_REFERENCE_SIDE = 1080.0
_NO_ERROR = ClickError()
_MAX_SQUARED_DISTANCE = 3000.0**2
"""Along one axis. A response without a usable click is this far from every other."""
_KERNEL_RADII = {
    "4": (4, 4),
    "12": (12, 12),
    "40": (40, 40),
    "150": (150, 150),
    "line": (30, 4),
    "row": (80, 12),
}
"""Horizontal and vertical distance at which agreement is one half. Controls are wider than tall."""
_KERNEL_COUNT = len(_KERNEL_RADII)
_KERNEL_WEIGHTS = tuple((x**-2, y**-2) for x, y in _KERNEL_RADII.values())
_SUPPORT_KERNEL, _WIDE_KERNEL = (list(_KERNEL_RADII).index(name) for name in ("40", "150"))
_MIN_SUPPORT_AGREEMENT = 1 / (1 + (100 / 40) ** 2)
"""Another response within 100 px supports a candidate."""

POSITION_FEATURES = ("x", "y", "margin_x", "margin_y", "margin")
"""The starter model does not use these. A fit learns their weights from the user's labels alone."""

_MODEL_GROUPS = ("same_model", "other_model")
_RESPONSE_GROUPS = tuple(f"{model}_{view}" for model in _MODEL_GROUPS for view in ("full", "zoom"))
_PAIR_MEASURES = (*(f"agree_{name}" for name in _KERNEL_RADII), "offset_x", "offset_y", "distance", "present")
_FEATURE_BLOCKS = {
    "mean": [f"{group}_{measure}" for group in _RESPONSE_GROUPS for measure in _PAIR_MEASURES],
    "max": [f"{group}_max_agree_{name}" for group in _MODEL_GROUPS for name in _KERNEL_RADII],
    "role": ["is_greedy", "is_zoom", "is_repeat", "is_reviewer", "is_page_match"],
    "position": list(POSITION_FEATURES),
    "other": ["magnification", "from_greedy", "is_supported", "is_compared", "has_page", "page_logit"],
}
FEATURE_NAMES = tuple(name for names in _FEATURE_BLOCKS.values() for name in names)
"""Gate files refer to these names, so the meaning of a name never changes."""
_COLUMN = {name: index for index, name in enumerate(FEATURE_NAMES)}
# Kernels cannot read a dict or a class, so the indices and states that they use are constants.
_MEAN, _MAX, _ROLE, _POSITION = (
    _COLUMN[_FEATURE_BLOCKS[block][0]] for block in ("mean", "max", "role", "position")
)
_MAGNIFICATION, _FROM_GREEDY, _IS_SUPPORTED, _IS_COMPARED, _IS_ZOOM = (
    _COLUMN[name] for name in ("magnification", "from_greedy", "is_supported", "is_compared", "is_zoom")
)
_MEASURE_COUNT, _GROUP_COUNT = len(_PAIR_MEASURES), len(_RESPONSE_GROUPS)
_NOT_ASKED, _FAILED, _OK = ResponseState.NOT_ASKED, ResponseState.FAILED, ResponseState.OK


class FeatureSet(NamedTuple):
    columns: dict[str, int]
    density_features: tuple[str, ...]
    """The five that the target's density depends on."""


FEATURE_SET = FeatureSet(
    _COLUMN,
    (
        *("same_model_zoom_agree_12", "same_model_zoom_agree_150"),
        *("same_model_zoom_agree_row", "other_model_max_agree_row", "magnification"),
    ),
)


@dataclass(eq=False, slots=True)
class Candidates:
    """Arrays of items × candidates. The greedy click comes first.

    Attributes:
        points: In screenshot pixels.
        usable: Whether the candidate has a point on the screen.
        features: Items × candidates × features.
        sizes: Each item's screenshot size.
        scales: Each item's screenshot pixels per unit of distance.
        feature_set: What the columns of `features` are.
    """

    points: Floats
    usable: Mask
    features: Floats
    sizes: Floats
    scales: Floats
    feature_set: FeatureSet = FEATURE_SET

    def __getitem__(self, rows: Ints | Mask | slice) -> "Candidates":
        return Candidates(
            self.points[rows],
            self.usable[rows],
            self.features[rows],
            self.sizes[rows],
            self.scales[rows],
            self.feature_set,
        )

    @property
    def greedy(self) -> "Candidates":
        return replace(
            self, points=self.points[:, :1], usable=self.usable[:, :1], features=self.features[:, :1]
        )

    def get_feature(self, name: str) -> Floats:
        return self.features[..., self.feature_set.columns[name]]

    def compute_outcomes(self, cell: Cell) -> Floats:
        """Return 1 where a candidate hits, 0 where it misses, and NaN where it is unusable or unlabelled."""
        hits = cell.would_hit(self.points).astype(float)
        hits[~(cell.targets.present | cell.targets.absent)] = np.nan
        hits[:, 0] = cell.hit
        return np.where(self.usable & cell.labelled[:, None], hits, np.nan)


class _Part(NamedTuple):
    """The responses of one model from one source."""

    name: str
    """Its key in `ClickErrors`."""
    model: int
    """0 is the cell's own."""
    source: str


_OWN_PARTS = [_Part(source, 0, source) for source in CLICK_SOURCES]


class _Layout(NamedTuple):
    """What depends only on each candidate's part."""

    part_indices: Ints
    models: Ints
    roles: Floats
    offsets: Floats
    precisions: Floats


@lru_cache(maxsize=1024)
def _build_layout(entries: tuple[tuple[_Part, int, ClickError], ...]) -> _Layout:
    """`entries` holds each part with its response count and its error."""
    parts, response_counts, errors = zip(*entries, strict=True)
    counts = np.minimum(response_counts, MAX_CANDIDATES_PER_SOURCE)
    roles = [
        {
            "is_greedy": part.source == "greedy",
            "is_zoom": part.source in ("zooms", "reviewer_zooms"),
            "is_repeat": part.source in ("samples", "paraphrases", "perturbations"),
            "is_reviewer": part.model > 0,
        }
        for part in parts
    ]
    part_values: tuple[NDArray[Any], ...] = (
        np.arange(len(parts)),
        np.array([part.model for part in parts]),
        np.array([[role.get(name, 0) for name in _FEATURE_BLOCKS["role"]] for role in roles], float),
        np.array([error.offset for error in errors], float),
        1 / np.square([error.deviation for error in errors]),
    )
    return _Layout(*(values.repeat(counts, axis=0) for values in part_values))


def _select_responses(
    cell: Cell, sources: Collection[str], reviewers: Collection[str] | None
) -> list[tuple[_Part, ResponseColumns]]:
    """Return the parts that have any response. The greedy part always comes first."""
    selected = [(_OWN_PARTS[0], cell.greedy)]
    for part in _OWN_PARTS[1:]:
        if part.source in sources and (responses := getattr(cell, part.source)).states.shape[1]:
            selected.append((part, responses))
    for model, (name, review) in enumerate(sorted(cell.reviewers.items()), 1) if cell.reviewers else ():
        if reviewers is None or name in reviewers:
            for source, responses in zip(REVIEWER_SOURCES, (review.greedy, review.zooms), strict=True):
                if source in sources and responses.states.shape[1]:
                    selected.append((_Part(f"{source}/{name}", model, source), responses))
    return selected


def fit_click_errors(
    cell: Cell, sources: Collection[str], reviewers: Collection[str]
) -> dict[str, ClickError]:
    """Estimate the error of each of `sources` from the targets of `cell`."""
    centres = cell.targets.centres
    scales = np.where(cell.sizes > 0, cell.sizes, DEFAULT_SCREEN_SIZE).min(axis=1) / _REFERENCE_SIDE
    return {
        part.name: fit_click_error(responses, centres, scales)
        for part, responses in _select_responses(cell, sources, reviewers)
    }


def build_candidates(
    cell: Cell,
    sources: Collection[str] = CANDIDATE_SOURCES,
    reviewers: Collection[str] | None = None,
    errors: ClickErrors | None = None,
) -> Candidates:
    """Return the candidates of `sources` and the greedy click. An item's features depend on that item alone.

    `reviewers` names the reviewers to use. The default is all of the cell's. With `errors`, agreement is measured
    without the sources' offsets, and each candidate but the greedy click is the mean of the clicks near it.
    """
    entries, selected = [], []
    for part, responses in _select_responses(cell, sources, reviewers):
        error = errors.get(part.name, _NO_ERROR) if errors else _NO_ERROR
        entries.append((part, responses.states.shape[1], error))
        selected.append(responses)
    part_indices, models, roles, offsets, precisions = _build_layout(tuple(entries))
    points, states, crops = concatenate_responses(selected)
    features, usable = np.zeros((*states.shape, len(FEATURE_NAMES))), np.empty(states.shape, bool)
    sizes, scales = cell.sizes.astype(float, "C"), np.empty(len(states))
    _fill_candidate_features(usable, features, points, sizes, scales, states, crops, roles)
    if len(models) > 1:
        corrected_points = points
        if errors:
            corrected_points = points.copy()
            subtract_offsets(usable, corrected_points, sizes, scales, offsets)
            blend_points(usable, points, corrected_points, scales, precisions, part_indices)
        _fill_agreement_features(usable, features, corrected_points, scales, states, models)
    candidates = Candidates(points, usable, features, sizes, scales)
    return _add_page_evidence(candidates, cell) if "page" in sources and any(cell.page) else candidates


def concatenate_responses(parts: list[ResponseColumns]) -> tuple[Floats, Ints, Floats]:
    """Return the clicks, states and crops of the candidates of `parts` side by side, as new arrays."""
    if len(parts) == 1 and parts[0].states.shape[1] == 1:
        return parts[0].clicks.copy(), parts[0].states.copy(), parts[0].crops.copy()
    clicks: list[NDArray[Any]] = []
    states: list[NDArray[Any]] = []
    crops: list[NDArray[Any]] = []
    for part in parts:
        clicks.append(part.clicks)
        states.append(part.states)
        crops.append(part.crops)
        if part.states.shape[1] > MAX_CANDIDATES_PER_SOURCE:
            for column in (clicks, states, crops):
                column[-1] = column[-1][:, :MAX_CANDIDATES_PER_SOURCE]
    return np.concatenate(clicks, 1), np.concatenate(states, 1), np.concatenate(crops, 1)


@tiered_compiler.register_kernel(seconds_per_element=15e-6, nogil=False)
def _fill_candidate_features(
    usable: Mask,
    features: Floats,
    points: Floats,
    sizes: Floats,
    scales: Floats,
    states: Ints,
    crops: Floats,
    roles: Floats,
) -> None:
    """Fill `usable`, `scales` and the features that depend on one candidate alone.

    An unusable candidate's entry of `points` becomes 0, and an unknown entry of `sizes` becomes the default.
    """
    item_count, slot_count = usable.shape
    for item in range(item_count):
        stated_width, stated_height = sizes[item, 0], sizes[item, 1]
        width = sizes[item, 0] = stated_width if stated_width > 0 else DEFAULT_SCREEN_SIZE[0]
        height = sizes[item, 1] = stated_height if stated_height > 0 else DEFAULT_SCREEN_SIZE[1]
        scales[item] = min(width, height) / _REFERENCE_SIDE
        for slot in range(slot_count):
            x, y, state = points[item, slot, 0], points[item, slot, 1], states[item, slot]
            has_point = state == _OK and not (x < 0 or y < 0 or x > stated_width or y > stated_height)
            if not has_point:
                x = y = points[item, slot, 0] = points[item, slot, 1] = 0.0
            # A record with only scores has a click whose position is not stated.
            usable[item, slot] = has_point or (slot == 0 and state == _NOT_ASKED)
            for role in range(roles.shape[1]):
                features[item, slot, _ROLE + role] = roles[slot, role]
            _fill_position_features(features, item, slot, x / width, y / height)
            crop_width = (crops[item, slot, 2] - crops[item, slot, 0]) / width
            crop_area = crop_width * ((crops[item, slot, 3] - crops[item, slot, 1]) / height)
            if crop_area < 1:
                features[item, slot, _MAGNIFICATION] = log(max(crop_area, 0.01)) * -0.5


@tiered_compiler.register_helper
def _fill_position_features(features: Floats, item: int, slot: int, x: float, y: float) -> None:
    """Fill `POSITION_FEATURES` from `x` and `y`, which are fractions of the screen.

    A margin is the log distance to the screen's edge.
    """
    x, y = (1.0 if x > 1 else x), (1.0 if y > 1 else y)
    margin_x, margin_y = log(0.1 + 5 * min(x, 1 - x)), log(0.1 + 5 * min(y, 1 - y))
    for offset, value in enumerate((2 * x - 1, 2 * y - 1, margin_x, margin_y, min(margin_x, margin_y))):
        features[item, slot, _POSITION + offset] = value


@tiered_compiler.register_kernel(seconds_per_element=150e-6, nogil=False)
def _fill_agreement_features(
    usable: Mask, features: Floats, points: Floats, scales: Floats, states: Ints, models: Ints
) -> None:
    """Fill the features that compare each candidate with the other answered responses."""
    item_count, slot_count = usable.shape
    measures = np.ones(_MEASURE_COUNT)
    for item in range(item_count):
        for slot in range(slot_count):
            for other in range(slot):
                x_square = y_square = _MAX_SQUARED_DISTANCE
                if usable[item, slot] and usable[item, other]:
                    x_square = _square_offset(points[item, slot, 0], points[item, other, 0], scales[item])
                    y_square = _square_offset(points[item, slot, 1], points[item, other, 1], scales[item])
                for kernel, (x_weight, y_weight) in enumerate(_KERNEL_WEIGHTS):
                    measures[kernel] = 1 / (1 + x_square * x_weight + y_square * y_weight)
                log_distance = log1p(x_square + y_square)
                measures[_KERNEL_COUNT] = log1p(x_square) * measures[_WIDE_KERNEL] / 8
                measures[_KERNEL_COUNT + 1] = log1p(y_square) * measures[_WIDE_KERNEL] / 8
                measures[_KERNEL_COUNT + 2] = log_distance / 16
                if other == 0:
                    features[item, slot, _FROM_GREEDY] = log_distance / 4
                model_group = int(models[slot] != models[other])
                for target, source in ((slot, other), (other, slot)):
                    if states[item, source] > _FAILED:
                        group = 2 * model_group + int(features[item, source, _IS_ZOOM])
                        _accumulate_measures(features, item, target, group, measures)
        for slot in range(slot_count):
            _finalize_measures(features, item, slot)


@tiered_compiler.register_helper
def _square_offset(first: float, second: float, scale: float) -> float:
    offset = (first - second) / scale
    return _MAX_SQUARED_DISTANCE if offset * offset > _MAX_SQUARED_DISTANCE else offset * offset


@tiered_compiler.register_helper
def _accumulate_measures(features: Floats, item: int, slot: int, group: int, measures: Floats) -> None:
    """Add `_PAIR_MEASURES` to the sums of one of `_RESPONSE_GROUPS`, and to the maxima of its model group."""
    for measure in range(_MEASURE_COUNT):
        features[item, slot, _MEAN + group * _MEASURE_COUNT + measure] += measures[measure]
    for kernel in range(_KERNEL_COUNT):
        column = _MAX + group // 2 * _KERNEL_COUNT + kernel
        features[item, slot, column] = max(features[item, slot, column], measures[kernel])


@tiered_compiler.register_helper
def _finalize_measures(features: Floats, item: int, slot: int) -> None:
    """Divide each group's sums by its last one, which is its response count, and set the indicator features."""
    for group in range(_GROUP_COUNT):
        start = _MEAN + group * _MEASURE_COUNT
        response_count = features[item, slot, start + _MEASURE_COUNT - 1]
        if response_count:
            features[item, slot, _IS_COMPARED] = 1
            for column in range(start, start + _MEASURE_COUNT):
                features[item, slot, column] /= response_count
        if (
            features[item, slot, _MAX + group // 2 * _KERNEL_COUNT + _SUPPORT_KERNEL]
            >= _MIN_SUPPORT_AGREEMENT
        ):
            features[item, slot, _IS_SUPPORTED] = 1


def _add_page_evidence(candidates: Candidates, cell: Cell) -> Candidates:
    """Append the control that matches the instruction word for word, and add the page's features to all.

    `page_logit` is 0 at the page model's own threshold. The appended candidate has no agreement features.
    """
    points, usable = _append_zero_slot(candidates.points), _append_zero_slot(candidates.usable)
    features = _append_zero_slot(candidates.features)
    features[:, -1, _COLUMN["is_page_match"]] = 1
    for row, page in enumerate(cell.page):
        greedy_click = tuple(points[row, 0].tolist())
        if not page or not usable[row, 0] or page.get_unavailable_reason(greedy_click):
            continue
        match = page.get_correction_click()
        is_on_screen = match and all(
            0 <= value <= side for value, side in zip(match, candidates.sizes[row], strict=True)
        )
        if is_on_screen and page.get_control(match) is not page.get_control(greedy_click):
            points[row, -1], usable[row, -1] = match, True
            squared_distance = np.square((points[row, -1] - points[row, 0]) / candidates.scales[row]).sum()
            features[row, -1, _COLUMN["from_greedy"]] = np.log1p(squared_distance) / 4
        threshold = load_page_models().get_model(page).threshold
        for index in np.flatnonzero(usable[row]):
            if (logit := compute_hit_logit(page, tuple(points[row, index].tolist()))) is not None:
                features[row, index, [_COLUMN["has_page"], _COLUMN["page_logit"]]] = 1, logit - threshold
    for row, (x, y) in enumerate((points[:, -1] / candidates.sizes).tolist()):
        _fill_position_features(features, row, -1, x, y)
    return replace(candidates, points=points, usable=usable, features=features)


def _append_zero_slot(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([values, np.zeros_like(values[:, :1])], 1)
