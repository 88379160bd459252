"""`level_set`: the region where the fitted density of the target's centre exceeds a conformal cutoff."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from misclick.click_models.hit_model import HitModel
from misclick.click_models.hit_model_fitting import fit_hit_model
from misclick.click_models.mixture import Mixture
from misclick.click_models.target_density import TargetDensityModel, fit_target_density
from misclick.evaluation.prepared_cell import PreparedCell
from misclick.evaluation.tables import Row
from misclick.stats.conformal import compute_conformal_quantile
from misclick.stats.resampling import Split
from misclick.utils.arrays import Floats, Ints

_ROW_CHUNK_SIZE = 4_096
_MAX_MISS_OUTLINES, _MAX_HIT_OUTLINES, _OUTLINE_SPLITS = 150, 150, 5


@dataclass(frozen=True, eq=False)
class LevelSet:
    prepared: PreparedCell
    hit_model: HitModel
    density_model: TargetDensityModel
    conformal_rows: Ints
    """The calibration items that set the cutoff. They are disjoint from the density's training rows."""

    @staticmethod
    def from_split(prepared: PreparedCell, split: Split) -> "LevelSet":
        training_rows, conformal_rows = (
            rows[prepared.has_geometry[rows]] for rows in (split.training_rows, split.holdout_rows)
        )
        training_rows = split.screens.subsample_rows(training_rows, split.seed)
        candidates, scores = (
            prepared.candidates[training_rows],
            _select_unfitted_scores(prepared, training_rows),
        )
        hit_model = fit_hit_model(candidates, scores, prepared.outcomes[training_rows])
        centres = prepared.cell.targets.centres[training_rows]
        model = fit_target_density(candidates, hit_model.compute_logits(candidates, scores), centres)
        return LevelSet(prepared, hit_model, model, conformal_rows)

    def compute_cutoffs(self, alphas: tuple[float, ...]) -> Floats:
        """Return a density cutoff per alpha; -inf (the whole screen) if the calibration set is too small."""
        densities = np.concatenate(
            [
                [],
                *(
                    density.evaluate_density(centres)
                    for density, centres in self._iter_density_chunks(self.conformal_rows)
                ),
            ]
        )
        return np.array([-compute_conformal_quantile(-densities, alpha) for alpha in alphas])

    def measure_coverage(self, rows: Ints, alphas: tuple[float, ...]) -> Floats:
        """Return whether each region contains its target's centre, and its area, as 2 × alphas × rows."""
        cutoffs = self.compute_cutoffs(alphas)
        chunks = [
            [density.evaluate_density(centres) >= cutoffs[:, None], density.compute_areas(cutoffs.tolist())]
            for density, centres in self._iter_density_chunks(rows)
        ]
        return np.concatenate([np.empty((2, len(alphas), 0)), *chunks], axis=2)

    def build_density(self, rows: Ints) -> Mixture:
        candidates = self.prepared.candidates[rows]
        return self.density_model.build_density(
            candidates,
            self.hit_model.compute_logits(candidates, _select_unfitted_scores(self.prepared, rows)),
        )

    def _iter_density_chunks(self, rows: Ints) -> Iterator[tuple[Mixture, Floats]]:
        centres = self.prepared.cell.targets.centres
        for start in range(0, len(rows), _ROW_CHUNK_SIZE):
            chunk = rows[start : start + _ROW_CHUNK_SIZE]
            yield self.build_density(chunk), centres[chunk]


def build_outline_rows(prepared: PreparedCell, p_miss: Floats) -> Iterator[Row]:
    """Yield the 90% regions of the most confident misses and of some hits, each from a split that tests it.

    Items with a screenshot path come first, since the report can display them.
    """
    order = np.lexsort((p_miss, ~prepared.cell.images.astype(bool)))
    order = order[prepared.has_geometry[order]]
    miss_rows, hit_rows = order[prepared.miss[order]], order[~prepared.miss[order]]
    step = len(hit_rows) // _MAX_HIT_OUTLINES + 1 if not prepared.cell.images[hit_rows].any() else 1
    pending_rows = np.append(miss_rows[:_MAX_MISS_OUTLINES], hit_rows[::step][:_MAX_HIT_OUTLINES])
    for index in range(min(_OUTLINE_SPLITS, prepared.config.splits)):
        split = prepared.build_split(index)
        is_test_row = np.isin(pending_rows, split.test)
        if is_test_row.any():
            region = LevelSet.from_split(prepared, split)
            shapes = region.build_density(pending_rows[is_test_row]).iter_rectangles(
                region.compute_cutoffs((0.1,))[0]
            )
            for id, rectangles in zip(prepared.cell.ids[pending_rows[is_test_row]], shapes, strict=True):
                yield from (
                    {"id": id, "x1": x1, "y1": y1, "x2": x2, "y2": y2} for x1, y1, x2, y2 in rectangles
                )
        pending_rows = pending_rows[~is_test_row]


def _select_unfitted_scores(prepared: PreparedCell, rows: Ints) -> dict[str, Floats]:
    return {name: values[rows] for name, values in prepared.unfitted_scores.items()}
