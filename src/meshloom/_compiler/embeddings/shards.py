"""Embedding tables of which a batch touches few rows: send the rows, and leave the table in shards."""

from collections import defaultdict
from collections.abc import Mapping

from meshloom._compiler.embeddings.flow import LARGE_TABLE
from meshloom._compiler.module import Module
from meshloom._compiler.place.demands import find_demands
from meshloom._compiler.place.partials import carry_sums
from meshloom._compiler.place.partition import Partition, Split
from meshloom._compiler.place.reshard import Reshard
from meshloom._graph.graph import Node, Value
from meshloom._graph.groups import Groups
from meshloom._graph.placement import Placement, named, spread, without


def look_up_in_shards(module: Module) -> None:
    """Leave a table in its shards if it is needed whole only for look-ups that send less than its gather."""
    found, runs, changed = module.found, dict(module.graph.runs()), False
    for table in {node.inputs[0] for node in runs if node.name == "gather" and not found.is_active(node.inputs[0])}:
        own = found.placement(table)
        gathering = [u for where, users in found.needed[table].items() if {*own.axes} - {*where.axes} for u in users]
        lookups = [user for user in gathering if user and user.name == "gather" and user.inputs[0] is table]
        if lookups and lookups == gathering:
            gather = _bytes(table, own, found.splits[lookups[0]].operands[0], found)
            changed |= _go_to(table, {node: runs[node] for node in lookups}, gather, module)
    if changed:
        find_demands(module)


def add_rows_in_shards(module: Module) -> None:
    """Add a table's gradient to its shards if that sends less than its sum, and it joins no dense gradient."""
    found, groups = module.found, Groups[Value]()
    if not any(node.name == "scatter-add" and node.outputs[0].size >= LARGE_TABLE for node in found.splits):
        return
    runs = dict(module.graph.runs())
    for node in (node for node in runs if node.bodies or not found.partial.keys().isdisjoint(node.outputs)):
        for one, other in node.links():
            if other in found.partial and (one in found.travelling or (node.bodies and one in found.partial)):
                groups.join(one, other)
    sums: dict[Value, list[Node]] = defaultdict(list)
    for node, split in found.splits.items():
        if not found.axes.spread.isdisjoint(split.reduced):
            sums[groups.of(node.outputs[0])].append(node)
    changed = False
    for nodes in sums.values():
        table = nodes[0].outputs[0]
        if all(node.name == "scatter-add" and node.outputs[0] in found.constraints for node in nodes):
            reduction = _bytes(table, found.splits[nodes[0]].results[0], found.placement(table), found)
            changed |= _go_to(table, {node: runs[node] for node in nodes}, reduction, module)
    if changed:
        carry_sums(module)


def _go_to(table: Value, runs: Mapping[Node, int], saved: float, module: Module) -> bool:
    """Have these nodes run on the table's shards, if their ids and rows then send less than is `saved`."""
    found = module.found
    touched = sum(count * (x.inputs[2] if x.traits.writes else x.outputs[0]).size for x, count in runs.items())
    splits = {node: _at_the_table(node, found) for node in runs}
    more = sum(runs[x] * (_sent(x, split, found) - _sent(x, found.splits[x], found)) for x, split in splits.items())
    if table.size < LARGE_TABLE or more >= saved or (module.backend.looks_up_by_row and touched > table.size):
        return False
    found.splits.update(splits)
    return True


def _sent(node: Node, split: Split, found: Partition) -> float:
    """The bytes of ids and rows that a device sends."""
    moves = [(x, found.placement(x), where) for x, where in zip(node.inputs, split.operands, strict=True)][1:]
    moves += [] if node.traits.writes else [(node.outputs[0], split.results[0], found.placement(node.outputs[0]))]
    return sum(_bytes(value, old, new, found) for value, old, new in moves if not found.is_free(value))


def _bytes(value: Value, old: Placement, new: Placement, found: Partition) -> float:
    """Narrow numbers are summed in 32 bits."""
    return Reshard(value.shape, old, new).sent(found.sizes) * max(value.dtype.itemsize, 4 * bool(old.partial))


def _at_the_table(node: Node, found: Partition) -> Split:
    """The split that the table has, and the node's own on the other axes."""
    table = found.placement(node.outputs[0] if node.traits.writes else node.inputs[0])
    choice = {factor: without(axes, set(table.axes)) for factor, axes in found.splits[node].choice.items()}
    for axes, dim in zip(table.dims, found.factors[node].operands[0], strict=True):
        choice |= spread(named(axes), dim, found.sizes)
    return found.split(node, choice, checked=True)
