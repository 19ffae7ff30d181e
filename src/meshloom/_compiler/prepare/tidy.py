"""Rearrange a graph so that each weight reaches the batch under one name, and is gathered once."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from meshloom._compiler.place.partition import Findings
from meshloom._graph.graph import Graph, Node, Value, prune, substitute


def narrows(node: Node) -> bool:
    if node.name != "convert_element_type":
        return False
    return node.inputs[0].is_float and node.outputs[0].is_float and node.outputs[0].nbytes < node.inputs[0].nbytes


def hoist_reshapes(graph: Graph) -> None:
    """Cut a batch into microbatches before the loop that indexes them, so that it is moved only once."""
    nodes: list[Node] = []
    for node in graph.nodes:
        for body in node.bodies:
            hoist_reshapes(body)
            local = body.own_values()
            nodes += [inner for inner in body.nodes if inner.name == "reshape" and inner.inputs[0] not in local]
            body.nodes = [inner for inner in body.nodes if inner.name != "reshape" or inner.inputs[0] in local]
        nodes.append(node)
    graph.nodes = nodes


def tidy(graph: Graph, found: Findings) -> bool:
    """Returns whether anything may have changed."""
    batch = set(filter(found.is_active, found.placements))
    if not any(node.name in ("remat_barrier", "scan") or narrows(node) for node in graph.walk()):
        return False
    _skip_barriers(graph, batch)
    _hoist_casts(graph, batch, found.roles.layerwise)
    aliases: dict[Value, Value] = {}
    _find_repeats(graph, batch, {}, aliases)
    substitute(graph, aliases)
    prune(graph)
    return True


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


def _hoist_casts(graph: Graph, batch: Container[Value], layerwise: bool) -> None:
    """Cast a weight before the loop that uses it, so that the gather before the loop moves fewer bytes."""
    nodes: list[Node] = []
    for node in graph.nodes:
        for body in node.bodies:
            _hoist_casts(body, batch, layerwise)
            local = body.own_values()
            stacks = {} if layerwise else {piece: stack for stack, piece in node.sliced()}
            staying = []
            for inner in body.nodes:
                if not narrows(inner) or inner.inputs[0] in batch:
                    staying.append(inner)
                elif inner.inputs[0] not in local:
                    nodes.append(inner)
                elif inner.inputs[0] in stacks:
                    stack = stacks[inner.inputs[0]]
                    nodes.append(replace(inner, inputs=[stack], outputs=[Value(stack.shape, inner.outputs[0].dtype)]))
                    node.inputs = [*node.inputs, *nodes[-1].outputs]
                    body.inputs = [*body.inputs, *inner.outputs]
                else:
                    staying.append(inner)
            body.nodes = staying
        nodes.append(node)
    graph.nodes = nodes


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
