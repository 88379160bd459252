"""A mixture density on a screen, and its level sets.

A kernel is a product of two Student-t densities. Its tails run along the row and the column of its centre,
where the target of a wrong click often is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from misclick.records.schema import Box
from misclick.stats.exponential import exponentiate_in_place
from misclick.utils.arrays import Floats, Mask
from misclick.utils.jit import tiered_compiler

_FINE_GRID_RADIUS_PX = 30.0
_VALUE_CHUNK_SIZE = 200_000
_VECTOR_BLOCK_SIZE = 32
"""A compiled loop over a multiple of this many single-precision values has no scalar remainder."""


@dataclass(frozen=True, eq=False)
class Mixture:
    """A density for each item. The screen has area 1, so the uniform density is 1.

    Attributes:
        centres: Items × axes × kernels, in pixels.
        scales: Likewise.
        heights: Items × kernels: the factor of each kernel's product of Student-t densities.
        sizes: Each item's screen size.
        grid_centres: The point of each item around which grids are densest.
    """

    centres: Floats
    scales: Floats
    heights: Floats
    sizes: Floats
    grid_centres: Floats

    @staticmethod
    def from_kernels(centres: Floats, scales: Floats, sizes: Floats, grid_centres: Floats) -> "Mixture":
        """Normalise each kernel to a mass of 1 on the screen."""
        heights = np.ones((len(centres), centres.shape[2]))
        _normalize_heights(centres, scales, sizes, heights)
        return Mixture(centres, scales, heights, sizes, grid_centres)

    def with_weights(self, weights: Floats) -> "Mixture":
        return replace(self, heights=self.heights * weights)

    def evaluate_kernels(self, points: Floats) -> Floats:
        """Return each kernel's density at one point per item."""
        return _evaluate_kernels(self.centres, self.scales, self.heights, np.ascontiguousarray(points, float))

    def evaluate_density(self, points: Floats) -> Floats:
        return self.evaluate_kernels(points).sum(axis=1)

    def compute_areas(self, cutoffs: Sequence[float], steps: int = 16) -> Floats:
        """Return cutoffs × items: the fraction of the screen at or above each cutoff. Unbiased over items."""
        positions, widths = self.build_grid(steps, np.random.default_rng(0).random((len(self.sizes), 2, 1)))
        areas = np.empty((len(cutoffs), len(self.sizes)))
        for rows, densities in self.evaluate_on_grid(positions):
            areas[:, rows] = _sum_cell_areas(densities, widths[rows], np.array(cutoffs, np.float32))
        return areas

    def iter_rectangles(self, cutoff: float, steps: int = 32) -> Iterator[list[Box]]:
        """For each item, the cells of a grid where the density reaches the cutoff, joined into boxes."""
        positions, _ = self.build_grid(steps)
        edges = (
            np.append(self.build_grid(steps, 0.0)[0], self.sizes[..., None], axis=2).round().clip(0).tolist()
        )
        for rows, densities in self.evaluate_on_grid(positions):
            for (xs, ys), density in zip(edges[rows], densities, strict=True):
                yield [(xs[x1], ys[y1], xs[x2], ys[y2]) for x1, y1, x2, y2 in _iter_blocks(density >= cutoff)]

    def build_grid(self, steps: int, offsets: Floats | float = 0.5) -> tuple[Floats, Floats]:
        """Return items × axes × steps: positions that are evenly spaced under arcsinh, and each cell's width."""
        centre = self.grid_centres[..., None]
        low, high = (
            np.arcsinh(-centre / _FINE_GRID_RADIUS_PX),
            np.arcsinh((self.sizes[..., None] - centre) / _FINE_GRID_RADIUS_PX),
        )
        exponentials = exponentiate_in_place(low + (high - low) * (np.arange(steps) + offsets) / steps)
        reciprocals = 1 / exponentials
        widths = exponentials + reciprocals
        positions = centre + _FINE_GRID_RADIUS_PX / 2 * (exponentials - reciprocals)
        return positions, widths / widths.sum(axis=2, keepdims=True)

    def evaluate_on_grid(self, positions: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield chunks of items and their density, x by y. With product kernels it is a matrix product."""
        kernel_count = self.heights.shape[1]
        padded_count = -(-kernel_count // _VECTOR_BLOCK_SIZE) * _VECTOR_BLOCK_SIZE
        step = max(1, _VALUE_CHUNK_SIZE // (2 * padded_count * positions.shape[2]))
        centres, rates, factors = np.zeros((3, len(positions), 2, padded_count), np.float32)
        centres[..., :kernel_count], rates[..., :kernel_count] = self.centres, 1 / self.scales
        factors[:, 0, :kernel_count], factors[:, 1] = self.heights, 1
        columns = positions.astype(np.float32), centres, rates, factors
        for rows in (slice(start, start + step) for start in range(0, len(positions), step)):
            axis_densities = _evaluate_axis_densities(*(column[rows] for column in columns))
            yield rows, axis_densities[:, 0] @ axis_densities[:, 1].transpose(0, 2, 1)


@tiered_compiler.register_kernel(seconds_per_element=2e-6)
def _normalize_heights(centres: Floats, scales: Floats, sizes: Floats, heights: Floats) -> None:
    for item in range(len(centres)):
        for axis in range(2):
            size = sizes[item, axis]
            for kernel in range(centres.shape[2]):
                scale, before = scales[item, axis, kernel], centres[item, axis, kernel]
                after = size - before
                norm_before, norm_after = (
                    sqrt(2 * scale * scale + before * before),
                    sqrt(2 * scale * scale + after * after),
                )
                # The mass on the screen is (before / norm_before + after / norm_after) / 2.
                heights[item, kernel] *= (2 * size * norm_before * norm_after) / (
                    scale * (before * norm_after + after * norm_before)
                )


@tiered_compiler.register_kernel(seconds_per_element=1e-6)
def _evaluate_kernels(centres: Floats, scales: Floats, heights: Floats, points: Floats) -> Floats:
    densities = np.empty(heights.shape)
    for item in range(len(centres)):
        for kernel in range(centres.shape[2]):
            x = (points[item, 0] - centres[item, 0, kernel]) / scales[item, 0, kernel]
            y = (points[item, 1] - centres[item, 1, kernel]) / scales[item, 1, kernel]
            product = (2 + x * x) * (2 + y * y)
            densities[item, kernel] = heights[item, kernel] / (product * sqrt(product))
    return densities


def _evaluate_axis_densities(positions: Floats, centres: Floats, rates: Floats, factors: Floats) -> Floats:
    """Return items × axes × positions × kernels. A few items use NumPy, which is faster than the interpreter."""
    if not tiered_compiler.is_hot:
        return _evaluate_student_t(
            positions[..., None], *(column[:, :, None] for column in (centres, rates, factors))
        )
    densities = np.empty((*positions.shape, centres.shape[2]), np.float32)
    _fill_axis_densities(densities, positions, centres, rates, factors)
    return densities


@tiered_compiler.register_kernel(seconds_per_element=2e-6)
def _fill_axis_densities(
    densities: Floats, positions: Floats, centres: Floats, rates: Floats, factors: Floats
) -> None:
    for item in range(len(positions)):
        for axis in range(2):
            for step in range(positions.shape[2]):
                position = positions[item, axis, step]
                for kernel in range(centres.shape[2]):
                    densities[item, axis, step, kernel] = _evaluate_student_t(
                        position,
                        centres[item, axis, kernel],
                        rates[item, axis, kernel],
                        factors[item, axis, kernel],
                    )


@tiered_compiler.register_helper
def _evaluate_student_t(position: Floats, centre: Floats, rate: Floats, factor: Floats) -> Floats:
    """Return `factor` times Student's t with two degrees of freedom. `rate` is the reciprocal of the scale."""
    offset = (position - centre) * rate
    squares = np.float32(2) + offset * offset
    return factor / (squares * np.sqrt(squares))


@tiered_compiler.register_kernel(seconds_per_element=2e-6)
def _sum_cell_areas(densities: Floats, widths: Floats, cutoffs: Floats) -> Floats:
    areas, row_widths = np.zeros((len(cutoffs), len(densities))), np.empty(densities.shape[2])
    for index, cutoff in enumerate(cutoffs):
        for item in range(len(densities)):
            row_widths[:] = 0
            for x in range(densities.shape[1]):
                width = widths[item, 0, x]
                for y in range(len(row_widths)):
                    row_widths[y] += width if densities[item, x, y] >= cutoff else 0.0
            for y in range(len(row_widths)):
                areas[index, item] += widths[item, 1, y] * row_widths[y]
    return areas


def _iter_blocks(is_inside: Mask) -> Iterator[tuple[int, int, int, int]]:
    """Runs along x, joined where neighbouring rows have the same run."""
    changes = np.diff(np.pad(is_inside, ((1, 1), (0, 0))), axis=0).T
    ys, xs = (indices.tolist() for indices in np.nonzero(changes))
    runs_by_row: list[list[tuple[int, int]]] = [[] for _ in range(len(changes) + 1)]
    for y, left, right in zip(ys[::2], xs[::2], xs[1::2], strict=True):
        runs_by_row[y].append((left, right))
    start_rows: dict[tuple[int, int], int] = {}
    for y, row_runs in enumerate(runs_by_row):
        runs = {run: start_rows.pop(run, y) for run in row_runs}
        for (left, right), top in start_rows.items():
            yield left, top, right, y
        start_rows = runs
