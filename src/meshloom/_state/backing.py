"""What stands behind a variable, and the one path by which it is read."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshloom._graph.levels import is_staging
from meshloom._layout.formats import Format
from meshloom._state import rows, updates
from meshloom._state.cell import Cell
from meshloom._state.options import VariableOptions
from meshloom._state.replicas import NOT_THREADED, ReplicaScope
from meshloom._state.scope import Scope, current_scope


@dataclass(frozen=True, eq=False)
class Backing:
    """A live variable has a `cell`. A copy that a pytree operation rebuilt has only a `leaf`."""

    options: VariableOptions
    cell: Cell | None = None
    leaf: Any = None
    """The value of a copy. For an on-read variable outside `replicate`, a row a replica."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = np.shape(self.leaf) if self.cell is None else self.cell.format.shape
        return shape[1:] if self.has_rows(shape) else shape

    @property
    def dtype(self) -> Any:
        if self.cell is not None:
            return self.cell.format.dtype
        return self.leaf.dtype if hasattr(self.leaf, "dtype") else jnp.result_type(self.leaf)

    @property
    def home(self) -> Format:
        """The format that its own layout asks for, with the replicas' dimension if it is on-read."""
        return self.options.stored_format(self.shape, self.dtype)

    def has_rows(self, shape: tuple[int, ...]) -> bool:
        return self.options.on_read and len(shape) == self.options.rank + 1

    def contents(self, *, on_host: bool = False) -> Any:
        """The pytree leaf."""
        if self.cell is None:
            return self.leaf
        scope = cell_scope()
        if scope is not None:
            return scope.read(self.cell)
        return self.cell.read() if on_host else self.cell.snapshot()

    def read(self, *, on_host: bool = False) -> Any:
        """The value as the user sees it."""
        contents = self.contents(on_host=on_host)
        if not self.has_rows(getattr(contents, "shape", ())):
            return contents
        scope = current_scope()
        if isinstance(scope, ReplicaScope):
            return scope.own_row(contents)
        return rows.combine(contents, self.options.aggregation)

    def stored(self) -> Any:
        """The leaf at the shape of a cell: for an on-read variable, a row a replica."""
        leaf = self.contents()
        if self.options.on_read and not self.has_rows(np.shape(leaf)):
            return rows.spread(updates.as_array(leaf), self.options.aggregation, self.options.replicas)
        return leaf


def cell_scope() -> Scope | None:
    """The scope through which to reach a cell, or None to reach it directly."""
    scope = current_scope()
    if scope is None and is_staging():
        raise ValueError(NOT_THREADED)
    return scope
