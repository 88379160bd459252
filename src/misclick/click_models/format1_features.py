"""The candidate features of format-1 gates. They depend on the resolution, and no new gate uses them."""

from collections.abc import Collection

import numpy as np

from misclick.click_models.candidates import (
    CLICK_SOURCES,
    DEFAULT_SCREEN_SIZE,
    MAX_CANDIDATES_PER_SOURCE,
    POSITION_FEATURES,
    Candidates,
    FeatureSet,
    build_candidates,
    concatenate_responses,
)
from misclick.records.cell import Cell
from misclick.records.columns import ResponseState
from misclick.utils.arrays import Floats, Mask

_AGREEMENT_RADII = (3, 10, 30, 100)
_FAR_OFFSET = 3000.0
_REPEAT_WEIGHT = 0.25

_FEATURE_NAMES = (
    *(f"agree_{radius}" for radius in _AGREEMENT_RADII),
    *(f"{prefix}_{source}" for prefix in ("agree", "is") for source in CLICK_SOURCES),
    *("apart_x", "apart_y", "nearest", "farthest", "from_greedy", "lost"),
    *("same_line", "same_control", "right_of_others", "below_others"),
    *("magnified", "cropped_out", "screen", "x", "y", "margin_x", "margin_y", "margin"),
)
FORMAT1_FEATURE_SET = FeatureSet(
    {name: index for index, name in enumerate(_FEATURE_NAMES)},
    ("agree_10", "agree_100", "apart_x", "apart_y", "screen"),
)


def build_format1_candidates(cell: Cell, sources: Collection[str]) -> Candidates:
    """Return the candidates of `sources` and the greedy click, with the features of format 1."""
    parts = {name: getattr(cell, name) for name in CLICK_SOURCES if name == "greedy" or name in sources}
    candidates = build_candidates(cell, parts)
    points, usable, sizes = candidates.points, candidates.usable, candidates.sizes
    _, states, crops = concatenate_responses(list(parts.values()))
    slot_sources = np.repeat(
        list(parts), [min(part.states.shape[1], MAX_CANDIDATES_PER_SOURCE) for part in parts.values()]
    )
    columns = _compute_screen_features(points, crops, sizes)
    columns |= {name: candidates.get_feature(name) for name in POSITION_FEATURES}
    columns |= {f"is_{source}": slot_sources == source for source in CLICK_SOURCES}
    if len(slot_sources) > 1:
        columns |= _compute_agreement_features(
            points, usable, states > ResponseState.FAILED, slot_sources[:, None] == CLICK_SOURCES
        )
    features = np.zeros((*usable.shape, len(_FEATURE_NAMES)))
    for name, values in columns.items():
        features[..., FORMAT1_FEATURE_SET.columns[name]] = values
    return Candidates(
        points, usable, features, sizes, np.exp(columns["screen"][:, 0] / 4), FORMAT1_FEATURE_SET
    )


def _compute_agreement_features(
    points: Floats, usable: Mask, answered: Mask, is_source: Mask
) -> dict[str, Floats]:
    """`is_source` is candidates × `CLICK_SOURCES`."""
    is_full_view = ~is_source[:, CLICK_SOURCES.index("zooms")]
    is_repeat = is_full_view[:, None] & is_full_view
    offsets = np.where(usable[:, None, :, None], points[:, :, None] - points[:, None], _FAR_OFFSET)
    x_squares, y_squares = offsets[..., 0] ** 2, offsets[..., 1] ** 2
    others = answered[:, None] & ~np.eye(len(is_source), dtype=bool)
    source_weights = others / np.maximum(others @ (is_source @ is_source.T).astype(float), 1)
    weights = others / np.maximum(others @ (is_full_view[:, None] == is_full_view).astype(float), 1)
    weights *= np.where(is_repeat, _REPEAT_WEIGHT, 1)
    weights /= np.maximum(weights.sum(axis=2, keepdims=True), _REPEAT_WEIGHT)
    independent = others & ~is_repeat
    others = np.where(independent.any(axis=2, keepdims=True), independent, others)
    agreement = {radius: radius**2 / (radius**2 + x_squares + y_squares) for radius in _AGREEMENT_RADII}
    by_source = ((agreement[10] + agreement[30]) * source_weights) @ is_source
    log_distances = np.log1p(x_squares + y_squares) / 4
    farthest = (log_distances * others).max(axis=2)

    def average(values: Floats) -> Floats:
        return (weights * values).sum(axis=2)

    return {
        **{f"agree_{radius}": 2 * average(values) for radius, values in agreement.items()},
        **{f"agree_{source}": by_source[..., index] for index, source in enumerate(CLICK_SOURCES)},
        "apart_x": average(np.log1p(x_squares)) / 4,
        "apart_y": average(np.log1p(y_squares)) / 4,
        "nearest": np.where(others, log_distances, farthest[..., None]).min(axis=2),
        "farthest": farthest,
        "from_greedy": log_distances[..., 0],
        "lost": np.asarray((answered & ~usable).any(axis=1, keepdims=True), float),
        "same_line": average(2 / (1 + x_squares / 30**2 + y_squares / 3**2)),
        "same_control": average(2 / (1 + x_squares / 60**2 + y_squares / 15**2)),
        "right_of_others": np.tanh(average(np.where(usable[:, None], offsets[..., 0], 0)) / 20),
        "below_others": np.tanh(average(np.where(usable[:, None], offsets[..., 1], 0)) / 20),
    }


def _compute_screen_features(points: Floats, crops: Floats, sizes: Floats) -> dict[str, Floats]:
    log_screen_areas = np.log(sizes[:, :1] * sizes[:, 1:])
    log_crop_areas = np.log(np.maximum((crops[..., 2] - crops[..., 0]) * (crops[..., 3] - crops[..., 1]), 1))
    is_outside = (points[:, :, None] < crops[:, None, :, :2]) | (points[:, :, None] > crops[:, None, :, 2:])
    return {
        "magnified": np.fmax(log_screen_areas - log_crop_areas, 0),
        "cropped_out": is_outside.any(axis=(2, 3)),
        "screen": log_screen_areas - np.log(np.prod(DEFAULT_SCREEN_SIZE)),
    }
