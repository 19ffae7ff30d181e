"""What the pass makes of each kind of step: the numbers, and the collectives of the compiled program."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jobs import convolution_job, draw, gpt, mlp_loss, mlp_params, regression, tokens, training
from oracle import assert_equal_to_one_device, assert_trees_close, bytes_sent, on_one_device

import meshloom as ml

ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
SGD = optax.sgd(0.1, momentum=0.9)


def weight_bytes(state):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(state["params"]))


def assert_sent_once(report, state, slack=1.15):
    """The weights are gathered once and their gradients reduced once, into shards and outside any loop."""
    whole = weight_bytes(state)
    assert 0.8 * whole < bytes_sent(report, "reduce-scatter") < slack * whole
    assert bytes_sent(report, "all-gather") < slack * whole
    assert bytes_sent(report, "all-reduce") < 0.15 * whole
    assert all(c.bytes <= 16 for c in report.collectives if c.in_loop)


@pytest.mark.parametrize("devices", [3, 5, 7])
def test_width_64_mlp(devices):
    step, state = training(mlp_loss, mlp_params(), ADAM)
    assert_sent_once(assert_equal_to_one_device(step, state, regression(), f"data:{devices}"), state)


@settings(max_examples=8)
@given(st.lists(st.integers(1, 19), min_size=2, max_size=3), st.integers(1, 17), st.integers(1, 8))
def test_any_shapes(sizes, rows, devices):
    step, state = training(mlp_loss, mlp_params(sizes), optax.chain(optax.clip_by_global_norm(0.1), SGD))
    assert_equal_to_one_device(step, state, regression(rows, 2, sizes[0], sizes[-1]), f"data:{devices}")


AXES = st.sampled_from([None, "model", "data", ("data", "model"), ("model", "data")])


@pytest.mark.slow
@settings(max_examples=8)
@given(AXES, st.integers(0, 1), st.sampled_from(["data:2,model:2", "model:2,data:3", "data:2,model:3"]))
def test_any_layouts(axes, dim, mesh):
    step, state = training(mlp_loss, mlp_params((13, 11, 5)), optax.lamb(1e-2))
    layouts = {"w": (axes, None) if dim else (None, axes), "b": (axes,)}
    assert_equal_to_one_device(step, state, regression(7, 2), mesh, layouts=layouts)


@pytest.mark.parametrize(
    ("optimizer", "shapes", "scales", "devices"),
    [
        (optax.lamb(0.1), [(5, 3), (7,)], [1, 100], 4),
        (optax.contrib.muon(0.1), [(10, 6)], [1], 4),
        (optax.adafactor(0.1), [(130, 257)], [1], 8),
    ],
)
def test_updates_that_need_the_whole_array(optimizer, shapes, scales, devices):
    params = [draw(i, *shape, scale=scale) for i, (shape, scale) in enumerate(zip(shapes, scales, strict=True))]

    def step(state, batch):
        grads = jax.grad(lambda ws: sum(jnp.tanh(batch[:, : len(w)] @ w / 100).sum() for w in ws))(state[0])
        updates, slots = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), slots), updates

    batches = [draw(i, 16, 130) for i in range(3)]
    report = assert_equal_to_one_device(step, (params, optimizer.init(params)), batches, f"data:{devices}")
    assert all(leaf.reason is None for leaf in report.leaves if leaf.path.startswith("0/"))


def test_clipping_sees_the_whole_gradient():
    clip = optax.clip_by_global_norm(1.0)

    def step(w, batch):
        return clip.update(jax.grad(lambda w: (batch @ w).sum())(w), ())[0], None

    loop = ml.Loop(step, np.zeros(5, np.float32), mesh=ml.Mesh("data:2"))
    loop.step(np.array([[3, 0, 0, 0, 0], [0, 0, 0, 4, 0]], np.float32))
    np.testing.assert_allclose(loop.state, [0.6, 0, 0, 0.8, 0], rtol=1e-6)


@pytest.mark.parametrize("shape", [(3, 4), (1, 4)])
def test_padding_enters_no_reduction(shape):
    x = -1 - np.arange(np.prod(shape), dtype=np.float32).reshape(shape)

    def step(state, batch):
        return state, [f(array) for array in (state, batch) for f in (jnp.mean, jnp.max, jnp.prod, jnp.var)]

    assert_equal_to_one_device(step, x, [x], "data:2", layouts={"*": ("data", None)})


@pytest.mark.parametrize("options", [pytest.param({"remat": True}, marks=pytest.mark.slow), {"stacked": True}])
def test_microbatches_send_no_more(options):
    model, params = gpt(1 + ("stacked" in options), **options)
    expected, sent = on_one_device(*training(model.loss, params, ADAM), tokens(steps=2)), []
    for microbatches in (1, 4):
        step, state = training(None, params, ADAM, partial(ml.accumulate, model.loss, microbatches=microbatches))
        report = assert_equal_to_one_device(step, state, tokens(steps=2), "data:4", expected=expected)
        assert_sent_once(report, state)
        sent.append(bytes_sent(report, "reduce-scatter", "all-reduce", "all-to-all"))
    assert sent[0] == sent[1]


def penalised(params, batch):
    return mlp_loss(params, batch) + 0.01 * sum(jnp.sum(w**2) for w in jax.tree.leaves(params))


def by_scan(params, batch):
    def add(total, piece):
        return jax.tree.map(lambda t, g: t + g / 4, total, jax.value_and_grad(penalised)(params, piece)), None

    return lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), in_four(batch))[0]


def by_running_mean(params, batch):
    def add(i, total):
        new = jax.value_and_grad(mlp_loss)(params, jax.tree.map(lambda x: x[i], in_four(batch)))
        return jax.tree.map(lambda t, g: t + (g - t) / (i + 1), total, new)

    return lax.fori_loop(0, jnp.int32(4), add, (0.0, jax.tree.map(jnp.zeros_like, params)))


def by_python_loop(params, batch):
    pieces = [jax.tree.map(lambda x, i=i: x[4 * i : 4 * i + 4], batch) for i in range(4)]
    return jax.tree.map(lambda *g: sum(g) / 4, *(jax.value_and_grad(mlp_loss)(params, p) for p in pieces))


def by_map(params, batch):
    results = lax.map(partial(jax.value_and_grad(mlp_loss), params), in_four(batch))
    return jax.tree.map(lambda g: g.mean(0), results)


def through_scan(params, batch):
    return jax.value_and_grad(lambda p: lax.map(partial(mlp_loss, p), in_four(batch)).mean())(params)


def under_cond(params, batch):
    skipped = 0.0, jax.tree.map(jnp.zeros_like, params)
    return lax.cond(batch["x"].sum() > 0, lambda: jax.value_and_grad(mlp_loss)(params, batch), lambda: skipped)


def per_example_clipped(params, batch):
    losses, grads = jax.vmap(jax.value_and_grad(mlp_loss), (None, 0))(params, batch)
    return losses.mean(), jax.tree.map(lambda g: jnp.clip(g, -0.1, 0.1).mean(0), grads)


def in_four(batch):
    return jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)


@pytest.mark.parametrize(
    "gradients",
    [by_scan, by_running_mean, by_python_loop, by_map, through_scan, under_cond, per_example_clipped],
)
def test_ways_to_compute_a_gradient(gradients):
    step, state = training(None, mlp_params((13, 256, 5)), SGD, gradients)
    assert_sent_once(assert_equal_to_one_device(step, state, regression(), "data:2"), state)


def test_accumulate_weights_by_valid_tokens():
    def loss(params, batch):
        errors = jnp.sum((batch["x"] @ params) ** 2, -1) * batch["valid"]
        return errors.sum() / batch["valid"].sum(), batch["valid"].sum()

    # The last microbatch has no valid row at all.
    batches = [{"x": draw(i, 16, 13), "valid": (np.arange(16) % 4 < 3) & (np.arange(16) > i)} for i in range(3)]
    params = draw(9, 13, 64, scale=0.1)
    expected = on_one_device(*training(lambda p, b: loss(p, b)[0], params, SGD), batches)
    step, state = training(None, params, SGD, partial(ml.accumulate, loss, microbatches=4, weighted=True))
    assert_sent_once(assert_equal_to_one_device(step, state, batches, "data:2", expected=expected), state)
    with pytest.raises(ValueError, match="16 rows, which 3 microbatches"):
        ml.accumulate(loss, params, batches[0], microbatches=3)
    with pytest.raises(ValueError, match="lengths differ"):
        ml.accumulate(loss, params, {**batches[0], "classes": np.ones(10)}, microbatches=2)


@jax.custom_vjp
def dense(x, w):
    return x @ w


dense.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))


def recurrent(w, x):
    final, _ = lax.scan(lambda h, row: (jnp.tanh(h @ w + row), None), jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))
    return final


@pytest.mark.parametrize(
    "forward",
    [
        lambda w, x: dense(x.reshape(-1, 24), w),
        lambda w, x: jax.jit(jax.checkpoint(lambda w, x: jax.nn.relu(x @ w)))(w, x) @ w.T,
        lambda w, x: jnp.einsum("tdb,de->ebt", x.transpose(1, 2, 0), w),
        lambda w, x: jnp.einsum("btd,dhk->bhtk", x, w.reshape(24, 4, 6)),
        lambda w, x: sum(x @ part for part in jnp.split(w, 3, 1)),
        lambda w, x: x @ (w / jnp.linalg.norm(w)),
        lambda w, x: w[jnp.argmax(x, -1)] @ w.T,
        lambda w, x: (x[:, 0] @ w)[jnp.arange(8), jnp.argmax(x[:, 1], -1)],
        recurrent,
        jax.checkpoint(recurrent),
    ],
)
def test_the_batch_is_followed(forward):
    step, state = training(lambda w, x: jnp.sin(forward(w, x)).mean(), draw(0, 24, 24, scale=0.2), SGD)
    report = assert_equal_to_one_device(step, state, [draw(i, 8, 3, 24) for i in range(3)], "data:4")
    assert_sent_once(report, state, slack=1.5)


def test_convolutions_reduce_into_shards():
    step, state, batches = convolution_job(ADAM)
    report = assert_equal_to_one_device(step, state, batches, "data:2")
    assert 0.9 * weight_bytes(state) < bytes_sent(report, "reduce-scatter") < 1.1 * weight_bytes(state)
    assert bytes_sent(report, "all-gather", "all-to-all") < 1.1 * weight_bytes(state)


@pytest.mark.parametrize("optimizer", [optax.MultiSteps(ADAM, 2), optax.apply_if_finite(ADAM, 3), optax.flatten(ADAM)])
def test_conditional_updates_stay_on_shards(optimizer):
    step, state = training(mlp_loss, mlp_params((13, 256, 5)), optimizer)
    report = assert_equal_to_one_device(step, state, regression(), "data:4")
    assert bytes_sent(report, "reduce-scatter") < 1.15 * weight_bytes(state)
    assert max(c.bytes for c in report.collectives if c.kind == "all-reduce") <= weight_bytes(state) * 1.01


def test_a_step_that_is_not_finite_is_skipped():
    step, state = training(mlp_loss, mlp_params(), optax.apply_if_finite(ADAM, 3))
    batches = regression(steps=3)
    batches[1]["x"][15, 0] = np.nan
    loop = ml.Loop(step, state, mesh=ml.Mesh("data:4"))
    loop.run(batches)
    assert_trees_close(loop.state, on_one_device(step, state, batches)[0])
    assert loop.state["slots"].total_notfinite == 1


def test_a_step_that_trains_twice():
    once, state = training(mlp_loss, mlp_params(), ADAM)

    def step(state, batch):
        state, _ = once(state, batch)
        return lax.scan(once, state, in_four(batch))

    assert_equal_to_one_device(step, state, regression(steps=2), "data:3")


def test_what_has_no_rule_runs_whole_and_is_named():
    def step(factor, x):
        return lax.linalg.cholesky_update(factor, x.mean(1)), None

    report = assert_equal_to_one_device(step, np.eye(6, dtype=np.float32), [draw(i, 6, 3) for i in range(2)], "data:3")
    assert "no rule: cholesky_update" in report.notes[0]


@pytest.mark.parametrize(("mesh", "options"), [("data:4", {"stacked": True, "remat": True}), ("data:2,model:2", {})])
def test_bfloat16_is_what_is_gathered(mesh, options):
    model, params = gpt(1, compute_dtype=jnp.bfloat16, **options)
    step, state = training(None, params, optax.sgd(0.01), partial(ml.accumulate, model.loss, microbatches=2))
    report = assert_equal_to_one_device(step, state, tokens(steps=2), mesh, layouts=model.layouts, rtol=0.02, atol=2e-3)
    # On CPU the 16 bits travel as integers.
    narrow = sum(c.bytes for c in report.collectives if c.kind == "all-gather" and c.dtype == "u16")
    assert 0.9 * bytes_sent(report, "all-gather") < narrow < 0.55 * weight_bytes(state)


def test_a_cast_inside_a_scan_is_gathered_narrow():
    def loss(stack, x):
        layer = lambda x, w: (jnp.tanh(x @ w.astype(x.dtype)), None)  # noqa: E731
        return lax.scan(layer, x.astype(jnp.bfloat16), stack)[0].astype(jnp.float32).mean()

    step, state = training(loss, draw(0, 3, 16, 16, scale=0.2), SGD)
    report = assert_equal_to_one_device(step, state, [draw(1, 8, 16)], "data:4", rtol=0.02, atol=2e-3)
    assert_sent_once(report, state)
    assert bytes_sent(report, "all-gather") == weight_bytes(state) / 2


@pytest.mark.parametrize("layouts", [None, {"params": ("data", None)}])
def test_a_large_table_is_never_whole(layouts):
    step, state = training(lambda table, ids: jnp.sin(table[ids]).sum(), draw(0, 33001, 32), SGD)
    report = assert_equal_to_one_device(step, state, tokens(steps=2, vocabulary=33001), "data:4", layouts=layouts)
    assert sum(c.bytes for c in report.collectives) < 0.05 * weight_bytes(state)


def test_a_while_loop_and_a_debug_callback():
    seen = []

    def step(w, x):
        def shrink(carry):
            return carry[0] * 0.5 - 0.01 * x.T @ (x @ carry[0]), carry[1] + 1

        w, turns = lax.while_loop(lambda carry: jnp.abs(x @ carry[0]).mean() > 0.2, shrink, (w + 1, 0))
        jax.debug.callback(seen.append, turns)
        return w, turns

    assert_equal_to_one_device(step, draw(0, 6, 5), [draw(i, 8, 6) for i in range(2)], "data:4")
    assert seen and min(seen) > 1


def test_replicated_update_is_plain_data_parallelism():
    step, state = training(mlp_loss, mlp_params(), ADAM)
    report = assert_equal_to_one_device(step, state, regression(), "data:4", update="replicated")
    assert {c.kind for c in report.collectives} == {"all-reduce"}
    assert report.device_bytes == report.state_bytes
    assert not assert_equal_to_one_device(step, state, regression(), "data:1").collectives
    step, state = training(lambda table, ids: jnp.sin(table[ids]).sum(), draw(0, 999, 8), ADAM)
    report = assert_equal_to_one_device(step, state, tokens(steps=1), "data:4", update="replicated")
    assert {c.kind for c in report.collectives} == {"all-reduce"}


@pytest.mark.parametrize(("mesh", "remat"), [("data:3", False), ("data:2,model:2", True)])
def test_layerwise(mesh, remat):
    model, params = gpt(3, stacked=True, remat=remat)
    step, state = training(model.loss, params, ADAM)
    layouts = model.layouts if "model" in mesh else None
    report = assert_equal_to_one_device(step, state, tokens(12), mesh, layouts=layouts, update="layerwise")
    assert {"all-gather", "reduce-scatter"} <= {c.kind for c in report.collectives if c.in_loop}
    assert not report.notes


def test_layerwise_says_when_it_saves_nothing():
    step, state = training(mlp_loss, mlp_params(), ADAM)
    report = assert_equal_to_one_device(step, state, regression(), "data:2", update="layerwise")
    assert "gathers each weight only once" in report.notes[0]


def test_a_constraint_in_the_step():
    mesh = ml.Mesh("data:2,model:2")

    def loss(params, batch, shard=ml.shard):
        w = shard(params[0]["w"], ml.Layout(mesh, (None, "model")))
        hidden = shard(jnp.tanh(batch["x"] @ w), ml.Layout(mesh, ("data", "model")))
        return mlp_loss(params[1:], {**batch, "x": hidden})

    expected = on_one_device(*training(partial(loss, shard=lambda x, _: x), mlp_params(), SGD), regression())
    step, state = training(loss, mlp_params(), SGD)
    layouts = {"0/w": (None, "model")}
    assert_equal_to_one_device(step, state, regression(), "data:2,model:2", expected=expected, layouts=layouts)


@pytest.mark.parametrize("product", ["bi,bo->io", "bi,bo->oi", "bhi,bho->hio", "bij,bo->jio", "bti,bto->io"])
def test_sums_over_many_rows_with_a_wide_left_factor(product):
    sizes = {"b": 61, "t": 2, "h": 3, "i": 11, "j": 2, "o": 4}
    batch = [draw(i, *map(sizes.get, factor)) for i, factor in enumerate(product.partition("-")[0].split(","))]
    state = np.zeros([sizes[name] for name in product.partition(">")[2]], np.float32)
    assert_equal_to_one_device(lambda s, b: (s + jnp.einsum(product, *b), ()), state, [batch], "data:3")


@given(st.data(), st.sampled_from(["bi,bo->io", "bti,bto->io", "bij,ijo->bo", "bti,iho->btho", "bhi,bho->hio"]))
def test_products_in_any_order_of_dimensions(data, product):
    sizes = {"b": 7, "t": 2, "h": 3, "i": 5, "j": 2, "o": 4}
    left, right, result = (
        "".join(data.draw(st.permutations(names))) for names in product.replace("->", ",").split(",")
    )
    factors = {name: draw(i, *map(sizes.get, name)) for i, name in enumerate([left, right])}
    layouts = {name: tuple("model" if dim == "b" else None for dim in name) for name in factors}

    def step(state, _):
        return state, jnp.einsum(f"{left},{right}->{result}", state[left], state[right])

    assert_equal_to_one_device(step, factors, [np.zeros(1, np.float32)], "model:3", layouts=layouts)


def test_no_factor_of_a_float32_product_is_copied_to_be_transposed():
    def loss(w, x):
        return jnp.sin(jnp.einsum("bthk,ehk->bte", jnp.einsum("btd,hkd->bthk", x, w["in"]), w["out"])).mean()

    step, state = training(loss, {"in": draw(0, 4, 8, 24, scale=0.2), "out": draw(1, 40, 4, 8, scale=0.2)}, SGD)
    report = assert_equal_to_one_device(step, state, [draw(i, 8, 5, 24) for i in range(2)], "data:2")
    assert " transpose(" not in report.compiled.as_text()
