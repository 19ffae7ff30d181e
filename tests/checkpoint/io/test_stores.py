"""The commit protocol in both kinds of object store."""

import pytest
from checkpoint_helpers import assert_same, command, noise, split

import meshloom as ml
from meshloom._checkpoint.format import manifest
from meshloom._checkpoint.io import claim
from meshloom._checkpoint.io.store import Folder


@pytest.fixture(params=["gs", pytest.param("s3", marks=[pytest.mark.processes, pytest.mark.slow])])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


def test_save_overwrite_and_restore_on_another_mesh(url):
    ml.save(url, {"old": 1})
    Folder(url).write("notes.txt", b"mine")
    ml.save(url, {"a b/é": split(noise(8, 6), "data:4", "data"), "n": 3})
    like = {"a b/é": split(noise(8, 6, seed=1), "data:3", None, "data"), "n": 0}
    assert_same(ml.restore(url, like), {"a b/é": noise(8, 6), "n": 3})
    assert len(manifest.generations(Folder(url))) == 1 and Folder(url).read("notes.txt") == b"mine"
    assert len(Folder(url).files("")) == 2 + (1 + 4) + (1 + 1)
    assert command("verify", url, "--json")["ok"]
    with pytest.raises(ml.CheckpointError, match="no checkpoint at"):
        ml.restore(url + "-absent")


def test_a_short_last_chunk_is_written(url):
    ml.save(url, {"w": ml.Variable(noise(7), mesh=ml.Mesh("data:2"), layout=("data",))})
    assert_same(ml.restore(url), {"w": noise(7)})


def test_a_second_job_is_refused(url, monkeypatch):
    monkeypatch.setattr(claim, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(claim, "_LAPSE_SECONDS", 240)
    other = claim.Claim(Folder(url))
    with ml.CheckpointManager(url) as manager:
        with pytest.raises(ml.CheckpointError, match=f"another job is writing to {url}"):
            manager.save(1, {"n": 1})
        other.release()
        manager.save(2, {"n": 2})
    assert {file.partition("/")[0] for file in Folder(url).files("")} == {"step-00000002"}


def test_a_run_is_pruned_and_falls_back(url):
    with ml.CheckpointManager(f"{url}/checkpoints", keep=3) as manager:
        for step in range(1, 5):
            manager.save(step, {"w": split(noise(4, seed=step), "data:2", "data")})
    run = Folder(f"{url}/checkpoints")
    assert run.subfolders("step-") == ["step-00000002", "step-00000003", "step-00000004"]
    (run / "step-00000004").delete_file("manifest.json")
    first, second = [name for name in sorted(run.files("step-00000003/")) if "/c." in name]
    run.write(first, run.read(second))
    with pytest.warns(RuntimeWarning) as caught:
        assert manager.restore().step == 2
    assert len(caught) == 2
    assert not command("verify", url, "--json", status=1)["ok"]
