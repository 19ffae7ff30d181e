"""Turn a loop over microbatches into a loop over ticks, in which each stage is at a microbatch of its own.

A staged scan runs on each stage a tick after the stage before. What follows it is right on the stage where it ended,
until another scan takes it up. A value that is needed some ticks later waits in a ring, and one that depends only on
the microbatch is computed again. So forward and backward passes alternate, and the rings are as deep as the stages.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from meshloom._compiler.schedule.pipeline.line import INDEX, Line, stack_of
from meshloom._compiler.schedule.pipeline.timing import Timing, after, communicates, terms_of, varies
from meshloom._graph.graph import Graph, Node, Value, copied, outer_reads
from meshloom._graph.traits import declare

# When these are left out of some ticks, their first operand stays as it is.
_WRITES = ("write_ring", "accumulate")
declare("write_ring", writes=1)(None)
declare("accumulate", elementwise=True)(None)


class Ticks:
    def __init__(self, line: Line, loop: Node) -> None:
        """`loop` has only carries, and one slice, which is the number of the microbatch."""
        self.outer, self.line, self.loop, self.axes = line, replace(line, nodes=[]), loop, line.group.axes
        self.microbatches, self.all = loop.params["length"], frozenset(range(line.count))
        self.tick = INDEX.like()
        self.timings: dict[Value, Timing] = {}
        self.recipes: dict[Value, Node | None] = {loop.bodies[0].inputs[-1]: None}
        """The values that depend on the microbatch and on no other stage, with the nodes that make them."""
        self.versions: dict[tuple[int, ...], dict[Value, Value]] = {}
        self.delayed: dict[tuple[Value, tuple[int, ...]], Value] = {}
        self.shared: dict[Value, Value] = {}
        self.active: dict[Node, range] = {}
        """The ticks at which a node matters, unless that is whenever it is read."""
        self.carries: list[tuple[Value, Value, Value]] = []
        self.scans: list[range] = []

    def write(self, nodes: Sequence[Node], updates: Sequence[Sequence[Node]]) -> tuple[list[Value], float]:
        """`updates` has for each carry the nodes that depend on it. Returns the last carries, and the bubble."""
        for node in nodes:
            reads = outer_reads(node)
            if node.stages:
                self.write_scan(node, reads)
            elif self.timings.keys().isdisjoint(reads) and self.recipes.keys().isdisjoint(reads):
                self.line.nodes.append(node)
            elif self.timings.keys().isdisjoint(reads) and not communicates([node], self.axes):
                self.recipes.update(dict.fromkeys(node.outputs, node))
            else:
                timing, names = self.write_nodes([node])
                self.name(node, names, timing)
        ends = [
            self.write_update(first, top, end, update)
            for (first, top, end, _), update in zip(self.loop.carried(), updates, strict=True)
        ]
        lasts = self.write_loops()
        results = [lasts[top] if x.is_everywhere else self.outer.total(x.stages, lasts[top]) for top, x in ends]
        spent = sum(len(part) for part in self.parts() for ticks in self.scans if _overlap(part, ticks))
        return results, 1 - self.microbatches * len(self.scans) / spent

    def name(self, node: Node, names: Mapping[Value, Value], timing: Timing) -> None:
        for value in node.outputs:
            self.timings[value] = timing
            self.delayed[value, (0,) * self.line.count] = names[value]

    def during(self, timing: Timing, start: int) -> None:
        """Mark the nodes from `start` on, which were just written."""
        self.active.update(dict.fromkeys(self.line.nodes[start:], timing.ticks(self.microbatches)))

    def write_nodes(self, nodes: Sequence[Node], top: Value | None = None) -> tuple[Timing, dict[Value, Value]]:
        """Run nodes at one time: as soon as their operands are there, and on as few stages as will do."""
        made = {value for node in nodes for value in node.outputs}
        reads = [value for node in nodes for value in outer_reads(node) if value not in made and value is not top]
        together = communicates(nodes, self.axes)
        stages, terms = self.all, []
        if not together and not any(varies(value, self.axes) for value in made):
            limited = [x for value in reads if (x := self.timings.get(value)) and not x.is_everywhere]
            if len(nodes) == 1 and (top is None or nodes[0].name in ("add", "add_any")):
                terms = [nodes[0].inputs[i] for i in terms_of(nodes[0], self.timings)]
            if terms:
                parts = (self.timings[value] for value in terms if value in self.timings)
                stages = frozenset().union(*(x.stages for x in parts if not x.is_everywhere))
            elif whole := [x for x in limited if not x.is_sum]:
                stages = max(whole, key=lambda x: x.latest).stages

        sources = {value: value if value in terms else self.covering(value, stages) for value in reads}
        delays = after((self.timings[value] for value in sources.values() if value in self.timings), self.line.count)
        timing = Timing((max(delays),) * len(delays) if together else delays, stages, bool(terms))
        names = {value: self.at(source, timing) for value, source in sources.items()}
        start = len(self.line.nodes)
        for value in filter(terms.__contains__, sources):
            own = self.timings.get(value)
            names[value] = self.line.only_on(
                own.stages if own and not own.is_everywhere else [min(stages)], names[value]
            )
        self.line.nodes += copied(nodes, names)
        self.during(timing, start)
        return timing, names

    def write_scan(self, scan: Node, reads: Sequence[Value]) -> None:
        line, places = self.line, self.line.places(scan)
        entrance, exit = (frozenset([places.index(place)]) for place in (0, line.count - 1))
        needs = [(value, entrance) for value in scan.inputs[: scan.carries]]
        needs += [(value, self.all) for value in reads[scan.carries :]]
        needs = [(self.covering(value, stages), stages) for value, stages in needs]
        waits = (self.timings[v].delays[s] - places[s] for v, stages in needs if v in self.timings for s in stages)
        offset = max([0, *waits])
        timing = Timing(tuple(offset + place for place in places), self.all)
        operands = [self.at(value, timing._replace(stages=stages)) for value, stages in needs]

        start, inboxes = len(line.nodes), [value.like() for value in scan.outputs[: scan.carries]]
        names = dict(zip(reads[scan.carries :], operands[scan.carries :], strict=True))
        (own,) = copied([scan], names)
        own.inputs[: scan.carries] = map(partial(line.either, entrance), operands, inboxes)
        line.run_own_slices(own)
        for inbox, result in zip(inboxes, own.outputs, strict=False):
            self.carries.append((self.outer.zeros(inbox), inbox, line.handed_on(scan, result)))
        self.during(timing, start)
        self.name(scan, names, timing)
        self.timings.update(dict.fromkeys(scan.outputs[: scan.carries], timing._replace(stages=exit)))
        self.scans.append(timing.ticks(self.microbatches))

    def write_update(self, first: Value, top: Value, end: Value, update: Sequence[Node]) -> tuple[Value, Timing]:
        """A carry changes only at the ticks at which its stage is at a real microbatch."""
        timing, names = self.write_nodes(update, top)

        def accumulate(old: Any, new: Any, tick: Any) -> Any:
            number = tick - self.line.own(timing.delays)
            return jnp.where((number >= 0) & (number < self.microbatches), new, old)

        start = len(self.line.nodes)
        end = self.line.add("accumulate", accumulate, [top, names.get(end, end), self.tick], top)
        self.during(timing, start)
        self.carries.append((self.outer.only_on([min(timing.stages)], first) if timing.is_sum else first, top, end))
        return top, timing

    def covering(self, value: Value, stages: frozenset[int]) -> Value:
        """The value itself if it is right on those stages, or else a copy that has been sent to all."""
        timing = self.timings.get(value)
        if timing is None or timing.covers(stages):
            return value
        if value not in self.shared:
            sent = Timing((timing.latest,) * self.line.count, self.all)
            ready, start = self.at(value, sent), len(self.line.nodes)
            self.shared[value] = copy = self.line.total(timing.stages, ready)
            self.during(sent, start)
            self.timings[copy], self.delayed[copy, (0,) * self.line.count] = sent, copy
        return self.shared[value]

    def at(self, value: Value, timing: Timing) -> Value:
        """The value for the microbatch that each of the timing's stages is at."""
        if value in self.recipes:
            return self.computed(value, timing.delays)
        if value not in self.timings:
            return value
        own, stages = self.timings[value], self.timings[value].stages & timing.stages
        lags = tuple(timing.delays[s] - own.delays[s] if s in stages else 0 for s in range(self.line.count))
        if (value, lags) not in self.delayed:
            self.delayed[value, lags] = self.through_ring(self.delayed[value, (0,) * len(lags)], own, lags)
        return self.delayed[value, lags]

    def through_ring(self, value: Value, timing: Timing, lags: tuple[int, ...]) -> Value:
        line, depth, start = self.line, max(lags) + 1, len(self.line.nodes)

        def write(ring: Any, array: Any, tick: Any) -> Any:
            return lax.dynamic_update_index_in_dim(ring, array, tick % depth, 0)

        def read(ring: Any, tick: Any) -> Any:
            return lax.dynamic_index_in_dim(ring, (tick - line.own(lags)) % depth, 0, keepdims=False)

        ring = stack_of(depth, value)
        written = line.add("write_ring", write, [ring, value, self.tick], ring)
        self.during(timing, start)
        self.carries.append((self.outer.zeros(ring), ring, written))
        return line.add("dynamic_slice", read, [written, self.tick], value)

    def computed(self, value: Value, delays: tuple[int, ...]) -> Value:
        def number(tick: Any) -> Any:
            found = jnp.clip(tick - self.line.own(delays), 0, self.microbatches - 1)
            return self.microbatches - 1 - found if self.loop.params["reverse"] else found

        names, pending = self.versions.setdefault(delays, {}), [value]
        while pending:
            recipe = self.recipes[pending[-1]]
            if pending[-1] in names:
                pending.pop()
            elif recipe is None:
                names[pending.pop()] = self.line.add("clamp", number, [self.tick], INDEX)
            elif missing := [each for each in outer_reads(recipe) if each in self.recipes and each not in names]:
                pending += missing
            else:
                self.line.nodes += copied([recipe], names)
        return names[value]

    def parts(self) -> list[range]:
        """The ticks that fill the pipeline, those in which all its scans run, and those that drain it."""
        cuts = {0, max(x.start for x in self.scans), min(x.stop for x in self.scans)}
        cuts.add(max(ticks.stop for ticks in self.active.values()))
        return list(itertools.starmap(range, itertools.pairwise(sorted(cuts))))

    def write_loops(self) -> dict[Value, Value]:
        """For the top of each carry, its value after the last tick."""
        values, tops, ends = map(list, zip(*self.carries, strict=True))
        for part in self.parts():
            inputs = [value.like() for value in (*tops, self.tick)]
            body, names = replace(self.line, nodes=[]), dict(zip((*tops, self.tick), inputs, strict=True))
            for node in self.line.nodes:
                if _overlap(self.active.get(node, part), part):
                    body.nodes += copied([node], names)
                elif node.name in _WRITES:
                    names[node.outputs[0]] = names[node.inputs[0]]
                else:
                    names.update((value, body.zeros(value)) for value in node.outputs)
            values = self.outer.repeat(
                Graph(inputs, body.nodes, [names[end] for end in ends]), values, part.start, part.stop
            )
        return dict(zip(tops, values, strict=True))


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop
