"""Embedding tables of which a batch touches few rows: send the rows, and leave the table in shards."""

from collections import defaultdict
from collections.abc import Mapping

from meshloom._compiler.embeddings.flow import LARGE_TABLE, adds_to_large_table
from meshloom._compiler.place.demands import Demands
from meshloom._compiler.place.partials import Partials
from meshloom._compiler.place.partition import Findings, Instance, reduced_axes
from meshloom._compiler.place.reshard import Reshard
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.groups import Groups
from meshloom._graph.placement import Choice, Placement, named, spread, without


def look_up_in_shards(graph: Graph, demands: Demands, platform: str) -> bool:
    """Spare the gather of each table that is needed whole only for look-ups that send less. Returns whether any is."""
    found, runs, changed = demands.found, dict(graph.runs()), False
    for table in {node.inputs[0] for node in runs if node.name == "gather" and not found.is_active(node.inputs[0])}:
        own = found.placement(table)
        gathering = [
            u for where, users in demands.needed[table].items() if set(own.axes) - set(where.axes) for u in users
        ]
        lookups = [user for user in gathering if user and user.name == "gather" and user.inputs[0] is table]
        if lookups and lookups == gathering:
            whole = found.operand(lookups[0], Instance(found.choices[lookups[0]]), 0)
            changed |= _go_to(table, {x: runs[x] for x in lookups}, _bytes(table, own, whole, found), found, platform)
    return changed


def add_rows_in_shards(graph: Graph, found: Findings, partials: Partials, platform: str) -> bool:
    """Likewise for a table's gradient, unless it joins a dense one, as that of a tied output layer."""
    runs, groups = dict(graph.runs()), Groups[Value]()
    if not adds_to_large_table(graph):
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
        if all(node.name == "scatter-add" and node.outputs[0] in found.wishes for node in nodes):
            partial = found.result(nodes[0], Instance(found.choices[nodes[0]]))
            reduction = _bytes(table, partial, found.placement(table), found)
            changed |= _go_to(table, {node: runs[node] for node in nodes}, reduction, found, platform)
    return changed


def _go_to(table: Value, runs: Mapping[Node, int], saved: float, found: Findings, platform: str) -> bool:
    """Have these nodes run on the table's shards, if their ids and rows then send less than is `saved`."""
    touched = sum(count * (x.outputs[0] if x.name == "gather" else x.inputs[2]).size for x, count in runs.items())
    if platform == "tpu" and touched > table.size:
        # Each chip would go through the ids of the whole batch, a row at a time, and pad its few columns to 128.
        return False
    choices = {node: _at_the_table(node, found) for node in runs}
    more = sum(runs[x] * (_sent(x, choice, found) - _sent(x, found.choices[x], found)) for x, choice in choices.items())
    if table.size < LARGE_TABLE or more >= saved:
        return False
    found.choices.update(choices)
    return True


def _sent(node: Node, choice: Choice, found: Findings) -> float:
    """The bytes of ids and rows that a device sends."""
    instance, (result,) = Instance(choice), node.outputs
    moves = [(v, found.placement(v), found.operand(node, instance, i)) for i, v in enumerate(node.inputs) if i]
    moves += [(result, found.result(node, instance), found.placement(result))] * (node.name == "gather")
    return sum(_bytes(value, old, new, found) for value, old, new in moves if not found.is_free(value))


def _bytes(value: Value, old: Placement, new: Placement, found: Findings) -> float:
    """Narrow numbers are summed in 32 bits."""
    return Reshard(value.shape, old, new).sent(found.sizes) * max(value.dtype.itemsize, 4 * bool(old.partial))


def _at_the_table(node: Node, found: Findings) -> Choice:
    """The split that the table has, and the node's own on the other axes."""
    table = found.placement(node.inputs[0] if node.name == "gather" else node.outputs[0])
    choice = {factor: without(axes, set(table.axes)) for factor, axes in found.choices[node].items()}
    for axes, dim in zip(table.dims, found.factors[node].operands[0], strict=True):
        choice |= spread(named(axes), dim, found.sizes)
    return found.allowed(node, choice)
