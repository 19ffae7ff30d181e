"""Turn a loop over microbatches into a loop over ticks, in which each stage is at a microbatch of its own.

A staged scan runs on each stage a tick after the stage before. What follows it is right on the stage where it ended,
until another scan takes it up. A value that is needed some ticks later waits in a ring, and one that depends only on
the microbatch is computed again. So forward and backward passes alternate, and the rings are as deep as the stages.

Interleaved stages run a part of their layers at a tick, and a microbatch goes round them several times. All else is
still done once for a microbatch, and waits out the other ticks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from meshloom._compiler.schedule.pipeline.line import FLAG, INDEX, Line
from meshloom._compiler.schedule.pipeline.loops import Loops
from meshloom._compiler.schedule.pipeline.rings import Rings
from meshloom._compiler.schedule.pipeline.timing import Clock, Timing, after, communicates, terms_of, varies
from meshloom._graph.graph import Node, Value, copied, outer_reads
from meshloom._graph.traits import declare

declare("accumulate", elementwise=True)(None)


class Ticks:
    def __init__(self, line: Line, loop: Node, rounds: int, is_real: Value) -> None:
        """`loop` has only carries, and one slice, which is the number of the microbatch.

        Its staged scans may carry some of those, and read `is_real` for whether to change them.
        """
        self.loops, self.clock = Loops(line, skips=rounds > 1), Clock(loop.trips, line.count, rounds)
        self.outer, self.line, self.tick, self.rings = line, self.loops.line, self.loops.tick, Rings(self.loops)
        self.loop, self.is_real, self.axes, self.all = loop, is_real, line.group.axes, frozenset(range(line.count))
        self.timings: dict[Value, Timing] = {}
        self.recipes: dict[Value, Node | None] = {loop.bodies[0].inputs[-1]: None}
        """The values that depend on the microbatch and on no other stage, with the nodes that make them."""
        self.versions: dict[tuple[int, ...], dict[Value, Value]] = {}
        self.latest: dict[Value, Value] = {}
        """What a tick makes of each value that has a timing. For a stack, that is the part of one round."""
        self.stacks: dict[Value, Node] = {}
        """With the staged scans that make them."""
        self.delayed: dict[tuple[Value, tuple[int, ...]], Value] = {}
        self.shared: dict[Value, Value] = {}

    def write(self, nodes: Sequence[Node], updates: Sequence[Sequence[Node] | None]) -> tuple[list[Value], float]:
        """`updates` has for each carry its nodes, or None if a scan carries it. Gives the last ones and the bubble."""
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
                self.timings.update(dict.fromkeys(node.outputs, timing))
                self.latest.update((value, names[value]) for value in node.outputs)
        ends = [
            (top, self.write_update(first, top, end, update))
            for (first, top, end, _), update in zip(self.loop.carried(), updates, strict=True)
        ]
        lasts, runs = self.loops.write()
        results = [lasts[top] if x.is_everywhere else self.outer.total(x.stages, lasts[top]) for top, x in ends]
        return results, 1 - self.clock.microbatches * self.clock.rounds * len(self.loops.staged) / runs

    def during(self, timing: Timing, start: int) -> None:
        self.loops.during(self.clock.ticks(timing), start)

    def since(self, timing: Timing, then: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A function of the tick, from one of the clock's."""
        return lambda tick: then(tick - self.line.own(timing.delays))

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
        line, clock, places = self.line, self.clock, self.line.places(scan)
        entrance, exit = (frozenset([places.index(place)]) for place in (0, line.count - 1))
        firsts = [value for value in scan.inputs[: scan.carries] if value not in self.loop.bodies[0].inputs]
        needs = [(value, entrance) for value in firsts] + [(value, self.all) for value in reads[scan.carries :]]
        sources = {need: self.covering(*need) for need in needs}
        timed = ((self.timings[v], stages) for (_, stages), v in sources.items() if v in self.timings)
        offset = max([0, *(own.delays[s] - places[s] for own, stages in timed for s in stages)])
        timing = Timing(tuple(offset + place for place in places), self.all)

        inputs, inboxes = [], [value.like() for value in scan.outputs[: len(firsts)]]
        for value, inbox in zip(firsts, inboxes, strict=True):
            entering = timing._replace(stages=entrance)
            inputs.append(line.either(entrance, self.at(sources[value, entrance], entering), inbox))
            # In the later rounds, the first stage goes on with what the last has sent.
            self.loops.otherwise[inputs[-1]] = inbox
            self.during(entering, -1)
        inputs += scan.inputs[len(firsts) : scan.carries]
        starts: dict[int, Value] = {}
        for stack in scan.inputs[scan.carries :]:
            array, first = self.rows_of(sources[stack, self.all], scan, timing)
            starts |= {len(inputs): first} if first else {}
            inputs.append(array)
        names = {value: self.at(sources[value, self.all], timing, True) for value in reads[len(scan.inputs) :]}
        names[self.is_real] = line.add("lt", self.since(timing, clock.is_real), [self.tick], FLAG)

        start, (own,) = len(line.nodes), copied([scan], names)
        own.inputs = inputs
        own = line.run_own_slices(own, starts, len(firsts))
        for inbox, result in zip(inboxes, own.outputs, strict=False):
            self.loops.carries.append((self.outer.zeros(inbox), inbox, line.handed_on(scan, result)))
        self.loops.during(clock.ticks(timing, clock.rounds), start)
        self.loops.staged.append(own)
        self.loops.otherwise.update(list(zip(own.outputs, inputs, strict=False))[len(firsts) : scan.carries])
        self.latest.update(zip(scan.outputs, own.outputs, strict=True))
        self.stacks.update(dict.fromkeys(scan.outputs[scan.carries :], scan))
        self.timings.update(dict.fromkeys(scan.outputs, timing.later(clock.last_round)))
        leaving = timing._replace(stages=exit).later(clock.last_round)
        self.timings.update(dict.fromkeys(scan.outputs[: len(firsts)], leaving))

    def rows_of(self, stack: Value, scan: Node, timing: Timing) -> tuple[Value, Value | None]:
        """An array with the slices that a scan takes at a tick, and the row at which they start if it has others."""
        clock, maker = self.clock, self.stacks.get(stack)
        if maker is None or not (any(lags := self.lags(stack, timing)) or clock.rounds > 1):
            start = self.line.first_slice(scan, self.since(timing, clock.round), self.tick)
            return self.at(stack, timing, True), start if clock.rounds > 1 else None
        if maker.params["reverse"] == scan.params["reverse"]:
            return self.rings.find(self.latest[stack], *self.waits(timing, lags, extra=clock.last_round))
        # What was made last is needed first.
        return self.rings.find(self.latest[stack], *self.waits(timing, lags, for_a_round=2 * clock.stages))

    def write_update(self, first: Value, top: Value, end: Value, update: Sequence[Node] | None) -> Timing:
        """A carry changes only at the ticks at which its stage is at a real microbatch."""
        if update is None:
            self.loops.carries.append((first, top, self.latest[end]))
            return self.timings[end]
        timing, names = self.write_nodes(update, top)
        counts = self.since(timing, lambda tick: self.clock.is_real(tick) & (self.clock.round(tick) == 0))
        inputs = [top, names.get(end, end), self.tick]
        end = self.line.add("accumulate", lambda old, new, tick: jnp.where(counts(tick), new, old), inputs, top)
        self.during(timing, -1)
        self.loops.otherwise[end] = top
        first = self.outer.only_on([min(timing.stages)], first) if timing.is_sum else first
        self.loops.carries.append((first, top, end))
        return timing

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
            self.timings[copy], self.latest[copy] = sent, copy
        return self.shared[value]

    def at(self, value: Value, timing: Timing, in_every_round: bool = False) -> Value:
        """The value for the microbatch that each of the timing's stages is at."""
        if value in self.recipes:
            return self.computed(value, timing)
        if value not in self.timings:
            return value
        if not value.size:
            return self.line.zeros(value)
        lags, clock = self.lags(value, timing), self.clock
        pace = clock.stages if in_every_round and clock.rounds > 1 else 0
        key = value, (*lags, *timing.delays) if pace else lags
        if key not in self.delayed:
            extras = range(clock.last_round, -1, -clock.stages) if value in self.stacks else [0]
            waits = (self.waits(timing, lags, extra, pace) for extra in extras)
            parts = [self.rings.read(self.latest[value], *x) if x[0] > 1 else self.latest[value] for x in waits]
            self.delayed[key] = self.line.joined(self.stacks[value], parts, value) if parts[1:] else parts[0]
        return self.delayed[key]

    def lags(self, value: Value, timing: Timing) -> tuple[int, ...]:
        own, stages = self.timings[value], self.timings[value].stages & timing.stages
        return tuple(timing.delays[s] - own.delays[s] if s in stages else 0 for s in range(self.line.count))

    def waits(
        self, timing: Timing, lags: tuple[int, ...], extra: int = 0, for_a_round: int = 0
    ) -> tuple[int, Callable[[Any], Any]]:
        """How deep a ring must be, and how many ticks back a stage reads it."""
        depth, round = max(lags) + extra + for_a_round * (self.clock.rounds - 1) + 1, self.clock.round
        return depth, self.since(timing, lambda tick: self.line.own(lags) + extra + for_a_round * round(tick))

    def computed(self, value: Value, timing: Timing) -> Value:
        def number(tick: Any) -> Any:
            found = jnp.clip(self.clock.microbatch(tick), 0, self.clock.microbatches - 1)
            return self.clock.microbatches - 1 - found if self.loop.params["reverse"] else found

        names, pending = self.versions.setdefault(timing.delays, {}), [value]
        while pending:
            recipe = self.recipes[pending[-1]]
            if pending[-1] in names:
                pending.pop()
            elif recipe is None:
                names[pending.pop()] = self.line.add("clamp", self.since(timing, number), [self.tick], INDEX)
            elif missing := [each for each in outer_reads(recipe) if each in self.recipes and each not in names]:
                pending += missing
            else:
                self.line.nodes += copied([recipe], names)
        return names[value]
