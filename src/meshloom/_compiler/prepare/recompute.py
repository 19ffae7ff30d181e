"""Have the backward pass of a scan compute again what the forward pass would keep for it."""

from meshloom._graph.graph import Graph, Node, Value, copied, dependents, outer_reads, substitute
from meshloom._graph.jaxprs import RUN_ONCE
from meshloom._graph.kernels import KERNEL
from meshloom._graph.rules.products import PRODUCTS

LEVELS = (None, "cheap", "most", "all")
"""Each keeps a layer's input. "cheap" also keeps the results of products, kernels and inner loops, and "most" the
activations that kernels take and give, such as the queries, keys, values and result of attention."""


def recompute(graph: Graph, level: str) -> bool:
    """Returns whether any scan had something to compute again. The graph needs pruning afterwards."""
    forward: dict[Value, Node] = {}
    changed: set[Node] = set()
    for node in graph.nodes:
        sources = dict.fromkeys(forward[stack] for stack, _ in node.sliced() if stack in forward)
        for source in sources:
            if source.params["reverse"] != node.params["reverse"] and _move_work(source, node, level):
                changed.update((source, node))
        forward.update((stack, node) for stack, _ in node.stacked())
    inner = [recompute(body, level) for node in graph.nodes if node not in changed for body in node.bodies]
    return bool(changed) or any(inner)


def _move_work(forward: Node, backward: Node, level: str) -> bool:
    (ahead,), (back,) = forward.bodies, backward.bodies
    pieces = dict(forward.stacked())
    wanted = {piece: pieces[stack] for stack, piece in backward.sliced() if stack in pieces}
    needed, repeated, kept = dict.fromkeys(wanted.values()), [], _kept(forward, level)
    for node in reversed(ahead.nodes):
        if not needed.keys().isdisjoint(node.outputs) and kept.isdisjoint(node.outputs) and _may_repeat(node):
            repeated.append(node)
            needed.update(dict.fromkeys(outer_reads(node)))
    if not repeated:
        return False

    local = ahead.own_values()
    local.difference_update(value for node in repeated for value in node.outputs)
    stacks, names = {piece: stack for stack, piece in forward.sliced()}, {}
    for value in filter(local.__contains__, needed):
        if value not in stacks:
            stacks[value] = Value((forward.trips, *value.shape), value.dtype)
            ahead.outputs.append(value)
            forward.outputs.append(stacks[value])
        names[value] = value.like()
        back.inputs.append(names[value])
        backward.inputs.append(stacks[value])
    again = copied(repeated[::-1], names)
    substitute(back, {piece: names.get(value, value) for piece, value in wanted.items()})
    back.nodes = again + back.nodes
    return True


def _kept(scan: Node, level: str) -> set[Value]:
    (body,) = scan.bodies
    if level == "cheap":
        return {v for node in body.nodes if node.bodies or node.name in (*PRODUCTS, KERNEL) for v in node.outputs}
    if level == "most":
        ends = {value for node in body.nodes if node.name == KERNEL for value in (*node.inputs, *node.outputs)}
        return ends & dependents(body, body.inputs[: scan.carries])
    return set()


def _may_repeat(node: Node) -> bool:
    return not any(each.has_effects or each.name in RUN_ONCE for each in Graph([], [node], []).walk())
