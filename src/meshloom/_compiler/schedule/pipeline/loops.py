"""Write the nodes of a tick as loops: those that fill the pipeline, run it full, and drain it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshloom._compiler.schedule.ordering import dependencies
from meshloom._compiler.schedule.pipeline.line import INDEX, Line
from meshloom._graph.graph import Graph, Node, Value, copied, outer_reads

TickSet = frozenset[int]


class Loops:
    """A node is left out of a loop in which it never matters. With `skips`, it waits out single ticks too."""

    def __init__(self, outer: Line, *, skips: bool) -> None:
        self.outer, self.line, self.tick, self.skips = outer, replace(outer, nodes=[]), INDEX.like(), skips
        self.active: dict[Node, TickSet] = {}
        """The ticks at which a node matters, unless that is whenever it is read."""
        self.otherwise: dict[Value, Value] = {}
        """What a value is when its node does not run, if that is not zeros."""
        self.carries: list[tuple[Value, Value, Value]] = []
        """Each one's first value, and its names at the top and the end of a tick."""
        self.staged: list[Node] = []
        """The scans that run a stage's layers."""

    def during(self, ticks: TickSet, start: int) -> None:
        """Mark the nodes from `start` on, which were just written."""
        self.active.update(dict.fromkeys(self.line.nodes[start:], ticks))

    def write(self) -> tuple[dict[Value, Value], int]:
        """For the top of each carry, its value after the last tick. And how often the scans run, all together."""
        values, tops, ends = map(list, zip(*self.carries, strict=True))
        scans = [self.active[scan] for scan in self.staged]
        cuts = {0, max(map(min, scans)), min(map(max, scans)) + 1, max(map(max, self.active.values())) + 1}
        needed, runs = self._needed(), 0
        for start, stop in itertools.pairwise(sorted(cuts)):
            part = frozenset(range(start, stop))
            within = {x: x & part if self.skips or not x & part else part for x in set(needed.values())}
            runs += sum(len(within[ticks]) for ticks in scans)
            inputs = [value.like() for value in (*tops, self.tick)]
            body, names = replace(self.line, nodes=[]), dict(zip((*tops, self.tick), inputs, strict=True))
            for ticks, nodes in _together({node: within[needed[node]] for node in self.line.nodes}):
                if ticks == part:
                    body.nodes += copied(nodes, names)
                elif ticks:
                    self._branch(body, nodes, names, [tick in ticks for tick in range(stop)], len(ticks) / len(part))
                else:
                    names.update(self._skipped(body, nodes, names))
            values = self.outer.repeat(Graph(inputs, body.nodes, [names[end] for end in ends]), values, start, stop)
        return dict(zip(tops, values, strict=True)), runs

    def _needed(self) -> dict[Node, TickSet]:
        read: dict[Value, TickSet] = defaultdict(frozenset)
        needed = {}
        for node in reversed(self.line.nodes):
            needed[node] = ticks = self.active.get(node) or TickSet().union(*(read[value] for value in node.outputs))
            for value in outer_reads(node):
                read[value] = read[value] | ticks if value in read and read[value] is not ticks else ticks
        return needed

    def _skipped(self, line: Line, nodes: Sequence[Node], names: Mapping[Value, Value]) -> dict[Value, Value]:
        made = (value for node in nodes for value in node.outputs)
        return {x: names[self.otherwise[x]] if x in self.otherwise else line.zeros(x) for x in made}

    def _branch(
        self, line: Line, nodes: Sequence[Node], names: dict[Value, Value], runs: Sequence[bool], share: float
    ) -> None:
        """The choice goes by the tick alone, so every device makes the same one, and none is left in a collective."""

        def chosen(tick: Any) -> Any:
            return jnp.asarray(np.array(runs, np.int32))[tick]

        idle, inner = replace(line, nodes=[]), dict(names)
        skipped, busy = self._skipped(idle, nodes, names), copied(nodes, inner)
        bodies = [Graph([], idle.nodes, list(skipped.values())), Graph([], busy, [inner[x] for x in skipped])]
        names.update((value, value.like()) for value in skipped)
        choice = line.add("dynamic_slice", chosen, [names[self.tick]], INDEX)
        line.nodes.append(Node("cond", [choice], [names[x] for x in skipped], params={"share": share}, bodies=bodies))


def _together(ticks: Mapping[Node, TickSet]) -> Iterator[tuple[TickSet, list[Node]]]:
    """The nodes in few groups that run at the same ticks, since nothing is fused from one branch into the next."""
    pending, done = list(ticks), set[Node]()
    needs = dependencies(pending)
    while pending:
        chosen, group = max((ticks[node] for node in pending if needs[node] <= done), key=len), []
        for node in pending:
            if ticks[node] == chosen and needs[node] <= done:
                group.append(node)
                done.add(node)
        yield chosen, group
        pending = [node for node in pending if node not in done]
