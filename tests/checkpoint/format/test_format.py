"""The format, read as docs/checkpoint-format.md describes it and with none of Meshloom's code."""

import hashlib
import itertools
import json

import jax
import ml_dtypes
import numpy as np
import pytest
import xxhash
from checkpoint_helpers import DATA, assert_same, command

import meshloom as ml

TABLE = np.arange(35, dtype=np.float32).reshape(7, 5) / 4
SAMPLE = {
    "count": np.array(2**40),
    "empty": np.zeros((0, 2), np.int32),
    "half": np.array([1.5, -2], ml_dtypes.bfloat16),
    "key": np.array([0, 5], np.uint32),
    "mask%2Fa": np.array([True, False]),
    "narrowed": np.array([1, 3], np.float32),
    "params/embed": TABLE,
    "params/head": TABLE,
}


def save_sample(run):
    table = ml.Variable(TABLE, mesh=ml.Mesh("data:2,model:2"), layout=("data", "model"))
    tree = {
        "count": 2**40,
        "empty": SAMPLE["empty"],
        "half": SAMPLE["half"],
        "key": jax.random.key(5),
        "mask/a": SAMPLE["mask%2Fa"],
        "narrowed": ml.Variable(np.array([1.001, 3], np.float32), mesh=ml.Mesh("data:1"), save_as_bf16=True),
        "params": {"embed": table, "head": table},
    }
    with ml.CheckpointManager(run) as manager:
        manager.save(7, tree, position=56, extra={"note": "sample"})
    return run / "step-00000007"


def test_the_kept_sample_restores():
    assert_same(ml.restore(DATA / "format-1"), SAMPLE)
    like = {"key": jax.random.key(0), "count": 0}
    assert ml.restore(DATA / "format-1", like, partial=True) == {"key": jax.random.key(5), "count": 2**40}


def test_the_kept_sample_of_version_2_restores():
    step = DATA / "format-2" / "step-00000002"
    for path in (step, step.parent):
        assert_same(ml.restore(path), {"adapter": np.array([2, 3], np.float32), "base": TABLE})
    assert command("verify", step, "--json")["ok"]
    zarr = pytest.importorskip("zarr")
    manifest = json.loads((step / "manifest.json").read_text())
    assert manifest["version"] == 2
    assert (zarr.open_array(step / manifest["arrays"][1]["folder"], mode="r")[...] == TABLE).all()


def test_a_new_save_has_the_manifest_of_the_sample(tmp_path):
    manifests = [json.loads((f / "manifest.json").read_text()) for f in (save_sample(tmp_path), DATA / "format-1")]
    # The sample lacks the fields that a reader can do without.
    assert manifests[0].pop("loss") is None and all(entry.pop("worst") for entry in manifests[0]["arrays"])
    for manifest in manifests:
        del manifest["sha256"]
        for entry in manifest["arrays"]:
            entry["folder"] = entry["folder"].partition("/")[2]
    assert manifests[0] == manifests[1]
    new, kept = (sorted(folder.rglob("c*")) for folder in (tmp_path / "step-00000007", DATA / "format-1"))
    assert [file.read_bytes() for file in new] == [file.read_bytes() for file in kept]


def test_zarr_python_reads_what_the_specification_says(tmp_path):
    zarr = pytest.importorskip("zarr")
    folder = save_sample(tmp_path)
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["sha256"] == hashlib.sha256(text.partition(b"\n")[2]).hexdigest()
    values = {}
    for entry in manifest["arrays"]:
        bits = np.asarray(zarr.open_array(folder / entry["folder"], mode="r")[...])
        spans = [
            [slice(start, start + length) for start in range(0, size, length)]
            for size, length in zip(entry["shape"], entry["chunk_shape"], strict=True)
        ]
        assert [xxhash.xxh3_64_hexdigest(bits[box].tobytes()) for box in itertools.product(*spans)] == entry["digests"]
        value = bits.view(entry["stored_dtype"])
        values |= dict.fromkeys(entry["paths"], value if "key" in entry["dtype"] else value.astype(entry["dtype"]))
    assert_same(values, SAMPLE)
