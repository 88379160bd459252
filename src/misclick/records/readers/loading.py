"""Loads cells from files, runs, directories, data frames and in-memory records."""

import logging
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from misclick.errors import InputError, suggest_name
from misclick.records.builder import ColumnBuilder
from misclick.records.cell import Cell, CellOrigin
from misclick.records.diagnostics.file_checks import find_file_problems
from misclick.records.field_names import normalize_name
from misclick.records.file_input import format_value
from misclick.records.readers.discovery import (
    Paths,
    ReadOptions,
    RecordSource,
    find_sources,
    is_data_frame,
    open_in_memory,
)
from misclick.records.readers.entries import FieldMapping, validate_field_mapping
from misclick.records.schema import Record
from misclick.records.validation import CENSORED_NOTE

MAX_CELLS = 1000
MAX_NAMES = 512
"""The limit on the score and tag names in one cell. Each becomes a column."""
MAX_PADDING = 10_000_000
"""The limit on empty column entries, which use as much memory as filled ones."""

_logger = logging.getLogger(__name__)


CellSource = (
    str | PathLike[str] | Cell | Iterable[str | PathLike[str] | Cell | Record | Mapping[str, Any]] | Any
)
"""A path, a cell or a data frame; or an iterable of paths, cells, data frames, records and dicts."""


def load_cells(
    paths: CellSource,
    *,
    names: Mapping[str, str] | None = None,
    fields: FieldMapping | None = None,
    require_labels: bool = True,
) -> list[Cell]:
    """Load records into one cell for each model and dataset. Ignored input is logged as a warning.

    Args:
        paths: A record file, result file, table, run or directory; a cell; a pandas or Polars frame; or an
            iterable of these, of `Record`s and of dicts; or a dict of frames by model, which answer the same items.
        names: `"MODEL/DATASET"` by the path of a file or run. It overrides what the records state, and an
            empty part is left unchanged. The model may contain slashes.
        fields: The name of another tool's field by role, such as `{"click": "output.xy"}`, for the roles
            that are not found by their standard names. It does not apply to records in our own format.
        require_labels: If false, a table that is given as a file may lack `correct`, or have empty cells in it.

    Returns:
        The cells that were passed in, then the others in order of first appearance.

    Raises:
        InputError: The input is empty or invalid, a cell is given twice, `fields` cannot be applied, or `names`
            has a malformed value or a path that was not read.
    """
    validate_field_mapping(fields or {})
    inputs, options = list_inputs(paths), ReadOptions(fields or {}, require_labels)
    unused_names = _parse_cell_names(names or {})
    builders: dict[tuple[str, str], _CellBuilder] = {}
    warnings: list[str] = []
    for source in _iter_sources(inputs, warnings, options):
        model, dataset = unused_names.pop(source.path.resolve(), ("", "")) if source.path else ("", "")
        for line, record in source.records:
            record.model, record.dataset = model or record.model, dataset or record.dataset
            key = _get_cell_key(record, source)
            if key not in builders:
                _validate_new_cell(key, builders, source, line)
                builders[key] = _CellBuilder(*key)
            builders[key].add(record, source, line)
    for path in unused_names:
        raise InputError("names has this path, which was not read", "Name an input file or run.", file=path)
    _reject_duplicate_files(builders.values())
    cells = [cell for cell in inputs if isinstance(cell, Cell)]
    cells += [builders.pop(key).build_cell() for key in list(builders)]
    for name, count in Counter(cell.name for cell in cells).items():
        if count > 1:
            raise InputError(f"the cell {name!r} is given twice", "Give each a model or dataset of its own.")
    for warning in warnings:
        _logger.warning(warning)
    return cells


read = load_cells
"""The public name of `load_cells`."""


def list_inputs(source: CellSource) -> list[Any]:
    """Return the paths, cells, data frames, records and dicts in `source`, consuming it if it is an iterator."""
    if isinstance(source, Mapping) and source and all(map(is_data_frame, source.values())):
        from misclick.records.readers.table_files import name_data_frame

        return [name_data_frame(frame, str(model)) for model, frame in source.items()]
    if isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable) or is_data_frame(source):
        return [source]
    return list(source)


def load_single_cell(source: CellSource, name: str | None = None, fields: FieldMapping | None = None) -> Cell:
    """Load `source` and return its only cell, or the one whose `model/dataset`, model or dataset is `name`."""
    cells = load_cells(source, fields=fields)
    matches = [cell for cell in cells if name in (None, cell.name, cell.model, cell.dataset)]
    if len(matches) == 1:
        return matches[0]
    if name and not matches:
        raise InputError(
            f"there is no cell {name!r}", suggest_name(name, [cell.name for cell in cells]), field="cell"
        )
    listed_names = ", ".join(cell.name for cell in matches[:8]) + ", ..." * (len(matches) > 8)
    problem = f"there are {len(matches)} cells, and a gate is for one model on one kind of traffic"
    raise InputError(problem, f"Choose one with `cell`: {listed_names}.")


def _iter_sources(inputs: list[Any], warnings: list[str], options: ReadOptions) -> Iterator[RecordSource]:
    if not inputs:
        raise InputError("there are no records to read", "Give a record file, a run, a directory or records.")
    paths, rows = [], []
    for value in inputs:
        if isinstance(value, str | PathLike):
            paths.append(value)
        elif isinstance(value, Record | Mapping):
            rows.append(value if isinstance(value, Record | dict) else dict(value))
        elif is_data_frame(value):
            yield from open_in_memory(value, warnings, options)
        elif not isinstance(value, Cell):
            problem = (
                f"the input must be paths, cells, data frames, records or dicts, got {type(value).__name__}"
            )
            raise InputError(problem, "Convert it to one of these.")
    if paths:
        yield from find_sources(paths, warnings, options)
    if rows:
        yield from open_in_memory(rows, warnings, options)


def read_records(paths: Paths) -> Iterator[Record]:
    """Stream the records, with `model` and `dataset` filled in. Checks across records are not made."""
    for source in find_sources(paths, [], ReadOptions()):
        for _, record in source.records:
            record.model, record.dataset = _get_cell_key(record, source)
            yield record


def _parse_cell_names(names: Mapping[str, str]) -> dict[Path, tuple[str, str]]:
    cell_names = {}
    for path, name in names.items():
        model, separator, dataset = name.rpartition("/")
        if not separator:
            raise InputError(f"a cell name must be MODEL/DATASET, got {format_value(name)}", file=path)
        cell_names[Path(path).resolve()] = normalize_name(model), normalize_name(dataset)
    return cell_names


def _get_cell_key(record: Record, source: RecordSource) -> tuple[str, str]:
    return normalize_name(record.model) or normalize_name(source.model), normalize_name(
        record.dataset
    ) or source.dataset


def _validate_new_cell(
    key: tuple[str, str], existing_keys: Collection[tuple[str, str]], source: RecordSource, line: int
) -> None:
    if len(existing_keys) == MAX_CELLS:
        remedy = "Use model and dataset to name a cell, not an item."
        raise InputError(
            f"there are more than {MAX_CELLS:,} cells", remedy, file=source.path, line=line, field="model"
        )
    name = "/".join(key)
    for other in map("/".join, existing_keys):
        if other.casefold() == name.casefold():
            problem = f"the cells {format_value(name)} and {format_value(other)} differ only in letter case"
            raise InputError(
                problem, "Spell them alike, or rename one.", file=source.path, line=line, field="model"
            )


def _reject_duplicate_files(builders: Iterable["_CellBuilder"]) -> None:
    """Reject identical files that state no model. They are named by file name, so would count as two models."""
    sources_by_digest: dict[str, RecordSource] = {}
    for source in (
        source for builder in builders if not builder.states_model for source in builder.start_rows
    ):
        if (
            source.path
            and not source.run
            and (other := sources_by_digest.setdefault(source.digest, source)) is not source
        ):
            problem = f"the same cell is given twice: this is a copy of {other.path}"
            raise InputError(problem, "Give it once.", file=source.path)


@dataclass
class _CellBuilder:
    """Accumulates the records of one cell, with the source and line of each."""

    model: str
    dataset: str
    builder: ColumnBuilder = field(default_factory=ColumnBuilder)
    start_rows: dict[RecordSource, int] = field(default_factory=dict)
    lines: "array[int]" = field(default_factory=lambda: array("q"))
    names: set[str] = field(default_factory=set)
    has_explicit_name: bool = True
    states_model: bool = False

    def add(self, record: Record, source: RecordSource, line: int) -> None:
        if source not in self.start_rows:
            self.has_explicit_name &= bool(record.model and record.dataset)
            self.states_model |= bool(record.model)
            self._validate_joinable(source, line)
            self.start_rows[source] = len(self.lines)
        self.lines.append(line)
        self.names.update(record.scores, record.tags)
        if len(self.names) > MAX_NAMES:
            problem = f"the cell has more than {MAX_NAMES} names of scores and tags"
            raise self._build_error(
                len(self.lines) - 1, "scores", problem, "Use the same names in every record."
            )
        try:
            self.builder.add(record)
        except InputError as error:
            raise self._build_error(len(self.lines) - 1, "reviewers", error.problem, error.remedy) from None
        except ValueError as error:
            remedy = "Give every record the state of the same layer, averaged over its tokens."
            raise self._build_error(len(self.lines) - 1, "hidden", str(error), remedy) from None

    def build_cell(self) -> Cell:
        run, (empty, filled) = next(iter(self.start_rows)).run, self.builder.count_padding()
        if empty > max(MAX_PADDING, 10 * filled):
            problem = "a few records have far more responses, scores or tags than the rest"
            remedy = "Give the records about the same fields, or put those few in a cell of their own."
            raise InputError(problem, remedy, file=next(iter(self.start_rows)).path)
        cell = Cell(self.model, self.dataset, run or self._build_origin(), **self.builder.build_columns())
        if len(set(cell.ids)) < len(cell):
            raise self._build_duplicate_error(cell)
        # A run is never refused: its answers are paid for, and the findings say what is wrong with them.
        for rows, name, problem, remedy in () if run else find_file_problems(cell):
            raise self._build_error(int(rows.argmax()), name, problem, remedy)
        return cell

    def _build_origin(self) -> CellOrigin:
        censored = any(CENSORED_NOTE in source.notes for source in self.start_rows)
        # The digests identify the cell only if all of its records come from files.
        is_from_files = all(source.path for source in self.start_rows)
        files = {str(source.path): source.digest for source in self.start_rows if is_from_files}
        note = f"The reader {CENSORED_NOTE}." if censored else ""
        return CellOrigin(files, note=note, model_from_file_name=not self.states_model)

    def _validate_joinable(self, source: RecordSource, line: int) -> None:
        """Reject a second source of this cell, unless both are files that state its model and dataset."""
        other = next(iter(self.start_rows), None)
        if other is None:
            return
        name = format_value(f"{self.model}/{self.dataset}")
        problem = f"the cell {name} is given twice: also in {other.path or 'memory'}"
        if source.run or other.run:
            remedy = "Give it once, or join the shards of one capture with misclick merge."
            raise InputError(problem, remedy, file=source.path)
        if not self.has_explicit_name and not source.path:
            raise InputError(
                problem, "Give each data frame a model column, or pass a dict of frames by model."
            )
        if not self.has_explicit_name:
            remedy = "Give it once, or name each file's model and dataset in its records."
            raise InputError(problem, remedy, file=source.path, line=line, field="dataset")

    def _build_duplicate_error(self, cell: Cell) -> InputError:
        first: dict[str, int] = {}
        row = next(row for row, name in enumerate(cell.ids) if first.setdefault(name, row) != row)
        (source, _), (other, line) = self._locate_row(row), self._locate_row(first[cell.ids[row]])
        name = format_value(cell.ids[row])
        if other is not source:
            problem = (
                f"the cell {format_value(cell.name)} is given twice: the id {name} is also in {other.path}"
            )
            return self._build_error(
                row, "id", problem, "Give it once, or change one file's model or dataset."
            )
        problem = f"the id {name} is a duplicate" + (f" of line {line}" if line else "")
        return self._build_error(row, "id", problem, "Give each item an id of its own, or delete the copy.")

    def _locate_row(self, row: int) -> tuple[RecordSource, int]:
        source = next(source for source, start in reversed(self.start_rows.items()) if start <= row)
        return source, self.lines[row]

    def _build_error(self, row: int, name: str, problem: str, remedy: str) -> InputError:
        source, line = self._locate_row(row)
        return InputError(problem, remedy, file=source.path, line=line, field=name)
