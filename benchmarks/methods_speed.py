"""What each method, region and gate call costs, on synthetic records."""

import msgspec
from measuring import QUICK, print_table, time_call
from msgspec.structs import replace
from support.synthetic import generate_synthetic_records

import misclick
from misclick.evaluation.config import EvaluationConfig
from misclick.evaluation.per_split.fusion import compute_fused_scores
from misclick.evaluation.per_split.level_set import LevelSet
from misclick.evaluation.per_split.regions import ALPHAS
from misclick.evaluation.per_split.scores import score_split
from misclick.evaluation.prepared_cell import PreparedCell
from misclick.scores.discovery import get_all_methods
from misclick.stats.conformal import compute_adaptive_radii

SIZES = (100, 200) if QUICK else (500, 5000)


def time_methods(item_count):
    """Seconds for all items, with a fit on a fifth of them where there is one."""
    records = list(generate_synthetic_records(item_count, width=576))
    prepared = PreparedCell.from_cell(misclick.Cell.from_records(records), EvaluationConfig())
    split, seconds = prepared.build_split(0), {}
    for method in get_all_methods().values():

        def run_method(method=method):
            training_rows = split.calibration
            fitted = method.fit and method.fit_parameters(
                prepared.unlabelled_cell.take(training_rows), prepared.miss[training_rows]
            )
            method.compute_scores(
                prepared.unlabelled_cell.take(split.test) if fitted else prepared.unlabelled_cell, fitted
            )

        name = method.name if method.fit else f"{method.family} family"
        seconds[name] = seconds.get(name, 0) + time_call(run_method, 2)
    scored, ranks = score_split(prepared, split), prepared.unfitted_scores["ccp"]
    disks = (prepared.errors, ranks, split.training_rows, split.holdout_rows, split.test, 0.1)
    return seconds | {
        "fused": time_call(lambda: compute_fused_scores(prepared, split, scored), 2),
        "adaptive disks": time_call(lambda: compute_adaptive_radii(*disks), 2),
        "level_set": time_call(
            lambda: LevelSet.from_split(prepared, split).measure_coverage(split.test, ALPHAS), 2
        ),
        "fit_gate": time_call(lambda: misclick.fit_gate(prepared.cell, 0.2), 2),
    }


def time_decisions(name, records):
    """Each time is also given in JSON round trips of the record, by msgspec."""
    gate, test_records = misclick.fit_gate(records, 0.2), records[:300]
    dicts = [msgspec.to_builtins(record) for record in test_records]
    interfaces = (
        lambda: [gate.decide(record) for record in test_records],
        lambda: [gate.decide(record) for record in dicts],
        lambda: gate.decide_records(test_records),
    )
    decoder = msgspec.json.Decoder(misclick.Record)
    round_trip = time_call(
        lambda: [decoder.decode(msgspec.json.encode(record)) for record in test_records], 3
    )
    times = [time_call(interface, 3) for interface in interfaces]
    return name, *(
        f"{seconds / len(test_records) * 1e3:.2f} ms, {seconds / round_trip:.1f}×" for seconds in times
    )


def keep_click_and_zoom(record):
    fields = {name: getattr(record, name) for name in ("id", "size", "target", "zooms")}
    return misclick.Record(greedy=replace(record.greedy, logprobs=None, entropies=None), **fields)


if __name__ == "__main__":
    # The first pass loads the compiled kernels.
    time_methods(SIZES[0])
    small, large = map(time_methods, SIZES)
    print_table(
        ["Work", *(f"{size:,} items" for size in SIZES), "Ratio"],
        (
            (n, f"{small[n] * 1e3:.1f} ms", f"{large[n] * 1e3:.1f} ms", f"{large[n] / small[n]:.0f}×")
            for n in small
        ),
    )
    full = list(generate_synthetic_records(SIZES[0] * 2, width=0))
    print_table(
        ["One decision on", "`decide` a record", "`decide` a dict", "`decide_records`"],
        [
            time_decisions("A click and a zoom", [*map(keep_click_and_zoom, full)]),
            time_decisions("All 16 calls", full),
        ],
    )
