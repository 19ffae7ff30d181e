"""The compiler's passes in order, from a jaxpr for one device to a function of the buffers on a mesh."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from meshloom._base.paths import quoted
from meshloom._compiler.backends.workarounds import move_as_bits
from meshloom._compiler.embeddings import shards as tables
from meshloom._compiler.embeddings.in_place import write_after_reads, written_in_place
from meshloom._compiler.embeddings.updates import update_rows
from meshloom._compiler.lower.collectives import Links, Transfer
from meshloom._compiler.lower.lowering import lower
from meshloom._compiler.lower.operations import OnTiles
from meshloom._compiler.place import experts
from meshloom._compiler.place.demands import find_demands
from meshloom._compiler.place.partials import find_partials
from meshloom._compiler.place.partition import Findings, Roles, Wish
from meshloom._compiler.place.propagation import Start, propagate
from meshloom._compiler.place.reshard import COLLECTIVES
from meshloom._compiler.place.stages import find_stages
from meshloom._compiler.prepare.callbacks import HeldErrors
from meshloom._compiler.prepare.products import multiply_as_matrices, swap_products
from meshloom._compiler.prepare.recompute import recompute
from meshloom._compiler.prepare.slicing import clamp_starts, separate_reads
from meshloom._compiler.prepare.tidy import hoist_reshapes, tidy
from meshloom._compiler.prepare.two_steps import stage
from meshloom._compiler.report.hlo import LABEL, Planned
from meshloom._compiler.report.notes import constant_notes, placement_notes, refuse_bare_kernels, strategy_notes
from meshloom._compiler.schedule.buckets import bucket
from meshloom._compiler.schedule.layerwise import gather_by_layer
from meshloom._compiler.schedule.pipeline.schedule import schedule
from meshloom._compiler.schedule.running_sums import add_in_place
from meshloom._graph import jaxprs
from meshloom._graph.graph import Graph, Value, prune
from meshloom._graph.lines import source_line
from meshloom._graph.placement import Placement, Sizes, is_contiguous, named, parts
from meshloom._graph.replay import replay
from meshloom._graph.rules.manual import USER_COLLECTIVES
from meshloom._graph.unchanged import find_unchanged
from meshloom._layout.formats import Format, from_bits, to_bits, to_partition_spec
from meshloom._layout.mesh import compiling_for


@dataclass(frozen=True)
class Port:
    """An argument or a result of a step."""

    format: Format
    leaf: str | None = None
    """Its path, if it is part of the state or the batch."""
    stored: frozenset[str] = frozenset()
    """The axes that split it only to save memory."""
    is_batch: bool = False

    def describe(self) -> str:
        return quoted(self.leaf, "the input") if self.leaf else "an input"


@dataclass(frozen=True)
class ShardedStep:
    """The program of each device, and what the compiler has to say about it."""

    mesh: jax.sharding.Mesh
    graph: Graph
    inputs: Sequence[Format]
    outputs: Sequence[Format]
    unchanged: frozenset[int]
    """The results that are simply the argument in the same position."""
    planned: Sequence[Planned]
    """The collectives, by the number in their label."""
    notes: tuple[str, ...]
    errors: HeldErrors | None
    calls_host: bool
    bubble: float | None = None
    """If there are stages, the share of their time that they wait."""

    def __call__(self, *buffers: Any) -> list[jax.Array]:
        """Traced: from the buffers of the arguments to those of the results."""
        # A `shard_map` cannot close over a reference, or over an array that is on a mesh already.
        reads = [*self.graph.outputs, *(value for node in self.graph.nodes for value in node.reads())]
        closed = {id(v.constant): v.constant for v in reads if isinstance(v.constant, jax.Array | jax.Ref)}
        references = [key for key, constant in closed.items() if isinstance(constant, jax.Ref)]

        def on_device(tiles: list[Any], given: list[Any]) -> tuple[list[Any], list[Any]]:
            local = {key: jax.new_ref(x) if key in references else x for key, x in zip(closed, given, strict=True)}
            known = {value: local[id(value.constant)] for value in reads if id(value.constant) in local}
            values = [from_bits(tile, format.dtype) for tile, format in zip(tiles, self.inputs, strict=True)]
            results = replay(self.graph, values, known)
            ends = zip(results, self.outputs, written_in_place(self.graph), strict=True)
            stored = [tile if is_stored else _stored(tile, format) for tile, format, is_stored in ends]
            return stored, [local[key][...] for key in references]

        inputs, outputs = ([to_partition_spec(f.spec) for f in formats] for formats in (self.inputs, self.outputs))
        whole = PartitionSpec()
        run = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=(inputs, whole), out_specs=(outputs, whole), check_vma=False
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
            self.errors.release(self.mesh)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The passes make many objects and no garbage cycles, so full collections only make them slower than linear."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def shard_step(
    jaxpr: Any,
    mesh: jax.sharding.Mesh,
    roles: Roles,
    inputs: Sequence[Port],
    outputs: Sequence[Port | None],
    *,
    hold_errors: bool = True,
) -> ShardedStep:
    """A result with no port stays where it is computed, as far as a plain array can."""
    with _without_collection(), compiling_for(mesh):
        reader = jaxprs.Reader(mesh.shape, mesh.devices.flat[0].platform)
        step = shard_graph(reader.read(jaxpr), mesh, roles, inputs, outputs, hold_errors=hold_errors)
        return replace(step, notes=(*dict.fromkeys(reader.notes), *step.notes))


def shard_graph(
    graph: Graph,
    mesh: jax.sharding.Mesh,
    roles: Roles,
    inputs: Sequence[Port],
    outputs: Sequence[Port | None],
    *,
    hold_errors: bool = True,
) -> ShardedStep:
    """As `shard_step`, for a graph, which it rearranges."""
    sizes, platform = roles.sizes, mesh.devices.flat[0].platform
    unchanged = find_unchanged(graph)
    calls_host, notes = jaxprs.calls_host(graph), constant_notes(graph)
    errors = HeldErrors(graph) if hold_errors else None

    starts = [Start(_placement(port.format, sizes), port.stored, port.is_batch) for port in inputs]

    def placements() -> Findings:
        ports = ((value, port) for value, port in zip(graph.outputs, outputs, strict=True) if port)
        wishes = {value: Wish(_placement(port.format, sizes).dims, port.leaf or "") for value, port in ports}
        wishes = {value: wish for value, wish in wishes.items() if (any(wish.dims) or wish.leaf) and value.size}
        return propagate(graph, roles, dict(zip(graph.inputs, starts, strict=True)), wishes)

    if roles.recompute:
        if not recompute(graph, roles.recompute):
            notes.append("No scan keeps anything for its backward pass that could be computed again.")
        prune(graph)
    given = list(zip(graph.inputs, starts, inputs, strict=True))
    names = {value: port.leaf for value, _, port in given if port.leaf}
    notes += update_rows(graph, {value: start.placement for value, start, _ in given}, names, platform)
    if sizes:
        clamp_starts(graph)
        swap_products(graph)
        hoist_reshapes(graph)
        prune(graph)
    if platform == "cpu":
        multiply_as_matrices(graph)
    found = placements()
    if sizes and any([stage(graph, found), tidy(graph, found)]):
        found = placements()
    while find_stages(graph, found, notes):
        found = placements()
    refuse_bare_kernels(found)

    formats = [
        port.format if port else _as_computed(v, found, mesh) for v, port in zip(graph.outputs, outputs, strict=True)
    ]
    ends = [_placement(format, sizes) for format in formats]
    links = Links.of(mesh, roles)
    partials = find_partials(graph, found, narrow=links.scatters_bfloat16)
    if tables.add_rows_in_shards(graph, found, partials, platform):
        partials = find_partials(graph, found, narrow=links.scatters_bfloat16)
    experts.keep_rows_in_place(found, partials)
    demands = find_demands(graph, found, partials, ends)
    if tables.look_up_in_shards(graph, demands, platform):
        demands = find_demands(graph, found, partials, ends)

    ports = zip([*graph.outputs, *graph.inputs], [*outputs, *inputs], strict=True)
    leaves = {value: port.leaf for value, port in ports if port and port.leaf}
    lowered = lower(graph, demands, links, [start.placement for start in starts], ends, leaves)
    notes += placement_notes(lowered, found)
    batch = [tile for tile, port in zip(lowered.graph.inputs, inputs, strict=True) if port.is_batch]
    gathers_twice = roles.layerwise and gather_by_layer(lowered, found, batch)
    notes += strategy_notes(lowered, found, gathers_twice, platform)
    if platform == "cpu":
        separate_reads(lowered.graph)
    stages = schedule(lowered.graph, lowered.placements, links)
    add_in_place(lowered.graph)
    write_after_reads(lowered.graph)
    bucket(lowered.graph)
    if platform == "cpu":
        move_as_bits(lowered.graph)
    planned = _labelled(lowered.graph)
    taken = [port.format for port in inputs]
    said = tuple(dict.fromkeys([*stages.notes, *notes]))
    return ShardedStep(mesh, lowered.graph, taken, formats, unchanged, planned, said, errors, calls_host, stages.bubble)


def _placement(format: Format, sizes: Sizes) -> Placement:
    return Placement(tuple(tuple(axis for axis in axes if axis in sizes) for axes in format.spec))


def _as_computed(value: Value, found: Findings, mesh: jax.sharding.Mesh) -> Format:
    dims = zip(found.placement(value).dims, value.shape, strict=True)
    spec = tuple(
        named(axes) if is_contiguous(axes) and not size % parts(axes, found.sizes) else () for axes, size in dims
    )
    return Format(value.shape, value.dtype, mesh, spec)


def _labelled(graph: Graph) -> list[Planned]:
    """Give each collective a name to find it by in the compiled program."""
    planned: list[Planned] = []
    for node in graph.walk():
        if isinstance(node.run, Transfer) and node.name in COLLECTIVES:
            planned.append(Planned(node.name, node.run.moves[0].axes, node.run.causes))
        elif isinstance(node.run, OnTiles) and node.run.ring:
            planned.append(Planned("exchange", node.run.ring, (source_line(node.source),)))
        elif node.manual and node.name in USER_COLLECTIVES:
            planned.append(Planned(node.name, (), (source_line(node.source),)))
        else:
            continue
        node.label = f"{LABEL}{len(planned) - 1}"
    return planned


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
