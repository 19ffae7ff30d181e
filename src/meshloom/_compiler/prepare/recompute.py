"""Have the backward pass of a scan compute again what the forward pass would keep for it."""

from meshloom._compiler.module import Module
from meshloom._graph.graph import Graph, Node, Value, copied, dependents, outer_reads, prune, substitute


def recompute(module: Module) -> None:
    """If a plan asks, have the backward pass of a scan compute its layers again."""
    if not _recompute(module.graph, str(module.options.recompute)):
        module.notes.append("No scan keeps anything for its backward pass that could be computed again.")
    prune(module.graph)


def _recompute(graph: Graph, level: str) -> bool:
    forward: dict[Value, Node] = {}
    changed: set[Node] = set()
    for node in graph.nodes:
        sources = dict.fromkeys(forward[stack] for stack, _ in node.sliced() if stack in forward)
        for source in sources:
            if source.params["reverse"] != node.params["reverse"] and _move_work(source, node, level):
                changed.update((source, node))
        forward.update((stack, node) for stack, _ in node.stacked())
    inner = [_recompute(body, level) for node in graph.nodes if node not in changed for body in node.bodies]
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
    """Beside a layer's input: the results of products and loops, or the activations that kernels take and give."""
    (body,) = scan.bodies
    if level == "cheap":
        return {v for node in body.nodes if node.bodies or node.traits.multiplies for v in node.outputs}
    if level == "most":
        ends = {value for node in body.nodes if node.traits.kernel for value in (*node.inputs, *node.outputs)}
        return ends & dependents(body, body.inputs[: scan.carries])
    return set()


def _may_repeat(node: Node) -> bool:
    return not any(each.has_effects or each.traits.once for each in node.walk())
