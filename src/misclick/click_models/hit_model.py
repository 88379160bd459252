"""P(hit) of a candidate: a small network over its features, plus linear terms for the item's scores.

The starter model ships with the package. Fitting keeps its hidden layer, and takes its output as the prior.
"""

from collections.abc import Mapping
from functools import cache, cached_property
from importlib.resources import files
from math import exp
from typing import Annotated

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType

from misclick.click_models.candidates import FEATURE_SET, Candidates, FeatureSet
from misclick.click_models.format1_features import FORMAT1_FEATURE_SET
from misclick.utils.arrays import Floats, Ints, Mask
from misclick.utils.jit import tiered_compiler

Weight = Annotated[float, Meta(ge=-1e6, le=1e6)]
Scores = Mapping[str, Floats]

STARTER_MODEL_FILENAME = "starter_model.json"


class ScoreTerm(Struct, frozen=True, forbid_unknown_fields=True):
    """A score enters as the normal score of its rank, so that its scale and outliers do not matter."""

    knots: list[float]
    normal_scores: list[Weight] = msgspec.field(name="deviates")
    near_weight: Weight = msgspec.field(default=0.0, name="near")
    """For a candidate at the greedy click, which is what a score describes."""
    far_weight: Weight = msgspec.field(default=0.0, name="away")

    def __post_init__(self) -> None:
        if (
            not self.knots
            or len(self.knots) != len(self.normal_scores)
            or self.knots != sorted(set(self.knots))
        ):
            raise ValueError("knots must be strictly increasing, with one entry of deviates each")


class HiddenLayer(Struct, frozen=True, forbid_unknown_fields=True):
    """Adds `output_weights · tanh(biases + weights · features)` to the logit."""

    weights: dict[str, list[Weight]]
    """For each feature, one weight per unit."""
    biases: Annotated[list[Weight], Meta(max_length=256)]
    output_weights: list[Weight]

    def __post_init__(self) -> None:
        if any(len(row) != len(self.biases) for row in (self.output_weights, *self.weights.values())):
            raise ValueError(f"every list of a hidden layer must have {len(self.biases)} entries")


_EMPTY_LAYER = HiddenLayer({}, [], [])


class HitModel(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    intercept: Weight
    weights: dict[str, Weight]
    greedy_weights: dict[str, Weight]
    """Added to `weights` for the greedy click."""
    scores: dict[str, ScoreTerm]
    hidden_layer: HiddenLayer | UnsetType = UNSET
    """Unset in format 1, whose models are linear in other features."""

    def __post_init__(self) -> None:
        names = {*self.weights, *self.greedy_weights, *(self.hidden_layer or _EMPTY_LAYER).weights}
        if unknown := names - self.feature_set.columns.keys():
            raise ValueError(f"{min(unknown)!r} is not a feature")

    @property
    def feature_set(self) -> FeatureSet:
        return FORMAT1_FEATURE_SET if self.hidden_layer is UNSET else FEATURE_SET

    def compute_logits(self, candidates: Candidates, scores: Scores) -> Floats:
        """Return the log-odds of a hit, items × candidates. A missing score counts as the median."""
        matrix, biases, output_weights = self._feature_layer
        features, logits = candidates.features, np.empty(candidates.usable.shape)
        activations = features.reshape(-1, len(matrix)).dot(matrix)
        terms = _stack_scores(self.scores, scores), *self._score_arrays
        distance_column = candidates.feature_set.columns["from_greedy"]
        _fill_logits(
            logits, candidates.usable, activations, biases, output_weights, *terms, features, distance_column
        )
        return logits

    @cached_property
    def _feature_layer(self) -> tuple[Floats, Floats, Floats]:
        """The matrix and biases of the linear term, the greedy term and the hidden units, and the latter's outputs."""
        layer = self.hidden_layer or _EMPTY_LAYER
        zeros = [0.0] * len(layer.biases)
        matrix = [
            [self.weights.get(name, 0.0), self.greedy_weights.get(name, 0.0), *layer.weights.get(name, zeros)]
            for name in self.feature_set.columns
        ]
        return (
            np.array(matrix),
            np.array([self.intercept, 0.0, *layer.biases]),
            np.array(layer.output_weights),
        )

    @cached_property
    def _score_arrays(self) -> tuple[Floats, Ints, Floats]:
        """The terms' curves and their offsets, and each term's near and far weight."""
        weights = np.array([(term.near_weight, term.far_weight) for term in self.scores.values()], float)
        return *_concatenate_curves(self.scores), weights.reshape(-1, 2)


@cache
def load_starter_model() -> HitModel:
    """Return the model that ships with the package. training/starter_model.py fits it."""
    return msgspec.json.decode(
        files(__package__).joinpath(STARTER_MODEL_FILENAME).read_bytes(), type=HitModel
    )


def compute_normal_scores(terms: Mapping[str, ScoreTerm], scores: Scores) -> Floats:
    """Return terms × items, with 0 for a missing score."""
    values = _stack_scores(terms, scores)
    _fill_normal_scores(values, *_concatenate_curves(terms))
    return values


def compute_greedy_proximity(candidates: Candidates) -> Floats:
    """Return 1 at the greedy click, and one half at 20 px from it."""
    return _convert_to_proximity(candidates.get_feature("from_greedy"))


@tiered_compiler.register_helper
def _convert_to_proximity(from_greedy: Floats) -> Floats:
    return 400 / (399 + np.exp(4 * from_greedy))


def _concatenate_curves(terms: Mapping[str, ScoreTerm]) -> tuple[Floats, Ints]:
    """Return the (knot, normal score) rows of all terms, and the offsets of each term's rows."""
    rows = [row for term in terms.values() for row in zip(term.knots, term.normal_scores, strict=True)]
    return np.array(rows, float).reshape(-1, 2), np.cumsum([0, *(len(term.knots) for term in terms.values())])


def _stack_scores(terms: Mapping[str, ScoreTerm], scores: Scores) -> Floats:
    return np.array([scores[name] for name in terms], float) if terms else np.empty((0, 0))


@tiered_compiler.register_helper
def _compute_normal_score(value: float, curves: Floats, first: int, last: int) -> float:
    """Interpolate rows `first` to `last` of `curves` at `value`, as `np.interp` does. NaN gives 0."""
    if value <= curves[first, 0]:
        return float(curves[first, 1])
    if value >= curves[last, 0]:
        return float(curves[last, 1])
    for knot in range(first, last):
        if value < curves[knot + 1, 0]:
            slope = (curves[knot + 1, 1] - curves[knot, 1]) / (curves[knot + 1, 0] - curves[knot, 0])
            return float(slope * (value - curves[knot, 0]) + curves[knot, 1])
    return 0.0


@tiered_compiler.register_kernel(seconds_per_element=5e-6)
def _fill_normal_scores(values: Floats, curves: Floats, offsets: Ints) -> None:
    """Replace each term's row of `values` with its normal scores."""
    for term in range(len(values)):
        first, last = offsets[term], offsets[term + 1] - 1
        for item in range(values.shape[1]):
            values[term, item] = _compute_normal_score(values[term, item], curves, first, last)


@tiered_compiler.register_kernel(seconds_per_element=30e-6)
def _fill_logits(
    logits: Floats,
    usable: Mask,
    activations: Floats,
    biases: Floats,
    output_weights: Floats,
    scores: Floats,
    curves: Floats,
    offsets: Ints,
    score_weights: Floats,
    features: Floats,
    distance_column: int,
) -> None:
    """`activations` has a row per candidate: the linear term, the greedy term and the hidden units.

    `scores` is terms × items, and `distance_column` is the index of `from_greedy` in `features`.
    """
    item_count, slot_count = logits.shape
    for item in range(item_count):
        near = far = 0.0
        for term in range(len(scores)):
            normal_score = _compute_normal_score(
                scores[term, item], curves, offsets[term], offsets[term + 1] - 1
            )
            near += score_weights[term, 0] * normal_score
            far += score_weights[term, 1] * normal_score
        for slot in range(slot_count):
            row = item * slot_count + slot
            logit = activations[row, 0] + biases[0] + (activations[row, 1] if slot == 0 else 0.0)
            for unit in range(len(output_weights)):
                activation = activations[row, 2 + unit] + biases[2 + unit]
                # This is tanh, which is slower than exp.
                output = 1.0 if activation > 20 else 1 - 2 / (exp(2 * activation) + 1)
                logit += output_weights[unit] * output
            if len(scores):
                logit += far + (near - far) * _convert_to_proximity(features[item, slot, distance_column])
            logits[item, slot] = logit if usable[item, slot] else -np.inf
