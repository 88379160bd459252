"""Seeded splits and bootstrap intervals that keep each group of items, such as a screenshot's, together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from misclick.utils.arrays import Floats, Ints, Mask, Objects

INTERVAL_INFLATION = 2**0.5
"""Draws hold the fits fixed. In simulation this factor restores a fitted method's coverage."""
_METRIC_RANGES = {"prr": (-np.inf, 1), "ause": (0, np.inf), "rho": (-1, 1), "difference": (-1, 1)}


def draw_bootstrap_weights(screens: "GroupIndex", draws: int, seed: int, groups: Sequence[Mask] = ()) -> Ints:
    """Return weights as items × columns: a column of ones, one for each draw, and a mask for each of `groups`."""
    rng = np.random.default_rng((seed, draws))
    counts = np.ones((1 + draws, len(screens)), np.uint8)
    for draw in counts[1:]:
        draw[:] = np.bincount(rng.integers(len(screens), size=len(screens)), minlength=len(screens))
    weights = np.empty((len(screens.item_groups), 1 + draws + len(groups)), np.uint8)
    for start in range(0, len(weights), 4096):
        weights[start : start + 4096, : 1 + draws] = counts[:, screens.item_groups[start : start + 4096]].T
    for column, group in enumerate(groups, 1 + draws):
        weights[:, column] = group
    return weights


def compute_bootstrap_interval(
    metric: str, mean: float, draws: Floats, inflation: float = 1.0
) -> tuple[float, float]:
    """Return the central 95% interval, or NaNs if most draws are undefined."""
    defined = draws[~np.isnan(draws)]
    if len(defined) <= len(draws) / 2 or np.isnan(mean):
        return np.nan, np.nan
    # Resampling adds noise to every bin, and ECE counts all noise as error.
    centre = defined.mean() if metric == "ece" else mean
    # This is `np.quantile`, without most of its overhead.
    quantiles = np.interp(
        np.array([0.025, 0.975]) * (len(defined) - 1), np.arange(len(defined)), np.sort(defined)
    )
    below, above = inflation * (quantiles - centre)
    low, high = _METRIC_RANGES.get(metric, (0, 1))
    return max(mean + min(below, 0), low), min(mean + max(above, 0), high)


def compute_simultaneous_margins(differences: Floats) -> Floats:
    """Return simultaneous 95% half-widths for an array of comparisons × draws."""
    differences = differences[:, ~np.isnan(differences).any(axis=0)]
    if differences.shape[1] < 2 or not len(differences):
        return np.full(len(differences), np.nan)
    standard_deviations = differences.std(axis=1)
    deviations = np.abs(differences - differences.mean(axis=1, keepdims=True))
    return standard_deviations * np.quantile(
        (deviations / np.maximum(standard_deviations, 1e-12)[:, None]).max(axis=0), 0.95
    )


_MAX_TRAINING_ITEMS = 40_000


@dataclass(frozen=True, eq=False)
class GroupIndex:
    """The group of each item. Groups are numbered in name order, so results do not depend on row order."""

    item_groups: Ints
    sizes: Ints
    miss_rates: Floats

    @staticmethod
    def from_names(names: Objects | Ints, miss: Mask) -> "GroupIndex":
        name_list = names.tolist()
        indices = {name: index for index, name in enumerate(sorted(set(name_list)))}
        item_groups = np.array([indices[name] for name in name_list], int)
        sizes = np.bincount(item_groups)
        return GroupIndex(item_groups, sizes, np.bincount(item_groups, miss) / sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def small_sample_inflation(self) -> float:
        """The factor by which a 95% bootstrap interval is too narrow with few or uneven groups.

        It is the ratio of Student's interval to the normal one, at Kish's effective number of groups.
        """
        from scipy.special import ndtri, stdtrit

        count = max(float(self.sizes.sum()) ** 2 / max(float(self.sizes @ self.sizes), 1), 2)
        return float(stdtrit(count - 1, 0.975) / ndtri(0.975) * (count / (count - 1)) ** 0.5)

    def partition_rows(self, rows: Ints, fraction: float, seed: tuple[int, ...]) -> tuple[Ints, Ints]:
        """Partition `rows` by group, with about `fraction` of the groups in the first part.

        Systematic sampling of the groups, sorted by miss rate, balances the classes and gives each group the same
        inclusion probability.
        """
        rng = np.random.default_rng(seed)
        screens = rng.permutation(np.flatnonzero(np.bincount(self.item_groups[rows])))
        screens = screens[np.lexsort((self.sizes[screens], self.miss_rates[screens]))]
        count = max(min(round(fraction * len(screens)), len(screens) - 1), min(len(screens), 1))
        is_selected = np.zeros(len(self), bool)
        is_selected[
            screens[((np.arange(count) + rng.random()) * len(screens) / max(count, 1)).astype(int)]
        ] = True
        in_first_part = is_selected[self.item_groups[rows]]
        return rows[in_first_part], rows[~in_first_part]

    def subsample_rows(self, rows: Ints, seed: tuple[int, ...]) -> Ints:
        """Return `rows`, or the rows of a random subset of groups if there are over `_MAX_TRAINING_ITEMS`."""
        return (
            self.partition_rows(rows, _MAX_TRAINING_ITEMS / len(rows), seed)[0]
            if len(rows) > _MAX_TRAINING_ITEMS
            else rows
        )

    def build_split(self, calibration: float, seed: int, index: int) -> "Split":
        parts = self.partition_rows(np.arange(len(self.item_groups)), calibration, (seed, index, 0))
        return Split(*parts, self, (seed, index))


@dataclass(frozen=True, eq=False)
class Split:
    """A partition of a cell's rows into calibration and test rows."""

    calibration: Ints
    test: Ints
    screens: GroupIndex
    seed: tuple[int, ...]

    def partition_calibration(self, fraction: float) -> tuple[Ints, Ints]:
        """Partition the calibration rows by group, with about `fraction` of them in the first part."""
        return self.screens.partition_rows(self.calibration, fraction, (*self.seed, 1))

    def shrink_calibration(self, fraction: float) -> "Split":
        """Return a split with the same test rows and `fraction` of the calibration groups."""
        return replace(self, calibration=self.partition_calibration(fraction)[0], seed=(*self.seed, 2))

    @property
    def training_rows(self) -> Ints:
        """The half of calibration on which scores are fitted that a later stage consumes."""
        return self._calibration_halves[0]

    @property
    def holdout_rows(self) -> Ints:
        return self._calibration_halves[1]

    @cached_property
    def _calibration_halves(self) -> tuple[Ints, Ints]:
        return self.partition_calibration(0.5)
