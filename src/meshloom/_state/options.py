"""A variable's settings, which pytree operations carry over to its copies."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
from jax.sharding import NamedSharding, Sharding

from meshloom._layout.formats import Format, Placed, axes_in, format_of, to_spec
from meshloom._layout.layout import Layout
from meshloom._layout.mesh import Mesh, check_optional_mesh
from meshloom._layout.shardings import sharding_of
from meshloom._state.replicas import AXIS

_SYNCHRONIZATIONS = ("on_write", "on_read")
_AGGREGATIONS = ("none", "sum", "mean", "only_first_replica")


@dataclass(frozen=True)
class Residence:
    mesh: Mesh
    layout: Layout
    explicit: bool
    """Whether the user or the initial value gave the layout."""

    @classmethod
    def choose(cls, mesh: Any, layout: Any, initial: "Residence | None") -> "Residence":
        """From the arguments of `Variable`, and where its initial value lies."""
        check_optional_mesh(mesh)
        if isinstance(layout, Layout) and layout.mesh is not None:
            if mesh not in (None, layout.mesh):
                raise ValueError(f"The layout is on {layout.mesh!r}, but mesh= is {mesh!r}. Give only one.")
            return cls(layout.mesh, layout, True)
        mesh = mesh or (initial.mesh if initial else Mesh({AXIS: -1}))
        if layout is not None:
            return cls(mesh, layout if isinstance(layout, Layout) else Layout(mesh, layout), True)
        if initial is None or not initial.explicit:
            return cls(mesh, Layout(mesh, ()), False)
        if initial.layout.mesh in (None, mesh):
            return cls(mesh, initial.layout, True)
        if all(axis in mesh.shape for axis in axes_in(to_spec(initial.layout.spec, 0))):
            return cls(mesh, Layout(mesh, initial.layout.spec), True)
        # The value is split over axes that this mesh lacks, but may still lie on its devices.
        return cls(initial.mesh, initial.layout, True)

    @classmethod
    def of(cls, array: Any) -> "Residence | None":
        """Where a concrete array lies, if on a mesh."""
        sharding = sharding_held(array)
        return cls.on(sharding) if isinstance(sharding, NamedSharding) else None

    @classmethod
    def on(cls, sharding: NamedSharding) -> "Residence":
        layout = Layout.from_sharding(sharding)
        assert layout.mesh is not None
        return cls(layout.mesh, layout, any(layout.spec or ()))


@dataclass(frozen=True)
class VariableOptions:
    trainable: bool
    synchronization: str
    aggregation: str
    # Only checkpoints read it, and a variable must still map together with its slots once it has been changed.
    save_as_bf16: bool = field(compare=False)
    rank: int
    # Left out of comparisons, so that a variable still maps together with its slots after `relayout`.
    residence: Residence = field(compare=False)
    memory: str | None = field(compare=False)
    """The kind of host memory that the initial value was in."""

    @property
    def on_read(self) -> bool:
        return self.synchronization == "on_read"

    @property
    def replicas(self) -> int:
        return self.residence.mesh.shape.get(AXIS, 1)

    def check(self, dtype: Any) -> None:
        if self.synchronization not in _SYNCHRONIZATIONS:
            raise ValueError(f"synchronization is one of {_SYNCHRONIZATIONS}, not {self.synchronization!r}.")
        if self.aggregation not in _AGGREGATIONS:
            raise ValueError(f"aggregation is one of {_AGGREGATIONS}, not {self.aggregation!r}.")
        needed = {"sum": jnp.number, "mean": jnp.inexact}.get(self.aggregation)
        if needed and not jnp.issubdtype(dtype, needed):
            raise ValueError(
                f"A variable of dtype {dtype} cannot hold the {self.aggregation} of its replicas' values. "
                "Use a floating-point dtype, or aggregation='only_first_replica'."
            )

    def value_format(self, shape: tuple[int, ...], dtype: Any) -> Format:
        """The format of the value as read. A slot of another rank than its weight is replicated."""
        mesh, layout = self.residence.mesh, self.residence.layout
        layout = layout if len(shape) == self.rank else Layout(mesh, ())
        return replace(Format.of(shape, dtype, sharding_of(layout, len(shape), mesh)), memory=self.memory)

    def stored_format(self, shape: tuple[int, ...], dtype: Any) -> Format:
        """The format of the cell, which for an on-read variable has a row a replica."""
        format = self.value_format(shape, dtype)
        if not self.on_read:
            return format
        mesh = self.residence.mesh
        if format.mesh != mesh.jax_mesh or AXIS in axes_in(format.spec):
            raise ValueError(
                f"An on_read variable has a whole copy on each replica, so it cannot take the layout "
                f"{self.residence.layout!r}. Give layout= a named layout that leaves out {AXIS!r}."
            )
        rows = to_spec([AXIS if AXIS in mesh.shape else None], 1)
        return replace(format, shape=(self.replicas, *shape), spec=rows + format.spec)


def sharding_held(array: object) -> Sharding | None:
    return format_of(array).sharding if isinstance(array, Placed) else getattr(array, "sharding", None)
