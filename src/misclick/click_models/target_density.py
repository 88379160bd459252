"""The density of the target's centre given the candidates: a mixture whose weights are a softmax of features."""

from functools import cache, cached_property

import numpy as np
from msgspec import Struct, field

from misclick.click_models.candidates import Candidates
from misclick.click_models.hit_model import Weight
from misclick.click_models.mixture import Mixture
from misclick.stats.exponential import exponentiate_in_place
from misclick.stats.logistic import solve_newton_step
from misclick.utils.arrays import Floats, Mask

# Gate files hold weights for these tables, so they never change.
_KERNEL_SCALES_PX = np.array(
    [[3, 3], [8, 5], [25, 6], [25, 20], [100, 10], [90, 70], [400, 15], [30, 250], [350, 250]], float
)
"""Scales around a candidate: the same control, its neighbours, its row, its column, its pane."""
_BACKGROUND_KERNELS = np.array(
    [
        [0.5, 0.5, 10, 10],
        [0.3, 0.06, 0.5, 0.05],
        [0.03, 0.3, 0.08, 0.5],
        [0.5, 0.98, 10, 0.03],
        [0.97, 0.3, 0.08, 0.5],
    ]
)
"""Centres and scales as fractions of the screen: anywhere, and the bars along the four edges."""
_FEATURE_COUNT, _KERNEL_COUNT = 11, len(_KERNEL_SCALES_PX)
"""A constant, the logit, its deficit to the best, five of the feature set's, two margins, and `is_greedy`."""
_CANDIDATE_WEIGHT_COUNT = _FEATURE_COUNT * _KERNEL_COUNT
_EM_ITERATIONS = 6


class TargetDensityModel(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    weights: list[Weight]
    """Features × kernels, then the background kernels'."""
    feature_means: list[Weight] = field(name="usual_cues")

    def __post_init__(self) -> None:
        if (len(self.weights), len(self.feature_means)) != (
            _CANDIDATE_WEIGHT_COUNT + len(_BACKGROUND_KERNELS),
            _FEATURE_COUNT,
        ):
            raise ValueError("a density model has the wrong number of weights or feature means")

    def build_density(self, candidates: Candidates, logits: Floats) -> Mixture:
        """`logits` are the hit model's."""
        features, usable, kernels = _build_components(candidates, logits)
        return kernels.with_weights(
            _compute_mixture_weights(self._weights, features - self.feature_means, usable)
        )

    @cached_property
    def _weights(self) -> Floats:
        return np.array(self.weights)


def fit_target_density(candidates: Candidates, logits: Floats, centres: Floats) -> TargetDensityModel:
    """Fit the maximum a posteriori weights by EM, with one Newton step per iteration."""
    features, usable, kernels = _build_components(candidates, logits)
    feature_means = features[usable].sum(axis=0) / max(usable.sum(), 1) * (np.arange(_FEATURE_COUNT) > 0)
    features -= feature_means
    likelihoods, rows = kernels.evaluate_kernels(centres), features.reshape(-1, _FEATURE_COUNT)
    first, second = np.triu_indices(_FEATURE_COUNT)
    pair_products = rows.T.copy()[first]
    pair_products *= rows.T.copy()[second]
    kernel_columns = np.arange(_CANDIDATE_WEIGHT_COUNT).reshape(_FEATURE_COUNT, _KERNEL_COUNT)
    background_columns = np.arange(len(_BACKGROUND_KERNELS)) + _CANDIDATE_WEIGHT_COUNT
    mean, precision = _build_prior()
    weights = mean.copy()
    for _ in range(_EM_ITERATIONS if len(centres) else 0):
        mixture_weights = _compute_mixture_weights(weights, features, usable)
        responsibilities = mixture_weights * likelihoods
        responsibilities /= responsibilities.sum(axis=1, keepdims=True) + 1e-300
        expected = _sum_weighted_features(features, mixture_weights)
        hessian = precision - expected.T @ expected
        kernel_weights = mixture_weights[:, : -len(_BACKGROUND_KERNELS)].reshape(-1, _KERNEL_COUNT)
        pair_sums = hessian[kernel_columns[first], kernel_columns[second]] + pair_products @ kernel_weights
        hessian[kernel_columns[first], kernel_columns[second]] = pair_sums
        hessian[kernel_columns[second], kernel_columns[first]] = pair_sums
        hessian[background_columns, background_columns] += expected[:, _CANDIDATE_WEIGHT_COUNT:].sum(axis=0)
        differences = responsibilities - mixture_weights
        gradient = np.append(
            rows.T @ differences[:, : -len(_BACKGROUND_KERNELS)].reshape(-1, _KERNEL_COUNT),
            differences[:, -len(_BACKGROUND_KERNELS) :].sum(axis=0),
        )
        step = solve_newton_step(hessian, gradient - precision @ (weights - mean))
        weights += step / max(1, np.abs(step).max())
    return TargetDensityModel(weights.round(4).tolist(), feature_means.round(4).tolist())


def _build_components(candidates: Candidates, logits: Floats) -> tuple[Floats, Mask, Mixture]:
    """Return the features, the usable mask and the kernels."""
    usable, sizes = candidates.usable, candidates.sizes
    item_count, slot_count = usable.shape
    best = np.arange(item_count), logits.argmax(axis=1)
    names = *candidates.feature_set.density_features, "margin_x", "margin_y", "is_greedy"
    features = np.ones((item_count, slot_count, _FEATURE_COUNT))
    features[..., 1] = usable_logits = np.where(usable, logits, 0)
    features[..., 2] = usable_logits - usable_logits[best][:, None]
    features[..., 3:] = candidates.features.take(
        [candidates.feature_set.columns[name] for name in names], axis=2
    )
    kernel_count = slot_count * _KERNEL_COUNT
    centres, scales = np.empty((2, item_count, 2, kernel_count + len(_BACKGROUND_KERNELS)))
    centres[..., :kernel_count] = candidates.points.transpose(0, 2, 1).repeat(_KERNEL_COUNT, axis=2)
    np.multiply(
        np.tile(_KERNEL_SCALES_PX.T, slot_count),
        candidates.scales[:, None, None],
        out=scales[..., :kernel_count],
    )
    centres[..., kernel_count:] = _BACKGROUND_KERNELS.T[:2] * sizes[..., None]
    scales[..., kernel_count:] = _BACKGROUND_KERNELS.T[2:] * sizes[..., None]
    return features, usable, Mixture.from_kernels(centres, scales, sizes, candidates.points[best])


def _compute_mixture_weights(weights: Floats, features: Floats, usable: Mask) -> Floats:
    kernel_count = usable.shape[1] * _KERNEL_COUNT
    logits = features.reshape(-1, _FEATURE_COUNT) @ weights[:_CANDIDATE_WEIGHT_COUNT].reshape(
        -1, _KERNEL_COUNT
    )
    shares = usable / np.maximum(usable.sum(axis=1, keepdims=True), 1)
    odds = np.empty((len(features), kernel_count + len(_BACKGROUND_KERNELS)))
    np.multiply(
        exponentiate_in_place(logits.clip(-30, 30, out=logits)).reshape(len(features), kernel_count),
        shares.repeat(_KERNEL_COUNT, axis=1),
        out=odds[:, :kernel_count],
    )
    odds[:, kernel_count:] = np.exp(weights[_CANDIDATE_WEIGHT_COUNT:].clip(-30, 30))
    odds *= 1 / odds.sum(axis=1, keepdims=True)
    return odds


def _sum_weighted_features(features: Floats, mixture_weights: Floats) -> Floats:
    """Return each item's sum of mixture weight × feature, in the order of the model's weights."""
    candidate_weights = mixture_weights[:, : -len(_BACKGROUND_KERNELS)].reshape(
        len(features), -1, _KERNEL_COUNT
    )
    return np.hstack(
        [
            (features.transpose(0, 2, 1) @ candidate_weights).reshape(len(features), -1),
            mixture_weights[:, -len(_BACKGROUND_KERNELS) :],
        ]
    )


@cache
def _build_prior() -> tuple[Floats, Floats]:
    """Return the mean and precision. Kernels of similar size are correlated, and a high logit favours narrow ones."""
    log_scales = np.log(_KERNEL_SCALES_PX)
    similarity = np.exp(-((log_scales[:, None] - log_scales) ** 2).sum(axis=2) / 4.5)
    width = (log_scales.sum(axis=1) - log_scales.sum(axis=1).mean()) / log_scales.sum(axis=1).std()
    covariance = np.zeros((_CANDIDATE_WEIGHT_COUNT + len(_BACKGROUND_KERNELS),) * 2)
    covariance[:_CANDIDATE_WEIGHT_COUNT, :_CANDIDATE_WEIGHT_COUNT] = np.kron(
        np.eye(_FEATURE_COUNT),
        0.15 * similarity + 0.02 * np.eye(_KERNEL_COUNT) + 0.1 * np.outer(width, width),
    )
    covariance[:_KERNEL_COUNT, :_KERNEL_COUNT] = 0.25 * (similarity + np.eye(_KERNEL_COUNT))
    covariance[_CANDIDATE_WEIGHT_COUNT:, _CANDIDATE_WEIGHT_COUNT:] = 0.25 * (
        1 + np.eye(len(_BACKGROUND_KERNELS))
    )
    mean = np.zeros(len(covariance))
    mean[_KERNEL_COUNT : 2 * _KERNEL_COUNT] = (1 - width) / 2
    mean[2 * _KERNEL_COUNT : 3 * _KERNEL_COUNT] = 0.3
    mean[_CANDIDATE_WEIGHT_COUNT:] = -1
    return mean, np.linalg.inv(covariance)
