"""Checkpoints that Orbax wrote."""

import json
import os
import shutil
import sys

import jax
import ml_dtypes
import numpy as np
import optax
import pytest
from checkpoint_helpers import assert_refused_whole, assert_same, command, idle_loop, noise, split

import meshloom as ml

ocp = pytest.importorskip("orbax.checkpoint")

W = noise(8, 501)  # Large enough for Orbax to keep its tiles in data files, and not in its index.


def make_state(scale=1.0):
    params = {"w": split(W * scale, "data:4", "data"), "a.b/c": (noise(3) * scale).astype(ml_dtypes.bfloat16)}
    slots = jax.tree.map(lambda x: x + int(scale), optax.adam(1).init({"w": np.zeros_like(W)}))
    return {"params": params, "opt": slots, "key": jax.random.key(int(scale)), "step": int(7 * scale)}


def bits(tree):
    return jax.tree.leaves(tree | {"key": jax.random.key_data(tree["key"])})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    with ocp.CheckpointManager(folder / "run") as manager:
        manager.save(9, args=ocp.args.StandardSave(make_state(2)))
        manager.save(10, args=ocp.args.StandardSave(make_state()))
    shutil.copytree(folder / "run" / "9", folder / "run" / "11.orbax-checkpoint-tmp")
    with ocp.CheckpointManager(folder / "items", options=ocp.CheckpointManagerOptions(step_prefix="ckpt")) as manager:
        items = {name: ocp.args.PyTreeSave({"w": W, "note": "text"}) for name in ("params", "ema")}
        manager.save(1, args=ocp.args.Composite(**items, config=ocp.args.JsonSave({"a": 1})))
    for name, zarr3 in (("zarr2", False), ("zarr3", True)):
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=zarr3)) as checkpointer:
            checkpointer.save(folder / name, make_state())
    return folder


@pytest.mark.parametrize("form", ["run", "run/10", "run/10/default", "zarr2", "zarr3"])
def test_a_training_state_goes_onto_another_mesh(saved, form):
    state = jax.tree.map(lambda x: np.asarray(x) if getattr(x, "ndim", 0) else x, make_state(0))
    loop = idle_loop(state, "data:3,model:2", layouts={"w": (None, "model")})
    loop.restore(saved / form)
    np.testing.assert_equal(*(list(map(np.asarray, bits(tree))) for tree in (loop.state, make_state())))


def test_several_items_keep_their_names(saved, tmp_path):
    assert_same(ml.restore(saved / "items"), {"params/w": W, "ema/w": W})
    output = command("convert", saved / "items" / "ckpt_1", tmp_path / "new", "--rename", "ema=", "--drop", "params")
    assert "left out the item config" in output and "left out ema/note" in output
    assert_same(ml.restore(tmp_path / "new"), {"w": W})
    listing = command("ls", saved / "run", "--json")
    assert (listing["format"], listing["path"]) == ("orbax", str(saved / "run" / "10"))


@pytest.mark.parametrize(
    ("form", "files", "harm"),
    [
        ("zarr2", "params.w/2.0", os.remove),
        ("zarr3", "params.w/c/2/0", lambda file: os.truncate(file, 20)),
        ("zarr2", "params.w/.zarray", os.remove),
        ("run/10", "default/ocdbt.process_0/d/*", lambda file: os.truncate(file, 20)),
        ("run/10", "default/manifest.ocdbt", os.remove),
        ("run/10", "default/_METADATA", os.remove),
        ("run/10", "default/_METADATA", lambda file: os.truncate(file, 50)),
    ],
)
def test_damage(saved, tmp_path, form, files, harm):
    copy = shutil.copytree(saved / form, tmp_path / "copy")
    assert [harm(file) for file in copy.glob(files)]
    state = {"opt": [{"mu": {"w": W * 5}}], "params": {"w": W * 5}}
    assert_refused_whole(copy, state, "cannot read", partial=True)


@pytest.mark.parametrize("has_metadata", [True, False])
def test_a_step_that_was_never_committed_in_a_bucket_is_left_out(saved, tmp_path, has_metadata):
    """There Orbax writes under the final name, and commits with a timestamp and then a file."""
    run = shutil.copytree(saved / "run", tmp_path / "run")
    (run / "9" / "commit_success.txt").touch()
    (run / "10" / "commit_success.txt").unlink(missing_ok=True)
    metadata = run / "10" / "_CHECKPOINT_METADATA"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"commit_timestamp_nsecs": None}))
    if not has_metadata:
        metadata.unlink()
    assert ml.restore(run)["step"] == make_state(2)["step"]
    for form in ("10", "10/default"):
        with pytest.raises(ml.CheckpointError, match="never finished"):
            ml.restore(run / form)


def test_an_unfinished_save_and_a_missing_library(saved, monkeypatch):
    for form in ("", "default"):
        with pytest.raises(ml.CheckpointError, match="never finished"):
            ml.restore(saved / "run" / "11.orbax-checkpoint-tmp" / form)
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError, match="pip install orbax-checkpoint"):
        ml.restore(saved / "run")
