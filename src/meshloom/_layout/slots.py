"""Tell from paths which leaves are an optimizer's slots, and for which weights.

A slot's path is its weight's with another beginning: `opt/0/mu/mlp/up` for `params/mlp/up`. So is the path
of a twin layer, and only the names in the two beginnings tell them apart. A wrong guess changes a layout,
never a value.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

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

    weights = {}
    for slot, path in enumerate(keys):
        if not shapes[slot]:
            continue
        index = by_end if _names_slots(path) else by_end_under_root
        for shared in reversed(range(len(path))):
            found = [leaf for leaf in index.get(path[len(path) - shared :], ()) if serves(slot, leaf, shared)]
            if found:
                weights[slot] = max(found, key=lambda leaf: likeness(slot, leaf)) if found[1:] else found[0]
                break
    return weights


def mirrors(path: str, weight: str) -> bool:
    """Whether `path` repeats `weight` in another branch of the state, whatever the branches are called."""
    root, _, rest = weight.partition("/")
    return bool(rest) and path.endswith(f"/{rest}") and not path.startswith(f"{root}/")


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
