import os
import random
from collections import Counter

import numpy as np
import pytest
from checkpoint_helpers import assert_same, chunks, edit_manifest, flip, noise, split

import meshloom as ml
from meshloom._checkpoint.examine import find_problems
from meshloom._checkpoint.io.store import Folder


@pytest.fixture
def saved(tmp_path):
    ml.save(tmp_path / "saved", {"w": split(noise(4, 4), "data:2", "data")})
    return tmp_path / "saved"


@pytest.mark.slow
def test_no_damage_is_silent_in_300_trials(tmp_path):
    tree = {
        "uneven": ml.Variable(noise(7, 4), mesh=ml.Mesh("data:4"), layout=("data", None)),
        "even": split(noise(4, 4, seed=1), "data:2", "data"),
        "zeros": np.zeros((2, 4), np.float32),
        "count": 3,
    }
    ml.save(tmp_path, tree)
    expected = ml.restore(tmp_path)
    like = {**expected, "even": split(noise(4, 4), "data:4", None, "data")}
    originals = {file: file.read_bytes() for file in sorted(tmp_path.rglob("*")) if file.is_file()}
    outcomes = Counter()
    for seed in range(300):
        rng = random.Random(seed)
        file, other = rng.sample(list(originals), 2)
        if seed % 5 == 0 and other.name != "manifest.json":
            file = tmp_path / "manifest.json"
        kind = ("flip", "truncate", "delete", "swap")[seed % 4]
        if kind == "flip":
            flip(file, rng.randrange(len(originals[file])), rng.randrange(1, 256))
        elif kind == "truncate":
            file.write_bytes(originals[file][: rng.randrange(len(originals[file]))])
        elif kind == "delete":
            file.unlink()
        else:
            file.write_bytes(originals[other])
            other.write_bytes(originals[file])
        try:
            restored = ml.restore(tmp_path, like if seed % 3 else None)
        except ml.CheckpointError as error:
            assert str(file) in str(error) or str(other) in str(error), seed
            outcomes[kind] += 1
        else:
            assert_same(restored, expected)
            assert file.name == "zarr.json", seed
        assert find_problems(Folder(tmp_path)), seed
        for touched in (file, other):
            touched.write_bytes(originals[touched])
    assert len(outcomes) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda first, second: flip(second, 300_000),
        lambda first, second: second.write_bytes(second.read_bytes()[:-100]),
        lambda first, second: second.write_bytes(first.read_bytes()),
        lambda first, second: second.unlink(),
    ],
    ids=["flip", "truncate", "replace", "delete"],
)
def test_large_chunks_are_checked_too(tmp_path, damage):
    tree = {"w": split(noise(512, 512), "data:2", "data")}
    ml.save(tmp_path, tree)
    assert_same(ml.restore(tmp_path, {"w": split(noise(512, 512), "data:4", None, "data")}), tree)
    damage(*chunks(tmp_path, "w"))
    with pytest.raises(ml.CheckpointError, match=r"'w'.*c\.1\.0"):
        ml.restore(tmp_path)


def test_a_valid_chunk_from_elsewhere_is_caught(saved):
    first, second = chunks(saved, "w")
    second.write_bytes(first.read_bytes())
    with pytest.raises(ml.CheckpointError, match=r"'w' is damaged.*c\.1\.0"):
        ml.restore(saved)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"folder": "../elsewhere"}, "own folders"),
        ({"folder": "/etc"}, "own folders"),
        ({"folder": "../shared/arrays-0123456789abcdef/0"}, "own folders"),
        ({"folder": "arrays-0123456789abcdef/../../0"}, "own folders"),
        ({"shape": [10**15, 10**15]}, "impossible shape"),
        ({"shape": [-4, 4]}, "impossible shape"),
        ({"chunk_shape": [0, 4]}, "impossible shape"),
        ({"shape": [10**12, 4]}, "no digests"),
        ({"shape": [2 * 10**12, 4], "chunk_shape": [10**12, 4]}, "lacks the 16000000000000 bytes"),
        ({"shape": [6, 4], "chunk_shape": [3, 4]}, "cannot read array 'w'"),
        ({"dtype": "object"}, "unknown dtype"),
        ({"dtype": "int8"}, "wider"),
        ({"paths": ["w", "w"]}, "twice"),
        ({"digests": 3}, "invalid"),
    ],
)
def test_an_edited_manifest_is_refused_even_with_a_good_checksum(saved, change, problem):
    edit_manifest(saved, lambda content: content["arrays"][0].update(change))
    with pytest.raises(ml.CheckpointError, match=problem):
        ml.restore(saved)


def test_a_newer_format_is_neither_read_nor_replaced(saved):
    edit_manifest(saved, lambda content: content.update(version=3, arrays="anything"))
    for use in (ml.restore, lambda path: ml.save(path, [1])):
        with pytest.raises(ml.CheckpointError, match=r"version 3.*Upgrade"):
            use(saved)


def test_saving_again_replaces_only_what_a_save_wrote(saved):
    (saved / "notes.txt").write_text("mine")
    (saved / "arrays-of-mine").mkdir()
    flip(saved / "manifest.json", 20)
    ml.save(saved, {"new": 1})
    assert_same(ml.restore(saved), {"new": 1})
    assert len(list(saved.rglob("zarr.json"))) == 1
    assert (saved / "notes.txt").read_text() == "mine" and (saved / "arrays-of-mine").is_dir()


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "site"}')
    with pytest.raises(ml.CheckpointError, match="something else wrote"):
        ml.save(tmp_path, [1])
    assert (tmp_path / "manifest.json").read_text() == '{"name": "site"}'


@pytest.mark.parametrize(
    ("file", "message"), [("manifest.json", "limit of 256"), ("c.0.0", "longer"), ("zarr.json", "limit")]
)
def test_a_file_of_20_gb_is_refused_unread(saved, file, message):
    os.truncate(next(saved.rglob(file)), 20 << 30)  # Sparse, so it takes no room.
    (problem,) = find_problems(Folder(saved))
    assert message in problem
    if file != "zarr.json":
        with pytest.raises(ml.CheckpointError, match=message):
            ml.restore(saved)
    ml.save(saved, {"n": 1})
    assert ml.restore(saved)["n"] == 1


def test_a_manifest_that_could_not_be_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("meshloom._checkpoint.io.write.MOST_FILE_BYTES", 1000)
    with pytest.raises(ml.CheckpointError, match=r"over the limit.*`extra`"), ml.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"n": 1}, extra="x" * 1000)
    assert not list(tmp_path.rglob("manifest.json"))
