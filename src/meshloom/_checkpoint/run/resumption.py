"""What entitles a manager to add to a run that has steps already."""

import os
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from meshloom._checkpoint.holders import TreeHolder
from meshloom._checkpoint.run.history import step_named


@dataclass(frozen=True)
class Resumption:
    base: int | None = None
    """The step that the state was restored from."""
    seen: frozenset[int] | None = None
    """The run's steps at the time, if they were listed."""


# By the run's location. A restore counts once, for whichever manager of this process saves there next.
_restored: dict[str, Resumption] = {}
_saved_to: WeakKeyDictionary[TreeHolder, set[str]] = WeakKeyDictionary()


def note_resumed(run: str, resumption: Resumption) -> None:
    _restored[run] = resumption


def note_restore(checkpoint: str) -> None:
    run, name = os.path.split(checkpoint)
    if (step := step_named(name)) is not None:
        _restored[run] = Resumption(step)


def note_save(run: str, state: object) -> None:
    _restored.pop(run, None)
    if isinstance(state, TreeHolder):
        _saved_to.setdefault(state, set()).add(run)


def find(run: str, state: object) -> Resumption | None:
    """A loop that was saved to the run goes on with it, through any manager."""
    is_same_loop = isinstance(state, TreeHolder) and run in _saved_to.get(state, ())
    return _restored.get(run, Resumption() if is_same_loop else None)
