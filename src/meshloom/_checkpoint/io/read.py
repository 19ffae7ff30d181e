"""Restoring: everything is read and checked, on every process, before anything changes."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Literal, TypeVar, overload

import numpy as np
import xxhash

from meshloom._checkpoint.errors import CheckpointError, bulleted
from meshloom._checkpoint.format.manifest import Entry
from meshloom._checkpoint.holders import ArrayHolder, MutableArray, TreeHolder, mutable_array
from meshloom._checkpoint.importers.libraries import Found
from meshloom._checkpoint.io import origins
from meshloom._checkpoint.io.contents import Contents, candidates, open_contents
from meshloom._checkpoint.io.leaves import Item, Leaves
from meshloom._checkpoint.io.origins import Origin
from meshloom._checkpoint.io.parallel import alone, together
from meshloom._checkpoint.io.receivers import Receiver, growing, receiver_like
from meshloom._checkpoint.io.renaming import Rename, renamed
from meshloom._checkpoint.io.store import Location
from meshloom._checkpoint.io.unmatched import Unmatched, show_unmatched
from meshloom._checkpoint.run import resumption, runs
from meshloom._layout.patterns import matching

Tree = TypeVar("Tree")
Grow = bool | str | Sequence[str]


@overload
def restore(
    path: Location,
    like: None = None,
    *,
    partial: bool = False,
    rename: Rename | None = None,
    report: Literal[False] = False,
) -> dict[str, np.ndarray]: ...
@overload
def restore(
    path: Location,
    like: Tree,
    *,
    partial: bool = False,
    rename: Rename | None = None,
    grow: Grow = False,
    report: Literal[False] = False,
) -> Tree: ...
@overload
def restore(
    path: Location,
    like: Tree,
    *,
    partial: bool = False,
    rename: Rename | None = None,
    grow: Grow = False,
    report: Literal[True],
) -> tuple[Tree, Unmatched]: ...
def restore(
    path: Location,
    like: Any = None,
    *,
    partial: bool = False,
    rename: Rename | None = None,
    grow: Grow = False,
    report: bool = False,
) -> Any:
    """Read a checkpoint, whichever mesh it was saved from.

    If `like` has arrays that are spread over several processes, every process must call this. Each reads only the
    parts that its own devices hold.

    Args:
        path: A Meshloom checkpoint, or the folder of a run, whose newest undamaged checkpoint is read. It is local,
            or starts with `s3://` or `gs://`. A local path may also be an Orbax checkpoint, safetensors, Keras 3
            weights or a TensorFlow checkpoint.
        like: A pytree that gives the result its structure, dtypes and shardings. Its variables are filled in place.
        partial: Whether to allow leaves that only the checkpoint has, or only `like`. The latter keep their values.
            A warning shows both.
        rename: New names for the saved arrays. In a dict, a key is a whole name or its leading keys, or failing
            that any run of keys, as in `layouts`. `*` stands for any text, which the `*` of the new name repeats. The
            first key that matches is used. A function takes a saved name and returns the new one. In both, None leaves
            the array out.
        grow: Patterns, as in `layouts`, of the leaves that may be larger than they were saved, or True for all. The
            saved values fill the start of each dimension, and the rest keeps those of `like`.
        report: Whether to return a pair: the tree, and a record of the `missing` and `unused` paths.

    Returns:
        A tree like `like`. With no `like`, a flat dict of NumPy arrays by path, such as `"params/w"`.

    Raises:
        CheckpointError: The checkpoint is missing or damaged, or does not fit `like`; or a rename matches nothing,
            or gives two arrays one name. No variable has changed.
        ImportError: The library that reads this format is not installed.

    Example:
        ```python
        import numpy as np
        from safetensors.numpy import save_file
        import meshloom as ml

        save_file({"dense.weight": np.ones((4, 2), np.float32)}, "model.safetensors")
        like = {"dense": {"kernel": np.zeros((4, 2), np.float32)}}
        params = ml.restore("model.safetensors", like, rename={"*.weight": "*/kernel"})
        assert params["dense"]["kernel"].sum() == 8
        ```
    """
    if isinstance(like, TreeHolder):
        raise CheckpointError("`like` is a loop. Call loop.restore(path) to fill it.")
    if like is None and grow:
        raise CheckpointError("grow= needs `like`, which gives the larger leaves their shapes and their other values.")
    if like is not None:
        tree, unmatched = restore_into(path, like, partial=partial, rename=rename, grow=grow)
    else:
        tree = runs.first_whole(candidates(path), lambda found: _read_all(open_contents(found, path), rename))
        unmatched = Unmatched()
    return (tree, unmatched) if report else tree


def restore_into(
    path: Location | Contents, tree: Tree, *, partial: bool, rename: Rename | None, grow: Grow
) -> tuple[Tree, Unmatched]:
    """Fill the variables of `tree`, all or none, and return it with its other arrays replaced."""
    leaves = Leaves(tree)
    filled, source, unmatched = _restore(
        path, leaves.arrays, rename, allow_missing=partial, allow_extra=partial, grow=grow
    )
    resumption.note_restore(source.path)
    show_unmatched(unmatched, source.path)
    return leaves.rebuild(filled), unmatched


def restore_one(holder: ArrayHolder, path: Location, key: str) -> None:
    _restore(path, [Item([key], mutable_array(holder))], None, allow_missing=False, allow_extra=True)


def _read_all(contents: Contents, rename: Rename | None) -> dict[str, np.ndarray]:
    entries = renamed(contents.entries, rename)
    distinct = {id(entry): entry for entry in entries.values()}
    values = dict(zip(distinct, contents.read_to_host(list(distinct.values())), strict=True))
    return {path: values[id(entry)] for path, entry in entries.items()}


def _restore(
    path: Location | Contents,
    leaves: Sequence[Item],
    rename: Rename | None,
    *,
    allow_missing: bool,
    allow_extra: bool,
    grow: Grow = False,
) -> tuple[list[Item], Found, Unmatched]:
    receivers, may_grow = [_receiver(leaf) for leaf in leaves], _named_by(grow, leaves)
    share = together if any(receiver.spans_processes for receiver in receivers) else alone
    restored: dict[int, tuple[Origin | None, Any]] = {}
    unmatched = Unmatched()

    def read(found: Found) -> dict[str, Any]:
        nonlocal unmatched
        contents = open_contents(found, path)
        saved = renamed(contents.entries, rename)
        takers = [
            _receiver(leaf, grows=True) if index in may_grow and _is_larger(leaf, receiver, saved) else receiver
            for index, (leaf, receiver) in enumerate(zip(leaves, receivers, strict=True))
        ]
        matches = _match(contents, saved, leaves, takers, allow_missing, allow_extra)
        wanted = {path for leaf in leaves for path in leaf.paths}
        missing = (path for index, leaf in enumerate(leaves) if index not in matches for path in leaf.paths)
        unmatched = Unmatched(tuple(missing), tuple(path for path in saved if path not in wanted))
        values = contents.read([(entry, takers[index]) for index, entry in matches.items()])
        for (index, entry), value in zip(matches.items(), values, strict=True):
            restored[index] = contents.origin(entry) if takers[index] is receivers[index] else None, value
        pairs = repr([(leaves[index].paths, entry.paths) for index, entry in matches.items()])
        return {"pairs": xxhash.xxh3_64_hexdigest(pairs.encode()), "marks": contents.marks}

    def attempt(found: Found) -> Found:
        restored.clear()
        seen = share("a restore", lambda: read(found))
        marks: dict[str, Any] = {}
        if any(marks.setdefault(key, mark) != mark for other in seen for key, mark in other["marks"].items()):
            raise CheckpointError(f"the processes see different checkpoints at {found}")
        if any(other["pairs"] != seen[0]["pairs"] for other in seen):
            raise CheckpointError(
                f"the processes would fill different leaves from {found}. Give all the same tree and renames."
            )
        return found

    # Every process goes by the first one's listing.
    listings = share("the start of a restore", lambda: candidates(path))
    source = runs.first_whole([Found(*found) for found in listings[0]], attempt)
    filled = _commit([(leaves[index], value) for index, (_, value) in restored.items()])
    for leaf, (origin, _) in zip(filled, restored.values(), strict=True):
        if origin is not None:
            origins.note(origins.of(leaf.value), origin)
    return filled, source, unmatched


def _named_by(grow: Grow, leaves: Sequence[Item]) -> set[int]:
    """The indices of the leaves that may grow."""
    if isinstance(grow, bool):
        return set(range(len(leaves) * grow))
    owners = [(index, path) for index, leaf in enumerate(leaves) for path in leaf.paths]
    found = {p: matching(p, [path for _, path in owners]) for p in ([grow] if isinstance(grow, str) else grow)}
    if unused := [pattern for pattern, places in found.items() if not places]:
        raise CheckpointError(f"the pattern {unused[0]!r} of grow= matches no leaf of the target")
    return {owners[place][0] for places in found.values() for place in places}


def _is_larger(leaf: Item, receiver: Receiver, saved: dict[str, Entry]) -> bool:
    return any(receiver.exceeds(saved[path]) for path in leaf.paths if path in saved)


def _receiver(leaf: Item, *, grows: bool = False) -> Receiver:
    try:
        receiver = receiver_like(leaf.value)
        return growing(receiver, leaf.value) if grows else receiver
    except ValueError as error:
        raise CheckpointError(f"cannot restore into {leaf.paths[0]!r}: {error}") from error


def _match(
    contents: Contents,
    saved: dict[str, Entry],
    leaves: Sequence[Item],
    receivers: Sequence[Receiver],
    allow_missing: bool,
    allow_extra: bool,
) -> dict[int, Entry]:
    """The entry for each leaf that has one, by the leaf's index."""
    wanted = dict.fromkeys(path for leaf in leaves for path in leaf.paths)
    missing = [] if allow_missing else [f"{p!r}: missing from the checkpoint" for p in wanted if p not in saved]
    extra = (
        [] if allow_extra else [f"{p!r}: in the checkpoint, but not in the target" for p in saved if p not in wanted]
    )
    # In turns, so that a list which is cut short still shows how both sides spell their names.
    unpaired = [line for pair in zip_longest(missing, extra) for line in pair if line]
    problems, matches = [], {}
    for index, (leaf, receiver) in enumerate(zip(leaves, receivers, strict=True)):
        entries = [saved[path] for path in leaf.paths if path in saved]
        if not contents.are_equal(entries):
            problems.append(f"{leaf.paths}: one variable in the target, but saved as different arrays")
        elif entries:
            matches[index] = entries[0]
            if mismatch := receiver.mismatch(entries[0]):
                problems.append(f"{leaf.paths[0]!r}: {mismatch}")
    if wanted and not (matches or problems or unpaired):
        problems.append("they have no path in common")
    if problems or unpaired:
        remedy = "`meshloom checkpoint ls` shows what it holds."
        if (missing and extra) or (allow_missing and not matches):
            remedy += " Where only the names differ, pass rename= to ml.restore or loop.restore."
        if unpaired and not allow_extra:
            remedy += " Pass partial=True to restore only the leaves that both have."
        raise CheckpointError(f"{contents.place} does not fit the target:{bulleted(problems + unpaired)}\n{remedy}")
    return matches


def _commit(restored: Sequence[tuple[Item, Any]]) -> list[Item]:
    """Fill the mutable arrays, all or none, and return the leaves of the restored tree."""
    ready = [(leaf, leaf.value.prepare(new) if isinstance(leaf.value, MutableArray) else new) for leaf, new in restored]
    return [
        Item(leaf.paths, leaf.value.commit(new) if isinstance(leaf.value, MutableArray) else new) for leaf, new in ready
    ]
