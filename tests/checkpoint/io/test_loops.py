import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpoint_helpers import chunks, flip, noise
from oracle import assert_trees_close

import meshloom as ml
from meshloom._state.variable import backing_of

OPTIMIZER = optax.adam(0.05)
BATCHES = [noise(12, 37, seed=seed) for seed in range(6)]


def step(state, batch):
    key, dropout = jax.random.split(state["key"])
    kept = batch * jax.random.bernoulli(dropout, 0.9, batch.shape)
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean(state["activation"](kept @ w) ** 2))(state["w"])
    update, slots = OPTIMIZER.update(gradient, state["slots"])
    return state | {"w": state["w"] + update, "slots": slots, "key": key, "count": state["count"] + 1}, loss


def new_loop(mesh, seed=0):
    w = noise(37, 130, seed=seed)
    state = {
        "w": w,
        "slots": OPTIMIZER.init(w),
        "key": jax.random.key(seed),
        "count": 0,
        "activation": jnp.tanh,
    }
    return ml.Loop(step, state, mesh=ml.Mesh(mesh))


def cells(loop):
    leaves = jax.tree.leaves(loop._checkpoint_tree(), is_leaf=lambda node: isinstance(node, ml.Variable))
    return [backing_of(leaf).cell for leaf in leaves if isinstance(leaf, ml.Variable)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A loop that took six steps, its losses, and a run that it saved after three while it went on."""
    run, loop, losses = tmp_path_factory.mktemp("run"), new_loop("data:4"), []
    with ml.CheckpointManager(run) as manager:
        for index, batch in enumerate(BATCHES):
            if index == 3:
                manager.save(3, loop, position=index)
            losses.append(loop.step(batch))
    return loop, np.array(losses), run


def test_a_resumed_run_is_bit_identical_on_the_same_mesh(unbroken, tmp_path):
    loop, losses, run = unbroken
    resumed = new_loop("data:4", seed=1)
    position = ml.CheckpointManager(run).restore(resumed).position
    np.testing.assert_array_equal([resumed.step(batch) for batch in BATCHES[position:]], losses[3:])
    assert_trees_close(resumed.state, loop.state, rtol=0, atol=0)


def test_a_resumed_run_is_close_on_another_mesh(unbroken):
    loop, losses, run = unbroken
    resumed = new_loop("data:3", seed=1)
    resumed.restore(run)
    np.testing.assert_allclose([resumed.step(batch) for batch in BATCHES[3:]], losses[3:], rtol=1e-4)
    assert_trees_close(resumed.state, loop.state, atol=1e-4)


def test_a_checkpoint_holds_exactly_the_state_and_saving_converts_nothing(unbroken, tmp_path):
    loop = unbroken[0]
    before = [(cell.format, cell.conversions) for cell in cells(loop)]
    ml.save(tmp_path / "loop", loop)
    assert [(cell.format, cell.conversions) for cell in cells(loop)] == before
    assert len(chunks(tmp_path / "loop", "slots/0/mu")) == 4
    ml.save(tmp_path / "state", loop.state)
    saved = ml.restore(tmp_path / "loop")
    assert list(saved) == ["count", "key", "slots/0/count", "slots/0/mu", "slots/0/nu", "w"]
    np.testing.assert_equal(saved, ml.restore(tmp_path / "state"))


def test_a_failed_restore_leaves_the_loop_as_it_was(unbroken, tmp_path):
    loop, before = unbroken[0], unbroken[0].state
    ml.save(tmp_path, new_loop("data:2", seed=1))
    flip(chunks(tmp_path, "w")[-1])
    with pytest.raises(ml.CheckpointError, match="'w'"):
        loop.restore(tmp_path)
    with pytest.raises(ml.CheckpointError, match=r"loop\.restore"):
        ml.restore(tmp_path, loop)
    assert_trees_close(loop.state, before, rtol=0, atol=0)


class Model:
    def __init__(self):
        self.w = np.ones(2)

    def __call__(self, x):
        return x @ self.w


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "nothing to save"),
        (lambda: new_loop, "nothing to save.*pass its result"),
        (lambda: ml.Loop(step, {"activation": jnp.tanh}), "nothing to save"),
        (lambda: {"count": 1, "model": Model()}, r"'model'.*Model\.w.*register_dataclass"),
        (lambda: {"loop": ml.Loop(step, 0)}, "'loop', which is a loop"),
    ],
)
def test_a_save_that_would_leave_out_the_state_replaces_nothing(tmp_path, make, message):
    ml.save(tmp_path, {"w": 1})
    with pytest.raises(ml.CheckpointError, match=message):
        ml.save(tmp_path, make())
    assert ml.restore(tmp_path) == {"w": 1}


def test_a_64_bit_checkpoint_says_how_to_reach_a_loop(tmp_path):
    tree = {"w": np.full(2, 1 / 3)}
    ml.save(tmp_path, tree)
    with pytest.raises(ml.CheckpointError, match=r"ml\.Loop\(step, ml\.restore\(path, tree\)\)"):
        ml.Loop(step, tree).restore(tmp_path)
    assert ml.Loop(step, ml.restore(tmp_path, tree)).state["w"][0] == np.float32(1 / 3)
