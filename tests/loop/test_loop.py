"""The loop's own behaviour: state, batches, chunks, errors and interruptions."""

import copy
import dataclasses
import functools
import gc
import itertools
import json
import signal
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jobs import draw, mlp_loss, mlp_params, regression, training
from oracle import assert_equal_to_one_device, assert_trees_close, on_one_device

import meshloom as ml
from meshloom._compiler.strategy import Strategy


def adding(state, batch):
    return state + batch.sum(), batch.mean()


def counter(mesh="data:4"):
    return ml.Loop(adding, np.zeros(9, np.float32), mesh=ml.Mesh(mesh))


def ones(count, rows=4):
    return [np.ones(rows, np.float32)] * count


def test_step_run_and_reads_interleave(compilations):
    step, state = training(mlp_loss, mlp_params(), optax.adam(1e-2))
    batches = regression(rows=10, steps=30)
    expected = on_one_device(step, state, batches)
    compilations.clear()
    loop, losses, stream = ml.Loop(step, state, mesh=ml.Mesh("data:4")), [], iter(batches)
    for steps in (1, 7, 3, 15):
        losses += [loop.step(next(stream)), *loop.run(stream, steps=steps)]
        copy.deepcopy(loop.state)["params"][0]["w"][:] = 0
    assert len(compilations) == 2
    assert loop.steps == 30
    assert_trees_close((loop.state, np.array(losses)), expected)


def test_chunking_does_not_change_a_bit():
    step, state = training(mlp_loss, mlp_params(), optax.adam(1e-2))
    batches, loops = regression(steps=12), [ml.Loop(step, state, mesh=ml.Mesh("data:3")) for _ in range(2)]
    loops[0].run(batches)
    for batch in batches:
        loops[1].run([batch])
    assert_trees_close(loops[0].state, loops[1].state, rtol=0, atol=0)


def test_the_callers_arrays_stay_valid():
    mesh = ml.Mesh("data:4")
    sharded = jax.sharding.NamedSharding(mesh.jax_mesh, jax.P("data"))
    state = [jnp.zeros(8), jax.device_put(np.zeros(8, np.float32), sharded), np.zeros(8, np.float32)]
    batch = jax.device_put(np.ones(8, np.float32), sharded)
    loop = ml.Loop(lambda s, b: ([x + b for x in s], None), state, mesh=mesh)
    loop.step(batch)
    loop.run([batch, batch])
    np.testing.assert_array_equal(state, np.zeros((3, 8)))
    np.testing.assert_array_equal(loop.state, np.full((3, 8), 3))
    assert loop.explain().compiled.memory_analysis().alias_size_in_bytes == 3 * 8


def test_a_state_function_is_created_in_shards():
    def make():
        params = jax.random.normal(jax.random.key(0), (1001, 67))
        return {
            "params": params,
            "slots": optax.adam(0.1).init(params),
            "name": "run",
            "table": np.ones((64, 3)),
        }

    before = set(map(id, jax.live_arrays()))
    loop = ml.Loop(lambda state, _: (state, None), make, mesh=ml.Mesh("data:8"))
    loop.step()
    held = [shard for a in jax.live_arrays() if id(a) not in before for shard in a.addressable_shards]
    assert max(shard.data.nbytes for shard in held) == 126 * 67 * 4
    np.testing.assert_allclose(loop.state["params"], make()["params"], atol=1e-6)
    assert loop.state["name"] == "run"


def test_python_numbers_stay_constant_unless_the_step_changes_them():
    def step(state, batch):
        assert state["layers"] == 2 and state["training"] is True
        return {**state, "count": state["count"] + 1, "total": state["total"] + batch.sum() / 8}, state["count"]

    state = {"layers": 2, "training": True, "count": 0, "total": 0, "activation": jax.nn.relu}
    loop = ml.Loop(step, state, mesh=ml.Mesh("data:2"))
    assert list(loop.run(ones(3))) == [0, 1, 2]
    assert loop.state == {**state, "count": 3, "total": 1.5}


def test_a_python_number_may_be_used_as_an_array():
    loop = ml.Loop(lambda n, _: (n, n.astype(jnp.float32) / 2), 3, mesh=ml.Mesh("data:2"))
    assert loop.step() == 1.5


@pytest.mark.parametrize("rate", [lambda: 0.5, lambda: jnp.sqrt(0.25)], ids=["number", "array"])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_weak_scalar_does_not_widen_the_state(rate, lazy):
    def step(state, scale):
        return {"w": state["w"] - scale * state["rate"] * state["w"], "rate": state["rate"] / 2}, None

    def state():
        return {"w": jnp.ones(8, jnp.bfloat16), "rate": rate()}

    loop = ml.Loop(step, state if lazy else state(), mesh=ml.Mesh("data:2"))
    loop.run([2 * rate()] * 2)
    assert (loop.state["w"][0], loop.state["rate"]) == (0.375, 0.125)


def test_evaluation_returns_keys_as_keys():
    keys = jax.random.split(jax.random.key(0), 4)
    result = counter().evaluate(lambda state, batch, mask: batch["key"], [{"x": np.ones(4), "key": keys}])
    assert result.dtype == keys.dtype and (result == keys).all()


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ((0.5,), {}, "weighted=True.*has_aux=True"),
        ((1, 2), {"has_aux": True}, "with both"),
        ((np.ones(2),), {"weighted": True}, "count of valid tokens"),
        (({"name": "run"},), {"has_aux": True}, "'name' is not an array"),
    ],
)
def test_accumulate_takes_no_other_results(extra, options, message):
    with pytest.raises(ValueError, match=message):
        ml.accumulate(lambda w, x: (w * x.sum(), *extra), jnp.ones(()), np.ones(4), microbatches=2, **options)


@pytest.mark.parametrize(("weighted", "microbatches"), [(False, 1), (False, 2), (True, np.int64(2))])
def test_accumulate_gives_aux_in_its_own_type(weighted, microbatches):
    def loss(w, x):
        valid = x > 0 if weighted else jnp.ones_like(x, bool)
        aux = {"mean": x.mean(where=valid).astype(jnp.bfloat16), "rows": len(x)}
        return (w * x).mean(where=valid), *[valid.sum()] * weighted, aux

    def step(w, x):
        return w, ml.accumulate(loss, w, x, microbatches=microbatches, weighted=weighted, has_aux=True)

    (value, aux), gradient = ml.Loop(step, np.float32(2), mesh=ml.Mesh("data:2")).step(np.float32([0, 1, 8, 3]))
    mean = 4 if weighted else 3
    assert (value, gradient, aux) == (2 * mean, mean, {"mean": mean, "rows": 4})
    assert aux["mean"].dtype == jnp.bfloat16


@dataclasses.dataclass(slots=True)
class Unregistered:
    part: object


@pytest.mark.parametrize("lazy", [False, True])
def test_arrays_in_an_object_that_is_no_pytree_are_refused(lazy):
    def state():
        return {"model": Unregistered([SimpleNamespace(w=jnp.ones(2))])}

    message = r"'model'.*Unregistered\.part\[0\]\.w.*register_dataclass"
    with pytest.raises(ValueError, match=message):
        ml.Loop(adding, state if lazy else state())
    with pytest.raises(ValueError, match=message):
        ml.plan(adding, state if lazy else state(), np.ones(8))


@pytest.mark.parametrize(
    "change",
    [
        lambda state, x: setattr(state, "part", state.part + 1) or state,
        lambda state, x: setattr(state, "part", x.sum()) or state,
        lambda state, x: Unregistered(x.sum()),
    ],
)
def test_a_change_to_an_object_that_is_no_pytree_is_refused(change):
    with pytest.raises(ValueError, match=r"The step changes.*register_dataclass"):
        ml.Loop(lambda state, x: (change(state, x), None), Unregistered(0)).step(np.ones(8))


@pytest.mark.many_programs
def test_settings_may_be_in_any_object():
    mesh = ml.Mesh("data:2")
    settings = Unregistered([np.float32(3), mesh, mesh.jax_mesh, ml.Layout(mesh, ("data",))])
    assert ml.Loop(lambda state, _: (state, state.part[0]), settings, mesh=mesh).step() == 3


def test_arrays_may_be_big_endian():
    values, mesh = np.arange(4, dtype=">f4"), ml.Mesh("data:2")
    assert ml.Loop(adding, values, mesh=mesh).step(values) == 1.5
    assert ml.Variable(values, mesh=mesh).value.tolist() == [0, 1, 2, 3]
    assert np.asarray(ml.replicate(jnp.sum, mesh)(values)).tolist() == [1, 5]


def test_one_batch_is_not_run_as_two():
    with pytest.raises(ValueError, match=r"\[\(x, y\)\]"):
        counter().run((np.ones((4, 2)), np.ones(4)))


def test_a_changed_container_is_named():
    loop = ml.Loop(lambda s, _: ({"a": {"b": tuple(s["a"]["b"])}}, None), {"a": {"b": [np.ones(2)]}})
    with pytest.raises(ValueError, match=r"returns <class 'tuple'> for <class 'list'> at 'a/b'"):
        loop.step()


def test_a_variable_returned_elsewhere_keeps_its_old_value():
    mesh = ml.Mesh("data:2")
    state = {"now": ml.Variable(1.0, mesh=mesh), "before": ml.Variable(0.0, mesh=mesh)}
    loop = ml.Loop(lambda s, _: ({"now": s["now"] + 1, "before": s["now"]}, s["now"]), state, mesh=mesh)
    assert list(loop.run(None, steps=2)) == [1, 2]
    assert (state["now"].value, state["before"].value) == (3, 2)


def test_a_state_function_reads_variables_as_they_were():
    mesh = ml.Mesh("data:2")
    variable = ml.Variable(np.ones(4, np.float32), mesh=mesh)
    loop = ml.Loop(adding, lambda: variable.value * 2, mesh=mesh)
    variable.assign(np.zeros(4, np.float32))
    assert list(loop.state) == [2] * 4


def test_a_python_number_is_restored_only_without_loss(tmp_path):
    first, second = (ml.Loop(adding, 0, mesh=ml.Mesh("data:2")) for _ in range(2))
    first.step(np.full(2, 0.25, np.float32))
    ml.save(tmp_path / "saved", first)
    with pytest.raises(ml.CheckpointError):
        second.restore(tmp_path / "saved")
    third = ml.Loop(adding, 0.0, mesh=ml.Mesh("data:2"))
    third.restore(tmp_path / "saved")
    assert (second.state, third.state) == (0, 0.5)


def test_scalars_keys_and_batch_layouts():
    def step(w, batch):
        noise = jax.random.normal(batch["key"], batch["x"].shape)
        value = ((batch["x"] + noise) @ w * batch["scale"]).sum() + batch["shared"].sum() + batch["late"].sum()
        return w + value / 100, batch["key"]

    batches = [
        {
            "x": draw(i, 7, 3),
            "key": jax.random.key(i),
            "scale": 0.5,
            "shared": draw(i, 2),
            "late": draw(i, 3, 7),
        }
        for i in range(3)
    ]
    loop = ml.Loop(step, draw(0, 3), mesh=ml.Mesh("data:4"), batch_layouts={"shared": None, "late": (None, "data")})
    keys = loop.run(batches)
    assert_trees_close(loop.state, on_one_device(lambda w, b: (step(w, b)[0], 0), draw(0, 3), batches)[0])
    assert all(keys[i] == jax.random.key(i) for i in range(3))


def test_another_batch_axis():
    step, state = training(mlp_loss, mlp_params(), optax.sgd(0.1))
    report = assert_equal_to_one_device(step, state, regression(), "rows:4", batch_axis="rows")
    assert report.device_bytes < 0.3 * report.state_bytes
    with pytest.raises(ValueError, match=r"no axis 'data'.*batch_axis="):
        ml.Loop(step, state, mesh=ml.Mesh("rows:4"))


def test_run_takes_only_what_it_runs_and_stops_with_the_data():
    loop, stream = counter(), iter(ones(10))
    assert len(loop.run(stream, steps=3)) == 3
    assert len(loop.run(stream, steps=100)) == 7
    assert loop.run(stream).shape == (0,)
    assert loop.state[0] == 40


def test_run_holds_a_bounded_number_of_batches():
    loop, ahead = counter(), []

    def stream():
        for taken in itertools.count():
            ahead.append(taken - loop.steps)
            yield np.ones(4, np.float32)

    assert len(loop.run(stream(), steps=500)) == 500
    assert max(ahead) <= 64


def test_a_loader_may_reuse_its_memory():
    def stream(buffer=np.zeros(4, np.float32)):  # noqa: B008
        for i in range(40):
            buffer[:] = i
            yield buffer

    assert list(counter().run(stream())) == list(range(40))


def test_batches_of_several_shapes():
    loop = ml.Loop(lambda s, b: (s + b.sum(), {"rows": b, "n": len(b)}), np.float32(0), mesh=ml.Mesh("data:4"))
    metrics = loop.run([*ones(2, 8), *ones(1, 1), *ones(1, 8)])
    assert list(metrics["n"]) == [len(rows) for rows in metrics["rows"]] == [8, 8, 1, 8]
    assert loop.state == 25


@pytest.mark.parametrize("step", [lambda state, batch: (state * 2, state), lambda state: (state * 2, state)])
def test_a_step_with_no_input(step):
    loop = ml.Loop(step, np.float32(1), mesh=ml.Mesh("data:2"))
    assert list(loop.run(None, steps=4)) == [1, 2, 4, 8]
    with pytest.raises(ValueError, match="steps="):
        loop.run(None)


@pytest.mark.parametrize("error", [OSError("disk"), KeyboardInterrupt()])
def test_the_batches_before_an_error_are_run(error):
    def stream():
        yield from ones(21)
        raise error

    loop = counter()
    with pytest.raises(type(error)):
        loop.run(stream())
    assert (loop.steps, loop.state[0]) == (21, 84)


@pytest.fixture
def ctrl_c():
    """A shell starts a background job with Ctrl-C ignored, and Python then installs no handler for it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.many_programs
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("method", ["step", "run", "update"])
def test_ctrl_c_at_any_moment_leaves_a_whole_step(ctrl_c, method):
    def add(state):
        return [x + 1 for x in state]

    loop = ml.Loop(lambda s, b: (add(s), s[0][0]), [np.zeros(8, np.int32)] * 3, mesh=ml.Mesh("data:2"))
    act = {"step": loop.step, "run": lambda: loop.run(None, steps=1), "update": lambda: loop.update(add)}[method]
    act()

    def press(frame, event, argument):
        """At a call or a return from C, which is where Python runs a signal's handler."""
        nonlocal left
        left -= event in ("call", "c_return")
        if left < 0:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    gc.disable()  # Outside the loop's own work, Python may drop a Ctrl-C in the collector's callback.
    try:
        for moment in itertools.count():
            left, before = moment, loop.steps
            try:
                sys.setprofile(press)
                act()
                sys.setprofile(None)
            except KeyboardInterrupt:
                assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
                assert np.unique(loop.state).tolist() == [loop.steps if method != "update" else loop.state[0][0]]
                assert method != "run" or loop.steps == before or loop.metrics.tolist() == [before]
            else:
                assert left >= 0, f"the Ctrl-C at moment {moment} was lost"
                break
    finally:
        gc.enable()
    assert moment > 100


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_ctrl_c_that_python_drops_in_a_finalizer_still_ends_the_run(ctrl_c):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def step(state, _):
        Garbage()
        return state + 1, None

    loop = ml.Loop(step, np.float32(0), mesh=ml.Mesh("data:2"))
    with pytest.raises(KeyboardInterrupt):
        loop.run(None, steps=5)
    assert loop.state == loop.steps == 0


@pytest.mark.parametrize("other", [((4,), ("data",)), ((2,), ("x",))])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_under_another_current_mesh(other, kind, tmp_path):
    def make():
        return {"w": jnp.arange(9.0), "key": jax.random.key(0)}

    def step(state, x):
        return {**state, "w": state["w"] + x.sum()}, state["key"]

    mesh, seen = ml.Mesh("data:2"), []
    other = jax.make_mesh(*other, axis_types=(kind,))
    with jax.set_mesh(other):
        loop = ml.Loop(step, make, mesh=mesh)
        ml.save(tmp_path / "first", loop)
        assert loop.check(np.ones(3)).ok and loop.explain().peak_bytes
        loop.step(jnp.ones(3))
        loop.run(ml.Infeed(ones(2, 3), mesh=mesh), callback=lambda _: seen.append(jax.sharding.get_mesh()))
        loop.update(lambda state: {**state, "w": 2 * state["w"]})
        loop.state = loop.state
        assert np.asarray(loop.apply(lambda state: state["w"][0])) == 18
        assert loop.evaluate(lambda state, x, mask: x * state["w"][1], ones(1, 3)).tolist() == [20] * 3
        loop.restore(tmp_path / "first")
        assert loop.state["w"].tolist() == list(range(9))
    assert set(seen) == {other}


def test_an_error_inside_the_step_loses_nothing():
    def check(x):
        if x > 2:
            raise RuntimeError("too large")
        return x

    def step(state, _):
        return jax.pure_callback(check, jax.ShapeDtypeStruct((), np.float32), state + 1), None

    loop = ml.Loop(step, np.float32(0), mesh=ml.Mesh("data:1"))
    with pytest.raises(Exception, match="too large"):
        loop.run(None, steps=5)
    assert loop.state == loop.steps


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: ({**s, "extra": s["w"]}, 0), "structure.*adds 'extra'"),
        (lambda s: ({"name": s["name"]}, 0), "structure.*drops 'w'"),
        (lambda s: ({**s, "w": s["w"][:2]}, 0), r"shape of 'w' from \(4,\) to \(2,\)"),
        (lambda s: ({**s, "w": s["w"].astype(jnp.bfloat16)}, 0), "dtype of 'w' from float32 to bfloat16"),
        (lambda s: ({**s, "name": "b"}, 0), "changes 'name'"),
        (lambda s: s, "must return a pair"),
        (lambda s: (s, "done"), "Metrics"),
    ],
)
def test_a_bad_step(change, message):
    loop = ml.Loop(lambda s, b: change(s), {"w": np.ones(4, np.float32), "name": "a"}, mesh=ml.Mesh("data:2"))
    with pytest.raises(ValueError, match=message):
        loop.step(np.ones(2))
    assert loop.state["w"].sum() == 4


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": np.ones(0)}, "no rows"),
        ({"x": np.array(["a"])}, "'x' is not an array of numbers"),
        ({"x": np.array([2**40])}, "'x' has values that do not fit int32"),
    ],
)
def test_a_bad_batch(batch, message):
    for call in (counter().step, lambda batch: counter().run([batch])):
        with pytest.raises(ValueError, match=message):
            call(batch)


def test_explain():
    constant = np.ones((600, 600), np.float32)

    def step(state, x):
        return {
            **state,
            "w": state["w"] - x.T @ (x @ jnp.asarray(constant)[:, state["n"] + jnp.arange(100)]),
        }, None

    state = {"w": draw(0, 600, 100), "b": draw(1, 10), "n": np.int32(0), "key": jax.random.key(0)}
    loop = ml.Loop(step, state, mesh=ml.Mesh("data:8"))
    assert loop.explain().peak_bytes is None
    report = loop.explain(jax.ShapeDtypeStruct((8, 600), np.float32))
    leaves = {leaf["path"]: leaf for leaf in json.loads(json.dumps(report.to_dict()))["leaves"]}
    assert (leaves["w"]["layout"], leaves["w"]["device_bytes"], leaves["w"]["reason"]) == (
        [["data"], []],
        30000,
        None,
    )
    assert [leaves[path]["reason"] for path in ("n", "key")] == ["a scalar", "a PRNG key"]
    assert [(c.kind, c.bytes, c.devices) for c in report.collectives] == [("reduce-scatter", 240000, 8)]
    assert all(text in str(report) for text in ("too small", "reduce-scatter", "Peak memory", "closes over"))


def test_profile_writes_a_trace(tmp_path):
    loop = counter()
    with loop.profile(tmp_path):
        loop.run(ones(2))
    assert any(path.stat().st_size for path in tmp_path.rglob("*.xplane.pb"))


def test_a_jitted_step_follows_each_plans_microbatches():
    @jax.jit
    def step(w, batch):
        return w, ml.accumulate(loss, w, batch, microbatches=1)[0]

    def loss(w, rows):
        seen.append(len(rows))
        return w + rows.mean()

    for count in (2, 4):
        seen, plan = [], Strategy(ml.Mesh("data:2"), microbatches=count)
        assert ml.Loop(step, np.float32(0), plan=plan).step(np.ones(8)) == 1
        assert seen[-1] == 8 / count


@pytest.mark.many_programs
def test_many_steps_whose_metrics_are_not_read_do_not_deadlock():
    def step(weight, x):
        loss, gradient = jax.value_and_grad(lambda w: jnp.square(jnp.tanh(x @ w)).mean())(weight)
        return weight - 0.01 * gradient, loss

    loop = ml.Loop(step, np.eye(256, dtype=np.float32), mesh=ml.Mesh("data:8"))
    losses = [loop.step(np.ones((256, 256), np.float32)) for _ in range(60)]
    assert all(loss.is_ready() for loss in losses)


@pytest.mark.many_programs
@pytest.mark.parametrize(("leaves", "size", "split"), [(128, 1024, False), (127, 1024, True), (128, 1028, True)])
def test_a_state_of_many_tiny_leaves_stays_whole(leaves, size, split):
    loop = ml.Loop(adding, [np.zeros(size, np.float32)] * leaves, mesh=ml.Mesh("data:4"))
    report = loop.explain()
    assert report.device_bytes == leaves * size * (1 if split else 4)
    assert {leaf.reason for leaf in report.leaves} == {None if split else "too small to be worth splitting"}


def test_a_table_that_a_setting_caches_is_no_hidden_state():
    class Settings:
        @functools.cached_property
        def table(self):
            return np.arange(3.0)

    def step(state, _):
        return (state[0] + state[1].table, state[1]), None

    settings = Settings()
    for _ in range(2):
        loop = ml.Loop(step, (np.ones(3, np.float32), settings), mesh=ml.Mesh("data:2"))
        loop.step()
        np.testing.assert_array_equal(loop.state[0], [1, 2, 3])


def test_accumulate_under_strict_promotion():
    def loss(weight, x):
        return (x * weight).mean(), len(x)

    with jax.numpy_dtype_promotion("strict"):
        rows = jnp.arange(4, dtype=jnp.bfloat16)
        _, gradient = ml.accumulate(loss, jnp.bfloat16(2), rows, microbatches=2, weighted=True)
    assert (gradient.dtype, gradient) == (jnp.bfloat16, 1.5)


def test_a_state_that_is_one_array_is_called_the_state():
    with pytest.raises(ValueError, match=r"^The state is only a shape"):
        ml.Loop(lambda state, batch: (state, None), jax.ShapeDtypeStruct((2,), np.float32))
