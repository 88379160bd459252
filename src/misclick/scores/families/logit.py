"""Scores from the greedy answer's own token probabilities."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from misclick.records.cell import Cell
from misclick.scores.registry import method
from misclick.scores.tokens import compute_token_ends, find_coordinate_numbers
from misclick.utils.arrays import Floats


@method(family="logit", needs={"logprobs"})
def msp(cell: Cell) -> Floats:
    """One minus the mean probability of the answer's tokens."""
    return 1 - cell.greedy.logprobs.mean(np.exp)[:, 0]


@method(family="logit", needs={"logprobs"})
def perplexity(cell: Cell) -> Floats:
    """Minus the mean log-probability of the answer's tokens."""
    return -cell.greedy.logprobs.mean()[:, 0]


@method(family="logit", needs={"logprobs"})
def perplexity_exp(cell: Cell) -> Floats:
    """The exponential of `perplexity`."""
    return np.exp(np.minimum(perplexity(cell), 700))


@method(family="logit", needs={"logprobs"})
def sequence_probability(cell: Cell) -> Floats:
    """Minus the log-probability of the whole answer."""
    return -cell.greedy.logprobs.sum()[:, 0]


@method(family="logit", needs={"entropies"})
def mean_token_entropy(cell: Cell) -> Floats:
    """Mean entropy of the whole next-token distribution."""
    return cell.greedy.entropies.mean()[:, 0]


@method(family="spatial", needs={"click", "tokens", "entropies"})
def place_entropy(cell: Cell) -> Floats:
    """Mean entropy of the coordinates' digits, each weighted by the pixels that its place is worth."""
    greedy, scores = cell.greedy, np.empty(len(cell))
    for item, (click,) in enumerate(greedy.clicks.tolist()):
        scores[item] = _compute_place_entropy(
            greedy.tokens[item, 0], click, greedy.entropies.at(item).tolist()
        )
    return scores


def _compute_place_entropy(tokens: Sequence[str], click: list[float], entropies: list[float]) -> float:
    """A multi-digit token has the weight of its highest place."""
    numbers = find_coordinate_numbers(tokens)
    if not numbers:
        return np.nan
    x, y = float(numbers[0][0]), float(numbers[1][0])
    if len(numbers) == 4:
        x, y = (x + float(numbers[2][0])) / 2, (y + float(numbers[3][0])) / 2
    # The click over the number that gave it is the size of the model's unit, whatever its frame.
    units = (
        click[0] / x if x > 0 and click[0] > 0 else 0.0,
        click[1] / y if y > 0 and click[1] > 0 else 0.0,
    )
    ends, token_end = compute_token_ends(tokens), 0
    total = total_weight = 0.0
    for index, number in enumerate(numbers):
        place_value = (units[index % 2] or max(units) or 1) * 10.0 ** len(number[0].partition(".")[0])
        for position, character in enumerate(number[0], number.start()):
            if character != ".":
                place_value /= 10
                if position >= token_end:
                    token_index = bisect_right(ends, position)
                    token_end = ends[token_index]
                    total += place_value * entropies[token_index]
                    total_weight += place_value
    return total / total_weight
