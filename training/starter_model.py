"""Fits the starter gate's model on real ScreenSpot-Pro cells, and writes it into the package.

Usage: python training/starter_model.py [DATA_DIRECTORY]

The directory holds `clicks/` and `reviewers/`. Every model is paired with every other as its reviewer, and
evidence is dropped at random, so that one network serves any combination of evidence.
"""

import random
import sys
from itertools import combinations
from pathlib import Path

import msgspec
import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from misclick.click_models import hit_model
from misclick.click_models.candidates import FEATURE_NAMES, POSITION_FEATURES, build_candidates
from misclick.click_models.hit_model import HiddenLayer, HitModel
from misclick.records.cell import Cell
from misclick.records.readers.loading import read_records
from misclick.records.schema import Record, Response, Review

DATA_DIRECTORY = Path(__file__).parents[2] / "shared/data"
TRAINING_DATASET = "screenspot-pro"
HIDDEN_UNIT_COUNT = 8
WEIGHT_DECAY = 1e-3
MAX_ITERATIONS = 150
EXAMPLES_PER_ITEM = 3
"""Each keeps another random part of the evidence. With one, the fit varies much with the seed."""
STRONGER_REVIEWER_FRACTION = 0.97
"""The fraction of examples in which the more accurate model of a pair is the reviewer."""
MIN_ACCURACY, INACCURATE_MODEL_WEIGHT = 0.2, 0.2
"""Examples with a model below this accuracy have this weight."""
MIN_REPEAT_CROP_FRACTION = 0.7
"""The data has no samples. An answer on a crop of at least this fraction of the screen substitutes for one."""
SYNTHETIC_REPEAT_STD = 3.0
UNTRAINED_FEATURES = (
    "is_page_match",
    "has_page",
    "page_logit",
    "is_supported",
    "from_greedy",
    *POSITION_FEATURES,
)
TRAINED_COLUMNS = [index for index, name in enumerate(FEATURE_NAMES) if name not in UNTRAINED_FEATURES]


def load_records(directory, dataset=TRAINING_DATASET):
    """Return each model's records by id. A file in `reviewers/` replaces the same model's in `clicks/`."""
    paths = {
        path.name: path
        for name in ("clicks", "reviewers")
        for path in directory.glob(f"{name}/*_{dataset}.jsonl")
    }
    files = [list(read_records(path)) for _, path in sorted(paths.items())]
    return {records[0].model: {record.id: record for record in records} for records in files}


def drop_zooms(record, rng):
    """Return all of the record's zooms, its last, or none."""
    return rng.choices([record.zooms, record.zooms[-1:], []], [0.55, 0.25, 0.2])[0]


def build_example(record, reviewer, rng):
    """Return `record` with a random part of its own evidence and of `reviewer`'s, which may be None."""
    example = Record(id=record.id, size=record.size, target=record.target, greedy=record.greedy)
    min_area = MIN_REPEAT_CROP_FRACTION * record.size[0] * record.size[1]
    use_repeats = rng.random() < 0.3
    for zoom in drop_zooms(record, rng):
        left, top, right, bottom = zoom.crop or (0, 0, 0, 0)
        if use_repeats and (right - left) * (bottom - top) >= min_area:
            example.samples.append(Response(click=zoom.click))
        else:
            example.zooms.append(zoom)
    if example.zooms and record.greedy.click and rng.random() < 0.3:
        # Only weak models have substitutes for samples. Synthetic repeats of every model's greedy click keep
        # the network from learning that the presence of samples predicts a miss.
        (x, y), deviation = (
            record.greedy.click,
            rng.expovariate(1 / SYNTHETIC_REPEAT_STD) * min(record.size) / 1080,
        )
        clicks = [(rng.gauss(x, deviation), rng.gauss(y, deviation)) for _ in range(rng.randint(1, 4))]
        example.samples += [Response(click=click) for click in clicks]
    if reviewer:
        review = Review(greedy=reviewer.greedy, zooms=drop_zooms(reviewer, rng))
        if reviewer.zooms and rng.random() < 0.25:
            # The last zoom alone substitutes for a more accurate model that makes one call.
            review = Review(greedy=Response(click=reviewer.zooms[-1].click))
        example.reviewers = {"reviewer": review}
    return example


def build_training_sets(records_by_model, seed=0):
    """Return (features, hits, weights) for each model alone and for each pair, keyed by the models involved."""
    rng = random.Random(seed)
    accuracy = {
        model: Cell.from_records(records.values()).hit.mean() for model, records in records_by_model.items()
    }
    models = sorted(accuracy, key=accuracy.get)
    training_sets = {}
    for group in (*combinations(models, 1), *combinations(models, 2)):
        examples = []
        for item_id in list(records_by_model[group[0]]) * EXAMPLES_PER_ITEM:
            ordered = group if rng.random() < STRONGER_REVIEWER_FRACTION else group[::-1]
            record, *reviewers = (records_by_model[model][item_id] for model in ordered)
            examples.append(build_example(record, next(iter(reviewers), None), rng))
        cell = Cell.from_records(examples)
        candidates = build_candidates(cell)
        outcomes = candidates.compute_outcomes(cell)
        labelled = rows, _ = np.nonzero(~np.isnan(outcomes))
        weight = INACCURATE_MODEL_WEIGHT if accuracy[group[0]] < MIN_ACCURACY else 1.0
        features = candidates.features[labelled][:, TRAINED_COLUMNS]
        training_sets[group] = features, outcomes[labelled], weight / np.bincount(rows)[rows]
    return training_sets


def fit_starter_model(training_sets, excluded_models=(), seed=0):
    """Fit the network by L-BFGS on the training sets that involve none of `excluded_models`."""
    parts = [part for group, part in training_sets.items() if set(group).isdisjoint(excluded_models)]
    features, hits, weights = (
        np.concatenate(column).astype(np.float32) for column in zip(*parts, strict=True)
    )
    weights /= weights.sum()
    means = weights @ features
    design = np.column_stack([features - means, np.ones(len(features), np.float32)])

    def unpack(parameters):
        """Return the matrix of the linear term and the hidden units, and the hidden units' output weights."""
        return parameters[HIDDEN_UNIT_COUNT:].reshape(design.shape[1], -1), parameters[:HIDDEN_UNIT_COUNT]

    def compute_loss_and_gradient(parameters):
        matrix, output_weights = unpack(parameters.astype(np.float32))
        activations = design @ matrix
        hidden = np.tanh(activations[:, 1:])
        logits = activations[:, 0] + hidden @ output_weights
        residuals = weights * (expit(logits) - hits)
        deltas = np.column_stack([residuals, (1 - hidden**2) * output_weights * residuals[:, None]])
        loss = weights @ (np.logaddexp(0, logits) - hits * logits).astype(float)
        gradient = np.append(residuals @ hidden, design.T @ deltas)
        return loss + WEIGHT_DECAY * parameters @ parameters / 2, gradient + WEIGHT_DECAY * parameters

    initial = np.random.default_rng(seed).normal(
        0, 0.2, HIDDEN_UNIT_COUNT + design.shape[1] * (HIDDEN_UNIT_COUNT + 1)
    )
    result = minimize(
        compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", options={"maxiter": MAX_ITERATIONS}
    )
    matrix, output_weights = unpack(result.x)
    return build_model(matrix[:-1], matrix[-1] - means @ matrix[:-1], output_weights)


def build_model(matrix, biases, output_weights):
    """Return the network as a `HitModel`, with the page's logit added to its output.

    The page alone decides as the page model does: `has_page` and `is_page_match` cancel the network's output
    for a candidate without other evidence.
    """
    matrix, biases, output_weights = matrix.round(3), biases.round(3), output_weights.round(3)
    rows = {FEATURE_NAMES[index]: row for index, row in zip(TRAINED_COLUMNS, matrix.tolist(), strict=True)}
    greedy_logit, match_logit = (
        activations[0] + np.tanh(activations[1:]) @ output_weights
        for activations in (biases + rows["is_greedy"], biases)
    )
    page_weights = {"page_logit": 1.0, "has_page": -greedy_logit, "is_page_match": greedy_logit - match_logit}
    weights = {name: row[0] for name, row in rows.items()}
    weights |= {name: round(float(weight), 4) for name, weight in page_weights.items()}
    layer = HiddenLayer(
        {name: row[1:] for name, row in rows.items()}, biases[1:].tolist(), output_weights.tolist()
    )
    return HitModel(float(biases[0]), weights, {}, {}, layer)


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if len(sys.argv) > 1 else DATA_DIRECTORY
    model = fit_starter_model(build_training_sets(load_records(directory)))
    path = Path(hit_model.__file__).with_name(hit_model.STARTER_MODEL_FILENAME)
    path.write_bytes(msgspec.json.encode(model) + b"\n")
    print(f"Wrote {path}")
