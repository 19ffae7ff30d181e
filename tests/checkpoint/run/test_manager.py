import resource
import shutil
import signal
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from checkpoint_helpers import assert_same, chunks, edit_manifest, flip, noise, split

import meshloom as ml
from meshloom._base.signals import caught_signals
from meshloom._checkpoint.format.arrays import StoredArray


def state(step):
    return {"w": noise(4, seed=step)}


def save_steps(run, *steps, keep=3):
    with ml.CheckpointManager(run, keep=keep) as manager:
        if any(Path(run).glob("step-*/manifest.json")):
            manager.restore()
        for step in steps:
            manager.save(step, state(step), position=step * 8, extra={"loss": np.float32(0.5)})


def present(run):
    return sorted(int(folder.name[5:]) for folder in run.glob("step-*"))


@contextmanager
def full_disk():
    """Limits the size of files, and gives a state that exceeds it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        yield {"w": np.ones(6 << 20, np.uint8)}
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_keeps_the_last_and_resumes_from_the_newest(tmp_path):
    manager = ml.CheckpointManager(tmp_path / "checkpoints")
    assert manager.latest() is None and manager.restore(state(0)) is None
    save_steps(tmp_path / "checkpoints", 0, 9, 10, 100, keep=2)
    assert present(tmp_path / "checkpoints") == [10, 100]
    for saved in (manager.latest(), manager.restore(state(0))):
        assert (saved.step, saved.position, saved.extra) == (100, 800, {"loss": 0.5})
    for restored in (saved.state, manager.restore().state, ml.restore(tmp_path), ml.restore(saved.path)):
        assert_same(restored, state(100))


def test_training_goes_on_and_donates_while_a_save_is_written(tmp_path, monkeypatch):
    go, write = threading.Event(), StoredArray.write_chunk
    monkeypatch.setattr(StoredArray, "write_chunk", lambda *args: go.wait(60) and write(*args))
    tree, position = {"device": split(noise(64, 64), "data:2", "data"), "host": noise(3)}, [1]
    with ml.CheckpointManager(tmp_path) as manager:
        manager.save(1, tree, position=position)
        jax.jit(lambda x: x + 1, donate_argnums=0)(tree["device"]).block_until_ready()
        tree["host"] += 1
        position[0] = 2
        assert not list(tmp_path.rglob("manifest.json"))
        go.set()
    assert tree["device"].is_deleted()
    assert_same(ml.restore(tmp_path), {"device": noise(64, 64), "host": noise(3)})
    assert manager.latest().position == [1]


def test_falls_back_with_a_warning_for_each_step_that_is_not_whole(tmp_path):
    save_steps(tmp_path, 10, 20, 30, 40, keep=None)
    flip(chunks(tmp_path / "step-00000020", "w")[0])
    flip(tmp_path / "step-00000030" / "manifest.json", 100)
    (tmp_path / "step-00000040" / "manifest.json").unlink()
    manager = ml.CheckpointManager(tmp_path, keep=2)
    for restore in (lambda: manager.restore(state(0)).state, lambda: ml.restore(tmp_path)):
        with pytest.warns(RuntimeWarning) as caught:
            assert_same(restore(), state(10))
        assert [f"{step:08d}" in str(w.message) for step, w in zip((40, 30, 20), caught, strict=True)] == [True] * 3
    # The damaged steps must not push the only good one out.
    manager.save(45, state(45))
    manager.wait()
    assert present(tmp_path) == [10, 45]
    manager.save(50, state(50))
    manager.wait()
    assert present(tmp_path) == [45, 50]


def test_steps_below_and_at_an_interrupted_one_can_be_saved(tmp_path):
    save_steps(tmp_path, 10, 20)
    (tmp_path / "step-00000020" / "manifest.json").unlink()
    for step in (15, 20):
        save_steps(tmp_path, step, keep=1)
        assert_same(ml.restore(tmp_path / f"step-{step:08d}"), state(step))
    assert present(tmp_path) == [20] and len(list(tmp_path.rglob("zarr.json"))) == 1


def test_a_run_with_only_damaged_steps_does_not_start_afresh(tmp_path):
    save_steps(tmp_path, 1)
    chunks(tmp_path / "step-00000001", "w")[0].unlink()
    with (
        pytest.warns(RuntimeWarning),
        pytest.raises(ml.CheckpointError, match=r"no checkpoint in .* is whole"),
    ):
        ml.CheckpointManager(tmp_path).restore(state(0))
    (tmp_path / "step-00000001" / "manifest.json").unlink()
    with pytest.warns(RuntimeWarning, match="interrupted"):
        assert ml.CheckpointManager(tmp_path).restore(state(0)) is None


def test_another_model_or_a_newer_format_is_not_damage(tmp_path):
    save_steps(tmp_path, 1)
    with ml.CheckpointManager(tmp_path) as manager:
        manager.restore()
        manager.save(2, {"other": 1})
        with pytest.raises(ml.CheckpointError, match="'w': missing"):
            manager.restore(state(0))
        edit_manifest(tmp_path / "step-00000002", lambda content: content.update(version=3))
        with pytest.raises(ml.CheckpointError, match="Upgrade"):
            manager.restore(state(0))


@pytest.mark.filterwarnings("ignore:skipping the checkpoint")
def test_deletes_nothing_that_it_did_not_write(tmp_path):
    save_steps(tmp_path, 1)
    mine = [tmp_path / name for name in ("log", "step-00000001/notes", "step-00000002/manifest.json", "step-3/x")]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("{}")
    ml.save(tmp_path / "step-00000003", state(3))
    shutil.copytree(tmp_path / "step-00000001", tmp_path / "best")
    (tmp_path / "step-00000000").symlink_to(tmp_path / "best")
    save_steps(tmp_path, 4, 5, keep=1)
    assert all(file.read_text() == "{}" for file in mine)
    assert_same(ml.restore(tmp_path / "step-00000003"), state(3))
    assert_same(ml.restore(tmp_path / "best"), state(1))
    assert [file.name for file in (tmp_path / "step-00000001").iterdir()] == ["notes"]
    with pytest.raises(ml.CheckpointError, match="something else wrote"):
        save_steps(tmp_path, 3)


@pytest.mark.parametrize("notice", [lambda m: m.wait(), lambda m: m.save(3, state(3)), lambda m: m.__exit__()])
def test_a_background_failure_is_raised_and_loses_nothing(tmp_path, notice):
    save_steps(tmp_path, 1)
    manager = ml.CheckpointManager(tmp_path, keep=1)
    manager.restore()
    with full_disk() as large:
        manager.save(2, large)
        with pytest.raises(ml.CheckpointError, match=r"step 2 failed.*'w'.*too large"):
            notice(manager)
    assert present(tmp_path) == [1] and manager.restore(state(0)).step == 1
    manager.save(2, state(2))
    assert manager.restore(state(0)).step == 2


def test_a_failed_overwrite_leaves_the_old_checkpoint(tmp_path):
    ml.save(tmp_path, state(1))
    before = sorted(tmp_path.rglob("*"))
    with full_disk() as large, pytest.raises(ml.CheckpointError, match="too large"):
        ml.save(tmp_path, large)
    assert sorted(tmp_path.rglob("*")) == before
    assert_same(ml.restore(tmp_path), state(1))


def test_bad_arguments(tmp_path):
    with pytest.raises(ml.CheckpointError, match="keep"):
        ml.CheckpointManager(tmp_path, keep=0)
    manager = ml.CheckpointManager(tmp_path)
    for step in (-1, 1.5):
        with pytest.raises(ml.CheckpointError, match="step must be"):
            manager.save(step, state(0))
    with pytest.raises(ml.CheckpointError, match=r"extra.*set"):
        manager.save(1, state(0), extra={"ids": {1}})
    assert not list(tmp_path.iterdir())


def test_a_run_and_a_single_checkpoint_do_not_share_a_folder(tmp_path):
    save_steps(tmp_path / "out" / "checkpoints", 1)
    for folder in ("out", "out/checkpoints"):
        with pytest.raises(ml.CheckpointError, match="folder of a run"):
            ml.save(tmp_path / folder, state(2))
    ml.save(tmp_path / "single", state(1))
    for folder, message in (("single", r"ml\.restore"), ("out", "are in .*out/checkpoints")):
        manager = ml.CheckpointManager(tmp_path / folder)
        for call in (manager.restore, manager.latest, partial(manager.save, 2, state(2))):
            with pytest.raises(ml.CheckpointError, match=message):
                call()
        assert_same(ml.restore(tmp_path / folder), state(1))


@pytest.mark.parametrize(
    "file",
    [
        "10/_CHECKPOINT_METADATA",
        "checkpoints/my_model_10/default/_METADATA",
        "step-00000010/_CHECKPOINT_METADATA",
        "_CHECKPOINT_METADATA",
        "checkpoint_10",
        "ckpt-3.data-00000-of-00001",
        "step-500/__0_0.distcp",
        "checkpoint-500/model.safetensors",
        "epoch=3-step=90.ckpt",
        "last.pt",
    ],
)
@pytest.mark.filterwarnings("ignore:skipping the checkpoint")
def test_the_run_of_another_library_is_not_taken_for_a_new_one(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    manager = ml.CheckpointManager(tmp_path)
    for call in (manager.latest, partial(manager.restore, state(0))):
        with pytest.raises(ml.CheckpointError, match=f"'{file}' looks like one from"):
            call()
    save_steps(tmp_path, 11)
    assert manager.restore(state(0)).step == 11 and (tmp_path / file).exists()


def test_logs_data_and_starting_weights_leave_a_run_new(tmp_path):
    for file in ("model.py", "2024/log.txt", "data/part-1.npz", "shard-1.bin", "init.pt", "pretrained/_METADATA"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    assert ml.CheckpointManager(tmp_path).restore(state(0)) is None


def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, message in (
        (Path("hdfs://host/run"), "not a local folder"),
        (Path("s3://b/run").resolve(), "as a string"),
    ):
        with pytest.raises(ml.CheckpointError, match=message):
            ml.CheckpointManager(path)
    assert not list(tmp_path.iterdir())
    ml.save(Path(f"file://{tmp_path}/local"), state(1))
    shutil.copytree(tmp_path / "local", "gs:/bucket/run")
    with pytest.raises(ml.CheckpointError, match="may mean gs://bucket/run, or the local folder"):
        ml.CheckpointManager(Path("gs://bucket/run"))
    assert_same(ml.restore(tmp_path / "gs:/bucket/run"), state(1))


@pytest.fixture
def heard():
    """The signals that reach the program's own handler."""
    with caught_signals([signal.SIGTERM]) as signals:
        yield signals


def test_a_signal_becomes_a_request_to_stop_inside_the_block(tmp_path, heard):
    with ml.CheckpointManager(tmp_path) as manager:
        assert manager.stop_requested() is None
        signal.raise_signal(signal.SIGTERM)
        assert manager.stop_requested() is manager.stop_requested() is signal.SIGTERM
    assert not heard
    signal.raise_signal(signal.SIGTERM)
    assert heard == [signal.SIGTERM]
    with pytest.raises(ml.CheckpointError, match="inside one"):
        manager.stop_requested()


def test_a_signal_that_nobody_asks_about_is_not_lost(tmp_path, heard):
    with ml.CheckpointManager(tmp_path) as manager:
        signal.raise_signal(signal.SIGTERM)
        assert len(heard) == 1 and manager.stop_requested() is None
        manager.save(1, state(1))
        signal.raise_signal(signal.SIGTERM)
        assert len(heard) == 1
    assert len(heard) == 2 and manager.latest().step == 1
