"""Trace a function once for all replicas.

The replicas are a `vmap` over a leading dimension that is split over "data". It is compiled like any
other program, so model axes need nothing special, and a `psum` is a sum over that dimension.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from meshloom._base.paths import flatten_with_paths
from meshloom._layout.mesh import Mesh, tracing_for
from meshloom._state.cell import Cell
from meshloom._state.outline import Outline, is_array, is_copy, is_variable, take_arrays
from meshloom._state.replicas import AXIS, ReplicaScope, agree, varies
from meshloom._state.scope import current_scope
from meshloom._state.updates import as_array
from meshloom._state.variable import backing_of, copy_holding


def run_replicas(fn: Callable[..., Any], mesh: Mesh, args: Any, kwargs: Any) -> Any:
    """Traced: the whole of a replicated call, in the current scope."""
    parent = current_scope()
    if isinstance(parent, ReplicaScope):
        raise ValueError("replicate cannot be nested. Inside it, call the inner function directly.")
    count = mesh.shape[AXIS]
    paths, leaves, structure = flatten_with_paths({"args": args, "kwargs": kwargs}, is_variable)
    slices = {
        index: _by_replica(_cut(as_array(leaf), count, paths[index]), mesh)
        for index, leaf in enumerate(leaves)
        if is_array(leaf) and np.ndim(leaf)
    }
    outlines: list[Outline] = []
    written: list[Cell] = []

    def one_replica(slices: dict[int, jax.Array]) -> Any:
        scope = ReplicaScope(parent, count)
        own = structure.unflatten(slices.get(index, _local(leaf, scope)) for index, leaf in enumerate(leaves))
        with scope.entered(), tracing_for(mesh):
            result = fn(*own["args"], **own["kwargs"])
        outlines.append(take_arrays(result)[1])
        written.extend(scope.written)
        rows, shared = _sort_results(result, _carried(args, result), scope)
        local = [value for cell, value in scope.written.items() if cell.per_replica]
        mirrored = [value for cell, value in scope.written.items() if not cell.per_replica]
        return (rows, local), (shared, mirrored)

    mapped = jax.vmap(one_replica, axis_name=AXIS, axis_size=count, out_axes=(0, None))
    per_replica, (shared, mirrored) = mapped(slices)
    rows, local = jax.tree.map(lambda rows: _by_replica(rows, mesh), per_replica)
    for cell in written:
        assert parent is not None  # Without one, the write itself was refused.
        parent.write(cell, (local if cell.per_replica else mirrored).pop(0))
    arrays = rows | shared
    return outlines[0].fill([arrays[index] for index in sorted(arrays)])


def _cut(array: Any, replicas: int, path: str) -> jax.Array:
    if len(array) % replicas:
        raise ValueError(
            f"replicate cannot split {path!r}, of shape {array.shape}, equally among {replicas} replicas. "
            f"Pad its first dimension to a multiple of {replicas}, or close over it to give each all of it."
        )
    return jnp.reshape(array, (replicas, len(array) // replicas, *array.shape[1:]))


def _by_replica(rows: jax.Array, mesh: Mesh) -> jax.Array:
    spec = PartitionSpec(AXIS, *[PartitionSpec.UNCONSTRAINED] * (rows.ndim - 1))
    return lax.with_sharding_constraint(rows, NamedSharding(mesh.jax_mesh, spec))


def _local(leaf: Any, scope: ReplicaScope) -> Any:
    """A copy of an on-read variable with only this replica's row. Any other leaf as it is."""
    if is_copy(leaf) and (copy := backing_of(leaf)).has_rows(np.shape(copy.leaf)):
        return copy_holding(copy.options, scope.own_row(copy.leaf))
    return leaf


def _sort_results(result: Any, carried: set[int], scope: ReplicaScope) -> tuple[dict[int, Any], dict[int, Any]]:
    """By leaf number, the arrays that come back a row a replica, and those that come back once."""
    rows, shared = {}, {}
    paths, leaves, _ = flatten_with_paths(result, is_variable)
    for index, leaf in enumerate(leaves):
        what = f"The result {paths[index]!r}"
        if is_copy(leaf) and leaf.synchronization == "on_read":
            rows[index] = backing_of(_local(leaf, scope)).leaf
        elif is_copy(leaf):
            value = backing_of(leaf).leaf
            shared[index] = agree(value, leaf.aggregation, what) if varies(value) else value
        elif is_array(leaf) and index in carried:
            if varies(leaf):
                raise ValueError(
                    f"{what} is part of the state, but has a different value on each replica. Reduce it "
                    "with jax.lax.pmean(value, 'data'), or make it an on_read Variable."
                )
            shared[index] = leaf
        elif is_array(leaf):
            rows[index] = leaf
    return rows, shared


def _carried(args: Any, result: Any) -> set[int]:
    """The plain scalars, such as an optimizer's count, of a state that `fn` takes first and returns first."""
    leaves, structure = jax.tree.flatten(args[0] if args else None, is_variable)
    candidates = [result, *result[:1]] if isinstance(result, tuple | list) else [result]
    if any(map(is_variable, leaves)) and structure in [jax.tree.structure(c, is_variable) for c in candidates]:
        return {index for index, leaf in enumerate(leaves) if is_array(leaf) and not np.ndim(leaf)}
    return set()
