"""Weights that Keras 3 wrote, and the example that trains with it."""

import json
import os
import runpy
import shutil
import warnings
import zipfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from checkpoint_helpers import assert_refused_whole, assert_same, command, flip, idle_loop, noise

import meshloom as ml

os.environ["KERAS_BACKEND"] = "jax"
keras, h5py = pytest.importorskip("keras"), pytest.importorskip("h5py")

FORMS = ["one/m.weights.h5", "one", "m.keras", "unzipped", "shards/m.weights.json", "shards"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of the files, and the values by the names that they should get."""
    folder, layers = tmp_path_factory.mktemp("keras"), keras.layers
    block = keras.Sequential([layers.Dense(6, name="inner"), layers.LayerNormalization(name="norm")], name="block")
    attention = layers.MultiHeadAttention(2, 3, use_bias=False, name="mha")
    inputs = keras.Input((2, 5))
    x = block(inputs)
    model = keras.Model(inputs, layers.Dense(7, name="head", dtype="bfloat16")(attention(x, x)))
    model.compile(keras.optimizers.SGD(0.5, name="sgd"), "mse")
    model.optimizer.build(model.trainable_variables)
    names = ["block/inner/0", "block/inner/1", "block/norm/0", "block/norm/1"]
    names += [f"mha/{part}/0" for part in ("query", "key", "value", "attention_output")] + ["head/0", "head/1"]
    values = {
        name: noise(*w.shape, seed=i).astype(w.dtype)
        for i, (name, w) in enumerate(zip(names, model.weights, strict=True))
    }
    model.set_weights(list(values.values()))
    for name in ("one", "shards"):
        (folder / name).mkdir()
    model.save_weights(folder / "one" / "m.weights.h5")
    model.save_weights(folder / "shards" / "m.weights.json", max_shard_size=150 / 2**30)
    model.save(folder / "m.keras")
    model.save(folder / "unzipped", zipped=False)
    assert any(isinstance(files, list) for files in json.loads((folder / FORMS[4]).read_text())["weight_map"].values())
    return folder, values | {"sgd/0": np.int32(0), "sgd/1": np.float32(0.5)}


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "copy")


@pytest.mark.parametrize("form", FORMS)
def test_weights_are_named_by_their_layers(saved, form):
    folder, values = saved
    assert_same(ml.restore(folder / form), values)
    loop = idle_loop({"w": np.zeros((6, 2, 3), "f4"), "b": np.zeros(7, "f4")}, layouts={"w": (None, None, "model")})
    loop.restore(folder / form, rename={"mha/key/0": "w", "head/1": "b", "*": None})
    assert_same(loop.state, {"w": values["mha/key/0"], "b": values["head/1"].astype("f4")})


def test_convert(saved, tmp_path):
    folder, values = saved
    options = ("--drop", "sgd", "--drop", "mha", "--drop", "*/1", "--rename", "*/0=params/*/w", "--json")
    assert command("convert", folder / "m.keras", tmp_path / "new", *options)["from"] == "keras"
    expected = {f"params/{layer}/w": values[f"{layer}/0"] for layer in ("block/inner", "block/norm", "head")}
    assert_same(ml.restore(tmp_path / "new"), expected)


def test_layers_with_no_name_or_the_same_one_keep_the_keys_of_the_file(copy):
    file = copy / FORMS[0]
    with h5py.File(file, "r+") as weights:
        del weights["layers/dense/vars"].attrs["name"]
    assert {"layers/dense/vars/0", "block/inner/0"} <= ml.restore(file).keys()
    with h5py.File(file, "r+") as weights:
        weights["layers/sequential/layers/dense/vars"].attrs["name"] = "norm"
    assert "layers/sequential/layers/dense/vars/0" in ml.restore(file)
    assert "two layers have one name" in command("ls", file)


def test_the_configuration_is_never_read(copy, saved):
    with zipfile.ZipFile(copy / "other.keras", "w") as archive:
        archive.writestr("config.json", "not even JSON")
        archive.write(copy / FORMS[0], "model.weights.h5")
    assert_same(ml.restore(copy / "other.keras"), saved[1])


def test_damage(copy, saved):
    def refused(form, message):
        assert_refused_whole(copy / form, {"head": [np.zeros((6, 7), "f4")]}, message, partial=True)

    folder = copy / "unzipped"
    flip(folder / "model.weights.h5", (folder / "model.weights.h5").read_bytes().rindex(b"SNOD"))
    refused("unzipped", "cannot read")
    flip(copy / "m.keras", (copy / "m.keras").read_bytes().index(saved[1]["head/0"].tobytes()))
    refused("m.keras", "Bad CRC")
    for form in (FORMS[0], "m.keras"):
        os.truncate(copy / form, (copy / form).stat().st_size - 100)
        refused(form, "cannot read")
    shutil.copy(copy / "shards/m_00001.weights.h5", copy / "shards/m_00002.weights.h5")
    refused("shards", "disagree about")
    (copy / "shards/m_00001.weights.h5").unlink()
    refused("shards", "m_00001")
    (copy / FORMS[4]).write_text(json.dumps({"weight_map": {"/a/vars": "../one/m.weights.h5"}}))
    refused("shards", "not a .weights.h5 file beside it")
    for member, method, message in [("model.weights.npz", 0, "holds no"), ("model.weights.h5", 8, "Unzip it")]:
        with zipfile.ZipFile(copy / "m.keras", "w", method) as archive:
            archive.write(copy / "unzipped/model.weights.h5", member)
        refused("m.keras", message)


@pytest.mark.parametrize("kind", ["link", "storage", "virtual", "unwritten", "unwritten chunk"])
def test_values_that_are_not_in_the_file_are_refused(copy, kind):
    other = str(copy / "unzipped/model.weights.h5")
    with h5py.File(copy / FORMS[0], "r+") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink(other, "layers/dense/vars/0")
        elif kind == "storage":
            file.create_dataset("x", (4,), "u1", external=[(other, 0, 4)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((6,), "f4")
            layout[:] = h5py.VirtualSource(other, "layers/sequential/layers/dense/vars/1", (6,))
            file.create_virtual_dataset("x", layout)
        else:
            file.create_dataset("x", (4,), "f4", chunks=(2,) if "chunk" in kind else None)
    with pytest.raises(ml.CheckpointError, match="never written" if "unwritten" in kind else "data elsewhere"):
        ml.restore(copy / FORMS[0])


@pytest.mark.slow
def test_the_example_learns_as_keras_does_and_splits_the_slots(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "keras_mlp.py"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "These leaves are not split")
        model, loop, losses = example["main"]()
    assert losses[-10:].mean() < losses[0] / 2
    leaves = {leaf.path.partition("/")[2]: leaf for leaf in loop.explain().leaves}
    for layer in ("hidden", "output"):
        kernel = leaves[f"{layer}/kernel"]
        assert "model" in str(kernel.layout)
        for slot in ("momentum", "velocity"):
            assert leaves[f"{model.optimizer.name}/{layer}_kernel_{slot}"].layout == kernel.layout

    alone = example["make_model"]()
    expected = [alone.train_on_batch(b["x"], b["label"]) for b in islice(example["batches"](), 5)]
    np.testing.assert_allclose(losses[:5], expected, rtol=1e-4)

    trained = loop.state["trainable_variables"]["output"]["kernel"]
    model.save(tmp_path / "trained.keras")
    fresh = idle_loop(example["make_state"](alone), layouts=example["LAYOUTS"])
    fresh.restore(tmp_path / "trained.keras", partial=True, rename={"output/0": "trainable_variables/output/kernel"})
    np.testing.assert_array_equal(fresh.state["trainable_variables"]["output"]["kernel"], trained)


def test_keras_lists_get_a_warning():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(6)])
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    state = [[v.value for v in variables] for variables in (model.trainable_variables, optimizer.variables)]
    with pytest.warns(UserWarning, match=r"'1/2' \(shaped like '0/0'\), '1/3'"):
        idle_loop(state, layouts={"0/0": (None, "model")})
