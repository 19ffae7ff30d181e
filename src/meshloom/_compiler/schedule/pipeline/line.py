"""Write the nodes by which the stages along some axes work together."""

from collections.abc import Callable, Collection, Sequence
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
        """What the stage before has."""
        return self._send("exchange", value, shift=-1 if scan.params["reverse"] else 1)

    def _send(self, kind: str, value: Value, shift: int = 0) -> Value:
        if not value.size:
            return value
        move = Move(kind, self.group.axes, self.count, value.shape, value.shape, shift=shift)
        self.nodes.append(self.group.node(move, value, "activation" if shift else "partial sum", self.cause))
        return self.nodes[-1].outputs[0]

    def run_own_slices(self, scan: Node) -> None:
        """Add a stage's part of a scan. Slices that are padding leave the carries as they are."""
        (body,), length, whole = scan.bodies, scan.params["length"], scan.params["whole_length"]
        if scan.carries and length * self.count > whole:
            flags, flag = Value((length,), np.dtype(bool)), Value((), np.dtype(bool))
            real = self.add("lt", lambda: lax.iota(np.int32, length) < whole - length * self.group.index(), [], flags)
            inner = replace(self, nodes=list(body.nodes))
            ends = [inner.add("select_n", jnp.where, [flag, end, top], top) for _, top, end, _ in scan.carried()]
            body = Graph([*body.inputs, flag], inner.nodes, [*ends, *body.outputs[scan.carries :]])
            scan = replace(scan, inputs=[*scan.inputs, real], bodies=[body])
        self.nodes.append(replace(scan, stages=()))

    def repeat(self, body: Graph, firsts: Sequence[Value], start: int, stop: int) -> list[Value]:
        """Add a loop whose body takes the carries and then a count, and gives the carries."""
        run_every_branch(body)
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
