"""Probes on the hidden state, fitted on labelled items. Each works in their span."""

import numpy as np

from misclick.records.cell import Cell
from misclick.scores.probes import mlp
from misclick.scores.probes.eigenvectors import compute_principal_axes
from misclick.scores.probes.projection import (
    MAX_EXACT_ITEMS,
    Projection,
    centre_kernel,
    fit_projection,
    project_states,
)
from misclick.scores.probes.robust_covariance import Gaussian, fit_robust_gaussian
from misclick.scores.registry import method
from misclick.stats.logistic import fit_logistic, fit_logistic_lbfgs, sigmoid
from misclick.utils.arrays import FittedParameters, Floats, Mask

_NEEDS = {"hidden"}


def _fit_classes(cell: Cell, miss: Mask) -> FittedParameters:
    basis = fit_projection(cell.hidden)
    points = basis["points"]
    hit_mean = points[~miss].mean(axis=0)
    # The pooled covariance is the total one, diagonal here, minus the outer product of `between`.
    between = (points[miss].mean(axis=0) - hit_mean) * np.sqrt(miss.var())
    return basis | {"hit_mean": hit_mean, "between": between}


def _compute_mahalanobis(
    fitted: FittedParameters, projection: Projection, mean: Floats, between: Floats
) -> Floats:
    total = fitted["variances"].sum()
    ridge = 1e-4 * max(total - between @ between, 1e-6 * total, 1e-30) / fitted["width"]
    precision = 1 / (fitted["variances"] + ridge)
    coordinates, weighted_mean, weighted_between = (
        projection.coordinates,
        precision * mean,
        precision * between,
    )
    distances = (
        projection.squared_coordinates @ precision - 2 * (coordinates @ weighted_mean) + mean @ weighted_mean
    )
    # Sherman–Morrison
    correction = (coordinates @ weighted_between - mean @ weighted_between) ** 2 / (
        1 - between @ weighted_between
    )
    return distances + correction + projection.residual / ridge


@method(family="density", needs=_NEEDS, fit=_fit_classes)
def mahalanobis(fitted: FittedParameters, cell: Cell) -> Floats:
    """Squared distance from the mean of the hits, under the pooled within-class covariance."""
    return _compute_mahalanobis(
        fitted, project_states(fitted, cell.hidden), fitted["hit_mean"], fitted["between"]
    )


@method(family="density", needs=_NEEDS, fit=_fit_classes)
def mahalanobis_rmd(fitted: FittedParameters, cell: Cell) -> Floats:
    """`mahalanobis` minus the same distance from all calibration items."""
    zero = np.zeros_like(fitted["hit_mean"])
    return mahalanobis(fitted, cell) - _compute_mahalanobis(
        fitted, project_states(fitted, cell.hidden), zero, zero
    )


def _fit_rde(cell: Cell, miss: Mask) -> FittedParameters:
    fitted = dict(fit_projection(cell.hidden))
    kernel = Projection(fitted, fitted["inputs"], fitted["squared_norms"]).compute_rbf_kernel()
    fitted["kernel_centre"] = kernel.mean(axis=0)
    centred = centre_kernel(kernel, fitted["kernel_centre"])
    values, vectors = compute_principal_axes(centred, len(kernel), max_axes=min(100, int(np.sum(~miss)) // 2))
    components = vectors * np.sqrt(values)
    robust = fit_robust_gaussian(components[~miss]) if len(values) else Gaussian(values, np.eye(0))
    return fitted | {
        "kernel_axes": vectors / np.sqrt(values),
        "location": robust.mean,
        "whitener": robust.whitener,
    }


@method(family="density", needs=_NEEDS, fit=_fit_rde)
def mahalanobis_rde(fitted: FittedParameters, cell: Cell) -> Floats:
    """Robust squared distance from the hits, after RBF kernel PCA."""
    kernel = centre_kernel(project_states(fitted, cell.hidden).compute_rbf_kernel(), fitted["kernel_centre"])
    return Gaussian(fitted["location"], fitted["whitener"]).compute_squared_distances(
        kernel @ fitted["kernel_axes"]
    )


def _fit_sep(cell: Cell, miss: Mask) -> FittedParameters:
    basis = fit_projection(cell.hidden)
    points = basis["points"]
    weights, intercept = (fit_logistic_lbfgs if len(miss) > MAX_EXACT_ITEMS else fit_logistic)(points, miss)
    return basis | {"weights": weights, "intercept": np.array(intercept)}


@method(family="density", needs=_NEEDS, fit=_fit_sep)
def sep(fitted: FittedParameters, cell: Cell) -> Floats:
    """P(miss) from logistic regression on the hidden state."""
    return sigmoid(project_states(fitted, cell.hidden).coordinates @ fitted["weights"] + fitted["intercept"])


def _compute_mlp_inputs(variances: Floats, coordinates: Floats) -> Floats:
    """Return the coordinates with the leading axes damped, which would otherwise dominate a short training."""
    if not len(variances):
        return coordinates
    damped = variances + variances.mean()
    inputs = np.empty(coordinates.shape, np.float32)
    return np.multiply(coordinates, (damped * (variances / damped).mean()) ** -0.5, out=inputs)


def _fit_saplma(cell: Cell, miss: Mask) -> FittedParameters:
    basis = fit_projection(cell.hidden)
    return basis | {
        "parameters": mlp.train_mlp(_compute_mlp_inputs(basis["variances"], basis["points"]), miss)
    }


@method(family="density", needs=_NEEDS, fit=_fit_saplma)
def saplma(fitted: FittedParameters, cell: Cell) -> Floats:
    """P(miss) from a three-layer ReLU network on the hidden state."""
    inputs = _compute_mlp_inputs(fitted["variances"], project_states(fitted, cell.hidden).coordinates)
    return mlp.predict_mlp(fitted["parameters"], inputs)
