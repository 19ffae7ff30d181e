"""Join small collectives that do not depend on each other."""

from collections.abc import Hashable
from functools import partial

from meshloom._compiler.module import Module
from meshloom._compiler.schedule.ordering import dependencies, in_order
from meshloom._graph.graph import Graph, Node

# Joining costs a copy, which for a large array takes longer than the message that it saves.
_SMALL_BYTES = 2**18
_SMALL_WHOLE_BYTES = 2**21
_BUCKET_BYTES = 2**22
_JOINABLE = ("all_gather", "reduce_scatter", "all_reduce")


def join_collectives(module: Module) -> None:
    """Have arrays of up to 256 KiB that do not depend on each other share one collective."""
    for graph in module.graph.graphs():
        joined: dict[Node, list[Node]] = {}
        for first, *others in (members for members in _buckets(graph) if members[1:]):
            if graph is not module.graph and module.backend.prefetches and first.moves[0].kind != "all_reduce":
                continue  # XLA moves these to another trip of the loop, and joins them, only if they are plain.
            moves = tuple(node.moves[0] for node in (first, *others))
            inputs, outputs = zip(*((*node.inputs, *node.outputs) for node in (first, *others)), strict=True)
            run = partial(module.group(moves[0].axes).send, moves)
            joined |= {first: [Node(first.name, [*inputs], [*outputs], run, moves=moves)]} | {x: [] for x in others}
        if joined:
            graph.nodes = in_order([new for node in graph.nodes for new in joined.get(node, (node,))])


def _buckets(graph: Graph) -> list[list[Node]]:
    depths: dict[Node, int] = {}
    buckets: list[list[Node]] = []
    open_buckets: dict[Hashable, tuple[list[Node], int]] = {}
    for node, needs in dependencies(graph.nodes).items():
        # Collectives with equally many others before them cannot depend on each other.
        joins = bool(node.moves) and node.moves[0].kind in _JOINABLE
        depths[node] = max(map(depths.__getitem__, needs), default=0) + joins
        if not joins or node.outputs[0].nbytes > _SMALL_BYTES or node.inputs[0].nbytes > _SMALL_WHOLE_BYTES:
            continue
        (move,), (result,) = node.moves, node.outputs
        key = move.kind, move.axes, move.combiner, depths[node], result.dtype
        members, size = open_buckets.pop(key, ([], 0))
        if not members:
            buckets.append(members)
        members.append(node)
        if size + result.nbytes < _BUCKET_BYTES:
            open_buckets[key] = members, size + result.nbytes
    return buckets
