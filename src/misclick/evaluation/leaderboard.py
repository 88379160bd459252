"""Builds one cell's per-method tables from the means over its splits."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from misclick.click_models.candidates import CLICK_SOURCES
from misclick.evaluation.groups import MAX_GROUPS, BreakdownGroup
from misclick.evaluation.per_split.metrics import CALIBRATION_FRACTIONS, MetricKey, SplitMeans
from misclick.evaluation.prepared_cell import PreparedCell
from misclick.evaluation.tables import Row
from misclick.records.cell import Cell
from misclick.records.inputs import CallSource, count_calls, count_reviewer_calls
from misclick.scores.registry import COMBINED_METHODS
from misclick.stats.analytic_intervals import compute_auroc_interval, compute_rate_interval
from misclick.stats.metrics import CURVE_FRACTIONS, METRICS, get_undefined_reason
from misclick.stats.ranking import select_best_by_auroc
from misclick.stats.resampling import (
    INTERVAL_INFLATION,
    GroupIndex,
    compute_bootstrap_interval,
    compute_simultaneous_margins,
)
from misclick.utils.arrays import Floats, Ints

SINGLE_SCREEN_REASON = "a split needs two or more screenshots"
_CANNOT_FIT_REASON = "most splits have fewer than three hits or three misses to fit on"


class Leaderboard:
    def __init__(self, prepared: PreparedCell, means: SplitMeans[MetricKey]) -> None:
        self._prepared, self._means, self._config = prepared, means, prepared.config
        self._single_methods = [name for name in prepared.methods if not self._get_unavailable_reason(name)]
        self._included_methods = list(
            filter(self._config.includes_method, (*prepared.methods, *COMBINED_METHODS))
        )
        self._available_methods = [
            name for name in self._included_methods if not self._get_unavailable_reason(name)
        ]
        self._aurocs = {name: self._get_metric_values(name, "auroc") for name in self._available_methods}
        self.best = select_best_by_auroc(
            {name: self._aurocs[name][0] for name in self._single_methods if name in self._aurocs}
        )

    def build_method_rows(self) -> Iterator[Row]:
        for name in self._included_methods:
            method, reason = self._prepared.methods.get(name), self._get_unavailable_reason(name)
            complete, missing = self._means.get(("complete", name), 2)
            yield {
                "method": name,
                "family": method.family if method else "combined",
                "fitted": not method or method.fit is not None,
                "calls": self._count_method_calls(name),
                "available": reason is None,
                "reason": reason,
                "missing_share": missing,
                "auroc_complete": complete if name in self._aurocs and self._aurocs[name][0] >= 0 else None,
            }

    def build_metric_rows(self) -> Iterator[Row]:
        """Yield a row per method and metric. An explicitly requested method has rows even if unavailable."""
        for name in self._included_methods if self._config.methods else self._available_methods:
            for metric in METRICS:
                mean, *draws = self._get_metric_values(name, metric)[: 1 + self._config.draws]
                low, high = compute_bootstrap_interval(
                    metric, mean, np.array(draws), self._get_interval_inflation(name)
                )
                yield {
                    "method": name,
                    "metric": metric,
                    "mean": mean,
                    "low": low,
                    "high": high,
                    "splits": self._count_splits(name, metric),
                    "reason": self._get_undefined_reason(name, metric) if np.isnan(mean) else None,
                }

    def build_comparison_rows(self) -> Iterator[Row]:
        if self.best is None:
            return
        others = [name for name, values in self._aurocs.items() if name != self.best and values[0] >= 0]
        columns = 1 + self._config.draws
        differences = np.array([self._aurocs[self.best] - self._aurocs[name] for name in others], ndmin=2)
        margins = compute_simultaneous_margins(differences[: len(others), 1:columns])
        for name, difference, margin in zip(others, differences[:, :1].ravel(), margins, strict=True):
            margin *= max(self._get_interval_inflation(self.best), self._get_interval_inflation(name))
            yield {
                "best": self.best,
                "method": name,
                "difference": difference,
                "low": difference - margin,
                "high": difference + margin,
                "distinct": None if np.isnan(margin) else bool(abs(difference) > margin + 1e-12),
            }

    def build_method_pair_rows(self) -> Iterator[Row]:
        measured = [name for name, values in self._aurocs.items() if values[0] >= 0]
        for first, second in combinations(measured, 2):
            differences = (self._aurocs[first] - self._aurocs[second])[: 1 + self._config.draws]
            inflation = max(map(self._get_interval_inflation, (first, second)))
            low, high = compute_bootstrap_interval("difference", differences[0], differences[1:], inflation)
            yield {
                "method_a": first,
                "method_b": second,
                "difference": differences[0],
                "low": low,
                "high": high,
            }

    def get_fitted_scores(self) -> dict[str, Floats]:
        """Return each fitted method's P(miss) per click, averaged over the splits that tested the click."""
        return {
            name: self._means["p_miss", name]
            for name in self._available_methods
            if name not in self._prepared.unfitted_scores and ("p_miss", name) in self._means
        }

    def build_breakdown_rows(self, labelled: Cell, groups: list[BreakdownGroup]) -> Iterator[Row]:
        """Yield a row per group and method. `groups` index `labelled`, which includes items without a click."""
        screens = GroupIndex.from_names(labelled.screens, labelled.hit).item_groups
        scores = {
            name: self._means.get(("p_miss", name), len(self._prepared.cell))
            for name in self._available_methods
        } | self._prepared.unfitted_scores
        for column, group in enumerate(groups, 1 + self._config.draws):
            low, high = compute_rate_interval(labelled.hit[group.members], screens[group.members])
            row = {
                "by": group.by,
                "value": group.value,
                "items": int(group.members.sum()),
                "accuracy": labelled.hit[group.members].mean(),
                "accuracy_low": low,
                "accuracy_high": high,
                "evaluated": int(labelled.clicked[group.members].sum()),
            }
            click_rows = np.flatnonzero(group.members[labelled.clicked])
            yield from [
                row | self._estimate_group_auroc(name, column, click_rows, scores[name])
                for name in self._available_methods
            ] or [row]

    def _estimate_group_auroc(self, name: str, column: int, rows: Ints, scores: Floats) -> Row:
        auroc, prepared = self._aurocs[name][column], self._prepared
        if name not in prepared.unfitted_scores:
            # With few splits, some items are never tested.
            rows = rows[~np.isnan(scores[rows])]
        low, high = compute_auroc_interval(
            auroc,
            scores[rows],
            prepared.miss[rows],
            prepared.screens.item_groups[rows],
            self._get_fit_inflation(name),
        )
        return {"method": name, "auroc": auroc, "auroc_low": low, "auroc_high": high}

    def build_curve_rows(self) -> Iterator[Row]:
        for name in (*self._available_methods, "oracle"):
            for curve, metric in (
                ("risk_coverage", "aurc"),
                ("sparsification", "ause"),
                ("reliability", "ece"),
            ):
                if (curve, name) not in self._means or (
                    name != "oracle" and not self._get_metric_values(name, metric)[0] >= 0
                ):
                    continue
                xs, ys = CURVE_FRACTIONS, self._means[curve, name]
                if curve == "reliability":
                    # Drop bins with a mean count under 1: their estimates are noise.
                    xs, ys = ys[1:, ys[0] >= 1] / ys[0, ys[0] >= 1]
                points = zip(xs.tolist(), ys.tolist(), strict=True)
                yield from ({"method": name, "curve": curve, "x": x, "y": y} for x, y in points if y >= 0)

    def build_calibration_size_rows(self) -> Iterator[Row]:
        for name in self._available_methods:
            if ("size", name) in self._means:
                (items, aurocs), counts = self._means["size", name], self._means.counts["size", name][1]
                for fraction_index in range(len(CALIBRATION_FRACTIONS)):
                    if counts[fraction_index] and 2 * counts[fraction_index] >= counts[-1]:
                        yield {
                            "method": name,
                            "calibration_items": items[fraction_index],
                            "auroc": aurocs[fraction_index],
                        }

    def _get_metric_values(self, name: str, metric: str) -> Floats:
        """Return a value per column of bootstrap weights; NaN where it is undefined in over half of the splits."""
        if ("metrics", name) not in self._means:
            return np.full(1 + self._config.draws + MAX_GROUPS, np.nan)
        row = METRICS.index(metric)
        has_enough_splits = 2 * self._means.counts["metrics", name][row] >= self._config.splits
        return np.where(has_enough_splits & has_enough_splits[0], self._means["metrics", name][row], np.nan)

    def _count_splits(self, name: str, metric: str) -> int:
        counts = self._means.counts.get(("metrics", name))
        return 0 if counts is None else int(counts[METRICS.index(metric), 0])

    def _get_interval_inflation(self, name: str) -> float:
        return self._get_fit_inflation(name) * self._prepared.screens.small_sample_inflation

    def _get_fit_inflation(self, name: str) -> float:
        return 1.0 if name in self._prepared.unfitted_scores else INTERVAL_INFLATION

    def _count_method_calls(self, name: str) -> int | None:
        """Return the model calls per item, or None for an imported score."""
        methods = [
            self._prepared.methods[method_name]
            for method_name in (self._single_methods if name in COMBINED_METHODS else [name])
        ]
        cell = self._prepared.cell
        sources: set[CallSource] = set().union(*(method.sources for method in methods))
        if name == "fused":
            sources.update(source for source in CLICK_SOURCES if getattr(cell, source).answered.any())
        if not sources or any(method.family == "imported" or method.imported_scores for method in methods):
            return None
        needs = {need for method in methods for need in method.needs}
        if name == "fused" and cell.reviewers:
            needs.add("reviewers")
        return count_calls(sources, cell) + count_reviewer_calls(needs, cell)

    def _get_unavailable_reason(self, name: str) -> str | None:
        prepared = self._prepared
        if not len(prepared.cell):
            return "no labelled item has a click"
        if name == "fused" and prepared.cell.greedy.clicked.any():
            return None
        if name in COMBINED_METHODS:
            return None if self._single_methods else "needs another method that is available"
        method = prepared.methods[name]
        if name in prepared.unfitted_scores or method in prepared.probes:
            return None
        return method.get_unavailable_reason(prepared.unlabelled_cell) or "it gave no item a score"

    def _get_undefined_reason(self, name: str, metric: str) -> str:
        prepared = self._prepared
        if reason := self._get_unavailable_reason(name) or get_undefined_reason(
            metric, prepared.miss, prepared.severity
        ):
            return reason
        if len(prepared.screens) < 2:
            return SINGLE_SCREEN_REASON
        if metric in ("ece", "brier") or 2 * self._count_splits(name, "aurc") < self._config.splits:
            return _CANNOT_FIT_REASON
        return "most splits have too few hits or misses to test on"
