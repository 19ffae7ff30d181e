"""Compute a flow on a small table, which has only the rows that the step touches.

Every operation stays as it was, so repeated ids are summed just where one device sums them. The last row is never
touched: it shows what the rows that were left out would hold.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.embeddings import ids
from meshloom._compiler.embeddings.flow import Cone, Flow, Wiring, is_pointwise
from meshloom._compiler.embeddings.proof import Condition
from meshloom._compiler.embeddings.writes import WRITE_ROWS, RowWrite
from meshloom._graph import jaxprs
from meshloom._graph.binding import with_params
from meshloom._graph.graph import Graph, Node, Shape, Value
from meshloom._graph.placement import Axes

LABEL = "meshloom_rows"
"""The name of these operations in a compiled program."""


class Compact:
    """The new nodes gather in `nodes`. The graph itself changes only in that its scans stack more results."""

    def __init__(self, flow: Flow, cone: Cone, wiring: Wiring, columns: Sequence[Axes], search: str) -> None:
        """`columns` has the axes that split a row of the table. `search` is the backend's method."""
        self.flow, self.cone, self.wiring, self.length = flow, cone, wiring, flow.ids + 1
        self.nodes: list[Node] = []
        self._twins: dict[Node, Node] = {}
        """For a scan that carries the gradient, a second one that carries its rows."""
        self._rows: dict[Value, Value] = {}
        self._at = flow.seeds[0]
        """The node that the new ones stand in for."""
        self._scope: tuple[Node, ...] = ()
        """The scans in whose twins they go."""
        groups: list[Value] = []
        for seed in flow.seeds:
            self._at = seed
            groups += self._emit(partial(ids.row_ids, seed, flow.lead), self._pinned(self._stacked(seed.inputs[1]), ()))
        self._ids, *places = self._emit(partial(ids.merge, flow.rows, search), *groups)
        self._updates: dict[Node, list[Value]] = {}
        for seed, own_places in zip(flow.seeds, places, strict=True):
            self._at = seed
            (rows,) = self._emit(partial(ids.as_rows, seed, flow.rest(seed.outputs[0])), self._stacked(seed.inputs[2]))
            pairs = zip((own_places, self._pinned(rows, columns)), seed.inputs[1:], strict=True)
            self._updates[seed] = [self._sliced(stack, wiring.scopes[old]) for stack, old in pairs]
        for value in cone.held:
            (self._rows[value],) = self._emit(partial(ids.take_rows, flow.lead), value, self._ids)
        for node in cone.nodes:
            self._at, self._scope = node, wiring.scopes[node]
            if node.bodies:
                self._close_twin(node)
            else:
                self._rows[node.outputs[0]] = self._shrunk(node)

    def reduce(self, node: Node) -> None:
        """Make the result of a reduction over all the rows."""
        self._at = node
        axes = (0, *(dim - len(self.flow.lead) + 1 for dim in node.params["axes"] if dim >= len(self.flow.lead)))
        fn = partial(_reduced, str(node.traits.reduces), axes, self.flow.rows)
        self._emit(fn, self._rows[node.inputs[0]])
        self.nodes[-1].outputs = node.outputs

    def write(self, new: dict[Value, Value], conditions: Sequence[Condition], update: Cone) -> None:
        """Make the `new` value of each leaf. `update` is the cone of those alone."""
        nodes = [replace(node) for node in update.nodes if not update.of_held.isdisjoint(node.outputs)]
        self._at = nodes[-1]
        given = list(dict.fromkeys(v for node in nodes for v in node.inputs if v not in update.of_held))
        tests = [self._emit(partial(_holds, *each.range[:2]), self._operand(each.value))[0] for each in conditions]
        operands = [*update.held, self._ids, *map(self._operand, given), *tests]
        run = RowWrite(self.flow.lead, Graph([*update.held, *given], nodes, list(new.values())), update.held, list(new))
        self._add(Node(WRITE_ROWS, operands, list(new.values()), run, {"write": run}))

    def _shrunk(self, node: Node) -> Value:
        count, (old,) = len(self.flow.lead), node.outputs
        result = Value((self.length, *self.flow.rest(old)), old.dtype)
        if node in self._updates:
            return self._emit(partial(ids.scatter_rows, node), self._operand(node.inputs[0]), *self._updates[node])[0]
        if node.name == "sharding_constraint":
            return self._operand(node.inputs[0])
        if is_pointwise(node):
            self._add(node.on(list(map(self._operand, node.inputs)), [result]))
            return result
        (source,) = node.inputs
        if node.traits.reduces:
            shifted = with_params(node, axes=tuple(dim - count + 1 for dim in node.params["axes"]))
            self._add(shifted.on([self._operand(source)], [result]))
            return result
        operand = self._operand(source) if self.flow.has_rows(source) else self._inside(source)
        if not node.traits.repeats:
            return self._emit(lambda x: x.reshape(result.shape), operand)[0]
        pairs = zip(node.params["broadcast_dimensions"], source.shape, strict=True)
        sizes = {dim - count + 1: size for dim, size in pairs if dim >= count}
        shape = [-1, *(sizes.get(dim, 1) for dim in range(1, len(result.shape)))]
        return self._emit(lambda x: jnp.broadcast_to(x.reshape(shape), result.shape), operand)[0]

    def _operand(self, value: Value) -> Value:
        """The rows of a value, or its one row if it has none."""
        if self.flow.has_rows(value):
            return self._rows.setdefault(value, Value((self.length, *self.flow.rest(value)), value.dtype))
        if len(self.flow.lead) == 1 or not value.shape:
            return self._inside(value)
        return self._emit(lambda x: x.reshape(1, *self.flow.rest(value)), self._inside(value))[0]

    def _inside(self, value: Value) -> Value:
        """A value of a scan's body, as the body of its twin sees it."""
        return self._sliced(self._stacked(value), self.wiring.scopes[value])

    def _stacked(self, value: Value) -> Value:
        """A value for all the trips of the scans that it is made in."""
        for scan in reversed(self.wiring.scopes[value]):
            scan.bodies[0].outputs = [*scan.bodies[0].outputs, value]
            value = Value((scan.trips, *value.shape), value.dtype)
            scan.outputs = [*scan.outputs, value]
        return value

    def _sliced(self, stack: Value, scans: Sequence[Node]) -> Value:
        for twin in map(self._twin, scans):
            twin.inputs.append(stack)
            stack = Value(stack.shape[1:], stack.dtype)
            twin.bodies[0].inputs.append(stack)
        return stack

    def _twin(self, scan: Node) -> Node:
        empty = replace(scan, inputs=[], outputs=[], bodies=[Graph([], [], [])], carries=0, has_effects=False)
        return self._twins.setdefault(scan, empty)

    def _close_twin(self, scan: Node) -> None:
        twin = self._twin(scan)
        carried = [map(self._operand, names) for names in scan.carried() if names[1] in self.cone.values]
        firsts, tops, ends, twin.outputs = map(list, zip(*carried, strict=True))
        twin.inputs[:0], twin.bodies[0].inputs[:0], twin.bodies[0].outputs = firsts, tops, ends
        twin.carries = len(carried)
        self._add(twin)

    def _pinned(self, value: Value, columns: Sequence[Axes]) -> Value:
        """Any device may own any row, so each gets all of them, with the columns that it has of the table."""
        spec = ((),) * (len(value.shape) - len(columns)) + tuple(columns)
        self._add(Node("sharding_constraint", [value], [value.like()], jaxprs.pass_through, {"spec": spec}))
        return self.nodes[-1].outputs[0]

    def _add(self, node: Node) -> None:
        nodes = self._twin(self._scope[-1]).bodies[0].nodes if self._scope else self.nodes
        nodes.append(replace(node, source=self._at.source, label=LABEL))

    def _emit(self, fn: Callable[..., Any], *operands: Value) -> list[Value]:
        graph = jaxprs.traced(fn, operands, self._at)
        for node in graph.nodes:
            self._add(node)
        return graph.outputs


def _reduced(combiner: str, axes: Shape, count: int, rows: jax.Array) -> jax.Array:
    if combiner != "sum":
        return getattr(lax, f"reduce_{combiner}")(rows, axes)
    wide = rows.astype(np.float32) if jnp.issubdtype(rows.dtype, jnp.floating) and rows.itemsize < 4 else rows
    left_out = np.array(count - len(rows)).astype(wide.dtype)
    return (lax.reduce_sum(wide, axes) + left_out * lax.reduce_sum(wide[-1:], axes)).astype(rows.dtype)


def _holds(low: float, high: float, rows: jax.Array) -> jax.Array:
    untouched = (rows[-1] if rows.ndim else rows).astype(jnp.promote_types(rows.dtype, np.float32))
    return ((untouched >= low) & (untouched <= high)).all()
