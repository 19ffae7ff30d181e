"""Optimizers that need whole matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jobs import draw
from oracle import assert_equal_to_one_device, bytes_sent

import meshloom as ml
from meshloom._compiler.report.hlo import instructions

MUON = optax.contrib.muon(1e-2)


def shampoo():
    def root(matrix):
        values, vectors = jnp.linalg.eigh(matrix)
        return vectors * values**-0.25 @ vectors.T

    def update(gradients, slots, params):
        slots = [(left + g @ g.T, right + g.T @ g) for g, (left, right) in zip(gradients, slots, strict=True)]
        return [-0.1 * root(left) @ g @ root(right) for g, (left, right) in zip(gradients, slots, strict=True)], slots

    return optax.GradientTransformation(lambda params: [tuple(map(jnp.eye, w.shape)) for w in params], update)


def job(optimizer, widths, stacked=False):
    def loss(weights, x):
        layer = lambda x, w: (jnp.tanh(x @ w), None)  # noqa: E731
        for w in () if stacked else weights:
            x, _ = layer(x, w)
        return (((lax.scan(layer, x, weights)[0] if stacked else x) - 1) ** 2).mean()

    def step(state, x):
        value, gradients = jax.value_and_grad(loss)(state[0], x)
        updates, slots = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), slots), value

    weights = [draw(i, *widths[i : i + 2], scale=widths[i] ** -0.5) for i in range(len(widths) - 1)]
    weights = np.stack(weights) if stacked else weights
    return step, (weights, optimizer.init(weights)), [draw(9 + i, 4 * max(widths), widths[0]) for i in range(2)]


def arithmetic(compiled):
    """XLA counts a loop once, and the costliest branch."""
    return compiled.cost_analysis()["flops"]


@pytest.mark.newest
def test_muon_sends_each_matrix_once_each_way_and_shares_the_arithmetic():
    step, state, batches = job(MUON, [128] * 9)
    report = assert_equal_to_one_device(step, state, batches, "data:8", rtol=2e-3, atol=1e-4)
    size = sum(w.nbytes for w in state[0])
    assert bytes_sent(report, "all-to-all") == 2 * size // 8 and bytes_sent(report, "all-gather") == size
    assert not [each for each in report.collectives if each.in_loop]
    whole, rows = (jax.NamedSharding(ml.Mesh("data:8").jax_mesh, jax.P(*spec)) for spec in ((), ("data",)))
    plain = jax.jit(step, in_shardings=(whole, rows), out_shardings=whole).lower(state, batches[0][:64]).compile()
    ours = ml.Loop(step, state, mesh=ml.Mesh("data:8")).explain(batches[0][:64]).compiled
    assert arithmetic(ours) < arithmetic(plain) / 3


@settings(max_examples=4)
@given(st.lists(st.integers(65, 90), min_size=3, max_size=5), st.sampled_from(["data:2", "data:3", "data:2,model:2"]))
def test_matrices_of_any_shapes_on_any_mesh(widths, mesh):
    layouts = {"0/0": (None, "model")}
    report = assert_equal_to_one_device(*job(MUON, widths), mesh, rtol=2e-3, atol=1e-4, layouts=layouts)
    assert not [each for each in report.collectives if each.in_loop]


@pytest.mark.parametrize("update", ["sharded", "layerwise"])
def test_shampoo_factorizes_each_matrix_on_one_device(update):
    report = assert_equal_to_one_device(*job(shampoo(), [70, 80, 75, 70]), "data:4", rtol=1e-3, update=update)
    factorizations = [each for each in instructions(report.compiled.as_text()) if "syevd" in each.text]
    assert len({each.computation for each in factorizations}) == 3


@pytest.mark.parametrize(("layers", "update"), [(4, "sharded"), (3, "sharded"), (4, "layerwise")])
def test_a_stack_of_layers_is_shared_out_by_layer(layers, update):
    optimizer = optax.contrib.muon(1e-2, muon_weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2))
    step, state, batches = job(optimizer, [64] * (layers + 1), stacked=True)
    report = assert_equal_to_one_device(step, state, batches, "data:4", rtol=2e-3, atol=1e-4, update=update)
    assert not [each for each in report.collectives if each.in_loop and "muon" in each.cause]
    assert bytes_sent(report, "all-reduce") < 100


def test_an_update_inside_a_branch():
    report = assert_equal_to_one_device(*job(optax.apply_if_finite(MUON, 1), [80] * 4), "data:3", rtol=2e-3, atol=1e-4)
    assert not [each for each in report.collectives if each.in_loop]
