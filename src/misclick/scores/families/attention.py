"""Scores that propagate uncertainty through the attention between the answer's tokens."""

from collections.abc import Callable
from math import exp
from operator import mul

import numpy as np

from misclick.records.cell import Cell
from misclick.records.schema import Attention
from misclick.scores.registry import method
from misclick.utils.arrays import Floats

_NEEDS = {"attention", "logprobs"}


@method(family="attention", needs=_NEEDS)
def focus(cell: Cell) -> Floats:
    """Mean surprise of the tokens, each inheriting that of the tokens it attends to."""
    return _score_items(
        cell, lambda logprobs, attention: _propagate_surprisal(logprobs, attention.strongest, 0.9)
    )


@method(family="attention", needs=_NEEDS)
def uqac(cell: Cell) -> Floats:
    """Like `focus`, through each layer's five sharpest heads."""
    return _score_items(
        cell, lambda logprobs, attention: _propagate_surprisal(logprobs, attention.sharpest, 0.7)
    )


@method(family="attention", needs=_NEEDS)
def rauq(cell: Cell) -> Floats:
    """One minus the confidence carried from token to token by the middle layers."""
    return _score_items(cell, _compute_rauq)


def _compute_rauq(logprobs: list[float], attention: Attention) -> float:
    first, *later = map(exp, logprobs)
    totals = []
    for previous_token_weights in attention.previous:
        total = confidence = first
        for probability, weight in zip(later, previous_token_weights, strict=True):
            confidence = (probability + weight * confidence) * 0.5
            total += confidence
        totals.append(total)
    return 1 - max(totals) / len(logprobs) if totals else np.nan


def _score_items(cell: Cell, score: Callable[[list[float], Attention], float]) -> Floats:
    logprobs = cell.greedy.logprobs
    return np.array(
        [
            score(logprobs.at(item).tolist(), attention)
            for item, attention in enumerate(cell.attention.tolist())
        ]
    )


def _propagate_surprisal(logprobs: list[float], attention: list[list[float]], decay: float) -> float:
    surprisals: list[float] = []
    for logprob, weights in zip(logprobs, attention, strict=True):
        inherited = sum(map(mul, weights, surprisals)) / (sum(weights) or 1)
        surprisals.append(decay * inherited - logprob)
    return sum(surprisals) / len(surprisals)
