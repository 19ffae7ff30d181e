"""An optimizer such as Muon or Shampoo multiplies gradients by each other, many times over.

On shards each product would need a collective. So each device takes some of the matrices whole: one all-to-all brings
them, each device runs a branch of its own, and another takes the results back.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshloom._compiler.module import Module
from meshloom._compiler.place.partition import Partition
from meshloom._compiler.schedule.ordering import in_order
from meshloom._graph.graph import Graph, Node, Value, dependents, outer_reads, prune
from meshloom._graph.groups import Groups
from meshloom._graph.jaxprs import Reader, traced
from meshloom._graph.placement import named, parts
from meshloom._graph.replay import replay


def share_out(module: Module) -> None:
    """Give each device some of the matrices that an optimizer needs whole, and send each of them once."""
    for graph in module.graph.graphs():
        regions = _regions(graph, module.found)
        single = [region for region in regions if _stack_length(region) == 1]
        # Split, a lone matrix at least keeps every device busy.
        for chosen in [single] * (len(single) > 1) + [[region] for region in regions if region not in single]:
            _replace(graph, chosen, module)


def _replace(graph: Graph, regions: list[Graph], module: Module) -> None:
    found, gone = module.found, {node for region in regions for node in region.nodes}
    inputs = list(dict.fromkeys(value for region in regions for value in region.inputs))
    results = [value for region in regions for value in region.outputs]
    stored = {axis for value in inputs for axis in found.placement(value).axes}
    stored.update(
        axis
        for value in results
        if value in found.constraints
        for own in found.constraints[value].dims
        for axis in named(own)
    )
    if not (axes := tuple(axis for axis in found.sizes if axis in stored and axis in found.axes.spread)):
        return
    exchange, first = _Exchange(found, axes, inputs), next(node for node in regions[0].nodes if _products(node))
    run = partial(exchange.by_owner if regions[1:] else exchange.by_layer, regions)
    new = traced(run, inputs, first, Reader(module.axes.mesh.shape))
    nodes = [*(node for node in graph.nodes if node not in gone), *new.nodes]
    nodes += [Node("copy", [x], [y], lambda x: [x]) for x, y in zip(new.outputs, results, strict=True)]
    # One matrix may wait for a result of another.
    if len(ordered := in_order(nodes)) == len(nodes):
        graph.nodes, module.is_placed = ordered, False
        prune(module.graph)


def _products(node: Node) -> list[Node]:
    return [each for each in node.walk() if each.traits.product or each.traits.factorizes]


def _regions(graph: Graph, found: Partition) -> list[Graph]:
    """Each has products of gradients, and all that lies between them."""

    def needs_whole(node: Node) -> bool:
        is_of_gradients = all(found.of(x).is_summed for x in node.inputs) and len(node.outputs[0].shape) > 1
        stays = node in found.splits and all(any(x.dims[:1]) and len(x.dims) > 2 for x in found.splits[node].results)
        return is_of_gradients and not stays

    def can_move(node: Node) -> bool:
        inside = [(x.has_effects or x.traits.once or x.manual, x.outputs) for x in node.walk()]
        return not any(tied or any(map(found.is_active, outputs)) for tied, outputs in inside)

    seeds = [node for node in graph.nodes if node.bodies or node.traits.product or node.traits.factorizes]
    if not (seeds := [node for node in seeds if any(map(needs_whole, _products(node))) and can_move(node)]):
        return []
    after, before = dependents(graph, [x for node in seeds for x in node.outputs]), set(seeds[-1].outputs)
    members, groups = list[Node](), Groups[Any]()
    for node in reversed(graph.nodes):
        if node in seeds or not (before.isdisjoint(node.outputs) or after.isdisjoint(node.outputs)):
            members.append(node)
            before.update(outer_reads(node))
    for node in members:
        for value in [*node.outputs, *after.intersection(outer_reads(node))]:
            groups.join(value, node)
    regions: dict[Any, set[Node]] = defaultdict(set)
    for node in reversed(members):
        regions[groups.of(node)].add(node)
    return [_region(graph, nodes, found) for nodes in regions.values() if all(map(can_move, nodes))]


def _region(graph: Graph, nodes: set[Node], found: Partition) -> Graph:
    """With the views of what it has anyway, such as a transpose, so that those are not sent too."""
    held = {value for node in nodes for value in (*outer_reads(node), *node.outputs)}
    needed = {value for node in nodes for value in outer_reads(node)}
    for node in (node for node in graph.nodes if node.traits.is_view and node not in nodes):
        operands = {value for value in node.inputs if value.constant is None}
        is_chain = len(operands) == 1 and needed.isdisjoint(node.outputs) and not node.traits.rearranges
        if operands and held >= operands and not is_chain and not found.is_active(node.outputs[0]):
            nodes.add(node)
            held.update(node.outputs)
    ordered, made = [node for node in graph.nodes if node in nodes], {x for node in nodes for x in node.outputs}
    inputs = dict.fromkeys(x for node in ordered for x in outer_reads(node) if x not in made and x.constant is None)
    later = {*graph.outputs, *(value for node in graph.nodes if node not in nodes for value in node.reads())}
    return Graph(list(inputs), ordered, [x for node in ordered for x in node.outputs if x in later])


def _stack_length(region: Graph) -> int:
    """How many matrices it works on side by side, as on those of a scan's layers."""
    shapes = [each.outputs[0].shape for node in region.nodes for each in _products(node)]
    return shapes[0][0] if all(len(shape) > 2 and shape[0] == shapes[0][0] for shape in shapes) else 1


class _Exchange:
    """Its methods are traced, on whole arrays."""

    def __init__(self, found: Partition, axes: tuple[str, ...], inputs: Sequence[Value]) -> None:
        self.found, self.axes, self.inputs, self.count = found, axes, inputs, parts(axes, found.sizes)

    def by_layer(self, regions: list[Graph], *arrays: jax.Array) -> list[jax.Array]:
        def moved(value: Value, array: jax.Array) -> jax.Array:
            # Without the first layout, the gradient would be summed whole to serve both.
            is_stack = array.ndim > 2 and len(array) == _stack_length(regions[0])
            return self.on(self.on(array, self.layout(value)[0]), 0) if is_stack else array

        return replay(regions[0], list(map(moved, self.inputs, arrays)))

    def by_owner(self, regions: list[Graph], *arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(self.inputs, arrays, strict=True))
        shares: list[list[Graph]] = [[] for _ in range(min(self.count, len(regions)))]
        for region in sorted(regions, key=_work, reverse=True):
            min(shares, key=lambda share: sum(map(_work, share))).append(region)
        split = [value for value in self.inputs if len(value.shape) > 1 or self.found.placement(value).axes]
        taken = [[x for x in split if any(x in region.inputs for region in share)] for share in shares]
        made = [[value for region in share for value in region.outputs] for share in shares]
        everywhere = [value for value in self.inputs if value not in split]

        def branch(number: int, buffers: dict[Any, jax.Array], others: list[jax.Array]) -> dict[Any, jax.Array]:
            known = self.unpacked(buffers, taken[number]) | dict(zip(everywhere, others, strict=True))
            for region in shares[number]:
                replay(region, [known[value] for value in region.inputs], known)
            return self.packed(known, made[number], made)

        def on_owner(buffers: dict[Any, jax.Array], others: list[jax.Array]) -> dict[Any, jax.Array]:
            branches, own = [partial(branch, i) for i in range(len(shares))], jax.tree.map(lambda x: x[0], buffers)
            return jax.tree.map(lambda x: x[None], lax.switch(lax.axis_index(self.axes), branches, own, others))

        def for_all(*own: jax.Array) -> jax.Array:
            return self.on(jnp.pad(jnp.stack(own), [(0, self.count - len(own)), (0, 0), (0, 0)]), 1)

        buffers, spec = jax.tree.map(for_all, *(self.packed(given, own, taken) for own in taken)), jax.P(self.axes)
        options: dict[str, Any] = {"mesh": self.found.axes.mesh, "axis_names": set(self.axes), "check_vma": False}
        run = jax.shard_map(on_owner, in_specs=(spec, jax.P()), out_specs=spec, **options)
        buffers = jax.tree.map(lambda x: self.on(x, 1), run(buffers, [given[value] for value in everywhere]))
        for number, own in enumerate(made):
            given |= self.unpacked({dtype: buffer[number] for dtype, buffer in buffers.items()}, own)
        return [given[value] for region in regions for value in region.outputs]

    def on(self, array: jax.Array, dim: int) -> jax.Array:
        return lax.with_sharding_constraint(
            array, jax.NamedSharding(self.found.axes.mesh, jax.P(*[None] * dim, self.axes))
        )

    def layout(self, value: Value) -> tuple[int, tuple[int, ...]]:
        """The dimension that it is split on, and its shape with that one first and padded."""
        dims, shape = self.found.placement(value).dims, value.shape or (1,)
        dim = next((dim for dim, axes in enumerate(dims) if not set(self.axes).isdisjoint(named(axes))), 0)
        return dim, (-(-shape[dim] // self.count) * self.count, *shape[:dim], *shape[dim + 1 :])

    def width(self, values: Sequence[Value], dtype: Any) -> int:
        return sum(math.prod(self.layout(x)[1]) // self.count for x in values if str(x.dtype) == dtype)

    def packed(self, arrays: dict[Value, Any], own: list[Value], everyone: list[list[Value]]) -> dict[Any, jax.Array]:
        """For each dtype a row for each device, with its tiles of `own` end to end."""
        rows: dict[str, list[jax.Array]] = {str(x.dtype): [] for values in everyone for x in values}
        for value in own:
            (dim, shape), array = self.layout(value), jnp.atleast_1d(arrays[value])
            gaps = [(0, shape[0] - array.shape[dim])] + [(0, 0)] * (array.ndim - 1)
            rows[str(value.dtype)].append(jnp.pad(jnp.moveaxis(array, dim, 0), gaps).reshape(self.count, -1))
        for dtype, pieces in rows.items():
            spare = max(self.width(values, dtype) for values in everyone) - self.width(own, dtype)
            pieces += [jnp.zeros((self.count, spare), dtype)] * bool(spare)
        return {dtype: jnp.concatenate(pieces, 1) for dtype, pieces in rows.items()}

    def unpacked(self, buffers: dict[Any, jax.Array], own: list[Value]) -> dict[Value, jax.Array]:
        arrays = {}
        for number, value in enumerate(own):
            (dim, shape), dtype = self.layout(value), str(value.dtype)
            piece = buffers[dtype][:, self.width(own[:number], dtype) : self.width(own[: number + 1], dtype)]
            arrays[value] = jnp.moveaxis(piece.reshape(shape)[: (value.shape or (1,))[dim]], 0, dim).reshape(
                value.shape
            )
        return arrays


def _work(region: Graph) -> float:
    return sum(runs * x.inputs[0].size ** 1.5 for x, runs in region.runs() if x.traits.product or x.traits.factorizes)
