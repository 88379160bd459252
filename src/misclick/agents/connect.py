"""Create a backend from a model specifier and its options."""

import inspect
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from misclick.agents import profiles
from misclick.agents.backend import Backend, is_backend
from misclick.agents.profiles import Profile, Prompts
from misclick.agents.vendors import VENDORS
from misclick.errors import InputError, suggest_name

Model = str | PathLike[str] | Backend | Callable[..., Any]
_SCHEMES = (*VENDORS, "python", "demo")
_PROFILE_OPTIONS = {*Profile.__struct_fields__, *Prompts.__struct_fields__}
_FALLBACK_FAMILIES = {"demo": "demo", **{name: vendor.default_family for name, vendor in VENDORS.items()}}


def connect(model: Model, *, profile: str | PathLike[str] | Profile | None = None, **options: Any) -> Backend:
    """Create a backend for a model. No weights are loaded until the first call.

    Args:
       model: `demo`, a hub id or model directory, `VENDOR:ID`, `python:FILE.py:NAME`, a function, or a
           backend, which is returned unchanged.
       profile: A family name, TOML file or `Profile`. By default, the one that matches the model id.
       **options: A field or prompt name of `Profile` overrides it; any other goes to the backend.

    Returns:
       The backend.

    Raises:
       InputError: The model, the profile or an option is unknown or invalid.
    """
    return create_backend_factory(model, profile=profile, **options)()


def create_backend_factory(
    model: Model, *, profile: str | PathLike[str] | Profile | None = None, **options: Any
) -> Callable[[], Backend]:
    """Validate the arguments of `connect`, and return a function that creates the backend on any machine."""
    options = {name: value for name, value in options.items() if value is not None}
    if is_backend(model):
        if profile or options:
            raise InputError("an existing backend takes no options", "Pass them when creating it.")
        return lambda: model
    scheme, name = _parse_model_spec(model)
    overrides = {key: options.pop(key) for key in _PROFILE_OPTIONS.intersection(options)}
    resolved_profile = _resolve_profile(scheme, str(options.get("capabilities", name)), profile, overrides)
    if scheme in VENDORS:
        from misclick.agents.api import create_api_backend

        return _bind_factory(create_api_backend, scheme, name, resolved_profile, **options)
    if scheme == "python":
        from misclick.agents.function import FunctionBackend, get_model_id

        function = model if callable(model) else _load_function(name)
        # Computed here, since a Ray worker may not have the source file.
        options["model_id"] = get_model_id(function, options.get("model_id"))
        return _bind_factory(FunctionBackend, function, resolved_profile, **options)
    if scheme == "demo":
        from misclick.agents.demo import create_demo_backend

        return _bind_factory(create_demo_backend, profile=resolved_profile, **options)
    from misclick.agents.local import LocalBackend

    return _bind_factory(LocalBackend, name, resolved_profile or profiles.find_model_profile(name), **options)


def get_model_name(model: Model, adapter: str | PathLike[str] | None = None) -> str:
    """Return the model's display name, which contains no path."""
    if is_backend(model):
        description = model.describe()
        return str(description.get("model") or description.get("function") or type(model).__name__)
    scheme, name = _parse_model_spec(model)
    if scheme == "demo":
        return str(model)
    if scheme == "python":
        return name.rpartition(":")[2]
    if not scheme and Path(name).is_dir():
        name = Path(name).resolve().name
    return f"{name}+{Path(adapter).resolve().name}" if adapter else name


def _parse_model_spec(model: Model) -> tuple[str, str]:
    """Split a model specifier into its scheme, which is empty for open weights, and its name."""
    if callable(model):
        return "python", getattr(model, "__name__", type(model).__name__)
    text = str(model).strip()
    scheme, colon, name = text.partition(":")
    if text == "demo" or (scheme in (*VENDORS, "python") and name):
        return scheme, name
    if scheme in _SCHEMES or not text:
        remedy = "Pass a hub id, a model directory, demo, or VENDOR:ID, as in openai:gpt-5.4."
        raise InputError(f"{text!r} names no model", remedy, field="model")
    if colon and not Path(text).exists():
        remedy = f"{suggest_name(scheme, _SCHEMES)} A function is given as python:FILE.py:FUNCTION."
        raise InputError(f"unknown model scheme {scheme!r}", remedy, field="model")
    return "", text


def _resolve_profile(
    scheme: str, name: str, requested: str | PathLike[str] | Profile | None, overrides: dict[str, Any]
) -> Profile | None:
    """Return the profile with `overrides` applied, or None to use the backend's default."""
    if requested:
        return profiles.profile(requested, **overrides)
    if not overrides:
        return None
    try:
        base_profile = profiles.find_model_profile(name)
    except InputError:
        if not (family := _FALLBACK_FAMILIES.get(scheme)):
            raise
        base_profile = profiles.profile(family)
    return profiles.profile(base_profile, **overrides)


def _bind_factory(factory: Callable[..., Backend], *arguments: Any, **options: Any) -> Callable[[], Backend]:
    """Bind arguments to `factory`, rejecting options that it does not accept."""
    parameters = list(inspect.signature(factory).parameters.values())[len(arguments) :]
    parameter_names = {parameter.name for parameter in parameters}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for name in options.keys() - parameter_names:
            remedy = suggest_name(name, parameter_names | _PROFILE_OPTIONS)
            raise InputError(f"this kind of model takes no option {name!r}", remedy)
    return partial(factory, *arguments, **options)


def _load_function(specifier: str) -> Callable[..., Any]:
    """Load the function that `FILE.py:NAME` or `MODULE:NAME` specifies."""
    source, _, name = specifier.rpartition(":")
    remedy = "Write it as python:agent.py:click, or python:package.module:click."
    if not source or (source.endswith(".py") and not Path(source).is_file()):
        raise InputError(f"there is no Python file or module in {specifier!r}", remedy, field="model")
    # As `python agent.py` and `python -m` do, so that the agent finds its own modules.
    sys.path.append(str(Path(source).resolve().parent if source.endswith(".py") else Path.cwd()))
    try:
        namespace = runpy.run_path(source) if source.endswith(".py") else vars(import_module(source))
    except ModuleNotFoundError as error:
        raise InputError(f"{source} cannot be imported: {error}", remedy, field="model") from None
    if not callable(function := namespace.get(name)):
        raise InputError(f"{source} has no function {name!r}", remedy, field="model")
    return function
