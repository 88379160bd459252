"""Validation of items and records beyond the types of their fields."""

from misclick.errors import InputError
from misclick.records.field_names import normalize_name
from misclick.records.schema import RESPONSE_LISTS, Attention, Item, Record, Response

CENSORED = -9999.0
"""The sentinel that servers send for a withheld log-probability."""
CENSORED_NOTE = "left out the log-probabilities of answers that have a censored one (-9999 or -Infinity)"
MAX_COORDINATE = 1e15
MAX_SCORES = 512
MAX_TAGS = 64
_TOLERANCE = 1e-3
_MIN_VALUE = -_TOLERANCE


def validate_item(item: Item) -> None:
    size, target = item.size, item.target
    if item.id == "":
        raise InputError("the id is empty", "Give each item a text or a whole number of its own.", field="id")
    if len(item.tags) > MAX_TAGS:
        raise InputError(f"there are more than {MAX_TAGS} tags", "Keep those to break down by.", field="tags")
    if size and not (1 < size[0] < MAX_COORDINATE and 1 < size[1] < MAX_COORDINATE):
        raise InputError(
            f"{list(size)} is not a valid screenshot size", "Write [width, height] in pixels.", field="size"
        )
    if not target or target.absent:
        return
    left, top, right, bottom = bounds = target.bounds
    if (
        right < 0
        or bottom < 0
        or (size and (left > size[0] or top > size[1]))
        or _exceeds_coordinate_limit(bounds)
    ):
        screen = f" of {size[0]:g} × {size[1]:g}" if size else ""
        raise InputError(
            f"the target {list(bounds)} lies outside the screenshot{screen}",
            "Give the target in the screenshot's own pixels, and its size as [width, height]. "
            'Where nothing should be clicked, write {"absent": true}.',
            field="target",
        )


def validate_record(record: Record, notes: set[str]) -> None:
    """Validate `record`, and remove censored log-probabilities in place so that no method averages them."""
    validate_item(record)
    if record.greedy:
        _validate_responses([record.greedy], "greedy", notes)
    elif record.correct is None:
        raise InputError(
            "the record has neither greedy nor correct",
            'Add the answer, as "greedy": {"click": [x, y]}, or its label, as "correct": true.',
            field="greedy",
        )
    for name in RESPONSE_LISTS:
        if responses := getattr(record, name):
            _validate_responses(responses, name, notes)
    for model, review in record.reviewers.items():
        if review.greedy:
            _validate_responses([review.greedy], f"reviewers.{model:.60}.greedy", notes)
        _validate_responses(review.zooms, f"reviewers.{model:.60}.zooms", notes)
    if record.reviewers and len({normalize_name(model) for model in record.reviewers} - {""}) < len(
        record.reviewers
    ):
        problem = f"reviewers must have distinct, non-empty names, got {list(record.reviewers)!r:.80}"
        raise InputError(problem, "Use each model's name as its key.", field="reviewers")
    if record.attention:
        _validate_attention(record.attention, record.greedy)
    if len(record.scores) > MAX_SCORES:
        raise InputError(f"there are more than {MAX_SCORES} scores", "Keep fewer.", field="scores")


def _exceeds_coordinate_limit(numbers: tuple[float, ...]) -> bool:
    return max(numbers) > MAX_COORDINATE or min(numbers) < -MAX_COORDINATE


def _validate_responses(responses: list[Response], name: str, notes: set[str]) -> None:
    """`name` is the field that holds `responses`: a list, or a single greedy response."""
    for index, response in enumerate(responses):
        if error := _find_response_error(response, notes):
            field, problem, remedy = error
            subscript = "" if name.endswith("greedy") else f"[{index}]"
            raise InputError(problem, remedy, field=f"{name}{subscript}.{field}")


def _find_response_error(response: Response, notes: set[str]) -> tuple[str, str, str] | None:
    """Return the first error's field, problem and remedy. Censored or NaN log-probabilities are removed."""
    click, crop, logprobs, entropies = response.click, response.crop, response.logprobs, response.entropies
    if click and abs(click[0]) + abs(click[1]) > MAX_COORDINATE:
        return (
            "click",
            f"{list(click)} exceeds the coordinate limit {MAX_COORDINATE:g}",
            "Write [x, y] in pixels, or null.",
        )
    if crop and (crop[2] < crop[0] or crop[3] < crop[1] or _exceeds_coordinate_limit(crop)):
        return "crop", f"{list(crop)} is not a valid rectangle", "Write two corners, [x1, y1, x2, y2]."
    # These loops are faster than `min` and `max`, whose comparisons are not specialised for floats.
    for logprob in logprobs or ():
        if logprob > _TOLERANCE:
            problem = f"{max(logprobs or ()):g} is positive, and a log-probability must be at most 0"
            remedy = "Give the natural logarithm of each token's probability, not the probability or a loss."
            return "logprobs", problem, remedy
        if not logprob > CENSORED:
            response.logprobs = None
            notes.add(CENSORED_NOTE)
    for entropy in entropies or ():
        if entropy < _MIN_VALUE or entropy > 100.0:
            return "entropies", "an entropy is negative or above 100", "Give each token's entropy in nats."
    if (logprobs or entropies) and not len(response.tokens or ()) == len(logprobs or ()) == len(
        entropies or ()
    ):
        lists = {"tokens": response.tokens, "logprobs": logprobs, "entropies": entropies}
        lengths = {name: len(values) for name, values in lists.items() if values}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{count} {name}" for name, count in lengths.items())
            return list(lengths)[-1], f"there are {counts}", "Give each list one entry a token."
    return None


def _validate_attention(attention: Attention, greedy: Response | None) -> None:
    token_values = greedy and (greedy.tokens or greedy.logprobs or greedy.entropies)
    token_count = len(token_values or attention.strongest)
    triangle = list(range(token_count))
    for name, rows, lengths in (
        ("strongest", attention.strongest, triangle),
        ("sharpest", attention.sharpest, triangle),
        ("previous", attention.previous, [max(token_count - 1, 0)] * len(attention.previous)),
    ):
        if list(map(len, rows)) != lengths:
            remedy = (
                f"Give {token_count} rows, row t with t entries."
                if lengths is triangle
                else f"Give rows of {token_count - 1} entries."
            )
            problem = f"the shape does not fit an answer of {token_count} tokens"
            raise InputError(problem, remedy, field=f"attention.{name}")
        for row in rows:
            for weight in row:
                if weight < _MIN_VALUE or weight > 1.01:
                    remedy = "Give weights after the softmax."
                    raise InputError("a weight is not between 0 and 1", remedy, field=f"attention.{name}")
