"""Operations on each element by itself, and reductions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from meshloom._graph.factors import Dim, Factor, Factors, Kind, Tiles, identity, parallel, whole
from meshloom._graph.graph import Node
from meshloom._graph.traits import ALL, FIRST, declare


def aligned(node: Node, dims: Sequence[Dim]) -> Factors:
    """Operands and results that share their leading dimensions. One of length 1 is broadcast."""

    def own(shape: tuple[int, ...]) -> list[Dim]:
        shared = [dim if dim and size == dim[0].size else () for dim, size in zip(dims, shape, strict=False)]
        return shared + whole(shape[len(dims) :])

    return Factors([own(value.shape) for value in node.inputs], [own(value.shape) for value in node.outputs])


def elementwise(node: Node) -> Factors:
    return aligned(node, parallel(node.outputs[0].shape))


def _elementwise(names: str, **traits: Any) -> None:
    declare(names, elementwise=True, **traits)(elementwise)


_elementwise("""
    acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt clz cosh cospi
    digamma eq_to exp2m1 fma fmuladd igamma igamma_grad_a igammac integer_pow le_to lgamma log2 log2p1 lt_to mulhi not
    one_minus_square or polygamma polynomial population_count random_clone regularized_incomplete_beta shift_left
    shift_right_arithmetic shift_right_logical sinh sinpi square tan tanpi xor zeta
""")
_elementwise("cos erf erf_inv erfc exp exp2 expm1 log log1p logistic pow rsqrt sin sqrt tanh", costly=True)
_elementwise("abs ceil clamp eq floor ge gt is_finite le lt max min ne nextafter rem round sign", exact=True)
_elementwise("copy name stop_gradient", identity=True, linear=ALL)
_elementwise("add add_any sub", adds=True, linear=ALL)
_elementwise("convert_element_type", linear=ALL)
_elementwise("complex conj imag real reduce_precision", linear=ALL, stops_sums=True)
_elementwise("neg", linear=ALL, exact=True)
_elementwise("select_n", linear=slice(1, None), exact=True)
_elementwise("div", linear=FIRST, costly=True)
_elementwise("mul", bilinear=True)
declare("device_put layout_constraint", linear=ALL, stops_sums=True, exact=True)(elementwise)
declare("threefry2x32")(elementwise)


@declare("bitcast_convert_type random_unwrap random_wrap", cheap=True, exact=True)
def _same_bits(node: Node) -> Factors:
    """One side may have a last dimension more, for the pieces of an element."""
    return aligned(node, parallel(min(node.inputs[0].shape, node.outputs[0].shape, key=len)))


@declare("layer_barrier optimization_barrier remat_barrier", barrier=True)
def _barrier(node: Node) -> Factors:
    dims = [parallel(value.shape) for value in node.inputs]
    return Factors(dims, dims)


@declare("sharding_constraint", identity=True, linear=ALL)
def _constraint(node: Node) -> Factors:
    sized = zip(node.outputs[0].shape, node.params["spec"], strict=True)
    return aligned(node, [(Factor(size, fixed=axes),) if size > 1 else () for size, axes in sized])


def _reduction(node: Node) -> Factors:
    combiner, axes, (operand,) = str(node.traits.reduces), node.params["axes"], node.inputs
    unordered = combiner in ("max", "min") and jnp.issubdtype(operand.dtype, jnp.complexfloating)
    reduced = Kind.WHOLE if unordered else Kind.REDUCED
    dims = [
        (Factor(size, reduced if dim in axes else Kind.PARALLEL, combiner),) for dim, size in enumerate(operand.shape)
    ]

    def on_tiles(tiles: Tiles, x: Any) -> Sequence[Any]:
        return tiles.run(x if unordered else tiles.masked(0, x, identity(combiner, x.dtype)))

    return Factors([dims], [[factors for dim, factors in enumerate(dims) if dim not in axes]], on_tiles)


@declare("argmax argmin", orders=True, exact=True)
@declare("reduce")
def _opaque_reduction(node: Node) -> Factors:
    """The results of tiles cannot be combined: they are positions, or the combiner is the user's own."""
    axes, count = node.params["dimensions" if node.name == "reduce" else "axes"], len(node.outputs)
    dims = [() if dim in axes else factors for dim, factors in enumerate(parallel(node.inputs[0].shape))]
    return Factors([dims if value.shape else [] for value in node.inputs], [[dim for dim in dims if dim]] * count)


declare("reduce_sum", reduces="sum", linear=ALL)(_reduction)
for _combiner in ("max", "min", "prod", "and", "or", "xor"):
    declare(f"reduce_{_combiner}", reduces=_combiner, exact=_combiner != "prod")(_reduction)
