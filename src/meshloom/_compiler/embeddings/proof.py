"""Work out what an update does to the rows that have no gradient, whatever the table and its slots hold there.

Zero times a learning rate is zero only if that rate is finite, which is not known until the step runs. So a fact may
rest on conditions. Each is about a value that is the same in all those rows, and so costs next to nothing to test.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from meshloom._compiler.embeddings.flow import Cone, Flow, Wiring, is_pointwise
from meshloom._graph.graph import Node, Value
from meshloom._graph.ranges import ANY, Range, branches, is_real, keeps_numbers, range_of, result_range

# What a number that is not known is taken to be, by what is done with it: a rate, a divisor or an epsilon.
_RATE, _POSITIVE = Range(-(2.0**32), 2.0**32), Range(2.0**-64, 2.0**32)
_EXPECTED = {"mul": (_RATE, _RATE), "div": (_RATE, _POSITIVE), "add": (_POSITIVE, _POSITIVE)}
# How far back a constant, a branch of a select, or a square is looked into.
_DEPTH = 6


class Condition(NamedTuple):
    value: Value
    range: Range


class Untouched(NamedTuple):
    """About a value, in the rows that have no gradient."""

    range: Range
    same: Value | None = None
    """A held array whose numbers it has."""
    conditions: tuple[Condition, ...] = ()


def prove(flow: Flow, cone: Cone, wiring: Wiring) -> dict[Value, Untouched]:
    return _Prover(flow, cone, wiring).facts


class _Prover:
    def __init__(self, flow: Flow, cone: Cone, wiring: Wiring) -> None:
        self.flow, self.cone, self.wiring = flow, cone, wiring
        self.facts: dict[Value, Untouched] = {}
        successors = dict(zip(wiring.graph.inputs, wiring.graph.outputs, strict=False))
        for value in cone.held:
            # The one thing that is taken on trust, since a test would have to read the whole slot.
            is_sum = value in successors and self.adds_squares(successors[value], value, _DEPTH)
            self.facts[value] = Untouched(Range(0, math.inf) if is_sum else range_of(value), value)
        for node in cone.nodes:
            for _, _, end, last in node.carried():
                if last in cone.values:
                    # The body has been followed for its first trip only, so this is an expectation.
                    ending = self.fact_of(end).range
                    self.facts[last] = Untouched(ending, conditions=(Condition(last, ending),))
            if node in flow.seeds:
                self.facts[node.outputs[0]] = self.fact_of(node.inputs[0])
            elif not node.bodies:
                self.facts[node.outputs[0]] = self.result(node, {}, _DEPTH)

    def fact_of(self, value: Value) -> Untouched:
        if value in self.facts:
            return self.facts[value]
        if value in self.cone.values:
            return self.fact_of(self.wiring.carries[value][0])
        return Untouched(self.constant_range(value, _DEPTH))

    def constant_range(self, value: Value, depth: int) -> Range:
        node = self.wiring.makers.get(value)
        if node is None or not depth or not (is_pointwise(node) or keeps_numbers(node)):
            return range_of(value)
        return result_range(node, [self.constant_range(each, depth - 1) for each in node.inputs])

    def operand(self, node: Node, position: int, narrowed: Mapping[Value, Untouched], depth: int) -> Untouched:
        value = node.inputs[position]
        if value in self.cone.of_held:
            again = narrowed and depth and value not in narrowed and value not in self.cone.held
            if again and is_pointwise(maker := self.wiring.makers[value]):
                return self.result(maker, narrowed, depth - 1)
            return narrowed.get(value) or self.facts[value]
        fact = self.fact_of(value)
        if fact.range.nan and value not in self.flow.values and node.name in _EXPECTED and is_real(value.dtype):
            low, high, _ = _EXPECTED[node.name][position]
            limits = jnp.finfo(value.dtype)
            low = max(low, float(limits.tiny if low > 0 else limits.min))
            expected = Range(low, min(high, float(limits.max)))
            return Untouched(expected, conditions=(Condition(value, expected),))
        if fact.conditions and node.outputs[0] in self.cone.of_held:
            # It is tested where it meets the table, however it came about.
            is_testable = not fact.range.nan
            return Untouched(fact.range, conditions=(Condition(value, fact.range),)) if is_testable else Untouched(ANY)
        return fact

    def result(self, node: Node, narrowed: Mapping[Value, Untouched], depth: int) -> Untouched:
        operands = [self.operand(node, position, narrowed, depth) for position in range(len(node.inputs))]
        used = operands
        if node.name == "select_n":
            if not narrowed and (known := self.where_true(node.inputs[0])):
                operands[2] = self.operand(node, 2, known, depth)
            used = [operands[0], *(operands[1 + i] for i in branches(operands[0].range, len(operands) - 1))]
        found, same = result_range(node, [each.range for each in operands]), _same(node, used)
        if same is None and found == range_of(node.outputs[0]):
            return Untouched(found)
        return Untouched(found, same, tuple(dict.fromkeys(condition for each in used for condition in each.conditions)))

    def where_true(self, picker: Value) -> dict[Value, Untouched]:
        """What `x > 0` says about `x`, as in Optax's Adagrad."""
        node = self.wiring.makers.get(picker)
        if node is None or node.name != "gt" or node.inputs[0] not in self.cone.of_held:
            return {}
        value, bound = node.inputs[0], self.fact_of(node.inputs[1])
        if not is_real(value.dtype) or bound.conditions or bound.range.low < 0:
            return {}
        least = max(bound.range.low, float(jnp.finfo(value.dtype).smallest_subnormal))
        return {value: self.facts[value]._replace(range=Range(least, math.inf))}

    def adds_squares(self, value: Value, slot: Value, depth: int) -> bool:
        """Whether it is the slot plus a square, or in places just the slot."""
        node = self.wiring.makers.get(value)
        if node is None or not depth or not is_real(slot.dtype):
            return False
        if node.name == "add" and slot in node.inputs:
            return self.is_square(node.inputs[1 - node.inputs.index(slot)], depth)
        options = {"select_n": node.inputs[1:], "convert_element_type": node.inputs}.get(node.name, [])
        changed = [each for each in options if each is not slot]
        return bool(changed) and all(self.adds_squares(each, slot, depth - 1) for each in changed)

    def is_square(self, value: Value, depth: int) -> bool:
        """A sum or a mean of squares counts too."""
        node = self.wiring.makers.get(value)
        if node is None or not depth:
            return False
        is_mean = node.name == "div" and self.constant_range(node.inputs[1], depth).low > 0
        if is_mean or keeps_numbers(node) or node.traits.reduces == "sum":
            return self.is_square(node.inputs[0], depth - 1)
        if node.name == "mul":
            return node.inputs[0] is node.inputs[1]
        return node.name == "square" or (node.name == "integer_pow" and node.params["y"] == 2)


def _same(node: Node, operands: Sequence[Untouched]) -> Value | None:
    """The held array that a result equals. A select has only the branches that it may take among its `operands`."""
    options: Sequence[Untouched] = ()
    if node.name == "select_n":
        options = operands[1:]
    elif keeps_numbers(node):
        options = operands
    elif node.traits.adds or node.name in ("mul", "div"):
        neutral, (left, right) = int(node.name in ("mul", "div")), operands
        commutes = node.name not in ("sub", "div")
        options = [left] if right.range.is_only(neutral) else [right] * (commutes and left.range.is_only(neutral))
    sources, (result,) = {each.same for each in options}, node.outputs
    if len(sources) != 1 or (source := sources.pop()) is None or source.shape != result.shape:
        return None
    widens = is_real(source.dtype) and is_real(result.dtype) and result.dtype.itemsize > source.dtype.itemsize
    return source if widens or source.dtype == result.dtype else None
