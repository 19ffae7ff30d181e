"""Write the program of one device: each operation on its tiles, and a node for every move between placements."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshloom._compiler.lower.halos import window_moves
from meshloom._compiler.lower.operations import OnFirstDevice, OnTiles, zeros_node
from meshloom._compiler.module import Module
from meshloom._compiler.place.demands import entering, moves_with_stack, piece_of, stack_for
from meshloom._compiler.place.partition import NONE, Split
from meshloom._compiler.place.reshard import Move, Reshard, Role
from meshloom._compiler.prepare.tidy import narrows
from meshloom._graph.factors import Kind, Window
from meshloom._graph.graph import Graph, Node, Value, prune
from meshloom._graph.lines import source_line
from meshloom._graph.placement import Axes, Placement, common_prefix, named, parts

_WIDE = np.dtype(np.float32)


def lower(module: Module) -> None:
    """Run each operation on tiles, and turn each change of placement into moves."""
    graph, where, lowering = module.graph, module.axes.placement, _Lowering(module)
    tiles = [lowering.enter(x, where(port.format)) for x, port in zip(graph.inputs, module.inputs, strict=True)]
    lowering.visit(graph)
    results = [lowering.provide(x, where(port.format)) for x, port in zip(graph.outputs, module.outputs, strict=True)]
    module.graph, module.is_placed = Graph(tiles, lowering.nodes, results), False
    prune(module.graph)


class _Lowering:
    def __init__(self, module: Module) -> None:
        self.module, self.found, self.sizes, self.origins = module, module.found, module.axes.sizes, module.origins
        ports = zip([*module.graph.outputs, *module.graph.inputs], [*module.outputs, *module.inputs], strict=True)
        self.leaves = {value: port.leaf for value, port in ports if port.leaf}
        """The paths of the leaves, and of their views."""
        self.weights: set[str] = set()
        """Those that have met the batch."""
        self.nodes: list[Node] = []
        self.forms: dict[Value, dict[Placement, Value]] = {}
        """The tiles that exist of each value."""
        self.scopes: dict[Value, list[Node]] = {}
        """Where each value is made. It is moved there too, and so outside any loop that only reads it."""
        self.makers: dict[Value, Node] = {}
        self.zeros: set[Value] = set()

    def tile(self, value: Value, placement: Placement) -> Value:
        """A new tile. Narrow partial sums cross the edges of bodies in float32."""
        dtype = _WIDE if placement.partial and value.dtype.itemsize < 4 else value.dtype
        return Value(placement.tile(value.shape, self.sizes), dtype, None, placement)

    def enter(self, value: Value, placement: Placement) -> Value:
        self.forms[value], self.scopes[value] = {placement: self.tile(value, placement)}, self.nodes
        return self.forms[value][placement]

    def provide(self, value: Value, placement: Placement, user: Node | None = None) -> Value:
        if value.constant is not None:
            if not any(placement.dims) and not placement.partial:
                return value
            self.forms[value], self.scopes[value] = {Placement.whole(value.shape): value}, self.nodes
        forms = self.forms[value]
        if placement in forms:
            return forms[placement]
        if not value.size or (placement.partial and self.is_zero(value)):
            forms[placement] = Value(placement.tile(value.shape, self.sizes), value.dtype, None, placement)
            self.scopes[value].append(zeros_node(forms[placement]))
        else:
            routes = (Reshard(value.shape, form, placement) for form in forms)
            route = min(routes, key=lambda each: (each.sent(self.sizes), len(each.moves(self.sizes))))
            forms[placement] = self.reshard(value, forms[route.old], route, user)
        return forms[placement]

    def reshard(self, value: Value, tile: Value, route: Reshard, user: Node | None) -> Value:
        scope = self.scopes[value]
        tile = self.move(tile, route.moves(self.sizes), scope, value, user, bool(route.old.partial))
        self.origins.setdefault(tile, (value, user))
        is_sum = route.new.partial and value not in self.found.inside_experts
        return tile if is_sum else self.as_dtype(tile, value.dtype, scope)

    def move(
        self, tile: Value, moves: Sequence[Move], scope: list[Node], value: Value, user: Node | None, sums: bool = False
    ) -> Value:
        for move in moves:
            scope.append(self.module.group(move.axes).node(move, tile, *self.role_and_cause(value, user, sums)))
            (tile,) = scope[-1].outputs
        return tile

    def role_and_cause(self, value: Value, user: Node | None, sums: bool) -> tuple[Role, str]:
        """The cause is the leaf that a value is, or is the gradient of; or else the line that needs it moved."""
        facts, constraint, leaf = self.found.of(value), self.found.constraints.get(value), self.leaves.get(value)
        role: Role = "activation" if facts.is_active or (facts.of_batch and not facts.is_summed) else "weight"
        if sums and constraint and constraint.leaves and not facts.is_active:
            weights = filter(self.weights.__contains__, constraint.leaves)
            return "gradient", leaf or next(weights, min(constraint.leaves, key=len))
        node = self.makers.get(value) if sums or user is None else user
        return "partial sum" if sums else role, leaf or (source_line(node.source) if node else "a constant")

    def as_dtype(self, tile: Value, dtype: np.dtype, scope: list[Node]) -> Value:
        if tile.dtype == dtype:
            return tile
        result = Value(tile.shape, dtype, None, tile.placement)
        scope.append(Node("convert_element_type", [tile], [result], partial(_cast, dtype)))
        return result

    def is_zero(self, value: Value) -> bool:
        literal = value.constant is not None and value.is_float and not value.shape
        return value in self.zeros or (literal and bool(value.constant == 0))

    def settle(self, value: Value, tile: Value, made: Placement, node: Node) -> None:
        """Record a result, and reduce it if this is as far as its partial sum goes."""
        self.scopes[value], self.makers[value] = self.nodes, node
        self.origins.setdefault(tile, (value, node))
        travelling = self.found.travelling.get(value, NONE)
        if made.partial != travelling:
            needed = [each.dims for each in self.found.needed.get(value, ())] or [made.dims]
            goal = Placement(tuple(map(common_prefix, zip(*needed, strict=True)))).carrying(travelling)
            tile, made = self.reshard(value, tile, Reshard(value.shape, made, goal), node), goal
        self.forms.setdefault(value, {})[made] = tile

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.bodies:
                self.visit_bodies(node)
                continue
            if not self.leaves.keys().isdisjoint(node.inputs):
                self.follow_leaves(node)
            if (node.traits.repeats or node.name == "convert_element_type") and self.is_zero(node.inputs[0]):
                self.zeros.update(node.outputs)
            for split in self.found.instances[node] + self.casts_of_gathered(node):
                self.visit_operation(node, split)

    def follow_leaves(self, node: Node) -> None:
        arrays = [value for value in node.inputs if value.shape and not self.found.is_free(value)]
        is_of_one = len(arrays) == 1 or (node.traits.widens and arrays)
        if is_of_one and arrays[0] in self.leaves and (node in self.found.views or narrows(node)):
            self.leaves.setdefault(node.outputs[0], self.leaves[arrays[0]])
        if any(map(self.found.is_active, node.outputs)):
            self.weights.update(self.leaves[value] for value in arrays if value in self.leaves)

    def casts_of_gathered(self, node: Node) -> list[Split]:
        """A weight that is needed in two precisions is gathered in the wider one only."""
        if not narrows(node):
            return []
        needed, made = self.found.needed, [split.results[0] for split in self.found.instances[node]]
        shared = [where for where in needed[node.outputs[0]] if where in needed[node.inputs[0]] and where not in made]
        return [split for where in shared if (split := self.found.split_giving(node, 0, where))]

    def visit_operation(self, node: Node, split: Split) -> None:
        needed, made = self.found.operands(node, split), split.results
        operands = [self.provide(value, where, node) for value, where in zip(node.inputs, needed, strict=True)]
        run = OnTiles(node, split, self.module.group, self.is_wide(node, split, operands))
        if node.traits.once and (axes := tuple(axis for axis in self.sizes if axis not in node.manual)):
            made = [where._replace(partial=frozenset(axes)) for where in made]
        tiles = [
            Value(shape, _WIDE if run.wide else value.dtype, None, where)
            for shape, value, where in zip(split.shapes, node.outputs, made, strict=True)
        ]
        for position, value in enumerate(node.inputs if split.has_windows else ()):
            for dim, factors in enumerate(split.factors.operands[position]):
                if window := run.tiles.window(position, dim):
                    own = split.choice[factors[0]]
                    operands[position] = self.in_window(operands[position], value, dim, own, window, node)
        self.nodes.append(node.on(operands, tiles))
        self.nodes[-1].run = run if made is split.results else OnFirstDevice(run, axes, tuple(tiles))
        for value, tile, where in zip(node.outputs, tiles, made, strict=True):
            # A rule may compute tiles of another length than a placement has.
            for dim, length in enumerate(where.tile(value.shape, self.sizes)):
                if tile.shape[dim] != length:
                    tile = self.in_window(tile, value, dim, where.dims[dim], Window(0, length, length), node)
            self.settle(value, tile, where, node)

    def in_window(self, tile: Value, value: Value, dim: int, axes: Axes, window: Window, node: Node) -> Value:
        moves = window_moves(tile, dim, value.shape[dim], named(axes), parts(axes, self.sizes), window)
        return self.move(tile, moves, self.nodes, value, node)

    def is_wide(self, node: Node, split: Split, operands: list[Value]) -> bool:
        """Partial sums of narrow floats are held in float32, but for bfloat16 products, which each device may round."""
        if len(node.outputs) != 1 or getattr(node.outputs[0].dtype, "itemsize", 4) >= 4 or not node.outputs[0].is_float:
            return False
        adds = any(
            factor.kind is Kind.REDUCED and factor.combiner in ("sum", "prod") and not factor.picks and not factor.fixed
            for factor in split.choice
        )
        may_round = node.traits.product and node.outputs[0].dtype == jnp.bfloat16
        widened = any(tile.dtype != value.dtype for tile, value in zip(operands, node.inputs, strict=True))
        return (adds and not may_round) or widened

    def crossing(self, value: Value, tile: Value, node: Node) -> Value:
        """The value, to take the place of `tile` at the edge of a body."""
        return self.as_dtype(self.provide(value, tile.placement, node), tile.dtype, self.nodes)

    def visit_bodies(self, node: Node) -> None:
        found, outer = self.found, self.nodes
        tops = [(top, self.tile(top, found.as_made(top))) for _, top, _, _ in node.carried()]
        inputs = [self.crossing(first, tile, node) for first, (_, tile) in zip(node.inputs, tops, strict=False)]
        leaving = [(last, tile.like()) for last, (_, tile) in zip(node.outputs, tops, strict=False)]
        leaving += [(result, self.tile(result, found.as_made(result))) for result, _ in node.chosen()]
        for stack, piece in node.sliced():
            for where in entering(self.module, piece):
                inputs.append(self.provide(stack, stack_for(where, node), node))
                tops.append((piece, self.tile(piece, where)))
            if stack in self.leaves:
                self.leaves[piece] = self.leaves[stack]
        if node.name == "cond":
            inputs = [self.provide(node.inputs[0], Placement(()), node)]

        bodies, length = list[Graph](), -(-node.trips // parts(node.stages, self.sizes))
        for body in node.bodies:
            self.nodes = []
            self.forms.update({value: {} for value in body.inputs})
            for value, tile in tops:
                self.forms[value][tile.placement], self.scopes[value], self.makers[value] = tile, self.nodes, node
            self.visit(body)
            if body.outputs is node.deciders:
                ends = [self.provide(body.outputs[0], Placement(()), node)]
            else:
                ends = [self.crossing(end, tile, node) for end, (_, tile) in zip(body.outputs, leaving, strict=False)]
            for stack, piece in node.stacked():
                for where, tile in self.kept_of(stack, piece, node).items():
                    ends.append(tile)
                    leaving.append((stack, Value((length, *tile.shape), tile.dtype, None, stack_for(where, node))))
            bodies.append(Graph([tile for _, tile in tops], self.nodes, ends))
        self.nodes = outer
        params = node.params | {"length": length, "whole_length": node.trips} if node.stages else node.params
        outer.append(replace(node, inputs=inputs, outputs=[tile for _, tile in leaving], bodies=bodies, params=params))
        for value, tile in leaving:
            self.settle(value, tile, tile.placement, node)

    def kept_of(self, stack: Value, piece: Value, node: Node) -> dict[Placement, Value]:
        """The forms in which a scan stacks a value. What the backward pass needs of a weight is gathered already."""
        where = piece_of(self.found, stack, node)
        kept = {where: self.provide(piece, where, node)}
        if piece in self.leaves:
            self.leaves.setdefault(stack, self.leaves[piece])
            if moves_with_stack(self.module, piece) and not where.partial:
                kept |= {form: tile for form, tile in self.forms[piece].items() if not form.partial}
        return kept


def _cast(dtype: Any, array: Any) -> list[Any]:
    return [jnp.asarray(array).astype(dtype)]
