"""The perturbations that work on arrays of RGB pixels, without the GIL. Importing this module loads Numba."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from misclick.utils.arrays import Pixels
from misclick.utils.jit import compile_cached

_SATURATION, _NOISE_SIGMA = np.float32(1.3), 8
_CHUNK_SIZE = 2**20
"""Channel values per draw of random bits, which bounds the temporary array. Must be a multiple of 4."""


def increase_saturation(pixels: Pixels) -> Pixels:
    """Return the same pixels as `ImageEnhance.Color` at 1.3 in Pillow 13."""
    result = np.empty(pixels.shape, np.uint8)
    _extrapolate_from_luma(pixels.reshape(-1), result.reshape(-1))
    return result


@compile_cached(nogil=True)
def _extrapolate_from_luma(values: Pixels, result: Pixels) -> None:
    for pixel in range(len(values) // 3):
        start = 3 * pixel
        # ITU-R 601-2 in 16-bit fixed point.
        weighted_sum = 19_595 * values[start] + 38_470 * values[start + 1] + 7_471 * values[start + 2]
        luma = np.float32(np.int32(weighted_sum + 2**15) >> 16)
        for channel in range(3):
            value = luma + _SATURATION * (np.float32(values[start + channel]) - luma)
            result[start + channel] = min(max(int(value + np.float32(0.5)), 0), 255)


def add_gaussian_noise(pixels: Pixels, seed: int) -> Pixels:
    """Return `pixels` plus rounded Gaussian noise, clipped to the range 0 to 255."""
    bit_generator = np.random.PCG64(seed)
    values, result = pixels.reshape(-1), np.empty(pixels.size, np.uint8)
    for start in range(0, len(values), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        indices = bit_generator.random_raw(math.ceil(len(values[chunk]) / 4)).view(np.uint16)
        _add_quantiles(values[chunk], _compute_noise_quantiles(), indices, result[chunk])
    return result.reshape(pixels.shape)


@compile_cached(nogil=True)
def _add_quantiles(
    values: Pixels,
    quantiles: NDArray[np.int8],
    indices: NDArray[np.uint16],
    result: Pixels,
) -> None:
    for index in range(len(values)):
        result[index] = min(max(np.int32(values[index]) + quantiles[indices[index]], 0), 255)


@cache
def _compute_noise_quantiles() -> NDArray[np.int8]:
    """Return the rounded Gaussian's quantiles. Indexing them with 16 random bits is faster than sampling."""
    levels = range(-5 * _NOISE_SIGMA, 5 * _NOISE_SIGMA + 1)
    cdf = [(1 + math.erf((level + 0.5) / _NOISE_SIGMA / math.sqrt(2))) / 2 for level in levels]
    return (np.searchsorted(cdf, (np.arange(2**16) + 0.5) / 2**16) + levels[0]).astype(np.int8)
