"""Products in 8 bits: which ones change, how far, and that a mesh changes nothing more."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from oracle import assert_equal_to_one_device

import meshloom as ml

KINDS = pytest.mark.parametrize("kind", ["int8", "float8"])


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def products(fn, *arguments):
    """The type of each one's first factor."""
    return re.findall(r"dot_general.*: \(tensor<[\dx]*(\w+)>", jax.jit(fn).lower(*arguments).as_text())


def sgd(loss):
    def step(w, x):
        value, grads = jax.value_and_grad(loss)(w, x)
        return jax.tree.map(lambda w, dw: w - 0.1 * dw, w, grads), value

    return step


@KINDS
def test_a_product_is_that_of_its_rounded_rows_and_columns(kind):
    def rounded(x, axis):
        scale = np.abs(x).max(axis, keepdims=True) / (127 if kind == "int8" else 448)
        return scale * (np.round(x / scale) if kind == "int8" else (x / scale).astype(jnp.float8_e4m3fn).astype("f8"))

    x, w = draw(5, 32) * np.logspace(-9, 9, 5, dtype=np.float32)[:, None], draw(32, 7)
    found, expected = ml.low_precision(jnp.matmul, kind, least=4)(x, w), rounded(x, 1) @ rounded(w, 0)
    assert (np.abs(found - expected) <= 1e-5 * np.abs(expected).max(1, keepdims=True)).all()


@KINDS
def test_zeros_stay_zeros_and_what_is_not_finite_is_not_hidden(kind):
    x = draw(4, 4) * np.float32([[0], [1], [1], [1]])
    x[1, 0], x[2, 0] = np.nan, np.inf
    found = ml.low_precision(jnp.matmul, kind, least=4)(x, draw(4, 5))
    assert not found[0].any() and not np.isfinite(found[1:3]).any() and np.isfinite(found[3]).all()


def test_only_the_large_products_of_the_gradient_change():
    def loss(w, x):
        x = lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, w)[0]
        with jax.named_scope("full_precision"):
            x @= np.eye(8, dtype=np.float32)
        return (x @ np.ones((8, 2), np.float32)).sum()

    def step(w, x):
        gradient = jax.grad(loss)(w, x)[0]
        return gradient @ gradient.T

    before, after = (products(fn, draw(2, 8, 8), draw(8, 8)) for fn in (step, ml.low_precision(step, "int8", least=8)))
    assert len(before) == len(after) and after.count("i8") == 4


@KINDS
def test_gradients_are_near_the_exact_ones_from_inside_and_from_outside(kind):
    loss, operands = lambda w, x: jnp.tanh(x @ w / 8).sum(), (draw(64, 32), draw(48, 64))
    narrow, exact = partial(ml.low_precision, kind=kind, least=8), jax.grad(loss)(*operands)
    for gradient in (narrow(jax.grad(loss)), jax.grad(narrow(loss))):
        assert 0 < np.linalg.norm(gradient(*operands) - exact) < 0.06 * np.linalg.norm(exact)


@settings(max_examples=4)
@given(
    kind=st.sampled_from(["int8", "float8"]),
    mesh=st.sampled_from(["data:3,model:1", "data:2,model:2", "data:1,model:3"]),
    layout=st.sampled_from([("model",), (None, "model")]),
)
def test_the_scales_are_those_of_one_device(kind, mesh, layout):
    step = ml.low_precision(sgd(lambda w, x: ((x @ w["w"]) * draw(10, 7)).mean()), kind, least=4)
    assert_equal_to_one_device(step, {"w": draw(11, 7)}, [draw(10, 11)], mesh, layouts={"w": layout})


@KINDS
def test_weights_are_gathered_in_8_bits(kind):
    step = ml.low_precision(sgd(lambda w, x: jnp.tanh(x @ w).mean()), kind)
    found = ml.Loop(step, draw(256, 256), mesh=ml.Mesh("data:4")).explain(draw(4096, 256)).collectives
    assert 256 * 256 <= sum(c.bytes * c.count for c in found if c.kind == "all-gather") < 1.1 * 256 * 256


def test_bad_input():
    with pytest.raises(ValueError, match="'int8', 'float8', not 'int4'"):
        ml.low_precision(jnp.matmul, "int4")
    with pytest.raises(ValueError, match="none has 128 rows"):
        ml.low_precision(jnp.matmul, "int8")(draw(4, 4), draw(4, 4))


def tanh_loss(w, x):
    return jnp.tanh(x @ w).mean()


def test_a_step_may_return_variables_or_write_them():
    def writing(state, x):
        state["w"].assign_sub(0.1 * jax.grad(tanh_loss)(state["w"].value, x))
        return state, None

    narrow, mesh = partial(ml.low_precision, kind="int8", least=4), ml.Mesh("data:2")
    with jax.checking_leaks():
        expected = narrow(sgd(tanh_loss))(draw(8, 8), draw(16, 8))[0]
    for step in (sgd(lambda state, x: tanh_loss(state["w"], x)), writing):
        loop = ml.Loop(narrow(step), {"w": ml.Variable(draw(8, 8), mesh=mesh)}, mesh=mesh)
        loop.step(draw(16, 8))
        np.testing.assert_allclose(loop.state["w"], expected, atol=1e-6)


def test_a_flax_module_may_change_if_it_is_returned():
    nnx = pytest.importorskip("flax.nnx")

    def step(layer, x):
        gradients = nnx.grad(lambda layer: jnp.tanh(layer(x)).mean())(layer)
        layer.kernel[...] -= 0.1 * gradients["kernel"][...]
        return layer, None

    narrow, layer = partial(ml.low_precision, kind="int8", least=4), nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    expected = narrow(sgd(tanh_loss))(layer.kernel[...], draw(16, 8))[0]
    np.testing.assert_allclose(narrow(step)(layer, draw(16, 8))[0].kernel[...], expected, atol=1e-6)
    with pytest.raises(ValueError, match="return those it changes"):
        narrow(lambda *arguments: step(*arguments)[1])(layer, draw(16, 8))


def test_neither_a_default_precision_nor_another_derivative_changes_the_choice():
    fn = lambda x: (x @ x * jax.grad(jnp.sin)(x[0, 0]), jnp.matmul(x, 2 * x, precision="highest"))  # noqa: E731
    with jax.default_matmul_precision("tensorfloat32"):
        assert products(ml.low_precision(fn, "int8", least=4), draw(4, 4)) == ["i8", "f32"]


def test_a_plan_keeps_the_count_of_microbatches():
    step = lambda w, x: (w - ml.accumulate(tanh_loss, w, x, microbatches=1)[1], None)  # noqa: E731
    with pytest.raises(ValueError, match="scales of products in 8 bits"):
        ml.plan(ml.low_precision(step, "int8", least=4), draw(8, 8), draw(32, 8), microbatches=4)
