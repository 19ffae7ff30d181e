"""A few random steps, and random changes of placement. `python tests/random_steps 5000` runs many steps."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from random_steps.case import Case
from random_steps.pipeline import Pipeline

import meshloom as ml
from meshloom._compiler.place.reshard import Reshard
from meshloom._graph.placement import Placement

SIZES = {"data": 2, "seq": 2, "model": 2}
SPECS = st.tuples(st.permutations(list(SIZES)), st.lists(st.integers(0, 2), min_size=3, max_size=3)).map(
    lambda drawn: tuple(tuple(axis for axis, dim in zip(*drawn, strict=True) if dim == number) for number in range(2))
)


@pytest.mark.parametrize(
    ("seed", "dtype"),
    [
        *(pytest.param(seed, "float32", marks=[pytest.mark.optimized] * (seed < 3)) for seed in range(14)),
        *(pytest.param(seed, "bfloat16", marks=[pytest.mark.optimized] * (seed < 2)) for seed in range(5)),
        *((seed, "float16") for seed in range(5, 10)),
    ],
)
def test_a_random_step_is_one_devices(seed, dtype):
    assert not [c for c in Case(seed, dtype).run().explain().collectives if "XLA" in c.cause]


@pytest.mark.parametrize("seed", range(4))
def test_a_random_pipeline_is_one_devices(seed):
    assert not [c for c in Pipeline(seed).run().explain().collectives if "XLA" in c.cause]


@settings(max_examples=15)
@given(SPECS, SPECS, st.integers(2, 13), st.integers(2, 13), st.integers(-5, 5))
def test_any_layout_becomes_any_other(old, new, rows, columns, shift):
    def step(state, x):
        moved = ml.shard(x, ml.Layout(mesh, new))
        return state, (moved, jax.numpy.roll(moved, shift, 0), lax.rev(moved, (1,)).reshape(columns, rows))

    mesh, x = ml.Mesh(SIZES), np.arange(rows * columns).reshape(rows, columns)
    results = ml.Loop(step, (), mesh=mesh, batch_layouts=old).step(x)
    for got, wanted in zip(results, (x, np.roll(x, shift, 0), x[:, ::-1].reshape(columns, rows)), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        (Placement((("data",), ())), Placement(((), ("data",))), ["all_to_all"]),
        (Placement(((), ()), frozenset(["data", "seq"])), Placement((("data",), ())), ["reduce_scatter", "all_reduce"]),
        (Placement((("data", "seq"), ())), Placement((("data",), ("model",))), ["slice", "all_gather"]),
        (Placement((("data",), ())), Placement(((), ()), frozenset(["data"])), ["embed"]),
    ],
)
def test_a_reshard_takes_the_cheapest_moves(old, new, kinds):
    assert [move.kind for move in Reshard((8, 8), old, new).moves(SIZES)] == kinds
