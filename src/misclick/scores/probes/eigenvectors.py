"""The leading eigenvalues and eigenvectors of a scatter or kernel matrix."""

import numpy as np

from misclick.utils.arrays import Floats
from misclick.utils.jit import tiered_compiler

_BLOCK_SIZE = 16
_KRYLOV_VECTORS_PER_AXIS = 6
_MIN_KRYLOV_SIZE = 1_000
"""A smaller matrix is decomposed faster by a direct method."""
_MIN_SINGLE_PRECISION_RATIO = 2e-6
"""Of the smallest eigenvalue to the largest. Single precision then resolves the smallest to a few percent."""


def compute_principal_axes(
    scatter: Floats, scale: float, max_axes: int | None = None
) -> tuple[Floats, Floats]:
    """Return eigenvalues in descending order and their vectors, without those that are negligible at `scale`."""
    if max_axes and len(scatter) >= max(_MIN_KRYLOV_SIZE, 2 * _KRYLOV_VECTORS_PER_AXIS * max_axes):
        values, vectors = _run_block_lanczos(scatter.astype(np.float32), max_axes)
        # Single precision resolves only eigenvalues that are close enough to the largest.
        if values[-1] > max(1e-5 * values[0], 1e-13 * scale):
            return values.astype(np.float64), vectors.astype(np.float64)
    values, vectors = np.linalg.eigh(scatter)
    selected = np.flatnonzero(values > 1e-13 * max(scale, values[-1]))[::-1][:max_axes]
    return values[selected], vectors[:, selected]


def decompose_in_single_precision(gram: Floats) -> tuple[Floats, Floats] | None:
    """Return `compute_principal_axes` of a centred Gram matrix, or None if it is too ill-conditioned for that."""
    from scipy.linalg.lapack import spotrf

    vector = np.random.default_rng(0).standard_normal(len(gram))
    for _ in range(6):
        vector = gram @ (vector / (np.linalg.norm(vector) + 1e-300))
    largest_value = np.linalg.norm(vector)
    if not largest_value > 0:
        return None
    matrix = np.divide(gram, largest_value, dtype=np.float32)
    # Cholesky succeeds only if every eigenvalue exceeds the shift. The constant fills the null space of centring.
    shifted = matrix + np.float32(1 / len(gram))
    shifted[np.diag_indices(len(gram))] -= _MIN_SINGLE_PRECISION_RATIO
    if spotrf(shifted.T, lower=True, clean=False, overwrite_a=True)[1]:
        return None
    del shifted
    values, vectors = _decompose_without_gil(matrix)
    return values[:0:-1].astype(np.float64) * largest_value, np.ascontiguousarray(vectors[:, :0:-1])


@tiered_compiler.register_kernel(seconds_per_element=1.0)
def _decompose_without_gil(matrix: Floats) -> tuple[Floats, Floats]:
    """Always compiled: NumPy's `eigh` converts to double precision, and SciPy's holds the GIL."""
    values, vectors = np.linalg.eigh(matrix)
    return values, vectors


def _run_block_lanczos(matrix: Floats, axis_count: int) -> tuple[Floats, Floats]:
    """Return the `axis_count` leading Ritz pairs of a block Krylov subspace, with full reorthogonalisation."""
    block_count = max(_KRYLOV_VECTORS_PER_AXIS * axis_count // _BLOCK_SIZE, 20)
    basis, products = np.empty((2, block_count * _BLOCK_SIZE, len(matrix)), matrix.dtype)
    block: Floats = np.random.default_rng(0).standard_normal((_BLOCK_SIZE, len(matrix)), np.float32)
    for start in range(0, len(basis), _BLOCK_SIZE):
        # The second pass restores orthogonality where the first leaves only rounding errors.
        for _ in range(2):
            block = np.linalg.qr((block - block @ basis[:start].T @ basis[:start]).T)[0].T
        basis[start : start + _BLOCK_SIZE] = block
        products[start : start + _BLOCK_SIZE] = block = block @ matrix
    values, vectors = np.linalg.eigh(products @ basis.T)
    return values[::-1][:axis_count], basis.T @ np.ascontiguousarray(vectors[:, ::-1][:, :axis_count])
