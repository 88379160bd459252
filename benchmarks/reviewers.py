"""A second model as evidence, and the starter gate, on six pairs of real cells over 20 seeds. Nothing is timed.

The starter model is refitted for each pair without either of its models, and only on ScreenSpot-Pro.
"""

import sys
from itertools import product

import numpy as np
from measuring import QUICK, ROOT, SHARED, print_table

import misclick
from misclick.gate.starter import build_starter_gate
from misclick.records.readers.reviewers import join_reviewers

sys.path.append(str(ROOT / "training"))
from starter_model import build_training_sets, fit_starter_model, load_records

SEED_COUNT = 1 if QUICK else 20
MODELS = ("gta1-7b", "qwen2.5-vl-72b", "qwen3-vl-8b")
REVIEWERS = ("kv-ground-8b", "mai-ui-8b")
OSWORLD_MODELS = ("gta1-7b", "qwen2.5-vl-72b")
DATA_DIRECTORY = SHARED / "data"


def split_screens(cell, seed):
    """Return two halves of `cell` with no screenshot in common."""
    names, screens = np.unique(cell.screens, return_inverse=True)
    is_first = np.random.default_rng(seed).permutation(len(names))[screens] < len(names) // 2
    return cell.take(is_first), cell.take(~is_first)


def measure_gate(gate, cell):
    """Return the fractions of items executed, and executed and missed, and the reviewer calls per decision."""
    decisions = gate.decide_cell(cell.without_labels())
    executed = np.array([decision.execute for decision in decisions])
    hits = cell.would_hit(np.array([[decision.click or (-1, -1)] for decision in decisions]))[:, 0]
    model_calls = sum(current.calls for current in gate.get_rounds() if not current.reviewer_needs)
    reviewer_calls = np.mean([max(decision.calls - model_calls, 0) for decision in decisions])
    return executed.mean(), (executed & ~hits).mean(), reviewer_calls


def measure_fitted_gates(cell, risk, starter, **options):
    """Return the means over seeds of the fractions executed and missed, and of two counts of reviewer calls.

    The counts are the calls made, and those of all rounds. A gate without a certificate makes none.
    """
    results = []
    for seed in range(SEED_COUNT):
        labelled, test = split_screens(cell, seed)
        gate = misclick.fit_gate(labelled, risk, seed=seed, starter=starter, **options)
        all_calls = sum(current.calls for current in gate.get_rounds() if current.reviewer_needs)
        results.append([*measure_gate(gate, test), all_calls] if gate.level().certified else [0, 0, 0, 0])
    return np.mean(results, axis=0)


def format_outcome(executed, missed, *_):
    return f"{executed:.3f} ({missed / executed:.1%})" if executed else "0"


def print_outcomes(header, rows):
    """Print each row's outcomes and their mean. The mean's miss rate is that of all executed clicks."""
    rows = rows | {"**Mean**": np.mean(list(rows.values()), axis=0)}
    print_table(
        header, ([name, *(format_outcome(*outcome) for outcome in row)] for name, row in rows.items())
    )


def load_cells(dataset):
    records = load_records(DATA_DIRECTORY, dataset)
    return {model: misclick.Cell.from_records(records[model].values(), model, dataset) for model in records}


def main():
    training_sets = build_training_sets(load_records(DATA_DIRECTORY))
    cells, osworld_cells = load_cells("screenspot-pro"), load_cells("osworld-g")
    certified, starters, transfers, cascades = {}, {}, {}, {}
    for model, reviewer in [(MODELS[0], REVIEWERS[1])] if QUICK else product(MODELS, REVIEWERS):
        name, starter = (
            f"{model} + {reviewer}",
            build_starter_gate(fit_starter_model(training_sets, (model, reviewer))),
        )
        (pair,) = join_reviewers([cells[model]], cells[reviewer])
        better = max(cells[model], cells[reviewer], key=lambda cell: cell.hit.mean())
        results = [
            measure_fitted_gates(cell, risk, starter) for risk in (0.1, 0.05) for cell in (pair, better)
        ]
        with_every_call = measure_fitted_gates(pair, 0.1, starter, reviewer_price=0)
        certified[name] = [
            (1, 1 - pair.hit.mean(), 0),
            *(result[:3] for result in (with_every_call, *results)),
        ]
        cascades[name] = results[0], with_every_call
        starters[name] = [measure_gate(starter, cell) for cell in (pair, cells[model], better)]
        if model in OSWORLD_MODELS and reviewer in osworld_cells:
            alone = osworld_cells[model]
            (pair,) = join_reviewers([alone], osworld_cells[reviewer])
            transfers[name] = [
                (1, 1 - alone.hit.mean(), 0),
                measure_gate(starter, pair),
                measure_gate(starter, alone),
            ]

    print("Certified gates, with labels for half of the items: share executed (its miss rate).\n")
    print_outcomes(
        [
            "Pair",
            "No gate",
            "Risk 0.1, `reviewer_price=0`",
            "Risk 0.1",
            "Better model alone",
            "Risk 0.05",
            "Better model alone",
        ],
        certified,
    )
    print("The starter gate, with no labels.\n")
    print_outcomes(["Pair", "With the reviewer", "First model alone", "Better model alone"], starters)
    print("The starter gate on OSWorld-G, which it was not fitted on.\n")
    print_outcomes(["Pair", "No gate", "With the reviewer", "First model alone"], transfers)
    print("The cascade at risk 0.1, against a gate with `reviewer_price=0` and against making every call.\n")
    cascades["**Mean**"] = np.mean(list(cascades.values()), axis=0)
    print_table(
        ["Pair", "Share executed", "Fraction of reviewer calls made"],
        (
            [name, f"{executed:.3f} of {free[0]:.3f}", f"{calls / all_calls:.2f}" if all_calls else "–"]
            for name, ((executed, _, calls, all_calls), free) in cascades.items()
        ),
    )


if __name__ == "__main__" and DATA_DIRECTORY.is_dir():
    main()
