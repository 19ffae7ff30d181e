import importlib.util
import json
import shutil

import numpy as np
import pytest
from checkpoint_helpers import DATA, assert_same, command, flip, idle_loop

import meshloom as ml

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow")

RECORDED = DATA / "tensorflow"
TENSORS = json.loads((RECORDED / "expected.json").read_text())["tensors"]


def expected(name):
    tensors = [tensor for tensor in TENSORS if tensor["checkpoint"] == name and "values" in tensor]
    return {tensor["key"]: np.array(tensor["values"], tensor["dtype"]) for tensor in tensors}


@pytest.mark.parametrize("name", ["basic", "sliced", "multi_shard", "dtensor"])
def test_recorded_checkpoints_convert_to_their_values(tmp_path, name):
    assert "left out _CHECKPOINTABLE_OBJECT_GRAPH" in command("convert", RECORDED / name, tmp_path, "--raw-names")
    assert_same(ml.restore(tmp_path), expected(name))


def test_a_folder_or_an_index_names_the_checkpoint(tmp_path):
    shutil.copytree(RECORDED, tmp_path / "old")
    (tmp_path / "old" / "checkpoint").write_text('model_checkpoint_path: "sliced"\n')
    command("convert", tmp_path / "old", tmp_path / "new", "--raw-names")
    assert_same(ml.restore(tmp_path / "new"), expected("sliced"))
    assert command("diff", tmp_path / "new", RECORDED / "sliced.index", "--raw-names", "--json")["equal"]


@pytest.mark.parametrize("file", ["basic.data-00000-of-00001", "basic.index"])
def test_damage_is_an_error_and_writes_nothing(tmp_path, file):
    shutil.copytree(RECORDED, tmp_path / "old")
    flip(tmp_path / "old" / file, 10)
    with pytest.raises(ml.CheckpointError, match="TensorFlow cannot read"):
        command("convert", tmp_path / "old" / "basic", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_readable_names_put_slots_under_their_optimizer(tmp_path):
    command("convert", RECORDED / "basic", tmp_path)
    values, keyed = ml.restore(tmp_path), expected("basic")
    assert_same(ml.restore(RECORDED / "basic"), values)
    assert len(values) == len(keyed) and not any("." in name for name in values)
    for name, key in [
        ("model/kernel", "model/kernel"),
        ("optimizer/v/model/kernel", "model/kernel/.OPTIMIZER_SLOT/optimizer/v"),
    ]:
        np.testing.assert_array_equal(values[name], keyed[f"{key}/.ATTRIBUTES/VARIABLE_VALUE"])
    assert command("diff", tmp_path, RECORDED / "basic", "--json")["equal"]


def test_a_variable_keeps_its_own_name_if_that_is_unique(tmp_path):
    import tensorflow as tf

    names = ["net/dense/kernel", "twin/w", "twin/w", "plain"]
    variables = [tf.Variable([float(value)], name=name) for value, name in enumerate(names)]
    tf.train.Checkpoint(variables=variables).write(str(tmp_path / "ckpt"))
    loop = idle_loop({"kernel": np.full(1, 9, "f4"), "variables": {key: np.zeros(1, "f4") for key in "123"}})
    loop.restore(tmp_path / "ckpt", rename={"net/dense": ""})
    np.testing.assert_equal(loop.state, {"kernel": [0], "variables": {"1": [1], "2": [2], "3": [3]}})
