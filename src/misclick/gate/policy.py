"""The gate: an immutable policy over records. Deciding imports Numba only for many records."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from misclick.gate import file
from misclick.gate.decision import Decision
from misclick.gate.evaluators import CascadeEvaluator, StarterEvaluator
from misclick.gate.file import GateSpec, RiskLevel
from misclick.gate.signals import Round
from misclick.gate.summary import describe_gate, summarise_gate
from misclick.records.cell import Cell, build_lazy_cell
from misclick.records.decoding import parse_record
from misclick.records.runs.compatibility import (
    SAMPLING_FIELDS_BY_SOURCE,
    TOKEN_SPAN_FIELD,
    TOKEN_SPAN_INPUTS,
    diff_values,
    find_conflicting_model_id,
    select_model_settings,
    suggest_profile_options,
)
from misclick.records.schema import Point, Record
from misclick.records.validation import validate_record
from misclick.stats.risk_validation import validate_risk_and_confidence
from misclick.utils.files import write_file

if TYPE_CHECKING:
    from PIL.Image import Image

    from misclick.agents.connect import Model

_ROW_CHUNK_SIZE = 2_048
_STARTER_SUMMARY = """The starter gate. It is not certified: its miss rate on your traffic is unknown.
It uses whichever evidence is present (page, zooms, samples, reviewers), and executes the best candidate click.
For a certificate, label some clicks and fit a gate."""


class Gate:
    """Executes or defers each click. It is thread-safe. `fit_gate` and `load_starter_gate` return one.

    Attributes:
        model: The model that it was fitted for, if the records named one.
        needs: The inputs that it can ask that model for.
        reviewers: The reviewers that it was fitted with. The starter gate has none, and accepts any.
        uses_page: Whether it reads page evidence.
        is_starter: Whether it was fitted on no labels, and so has no certificate.
    """

    def __init__(self, spec: GateSpec) -> None:
        self.spec = spec
        self.model, self.settings = spec.model, spec.settings
        self.levels, self.confidence = spec.levels, spec.confidence
        self.needs = frozenset(need for current in spec.rounds for need in current.model_needs)
        self.reviewers = tuple(sorted({name for current in spec.rounds for name in current.reviewers or ()}))
        self.uses_page = "page" in spec.rounds[0].needs
        self.is_starter = spec.basis == "none"

    @staticmethod
    def load(path: str | PathLike[str]) -> "Gate":
        """Read a gate file.

        Raises:
            InputError: `path` is not an intact gate file of a supported format.
        """
        return Gate(file.read_gate_file(Path(path)))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the gate to `path`.

        Raises:
            InputError: `path` exists and is not a gate file.
        """
        write_file(Path(path), file.encode_gate(self.spec), file.is_gate)

    def decide(self, record: Record | Mapping[str, Any], risk: float | None = None) -> Decision:
        """Decide on a record that has the inputs of every round.

        Args:
            record: A `Record`, or a dict in the record format.
            risk: Selects the loosest level within it. The default is the strictest level.

        Returns:
            The decision.

        Raises:
            InputError: `record` is invalid, or `risk` is not in (0, 1).
        """
        return self.decide_records([record], risk)[0]

    def decide_records(
        self, records: Iterable[Record | Mapping[str, Any]], risk: float | None = None
    ) -> list[Decision]:
        """Return the result of `decide` for each record. This is much faster than a loop."""
        validated = list(map(_validate_record, records))
        decisions = self._decide_in_chunks(build_lazy_cell(validated), risk)
        for row, record in enumerate(validated):
            if mismatch := self.find_mismatch(record.model, {}):
                click = record.greedy.click if record.greedy else None
                decisions[row] = Decision.deferred(record.id, *mismatch, click)
        return decisions

    def decide_cell(self, cell: Cell, risk: float | None = None) -> list[Decision]:
        """Return the result of `decide` for each item of `cell`."""
        model = None if cell.origin.model_from_file_name else cell.model
        if mismatch := self.find_mismatch(model, cell.origin.settings):
            clicks = [None if np.isnan(x) else (x, y) for x, y in cell.click.tolist()]
            return [
                Decision.deferred(id, *mismatch, click) for id, click in zip(cell.ids, clicks, strict=True)
            ]
        return self._decide_in_chunks(cell, risk)

    def get_rounds(self, risk: float | None = None, proposed: bool = False) -> list[Round]:
        """Return the rounds of calls, for a caller that makes them and calls `decide_round` after each."""
        return self._get_cascade(proposed).rounds

    def decide_round(
        self, record: Record, round_count: int, risk: float | None = None, proposed: bool = False
    ) -> Decision | None:
        """Decide on a record that has the inputs of the first `round_count` rounds.

        Args:
            record: The evidence so far.
            round_count: The number of completed rounds of `get_rounds`, from 1.
            risk: As for `decide`.
            proposed: Whether the greedy click is another agent's point.

        Returns:
            The decision, or None if the next round may change it. The last round always decides.
        """
        return self._compute_decisions(build_lazy_cell([record]), risk, round_count, proposed)[0]

    def ask(
        self,
        backend: "Model | None",
        screenshot: "Image | bytes | str | Path",
        instruction: str,
        click: Point | None = None,
        risk: float | None = None,
        *,
        reviewer: "Model | list[Model] | None" = None,
    ) -> Decision:
        """Make the calls that the decision needs, one round at a time.

        Args:
            backend: A backend from `connect`, or a function. None if only a reviewer is to be asked.
            screenshot: An image, its encoded bytes or its path.
            instruction: What to click.
            click: A proposed point, in screenshot pixels. The default is the model's own click.
            risk: As for `decide`.
            reviewer: A second backend or function, or a list of them. Only a `Guard` limits their time.

        Returns:
            The decision.

        Raises:
            InputError: An argument is invalid.
        """
        from misclick.gate.live import ask_and_decide

        return ask_and_decide(self, backend, screenshot, instruction, click, risk, reviewer)

    def level(self, risk: float | None = None, proposed: bool = False) -> RiskLevel | None:
        """Return the loosest level within `risk`, by default the strictest; with `proposed`, for proposed points."""
        return self._find_level(self._get_cascade(proposed), risk)

    def find_mismatch(self, model: str | None, settings: Mapping[str, Any]) -> tuple[str, str] | None:
        """Return the cause and reason if the certificate is not for `model` or these capture `settings`.

        A value that either side does not state is not compared.
        """
        if model and self.model and model != self.model:
            return "other_model", f"the gate was fitted for the model {self.model}, not {model}"
        if not settings or not self.settings:
            return None
        backend = settings.get("backend") or {}
        if model_id := find_conflicting_model_id(self.settings.get("backend") or {}, backend):
            return "other_model", f"the gate was fitted for model_id {model_id}, not {backend['model_id']}"
        sources = [source for current in self.spec.rounds for source in current.counts]
        ignored_fields = () if self.needs & TOKEN_SPAN_INPUTS else (TOKEN_SPAN_FIELD,)
        fitted, requested = select_model_settings(self.settings, settings, ignored_fields)
        for name in (name for source in sources for name in SAMPLING_FIELDS_BY_SOURCE.get(source, ())):
            fitted[name], requested[name] = self.settings.get(name), settings.get(name)
        for difference in diff_values(fitted, msgspec.json.decode(msgspec.json.encode(requested))):
            remedy = suggest_profile_options(fitted, requested)
            return (
                "other_settings",
                f"the gate was fitted for other capture settings: {difference}{remedy and '.'}{remedy}",
            )
        return None

    @cached_property
    def fingerprint(self) -> str:
        """The checksum in its file. A refit on other labels changes it."""
        return file.compute_checksum(msgspec.json.encode(self.spec))

    def summary(self) -> str:
        """Return the certificate as text."""
        return _STARTER_SUMMARY if self.is_starter else summarise_gate(self.spec)

    def to_dict(self) -> dict[str, Any]:
        """Return the certificate as JSON values."""
        description = describe_gate(self.spec)
        if self.is_starter:
            levels = [dict.fromkeys(level) | {"certified": False} for level in description["levels"]]
            return description | {"confidence": None, "levels": levels}
        return description

    def __repr__(self) -> str:
        if self.is_starter:
            return "<Starter gate, not certified>"
        risks = ", ".join(f"{level.risk:g}" for level in self.levels)
        return f"<Gate for {self.model or 'an unnamed model'} at risk {risks}>"

    def _get_cascade(self, proposed: bool) -> GateSpec:
        return self._proposed_spec if proposed else self.spec

    @cached_property
    def _proposed_spec(self) -> GateSpec:
        return msgspec.structs.replace(self.spec, **msgspec.structs.asdict(self.spec.get_cascade(True)))

    def _find_level(self, cascade: GateSpec, risk: float | None) -> RiskLevel | None:
        if risk is None:
            return cascade.levels[0]
        validate_risk_and_confidence([risk], self.confidence)
        return next((level for level in reversed(cascade.levels) if level.risk <= risk), None)

    def _compute_decisions(
        self, cell: Cell, risk: float | None, round_count: int | None = None, proposed: bool = False
    ) -> list[Decision | None]:
        cascade = self._get_cascade(proposed)
        level = self._find_level(cascade, risk)
        if self.is_starter and level:
            return StarterEvaluator(cascade, level, cell, round_count).compute_decisions()
        return CascadeEvaluator(cascade, level, cell, round_count).compute_decisions()

    def _decide_in_chunks(self, cell: Cell, risk: float | None) -> list[Decision]:
        if 0 < len(cell) <= _ROW_CHUNK_SIZE:
            return list(filter(None, self._compute_decisions(cell, risk)))
        starts = range(0, len(cell), _ROW_CHUNK_SIZE)
        chunks = (cell.take(np.arange(start, min(start + _ROW_CHUNK_SIZE, len(cell)))) for start in starts)
        return [decision for chunk in chunks for decision in self._decide_in_chunks(chunk, risk)]


def _validate_record(record: Record | Mapping[str, Any]) -> Record:
    """Return the valid record without the fields that no gate reads, which may be large."""
    if isinstance(record, Record):
        validate_record(record, set())
    else:
        record = parse_record(record)
    return msgspec.structs.replace(record, hidden=None, target=None, correct=None, tags={})
