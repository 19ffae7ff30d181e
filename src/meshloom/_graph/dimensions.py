"""The table of factors, read by union-find: which dimensions of a graph's values stay split if one of them is.

The columns of a matrix, the features that it produces and the rows of the next matrix are one strand.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from meshloom._graph.factors import Factor, Factors, Kind
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.groups import Groups

Strand = tuple[Value, int]
"""A strand is named by one of its dimensions."""


class Strands:
    def __init__(self, graph: Graph, factors: Mapping[Node, Factors]) -> None:
        self._groups = Groups[Strand]()
        sums: list[tuple[Strand, Node]] = []
        for node in graph.walk():
            for one, other in _across_bodies(node):
                self._groups.join(one, other)
            first: dict[Factor, Strand] = {}
            for factor, dim in () if node.bodies else _led_by(node, factors[node]):
                self._groups.join(first.setdefault(factor, dim), dim)
            sums += [(dim, node) for factor, dim in first.items() if factor.kind is Kind.REDUCED]
        self.sums: dict[Strand, dict[Node, None]] = defaultdict(dict)
        """For each strand, the nodes that reduce it, whose results would need an all-reduce."""
        for dim, node in sums:
            self.sums[self._groups.of(dim)][node] = None

    def all_of(self, value: Value) -> list[Strand]:
        return [self._groups.of((value, dim)) for dim in range(len(value.shape))]


def _led_by(node: Node, factors: Factors) -> Iterator[tuple[Factor, Strand]]:
    """Each dimension with its major factor: the heads stay split, but not a head's features."""
    for value, dims in zip([*node.inputs, *node.outputs], [*factors.operands, *factors.results], strict=True):
        for position, dim in enumerate(dims):
            if dim and dim[0].kind is not Kind.WHOLE and _can_split(value, position):
                yield dim[0], (value, position)


def _can_split(value: Value, dim: int) -> bool:
    return value.shape[dim] > 1 and value.constant is None


def _across_bodies(node: Node) -> Iterator[tuple[Strand, Strand]]:
    for link in node.links() if node.bodies else ():
        inner, outer = sorted(link, key=lambda value: len(value.shape))
        skip = len(outer.shape) - len(inner.shape)
        for dim in range(len(inner.shape)):
            if _can_split(outer, dim + skip) and _can_split(inner, dim):
                yield (outer, dim + skip), (inner, dim)
