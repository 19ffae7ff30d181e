"""Matrix products, ragged ones, and convolutions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._graph.factors import Dim, Factor, Factors, Kind, Tiles, parallel, whole
from meshloom._graph.graph import Node
from meshloom._graph.rules.windows import Slide
from meshloom._graph.traits import declare


def _dot_dims(node: Node, numbers: Any, skipped: Sequence[int] = ()) -> tuple[list[Dim], list[Dim], list[Dim]]:
    """The dimensions of both operands and the result. Those `skipped` of the right operand are not in it."""
    contracted, shared = numbers
    left, right = (parallel(value.shape) for value in node.inputs[:2])
    for one, other in zip([*contracted[0], *shared[0]], [*contracted[1], *shared[1]], strict=True):
        right[other] = left[one]
        left[one][0].kind = Kind.REDUCED if one in contracted[0] else Kind.PARALLEL
    result = [left[dim] for dim in shared[0]]
    result += [factors for dim, factors in enumerate(left) if dim not in (*contracted[0], *shared[0])]
    result += [factors for dim, factors in enumerate(right) if dim not in (*contracted[1], *shared[1], *skipped)]
    return left, right, result


def _dot_flops(node: Node) -> float:
    terms = math.prod(node.inputs[0].shape[dim] for dim in node.params["dimension_numbers"][0][0])
    return 2 * node.outputs[0].size * terms


@declare("dot_general", product=True, bilinear=True, flops=_dot_flops)
def _dot(node: Node) -> Factors:
    left, right, result = _dot_dims(node, node.params["dimension_numbers"])
    return Factors([left, right], [result], lambda tiles, x, y: tiles.run(tiles.masked(0, x, 0), tiles.masked(1, y, 0)))


def _ragged_flops(node: Node) -> float:
    """If every row meets every group."""
    numbers = node.params["ragged_dot_dimension_numbers"]
    terms = math.prod(node.inputs[0].shape[dim] for dim in numbers.dot_dimension_numbers[0][0])
    return 2 * node.outputs[0].size * terms * (node.inputs[2].shape[-1] if numbers.rhs_group_dimensions else 1)


@declare("ragged_dot_general", product=True, grouped=True, flops=_ragged_flops)
def _ragged_dot(node: Node) -> Factors:
    """Rows are sorted by group. Each tile works out how many of its rows belong to each of its groups."""
    numbers, sizes = node.params["ragged_dot_dimension_numbers"], node.inputs[2]
    (ragged,), (contracted, shared) = numbers.lhs_ragged_dimensions, numbers.dot_dimension_numbers
    if len(sizes.shape) > 1 or ragged in shared[0] or len(node.inputs[0].shape) > 2:
        return Factors([whole(value.shape) for value in node.inputs], [whole(node.outputs[0].shape)])
    left, right, result = _dot_dims(node, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)
    (rows,), sums_rows = left[ragged], ragged in contracted[0]
    rows.positional = True
    if sums_rows:
        groups = Factor(sizes.shape[0], positional=True, groups=True)
        result = [(groups,), *result]
    else:
        groups = Factor(sizes.shape[0], Kind.REDUCED, picks=True, positional=True, groups=True)
        right[numbers.rhs_group_dimensions[0]] = (groups,)

    def on_tiles(tiles: Tiles, x: Any, y: Any, counts: Any) -> Sequence[Any]:
        x, y = tiles.masked(0, x, 0), tiles.masked(1, y, 0)
        if rows not in tiles.parts and groups not in tiles.parts:
            return tiles.run(x, y, counts)
        bounds = jnp.cumulative_sum(counts, dtype=np.int32, include_initial=True)
        own = jnp.take(bounds, tiles.start(groups) + lax.iota(np.int32, tiles.length(groups) + 1), mode="clip")
        own = jnp.clip(jnp.minimum(own, rows.size) - tiles.start(rows), 0, tiles.length(rows))
        counts = jnp.diff(own).astype(counts.dtype)
        if groups not in tiles.parts:
            return tiles.run(x, y, counts)
        # The product starts at its first row, so the rows of earlier groups go to the end.
        x = jnp.roll(x, -own[0], ragged)
        if sums_rows:
            return tiles.run(x, jnp.roll(y, -own[0], right.index((rows,))), counts)
        (found,), dim = tiles.run(x, y, counts), result.index((rows,))
        found = jnp.where(lax.broadcasted_iota(np.int32, found.shape, dim) < own[-1] - own[0], found, 0)
        return [jnp.roll(found, own[0], dim)]

    return Factors([left, right, [()]], [result], on_tiles)


def _convolution_flops(node: Node) -> float:
    kernel = node.inputs[1]
    return 2 * node.outputs[0].size * (kernel.size // max(1, kernel.shape[node.params["dimension_numbers"][1][0]]))


@declare("conv_general_dilated", product=True, flops=_convolution_flops)
def _convolution(node: Node) -> Factors:
    params, (image, kernel), (output,) = node.params, node.inputs, node.outputs
    at_image, at_kernel, at_output = params["dimension_numbers"]
    left, right, result = whole(image.shape), whole(kernel.shape), whole(output.shape)
    by_features = params["feature_group_count"] > 1
    count = params["feature_group_count"] * params["batch_group_count"]
    groups, rows = Factor(count), Factor(output.shape[at_output[0]])
    taken, made = Factor(kernel.shape[at_kernel[1]], Kind.REDUCED), Factor(kernel.shape[at_kernel[0]] // count)
    left[at_image[0]] = result[at_output[0]] = (rows,)
    left[at_image[1]] = right[at_kernel[1]] = (taken,)
    right[at_kernel[0]] = result[at_output[1]] = (groups, made) if count > 1 else (made,)
    if count > 1:
        left[at_image[by_features]] = (groups, *left[at_image[by_features]])

    space: list[tuple[Factor, Slide]] = []
    for i, (x, k, o) in enumerate(zip(at_image[2:], at_kernel[2:], at_output[2:], strict=True)):
        stride, gap = params["window_strides"][i], params["rhs_dilation"][i]
        slide = partial(Slide, low=params["padding"][i][0], dilation=params["lhs_dilation"][i])
        if output.shape[o] >= kernel.shape[k]:
            sliding = slide(stride, (kernel.shape[k] - 1) * gap + 1)
            left[x] = result[o] = (sliding.factor(output.shape[o]),)
        else:
            # As in the gradient of a kernel: the long window is cut, and each piece gives part of the sum.
            sliding = slide(gap, (output.shape[o] - 1) * stride + 1)
            left[x] = right[k] = (sliding.factor(kernel.shape[k], kind=Kind.REDUCED),)
        space.append((left[x][0], sliding))

    def on_tiles(tiles: Tiles, x: Any, w: Any) -> Sequence[Any]:
        counts = {"feature_group_count" if by_features else "batch_group_count": tiles.length(groups)}
        dtype = np.float32 if tiles.wide else output.dtype

        def convolve(x: Any, w: Any, padding: tuple[Any, ...]) -> Any:
            i = len(padding)
            if i == len(space):
                return tiles.run(x, w, padding=padding, **counts)[0]
            factor, slide = space[i]
            if factor not in tiles.parts:
                return convolve(x, w, (*padding, params["padding"][i]))
            length = tiles.length(factor)
            if factor.kind is Kind.NEIGHBOURING or length * tiles.parts[factor] == factor.size:
                return convolve(x, w, (*padding, slide.padding(length)))

            def with_taps(taps: int) -> Any:
                if not taps:
                    return jnp.zeros(tiles.result_shape(), dtype)
                seen = lax.slice_in_dim(x, 0, slide.window(taps).length, axis=at_image[2 + i])
                return convolve(
                    seen, lax.slice_in_dim(w, 0, taps, axis=at_kernel[2 + i]), (*padding, slide.padding(taps))
                )

            # Zeros in place of the missing taps would meet real pixels, and make NaN of one that is infinite.
            case = jnp.clip(tiles.index(factor) - factor.size // length + 1, 0, 2)
            return lax.switch(case, [partial(with_taps, taps) for taps in (length, factor.size % length, 0)])

        return [convolve(tiles.masked(0, x, 0), tiles.masked(1, w, 0), ())]

    return Factors([left, right], [result], on_tiles)
