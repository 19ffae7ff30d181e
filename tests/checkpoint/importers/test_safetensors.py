"""Restoring from safetensors, and what every format of another library has in common with it."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from checkpoint_helpers import assert_refused_whole, assert_same, command, idle_loop, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import launch, records
from safetensors.numpy import save_file

import meshloom as ml
from meshloom._checkpoint.format import grid

TENSORS = {"h.0.w": noise(5, 3), "h.0.b": noise(3).astype(ml_dtypes.bfloat16), "h.1.w": noise(5, 3, seed=1)}
STATE = {"h": [{"w": np.zeros((5, 3), "f4"), "b": np.zeros(3, "f4")}, {"w": np.zeros((5, 3), "f4")}]}
RENAME = {"h.*.*": "h/*/*"}


@pytest.fixture
def snapshot(tmp_path):
    """As in Hugging Face's cache: shards and their index, as links to files with no suffix."""
    folder = tmp_path / "snapshot"
    folder.mkdir()
    homes = {name: f"model-0000{int(name[2]) + 1}-of-00002.safetensors" for name in TENSORS}
    for number, file in enumerate(sorted(set(homes.values()))):
        save_file({name: TENSORS[name] for name in homes if homes[name] == file}, tmp_path / str(number))
        (folder / file).symlink_to(tmp_path / str(number))
    (tmp_path / "index").write_text(json.dumps({"weight_map": homes}))
    (folder / "model.safetensors.index.json").symlink_to(tmp_path / "index")
    return folder


@pytest.mark.parametrize("name", ["", "model.safetensors.index.json"])
def test_shards_fill_a_loop(snapshot, name):
    assert_same(ml.restore(snapshot / name), TENSORS)
    loop = idle_loop(STATE)
    loop.restore(snapshot / name, rename=RENAME)
    first, second = loop.state["h"]
    assert_same(
        first | {"v": second["w"]}, {"w": noise(5, 3), "b": TENSORS["h.0.b"].astype("f4"), "v": TENSORS["h.1.w"]}
    )


@settings(max_examples=15)
@given(
    shape=st.lists(st.integers(0, 7), max_size=3).map(tuple),
    dtype=st.sampled_from(["float32", "bfloat16", "int8", "float8_e4m3fn"]),
    axes=st.permutations(["data", "model", None]),
)
def test_small_chunks_reach_uneven_tiles(tmp_path_factory, shape, dtype, axes):
    file, value = tmp_path_factory.mktemp("any") / "w.safetensors", np.asarray(noise(*shape) * 9).astype(dtype)
    save_file({"w": value}, file)
    variable = ml.Variable(np.zeros_like(value), mesh=ml.Mesh("data:3,model:2"), layout=tuple(axes[: len(shape)]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid, "CHUNK_BYTES", 12)
        variable.restore(file, "w")
    assert_same({"w": variable.value}, {"w": value})


def test_a_failure_changes_nothing(snapshot):
    assert_refused_whole(snapshot, STATE, r"'h/0/b': missing.*\n.*'h.0.w': in the(.|\n)*rename=")
    assert_refused_whole(snapshot, STATE, "matches none", rename=RENAME | {"head": None}, partial=True)
    assert_refused_whole(snapshot, STATE, "both be named", rename={"h.*.w": "h/0/w"}, partial=True)
    assert_refused_whole(snapshot, {"w": noise(3, 5)}, "shape", rename={"h.0.w": "w"}, partial=True)
    assert_refused_whole(snapshot, {"w": np.ones((5, 3), "f2")}, "hold exactly", rename={"h.0.w": "w"}, partial=True)
    last = snapshot / "model-00002-of-00002.safetensors"
    os.truncate(last, last.stat().st_size - 1)
    assert_refused_whole(snapshot, STATE, "cannot read.*00002-of", rename=RENAME)
    last.unlink()
    assert_refused_whole(snapshot, STATE, "cannot read.*00002-of", rename=RENAME)
    assert_refused_whole(snapshot / "absent.safetensors.index.json", STATE, "cannot read")


def test_a_scalar_fits_where_its_value_does(tmp_path):
    save_file({"small": np.array(3), "large": np.array(2**40)}, tmp_path / "n.safetensors")
    assert ml.restore(tmp_path, {"small": np.int32(0)}, partial=True) == {"small": 3}
    assert_refused_whole(tmp_path, {"large": np.int32(0)}, "cannot hold exactly", partial=True)


def test_a_tied_variable_needs_equal_arrays(tmp_path):
    save_file({"a": noise(3), "b": noise(3), "c": noise(3, seed=1)}, tmp_path / "w.safetensors")
    tied = ml.Variable(np.zeros(3, "f4"))
    with pytest.raises(ml.CheckpointError, match="saved as different arrays"):
        ml.restore(tmp_path, {"a": tied, "c": tied}, partial=True)
    ml.restore(tmp_path, {"a": tied, "b": tied}, partial=True)
    np.testing.assert_array_equal(tied.value, noise(3))


def test_a_run_goes_before_weights_in_its_folder(tmp_path):
    with ml.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"w": noise(2)})
    save_file({"w": noise(2, seed=1)}, tmp_path / "start.safetensors")
    assert_same(ml.restore(tmp_path), {"w": noise(2)})


def test_a_pickle_is_not_opened(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x04N.")
    with pytest.raises(ml.CheckpointError, match="never opens a pickle"):
        ml.restore(tmp_path / "pytorch_model.bin")


def test_commands(snapshot, tmp_path):
    assert [array["path"] for array in command("ls", snapshot, "--json")["arrays"]] == list(TENSORS)
    command("convert", snapshot, tmp_path / "a", "--rename", "h.0.*=first.*", "--drop", "h.1.*", "--separator", ".")
    command("convert", tmp_path / "a", tmp_path / "b", "--to", "meshloom", "--rename", "first=params")
    assert_same(ml.restore(tmp_path / "b"), {"params/w": TENSORS["h.0.w"], "params/b": TENSORS["h.0.b"]})
    for options, message in [
        (["--rename", "h"], "OLD=NEW"),
        (["--rename", "h*=a*", "--drop", "h*"], "twice"),
        (["--rename", "x=y"], "matches none"),
        (["--rename", "h*=a*", "--to", "huggingface"], "takes no --rename"),
        (["--readable-names"], "only for TensorFlow"),
    ]:
        with pytest.raises(ValueError, match=message):
            command("convert", snapshot, tmp_path / "c", *options)
    assert not (tmp_path / "c").exists()
    with pytest.raises(ml.CheckpointError, match="only the digests of Meshloom's own"):
        command("verify", snapshot)


@pytest.mark.processes
@pytest.mark.slow
def test_two_processes_each_read_their_own_half(tmp_path):
    """Of safetensors, and of Orbax and Keras where they are installed."""
    rows = noise(63, 64)
    sources = [tmp_path / "w.safetensors"]
    save_file({"rows": rows}, sources[0])
    if find_spec("orbax"):
        import orbax.checkpoint as ocp

        sources.append(tmp_path / "orbax")
        with ocp.PyTreeCheckpointer() as checkpointer:
            chunked = {"rows": ocp.SaveArgs(chunk_byte_size=1024, shard_axes=(0,))}
            checkpointer.save(sources[-1], args=ocp.args.PyTreeSave({"rows": rows}, save_args=chunked))
    if find_spec("keras"):
        os.environ["KERAS_BACKEND"] = "jax"
        import keras

        sources.append(tmp_path / "m.keras")
        model = keras.Sequential([keras.Input((63,)), keras.layers.Dense(64, use_bias=False, name="rows")])
        model.set_weights([rows])
        model.save(sources[-1])
    for rank in range(2):
        save_file({"w": noise(4, seed=rank)}, tmp_path / f"own-{rank}.safetensors")
    done = launch("-n", 2, "--", sys.executable, Path(__file__).with_name("foreign_processes.py"), *sources)
    assert done.returncode == 0, done.stderr
    assert records(done.stdout, "equal") == [True] * 2 * len(sources)
    assert all(0.45 < share < 0.55 for share in records(done.stdout, "share"))
    for name, message in [
        ("files", "see different checkpoints"),
        ("renames", "same tree and renames"),
        ("one", "none"),
    ]:
        assert [message in error for error in records(done.stdout, name)] == [True, True]
    assert records(done.stdout, "untouched") == [True, True]
