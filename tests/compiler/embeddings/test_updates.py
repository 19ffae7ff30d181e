"""Updates of the touched rows alone, against plain `jax.jit`, which updates them all."""

import random
import sys
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import recommenders
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax
from jobs import draw
from oracle import assert_equal_to_one_device, on_one_device
from processes import launch, records
from recommenders import (
    OPTIMIZERS,
    ROWS,
    WIDTH,
    assert_sparse_and_equal,
    clicks,
    job,
    loss,
    skewed,
    updated_by_rows,
    weights,
)

import meshloom as ml
from meshloom._compiler.backends import backend_of
from meshloom._compiler.embeddings.ids import merge

ADAGRAD = optax.adagrad(0.3)
SCHEDULE = optax.linear_schedule(0.3, 0.1, 4)


def by_hand(change, first=0.1, slot=lambda weight: weight):
    """An optimizer with one slot. `change(gradient, slot)` gives the update and the new slot."""

    def update(gradients, slots, params):
        pairs = jax.tree.map(change, gradients, slots)
        return jax.tree.transpose(jax.tree.structure(params), None, pairs)

    return optax.GradientTransformation(partial(jax.tree.map, lambda w: jnp.full_like(slot(w), first)), update)


def adagrad_by_rows(gradient, slot):
    slot += (gradient**2).mean(-1)
    return -0.3 / (jnp.sqrt(slot) + 1e-8)[..., None] * gradient, slot


def adagrad_with_no_epsilon(gradient, slot):
    slot += gradient**2
    return -gradient / jnp.sqrt(slot), slot


@cache
def expected(name):
    return on_one_device(*job(OPTIMIZERS[name]), clicks())


@pytest.mark.parametrize("devices", [1, 3, 8])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_skewed_and_repeated_ids(name, devices):
    assert_sparse_and_equal(*job(OPTIMIZERS[name]), clicks(), f"data:{devices}", expected=expected(name))


@pytest.mark.processes
@pytest.mark.slow
def test_two_processes():
    done = launch("-n", 2, "--", sys.executable, recommenders.__file__)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(records(done.stdout, "agreed")) == sorted([*OPTIMIZERS] * 2)


PROVABLE = {
    "injected": optax.chain(optax.clip(0.01), optax.inject_hyperparams(optax.adagrad)(SCHEDULE)),
    "if finite": optax.apply_if_finite(ADAGRAD, 3),
    "by rows": by_hand(adagrad_by_rows, slot=lambda weight: weight[..., 0]),
    "lazy and chained": optax.chain(optax.clip_by_global_norm(0.05), ml.sparse(optax.adamw(SCHEDULE, eps=1e-3))),
    "partitioned": optax.multi_transform(
        {"lazy": ml.sparse(optax.sgd(0.3, 0.9), "items"), "plain": ADAGRAD, "dense": optax.adam(0.01)},
        {"items": "lazy", "users": "plain", "dense": "dense"},
    ),
}


@pytest.mark.parametrize("name", PROVABLE)
def test_other_optimizers(name):
    assert_sparse_and_equal(*job(PROVABLE[name]), clicks(), "data:2")


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (optax.adam(0.01, eps=1e-4), "ml.sparse"),
        (optax.chain(optax.add_decayed_weights(0.1), ml.sparse(optax.sgd(0.1))), "ml.sparse"),
        (by_hand(adagrad_with_no_epsilon), "ml.sparse"),
        (ml.sparse(optax.lamb(0.001, eps=1e-3)), "reduce_sum at"),
    ],
    ids=["adam", "decay outside", "zero by zero", "trust ratio"],
)
def test_what_cannot_be_proved_stays_dense_and_says_why(optimizer, reason):
    report = assert_equal_to_one_device(*job(optimizer), clicks(2), "data:2")
    notes = [note for note in report.notes if "is dense" in note and reason in note]
    assert len(notes) == 2 and not updated_by_rows(report), report.notes


def look_up_in(change):
    return lambda table, ids: change(table)[ids]


@pytest.mark.parametrize(
    ("look_up", "says"),
    [
        (look_up_in(lambda table: table / 3), "touches only the rows"),
        (look_up_in(lambda table: table.at[0].set(0)), "touches only the rows"),
        (look_up_in(lambda table: jnp.concatenate([table[:1] * 0, table])), "as it is stored"),
        (look_up_in(lambda table: table.reshape(-1, 4)), "reshape at"),
        (look_up_in(lambda table: table / jnp.linalg.norm(table, axis=1, keepdims=True)), "the table as a whole"),
        (lambda table, ids: table[ids] + (table**2).sum(), "the table as a whole"),
        (lambda table, ids: table[ids, :4], "whole rows"),
        (lambda table, ids: table[ids] * table[ids, 0][:, None], "whole rows"),
        (lambda table, ids: lax.map(lambda one: table[one], ids), "whole rows"),
        (lambda table, ids: table[ids] @ table.astype(jnp.bfloat16).T, None),
        (lambda table, ids: (jnp.ones((ROWS, ROWS // 1000)) @ table[:8] + table)[ids], None),
    ],
    ids="divided padding joined reshaped normed penalty columns mixed one-by-one tied activation".split(),  # noqa: SIM905
)
def test_a_table_has_a_note_however_it_is_looked_up(look_up, says):
    step, state = job(ADAGRAD, lambda params, ids: jnp.sin(look_up(params["t"], ids)).mean(), {"t": draw(0, ROWS, 8)})
    notes = ml.Loop(step, state, mesh=ml.Mesh("data:1")).explain(skewed(0, 12)).notes
    assert [says in note and "'params/t'" in note for note in notes] == [True] * bool(says), notes


def test_several_updates_in_a_step_are_noted_and_a_replay_buffer_is_not():
    once, state = job(ADAGRAD)

    def step(state, batch):
        trained, losses = lax.scan(lambda state, _: once(state, batch), state[0], length=2)
        return (trained, state[1].at[batch["item"]].add(state[1][batch["user"]])), losses

    notes = ml.Loop(step, (state, draw(0, 9000, 8)), mesh=ml.Mesh("data:1")).explain(clicks(1)[0]).notes
    assert len(notes) == 2 and all("after an update has begun" in note for note in notes), notes


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_untouched_negative_zero_stays_so_on_one_device(name):
    table, optimizer = jnp.full((2, 2), -0.0), OPTIMIZERS[name]
    update = jax.jit(lambda gradient, slots, w: optax.apply_updates(w, optimizer.update(gradient, slots, w)[0]))
    assert np.signbit(update(jnp.array([[0.0, 0], [1, 1]]), optimizer.init(table), table)).all()


def test_numbers_that_are_not_finite_reach_untouched_rows_as_on_one_device(tmp_path):
    def step(state, batch):
        optimizer = optax.chain(optax.clip_by_global_norm(0.05), optax.adagrad(batch["rate"], eps=batch["epsilon"]))
        return job(optimizer, lambda params, batch: loss(params, batch) * batch["scale"])[0](state, batch)

    state = job(OPTIMIZERS["adagrad"])[1]
    state["slots"] = optax.chain(optax.identity(), ADAGRAD).init(state["params"])
    # Optax's Adagrad is proved for any accumulator.
    odd = jnp.array([np.nan, np.inf, -1, 0])[:, None]
    state["slots"] = jax.tree.map(lambda x: x.at[1:5].set(odd) if x.ndim > 1 else x, state["slots"])
    loop, alone = ml.Loop(step, state, mesh=ml.Mesh("data:3")), jax.jit(step)
    ml.save(tmp_path / "first", loop)
    usual = {"rate": 0.3, "epsilon": 1e-7, "scale": 1}
    # The last needs the pass over all rows too, and shows that it updates no row twice.
    for changes in ({}, {"scale": np.nan}, {"rate": np.inf}, {"epsilon": -0.5}, {"epsilon": 0}):
        batch = clicks(1)[0] | {key: np.float32(number) for key, number in (usual | changes).items()}
        loop.restore(tmp_path / "first")
        loop.step(batch)
        wanted = alone(state, batch)[0]
        jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), loop.state, wanted)
        is_spoiled = bool(changes) and changes != {"epsilon": 0}
        assert np.isnan(wanted["params"]["items"][10]).all() == is_spoiled
    assert updated_by_rows(loop.explain()) == recommenders.TABLES


def test_norms_and_counts_of_a_gradient_with_a_row_set_to_zero():
    def step(params, batch):
        gradients = jax.grad(loss)(params, batch)
        table = gradients["items"] = gradients["items"].at[ROWS // 3].set(0)
        metrics = optax.tree.norm(gradients), abs(table).max(0), (table == 0).sum(), (table + 1).mean(), table.min()
        params = jax.tree.map(jnp.subtract, params, gradients)
        return params, (*metrics, optax.tree.norm(params), loss(params, batch))

    assert_sparse_and_equal(step, weights(), clicks(), "data:3", ["items", "users"])


def test_ids_that_depend_on_the_norm_of_a_gradient():
    def step(params, batch):
        first = jax.grad(loss)(params, batch)
        second = jax.grad(loss)(params, jax.tree.map(lambda ids: ids - (optax.tree.norm(first) > 0), batch))
        return jax.tree.map(lambda w, a, b: w - a - b, params, first, second), None

    report = assert_equal_to_one_device(step, weights(), clicks(2), "data:2")
    assert "depends on a result over all the rows" in report.notes[0]


def test_look_ups_in_a_scan_in_weighted_microbatches():
    def recurrent(params, batch):
        def cell(hidden, ids):
            return jnp.tanh(hidden + params["items"][ids] * params["dense"]), None

        hidden, _ = lax.scan(jax.checkpoint(cell), params["users"][batch["user"]], batch["seen"].T)
        return jnp.mean(hidden**2), (batch["item"] == ROWS // 3).sum()

    def step(state, batch):
        value, gradients = ml.accumulate(recurrent, state["params"], batch, microbatches=2, weighted=True)
        updates, slots = ADAGRAD.update(gradients, state["slots"])
        return {"params": optax.apply_updates(state["params"], updates), "slots": slots}, value

    assert_sparse_and_equal(step, job(ADAGRAD)[1], clicks(), "data:4")


@pytest.mark.parametrize("mapped", [False, True])
def test_a_stack_of_tables_and_a_vector(mapped):
    def stacked(params, ids):
        stack = params["stack"]
        rows = jax.vmap(lambda t, i: t[i], (0, 1), 1)(stack, ids) if mapped else stack[jnp.arange(3), ids]
        return jnp.sin(rows.prod(1).sum(-1) + params["bias"][ids * 20].sum(-1)).mean()

    params = {"stack": draw(0, 3, 3001, WIDTH), "bias": draw(1, 70_001)}
    batches = [skewed(i, (12, 3), 3001) for i in range(2)]
    optimizer = OPTIMIZERS["lazy adam" if mapped else "adagrad"]
    layouts = {"stack": ("model", "data")}
    tables = ["params/bias", "params/stack"]
    assert_sparse_and_equal(*job(optimizer, stacked, params), batches, "data:2,model:2", tables, layouts=layouts)


def test_tables_under_vmap_that_share_their_ids_are_told_to_map_those():
    step, state = job(ADAGRAD, lambda params, ids: jnp.sin(params["t"][ids]).mean(), {"t": draw(0, 2, ROWS, WIDTH)})
    (note,) = ml.Loop(jax.vmap(step, (0, None)), state, mesh=ml.Mesh("data:1")).explain(skewed(0, 6)).notes
    assert "is dense" in note and "map the ids" in note


def test_an_ensemble_under_vmap():
    step, state = job(ADAGRAD, lambda params, ids: jnp.sin(params["t"][ids]).mean(), {"t": draw(0, 2, ROWS, WIDTH)})
    batches = [skewed(i, (6, 2)) for i in range(2)]
    assert_sparse_and_equal(jax.vmap(step, (0, 1)), state, batches, "data:3", ["params/t"])


@pytest.mark.slow
@settings(max_examples=4, phases=[Phase.generate])
@given(st.integers(0, 2**16))
def test_any_table_on_any_mesh(seed):
    choose = random.Random(seed)
    rows, width, size = choose.randint(22_000, 22_009), choose.randint(3, 8), choose.choice([2, 6, 14, 24])
    mode, pooling = choose.choice(["fill", "clip", None]), choose.choice([0, 0.5, 1])
    dtype = choose.choice([np.int32, np.int16, np.uint32])

    def bags(params, batch):
        """With weights, padding, and ids beyond both ends."""
        found = params["items"].at[batch["ids"]].get(mode=mode, fill_value=0.5)
        weight = jnp.where(batch["ids"] == 0, 0, batch["weights"])
        pooled = (found * weight[..., None]).sum(1) / jnp.maximum(weight.sum(1, keepdims=True), 0.1) ** pooling
        return jnp.sin(pooled @ params["dense"]).mean()

    def batch(seed):
        ids = skewed(seed, (size, 5), rows)
        ids.flat[[choose.randrange(ids.size) for _ in range(5)]] = [-1, -rows - 1, rows, rows + 1, 0]
        return {"ids": ids.astype(dtype), "weights": abs(draw(seed, size, 5))}

    optimizer = choose.choice([*OPTIMIZERS.values(), *(x for name, x in PROVABLE.items() if name != "partitioned")])
    params = {"items": draw(0, rows, width), "dense": draw(1, width)}
    step, state = job(optimizer, bags, params, choose.choice([1, 2]))
    layout = choose.choice([(), ("data",), (None, "data"), ("model",), (None, "model"), (("model", "data"),)])
    options = {"layouts": {"params/items": layout}, "update": choose.choice(["sharded", "replicated", "layerwise"])}
    mesh = choose.choice(["data:1", "data:3", "data:8", "data:2,model:3", "model:4,data:2"])
    assert_sparse_and_equal(step, state, [batch(0), batch(1)], mesh, ["params/items"], **options)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_each_id_gets_one_place(platform):
    groups = np.int32([[7, 3], [9, 7]]), np.int32([3, 0, 9])
    different, *places = jax.jit(merge, static_argnums=(0, 1))(9, backend_of(platform).search_method, *groups)
    assert sorted(different.tolist()) == [0, 3, 7, 9, 9, 9, 9, 9] and different[-1] == 9
    for ids, found in zip(groups, places, strict=True):
        np.testing.assert_array_equal(different.at[found].get(mode="fill", fill_value=-1), np.where(ids < 9, ids, -1))


def test_check_agrees():
    loop = ml.Loop(*job(OPTIMIZERS["adagrad"]), mesh=ml.Mesh("data:4"))
    report = loop.check(clicks(1)[0])
    assert report.ok, report


def test_a_checkpoint_continues_on_another_number_of_devices(tmp_path):
    step, state = job(OPTIMIZERS["lazy adam"])
    first = ml.Loop(step, state, mesh=ml.Mesh("data:3"))
    first.step(clicks()[0])
    ml.save(tmp_path / "tables", first)
    second = ml.Loop(step, lambda: jax.tree.map(jnp.zeros_like, state), mesh=ml.Mesh("data:8"))
    second.restore(tmp_path / "tables")
    second.run(clicks()[1:])
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), second.state, expected("lazy adam")[0])
    report = second.explain()
    assert report.device_bytes < 1.01 * report.state_bytes / 8
