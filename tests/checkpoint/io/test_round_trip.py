import json
import math
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from checkpoint_helpers import assert_same, chunks, noise, split
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import meshloom as ml
from meshloom._checkpoint.format import dtypes, grid
from meshloom._checkpoint.format.arrays import StoredArray

DTYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES += ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"]


def test_every_dtype_and_shape_comes_back_bit_for_bit(tmp_path):
    tree = {name: (np.arange(6).reshape(2, 3) % 4).astype(name) for name in DTYPES}
    tree |= {
        "large": np.array([2**63 - 1, -(2**63)]),
        "special": np.array([np.nan, -0.0, np.inf, 5e-324]),
        "zeros": np.zeros(5, np.float32),
        "scalar": np.float64(1 / 3),
        "empty": np.zeros((0, 3), ml_dtypes.bfloat16),
        "strided": noise(4, 6).T[::2],
    }
    ml.save(tmp_path, tree)
    assert_same(ml.restore(tmp_path), tree)
    restored = ml.restore(tmp_path, tree)
    assert_same(restored, tree)
    assert type(restored["scalar"]) is np.float64


def test_big_endian_arrays_keep_their_values(tmp_path):
    ml.save(tmp_path, [np.array([1, 256], ">i4")])
    assert ml.restore(tmp_path)["0"].tolist() == [1, 256]


def test_python_numbers_functions_and_structure(tmp_path):
    ml.save(tmp_path, {"a": (2**40, [1 / 3, None]), "b": True, "c": 1j, "f": jax.nn.relu})
    assert list(ml.restore(tmp_path)) == ["a/0", "a/1/0", "b", "c"]
    restored = ml.restore(tmp_path, {"a": (0, [0.0, None]), "b": False, "c": 0j, "f": len})
    assert restored == {"a": (2**40, [1 / 3, None]), "b": True, "c": 1j, "f": len}
    assert [type(leaf) for leaf in jax.tree.leaves(restored)[:4]] == [int, float, bool, complex]


@pytest.mark.parametrize("tree", [np.zeros(0), np.arange(3)], ids=["empty", "bare"])
def test_trees_without_keys(tmp_path, tree):
    ml.save(tmp_path, tree)
    np.testing.assert_equal(ml.restore(tmp_path, tree), tree)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_stay_keys(tmp_path, impl):
    keys = split(jax.random.split(jax.random.key(3, impl=impl), 4), "data:4", "data")
    ml.save(tmp_path, {"keys": keys})
    np.testing.assert_array_equal(ml.restore(tmp_path)["keys"], jax.random.key_data(keys))
    for like in (split(keys, "data:2", "data"), jax.ShapeDtypeStruct((4,), keys.dtype)):
        restored = ml.restore(tmp_path, {"keys": like})["keys"]
        assert restored.dtype == keys.dtype
        np.testing.assert_array_equal(jax.random.key_data(restored), jax.random.key_data(keys))


def test_awkward_keys_neither_collide_nor_leave_the_folder(tmp_path):
    names = [
        "a/b",
        "a%2Fb",
        "a.b",
        "..",
        "../../out",
        "/root",
        " ",
        "",
        "A",
        "权重",
        "é",
        "e\u0301",
        "\0\n",
        "x" * 999,
    ]
    tree = {name: np.int32(index) for index, name in enumerate(names)} | {"a": {"b": np.int32(-1)}}
    ml.save(tmp_path / "deep" / "saved", tree)
    assert ml.restore(tmp_path / "deep" / "saved", tree) == tree
    flat = ml.restore(tmp_path / "deep" / "saved")
    assert (len(flat), flat["a/b"], flat["a%2Fb"], flat["a%252Fb"]) == (len(tree), -1, 0, 1)
    assert all(tmp_path / "deep" / "saved" in file.parents for file in tmp_path.rglob("*") if file.is_file())


def test_a_moved_folder_opens_by_any_spelling(tmp_path, monkeypatch):
    ml.save(tmp_path / "first", {"w": noise(3)})
    shutil.copytree(tmp_path / "first", tmp_path / "a b%20#?")
    shutil.rmtree(tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    for path in ("a b%20#?", "./a b%20#?/../a b%20#?/", f"file://{tmp_path}/a b%20#?"):
        assert_same(ml.restore(path), {"w": noise(3)})


def test_restores_into_the_sharding_of_like(tmp_path):
    value = noise(8, 12)
    ml.save(tmp_path, {"w": split(value, "data:2,model:4", "data", "model")})
    assert len(chunks(tmp_path, "w")) == 8
    columns = NamedSharding(ml.Mesh("data:3").jax_mesh, PartitionSpec(None, "data"))
    likes = [
        jax.ShapeDtypeStruct((8, 12), np.float32, sharding=columns),
        jax.ShapeDtypeStruct((8, 12), np.float32, sharding=columns.with_memory_kind("pinned_host")),
        split(value * 0, "data:4,model:2", "model"),
        jax.device_put(value * 0, jax.devices()[5]),
        jnp.zeros((8, 12)),
    ]
    for like in likes:
        restored = ml.restore(tmp_path, {"w": like})["w"]
        assert restored.sharding == like.sharding
        assert restored.committed == getattr(like, "committed", True)
        for shard in restored.addressable_shards:
            np.testing.assert_array_equal(shard.data, value[shard.index])


def test_restored_replicas_can_be_donated(tmp_path):
    ml.save(tmp_path, noise(64, 64))
    restored = ml.restore(tmp_path, split(np.zeros((64, 64), np.float32), "data:4"))
    for shard in jax.jit(lambda x: x + 1, donate_argnums=0)(restored).addressable_shards:
        np.testing.assert_array_equal(shard.data, noise(64, 64) + 1)


def test_each_chunk_is_written_once_and_read_once(tmp_path, monkeypatch):
    calls = []
    for name in ("write_chunk", "read_chunk"):
        original = getattr(StoredArray, name)

        def counted(self, position, *args, name=name, original=original):
            calls.append((name, self.entry.paths[0], position))
            return original(self, position, *args)

        monkeypatch.setattr(StoredArray, name, counted)
    ml.save(tmp_path, {"w": split(noise(4, 8), "data:4,model:2", "model"), "other": noise(2)})
    ml.restore(tmp_path, {"w": split(noise(4, 8), "data:8", None, "data")}, partial=True)
    expected = [(name, "w", (row, 0)) for name in ("read_chunk", "write_chunk") for row in (0, 1)]
    assert sorted(calls) == sorted([*expected, ("write_chunk", "other", (0,))])


def test_large_tiles_are_cut_and_saving_does_not_copy_the_state(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "CHUNK_BYTES", 1 << 18)
    value = noise(2048, 1021)
    tree = {"w": split(value, "data:2", "data")}
    tracemalloc.start()
    ml.save(tmp_path, tree, dtype="bfloat16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < value.nbytes / 2
    assert len(chunks(tmp_path, "w")) == 16
    assert_same(ml.restore(tmp_path), {"w": value.astype(ml_dtypes.bfloat16).astype(np.float32)})


@given(st.lists(st.tuples(st.integers(0, 10**5), st.integers(1, 9)), max_size=3))
def test_no_chunk_crosses_a_tile(dimensions):
    shape = tuple(size for size, _ in dimensions)
    tile = tuple(-(-size // parts) for size, parts in dimensions)
    chunk = grid.choose_chunk(shape, tile, 4)
    assert all(length == size or length % n == 0 for size, length, n in zip(shape, tile, chunk, strict=True))
    assert math.prod(grid.choose_chunk(shape, shape, 4)) * 4 < 2 * grid.CHUNK_BYTES


def test_bfloat16_narrows_float32_only_and_rounds_to_even(tmp_path):
    ties = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -np.inf], np.float32)
    others = {
        "f64": np.array([1 / 3]),
        "f16": np.array([1 + 2**-10], np.float16),
        "i": np.int32(257),
        "lr": 0.1,
    }
    ml.save(tmp_path, {"w": split(ties, "data:2", "data"), **others}, dtype="bfloat16")
    rounded = np.array([1, 1 + 2**-6, 1 + 2**-7, -np.inf], np.float32)
    assert_same(ml.restore(tmp_path), {"w": rounded, **others})
    assert_same(ml.restore(tmp_path, {"w": jnp.zeros(4), **others}), {"w": rounded, **others})
    assert json.loads((chunks(tmp_path, "w")[0].parent / "zarr.json").read_text())["data_type"] == "uint16"


def test_every_mismatch_is_named_at_once(tmp_path):
    ml.save(tmp_path, {"gone": 1, "shape": noise(2, 3), "lossy": noise(2), "key": jax.random.key(0, impl="rbg")})
    like = {
        "new": 1,
        "shape": noise(3, 2),
        "lossy": np.zeros(2, np.float16),
        "key": jax.random.key(0, impl="unsafe_rbg"),
    }
    with pytest.raises(ml.CheckpointError) as caught:
        ml.restore(tmp_path, like)
    for words in (
        "'gone': in the checkpoint",
        "'new': missing",
        "'shape'",
        "(2, 3)",
        "'lossy'",
        "'key'",
        "partial=True",
    ):
        assert words in str(caught.value)


def test_partial_restore_keeps_the_rest_but_still_checks(tmp_path):
    ml.save(tmp_path, {"a": noise(2), "b": 1})
    assert_same(ml.restore(tmp_path, {"a": noise(2, seed=1), "c": 5}, partial=True), {"a": noise(2), "c": 5})
    with pytest.raises(ml.CheckpointError, match=r"'a'.*shape"):
        ml.restore(tmp_path, {"a": noise(3)}, partial=True)
    with pytest.raises(ml.CheckpointError, match="no path in common"):
        ml.restore(tmp_path, {"params": {"a": noise(2)}}, partial=True)


def test_a_cast_is_allowed_only_if_it_keeps_every_value():
    small = [name for name in DTYPES if np.dtype(name).itemsize <= 2 and name not in ("bool", "int4")]
    for source in map(np.dtype, small):
        values = np.arange(256**source.itemsize).astype(f"u{source.itemsize}").view(source)
        for target in map(np.dtype, DTYPES):
            with np.errstate(all="ignore"):
                exact = values.astype(np.float64)
                kept = np.array_equal(exact.astype(target).astype(np.complex128).real, exact, equal_nan=True)
            assert dtypes.is_lossless(source, target) == kept, (source, target)
    assert not dtypes.is_lossless(np.dtype("int64"), np.dtype("float64"))
    assert not dtypes.is_lossless(np.dtype("int32"), np.dtype("float32"))


@pytest.mark.parametrize(
    ("saved", "like", "expected"),
    [
        (7, np.int32(0), 7),
        (np.int32(7), 0, 7),
        (0.1, np.float32(0), np.float32(0.1)),
        (np.float32(0.5), 0.0, 0.5),
        (np.float32(0.5), 0, None),
        (2**31, np.int32(0), None),
        (1 / 3, np.float32(0), None),
        (np.float64(0.5), np.float32(0), None),
    ],
)
def test_python_numbers_fit_wherever_their_value_does(tmp_path, saved, like, expected):
    ml.save(tmp_path, {"n": saved})
    if expected is None:
        with pytest.raises(ml.CheckpointError, match=r"'n'.*cannot hold"):
            ml.restore(tmp_path, {"n": like})
    else:
        restored = ml.restore(tmp_path, {"n": like})["n"]
        assert (restored, type(restored)) == (expected, type(like))


def test_targets_that_jax_cannot_make_are_refused(tmp_path):
    ml.save(tmp_path, {"w": np.arange(4)})
    for mesh, problem in (("data:2", "jax_enable_x64"), ("data:3", "cannot restore into")):
        sharding = NamedSharding(ml.Mesh(mesh).jax_mesh, PartitionSpec("data"))
        with pytest.raises(ml.CheckpointError, match=problem):
            ml.restore(tmp_path, {"w": jax.ShapeDtypeStruct((4,), np.int64, sharding=sharding)})


@pytest.mark.parametrize(
    "leaf", ["text", object(), np.array(["a"]), np.array([None]), 2**70, jax.ShapeDtypeStruct((), np.int32)]
)
def test_what_cannot_be_stored_is_refused_before_anything_is_written(tmp_path, leaf):
    with pytest.raises(ml.CheckpointError, match="'a/bad'"):
        ml.save(tmp_path / "saved", {"a": {"bad": leaf, "good": 1}})
    assert not list(tmp_path.iterdir())


def test_bad_arguments(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ml.CheckpointError, match="bfloat16"):
        ml.save(tmp_path, [1], dtype="float16")
    with pytest.raises(ml.CheckpointError, match="s3://bucket"):
        ml.save("ftp://somewhere", [1])
    with pytest.raises(ml.CheckpointError, match="Not a directory"):
        ml.save(tmp_path / "file", [1])
    with pytest.raises(ml.CheckpointError, match="no checkpoint at"):
        ml.restore(tmp_path / "absent")
    assert [file.name for file in tmp_path.iterdir()] == ["file"]
