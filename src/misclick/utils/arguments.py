"""Normalisation of the arguments of public functions."""

from collections.abc import Iterable

from misclick.errors import InputError


def normalize_names(names: Iterable[str] | None) -> tuple[str, ...] | None:
    """Return `names` as a tuple, or None for None. A string is one name, not a sequence of characters."""
    if names is None:
        return None
    return (names,) if isinstance(names, str) else tuple(names)


def parse_method_names(methods: Iterable[str] | None, *, allow_empty: bool = False) -> tuple[str, ...] | None:
    """Return the distinct names in `methods`, or None for None. A string is split at commas.

    Raises:
        InputError: An entry is not a string, or there are no names and `allow_empty` is false.
    """
    if methods is None:
        return None
    if isinstance(methods, str):
        methods = filter(None, map(str.strip, methods.split(",")))
    names = list(methods) if isinstance(methods, Iterable) else [methods]
    for name in names:
        if not isinstance(name, str):
            remedy = "Pass a function's name, after registering it with @misclick.method(needs=...)."
            raise InputError(f"methods must hold names, got {type(name).__name__}", remedy, field="methods")
    if not (distinct_names := tuple(dict.fromkeys(names))) and not allow_empty:
        raise InputError("no method is named", "Name at least one, or omit `methods`.", field="methods")
    return distinct_names
