"""The `evaluate` command on the paper's whole shape, and on cells ten times the usual size. All is invented.

Name `paper`, `states` or `zooms` to run only those. `--shrink N` divides the items and the widths by N.
`--baseline SRC` also runs the package in the directory SRC, such as another checkout's `src`, on the same files.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import polars as pl
from measuring import QUICK, print_table, time_command, write_records
from msgspec.structs import replace
from support.synthetic import generate_synthetic_records

HIDDEN_SIZES = {"7b": 3584, "72b": 8192, "7b-tuned": 3584, "8b": 4096}
"""Each model's width."""
DATASET_SIZES = {"v2": (1272, 300), "pro": (1581, 300), "osworld": (564, 564), "vision": (501, 501)}
"""For open and for API models."""
PROBES = ("mahalanobis", "mahalanobis_rmd", "mahalanobis_rde", "sep", "saplma")

_parser = argparse.ArgumentParser(description=__doc__)
_parser.add_argument("groups", nargs="*")
_parser.add_argument("--baseline")
_parser.add_argument("--shrink", type=int, default=20 if QUICK else 1)
_parser.add_argument("--quick", action="store_true")
OPTIONS = _parser.parse_args()
SIZE_DIVISOR = OPTIONS.shrink


def strip_internals(record):
    def strip_response(response):
        return replace(response, tokens=None, logprobs=None, entropies=None)

    lists = {
        name: [*map(strip_response, getattr(record, name))]
        for name in ("samples", "paraphrases", "perturbations")
    }
    return replace(record, greedy=strip_response(record.greedy), attention=None, p_true=None, **lists)


def write_paper_cells(directory):
    for seed, (dataset, (items, fewer)) in enumerate(DATASET_SIZES.items()):
        for number, (model, width) in enumerate(HIDDEN_SIZES.items()):
            names = {"model": model, "dataset": dataset, "seed": 10 * seed + number}
            records = generate_synthetic_records(items // SIZE_DIVISOR, width=width // SIZE_DIVISOR, **names)
            write_records(directory / f"{model}-{dataset}.jsonl", records)
        for number in range(4, 7):
            names = {"model": f"api{number}", "dataset": dataset, "seed": 10 * seed + number}
            records = generate_synthetic_records(fewer // SIZE_DIVISOR, width=0, **names)
            write_records(directory / f"api{number}-{dataset}.jsonl", map(strip_internals, records))


def create_hidden_state_writer(items):
    return lambda directory: write_records(
        directory / "a.jsonl", generate_synthetic_records(items // SIZE_DIVISOR, width=3584 // SIZE_DIVISOR)
    )


def create_zoom_writer(items):
    def write_cells(directory):
        random, count = np.random.default_rng(0), items // SIZE_DIVISOR
        centres, spreads = (
            random.uniform(100, 1000, (count, 2)).round(),
            random.exponential(30, (count, 1, 1)),
        )
        clicks = (centres[:, None] + spreads * random.normal(size=(count, 2, 2))).round()
        records = (
            {
                "id": row,
                "size": (1920, 1080),
                "target": {"box": (x - 30, y - 15, x + 30, y + 15)},
                "greedy": {"click": greedy},
                "zooms": [{"click": zoom}],
            }
            for row, ((x, y), (greedy, zoom)) in enumerate(
                zip(centres.tolist(), clicks.tolist(), strict=True)
            )
        )
        write_records(directory / "a.jsonl", records)

    return write_cells


def run_evaluation(inputs, splits, package_directory=None):
    """Return the seconds, the peak memory in GB, and the probes' AUROCs."""
    environment = {"PYTHONPATH": package_directory} if package_directory else {}
    with TemporaryDirectory() as out, patch.dict(os.environ, environment):
        seconds, memory = time_command("evaluate", inputs, "--out", out, "--splits", 2 if QUICK else splits)
        metrics = pl.read_csv(Path(out, "metrics.csv"), infer_schema_length=None)
    aurocs = metrics.filter(pl.col("method").is_in(PROBES), metric="auroc").sort("model", "dataset", "method")
    return seconds, memory, aurocs["mean"]


def compile_kernels(package_directory):
    """Fill Numba's cache, so that no timed run includes compilation."""
    with TemporaryDirectory() as inputs:
        write_records(Path(inputs, "a.jsonl"), generate_synthetic_records(2_600, width=600))
        run_evaluation(inputs, 1, package_directory)


def iter_rows(workloads):
    first_seconds = None
    for name, write_cells, splits in workloads:
        with TemporaryDirectory() as inputs:
            write_cells(Path(inputs))
            seconds, memory, aurocs = run_evaluation(inputs, splits)
            first_seconds = first_seconds or seconds
            row = [name, splits, f"{seconds:.0f} s", f"{memory:.2f} GB", f"{seconds / first_seconds:.1f}×"]
            if OPTIONS.baseline:
                baseline_seconds, _, baseline_aurocs = run_evaluation(inputs, splits, OPTIONS.baseline)
                difference = (aurocs - baseline_aurocs).abs().max()
                row += [f"{baseline_seconds:.0f} s", f"{baseline_seconds / seconds:.1f}×"]
                row.append("–" if difference is None else f"{difference:.4f}")
        yield row


WORKLOADS = {
    "paper": [("The paper's 16 open and 12 API cells", write_paper_cells, 50)],
    "states": [
        ("1,600 items × 3,584", create_hidden_state_writer(1600), 4),
        ("16,000 items × 3,584", create_hidden_state_writer(16_000), 4),
    ],
    "zooms": [
        ("100,000 records with a zoom", create_zoom_writer(100_000), 4),
        ("1,000,000 records with a zoom", create_zoom_writer(1_000_000), 4),
    ],
}

if __name__ == "__main__":
    if unknown_groups := set(OPTIONS.groups) - WORKLOADS.keys():
        _parser.error(f"groups must be among {', '.join(WORKLOADS)}, got {min(unknown_groups)!r}")
    for package_directory in () if QUICK else {None, OPTIONS.baseline}:
        compile_kernels(package_directory)
    header = ["Input" if SIZE_DIVISOR == 1 else f"Input, sizes ÷ {SIZE_DIVISOR}"]
    header += ["Splits", "Time", "Peak memory", "To the first row"]
    if OPTIONS.baseline:
        header += ["Baseline", "Speed-up", "Largest change of a probe's AUROC"]
    for group in OPTIONS.groups or WORKLOADS:
        print_table(header, iter_rows(WORKLOADS[group]))
