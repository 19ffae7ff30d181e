"""Keep the hidden rows of sorted experts on the device that made them.

With its groups split, a `ragged_dot` gives each device the rows of its own groups. If those only go, element by
element, into other `ragged_dot`s of the same groups, no device ever reads another's, and they need not be summed.
"""

from collections import defaultdict

from meshloom._compiler.module import Module
from meshloom._compiler.place.partials import carrying
from meshloom._compiler.place.partition import NONE
from meshloom._graph.factors import Factor, Factors
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.groups import Groups
from meshloom._graph.placement import named

Interior = tuple[set[Value], set[Node]]


def find_interiors(graph: Graph, factors: dict[Node, Factors]) -> list[Interior]:
    if not any(node.traits.grouped for node in factors):
        return []
    nodes, rows, groups = list(graph.walk()), set[Value](), Groups[Value]()
    for node in nodes:
        inside = [value for value in node.inputs if value in rows]
        if node.traits.grouped and (group := _groups(factors[node])) and group.picks:
            rows.add(node.outputs[0])
        elif inside and node.traits.elementwise and all(value.shape == node.outputs[0].shape for value in inside):
            rows.update(node.outputs)
            for value in (*inside, *node.outputs):
                groups.join(value, inside[0])
    interiors: dict[Value, Interior] = defaultdict(lambda: (set(), set()))
    for node in nodes:
        for value in rows.intersection([*node.inputs, *node.outputs]):
            interiors[groups.of(value)][0].add(value)
            interiors[groups.of(value)][1].add(node)
    leaving = {*graph.outputs, *(value for node in nodes for body in node.bodies for value in body.outputs)}
    return [each for each in interiors.values() if leaving.isdisjoint(each[0]) and _is_closed(*each, factors)]


def keep_rows_in_place(module: Module) -> None:
    """Hand on the hidden rows of sorted experts as if they were partial sums, if all have their groups alike."""
    found = module.found
    for values, nodes in found.interiors:
        products = [found.splits[node].choice for node in nodes if node.traits.grouped]
        splits = {next((own for factor, own in choice.items() if factor.groups), ()) for choice in products}
        axes = frozenset(named(splits.pop()))
        if splits or not axes:
            continue
        for value in values:
            found.partial[value], found.travelling[value] = found.partial.get(value, NONE) | axes, axes
        for node in nodes:
            split = found.carrying.get(node, found.splits[node])
            positions = {i: axes for i, value in enumerate(node.inputs) if value in values}
            if node.traits.grouped:
                found.carrying[node] = found.split(node, split.choice, {}, {**split.absorbed, **positions})
            else:
                found.carrying[node] = carrying(found, node, {**split.carried, **positions})


def _groups(factors: Factors) -> Factor | None:
    return next((factor for factor in factors.all() if factor.groups), None)


def _is_closed(values: set[Value], nodes: set[Node], factors: dict[Node, Factors]) -> bool:
    """Whether every use keeps each row to itself, and ends in a product over the same groups of the same rows."""
    sizes, is_read = set(), False
    for node in nodes:
        if node.traits.elementwise and values.issuperset(node.outputs):
            continue
        if not node.traits.grouped or _groups(factors[node]) is None:
            return False
        sizes.add(node.inputs[2])
        rows = factors[node].operands[0][node.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions[0]]
        for value, dims in zip(
            [*node.inputs, *node.outputs], [*factors[node].operands, *factors[node].results], strict=True
        ):
            if value in values and dims[0] != rows:
                return False
        is_read |= not values.isdisjoint(node.inputs)
    return is_read and len(sizes) == 1
