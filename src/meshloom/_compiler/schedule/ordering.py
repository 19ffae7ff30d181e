"""Put the nodes of a program in another order."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence

from meshloom._graph.graph import Node, Value


class Order:
    """Grows by nodes whose operands are there already."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._makers = {value: node for node in nodes for value in node.outputs}
        self.nodes: list[Node] = []
        self.added: dict[Node, int] = {}

    def has(self, value: Value) -> bool:
        return value not in self._makers or self._makers[value] in self.added

    def position(self, value: Value) -> int:
        return self.added[self._makers[value]] if value in self._makers else -1

    def add(self, node: Node) -> None:
        if node not in self.added:
            self.added[node] = len(self.nodes)
            self.nodes.append(node)

    def add_makers_of(self, value: Value) -> None:
        pending = [value]
        while pending:
            if self.has(pending[-1]):
                pending.pop()
            elif missing := [each for each in self._makers[pending[-1]].reads() if not self.has(each)]:
                pending += missing
            else:
                self.add(self._makers[pending.pop()])


def reduced_at_once(nodes: Sequence[Node]) -> list[Node]:
    """Each reduction follows the last product that it needs, though the step may cast that gradient only at its end."""
    ready: dict[Value, int] = {}
    reductions: dict[int, list[Node]] = defaultdict(list)
    for position, node in enumerate(nodes):
        stays = node.bodies or node.has_effects or node.traits.multiplies or node.name == "remat_barrier"
        earliest = position if stays else max((ready.get(value, 0) for value in node.inputs), default=0)
        ready.update(dict.fromkeys(node.outputs, earliest))
        if node.traits.collective in ("reduce_scatter", "all_reduce") and node.moves:
            reductions[earliest].append(node)
    order = Order(nodes)
    for position, node in enumerate(nodes):
        order.add(node)
        for reduction in reductions.get(position, ()):
            order.add_makers_of(reduction.outputs[0])
    return order.nodes


def dependencies(nodes: list[Node]) -> dict[Node, set[Node]]:
    makers: dict[Value, Node] = {value: node for node in nodes for value in node.outputs}
    needs = {node: {makers[value] for value in node.reads() if value in makers} for node in nodes}
    effects = [node for node in nodes if node.has_effects]
    for earlier, later in itertools.pairwise(effects):
        needs[later].add(earlier)
    return needs


def in_order(nodes: list[Node]) -> list[Node]:
    """The nodes, each as early in the given order as its dependencies allow. A cycle is left out."""
    needs = dependencies(nodes)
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
