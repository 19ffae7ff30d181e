"""The compiler's own picture of a program: flat lists of nodes, nested only at loops and branches.

A body reads outer values directly, so the only values that cross into or out of one are a loop's
carries, a scan's stacked inputs and outputs, and a branch's results.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp

from meshloom._graph.traits import TRAITS, UNKNOWN, Traits

# How often a loop of unknown length is taken to run, where work has to be weighed.
_UNKNOWN_TRIPS = 8

Shape = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    """None for what is no array, such as a token or a reference."""
    constant: Any = None
    placement: Any = None
    """In a device's program, where the array is of which this is a tile."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * getattr(self.dtype, "itemsize", 0)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and jnp.issubdtype(self.dtype, jnp.inexact)

    def like(self) -> "Value":
        return Value(self.shape, self.dtype, None, self.placement)


@dataclass(eq=False, slots=True)
class Graph:
    inputs: list[Value]
    nodes: list["Node"]
    outputs: list[Value]

    def walk(self) -> Iterator["Node"]:
        """Every node, each before those of its bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def graphs(self) -> list["Graph"]:
        """Itself, and each body inside it."""
        return [self, *(body for node in self.walk() for body in node.bodies)]

    def runs(self, times: int = 1) -> Iterator[tuple["Node", int]]:
        """As `walk`, with how often each node runs."""
        for node in self.nodes:
            yield node, times
            for body in node.bodies:
                yield from body.runs(times * node.trips)

    def rewrite(self, change: Callable[["Node"], Sequence["Node"] | None]) -> bool:
        """Put what `change` gives for a node in its place, bodies first. Returns whether it gave anything."""
        nodes: list[Node] = []
        changed = False
        for node in self.nodes:
            for body in node.bodies:
                changed |= body.rewrite(change)
            new = change(node)
            nodes += [node] if new is None else new
            changed |= new is not None
        self.nodes = nodes
        return changed

    def own_values(self) -> set[Value]:
        """Its inputs, and the results of its nodes. Those inside their bodies are left out."""
        return {*self.inputs, *(value for node in self.nodes for value in node.outputs)}

    def copy(self) -> "Graph":
        """With the same inputs, and nodes and results of its own."""
        names: dict[Value, Value] = {}
        nodes = copied(self.nodes, names)
        return Graph(list(self.inputs), nodes, [names.get(value, value) for value in self.outputs])


@dataclass(eq=False, slots=True)
class Node:
    """One operation. With bodies, it is one of:

    - `scan`: inputs are (carries, stacked inputs), outputs are (carries, stacked outputs).
    - `while`: inputs and outputs are the carries. Its two bodies, test and step, share their inputs.
    - `cond`: the input picks a body, whose outputs become the node's.
    """

    name: str
    inputs: list[Value]
    outputs: list[Value]
    run: Callable[..., Sequence[Any]] | None = None
    params: dict[str, Any] = field(default_factory=dict)
    bodies: list[Graph] = field(default_factory=list)
    carries: int = 0
    has_effects: bool = False
    manual: frozenset[str] = frozenset()
    """Inside a user's `shard_map`, the mesh axes that it has taken. Shapes there are those of its tiles."""
    stages: tuple[str, ...] = ()
    """For a scan, the mesh axes that split its stacks along its length. Its body has them as `manual`."""
    source: tuple[Any, ...] = ()
    """Where it was traced, for `source_line`."""
    label: str | None = None
    """A name for it in the compiled program."""
    moves: tuple[Any, ...] = ()
    """For a node that moves tiles, the `Move` of each operand."""

    @property
    def traits(self) -> Traits:
        return TRAITS.get(self.name, UNKNOWN)

    @property
    def trips(self) -> int:
        """How often its bodies run."""
        return _UNKNOWN_TRIPS if self.name == "while" else self.params.get("length", 1)

    @property
    def rounds(self) -> int:
        """For a scan with stages, how many separate runs of its slices each stage has."""
        return self.params.get("rounds", 1) if self.stages else 1

    @property
    def along(self) -> tuple[str | int, ...]:
        """For a scan, how the first dimension of its stacks is placed."""
        return self.stages if self.rounds == 1 else (self.rounds, *self.stages)

    @property
    def deciders(self) -> list[Value]:
        """The values that pick a branch, or end a loop."""
        return self.inputs if self.name == "cond" else self.bodies[0].outputs if self.name == "while" else []

    def on(self, inputs: list[Value], outputs: list[Value]) -> "Node":
        """The same operation on other values. It is several times as quick as `replace`."""
        place = self.manual, self.stages, self.source, self.label, self.moves
        return Node(
            self.name, inputs, outputs, self.run, self.params, self.bodies, self.carries, self.has_effects, *place
        )

    def walk(self) -> Iterator["Node"]:
        return Graph([], [self], []).walk()

    def carried(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """For each carry: its first value, its names at the top and the end of the body, its last value."""
        for i in range(self.carries):
            yield self.inputs[i], self.bodies[-1].inputs[i], self.bodies[-1].outputs[i], self.outputs[i]

    def add_carry(self, first: Value, top: Value, end: Value, last: Value) -> None:
        """Give a scan one more, after the others."""
        (body,), count = self.bodies, self.carries
        self.inputs, body.inputs, body.outputs, self.outputs = (
            [*values[:count], value, *values[count:]]
            for values, value in ((self.inputs, first), (body.inputs, top), (body.outputs, end), (self.outputs, last))
        )
        self.carries += 1

    def sliced(self) -> list[tuple[Value, Value]]:
        """For each stacked input of a scan: the stack, and the slice that the body sees."""
        if self.name != "scan" or not self.bodies:
            return []
        return list(zip(self.inputs, self.bodies[0].inputs, strict=True))[self.carries :]

    def stacked(self) -> list[tuple[Value, Value]]:
        """For each stacked output of a scan: the stack, and the slice that the body gives."""
        if self.name != "scan" or not self.bodies:
            return []
        return list(zip(self.outputs, self.bodies[0].outputs, strict=True))[self.carries :]

    def chosen(self) -> list[tuple[Value, list[Value]]]:
        """For each result of a cond: the result, and what each branch gives for it."""
        if self.name != "cond" or not self.bodies:
            return []
        return [(result, [body.outputs[i] for body in self.bodies]) for i, result in enumerate(self.outputs)]

    def links(self) -> list[tuple[Value, Value]]:
        """Each value with one that this node makes from it, or passes it into or out of a body as."""
        if self.traits.barrier:
            return list(zip(self.inputs, self.outputs, strict=True))
        if not self.bodies:
            return [(value, result) for value in self.inputs for result in self.outputs]
        found = [link for first, top, end, last in self.carried() for link in ((first, top), (end, top), (top, last))]
        found += [*self.sliced(), *((piece, stack) for stack, piece in self.stacked())]
        return found + [(option, result) for result, options in self.chosen() for option in options]

    def reads(self) -> list[Value]:
        """The inputs, and every value that the bodies mention."""
        found = list(self.inputs)
        for body in self.bodies:
            found += body.outputs
            for node in body.nodes:
                found += node.reads()
        return found


def outer_reads(node: Node) -> list[Value]:
    """Those of a node's reads that exist before it runs."""
    if not node.bodies:
        return list(node.inputs)
    own = {value for each in node.walk() for body in each.bodies for value in body.own_values()}
    return [value for value in node.reads() if value not in own]


def users_of(graph: Graph) -> dict[Value, list[Node | None]]:
    """The graph's own nodes that read each value. None stands for its results."""
    users: dict[Value, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for value in set(node.reads()):
            users[value].append(node)
    for value in graph.outputs:
        users[value].append(None)
    return users


def dependents(graph: Graph, sources: Sequence[Value]) -> set[Value]:
    """`sources`, and the graph's own values that may be computed from them."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.reads()):
            found.update(node.outputs)
    return found


def reached(graph: Graph, sources: Iterable[Value], *, backwards: bool = False) -> set[Value]:
    """`sources`, and what is computed from them, inside loops and branches too. Or what they are computed from."""
    readers: dict[Value, list[Value]] = {}
    for node in graph.walk():
        for link in node.links():
            readers.setdefault(link[backwards], []).append(link[not backwards])
    found, pending = set(), list(sources)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += readers.get(value, ())
    return found


def substitute(graph: Graph, aliases: dict[Value, Value]) -> None:
    """Make every use of a key of `aliases` a use of its value."""

    def resolve(value: Value) -> Value:
        while value in aliases:
            value = aliases[value]
        return value

    graph.outputs = [resolve(value) for value in graph.outputs]
    for node in graph.nodes:
        node.inputs = [resolve(value) for value in node.inputs]
        for body in node.bodies:
            substitute(body, aliases)


def copied(nodes: Iterable[Node], names: dict[Value, Value]) -> list[Node]:
    """The nodes with new results, reading what `names` has for each value. The new names are added to it."""

    def renamed(values: list[Value]) -> list[Value]:
        return [names.get(value, value) for value in values]

    copies = []
    for node in nodes:
        inputs = renamed(node.inputs)
        names.update((value, value.like()) for body in node.bodies[-1:] for value in body.inputs)
        bodies = [Graph(renamed(x.inputs), copied(x.nodes, names), renamed(x.outputs)) for x in node.bodies]
        names.update((value, value.like()) for value in node.outputs)
        copies.append(replace(node, inputs=inputs, outputs=renamed(node.outputs), bodies=bodies))
    return copies


def prune(graph: Graph) -> None:
    """Drop the nodes, carries and stacks that neither an output nor an effect depends on."""
    makers: dict[Value | Node, Node] = {}
    needs: dict[Value | Node, list[Value | Node]] = defaultdict(list)
    pending: list[Value | Node] = list(graph.outputs)
    for node in graph.walk():
        if node.has_effects:
            pending.append(node)
        for output in node.outputs:
            makers[output] = node
        if node.bodies:
            needs[node] += node.deciders
            for source, value in node.links():
                needs[value].append(source)
    live: set[Value | Node] = set()
    while pending:
        item = pending.pop()
        if item not in live:
            live.add(item)
            pending += needs.get(item, ())
            if item in makers:
                pending.append(makers[item])
            elif isinstance(item, Node) and not item.bodies:
                pending += item.inputs
    _sweep(graph, live)


def _sweep(graph: Graph, live: set[Value | Node]) -> None:
    def kept(values: list[Value], keep: list[bool]) -> list[Value]:
        return [value for value, wanted in zip(values, keep, strict=True) if wanted]

    graph.nodes = [node for node in graph.nodes if node in live]
    for node in graph.nodes:
        if not node.bodies:
            continue
        inputs = [value in live for value in node.bodies[-1].inputs]
        outputs = inputs[: node.carries] + [value in live for value in node.outputs[node.carries :]]
        if node.name != "cond":
            node.inputs = kept(node.inputs, inputs)
        node.outputs = kept(node.outputs, outputs)
        node.carries = sum(inputs[: node.carries])
        for body in node.bodies:
            body.inputs = kept(body.inputs, inputs)
            if node.name != "while" or body is node.bodies[-1]:
                body.outputs = kept(body.outputs, outputs)
            _sweep(body, live)
