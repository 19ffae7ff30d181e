"""Arrange the factors of matrix products so that less is copied."""

from collections import Counter

from jax import lax

from meshloom._compiler.module import Module
from meshloom._graph.binding import with_params
from meshloom._graph.graph import Node, Value


def swap_products(module: Module) -> None:
    """Swap the factors of a product that is only transposed, as a dense layer's gradient is."""
    for graph in module.graph.graphs():
        uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.reads())])
        products = {node.outputs[0]: node for node in graph.nodes if _can_swap(node) and uses[node.outputs[0]] == 1}
        changes: dict[Node, list[Node]] = {}
        for node in (node for node in graph.nodes if node.name == "transpose" and node.inputs[0] in products):
            if tuple(node.params["permutation"]) == _swapped_order(product := products[node.inputs[0]]):
                changes |= {product: [], node: [_swapped(product, node.outputs[0])]}
        graph.nodes = [new for node in graph.nodes for new in changes.get(node, (node,))]


def _can_swap(node: Node) -> bool:
    return node.name == "dot_general" and not isinstance(node.params["precision"], lax.DotAlgorithm)


def _swapped(product: Node, result: Value) -> Node:
    (contracted, shared), precision = product.params["dimension_numbers"], product.params["precision"]
    precision = precision[::-1] if isinstance(precision, tuple) else precision
    node = with_params(product, dimension_numbers=(contracted[::-1], shared[::-1]), precision=precision)
    return node.on(product.inputs[::-1], [result])


def _swapped_order(product: Node) -> tuple[int, ...]:
    """The transposition from a product's result to that with its factors swapped."""
    contracted, shared = product.params["dimension_numbers"]
    middle = len(product.inputs[0].shape) - len(contracted[0])
    return (*range(len(shared[0])), *range(middle, len(product.outputs[0].shape)), *range(len(shared[0]), middle))
