"""The data that all splits of one cell share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from misclick.click_models.candidates import Candidates, build_candidates
from misclick.evaluation.config import EvaluationConfig
from misclick.records.cell import Cell
from misclick.records.columns import HiddenStates
from misclick.records.schema import Record
from misclick.scores.agreement import compute_distances
from misclick.scores.discovery import (
    build_method_input,
    compute_unfitted_scores,
    get_all_methods,
    get_cell_methods,
)
from misclick.scores.probes.projection import attach_gram_matrix
from misclick.scores.registry import COMBINED_METHODS, Method
from misclick.stats.resampling import GroupIndex, Split
from misclick.utils.arrays import FittedParameters, Floats, Ints, Mask
from misclick.utils.parallel import can_fork_per_job

_MAX_CHUNK_ROWS, _MAX_KERNEL_ENTRIES = 2_048, 3_000_000
"""Limits on the rows that probes score at once, and on those rows times the calibration items."""
_MAX_FORK_ITEMS = 10_000


@dataclass(frozen=True, eq=False)
class PreparedCell:
    cell: Cell
    """The labelled items that have a click, in an order that does not depend on the file's."""
    unlabelled_cell: Cell
    """The same items without labels: the only input that a method receives."""
    config: EvaluationConfig
    methods: dict[str, Method]
    """The methods to evaluate, available or not, excluding `COMBINED_METHODS`."""
    unfitted_scores: dict[str, Floats]
    """The scores that need no fitting."""
    probes: list[Method]
    """The available methods that need fitting."""

    @staticmethod
    def from_cell(
        full_cell: Cell,
        config: EvaluationConfig,
        unfitted_scores: dict[str, Floats] | None = None,
        use_gram: bool = True,
    ) -> "PreparedCell":
        """Select the labelled clicks of `full_cell` and compute the scores that need no fitting.

        Args:
            full_cell: All items of the cell.
            config: The evaluation's options.
            unfitted_scores: Those of an earlier call with the same `full_cell` and `config`.
            use_gram: Whether probes will score this cell's own items often enough to repay a Gram matrix.
        """
        cell = full_cell.take_by_id(full_cell.labelled & full_cell.clicked)
        methods = get_cell_methods(cell)
        if requested := set(config.methods or ()) - set(COMBINED_METHODS):
            methods = {
                name: methods[name] for name in methods if name in requested or name == config.disk_score
            }
        if unfitted_scores is None:
            unfitted_scores = compute_unfitted_scores(cell, methods.values(), config.options)
        unfitted_scores = {
            name: scores for name, scores in unfitted_scores.items() if not np.isnan(scores).all()
        }
        unlabelled_cell = build_method_input(cell, config.options)
        probes = [
            method
            for method in methods.values()
            if method.fit and not method.get_unavailable_reason(unlabelled_cell)
        ]
        if probes:
            hidden = _reorder_hidden_states(unlabelled_cell.hidden)
            if use_gram:
                hidden = attach_gram_matrix(hidden, round(len(cell) * config.calibration))
            unlabelled_cell = replace(unlabelled_cell, hidden=hidden)
        return PreparedCell(cell, unlabelled_cell, config, methods, unfitted_scores, probes)

    @cached_property
    def miss(self) -> Mask:
        return ~self.cell.hit

    @cached_property
    def errors(self) -> Floats:
        """Distance from each click to its target's centre; NaN if either is missing."""
        return compute_distances(self.cell.click, self.cell.targets.centres)

    @cached_property
    def has_geometry(self) -> Mask:
        """Items with a click, a target and the screen's size."""
        return ~np.isnan(self.errors + self.cell.diagonals)

    @cached_property
    def candidates(self) -> Candidates:
        return build_candidates(self.unlabelled_cell)

    @cached_property
    def outcomes(self) -> Floats:
        return self.candidates.compute_outcomes(self.cell)

    @cached_property
    def severity(self) -> Floats:
        return np.log1p(self.errors / self.cell.targets.sides)

    @cached_property
    def screens(self) -> GroupIndex:
        return GroupIndex.from_names(self.cell.screens, self.miss)

    @property
    def may_fork(self) -> bool:
        """Whether splits may run in forked processes: large cells use threads, and user probes may not be fork-safe."""
        return len(self.cell) <= _MAX_FORK_ITEMS and all(probe.is_builtin for probe in self.probes)

    @property
    def split_bytes(self) -> int:
        """Estimated peak memory of evaluating one split."""
        calibration_count, width = self._calibration_count, self.unlabelled_cell.hidden.matrix.shape[1]
        return (
            1
            + 600 * len(self.cell)
            + 80 * calibration_count * min(calibration_count, width) * bool(self.probes)
        )

    def build_split(self, index: int) -> Split:
        return self.screens.build_split(self.config.calibration, self.config.seed, index)

    def fit_probes(self, rows: Ints) -> dict[str, FittedParameters]:
        """Fit the probes on `rows`, omitting those with too little data."""
        items = self._probe_input.take(rows) if self.probes else self.unlabelled_cell
        fits = {probe.name: probe.fit_parameters(items, self.miss[rows]) for probe in self.probes}
        return {name: fitted for name, fitted in fits.items() if fitted is not None}

    def apply_probes(self, fits: dict[str, FittedParameters], rows: Ints) -> dict[str, Floats]:
        """Return each probe's scores for every item, NaN outside `rows`."""
        scores = {name: np.full(len(self.cell), np.nan) for name in fits}
        chunk_size = min(max(_MAX_KERNEL_ENTRIES // max(self._calibration_count, 1), 256), _MAX_CHUNK_ROWS)
        for start in range(0, len(rows) if fits else 0, chunk_size):
            items = self._probe_input.take(chunk := rows[start : start + chunk_size])
            for name, fitted in fits.items():
                scores[name][chunk] = self.methods[name].compute_scores(items, fitted, self.config.options)
        return scores

    @property
    def _calibration_count(self) -> int:
        return round(len(self.cell) * self.config.calibration)

    @cached_property
    def _probe_input(self) -> Cell:
        """Built-in probes read only the hidden states, and a cell without responses is faster to index."""
        if not all(probe.is_builtin for probe in self.probes):
            return self.unlabelled_cell
        return replace(
            Cell.from_records(Record(id=id) for id in self.cell.ids), hidden=self.unlabelled_cell.hidden
        )


def can_fork_per_cell(jobs: Sequence[Sequence[Cell]]) -> bool:
    """Return whether `fork_map` can run these jobs, each of which prepares its cells and holds them in memory."""
    job_bytes = (
        sum(8 * len(cell) ** 2 + 12 * cell.hidden.matrix.size + 20_000 * len(cell) for cell in cells)
        for cells in jobs
    )
    are_methods_builtin = all(method.is_builtin for method in get_all_methods().values())
    return are_methods_builtin and can_fork_per_job(len(jobs), max(job_bytes, default=0))


def _reorder_hidden_states(hidden: HiddenStates) -> HiddenStates:
    """Store hidden states in item order: matrix products round by row position, and MLP training amplifies that."""
    present = hidden.rows >= 0
    return HiddenStates(hidden.matrix[hidden.rows[present]], np.where(present, present.cumsum() - 1, -1))
