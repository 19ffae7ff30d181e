"""For each primitive: where the batch dimension goes, or how the primitive sums it away.

A wrong guess here costs speed only. The one thing that must be true is a `Sum`: the primitive's result is
the sum of its results on equal pieces of the named dimensions, where padding is zero.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshloom._graph.graph import Node

Dims = Sequence[int | None]


@dataclass(frozen=True)
class Sum:
    """The dimension to cut in each input, or None for an input that is not cut."""

    dims: tuple[int | None, ...]


ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz
    complex conj convert_element_type copy cos cosh device_put digamma div eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic
    lt lt_to max min mul name ne neg nextafter not one_minus_square or polygamma population_count pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sharding_constraint sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta
    """.split()  # noqa: SIM905
)
REDUCTIONS = frozenset(
    ["argmax", "argmin", *(f"reduce_{kind}" for kind in ("sum", "max", "min", "prod", "and", "or", "xor"))]
)
SCATTERS = frozenset(["scatter", *(f"scatter{c}{k}" for c in "-_" for k in ("add", "sub", "mul", "min", "max"))])
BARRIERS = frozenset(["remat_barrier", "optimization_barrier"])
_KEEP_POSITION = frozenset(
    """
    bitcast_convert_type concatenate cumlogsumexp cummax cummin cumprod cumsum dynamic_slice fft pad
    random_bits random_fold_in random_seed random_split random_unwrap random_wrap reduce_window
    reduce_window_max reduce_window_min reduce_window_sum rev select_and_gather_add select_and_scatter_add
    slice sort split tile top_k
    """.split()  # noqa: SIM905
)


def has_rule(name: str) -> bool:
    return name in _RULES or name in BARRIERS


def follow(node: Node, dims: Dims) -> Dims | Sum:
    """The batch dimension of each output, given that of each input. At least one input has one."""
    if node.name in BARRIERS:
        return dims
    if node.name not in _RULES:
        shape, dim = _first(node, dims)
        return [_same_size(shape[dim], output.shape, dim) for output in node.outputs]
    result = _RULES[node.name](node, dims)
    if isinstance(result, Sum):
        return result if node.outputs[0].is_float and node.outputs[0].size else [None]
    return [result if result is not None and result < len(value.shape) else None for value in node.outputs]


def _first(node: Node, dims: Dims) -> tuple[tuple[int, ...], int]:
    """The input whose batch dimension is longest, since one of length 1 may only be broadcast."""
    found = [(value.shape, dim) for value, dim in zip(node.inputs, dims, strict=True) if dim is not None]
    return max(found, key=lambda pair: pair[0][pair[1]])


def _same_size(size: int, shape: tuple[int, ...], preferred: int) -> int | None:
    if preferred < len(shape) and shape[preferred] == size:
        return preferred
    return shape.index(size) if size in shape else None


def _without(count: int, *dropped: Sequence[int]) -> list[int]:
    return [dim for dim in range(count) if not any(dim in group for group in dropped)]


def _keep_position(node: Node, dims: Dims) -> int | None:
    return _first(node, dims)[1]


def _update_slice(node: Node, dims: Dims) -> int | None:
    shape, dim = _first(node, dims)
    return dim if shape[dim] == node.outputs[0].shape[dim] else None


def _transpose(node: Node, dims: Dims) -> int | None:
    return int(list(node.params["permutation"]).index(dims[0]))


def _broadcast(node: Node, dims: Dims) -> int | None:
    return int(node.params["broadcast_dimensions"][dims[0]])


def _squeeze(node: Node, dims: Dims) -> int | None:
    """Where the batch dimension itself is indexed away, as a microbatch index is, the next one takes over."""
    gone = node.params["dimensions"] if node.name == "squeeze" else [node.params["axis"]]
    dim = _first(node, dims)[1]
    return dim - sum(int(other < dim) for other in gone)


def _stack(node: Node, dims: Dims) -> int | None:
    dim = _first(node, dims)[1]
    return dim + int(node.params["axis"] <= dim)


def _reshape(node: Node, dims: Dims) -> int | None:
    old, dim = _first(node, dims)
    new, before = node.outputs[0].shape, math.prod(old[:dim])
    for position, size in enumerate(new):
        ahead = math.prod(new[:position])
        if ahead * size > before or (ahead == before and size == old[dim]):
            return position
    return None


def _reduce(node: Node, dims: Dims) -> int | Sum | None:
    shape, dim = _first(node, dims)
    if dim not in node.params["axes"]:
        return _without(len(shape), node.params["axes"]).index(dim)
    return Sum((dim,)) if node.name == "reduce_sum" else None


def _dot(node: Node, dims: Dims) -> int | Sum | None:
    contracted, shared = node.params["dimension_numbers"]
    position = len(shared[0])
    for side, dim in enumerate(dims):
        free = _without(len(node.inputs[side].shape), contracted[side], shared[side])
        if dim in shared[side]:
            return list(shared[side]).index(dim)
        if dim in free:
            return position + free.index(dim)
        position += len(free)
    side = 0 if dims[0] is not None else 1
    pair = list(contracted[side]).index(dims[side])
    return Sum((int(contracted[0][pair]), int(contracted[1][pair])))


def _convolution(node: Node, dims: Dims) -> int | Sum | None:
    left, right, result = node.params["dimension_numbers"]
    if dims[0] is not None and dims[0] != left[1]:
        return int(result[left.index(dims[0])])
    if dims[1] == right[0]:
        return int(result[1])
    # The gradient of a kernel is a convolution whose input features are the examples.
    summed = dims[0] == left[1] or dims[1] == right[1]
    return Sum((left[1], right[1])) if summed and node.params["feature_group_count"] == 1 else None


def _gather(node: Node, dims: Dims) -> int | None:
    numbers, shape = node.params["dimension_numbers"], node.outputs[0].shape
    indexed = _without(len(shape), numbers.offset_dims)
    if dims[1] is not None:
        return indexed[dims[1]] if dims[1] < len(indexed) else None
    source, dim = _first(node, dims)
    if dim in numbers.operand_batching_dims:
        return indexed[numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(dim)]]
    if dim in numbers.collapsed_slice_dims:
        return indexed[0] if indexed else None
    window = _without(len(source), numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    return int(numbers.offset_dims[window.index(dim)])


def _scatter(node: Node, dims: Dims) -> int | Sum | None:
    if dims[0] is not None:
        return dims[0]
    numbers, (target, indices, updates) = node.params["dimension_numbers"], node.inputs
    if dims[2] in numbers.update_window_dims:
        window = _without(len(target.shape), numbers.inserted_window_dims, numbers.operand_batching_dims)
        return window[numbers.update_window_dims.index(dims[2])]
    indexed = _without(len(updates.shape), numbers.update_window_dims)
    dim = _first(node, dims)[1] if dims[2] is None else indexed.index(dims[2])
    if dim >= len(indexed) or not numbers.scatter_dims_to_operand_dims:
        return None
    if dim in numbers.scatter_indices_batching_dims:
        return int(numbers.operand_batching_dims[numbers.scatter_indices_batching_dims.index(dim)])
    # The gradient of `logits[arange(n), labels]` or `rows[order]` has a row for each example.
    rows = numbers.scatter_dims_to_operand_dims[0]
    if target.shape[rows] == indices.shape[dim] and (indices.shape[-1] > 1 or dims[1] is None):
        return int(rows)
    return Sum((None, dim, indexed[dim])) if node.name in ("scatter-add", "scatter_add") else None


_RULES: dict[str, Callable[[Node, Dims], int | Sum | None]] = {
    **dict.fromkeys(ELEMENTWISE | _KEEP_POSITION, _keep_position),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(SCATTERS, _scatter),
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _squeeze,
}
