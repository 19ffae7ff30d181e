"""Order the factors of matrix products so that less is copied."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from jax import lax

from meshloom._graph.graph import Graph, Node


def swap_products(graph: Graph) -> None:
    """JAX writes a dense layer's gradient as a product, transposed. Swapping the factors saves that copy."""
    uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.reads())])
    products = {node.outputs[0]: node for node in graph.nodes if _can_swap(node)}
    for node in graph.nodes:
        for body in node.bodies:
            swap_products(body)
        if node.name != "transpose" or node.inputs[0] not in products or uses[node.inputs[0]] > 1:
            continue
        product = products[node.inputs[0]]
        if tuple(node.params["permutation"]) == _other_order(product, 0):
            assert product.run is not None
            changes = _swapped_params(product)
            node.name, node.inputs = product.name, product.inputs[::-1]
            node.params, node.run = product.params | changes, partial(product.run, **changes)


def transpose_less(sums: Iterable[Node], replicas: int) -> None:
    """XLA's CPU backend copies the left factor of a sum over the batch, transposed.

    With many rows, it is cheaper to have it copy a narrower right factor, and to transpose the result.
    """
    for node in filter(_can_swap, sums):
        left, right = (value.size // replicas for value in node.inputs)
        if left > right + node.outputs[0].size:
            assert node.run is not None
            node.run = partial(_backwards, partial(node.run, **_swapped_params(node)), _other_order(node, 1))


def _backwards(swapped: Callable[..., Sequence[Any]], order: tuple[int, ...], left: Any, right: Any) -> list[Any]:
    return [lax.transpose(swapped(right, left)[0], order)]


def _can_swap(node: Node) -> bool:
    return node.name == "dot_general" and not isinstance(node.params["precision"], lax.DotAlgorithm)


def _swapped_params(product: Node) -> dict[str, Any]:
    (contracted, shared), precision = product.params["dimension_numbers"], product.params["precision"]
    return {
        "dimension_numbers": (contracted[::-1], shared[::-1]),
        "precision": precision[::-1] if isinstance(precision, tuple) else precision,
    }


def _other_order(product: Node, first: int) -> tuple[int, ...]:
    """The transposition from the result with factor `first` on the left to that with it on the right."""
    contracted, shared = product.params["dimension_numbers"]
    middle = len(product.inputs[first].shape) - len(contracted[first])
    return (*range(len(shared[0])), *range(middle, len(product.outputs[0].shape)), *range(len(shared[0]), middle))
