"""Fits a hit model: a logistic regression on the candidates, whose prior is the starter model."""

from collections.abc import Mapping
from itertools import pairwise
from math import prod
from statistics import NormalDist

import numpy as np

from misclick.click_models.candidates import FEATURE_NAMES, Candidates
from misclick.click_models.hit_model import (
    HiddenLayer,
    HitModel,
    Scores,
    ScoreTerm,
    compute_greedy_proximity,
    compute_normal_scores,
    load_starter_model,
)
from misclick.stats.logistic import fit_map_weights
from misclick.utils.arrays import Floats, Ints, Mask
from misclick.utils.jit import tiered_compiler

_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((rank + 0.5) / 17) for rank in range(17)])
_ROUNDED_QUANTILES = _NORMAL_QUANTILES.round(4).tolist()
_QUANTILE_LEVELS = np.linspace(0, 1, len(_NORMAL_QUANTILES))
_TOTAL_SCORE_WEIGHT = 0.5
"""The prior mean of the scores' weights, which they share equally."""
_FEATURE_STD, _GREEDY_FEATURE_STD, _SCORE_STD, _STARTER_STD = 0.25, 0.1, 0.1, 0.25
"""Prior standard deviations. They are small, so that few labels cannot overfit."""
_FEATURE_STDS = {
    "is_greedy": 0.4,
    "is_zoom": 0.4,
    "is_repeat": 0.4,
    "is_reviewer": 0.7,
    "from_greedy": 0.1,
    "page_logit": 0.1,
}
_INTERCEPT_STD, _CONTRADICTED_STD = 2.0, 0.4
"""Labels on candidates that agree with other responses say nothing about a contradicted candidate, so its
intercept is separate. If every label is a hit, it keeps the starter's low probability."""
_FIT_TOLERANCE = 1e-3


def fit_hit_model(
    candidates: Candidates, scores: Scores, outcomes: Floats, starter: HitModel | None = None
) -> HitModel:
    """Fit a correction to `starter`, by default the shipped one. With few labels the result stays close to it.

    `outcomes` are those of `Candidates.compute_outcomes`.
    """
    starter = starter or load_starter_model()
    terms = {name: term for name, values in scores.items() if (term := _build_score_term(values))}
    normal_scores = compute_normal_scores(terms, scores).reshape(len(terms), len(outcomes)).T
    labelled = items, slots = np.nonzero(~np.isnan(outcomes))
    is_repeat, is_reviewer, is_compared, is_supported = (
        candidates.get_feature(name)[labelled]
        for name in ("is_repeat", "is_reviewer", "is_compared", "is_supported")
    )
    is_contradicted, proximity = is_compared - is_supported, compute_greedy_proximity(candidates)[labelled]
    design = _CandidateDesign(
        candidates.features[labelled],
        np.column_stack(
            [starter.compute_logits(candidates, {})[labelled], 1 - is_contradicted, is_contradicted]
        ),
        items,
        [candidates.features[:, 0], normal_scores, normal_scores],
        np.array([slots == 0, proximity, 1 - proximity]),
    )
    widths = {"features": len(FEATURE_NAMES), "starter": 1, "intercepts": 2}
    widths |= {"greedy": len(FEATURE_NAMES), "near": len(terms), "far": len(terms)}
    bounds = pairwise(np.cumsum([0, *widths.values()]))
    columns = {name: slice(*pair) for name, pair in zip(widths, bounds, strict=True)}
    # An item's zooms together have weight 1, and so have its repeats and its reviewers' clicks.
    groups = 4 * items + ((slots > 0) + is_repeat + 2 * is_reviewer).astype(int)
    weights = np.zeros(len(design.is_used))
    weights[design.is_used] = fit_map_weights(
        design,
        outcomes[labelled] == 1,
        1 / np.bincount(groups)[groups],
        *_build_prior(columns, design.is_used, normal_scores, outcomes[:, 0]),
        _FIT_TOLERANCE,
    )
    return _combine_with_starter(starter, terms, {name: weights[block] for name, block in columns.items()})


class _CandidateDesign:
    """A design matrix with a row per labelled candidate, most of which is stored once per item.

    Its columns are `features`, `offsets`, then each of `item_blocks` at the row's item times the row's entry of
    `factors`. A constant column would act as a second intercept, so it is dropped unless it is in `offsets`.

    Args:
        features: Rows × columns.
        offsets: Rows × columns.
        items: Each row's item, in ascending order.
        item_blocks: Arrays of items × columns.
        factors: `item_blocks` × rows.
    """

    def __init__(
        self, features: Floats, offsets: Floats, items: Ints, item_blocks: list[Floats], factors: Floats
    ) -> None:
        is_varying = (features != features[:1]).any(axis=0)
        self._row_matrix = np.hstack([features.compress(is_varying, axis=1), offsets])
        item_matrix = np.hstack(item_blocks)
        column_blocks = np.repeat(np.arange(len(item_blocks)), [block.shape[1] for block in item_blocks])
        is_item_column_used = _find_varying_columns(item_matrix, column_blocks, items, factors)
        self.is_used: Mask = np.concatenate(
            [is_varying, np.ones(offsets.shape[1], bool), is_item_column_used]
        )
        self._item_matrix = item_matrix.compress(is_item_column_used, axis=1)
        self._column_blocks, blocks = column_blocks[is_item_column_used], np.arange(len(item_blocks))[:, None]
        self._block_indicators = (self._column_blocks == blocks).astype(float)
        bounds = self._column_blocks.searchsorted(range(len(blocks) + 1)).tolist()
        self._block_slices = [slice(*pair) for pair in pairwise(bounds)]
        self._flat_items = blocks * len(item_matrix) + items
        self._items, self._factors = items, factors
        self._single_rows = self._row_matrix.astype(np.float32)
        self._single_items = self._item_matrix.astype(np.float32)

    def compute_logits(self, weights: Floats) -> Floats:
        width = self._row_matrix.shape[1]
        item_logits = (self._block_indicators * weights[width:]) @ self._item_matrix.T
        return self._row_matrix @ weights[:width] + (item_logits.take(self._flat_items) * self._factors).sum(
            axis=0
        )

    def sum_rows(self, row_weights: Floats) -> Floats:
        shape = len(self._factors), len(self._item_matrix)
        item_weights = np.bincount(
            self._flat_items.ravel(), (self._factors * row_weights).ravel(), prod(shape)
        )
        block_sums = item_weights.reshape(shape) @ self._item_matrix * self._block_indicators
        return np.concatenate([row_weights @ self._row_matrix, block_sums.sum(axis=0)])

    def sum_outer_products(self, row_weights: Floats) -> Floats:
        """Computed in single precision, which the strong prior allows."""
        scaled = self._single_rows * np.sqrt(row_weights).astype(np.float32)[:, None]
        block_count, width = len(self._factors), scaled.shape[1]
        item_count, item_width = self._item_matrix.shape
        item_sums = np.zeros((block_count, item_count, width + item_width), np.float32)
        _sum_rows_by_item(
            item_sums,
            np.zeros((item_count, block_count, block_count)),
            self._single_rows,
            self._single_items,
            self._items,
            self._column_blocks,
            self._factors,
            row_weights,
        )
        products = np.empty((item_sums.shape[2],) * 2, np.float32)
        products[:width, :width] = scaled.T @ scaled
        for block, sums in zip(self._block_slices, item_sums, strict=True):
            products[width:][block] = self._single_items[:, block].T @ sums
        products[:width, width:] = products[width:, :width].T
        return products


@tiered_compiler.register_kernel(seconds_per_element=5e-6)
def _sum_rows_by_item(
    sums: Floats,
    factor_products: Floats,
    row_matrix: Floats,
    item_matrix: Floats,
    items: Ints,
    column_blocks: Ints,
    factors: Floats,
    weights: Floats,
) -> None:
    """Fill `sums`, blocks × items × columns, with each item's design rows times `weights` and `factors`.

    `factor_products` is scratch space of items × blocks × blocks. Both arrays must start at zero.
    """
    block_count, width = len(factors), row_matrix.shape[1]
    for row, item in enumerate(items):
        for block in range(block_count):
            weight = weights[row] * factors[block, row]
            if weight:
                item_sums, values = sums[block, item], row_matrix[row]
                for column in range(width):
                    item_sums[column] += np.float32(weight) * values[column]
                for other in range(block_count):
                    factor_products[item, block, other] += weight * factors[other, row]
    for item in range(len(item_matrix)):
        for block in range(block_count):
            item_sums, products = sums[block, item, width:], factor_products[item, block]
            for column in range(len(column_blocks)):
                item_sums[column] = products[np.uint32(column_blocks[column])] * item_matrix[item, column]


@tiered_compiler.register_kernel(seconds_per_element=5e-6)
def _find_varying_columns(item_matrix: Floats, column_blocks: Ints, items: Ints, factors: Floats) -> Mask:
    """Return which columns of `item_matrix[items] * factors[column_blocks].T` are not constant."""
    is_varying = np.zeros(len(column_blocks), np.bool_)
    for column, block in enumerate(column_blocks):
        for row, item in enumerate(items):
            if (
                item_matrix[item, column] * factors[block, row]
                != item_matrix[items[0], column] * factors[block, 0]
            ):
                is_varying[column] = True
                break
    return is_varying


def _combine_with_starter(
    starter: HitModel, terms: Mapping[str, ScoreTerm], fitted: Mapping[str, Floats]
) -> HitModel:
    """Return one model whose logit is the scaled logit of `starter` plus the fitted terms."""
    (scale,), (intercept, contradicted_intercept) = fitted["starter"].tolist(), fitted["intercepts"].tolist()
    weights = {
        name: weight + scale * starter.weights.get(name, 0.0)
        for name, weight in zip(FEATURE_NAMES, fitted["features"].tolist(), strict=True)
    }
    weights["is_compared"] += contradicted_intercept - intercept
    weights["is_supported"] -= contradicted_intercept - intercept
    greedy_weights = dict(zip(FEATURE_NAMES, fitted["greedy"].tolist(), strict=True))
    score_weights = zip(fitted["near"].round(6).tolist(), fitted["far"].round(6).tolist(), strict=True)
    layer = starter.hidden_layer or HiddenLayer({}, [], [])
    return HitModel(
        intercept=round(intercept + scale * starter.intercept, 6),
        weights={name: round(weight, 4) for name, weight in weights.items() if weight},
        greedy_weights={name: round(weight, 4) for name, weight in greedy_weights.items() if weight},
        scores={
            name: ScoreTerm(term.knots, term.normal_scores, *pair)
            for (name, term), pair in zip(terms.items(), score_weights, strict=True)
        },
        hidden_layer=HiddenLayer(
            layer.weights, layer.biases, [round(scale * weight, 4) for weight in layer.output_weights]
        ),
    )


def _build_prior(
    columns: Mapping[str, slice], is_used: Mask, normal_scores: Floats, hits: Floats
) -> tuple[Floats, Floats]:
    """Return the mean and precision of the weights that `is_used` selects.

    The scores' weights can move together, and the weight of a score that predicts hits on its own can move alone.
    """
    is_labelled = ~np.isnan(hits)
    label_count = max(is_labelled.sum(), 1)
    residuals, normal_scores = (
        hits[is_labelled] - hits[is_labelled].sum() / label_count,
        normal_scores[is_labelled],
    )
    z_statistics = residuals @ normal_scores / np.sqrt(1e-9 + residuals**2 @ normal_scores**2)
    deviations = {
        "features": [_FEATURE_STDS.get(name, _FEATURE_STD) for name in FEATURE_NAMES],
        "greedy": _GREEDY_FEATURE_STD,
        "near": np.sqrt(_SCORE_STD**2 + np.maximum(z_statistics**2 - 2, 0) / label_count),
        "far": _SCORE_STD,
        "starter": _STARTER_STD,
        "intercepts": [_INTERCEPT_STD, _CONTRADICTED_STD],
    }
    mean, standard_deviations, shared_near, shared_far = np.zeros((4, len(is_used)))
    for name, block in columns.items():
        standard_deviations[block] = deviations[name]
    score_weight = _TOTAL_SCORE_WEIGHT / max(normal_scores.shape[1], 1)
    shared_near[columns["near"]] = shared_far[columns["far"]] = score_weight
    mean[columns["near"]], mean[columns["starter"]] = -score_weight, 1
    precisions = standard_deviations[is_used] ** -2
    precision = np.diag(precisions)
    # The covariance is diagonal plus the outer products of two disjoint vectors, so Sherman–Morrison inverts it.
    for shared in (shared_near[is_used], shared_far[is_used]):
        scaled = precisions * shared
        precision -= np.outer(scaled, scaled / (1 + scaled @ shared))
    return mean[is_used], precision


def _build_score_term(values: Floats) -> ScoreTerm | None:
    """Return None for a constant score."""
    sorted_values = values[np.isfinite(values)]
    sorted_values.sort()
    if not len(sorted_values) or sorted_values[0] == sorted_values[-1]:
        return None
    quantiles = sorted_values[np.rint(_QUANTILE_LEVELS * (len(sorted_values) - 1)).astype(int)].tolist()
    if len(knots := sorted(set(quantiles))) == len(quantiles):
        return ScoreTerm(knots, list(_ROUNDED_QUANTILES))
    knot_indices = np.searchsorted(knots, quantiles)
    normal_scores = np.bincount(knot_indices, _NORMAL_QUANTILES) / np.bincount(knot_indices)
    return ScoreTerm(knots, normal_scores.round(4).tolist())
