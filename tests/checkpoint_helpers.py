"""Shared by the checkpoint tests."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from commands import invoke
from jax.sharding import NamedSharding, PartitionSpec

import meshloom as ml
from meshloom._checkpoint.format import manifest

DATA = Path(__file__).parent / "data" / "checkpoint"


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def split(value, mesh, *axes):
    return jax.device_put(value, NamedSharding(ml.Mesh(mesh).jax_mesh, PartitionSpec(*axes)))


def assert_same(got, expected):
    """Two flat dicts with the same dtypes, shapes and bits."""
    assert sorted(got) == sorted(expected)
    for path in expected:
        a, b = np.asarray(got[path]), np.asarray(expected[path])
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), path


def chunks(folder, path):
    arrays = json.loads((folder / "manifest.json").read_text())["arrays"]
    (entry,) = [entry for entry in arrays if path in entry["paths"]]
    return sorted((folder / entry["folder"]).glob("c*"))


def flip(file, offset=0, mask=1):
    data = bytearray(file.read_bytes())
    data[offset] ^= mask
    file.write_bytes(data)


def edit_manifest(folder, edit):
    """Change the manifest and give it a matching checksum."""
    content = json.loads((folder / "manifest.json").read_text())
    del content["sha256"]
    edit(content)
    (folder / "manifest.json").write_bytes(manifest.seal(json.dumps(content)[1:].encode()))


def command(*args, status=0):
    """The output of `meshloom checkpoint ARGS`, parsed if it is JSON."""
    result = invoke("checkpoint", *args)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in args else result.output


def idle_loop(state, mesh="data:2,model:2", **options):
    return ml.Loop(lambda state, _: (state, None), state, mesh=ml.Mesh(mesh), **options)


def assert_refused_whole(path, state, message, **options):
    """A restore into a loop fails, and leaves every leaf as it was."""
    loop = idle_loop(state)
    with pytest.raises(ml.CheckpointError, match=message):
        loop.restore(path, **options)
    np.testing.assert_equal(loop.state, state)
