"""Products in pieces, and all else that is for GPUs: run on CPUs, and read from the GPU compiler's schedule."""

from importlib.util import find_spec
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import assert_equal_to_one_device, on_one_device
from passes import with_the_passes_of_gpus

import meshloom as ml
from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.report.hlo import find_collectives
from meshloom._planner.targets.find import find_target

needs_compiler = pytest.mark.skipif(find_spec("jax_cuda13_plugin") is None, reason="needs the gpu-compiler extra")
LAYOUTS = {"up": (None, "model"), "gate": (None, "model"), "down": ("model",)}


def sgd(loss):
    def step(params, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        return jax.tree.map(lambda x, dx: x - 0.1 * dx, params, grads), value

    return step


def block(mesh, between):
    """`between` is how the tokens lie outside the block."""
    outside, inside = ml.Layout(mesh, between), ml.Layout(mesh, ("data", None, "model"))

    def loss(w, x):
        x = ml.shard(jnp.sin(x * w["scale"]), outside)
        up, gate = ml.shard([x @ w["up"], x @ w["gate"]], inside)
        return jnp.square(x + ml.shard((up * jnp.tanh(gate)) @ w["down"], outside)).mean(dtype=np.float32)

    return loss


def draw(shape):
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype(np.float32)


def weights(width, hidden, make):
    shapes = {"up": (width, hidden), "gate": (width, hidden), "down": (hidden, width), "scale": (width,)}
    return {name: make(shape) for name, shape in shapes.items()}


def compared(mesh, between, state, x):
    step = sgd(block(ml.Mesh(mesh), between))
    with mock.patch.object(ml, "shard", lambda x, layout: x):
        expected = on_one_device(step, state, [x] * 2)
    with with_the_passes_of_gpus():
        return assert_equal_to_one_device(step, state, [x] * 2, mesh, expected=expected, layouts=LAYOUTS)


@settings(max_examples=5)
@given(
    mesh=st.sampled_from(["data:2,model:4", "data:1,model:3", "data:1,model:2"]),
    tokens=st.sampled_from([12, 24, 7]),
    hidden=st.sampled_from([12, 11]),
    between=st.sampled_from([("data", "model"), ("data",)]),
)
def test_pieces_give_the_values_of_one_device(mesh, tokens, hidden, between):
    compared(mesh, between, weights(5, hidden, draw), draw((2, tokens, 5)))


def test_a_gather_and_a_reduce_scatter_become_rings():
    report = compared("data:1,model:4", ("data", "model"), weights(16, 64, draw), draw((2, 8, 16)))
    assert sum(c.count for c in report.collectives if c.kind == "collective-permute") >= 3 * 3


@pytest.mark.parametrize(
    ("mesh", "update"),
    [("data:2,expert:2", "sharded"), ("data:1,expert:4,model:2", "layerwise")],
)
@pytest.mark.slow
def test_tokens_that_go_only_to_their_experts_give_the_values_of_one_device(mesh, update):
    model = ml.models.Llama(32, 8, 8, 2, 2, hidden=64, experts=4, stacked=True, remat=update == "layerwise")
    job = sgd(model.loss), model.init(jax.random.key(0)), np.random.default_rng(0).integers(0, 32, (2, 8, 7))
    options = {"layouts": model.layouts, "batch_layouts": {"*": (("data", "expert"),)}, "update": update}
    with with_the_passes_of_gpus():
        report = assert_equal_to_one_device(*job, mesh, **options)
    assert any("the tokens of a mixture" in c.cause for c in report.collectives)


@settings(max_examples=4)
@given(rows=st.sampled_from([2, 4, 64]), width=st.sampled_from([48, 49]), hidden=st.sampled_from([64, 65]))
@example(rows=2, width=48, hidden=64)
@example(rows=64, width=48, hidden=64)
def test_two_hosts_multiply_by_each_half_of_a_weight_if_the_rows_are_few(rows, width, hidden):
    def loss(w, x):
        return jnp.square(jnp.tanh(x @ w["up"]) @ w["down"] @ w["up"]).mean()

    state = {"up": draw((width, hidden)), "down": draw((hidden, width))}
    with (
        mock.patch.object(MeshAxes, "across_hosts", True),
        mock.patch("meshloom._compiler.schedule.buckets._SMALL_BYTES", 0),
    ):
        report = assert_equal_to_one_device(sgd(loss), state, [draw((rows, width))] * 2, "data:2")
    if (width, hidden) == (48, 64):
        assert ("f32[48,64]" in report.compiled.as_text()) == (rows == 64)


def test_a_collective_is_hidden_if_a_product_runs_between_its_start_and_its_end():
    text = """
%fused (a: f32[4,4]) -> f32[4,4] {
  ROOT %d = f32[4,4] dot(%a, %a)
}

ENTRY %main (x: f32[4,4]) -> f32[4,4] {
  %one = f32[4] all-reduce-start(%x), replica_groups={{0,1}}
  %f = f32[4,4] fusion(%x), kind=kCustom, calls=%fused
  %two = f32[8] all-reduce-start(%x), replica_groups={{0,1}}
  %e1 = f32[4] all-reduce-done(%one)
  %s = f32[4,4] sine(%x)
  %e2 = f32[8] all-reduce-done(%two)
  %three = f32[2] all-reduce-start(%x), replica_groups={{0,1}}, backend_config={"is_sync":true}
  %g = f32[4,4] custom-call(%x), custom_call_target="__cublas$gemm"
  ROOT %e3 = f32[2] all-reduce-done(%three)
}
"""
    found = find_collectives(text, {"data": 2})
    assert {c.bytes: c.hidden for c in found} == {16: True, 32: False, 8: False}


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("between", [("data", "model"), ("data",)])
def test_the_schedule_for_h100s_hides_most_bytes(between):
    mesh = ml.Mesh("data:1,model:4", devices=find_target("h100:4").devices)
    state = lambda: weights(4096, 16384, lambda shape: jnp.zeros(shape, jnp.bfloat16))  # noqa: E731
    loop = ml.Loop(sgd(block(mesh, between)), state, mesh=mesh, layouts=LAYOUTS)
    report = loop.explain(jax.ShapeDtypeStruct((1, 8192, 4096), jnp.bfloat16))
    assert sum(c.sent_bytes * c.count for c in report.collectives if c.hidden) > 0.8 * report.sent_bytes
    assert "hidden" in str(report) and "beside a product" in str(report)


@needs_compiler
@pytest.mark.slow
def test_h100s_gather_a_layer_ahead_and_sum_activations_in_bfloat16():
    model = ml.models.Llama(256, 1024, 2048, 4, 16, stacked=True, remat=True, compute_dtype="bfloat16")
    mesh = ml.Mesh("data:2,model:2", devices=find_target("h100:4").devices)
    state = lambda: model.init(jax.random.key(0))  # noqa: E731
    loop = ml.Loop(sgd(model.loss), state, mesh=mesh, layouts=model.layouts, update="layerwise")
    large = [c for c in loop.explain(np.zeros((4, 1025), np.int32)).collectives if c.in_loop and c.bytes >= 2**20]
    assert {(c.kind, c.hidden) for c in large if c.axes == ("data",)} == {
        ("all-gather", True),
        ("reduce-scatter", True),
    }
    assert {c.dtype for c in large if c.axes == ("model",)} == {"bf16"}


@needs_compiler
@pytest.mark.slow
def test_h100s_get_a_ragged_all_to_all_and_gather_no_tokens():
    model = ml.models.Llama(256, 64, 128, 1, 2, hidden=4096, experts=4, stacked=True, compute_dtype="bfloat16")
    mesh = ml.Mesh("data:1,expert:4", devices=find_target("h100:4").devices)
    options = {"layouts": model.layouts, "batch_layouts": {"*": (("data", "expert"),)}}
    loop = ml.Loop(sgd(model.loss), lambda: model.init(jax.random.key(0)), mesh=mesh, **options)
    found = loop.explain(np.zeros((20, 65), np.int32)).collectives
    assert {c.cause for c in found if c.kind == "ragged-all-to-all"} == {"the tokens of a mixture"}
    # The one that is left is for the gradient of the table of tokens.
    assert (
        sum(
            c.count
            for c in found
            if c.kind in ("all-gather", "reduce-scatter") and "weight" not in c.cause and c.bytes > 2**18
        )
        <= 1
    )
