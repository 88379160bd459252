"""Derives a cell's recommendation from its tables."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from misclick.evaluation.gate_tables import LEADING_RISKS
from misclick.evaluation.tables import Row
from misclick.report.view import CellView


@dataclass(frozen=True)
class ScoreSummary:
    name: str
    auroc: float
    low: float | None
    high: float | None
    calls: int | None
    fitted: bool
    summary: str

    @property
    def is_above_random(self) -> bool:
        return (self.auroc if self.low is None else self.low) > 0.5


@dataclass(frozen=True)
class Recommendation:
    view: CellView
    recommended: ScoreSummary | None
    """`fused` if it is significantly better, otherwise the best single score, which is simpler."""
    best: ScoreSummary | None
    fused: ScoreSummary | None
    selected: ScoreSummary | None
    tied: list[ScoreSummary]
    """The single scores that are not significantly different from `best`."""

    @property
    def leading_gate_rows(self) -> list[Row]:
        """The rows of `gate_fit` for `LEADING_RISKS`, in that order."""
        rows = {row["risk"]: row for row in self.view.get_rows("gate_fit")}
        return [rows[risk] for risk in LEADING_RISKS if risk in rows]

    @property
    def unaided_risk(self) -> float | None:
        """The lowest risk that the agent meets with no gate."""
        return min((row["risk"] for row in self.view.get_rows("gate_fit") if row["unaided"]), default=None)

    @property
    def fallback_gate_row(self) -> Row | None:
        """The row of `gate_fit` with the lowest certified risk, if no leading risk is certified."""
        rows = [row for row in self.view.get_rows("gate_fit") if row["share"]]
        lowest = min(rows, key=lambda row: row["risk"], default=None)
        return lowest if lowest and lowest["risk"] > max(LEADING_RISKS) else None

    @property
    def split_dependent_gate_row(self) -> Row | None:
        """The row of `gate_risk` for a leading risk that some splits certify, although the full fit does not."""
        risks = [row["risk"] for row in self.leading_gate_rows if not row["share"]]
        rows = [row for row in self.view.get_rows("gate_risk") if row["risk"] in risks and row["certified"]]
        return max(rows, key=lambda row: row["risk"], default=None)

    @property
    def half_coverage_miss_rate(self) -> float | None:
        """The miss rate of the half of the clicks that the recommended score ranks as most confident."""
        if self.recommended is None:
            return None
        curve = self.view.tables["curves"].filter(method=self.recommended.name, curve="risk_coverage")
        return next((y for x, y in curve.select("x", "y").rows() if abs(x - 0.5) < 1e-9), None)

    @property
    def best_second_model(self) -> Row | None:
        """The row of `second_models` with the highest share at the leading risk, if it beats the model alone."""
        rows = [row for row in self.view.get_rows("second_models") if row["risk"] == LEADING_RISKS[0]]
        gains = [row for row in rows if row["share"] > row["model_alone_share"]]
        return max(gains, key=lambda row: row["share"], default=None)

    @property
    def recommendation_status(self) -> Literal["use", "guessing", "unmeasured"]:
        return (
            "unmeasured"
            if self.recommended is None
            else "use"
            if self.recommended.is_above_random
            else "guessing"
        )

    @property
    def cheaper_alternative(self) -> ScoreSummary | None:
        """The tied score with the fewest calls, if that saves any."""
        best_calls = (self.best and self.best.calls) or 0
        cheaper_scores = [
            score for score in self.tied if score.calls and score.calls < best_calls and score.is_above_random
        ]
        return min(cheaper_scores, key=lambda score: score.calls or 0, default=None)

    @property
    def unmeasured_reason(self) -> str:
        if not self.view.row["evaluated"]:
            return "no labelled item has a click"
        reasons = (row["reason"] for (_, metric), row in self.view.metrics.items() if metric == "auroc")
        return next(filter(None, reasons), "the records hold nothing that a score needs")

    @property
    def excluded_counts(self) -> dict[str, int]:
        cell = self.view.row
        counts = {
            "failed calls, left out": cell["failed"],
            "items without a label, left out": cell["items"] - cell["labelled"] - cell["failed"],
            "answers without a click, counted in the accuracy only": cell["no_click"],
            "labels that their target overrules": cell["label_conflicts"],
        }
        return {label: count for label, count in counts.items() if count}


def build_recommendation(view: CellView) -> Recommendation:
    scores = {name: _build_score_summary(view, name) for name in view.aurocs}
    best, fused = scores.get(view.row["best"]), scores.get("fused")
    comparison = view.comparisons.get("fused")
    recommended = fused if comparison and comparison["distinct"] and comparison["difference"] < 0 else best
    if fused and (not recommended or (fused.is_above_random and not recommended.is_above_random)):
        recommended = fused
    recommended = recommended or scores.get("selected")
    tied = [
        scores[name]
        for name in view.single_methods
        if view.comparisons.get(name, {}).get("distinct") is False
    ]
    return Recommendation(
        view,
        recommended,
        best,
        fused,
        scores.get("selected"),
        tied,
    )


def get_shared_note(views: list[CellView]) -> str:
    """Return the leading sentences common to every cell's note, which the page shows once."""
    notes = [(view.row["note"] or "").replace(". ", ".\0").split("\0") for view in views]
    common_prefix = takewhile(lambda sentences: len(set(sentences)) == 1, zip(*notes, strict=False))
    return " ".join(sentences[0] for sentences in common_prefix)


def _build_score_summary(view: CellView, name: str) -> ScoreSummary:
    auroc, method = view.aurocs[name], view.methods[name]
    estimate = auroc["mean"], auroc["low"], auroc["high"]
    return ScoreSummary(name, *estimate, method["calls"], method["fitted"], view.get_summary(name))
