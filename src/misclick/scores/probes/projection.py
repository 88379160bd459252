"""Hidden states in the principal axes of the calibration states.

Calibration sets are usually far smaller than a state is wide. Every probe is unchanged by a rotation, so it can
work on a state's coordinates in their span and on the norm of the residual. Those take only inner
products, which one Gram matrix holds for every split.

Above `MAX_EXACT_ITEMS` calibration items, states are projected in single precision.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from misclick.records.columns import HiddenStates
from misclick.scores.probes.eigenvectors import compute_principal_axes, decompose_in_single_precision
from misclick.stats.exponential import exponentiate_in_place
from misclick.utils.arrays import FittedParameters, Floats, Ints
from misclick.utils.jit import tiered_compiler

MAX_EXACT_ITEMS = 512
"""Larger calibration sets use single-precision products and iterative solvers."""
_MAX_GRAM_BYTES = 1_200_000_000
_CHUNK_ROWS = 1_000


@dataclass(frozen=True, eq=False)
class Projection:
    """States, centred on the mean of the training states.

    Attributes:
        basis: The result of `fit_projection`.
        inputs: What the axes apply to: the inner products with the training states, if those are fewer than the
            width, and otherwise the states themselves.
        squared_norms: Of the states.
    """

    basis: FittedParameters
    inputs: Floats
    squared_norms: Floats

    @cached_property
    def coordinates(self) -> Floats:
        return _multiply_matrices(self.inputs, self.basis["axes"])

    @cached_property
    def squared_coordinates(self) -> Floats:
        return np.square(self.coordinates)

    @cached_property
    def residual(self) -> Floats:
        """The squared distance from the span."""
        return np.maximum(self.squared_norms - self.squared_coordinates.sum(axis=1), 0)

    def compute_rbf_kernel(self) -> Floats:
        """Return exp(−squared distance / width), as states × training states."""
        basis, rate = self.basis, 1 / float(self.basis["width"])
        inner = self.inputs if "rows" in basis else self.inputs @ basis["inputs"].T
        exponents = np.multiply(inner, 2 * rate, dtype=np.float64)
        exponents -= rate * basis["squared_norms"]
        exponents -= rate * self.squared_norms[:, None]
        return exponentiate_in_place(exponents)


# The five probes are given the same states one after another, and share this work.
_basis_cache: WeakKeyDictionary[HiddenStates, FittedParameters] = WeakKeyDictionary()
_projection_cache: WeakKeyDictionary[HiddenStates, Projection] = WeakKeyDictionary()


def attach_gram_matrix(hidden: HiddenStates, training_count: int) -> HiddenStates:
    """Return `hidden` with its Gram matrix, if that speeds up fits on subsets of about `training_count` items."""
    from misclick.utils.parallel import parallel_map

    (row_count, width), dtype = hidden.matrix.shape, _select_dtype(training_count)
    if training_count >= width or row_count**2 * np.dtype(dtype).itemsize > _MAX_GRAM_BYTES:
        return hidden
    # Projections do not depend on the origin, but their rounding errors do.
    matrix = np.subtract(hidden.matrix, hidden.matrix.mean(axis=0), dtype=dtype)
    if dtype is np.float64:
        return replace(hidden, gram=matrix @ matrix.T)
    gram = np.empty((row_count, row_count), dtype)

    def fill_block_row(start: int) -> None:
        rows = slice(start, start + _CHUNK_ROWS)
        gram[rows, rows] = matrix[rows] @ matrix[rows].T
        for columns in (slice(other, other + _CHUNK_ROWS) for other in range(0, start, _CHUNK_ROWS)):
            gram[rows, columns] = block = matrix[rows] @ matrix[columns].T
            gram[columns, rows] = block.T

    list(parallel_map(fill_block_row, range(0, row_count, _CHUNK_ROWS)[::-1]))
    return replace(hidden, gram=gram)


def fit_projection(hidden: HiddenStates) -> FittedParameters:
    """Return the principal axes of `hidden`, with the `variances` along them and the states' `width`.

    `points`, `inputs` and `squared_norms` describe the training states, in double precision.
    """
    if hidden in _basis_cache:
        return _basis_cache[hidden]
    count, width = len(hidden.rows), hidden.matrix.shape[1]
    basis = _fit_on_inner_products(hidden) if count < width else _fit_on_states(hidden)
    basis |= {"axes": basis["axes"].astype(_select_dtype(count), copy=False), "width": np.array(width)}
    _basis_cache[hidden] = basis
    return basis


def _fit_on_states(hidden: HiddenStates) -> FittedParameters:
    mean, states = _centre_states(hidden.matrix[hidden.rows])
    squares, axes = compute_principal_axes(states.T @ states, len(states) * float(mean @ mean))
    return {
        "mean": mean,
        "axes": axes,
        "variances": squares / len(states),
        "points": states @ axes,
        "inputs": states,
        "squared_norms": _compute_squared_norms(states),
    }


def _fit_on_inner_products(hidden: HiddenStates) -> FittedParameters:
    basis: FittedParameters = {"matrix": hidden.matrix, "rows": hidden.rows}
    count, gram = len(hidden.rows), hidden.gram
    if gram is None:
        inner, scale = _compute_centred_gram(hidden)
    else:
        inner = _gather_submatrix(hidden.rows, hidden.rows, gram).astype(np.float64, copy=False)
        basis |= {"gram": gram, "centre": inner.mean(axis=0)}
        scale, inner = np.trace(inner), centre_kernel(inner, basis["centre"])
    decomposition = decompose_in_single_precision(inner) if count > MAX_EXACT_ITEMS else None
    if decomposition is None and gram is not None and gram.dtype == np.float32:
        inner, scale = _compute_centred_gram(hidden)
    if count > MAX_EXACT_ITEMS or (gram is not None and gram.dtype == np.float32):
        # An axis with less variance, far below the probes' ridge, would magnify single-precision errors.
        scale = max(scale, 1e6 * np.trace(inner) / count)
    squares, vectors = decomposition or compute_principal_axes(inner, scale)
    return basis | {
        "axes": vectors / np.sqrt(squares).astype(vectors.dtype),
        "variances": squares / count,
        "points": vectors * np.sqrt(squares),
        "inputs": inner,
        "squared_norms": inner.diagonal().copy(),
    }


def _compute_centred_gram(hidden: HiddenStates) -> tuple[Floats, float]:
    """Return the inner products of the centred states, and the trace that they have before centring."""
    mean, states = _centre_states(hidden.matrix[hidden.rows])
    inner = states @ states.T
    return inner, float(np.trace(inner) + len(states) * mean @ mean)


def _centre_states(states: Floats) -> tuple[Floats, Floats]:
    mean = states.mean(axis=0, dtype=np.float64)
    return mean, states - mean


def project_states(basis: FittedParameters, hidden: HiddenStates) -> Projection:
    cached = _projection_cache.get(hidden)
    if cached and cached.basis["axes"] is basis["axes"]:
        return cached
    if "gram" in basis and basis["gram"] is hidden.gram:
        inputs = _gather_submatrix(hidden.rows, basis["rows"], basis["gram"])
        means = inputs.mean(axis=1, dtype=np.float64)
        squared_norms = basis["gram"][hidden.rows, hidden.rows] - 2 * means + basis["centre"].mean()
        inputs = centre_kernel(inputs, basis["centre"])
    elif "rows" in basis:
        inputs, squared_norms = _compute_inner_products(basis, hidden)
    else:
        inputs = hidden.matrix[hidden.rows] - basis["mean"]
        squared_norms = _compute_squared_norms(inputs)
    _projection_cache[hidden] = projection = Projection(basis, inputs, squared_norms)
    return projection


def centre_kernel(kernel: Floats, centre: Floats) -> Floats:
    """Centre `kernel` in place on the training items' mean. `centre` is the mean row of the training kernel."""
    kernel -= centre.astype(kernel.dtype, copy=False)
    kernel -= kernel.mean(axis=1, keepdims=True)
    return kernel


def _select_dtype(training_count: int) -> DTypeLike:
    return np.float64 if training_count <= MAX_EXACT_ITEMS else np.float32


def _multiply_matrices(left: Floats, right: Floats) -> Floats:
    """Return the product as float64, computed in the precision of `right`."""
    product: Floats = left.astype(right.dtype, copy=False) @ right
    return product.astype(np.float64, copy=False)


def _gather_submatrix(rows: Ints, columns: Ints, matrix: Floats) -> Floats:
    submatrix = np.empty((len(rows), len(columns)), matrix.dtype)
    _fill_submatrix(submatrix, rows, columns, matrix)
    return submatrix


@tiered_compiler.register_kernel(seconds_per_element=1e-6)
def _fill_submatrix(submatrix: Floats, rows: Ints, columns: Ints, matrix: Floats) -> None:
    for row in range(len(rows)):
        source, target = matrix[rows[row]], submatrix[row]
        for column in range(len(columns)):
            target[column] = source[np.uint64(columns[column])]


def _compute_inner_products(basis: FittedParameters, hidden: HiddenStates) -> tuple[Floats, Floats]:
    """Return the centred inner products of `hidden` with the training states, and its centred squared norms."""
    (mean, states), dtype = _centre_states(basis["matrix"][basis["rows"]]), basis["axes"].dtype
    states = states.astype(dtype, copy=False)
    inner, squared_norms = np.empty((len(hidden.rows), len(states)), dtype), np.empty(len(hidden.rows))
    for rows in (slice(start, start + _CHUNK_ROWS) for start in range(0, len(inner), _CHUNK_ROWS)):
        chunk = hidden.matrix[hidden.rows[rows]] - mean
        inner[rows], squared_norms[rows] = (
            chunk.astype(dtype, copy=False) @ states.T,
            _compute_squared_norms(chunk),
        )
    return inner, squared_norms


def _compute_squared_norms(vectors: Floats) -> Floats:
    return np.einsum("ij,ij->i", vectors, vectors)
