"""The update-sharding pass, from a jaxpr for one device to a function for a mesh."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from meshloom._compiler.batch_flow import follow_batch
from meshloom._compiler.buckets import bucket
from meshloom._compiler.callbacks import HeldErrors
from meshloom._compiler.collectives import Replicas
from meshloom._compiler.partials import find_partials
from meshloom._compiler.products import swap_products, transpose_less
from meshloom._compiler.rewrite import rewrite
from meshloom._compiler.safeguards import safeguard
from meshloom._compiler.specs import split_dim, spread_specs
from meshloom._compiler.tables import look_up_in_shards
from meshloom._compiler.tidy import cast_after_gathering, tidy
from meshloom._graph import jaxprs
from meshloom._graph.graph import Graph, prune
from meshloom._graph.replay import replay
from meshloom._layout.formats import Format

_LARGE_CONSTANT_BYTES = 2**20


@dataclass(frozen=True)
class ShardedStep:
    """A rewritten step on logical values, and what the pass has to say about it."""

    graph: Graph
    notes: tuple[str, ...]
    errors: HeldErrors

    def __call__(self, *values: Any) -> list[jax.Array]:
        return replay(self.graph, values)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The pass makes many objects and no garbage cycles, so full collections only make it grow faster than the step."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def shard_step(
    jaxpr: Any,
    inputs: Sequence[Format],
    is_batch: Sequence[bool],
    outputs: Sequence[Format | None],
    replicas: Replicas,
    *,
    layerwise: bool = False,
) -> ShardedStep:
    """`inputs` and `outputs` say how the jaxpr's arguments and results are stored."""
    graph = jaxprs.read(jaxpr)
    safeguard(graph, replicas.mesh)
    errors, notes = HeldErrors(graph), _constant_notes(graph)
    if replicas.count == 1:
        return ShardedStep(graph, tuple(notes), errors)

    dims = {
        value: dim
        for value, format, flag in zip(graph.inputs, inputs, is_batch, strict=True)
        if flag and (dim := split_dim(format.spec, replicas.axis)) is not None
    }
    swap_products(graph)
    prune(graph)
    flow = follow_batch(graph, dims, replicas.axis)
    if replicas.platform == "cpu":
        transpose_less(flow.sums, replicas.count)
    tidy(graph, flow.dims, layerwise=layerwise)
    partials = find_partials(graph, flow, layerwise=layerwise)
    stored = zip([*graph.outputs, *graph.inputs], [*outputs, *inputs], strict=True)
    specs = spread_specs(graph, {value: format.spec for value, format in stored if format}, flow.dims)
    graph = rewrite(graph, replicas, flow, partials, specs, layerwise)
    look_up_in_shards(graph, replicas, flow.dims)
    cast_after_gathering(graph)
    bucket(graph, replicas)

    if not flow.dims:
        notes.append(f"Nothing in the step has a batch dimension on {replicas.axis!r}, so XLA alone splits the work.")
    if flow.unknown:
        notes.append(f"Left to XLA, having no rule: {', '.join(sorted(flow.unknown))}.")
    if layerwise and not any(n.name == "all_gather" for node in graph.nodes for b in node.bodies for n in b.walk()):
        notes.append("No weights are stacked for a scan over layers, so 'layerwise' gathers them all at once.")
    return ShardedStep(graph, tuple(notes), errors)


def _constant_notes(graph: Graph) -> list[str]:
    constants = {id(v.constant): v for node in graph.nodes for v in node.reads() if v.constant is not None}
    return [
        f"The step closes over an array of shape {value.shape}, which every device holds whole. "
        "Put it in the state to have it sharded."
        for value in constants.values()
        if value.nbytes >= _LARGE_CONSTANT_BYTES
    ]
