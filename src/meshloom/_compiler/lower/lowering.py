"""Write the program of one device: each operation on its tiles, and a node for every move between placements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax.numpy as jnp
import numpy as np

from meshloom._compiler.lower.collectives import Links, Transfer
from meshloom._compiler.lower.halos import window_moves
from meshloom._compiler.lower.operations import OnFirstDevice, OnTiles, cast, make_zeros
from meshloom._compiler.place.demands import Demands
from meshloom._compiler.place.partition import Instance
from meshloom._compiler.place.reshard import Move, Reshard
from meshloom._compiler.prepare.tidy import narrows
from meshloom._graph.factors import Kind, Window
from meshloom._graph.graph import Graph, Node, Value, prune
from meshloom._graph.jaxprs import RUN_ONCE
from meshloom._graph.lines import source_line
from meshloom._graph.placement import Placement, common_prefix, named, parts
from meshloom._graph.rules.products import PRODUCTS


@dataclass
class Lowered:
    graph: Graph
    """Its values have the shapes of tiles."""
    origins: dict[Value, tuple[Value, Placement, Node | None]] = field(default_factory=dict)
    """For a tile: the value that it is a tile of, where that is, and the operation that made or needed it."""
    gathers: set[Node] = field(default_factory=set)
    """Those of weights, as opposed to the batch."""
    placements: dict[Value, Placement] = field(default_factory=dict)
    """Those of the tiles in `origins`, and of those that enter the step or a body."""


def lower(
    graph: Graph,
    demands: Demands,
    links: Links,
    inputs: Sequence[Placement],
    outputs: Sequence[Placement],
    leaves: Mapping[Value, str],
) -> Lowered:
    """`leaves` has the paths of the inputs and outputs."""
    lowering = _Lowering(demands, links, leaves)
    tiles = [lowering.enter(value, placement) for value, placement in zip(graph.inputs, inputs, strict=True)]
    lowering.visit(graph)
    results = [lowering.provide(value, placement) for value, placement in zip(graph.outputs, outputs, strict=True)]
    lowered = Graph(tiles, lowering.nodes, results)
    prune(lowered)
    placements = lowering.entering | {tile: where for tile, (_, where, _) in lowering.origins.items()}
    return Lowered(lowered, lowering.origins, lowering.gathers, placements)


class _Lowering:
    def __init__(self, demands: Demands, links: Links, leaves: Mapping[Value, str]) -> None:
        self.demands, self.found, self.links, self.sizes = demands, demands.found, links, links.sizes
        self.leaves = dict(leaves)
        self.nodes: list[Node] = []
        self.forms: dict[Value, dict[Placement, Value]] = {}
        """The tiles that exist of each value."""
        self.scopes: dict[Value, list[Node]] = {}
        """Where each value is made. It is moved there too, and so outside any loop that only reads it."""
        self.makers: dict[Value, Node] = {}
        self.zeros: set[Value] = set()
        self.origins: dict[Value, tuple[Value, Placement, Node | None]] = {}
        self.gathers: set[Node] = set()
        self.entering: dict[Value, Placement] = {}

    def tile(self, value: Value, placement: Placement) -> Value:
        """A new tile. Narrow partial sums cross the edges of bodies in float32."""
        wide = placement.partial and value.dtype.itemsize < 4
        return Value(placement.tile(value.shape, self.sizes), np.dtype(np.float32) if wide else value.dtype)

    def enter(self, value: Value, placement: Placement) -> Value:
        """Begin a value that comes into the step or into a body."""
        tile = self.tile(value, placement)
        self.forms[value], self.scopes[value] = {placement: tile}, self.nodes
        self.entering[tile] = placement
        return tile

    def provide(self, value: Value, placement: Placement, user: Node | None = None) -> Value:
        if value.constant is not None and not any(placement.dims) and not placement.partial:
            return value
        if value.constant is not None:
            self.forms[value], self.scopes[value] = {Placement.whole(value.shape): value}, self.nodes
        forms, scope = self.forms[value], self.scopes[value]
        if placement not in forms:
            if not value.size or (placement.partial and self.is_zero(value)):
                tile = Value(placement.tile(value.shape, self.sizes), value.dtype)
                scope.append(Node("zeros", [], [tile], partial(make_zeros, tile.shape, tile.dtype)))
                self.entering[tile] = placement
            else:
                old = min(forms, key=lambda form: self.distance(value, form, placement))
                tile = self.reshard(value, forms[old], old, placement, user)
            forms[placement] = tile
        return forms[placement]

    def distance(self, value: Value, old: Placement, new: Placement) -> tuple[float, int]:
        reshard = Reshard(value.shape, old, new)
        return reshard.sent(self.sizes), len(reshard.moves(self.sizes))

    def reshard(self, value: Value, tile: Value, old: Placement, new: Placement, user: Node | None) -> Value:
        scope = self.scopes[value]
        tile = self.move(tile, Reshard(value.shape, old, new).moves(self.sizes), scope, value, user, bool(old.partial))
        self.origins.setdefault(tile, (value, new, user))
        is_sum = new.partial and value not in self.found.inside_experts
        return tile if is_sum else self.as_dtype(tile, value.dtype, scope)

    def move(
        self, tile: Value, moves: Sequence[Move], scope: list[Node], value: Value, user: Node | None, sums: bool = False
    ) -> Value:
        cause = self.cause(value, user, sums) if moves else ""
        maker = self.makers.get(value)
        for move in moves:
            assert maker is None or maker.name == "leave_manual" or maker.manual.isdisjoint(move.axes)
            scope.append(
                Node(move.kind, [tile], [Value(move.after, tile.dtype)], Transfer((move,), (cause,), self.links))
            )
            (tile,) = scope[-1].outputs
            if move.kind == "all_gather" and not sums and not self.found.is_active(value):
                self.gathers.add(scope[-1])
        return tile

    def cause(self, value: Value, user: Node | None, sums: bool) -> str:
        """The leaf that a value is, or is the gradient of; or else the line that needs it moved."""
        wish = self.found.wishes.get(value)
        if leaf := self.leaves.get(value) or (sums and wish and not self.found.is_active(value) and wish.leaf):
            return leaf
        node = self.makers.get(value) if sums or user is None else user
        return source_line(node.source) if node else "a constant"

    def as_dtype(self, tile: Value, dtype: np.dtype, scope: list[Node]) -> Value:
        if tile.dtype == dtype:
            return tile
        scope.append(Node("convert_element_type", [tile], [Value(tile.shape, dtype)], partial(cast, dtype)))
        return scope[-1].outputs[0]

    def is_zero(self, value: Value) -> bool:
        literal = value.constant is not None and value.is_float and not value.shape
        return value in self.zeros or (literal and bool(value.constant == 0))

    def settle(self, value: Value, tile: Value, made: Placement, node: Node) -> None:
        """Record a result, and reduce it if this is as far as its partial sum goes."""
        self.scopes[value], self.makers[value] = self.nodes, node
        self.origins.setdefault(tile, (value, made, node))
        travelling = self.demands.partials.travelling.get(value, frozenset())
        if made.partial != travelling:
            needed = [each.dims for each in self.demands.needed.get(value, ())] or [made.dims]
            goal = Placement(tuple(map(common_prefix, zip(*needed, strict=True)))).carrying(travelling)
            tile, made = self.reshard(value, tile, made, goal, node), goal
        self.forms.setdefault(value, {})[made] = tile

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.bodies:
                self.visit_bodies(node)
                continue
            arrays = [value for value in node.inputs if value.shape and not self.found.is_free(value)]
            if len(arrays) == 1 and arrays[0] in self.leaves and (node in self.found.views or narrows(node)):
                self.leaves.setdefault(node.outputs[0], self.leaves[arrays[0]])
            if node.name in ("broadcast_in_dim", "convert_element_type") and self.is_zero(node.inputs[0]):
                self.zeros.update(node.outputs)
            for instance in [*self.demands.instances[node], *self.casts_of_gathered(node)]:
                self.visit_operation(node, instance)

    def casts_of_gathered(self, node: Node) -> list[Instance]:
        """A weight that is needed in two precisions is gathered in the wider one only."""
        if not narrows(node):
            return []
        needed = self.demands.needed
        made = [self.found.result(node, instance) for instance in self.demands.instances[node]]
        shared = [where for where in needed[node.outputs[0]] if where in needed[node.inputs[0]] and where not in made]
        choices = (self.found.choice_giving(node, 0, where) for where in shared)
        return [Instance(choice) for choice in choices if choice is not None]

    def visit_operation(self, node: Node, instance: Instance) -> None:
        found, choice = self.found, instance.choice
        needed = [found.operand(node, instance, position) for position in range(len(node.inputs))]
        operands = [self.provide(value, where, node) for value, where in zip(node.inputs, needed, strict=True)]
        made = [found.result(node, instance, position) for position in range(len(node.outputs))]
        assert node.run is not None
        wide = self.is_wide(node, instance, operands)
        if not choice and not wide:
            run, results = node.run, [value.like() for value in node.outputs]
            if node.name in RUN_ONCE and (axes := tuple(axis for axis in self.sizes if axis not in node.manual)):
                run, made = (
                    OnFirstDevice(run, axes, tuple(results)),
                    [x._replace(partial=frozenset(axes)) for x in made],
                )
            self.nodes.append(replace(node, inputs=operands, outputs=results, run=run))
            for value, tile, where in zip(node.outputs, results, made, strict=True):
                self.settle(value, tile, where, node)
            return

        on_tiles = OnTiles.of(node, found.factors[node], choice, self.links, wide=wide)
        tiles = on_tiles.tiles
        for position, (value, where) in enumerate(zip(node.inputs, needed, strict=True)):
            for dim, size in enumerate(value.shape):
                if window := tiles.window(position, dim):
                    axes, tile = named(choice[tiles.factors.operands[position][dim][0]]), operands[position]
                    count, is_split = parts(axes, self.sizes), bool(where.dims[dim])
                    moves = window_moves(tile.shape, dim, size, axes, count, window, is_split=is_split)
                    operands[position] = self.move(tile, moves, self.nodes, value, node)
        results = [
            Value(tiles.result_shape(position), np.dtype(np.float32) if wide else value.dtype)
            for position, value in enumerate(node.outputs)
        ]
        self.nodes.append(replace(node, inputs=operands, outputs=results, run=on_tiles))
        for value, tile, where in zip(node.outputs, results, made, strict=True):
            # A rule may compute tiles of another length than a placement has.
            for dim, length in enumerate(where.tile(value.shape, self.sizes)):
                if tile.shape[dim] != length:
                    axes, window = named(where.dims[dim]), Window(0, length, length)
                    count = parts(axes, self.sizes)
                    moves = window_moves(tile.shape, dim, value.shape[dim], axes, count, window, is_split=True)
                    tile = self.move(tile, moves, self.nodes, value, node)
            self.settle(value, tile, where, node)

    def is_wide(self, node: Node, instance: Instance, operands: list[Value]) -> bool:
        """Partial sums of narrow floats are held in float32, but for bfloat16 products, which each device may round."""
        if len(node.outputs) != 1 or not node.outputs[0].is_float or node.outputs[0].dtype.itemsize >= 4:
            return False
        adds = any(
            factor.kind is Kind.REDUCED and factor.combiner in ("sum", "prod") and not factor.picks and not factor.fixed
            for factor in instance.choice
        )
        may_round = node.name in PRODUCTS and node.outputs[0].dtype == jnp.bfloat16
        widened = any(tile.dtype != value.dtype for tile, value in zip(operands, node.inputs, strict=True))
        return (adds and not may_round) or widened

    def crossing(self, value: Value, placement: Placement, node: Node) -> Value:
        return self.as_dtype(self.provide(value, placement, node), self.tile(value, placement).dtype, self.nodes)

    def visit_bodies(self, node: Node) -> None:
        demands, outer = self.demands, self.nodes
        carries = [demands.crossing(top) for _, top, _, _ in node.carried()]
        inputs = [self.crossing(first, where, node) for first, where in zip(node.inputs, carries, strict=False)]
        entering = [
            (top, where, self.tile(top, where)) for (_, top, _, _), where in zip(node.carried(), carries, strict=True)
        ]
        for stack, piece in node.sliced():
            wanted = [*demands.needed[piece]] if demands.moves_with_stack(piece) else []
            for where in wanted or [self.found.placement(piece)]:
                inputs.append(self.provide(stack, demands.stack_for(where, node), node))
                entering.append((piece, where, self.tile(piece, where)))
            if stack in self.leaves:
                self.leaves[piece] = self.leaves[stack]
        if node.name == "cond":
            inputs = [self.provide(node.inputs[0], Placement(()), node)]

        bodies: list[Graph] = []
        length = -(-node.trips // parts(node.stages, self.sizes))
        params = node.params | {"length": length, "whole_length": node.trips} if node.stages else node.params
        leaving = [(last, where, self.tile(last, where)) for last, where in zip(node.outputs, carries, strict=False)]
        leaving += [
            (result, (where := demands.crossing(result)), self.tile(result, where)) for result, _ in node.chosen()
        ]
        for body in node.bodies:
            self.nodes = []
            self.forms.update({value: {} for value in body.inputs})
            for value, where, tile in entering:
                self.forms[value][where], self.scopes[value], self.makers[value] = tile, self.nodes, node
                self.entering[tile] = where
            self.visit(body)
            if node.name == "while" and body is node.bodies[0]:
                ends = [self.provide(body.outputs[0], Placement(()), node)]
            else:
                ends = [
                    self.crossing(end, where, node) for end, (_, where, _) in zip(body.outputs, leaving, strict=False)
                ]
            for stack, piece in node.stacked():
                for where, tile in self.kept_of(stack, piece, node).items():
                    ends.append(tile)
                    leaving.append((stack, demands.stack_for(where, node), Value((length, *tile.shape), tile.dtype)))
            bodies.append(Graph([tile for _, _, tile in entering], self.nodes, ends))
        self.nodes = outer
        outer.append(
            replace(node, inputs=inputs, outputs=[tile for _, _, tile in leaving], bodies=bodies, params=params)
        )
        for value, where, tile in leaving:
            self.settle(value, tile, where, node)

    def kept_of(self, stack: Value, piece: Value, node: Node) -> dict[Placement, Value]:
        """The forms in which a scan stacks a value. What the backward pass needs of a weight is gathered already."""
        where = self.demands.piece_of(stack, node)
        kept = {where: self.provide(piece, where, node)}
        if piece in self.leaves:
            self.leaves.setdefault(stack, self.leaves[piece])
            if self.demands.moves_with_stack(piece) and not where.partial:
                kept |= {form: tile for form, tile in self.forms[piece].items() if not form.partial}
        return kept
