"""Snapshots in one process, where they last as long as their manager."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshloom as ml
from meshloom._cluster import environment

MESHES = ["data:1", "data:3", "data:8", "data:2,model:3"]


def tree(value):
    return {"w": np.full(4, value, np.float32)}


def newest(manager):
    saved = manager.restore(tree(0))
    return saved.step, saved.state["w"][0], "disk" if saved.path else "memory"


def held_files():
    return [file for file in Path("/proc/self/fd").iterdir() if "meshloom-snapshot" in os.path.realpath(file)]


@given(st.lists(st.integers(0, 70), max_size=3), st.sampled_from(MESHES), st.sampled_from(MESHES), st.booleans())
def test_any_shape_comes_back_exactly_on_any_mesh(tmp_path_factory, shape, first, second, is_split):
    def loop(values, mesh, seed):
        layouts = {"w": ("model", *[None] * (len(shape) - 1))} if shape and is_split and "model" in mesh else None
        state = {"w": values, "half": values.astype(jnp.bfloat16), "key": jax.random.key(seed), "count": seed}
        return ml.Loop(lambda state: (state, None), state, mesh=ml.Mesh(mesh), layouts=layouts)

    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    with ml.CheckpointManager(tmp_path_factory.mktemp("run"), dtype="bfloat16") as manager:
        assert manager.snapshot(3, loop(values, first, 5), position={"at": 7}, extra=[1])
        saved = manager.restore(other := loop(0 * values, second, 0))
    assert (saved.step, saved.position, saved.extra, saved.path) == (3, {"at": 7}, [1], None)
    state = other.state
    assert (state["w"].tobytes(), state["count"]) == (values.tobytes(), 5)
    assert state["half"].tobytes() == values.astype(jnp.bfloat16).tobytes()
    assert state["key"] == jax.random.key(5)


def test_later_steps_do_not_reach_it_and_a_variable_is_not_narrowed(tmp_path):
    third = ml.Variable(np.float32(1 / 3), save_as_bf16=True)
    loop = ml.Loop(lambda s: (s | {"w": s["w"] + 1}, None), {"w": np.zeros(10**5, np.float32), "third": third})
    with ml.CheckpointManager(tmp_path) as manager:
        loop.step()
        manager.snapshot(1, loop)
        loop.run(None, steps=5)
        state = manager.restore().state
    assert (set(state["w"]), state["third"]) == ({1}, np.float32(1 / 3))
    assert not list(tmp_path.iterdir())


def test_the_newest_of_either_kind_is_restored(tmp_path):
    with ml.CheckpointManager(tmp_path) as manager:
        manager.save(10, tree(1))
        manager.snapshot(12, tree(2))
        assert (newest(manager), manager.latest().step) == ((12, 2, "memory"), 12)
        manager.save(12, tree(3))
        assert newest(manager) == (12, 3, "disk")
        manager.snapshot(12, tree(4))
        assert newest(manager) == (12, 4, "memory")
        manager.save(20, tree(5))
        manager.wait()
        (tmp_path / "step-00000020" / "manifest.json").write_text("{")
        with pytest.warns(RuntimeWarning, match="step-00000020"):
            assert newest(manager) == (12, 4, "memory")


def test_after_going_back_the_newest_is_not_the_highest(tmp_path):
    with ml.CheckpointManager(tmp_path, keep=None) as manager:
        for step in (10, 20):
            manager.save(step, tree(step))
        manager.snapshot(25, tree(25))
        manager.restore(tree(0), step=10)
        manager.save(11, tree(11))
        assert newest(manager) == (11, 11, "disk")
        manager.restore(tree(0), step=20)
        manager.save(30, tree(30))
        manager.restore(tree(0), step=10)
        manager.snapshot(12, tree(12))
        assert newest(manager) == (12, 12, "memory")
        manager.save(30, tree(31))
        assert newest(manager) == (30, 31, "disk")


def test_a_damaged_snapshot_is_never_used(tmp_path):
    before = set(held_files())
    with ml.CheckpointManager(tmp_path) as manager:
        manager.save(1, tree(1))
        manager.snapshot(2, tree(2))
        manager.wait()
        (file,) = set(held_files()) - before
        assert file.stat().st_mode & 0o777 == 0o600
        with file.open("r+b") as opened:
            opened.write(b"x")
        with pytest.warns(RuntimeWarning, match="step 2 in memory: array 'w' does not match"):
            assert newest(manager) == (1, 1, "disk")
        assert manager.latest().step == 1


def test_the_memory_of_two_is_kept_and_it_goes_with_the_manager(tmp_path):
    before = len(held_files())
    with ml.CheckpointManager(tmp_path) as manager:
        for step in range(5):
            manager.snapshot(step, tree(step))
    assert len(held_files()) <= before + 2
    del manager
    assert len(held_files()) <= before


def test_one_that_is_not_due_or_has_no_room_is_not_taken(tmp_path, monkeypatch):
    with ml.CheckpointManager(tmp_path) as manager:
        monkeypatch.setattr("meshloom._checkpoint.memory.keeper.INTERVAL_SECONDS", 1e6)
        assert [manager.snapshot(step, tree(step), if_due=True) for step in (1, 2)] == [True, False]
        monkeypatch.setattr(environment, "spare_memory_bytes", lambda: 15)
        with pytest.warns(RuntimeWarning, match="would need 16 B"):
            assert not manager.snapshot(3, tree(3))
        assert newest(manager) == (1, 1, "memory")


def test_a_run_that_was_not_resumed_and_a_state_that_does_not_fit_are_refused(tmp_path):
    with ml.CheckpointManager(tmp_path) as manager:
        manager.save(1, tree(1))
        manager.snapshot(2, tree(2))
        with pytest.raises(ml.CheckpointError, match="the snapshot of step 2 does not fit"):
            manager.restore({"w": np.zeros(5, np.float32)})
    with pytest.raises(ml.CheckpointError, match="has not resumed"):
        ml.CheckpointManager(tmp_path).snapshot(3, tree(3))


def test_slow_copies_put_the_next_off_only_from_the_third(tmp_path, monkeypatch):
    monkeypatch.setattr("meshloom._checkpoint.memory.keeper.INTERVAL_SECONDS", 0)
    monkeypatch.setattr("meshloom._checkpoint.memory.keeper._MOST_WAITING", 1e-12)
    with ml.CheckpointManager(tmp_path) as manager:
        taken = [(manager.snapshot(step, tree(step), if_due=True), manager.wait())[0] for step in range(4)]
    assert taken == [True, True, True, False]
