"""From the results backwards, find where each value is needed, and compute it there if that costs nothing.

A mask or a random draw is made tile by tile. An operation that leaves an axis unused takes it up if all its users
want their part only.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from meshloom._compiler.place.partials import Partials
from meshloom._compiler.place.partition import Findings, Instance
from meshloom._graph.factors import Factor
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.placement import Axes, Placement, common_prefix, named, spread
from meshloom._graph.rules.pointwise import BARRIERS


@dataclass
class Demands:
    found: Findings
    partials: Partials
    needed: dict[Value, dict[Placement, list[Node | None]]] = field(default_factory=lambda: defaultdict(dict))
    """For each value, where it is needed, and by which nodes. None stands for the end of the step or of a body."""
    instances: dict[Node, list[Instance]] = field(default_factory=dict)

    def crossing(self, value: Value) -> Placement:
        """Where a carry, a stack or a branch's result is as it enters or leaves a body."""
        return self.found.placement(value).carrying(self.partials.made.get(value, frozenset()))

    def piece_of(self, stack: Value, scan: Node) -> Placement:
        """Where the body of a scan leaves each slice of a stack."""
        placement = self.crossing(stack)
        return placement._replace(dims=placement.dims[1:]).without(scan.stages)

    def moves_with_stack(self, piece: Value) -> bool:
        """Whether a weight is gathered for all layers before a scan, as opposed to one layer at a time inside it."""
        found = self.found
        return not found.is_active(piece) and not (
            found.roles.layerwise and found.stored.get(piece) and any(found.placement(piece).dims)
        )

    def stack_for(self, piece: Placement, scan: Node) -> Placement:
        return piece._replace(dims=(scan.stages, *piece.dims))

    def need(self, value: Value, placement: Placement, user: Node | None = None) -> None:
        if placement.partial and placement.partial != self.partials.travelling.get(value):
            # It is made a partial sum from wherever it is, at no cost.
            own = self.found.placement(value).carrying(self.partials.travelling.get(value, frozenset()))
            placement = Placement(placement.dims) if value in self.found.free else own
        self.needed[value].setdefault(placement, []).append(user)


def find_demands(graph: Graph, found: Findings, partials: Partials, results: Sequence[Placement]) -> Demands:
    demands = Demands(found, partials)
    for value, placement in zip(graph.outputs, results, strict=True):
        demands.need(value, placement)
    _visit(graph, demands)
    return demands


def _visit(graph: Graph, demands: Demands) -> None:
    found = demands.found
    for node in reversed(graph.nodes):
        if not node.bodies:
            demands.instances[node] = _instances(node, demands)
            for instance in demands.instances[node]:
                for position, value in enumerate(node.inputs):
                    demands.need(value, found.operand(node, instance, position), node)
            continue
        for first, top, end, _ in node.carried():
            demands.need(first, demands.crossing(top), node)
            demands.need(end, demands.crossing(top))
        for stack, piece in node.stacked():
            demands.need(piece, demands.piece_of(stack, node))
        for result, options in node.chosen():
            for option in options:
                demands.need(option, demands.crossing(result))
        for value in {"cond": node.inputs, "while": node.bodies[0].outputs}.get(node.name, ()):
            demands.need(value, Placement(()))
        for body in node.bodies:
            _visit(body, demands)
        for stack, piece in node.sliced():
            if not demands.moves_with_stack(piece) or not demands.needed[piece]:
                demands.need(stack, demands.stack_for(found.placement(piece), node), node)
                continue
            for placement in demands.needed[piece]:
                demands.need(stack, demands.stack_for(placement, node), node)


def _instances(node: Node, demands: Demands) -> list[Instance]:
    found, natural = demands.found, demands.partials.instance(node, demands.found)
    wanted = [(i, placement) for i, value in enumerate(node.outputs) for placement in demands.needed.get(value, ())]
    if all(placement == found.result(node, natural, i) for i, placement in wanted):
        return [natural]
    if node not in found.views or not demands.partials.travelling.keys().isdisjoint(node.outputs) or natural.carried:
        return [_refined(node, natural, wanted, found)]
    instances: list[Instance] = []
    for position, placement in wanted:
        choice = found.choice_giving(node, position, placement)
        instance = natural if choice is None else Instance(choice)
        if instance not in instances:
            instances.append(instance)
    return instances


def _refined(node: Node, natural: Instance, wanted: list[tuple[int, Placement]], found: Findings) -> Instance:
    """The natural split, with the axes that every user has on a factor, where the node has no other use for them."""
    asked: dict[Factor, list[Axes]] = defaultdict(list)
    for position, placement in wanted:
        for axes, dim in zip(placement.dims, found.factors[node].results[position], strict=True):
            dealt = spread(axes, dim, found.sizes)
            for factor in dim:
                asked[factor].append(dealt.get(factor, ()))
    choice = dict(natural.choice)
    used = node.manual.union(*natural.carried.values(), *map(named, choice.values()))
    for factor, options in asked.items():
        own, shared = choice.get(factor, ()), common_prefix(options)
        if node.name in BARRIERS:
            dims = next(dims for dims in found.factors[node].results if (factor,) in dims)
            used = node.manual.union(*(named(choice.get(dim[0], ())) for dim in dims))
        while not used.isdisjoint(named(shared[len(own) :])):
            shared = common_prefix([shared[:-1]])
        if factor.fixed is None and len(shared) > len(own) and shared[: len(own)] == own:
            choice[factor], used = shared, used.union(named(shared))
    choice = found.allowed(node, choice)
    keeps_all = all(choice.get(factor, ())[: len(axes)] == axes for factor, axes in natural.choice.items())
    return natural._replace(choice=choice) if keeps_all else natural
