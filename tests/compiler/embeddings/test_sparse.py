"""`ml.sparse` by itself, on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jobs import draw

import meshloom as ml

PARAMS = {"table": draw(0, 5, 3), "mu": {"table": draw(1, 4, 3)}, "bias": draw(2, 3)}


def gradients(step, rows):
    found = jax.tree.map(lambda weight: draw(step, *weight.shape), PARAMS)
    return jax.tree.map(lambda x: x * np.isin(np.arange(len(x)), rows).reshape(-1, *[1] * (x.ndim - 1)), found)


def train(optimizer, steps):
    params, state, update = PARAMS, optimizer.init(PARAMS), jax.jit(optimizer.update)
    for step, rows in enumerate(steps):
        updates, state = update(gradients(step, rows), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def test_it_is_lazy_adam_with_decay_and_a_schedule():
    steps, rate = [[0, 1], [1, 2], [0]], optax.linear_schedule(0.1, 0.01, 3)
    params, state = train(ml.sparse(optax.adamw(rate, weight_decay=0.5)), steps)
    for pick in (lambda tree: tree["table"], lambda tree: tree["mu"]["table"], lambda tree: tree["bias"]):
        weight = pick(PARAMS).copy()
        mean, square = np.zeros_like(weight), np.zeros_like(weight)
        for step, rows in enumerate(steps):
            gradient = pick(gradients(step, rows))[rows]
            mean[rows] = 0.9 * mean[rows] + 0.1 * gradient
            square[rows] = 0.999 * square[rows] + 0.001 * gradient**2
            ratio = mean[rows] / (1 - 0.9 ** (step + 1)) / (np.sqrt(square[rows] / (1 - 0.999 ** (step + 1))) + 1e-8)
            weight[rows] -= rate(step) * (ratio + 0.5 * weight[rows])
        for found, wanted in ((params, weight), (state[0].mu, mean), (state[0].nu, square)):
            np.testing.assert_allclose(pick(found), wanted, rtol=1e-4, atol=1e-6)
    assert state[0].count == 3


def test_a_pattern_leaves_the_other_weights_to_the_optimizer():
    steps, adam = [[0, 1], [2]], optax.adam(0.1)
    named, lazy, plain = (train(x, steps)[0] for x in (ml.sparse(adam, ["mu/*"]), ml.sparse(adam), adam))
    np.testing.assert_allclose(named["mu"]["table"], lazy["mu"]["table"], rtol=1e-6)
    np.testing.assert_allclose(named["table"], plain["table"], rtol=1e-6)
    assert not np.allclose(lazy["table"], plain["table"])


@pytest.mark.parametrize("held", [ml.Variable, lambda table: {"embedding": {"value": table}}])
def test_a_pattern_may_name_a_subtree_as_in_layouts(held):
    params = {"table": held(PARAMS["table"]), "bias": PARAMS["bias"]}
    optimizer = ml.sparse(optax.add_decayed_weights(0.5), "table")
    updates, _ = optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    assert updates["bias"].all() and not np.any(jax.tree.leaves(updates["table"]))


def test_it_finds_slots_inside_a_partition_and_those_with_a_number_for_each_row():
    factored = optax.adafactor(0.1, min_dim_size_to_factor=2)
    labels = {"table": "factored", "mu": "adam", "bias": "adam"}
    optimizer = ml.sparse(optax.multi_transform({"factored": factored, "adam": optax.adam(0.1)}, labels))
    before, after = (jax.tree.leaves(train(optimizer, steps)) for steps in ([[0, 1]], [[0, 1], [1]]))
    by_rows = [(old, new) for old, new in zip(before, after, strict=True) if old.shape[:1] in ((4,), (5,))]
    assert len(by_rows) == 5
    for old, new in by_rows:
        assert (old[0] == new[0]).all() and (old[1] != new[1]).all()


def test_nan_is_a_gradient():
    optimizer, table = ml.sparse(optax.sgd(0.1)), jnp.ones((2, 2))
    updates, _ = optimizer.update(jnp.array([[0, np.nan], [0, 0]]), optimizer.init(table))
    assert np.isnan(updates).tolist() == [[False, True], [False, False]]


def test_slots_follow_their_weights():
    optimizer = ml.sparse(optax.adam(0.1))
    state = {"params": PARAMS, "slots": optimizer.init(PARAMS)}
    loop = ml.Loop(lambda state: (state, None), state, mesh=ml.Mesh("model:3"), layouts={"params/bias": ("model",)})
    split = {leaf.path for leaf in loop.explain().leaves if any(leaf.layout)}
    assert split == {"params/bias", "slots/0/mu/bias", "slots/0/nu/bias"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((optax.adam,), "takes an Optax optimizer"),
        ((optax.adam(0.1), []), "takes a pattern"),
        ((optax.adam(0.1), "tables"), "matches none of the optimizer's weights, which are 'bias'"),
        ((optax.MultiSteps(optax.adam(0.1), 2),), "Put sparse inside"),
        ((optax.flatten(optax.adam(0.1)),), "Leave out optax.flatten"),
    ],
)
def test_mistakes_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ml.sparse(*arguments).init(PARAMS)
