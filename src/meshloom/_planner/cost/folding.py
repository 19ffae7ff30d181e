"""Cut the middle out of a stack of layers that is written out, so that a few of them can be priced for all.

Such a step repeats itself: in the forward pass, in the backward pass, and in each part of the optimizer. What reads a
value that was cut reads its like in a round that stays. The graph is then good for pricing, and not for running.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshloom._graph.graph import Graph, Node, Value, prune, substitute

_DEPTHS = (4, 6)
_FEWEST_LAYERS = 12
# The first and the last layer often differ a little from the others.
_ODD_LAYERS = 2
_TOLERANCE = 0.05


class _Repeat(NamedTuple):
    start: int
    period: int
    rounds: int


def shallower(graph: Graph, leaves: Mapping[str, Value]) -> list[tuple[Graph, float]]:
    """Two graphs of a few layers, with the weights that extend a line through them to the full depth; or the graph."""
    if layers := _count_layers(leaves):
        beyond = (layers - _DEPTHS[1]) / (_DEPTHS[1] - _DEPTHS[0])
        graphs = [(_folded(graph, layers, _DEPTHS[0]), -beyond), (_folded(graph, layers, _DEPTHS[1]), 1 + beyond)]
        size, line = _size(graph), sum(_size(each) * weight for each, weight in graphs)
        if np.allclose(line, size, rtol=_TOLERANCE) and sum(_size(each)[0] for each, _ in graphs) < size[0]:
            return graphs
    return [(graph, 1.0)]


def _size(graph: Graph) -> np.ndarray:
    """Its operations, the bytes that they make, and the bytes that its products read."""
    nodes = list(graph.walk())
    made = sum(value.nbytes for node in nodes for value in node.outputs)
    return np.array([len(nodes), made, sum(v.nbytes for x in nodes if x.traits.product for v in x.inputs)], float)


def _count_layers(leaves: Mapping[str, Value]) -> int | None:
    """How often the leaves that hold most of the state come, with another number in the path, if that is often."""
    alike: dict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
    for path, value in leaves.items():
        alike[re.sub(r"\d+", "0", path), value.shape].append(value.nbytes)
    sizes: dict[int, int] = defaultdict(int)
    for group in alike.values():
        sizes[len(group)] += sum(group)
    return max((count for count in sizes if count >= _FEWEST_LAYERS), key=sizes.__getitem__, default=None)


def _folded(graph: Graph, layers: int, kept: int) -> Graph:
    """A copy with `kept` of the `layers`. The leaves of the others come out as they went in."""
    copy = graph.copy()
    aliases = _cut(copy, layers, kept)
    for position, (old, new) in enumerate(zip(copy.inputs, copy.outputs, strict=False)):
        if new in aliases and _kind(old) == _kind(new):
            copy.outputs[position] = old
    substitute(copy, aliases)
    prune(copy)
    return copy


def _cut(graph: Graph, layers: int, kept: int) -> dict[Value, Value]:
    """Returns what is to stand for each value that is gone."""
    nodes, likes = graph.nodes, dict[int, list[int]]()
    for start, period, rounds in _repeats(nodes, layers):
        # A layer may have several rounds, as of the sum of its leaves' norms.
        gone = (layers - kept) * round(rounds / layers)
        first = max(1, (rounds - gone) // 2)
        staying = [*reversed(range(first)), *range(first + gone, rounds)]
        for position in range(start + first * period, start + (first + gone) * period):
            likes[position] = [start + number * period + (position - start) % period for number in staying]
    first_reads = dict.fromkeys(graph.outputs, len(nodes))
    for position in reversed(range(len(nodes))):
        if position not in likes:
            first_reads.update(dict.fromkeys(nodes[position].reads(), position))

    aliases: dict[Value, Value] = {}
    for position, others in likes.items():
        for i, value in enumerate(nodes[position].outputs):
            # The optimizer may take the layers in the order of their names, and so keep others than the passes do.
            earlier = (nodes[other].outputs[i] for other in others if other < first_reads.get(value, 0))
            aliases[value] = next((x for x in earlier if x not in first_reads), nodes[others[0]].outputs[i])
            if value in first_reads:
                first_reads.setdefault(aliases[value], first_reads[value])
    graph.nodes = [node for position, node in enumerate(nodes) if position not in likes]
    for body in (body for node in graph.nodes for body in node.bodies):
        aliases |= _cut(body, layers, kept)
    return aliases


def _repeats(nodes: Sequence[Node], layers: int) -> Iterator[_Repeat]:
    """The stretches that repeat about once for each layer, or a whole number of times."""
    numbers: dict[object, int] = {}
    kinds = ((node.name, *map(_kind, node.inputs), None, *map(_kind, node.outputs)) for node in nodes)
    codes = np.array([numbers.setdefault(kind, len(numbers)) for kind in kinds])
    places = {code: np.flatnonzero(codes == code) for code in numbers.values()}
    least, start = layers - _ODD_LAYERS, 0
    while start < len(codes):
        periods = places[codes[start]] - start
        periods = periods[(periods > 0) & (periods * least <= len(codes) - start)]
        periods = periods[codes[start + periods * (least - 1)] == codes[start]]
        found = (_Repeat(start, period, _rounds(codes[start:], period)) for period in periods.tolist())
        fitting = [
            x for x in found if x.rounds >= least and -x.rounds % layers <= _ODD_LAYERS * round(x.rounds / layers)
        ]
        if best := max(fitting, key=lambda x: x.period * x.rounds, default=None):
            yield best
        start += best.period * best.rounds if best else 1


def _rounds(codes: np.ndarray, period: int) -> int:
    differ = np.flatnonzero(codes[period:] != codes[:-period])
    return 1 + int(differ[0] if differ.size else len(codes) - period) // period


def _kind(value: Value) -> tuple[object, ...]:
    return value.shape, value.dtype
