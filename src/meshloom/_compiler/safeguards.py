"""Keep operations away from the splits for which XLA's partitioner computes something else, or aborts."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from meshloom._compiler.batch_rules import SCATTERS
from meshloom._graph.graph import Graph, Node, Value

Run = Callable[..., Sequence[Any]]


def safeguard(graph: Graph, mesh: jax.sharding.Mesh) -> None:
    for node in graph.walk():
        if node.name in _GUARDS and node.run is not None:
            node.run = guarded(node, node.run, mesh)


def guarded(node: Node, run: Run, mesh: jax.sharding.Mesh) -> Run:
    return run if mesh.size == 1 else _GUARDS[node.name](node, run, mesh)


def _dynamic_slice(node: Node, run: Run, mesh: jax.sharding.Mesh) -> Run:
    """If the piece is split, XLA clamps each device's start instead of the piece's."""
    arrays = 2 if node.name == "dynamic_update_slice" else 1
    piece = node.inputs[1] if arrays == 2 else node.outputs[0]
    limits = [whole - part for whole, part in zip(node.inputs[0].shape, piece.shape, strict=True)]

    def clamped(start: Any, value: Value, limit: int) -> Any:
        limit = min(limit, jnp.iinfo(value.dtype).max)
        if value.constant is not None and 0 <= value.constant <= limit:
            return start
        return jnp.clip(start, 0, limit)

    return lambda *xs: run(*xs[:arrays], *map(clamped, xs[arrays:], node.inputs[arrays:], limits))


def _slice(node: Node, run: Run, mesh: jax.sharding.Mesh) -> Run:
    """A strided slice that leaves a device with nothing to take comes from the wrong place."""
    strides = zip(node.params["strides"] or (), node.outputs[0].shape, strict=False)
    dims = [dim for dim, (stride, size) in enumerate(strides) if stride > 1 and size < mesh.size]
    return _whole_throughout(run, dims, mesh)


def _pool_gradient(node: Node, run: Run, mesh: jax.sharding.Mesh) -> Run:
    """Windows that overlap across two devices lose part of their gradient."""
    windows = zip(node.params["window_dimensions"], node.params["window_strides"], strict=True)
    return _whole_throughout(run, [dim for dim, (size, stride) in enumerate(windows) if size > stride], mesh)


def _convolution(node: Node, run: Run, mesh: jax.sharding.Mesh) -> Run:
    """With a kernel that is split in space, XLA adds up the devices that hold the same piece too.

    It also misplaces the pieces of a split image that is spread out, as in a transposed convolution.
    """
    left, right, out = (spec[2:] for spec in node.params["dimension_numbers"])
    spread = [i for i, factor in enumerate(node.params["lhs_dilation"]) if factor > 1]

    def convolve(image: Any, kernel: Any) -> list[Any]:
        (result,) = run(_whole(image, [left[i] for i in spread], mesh), _whole(kernel, right, mesh))
        return [_whole(result, [out[i] for i in spread], mesh)]

    return convolve


def _fft(node: Node, run: Run, mesh: jax.sharding.Mesh) -> Run:
    """XLA aborts on most splits of a transformed dimension."""
    rank = len(node.inputs[0].shape)
    return _whole_throughout(run, range(rank - len(node.params["fft_lengths"]), rank), mesh)


def _pad(node: Node, run: Run, mesh: jax.sharding.Mesh) -> Run:
    """Spreading a split dimension out, as the gradient of a strided slice does, may misplace it or abort."""
    config = node.params["padding_config"]
    return _whole_throughout(run, [dim for dim, (_, _, gap) in enumerate(config) if gap], mesh)


def _scatter(node: Node, run: Run, mesh: jax.sharding.Mesh) -> Run:
    """If the updates are split unevenly, XLA scatters their padding too."""
    numbers = node.params["dimension_numbers"]

    def scatter(target: Any, indices: Any, updates: Any, **changes: Any) -> Sequence[Any]:
        uneven = [
            dim
            for dim, size in enumerate(indices.shape[:-1])
            if size % mesh.size and dim not in numbers.scatter_indices_batching_dims
        ]
        indexed = [dim for dim in range(jnp.ndim(updates)) if dim not in numbers.update_window_dims]
        indices = _whole(_as_int32(indices, max(jnp.shape(target), default=0)), uneven, mesh)
        return run(target, indices, _whole(updates, [indexed[dim] for dim in uneven], mesh), **changes)

    return scatter


def _as_int32(indices: Any, extent: int) -> Any:
    """In JAX 0.10, XLA aborts if it has to pad other indices, such as those of a sort's gradient."""
    given, limit = np.iinfo(indices.dtype), int(np.iinfo(np.int32).max)
    if given.dtype == np.int32 or extent >= limit:
        return indices
    return jnp.clip(indices, max(given.min, -limit), min(given.max, limit)).astype(np.int32)


def _whole_throughout(run: Run, dims: Container[int], mesh: jax.sharding.Mesh) -> Run:
    return lambda *arrays: [_whole(result, dims, mesh) for result in run(*(_whole(x, dims, mesh) for x in arrays))]


def _whole(array: Any, dims: Container[int], mesh: jax.sharding.Mesh) -> Any:
    """Keep `dims` from being split, and leave the other dimensions to XLA."""
    inner = jax.sharding.get_abstract_mesh()
    if not dims or not jnp.ndim(array) or len(inner.manual_axes) == len(mesh.axis_names):
        return array
    spec = PartitionSpec(*(None if dim in dims else PartitionSpec.UNCONSTRAINED for dim in range(array.ndim)))
    return lax.with_sharding_constraint(array, NamedSharding(inner if inner.manual_axes else mesh, spec))


_GUARDS: dict[str, Callable[[Node, Run, jax.sharding.Mesh], Run]] = {
    **dict.fromkeys(SCATTERS, _scatter),
    "conv_general_dilated": _convolution,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_slice,
    "fft": _fft,
    "pad": _pad,
    "select_and_scatter_add": _pool_gradient,
    "slice": _slice,
}
