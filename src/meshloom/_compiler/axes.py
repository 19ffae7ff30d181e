"""The axes of a mesh, and what a step uses them for."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from meshloom._graph.placement import Placement, Sizes
from meshloom._layout.cores import axes_on
from meshloom._layout.formats import Format, spans_hosts


@dataclass(frozen=True)
class MeshAxes:
    """An axis of one device counts for nothing here."""

    mesh: Any
    """JAX's. An abstract one serves for placing."""
    batch: tuple[str, ...]
    """The axes that split the examples."""
    spread: frozenset[str]
    """Those that split the batch's leaves in any way, or the state for storage."""

    @classmethod
    def of(cls, mesh: Any, batch: Iterable[str] = (), spread: Iterable[str] = ()) -> "MeshAxes":
        batch, spread = (tuple(x for x in axes_on(mesh, own) if mesh.shape.get(x, 1) > 1) for own in (batch, spread))
        return cls(mesh, batch, frozenset([*batch, *spread]))

    @cached_property
    def sizes(self) -> Sizes:
        return {axis: size for axis, size in self.mesh.shape.items() if size > 1}

    @cached_property
    def across_hosts(self) -> bool:
        return spans_hosts(self.mesh)

    def placement(self, format: Format) -> Placement:
        where = Placement(tuple(tuple(axis for axis in axes if axis in self.sizes) for axes in format.spec))
        return where if format.rounds == 1 else where.with_dim(0, (format.rounds, *where.dims[0]))
