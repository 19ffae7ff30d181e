"""Pipelines whose microbatches go round the stages several times, and the state that is stored for that."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jobs import draw
from oracle import assert_equal_to_one_device, assert_trees_close, on_one_device
from pipeline_jobs import (
    STAGED,
    accumulating,
    assert_equal_and_no_weights_sent,
    language_batches,
    language_job,
    layer,
    regression_loss,
    stack,
)

import meshloom as ml


def staged(job, mesh="stage:2", **options):
    return ml.Loop(*job, mesh=ml.Mesh(mesh), layouts=STAGED, **options)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("mesh", "layers", "microbatches", "options"),
    [
        ("stage:4", 8, 4, {}),
        ("stage:2,data:2", 6, 3, {"interleave": 3}),
        ("data:2,stage:3", 6, 3, {"update": "layerwise"}),
        ("stage:2", 4, 2, {"layouts": STAGED | {"table": ("stage",)}}),
        ("stage:2,data:2,model:2", 4, 2, {"layouts": {"up": ("stage", None, "model"), "down": ("stage", "model")}}),
    ],
)
def test_an_interleaved_pipeline_equals_one_device_and_sends_no_weights(mesh, layers, microbatches, options):
    report = assert_equal_and_no_weights_sent(language_job(layers, microbatches, remat=layers == 6), mesh, options)
    assert f"in {options.get('interleave', 2)} rounds" in report.notes[0]


@settings(max_examples=5)
@given(st.integers(2, 4), st.integers(2, 3), st.integers(1, 2), st.integers(1, 2), st.booleans())
def test_the_rounds_divide_the_time_that_a_stage_waits(stages, rounds, layers, groups, backwards):
    def loss(params, x):
        return jnp.mean(jnp.sin(lax.scan(layer, x, params["layers"], reverse=backwards)[0]))

    microbatches, options = groups * stages, {"layouts": STAGED, "interleave": rounds}
    job = accumulating(loss, {"layers": stack(stages * rounds * layers)}, microbatches)
    report = assert_equal_to_one_device(*job, [draw(0, microbatches, 8)], f"stage:{stages}", **options)
    assert report.bubble == pytest.approx((stages - 1) / (rounds * microbatches + stages - 1))


def test_the_loops_do_half_the_idle_work_and_the_head_once_a_microbatch():
    def products(interleave):
        """How often the layers' and the head's first products run."""
        loop = staged(language_job(8, 4, dropout=False), "stage:4", interleave=interleave)
        loop.explain(language_batches(4)[0])

        def count(graph, times, shape):
            own = sum(times for x in graph.nodes if x.name == "dot_general" and x.outputs[0].shape == shape)
            inner = ((body, times * x.trips * x.params.get("share", 1)) for x in graph.nodes for body in x.bodies)
            return own + sum(count(*pair, shape) for pair in inner)

        return [count(loop._latest.program.step.graph, 1, shape) for shape in ((1, 6, 12), (1, 6, 37))]

    (layers, heads), (plain_layers, plain_heads) = products(None), products(1)
    useful = 2 * 2 * 4
    assert layers - useful == (plain_layers - useful) / 2 and heads == pytest.approx(4) == plain_heads


def test_a_stage_stores_every_other_run_of_layers_and_the_state_reads_in_order():
    step, state = accumulating(regression_loss, {"layers": stack(8)}, 2, optax.sgd(0.0))
    loop = staged((step, state))
    loop.step(draw(0, 4, 8))
    up = state["params"]["layers"]["up"]
    tiles = [np.asarray(x.data) for x in loop._held.leaves[1].cell.buffer().addressable_shards]
    np.testing.assert_array_equal(tiles, [up[[0, 1, 4, 5]], up[[2, 3, 6, 7]]])
    np.testing.assert_array_equal(loop.state["params"]["layers"]["up"], up)


def test_all_that_reads_or_writes_the_state_keeps_its_order(tmp_path):
    job, batches = accumulating(regression_loss, {"layers": stack(4, 9, 33)}, 2), [draw(i, 4, 9) for i in range(2)]
    after = [on_one_device(*job, batches[:count])[0] for count in (1, 2)]
    loop, plain = staged(job, "stage:2,data:2"), ml.Loop(*job, mesh=ml.Mesh("data:2"))
    loop.step(batches[0])
    assert "2 rounds" in loop.explain().notes[0]

    def outputs(state, x):
        y, means = lax.scan(lambda x, w: (layer(x, w)[0], x.mean()), x, state["params"]["layers"])
        return y, means, state["params"]["layers"]["up"][1]

    assert_trees_close(loop.apply(outputs, batches[1]), outputs(after[0], batches[1]))
    assert_trees_close(
        loop.evaluate(lambda state, x, _: outputs(state, x)[0], batches), outputs(after[0], np.vstack(batches))[0]
    )
    ml.save(tmp_path / "first", loop)
    plain.restore(tmp_path / "first")
    assert_trees_close(plain.state, after[0])
    plain.step(batches[1])
    ml.save(tmp_path / "second", plain)
    loop.restore(tmp_path / "second")
    assert_trees_close(loop.state, after[1])
    loop.state = after[0]
    loop.step(batches[1])
    assert_trees_close(loop.state, after[1])
    loop.update(lambda _, new: new, after[0])
    assert_trees_close(loop.state, after[0])
    assert loop.check(batches[1]).ok
    with ml.CheckpointManager(tmp_path / "run") as manager:
        manager.snapshot(1, loop)
        loop.step(batches[1])
        manager.restore(plain), manager.restore(loop)
    assert_trees_close([plain.state, loop.state], [after[0]] * 2)


def test_a_variable_in_an_interleaved_state_reads_and_writes_in_order():
    def step(state, x):
        weights = {name: w.value for name, w in state["layers"].items()}
        value, grads = ml.accumulate(regression_loss, {"layers": weights}, x, microbatches=2)
        state["layers"]["down"].assign_sub(grads["layers"]["down"])
        return state, value

    layers, batch = stack(4), draw(0, 4, 8)
    loop = staged((step, {"layers": {name: ml.Variable(w) for name, w in layers.items()}}))
    loop.step(batch)
    assert "2 rounds" in loop.explain().notes[0]
    up = loop.state["layers"]["up"]
    up.assign_add(np.arange(4, dtype=np.float32)[:, None, None] * np.ones(up.shape, np.float32))
    layers["up"] = layers["up"] + np.arange(4, dtype=np.float32)[:, None, None]
    np.testing.assert_array_equal(up.value, layers["up"])
    np.testing.assert_array_equal(jnp.sin(up.value), jnp.sin(layers["up"]))


def test_two_stacks_and_frozen_weights_are_interleaved():
    def step(params, x):
        def loss(decoder, x):
            memory = lax.scan(layer, x, params["encoder"]["layers"])[0]
            return jnp.mean(jnp.sin(lax.scan(lambda y, w: layer(y + memory / 4, w), jnp.cos(x), decoder["layers"])[0]))

        value, grads = ml.accumulate(loss, params["decoder"], x, microbatches=4)
        return params | {"decoder": jax.tree.map(jnp.subtract, params["decoder"], grads)}, value

    params = {"encoder": {"layers": stack(4)}, "decoder": {"layers": stack(8, seed=5)}}
    options = {"layouts": STAGED, "frozen": "gathered"}
    report = assert_equal_to_one_device(step, params, [draw(0, 8, 8)] * 2, "stage:2,data:2", **options)
    assert report.bubble == pytest.approx(1 / 9)


@pytest.mark.parametrize(("layers", "microbatches"), [(6, 2), (4, 3)])
def test_by_default_it_is_left_out_where_the_counts_do_not_divide(layers, microbatches):
    report = staged(accumulating(regression_loss, {"layers": stack(layers)}, microbatches)).explain(draw(0, 6, 8))
    assert report.bubble == pytest.approx(1 / (microbatches + 1))


def test_by_default_it_is_left_out_where_the_step_would_send_a_stack_for_it():
    inner, state = accumulating(regression_loss, {"layers": stack(8, 32, 32)}, 2)

    def step(state, x):
        state, value = inner(state, x)
        return state, (value, jnp.square(jnp.diff(state["params"]["layers"]["up"], axis=0)).sum())

    chosen, asked = (staged((step, state), interleave=x).explain(draw(0, 2, 32)) for x in (None, 2))
    assert chosen.bubble == pytest.approx(1 / 3) and chosen.sent_bytes < asked.sent_bytes


def test_a_loop_that_cannot_interleave_keeps_its_programs():
    traces = []

    def loss(params, x):
        traces.append(x.shape)
        return regression_loss(jax.tree.map(lambda w: w[::-1], params), x)

    loop = staged(accumulating(loss, {"layers": stack(4)}, 2))
    counts = [(loop.step(draw(0, rows, 8)), len(traces))[1] for rows in (2, 4, 2, 4)]
    assert loop.explain().bubble == pytest.approx(1 / 3) and counts[1] == counts[3]


def test_an_empty_stack_stays_as_it_is():
    inner, state = accumulating(regression_loss, {"layers": stack(4)}, 2)

    def step(state, x):
        trained, value = inner(state[0], x)
        return (trained, state[1]), value

    job = step, (state, {"layers": [np.zeros((4, 0), np.float32)]})
    assert "2 rounds" in assert_equal_to_one_device(*job, [draw(0, 2, 8)], "stage:2", layouts=STAGED).notes[0]


@pytest.mark.parametrize(
    ("mesh", "microbatches", "interleave", "message"),
    [
        ("stage:2", 2, 4, "6 layers do not divide into 4 rounds of 2 stages"),
        ("stage:2", 1, 3, "no microbatches flow"),
        ("stage:2", 2, 0, "a whole number from 1 up"),
        ("stage:2", 2, True, "a whole number from 1 up"),
    ],
)
def test_a_count_that_cannot_be_honoured_is_refused(mesh, microbatches, interleave, message):
    job = accumulating(regression_loss, {"layers": stack(6)}, microbatches)
    with pytest.raises(ValueError, match=message):
        staged(job, mesh, interleave=interleave).step(draw(0, 4, 8))


@pytest.mark.parametrize("interleave", [1, 2])
def test_residuals_go_straight_into_the_rings(interleave):
    """No array has a residual for each of a tick's layers, as a stack on its way to a ring or from one would."""
    loop = staged(accumulating(regression_loss, {"layers": stack(12, hidden=23)}, 4), interleave=interleave)
    lengths = set(re.findall(r"f32\[([\d,]*)5,23\]", loop.explain(draw(0, 20, 8)).compiled.as_text()))
    assert lengths == {"", "1,", "18," if interleave == 1 else "21,"}
