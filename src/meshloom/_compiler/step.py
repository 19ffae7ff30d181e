"""A compiled step as a function of the buffers on a mesh."""

from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from meshloom._compiler.embeddings.in_place import written_in_place
from meshloom._compiler.module import Module
from meshloom._graph.graph import Value
from meshloom._graph.replay import replay
from meshloom._layout.formats import Format, from_bits, to_bits, to_partition_spec


class ShardedStep(Module):
    """A module that has been through all the passes."""

    def __call__(self, *buffers: Any) -> list[jax.Array]:
        """Traced: from the buffers of the arguments to those of the results."""
        # A `shard_map` cannot close over a reference, or over an array that is on a mesh already.
        reads = [*self.graph.outputs, *(value for node in self.graph.nodes for value in node.reads())]
        closed = {id(v.constant): v.constant for v in reads if isinstance(v.constant, jax.Array | jax.Ref)}
        references = [key for key, constant in closed.items() if isinstance(constant, jax.Ref)]

        def on_device(tiles: list[Any], given: list[Any]) -> tuple[list[Any], list[Any]]:
            local = {key: jax.new_ref(x) if key in references else x for key, x in zip(closed, given, strict=True)}
            known = {value: local[id(value.constant)] for value in reads if id(value.constant) in local}
            values = [from_bits(tile, port.format.dtype) for tile, port in zip(tiles, self.inputs, strict=True)]
            results = replay(self.graph, values, known)
            ends = zip(results, self.outputs, written_in_place(self.graph), strict=True)
            stored = [tile if is_stored else _stored(tile, port.format) for tile, port, is_stored in ends]
            return stored, [local[key][...] for key in references]

        inputs, outputs = ([to_partition_spec(x.format.spec) for x in ports] for ports in (self.inputs, self.outputs))
        whole = PartitionSpec()
        run = jax.shard_map(
            on_device, mesh=self.axes.mesh, in_specs=(inputs, whole), out_specs=(outputs, whole), check_vma=False
        )
        # A step may turn 64-bit types on for a part of itself, and their moves need them too.
        with jax.enable_x64() if any(map(_is_64_bit, reads)) else nullcontext():
            results, contents = run(list(buffers), [x[...] if key in references else x for key, x in closed.items()])
        for key, content in zip(references, contents, strict=True):
            closed[key][...] = content
        return results

    def finish(self, outputs: Any) -> None:
        """Wait for a call of a step that calls the host, and raise what its callbacks raised."""
        jax.block_until_ready(outputs)
        if self.errors is not None:
            self.errors.release(self.axes.mesh)


def _is_64_bit(value: Value) -> bool:
    return str(value.dtype) in ("float64", "int64", "uint64", "complex128")


def _stored(value: Any, format: Format) -> Any:
    """A tile as it is kept: a plain array, with zeros for padding."""
    tile = to_bits(value)
    for dim, (size, axes) in enumerate(zip(format.shape, format.spec, strict=True)):
        if format.stored.shape[dim] > size:
            at = lax.broadcasted_iota(np.int32, tile.shape, dim) + lax.axis_index(axes) * tile.shape[dim]
            tile = lax.select(at < size, tile, lax.full_like(tile, 0))
    return tile
