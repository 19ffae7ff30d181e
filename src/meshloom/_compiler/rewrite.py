"""Rewrite a graph for a mesh, from what the analyses found.

Each value is given every form that it could be needed in: as the step wrote it (sharded, if it comes
from sharded state), whole on each replica, and as rows of partial sums. Pruning then leaves only the
forms in use. Every rewrite is an identity whatever the sharding, so a poor choice costs only time.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshloom._compiler.batch_flow import BatchFlow
from meshloom._compiler.batch_rules import REDUCTIONS
from meshloom._compiler.collectives import Replicas
from meshloom._compiler.partials import Partials
from meshloom._compiler.safeguards import guarded
from meshloom._compiler.specs import split_dim, with_axis
from meshloom._compiler.tables import is_sparse, sparse_scatter
from meshloom._compiler.tidy import narrows
from meshloom._graph.graph import Graph, Node, Value, prune
from meshloom._layout.formats import Spec, is_key

# A sum that lines up with no leaf of the state is still reduced into shards from this many elements on.
_LARGE = 2**16


def rewrite(
    graph: Graph,
    replicas: Replicas,
    flow: BatchFlow,
    partials: Partials,
    specs: dict[Value, Spec],
    layerwise: bool,
) -> Graph:
    rewriter = _Rewriter(replicas, flow, partials, specs, layerwise)
    for value in graph.inputs:
        rewriter.enter(value)
    rewriter.visit(graph)
    result = Graph(graph.inputs, rewriter.nodes, graph.outputs)
    prune(result)
    return result


class _Rewriter:
    def __init__(
        self,
        replicas: Replicas,
        flow: BatchFlow,
        partials: Partials,
        specs: dict[Value, Spec],
        layerwise: bool,
    ) -> None:
        self.replicas, self.flow, self.partials, self.specs = replicas, flow, partials, specs
        self.layerwise = layerwise
        self.nodes: list[Node] = []
        self.wholes: dict[Value, Value] = {}
        self.rows: dict[Value, Value] = {}
        self.gathered: set[Value] = set()
        self.zeros: set[Value] = set()

    def emit(self, name: str, fn: Callable[..., Any], inputs: list[Value], output: Value) -> Value:
        self.nodes.append(Node(name, inputs, [output], lambda *arrays: [fn(*arrays)]))
        return output

    def is_split(self, value: Value) -> bool:
        return split_dim(self.specs.get(value), self.replicas.axis) is not None and value.size > 0

    def is_zero(self, value: Value) -> bool:
        return value in self.zeros or (
            value.constant is not None and value.is_float and not value.shape and bool(value.constant == 0)
        )

    def whole(self, value: Value) -> Value:
        return self.wholes.get(value, value)

    def new_rows(self, value: Value) -> Value:
        return Value((self.replicas.count, *value.shape), value.dtype)

    def as_rows(self, value: Value) -> Value:
        if self.partials.travels(value):
            return self.rows[value]
        rows = self.new_rows(value)
        if self.is_zero(value):
            return self.emit("rows", partial(self.replicas.zero_rows, value.shape, value.dtype), [], rows)
        if value in self.wholes and self.is_split(value):
            return self.emit("rows", partial(self.replicas.rows_of_shards, spec=self.specs[value]), [value], rows)
        whole = [self.whole(value)]
        return self.emit("rows", lambda x: self.replicas.rows_of_whole(jnp.asarray(x, value.dtype)), whole, rows)

    def enter(self, value: Value) -> None:
        """Offer a gather of a value that is held in shards."""
        if self.is_split(value) and not is_key(value.dtype) and value not in self.wholes:
            self.gathered.add(value)
            self.wholes[value] = value.like()
            self.nodes.append(Node("all_gather", [value], [self.wholes[value]], params={"specs": [self.specs[value]]}))

    def settle(self, value: Value, rows: Value) -> None:
        """Record the rows of a partial sum, and reduce them if this is where they stop."""
        self.rows[value] = rows
        if self.partials.travels(value):
            return
        if value not in self.specs and value.size >= _LARGE:
            unsplit = ((),) * len(value.shape)
            self.specs[value] = with_axis(value.shape, unsplit, self.replicas.mesh.shape, self.replicas.axis)
        name = "reduce_scatter" if self.is_split(value) else "all_reduce"
        self.nodes.append(Node(name, [rows], [value], params={"specs": [self.specs.get(value)]}))
        self.enter(value)

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.bodies:
                self.visit_control(node)
            elif self.adds_few_rows(node):
                self.nodes.append(sparse_scatter(node, self.replicas, self.specs[node.outputs[0]]))
                self.enter(node.outputs[0])
            elif node in self.partials.linear:
                self.visit_linear(node)
            elif any(value in self.flow.dims for value in node.outputs):
                self.visit_batch(node)
            else:
                self.visit_state(node)

    def adds_few_rows(self, node: Node) -> bool:
        if node not in self.flow.sums or not node.name.startswith("scatter"):
            return False
        table, result = node.inputs[0], node.outputs[0]
        alone = not self.partials.travels(table) and not self.partials.travels(result)
        return alone and self.is_split(result) and is_sparse(table, node.inputs[2].size)

    def visit_batch(self, node: Node) -> None:
        outputs = [value.like() if value in self.flow.recut else value for value in node.outputs]
        self.nodes.append(replace(node, inputs=[self.whole(value) for value in node.inputs], outputs=outputs))
        for made, value in zip(outputs, node.outputs, strict=True):
            if made is not value:
                self.emit("spread", partial(self.replicas.spread, dim=self.flow.dims[value]), [made], value)

    def visit_state(self, node: Node) -> None:
        self.nodes.append(node)
        if node.name in ("broadcast_in_dim", "convert_element_type") and self.is_zero(node.inputs[0]):
            self.zeros.update(node.outputs)
        sharded = {value for value in node.inputs if value in self.wholes}
        if not sharded or node.has_effects or any(value.dtype is None for value in node.outputs):
            return
        if node.name in ("gather", "dynamic_slice") and is_sparse(node.inputs[0], node.outputs[0].size):
            return
        # Gather late what is narrower or made from several arrays, and early what is only rearranged.
        late = len(sharded) > 1 or narrows(node) or node.name.startswith("scatter")
        if node.name in REDUCTIONS or (late and all(map(self.is_split, node.outputs))):
            for value in node.outputs:
                self.enter(value)
        else:
            self.wholes.update((value, value.like()) for value in node.outputs)
            inputs, outputs = ([self.whole(value) for value in values] for values in (node.inputs, node.outputs))
            self.nodes.append(replace(node, inputs=inputs, outputs=outputs))

    def visit_linear(self, node: Node) -> None:
        taken = [
            i for i in self.partials.linear[node] if not (node.name == "pad" and i and self.is_zero(node.inputs[i]))
        ]
        if node.name == "sharding_constraint":
            self.settle(node.outputs[0], self.rows[node.inputs[0]])
            return
        inputs = [self.as_rows(value) if i in taken else self.whole(value) for i, value in enumerate(node.inputs)]
        cuts = self.flow.sums[node].dims if node in self.flow.sums else (None,) * len(inputs)
        rows = [self.new_rows(value) for value in node.outputs]
        self.nodes.append(Node(node.name, inputs, rows, partial(_on_each_replica, self.replicas, node, taken, cuts)))
        for value, made in zip(node.outputs, rows, strict=True):
            self.settle(value, made)

    def crossing(self, value: Value, becomes: Value) -> Value:
        """The form in which `value` enters or leaves a body."""
        if becomes in self.partials.values:
            return self.as_rows(value)
        return self.whole(value) if becomes in self.flow.dims else value

    def visit_control(self, node: Node) -> None:
        def form(value: Value) -> Value:
            return self.new_rows(value) if value in self.partials.values else value

        tops = node.bodies[-1].inputs[: node.carries]
        inner = [form(top) for top in tops]
        inputs = [self.crossing(first, top) for first, top, _, _ in node.carried()]
        for stack, piece in node.sliced():
            if self.flow.dims.get(stack) == 0 and piece.shape:
                stack = self.emit("spread", partial(self.replicas.spread, dim=1), [stack], stack.like())
            inputs.append(stack)
            inner.append(piece)
            if stack in self.wholes and not (self.layerwise and self.is_split(piece)):
                self.wholes[piece] = piece.like()
                inputs.append(self.wholes[stack])
                inner.append(self.wholes[piece])

        outer, bodies = self.nodes, []
        for body in node.bodies:
            self.nodes = []
            self.rows.update((top, rows) for top, rows in zip(tops, inner, strict=False) if rows is not top)
            for top in tops:
                # The two bodies of a while loop share their carries, and each needs its own gather.
                self.wholes.pop(top, None)
            for value in body.inputs:
                if value not in self.partials.values:
                    self.enter(value)
            self.visit(body)
            is_test = node.name == "while" and body is node.bodies[0]
            ends = list(body.outputs) if is_test else list(map(self.crossing, body.outputs, node.outputs))
            bodies.append(Graph(list(inner), self.nodes, ends))
        self.nodes = outer

        made = [form(value) for value in node.outputs]
        for i, (stack, piece) in enumerate(node.stacked(), node.carries):
            if stack in self.partials.values:
                made[i] = Value((stack.shape[0], self.replicas.count, *piece.shape), stack.dtype)
            elif piece in self.wholes and not self.layerwise and not (piece in self.gathered and self.is_split(stack)):
                # What the forward pass keeps of a weight for the backward pass is whole already.
                self.wholes[stack] = stack.like()
                made.append(self.wholes[stack])
                bodies[0].outputs.append(self.wholes[piece])
        self.nodes.append(
            replace(node, inputs=node.inputs if node.name == "cond" else inputs, outputs=made, bodies=bodies)
        )
        for i, (value, rows) in enumerate(zip(node.outputs, made, strict=False)):
            if rows is value:
                self.enter(value)
            elif node.name == "scan" and i >= node.carries:
                self.settle(value, self.emit("rows", lambda x: x.swapaxes(0, 1), [rows], self.new_rows(value)))
            else:
                self.settle(value, rows)


def _on_each_replica(
    replicas: Replicas, node: Node, rows: list[int], cuts: tuple[int | None, ...], *arrays: Any
) -> list[jax.Array]:
    """Run `node` on each replica's row of the inputs in `rows`, and on its share of those with a cut."""
    assert node.run is not None
    run = node.run
    if node.name.startswith("scatter"):
        # Padding adds zeros at index 0, again and out of order.
        run = partial(run, unique_indices=False, indices_are_sorted=False)
    inputs = [array if cut is None else replicas.cut(array, cut) for array, cut in zip(arrays, cuts, strict=True)]
    if node.name == "conv_general_dilated":
        # `vmap` would make it a grouped convolution, which XLA splits badly.
        convolve = guarded(node, lambda *xs: [lax.conv_general_dilated_p.bind(*xs, **node.params)], replicas.mesh)
        return replicas.each(convolve, cuts, inputs)
    axes = tuple(0 if i in rows else cut for i, cut in enumerate(cuts))
    return [replicas.spread(result, 0) for result in jax.vmap(run, axes)(*inputs)]
