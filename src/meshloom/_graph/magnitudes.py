"""Bounds on a value's elements that hold whatever the step is given. A NaN is within any.

`makers` has the node that makes each value, or for a carry, its loop.
"""

import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax.dtypes import float0

from meshloom._graph.graph import Node, Value


def most_size(value: Value, makers: Mapping[Value, Node]) -> float:
    """Of the absolute values."""
    if (known := numbers_of(value)) is not None:
        return float(np.abs(known).max(initial=0))
    if not value.is_float:
        return 1 if value.dtype == bool else jnp.iinfo(value.dtype).max + 1
    if node := makers.get(value):
        if node.traits.copies or node.name == "convert_element_type":
            return most_size(node.inputs[0], makers)
        if node.name == "mul" and any(numbers_of(x) is not None for x in node.inputs):
            return math.prod(most_size(x, makers) for x in node.inputs)
        if node.name == "div" and (divisor := least(node.inputs[1], makers)) > 0:
            return most_size(node.inputs[0], makers) / divisor
    return math.inf


def least(value: Value, makers: Mapping[Value, Node]) -> float:
    if (known := numbers_of(value)) is not None:
        return float(known.min(initial=math.inf))
    if (node := makers.get(value)) is None:
        return -math.inf
    if node.traits.copies or (node.name == "convert_element_type" and value.is_float):
        return least(node.inputs[0], makers)
    if node.name in ("add", "max") and any(numbers_of(x) is not None for x in node.inputs):
        bounds = [least(x, makers) for x in node.inputs]
        return sum(bounds) if node.name == "add" else max(bounds)
    if node.name == "div" and value.is_float and (by := numbers_of(node.inputs[1])) is not None and (by > 0).all():
        return float((least(node.inputs[0], makers) / by).min(initial=math.inf))
    for first, top, end, _ in node.carried():
        if top is value and (step := makers.get(end)) and step.name == "add" and top in step.inputs:
            # A counter, which no loop runs long enough to take round.
            by = numbers_of(step.inputs[step.inputs[0] is top])
            if by is not None and np.isin(by, (0, 1)).all() and value.dtype.itemsize >= 4:
                return least(first, makers)
    return -math.inf


def numbers_of(value: Value) -> np.ndarray | None:
    """Those of a real constant."""
    if value.constant is None or not isinstance(value.constant, np.ndarray | np.generic | int | float):
        return None
    return None if value.dtype.kind == "c" or value.dtype == float0 else np.asarray(value.constant, np.float64)
