"""Number the rows that a step touches. These functions are traced into the graph."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._graph.graph import Node, Shape
from meshloom._graph.rules.indexing import signed


def row_ids(scatter: Node, lead: Shape, indices: jax.Array) -> jax.Array:
    """The row that each update goes to, or the number of rows if it is dropped. `indices` may be stacked."""
    numbers, shape = scatter.params["dimension_numbers"], indices.shape[:-1]
    stacked = indices.ndim - len(scatter.inputs[1].shape)
    columns = dict(zip(numbers.scatter_dims_to_operand_dims, jnp.unstack(signed(indices), axis=-1), strict=True))
    for dim, paired in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        columns[dim] = lax.broadcasted_iota(np.int32, shape, stacked + paired)
    ids, inside = jnp.zeros(shape, np.int32), jnp.ones(shape, bool)
    for dim, column in columns.items():
        nearest = jnp.clip(column, 0, lead[dim] - 1 if dim < len(lead) else 0)
        ids += nearest.astype(np.int32) * math.prod(lead[dim + 1 :])
        inside &= nearest == column
    return ids if scatter.params["mode"] == lax.GatherScatterMode.CLIP else jnp.where(inside, ids, math.prod(lead))


def as_rows(scatter: Node, rest: Shape, updates: jax.Array) -> jax.Array:
    """The updates, which may be stacked, with a row for each of `row_ids`."""
    stacked = updates.shape[: updates.ndim - len(scatter.inputs[2].shape)]
    windows = [len(stacked) + dim for dim in scatter.params["dimension_numbers"].update_window_dims]
    moved = jnp.moveaxis(updates, windows, range(updates.ndim - len(windows), updates.ndim))
    return moved.reshape(*stacked, *scatter.inputs[1].shape[:-1], *rest)


def merge(rows: int, search: str, *groups: jax.Array) -> list[jax.Array]:
    """Each id once, and then for each group the places of its ids among those. A dropped id has no place.

    The first result has an element more than there are ids. That one, and every other spare one, is `rows`.
    """
    ids = jnp.concatenate([group.ravel() for group in groups])
    # XLA:CPU sorts one array several times as fast as two.
    ordered = lax.sort(ids, is_stable=False)
    places = jnp.searchsorted(ordered, ids, method=search)
    places = jnp.where(ids < rows, places, ids.size + 1).astype(np.int32)
    repeats = jnp.pad(ordered[1:] == ordered[:-1], (1, 0))
    different = jnp.append(jnp.where(repeats, rows, ordered), np.int32(rows))
    pieces = lax.split(places, [group.size for group in groups])
    return [different, *(piece.reshape(group.shape) for piece, group in zip(pieces, groups, strict=True))]


def coordinates(ids: jax.Array, lead: Sequence[int]) -> tuple[jax.Array, ...]:
    """The index of each id on each dimension. That on the first is too large if the id is."""
    found = []
    for size in lead[:0:-1]:
        ids, index = jnp.divmod(ids, size)
        found.append(index)
    return ids, *found[::-1]


def take_rows(lead: Shape, table: jax.Array, ids: jax.Array) -> jax.Array:
    """An id that is too large gets some row of the table."""
    return jnp.asarray(table).at[coordinates(ids, lead)].get(mode="clip", wrap_negative_indices=False)


def scatter_rows(scatter: Node, rows: jax.Array, places: jax.Array, updates: jax.Array) -> jax.Array:
    change = rows.at[places].add if scatter.name == "scatter-add" else rows.at[places].set
    return change(updates, mode="drop", wrap_negative_indices=False)
