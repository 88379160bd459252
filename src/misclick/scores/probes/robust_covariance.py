"""The minimum-covariance-determinant estimate (Rousseeuw and Van Driessen, 1999), from fixed starts."""

from typing import NamedTuple

import numpy as np

from misclick.utils.arrays import Floats, Ints, Mask


class Gaussian(NamedTuple):
    mean: Floats
    whitener: Floats

    def compute_squared_distances(self, points: Floats) -> Floats:
        whitened = (points - self.mean) @ self.whitener
        return np.einsum("ij,ij->i", whitened, whitened)


def fit_robust_gaussian(points: Floats) -> Gaussian:
    """Fit the half of `points` with the smallest covariance determinant, then refit on all of its inliers."""
    from scipy.special import chdtr, chdtri

    count, width = points.shape
    support_size = min(count, (count + width + 2) // 2)
    standard_deviation = points.std(axis=0) + 1e-300
    starts = (
        _fit_gaussian(points).compute_squared_distances(points),
        (((points - np.median(points, axis=0)) / standard_deviation) ** 2).sum(axis=1),
    )
    fits = [_run_concentration_steps(points, np.argsort(start)[:support_size]) for start in starts]
    best_fit = max(fits, key=lambda fit: np.log(fit.whitener.diagonal()).sum())
    # A normal sample's central part is narrower than the whole, by this factor.
    shrinkage = chdtr(width + 2, chdtri(width, 1 - support_size / count)) * count / support_size
    is_inlier: Mask = best_fit.compute_squared_distances(points) * shrinkage < chdtri(width, 0.025)
    return _fit_gaussian(points[is_inlier]) if is_inlier.sum() > width else best_fit


def _run_concentration_steps(points: Floats, members: Ints) -> Gaussian:
    for _ in range(30):
        fit = _fit_gaussian(points[members])
        nearest = np.argsort(fit.compute_squared_distances(points))[: len(members)]
        if np.array_equal(np.sort(nearest), np.sort(members)):
            break
        members = nearest
    return fit


def _fit_gaussian(points: Floats) -> Gaussian:
    from scipy.linalg.lapack import dtrtri

    mean = points.mean(axis=0)
    centred = points - mean
    covariance = centred.T @ centred / len(points)
    # Items that share a state can leave it singular.
    covariance += np.eye(len(mean)) * (1e-12 * np.trace(covariance) + 1e-30)
    return Gaussian(mean, dtrtri(np.linalg.cholesky(covariance).T)[0])
