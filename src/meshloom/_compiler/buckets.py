"""Join small collectives that do not depend on each other, and give each its implementation."""

import heapq
from collections import defaultdict
from collections.abc import Hashable

from meshloom._compiler.collectives import Replicas
from meshloom._graph.graph import Graph, Node, Value

# Joining costs a copy, which for a large array takes longer than the message that it saves.
_SMALL_BYTES = 2**18
_BUCKET_BYTES = 2**22


def bucket(graph: Graph, replicas: Replicas) -> None:
    methods = {
        "all_gather": replicas.gather,
        "reduce_scatter": replicas.reduce,
        "all_reduce": replicas.all_reduce,
    }
    needs = _dependencies(graph.nodes)
    depths: dict[Node, int] = {}
    open_buckets: dict[Hashable, Node] = {}
    joined: dict[Node, Node] = {}
    for node in graph.nodes:
        for body in node.bodies:
            bucket(body, replicas)
        # Collectives with equally many others before them cannot depend on each other.
        is_collective = node.name in methods and node.run is None
        depths[node] = max((depths[other] for other in needs[node]), default=0) + is_collective
        if not is_collective:
            continue
        method, specs = methods[node.name], node.params["specs"]
        node.run = lambda *arrays, method=method, specs=specs: method(arrays, specs)
        on_other_axes = replicas.mesh.size > replicas.count if specs[0] is None else any(specs[0])
        if node.outputs[0].nbytes > _SMALL_BYTES or (node.name == "all_reduce" and on_other_axes):
            continue
        key = node.name, depths[node], node.outputs[0].dtype
        first = open_buckets.setdefault(key, node)
        if first is not node:
            joined[node] = first
            first.inputs, first.outputs = first.inputs + node.inputs, first.outputs + node.outputs
            first.params["specs"] += specs
            if sum(value.nbytes for value in first.outputs) >= _BUCKET_BYTES:
                del open_buckets[key]
    if joined:
        graph.nodes = _in_order([node for node in graph.nodes if node not in joined])


def _dependencies(nodes: list[Node]) -> dict[Node, set[Node]]:
    makers: dict[Value, Node] = {value: node for node in nodes for value in node.outputs}
    needs = {node: {makers[value] for value in node.reads() if value in makers} for node in nodes}
    effects = [node for node in nodes if node.has_effects]
    for earlier, later in zip(effects, effects[1:], strict=False):  # noqa: RUF007
        needs[later].add(earlier)
    return needs


def _in_order(nodes: list[Node]) -> list[Node]:
    """The nodes, each as early in the given order as its dependencies allow."""
    needs = _dependencies(nodes)
    users: dict[Node, list[int]] = defaultdict(list)
    for position, node in enumerate(nodes):
        for other in needs[node]:
            users[other].append(position)
    ready = [position for position, node in enumerate(nodes) if not needs[node]]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for position in users[ordered[-1]]:
            needs[nodes[position]].remove(ordered[-1])
            if not needs[nodes[position]]:
                heapq.heappush(ready, position)
    return ordered
