"""Decide how far each sum over the batch travels as one partial sum a replica before it is reduced."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from meshloom._compiler.batch_flow import BatchFlow
from meshloom._graph.graph import Graph, Node, Value

_REARRANGING = frozenset(["copy", "reshape", "sharding_constraint", "squeeze", "transpose"])

# The inputs in which a primitive is linear, all together: f(a + b) = f(a) + f(b).
_ALL = slice(None)
_LINEAR = {
    **dict.fromkeys(_REARRANGING, _ALL),
    **dict.fromkeys(["add", "add_any", "sub", "neg", "concatenate", "stack", "unstack", "pad", "split"], _ALL),
    **dict.fromkeys(["slice", "rev", "reduce_sum", "broadcast_in_dim", "convert_element_type"], _ALL),
    **dict.fromkeys(["div", "dynamic_slice"], slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter-add": slice(0, 3, 2),
    "select_n": slice(1, None),
}
_BILINEAR = frozenset(["mul", "dot_general"])


@dataclass
class Partials:
    values: set[Value] = field(default_factory=set)
    """The values that are computed as a partial sum on each replica."""
    reduced: set[Value] = field(default_factory=set)
    """Those that are reduced where they are made. The others are handed on unreduced."""
    linear: dict[Node, Sequence[int]] = field(default_factory=dict)
    """The nodes that compute on partial sums, with the inputs that they take as such."""

    def travels(self, value: Value) -> bool:
        return value in self.values and value not in self.reduced


def find_partials(graph: Graph, flow: BatchFlow, *, layerwise: bool) -> Partials:
    """Begin with every sum travelling as far as it can, and stop each that cannot go on or gains nothing."""
    stopped = set(graph.outputs)
    while True:
        search = _Search(flow, stopped, layerwise)
        search.visit(graph)
        more = search.blocked or search.pointless()
        if not more:
            return search.partials
        stopped |= more


class _Search:
    def __init__(self, flow: BatchFlow, stopped: set[Value], layerwise: bool) -> None:
        self.flow, self.layerwise = flow, layerwise
        self.partials = Partials(reduced=set(stopped))
        self.blocked: set[Value] = set()
        self.uses: dict[Value, dict[Node, None]] = defaultdict(dict)
        self.order: dict[Value, None] = {}
        # Where a value leaves a body: the value that it becomes, or None if a loop collects it.
        self.exits: dict[Value, Value | None] = {}

    def travels(self, value: Value) -> bool:
        return self.partials.travels(value) and value not in self.blocked

    def add(self, *values: Value) -> None:
        self.partials.values.update(values)
        self.order.update(dict.fromkeys(values))

    def block(self, *values: Value) -> None:
        self.blocked.update(value for value in values if self.travels(value))

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.bodies:
                self.visit_bodies(node)
                continue
            taken = self.linear_inputs(node)
            self.block(*(value for i, value in enumerate(node.inputs) if i not in taken))
            if node in self.flow.sums or any(self.travels(node.inputs[i]) for i in taken):
                self.partials.linear[node] = taken
                self.add(*node.outputs)
                for i in taken:
                    self.uses[node.inputs[i]][node] = None

    def linear_inputs(self, node: Node) -> Sequence[int]:
        if node in self.flow.sums:
            return [0] if node.name.startswith("scatter") else []
        travelling = [i for i, value in enumerate(node.inputs) if self.travels(value)]
        if not travelling or any(value in self.flow.dims for value in node.inputs + node.outputs):
            return []
        if not all(value.is_float and value.size for value in node.outputs):
            return []
        if node.name in _BILINEAR:
            return [max(travelling, key=lambda i: node.inputs[i].size)]
        if node.name == "broadcast_in_dim" and node.outputs[0].size > node.inputs[0].size:
            return []
        return range(len(node.inputs))[_LINEAR.get(node.name, slice(0))]

    def visit_bodies(self, node: Node) -> None:
        self.block(*node.inputs[node.carries :])
        seen = -1
        while seen != len(self.partials.values):
            seen = len(self.partials.values)
            for body in node.bodies:
                self.visit(body)
            grew = False
            for first, top, end, last in node.carried():
                closed = top in self.flow.dims or top in self.partials.reduced or top in self.blocked
                if closed:
                    self.block(first, end)
                elif self.travels(first) or self.travels(end):
                    grew |= top not in self.partials.values
                    self.add(top, last)
                    self.exits[first] = self.exits[end] = None
            if not grew:
                break
        for result, options in [*((stack, [piece]) for stack, piece in node.stacked()), *node.chosen()]:
            if result in self.flow.dims or (self.layerwise and node.name == "scan" and options[0].size > 1):
                self.block(*options)
            elif any(map(self.travels, options)):
                self.add(result)
                self.exits.update(dict.fromkeys(options, result if node.name == "cond" else None))

    def pointless(self) -> set[Value]:
        """The sums that meet no other sum later, so that carrying them would only do work at full size."""
        merges: dict[Value, bool] = {}
        found = set()
        for value in reversed(self.order):
            if not self.travels(value):
                continue
            uses = list(self.uses[value])
            onward = [self.merges_in(node) or all(merges.get(v, False) for v in node.outputs) for node in uses]
            if value in self.exits:
                result = self.exits[value]
                merges[value] = result is None or merges.get(result, False)
                continue
            merges[value] = bool(onward) and all(onward)
            if not merges[value] and not (len(uses) == 1 and _costs_nothing(uses[0])):
                found.add(value)
        return found

    def merges_in(self, node: Node) -> bool:
        taken = {node.inputs[i] for i in self.partials.linear[node]}
        return sum(map(self.travels, taken)) + (node in self.flow.sums) > 1


def _costs_nothing(node: Node) -> bool:
    """These bring a gradient to its weight's shape and precision, in which it is best reduced."""
    widens = node.name == "convert_element_type" and node.outputs[0].nbytes >= node.inputs[0].nbytes
    return widens or node.name in _REARRANGING or node.name == "reduce_sum"
