"""Carry the layouts of results and of `shard` backwards, so that a sum is reduced straight to where it is going."""

from functools import lru_cache

from meshloom._compiler.place.partition import Constraint, Partition
from meshloom._graph.factors import Factors, Kind
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.placement import Axes, Choice, allowed, merge, spread, without

Dims = tuple[Axes, ...]

# A weight, its slots and its averages.
_MOST_LEAVES = 8


def carry_constraints(graph: Graph, found: Partition) -> None:
    constraints, sizes = found.constraints, tuple(found.sizes.items())
    # What is broadcast later, as the statistics of a batch norm are, is needed whole even if it is stored too.
    repeated: set[Value] = set()

    def offer(value: Value, new: Constraint | None) -> None:
        if new is None or not value.shape or not (any(new.dims) or new.leaves):
            return
        known = constraints.setdefault(value, new)
        if any(new.dims) and not any(known.dims):
            constraints[value] = new
        elif known.dims == new.dims and known.leaves and new.leaves and known.leaves != new.leaves:
            constraints[value] = Constraint(new.dims, tuple(dict.fromkeys(known.leaves + new.leaves))[:_MOST_LEAVES])

    for node in reversed(graph.nodes):
        if not node.bodies:
            for value in repeated.intersection(node.outputs):
                constraints.pop(value, None)
            if node.traits.is_view:
                (result,) = node.outputs
                repeated.update(value for value in node.inputs if result in repeated or value.size < result.size)
            known = [constraints.get(value) for value in node.outputs]
            # Not into a product, whose operands are another kind of value than its result.
            if (any(known) or node.name == "sharding_constraint") and not node.traits.product:
                leaves = next((each.leaves for each in known if each), None)
                for position, dims in _through(found.factors[node], node.manual, sizes, *(x and x.dims for x in known)):
                    offer(node.inputs[position], Constraint(dims, leaves))
            continue
        for _, _, end, last in node.carried():
            offer(end, _inside(node, constraints.get(last)))
        for stack, piece in node.stacked():
            offer(piece, (outer := _inside(node, constraints.get(stack))) and outer._replace(dims=outer.dims[1:]))
        for result, options in node.chosen():
            for option in options:
                offer(option, constraints.get(result))
        for body in node.bodies:
            carry_constraints(body, found)
        for first, top, _, _ in node.carried():
            offer(first, constraints.get(top))
        for stack, piece in node.sliced():
            offer(stack, (inner := constraints.get(piece)) and inner._replace(dims=(node.along, *inner.dims)))


def _inside(node: Node, outer: Constraint | None) -> Constraint | None:
    return outer and outer._replace(dims=tuple(without(axes, set(node.stages)) for axes in outer.dims))


@lru_cache(maxsize=256)
def _through(
    factors: Factors, manual: frozenset[str], axes: tuple[tuple[str, int], ...], *results: Dims | None
) -> list[tuple[int, Dims]]:
    """For the operands, along parallel factors only, and not into a sum."""
    choice, sizes, every = Choice(), dict(axes), factors.all()
    for wanted, dims in zip(results, factors.results, strict=True):
        for own, dim in zip(wanted or (), dims, strict=False):
            choice |= spread(own, dim, sizes)
    # Inside a `shard_map` each device has a value of its own, which the same axes cannot split again.
    choice = {factor: without(own, manual) for factor, own in choice.items()}
    choice |= {factor: tuple(a for a in factor.fixed if a in sizes) for factor in every if factor.fixed is not None}
    choice = {factor: own for factor, own in choice.items() if factor.kind is Kind.PARALLEL}
    choice = allowed(choice, (*factors.operands, *factors.results), sizes)
    sums = any(factor.kind is Kind.REDUCED and factor.fixed is None for factor in every)
    return [
        (position, tuple(merge(choice, dim, sizes) for dim in dims))
        for position, dims in enumerate(factors.operands)
        if dims and (not sums or position == factors.addend)
    ]
