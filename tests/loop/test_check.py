"""`check`, `jax.debug_nans`, and what `explain` says of collectives and whole values."""

import inspect
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jobs import draw, gpt, mlp_loss, mlp_params, regression, tokens, training
from oracle import assert_trees_close

import meshloom as ml
from meshloom._graph.jaxprs import Reader
from meshloom._loop.differences import difference
from meshloom._loop.rounding import Reference

CANCELLING = np.float32([1e8, 1, -1e8, 1])


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"test_check.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_step_passes_and_the_loop_is_as_it_was(dtype):
    model, params = gpt(compute_dtype=dtype)
    step, state = training(model.loss, params, optax.adam(1e-3))
    loop = ml.Loop(step, state, mesh=ml.Mesh("data:2,model:2"), layouts=model.layouts)
    report = loop.check(tokens()[0])
    assert report.ok and "agree" in str(report), report
    assert loop.steps == 0
    assert_trees_close(loop.state, state, rtol=0, atol=0)


def test_a_step_may_close_over_an_array_on_the_mesh_and_use_variables():
    mesh = ml.Mesh("data:2")
    table, seen = ml.Layout(mesh, ("data",)).place(draw(0, 4, 3)), ml.Variable(0.0, mesh=mesh)

    def step(key, x):
        seen.assign_add((x @ table).sum())
        return jax.random.fold_in(key, 1), jax.random.normal(key, x.shape) * x

    assert ml.Loop(step, jax.random.key(0), mesh=mesh).check(draw(1, 6, 4)).ok
    assert seen.value == 0


def test_the_first_operation_that_differs_is_named():
    def step(w, x):
        doubled = 2 * x
        total = doubled.sum()
        return w + total / 1000, jnp.sin(total)

    report = ml.Loop(step, np.float32(1), mesh=ml.Mesh("data:2")).check(CANCELLING)
    assert not report.ok
    assert f"reduce_sum at tests/loop/{line_of(step, 'doubled.sum')}" in str(report)
    assert "differ in the state" in str(report)


def test_one_leaf_and_one_metric_are_counted_in_the_singular():
    report = ml.Loop(lambda w, x: (w + x.sum(), x.max()), np.float32(1), mesh=ml.Mesh("data:2")).check(np.ones(4))
    assert str(report) == "The mesh and one device agree on 1 changed leaf and 1 metric."


def test_a_difference_inside_a_scan_is_named_with_its_pass():
    def step(w, x):
        def body(total, scale):
            part = lax.cond(scale > 0, lambda: jnp.where(scale > 1, x, 1).sum(), lambda: 0.0)
            return total + part, None

        return lax.scan(body, w, jnp.float32([2, 0, 1]), reverse=True)

    report = ml.Loop(step, np.float32(0), mesh=ml.Mesh("data:2")).check(CANCELLING)
    assert f"{line_of(step, 'part = ')} " in str(report) and "reduce_sum" in str(report) and "pass 2" in str(report)


def test_an_update_that_is_small_beside_its_weight_is_still_compared():
    calls = itertools.count(1)

    def step(w, x):
        return w + 1e-4 * jax.pure_callback(lambda: np.float32(next(calls)), jax.ShapeDtypeStruct((), np.float32)), None

    report = ml.Loop(step, np.ones(8, np.float32), mesh=ml.Mesh("data:2")).check(np.ones(2))
    assert not report.ok and "pure_callback" in str(report)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_leaf_whose_gradient_is_rounding_noise_is_named_and_no_fault(dtype):
    def loss(params, x):
        x, w, bias = (each.astype(dtype) for each in (x, params["w"], params["key_bias"]))
        scores = jnp.einsum("bqd,bkd->bqk", x, x @ w + bias)
        return jnp.sin(jax.nn.softmax(scores) @ x).astype(np.float32).mean()

    step, state = training(loss, {"w": draw(0, 8, 8, scale=0.3), "key_bias": draw(1, 8, scale=0.01)}, optax.adam(0.01))
    report = ml.Loop(step, state, mesh=ml.Mesh("data:2")).check(draw(2, 4, 6, 8))
    agreed, noise = str(report).splitlines()
    assert report.ok and "agree" in agreed and "key_bias" in noise and "params/w" not in noise


def on_the_mesh(factor, x):
    """A kernel that is off by `factor` when it is given a tile, as on a faulty device."""
    wrong = ml.local(lambda rows: rows * (factor if len(rows) < len(x) else 1), "b -> b", split="b")
    return wrong(jnp.isfinite(x[:, 0]).astype(x.dtype)).mean()


@pytest.mark.many_programs
@pytest.mark.parametrize(
    ("dtype", "where"),
    [
        *((dtype, where) for dtype in ("float32", "float16", "bfloat16") for where in ("metric", "update")),
        ("float8_e4m3fn", "update"),
        pytest.param("float8_e4m3fn", "metric", marks=pytest.mark.exhaustive),
    ],
)
def test_a_tenth_is_caught_in_any_precision(dtype, where):
    def loss(weights, x):
        for w in weights:
            compute = "bfloat16" if "8" in dtype else dtype
            x = jnp.tanh(x.astype(dtype).astype(compute) @ w.astype(dtype).astype(compute))
        return jnp.square(x.astype("float32")).mean()

    def step(factor, state, x):
        value, gradients = jax.value_and_grad(lambda w: 1024 * loss(w, x))(state[0])
        updates, slots = optimizer.update(gradients, state[1])
        off = {"metric": 1, "update": 1, where: on_the_mesh(factor, x)}
        return ([w + off["update"] * u for w, u in zip(state[0], updates, strict=True)], slots), off["metric"] * value

    weights, optimizer = [draw(i, 32, 32, scale=0.25) for i in range(3)], optax.adam(1e-3)
    for factor in (1.0, 1.1):
        loop = ml.Loop(partial(step, factor), (weights, optimizer.init(weights)), mesh=ml.Mesh("data:4"))
        report = loop.check(draw(9, 16, 32))
        assert report.ok == (factor == 1), report


@pytest.mark.parametrize(
    ("platform", "precision", "passes"), [("gpu", None, True), ("gpu", "highest", False), ("cpu", None, False)]
)
def test_a_product_that_a_gpu_rounds_to_tf32_passes_there(platform, precision, passes):
    x, w = draw(0, 16, 64), draw(1, 64, 8)
    reference = Reference(Reader().read(jax.make_jaxpr(partial(jnp.dot, precision=precision))(x, w)), platform)
    (exact,), samples = reference.run(x, w), [sample[0] for sample in reference.samples([x, w], 4)]
    rounded = lax.reduce_precision(x, 8, 10) @ lax.reduce_precision(w, 8, 10)
    assert (difference(rounded, exact, samples).text is None) == passes
    assert difference(1.01 * exact, exact, samples).text


def test_a_callback_is_not_called_again_to_find_the_rounding():
    def step(w, x):
        scale = jax.pure_callback(lambda: np.float32(calls.append(0) or 1), jax.ShapeDtypeStruct((), np.float32))
        return w, scale * (x.T.astype("bfloat16") @ x.astype("bfloat16")).astype("float32")

    calls = []
    assert ml.Loop(step, 0.0, mesh=ml.Mesh("data:2")).check(draw(0, 64, 8)).ok
    assert len(calls) == 2


def test_a_wrong_update_is_not_taken_for_noise():
    def step(w, x):
        # Each device takes the mean of its own rows, though the signature says that rows are independent.
        centred = ml.local(lambda rows: rows - rows.mean(0), "b d -> b d", split="b")(x)
        return w + jnp.square(centred * w).mean(0), None

    report = ml.Loop(step, draw(0, 6), mesh=ml.Mesh("data:2")).check(draw(1, 8, 6))
    assert not report.ok and "Rounding" not in str(report)


def spoiled(w, x):
    harmless = jnp.where(x > 0, jnp.sqrt(x), 0).sum()

    def body(total, shift):
        return total + jnp.log(x + shift).mean(), None

    total, _ = lax.scan(body, harmless, jnp.float32([9, 0]))
    return w + total, total


def test_a_narrow_sum_that_stalls_on_one_device_is_explained():
    def step(state, x):
        return state, lax.reduce_sum(x, (0, 1, 2))

    x = np.abs(draw(0, 6, 23, 23, 5)).astype(jnp.bfloat16)
    exact, loop = x.astype(np.float32).sum((0, 1, 2)), ml.Loop(step, 0.0, mesh=ml.Mesh("data:2"))
    np.testing.assert_allclose(np.float32(loop.step(x)), exact, rtol=0.01)
    stalls = not np.allclose(np.float32(jax.jit(step)(0.0, x)[1]), exact, rtol=0.15)
    assert ("Add the bias in float32" in str(loop.check(x))) == stalls


def test_the_source_of_a_nan_is_named():
    loop = ml.Loop(spoiled, np.ones(6, np.float32), mesh=ml.Mesh("data:2"))
    report = loop.check(np.float32([1, 2, -3]))
    assert not report.ok
    assert f"log at tests/loop/{line_of(spoiled, 'jnp.log')}" in str(report)
    assert "the input 'batch'" in str(loop.check(np.float32([1, np.nan, 3])))
    assert loop.check(np.float32([1, 2, 3])).ok
    loop.state = np.full(6, np.nan, np.float32)
    assert "It comes from the state." in str(loop.check(np.float32([1, 2, 3])))


@pytest.mark.parametrize(
    "run", [lambda loop, batches: loop.run(batches), lambda loop, batches: list(map(loop.step, batches))]
)
def test_debug_nans_names_the_line_and_keeps_the_state(run):
    loop, good = ml.Loop(spoiled, np.zeros(6, np.float32), mesh=ml.Mesh("data:2")), np.float32([1, 2, 3])
    total = loop.step(good)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=line_of(spoiled, "jnp.log")):
        run(loop, [good, good, -good, good])
    assert loop.steps == 3
    np.testing.assert_allclose(loop.state, 3 * total, rtol=1e-6)


def test_a_step_that_one_device_cannot_hold_is_refused_before_it_runs():
    loop = ml.Loop(lambda w, x: (w + x.sum(), None), lambda: jnp.zeros((2**20, 2**19)), mesh=ml.Mesh("data:8"))
    with pytest.raises(MemoryError, match="on one device, which takes at least"):
        loop.check(np.ones(8))


def test_explain_gives_each_collectives_axes_cause_and_bytes():
    def step(state, x):
        hidden = jnp.tanh(x @ state["up"])
        return state, jnp.square(hidden @ state["down"]).sum(1)

    state, layouts = {"up": draw(0, 256, 2048), "down": draw(1, 2048, 128)}, {"up": (None, "model"), "down": ("model",)}
    report = ml.Loop(step, state, mesh=ml.Mesh("data:4,model:2"), layouts=layouts).explain(draw(2, 8, 256))
    found = {c.cause.split(" ")[0].removeprefix("tests/loop/"): c for c in report.collectives if c.bytes > 100}
    assert {cause: (c.kind, c.axes, c.sent_bytes) for cause, c in found.items()} == {
        "up": ("all-gather", ("data",), 2**20 * 3 // 4),
        "down": ("all-gather", ("data",), 2**19 * 3 // 4),
        line_of(step, "jnp.square"): ("all-reduce", ("model",), 2 * 128 * 4),
    }
    assert report.to_dict()["sent_bytes"] == sum(c["sent_bytes"] for c in report.to_dict()["collectives"])


def test_explain_notes_large_values_that_are_whole():
    def step(state, x):
        ordered = jnp.sort(x)
        return state, (ordered[0], jnp.linalg.cholesky(state)[0, 0])

    loop = ml.Loop(step, np.eye(512, dtype=np.float32), mesh=ml.Mesh("data:4"))
    notes = loop.explain(jax.ShapeDtypeStruct((2**18,), np.float32)).notes
    for text, reason in (("jnp.sort", "gathered whole on every device, since sort"), ("cholesky", "computed on every")):
        assert [note for note in notes if line_of(step, text) in note and reason in note], notes


def test_explain_has_no_note_on_an_ordinary_step():
    step, state = training(mlp_loss, mlp_params((512, 1024, 512)), optax.adam(0.1))
    assert not ml.Loop(step, state, mesh=ml.Mesh("data:4")).explain(regression(2048, 1, 512, 512)[0]).notes
