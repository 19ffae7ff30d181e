"""Find the inputs that a step returns as they were, though it may add zero to them, as Optax does to frozen weights."""

import math

from meshloom._graph.graph import Graph, Node, Value, prune
from meshloom._graph.magnitudes import numbers_of


def find_unchanged(graph: Graph) -> frozenset[int]:
    """Their positions. The graph then returns those inputs themselves."""
    same: dict[Value, Value] = {}
    zeros: set[Value] = set()
    for node in graph.nodes:
        traits = node.traits
        if node.manual or not (traits.copies or (traits.elementwise and (traits.linear or traits.bilinear))):
            continue
        (result,), flags = node.outputs, [value in zeros or _number(value) == 0 for value in node.inputs]
        is_finite = (flag or math.isfinite(_number(value)) for flag, value in zip(flags, node.inputs, strict=True))
        if any(flags) and all(is_finite) and (traits.bilinear or len(flags) == 1):
            zeros.add(result)
        elif len(sources := {same.get(value, value) for value in _candidates(node, flags)}) == 1:
            (source,) = sources
            if (source.shape, source.dtype) == (result.shape, result.dtype):
                same[result] = source
    pairs = enumerate(zip(graph.inputs, graph.outputs, strict=False))
    found = [i for i, (old, new) in pairs if same.get(new, new) is old]
    if any(graph.outputs[i] in same for i in found):
        for i in found:
            graph.outputs[i] = graph.inputs[i]
        prune(graph)
    return frozenset(found)


def _candidates(node: Node, is_zero: list[bool]) -> list[Value]:
    """The result is one of these."""
    if node.name in ("add", "sub") and is_zero[1]:
        return node.inputs[:1]
    if node.name == "select_n" or (node.name == "add" and is_zero[0]):
        return node.inputs[1:]
    return node.inputs if node.name in ("convert_element_type", "copy") else []


def _number(value: Value) -> float:
    """NaN for what is not a real scalar constant."""
    known = None if value.shape else numbers_of(value)
    return math.nan if known is None else float(known)
