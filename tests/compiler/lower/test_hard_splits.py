"""Splits that are easy to get wrong: XLA's own partitioner does, or aborts on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from jobs import draw
from oracle import assert_trees_close

import meshloom as ml

BY_HEIGHT = "data", "model"


def check(operation, shape, mesh, layout=("data",), start=0):
    """The operation's result and gradient are those of one device."""

    def step(zeros, batch):
        result, pull_back = jax.vjp(lambda x: operation(x, batch["start"]), batch["x"] + zeros)
        return zeros, (result, pull_back(jnp.sin(result)))

    zeros, batch = np.zeros((), np.float32), {"x": draw(0, *shape), "start": np.int32(start)}
    loop = ml.Loop(step, zeros, mesh=ml.Mesh(mesh), batch_layouts={"x": layout})
    assert_trees_close(jax.device_get(loop.step(batch)), jax.device_get(jax.jit(step)(zeros, batch)[1]))


def convolve(x, kernel, stride, padding):
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


@settings(max_examples=6)
@given(rows=st.integers(5, 9), size=st.integers(2, 5), start=st.integers(-3, 12), devices=st.integers(2, 4))
@example(rows=8, size=4, start=6, devices=2)
@example(rows=7, size=5, start=9, devices=4)
def test_slices_whose_start_is_clamped(rows, size, start, devices):
    def operation(x, start):
        updated = lax.dynamic_update_slice_in_dim(x, 2 * x[:size], start, 0)
        return jnp.concatenate([lax.dynamic_slice_in_dim(x, start, size), updated])

    check(operation, (rows, 3), {"data": devices}, start=start)


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), (2, 2)])
def test_max_pooling_of_images_split_by_height(window, stride):
    def pool(x, _):
        return lax.reduce_window(x, -np.inf, lax.max, (1, window, window, 1), (1, stride, stride, 1), "SAME")

    check(pool, (4, 7, 7, 2), "data:2,model:2", BY_HEIGHT)


def test_a_kernels_gradient_on_images_split_by_height():
    first, second = draw(1, 3, 3, 3, 4, scale=0.3), draw(2, 3, 3, 4, 5, scale=0.3)

    def gradient(x, _):
        hidden = jnp.tanh(convolve(x, first, 2, "VALID"))
        return jax.grad(lambda kernel: jnp.square(convolve(hidden, kernel, 1, "SAME")).mean())(second)

    check(gradient, (4, 14, 14, 3), "data:2,model:4", BY_HEIGHT)


def test_a_kernel_that_is_cut_from_the_batch():
    check(lambda x, _: jax.scipy.signal.convolve2d(x, x[:3, :3], mode="same") / 9, (8, 5), "data:2,model:3")


def test_the_gradient_of_a_sort_that_is_split_unevenly():
    check(lambda x, _: jnp.sort(x, 2), (7, 9, 6, 2), "data:2,model:4", BY_HEIGHT)


def test_a_fourier_transform_of_a_split_dimension():
    check(lambda x, _: jnp.fft.fft(x).real, (3, 8), "data:1,model:4", BY_HEIGHT)


def test_padding_that_spreads_and_crops():
    check(lambda x, _: lax.pad(x, 0.5, [(-1, 2, 1), (-1, -1, 1)]), (8, 14), "data:2,model:2", BY_HEIGHT)


@pytest.mark.parametrize("callback", [jax.pure_callback, jax.experimental.io_callback])
def test_a_callback_that_raises_before_a_collective_loses_nothing(callback):
    def refuse_large(x):
        if (x > 5).any():
            raise ValueError("too large")
        return x

    def step(state, x):
        return state + callback(refuse_large, jax.ShapeDtypeStruct(x.shape, x.dtype), x).sum() + 1, None

    loop = ml.Loop(step, np.zeros(6, np.float32), mesh=ml.Mesh("data:2"))
    with pytest.raises(ValueError, match="too large"):
        loop.step(np.full(6, 9.0))
    loop.step(np.ones(6))
    assert (loop.steps, loop.state[0]) == (1, 7)


def test_a_callback_that_raises_does_not_keep_a_while_loop_going():
    def refuse(time):
        raise ValueError("not today")

    def step(state, _):
        return lax.while_loop(lambda t: t < 1, lambda t: jax.pure_callback(refuse, t, t) + 0.25, state), None

    with pytest.raises(Exception, match="not today"):
        ml.Loop(step, np.float32(0), mesh=ml.Mesh("data:1")).step()


@pytest.mark.parametrize(
    ("rows", "bounds", "mesh"),
    [(3, (2, 3, 3), "data:3,model:2"), (4, (0, 4, 3), "data:3,model:2"), (17, (8, 15, 2), "data:4")],
)
def test_a_strided_slice_of_the_batch(rows, bounds, mesh):
    check(lambda x, _: lax.slice_in_dim(x, *bounds), (rows, 2), mesh)


def test_the_kernel_gradient_of_a_transposed_convolution():
    def gradient(x, _):
        def loss(kernel):
            return jnp.sin(lax.conv_transpose(x, kernel, (2, 1), "SAME")).mean()

        return jax.grad(loss)(draw(1, 2, 3, 3, 2))

    check(gradient, (3, 6, 7, 3), "data:2,model:2", ("model", "data"))


@pytest.mark.parametrize("kind", ["max", "min", "add"])
def test_a_scatter_of_a_batch_that_does_not_divide(kind):
    def scatter(x, start):
        indices = np.array([-1, 1, 0, 1, 1, 3, -1]) + start
        return getattr(x.at[indices], kind)(1.5 * jnp.take(x, indices[::-1], 0, mode="clip"))

    check(scatter, (3, 10, 5), "data:3,model:2", ("data", None, "model"))


@pytest.mark.optimized
def test_a_part_of_an_array_moved_onto_itself():
    """Plain `jit` on a CPU gets this wrong if the array has just been reshaped, as a tile that has travelled has."""

    def step(state, batch):
        x, (read, write) = batch["x"].reshape(5, 1, 4), batch["at"]
        return state, lax.dynamic_update_slice(x, jnp.sin(lax.dynamic_slice(x, read, (2, 1, 1))), write)

    x = draw(0, 1, 5, 1, 4)
    found = ml.Loop(step, {}, mesh=ml.Mesh("data:1"), batch_layouts={"at": None}).step(
        {"x": x, "at": np.int32([[1, 0, 3], [2, 0, 3]])}
    )
    expected = x[0].copy()
    expected[2:4, :, 3] = np.sin(expected[1:3, :, 3])
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.optimized
def test_a_slice_that_starts_out_of_range_and_is_then_split():
    mesh = ml.Mesh("data:2")

    def step(state, batch):
        return state, ml.shard(lax.dynamic_slice_in_dim(batch["x"], batch["at"], 4), ml.Layout(mesh, ("data",)))

    loop = ml.Loop(step, {}, mesh=mesh, batch_layouts={"x": (None, "data")})
    x = draw(0, 6, 1)
    np.testing.assert_array_equal(loop.step({"x": x, "at": np.int32(10)}), x[2:])
