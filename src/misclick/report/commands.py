"""The commands that reproduce the figures of an answer card."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from misclick.datasets.demo import demo_cells
from misclick.evaluation.config import EvaluationConfig
from misclick.records.runs.schema import MANIFEST_FILE
from misclick.report.answers import Recommendation
from misclick.report.view import CellView
from misclick.scores.discovery import PLUGIN_MODULE_PREFIX, get_all_methods


class Commands(NamedTuple):
    evaluate: str
    gate_fit: str
    second_model: str | None


def build_commands(
    recommendation: Recommendation, views: list[CellView], settings: Mapping[str, Any]
) -> Commands:
    """Return shell commands for the inputs and `settings` of one cell."""
    view = recommendation.view
    inputs = _list_input_arguments(view)
    read_options = [
        *(_format_option("fields", f"{role}={name}") for role, name in settings.get("fields", {}).items()),
        *(f"--plugin {plugin}" for plugin in _list_plugins(view)),
    ]
    defaults = asdict(EvaluationConfig())
    defaults |= defaults.pop("options")
    options = [
        _format_option(name, value)
        for name, value in settings.items()
        if name in defaults and value != defaults[name]
    ]
    fit_options = [_format_option("seed", settings["seed"])] if settings.get("seed") else []
    if sum(inputs[0] in _list_sources(other)[:1] for other in views) > 1:
        fit_options.append(_format_option("cell", view.name))
    if (methods := next(iter(view.tables["gate_fit"]["methods"]), None)) is not None:
        fit_options.append(_format_option("methods", methods))

    def build_evaluate_command(arguments: list[str]) -> str:
        return " ".join(
            ["misclick evaluate", *dict.fromkeys(arguments), *read_options, *options, "--out results"]
        )

    pair = recommendation.best_second_model
    partner_name = pair and f"{pair['reviewer']}/{pair['dataset']}"
    partner_inputs = [
        argument for other in views if other.name == partner_name for argument in _list_input_arguments(other)
    ]
    return Commands(
        build_evaluate_command(inputs),
        " ".join(["misclick gate fit", *inputs, *read_options, *fit_options, "--risk 0.1 --out gate.json"]),
        build_evaluate_command([*inputs, *partner_inputs]) if pair else None,
    )


def _list_input_arguments(view: CellView) -> list[str]:
    source, *others = _list_sources(view) or ["RECORDS"]
    has_reviewers = bool(view.records and view.records.reviewers)
    return [source, *(f"--reviewer {path}" if has_reviewers else path for path in others)]


def _list_plugins(view: CellView) -> list[str]:
    """Return the files of the cell's methods that were loaded as plugins, or defined in the user's script."""
    functions = [method.function for name, method in get_all_methods().items() if name in view.methods]
    return sorted(
        {
            "METHODS.py"
            if module == "__main__"
            else shlex.quote(f"{module.removeprefix(PLUGIN_MODULE_PREFIX)}.py")
            for module in (str(function.__module__) for function in functions)
            if module == "__main__" or module.startswith(PLUGIN_MODULE_PREFIX)
        }
    )


def _list_sources(view: CellView) -> list[str]:
    paths = list(map(Path, view.records.origin.files)) if view.records else []
    runs = [path.parent for path in paths if path.name == MANIFEST_FILE]
    sources = dict.fromkeys(next((run for run in runs if run in path.parents), path) for path in paths)
    return list(map(_format_source, sources))


def _format_source(path: Path) -> str:
    if path in demo_cells():
        return (
            f""""$(python -c 'import misclick; print(misclick.demo_cells()[{demo_cells().index(path)}])')\""""
        )
    # The directories of an absolute path may identify the user.
    return shlex.quote(path.name if path.is_absolute() else path.as_posix())


def _format_option(name: str, value: Any) -> str:
    flag = f"--{name.replace('_', '-')}"
    text = ",".join(value) if isinstance(value, list | tuple) else str(value)
    return flag if value is True else f"{flag} {shlex.quote(text)}"
