"""Arrange the factors of matrix products so that less is copied."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._graph.binding import Bound, with_params
from meshloom._graph.graph import Graph, Node, Shape, Value

# Of a factor such as an adapter's. The result is then small enough to transpose.
_THIN = 64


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
        if tuple(node.params["permutation"]) == _swapped_order(product):
            graph.nodes[position] = _swapped(product, node.outputs[0])


def multiply_as_matrices(graph: Graph) -> None:
    """XLA's CPU backend reads a matrix either way round, but copies a factor of more dimensions to transpose it.

    It also has a kernel for bfloat16 only where the result is float32 and the left factor is not transposed.
    """
    for node in graph.walk():
        if node.name == "dot_general" and isinstance(node.run, Bound) and node.params.get("out_sharding") is None:
            node.run = _OfMatrices(node.run.primitive, node.run.params, node.run.equation)


class _OfMatrices(Bound):
    def __call__(self, *factors: Any, **changes: Any) -> Sequence[Any]:
        params = self.params | changes
        (contracted, shared), kinds = params["dimension_numbers"], {x.dtype for x in factors}
        pairs = sorted(zip(*contracted, strict=True))
        left, right = (_as_matrix(np.shape(x), [pair[side] for pair in pairs]) for side, x in enumerate(factors))
        is_narrow = kinds == {np.dtype(jnp.bfloat16)} and params["preferred_element_type"] in (None, *kinds, np.float32)
        is_narrow &= not isinstance(params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
        if shared[0] or left is None or right is None or not (is_narrow or kinds == {np.dtype(np.float32)}):
            return super().__call__(*factors, **changes)
        (x, x_sums), (y, y_sums) = (
            (lax.reshape(f, view[0]), view[1]) for f, view in zip(factors, (left, right), strict=True)
        )
        # The left factor is the one that may have to be transposed, so a thin one goes there.
        if (
            is_swapped := x_sums == 0
            and y.shape[1 - y_sums] <= min(_THIN, x.shape[1] // 16)
            and not isinstance(params["precision"], lax.DotAlgorithm)
        ):
            x, x_sums, y, y_sums = y, y_sums, x, x_sums
            changes["precision"] = (
                params["precision"][::-1] if isinstance(params["precision"], tuple) else params["precision"]
            )
        if is_narrow:
            x, x_sums = x if x_sums else lax.optimization_barrier(x.T), 1
            changes["preferred_element_type"] = np.dtype(np.float32)
        (product,) = super().__call__(x, y, **changes | {"dimension_numbers": (((x_sums,), (y_sums,)), ((), ()))})
        if is_narrow or is_swapped:  # XLA would fold a transposition back in, and for bfloat16 then fail.
            product = lax.optimization_barrier(product).astype(params["preferred_element_type"] or x.dtype)
        return [lax.reshape(product.T if is_swapped else product, left[2] + right[2])]


def _as_matrix(shape: Shape, summed: list[int]) -> tuple[Shape, int, Shape] | None:
    """If the summed dimensions come first or last: a matrix, its summed dimension, and the shape of the others."""
    count, rest = len(summed), len(shape) - len(summed)
    if count and rest and summed == list(range(count)):
        return (math.prod(shape[:count]), math.prod(shape[count:])), 0, shape[count:]
    if count and rest and summed == list(range(rest, len(shape))):
        return (math.prod(shape[:rest]), math.prod(shape[rest:])), 1, shape[:rest]
    return None


def _can_swap(node: Node) -> bool:
    return node.name == "dot_general" and not isinstance(node.params["precision"], lax.DotAlgorithm)


def _swapped(product: Node, result: Value) -> Node:
    (contracted, shared), precision = product.params["dimension_numbers"], product.params["precision"]
    precision = precision[::-1] if isinstance(precision, tuple) else precision
    node = with_params(product, dimension_numbers=(contracted[::-1], shared[::-1]), precision=precision)
    return replace(node, inputs=product.inputs[::-1], outputs=[result])


def _swapped_order(product: Node) -> tuple[int, ...]:
    """The transposition from a product's result to that with its factors swapped."""
    contracted, shared = product.params["dimension_numbers"]
    middle = len(product.inputs[0].shape) - len(contracted[0])
    return (*range(len(shared[0])), *range(middle, len(product.outputs[0].shape)), *range(len(shared[0]), middle))
