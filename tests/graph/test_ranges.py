"""The interval arithmetic that the proof rests on holds for what XLA computes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from meshloom._graph.jaxprs import Reader
from meshloom._graph.ranges import Range, result_range

ENDS = np.float32([-np.inf, -3e38, -2, -1e-30, -0.0, 0, 1e-30, 0.5, 1, 3e38, np.inf])
UNARY = [lax.abs, lax.neg, lax.sqrt, lax.rsqrt, lax.square, lax.sign, lax.tanh, lax.is_finite, lambda x: x**-2]
UNARY += [lambda x: x**3, lambda x: x.astype(np.float16), lambda x: x.astype(bool)]
BINARY = [lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, lax.pow, lax.eq, lax.ne, lax.gt, lax.le]


@pytest.mark.parametrize(("functions", "count"), [(UNARY, 1), (BINARY, 2)], ids=["unary", "binary"])
def test_every_result_lies_in_its_range(functions, count):
    numbers = np.append(ENDS, np.float32(np.nan))
    grid = list(map(jnp.asarray, np.meshgrid(*[numbers] * count, indexing="ij")))
    ranges = [Range(float(low), float(high)) for low, high in itertools.combinations_with_replacement(ENDS, 2)]
    ranges += [each._replace(nan=True) for each in ranges[::5]]
    members = {x: np.flatnonzero((numbers >= x.low) & (numbers <= x.high) | np.isnan(numbers) & x.nan) for x in ranges}
    cases = list(itertools.product(ranges, repeat=count))
    for function in functions:
        (node,) = Reader().read(jax.make_jaxpr(function)(*grid)).nodes
        results = np.asarray(function(*grid), np.float64)
        for operands in cases[:: 1 if count == 1 else 7]:
            low, high, nan = result_range(node, operands)
            found = results[np.ix_(*map(members.get, operands))]
            # A root may be off in its last digits.
            inside = (found >= min(low * 0.999, low * 1.001)) & (found <= max(high * 0.999, high * 1.001))
            assert (inside | np.isnan(found) & nan).all(), (node.name, operands)
