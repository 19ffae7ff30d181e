"""Write the nodes by which the stages along some axes work together."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.lower.collectives import Group
from meshloom._compiler.lower.operations import sends_along, zeros_node
from meshloom._compiler.place.reshard import Move
from meshloom._compiler.prepare.selects import as_selects
from meshloom._graph.graph import Graph, Node, Value

INDEX = Value((), np.dtype(np.int32))
FLAG = Value((), np.dtype(bool))


@dataclass
class Line:
    """Every stage runs every node, so that no collective on another axis can be left waiting."""

    group: Group
    cause: str
    nodes: list[Node] = field(default_factory=list)

    @property
    def count(self) -> int:
        return self.group.parts

    def places(self, scan: Node) -> tuple[int, ...]:
        """For each stage, how many come before it."""
        return tuple(range(self.count))[:: -1 if scan.params["reverse"] else 1]

    def own(self, table: Sequence[Any]) -> Any:
        """Traced: this stage's entry."""
        return table[0] if len(set(table)) == 1 else jnp.asarray(np.array(table))[self.group.index()]

    def add(self, name: str, fn: Callable[..., Any], inputs: Sequence[Value], like: Value) -> Value:
        def run(*arrays: Any) -> list[Any]:
            result = fn(*arrays)
            return [jnp.asarray(result, like.dtype) if like.dtype == np.int32 else result]

        self.nodes.append(Node(name, list(inputs), [like.like()], run))
        return self.nodes[-1].outputs[0]

    def zeros(self, like: Value) -> Value:
        self.nodes.append(zeros_node(like.like()))
        return self.nodes[-1].outputs[0]

    def counting(self, start: int, stop: int) -> Value:
        return self.add("iota", lambda: lax.iota(np.int32, stop - start) + start, [], stack_of(stop - start, INDEX))

    def either(self, stages: Collection[int], value: Value, otherwise: Value) -> Value:
        table = [stage in stages for stage in range(self.count)]
        return self.add("select_n", lambda a, b: jnp.where(self.own(table), a, b), [value, otherwise], value)

    def only_on(self, stages: Collection[int], value: Value) -> Value:
        return value if len(stages) == self.count else self.either(stages, value, self.zeros(value))

    def total(self, stages: Collection[int], value: Value) -> Value:
        """On every stage, the sum of what these have."""
        return self._send("all_reduce", self.only_on(stages, value))

    def handed_on(self, scan: Node, value: Value) -> Value:
        """What the stage before has. With several rounds, the last stage comes before the first."""
        return self._send("exchange", value, -1 if scan.params["reverse"] else 1, scan.rounds > 1)

    def _send(self, kind: str, value: Value, shift: int = 0, wraps: bool = False) -> Value:
        if not value.size:
            return value
        move = Move(kind, self.group.axes, self.count, value.shape, value.shape, shift=shift, wraps=wraps)
        self.nodes.append(self.group.node(move, value, "activation" if shift else "partial sum", self.cause))
        return self.nodes[-1].outputs[0]

    def first_slice(self, scan: Node, round_of: Callable[[Any], Any], count: Value) -> Value:
        """Where in a stage's stacks the slices start that it runs in the round `round_of(count)`."""
        length, last = scan.trips // scan.rounds, scan.rounds - 1
        if scan.params["reverse"]:
            return self.add("mul", lambda count: (last - round_of(count)) * length, [count], INDEX)
        return self.add("mul", lambda count: round_of(count) * length, [count], INDEX)

    def run_own_slices(self, scan: Node, starts: Mapping[int, Value], flowing: int) -> Node:
        """Add a stage's part of a scan, for one round. The body's last input is the number of its slice.

        An input whose position is in `starts` is read in place from that row on. Slices that are padding leave the
        first `flowing` carries as they are.
        """
        (body,), length, number = scan.bodies, scan.trips // scan.rounds, INDEX.like()
        inner, ends, whole = replace(self, nodes=[]), list(body.outputs), scan.params["whole_length"]
        for position, start in starts.items():
            inputs = [scan.inputs[position], start, number]
            inner.nodes.append(Node("dynamic_slice", inputs, [body.inputs[position]], _row))
        inner.nodes += body.nodes
        if scan.trips * self.count > whole:
            real = inner.add("lt", lambda i: i < whole - length * self.group.index(), [number], FLAG)
            for i, top in enumerate(body.inputs[:flowing]):
                ends[i] = inner.add("select_n", jnp.where, [real, ends[i], top], top)
        inputs, tops = ([x for i, x in enumerate(each) if i not in starts] for each in (scan.inputs, body.inputs))
        stacks = [Value((length, *x.shape[1:]), x.dtype, None, x.placement) for x in scan.outputs[scan.carries :]]
        own = replace(
            scan,
            inputs=[*inputs, self.counting(0, length)],
            outputs=[*scan.outputs[: scan.carries], *stacks],
            bodies=[Graph([*tops, number], inner.nodes, ends)],
            params=scan.params | {"length": length},
            stages=(),
        )
        self.nodes.append(own)
        return own

    def joined(self, scan: Node, rounds: Sequence[Value], like: Value) -> Value:
        """A stage's stack, from what each round of a scan gave."""
        in_order = rounds[:: -1 if scan.params["reverse"] else 1]
        return (
            self.add("concatenate", lambda *parts: jnp.concatenate(parts), in_order, like) if rounds[1:] else rounds[0]
        )

    def repeat(self, body: Graph, firsts: Sequence[Value], start: int, stop: int) -> list[Value]:
        """Add a loop whose body takes the carries and then a count, and gives the carries."""
        params = {"length": stop - start, "reverse": False, "unroll": 1}
        inputs, lasts = [*firsts, self.counting(start, stop)], [value.like() for value in firsts]
        self.nodes.append(Node("scan", inputs, lasts, params=params, bodies=[body], carries=len(firsts)))
        return lasts


def run_every_branch(graph: Graph) -> None:
    """Where a branch has a collective, run them all and select. An exchange on any axis waits for every device."""

    def opened(node: Node) -> list[Node] | None:
        sends = node.name == "cond" and any(sends_along(each) or each.traits.collective for each in node.walk())
        return as_selects(node) if sends else None

    graph.rewrite(opened)


def stack_of(length: int, value: Value) -> Value:
    return Value((length, *value.shape), value.dtype)


def _row(stack: Any, start: Any, number: Any) -> list[Any]:
    return [lax.dynamic_index_in_dim(stack, start + number, keepdims=False, allow_negative_indices=False)]
