"""Embedding tables of which a batch touches few rows: send the rows, and leave the table in shards."""

from collections import defaultdict

from meshloom._compiler.demands import Demands
from meshloom._compiler.findings import Findings, reduced_axes
from meshloom._compiler.partials import Partials
from meshloom._compiler.placement import Choice, Placement, named, spread, without
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.groups import Groups

# A smaller table shares its collectives with other weights.
_LARGE_TABLE = 2**16
_SPARSENESS = 8


def look_up_in_shards(graph: Graph, demands: Demands) -> bool:
    """Spare the gather of each table that is needed whole only for sparse look-ups. Returns whether there is one."""
    found, runs, changed = demands.found, dict(graph.runs()), False
    for table in {node.inputs[0] for node in runs if node.name == "gather" and not found.is_active(node.inputs[0])}:
        own = found.placement(table)
        gathering = [
            u for where, users in demands.needed[table].items() if set(own.axes) - set(where.axes) for u in users
        ]
        lookups = [user for user in gathering if user and user.name == "gather" and user.inputs[0] is table]
        if lookups and lookups == gathering and _is_sparse(table, sum(x.outputs[0].size * runs[x] for x in lookups)):
            changed = True
            for lookup in lookups:
                found.choices[lookup] = _at_the_table(lookup, own, found)
    return changed


def add_rows_in_shards(graph: Graph, found: Findings, partials: Partials) -> bool:
    """Likewise for a table's gradient, unless it joins a dense one, as that of a tied output layer."""
    runs, groups = dict(graph.runs()), Groups[Value]()
    if not any(node.name == "scatter-add" and node.outputs[0].size >= _LARGE_TABLE for node in runs):
        return False
    for node in runs:
        links = [(value, output) for value in node.inputs for output in node.outputs if not node.bodies]
        links += [(one, top) for first, top, end, last in node.carried() for one in (first, end, last)]
        links += [(piece, stack) for stack, piece in node.stacked()]
        links += [(option, result) for result, options in node.chosen() for option in options]
        for one, other in links:
            if other in partials.made and (one in partials.travelling or (node.bodies and one in partials.made)):
                groups.join(one, other)
    sums: dict[Value, list[Node]] = defaultdict(list)
    for node, choice in found.choices.items():
        if not found.roles.spread.isdisjoint(reduced_axes(choice)):
            sums[groups.of(node.outputs[0])].append(node)
    changed = False
    for nodes in sums.values():
        table = nodes[0].outputs[0]
        if all(node.name == "scatter-add" and node.outputs[0] in found.wishes for node in nodes) and _is_sparse(
            table, sum(node.inputs[2].size * runs[node] for node in nodes)
        ):
            changed = True
            for node in nodes:
                found.choices[node] = _at_the_table(node, found.placement(node.outputs[0]), found)
    return changed


def _is_sparse(table: Value, touched: int) -> bool:
    return table.size >= max(_LARGE_TABLE, _SPARSENESS * touched)


def _at_the_table(node: Node, table: Placement, found: Findings) -> Choice:
    """The split that the table has, and the node's own on the other axes."""
    choice = {factor: without(axes, set(table.axes)) for factor, axes in found.choices[node].items()}
    for axes, dim in zip(table.dims, found.factors[node].operands[0], strict=True):
        choice |= spread(named(axes), dim, found.sizes)
    return found.allowed(node, choice)
