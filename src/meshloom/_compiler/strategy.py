"""How a step is to run on a mesh. It goes one way, from the user or the planner to the compiler."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, singledispatch
from typing import Any

from meshloom._base.counts import is_integer
from meshloom._compiler.axes import MeshAxes
from meshloom._layout.mesh import Mesh
from meshloom._layout.patterns import axes_named, batch_axes_of, batch_patterns, layouts_of_batch, read_axes

# Each goes from the quickest, as a rule, to the smallest.
UPDATES = ("replicated", "sharded", "layerwise")
FROZEN = ("gathered", "sharded")
RECOMPUTE = (None, "cheap", "most", "all")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `Loop`, and a plan's choices of microbatches and recomputation. They are declared only here."""

    update: str = "sharded"
    microbatches: int | None = None
    layouts: Any = field(default=None, hash=False)
    dims: Any = field(default=None, hash=False)
    batch_axis: str | Sequence[str] | None = None
    batch_layouts: Any = field(default=None, hash=False)
    state_axis: str | Sequence[str] | None = None
    frozen: str = "sharded"
    recompute: str | None = None
    interleave: int | None = None

    def __post_init__(self) -> None:
        for name, known in (("update", UPDATES), ("frozen", FROZEN), ("recompute", RECOMPUTE)):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} is one of {known}, not {getattr(self, name)!r}.")
        if self.interleave is not None and not (is_integer(self.interleave) and self.interleave > 0):
            raise ValueError(f"interleave is a whole number from 1 up, or None to choose, not {self.interleave!r}.")
        if self.state_axis is not None and self.update == "replicated":
            raise ValueError('update="replicated" keeps the state whole, so it takes no state_axis. Give only one.')


def options_of(holder: Options) -> dict[str, Any]:
    return {each.name: getattr(holder, each.name) for each in fields(Options)}


@dataclass(frozen=True)
class Strategy(Options):
    """Options on a mesh."""

    mesh: Mesh
    of_batch: frozenset[str] = frozenset()
    """The patterns in `dims` that are for leaves of the batch."""
    slots_on_host: bool = False
    """Whether a plan's `layouts` keep the optimizer's slots in the host's memory."""

    def for_state(self, paths: Sequence[str]) -> "Strategy":
        """With the dimensions that `dims` names in the batch turned into `batch_layouts`."""
        patterns = batch_patterns(self.dims, paths)
        if not patterns:
            return self
        layouts = layouts_of_batch(self.batch_layouts, self.layouts, self.dims, patterns, self.batch_axes, self.mesh)
        return replace(self, batch_layouts=layouts, of_batch=frozenset(patterns))

    @cached_property
    def batch_axes(self) -> tuple[str, ...]:
        """Those that split the examples: `batch_axis`, or those of a rule for "batch", or else "data"."""
        mesh = self.mesh
        given = self.batch_axis or batch_axes_of(self.layouts) or batch_axes_of(self.batch_layouts) or "data"
        needs_none = mesh.size == 1 or self.layouts or self.batch_layouts or "model" in mesh.shape
        if given in ("data", ("data",)) and "data" not in mesh.shape and needs_none:
            return ()
        return read_axes(given, mesh, "batch_axis", "the batch")

    @cached_property
    def spread_axes(self) -> tuple[str, ...]:
        """Every axis that splits a leaf of the batch."""
        named = {*self.batch_axes, *axes_named(self.batch_layouts, self.mesh)}
        return tuple(axis for axis in self.mesh.shape if axis in named)

    @cached_property
    def state_axes(self) -> tuple[str, ...]:
        """Those that the state is sharded over, on top of its layouts."""
        given = self.state_axis
        axes = self.spread_axes if given is None else read_axes(given, self.mesh, "state_axis", "the state")
        return tuple(axis for axis in axes if self.mesh.shape[axis] > 1)

    @property
    def replicas(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.batch_axes)

    def axes(self, more_spread: Sequence[str] = ()) -> MeshAxes:
        """A batch that is on the devices already may be split over `more_spread` too."""
        return MeshAxes.of(self.mesh.jax_mesh, self.batch_axes, [*self.spread_axes, *self.state_axes, *more_spread])


@singledispatch
def strategy_of(plan: Any) -> Strategy:
    """The strategy that a plan has chosen. The planner registers its classes."""
    raise TypeError(f"plan= takes a meshloom.Plan, such as Plan.load('plan.json'), not {plan!r}.")


@strategy_of.register
def _(plan: Strategy) -> Strategy:
    return plan
