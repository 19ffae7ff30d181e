"""An on-read variable is stored as a row a replica. These go between the rows and the value as read.

Each works on NumPy arrays and on traced ones alike.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom._layout.dispatch import jit_to
from meshloom._layout.formats import Format
from meshloom._state.replicas import AXIS


def combine(rows: Any, aggregation: str) -> Any:
    if aggregation == "none":
        raise ValueError(
            "An on_read variable with aggregation 'none' has no single value outside replicate. Read its "
            ".components, or create it with aggregation='sum', 'mean' or 'only_first_replica'."
        )
    if aggregation == "only_first_replica":
        return rows[0, ...]
    narrow = jnp.issubdtype(rows.dtype, jnp.floating) and rows.dtype.itemsize < 4
    total = rows.sum(0, dtype=np.float32 if narrow else rows.dtype)
    return _library(rows).asarray(total / len(rows) if aggregation == "mean" else total).astype(rows.dtype)


def copies(value: Any, replicas: int) -> Any:
    return _library(value).broadcast_to(value, (replicas, *value.shape))


def spread(value: Any, aggregation: str, replicas: int) -> Any:
    """Rows that `combine` to `value`."""
    rows = copies(value, replicas)
    if aggregation != "sum":
        return rows
    if not jnp.issubdtype(value.dtype, jnp.integer):
        return (rows / replicas).astype(value.dtype)
    order = np.arange(replicas, dtype=value.dtype).reshape(-1, *[1] * value.ndim)
    return rows // replicas + (order < rows % replicas).astype(value.dtype)


def replica_parts(value: Any, format: Format) -> tuple[Any, ...] | None:
    """The part of `value` that each replica holds, or None if each holds all of it."""
    for dim, axes in enumerate(format.spec):
        if AXIS in axes:
            tiles = np.arange(format.shape[dim]) // max(format.tile_shape[dim], 1)
            holders = np.unravel_index(tiles, [format.mesh.shape[axis] for axis in axes])[axes.index(AXIS)]
            before = (slice(None),) * dim
            return tuple(value[(*before, holders == replica)] for replica in range(format.mesh.shape[AXIS]))
    return None


def without_rows(format: Format) -> Format:
    return Format(format.shape[1:], format.dtype, format.mesh, format.spec[1:])


@lru_cache(maxsize=256)
def combiner(aggregation: str, old: Format, new: Format) -> Callable[[jax.Array], jax.Array]:
    """`combine`, compiled from buffer to buffer."""
    return jit_to(new, lambda rows: new.pack(combine(old.unpack(rows), aggregation)))


@lru_cache(maxsize=256)
def spreader(aggregation: str, old: Format, new: Format) -> Callable[[jax.Array], jax.Array]:
    """`spread`, compiled from buffer to buffer."""
    return jit_to(new, lambda value: new.pack(spread(old.unpack(value), aggregation, new.shape[0])))


def _library(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np
