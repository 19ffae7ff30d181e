"""`ml.local`: a kernel on each device's tile gives what it gives on one device, and so do its gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas
from jobs import draw
from oracle import assert_equal_to_one_device, assert_trees_close

import meshloom as ml


def by_pallas(formula, *operands):
    def program(*refs):
        refs[-1][...] = formula(*(ref[...] for ref in refs[:-1]))

    return pallas.pallas_call(program, jax.eval_shape(formula, *operands), interpret=True)(*operands)


def formula(x, w):
    """Zeros in place of padding would make NaN."""
    return (x / jnp.sqrt((x * x).sum(-1, keepdims=True))) @ w


@jax.custom_vjp
def kernel(x, w):
    return by_pallas(formula, x, w)


def pull_back(operands, cotangent):
    gradient = lambda i, x, w, cotangent: jax.vjp(formula, x, w)[1](cotangent)[i]  # noqa: E731
    return tuple(by_pallas(partial(gradient, i), *operands, cotangent) for i in range(2))


kernel.defvjp(lambda x, w: (kernel(x, w), (x, w)), pull_back)
LOCAL = ml.local(kernel, "b t d, d f -> b t f", split="b t f")


def step_of(layer):
    def step(w, x):
        loss, grads = jax.value_and_grad(lambda w: jnp.sin(layer(x * w["scale"], w["matrix"])).mean())(w)
        return jax.tree.map(jnp.subtract, w, grads), loss

    return step


@settings(max_examples=6)
@given(
    st.sampled_from(["data:2,seq:2,model:2", "data:8,seq:1,model:1", "data:1,seq:2,model:4"]),
    *[st.sampled_from([1, 3, 5, 8])] * 3,
)
def test_any_tiles_with_gradients(mesh, rows, tokens, features):
    state, x = {"scale": draw(0, 4), "matrix": draw(1, 4, features)}, draw(2, rows, tokens, 4)
    expected = jax.tree.map(np.asarray, jax.jit(step_of(formula))(state, x))
    options = {"layouts": {"matrix": (None, "model")}, "batch_layouts": {"*": ("data", "seq")}}
    assert_equal_to_one_device(step_of(LOCAL), state, [x], mesh, expected=(expected[0], expected[1][None]), **options)


@pytest.mark.newest
def test_the_kernel_sees_tiles_and_the_batch_is_not_gathered():
    seen = set()

    def watched(x, w):
        seen.add((x.shape, w.shape))
        return kernel(x, w)

    step = step_of(ml.local(watched, "b t d, d f -> b t f", split="b"))
    report = assert_equal_to_one_device(
        step, {"scale": draw(0, 4), "matrix": draw(1, 4, 3)}, [draw(2, 64, 32, 4)], "data:8"
    )
    assert seen == {((64, 32, 4), (4, 3)), ((8, 32, 4), (4, 3))}
    assert max(c.bytes for c in report.collectives) < 8 * 32 * 4 * 4


def test_padding_repeats_the_same_rows_in_every_operand():
    def shifted(pair, *, power):
        return jnp.exp(power * (pair[0] - pair[1][:, None]))

    def step(shifted, w, x):
        return w - jax.grad(lambda w: shifted((x * w, lax.stop_gradient(x * w).max(1)), power=2).sum())(w), None

    x, w = draw(0, 4, 3) + np.float32([[200], [0], [0], [0]]), np.float32(1)
    on_tiles = partial(step, ml.local(shifted, "b t, b -> b t", split="b t"))
    loop = ml.Loop(on_tiles, w, mesh=ml.Mesh("data:2,seq:2"), batch_layouts={"*": ("data", "seq")})
    loop.step(x)
    np.testing.assert_allclose(loop.state, jax.jit(partial(step, shifted))(w, x)[0], rtol=1e-4)


@pytest.mark.newest
def test_a_kernel_keeps_its_callbacks_and_the_precision_of_the_step():
    seen = []

    def product(x):
        jax.debug.callback(lambda x: seen.append(x.shape), x)
        return x @ x.mT

    def step(state, x):
        with jax.default_matmul_precision("highest"):
            return state, ml.local(product, "b t d -> b t s", split="b")(x)

    loop, x = ml.Loop(step, {}, mesh=ml.Mesh("data:2")), draw(0, 4, 2, 3)
    assert_trees_close(loop.step(x), x @ x.mT)
    assert seen == [(2, 2, 3)] * 2
    assert "highest" in loop.explain().compiled.as_text()


def test_groups_integers_several_results_and_transformations():
    def pick(q, k, at):
        picked = jnp.take_along_axis(q, at[:, None, None], 2) * jnp.repeat(k, q.shape[1] // k.shape[1], 1)
        return {"picked": picked, "sign": picked[..., 0] > 0}

    def step(pick, w, batch):
        def loss(w):
            mapped = jax.checkpoint(jax.vmap(lambda q: pick(q, batch["k"] * w[0], batch["at"])["picked"]))
            return jnp.sin(mapped(batch["q"] * w[1:, None, None, None])).sum()

        return w - jax.grad(lambda w: (jax.grad(loss)(w) ** 2).sum() / 1e3)(w), loss(w)

    local = ml.local(pick, "b (g r) d, b g d, b -> b (g r) d, b (g r)", split="b g")
    batch, w = {"q": draw(0, 3, 6, 4), "k": draw(1, 3, 3, 4), "at": np.arange(3)}, draw(2, 3)
    loop = ml.Loop(partial(step, local), w, mesh=ml.Mesh("data:2,model:2"), batch_layouts={"q": ("data", "model")})
    loss = loop.step(batch)
    assert_trees_close((loop.state, loss), jax.jit(partial(step, pick))(w, batch))
    assert_trees_close(local(*batch.values()), pick(*batch.values()))


@pytest.mark.parametrize(
    ("signature", "split", "message"),
    [
        ("b t d, d f", "b", "not a signature"),
        ("... d, d f -> ... f", "f", "not a signature"),
        ("b b d, d f -> b b f", "b", "twice"),
        ("b t d, d f -> b t f", "d", "in every result"),
        ("b t d, d f -> b t f", "bt", "'bt'"),
        ("b d, d f -> b f", "b", r"'b d' for an array of shape \[2, 3, 4\]"),
        ("b t d, t f -> b t f", "b", "t = 3"),
        ("(a b) t d, d f -> (a b) t f", "a", "Nothing gives the sizes of a and b"),
        ("b t d, d f -> b t f, b", "b", "2 results"),
    ],
)
def test_a_signature_that_does_not_fit(signature, split, message):
    with pytest.raises(ValueError, match=message):
        ml.local(formula, signature, split=split)(draw(0, 2, 3, 4), draw(1, 4, 5))


def in_a_python_loop(x, w):
    for gain in (2.0, 3.0):
        x = ml.local(lambda x: gain * x, "b t d -> b t d", split="b")(x)  # noqa: B023
    return x


@pytest.mark.newest
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda x, w: ml.local(lambda x: x @ w, "b t d -> b t f", split="b")(x), "Pass that as an operand"),
        (ml.local(lambda x, w: jnp.resize(x @ w, (4, 2, 3)), "b t d, d f -> b t f", split="b"), "read the sizes"),
        (in_a_python_loop, "has changed since"),
    ],
)
def test_a_kernel_that_cannot_run_on_a_tile(layer, message):
    loop = ml.Loop(lambda w, x: (w, layer(x, w)), draw(2, 4, 3), mesh=ml.Mesh("data:2"))
    with pytest.raises(ValueError, match=message):
        loop.step(draw(0, 4, 2, 4))


def test_a_bare_kernel_points_to_local():
    def step(interpret, w, x):
        double = lambda x, out: out.__setitem__(..., 2 * x[...])  # noqa: E731
        return w + pallas.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=interpret)(x).sum(), 0

    for interpret in (False, True):
        with pytest.raises(ValueError, match=r"test_local\.py.*meshloom\.local"):
            ml.Loop(partial(step, interpret), 0.0, mesh=ml.Mesh("data:2")).step(draw(1, 4, 2))
