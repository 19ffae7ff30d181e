"""Decide how far each partial sum travels before it is reduced: only as far as saves traffic and changes no number."""

from collections import defaultdict
from collections.abc import Sequence

import jax.numpy as jnp

from meshloom._compiler.module import Module
from meshloom._compiler.place.partition import NONE, ByOperand, Partition, Split
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.magnitudes import least, most_size
from meshloom._graph.placement import without

# A product that leaves this share of a sum, as an adapter's gradient does, is part of that sum: any order may overflow.
_CONTRACTED = 1 / 4


def carry_sums(module: Module) -> None:
    """Let each partial sum travel through linear operations, to be reduced together with others."""
    found = module.found
    found.partial, found.travelling = {}, {}
    sums: dict[str, set[Node]] = defaultdict(set)
    for node, split in found.splits.items():
        if split.reduced and node.outputs[0].is_float and split.results[0].combiner == "sum":
            for axis in split.reduced:
                sums[axis].add(node)
    carried: dict[Node, dict[int, frozenset[str]]] = defaultdict(dict)
    for axis, nodes in sums.items():
        search = _settle(module, axis, nodes)
        for value in search.order:
            found.partial[value] = found.partial.get(value, NONE) | {axis}
            if search.travels(value):
                found.travelling[value] = found.travelling.get(value, NONE) | {axis}
        for node, taken in search.linear.items():
            for position in taken if node not in nodes else ():
                carried[node][position] = carried[node].get(position, NONE) | {axis}
    found.carrying = {node: carrying(found, node, own) for node, own in carried.items()}


def carrying(found: Partition, node: Node, carried: ByOperand) -> Split:
    gone = NONE.union(*carried.values())
    choice = {factor: without(axes, gone) for factor, axes in found.splits[node].choice.items()}
    return found.split(node, choice, carried, checked=True)


def linear_group(node: Node, position: int) -> Sequence[int]:
    """The operands in which a node is linear, all together. Of a product's two, it is the one at `position`."""
    if node.outputs[0].dtype != node.inputs[position].dtype and not _widens(node):
        return []
    if node.traits.bilinear:
        return [position]
    return range(len(node.inputs))[node.traits.linear] if node.traits.linear and not node.traits.stops_sums else []


def has_layers(sizes: Sequence[int]) -> bool:
    """Whether a loop's weights, or its gradients, are enough to be worth taking a layer at a time."""
    return sum(sizes) > 3 * max(sizes, default=0)


def _settle(module: Module, axis: str, sums: set[Node]) -> "_Search":
    """Begin with every sum travelling as far as it can, and stop each that cannot go on or gains nothing."""
    graph, found = module.graph, module.found
    working = {
        facts for facts in set(found.facts.values()) if axis in facts.placement.axes and axis not in facts.stored
    }
    split = {value for value, facts in found.facts.items() if facts in working} | found.inside_experts
    stopped = {*graph.outputs, *split}
    # A narrow sum that travels as it is takes half the bytes before it is widened.
    narrow = module.backend.reduces_before_widening or module.group((axis,)).sums_narrow("all_reduce")
    while True:
        search = _Search(module, sums, split, stopped)
        search.visit(graph)
        more = search.blocked or search.pointless(narrow)
        if not more:
            return search
        stopped |= more


class _Search:
    """For one axis. `split` has the values that the axis splits for more than storage."""

    def __init__(self, module: Module, sums: set[Node], split: set[Value], stopped: set[Value]) -> None:
        self.found, self.is_layerwise = module.found, module.is_layerwise
        self.sums, self.split, self.stopped = sums, split, stopped
        self.trips = 1
        """Of the scans that it is in. Adding over those could grow a part as much as a scale of this size."""
        self.linear: dict[Node, Sequence[int]] = {}
        self.makers: dict[Value, Node] = {}
        self.blocked: set[Value] = set()
        self.uses: dict[Value, dict[Node, None]] = defaultdict(dict)
        self.order: dict[Value, None] = {}
        """The partial sums, in the order in which they are made."""
        # Where a value leaves a body: the value that it becomes, or None if a loop collects it.
        self.exits: dict[Value, Value | None] = {}

    def travels(self, value: Value) -> bool:
        return value in self.order and value not in self.stopped and value not in self.blocked

    def add(self, *values: Value) -> None:
        self.order.update(dict.fromkeys(values))

    def block(self, *values: Value) -> None:
        self.blocked.update(value for value in values if self.travels(value))

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            for value in node.outputs:
                self.makers[value] = node
            if node.bodies:
                self.visit_bodies(node)
                continue
            if node not in self.sums and self.order.keys().isdisjoint(node.inputs):
                continue
            taken = self.linear_inputs(node)
            self.block(*(value for i, value in enumerate(node.inputs) if i not in taken))
            if node in self.sums or any(self.travels(node.inputs[i]) for i in taken):
                self.linear[node] = taken
                self.add(*node.outputs)
                for i in taken:
                    self.uses[node.inputs[i]][node] = None

    def linear_inputs(self, node: Node) -> Sequence[int]:
        if node in self.sums:
            addend = self.found.factors[node].addend
            return [] if addend is None else [addend]
        travelling = [i for i, value in enumerate(node.inputs) if self.travels(value)]
        if not travelling or not self.split.isdisjoint(node.inputs + node.outputs) or len(node.outputs) != 1:
            return []
        largest = max(travelling, key=lambda i: node.inputs[i].size)
        operand, (result,), traits = node.inputs[largest], node.outputs, node.traits
        if (
            not result.is_float
            or not result.size
            or (result.size > operand.size and not (traits.joins or traits.writes))
        ):
            return []
        # One device rounds a sum to float16, where it may overflow, before it does anything else with it.
        if operand.dtype.itemsize < 4 and operand.dtype != jnp.bfloat16 and not traits.rearranges:
            return []
        if node.name == "div" or traits.bilinear:
            # Any other scale could make the parts of a sum infinite, with different signs, and so the sum NaN.
            scale = node.inputs[1 if node.name == "div" else 1 - largest]
            shrinks = (
                least(scale, self.makers) >= 1 if node.name == "div" else most_size(scale, self.makers) <= self.trips
            )
            shrinks |= traits.product and result.size <= _CONTRACTED * operand.size
            if not shrinks or (traits.product and result.dtype.itemsize < 4):
                return []
        return linear_group(node, largest)

    def visit_bodies(self, node: Node) -> None:
        self.block(*node.inputs[node.carries :])
        self.makers.update((top, node) for _, top, _, _ in node.carried())
        self.makers.update((value, each) for body in node.bodies for each in body.nodes for value in each.outputs)
        grew, outer = True, self.trips
        self.trips *= max(1, node.params.get("length", 1))
        while grew:
            for body in node.bodies:
                self.visit(body)
            grew = False
            for first, top, end, last in node.carried():
                if top in self.stopped or top in self.blocked:
                    self.block(first, end)
                elif self.travels(first) or self.travels(end):
                    grew |= top not in self.order
                    self.add(top, last)
                    self.exits[first] = self.exits[end] = None
        self.trips = outer
        sums = [top for _, top, _, _ in node.carried() if self.travels(top) and top.size > 1]
        if self.is_layerwise and has_layers([top.nbytes for top in sums]):
            self.block(*sums)
        self.block(*node.deciders)
        for result, options in [*((stack, [piece]) for stack, piece in node.stacked()), *node.chosen()]:
            by_layer = self.is_layerwise and node.name == "scan" and options[0].size > 1
            if result in self.split or by_layer or not result.size:
                self.block(*options)
            elif any(map(self.travels, options)):
                self.add(result)
                self.exits.update(dict.fromkeys(options, result if node.name == "cond" else None))

    def pointless(self, narrow: bool) -> set[Value]:
        """The sums that meet no other sum later, so that carrying them would only do work at full size."""
        merges: dict[Value, bool] = {}
        found = set()
        for value in reversed(self.order):
            if not self.travels(value):
                continue
            uses = list(self.uses[value])
            onward = [self.merges_in(node) or all(merges.get(v, False) for v in node.outputs) for node in uses]
            # One that is reduced whole where it is gains nothing from leaving a body as parts.
            is_reduced = any(not on and x.outputs[0].size >= value.size for x, on in zip(uses, onward, strict=True))
            if value in self.exits and is_reduced:
                found.add(value)
                continue
            if value in self.exits:
                result = self.exits[value]
                merges[value] = result is None or merges.get(result, False)
                continue
            merges[value] = bool(onward) and all(onward)
            if not merges[value] and not (len(uses) == 1 and _costs_nothing(uses[0], narrow)):
                found.add(value)
        return found

    def merges_in(self, node: Node) -> bool:
        taken = {node.inputs[i] for i in self.linear[node]}
        return sum(map(self.travels, taken)) + (node in self.sums) > 1


def _widens(node: Node) -> bool:
    old, new = node.inputs[0].dtype, node.outputs[0].dtype
    return node.name == "convert_element_type" and new.itemsize > old.itemsize and old.kind != "c"


def _costs_nothing(node: Node, narrow: bool) -> bool:
    """These bring a gradient to its weight's shape and precision, in which it is best reduced."""
    return (_widens(node) and not narrow) or node.traits.rearranges or node.traits.reduces == "sum"
