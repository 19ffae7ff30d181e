"""The leaves of the state that a loop is given, whether as a pytree or as a function that makes one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from meshloom._base.paths import flatten_with_paths, subject
from meshloom._checkpoint.io.opaque import REGISTER, hidden_array
from meshloom._graph import jaxprs
from meshloom._graph.graph import Graph
from meshloom._graph.levels import as_function, is_traced
from meshloom._state.cell import Initializer
from meshloom._state.outline import is_copy, is_variable
from meshloom._state.scope import trace
from meshloom._state.variable import backing_of


@dataclass(frozen=True)
class Promised:
    """An array that a state function will make."""

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    source: tuple[Initializer, int]
    graph: Graph
    """The whole function."""


class GivenState(NamedTuple):
    paths: list[str]
    leaves: list[Any]
    contents: list[Any]
    """What each leaf holds."""
    structure: Any


def flatten_state(tree: Any) -> tuple[list[str], list[Any], Any]:
    return flatten_with_paths(tree, is_leaf=is_variable)


def read_state(state: Any) -> GivenState:
    """A function is traced, not run."""
    if not (callable(state) and jax.tree_util.all_leaves([state])):
        paths, leaves, structure = _flatten_given(state)
        return GivenState(paths, leaves, [_contents(leaf) for leaf in leaves], structure)

    found: list[Any] = []

    def make() -> list[jax.Array]:
        paths, leaves, structure = _flatten_given(state())
        found[:] = paths, leaves, [_contents(leaf) for leaf in leaves], structure
        return [value for value in found[2] if is_traced(value)]

    traced = trace(make, [], [])
    if traced.written:
        raise ValueError("The state function writes to a variable. Give the variable that initial value instead.")
    paths, leaves, contents, structure = found
    graph = jaxprs.Reader(to_run=False).read(traced.jaxpr)
    initializer = Initializer(as_function(traced.jaxpr), traced.cells)
    made = [i for i, value in enumerate(contents) if is_traced(value)]
    for index, i in enumerate(made, len(traced.cells)):
        value = graph.outputs[index]
        # A constant would be built into the program, and so be whole on every device.
        is_data = value.constant is not None and value.shape
        promised = Promised(value.shape, value.dtype, contents[i].weak_type, (initializer, index), graph)
        contents[i] = value.constant if is_data else promised
    return GivenState(paths, leaves, contents, structure)


def _flatten_given(state: Any) -> tuple[list[str], list[Any], Any]:
    paths, leaves, structure = flatten_state(state)
    for path, leaf in zip(paths, leaves, strict=True):
        if not callable(leaf) and (place := hidden_array(leaf)):
            kind = type(leaf).__name__
            raise ValueError(
                f"{subject(path)} is a {kind}, which is not a pytree, so its array "
                f"{kind}{place} would be neither trained nor saved. {REGISTER}"
            )
    return paths, leaves, structure


def _contents(leaf: Any) -> Any:
    return backing_of(leaf).stored() if is_copy(leaf) else leaf
