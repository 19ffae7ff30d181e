"""New names for the arrays of a checkpoint, by patterns or by a function."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from meshloom._base.text import some_text
from meshloom._checkpoint.errors import CheckpointError

T = TypeVar("T")

Rename = Mapping[str, str | None] | Callable[[str], str | None]
"""From saved names to new ones. None leaves an array out."""

_EXAMPLE = "{'encoder/*/weight': 'params/*/kernel'}"


def renamed(
    arrays: Mapping[str, T], rename: Rename | None, *, remedy: str = "Give each a name of its own."
) -> dict[str, T]:
    """`arrays` under their new names. `remedy` ends the error for two that would share one."""
    if rename is None:
        return dict(arrays)
    if isinstance(rename, Mapping):
        names = _by_patterns(list(arrays), rename)
    elif callable(rename):
        names = {name: rename(name) for name in arrays}
    else:
        raise CheckpointError(f"rename takes a dict such as {_EXAMPLE}, or a function of a name, not {rename!r}")
    origins: dict[str, str] = {}
    for old, new in names.items():
        if not isinstance(new, str | None):
            raise CheckpointError(f"rename gives {new!r} for {old!r}. Return a name, or None to leave the array out.")
        if new is not None and (other := origins.setdefault(new, old)) != old:
            raise CheckpointError(f"{other!r} and {old!r} would both be named {new!r}. {remedy}")
    if arrays and not origins:
        raise CheckpointError("the renames leave out every array")
    return {new: arrays[old] for new, old in origins.items()}


def _by_patterns(names: list[str], rules: Mapping[str, str | None]) -> dict[str, str | None]:
    """The first pattern that matches a name decides."""
    results: dict[str, str | None] = {}
    for pattern, replacement in rules.items():
        _check_rule(pattern, replacement)
        matches = _matching(pattern, names)
        if not matches:
            raise CheckpointError(
                f"the rename of {pattern!r} matches none of the saved names: {some_text(list(map(repr, names)), 5)}. "
                "A pattern matches whole keys of a name, and * matches anything. "
                "`meshloom checkpoint ls` shows every name."
            )
        if matches.keys() <= results.keys():
            raise CheckpointError(f"the rename of {pattern!r} matches only names that earlier ones take. Put it first.")
        for name, match in matches.items():
            results.setdefault(name, None if replacement is None else _filled(replacement, match))
    return {name: results.get(name, name) for name in names}


def _matching(pattern: str, names: list[str]) -> dict[str, re.Match[str]]:
    """The names that start with the pattern's keys. Failing that, as for a layout, that end with or hold them."""
    keys = "(.*?)".join(map(re.escape, pattern.rstrip("/").split("*")))
    for before, after in (("", "/.*|"), (".*/", ""), (".*?/", "/.*")):
        expression = re.compile(f"({before}){keys}({after})", re.DOTALL)
        if matches := {name: match for name in names if (match := expression.fullmatch(name))}:
            return matches
    return {}


def _check_rule(pattern: object, replacement: object) -> None:
    if not isinstance(pattern, str) or not isinstance(replacement, str | None):
        raise CheckpointError(f"rename maps names to names or None, as in {_EXAMPLE}, not {pattern!r}: {replacement!r}")
    if replacement is not None and replacement.count("*") > pattern.count("*"):
        raise CheckpointError(f"cannot rename {pattern!r} to {replacement!r}, which has more * than the pattern fills")


def _filled(replacement: str, match: re.Match[str]) -> str:
    before, *wildcards, rest = match.groups("")
    first, *others = replacement.rstrip("/").split("*")
    start = first + "".join(wildcard + text for wildcard, text in zip(wildcards, others, strict=False))
    return before + start + rest if start else (before.removesuffix("/") + rest).removeprefix("/")
