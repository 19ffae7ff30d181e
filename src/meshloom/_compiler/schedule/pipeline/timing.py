"""Say for each value of a loop over microbatches on which stages it is right, and how late."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshloom._compiler.lower.operations import sends_along
from meshloom._compiler.place.partials import linear_group
from meshloom._graph.graph import Node, Value


class Timing(NamedTuple):
    delays: tuple[int, ...]
    """For each stage, how many ticks after a microbatch has begun it has the value for that microbatch."""
    stages: frozenset[int]
    """Those on which it is right."""
    is_sum: bool = False
    """Whether each of those has only a term of it."""

    @property
    def is_everywhere(self) -> bool:
        return len(self.stages) == len(self.delays) and not self.is_sum

    @property
    def latest(self) -> int:
        return max(self.delays[stage] for stage in self.stages)

    def covers(self, stages: frozenset[int]) -> bool:
        return self.stages >= stages and not self.is_sum

    def later(self, ticks: int) -> "Timing":
        """On the stages where it is right."""
        return self._replace(delays=tuple(x + ticks * (stage in self.stages) for stage, x in enumerate(self.delays)))


class Clock(NamedTuple):
    """Microbatches begin in groups of one for each stage. Each group goes round the stages `rounds` times."""

    microbatches: int
    stages: int
    rounds: int

    @property
    def last_round(self) -> int:
        """The ticks from a microbatch's first round to its last."""
        return (self.rounds - 1) * self.stages

    def ticks(self, timing: Timing, rounds: int = 1) -> frozenset[int]:
        """Those at which any of its stages is in one of the first `rounds` of a microbatch."""
        begins = [number + number // self.stages * self.last_round for number in range(self.microbatches)]
        delays = {timing.delays[stage] + each * self.stages for stage in timing.stages for each in range(rounds)}
        return frozenset(begin + delay for begin in begins for delay in delays)

    def microbatch(self, tick: Any) -> Any:
        """Traced: the one that a stage with no delay is at."""
        return tick if self.rounds == 1 else tick // (self.stages * self.rounds) * self.stages + tick % self.stages

    def round(self, tick: Any) -> Any:
        return 0 if self.rounds == 1 else tick // self.stages % self.rounds

    def is_real(self, tick: Any) -> Any:
        return (tick >= 0) & (self.microbatch(tick) < self.microbatches)


def after(timings: Iterable[Timing], count: int) -> tuple[int, ...]:
    return tuple(map(max, zip((0,) * count, *(timing.delays for timing in timings), strict=True)))


def communicates(nodes: Sequence[Node], axes: tuple[str, ...]) -> bool:
    """Whether the stages send to each other in these nodes, and so must be at the same microbatch."""
    return any(not set(axes).isdisjoint(sends_along(node)) for outer in nodes for node in outer.walk())


def terms_of(node: Node, timings: Mapping[Value, Timing]) -> Sequence[int]:
    """The operands to take as terms on different stages. So the two gradients of a tied table meet only at the end."""
    limited = {i: timings[v] for i, v in enumerate(node.inputs) if v in timings and not timings[v].is_everywhere}
    if not limited or len(node.outputs) != 1 or not node.outputs[0].is_float or node.outputs[0].dtype == np.float16:
        return ()
    first = max(limited, key=lambda i: (limited[i].is_sum, node.inputs[i].size))
    if node.moves:
        group: Sequence[int] = [0] * (node.moves[0].combiner == "sum")
    else:
        group = () if node.bodies else linear_group(node, first)
    if any(node.inputs[i] is value for i in group for j, value in enumerate(node.inputs) if j not in group):
        return ()
    terms = [limited[i] for i in group if i in limited]
    return group if any(term.is_sum for term in terms) or len({term.stages for term in terms}) > 1 else ()


def varies(tile: Value, axes: tuple[str, ...]) -> bool:
    """Whether it may differ from stage to stage."""
    return tile.placement is not None and not tile.placement.partial.union(tile.placement.axes).isdisjoint(axes)
