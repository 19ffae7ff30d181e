"""Order the factors of matrix products so that less is copied."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from jax import lax

from meshloom._compiler.findings import Findings, reduced_axes
from meshloom._compiler.placement import parts
from meshloom._graph.binding import with_params
from meshloom._graph.graph import Graph, Node, Value


def swap_products(graph: Graph) -> None:
    """JAX writes a dense layer's gradient as a product, transposed. Swapping the factors saves that copy."""
    uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.reads())])
    products = {node.outputs[0]: node for node in graph.nodes if _can_swap(node)}
    for position, node in enumerate(graph.nodes):
        for body in node.bodies:
            swap_products(body)
        if node.name != "transpose" or node.inputs[0] not in products or uses[node.inputs[0]] > 1:
            continue
        product = products[node.inputs[0]]
        if tuple(node.params["permutation"]) == _other_order(product, 0):
            graph.nodes[position] = _swapped(product, node.outputs[0])


def transpose_less(graph: Graph, found: Findings) -> bool:
    """XLA's CPU backend copies the left factor of a sum over the batch, transposed.

    With many rows, it is cheaper to have it copy a narrower right factor, and to transpose the result. Returns
    whether any product changed.
    """
    nodes, changed = [], False
    for node in graph.nodes:
        for body in node.bodies:
            changed |= transpose_less(body, found)
        summed = reduced_axes(found.choices[node]) & found.roles.spread if _can_swap(node) else ()
        count = parts(tuple(summed), found.sizes)
        if not summed or node.inputs[0].size // count <= node.inputs[1].size // count + node.outputs[0].size:
            nodes.append(node)
            continue
        (result,), order, changed = node.outputs, _other_order(node, 1), True
        turned = Value(tuple(result.shape[dim] for dim in _other_order(node, 0)), result.dtype)
        back = replace(
            node, name="transpose", inputs=[turned], params={"permutation": order}, run=partial(_turn, order)
        )
        nodes += [_swapped(node, turned), back]
    graph.nodes = nodes
    return changed


def _turn(order: tuple[int, ...], array: Any) -> list[Any]:
    return [lax.transpose(array, order)]


def _can_swap(node: Node) -> bool:
    return node.name == "dot_general" and not isinstance(node.params["precision"], lax.DotAlgorithm)


def _swapped(product: Node, result: Value) -> Node:
    (contracted, shared), precision = product.params["dimension_numbers"], product.params["precision"]
    precision = precision[::-1] if isinstance(precision, tuple) else precision
    node = with_params(product, dimension_numbers=(contracted[::-1], shared[::-1]), precision=precision)
    return replace(node, inputs=product.inputs[::-1], outputs=[result])


def _other_order(product: Node, first: int) -> tuple[int, ...]:
    """The transposition from the result with factor `first` on the left to that with it on the right."""
    contracted, shared = product.params["dimension_numbers"]
    middle = len(product.inputs[first].shape) - len(contracted[first])
    return (*range(len(shared[0])), *range(middle, len(product.outputs[0].shape)), *range(len(shared[0]), middle))
