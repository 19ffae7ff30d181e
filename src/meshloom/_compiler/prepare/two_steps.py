"""Operations on a split dimension that are cheaper as two."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.module import Module
from meshloom._compiler.place.partition import Partition
from meshloom._graph.binding import with_params
from meshloom._graph.factors import identity
from meshloom._graph.graph import Node, Value
from meshloom._graph.jaxprs import traced
from meshloom._graph.placement import is_contiguous, parts


def in_two_steps(module: Module) -> None:
    """Take a slice or an argmax of a split array in two steps, so that what has to travel is small."""
    if module.graph.rewrite(lambda node: _STEPS[node.name](node, module.found) if node.name in _STEPS else None):
        module.is_placed = False


def _slice(node: Node, found: Partition) -> list[Node] | None:
    """Cut the dimensions that a device has whole before those that it needs its neighbours for."""
    (old,), (new,), params = node.inputs, node.outputs, node.params
    is_split = np.array([bool(axes) for axes in found.placement(old).dims])
    middle = Value(tuple(np.where(is_split, old.shape, new.shape).tolist()), old.dtype)
    if middle.shape in (old.shape, new.shape):
        return None
    asked = {key: params[key] or 1 for key in ("start_indices", "limit_indices", "strides")}

    def cut(source: Value, result: Value, dims: np.ndarray) -> Node:
        kept = zip(asked, (np.array(0), np.array(source.shape), np.array(1)), strict=True)
        changes = {key: tuple(np.where(dims, asked[key], everything).tolist()) for key, everything in kept}
        return with_params(node, **changes).on([source], [result])

    return [cut(old, middle, ~is_split), cut(middle, new, is_split)]


def _position(node: Node, found: Partition) -> list[Node] | None:
    """Find the extreme of each tile, and then the tile with the most extreme."""
    (operand,), (dim,) = node.inputs, node.params["axes"]
    axes = found.placement(operand).dims[dim]
    count = parts(axes, found.sizes)
    if not axes or not is_contiguous(axes) or operand.shape[dim] <= 2 * count:
        return None
    search = partial(_search_tiles, node.name.removeprefix("arg"), dim, count, node.outputs[0].dtype)
    nodes = traced(search, [operand], node).nodes
    nodes[-1].outputs = node.outputs
    return nodes


def _search_tiles(extreme: str, dim: int, count: int, dtype: np.dtype, x: jax.Array) -> jax.Array:
    x, find = jnp.moveaxis(x, dim, -1), getattr(lax, f"arg{extreme}")
    length = -(-x.shape[-1] // count)
    gaps = [(0, 0, 0)] * (x.ndim - 1) + [(0, count * length - x.shape[-1], 0)]
    tiles = lax.pad(x, identity(extreme, x.dtype), gaps).reshape(*x.shape[:-1], count, length)
    best = find(getattr(tiles, extreme)(-1), x.ndim - 1, np.int32)
    within = jnp.take_along_axis(find(tiles, x.ndim, np.int32), best[..., None], -1, mode="clip")[..., 0]
    return (best * length + within).astype(dtype)


_STEPS = {"slice": _slice, "argmax": _position, "argmin": _position}
