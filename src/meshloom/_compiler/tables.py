"""Embedding tables of which a batch touches few rows: send the rows, and leave the table in shards."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from meshloom._compiler.collectives import Replicas
from meshloom._graph.graph import Graph, Node, Value, prune
from meshloom._layout.formats import Spec

_LARGE_TABLE = 2**20
_SPARSENESS = 8


def is_sparse(table: Value, touched: int) -> bool:
    return table.size >= max(_LARGE_TABLE, _SPARSENESS * touched)


def sparse_scatter(node: Node, replicas: Replicas, spec: Spec) -> Node:
    """Every replica receives all the rows, and adds those that fall in its shard."""

    def run(table: Any, *rows: Any) -> list[Any]:
        assert node.run is not None
        (result,) = node.run(replicas.constrain(table, spec), *(replicas.constrain(x, ()) for x in rows))
        return [replicas.constrain(result, spec)]

    return replace(node, run=run)


def look_up_in_shards(graph: Graph, replicas: Replicas, dims: dict[Value, int]) -> None:
    """Drop the gather of each table that is needed whole only for sparse look-ups."""
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.reads():
            users[value].append(node)
    for node in graph.nodes:
        lookups = users[node.outputs[0]] if node.name == "all_gather" and node.run is None else []
        if not lookups or not all(x.name == "gather" and x.outputs[0] in dims and x.inputs[1] in dims for x in lookups):
            continue
        if is_sparse(node.inputs[0], sum(lookup.outputs[0].size for lookup in lookups)):
            for lookup in lookups:
                assert lookup.run is not None
                lookup.inputs = [node.inputs[0], lookup.inputs[1]]
                lookup.run = partial(_look_up, lookup.run, replicas, dims[lookup.outputs[0]])
    prune(graph)


def _look_up(run: Callable[..., Sequence[Any]], replicas: Replicas, dim: int, table: Any, ids: Any) -> list[Any]:
    (rows,) = run(table, replicas.constrain(ids, ()))
    return [replicas.spread(replicas.constrain(rows, ()), dim)]
