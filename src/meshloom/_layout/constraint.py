"""Constrain the layout of a value inside a step."""

import math
import os
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from meshloom._base.axes import axes_text
from meshloom._layout.cores import finer_axes, finer_mesh, numbering_text, on_cores
from meshloom._layout.formats import Format, Placed, axes_in, from_bits, to_bits, to_partition_spec, to_spec
from meshloom._layout.layout import Layout
from meshloom._layout.mesh import Mesh, tracing_mesh, tracing_rows
from meshloom._layout.shardings import check_rank, sharding_of, tiling_with_devices
from meshloom._layout.tiling import REPLICATED, numbered
from meshloom._layout.xla_forms import tiling_of

Tree = TypeVar("Tree")


@dataclass
class Remarks:
    """What the calls of `shard` in a traced function need from its program, and have to tell its user."""

    finer: bool = False
    """Whether the program has to run on the finer mesh."""
    notes: list[str] = field(default_factory=list)


_remarks: ContextVar[Remarks | None] = ContextVar("meshloom_remarks", default=None)


@contextmanager
def collecting(remarks: Remarks) -> Iterator[None]:
    token = _remarks.set(remarks)
    try:
        yield
    finally:
        _remarks.reset(token)


def shard(x: Tree, layout: Layout) -> Tree:
    """Say where a value inside a step should be. Its gradient is placed alike.

    The values never change, and the shape need not divide. Outside compiled code the array is moved.

    Args:
        x: An array, or a pytree of arrays.
        layout: Where the tiles go. An XLA form numbers either all the devices of the step's mesh, or the cores of
            one replica; in the second case every replica lays out its own rows that way.

    Returns:
        The same values, in the same pytree.

    Raises:
        ValueError: The layout has more dimensions than an array, or names devices that the step does not run on.

    Example:
        ```python
        import jax
        import numpy as np
        import meshloom as ml

        mesh = ml.Mesh("data:2,model:2")
        double = jax.jit(lambda x: ml.shard(2 * x, ml.Layout(mesh, ("data", "model"))))
        assert double(np.ones((4, 6))).addressable_shards[0].data.shape == (2, 3)
        ```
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
    if tracing_mesh.get() or not format.is_padded:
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
        axes = mesh.shape if mesh else inputs.shape
        sharding = _in_each_replica(layout, x.ndim, axes, mesh) or _on_all_devices(layout, x.ndim, axes, mesh)
    else:
        sharding = sharding_of(layout, x.ndim, mesh)
    if mesh and layout.mesh and set(layout.mesh.devices.flat) != set(mesh.devices.flat):
        raise ValueError(f"{layout!r} is on other devices than the step, which runs on {mesh!r}.")
    if not context.manual_axes:
        return sharding
    # Per-replica code already sees one slice along its manual axes.
    spec = to_spec(sharding.spec, x.ndim)
    spec = tuple(tuple(axis for axis in axes if axis not in context.manual_axes) for axes in spec)
    if not axes_in(spec) <= set(context.axis_names):
        raise ValueError(f"In per-replica code, {layout!r} must follow the mesh's axes {context.axis_names}.")
    return NamedSharding(context, to_partition_spec(spec))


def _in_each_replica(layout: Layout, ndim: int, axes: Mapping[str, int], mesh: Mesh | None) -> NamedSharding | None:
    """None unless the form numbers one replica's cores. With no `mesh`, the program is a plain `jit`."""
    tiling = tiling_of(layout)
    rows = tracing_rows.get() if mesh else ("data",) * ("data" in axes)
    # A plain `jit` is not tied to the axes of its inputs, so it can hold any form that is on all the devices.
    if (found := on_cores(tiling, axes, rows)) is None or (
        not mesh and len(tiling.devices) == math.prod(axes.values())
    ):
        return None
    check_rank(layout, ndim)
    spec: list[Any] = list(to_spec(found.spec, ndim))
    has_copies = tiling.holders().shape[-1] > 1 or not found.spec
    if rows and not has_copies:
        # Every core has its tile, so the replicas' rows may stay on whichever other dimension has them.
        spec = [entry or PartitionSpec.UNCONSTRAINED for entry in spec]
    if spec and spec[0] is not PartitionSpec.UNCONSTRAINED:
        spec[0] = (*rows, *spec[0])
    if remarks := _remarks.get():
        remarks.finer |= found.finer
        remarks.notes += [f"{layout!r} at {_caller()} {found.shortfall}"] if found.shortfall else []
    partition = PartitionSpec(*(None if entry == () else entry for entry in spec))
    if mesh:
        return NamedSharding(finer_mesh(mesh.jax_mesh) if found.finer else mesh.jax_mesh, partition)
    axes = finer_axes(axes) if found.finer else axes
    return NamedSharding(AbstractMesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes)), partition)


def _caller() -> str:
    """The line that called `shard`."""
    frame, line = next(pair for pair in traceback.walk_stack(None) if pair[0].f_code.co_filename != __file__)
    return f"{frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)}:{line} ({frame.f_code.co_name})"


def _on_all_devices(layout: Layout, ndim: int, axes: Mapping[str, int], mesh: Mesh | None) -> NamedSharding:
    sharding = sharding_of(_in_program_order(layout, axes), ndim, mesh)
    return sharding if mesh else NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)


def _in_program_order(layout: Layout, axes: Mapping[str, int]) -> Layout:
    """An XLA form that a program on a mesh of `axes` can hold: the same tiles, on other devices if need be."""
    size = math.prod(axes.values())
    if tiling_of(layout).kind == REPLICATED:
        return layout.partial_tile(np.arange(size))
    tiling = tiling_with_devices(layout)
    if sorted(tiling.devices) != list(range(size)):
        raise ValueError(
            f"{layout!r} does not fit the mesh {axes_text(axes)} that the step runs on. {numbering_text(axes)} "
            "Layout.partial_tile lets some of them hold copies."
        )
    if tiling.axes_in_order():
        return layout
    return Layout.partial_tile(numbered(tiling.holders().shape))
