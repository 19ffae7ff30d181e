"""Keep the hidden rows of sorted experts on the device that made them.

With its groups split, a `ragged_dot` gives each device the rows of its own groups. If those only go, element by
element, into other `ragged_dot`s of the same groups, no device ever reads another's, and they need not be summed.
"""

from collections import defaultdict

from meshloom._compiler.place.partials import Partials
from meshloom._compiler.place.partition import Findings, Interior
from meshloom._graph.factors import Factor, Factors
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.groups import Groups
from meshloom._graph.placement import Axes, named
from meshloom._graph.rules.pointwise import ELEMENTWISE


def find_interiors(graph: Graph, factors: dict[Node, Factors]) -> list[Interior]:
    nodes, rows, groups = list(graph.walk()), set[Value](), Groups[Value]()
    for node in nodes:
        inside = [value for value in node.inputs if value in rows]
        if node.name == "ragged_dot_general" and (group := _groups(factors[node])) and group.picks:
            rows.add(node.outputs[0])
        elif inside and node.name in ELEMENTWISE and all(value.shape == node.outputs[0].shape for value in inside):
            rows.update(node.outputs)
            for value in (*inside, *node.outputs):
                groups.join(value, inside[0])
    if not rows:
        return []
    interiors: dict[Value, Interior] = defaultdict(lambda: Interior(set(), set()))
    for node in nodes:
        for value in rows.intersection([*node.inputs, *node.outputs]):
            interiors[groups.of(value)].values.add(value)
            interiors[groups.of(value)].nodes.add(node)
    leaving = {*graph.outputs, *(value for node in nodes for body in node.bodies for value in body.outputs)}
    return [each for each in interiors.values() if leaving.isdisjoint(each.values) and _is_closed(each, factors)]


def keep_rows_in_place(found: Findings, partials: Partials) -> None:
    """Where all the products have their groups on the same axes, hand the rows on as if they were partial sums."""
    for interior in found.interiors:
        products = [node for node in interior.nodes if node.name == "ragged_dot_general"]
        splits: set[Axes] = {found.choices[node].get(_groups(found.factors[node]), ()) for node in products}  # type: ignore[arg-type]
        axes = frozenset(named(splits.pop()))
        if splits or not axes:
            continue
        for value in interior.values:
            partials.made[value] = partials.made.get(value, frozenset()) | axes
            partials.travelling[value] = axes
        for node in interior.nodes:
            positions = {i: axes for i, value in enumerate(node.inputs) if value in interior.values}
            if positions:
                (partials.absorbed if node in products else partials.carried).setdefault(node, {}).update(positions)


def _groups(factors: Factors) -> Factor | None:
    return next((factor for factor in factors.all() if factor.groups), None)


def _is_closed(interior: Interior, factors: dict[Node, Factors]) -> bool:
    """Whether every use keeps each row to itself, and ends in a product over the same groups of the same rows."""
    sizes, is_read = set(), False
    for node in interior.nodes:
        if node.name in ELEMENTWISE and interior.values.issuperset(node.outputs):
            continue
        if node.name != "ragged_dot_general" or _groups(factors[node]) is None:
            return False
        sizes.add(node.inputs[2])
        rows = factors[node].operands[0][node.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions[0]]
        for value, dims in zip(
            [*node.inputs, *node.outputs], [*factors[node].operands, *factors[node].results], strict=True
        ):
            if value in interior.values and dims[0] != rows:
                return False
        is_read |= not interior.values.isdisjoint(node.inputs)
    return is_read and len(sizes) == 1
