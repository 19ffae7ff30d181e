"""The leaves that a partial restore found on one side only."""

import warnings
from dataclasses import dataclass

from meshloom._base.text import some_text
from meshloom._checkpoint.errors import bulleted


@dataclass(frozen=True)
class Unmatched:
    """What a restore with `partial=True` left out.

    Attributes:
        missing: The paths that only the target has. They keep their values.
        unused: The paths that only the checkpoint has, after any renaming.
    """

    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


def show_unmatched(unmatched: Unmatched, place: str) -> None:
    lines = []
    if unmatched.missing:
        lines.append(f"missing from it, and left as they were: {_listed(unmatched.missing)}")
    if unmatched.unused:
        lines.append(f"in it, but not used: {_listed(unmatched.unused)}")
    if lines:
        hint = "\nIf these are the same leaves under other names, pass rename=." * (len(lines) == 2)
        warnings.warn(f"{place} was restored in part. These leaves are{bulleted(lines)}{hint}", stacklevel=4)


def _listed(paths: tuple[str, ...]) -> str:
    return some_text(list(map(repr, paths)), 8)
