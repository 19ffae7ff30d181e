"""`update="layerwise"` for layers in a Python loop, and leaves that a step never changes."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jobs import deep_job, draw, training
from oracle import assert_equal_to_one_device, assert_trees_close, bytes_sent, on_one_device

import meshloom as ml

MERGES_GATHERS = jax.__version_info__ < (0, 11)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [("data:3", {}), ("data:2,model:2", {"remat": True}), ("data:4", {"remat": True, "microbatches": 2})],
)
def test_layers_in_a_python_loop_give_one_devices_numbers(mesh, options):
    step, state = deep_job(10, 4, **options)
    layouts = {"up": ("model",), "down": ("model",)} if "model" in mesh else None
    assert_equal_to_one_device(step, jax.jit(state)(), [draw(0, 8, 10)] * 2, mesh, update="layerwise", layouts=layouts)


@pytest.mark.parametrize(
    "between",
    [
        lambda w, x: lax.cond(x.sum() > 0, lambda: jnp.tanh(x @ w), lambda: jnp.sin(x @ w)),
        lambda w, x: lax.fori_loop(0, 3, lambda t, h: jnp.tanh(h @ w + x * t), jnp.zeros_like(x)),
        lambda w, x: jnp.tanh(x @ w) + jax.new_ref(lax.stop_gradient(x).mean())[...],
    ],
    ids=["branch", "loop", "reference"],
)
def test_control_flow_between_layers(between):
    def loss(weights, x):
        return jnp.sin(between(weights[1], jnp.tanh(x @ weights[0])) @ weights[2]).mean()

    step, state = training(loss, [draw(i, 32, 32) / 6 for i in range(3)], optax.sgd(0.1))
    assert_equal_to_one_device(step, state, [draw(0, 4, 32)], "data:2", update="layerwise")


def test_weights_that_are_updated_and_used_again_in_one_step():
    step, state = deep_job(6, 4)
    twice = lambda state, x: step(step(state, x)[0], x)  # noqa: E731
    assert_equal_to_one_device(twice, jax.jit(state)(), [draw(1, 4, 6)], "data:2", update="layerwise")


@pytest.mark.newest
@pytest.mark.parametrize(
    "options", [{"remat": True}, pytest.param({"microbatches": 2, "dtype": jnp.bfloat16}, marks=pytest.mark.slow)]
)
def test_sixteen_layers_peak_at_half_or_explain_says_why_not(options):
    step, state = deep_job(256, 16, **options)
    sharded, layerwise = (
        ml.Loop(step, state, mesh=ml.Mesh("data:8"), update=update).explain(jax.ShapeDtypeStruct((16, 256), "f4"))
        for update in ("sharded", "layerwise")
    )
    assert any("undoes 'layerwise'" in note for note in layerwise.notes) == MERGES_GATHERS
    if not MERGES_GATHERS:
        assert layerwise.peak_bytes <= 0.5 * sharded.peak_bytes
        gathered = bytes_sent(layerwise, "all-gather") / bytes_sent(sharded, "all-gather")
        assert 1.7 < gathered / options.get("microbatches", 1) < 2.1


def adapter_job(freeze):
    def loss(params, x):
        return jnp.square(jnp.tanh(x @ params["base"] + x @ params["a"] @ params["b"])).mean()

    optimizer = optax.transforms.selective_transform(optax.sgd(0.1), freeze_mask={"base": True, "a": False, "b": False})

    def step(params, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        new = optax.apply_updates(params, optimizer.update(grads, optimizer.init(params))[0])
        return new if freeze == "by optax" else new | {"base": params["base"]}, value

    return (
        step,
        {"base": draw(2, 512, 512) / 23, "a": draw(0, 512, 2) / 23, "b": draw(1, 2, 512)},
        [draw(2, 8, 512)] * 2,
    )


@pytest.mark.newest
@pytest.mark.parametrize("freeze", ["by hand", "by optax"])
def test_frozen_leaves_stay_gathered_when_asked(freeze):
    step, state, batches = adapter_job(freeze)
    sharded = assert_equal_to_one_device(step, state, batches, "data:4")
    assert sharded.device_bytes < 0.3 * sharded.state_bytes
    assert any("1.0 MiB of leaves that it never changes" in note for note in sharded.notes)

    loop = ml.Loop(step, state, mesh=ml.Mesh("data:4"), frozen="gathered")
    losses = loop.run(batches)
    assert_trees_close((loop.state, losses), on_one_device(step, state, batches))
    report = loop.explain()
    assert report.sent_bytes < 0.05 * sharded.sent_bytes
    assert [leaf.path for leaf in report.leaves if "never changes" in (leaf.reason or "")] == ["base"]
    rows = loop.evaluate(lambda params, x, mask: x @ params["base"], batches[:1])
    np.testing.assert_allclose(rows, batches[0] @ state["base"], atol=1e-4)
    (evaluator,) = (call.steps for call in loop._programs.calls)
    assert "base" not in {cause for planned in evaluator.program.step.collectives for cause in planned.causes}


def test_a_leaf_that_another_kind_of_batch_changes_is_sharded_again():
    step = lambda w, batch: (w + batch.get("change", 0), (batch["x"] @ w).sum())  # noqa: E731
    loop, x = ml.Loop(step, draw(0, 128, 128), mesh=ml.Mesh("data:2"), frozen="gathered"), draw(0, 2, 128)
    sizes = []
    for batch in ({"x": x}, {"x": x, "change": np.float32(1)}, {"x": x}):
        loop.step(batch)
        sizes.append(loop.explain().device_bytes)
    assert sizes == [2**16, 2**15, 2**15]
    np.testing.assert_array_equal(loop.state, draw(0, 128, 128) + 1)


@pytest.mark.parametrize("change", [lambda w, x: w + 0 * x.sum(), lambda w, x: w + jnp.zeros_like(w) * np.inf])
def test_zero_times_what_may_be_infinite_is_a_change(change):
    loop = ml.Loop(lambda w, x: (change(w, x), None), draw(1, 4), mesh=ml.Mesh("data:2"), frozen="gathered")
    loop.step(np.full(2, np.inf, np.float32))
    assert np.isnan(loop.state).all()
    assert any("does nothing" in note for note in loop.explain().notes)


def test_a_plan_gathers_frozen_leaves_if_they_fit(tmp_path):
    step, state, (batch, _) = adapter_job("by optax")
    state |= {"a": draw(2, 512, 64), "b": draw(0, 64, 512)}
    plan = partial(ml.plan, step, state, batch, mesh="data:4", update="sharded")
    plan().save(tmp_path / "plan.json")
    loop = ml.Loop(step, state, plan=ml.Plan.load(tmp_path / "plan.json"))
    assert "base" not in " ".join(collective.cause for collective in loop.explain(batch).collectives)

    saved = json.loads((tmp_path / "plan.json").read_text())
    assert [candidate.pop("frozen") for candidate in saved["candidates"]] == ["gathered", "sharded"]
    (tmp_path / "older.json").write_text(json.dumps(saved))
    assert ml.Plan.load(tmp_path / "older.json").best.frozen == "sharded"


def test_weights_that_are_normalized_inside_a_loop():
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ (w / jnp.linalg.norm(w)))
        return (x**2).mean()

    step = lambda weights, x: ml.accumulate(loss, weights, x, microbatches=2)[::-1]  # noqa: E731
    weights, batches = [draw(i, 67, 67) + 1 for i in range(5)], [draw(9, 12, 67) + 1]
    assert_equal_to_one_device(step, weights, batches, "data:3", update="layerwise")
