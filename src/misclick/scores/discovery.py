"""Discovery of methods: built-in ones, entry points, plugin files and a cell's imported scores."""

import runpy
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np

from misclick.errors import InputError, suggest_name
from misclick.records.cell import Cell
from misclick.scores.registry import COMBINED_METHODS, REGISTRY, Method, ScoreOptions
from misclick.scores.tokens import restrict_to_coordinates
from misclick.utils.arrays import Floats, Mask

_FAMILIES = ("logit", "sampling", "hybrid", "density", "attention", "verbalised", "native", "spatial")
PLUGIN_MODULE_PREFIX = "misclick_plugin_"
_MODULES = [
    f"misclick.scores.{'probes' if family == 'density' else 'families'}.{family}" for family in _FAMILIES
]
API_PANEL = (
    "self_consistency",
    "semantic_entropy",
    "lexical_similarity",
    "ccp",
    "verbalized_1s",
    "verbalized_2s",
    "hedge",
    "imghedge",
)
"""The paper's eight methods that need only response text."""


@cache
def _import_method_modules() -> None:
    for module in _MODULES:
        import_module(module)
    for entry in entry_points(group="misclick.methods"):
        entry.load()


def load_plugin(path: str | Path) -> None:
    """Run a Python file, which registers its `@misclick.method` functions.

    Args:
        path: The file.

    Raises:
        InputError: The file does not exist, or one of its methods is invalid.
    """
    if not Path(path).is_file():
        raise InputError("there is no such plugin", "Give the path of a Python file.", file=path)
    _import_method_modules()
    runpy.run_path(str(path), run_name=PLUGIN_MODULE_PREFIX + Path(path).stem)


def get_all_methods() -> dict[str, Method]:
    """Return the built-in methods by family, followed by users' methods, regardless of import order."""
    _import_method_modules()
    module_order = {module: index for index, module in enumerate(_MODULES)}
    ordered = sorted(
        REGISTRY.values(), key=lambda method: module_order.get(method.function.__module__, len(module_order))
    )
    return {method.name: method for method in ordered}


def validate_method_names(names: Iterable[str], extra: Iterable[str] = (), field: str = "methods") -> None:
    known_names = {*get_all_methods(), *COMBINED_METHODS, *extra}
    for name in names:
        if name not in known_names:
            remedy = f"{suggest_name(name, known_names)} `misclick methods` describes them."
            raise InputError(f"there is no method {name!r}", remedy, field=field)


class _ImportedMethod(Method):
    def get_complete_mask(self, cell: Cell) -> Mask:
        return ~np.isnan(self.function(cell))

    def get_unavailable_reason(self, cell: Cell) -> str | None:
        return None if self.get_complete_mask(cell).any() else "the imported score is empty"


def build_imported_method(name: str, column: str) -> Method:
    def get_stored_scores(cell: Cell) -> Floats:
        return cell.scores.get(column, np.full(len(cell), np.nan))

    return _ImportedMethod(name, "imported", frozenset(), "Computed elsewhere.", get_stored_scores)


def get_cell_methods(cell: Cell) -> dict[str, Method]:
    """Return every method, available on `cell` or not, and the cell's imported scores."""
    methods = get_all_methods()
    for column in sorted(cell.scores):
        name = column
        while name in COMBINED_METHODS or (
            name in methods and not methods[name].get_unavailable_reason(cell)
        ):
            name += "_imported"
        methods[name] = build_imported_method(name, column)
    return methods


def build_method_input(cell: Cell, options: ScoreOptions | None = None) -> Cell:
    """Return `cell` as a method receives it: without labels, and restricted as `options` specifies."""
    unlabelled_cell = cell.without_labels()
    return (
        restrict_to_coordinates(unlabelled_cell) if options and options.coordinates_only else unlabelled_cell
    )


def compute_unfitted_scores(
    cell: Cell, methods: Iterable[Method], options: ScoreOptions | None = None
) -> dict[str, Floats]:
    """Return the scores of the available `methods` that need no fitting, by name."""
    unlabelled_cell = build_method_input(cell, options)
    available_methods = (
        method for method in methods if not method.fit and not method.get_unavailable_reason(unlabelled_cell)
    )
    return {
        method.name: method.compute_scores(unlabelled_cell, options=options) for method in available_methods
    }
