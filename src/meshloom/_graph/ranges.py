"""Interval arithmetic that knows of infinity, NaN, overflow and numbers that are flushed to zero."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from meshloom._graph.graph import Node, Value

_TINY = float(np.finfo(np.float32).tiny)


class Range(NamedTuple):
    """Holds every element of an array. False and true are 0 and 1."""

    low: float
    high: float
    nan: bool = False

    def is_only(self, number: float) -> bool:
        return self == (number, number, False)

    @property
    def has_zero(self) -> bool:
        return self.low < _TINY and self.high > -_TINY

    @property
    def has_infinity(self) -> bool:
        return math.isinf(self.low) or math.isinf(self.high)


ANY = Range(-math.inf, math.inf, True)


def keeps_numbers(node: Node) -> bool:
    """Whether it repeats the numbers of its operand in their order, if the result's dtype can hold them."""
    return node.traits.keeps_order or node.name in ("conj", "convert_element_type", "real")


def is_real(dtype: Any) -> bool:
    """Whether it is a float that overflows to infinity, which some of 8 bits do not."""
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def range_of(value: Value) -> Range:
    """From its dtype, and its number if it is a scalar constant."""
    if not is_real(value.dtype) and not is_whole(value.dtype):
        return ANY
    if isinstance(value.constant, np.ndarray | np.generic | int | float) and not value.shape:
        number = float(value.constant)
        return _rounded(ANY if math.isnan(number) else Range(number, number), value.dtype)
    return _rounded(ANY, value.dtype)


def result_range(node: Node, operands: Sequence[Range]) -> Range:
    """For an operation on each element, or a reduction."""
    name, dtype = node.name, node.outputs[0].dtype
    if not all(is_real(value.dtype) or is_whole(value.dtype) for value in (*node.inputs, *node.outputs)):
        return range_of(node.outputs[0])
    if name == "convert_element_type" and dtype == np.bool_:
        found = _RULES["ne"](operands[0], Range(0, 0))
    elif keeps_numbers(node) or node.traits.reduces in ("max", "min"):
        found = operands[0]
    elif name == "reduce_sum":
        found = operands[0] if operands[0].is_only(0) else ANY
    elif name == "integer_pow":
        found = _integer_power(operands[0], node.params["y"])
    elif name == "select_n":
        found = _hull([operands[1 + branch] for branch in branches(operands[0], len(operands) - 1)])
    else:
        rules = _LOGIC if node.inputs[0].dtype == np.bool_ else _RULES
        found = rules[name](*operands) if name in rules else ANY
    return _rounded(found, dtype)


def branches(picker: Range, count: int) -> Sequence[int]:
    """Those that a select may take."""
    return [int(picker.low)] if picker.low == picker.high and 0 <= picker.low < count else range(count)


def is_whole(dtype: Any) -> bool:
    """Whether it is an integer or a truth value."""
    return dtype is not None and (dtype == np.bool_ or jnp.issubdtype(dtype, jnp.integer))


def _rounded(x: Range, dtype: Any) -> Range:
    if not is_real(dtype):
        every = Range(0, 1) if dtype == np.bool_ else Range(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        fits = not x.nan and max(every.low, -(2**52)) <= x.low <= x.high <= min(every.high, 2**52)
        return Range(math.floor(x.low), math.ceil(x.high)) if fits else every
    with np.errstate(over="ignore"):
        low, high = (float(np.array(bound, np.float64).astype(dtype)) for bound in x[:2])
    # Roots and quotients are approximate, so what comes near the largest number may pass it.
    limit = float(jnp.finfo(dtype).max) / 2
    low = -math.inf if low < -limit else 0 if 0 < low < _TINY else low
    high = math.inf if high > limit else 0 if -_TINY < high < 0 else high
    return Range(low, high, x.nan)


def _hull(ranges: Sequence[Range]) -> Range:
    return Range(min(x.low for x in ranges), max(x.high for x in ranges), any(x.nan for x in ranges))


def _corners(fn: Callable[..., Any], *operands: Range) -> Range:
    """For a function that only rises, or only falls, with each operand."""
    with np.errstate(all="ignore"):
        ends = [float(fn(*map(np.float64, corner))) for corner in itertools.product(*(x[:2] for x in operands))]
    return ANY if any(map(math.isnan, ends)) else Range(min(ends), max(ends), any(x.nan for x in operands))


def _multiply(a: Range, b: Range) -> Range:
    return ANY if (a.has_zero and b.has_infinity) or (a.has_infinity and b.has_zero) else _corners(np.multiply, a, b)


def _divide(a: Range, b: Range) -> Range:
    return ANY if b.has_zero else _corners(np.divide, a, b)


def _magnitude(x: Range) -> Range:
    ends = _corners(abs, x)
    return ends._replace(low=0) if x.has_zero else ends


def _power(x: Range, exponent: Range) -> Range:
    # The reciprocal of zero has either sign.
    is_defined = exponent.low == exponent.high and (x.low > 0 or (x.low == 0 and exponent.low > 0))
    return _corners(np.power, x, exponent) if is_defined else ANY


def _integer_power(x: Range, exponent: int) -> Range:
    return _power(x if exponent % 2 else _magnitude(x), Range(exponent, exponent))


def _compared(compare: Callable[..., Any], a: Range, b: Range) -> Range:
    return Range(0, 1) if a.nan or b.nan else _corners(compare, a, b)


def _equal(a: Range, b: Range) -> Range:
    if a.high < b.low or b.high < a.low:
        return Range(0, 0)
    return Range(int(a.is_only(b.low) and b.is_only(a.low)), 1)


def _not(x: Range) -> Range:
    return Range(1 - x.high, 1 - x.low)


_RULES: dict[str, Callable[..., Range]] = {
    "abs": _magnitude,
    "add": lambda a, b: _corners(np.add, a, b),
    "add_any": lambda a, b: _corners(np.add, a, b),
    "clamp": lambda low, x, high: _corners(np.clip, x, low, high),
    "div": _divide,
    "eq": _equal,
    "ge": lambda a, b: _compared(np.greater_equal, a, b),
    "gt": lambda a, b: _compared(np.greater, a, b),
    "is_finite": lambda x: Range(int(not x.nan and not x.has_infinity), 1),
    "le": lambda a, b: _compared(np.less_equal, a, b),
    "lt": lambda a, b: _compared(np.less, a, b),
    "max": lambda a, b: _corners(np.maximum, a, b),
    "min": lambda a, b: _corners(np.minimum, a, b),
    "mul": _multiply,
    "ne": lambda a, b: _not(_equal(a, b)),
    "neg": lambda x: _corners(np.negative, x),
    "pow": _power,
    "rsqrt": lambda x: _power(x, Range(-0.5, -0.5)),
    "sign": lambda x: _corners(np.sign, x),
    "sqrt": lambda x: _corners(np.sqrt, x),
    "square": lambda x: _integer_power(x, 2),
    "sub": lambda a, b: _corners(np.subtract, a, b),
    "tanh": lambda x: _corners(np.tanh, x),
}
_LOGIC: dict[str, Callable[..., Range]] = {
    "and": _RULES["min"],
    "not": _not,
    "or": _RULES["max"],
    "reduce_and": lambda x: x,
    "reduce_or": lambda x: x,
}
