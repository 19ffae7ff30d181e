"""Reads and writes at positions that are known only when the step runs. A tile serves those that fall inside it."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._graph.factors import Dim, Factor, Factors, Kind, Tiles, identity, whole
from meshloom._graph.graph import Node
from meshloom._graph.traits import FIRST, declare

# What joins the results of tiles that each scatter some of the updates. Overwriting has no such thing.
_COMBINERS = {"scatter-add": "sum", "scatter-sub": "sum", "scatter-max": "max", "scatter-min": "min"}

_DROP, _CLIP = lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.CLIP


def pick(tile: Any, dim: int, start: Any, count: int) -> Any:
    """`count` elements of a tile from `start` on, with zeros for those that are not in it."""
    elements, inside = _take(tile, dim, start, count)
    return or_nothing(inside, elements)


def _take(array: Any, dim: int, start: Any, count: int) -> tuple[Any, Any]:
    """`count` elements from `start` on, and which of them exist."""
    at = start + lax.iota(np.int32, count)
    if count == 1:
        elements = lax.dynamic_slice_in_dim(array, jnp.maximum(start, 0), 1, dim)
    else:
        elements = jnp.take(array, at, dim, mode="clip")
    return elements, lax.broadcast_in_dim((at >= 0) & (at < array.shape[dim]), elements.shape, [dim])


def or_nothing(own: Any, array: Any) -> Any:
    # Unlike 0.0, adding -0.0 changes no float, not even the sign of a zero.
    return lax.select(own, array, lax.full_like(array, np.array(-0.0).astype(array.dtype)))


def signed(indices: Any) -> Any:
    """Indices in a type that can hold a position less a tile's start. Those too large for it stay out of range."""
    indices = jnp.asarray(indices)
    if indices.dtype in (np.int32, np.int64):
        return indices
    if indices.dtype.itemsize >= 4:
        indices = jnp.minimum(indices, np.array(np.iinfo(np.int32).max, indices.dtype))
    return indices.astype(np.int32)


def _clamped(start: Any, limit: int) -> Any:
    return jnp.clip(signed(start), 0, limit).astype(np.int32)


@declare("dynamic_slice", takes=True, linear=FIRST)
def _dynamic_slice(node: Node) -> Factors:
    old, new = node.inputs[0].shape, node.outputs[0].shape
    factors = [
        Factor(size) if size == part else Factor(size, Kind.REDUCED, picks=True, lands=dim, positional=True)
        for dim, (size, part) in enumerate(zip(old, new, strict=True))
    ]

    def on_tiles(tiles: Tiles, x: Any, *starts: Any) -> Sequence[Any]:
        split = [factor in tiles.parts for factor in factors]
        sizes = tuple(x.shape[dim] if split[dim] else new[dim] for dim in range(len(old)))
        (x,) = tiles.run(x, *starts, slice_sizes=sizes)
        for dim, factor in enumerate(factors):
            if split[dim] and factor.picks:
                x = pick(x, dim, _clamped(starts[dim], old[dim] - new[dim]) - tiles.start(factor), new[dim])
        return [x]

    operands = [[(factor,) for factor in factors], *[[]] * len(old)]
    return Factors(operands, [[() if factor.picks else (factor,) for factor in factors]], on_tiles)


@declare("dynamic_update_slice", writes=1, linear=slice(2), exact=True)
def _dynamic_update_slice(node: Node) -> Factors:
    old, new = node.inputs[0].shape, node.inputs[1].shape
    factors = [Factor(size, positional=size != part) for size, part in zip(old, new, strict=True)]

    def on_tiles(tiles: Tiles, x: Any, update: Any, *given: Any) -> Sequence[Any]:
        """Read the part of the tile that is nearest to the update, change what they share, and write it back."""
        starts, shared = [_clamped(start, size - part) for start, size, part in zip(given, old, new, strict=True)], []
        for dim, factor in enumerate(factors):
            if factor.positional and factor in tiles.parts:
                count, wanted = min(new[dim], x.shape[dim]), starts[dim] - tiles.start(factor)
                starts[dim] = jnp.clip(wanted, 0, x.shape[dim] - count)
                update, _ = _take(update, dim, starts[dim] - wanted, count)
                shared.append((dim, starts[dim] - wanted + lax.iota(np.int32, count)))
        for dim, at in shared:
            inside = lax.broadcast_in_dim((at >= 0) & (at < new[dim]), update.shape, [dim])
            update = lax.select(inside, update, lax.dynamic_slice(x, starts, update.shape))
        return tiles.run(x, update, *starts)

    dims = [(factor,) for factor in factors]
    return Factors([dims, [() if f.positional else (f,) for f in factors], *[[]] * len(old)], [dims], on_tiles)


def _others(count: int, *taken: Sequence[int]) -> list[int]:
    return [dim for dim in range(count) if not any(dim in group for group in taken)]


def _indices(node: Node) -> tuple[float, float]:
    count, rows = math.prod(node.inputs[1].shape[:-1]), node.inputs[2] if node.traits.writes else node.outputs[0]
    return count, rows.nbytes / max(1, count)


@declare("gather", takes=True, linear=FIRST, stops_sums=True, jumps=_indices)
def _gather(node: Node) -> Factors:
    (table, indices), numbers, sizes = node.inputs, node.params["dimension_numbers"], node.params["slice_sizes"]
    rows: list[Dim] = [(Factor(size),) for size in indices.shape[:-1]]
    source, result = whole(table.shape), whole(node.outputs[0].shape)
    row_dims = _others(len(result), numbers.offset_dims)
    for dim, factors in zip(row_dims, rows, strict=True):
        result[dim] = factors
    for dim, paired in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        source[dim] = rows[paired]
    windows = _others(len(source), numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    for dim, offset in zip(windows, numbers.offset_dims, strict=True):
        if sizes[dim] == table.shape[dim]:
            source[dim] = result[offset] = (Factor(sizes[dim]),)
    free_rows = [row_dims[dim] for dim in _others(len(rows), numbers.start_indices_batching_dims)]
    for dim in numbers.start_index_map:
        if sizes[dim] == 1 < table.shape[dim]:
            lands = max(free_rows, key=node.outputs[0].shape.__getitem__, default=None)
            source[dim] = (Factor(table.shape[dim], Kind.REDUCED, picks=True, lands=lands, positional=True),)

    def on_tiles(tiles: Tiles, x: Any, at: Any) -> Sequence[Any]:
        local_sizes = tuple(
            x.shape[dim] if tiles.is_split(source[dim]) and dim in windows and size > 1 else size
            for dim, size in enumerate(sizes)
        )
        picked = [(i, dim) for i, dim in enumerate(numbers.start_index_map) if sizes[dim] == 1]
        picked = [(i, dim) for i, dim in picked if tiles.is_split(source[dim])]
        changes = {"slice_sizes": local_sizes, "unique_indices": False, "indices_are_sorted": False}
        if not picked:
            return tiles.run(x, at, **changes)
        columns, own = list(jnp.unstack(signed(at), axis=-1)), True
        for i, dim in picked:
            nearest = jnp.clip(columns[i], 0, table.shape[dim] - 1)
            local = nearest - jnp.asarray(tiles.start(source[dim][0]), nearest.dtype)
            own = own & (local >= 0) & (local < x.shape[dim])
            local = jnp.clip(local, 0, x.shape[dim] - 1)
            # The tile with the nearest row gives the fill value for an index that is out of range.
            columns[i] = jnp.where(nearest == columns[i], local, -1) if node.params["mode"] == _DROP else local
        (found,) = tiles.run(x, jnp.stack(columns, -1), **changes)
        return [or_nothing(lax.broadcast_in_dim(own, found.shape, row_dims), found)]

    return Factors([source, [*rows, ()]], [result], on_tiles)


@declare("scatter-add", writes=2, linear=slice(0, 3, 2), jumps=_indices)
@declare("scatter", writes=2, exact=True, jumps=_indices)
@declare("scatter-max scatter-min scatter-mul scatter-sub", writes=2, jumps=_indices)
def _scatter(node: Node) -> Factors:
    (table, indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
    combiner, indexed = _COMBINERS.get(node.name), numbers.scatter_dims_to_operand_dims
    if combiner != "sum" and jnp.issubdtype(table.dtype, jnp.complexfloating):
        combiner = None
    rows: list[Dim] = [(Factor(size, Kind.REDUCED, combiner),) if combiner else () for size in indices.shape[:-1]]
    target, given, extents = whole(table.shape), whole(updates.shape), [1] * len(table.shape)
    for dim, paired in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        target[dim] = rows[paired] = (Factor(table.shape[dim]),)
    for dim, factors in zip(_others(len(given), numbers.update_window_dims), rows, strict=True):
        given[dim] = factors
    windows = _others(len(target), numbers.inserted_window_dims, numbers.operand_batching_dims)
    for dim, window in zip(windows, numbers.update_window_dims, strict=True):
        extents[dim] = updates.shape[window]
        if extents[dim] == table.shape[dim]:
            target[dim] = given[window] = (Factor(extents[dim]),)
    for dim in indexed:
        target[dim] = target[dim] or (Factor(table.shape[dim], positional=True),)

    def on_tiles(tiles: Tiles, x: Any, at: Any, values: Any) -> Sequence[Any]:
        if combiner:
            values = tiles.masked(2, values, identity(combiner, values.dtype))
        mode, margins = node.params["mode"], [0] * x.ndim
        if any(target[dim][0].positional and tiles.is_split(target[dim]) for dim in indexed):
            columns = list(jnp.unstack(signed(at), axis=-1))
            for i, dim in enumerate(indexed):
                nearest = jnp.clip(columns[i], 0, table.shape[dim] - extents[dim])
                columns[i] = nearest if mode == _CLIP else columns[i]
                if target[dim][0].positional and tiles.is_split(target[dim]):
                    # A window may hang over the edge of the tile, into a margin that is then cut off.
                    margins[dim] = extents[dim] - 1
                    local = nearest + jnp.asarray(margins[dim] - tiles.start(target[dim][0]), nearest.dtype)
                    columns[i] = jnp.where(nearest == columns[i], local, -1)
            at, mode = jnp.stack(columns, -1), _DROP
        if any(margins):
            x = lax.pad(x, np.zeros((), x.dtype), [(margin, margin, 0) for margin in margins])
        if combiner == "sum":
            # The traced combiner is for the traced dtype, and partial sums may be held in a wider one.
            add = lax.scatter_add if node.name == "scatter-add" else lax.scatter_sub
            result = add(x, at, values, numbers, mode=mode)
        else:
            (result,) = tiles.run(x, at, values, mode=mode, unique_indices=False, indices_are_sorted=False)
        return [lax.slice(result, margins, np.subtract(x.shape, margins).tolist()) if any(margins) else result]

    return Factors([target, [*rows, ()], given], [target], on_tiles, addend=0 if combiner == "sum" else None)
