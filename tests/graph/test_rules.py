"""Each rule alone: cut the operands on a factor, run the tiles, combine them, and compare with the whole."""

import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from rule_examples import EXAMPLES

from meshloom._graph import jaxprs
from meshloom._graph.expansions import EXPANDED
from meshloom._graph.factors import Kind, Tiles
from meshloom._graph.replay import replay
from meshloom._graph.rules import factors_of
from meshloom._graph.traits import TRAITS
from meshloom._layout.formats import from_bits, to_bits

RULES = {name for name, traits in TRAITS.items() if traits.rule}
COMBINERS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
COMBINERS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@cache
def traced(name):
    fn, *arguments = EXAMPLES[name]
    return jaxprs.Reader().read(jax.make_jaxpr(fn)(*arguments)), arguments


def positions(dim, factor, tiles, index, window=None):
    """The places in a whole dimension of a tile's elements."""
    if window is not None:
        return window.start + index * window.step + np.arange(window.length)
    own = [index * tiles.length(f) * (f is factor) + np.arange(tiles.length(f)) for f in dim]
    strides = [math.prod(f.size for f in dim[i + 1 :]) for i in range(len(dim))]
    return sum(np.ix_(*(places * stride for places, stride in zip(own, strides, strict=True)))).ravel()


def cut(array, position, factor, tiles, index):
    """Whatever lies outside the array is garbage that would spoil a result."""
    for number, dim in enumerate(tiles.factors.operands[position]):
        if factor in dim:
            at = positions(dim, factor, tiles, index, tiles.window(position, number))
            outside = (at < 0) | (at >= array.shape[number])
            array = array.take(at, number, mode="clip")
            array[(slice(None),) * number + (outside,)] = np.nan if array.dtype.kind in "fc" else 3
    counts_elsewhere = position == tiles.factors.addend and factor.kind is Kind.REDUCED and index
    return np.zeros_like(array) if counts_elsewhere else array


def combine(results, position, factor, tiles, shape):
    dims = tiles.factors.results[position]
    assert results.shape[1 : 1 + len(dims)] == tiles.result_shape(position)
    if factor.kind is Kind.REDUCED:
        return COMBINERS[factor.combiner].reduce(results, dtype=results.dtype)
    number = next((number for number, dim in enumerate(dims) if factor in dim), None)
    if number is None:
        return results[0]
    at = np.concatenate([positions(dims[number], factor, tiles, index) for index in range(len(results))])
    return np.concatenate(results, number).take(np.argsort(at)[: shape[number]], number)


def splits(factors, *, few):
    """A minor factor has to divide evenly. Seven tiles leave some empty."""
    dims = [dim for value in (*factors.operands, *factors.results) for dim in value]
    for factor in factors.all():
        is_minor = any(factor in dim[1:] for dim in dims)
        for parts in (2,) if few else (2, 3, 7):
            if factor.kind is not Kind.WHOLE and not (is_minor and factor.size % parts):
                yield factor, parts


def run_tiles(node, factors, factor, parts, operands):
    def run(index_and_tiles):
        index, tiles = index_and_tiles
        arrays = [from_bits(tile, value.dtype) for tile, value in zip(tiles, node.inputs, strict=True)]
        return list(map(to_bits, Tiles(node, factors, {factor: parts}, lambda _: index).compute(*arrays)))

    return lax.map(run, (np.arange(parts, dtype=np.int32), operands))


@pytest.mark.parametrize("name", EXAMPLES)
def test_tiles_combine_to_the_whole(name):
    graph, arguments = traced(name)
    nodes = [node for node in graph.nodes if node.name in RULES and (name not in RULES or node.name == name)]
    # Elementwise helpers of a larger example have examples of their own.
    nodes = [node for node in nodes if node.name == name or node.name not in EXAMPLES or name == "iota"]

    def values(*arguments):
        known = {}
        replay(graph, arguments, known)
        read = lambda value: to_bits(jnp.asarray(known.get(value, value.constant), value.dtype))  # noqa: E731
        return [(list(map(read, node.inputs)), list(map(read, node.outputs))) for node in nodes]

    runs, given, checks = [], [], []
    for node, (operands, results) in zip(nodes, jax.device_get(jax.jit(values)(*arguments)), strict=True):
        factors = factors_of(node)
        for factor, parts in splits(factors, few=factors.on_tiles is None or node.name == "broadcast_in_dim"):
            tiles = Tiles(node, factors, {factor: parts}, None)
            given.append(
                [np.stack([cut(x, p, factor, tiles, i) for i in range(parts)]) for p, x in enumerate(operands)]
            )
            runs.append(partial(run_tiles, node, factors, factor, parts))
            checks.append((node, factor, tiles, results))
    assert checks
    computed = jax.device_get(jax.jit(lambda given: [run(x) for run, x in zip(runs, given, strict=True)])(given))
    for (node, factor, tiles, results), pieces in zip(checks, computed, strict=True):
        for position, expected in enumerate(results if node.name != "empty" else ()):
            joined = combine(pieces[position], position, factor, tiles, expected.shape)
            message = f"{node.name} {node.params} on {tiles.parts}"
            np.testing.assert_allclose(
                joined, expected, rtol=1e-4 * (expected.dtype.kind in "fc"), atol=1e-5, err_msg=message
            )


def public_primitives():
    modules = lax, lax.linalg, core.primitives
    found = (vars(module).values() for module in modules)
    return {each.name for values in found for each in values if isinstance(each, core.Primitive)}


def test_every_primitive_has_a_rule_or_is_listed_as_whole():
    read_otherwise = {*EXPANDED, *jaxprs.CALLS, *jaxprs.REMATS, *jaxprs.RETYPING}
    assert not public_primitives() - TRAITS.keys() - read_otherwise - {"scan", "while", "cond"}


def test_every_rule_has_an_example():
    seen = {node.name for name in EXAMPLES for node in traced(name)[0].nodes}
    # These need a mesh, and are compared with one device in the tests of the loop.
    on_a_mesh = {*(name for name, traits in TRAITS.items() if traits.collective), "sharding_constraint"}
    assert not (RULES & public_primitives()) - seen - on_a_mesh
    assert {"ragged_dot_general", "random_clone", "random_unwrap", "random_wrap", "remat_barrier"} <= seen


def test_a_draw_of_more_than_four_billion_elements_counts_in_64_bits():
    shape = 2**17, 3 * 2**15
    (node,) = jaxprs.Reader().read(jax.make_jaxpr(lambda key: jax.random.bits(key, shape))(jax.random.key(0))).nodes
    factors = factors_of(node)
    rows, columns = factors.all()
    index = {rows: np.int32(100_000), columns: np.int32(shape[1] // 2 - 1)}
    (tile,) = Tiles(node, factors, {rows: shape[0], columns: shape[1] // 2}, index.get).compute(jax.random.key(0))
    high, low = np.divmod(100_000 * shape[1] + shape[1] - np.array([2, 1]), 2**32)
    first, second = jax.extend.random.threefry2x32_p.bind(
        np.uint32(0), np.uint32(0), high.astype("u4"), low.astype("u4")
    )
    np.testing.assert_array_equal(tile[0], first ^ second)
