"""Keep the values of the last few ticks, for the stages that need them later."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from jax import lax

from meshloom._compiler.schedule.pipeline.line import INDEX
from meshloom._compiler.schedule.pipeline.loops import Loops
from meshloom._graph.graph import Value
from meshloom._graph.traits import declare

declare("write_ring", writes=1)(None)


@dataclass
class Rings:
    """A ring has the value of each tick in turn along its first dimension. A scan writes its slices straight there."""

    loops: Loops
    _rings: dict[Value, tuple[int, Value]] = field(default_factory=dict)

    def find(self, value: Value, depth: int, lag: Callable[[Any], Any]) -> tuple[Value, Value]:
        """A ring, and the row at which it has what `value` was `lag(tick)` ticks ago. That is less than `depth`."""
        if depth > self._rings.get(value, (0,))[0]:
            self._rings[value] = depth, self._write(value, depth)
        (depth, ring), loops = self._rings[value], self.loops
        rows = ring.shape[0] // depth
        return ring, loops.line.add("rem", lambda tick: (tick - lag(tick)) % depth * rows, [loops.tick], INDEX)

    def read(self, value: Value, depth: int, lag: Callable[[Any], Any]) -> Value:
        ring, start = self.find(value, depth, lag)
        rows = ring.shape[0] // self._rings[value][0]

        def read(ring: Any, start: Any) -> Any:
            return lax.dynamic_slice_in_dim(ring, start, rows, allow_negative_indices=False).reshape(value.shape)

        return self.loops.line.add("dynamic_slice", read, [ring, start], value)

    def _write(self, value: Value, depth: int) -> Value:
        loops = self.loops
        maker = next(node for node in reversed(loops.line.nodes) if value in node.outputs)
        piece = dict(maker.stacked()).get(value) if maker in loops.staged else None
        rows, shape = (1, value.shape) if piece is None else (value.shape[0], piece.shape)
        ring = Value((depth * rows, *shape), value.dtype)

        def write(ring: Any, array: Any, tick: Any, number: Any = 0) -> Any:
            row = tick % depth * rows + number
            return lax.dynamic_update_index_in_dim(ring, array, row, 0, allow_negative_indices=False)

        if piece is None:
            written = loops.line.add("write_ring", write, [ring, value, loops.tick], ring)
            loops.during(loops.active[maker], -1)
        else:
            (body,), top = maker.bodies, ring.like()
            inner = replace(loops.line, nodes=body.nodes)
            end = inner.add("write_ring", write, [top, piece, loops.tick, body.inputs[-1]], ring)
            maker.add_carry(ring, top, end, written := ring.like())
        loops.otherwise[written] = ring
        loops.carries.append((loops.outer.zeros(ring), ring, written))
        return written
