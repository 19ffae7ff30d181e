"""Operations on each element by itself, and reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from meshloom._graph.factors import Dim, Factor, Factors, Kind, Tiles, identity, parallel, whole
from meshloom._graph.graph import Node

ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi device_put digamma div eq eq_to erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow
    is_finite layout_constraint le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne
    neg nextafter not one_minus_square or polygamma polynomial population_count pow random_clone real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi threefry2x32 xor zeta
    """.split()  # noqa: SIM905
)
REDUCTIONS = {f"reduce_{combiner}": combiner for combiner in ("sum", "max", "min", "prod", "and", "or", "xor")}
BARRIERS = ("remat_barrier", "optimization_barrier")


def aligned(node: Node, dims: Sequence[Dim]) -> Factors:
    """Operands and results that share their leading dimensions. One of length 1 is broadcast."""

    def own(shape: tuple[int, ...]) -> list[Dim]:
        shared = [dim if dim and size == dim[0].size else () for dim, size in zip(dims, shape, strict=False)]
        return shared + whole(shape[len(dims) :])

    return Factors([own(value.shape) for value in node.inputs], [own(value.shape) for value in node.outputs])


def elementwise(node: Node) -> Factors:
    return aligned(node, parallel(node.outputs[0].shape))


def _same_bits(node: Node) -> Factors:
    """One side may have a last dimension more, for the pieces of an element."""
    return aligned(node, parallel(min(node.inputs[0].shape, node.outputs[0].shape, key=len)))


def _barrier(node: Node) -> Factors:
    dims = [parallel(value.shape) for value in node.inputs]
    return Factors(dims, dims)


def _constraint(node: Node) -> Factors:
    sized = zip(node.outputs[0].shape, node.params["spec"], strict=True)
    return aligned(node, [(Factor(size, fixed=axes),) if size > 1 else () for size, axes in sized])


def _reduction(node: Node) -> Factors:
    combiner, axes, (operand,) = REDUCTIONS[node.name], node.params["axes"], node.inputs
    unordered = combiner in ("max", "min") and jnp.issubdtype(operand.dtype, jnp.complexfloating)
    reduced = Kind.WHOLE if unordered else Kind.REDUCED
    dims = [
        (Factor(size, reduced if dim in axes else Kind.PARALLEL, combiner),) for dim, size in enumerate(operand.shape)
    ]

    def on_tiles(tiles: Tiles, x: Any) -> Sequence[Any]:
        return tiles.run(x if unordered else tiles.masked(0, x, identity(combiner, x.dtype)))

    return Factors([dims], [[factors for dim, factors in enumerate(dims) if dim not in axes]], on_tiles)


def _opaque_reduction(node: Node) -> Factors:
    """The results of tiles cannot be combined: they are positions, or the combiner is the user's own."""
    axes, count = node.params["dimensions" if node.name == "reduce" else "axes"], len(node.outputs)
    dims = [() if dim in axes else factors for dim, factors in enumerate(parallel(node.inputs[0].shape))]
    return Factors([dims if value.shape else [] for value in node.inputs], [[dim for dim in dims if dim]] * count)


RULES: dict[str, Callable[[Node], Factors]] = {
    **dict.fromkeys(ELEMENTWISE, elementwise),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(BARRIERS, _barrier),
    **dict.fromkeys(["bitcast_convert_type", "random_unwrap", "random_wrap"], _same_bits),
    **dict.fromkeys(["argmax", "argmin", "reduce"], _opaque_reduction),
    "sharding_constraint": _constraint,
}
