"""The gate file: JSON with a format version and a checksum. Every released format must remain readable."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from misclick.click_models.click_errors import ClickError
from misclick.click_models.target_density import TargetDensityModel
from misclick.errors import InputError
from misclick.gate.cascade import MAX_MISS_LOGIT, Stage
from misclick.gate.signals import Round
from misclick.gate.stage_deltas import decode_stage_deltas, encode_stage_deltas, list_stage_models
from misclick.records.schema import Probability

FORMAT = 2
MAX_BYTES = 8 * 2**20
MAX_LEVELS = 16
MAX_ROUNDS = 8
REGION_COVERAGE = 0.9

OpenProbability = Annotated[float, Meta(gt=0, lt=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]


class RiskLevel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The certificate for one risk. Its figures are means per click, or per screenshot in format 1."""

    risk: OpenProbability
    threshold: Annotated[float, Meta(ge=-MAX_MISS_LOGIT, le=MAX_MISS_LOGIT)] | None
    """The highest miss logit that is executed. None defers every click."""
    share: Probability
    miss_rate: Probability | None
    calls: Annotated[float, Meta(ge=0)]
    more_labels: NonNegativeInt | None = None
    """Without a certificate: the estimated number of further labels needed, or None if labels cannot help."""
    region_cutoff: Annotated[float, Meta(ge=0)] = 0.0
    reference: list[Probability] = []
    """The `p_error` of a random sample of the calibration data, which is the drift detector's reference."""
    reference_executed: list[bool] = []

    def __post_init__(self) -> None:
        if len(self.reference) != len(self.reference_executed):
            raise ValueError("reference and reference_executed differ in length")

    @property
    def certified(self) -> bool:
        return self.threshold is not None


class Cascade(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A sequence of rounds, the model of each, and the thresholds that were certified for them."""

    levels: Annotated[list[RiskLevel], Meta(min_length=1, max_length=MAX_LEVELS)]
    rounds: Annotated[list[Round], Meta(min_length=1, max_length=MAX_ROUNDS)]
    stages: list[Stage]
    centre_models: list[TargetDensityModel]
    """One per round, or none if too few labels had a target."""
    click_errors: dict[str, ClickError] | UnsetType = UNSET
    """Unset if clicks are used as they are."""

    def __post_init__(self) -> None:
        if len(self.stages) != len(self.rounds) or len(self.centre_models) not in (0, len(self.rounds)):
            raise ValueError("rounds, stages and centre_models differ in length")
        if "greedy" not in self.rounds[0].counts or self.stages[-1].margin:
            raise ValueError("the cascade must start with the greedy call, and stop at its last round")
        if (risks := [level.risk for level in self.levels]) != sorted(set(risks)):
            raise ValueError(f"the levels' risks must be strictly increasing, got {risks}")
        methods: set[str] = set()
        for current_round, stage in zip(self.rounds, self.stages, strict=True):
            methods.update(current_round.methods)
            if not methods.issuperset(stage.model.scores):
                raise ValueError("a stage uses a score that no round computes")


class LogSnapshot(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The first `clicks` clicks of a log, which are the population of a certificate."""

    clicks: NonNegativeInt
    distinct_clicks: NonNegativeInt
    start_time: str | None = None
    end_time: str | None = None


class CertificateInfo(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The data that a certificate rests on."""

    basis: Literal["log", "records"] = "records"
    """Random draws from a log, or a test per screen and per click on records."""
    snapshot: LogSnapshot | None = None
    later_clicks: NonNegativeInt = 0
    """The clicks that were logged after the snapshot, which the certificate does not cover."""
    ungated_miss_rate: Probability | None = None
    """The miss rate of the agent's own clicks with no gate. From a log, it is an estimate."""
    ungated_label_count: NonNegativeInt = 0
    """The size of the sample behind `ungated_miss_rate`."""
    unaided_risks: list[OpenProbability] = []
    """The outlook's risks that the agent meets with no gate, by the upper confidence bound on its miss rate."""
    biased_signal: str | None = None
    """A signal that differs between the labelled and unlabelled records, so that nothing is certified."""
    lacks_targets: bool = False
    """`own_click` was set because too many labels were hit or miss only."""


class GateSpec(Cascade, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A gate. The inherited fields are the cascade for the model's own click."""

    model: str | None
    dataset: str
    settings: dict[str, Any]
    confidence: OpenProbability
    own_click: bool
    items: NonNegativeInt
    screens: NonNegativeInt
    certifying_screens: NonNegativeInt
    seed: NonNegativeInt
    outlook: list[tuple[OpenProbability, Probability]]
    """Risks, each with the share that a gate fitted for that risk alone executes."""
    # Format 1 lacks these fields. UNSET is not encoded, so such a gate keeps its checksum.
    certificate: CertificateInfo | UnsetType = UNSET
    proposed: Cascade | UnsetType = UNSET
    """The cascade for a proposed point, if it differs from the gate's own."""

    @property
    def basis(self) -> Literal["screens", "records", "log", "none"]:
        """The kind of certificate: "screens" in format 1, which is not per click, and "none" without labels."""
        if self.certificate is UNSET:
            return "screens" if self.items else "none"
        return self.certificate.basis

    def get_cascade(self, proposed: bool = False) -> Cascade:
        """Return the cascade that judges a proposed point, or else the model's own click."""
        return self.proposed if proposed and self.proposed is not UNSET else self


def encode_gate(spec: GateSpec) -> bytes:
    body = msgspec.json.encode(spec)
    version = 1 if spec.basis == "screens" else FORMAT
    gate = msgspec.json.decode(body)
    if version > 1:
        encode_stage_deltas(gate)
    return (
        msgspec.json.encode({"misclick_gate": version, "sha256": compute_checksum(body), "gate": gate})
        + b"\n"
    )


def _expand_body(body: bytes) -> bytes:
    """Return the JSON of a format-2 gate with every stage in full, which is what the checksum covers."""
    gate = msgspec.json.decode(body)
    try:
        if (stage_count := len(list_stage_models(gate))) > 2 * MAX_ROUNDS:
            raise ValueError(f"a gate has at most {2 * MAX_ROUNDS} stages, got {stage_count}")
        decode_stage_deltas(gate)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"stages is malformed: {error!r}") from None
    return msgspec.json.encode(gate)


def compute_checksum(body: bytes) -> str:
    """Return the SHA-256 of the JSON values, which is independent of whitespace and key order."""
    return hashlib.sha256(json.dumps(json.loads(body, parse_int=float), sort_keys=True).encode()).hexdigest()


def is_gate(head: bytes) -> bool:
    return re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"misclick_gate"', head) is not None


class _Envelope(Struct):
    misclick_gate: Annotated[int, Meta(ge=1)]
    sha256: str = ""
    gate: msgspec.Raw = msgspec.Raw(b"null")


def read_gate_file(path: Path) -> GateSpec:
    remedy = "Give a file that `misclick gate fit` wrote."
    if not path.is_file():
        raise InputError("there is no such gate file", remedy, file=path)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"this is not a gate: it is larger than {MAX_BYTES >> 20} MiB", remedy, file=path)
    data = path.read_bytes()
    try:
        envelope = msgspec.json.decode(data.decode(json.detect_encoding(data)), type=_Envelope)
        if envelope.misclick_gate > FORMAT:
            problem = f"the gate has format {envelope.misclick_gate}, and this release reads up to {FORMAT}"
            raise InputError(problem, "Upgrade misclick.", file=path, field="misclick_gate")
        body = bytes(envelope.gate) if envelope.misclick_gate == 1 else _expand_body(bytes(envelope.gate))
        if compute_checksum(body) != envelope.sha256:
            problem = "the gate was changed after it was fitted, so its certificate no longer holds"
            raise InputError(problem, "Restore the file, or fit the gate again.", file=path, field="sha256")
        return msgspec.json.decode(body, type=GateSpec)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not a usable gate ({error})", remedy, file=path) from None
