"""From the results backwards, find where each value is needed, and compute it there if that costs nothing.

An operation that leaves an axis unused takes it up if all its users want their part only.
"""

from collections import defaultdict

from meshloom._compiler.module import Module, Port
from meshloom._compiler.place.partition import NONE, Partition, Split
from meshloom._graph.factors import Factor
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.placement import Axes, Placement, common_prefix, is_contiguous, named, parts, spread
from meshloom._layout.formats import Format


def find_demands(module: Module) -> None:
    """Find where each value is needed. Masks, broadcasts and random draws are made there, and not moved."""
    found, results = module.found, list(zip(module.graph.outputs, module.wanted, strict=True))
    module.outputs = [port or _as_computed(value, found) for value, port in results]
    found.needed.clear()
    for value, port in zip(module.graph.outputs, module.outputs, strict=True):
        _need(found, value, module.axes.placement(port.format))
    _visit(module.graph, module)


def piece_of(found: Partition, stack: Value, scan: Node) -> Placement:
    """Where the body of a scan leaves each slice of a stack."""
    return found.as_made(stack).with_dim(0).without(scan.stages)


def stack_for(piece: Placement, scan: Node) -> Placement:
    return piece._replace(dims=(scan.along, *piece.dims))


def moves_with_stack(module: Module, piece: Value) -> bool:
    """Whether a weight is gathered for all layers before a scan, as opposed to one layer at a time inside it."""
    facts = module.found.of(piece)
    return not facts.is_active and not (module.is_layerwise and facts.stored and any(facts.placement.dims))


def entering(module: Module, piece: Value) -> list[Placement]:
    """The forms in which a scan takes a slice."""
    needed = list(module.found.needed[piece]) if moves_with_stack(module, piece) else []
    return needed or [module.found.placement(piece)]


def _as_computed(value: Value, found: Partition) -> Port:
    dims = zip(found.placement(value).dims, value.shape, strict=True)
    spec = tuple(named(x) if is_contiguous(x) and not size % parts(x, found.sizes) else () for x, size in dims)
    return Port(Format(value.shape, value.dtype, found.axes.mesh, spec))


def _need(found: Partition, value: Value, placement: Placement, user: Node | None = None) -> None:
    if placement.partial and placement.partial != found.travelling.get(value):
        # It is made a partial sum from wherever it is, at no cost.
        own = found.placement(value).carrying(found.travelling.get(value, NONE))
        placement = Placement(placement.dims) if found.of(value).is_free else own
    found.needed[value].setdefault(placement, []).append(user)


def _visit(graph: Graph, module: Module) -> None:
    found = module.found
    for node in reversed(graph.nodes):
        if not node.bodies:
            found.instances[node] = _instances(node, found)
            for split in found.instances[node]:
                for value, placement in zip(node.inputs, found.operands(node, split), strict=True):
                    _need(found, value, placement, node)
            continue
        for first, top, end, _ in node.carried():
            _need(found, first, found.as_made(top), node)
            _need(found, end, found.as_made(top))
        for stack, piece in node.stacked():
            _need(found, piece, piece_of(found, stack, node))
        for result, options in node.chosen():
            for option in options:
                _need(found, option, found.as_made(result))
        for value in node.deciders:
            _need(found, value, Placement(()))
        for body in node.bodies:
            _visit(body, module)
        for stack, piece in node.sliced():
            for placement in entering(module, piece):
                _need(found, stack, stack_for(placement, node), node)


def _instances(node: Node, found: Partition) -> list[Split]:
    natural = found.carrying.get(node) or found.splits[node]
    wanted = [(i, placement) for i, value in enumerate(node.outputs) for placement in found.needed.get(value, ())]
    if all(placement == natural.results[i] for i, placement in wanted):
        return [natural]
    if node not in found.views or not found.travelling.keys().isdisjoint(node.outputs) or natural.carried:
        return [_refined(node, natural, wanted, found)]
    return list(dict.fromkeys(found.split_giving(node, *each) or natural for each in wanted))


def _refined(node: Node, natural: Split, wanted: list[tuple[int, Placement]], found: Partition) -> Split:
    """The natural split, with the axes that every user has on a factor, where the node has no other use for them."""
    asked: dict[Factor, list[Axes]] = defaultdict(list)
    for position, placement in wanted:
        for axes, dim in zip(placement.dims, natural.factors.results[position], strict=True):
            dealt = spread(axes, dim, found.sizes)
            for factor in dim:
                asked[factor].append(dealt.get(factor, ()))
    choice = dict(natural.choice)
    used = node.manual.union(*natural.carried.values(), *map(named, choice.values()))
    for factor, options in asked.items():
        own, shared = choice.get(factor, ()), common_prefix(options)
        if node.traits.barrier:
            dims = next(dims for dims in natural.factors.results if (factor,) in dims)
            used = node.manual.union(*(named(choice.get(dim[0], ())) for dim in dims))
        while not used.isdisjoint(named(shared[len(own) :])):
            shared = common_prefix([shared[:-1]])
        if factor.fixed is None and len(shared) > len(own) and shared[: len(own)] == own:
            choice[factor], used = shared, used.union(named(shared))
    split = found.split(node, choice, natural.carried, natural.absorbed, checked=True)
    keeps_all = all(split.choice.get(factor, ())[: len(axes)] == axes for factor, axes in natural.choice.items())
    return split if keeps_all else natural
