"""In a loop over microbatches that holds a scan over layers, keep one stack of gradients in place of two."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from meshloom._compiler.module import Module
from meshloom._compiler.schedule.ordering import Order
from meshloom._graph.graph import Node, Value, dependents, prune, users_of


def add_in_place(module: Module) -> None:
    """Add each layer's gradient to the microbatches' sum inside the scan that computes it."""
    graph = module.graph
    loops = [node for node in graph.walk() if node.name == "scan" and not node.has_effects]
    scans = [(loop, node) for loop in loops for node in loop.bodies[0].nodes if node.name == "scan" and node.trips]
    if sum(len(fold_sums(loop, scan)) for loop, scan in scans):
        prune(graph)


def fold_sums(loop: Node, scan: Node, counts: Value | None = None) -> list[Value]:
    """Returns the loop's carries that the scan now carries too. Where `counts` is false, they stay as they are."""
    (body,), folded = loop.bodies, []
    users = users_of(body)
    scalars = {x.outputs[0]: x.inputs[0] for x in body.nodes if x.traits.repeats and not x.inputs[0].shape}
    tops, later = {end: top for _, top, end, _ in loop.carried()}, dependents(body, scan.outputs)
    for stack, piece in scan.stacked():
        chain = _chain(stack, users)
        top = tops.get(chain[-1].outputs[0]) if chain else None
        if top is None or not users[top] or not set(chain).issuperset(users[top]):
            continue
        own = {stack, top, *(node.outputs[0] for node in chain)}
        others = {value: scalars.get(value, value) for node in chain for value in node.inputs if value not in own}
        if any(value.shape or value in later for value in others.values()):
            continue
        _move_inside(scan, chain, top, {stack: piece}, others, counts)
        order = Order([node for node in body.nodes if node not in chain])
        for node in body.nodes:
            for value in others.values() if node is scan else ():
                order.add_makers_of(value)
            if node not in chain:
                order.add(node)
        body.nodes = order.nodes
        folded.append(top)
    return folded


def _chain(value: Value, users: Mapping[Value, Sequence[Node | None]]) -> list[Node]:
    """The elementwise nodes by which a value, and nothing but it, reaches the end of its body. Or none."""
    chain: list[Node] = []
    while len(users[value]) == 1:
        (node,) = users[value]
        if node is None:
            return chain
        if not node.traits.elementwise or node.outputs[0].shape != value.shape:
            break
        chain.append(node)
        (value,) = node.outputs
    return []


def _move_inside(
    scan: Node,
    chain: list[Node],
    top: Value,
    names: dict[Value, Value],
    others: dict[Value, Value],
    counts: Value | None,
) -> None:
    # With the first dimension kept, XLA:CPU reads, adds and writes a slice in one pass, and not in two.
    (inner,), shape = scan.bodies, (1, *top.shape[1:])

    def add(name: str, run: Any, inputs: list[Value], result: Value) -> Value:
        inner.nodes.append(Node(name, inputs, [result], run))
        return result

    total, number = top.like(), Value((), np.dtype(np.int32))
    names = {stack: add("reshape", _as_row, [piece], Value(shape, piece.dtype)) for stack, piece in names.items()}
    names[top] = add("dynamic_slice", _take, [total, number], Value(shape, top.dtype))
    for value, scalar in others.items():
        spread = partial(_spread, shape)
        names[value] = add("broadcast_in_dim", spread, [scalar], Value(shape, value.dtype)) if value.shape else value
    for node in chain:
        (result,) = node.outputs
        names[result] = Value(shape, result.dtype)
        inner.nodes.append(node.on([names[value] for value in node.inputs], [names[result]]))
    if counts is not None:
        names[result] = add("select_n", _either, [counts, names[result], names[top]], names[top].like())
    scan.add_carry(top, total, add("dynamic_update_slice", _put, [total, names[result], number], top.like()), result)
    scan.inputs.append(Value((scan.trips,), number.dtype, np.arange(scan.trips, dtype=np.int32)))
    inner.inputs.append(number)


def _as_row(piece: Any) -> list[Any]:
    return [lax.expand_dims(piece, [0])]


def _take(stack: Any, number: Any) -> list[Any]:
    return [lax.dynamic_index_in_dim(stack, number)]


def _put(stack: Any, piece: Any, number: Any) -> list[Any]:
    return [lax.dynamic_update_index_in_dim(stack, piece, number, 0)]


def _either(flag: Any, new: Any, old: Any) -> list[Any]:
    return [lax.select(flag, new, old)]


def _spread(shape: tuple[int, ...], scalar: Any) -> list[Any]:
    return [lax.broadcast(scalar, shape)]
