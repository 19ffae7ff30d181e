"""A manager neither copies nor writes again the leaves that have not changed."""

import errno
import json
import os
import shutil
import sys
import threading
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest
from checkpoint_helpers import assert_same, chunks, command, flip, idle_loop, noise, split
from processes import launch

import meshloom as ml
from meshloom._checkpoint import examine
from meshloom._checkpoint.format import manifest
from meshloom._checkpoint.format.arrays import StoredArray
from meshloom._checkpoint.io import claim, sources
from meshloom._checkpoint.io.store import Folder
from meshloom._checkpoint.run import runs

BASE = noise(128, 256)
STORES = ["gs", pytest.param("s3", marks=[pytest.mark.processes, pytest.mark.slow])]
in_stores = pytest.mark.parametrize("run", STORES, indirect=True)
on_disk = pytest.mark.parametrize("run", ["disk"], indirect=True)
in_mock = pytest.mark.parametrize("run", ["gs"], indirect=True)


@pytest.fixture(params=["disk", *STORES])
def run(request, tmp_path):
    return Folder(tmp_path / "run" if request.param == "disk" else request.getfixturevalue(f"{request.param}_url"))


def variable(value=BASE):
    return ml.Variable(value, mesh=ml.Mesh("data:2"), layout=("data", None))


def step_of(run, step):
    return runs.step_folder(run, step)


def stored(run):
    """Each distinct file or object, by what tells it from a rewritten one, with its name."""

    def identity(name):
        if run.remote:
            return name, run.revision(name)
        status = os.stat(f"{run}/{name}")
        return status.st_ino, status.st_mtime_ns

    return {identity(name): name for name in run.files("") if not name.startswith(claim.NAME)}


def copies_written(run, manager, step, tree):
    """Save, and return the bytes that are new in the storage, in copies of `BASE`."""
    before = stored(run)
    manager.save(step, tree)
    manager.wait()
    size = sum(len(run.read(name)) for identity, name in stored(run).items() if identity not in before)
    return round(size / BASE.nbytes, 1)


def settled(run, tree, **options):
    """A manager that has saved steps 0 to 3, the last of which reused what it could."""
    manager = ml.CheckpointManager(str(run), **options)
    for step in (0, 1, 2, 3):
        manager.save(step, tree)
    manager.wait()
    return manager


def resuming(run, **options):
    manager = ml.CheckpointManager(str(run), **options)
    manager.restore()
    return manager


def assert_whole(run, step, expected):
    assert examine.find_problems(step_of(run, step)) == []
    assert_same(ml.restore(str(step_of(run, step))), expected)


def first_chunk(run, step):
    entry = manifest.load(step_of(run, step)).by_path()["base"]
    return entry.home(step_of(run, step)), entry.chunk_file((0, 0))


def download(run, prefix, destination):
    for name in run.files(prefix):
        Folder(destination).write(name, run.read(name))


def adapt(state, batch):
    gradient = jax.grad(lambda bias: ((batch @ state["base"] + bias) ** 2).mean())(state["bias"])
    return state | {"bias": state["bias"] - gradient}, {}


def new_loop(mesh, base=BASE):
    return ml.Loop(adapt, {"base": base, "bias": np.zeros(256, np.float32)}, mesh=ml.Mesh(mesh))


@pytest.mark.slow
def test_frozen_weights_are_neither_fetched_nor_written_again_even_after_a_resume(run, monkeypatch):
    fetched, device_tiles = [], sources._device_tiles

    def counted(buffer, shape, rounds):
        fetched.append(shape)
        yield from device_tiles(buffer, shape, rounds)

    monkeypatch.setattr(sources, "_device_tiles", counted)
    loop, written, states = new_loop("data:4"), [], {}
    with ml.CheckpointManager(str(run), keep=2) as manager:
        for step in range(1, 6):
            loop.step(noise(4, 128, seed=step))
            written.append(copies_written(run, manager, step, loop))
            states[step] = loop.state
    assert written == [1, 1, run.remote, 0, 0] and fetched.count(BASE.shape) == 2 + run.remote
    assert runs.steps(run) == [4, 5] and len(manifest.shared_places(run)) == 2 * run.remote
    for step in (4, 5):
        assert_whole(run, step, states[step])
    assert json.loads(step_of(run, 5).read(manifest.NAME))["version"] == 1 + run.remote

    resumed = new_loop("data:3", base=BASE * 0)
    with ml.CheckpointManager(str(run), keep=2) as manager:
        manager.restore(resumed)
        resumed.step(noise(3, 128))
        assert copies_written(run, manager, 6, resumed) == 0
    assert_whole(run, 6, {"base": BASE, "bias": resumed.state["bias"]})


def test_the_commands_work_on_a_step_that_shares(run, tmp_path):
    settled(run, {"base": variable()})
    ml.save(tmp_path / "plain", {"base": BASE})
    step = str(step_of(run, 3))
    assert command("verify", str(run), "--json")["ok"]
    assert Folder(command("ls", step, "--json")["arrays"][0]["zarr"]).has("zarr.json")
    assert command("diff", step, tmp_path / "plain", "--json")["equal"]
    command("convert", step, tmp_path / "w.safetensors")
    assert command("diff", tmp_path / "w.safetensors", tmp_path / "plain", "--json")["equal"]


def test_every_write_is_saved_and_a_change_of_layout_is_none(run, tmp_path):
    base = variable()
    tree = {"base": base}
    ml.save(tmp_path / "other", {"base": -BASE})
    manager = settled(run, tree, keep=1)
    base.relayout((None, "data"))
    assert copies_written(run, manager, 4, tree) == 0
    assert_whole(run, 4, {"base": BASE})
    writes = [
        lambda: base.assign(BASE * 2),
        lambda: base.assign_add(BASE),
        lambda: base.scatter_update(np.array([3]), BASE[:1]),
        lambda: ml.replicate(lambda: base.assign(base.value + 1), mesh=ml.Mesh("data:2"))(),
        lambda: base.restore(tmp_path / "other", "base"),
    ]
    for step, write in enumerate(writes, 3):
        write()
        assert copies_written(run, manager, 2 * step, tree) == 1
        assert_whole(run, 2 * step, {"base": base.value})
        assert not manifest.shared_places(run)
        assert copies_written(run, manager, 2 * step + 1, tree) == run.remote


@on_disk
def test_arrays_are_known_by_identity_and_numpy_arrays_never(run):
    keys = jax.random.split(jax.random.key(0), BASE.size // 2)
    tree = {"base": split(BASE, "data:2", "data"), "host": BASE.copy(), "keys": keys}
    manager = settled(run, tree)
    tree["host"] += 1
    assert copies_written(run, manager, 4, tree) == 1
    for step in range(5, 9):
        del tree["base"]  # Its successor may get its address.
        tree["base"] = split(BASE + step, "data:2", "data")
        assert copies_written(run, manager, step, tree) == 2
    assert_whole(run, 8, {"base": BASE + 8, "host": BASE + 1, "keys": jax.random.key_data(keys)})
    assert copies_written(run, manager, 9, manager.restore(tree).state) == 2  # The second copy of `base`.


@on_disk
@pytest.mark.parametrize("holder", [lambda x: x, ml.Variable, lambda x: idle_loop(x, "data:1")])
def test_a_change_through_memory_that_numpy_shares_is_saved(run, holder):
    raw = np.zeros(BASE.size + 16, np.float32)
    host = raw[-raw.ctypes.data % 64 // 4 :][: BASE.size]  # Aligned, so that the device does not copy it.
    held = holder(jax.device_put(host))
    manager = settled(run, held)
    host += 1
    copies_written(run, manager, 4, held)
    np.testing.assert_array_equal(*ml.restore(str(run)).values(), np.asarray(getattr(held, "state", held)))


@pytest.mark.parametrize("options", [{}, {"keep": 2}, {"keep": 1, "keep_every": 3}])
@pytest.mark.parametrize("run", ["disk", "gs"], indirect=True)
@pytest.mark.filterwarnings("ignore:skipping the checkpoint")
def test_no_one_file_is_needed_by_every_step_that_is_kept(run, options):
    tree, manager = {"base": variable()}, ml.CheckpointManager(str(run), **options)
    for step in range(1, 9):
        if step == 6:
            tree, manager = {"base": variable(0 * BASE)}, ml.CheckpointManager(str(run), **options)
            manager.restore(tree)
        copies_written(run, manager, step, tree)
        files = [home.identity(name) for home, name in (first_chunk(run, kept) for kept in runs.steps(run))]
        assert len(set(files)) >= min(2, len(files))
    home, name = first_chunk(run, 8)
    home.write(name, b"") if run.remote else flip(Path(str(home), name))
    assert_same(ml.restore(str(run)), {"base": BASE})


def test_another_dtype_is_written_again(run):
    tree = {"base": variable()}
    settled(run, tree, dtype="bfloat16")
    assert copies_written(run, resuming(run), 4, tree) == 1
    assert_whole(run, 4, {"base": BASE})
    assert copies_written(run, resuming(run, dtype="bfloat16"), 5, tree) == 0.5


@on_disk
def test_a_leaf_restored_into_a_wider_dtype_is_written_again(run):
    settled(run, {"base": variable(BASE.astype(np.float16))})
    tree, manager = {"base": variable()}, ml.CheckpointManager(str(run))
    manager.restore(tree)
    assert copies_written(run, manager, 4, tree) == 1
    assert_whole(run, 4, {"base": BASE.astype(np.float16).astype(np.float32)})


def test_steps_stay_apart_when_little_would_be_saved(run):
    tree = {"base": variable(), "host": np.zeros(10 * BASE.size, np.float32)}
    assert copies_written(run, settled(run, tree), 4, tree) == 11
    assert not manifest.shared_places(run)


def test_a_step_that_is_saved_twice_needs_no_other(run):
    tree, manager = {"base": variable()}, ml.CheckpointManager(str(run))
    assert [copies_written(run, manager, 1, tree) for _ in range(2)] == [1, run.remote]
    assert not manifest.shared_places(run)
    assert_whole(run, 1, {"base": BASE})


def test_any_step_may_be_deleted(run):
    tree = {"base": variable()}
    manager = settled(run, tree)
    for step in (1, 2):
        run.delete_subfolder(f"step-{step:08d}")
    assert_whole(run, 3, {"base": BASE})
    run.delete_subfolder("step-00000003")
    assert copies_written(run, manager, 4, tree) == (not run.remote)
    assert_whole(run, 4, {"base": BASE})


@on_disk
def test_a_step_copied_from_a_disk_is_whole(run, tmp_path):
    settled(run, {"base": variable()})
    shutil.copytree(str(step_of(run, 3)), tmp_path / "best")
    shutil.rmtree(str(run))
    assert_same(ml.restore(tmp_path / "best"), {"base": BASE})


@in_stores
def test_a_step_copied_from_a_store_says_what_it_lacks(run, tmp_path):
    settled(run, {"base": variable(), "n": 1})
    copy = tmp_path / "copy"
    download(run, "step-00000003/", copy)
    assert not command("verify", copy, "--json", status=1)["ok"]
    for use in (ml.restore, lambda step: command("ls", step)):
        with pytest.raises(ml.CheckpointError, match="copy the run's shared/ folder"):
            use(copy / "step-00000003")
    with pytest.warns(RuntimeWarning), pytest.raises(ml.CheckpointError, match="shared/"):
        ml.CheckpointManager(copy).latest()
    assert ml.restore(copy, {"n": 0}, partial=True) == {"n": 1}

    download(run, "shared/", copy)
    shutil.copytree(copy / "step-00000003", copy / "best")
    with pytest.raises(ml.CheckpointError, match="not named as a step"):
        ml.restore(copy / "best")
    tree, manager = {"base": variable(BASE * 0), "n": 0}, ml.CheckpointManager(copy, keep=1)
    manager.restore(tree)
    assert copies_written(Folder(copy), manager, 4, tree) == 0
    shutil.rmtree(copy / "shared")
    assert_whole(Folder(copy), 4, {"base": BASE, "n": 0})


def test_damage_is_not_handed_on(run):
    tree = {"base": variable()}
    manager = settled(run, tree)
    home, name = first_chunk(run, 2)
    if run.remote:
        home.write(name, home.read(name)[::-1])
    else:
        file = Path(str(home), name)
        before = file.stat()
        flip(file, -1)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.warns(RuntimeWarning, match="Check the earlier steps"):
        assert copies_written(run, manager, 4, tree) == 1
    assert examine.find_problems(step_of(run, 2))
    assert copies_written(run, manager, 5, tree) == 0
    for step in (4, 5):
        assert_whole(run, step, {"base": BASE})


@on_disk
def test_damage_to_a_leaf_that_has_since_been_donated_fails_the_save(run, monkeypatch):
    base = variable()
    manager = settled(run, {"base": base})
    flip(chunks(Path(str(step_of(run, 2))), "base")[0])
    go, read = threading.Event(), StoredArray.read_chunk
    monkeypatch.setattr(StoredArray, "read_chunk", lambda *args: go.wait(60) and read(*args))
    manager.save(4, {"base": base})
    base.assign_add(BASE)
    with pytest.warns(RuntimeWarning), pytest.raises(ml.CheckpointError, match=r"'base'.*Save again"):
        go.set()
        manager.wait()
    assert runs.steps(run) == [1, 2, 3]
    assert copies_written(run, manager, 4, {"base": base}) == 1
    assert_whole(run, 4, {"base": BASE * 2})


@on_disk
@pytest.mark.parametrize(("code", "tries_again"), [(errno.EPERM, False), (errno.EMLINK, True)])
def test_where_a_link_is_refused_the_file_is_written(run, monkeypatch, code, tries_again):
    def refuse(*paths):
        raise OSError(code, os.strerror(code))

    tree = {"base": variable()}
    manager = settled(run, tree, keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", refuse)
        assert copies_written(run, manager, 4, tree) == 1
    assert_whole(run, 4, {"base": BASE})
    assert copies_written(run, manager, 5, tree) == (not tries_again)


def test_a_failed_save_costs_nothing_that_is_shared(run, monkeypatch):
    def full(*arguments):
        raise ml.CheckpointError("No space left on device")

    tree = {"base": variable(), "n": 1}
    manager = settled(run, tree, keep=1)
    with monkeypatch.context() as patch, pytest.raises(ml.CheckpointError, match="No space"):
        patch.setattr(StoredArray, "write_chunk", full)
        copies_written(run, manager, 4, tree)
    assert runs.steps(run) == [3]
    assert_whole(run, 3, {"base": BASE, "n": 1})
    assert copies_written(run, manager, 4, tree) == 0


@in_stores
def test_a_shared_array_lasts_as_long_as_any_step_refers_to_it(run):
    settled(run, {"base": variable()}, keep=2)
    run.write("shared/notes.txt", b"mine")
    run.write("shared/arrays-0123456789abcdef/0/c.0", b"left by a save that was killed")
    with resuming(run, keep=2) as manager:
        manager.save(4, {"n": 4})
        manager.wait()
        assert len(manifest.shared_places(run)) == 1
        assert_whole(run, 3, {"base": BASE})
        manager.save(5, {"n": 5})
    assert run.files("shared/") == ["shared/notes.txt"]


@in_mock
@pytest.mark.parametrize("keep", [None, 1])
def test_a_store_is_asked_the_same_at_each_save_and_no_chunk_is_fetched(run, gcs_server, monkeypatch, keep):
    tree, counts = {"base": variable()}, []
    manager = settled(run, tree, keep=keep)
    copies_written(run, manager, 4, tree)  # Each copy is read once.
    monkeypatch.delattr(StoredArray, "read_chunk")
    for step in range(5, 11):
        gcs_server.requests.clear()
        manager.save(step, tree)
        manager.wait()
        counts.append(Counter(method for method, name in gcs_server.requests if not name.endswith(claim.NAME)))
    assert counts[1] == counts[-1]


@in_mock
def test_whenever_a_job_is_killed_each_committed_step_in_a_store_is_whole(run, gcs_server, monkeypatch):
    moments = []

    class Recorded(dict):
        def __setitem__(self, *item):
            super().__setitem__(*item)
            moments.append(self.copy())

        def pop(self, *key):
            moments.append(self.copy())
            return super().pop(*key)

    monkeypatch.setattr(gcs_server, "objects", Recorded())
    with ml.CheckpointManager(str(run), keep=1) as manager:
        for first in (0, 3):
            tree = {"base": variable(BASE + first)}
            for step in range(first, first + 3):
                manager.save(step, tree)
    newest = []
    for gcs_server.objects in moments:
        committed = [step for step in runs.steps(run) if step_of(run, step).has(manifest.NAME)]
        for step in committed:
            assert_same(ml.restore(str(step_of(run, step))), {"base": BASE + step // 3 * 3})
        newest.append(max(committed, default=-1))
    assert newest == sorted(newest) and set(newest) == set(range(-1, 6))


@pytest.mark.slow
@pytest.mark.processes
@in_stores
def test_two_processes_share_arrays_in_a_store(run):
    program = """
import sys, numpy as np, meshloom as ml
ml.initialize(cpu_devices=1)
base = ml.Variable(np.arange(40_001, dtype="f4"), mesh=ml.Mesh("data:2"), layout=("data",))
for steps in (1, 2, 3), (4, 5):
    with ml.CheckpointManager(sys.argv[1], keep=2) as manager:
        manager.restore({"base": base, "step": 0})
        for step in steps:
            manager.save(step, {"base": base, "step": step})
"""
    done = launch("-n", 2, "--", sys.executable, "-c", program, str(run))
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(manifest.shared_places(run)) == 2 and len(run.files("shared/")) == 6
    for step in (4, 5):
        assert_whole(run, step, {"base": np.arange(40_001, dtype="f4"), "step": step})
