"""Logistic regression with a Gaussian prior, by Newton's method or L-BFGS."""

from typing import NamedTuple, Protocol

import numpy as np

from misclick.stats.exponential import exponentiate_in_place
from misclick.utils.arrays import Floats, Mask

_MAX_ITERATIONS = 100
_MIN_STEP_SIZE = 1e-9


class Design(Protocol):
    """The products with a design matrix X that Newton's method needs."""

    def compute_logits(self, weights: Floats) -> Floats:
        """Return X · `weights`."""

    def sum_rows(self, row_weights: Floats) -> Floats:
        """Return Xᵀ · `row_weights`."""

    def sum_outer_products(self, row_weights: Floats) -> Floats:
        """Return Xᵀ · diag(`row_weights`) · X. Its rounding error does not move the optimum."""


class _DenseDesign(NamedTuple):
    matrix: Floats

    def compute_logits(self, weights: Floats) -> Floats:
        return self.matrix @ weights

    def sum_rows(self, row_weights: Floats) -> Floats:
        return row_weights @ self.matrix

    def sum_outer_products(self, row_weights: Floats) -> Floats:
        scaled = self.matrix * np.sqrt(row_weights)[:, None]
        return scaled.T @ scaled


class _Iterate(NamedTuple):
    weights: Floats
    logits: Floats
    odds: Floats
    """Of each row's less likely label."""
    loss: Floats


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))


def fit_logistic(features: Floats, labels: Mask, ridge: float | Floats = 1.0) -> tuple[Floats, float]:
    """Return the weights and unpenalised intercept that minimise the summed log loss plus ½·Σ ridge·weight²."""
    design = _DenseDesign(np.column_stack([features, np.ones(len(features))]))
    precision = np.diag(np.append(np.broadcast_to(ridge, features.shape[1]), 1e-9))
    weights = fit_map_weights(design, labels, np.ones(len(labels)), np.zeros(len(precision)), precision)
    return weights[:-1], float(weights[-1])


def fit_logistic_lbfgs(features: Floats, labels: Mask) -> tuple[Floats, float]:
    """Minimize the loss of `fit_logistic` with ridge 1 without a Hessian, for many uncorrelated, centred features."""
    from scipy.optimize import minimize

    design = np.column_stack([features, np.ones(len(features))])
    precision = np.append(np.ones(features.shape[1]), 1e-9)
    # The preconditioner is the Hessian's diagonal at a typical p(1 - p) of 0.02.
    scales = (precision + 0.02 * np.einsum("ij,ij->j", design, design)) ** -0.5
    design *= scales
    precision *= scales**2
    signs = np.where(labels, -1.0, 1.0)

    def compute_loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
        logits = design @ weights
        loss = np.logaddexp(0, signs * logits).sum() + weights @ (precision * weights) / 2
        return float(loss), (sigmoid(logits) - labels) @ design + precision * weights

    options = {"maxiter": 1_000, "maxcor": 30, "ftol": 1e-7}
    result = minimize(compute_loss_and_gradient, 0 * scales, jac=True, method="L-BFGS-B", options=options)
    weights = result.x * scales
    return weights[:-1], float(weights[-1])


def solve_newton_step(hessian: Floats, gradient: Floats) -> Floats:
    """Solve by Cholesky factorisation, or by LU if rounding has left `hessian` not positive definite."""
    from scipy.linalg.lapack import dposv

    _, step, status = dposv(hessian.T, gradient, lower=True)
    return np.linalg.solve(hessian, gradient) if status else np.asarray(step)


def fit_map_weights(
    design: Design,
    labels: Mask,
    row_weights: Floats,
    prior_mean: Floats,
    prior_precision: Floats,
    tolerance: float = 1e-5,
) -> Floats:
    """Return the maximum a posteriori weights. Without rows, that is `prior_mean`.

    The iteration stops when the Newton decrement is at most `tolerance` times the loss.
    """
    signs = np.where(labels, -1.0, 1.0)

    def evaluate_iterate(weights: Floats, logits: Floats) -> _Iterate:
        odds, deviations = exponentiate_in_place(-np.abs(logits)), weights - prior_mean
        losses = np.maximum(signs * logits, 0) + np.log1p(odds)
        return _Iterate(
            weights, logits, odds, row_weights @ losses + deviations @ prior_precision @ deviations / 2
        )

    point = evaluate_iterate(prior_mean, design.compute_logits(prior_mean))
    for _ in range(_MAX_ITERATIONS):
        weights, logits, odds, loss = point
        residuals = np.where(logits < 0, odds, 1) / (1 + odds) - labels
        gradient = design.sum_rows(row_weights * residuals) + prior_precision @ (weights - prior_mean)
        hessian = design.sum_outer_products(row_weights * odds / (1 + odds) ** 2) + prior_precision
        step = solve_newton_step(hessian, gradient)
        if gradient @ step <= tolerance * loss:
            return weights - step
        step_size, logit_step = 1.0, design.compute_logits(step)
        point = evaluate_iterate(weights - step, logits - logit_step)
        # On nearly separable data Newton's steps are far too short, so longer ones are tried as well.
        factor = 2.0 if point.loss < loss else 0.5
        while step_size > _MIN_STEP_SIZE:
            step_size *= factor
            trial = evaluate_iterate(weights - step_size * step, logits - step_size * logit_step)
            if not (trial.loss < point.loss or point.loss >= loss):
                break
            point = trial
    return point.weights
