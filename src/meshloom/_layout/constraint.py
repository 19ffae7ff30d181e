"""Constrain the layout of a value inside a step."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from meshloom._layout.formats import Format, Placed, from_bits, to_bits, to_partition_spec, to_spec
from meshloom._layout.layout import Layout, sharding_of, tiling_of, tiling_with_devices
from meshloom._layout.mesh import tracing_mesh
from meshloom._layout.tiling import REPLICATED, numbered


def shard(x: Any, layout: Layout) -> Any:
    """`x`, an array or a pytree of them, constrained to `layout`. Its gradient is constrained alike.

    The values never change, and the shape need not divide. Outside compiled code the array is moved.
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"shard takes a Layout, as in shard(x, Layout(mesh, ('data', None))), not {layout!r}.")
    leaves, structure = jax.tree.flatten(x)
    return jax.tree.unflatten(structure, list(map(_shard_array, leaves, [layout] * len(leaves))))


def _shard_array(x: Any, layout: Layout) -> Any:
    if isinstance(x, Placed):
        return layout.place(x)
    if not isinstance(x, jax.Array | np.ndarray):
        x = jnp.asarray(x)
    # A constant is no tracer, yet inside `jit` it has to be constrained, not moved.
    if isinstance(x, jax.core.Tracer) or isinstance(lax.iota(np.int32, 1), jax.core.Tracer):
        return _constrain(x, layout)
    format = Format.of(x.shape, x.dtype, sharding_of(layout, x.ndim))
    spec = tuple(() if x.shape[dim] % parts else format.spec[dim] for dim, parts in enumerate(format.parts))
    if spec != format.spec:
        warnings.warn(
            f"Outside compiled code JAX cannot split the shape {x.shape} into {format.parts} tiles, so the "
            "uneven dimensions stay whole. Call shard under jax.jit, or use layout.place or a Variable.",
            stacklevel=3,
        )
    return jax.device_put(x, replace(format, spec=spec).sharding)


def _constrain(x: Any, layout: Layout) -> jax.Array:
    sharding = _sharding_in_program(x, layout)
    format = Format.of(x.shape, x.dtype, sharding)
    if tracing_mesh.get() or format.stored.shape == format.bits.shape:
        return lax.with_sharding_constraint(x, sharding)
    # Here `x` may be a program's output, which JAX can only split evenly.
    gaps = [(0, full - size) for full, size in zip(format.stored.shape, format.bits.shape, strict=True)]
    padded = lax.with_sharding_constraint(jnp.pad(to_bits(x), gaps), sharding)
    return from_bits(lax.slice(padded, (0,) * padded.ndim, format.bits.shape), x.dtype)


def _sharding_in_program(x: Any, layout: Layout) -> NamedSharding:
    """The layout on the devices of the program being traced, which has one order of devices throughout."""
    mesh, inputs = tracing_mesh.get(), jax.typeof(x).sharding.mesh
    context = jax.sharding.get_abstract_mesh()
    if mesh and layout.mesh and layout.mesh != mesh and layout.mesh.shape == mesh.shape:
        layout = Layout(mesh, layout.spec)
    size = mesh.size if mesh else 0 if inputs.empty or inputs.size == 1 else inputs.size
    if size and layout.mesh is None:
        sharding = sharding_of(_in_program_order(layout, size), x.ndim, mesh)
        if mesh is None:
            sharding = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
    else:
        sharding = sharding_of(layout, x.ndim, mesh)
    if mesh and set(sharding.mesh.devices.flat) != set(mesh.devices.flat):
        raise ValueError(f"{layout!r} is on other devices than the step, which runs on {mesh!r}.")
    if not context.manual_axes:
        return sharding
    # Per-replica code already sees one slice along its manual axes.
    spec = to_spec(sharding.spec, x.ndim)
    spec = tuple(tuple(axis for axis in axes if axis not in context.manual_axes) for axes in spec)
    if not {axis for axes in spec for axis in axes} <= set(context.axis_names):
        raise ValueError(f"In per-replica code, {layout!r} must follow the mesh's axes {context.axis_names}.")
    return NamedSharding(context, to_partition_spec(spec))


def _in_program_order(layout: Layout, size: int) -> Layout:
    """An XLA form that a program on `size` devices can hold: the same tiles, on other devices if need be."""
    if tiling_of(layout).kind == REPLICATED:
        return layout.partial_tile(np.arange(size))
    tiling = tiling_with_devices(layout)
    if sorted(tiling.devices) != list(range(size)):
        raise ValueError(
            f"{layout!r} must use each of the devices 0 to {size - 1} that the step runs on: JAX cannot "
            "constrain a value to some of them. Layout.partial_tile lets the others hold copies."
        )
    if tiling.axes_in_order():
        return layout
    return Layout.partial_tile(numbered(tiling.holders().shape))
