"""From a layout of either form to JAX's sharding."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from meshloom._layout.formats import Spec, to_partition_spec, to_spec
from meshloom._layout.mesh import Mesh, auto_mesh
from meshloom._layout.tiling import REPLICATED, Tiling
from meshloom._layout.xla_forms import Tiled, tiling_of


def tiling_with_devices(layout: Tiled, mesh: Mesh | None = None) -> Tiling:
    """The tiling, with "all devices" spelled out."""
    if tiling_of(layout).is_manual:
        raise ValueError(
            f"{layout!r} is manual, which JAX cannot express as a sharding: the program decides what each "
            "device holds. Write that part with meshloom.replicate or jax.shard_map."
        )
    if tiling_of(layout).kind != REPLICATED:
        return tiling_of(layout)
    mesh = layout.mesh or mesh
    return Tiling.of(np.arange(mesh.size if mesh else jax.device_count()), partial=True)


def check_rank(layout: Tiled, ndim: int) -> None:
    if len(layout.tile_counts) > ndim:
        raise ValueError(
            f"{layout!r} is for {len(layout.tile_counts)} dimensions, but the array has {ndim}. "
            "Give one entry for each dimension."
        )


def spec_on(layout: Tiled, mesh: Mesh) -> Spec | None:
    """An XLA form as splits over the axes of `mesh`, if there are such."""
    tiling = tiling_with_devices(layout, mesh)
    return tiling.spec_on(mesh.shape) if max(tiling.devices) < mesh.size else None


def sharding_of(layout: Tiled, ndim: int, mesh: Mesh | None = None) -> NamedSharding:
    """The sharding of an array of `ndim` dimensions, whether or not its shape divides."""
    check_rank(layout, ndim)
    if layout.mesh is not None:
        return _named_sharding(layout.mesh.jax_mesh, to_spec(layout.spec, 0), ndim)
    if mesh is not None and (spec := spec_on(layout, mesh)) is not None:
        return _named_sharding(mesh.jax_mesh, spec, ndim)
    tiling = tiling_with_devices(layout, mesh)
    pool = mesh.devices.ravel() if mesh else np.array(jax.devices())
    if max(tiling.devices) >= len(pool):
        owner = f"the mesh {mesh}" if mesh else "the job"
        raise ValueError(
            f"{layout!r} names device {max(tiling.devices)}, but {owner} has only devices 0 to {len(pool) - 1}."
        )
    # Arrays can meet in one JAX program only if their meshes list the devices in the same order.
    if found := tiling.axes_in_order():
        axes, spec = found
        devices = pool[sorted(tiling.devices)].reshape(list(axes.values()))
        return _named_sharding(auto_mesh(devices, tuple(axes)), spec, ndim)
    names = [f"tile{dim}" for dim in range(len(tiling.counts))]
    jax_mesh = auto_mesh(pool[tiling.holders()], (*names, "copy"))
    return _named_sharding(jax_mesh, tuple((name,) for name in names), ndim)


def read_spec(spec: Any, mesh: Mesh, *, optional: tuple[str, ...] = ()) -> Spec:
    """A checked tuple of axes for each dimension. `mesh` may lack the `optional` axes."""
    entries = () if spec is None else (spec,) if isinstance(spec, str) else spec
    example = "A layout gives each dimension a mesh axis, a tuple of axes or None, as in ('data', None)."
    if not isinstance(entries, tuple | list | PartitionSpec):
        raise ValueError(f"{spec!r} is not a layout. {example}")
    splits = [() if e is None else tuple(e) if isinstance(e, tuple | list) else (e,) for e in entries]
    used = [axis for axes in splits for axis in axes]
    for axis in used:
        if not isinstance(axis, str) or (axis not in mesh.shape and axis not in optional):
            raise ValueError(
                f"The layout {spec!r} names the axis {axis!r}, but the mesh {mesh} has only "
                f"{', '.join(map(repr, mesh.shape))}. {example}"
            )
        if used.count(axis) > 1:
            raise ValueError(f"The layout {spec!r} uses the axis {axis!r} twice. An axis can split only once.")
    return tuple(tuple(axis for axis in axes if axis in mesh.shape) for axes in splits)


def _named_sharding(mesh: jax.sharding.Mesh, spec: Spec, ndim: int) -> NamedSharding:
    return NamedSharding(mesh, to_partition_spec(to_spec(spec, ndim)))
