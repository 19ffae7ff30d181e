"""Keep a look-up from costing a pass over the table."""

import math

from jax import lax

from meshloom._compiler.embeddings.flow import LARGE_TABLE, Wiring, are_few
from meshloom._compiler.module import Module
from meshloom._graph.graph import Graph, Node, Value, substitute
from meshloom._graph.ranges import is_real


def look_up_first(module: Module) -> None:
    """Look rows up first, and cast or scale them afterwards."""
    while _move_one_step(module.graph):
        pass


def _move_one_step(graph: Graph) -> bool:
    """Returns whether anything changed."""
    lookups = (node for node in graph.walk() if node.name == "gather" and node.inputs[0].size >= LARGE_TABLE)
    if not (tables := dict.fromkeys(node.inputs[0] for node in lookups if node.inputs[0] not in graph.inputs)):
        return False
    wiring, results = Wiring(graph), set(graph.outputs)
    changes: dict[Node, list[Node]] = {}
    aliases: dict[Value, Value] = {}
    for table in tables:
        maker, users = wiring.makers.get(table), wiring.users[table]
        if maker is None or table in results or not all(_reads_rows(user, table) for user in users):
            continue
        read = sum(wiring.ids_of(user) * math.prod(user.params["slice_sizes"]) for user in users)
        if not are_few(read, table.size):
            continue
        if maker.name == "remat_barrier" and len(maker.inputs) > 1:
            # The ids behind the barrier are enough to keep a recomputation apart.
            position = maker.outputs.index(table)
            aliases[maker.outputs.pop(position)] = maker.inputs.pop(position)
        elif all(_commutes(maker, user) for user in users):
            changes |= {maker: []} | {user: _swapped(maker, user) for user in users}
    graph.rewrite(changes.get)
    substitute(graph, aliases)
    return bool(changes or aliases)


def _reads_rows(node: Node, table: Value) -> bool:
    return node.name == "gather" and node.inputs[1] is not table


def _commutes(node: Node, lookup: Node) -> bool:
    """An id that is out of range may give a fill value, which has to come through unchanged."""
    if node.name not in ("convert_element_type", "mul") or sum(bool(value.shape) for value in node.inputs) != 1:
        return False
    if not all(is_real(value.dtype) for value in (*node.inputs, *node.outputs)):
        return False
    fill = float(lookup.params["fill_value"]) if lookup.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP else None
    return fill is None or math.isnan(fill) or (fill == 0 and node.name != "mul")


def _swapped(node: Node, lookup: Node) -> list[Node]:
    source = next(value for value in node.inputs if value.shape)
    rows = Value(lookup.outputs[0].shape, source.dtype)
    return [
        lookup.on([source, lookup.inputs[1]], [rows]),
        node.on([rows if value is source else value for value in node.inputs], lookup.outputs),
    ]
