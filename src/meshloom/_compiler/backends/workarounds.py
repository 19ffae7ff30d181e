"""Passes that steer round the faults of XLA's CPU backend. A backend's record names those that it needs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._cluster.processor import common_flags
from meshloom._compiler.module import Module
from meshloom._graph.binding import Bound
from meshloom._graph.graph import Node, Shape, Value
from meshloom._graph.replay import AS_BITS, as_bits, from_bits
from meshloom._layout.formats import to_bits, zeros

# Of a factor such as an adapter's. The result is then small enough to transpose.
_THIN = 64
# XLA's kernel for a transposed left factor can be slower than a copy and its other kernel: with AVX2 by up to twice,
# from so many rows on, and with AVX-512 by up to 1.4 times, for these.
_SLOW_FROM, _SLOW_WITH_AVX512 = 128, range(256, 512)


def move_as_bits(module: Module) -> None:
    """Carry and slice bfloat16 arrays as integers, since XLA would widen a whole stack to read one slice."""
    for node in module.graph.walk():
        if node.name in ("scan", "while"):
            node.params = node.params | {AS_BITS: True}
        elif node.name in ("dynamic_slice", "dynamic_update_slice") and node.run is not None:
            node.run = _on_bits(node.run, node.outputs)


def _on_bits(run: Callable[..., Sequence[Any]], outputs: Sequence[Value]) -> Callable[..., Sequence[Any]]:
    return lambda *arguments: from_bits(run(*as_bits(arguments)), outputs)


def separate_reads(module: Module) -> None:
    """Write out a part of an array before it goes back into the same array.

    XLA fuses the read into the write. If a reshape hides that both are of one buffer, it reads what it just wrote.
    """
    origins: dict[Value, Value] = {}  # The array that a value is a copy of.
    parts: dict[Value, frozenset[Value]] = {}  # Those that it shows a part of.

    def separated(node: Node) -> list[Node] | None:
        if node.name == "dynamic_update_slice":
            target, update, *starts = node.inputs
            if update.size and origins.get(target, target) in parts.get(update, ()):
                node.inputs = [target, update.like(), *starts]
                return [Node("written_out", [update], node.inputs[1:2], _written_out), node]
        elif node.traits.is_view or node.traits.only_moves:
            (result,), origin = node.outputs, origins.get(node.inputs[0], node.inputs[0])
            if node.traits.copies:
                origins[result] = origin
            shown = [parts[value] for value in node.inputs if value.shape and value in parts]
            parts[result] = frozenset([origin] if node.traits.takes else []).union(*shown)
        return None

    if any(node.name == "dynamic_update_slice" for node in module.graph.walk()):
        module.graph.rewrite(separated)


def _written_out(array: Any) -> list[Any]:
    return [_apart(lambda array: array, array)]


def _apart(fn: Callable[[Any], Any], array: Any) -> Any:
    # JAX 0.10 drops a barrier before it fuses, but nothing is fused across a branch. The last is never taken.
    index, made = (to_bits(array).ravel()[0] != 0).astype(np.int32), jax.eval_shape(fn, array)
    return lax.switch(index, [fn, fn, lambda _: zeros(made.shape, made.dtype)], array)


def multiply_as_matrices(module: Module) -> None:
    """Flatten the factors of a product, since XLA reads only a matrix either way round without a copy.

    It also has a kernel for bfloat16 only where the result is float32 and the left factor is not transposed.
    A convolution's factors are put in the order of its kernel too.
    """
    for node in module.graph.walk():
        if node.name == "dot_general" and isinstance(node.run, Bound) and node.params.get("out_sharding") is None:
            node.run = _OfMatrices(node.run.primitive, node.run.params, node.run.equation)
        elif (
            node.name == "conv_general_dilated" and isinstance(node.run, Bound) and not node.params.get("out_sharding")
        ):
            node.run = _ChannelsLast(node.run.primitive, node.run.params, node.run.equation)


class _ChannelsLast(Bound):
    """XLA has a quick convolution only for this order, and inside a loop it does not transpose to it by itself."""

    def __call__(self, image: Any, kernel: Any, **changes: Any) -> Sequence[Any]:
        of_image, of_kernel, of_result = (self.params | changes)["dimension_numbers"]
        image = lax.transpose(image, (of_image[0], *of_image[2:], of_image[1]))
        kernel = lax.transpose(kernel, (*of_kernel[2:], of_kernel[1], of_kernel[0]))
        last = len(of_image) - 1
        order = 0, last, *range(1, last)
        numbers = lax.ConvDimensionNumbers(order, (last, last - 1, *range(last - 1)), order)
        (result,) = super().__call__(image, kernel, **changes | {"dimension_numbers": numbers})
        return [lax.transpose(result, [order[of_result.index(dim)] for dim in range(last + 1)])]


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
        may_swap = x_sums == 0 and not isinstance(params["precision"], lax.DotAlgorithm)
        if is_swapped := may_swap and _is_better_swapped(x.shape, y.shape[1 - y_sums], is_narrow):
            x, x_sums, y, y_sums = y, y_sums, x, x_sums
            changes["precision"] = (
                params["precision"][::-1] if isinstance(params["precision"], tuple) else params["precision"]
            )
        if not x_sums and (is_narrow or _is_better_copied(x.shape, y.shape[1 - y_sums])):
            x, x_sums = lax.optimization_barrier(x.T) if is_narrow else _apart(jnp.transpose, x), 1
        if is_narrow:
            changes["preferred_element_type"] = np.dtype(np.float32)
        (product,) = super().__call__(x, y, **changes | {"dimension_numbers": (((x_sums,), (y_sums,)), ((), ()))})
        if is_narrow or is_swapped:  # XLA would fold a transposition back in, and for bfloat16 then fail.
            product = lax.optimization_barrier(product).astype(params["preferred_element_type"] or x.dtype)
        return [lax.reshape(product.T if is_swapped else product, left[2] + right[2])]


def _has_only_avx2() -> bool:
    return common_flags() & {"avx2", "avx512f"} == {"avx2"}


def _is_better_copied(left: Shape, columns: int) -> bool:
    """Whether to transpose a left factor before the product, whose result has so many `columns`."""
    terms, rows = left
    is_slow = terms >= _SLOW_FROM if _has_only_avx2() else terms in _SLOW_WITH_AVX512 and rows <= columns
    return is_slow and rows > _THIN


def _is_better_swapped(left: Shape, columns: int, is_narrow: bool) -> bool:
    """The left factor is the one that may have to be transposed. If they swap, that is the other one and the result."""
    terms, rows = left
    is_slow = not is_narrow and _has_only_avx2() and terms >= _SLOW_FROM
    return (is_slow and (terms + rows) * columns < terms * rows) or columns <= min(_THIN, rows // 16)


def _as_matrix(shape: Shape, summed: list[int]) -> tuple[Shape, int, Shape] | None:
    """If the summed dimensions come first or last: a matrix, its summed dimension, and the shape of the others."""
    count, rest = len(summed), len(shape) - len(summed)
    if count and rest and summed == list(range(count)):
        return (math.prod(shape[:count]), math.prod(shape[count:])), 0, shape[count:]
    if count and rest and summed == list(range(rest, len(shape))):
        return (math.prod(shape[:rest]), math.prod(shape[rest:])), 1, shape[:rest]
    return None
