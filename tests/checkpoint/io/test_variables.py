import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_helpers import DATA, assert_same, chunks, flip, noise

import meshloom as ml
from meshloom._state.variable import backing_of

ON_READ = json.loads((DATA / "on_read.json").read_text())


def never_made(shape, **options):
    """A lazy variable whose initializer records that it ran."""
    ran = []

    def initializer():
        jax.debug.callback(lambda: ran.append(True))
        return jnp.zeros(shape)

    return ml.Variable(initializer, **options), ran


@pytest.mark.parametrize(("mesh", "layout"), [("data:3", (None, "data")), ("data:1", None), ("data:8", ("data", None))])
def test_saved_on_2x4_opens_on_any_mesh_without_initializers(tmp_path, mesh, layout):
    value = noise(17, 5)
    ml.save(tmp_path, {"w": ml.Variable(value, mesh=ml.Mesh("data:2,model:4"), layout=("data", "model"))})
    assert_same(ml.restore(tmp_path), {"w": value})
    variable, ran = never_made((17, 5), mesh=ml.Mesh(mesh), layout=layout)
    assert ml.restore(tmp_path, {"w": variable})["w"] is variable
    np.testing.assert_array_equal(variable.value, value)
    jax.effects_barrier()
    assert not ran


def test_no_device_holds_more_than_its_rows_and_the_padding_is_zero(tmp_path):
    ml.save(tmp_path, {"table": noise(17, 16), "other": 1})
    variable, _ = never_made((17, 16), mesh=ml.Mesh("data:8"), layout=("data", None))
    variable.restore(tmp_path, "table")
    buffer = backing_of(variable).cell.buffer()
    assert {shard.data.shape for shard in buffer.addressable_shards} == {(3, 16)}
    np.testing.assert_array_equal(buffer, np.pad(noise(17, 16), ((0, 7), (0, 0))))
    with pytest.raises(ml.CheckpointError, match="'tabel': missing"):
        variable.restore(tmp_path, "tabel")


def test_a_vector_of_two_over_both_axes_is_covered_once(tmp_path):
    options = {"mesh": ml.Mesh("data:2,model:4"), "layout": (("data", "model"),)}
    ml.save(tmp_path, {"v": ml.Variable(noise(2), **options)})
    assert len(chunks(tmp_path, "v")) == 2
    restored = ml.restore(tmp_path, {"v": ml.Variable(np.zeros(2, np.float32), **options)})
    np.testing.assert_array_equal(restored["v"].value, noise(2))


def test_a_variable_used_twice_is_stored_once(tmp_path):
    mesh = ml.Mesh("data:4")
    tied = ml.Variable(lambda: jnp.arange(44.0).reshape(11, 4), mesh=mesh, layout=("data", None))
    ml.save(tmp_path, {"embed": tied, "head": tied})
    assert len(list(tmp_path.rglob("zarr.json"))) == 1
    value = np.arange(44, dtype=np.float32).reshape(11, 4)
    assert_same(ml.restore(tmp_path), {"embed": value, "head": value})
    ml.save(tmp_path, {"embed": value + 1, "head": value + 1})
    ml.restore(tmp_path, {"embed": tied, "head": tied})
    np.testing.assert_array_equal(tied.value, value + 1)
    ml.save(tmp_path, {"embed": value, "head": -value})
    with pytest.raises(ml.CheckpointError, match=r"embed.*head.*different arrays"):
        ml.restore(tmp_path, {"embed": tied, "head": tied})


def test_a_copy_of_a_variable_saves_and_restores_as_one(tmp_path):
    variable = ml.Variable(noise(6), mesh=ml.Mesh("data:2"), layout=("data",))
    ml.save(tmp_path, jax.tree.map(lambda leaf: leaf * 2, {"w": variable}))
    restored = ml.restore(tmp_path, jax.eval_shape(lambda tree: tree, {"w": variable}))
    np.testing.assert_array_equal(restored["w"].value, noise(6) * 2)
    np.testing.assert_array_equal(variable.value, noise(6))


def test_save_as_bf16_rounds_as_tensorflow_does(tmp_path):
    recorded = json.loads((DATA / "tensorflow" / "expected.json").read_text())["save_as_bf16"]
    original = np.array(recorded["original"], np.float32)
    options = {"mesh": ml.Mesh("data:2,model:2"), "layout": ("data", "model")}
    tree = {
        "half": ml.Variable(original, save_as_bf16=True, **options),
        "full": ml.Variable(original, **options),
    }
    ml.save(tmp_path, tree)
    ml.restore(tmp_path, tree)
    expected = {"half": np.array(recorded["restored"], recorded["restored_dtype"]), "full": original}
    assert_same({name: variable.value for name, variable in tree.items()}, expected)


@pytest.mark.parametrize("case", ON_READ, ids=lambda case: f"{case['aggregation']}-{case['dtype']}")
def test_on_read_variables_store_their_aggregate(tmp_path, case):
    initial = np.array(case["initial"], case["dtype"])
    options = {"synchronization": "on_read", "aggregation": case["aggregation"].lower()}

    def save():
        mesh = ml.Mesh({"data": case["save_replicas"]})
        variable = ml.Variable(initial[0] * 0, mesh=mesh, **options)
        ml.replicate(lambda rows: variable.assign(rows[0]), mesh)(initial)
        ml.save(tmp_path, {"v": variable})

    if "error" in case:
        with pytest.raises(ValueError, match="aggregation"):
            save()
        return
    save()
    assert ml.restore(tmp_path)["v"].tolist() == case["saved"]
    variable = ml.Variable(initial[0] * 0, mesh=ml.Mesh({"data": case["restore_replicas"]}), **options)
    variable.restore(tmp_path, "v")
    assert variable.value.tolist() == case["saved"]
    # TensorFlow drops the remainder of an integer sum, and a float sum may be shared out in any way.
    if case["aggregation"] != "SUM":
        assert np.asarray(variable.components).tolist() == case["components"]


def test_a_failed_restore_changes_no_variable(tmp_path):
    ml.save(tmp_path, {"a": noise(4), "z": noise(4)})
    flip(chunks(tmp_path, "z")[0])
    tree = {name: ml.Variable(np.ones(4, np.float32), mesh=ml.Mesh("data:2")) for name in "az"}
    with pytest.raises(ml.CheckpointError, match="'z'"):
        ml.restore(tmp_path, tree)
    assert [variable.value.tolist() for variable in tree.values()] == [[1] * 4] * 2
