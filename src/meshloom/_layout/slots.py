"""Tell from paths which leaves are an optimizer's slots, and for which weights.

A slot's path is its weight's with another beginning: `opt/0/mu/mlp/up` for `params/mlp/up`. So is the path
of a twin layer, and only the names in the two beginnings tell them apart. Keras instead joins the weight's keys into
one: `adam/mlp_up_momentum`. A wrong guess changes a layout, never a value.
"""

import difflib
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache

from meshloom._base.text import some_text
from meshloom._layout.formats import Format, Spec, axes_in

Keys = tuple[str, ...]

_WEIGHT_ROOTS = {"params", "param", "parameters", "weights", "model"}
_SLOT_KEY = re.compile(
    r"(.*_)?(opt|optim|optimizer|slots?|mu|nu|trace|ema|momentum|velocity|adam)(_.*)?"
    r"|v_row|v_col|inner_states?|acc_grads|sum_of_squares"
)


def find_weights(paths: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> dict[int, int]:
    """The index of each slot's weight, by the slot's index."""
    keys = [tuple(path.split("/")) for path in paths]
    # Two indexes keep the search short, as most pairs of leaves can be ruled out by one path alone.
    by_end: dict[Keys, list[int]] = defaultdict(list)
    by_end_under_root: dict[Keys, list[int]] = defaultdict(list)
    for leaf, path in enumerate(keys):
        for cut in range(len(path) + 1):
            by_end[path[cut:]].append(leaf)
            if 0 < cut < len(path) and _is_root(path[:cut]):
                by_end_under_root[path[cut:]].append(leaf)

    def serves(slot: int, weight: int, shared: int) -> bool:
        own, other = _divergence(keys[slot], keys[weight], shared)
        common = keys[slot][: len(keys[slot]) - shared - len(own)]
        if not own or _names_slots(other) or "params" in common:
            return False
        if not shared:  # The optimizer of one bare array: `opt/0/mu` for `table`.
            return len(other) == 1 and _names_slots(own[-1:]) and shapes[slot] == shapes[weight]
        smaller = len(shapes[slot]) < len(shapes[weight]) or shapes[slot] == (1,)
        alike = smaller or shapes[slot] == shapes[weight]
        if _names_slots(own):  # One such key alone may be a layer, like the `mu` of an autoencoder.
            return alike or len(own) > 1
        return bool(other) and alike and _is_root(keys[weight][:-shared]) and _WEIGHT_ROOTS.isdisjoint(own)

    def likeness(slot: int, weight: int) -> tuple[bool, int, float]:
        foreign = sum(key not in keys[slot] for key in keys[weight])
        spelling = difflib.SequenceMatcher(None, paths[slot], paths[weight]).ratio()
        return shapes[slot] == shapes[weight], -foreign, spelling

    weights = _by_joined_names(paths, shapes)
    known = {*weights, *weights.values()}
    for slot, path in enumerate(keys):
        if not shapes[slot] or slot in known:
            continue
        index = by_end if _names_slots(path) else by_end_under_root
        for shared in reversed(range(len(path))):
            found = [leaf for leaf in index.get(path[len(path) - shared :], ()) if serves(slot, leaf, shared)]
            if found:
                weights[slot] = max(found, key=lambda leaf: likeness(slot, leaf)) if found[1:] else found[0]
                break
    return weights


def warn_of_lost_slots(
    paths: Sequence[str], formats: Sequence[Format], ruled: Sequence[Spec | None], sharded_over: Collection[str]
) -> None:
    """Warn of leaves that may be slots of a weight that a rule splits, but that cannot be tied to it.

    `ruled` has the layout that a rule gives each leaf, if any does. Every leaf gets the axes `sharded_over` anyway.
    """
    split: dict[tuple[int, ...], list[tuple[int, set[str]]]] = defaultdict(list)
    for leaf, (format, spec) in enumerate(zip(formats, ruled, strict=True)):
        if axes := {axis for axis in axes_in(spec or ()) if format.mesh.shape[axis] > 1}.difference(sharded_over):
            split[format.shape].append((leaf, axes))
    unruled = [leaf for leaf, format in enumerate(formats) if ruled[leaf] is None and format.shape in split]
    if not unruled:
        return
    weights = find_weights(paths, [format.shape for format in formats])
    known = {*weights, *weights.values()}
    lost, missed = [], set()
    for leaf in (leaf for leaf in unruled if leaf not in known):
        for weight, axes in split[formats[leaf].shape]:
            lacking = axes - axes_in(formats[leaf].spec)
            if lacking and weight not in weights and _may_be_slot(paths[leaf], paths[weight]):
                lost.append(f"{paths[leaf]!r} (shaped like {paths[weight]!r})")
                missed |= lacking
                break
    if lost:
        warnings.warn(
            f"These leaves are not split over {', '.join(map(repr, sorted(missed)))}, though they may be an "
            f"optimizer's slots for weights that are: {some_text(lost, 4)}. Their paths do not say which weight they "
            "belong to. Name a slot after its weight, as in 'opt/mu/dense/kernel' for 'params/dense/kernel', or give "
            "it a rule in layouts=. The rule None says that a leaf is meant to stay unsplit.",
            stacklevel=6,
        )


def mirrors(path: str, weight: str) -> bool:
    """Whether `path` repeats `weight` in another branch of the state, whatever the branches are called."""
    root, _, rest = weight.partition("/")
    return bool(rest) and path.endswith(f"/{rest}") and not path.startswith(f"{root}/")


def _by_joined_names(paths: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> dict[int, int]:
    """Keras's slots, whose last key is the weight's keys and the slot's own name, joined by underscores."""
    keys = [tuple(path.replace("%2F", "/").split("/")) for path in paths]
    by_joined: dict[str, list[int]] = defaultdict(list)
    for leaf, path in enumerate(keys):
        for cut in range(len(path) - 1):
            by_joined["_".join(path[cut:])].append(leaf)
    weights = {}
    for slot, path in enumerate(keys):
        start = path[-1] if shapes[slot] else ""
        while start := start.rpartition("_")[0]:
            found = [leaf for leaf in by_joined.get(start, ()) if keys[leaf][:-1] != path[:-1]]
            if found := [leaf for leaf in found if shapes[leaf] == shapes[slot] or _names_slots(path)]:
                weights[slot] = max(found, key=lambda leaf: shapes[leaf] == shapes[slot])
                break
    return weights


def _may_be_slot(path: str, weight: str) -> bool:
    """By its name, or since it is in another branch of the state, and has no name or repeats the weight's."""
    keys = tuple(path.split("/"))
    own, _ = _divergence(keys, tuple(weight.split("/")), 0)
    common = keys[: len(keys) - len(own)]
    if _names_slots(own):
        return "params" not in common
    among_weights = bool(common) and (len(own) == 1 or _is_root(common))
    return not among_weights and (keys[-1].isdigit() or mirrors(path, weight))


def _is_root(keys: Keys) -> bool:
    """Whether these keys lead to the weights, by their name or as the first of `(params, slots)`."""
    return keys[-1] in _WEIGHT_ROOTS or keys == ("0",)


def _divergence(first: Keys, second: Keys, shared: int) -> tuple[Keys, Keys]:
    """What is left of two paths without their common beginning and their last `shared` keys."""
    first, second = first[: len(first) - shared], second[: len(second) - shared]
    while first and second and first[0] == second[0]:
        first, second = first[1:], second[1:]
    return first, second


@lru_cache(maxsize=4096)
def _names_slots(keys: Keys) -> bool:
    return any(_SLOT_KEY.fullmatch(key) for key in keys)
