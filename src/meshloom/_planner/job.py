"""A step with the shapes of its state and batch, and loops for it that allocate nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax

from meshloom._compiler.batch_flow import BatchFlow, follow_batch
from meshloom._compiler.specs import split_dim
from meshloom._feeds.batches import Batch
from meshloom._graph import jaxprs
from meshloom._layout.formats import zeros
from meshloom._layout.mesh import Mesh
from meshloom._loop.explain import Leaf
from meshloom._loop.held import NUMBERS, is_array
from meshloom._loop.loop import Loop
from meshloom._loop.sources import read_state
from meshloom._state.outline import is_live
from meshloom._state.scope import Traced
from meshloom._state.variable import Variable, backing_of, copy_holding


@dataclass(frozen=True)
class Options:
    """What `Loop` takes from a plan."""

    mesh: Mesh
    update: str = "sharded"
    microbatches: int | None = None
    layouts: Any = None
    dims: Any = None

    def _loop_options(self) -> dict[str, Any]:
        return vars(self)


class Job:
    """Traces the step once, for one microbatch, with the first of `probes` that it accepts.

    `microbatches` is the count that the step gives `accumulate`, or None if it does not call it.
    """

    def __init__(
        self, step: Callable[..., Any], state: Any, batch: Any, batch_layouts: Any, probes: Sequence[Options]
    ) -> None:
        self._step, self._batch_layouts = step, batch_layouts
        paths, self._leaves, contents, self._structure = read_state(state)
        self._cells = [cell for x in self._leaves if is_live(x) and (cell := backing_of(x).cell)]
        self._shapes = {
            i: jax.ShapeDtypeStruct(
                value.shape,
                jax.dtypes.canonicalize_dtype(value.dtype, True),
                weak_type=getattr(value, "weak_type", False),
            )
            for i, value in enumerate(contents)
            if is_array(value) and not isinstance(value, Variable)
        }
        self._batch = Batch.of(batch)
        self.batch = self._batch.abstract()

        # An on-read variable has a row a replica, so it settles how many there are.
        counted = [x for x in self._leaves if isinstance(x, Variable) and x.synchronization == "on_read"]
        self.replicas = backing_of(counted[0]).options.replicas if counted else None
        traced, self.microbatches, held = self._trace(probes)
        for i, path in enumerate(paths):
            # A Python number that the step changes would be put on a device.
            if path in held and type(self._leaves[i]) in NUMBERS:
                self._shapes[i] = jax.ShapeDtypeStruct((), held[path].dtype, weak_type=True)

        self.graph = jaxprs.read(traced.jaxpr)
        self.leaves = dict(zip(held, self.graph.inputs, strict=False))
        """The graph's input for each path of the state."""
        self.inputs = self.graph.inputs[len(traced.cells) :]

    def _trace(self, probes: Sequence[Options]) -> tuple[Traced, int | None, dict[str, Leaf]]:
        try:
            with self.loop(replace(probes[0], microbatches=1)) as loop:
                traced = loop._trace_step(self._batch)
                return traced, loop._override.asked, {leaf.path: leaf for leaf in loop.explain().leaves}
        except ValueError:
            if len(probes) == 1:
                raise
        return self._trace(probes[1:])

    def follow_batch(self, axis: str) -> BatchFlow:
        formats = self._batch.formats(Mesh({axis: 1}), axis, self._batch_layouts)
        dims = {value: split_dim(f.spec, axis) for value, f in zip(self.inputs, formats, strict=True)}
        return follow_batch(self.graph, {value: dim for value, dim in dims.items() if dim is not None}, axis)

    @contextmanager
    def loop(self, options: Options) -> Iterator[Loop]:
        """A loop to explain, not to run. It leaves the user's lazy variables as they were."""
        formats = [cell.format for cell in self._cells]
        try:
            yield Loop(self._step, self._zeros, plan=options, batch_layouts=self._batch_layouts)
        finally:
            for cell, format in zip(self._cells, formats, strict=True):
                cell.request(format)

    def _zeros(self) -> Any:
        def stand_in(index: int, leaf: Any) -> Any:
            if index not in self._shapes:
                return leaf
            array = _zeros_like(self._shapes[index])
            return copy_holding(backing_of(leaf).options, array) if isinstance(leaf, Variable) else array

        return self._structure.unflatten(stand_in(*pair) for pair in enumerate(self._leaves))


def _zeros_like(like: jax.ShapeDtypeStruct) -> jax.Array:
    if like.weak_type and not like.shape:
        # Only a Python number gives a weak type, and the reshape keeps it off the devices.
        weak = lax.full((1,), np.zeros((), like.dtype).item()).reshape(())
        if weak.dtype == like.dtype:
            return weak
    return zeros(like.shape, like.dtype)
