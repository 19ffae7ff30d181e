"""Run an operation on a split dimension in two stages, so that what has to travel is small."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.place.partition import Findings
from meshloom._graph import jaxprs
from meshloom._graph.binding import with_params
from meshloom._graph.factors import identity
from meshloom._graph.graph import Graph, Node, Value, substitute
from meshloom._graph.placement import is_contiguous, parts


def stage(graph: Graph, found: Findings) -> bool:
    """Returns whether anything changed."""
    nodes: list[Node] = []
    changed = False
    for node in graph.nodes:
        for body in node.bodies:
            changed |= stage(body, found)
        stages = _STAGES[node.name](node, found) if node.name in _STAGES and node in found.choices else None
        nodes += stages or [node]
        changed |= bool(stages)
    graph.nodes = nodes
    return changed


def _slice(node: Node, found: Findings) -> list[Node] | None:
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
        return replace(with_params(node, **changes), inputs=[source], outputs=[result])

    return [cut(old, middle, ~is_split), cut(middle, new, is_split)]


def _position(node: Node, found: Findings) -> list[Node] | None:
    """Find the extreme of each tile, and then the tile with the most extreme."""
    (operand,), (dim,) = node.inputs, node.params["axes"]
    axes = found.placement(operand).dims[dim]
    count = parts(axes, found.sizes)
    if not axes or not is_contiguous(axes) or operand.shape[dim] <= 2 * count:
        return None
    search = partial(_search_tiles, node.name.removeprefix("arg"), dim, count, node.outputs[0].dtype)
    graph = jaxprs.Reader().read(jax.make_jaxpr(search)(jax.ShapeDtypeStruct(operand.shape, operand.dtype)))
    substitute(graph, {graph.inputs[0]: operand})
    graph.nodes[-1].outputs = node.outputs
    return [replace(each, manual=node.manual, source=node.source) for each in graph.nodes]


def _search_tiles(extreme: str, dim: int, count: int, dtype: np.dtype, x: jax.Array) -> jax.Array:
    x, find = jnp.moveaxis(x, dim, -1), getattr(lax, f"arg{extreme}")
    length = -(-x.shape[-1] // count)
    gaps = [(0, 0, 0)] * (x.ndim - 1) + [(0, count * length - x.shape[-1], 0)]
    tiles = lax.pad(x, identity(extreme, x.dtype), gaps).reshape(*x.shape[:-1], count, length)
    best = find(getattr(tiles, extreme)(-1), x.ndim - 1, np.int32)
    within = jnp.take_along_axis(find(tiles, x.ndim, np.int32), best[..., None], -1, mode="clip")[..., 0]
    return (best * length + within).astype(dtype)


_STAGES = {"slice": _slice, "argmax": _position, "argmin": _position}
