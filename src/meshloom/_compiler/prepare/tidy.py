"""Rearrange a graph so that each weight reaches the batch under one name, and is gathered once."""

from collections.abc import Container
from typing import Any

from meshloom._compiler.module import Module
from meshloom._graph.graph import Graph, Node, Value, prune, substitute
from meshloom._graph.unchanged import find_unchanged


def return_unchanged(module: Module) -> None:
    """Find the leaves that the step leaves as they are, though it may add zero to them."""
    module.unchanged = find_unchanged(module.graph)


def narrows(node: Node) -> bool:
    if node.name != "convert_element_type":
        return False
    return node.inputs[0].is_float and node.outputs[0].is_float and node.outputs[0].nbytes < node.inputs[0].nbytes


def hoist_reshapes(module: Module) -> None:
    """Cut a batch into microbatches before the loop that indexes them, so that it is moved only once."""

    def hoisted(node: Node) -> list[Node]:
        nodes: list[Node] = []
        for body in node.bodies:
            local = body.own_values()
            nodes += [inner for inner in body.nodes if inner.name == "reshape" and inner.inputs[0] not in local]
            body.nodes = [inner for inner in body.nodes if inner.name != "reshape" or inner.inputs[0] in local]
        return [*nodes, node]

    module.graph.rewrite(hoisted)


def tidy(module: Module) -> None:
    """Cast each weight once, before the loop that uses it, so that it is gathered once and in fewer bytes."""
    graph = module.graph
    if not any(node.name in ("remat_barrier", "scan") or narrows(node) for node in graph.walk()):
        return
    batch, module.is_placed = {value for value, facts in module.found.facts.items() if facts.is_active}, False
    _skip_barriers(graph, batch)
    graph.rewrite(lambda node: _hoist_casts(node, batch, module.is_layerwise))
    aliases: dict[Value, Value] = {}
    _find_repeats(graph, batch, {}, aliases)
    substitute(graph, aliases)
    prune(graph)


def _skip_barriers(graph: Graph, batch: Container[Value]) -> None:
    """The activations behind a barrier are enough to keep a recomputation apart from the forward pass."""
    aliases: dict[Value, Value] = {}
    for node in graph.walk():
        if node.name == "remat_barrier" and any(value in batch for value in node.inputs):
            pairs = list(zip(node.outputs, node.inputs, strict=True))
            aliases.update((new, old) for new, old in pairs if old.is_float and new not in batch)
            node.outputs = [new for new, _ in pairs if new not in aliases]
            node.inputs = [old for new, old in pairs if new not in aliases]
    substitute(graph, aliases)


def _hoist_casts(node: Node, batch: Container[Value], layerwise: bool) -> list[Node]:
    nodes: list[Node] = []
    for body in node.bodies:
        local, staying = body.own_values(), []
        stacks = {} if layerwise else {piece: stack for stack, piece in node.sliced()}
        for inner in body.nodes:
            is_weight = narrows(inner) and inner.inputs[0] not in batch
            if is_weight and inner.inputs[0] not in local:
                nodes.append(inner)
            elif is_weight and (stack := stacks.get(inner.inputs[0])):
                nodes.append(inner.on([stack], [Value(stack.shape, inner.outputs[0].dtype)]))
                node.inputs, body.inputs = [*node.inputs, *nodes[-1].outputs], [*body.inputs, *inner.outputs]
            else:
                staying.append(inner)
        body.nodes = staying
    return [*nodes, node]


def _find_repeats(
    graph: Graph, batch: Container[Value], seen: dict[tuple[Value, Any], Value], aliases: dict[Value, Value]
) -> None:
    """Find casts made twice, and stacks that a scan only hands through."""
    for node in graph.nodes:
        if narrows(node) and node.inputs[0] not in batch:
            source, result = aliases.get(node.inputs[0], node.inputs[0]), node.outputs[0]
            earlier = seen.setdefault((source, result.dtype), result)
            if earlier is not result:
                aliases[result] = earlier
        for body in node.bodies:
            _find_repeats(body, batch, dict(seen), aliases)
        stacks = {piece: stack for stack, piece in node.sliced()}
        aliases.update((stack, stacks[piece]) for stack, piece in node.stacked() if piece in stacks)
