"""Arithmetic stays one device's: NaN, infinity, narrow types and reductions other than sums."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jobs import draw

import meshloom as ml

pytestmark = pytest.mark.optimized


def assert_identical(fn, x, mesh="data:2", **options):
    results = ml.Loop(lambda state, x: (state, fn(x)), (), mesh=ml.Mesh(mesh), **options).step(x)
    for got, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(jax.jit(fn)(x)), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(np.asarray(got, np.float64), np.asarray(wanted, np.float64))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf, -np.inf, -0.5])
def test_extremes_keep_nan(dtype, odd):
    x = -1 - np.abs(draw(0, 5, 3))
    x[4, 1] = odd

    def extremes(x):
        scattered = jnp.zeros((2, 3), x.dtype).at[jnp.arange(5) % 2]
        return [f(x, 0) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin)], scattered.max(x), scattered.min(x)

    assert_identical(extremes, x.astype(dtype), "data:4")


@pytest.mark.parametrize("odd", [np.nan, 9, -np.inf])
def test_the_position_of_an_extreme_is_found_tile_by_tile(odd):
    x = np.round(draw(0, 3, 2001))
    x[1, [700, 1999]], x[2] = odd, -np.inf
    loop = ml.Loop(
        lambda s, x: (s, (x.argmax(1), x.argmin(1))), (), mesh=ml.Mesh("model:4"), batch_layouts=(None, "model")
    )
    np.testing.assert_array_equal(loop.step(x), [x.argmax(1), x.argmin(1)])
    assert loop.explain().sent_bytes < 256


def test_a_gradient_that_is_not_finite_is_seen_so():
    def step(w, x):
        g = jax.grad(lambda w: (x @ w).sum())(w)
        finite = jnp.isfinite(jnp.abs(g).max())
        return jnp.where(finite, w - g, w), finite

    loop = ml.Loop(step, np.ones((4, 4), np.float32), mesh=ml.Mesh("data:2"))
    assert not loop.step(np.where(np.arange(16).reshape(4, 4) == 15, np.nan, 1))
    np.testing.assert_array_equal(loop.state, 1)


def test_reductions_of_integers_and_booleans():
    def reductions(x):
        bitwise = [f.reduce(x) for f in (jnp.bitwise_or, jnp.bitwise_and, jnp.bitwise_xor)]
        logical = [f.reduce(x > 3) for f in (jnp.logical_or, jnp.logical_and, jnp.logical_xor)]
        narrow = x.astype(np.int8) * 20
        return (
            bitwise,
            logical,
            x.prod(),
            lax.reduce_sum(narrow, (0,)),
            lax.reduce(x, 0, lambda a, b: a + b + a * b, (0,)),
        )

    assert_identical(reductions, np.int32([3, 7, 11, 19, 3]), "data:3")


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (
            lambda x: x.sum().astype(jnp.bfloat16) + (0 * x).sum().astype(jnp.bfloat16),
            np.float32([300, 300, -299, -300]),
        ),
        (lambda x: x.sum() / (0 * x[0]) + x.sum(), np.float32([3, 3, -1, -1])),
        (lambda x: lax.reduce_sum(x, (0,)), np.array([300, 300, -299, -300], jnp.bfloat16)),
        (lambda x: (x @ jnp.ones_like(x)).astype(np.float32), np.float16([4e4, 4e4, -4e4, -39008])),
        (lambda x: (x @ jnp.ones_like(x)).astype(np.float32) + x.astype(np.float32).sum(), np.float16([2e4] * 4)),
        (lambda x: jnp.zeros(2, x.dtype).at[jnp.arange(4) % 1].add(x), np.float16([1, 2, 3, 4])),
        (lambda x: 1 / x[3], np.float32([1, 1, 1, -0.0])),
    ],
)
def test_a_sum_is_rounded_where_one_device_rounds_it(fn, x):
    assert_identical(fn, x)


@pytest.mark.parametrize("mesh", ["data:1", "data:3"])
@pytest.mark.parametrize("dtype", [jnp.int2, jnp.int4, jnp.uint4, jnp.float4_e2m1fn, jnp.float8_e4m3fn])
def test_leaves_narrower_than_a_byte(dtype, mesh):
    def step(q, x):
        return jnp.roll(q, 1, 0), x.astype(np.float32) @ q.astype(np.float32)

    state, x = ((draw(i, 8, 8) > 0).astype(np.float32).astype(dtype) for i in range(2))
    loop, expected = ml.Loop(step, state, mesh=ml.Mesh(mesh)), jax.jit(step)(state, x)
    np.testing.assert_array_equal(loop.step(x), expected[1])
    loop.run([x, x])
    np.testing.assert_array_equal(loop.state.astype(np.float32), np.roll(state.astype(np.float32), 3, 0))


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(
    "scaled",
    [
        lambda total, large: total * 1e38,
        lambda total, large: total * large,
        lambda total, large: total * (large * large),
        lambda total, large: total / (1 / large / large),
        lambda total, large: total @ jnp.diag(jnp.full(len(total), large)),
    ],
)
def test_a_scaled_sum_that_overflows_is_infinite_as_on_one_device(scaled, in_loop):
    def step(large, x):
        def term(so_far, shift):
            return so_far + scaled((x + shift).sum(0), large) + (x * shift).sum(0), None

        return large, lax.scan(term, x[0] * 0, jnp.arange(2.0))[0] if in_loop else term(0, 1.0)[0]

    x = np.float32([[20], [-10]]) * np.ones(64 if in_loop else 4096, np.float32)
    assert np.isposinf(ml.Loop(step, np.float32(1e38), mesh=ml.Mesh("data:2")).step(x)).all()


def test_the_gradient_of_a_merged_adapter_is_summed_at_its_own_size():
    def step(state, x):
        loss = lambda ab, x: jnp.tanh(x @ (state[0] + ab[0] @ ab[1])).mean()  # noqa: E731
        gradients = ml.accumulate(loss, state[1:], x, microbatches=2)[1]
        return (state[0], *map(jnp.subtract, state[1:], gradients)), None

    state = [np.ones(shape, np.float32) for shape in ((128, 128), (128, 4), (4, 128))]
    report = ml.Loop(step, tuple(state), mesh=ml.Mesh("data:2"), update="replicated").explain(np.ones((8, 128), "f"))
    assert sum(c.bytes * c.count for c in report.collectives) == state[1].nbytes + state[2].nbytes


def test_the_missing_taps_of_an_uneven_tile_meet_no_infinity():
    def kernel_gradient(x):
        convolve = lambda w: lax.conv_general_dilated(x, w, (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))  # noqa: E731
        return jax.vjp(convolve, jnp.ones((3, 1, 1)))[1](jnp.ones((1, 5, 1)) + 0 * x[:, :5])

    assert_identical(
        kernel_gradient, np.float32([1, 2, 3, 4, 5, 6, np.inf]).reshape(1, 7, 1), batch_layouts=(None, "data")
    )


class TestRecordsUnderMicrobatches:
    layer = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    x = np.where(np.arange(64).reshape(16, 4) == 21, 40, draw(0, 16, 4)).astype(np.float32)

    @pytest.mark.parametrize("weighted", [False, True])
    def test_an_fp8_layer_records_the_largest_input_of_all(self, weighted):
        def loss(variables, x):
            value = jnp.square(self.layer.apply(variables, x)).mean()
            return (value, len(x)) if weighted else value

        def step(variables, x):
            return variables, ml.accumulate(loss, variables, x, microbatches=4, weighted=weighted)[1]

        gradients = ml.Loop(step, self.layer.init(jax.random.key(0), self.x), mesh=ml.Mesh("data:2")).step(self.x)
        (records,) = gradients["_overwrite_with_gradient"].values()
        assert (records["input_amax_history"].max(), records["input_scale"].item()) == (40, 1)

    def test_records_under_another_name_are_refused(self):
        def loss(pair, x):
            return self.layer.apply({"params": pair[0], "_overwrite_with_gradient": pair[1]}, x).mean()

        variables = self.layer.init(jax.random.key(0), self.x)
        with pytest.raises(ValueError, match="does not depend on the loss"):
            ml.accumulate(loss, (variables["params"], variables["_overwrite_with_gradient"]), self.x, microbatches=4)

    def test_a_gradient_that_only_ignores_its_cotangent_is_averaged_only_if_asked(self):
        loss = jax.custom_vjp(lambda w, x: w * x.mean())
        loss.defvjp(lambda w, x: (w * x.mean(), x.mean()), lambda slope, _: (slope, None))
        with pytest.raises(ValueError, match="does not depend on the loss"):
            ml.accumulate(loss, jnp.ones(()), jnp.arange(4.0), microbatches=2)
        assert ml.accumulate(loss, jnp.ones(()), jnp.arange(4.0), microbatches=2, independent=True)[1] == 1.5


@pytest.mark.parametrize("mesh", ["data:1", "data:3"])
def test_on_cpu_bfloat16_is_multiplied_and_stacked_without_being_widened(mesh):
    def step(w, x):
        def loss(w):
            return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0].astype(jnp.float32).sum()

        # XLA fails on a wide product of narrow factors that is then transposed.
        return w, (jax.grad(loss)(w), (x @ w[0]).astype(jnp.float32).T, x.T @ x[:, :2])

    random = np.random.default_rng(0)
    w, x = (jnp.asarray(random.normal(0, 0.2, shape), jnp.bfloat16) for shape in ((5, 64, 64), (96, 64)))
    loop = ml.Loop(step, w, mesh=ml.Mesh(mesh), update="replicated")
    for ours, theirs in zip(loop.step(x), jax.jit(step)(w, x)[1], strict=True):
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=0.02 * np.abs(np.float32(theirs)).max())
    assert f"f32[5,{96 // loop.mesh.size},64]" not in loop.explain().compiled.as_text()
