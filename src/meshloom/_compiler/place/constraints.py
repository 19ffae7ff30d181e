"""Carry the layouts of results and constraints backwards, so that a sum is reduced straight to where it is going."""

from meshloom._compiler.place.partition import Wish
from meshloom._graph.factors import Factors, Kind
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.placement import Choice, Sizes, allowed, merge, spread, without
from meshloom._graph.rules.pointwise import ELEMENTWISE
from meshloom._graph.rules.products import PRODUCTS

VIEWS = (ELEMENTWISE - {"device_put", "threefry2x32"}) | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
"""Operations whose result is its operands, element by element."""


def carry_wishes(graph: Graph, factors: dict[Node, Factors], sizes: Sizes, wishes: dict[Value, Wish]) -> None:
    # What is broadcast later, as the statistics of a batch norm are, is needed whole even if it is stored too.
    repeated: set[Value] = set()

    def offer(value: Value, wish: Wish | None) -> None:
        if wish is None or not value.shape or not (any(wish.dims) or wish.leaf):
            return
        known = wishes.setdefault(value, wish)
        # A gradient flows into a weight and its slots, and is best known by the weight's shorter path.
        is_shorter = known.dims == wish.dims and known.leaf and wish.leaf and len(wish.leaf) < len(known.leaf)
        if is_shorter or (any(wish.dims) and not any(known.dims)):
            wishes[value] = wish

    for node in reversed(graph.nodes):
        if not node.bodies:
            for value in repeated.intersection(node.outputs):
                wishes.pop(value, None)
            if node.name in VIEWS:
                (result,) = node.outputs
                repeated.update(value for value in node.inputs if result in repeated or value.size < result.size)
            for value, wish in _through(node, factors[node], sizes, wishes):
                offer(value, wish)
            continue
        for _, _, end, last in node.carried():
            offer(end, _inside(node, wishes.get(last)))
        for stack, piece in node.stacked():
            offer(piece, (known := _inside(node, wishes.get(stack))) and known._replace(dims=known.dims[1:]))
        for result, options in node.chosen():
            for option in options:
                offer(option, wishes.get(result))
        for body in node.bodies:
            carry_wishes(body, factors, sizes, wishes)
        for first, top, _, _ in node.carried():
            offer(first, wishes.get(top))
        for stack, piece in node.sliced():
            offer(stack, (known := wishes.get(piece)) and known._replace(dims=(node.stages, *known.dims)))


def _inside(node: Node, wish: Wish | None) -> Wish | None:
    return wish and wish._replace(dims=tuple(without(axes, set(node.stages)) for axes in wish.dims))


def _through(node: Node, factors: Factors, sizes: Sizes, wishes: dict[Value, Wish]) -> list[tuple[Value, Wish]]:
    """Along parallel factors only, and not into a sum, whose operands are another kind of value than its result."""
    known = [
        (wishes[value], dims) for value, dims in zip(node.outputs, factors.results, strict=True) if value in wishes
    ]
    if (not known and node.name != "sharding_constraint") or node.name in PRODUCTS:
        return []
    choice: Choice = {}
    for wish, dims in known:
        for axes, dim in zip(wish.dims, dims, strict=True):
            choice |= spread(axes, dim, sizes)
    # Inside a `shard_map` each device has a value of its own, which the same axes cannot split again.
    choice = {factor: without(axes, node.manual) for factor, axes in choice.items()}
    every = factors.all()
    choice |= {factor: tuple(a for a in factor.fixed if a in sizes) for factor in every if factor.fixed is not None}
    choice = {factor: axes for factor, axes in choice.items() if factor.kind is Kind.PARALLEL}
    choice = allowed(choice, (*factors.operands, *factors.results), sizes)
    sums = any(factor.kind is Kind.REDUCED and factor.fixed is None for factor in every)
    leaf = known[0][0].leaf if known else None
    return [
        (value, Wish(tuple(merge(choice, dim, sizes) for dim in dims), leaf))
        for position, (value, dims) in enumerate(zip(node.inputs, factors.operands, strict=True))
        if dims and (not sums or position == factors.addend)
    ]
