"""A step with the shapes of its state and batch, and its programs, for which nothing is allocated."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from meshloom._compiler.driver import run_passes
from meshloom._compiler.module import Port
from meshloom._compiler.step import ShardedStep
from meshloom._compiler.strategy import Strategy
from meshloom._feeds.batches import Batch
from meshloom._graph import jaxprs
from meshloom._graph.graph import Graph
from meshloom._graph.unchanged import find_unchanged
from meshloom._layout.formats import Format, zeros
from meshloom._layout.mesh import trace_on
from meshloom._loop.builder import Builder
from meshloom._loop.explain import Leaf, Report, explain
from meshloom._loop.held import NUMBERS, is_array
from meshloom._loop.interleaving import interleaved
from meshloom._loop.sources import read_state
from meshloom._planner.cost.estimate import Cost, price, weighted
from meshloom._planner.cost.folding import shallower
from meshloom._planner.targets.chips import Rates
from meshloom._state.cell import Cell
from meshloom._state.outline import is_live
from meshloom._state.program import Program
from meshloom._state.scope import Traced
from meshloom._state.variable import Variable, backing_of, copy_holding

_ON_A_MESH = ("sharding_constraint", "shard_map")


class _Trace(NamedTuple):
    outside: list[Cell]
    """The variables that the step closes over."""
    graphs: list[tuple[Graph, float]]
    """The step's price is the sum of theirs, times these weights."""


class Problem:
    """Traces the step once, for one microbatch, with the first of `probes` that it accepts.

    `counts` are those that the step gives `accumulate`. `microbatches` is the largest that divides them all, or None.
    `obstacle` says why they must stay as they are, if they must.
    """

    def __init__(self, step: Callable[..., Any], state: Any, batch: Any, probes: Sequence[Strategy]) -> None:
        self._step = step
        paths, self._leaves, contents, self._structure = trace_on(probes[-1].mesh, lambda: read_state(state))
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
        self.batch = Batch.of(batch)

        # An on-read variable has a row a replica, so it settles how many there are.
        counted = [x for x in self._leaves if isinstance(x, Variable) and x.synchronization == "on_read"]
        self.replicas = backing_of(counted[0]).options.replicas if counted else None
        held = self._trace(probes)
        for i, path in enumerate(paths):
            # A Python number that the step changes would be put on a device.
            if path in held and type(self._leaves[i]) in NUMBERS:
                self._shapes[i] = jax.ShapeDtypeStruct((), held[path].dtype, weak_type=True)

        self.leaves = dict(zip(held, self.graph.inputs, strict=False))
        """The graph's input for each path of the state."""
        self._names_a_mesh |= bool(counted)
        self._traces: dict[int | None, _Trace] = {}
        graphs = [(self.graph, 1.0)] if self._names_a_mesh else shallower(self.graph, self.leaves)
        self.operations = sum(1 for graph, _ in graphs for _ in graph.walk())
        """How many are lowered for one price."""

    def leaves_under(self, strategy: Strategy) -> list[Leaf]:
        with self._builder(strategy) as builder:
            if strategy.frozen == "gathered":
                builder.held.keep_gathered(self._unchanged)
            return explain(builder, None).leaves

    def price(self, strategy: Strategy, rates: Rates) -> Cost:
        """From each device's program, which XLA does not see. One trace serves every mesh, if the step names none."""
        with self._builder(strategy) as builder:
            if self._names_a_mesh:
                return price(builder.training(self.batch).program.step, rates)
            if strategy.microbatches not in self._traces:
                self._traces[strategy.microbatches] = self._read(builder, builder.trace_step(self.batch))
            outside, graphs = self._traces[strategy.microbatches]
            if strategy.frozen == "gathered":
                builder.held.keep_gathered(self._unchanged)
            axes, batch = builder.strategy.axes(), builder.batch_ports(self.batch, builder.batch_formats(self.batch))

            def lowered(graph: Graph) -> ShardedStep:
                state = builder.state_ports([*builder.held.storage, *outside])
                whole = [Port(Format.whole(x.shape, x.dtype, axes.mesh)) for x in graph.outputs[len(state) :]]
                return run_passes(ShardedStep(graph.copy(), axes, [*state, *batch], [*state, *whole], strategy, False))

            def of(graph: Graph) -> Cost:
                return price(interleaved(builder.held, strategy, partial(lowered, graph), lambda step: step), rates)

            return weighted([(of(graph), weight) for graph, weight in graphs])

    def _read(self, builder: Builder, traced: Traced) -> _Trace:
        mesh = builder.strategy.mesh
        graph = jaxprs.Reader(mesh.shape, mesh.devices.flat[0].platform).read(traced.jaxpr)
        return _Trace(traced.cells[len(builder.held.storage) :], shallower(graph, self.leaves))

    def compile(self, strategy: Strategy) -> tuple[Report, Program]:
        """Just as `Loop` would."""
        with self._builder(strategy) as builder:
            steps = builder.training(self.batch)
            return explain(builder, steps), steps.program

    def _trace(self, probes: Sequence[Strategy]) -> dict[str, Leaf]:
        try:
            with self._builder(replace(probes[0], microbatches=1)) as builder:
                builder.override.is_probe = True
                traced, self.counts = builder.trace_step(self.batch), sorted(builder.override.asked)
                self.obstacle = builder.override.obstacle
                self.microbatches = math.gcd(*self.counts) or None
                reader = jaxprs.Reader(probes[0].mesh.shape, to_run=False)
                self.graph = reader.read(traced.jaxpr)
                self._unchanged = find_unchanged(self.graph)
                self._names_a_mesh = bool(reader.notes) or any(node.name in _ON_A_MESH for node in self.graph.walk())
                values = self.graph.inputs[len(traced.cells) :]
                self.inputs = dict(zip(values, builder.batch_formats(self.batch), strict=True))
                self.batch_leaves = dict(zip(self.batch.paths, values, strict=True))
                return {leaf.path: leaf for leaf in explain(builder, None).leaves}
        except ValueError:
            if len(probes) == 1:
                raise
        return self._trace(probes[1:])

    @contextmanager
    def _builder(self, strategy: Strategy) -> Iterator[Builder]:
        """It leaves the user's lazy variables as they were."""
        formats = [cell.format for cell in self._cells]
        try:
            yield Builder(self._step, self._zeros, strategy)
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
