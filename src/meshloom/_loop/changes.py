"""Take a new state into a loop: one that a step or an update returns, or one that the user assigns."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom._base.paths import flatten_with_paths, quoted
from meshloom._base.signals import uninterrupted
from meshloom._base.text import some_text
from meshloom._checkpoint.io.opaque import REGISTER, changed_place, hidden_array
from meshloom._feeds.batches import PyTree
from meshloom._graph.levels import is_traced
from meshloom._layout.formats import Format, spans_hosts
from meshloom._layout.transfer import place
from meshloom._loop.digests import take_digests
from meshloom._loop.held import NUMBERS, HeldLeaf, HeldState, as_array, is_array, is_same
from meshloom._loop.sources import flatten_state
from meshloom._state.agreement import check_same
from meshloom._state.cell import Cell
from meshloom._state.scope import Scope
from meshloom._state.variable import Variable, backing_of, copy_holding


class NumbersChange(Exception):
    """Python numbers in the state change, so they have to become arrays of these dtypes."""

    def __init__(self, dtypes: dict[int, Any], *, by_step: bool) -> None:
        self.dtypes, self.by_step = dtypes, by_step


@dataclass(frozen=True)
class _Author:
    """What made the new state, for messages."""

    name: str
    gives: str
    rule: str


_STEP = _Author(
    "The step", "returns", "A step must return state of the structure, shapes and dtypes that it was given."
)
_UPDATE = _Author(
    "The update", "returns", "An update must return state of the structure, shapes and dtypes that it was given."
)
_USER = _Author("The new state", "has", "A loop's state keeps its structure, shapes and dtypes.")


def write_step(held: HeldState, scope: Scope, state: PyTree) -> None:
    """Traced: take the state that the step returned."""
    arrays, constants = _compare(held, state, _STEP)
    for i, value in constants.items():
        leaf = held.leaves[i]
        if not leaf.is_number or not (is_array(value) or type(value) in NUMBERS):
            raise ValueError(
                f"The step changes {leaf.path!r} from {leaf.given!r} to {value!r}, but only arrays and "
                "numbers can change on a device. Make it an array or a pytree (for a class, see "
                "jax.tree_util.register_dataclass), or keep it out of the state."
            )
    if constants:
        raise NumbersChange({i: _dtype(held.leaves[i], value) for i, value in constants.items()}, by_step=True)
    # Only now, since a variable returned at another path must be read as the step left it.
    for cell, (leaf, value) in arrays.items():
        scope.write(cell, _traced(leaf, value, cell.format, _STEP))


def write_update(held: HeldState, scope: Scope, state: PyTree, *, floats_vary: bool) -> dict[int, Any]:
    """Traced: take the state that an update returned. Returns the constants to replace once it has run."""
    arrays, constants = _compare(held, state, _UPDATE)
    varying = _varying(held, constants, _UPDATE, floats_vary)
    for cell, (leaf, value) in arrays.items():
        scope.write(cell, _traced(leaf, value, cell.format, _UPDATE))
    for i, format in varying.items():
        _traced(held.leaves[i], constants[i], format, _UPDATE)
    if varying:
        raise NumbersChange({i: format.dtype for i, format in varying.items()}, by_step=False)
    return constants


def replace_state(held: HeldState, state: PyTree) -> None:
    """Nothing changes until every leaf has been checked and is on its devices."""
    arrays, constants = _compare(held, state, _USER)
    varying = _varying(held, constants, _USER, True)
    given = [(leaf, value, held.storage[cell].format) for cell, (leaf, value) in arrays.items()]
    given += [(held.leaves[i], constants.pop(i), format) for i, format in varying.items()]
    values = [_concrete(*triple) for triple in given]
    if spans_hosts(held.mesh):
        paths = [leaf.path for leaf, _, _ in given] + [held.leaves[i].path for i in constants]
        check_same(take_digests(paths, [*values, *constants.values()]))
    buffers = [place(value, format) for value, (_, _, format) in zip(values, given, strict=True)]
    for cell in arrays:
        if cell.dependents:
            cell.buffer()  # Lazy variables start from the value as it was.
    with uninterrupted():
        held.make_arrays({i: format.dtype for i, format in varying.items()}, by_step=False)
        for (leaf, value, format), buffer in zip(given, buffers, strict=True):
            held.commit(leaf, buffer, format, value)
        held.set_constants(constants)


def _compare(held: HeldState, state: PyTree, by: _Author) -> tuple[dict[Cell, tuple[HeldLeaf, Any]], dict[int, Any]]:
    """The new value of each cell, and by position the constants that differ."""
    paths, values, structure = flatten_state(state)
    if structure != held.structure:
        change = _changed_paths([leaf.path for leaf in held.leaves], paths)
        change = change or f"{by.gives} {_changed_node(held.as_variables(), state)}"
        raise ValueError(f"{by.name} changes the structure of the state: it {change}. {by.rule}")
    arrays: dict[Cell, tuple[HeldLeaf, Any]] = {}
    constants = {}
    for i, (leaf, value) in enumerate(zip(held.leaves, values, strict=True)):
        if by is _USER and isinstance(leaf.given, Variable):
            if value is leaf.given:
                continue
            value = value if isinstance(value, Variable) else copy_holding(backing_of(leaf.given).options, value)
        if isinstance(leaf.given, Variable) and isinstance(value, Variable):
            if by is not _USER and backing_of(value).options != backing_of(leaf.given).options:
                raise ValueError(f"{by.name} returns another kind of variable at {leaf.path!r}. {by.rule}")
            value = backing_of(value).stored()
        elif isinstance(value, Variable):
            value = value.value
        if leaf.cell is not None:
            first, earlier = arrays.setdefault(leaf.cell, (leaf, value))
            if earlier is not value:
                raise ValueError(
                    f"One variable is at both {first.path!r} and {leaf.path!r}, and {by.name.lower()} gives it two "
                    "values: jax.grad and optimizers treat each path as a weight of its own. To tie weights, keep the "
                    "variable at one path and use it twice in the model."
                )
        elif not is_same(value, leaf.given) or (by is _USER and changed_place(value, leaf.contents)):
            constants[i] = value
    return arrays, constants


def _varying(held: HeldState, constants: dict[int, Any], by: _Author, floats_vary: bool) -> dict[int, Format]:
    """The numbers that become arrays. A float that changes once, as a learning rate does, will change again."""
    formats = {}
    for i, value in constants.items():
        leaf = held.leaves[i]
        if leaf.is_number and (is_array(value) or (floats_vary and type(value) in (float, complex))):
            formats[i] = Format.whole((), _dtype(leaf, value), held.mesh)
        elif is_array(value):
            raise ValueError(f"{by.name} {by.gives} an array for {quoted(leaf.path, 'the constant')}. {by.rule}")
        elif not callable(value) and (inside := hidden_array(value)):
            raise ValueError(
                f"{by.name} hides an array in {quoted(leaf.path)}, at {type(value).__name__}{inside}. {REGISTER}"
            )
    return formats


def _dtype(number: HeldLeaf, value: Any) -> np.dtype[Any]:
    return np.dtype(bool) if type(number.given) is bool else jnp.result_type(number.given, value)


def _traced(leaf: HeldLeaf, value: Any, format: Format, by: _Author) -> jax.Array:
    value = _typed(leaf, value, format, by)
    return _fitting(leaf, value if is_traced(value) else jnp.asarray(value), format, by)


def _concrete(leaf: HeldLeaf, value: Any, format: Format) -> Any:
    return _fitting(leaf, as_array(leaf.path, _typed(leaf, value, format, _USER)), format, _USER)


def _typed(leaf: HeldLeaf, value: Any, format: Format, by: _Author) -> Any:
    if not is_array(value) and type(value) not in NUMBERS:
        raise ValueError(f"{by.name} {by.gives} {value!r} for {quoted(leaf.path, 'the array')}. {by.rule}")
    if type(value) in NUMBERS and jnp.result_type(format.dtype, value) == format.dtype:
        return np.asarray(value, format.dtype)
    return value


def _fitting(leaf: HeldLeaf, value: Any, format: Format, by: _Author) -> Any:
    if getattr(value, "weak_type", False) and jnp.result_type(format.dtype, value) == format.dtype:
        value = value.astype(format.dtype)
    if value.shape != format.shape:
        raise ValueError(
            f"{by.name} changes the shape of {quoted(leaf.path)} from {format.shape} to {value.shape}. {by.rule}"
        )
    if value.dtype != format.dtype:
        raise ValueError(
            f"{by.name} changes the dtype of {quoted(leaf.path)} from {format.dtype} to {value.dtype}. {by.rule} "
            f"Cast it back with astype, or make it {value.dtype} from the start."
        )
    return value


def _changed_paths(old: list[str], new: list[str]) -> str:
    def some(paths: list[str], others: list[str]) -> str:
        known = set(others)
        return some_text([repr(path) for path in paths if path not in known], 5)

    changes = [f"{verb} {names}" for verb, names in (("drops", some(old, new)), ("adds", some(new, old))) if names]
    return " and ".join(changes)


def _changed_node(old: Any, new: Any, keys: tuple[str, ...] = ()) -> str:
    """The first container in which two trees of different structure differ."""
    names, old_children, old_node = flatten_with_paths(old, lambda node: node is not old)
    _, new_children, new_node = flatten_with_paths(new, lambda node: node is not new)
    if old_node == new_node:
        for name, one, other in zip(names, old_children, new_children, strict=True):
            if flatten_state(one)[2] != flatten_state(other)[2]:
                return _changed_node(one, other, (*keys, name))
    given, returned = (old_node, new_node) if type(old) is type(new) else (type(old), type(new))
    return f"{str(returned)[:300]} for {str(given)[:300]} at {quoted('/'.join(keys))}"
