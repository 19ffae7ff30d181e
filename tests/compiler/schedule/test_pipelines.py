"""Scans that run along a split dimension: pipelines, and stages that take turns."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jobs import draw, training
from oracle import assert_equal_to_one_device, assert_trees_close, on_one_device, planned_and_compiled
from pipeline_jobs import (
    STAGED,
    accumulating,
    assert_equal_and_no_weights_sent,
    language_batches,
    language_job,
    layer,
    regression_loss,
    sent_between_stages,
    stack,
)
from processes import launch, records

import meshloom as ml
from meshloom._compiler.strategy import Strategy


@pytest.mark.newest
@pytest.mark.parametrize(
    ("mesh", "layers", "microbatches", "options"),
    [
        ("stage:2", 4, 4, {}),
        ("stage:3", 5, 2, {}),
        ("stage:4", 5, 6, {}),
        ("data:2,stage:3", 3, 3, {"update": "layerwise"}),
        ("stage:2", 4, 3, {"layouts": STAGED | {"table": ("stage",)}}),
        ("stage:2,data:2,model:2", 3, 3, {"layouts": {"up": ("stage", None, "model"), "down": ("stage", "model")}}),
    ],
)
def test_a_pipeline_equals_one_device(mesh, layers, microbatches, options):
    report = assert_equal_and_no_weights_sent(language_job(layers, microbatches, remat=layers == 3), mesh, options)
    assert f"{microbatches} microbatches flow through" in report.notes[0]


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize(
    ("mesh", "processes", "devices", "stages"),
    [pytest.param("stage:3", 3, 1, 3, marks=pytest.mark.exhaustive), ("stage:2,data:2", 2, 2, 2)],
)
def test_a_pipeline_across_processes_equals_one_device(mesh, processes, devices, stages):
    result = launch(
        "-n", processes, "--", sys.executable, Path(__file__).with_name("pipeline_worker.py"), mesh, devices
    )
    assert result.returncode == 0, result.stderr
    assert records(result.stdout, "bubble") == [pytest.approx((stages - 1) / (stages + 2))] * processes
    assert records(result.stdout, "interleaved") == [pytest.approx((stages - 1) / (3 * stages - 1))] * processes


@settings(max_examples=6)
@given(st.integers(2, 4), st.integers(2, 7), st.integers(2, 5), st.booleans())
def test_any_counts_of_stages_layers_and_microbatches(stages, layers, microbatches, backwards):
    def loss(params, x):
        return jnp.mean(jnp.sin(lax.scan(layer, x, params["layers"], reverse=backwards)[0]))

    step, state = accumulating(loss, {"layers": stack(layers)}, microbatches)
    options = {"layouts": STAGED, "interleave": 1}
    report = assert_equal_to_one_device(step, state, [draw(0, 2 * microbatches, 8)], f"stage:{stages}", **options)
    assert report.bubble == pytest.approx((stages - 1) / (microbatches + stages - 1))


def test_only_activations_travel_and_a_tied_table_is_summed_once():
    step, state = language_job(4, 6, dropout=False)
    loop = ml.Loop(step, state, mesh=ml.Mesh("stage:2"), layouts=STAGED)
    report = loop.explain(language_batches(12)[0])
    activation, table = 2 * 6 * 8 * 4, 37 * 8 * 4
    assert max(c.bytes for c in report.collectives if c.in_loop) == activation
    assert table <= sum(c.bytes * c.count for c in report.collectives if not c.in_loop) < 2 * table
    planned, compiled = planned_and_compiled(loop)
    assert planned.keys() == compiled.keys()


def test_activation_memory_does_not_grow_with_the_microbatches():
    def temporaries(microbatches):
        step, state = accumulating(regression_loss, {"layers": stack(8, hidden=256)}, microbatches)
        loop = ml.Loop(step, state, mesh=ml.Mesh("stage:2"), layouts=STAGED)
        return loop.explain(draw(0, 64 * microbatches, 8)).compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(32) < 1.1 * temporaries(4)


@pytest.mark.newest
@pytest.mark.parametrize("mesh", ["data:1,stage:1", "stage:2"])
@pytest.mark.parametrize("weighted", [False, True])
def test_microbatches_hold_one_copy_of_the_gradients(mesh, weighted):
    def loss(params, x):
        return (regression_loss(params, x), (x > 0).sum()) if weighted else regression_loss(params, x)

    step, state = accumulating(loss, {"layers": stack(32, 64, 64)}, 4, optax.sgd(0.1), weighted=weighted)
    report = ml.Loop(step, state, mesh=ml.Mesh(mesh), layouts=STAGED).explain(draw(0, 4, 64))
    assert report.compiled.memory_analysis().temp_size_in_bytes < 1.5 * report.device_bytes


def test_an_encoder_and_a_decoder_are_both_pipelined():
    def loss(params, x):
        memory = lax.scan(layer, x, params["encoder"]["layers"])[0]
        y = lax.scan(lambda y, w: layer(y + memory / 4, w), jnp.cos(x), params["decoder"]["layers"])[0]
        return jnp.mean(jnp.sin(y))

    params = {"encoder": {"layers": stack(3)}, "decoder": {"layers": stack(4, seed=5)}}
    report = assert_equal_to_one_device(*accumulating(loss, params, 4), [draw(0, 8, 8)], "stage:3", layouts=STAGED)
    assert "4 microbatches flow" in report.notes[0]


def test_the_gradient_of_a_scan_over_microbatches_is_pipelined_too():
    def loss(params, x):
        return lax.map(lambda rows: regression_loss(params, rows), x.reshape(3, -1, 8)).mean()

    step, state = training(loss, {"layers": stack(4)}, optax.sgd(0.1))
    report = assert_equal_to_one_device(step, state, [draw(0, 6, 8)], "stage:2", layouts=STAGED)
    assert report.bubble == pytest.approx(1 / 4)


def test_without_accumulate_the_stages_take_turns_and_a_note_says_what_to_do():
    step, state = training(regression_loss, {"layers": stack(5)}, optax.adam(0.01))
    report = assert_equal_to_one_device(step, state, [draw(0, 4, 8)] * 2, "data:2,stage:3", layouts=STAGED)
    assert "meshloom.accumulate" in report.notes[0]
    assert report.bubble == pytest.approx(2 / 3)
    assert {c.bytes for c in sent_between_stages(report)} == {2 * 8 * 4}


@pytest.mark.parametrize("form", ["fori_loop", "take", "indices", "iteration", "one layer"])
def test_layers_that_are_indexed_get_a_note_with_the_remedy(form):
    def loss(params, x):
        def at(i, x):
            return layer(x, {n: jnp.take(w, i, 0) if form == "take" else w[i] for n, w in params["layers"].items()})[0]

        if form in ("fori_loop", "take"):
            x = lax.fori_loop(0, 4, at, x)
        elif form == "iteration":
            for up, down in zip(params["layers"]["up"], params["layers"]["down"], strict=True):
                x = layer(x, {"up": up, "down": down})[0]
        else:
            for i in range(4 if form == "indices" else 1):
                x = at(i, x)
        return jnp.mean(jnp.sin(x))

    job = accumulating(loss, {"layers": stack(4)}, 2)
    report = assert_equal_to_one_device(*job, [draw(0, 4, 8)], "stage:2", layouts=STAGED)
    notes = [note for note in report.notes if "no pipeline along stage" in note]
    assert report.bubble is None and len(notes) == (form != "one layer")
    assert all("test_pipelines.py:" in note and "jax.lax.scan" in note for note in notes)


@pytest.mark.parametrize("place", ["layer", "loss"])
def test_a_side_effect_runs_as_often_as_on_one_device_and_is_named(place):
    calls = []

    def noisy(x, w):
        if place == "layer":
            jax.debug.callback(calls.append, x)
        return layer(x, w)

    def loss(params, x):
        if place == "loss":
            jax.debug.callback(calls.append, x)
        return jnp.mean(jnp.sin(lax.scan(noisy, x, params["layers"])[0]))

    report = assert_equal_to_one_device(
        *accumulating(loss, {"layers": stack(2)}, 3), [draw(0, 6, 8)], "stage:2", layouts=STAGED
    )
    assert len(calls) == 2 * 3 * (2 if place == "layer" else 1)
    assert any("because of the side effect at" in note for note in report.notes)


@pytest.mark.parametrize(("place", "microbatches"), [("layer", 3), ("layer", 1), ("map", 1), ("loss", 3)])
def test_stages_that_take_different_branches_leave_no_exchange_waiting(place, microbatches):
    def mixed(is_local, x):
        return lax.cond(is_local, lambda x: x + jnp.roll(x, 1, 1), lambda x: x / 2, x)

    def loss(params, x):
        layers = params["layers"], jnp.array([True, False])
        if place == "layer":
            y = lax.scan(lambda x, own: layer(mixed(own[1], x), own[0]), x, layers)[0]
        elif place == "map":
            y = lax.map(lambda own: layer(mixed(own[1], x), own[0])[0], layers)
        else:
            y = mixed(x[0, 0, 0] > 0, lax.scan(layer, x, params["layers"])[0])
            y = mixed(y.sum() > 0, y)
        return jnp.mean(jnp.sin(y))

    step, state = accumulating(loss, {"layers": stack(2)}, microbatches, independent=place == "loss")
    options = {"layouts": STAGED, "batch_layouts": {"*": (None, "seq")}}
    assert_equal_to_one_device(step, state, [draw(0, 3, 4, 8)], "stage:2,seq:2", **options)


@pytest.mark.slow
def test_a_llama_runs_through_stages_and_restores_without_them(tmp_path):
    model = ml.models.Llama(37, 8, 16, 3, 4, kv_heads=2, tied=True, stacked=True)
    step, state = accumulating(model.loss, model.init(jax.random.key(0)), 2, optax.sgd(0.1, momentum=0.9))
    batches = [np.random.default_rng(i).integers(0, 37, (4, 8), np.int32) for i in range(2)]
    staged = ml.Loop(step, state, mesh=ml.Mesh("stage:2,data:2"), layouts=STAGED)
    staged.step(batches[0])
    assert staged.explain().bubble == pytest.approx(1 / 3)
    ml.save(tmp_path / "saved", staged)
    plain = ml.Loop(step, state, mesh=ml.Mesh("data:2"))
    plain.restore(tmp_path / "saved")
    plain.step(batches[1])
    assert_trees_close(plain.state, on_one_device(step, state, batches)[0])


def test_recomputation_keeps_the_numbers_and_saves_memory():
    def loss(params, x):
        def block(x, w):
            return x + jax.nn.gelu(x @ w["up"]) @ w["down"] / 16, None

        return jnp.mean(jnp.sin(lax.scan(block, x, params["layers"])[0]))

    step, state = training(loss, {"layers": stack(8, hidden=128)}, optax.sgd(0.1))
    batch, peaks = draw(0, 128, 8), []
    expected = on_one_device(step, state, [batch])[0]
    for level in (None, "cheap", "all"):
        loop = ml.Loop(step, state, plan=Strategy(ml.Mesh("data:2"), recompute=level))
        loop.step(batch)
        assert_trees_close(loop.state, expected)
        peaks.append(loop.explain().peak_bytes)
    assert peaks[0] > 1.5 * peaks[1] > 1.5**2 * peaks[2]


def test_recomputing_most_keeps_what_attention_takes_and_gives():
    def loss(params, x):
        def block(x, w):
            q, k, v = (jnp.sin(x @ w[name]).reshape(*x.shape[:2], 2, 4) for name in "qkv")
            return layer(x + ml.attention(q, k, v).reshape(x.shape), w)

        return jnp.mean(jnp.sin(lax.scan(block, x, params["layers"])[0]))

    layers = stack(3) | {name: draw(i, 3, 8, 8) / 3 for i, name in enumerate("qkv")}
    (step, state), batch = training(loss, {"layers": layers}, optax.sgd(0.1)), draw(0, 2, 5, 8)
    loop = ml.Loop(step, state, plan=Strategy(ml.Mesh("data:2"), recompute="most"))
    loop.step(batch)
    assert_trees_close(loop.state, on_one_device(step, state, [batch])[0])
    forward = next(node for node in loop._latest.program.step.graph.nodes if node.name == "scan")
    kept = sorted(piece.shape for _, piece in forward.stacked() if piece.shape[0] == 1)
    assert kept == [(1, 2, 5), *[(1, 5, 2, 4)] * 4, (1, 5, 8)]
