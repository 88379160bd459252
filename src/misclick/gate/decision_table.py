"""A gate's decisions on stored records, as a table."""

from os import PathLike
from pathlib import Path

import polars as pl

from misclick.errors import InputError
from misclick.gate.policy import Gate
from misclick.gate.starter import load_starter_gate
from misclick.records.readers.entries import FieldMapping
from misclick.records.readers.loading import load_cells
from misclick.records.readers.reviewers import ReviewerSource, join_reviewers
from misclick.utils.files import validate_output_file, write_file
from misclick.utils.spreadsheets import to_csv

_SCHEMA = {
    **dict.fromkeys(("id", "action"), pl.String),
    **dict.fromkeys(("x", "y", "p_error"), pl.Float64),
    **dict.fromkeys(("reason", "cause"), pl.String),
    "calls": pl.Int64,
    **dict.fromkeys(("model", "dataset"), pl.String),
    **dict.fromkeys(("certified", "moved"), pl.Boolean),
    "feedback": pl.String,
}
_COMMON_HEADER = b"id,action,x,y,p_error,reason,cause,calls,model,dataset"
"""The columns of every release's tables."""


def decide_file(
    gate: Gate | str | PathLike[str],
    path: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    risk: float | None = None,
    reviewers: ReviewerSource | None = None,
    fields: FieldMapping | None = None,
) -> pl.DataFrame:
    """Decide on each stored record.

    Args:
        gate: A gate, the path of its file, or "starter" if no file has that name.
        path: A record file, a run, or a directory of either.
        out: A CSV file to write.
        risk: Selects the loosest level within it. The default is the strictest level.
        reviewers: Other models' runs, record files or cells, joined by id.
        fields: The field names of another tool's result file, by role, as for `read`.

    Returns:
        One row per record.

    Raises:
        InputError: An input is invalid, the gate has no level within `risk`, or `out` is another kind of file.
    """
    if not isinstance(gate, Gate):
        gate = load_starter_gate() if gate == "starter" and not Path(gate).is_file() else Gate.load(gate)
    if gate.level(risk) is None:
        remedy = f"Its strictest is {gate.levels[0].risk:g}; fit it again with this one as well."
        raise InputError(f"the gate has no level within risk {risk:g}", remedy, field="risk")
    cells = join_reviewers(load_cells(path, fields=fields, require_labels=False), reviewers, fields)
    if out is not None:
        input_paths = [file for cell in cells for file in cell.origin.files]
        validate_output_file(Path(out), _is_decision_table, input_paths)
    rows = [
        decision.to_dict() | {"model": cell.model, "dataset": cell.dataset}
        for cell in cells
        for decision in gate.decide_cell(cell, risk)
    ]
    table = pl.DataFrame(rows, schema=_SCHEMA)
    if out is not None:
        write_file(Path(out), to_csv(table), _is_decision_table)
    return table


def _is_decision_table(head: bytes) -> bool:
    return head.partition(b"\n")[0] in (_COMMON_HEADER, ",".join(_SCHEMA).encode())
