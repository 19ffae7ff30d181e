"""The arrays that a run's save takes over from an earlier step, since their values have not changed.

On a disk their files are linked into the new step. TensorStore can neither link nor copy in an object store, so there
an array that has lasted from one save to the next is written once more, beside the steps, and then referred to.
Either way the run has two copies, which its steps take in turn, so that one damaged file does not spoil them all.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from meshloom._checkpoint.errors import CheckpointError, bulleted
from meshloom._checkpoint.format import grid, manifest
from meshloom._checkpoint.format.arrays import StoredArray, digest
from meshloom._checkpoint.format.manifest import Entry
from meshloom._checkpoint.io import origins
from meshloom._checkpoint.io.origins import Origin
from meshloom._checkpoint.io.parallel import Task, run_all, together
from meshloom._checkpoint.io.sources import Source
from meshloom._checkpoint.io.store import Folder
from meshloom._checkpoint.run import runs

# Steps that share files are damaged together, which a small saving is not worth.
_LEAST_SHARE = 0.1

_runs_without_links: set[str] = set()


class Neighbours(NamedTuple):
    recent: list[int]
    """The steps whose files may be taken."""
    fallback: int | None
    """The step that will be restored if this one is damaged, and so must have no file in common with it."""


class Reuse:
    """One save's part in that. Every process takes the same decisions, and a share of the files."""

    def __init__(self, folder: Folder, sources: Sequence[Source], entries: list[Entry]) -> None:
        """`entries` are those of a save that writes everything, and are changed in place."""
        self._folder, self._run = folder, folder.parent_location
        self._entries, self._fresh = entries, list(entries)
        self._sources = sources
        self._origins = [source.origins for source in sources]
        self.taken: dict[int, Origin] = {}
        """By the index of the entry, the arrays that need no writing."""
        self._unchanged: dict[int, Origin] = {}

    def choose(self, neighbours: Neighbours) -> None:
        """Training waits for this, so it only looks for one file of each array."""
        found = {index: origin for index in range(len(self._entries)) if (origin := self._origin(index))}
        copies: dict[int, Origin] = {}
        offers = together("what a save reuses", partial(self._offer, found, neighbours, copies))
        agreed = [i for i in found if all(str(i) in offer and offer[str(i)] == offers[0][str(i)] for offer in offers)]
        if not self._is_worthwhile(agreed):
            return
        for index in agreed:
            fresh, self._unchanged[index] = self._fresh[index], found[index]
            if self._folder.remote:
                self._fresh[index] = self._entries[index] = replace(fresh, folder=manifest.SHARED + fresh.folder)
            if copy := copies.get(index):
                place = copy.entry.folder if self._folder.remote else fresh.folder
                self._entries[index] = replace(copy.entry, paths=fresh.paths, folder=place)
                self.taken[index] = copy

    def secure(self, topic: str) -> None:
        """Link and check what was taken. An array that is not whole is left to be written after all."""
        shares = together(f"reusing arrays for {topic}", self._find_problems)
        problems = {int(index): problem for share in shares for index, problem in share.items()}
        if not problems:
            return
        for index in problems:
            del self.taken[index]
            self._entries[index] = self._fresh[index]
        together(f"discarding arrays of {topic}", partial(self._discard, problems))

    def remember(self) -> None:
        """Call once the save is committed."""
        for index, entry in enumerate(self._entries):
            checked = self._unchanged[index].checked if index in self._unchanged else {}
            origins.note(self._origins[index], Origin(self._folder, entry, checked))

    def _origin(self, index: int) -> Origin | None:
        origin, new = (self._origins[index] or {}).get(self._run), self._entries[index]
        if origin is None or self._run in _runs_without_links:
            return None
        old = origin.entry
        # That nothing changed between two saves of one step says nothing about the steps to come.
        repeated = self._folder.remote and not old.shared and str(origin.folder) == str(self._folder)
        same = (old.shape, old.dtype, old.stored_dtype) == (new.shape, new.dtype, new.stored_dtype)
        return origin if same and not repeated else None

    def _is_worthwhile(self, indices: Iterable[int]) -> bool:
        saving = sum(self._entries[index].stored_bytes for index in indices)
        return saving > 0 and saving >= _LEAST_SHARE * sum(entry.stored_bytes for entry in self._entries)

    def _offer(self, found: dict[int, Origin], neighbours: Neighbours, copies: dict[int, Origin]) -> dict[str, Any]:
        """The arrays that this process finds unchanged, each with the copy to take, which also goes in `copies`."""
        if not self._is_worthwhile(found):
            return {}
        held = {step: self._arrays_of(step) for step in {*neighbours.recent, neighbours.fallback}}
        offer: dict[str, Any] = {}

        def look(index: int, origin: Origin) -> None:
            if self._sources[index].may_alias and not self._has_same_bytes(index, origin.entry):
                return
            content = origin.entry.content
            barred = {None, *map(_identity, held[neighbours.fallback].get(content, ()))}
            known = [origin, *(copy for step in neighbours.recent for copy in held[step].get(content, ()))]
            usable = (c for c in known if (c.entry.shared or not self._folder.remote) and _identity(c) not in barred)
            copy = next(usable, None)
            if copy is not None:
                if _is_mine(index) and not _is_present(copy):
                    return
                copies[index] = replace(copy, checked=origin.checked)
            offer[str(index)] = [origin.entry.folder, copy and copy.entry.folder]

        run_all((partial(look, *item) for item in found.items()), min(self._folder.threads, len(found)))
        return offer

    def _arrays_of(self, step: int | None) -> dict[tuple[Any, ...], list[Origin]]:
        """By their content."""
        arrays: dict[tuple[Any, ...], list[Origin]] = {}
        if step is not None:
            folder = runs.step_folder(self._folder.parent, step)
            with suppress(CheckpointError):
                for entry in manifest.load(folder).arrays:
                    arrays.setdefault(entry.content, []).append(Origin(folder, entry))
        return arrays

    def _has_same_bytes(self, index: int, old: Entry) -> bool:
        """In this process's tiles."""
        return old.chunk_shape == self._entries[index].chunk_shape and all(
            digest(np.asarray(values[grid.within(old.box(at), box)], old.stored)) == old.digests[old.number(at)]
            for box, values in self._sources[index].tiles()
            for at in old.positions(box)
        )

    def _find_problems(self) -> dict[str, str]:
        problems: dict[str, str] = {}

        def attempt(index: int, task: Task) -> None:
            try:
                if str(index) not in problems:
                    task()
            except CheckpointError as error:
                problems[str(index)] = str(error)

        # Every link comes before the slow part, in case the earlier step is being removed.
        for tasks in (self._links(), self._checks()):
            run_all((partial(attempt, *task) for task in tasks), self._folder.threads)
        return problems

    def _links(self) -> Iterator[tuple[int, Task]]:
        for index in () if self._folder.remote else self.taken:
            self._folder.create(self._entries[index].folder)
            yield from ((index, partial(self._link, index, position)) for position in self._positions(index))

    def _link(self, index: int, position: grid.Position) -> None:
        old, name = self.taken[index], self._entries[index].chunk_file(position)
        if not self._folder.link(name, f"{old.entry.home(old.folder)}/{old.entry.chunk_file(position)}"):
            _runs_without_links.add(self._run)

    def _checks(self) -> Iterator[tuple[int, Task]]:
        for index, origin in self.taken.items():
            array = StoredArray(self._folder, self._entries[index])
            if array.entry.shared and _is_mine(index):
                yield index, array.check_metadata
            yield from ((index, partial(_check, array, at, origin.checked)) for at in self._positions(index))

    def _positions(self, index: int) -> list[grid.Position]:
        return [at for number, at in enumerate(self._entries[index].positions()) if _is_mine(index + number)]

    def _discard(self, problems: dict[int, str]) -> None:
        if jax.process_index() == 0:
            for index in () if self._folder.remote else problems:
                self._folder.delete_subfolder(self._entries[index].folder)
            warnings.warn(
                f"unchanged arrays are written again for {self._folder}, since their earlier files cannot be used. "
                f"Check the earlier steps with `meshloom checkpoint verify`:{bulleted(list(problems.values()))}",
                RuntimeWarning,
                stacklevel=1,
            )


def _identity(copy: Origin) -> object:
    return copy.entry.home(copy.folder).identity(copy.entry.first_file)


def _is_present(copy: Origin) -> bool:
    with suppress(CheckpointError):
        return copy.entry.home(copy.folder).has(copy.entry.first_file)
    return False


def _is_mine(number: int) -> bool:
    return number % jax.process_count() == jax.process_index()


def _check(array: StoredArray, position: grid.Position, checked: dict[str, bytes]) -> None:
    """A file can decay with no sign of it. A store guards its objects, and revises one that is replaced."""
    file = array.entry.chunk_file(position)
    revision = array.folder.revision(file) if array.folder.remote else None
    if revision is None or checked.get(file) != revision:
        array.read_chunk(position)
    if revision is not None:
        checked[file] = revision
