import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import meshloom as ml
from meshloom._state.variable import backing_of

COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
X = np.arange(4, dtype=np.float32)


@pytest.fixture
def mesh():
    return ml.Mesh("data:2")


def compiled_text(replicated):
    (traced,) = replicated._programs.values()
    (program,) = traced.programs.values()
    return program.executable().compiled.as_text()


def test_slices_collectives_and_results():
    traces = []

    def fn(x, *, scale, label):
        traces.append(label)
        assert x.shape == (2,)
        shifted = lax.ppermute(x, "data", [(0, 1), (1, 2), (2, 0)])
        return {
            "id": lax.axis_index("data"),
            "sum": lax.psum(x, "data") * scale,
            "shifted": shifted,
            "one": 1,
        }

    replicated = ml.replicate(fn, ml.Mesh("data:3"))
    replicated(jnp.zeros(6, jnp.float32), scale=1, label="a")
    results = replicated(np.arange(6.0), scale=2, label="a")
    assert traces == ["a"]
    assert_array_equal(results["id"], [0, 1, 2])
    assert_array_equal(results["sum"], [[12, 18]] * 3)
    assert_array_equal(results["shifted"], [[4, 5], [0, 1], [2, 3]])
    assert_array_equal(results["one"], [1, 1, 1])


def test_an_on_read_variable_stays_local_beside_a_model_axis():
    mesh = ml.Mesh("data:4,model:2")
    total = ml.Variable(np.zeros(3), mesh=mesh, layout=("model",), synchronization="on_read", aggregation="sum")
    scale = ml.Variable(2.0, mesh=mesh)

    def add(x):
        total.assign_add(x[0] * scale)

    replicated = ml.replicate(add, mesh)
    assert replicated(X) is None
    replicated(X)
    assert not re.search(COLLECTIVES, compiled_text(replicated))
    assert_array_equal(total.components, 4 * X[:, None] * np.ones(3))
    assert_array_equal(total.value, [24] * 3)


def test_gradients_are_local_and_a_write_aggregates_them():
    mesh = ml.Mesh("data:2,model:2")
    start = np.arange(6, dtype=np.float32).reshape(2, 3)
    weight = ml.Variable(start, mesh=mesh, layout=(None, "model"), aggregation="mean")
    x = np.arange(8, dtype=np.float32).reshape(4, 2) / 8

    def loss(weight, x):
        return jnp.mean((x @ weight) ** 2)

    def step(x):
        grads = jax.grad(loss)(weight, x)
        weight.assign_sub(grads)
        return grads.value, grads, weight

    local, aggregated, same = ml.replicate(step, mesh)(x)
    wanted = [rows.T @ (rows @ start) / 3 for rows in (x[:2], x[2:])]
    assert_allclose(local, wanted, rtol=1e-6)
    assert_allclose(aggregated.value, np.mean(wanted, 0), rtol=1e-6)
    assert_allclose(weight.value, start - np.mean(wanted, 0), rtol=1e-6)
    assert same is weight


def test_equal_values_and_keys(mesh):
    plain = ml.Variable(0.0, mesh=mesh)
    summed = ml.Variable(0, mesh=mesh, aggregation="sum")
    key = ml.Variable(jax.random.key(0), mesh=mesh)

    def fn(x):
        plain.assign(lax.pmean(x.sum(), "data"))
        summed.assign_add(1)
        key.assign(jax.random.fold_in(key.value, 1))

    with jax.checking_leaks(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        ml.replicate(fn, mesh)(X)
    assert (plain.value, summed.value) == (3, 2)
    assert key.value == jax.random.fold_in(jax.random.key(0), 1)


def test_a_per_replica_scatter_does_not_gather_the_table():
    mesh = ml.Mesh("data:4")
    table = ml.Variable(np.zeros((101, 7)), mesh=mesh, layout=("data", None), aggregation="sum")
    replicated = ml.replicate(lambda ids: table.scatter_add(ids, 1), mesh)
    ids = np.array([100, 0, 100, 57])
    replicated(ids)
    assert_array_equal(table.value[:, 0], np.bincount(ids))
    assert not re.search(r"\[10[14],7\]", compiled_text(replicated))


def test_copies_pass_through_unsplit(mesh):
    seen = ml.Variable(0.0, mesh=mesh, synchronization="on_read", aggregation="sum")
    state = {"seen": seen, "weight": ml.Variable(X, mesh=mesh), "count": 0}

    def step(state, x):
        changes = {"seen": x.sum(), "weight": lax.pmean(x[0], "data"), "count": 1}
        return {name: jax.tree.map(lambda leaf: leaf + changes[name], state[name]) for name in state}, x  # noqa: B023

    replicated = ml.replicate(step, mesh)
    state, _ = replicated(replicated(state, X)[0], X)
    assert_array_equal(state["seen"].components, [2, 10])
    assert_array_equal(state["weight"].value, X + 2)
    assert (state["seen"].value, state["count"].shape, state["count"]) == (12, (), 2)


def test_an_inner_jit_or_scan_never_sees_a_stale_value(mesh):
    mirrored = ml.Variable(1.0, mesh=mesh)
    local = ml.Variable(10.0, mesh=mesh, synchronization="on_read", aggregation="sum")
    inner = jax.jit(lambda: mirrored + local)

    def body(carry, _):
        return carry + mirrored, None

    def fn(x):
        seen = [inner(), lax.scan(body, 0.0, length=2)[0]]
        mirrored.assign_add(1)
        local.assign_add(x[0])
        return jnp.stack([*seen, inner(), lax.scan(body, 0.0, length=2)[0]])

    assert_array_equal(ml.replicate(fn, mesh)(X), [[11, 2, 12, 4], [11, 2, 14, 4]])
    assert_array_equal(ml.replicate(inner, mesh)(), [12, 14])
    with pytest.raises(ValueError, match=r"plain jax\.jit"):
        inner()


def test_variables_that_appear_in_a_later_trace(mesh):
    early, late = ml.Variable(1.0, mesh=mesh), ml.Variable(2.0, mesh=mesh)
    built = []

    def fn():
        if built:
            late.assign_add(early)
        else:
            built.append(ml.Variable(5.0, mesh=mesh))
        built[0].assign_add(ml.Variable(3.0, mesh=mesh))

    replicated = ml.replicate(fn, mesh)
    replicated()
    replicated()
    assert (late.value, built[0].value) == (4, 11)


def test_a_variable_from_another_mesh_moves_and_stays_split(mesh):
    variable = ml.Variable(np.arange(8.0), mesh=ml.Mesh("model:4"), layout=("model",))
    ml.replicate(lambda: variable.assign_add(1), mesh)()
    assert_array_equal(variable.value, np.arange(1, 9))
    assert (backing_of(variable).cell.format.tile_shape, backing_of(variable).cell.conversions) == ((4,), 1)


def test_a_failing_callback_loses_nothing(mesh):
    variable = ml.Variable(1.0, mesh=mesh)

    def fail(value):
        raise OSError("no such sensor")

    def fn():
        variable.assign(jax.pure_callback(fail, jax.ShapeDtypeStruct((), jnp.float32), variable.value))

    with pytest.raises(Exception, match="no such sensor"):
        ml.replicate(fn, mesh)()
    assert variable.value == 1


def test_a_function_with_no_variables_runs_under_grad(mesh):
    replicated = ml.replicate(lambda x: lax.psum(x @ x, "data"), mesh)
    assert_array_equal(jax.jit(jax.grad(lambda x: replicated(x)[0]))(X), 2 * X)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda v, x: v.assign(x[0]), "different value on each replica"),
        (lambda v, x: jax.tree.map(lambda leaf: leaf + x[0], v), "different value on each replica"),
        (lambda v, x: lax.cond(True, lambda: v.assign(2), lambda: None), "write would be lost"),
        (lambda v, x: lax.scan(lambda *_: (v.assign(2), None), None, length=2), "write would be lost"),
        (lambda v, x: jax.jit(lambda: v.assign(2))(), "write would be lost"),
        (lambda v, x: jax.grad(lambda x: v.assign(2) or x.sum())(x), "write would be lost"),
        (lambda v, x: ml.Variable(0.0, layout=v.layout).assign_add(1), "on every call"),
        (lambda v, x: v.relayout(()), "inside compiled code"),
        (lambda v, x: v.components, "only its own component"),
        (lambda v, x: ml.replicate(abs, v.layout.mesh)(x), "cannot be nested"),
    ],
)
def test_mistakes_inside_are_refused(fn, words, mesh):
    variable = ml.Variable(1.0, mesh=mesh)

    def after_a_write(x):
        variable.assign(5)
        return fn(variable, x)

    with pytest.raises(ValueError, match=words):
        ml.replicate(after_a_write, mesh)(X)
    assert variable.value == 1


def test_mistakes_outside_are_refused(mesh):
    variable = ml.Variable(1.0, mesh=ml.Mesh("data:4"), synchronization="on_read", aggregation="sum")
    replicated = ml.replicate(lambda batch: variable.assign(0), mesh)
    with pytest.raises(ValueError, match=r"'args/0/x', of shape \(3,\)"):
        replicated({"x": X[:3]})
    with pytest.raises(ValueError, match="made for 4 replicas is used by 2"):
        replicated(X)
    with pytest.raises(ValueError, match=r"plain jax\.jit"):
        jax.jit(replicated)(X)
    with pytest.raises(ValueError, match="lacks"):
        ml.replicate(abs, ml.Mesh("model:2"))
