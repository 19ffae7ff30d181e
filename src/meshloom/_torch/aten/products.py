"""Matrix products, grouped ones, and convolutions."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from meshloom._torch.table import Ints, Like, lowers

product = partial(lowers, operands="result", is_costly=True)

product("matmul linalg_matmul")(lambda x, /, other: x @ other)
product("mm bmm")(lambda x, /, mat2: x @ mat2)
product("addbmm")(
    lambda x, /, batch1, batch2, beta, alpha: _biased(
        alpha * jnp.einsum("bij,bjk->ik", batch1, batch2), x * beta if beta else None
    )
)
product("mv")(lambda x, /, vec: x @ vec)
product("dot")(lambda x, /, tensor: x @ tensor)
product("vdot")(lambda x, /, other: jnp.vdot(x, other))
product("einsum")(lambda equation, /, tensors, path: jnp.einsum(equation.replace(" ", ""), *tensors))
product("bilinear")(
    lambda x, /, input2, weight, bias: _biased(jnp.einsum("...i,oij,...j->...o", x, weight, input2), bias)
)


def _biased(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + jnp.broadcast_to(bias, x.shape)


@product("linear")
def linear(x: Array, /, weight: Array, bias: Array | None) -> Array:
    return _biased(lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ()))), bias)


@product("addmm")
def _addmm(x: Array, /, mat1: Array, mat2: Array, beta: float, alpha: float) -> Array:
    return _biased(mat1 @ mat2 if alpha == 1 else (mat1 @ mat2) * alpha, x * beta if beta else None)


@product("linalg_solve_triangular")
def _solve_triangular(x: Array, /, B: Array, upper: bool, left: bool, unitriangular: bool, *, like: Like) -> Array:
    x, right = jnp.broadcast_to(x, (*like.shape[:-2], *x.shape[-2:])), jnp.broadcast_to(B, like.shape)
    return lax.linalg.triangular_solve(x, right, left_side=left, lower=not upper, unit_diagonal=unitriangular)


@lowers("_grouped_mm", is_costly=True)
def _grouped(x: Array, /, mat2: Array, offs: Array | None, bias: None = None) -> Array:
    """`offs` has the end of each group."""
    if offs is None:
        return x @ mat2
    sizes = jnp.diff(offs, prepend=0).astype(jnp.int32)
    if x.ndim == 3:
        return lax.ragged_dot(mat2.T, x.mT, sizes).T
    if mat2.ndim == 3:
        return lax.ragged_dot(x, mat2, sizes)
    return lax.ragged_dot_general(x, mat2, sizes, lax.RaggedDotDimensionNumbers((((1,), (0,)), ((), ())), [1], []))


lowers("transformers::grouped_mm_fallback", is_costly=True)(lambda x, /, weight, offs: _grouped(x, weight, offs))


def each(sizes: int | Ints, count: int) -> Ints:
    """One size may stand for all dimensions."""
    sizes = (sizes,) if isinstance(sizes, int) else sizes
    return sizes * count if len(sizes) == 1 else sizes


@product("convolution conv1d conv2d conv3d")
def _convolution(
    x: Array,
    /,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    transposed: bool = False,
    output_padding: Ints = (0,),
    *,
    like: Like,
) -> Array:
    rank = weight.ndim - 2
    stride, dilation = each(stride, rank), each(dilation, rank)
    reach = [(size - 1) * gap for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    if isinstance(padding, str):
        gaps = [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in reach]
    else:
        gaps = [(gap, gap) for gap in each(padding, rank)]
    spread: Ints = (1,) * rank
    if transposed:
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(lax.collapse(by_group, 0, 2), range(2, weight.ndim))
        more = each(output_padding, rank)
        gaps = [(far - gap, far - gap + extra) for far, (gap, _), extra in zip(reach, gaps, more, strict=True)]
        stride, spread = spread, stride
    batch = x if x.ndim == weight.ndim else x[None]
    y = lax.conv_general_dilated(batch, weight, stride, gaps, spread, dilation, feature_group_count=groups)
    return _biased(y, None if bias is None else bias.reshape(-1, *[1] * rank)).reshape(like.shape)


product("conv_transpose1d conv_transpose2d conv_transpose3d")(
    lambda x, /, weight, bias, stride, padding, output_padding, groups, dilation, *, like: _convolution(
        x, weight, bias, stride, padding, dilation, groups, True, output_padding, like=like
    )
)
