"""What follows from one compiler for every axis: sequences, experts, images and buffers, with no change to the step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jobs import (
    LLAMA_LAYOUTS,
    convolution_job,
    draw,
    gpt,
    llama,
    mixture,
    mlp_loss,
    mlp_params,
    regression,
    tokens,
    training,
)
from oracle import assert_equal_to_one_device, assert_trees_close, bytes_sent, planned_and_compiled

import meshloom as ml

SGD = optax.sgd(0.1, momentum=0.9)
BY_SEQUENCE = {"*": ("data", "seq")}
shaped = partial(jax.ShapeDtypeStruct, dtype=np.float32)


def sent_over(report, axis, *kinds):
    return sum(c.sent_bytes * c.count for c in report.collectives if axis in c.axes and (not kinds or c.kind in kinds))


def flops(report):
    return report.compiled.cost_analysis()["flops"]


def test_a_llama_with_an_uneven_sequence_on_three_axes():
    step, state = training(*llama(), SGD)
    batches = [ids[:, :6] for ids in tokens(4, 2, 22)]
    options = {"layouts": LLAMA_LAYOUTS, "batch_layouts": BY_SEQUENCE}
    report = assert_equal_to_one_device(step, state, batches, "data:2,seq:2,model:2", **options)
    assert report.device_bytes < 1.2 * report.state_bytes / 8


@pytest.mark.many_programs
def test_a_split_sequence_shares_the_work_and_gathers_only_keys_and_values():
    step, state = training(*llama(64, 64, layers=1), SGD)
    ids = jax.ShapeDtypeStruct((4, 65), np.int32)
    by_rows = ml.Loop(step, state, mesh=ml.Mesh("data:4")).explain(ids)
    report = ml.Loop(step, state, mesh=ml.Mesh("data:2,seq:4"), batch_layouts=BY_SEQUENCE).explain(ids)
    assert flops(report) < 0.55 * flops(by_rows)
    keys = 2 * 64 * 32 * 4
    activations = [c for c in report.collectives if c.axes == ("seq",) and c.bytes > 1024]
    assert {c.kind for c in activations} == {"all-gather", "reduce-scatter"}
    assert sum(c.bytes * c.count for c in activations) == 4 * keys


@pytest.mark.many_programs
def test_a_model_axis_costs_two_sums_a_block_each_way():
    step, state = training(*llama(512, 64, layers=2), SGD)
    loop = ml.Loop(step, state, mesh=ml.Mesh("model:2"), layouts=LLAMA_LAYOUTS)
    report, stream = loop.explain(jax.ShapeDtypeStruct((4, 33), np.int32)), 4 * 32 * 64 * 4
    assert {c.kind for c in report.collectives} == {"all-reduce"}
    # The embedding and the head add one each.
    assert 10 * stream <= bytes_sent(report, "all-reduce") < 10.2 * stream


@pytest.mark.parametrize(("state_axis", "share"), [(None, 8), ("data", 4), (("replica",), 2)])
def test_a_batch_on_two_axes(state_axis, share):
    step, state = training(mlp_loss, mlp_params((16, 256, 8)), SGD)
    options = {"batch_axis": ("replica", "data"), "state_axis": state_axis}
    report = assert_equal_to_one_device(step, state, regression(12, 2, 16, 8), "replica:2,data:4", **options)
    assert report.device_bytes == pytest.approx(report.state_bytes / share, rel=0.03)
    if state_axis == "data":
        # Only a shard of each gradient crosses between the replicas.
        assert not sent_over(report, "replica", "all-gather")
        assert sent_over(report, "replica") == pytest.approx(report.state_bytes / 2 / 4, rel=0.03)


def test_feeds_take_a_batch_on_two_axes():
    mesh, axes, rows = ml.Mesh("replica:2,data:2"), ("replica", "data"), draw(0, 11, 3)
    loop = ml.Loop(lambda w, x: (w + x.sum(0), None), np.zeros(3, np.float32), mesh=mesh, batch_axis=axes)
    loop.run(ml.Infeed(lambda shard, count: [rows[shard::count]], mesh=mesh, batch_axis=axes, shards=2))
    scores = loop.evaluate(lambda w, x, mask: x @ w, [rows[:8], rows[8:]])
    np.testing.assert_allclose(scores, rows @ rows.sum(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_axis": ("data", "rows")}, "no axis 'rows'.*batch_axis="),
        ({"batch_axis": ("data", "data")}, "different ones"),
        ({"state_axis": "rows"}, "no axis 'rows'.*state_axis="),
        ({"state_axis": "data", "update": "replicated"}, "takes no state_axis"),
        ({"batch_layouts": {"x": ("rows",)}}, r"batch_layouts\['x'\].*'rows'"),
    ],
)
def test_mistaken_axes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ml.Loop(lambda state, _: (state, None), np.ones(4), mesh=ml.Mesh("data:2"), **options)


@pytest.mark.parametrize("dispatch", ["dense", "sorted"])
@pytest.mark.parametrize(
    ("mesh", "axis", "batch_axis"),
    [("data:4", "data", None), ("data:2,expert:4", "expert", None), ("data:2,expert:4", "expert", ("data", "expert"))],
)
def test_experts_stay_in_place(dispatch, mesh, axis, batch_axis):
    loss, params = mixture(dispatch)
    options = {"layouts": dict.fromkeys(["up", "down"], (axis,)), "batch_axis": batch_axis}
    report = assert_equal_to_one_device(
        *training(loss, params, SGD), [draw(i, 8, 4, 8) for i in range(2)], mesh, **options
    )
    assert not [c for c in report.collectives if axis in c.axes and ("up" in c.cause or "down" in c.cause)]
    assert sent_over(report, axis) < params["up"].nbytes / 4


def test_experts_that_all_see_every_token_stay_in_place():
    def loss(params, x):
        hidden = jnp.tanh(jnp.einsum("bd,edf->bef", x, params["up"]))
        results = jnp.einsum("bef,efd->bed", hidden, params["down"])
        return jnp.square(jnp.einsum("be,bed->bd", jax.nn.softmax(x @ params["router"]), results)).mean()

    params, layouts = mixture("dense")[1], dict.fromkeys(["up", "down"], ("data",))
    report = assert_equal_to_one_device(*training(loss, params, SGD), [draw(0, 8, 8)], "data:4", layouts=layouts)
    assert report.sent_bytes < params["up"].nbytes / 4


def test_images_split_in_space_exchange_halos():
    def loss(kernels, x):
        for stride, kernel in zip((1, 2), kernels, strict=True):
            x = jnp.tanh(
                lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            )
            x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")
        return jnp.square(lax.conv_transpose(x, kernels[0], (2, 2), "SAME")).mean()

    step, state = training(loss, [draw(i, 3, 3, 2, 2, scale=0.3) for i in range(2)], SGD)
    images, layouts = draw(2, 2, 62, 48, 2), {"*": (None, "rows", "columns")}
    report = assert_equal_to_one_device(step, state, [images], "rows:4,columns:2", batch_layouts=layouts)
    assert bytes_sent(report, "collective-permute")
    assert max(c.bytes for c in report.collectives) < images.nbytes / 8 / 2


@pytest.mark.parametrize(
    "write",
    [
        lambda buffer, x, at: buffer.at[5:9, 3:7].set(x.mean(0)),
        lambda buffer, x, at: buffer.at[60:68, 2:18].add(x.reshape(8, 16)),
        lambda buffer, x, at: lax.dynamic_update_slice(buffer, x.reshape(8, 16), (at, 7)),
        lambda buffer, x, at: buffer.at[at + 37 * jnp.arange(8), :16].set(x.reshape(8, 16)),
        lambda buffer, x, at: buffer + buffer[(x[:, 0, 0] > 0) * at, :8].sum(),
        lambda buffer, x, at: buffer.at[at].max(x.max() + buffer[at + 99]),
        lambda buffer, x, at: buffer + lax.dynamic_slice(buffer, (at, 3), (4, 4)).sum() * buffer[70:74, 8:12].sum(),
    ],
)
def test_a_split_buffer_is_read_and_written_in_place(write):
    step = lambda buffer, batch: (write(buffer, *batch), None)  # noqa: E731
    report = assert_equal_to_one_device(
        step, draw(0, 509, 512), [(draw(1, 8, 4, 4), np.int32(62))], "data:8", layouts=("data",)
    )
    assert sum(c.bytes * c.count for c in report.collectives) <= 4096


@pytest.mark.parametrize("batch", [lambda x: {"tokens": x}, lambda x: x], ids=["dict", "array"])
def test_named_dimensions_reach_the_batch(batch):
    step, state = training(lambda p, b: jnp.tanh(jax.tree.leaves(b)[0] @ p["up"]).mean(), {"up": draw(0, 8, 64)}, SGD)
    dims = {
        "up": ("embed", "hidden"),
        "tokens" if isinstance(batch(0), dict) else "batch": ("batch", "length", "embed"),
    }
    options = {"layouts": "batch:data,length:seq,hidden:model", "dims": dims}
    report = assert_equal_to_one_device(step, state, [batch(draw(1, 4, 6, 8))], "data:2,seq:2,model:2", **options)
    assert report.compiled.input_shardings[0][2][-1].shard_shape((64, 4, 6, 8))[1:] == (2, 3, 8)
    assert report.device_bytes == report.state_bytes / 8
    with pytest.raises(ValueError, match="'upp' in dims= matches no leaf"):
        ml.Loop(step, state, mesh=ml.Mesh("data:2"), layouts="hidden:data", dims={"upp": ("embed", "hidden")})


def test_noise_with_a_row_for_each_example_is_split_as_the_batch_is():
    def loss(params, x, key):
        fake = jnp.tanh(jax.random.normal(key, (len(x), 16)) @ params[0]) @ params[1]
        return jnp.tanh(x @ params[2]).mean() - jnp.tanh(fake @ params[2]).mean()

    def step(params, batch):
        return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, *batch)), None

    params = [draw(i, *shape, scale=0.2) for i, shape in enumerate([(16, 64), (64, 32), (32, 8)])]
    report = assert_equal_to_one_device(step, params, [(draw(0, 512, 32), jax.random.key(0))], "data:4")
    alone = ml.Loop(step, params, mesh=ml.Mesh("data:1")).explain((shaped((512, 32)), jax.random.key(0)))
    assert sum(c.bytes * c.count for c in report.collectives) <= 2 * report.state_bytes
    assert flops(report) < 0.3 * flops(alone)


def test_environments_in_the_state_are_a_batch_once_they_are_constrained():
    mesh = ml.Mesh("data:4")

    def step(state, _, shard=ml.shard):
        advance = lambda seen, _: (0.9 * seen + jnp.tanh(seen @ state["policy"]) @ state["policy"].T, seen)  # noqa: E731
        last, seen = lax.scan(advance, shard(state["worlds"], ml.Layout(mesh, ("data",))), length=4)
        gradient = jax.grad(lambda policy: jnp.square(seen @ policy).mean())(state["policy"])
        return {"policy": state["policy"] - gradient, "worlds": last}, None

    state = {"policy": draw(0, 4, 256, scale=0.05), "worlds": draw(1, 1022, 4)}
    loop = ml.Loop(step, state, mesh=mesh)
    loop.step()
    assert_trees_close(loop.state, jax.jit(partial(step, shard=lambda x, _: x))(state, None)[0])
    assert sum(c.bytes * c.count for c in loop.explain().collectives if "worlds" not in c.cause) < 30_000


def gpt_job(**options):
    model, params = gpt(2, **options)
    return *training(model.loss, params, SGD), tokens(8, 1), model.layouts


@pytest.mark.many_programs
@pytest.mark.parametrize(
    ("job", "mesh", "options"),
    [
        (gpt_job, "data:3", {}),
        (partial(gpt_job, stacked=True, remat=True), "data:2,model:2", {"update": "layerwise"}),
        (
            lambda: (*training(*llama(layers=1), SGD), tokens(4, 1, 22), LLAMA_LAYOUTS),
            "data:2,seq:2,model:2",
            {"batch_layouts": BY_SEQUENCE},
        ),
        (lambda: (*training(*mixture("sorted"), SGD), [draw(0, 8, 4, 8)], {"up": ("data",)}), "data:4", {}),
        (lambda: (*convolution_job(SGD), None), "data:2,model:2", {"batch_layouts": {"x": ("data", "model")}}),
    ],
)
def test_the_compiled_program_has_the_planned_collectives_and_no_others(job, mesh, options):
    step, state, batches, layouts = job()
    loop = ml.Loop(step, state, mesh=ml.Mesh(mesh), layouts=layouts, **options)
    loop.explain(batches[0])
    planned, compiled = planned_and_compiled(loop)
    assert planned.keys() == compiled.keys()
    for key in planned:
        # The plan counts the whole tile that a halo is cut from.
        assert key[0] == "collective-permute" or compiled[key] == planned[key], key
