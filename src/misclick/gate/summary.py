"""A gate's certificate, as text and as JSON values."""

from typing import Any

import msgspec

from misclick.gate.file import Cascade, CertificateInfo, GateSpec, RiskLevel
from misclick.stats.analytic_intervals import compute_wilson_interval

_LEADING_RISKS = (0.1, 0.05)
_SPEC_FIELDS = ("model", "dataset", "confidence", "items", "screens", "certifying_screens", "own_click")
_LEVEL_FIELDS = ("risk", "certified", "share", "miss_rate", "calls", "more_labels")


def describe_gate(spec: GateSpec) -> dict[str, Any]:
    """Return the certificate as JSON values."""
    info = spec.certificate or CertificateInfo()
    return {
        **{name: getattr(spec, name) for name in _SPEC_FIELDS},
        **msgspec.to_builtins(info),
        "basis": spec.basis,
        "levels": _describe_levels(spec),
        "proposed_levels": _describe_levels(spec.get_cascade(proposed=True)),
        "rounds": [
            {
                "calls": {source: count for source, (_, count) in current.counts.items()},
                "methods": current.methods,
            }
            for current in spec.rounds
        ],
        "risk_against_share": [{"risk": risk, "share": fraction} for risk, fraction in spec.outlook],
    }


def _describe_levels(cascade: Cascade) -> list[dict[str, Any]]:
    return [{name: getattr(level, name) for name in _LEVEL_FIELDS} for level in cascade.levels]


def summarise_gate(spec: GateSpec) -> str:
    """Return the certificate as text."""
    info = spec.certificate or CertificateInfo()
    lines = [
        *_format_data(spec, info),
        "",
        *_format_default_risk_levels(spec, info),
        *(line for level in spec.levels for line in _format_level(spec, info, level)),
    ]
    if sum(level.certified for level in spec.levels) > 1:
        lines.append("These levels are certified together.")
    if spec.basis == "screens":
        lines.append("This certificate is per screen, not per click. Fit the gate again for one per click.")
    if spec.proposed:
        lines.append(_format_proposed_cascade(spec.proposed))
    lines += [
        "",
        *_format_policy(spec, info),
        "",
        "If fitted for one risk:",
        "  risk  executed",
    ]
    lines += [f"{_format_percent(risk):>6} {fraction:>9.0%}" for risk, fraction in spec.outlook]
    return "\n".join(lines)


def _format_data(spec: GateSpec, info: CertificateInfo) -> list[str]:
    subject = f"Gate for {spec.model or 'an unnamed model'}"
    if not (snapshot := info.snapshot):
        return [
            f"{subject}, from {spec.items:,} labelled items on {spec.screens:,} screenshots "
            f"({spec.certifying_screens:,} held out to certify it)."
        ]
    period = f", from {snapshot.start_time} to {snapshot.end_time}" if snapshot.start_time else ""
    lines = [
        f"{subject}, from {spec.screens:,} labels on a log of {snapshot.clicks:,} clicks "
        f"({snapshot.distinct_clicks:,} distinct){period}."
    ]
    if info.later_clicks:
        lines.append(
            f"It does not cover the {info.later_clicks:,} later clicks. `misclick label` draws from them."
        )
    return lines


def _format_default_risk_levels(spec: GateSpec, info: CertificateInfo) -> list[str]:
    lines, fractions = [], dict(spec.outlook)
    if info.ungated_miss_rate is not None:
        lines.append(f"With no gate, {_format_ungated_rate(info, info.ungated_miss_rate)}.")
    if all(risk in fractions for risk in _LEADING_RISKS):
        parts = [
            f"{_format_executed_fraction(fractions[risk])} at risk {_format_percent(risk)}"
            for risk in _LEADING_RISKS
        ]
        lines += [f"A gate would execute {' and '.join(parts)}.", ""]
    return lines


def _format_ungated_rate(info: CertificateInfo, rate: float) -> str:
    """A log's rate comes from a sample that may be small, so it is given with its Wilson interval."""
    count = info.ungated_label_count
    if not info.snapshot or count == info.snapshot.clicks:
        return f"{rate:.1%} of the clicks miss"
    low, high = compute_wilson_interval(rate, count)
    interval = f"{low:.0%} to {high:.0%}"
    return f"{round(rate * count):,} of {count:,} random clicks miss (95% interval: {interval})"


def _format_level(spec: GateSpec, info: CertificateInfo, level: RiskLevel) -> list[str]:
    risk, confidence = _format_percent(level.risk), _format_percent(spec.confidence)
    if level.certified:
        lines = [
            f"Certified: with {confidence} confidence, at most {risk} of executed clicks miss.",
            f"  On similar traffic, it executes about {level.share:.0%} of the clicks, "
            f"with {level.calls:.1f} model calls per decision.",
        ]
    else:
        lines = [
            f"Risk {risk} cannot be certified at {confidence} confidence, so every click is deferred.",
            f"  {_format_remedy(info, level)}",
        ]
    if level.risk in info.unaided_risks:
        lines.append(f"  The agent meets risk {risk} unaided, so choose a lower risk to gain from a gate.")
    return lines


def _format_remedy(info: CertificateInfo, level: RiskLevel) -> str:
    if info.biased_signal:
        return (
            f"The labelled records differ from the unlabelled ones in {info.biased_signal}, so they are not a "
            "random sample. Label all of them, or a random part."
        )
    if level.more_labels and info.snapshot:
        return (
            f"It would need a higher risk, or about {level.more_labels:,} more labels from `misclick label`."
        )
    if level.more_labels:
        return f"It would need a higher risk, or more labels: about {level.more_labels:,} more screenshots."
    if info.snapshot:
        return (
            "More labels are unlikely to help: it would need a higher risk, a longer log, or better evidence."
        )
    return "Even its most confident clicks miss too often: it would need a higher risk, or better evidence."


def _format_proposed_cascade(cascade: Cascade) -> str:
    if all(source == "greedy" for current in cascade.rounds for source in current.candidate_sources):
        return "A proposed point is always deferred: judging one takes zooms, a reviewer or page evidence."
    fractions = [
        f"{_format_executed_fraction(level.share)} at risk {_format_percent(level.risk)}"
        for level in cascade.levels
    ]
    return f"Points passed to `guard.check` are certified separately: it executes {', '.join(fractions)}."


def _format_policy(spec: GateSpec, info: CertificateInfo) -> list[str]:
    reason = ", since too many labels are hit or miss without a target" if info.lacks_targets else ""
    rounds = ", then ".join(" + ".join(current.counts) for current in spec.rounds)
    return [
        "It executes "
        + (
            f"only the agent's own click{reason}."
            if spec.own_click
            else "the best candidate click, which may not be the agent's."
        ),
        f"Evidence, in order: {rounds} (calls: at most {sum(current.calls for current in spec.rounds)}).",
    ]


def _format_executed_fraction(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction else "none"


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"
