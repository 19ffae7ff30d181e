"""Steps that bring JAX's own sharding: constraints, `shard_map`, and memory on the host."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.experimental import pallas
from jax.sharding import NamedSharding
from jobs import draw, training
from oracle import assert_equal_to_one_device, assert_trees_close, bytes_sent, on_one_device

import meshloom as ml

SGD = optax.sgd(0.1, momentum=0.9)
W, BATCHES = draw(0, 16, 64, scale=0.2), [draw(i, 32, 16) for i in range(2)]


def plain(w, x):
    return jnp.tanh(x @ w).mean()


@pytest.fixture(scope="module")
def expected():
    return on_one_device(*training(plain, W, SGD), BATCHES)


def by_hand(w, x, axis="data", **options):
    body = lambda w, x: lax.pmean(plain(w, x), axis)  # noqa: E731
    return jax.shard_map(body, in_specs=(P(), P(axis)), out_specs=P(), **options)(w, x)


@pytest.mark.parametrize("check_vma", [True, False])
def test_the_gradient_of_a_shard_map_is_reduced_once(check_vma, expected):
    gradients = partial(ml.accumulate, partial(by_hand, check_vma=check_vma), microbatches=4)
    report = assert_equal_to_one_device(*training(None, W, SGD, gradients), BATCHES, "data:4", expected=expected)
    assert bytes_sent(report, "reduce-scatter") == W.nbytes
    assert bytes_sent(report, "all-reduce") < 100


def test_a_shard_map_leaves_its_other_axes_to_the_compiler(expected):
    step, state = training(partial(by_hand, axis_names={"data"}), W, SGD)
    report = assert_equal_to_one_device(
        step, state, BATCHES, "data:2,model:4", expected=expected, layouts=(None, "model")
    )
    assert max(c.bytes for c in report.collectives) == W.nbytes / 4


def test_the_layout_of_a_leaf_does_not_reach_into_a_shard_map():
    def layers(stack, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0].mean()

    def loss(stack, x):
        return jax.shard_map(lambda *xs: lax.pmean(layers(*xs), "data"), in_specs=(P(), P("data")), out_specs=P())(
            stack, x
        )

    stack = draw(0, 4, 16, 16, scale=0.3)
    expected = on_one_device(*training(layers, stack, SGD), BATCHES)
    assert_equal_to_one_device(*training(loss, stack, SGD), BATCHES, "data:4", expected=expected)


def test_a_shard_map_on_another_mesh_runs_and_is_named(expected):
    other = ml.Mesh("x:2,y:2").jax_mesh
    step, state = training(partial(by_hand, axis=("y", "x"), mesh=other), W, SGD)
    report = assert_equal_to_one_device(step, state, BATCHES, "data:4", expected=expected)
    assert "is not on the axes of the mesh" in report.notes[0]


def test_the_collectives_of_a_shard_map_run_as_written():
    def body(x):
        moved = lax.ppermute(x, "model", [(0, 1), (1, 0)]) * lax.axis_index("model")
        spread = lax.psum_scatter(
            jnp.sin(lax.all_gather(moved, "model", axis=1, tiled=True)), "model", scatter_dimension=1, tiled=True
        )
        return lax.all_to_all(spread, "model", 2, 1, tiled=True) + lax.pmax(x.max(), "model")

    def step(state, x):
        return state, jax.shard_map(
            body, mesh=mesh.jax_mesh, in_specs=P(None, "model"), out_specs=P(None, None, "model"), axis_names={"model"}
        )(x)

    mesh, x = ml.Mesh("data:3,model:2"), draw(0, 5, 4, 6)
    loop = ml.Loop(step, (), mesh=mesh)
    moved = np.concatenate([0 * x[:, 2:], x[:, :2]], 1)
    np.testing.assert_allclose(loop.step(x), 2 * np.sin(moved) + x.max(), rtol=1e-5, atol=1e-6)
    assert loop.check(x).ok


def test_a_bare_partition_spec_uses_the_loops_mesh(expected):
    def loss(w, x):
        return jnp.tanh(
            lax.with_sharding_constraint(lax.with_sharding_constraint(x, P("data")) @ w, P("data", "model"))
        ).mean()

    report = assert_equal_to_one_device(*training(loss, W, SGD), BATCHES, "data:2,model:2", expected=expected)
    assert any("model" in c.axes for c in report.collectives)


def test_a_weight_constrained_to_the_batchs_axis_is_still_gathered_and_reduced_once(expected):
    loss = lambda w, x: plain(lax.with_sharding_constraint(w, P("data")), x)  # noqa: E731
    step, state = training(None, W, SGD, partial(ml.accumulate, loss, microbatches=4))
    report = assert_equal_to_one_device(step, state, BATCHES, "data:4", expected=expected)
    assert bytes_sent(report, "reduce-scatter") == W.nbytes
    assert not bytes_sent(report, "all-to-all")


def test_nnx_with_partitioning_uses_the_loops_mesh():
    # Flax may lag behind the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def model(annotate=lambda init, _: init):
        init = annotate(nnx.initializers.lecun_normal(), (None, "model"))
        return nnx.Linear(16, 64, kernel_init=init, rngs=nnx.Rngs(0))

    def step(layer, x):
        grads = nnx.grad(lambda layer: jnp.tanh(layer(x)).mean())(layer)
        nnx.update(layer, jax.tree.map(jnp.subtract, nnx.state(layer), grads))
        return layer, None

    loop = ml.Loop(step, partial(model, nnx.with_partitioning), mesh=ml.Mesh("data:2,model:2"))
    loop.run(BATCHES)
    assert_trees_close(*map(jax.tree.leaves, (loop.state, on_one_device(step, model(), BATCHES)[0])))


def test_the_caller_may_have_set_the_loops_mesh(expected):
    with jax.set_mesh(ml.Mesh("data:2").jax_mesh):
        assert_equal_to_one_device(*training(plain, W, SGD), BATCHES, "data:2", expected=expected)


@pytest.mark.parametrize("whole", [ml.Layout.replicated, lambda mesh: ml.Layout.replicated()])
def test_a_replicated_layout_keeps_a_leaf_whole(whole):
    def step(state, x):
        return state | {
            "top": state["top"] - jax.grad(lambda top: plain(top, x @ state["base"]["w"]))(state["top"])
        }, None

    state, layouts = {"base": {"w": W}, "top": draw(1, 64, 64)}, {"base/*": whole(ml.Mesh("data:4"))}
    report = assert_equal_to_one_device(step, state, BATCHES, "data:4", layouts=layouts)
    assert [(leaf.device_bytes / leaf.bytes, leaf.reason) for leaf in report.leaves] == [
        (1, "its layout is replicated"),
        (0.25, None),
    ]
    assert bytes_sent(report, "all-gather") == state["top"].nbytes
    plan = ml.plan(step, state, BATCHES[0], mesh="data:4", update="sharded", layouts=layouts)
    assert ml.Loop(step, state, plan=plan).explain().leaves == report.leaves


@pytest.mark.parametrize("how", ["layout", "array", "variable"])
def test_state_in_the_hosts_memory_stays_there(how, tmp_path):
    def step(state, x):
        slots = 0.9 * state["slots"] + jax.grad(plain)(state["w"], x)
        return {"w": state["w"] - slots, "slots": slots}, None

    mesh, state = ml.Mesh("data:3"), {"w": W, "slots": draw(1, 16, 64)}
    host = NamedSharding(mesh.jax_mesh, P(), memory_kind="pinned_host")
    slots = state["slots"] if how == "layout" else jax.device_put(state["slots"], host)
    given = state | {"slots": ml.Variable(slots) if how == "variable" else slots}
    loop = ml.Loop(step, given, mesh=mesh, layouts={"slots": host} if how == "layout" else None)
    loop.step(BATCHES[0])
    ml.save(tmp_path / "saved", loop)
    loop.restore(tmp_path / "saved")
    loop.run(BATCHES[1:])
    assert_trees_close(
        jax.tree.map(np.asarray, [*map(np.asarray, loop.state.values())]),
        list(on_one_device(step, state, BATCHES)[0].values()),
    )
    assert [cell.source.sharding.memory_kind for cell in loop._held.storage] == ["pinned_host", "device"]
    assert "on the host" in str(loop.explain())


def test_references_kernels_and_64_bit_parts_run_as_on_one_device():
    def double(x, out):
        out[...] = 2 * x[...]

    def step(state, x):
        total[...] += x.sum(0)
        with jax.enable_x64():
            largest = jnp.roll(x.astype(np.float64), 1, 0)[2:].max(0).astype(np.float32)
        kernel = ml.local(
            lambda x: pallas.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x),
            "b d -> b d",
            split="b",
        )
        return state, (largest, kernel(x))

    mesh, x = ml.Mesh("data:3"), BATCHES[0]
    total = jax.new_ref(ml.Layout.replicated(mesh).place(np.zeros(16)))
    loop = ml.Loop(step, (), mesh=mesh)
    results = loop.step(x)
    assert_trees_close((*results, total[...]), (x[1:-1].max(0), 2 * x, x.sum(0)))


def test_a_shard_map_on_a_mesh_with_only_some_of_the_axes():
    centred = jax.shard_map(
        lambda x: x * x - lax.pmean(x.mean(0), "data"),
        mesh=ml.Mesh("data:2").jax_mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
    )
    x = draw(0, 4, 6)
    loop = ml.Loop(
        lambda s, x: (s, centred(x)), {}, mesh=ml.Mesh("data:2,model:2"), batch_layouts={"*": ("data", "model")}
    )
    np.testing.assert_allclose(loop.step(x), x * x - x.mean(0), atol=1e-6)
