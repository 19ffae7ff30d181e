"""`gs://` against a mock on loopback, which also counts the requests."""

import json
from collections import Counter
from pathlib import Path

import pytest
from checkpoint_helpers import assert_same, command, noise

import meshloom as ml
from meshloom._checkpoint.io import claim, store
from meshloom._checkpoint.io.store import Folder


@pytest.fixture
def url(gs_url):
    return gs_url


def test_a_run_is_pruned_and_falls_back(url):
    with ml.CheckpointManager(url, keep=2) as manager:
        for step in range(1, 5):
            manager.save(step, {"w": noise(4, seed=step)})
    run = Folder(url)
    assert {file.partition("/")[0] for file in run.files("")} == {"step-00000003", "step-00000004"}
    run.delete_file(next(name for name in run.files("step-00000004/") if "/c." in name))
    with pytest.warns(RuntimeWarning):
        assert_same(manager.restore().state, {"w": noise(4, seed=3)})


def test_a_url_that_went_through_pathlib_is_still_the_store(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ml.save(Path(url) / "one", {"n": 1})
    with ml.CheckpointManager(Path(url) / "run") as manager:
        manager.save(2, {"n": 2})
    assert (ml.restore(f"{url}/one")["n"], ml.restore(f"{url}/run")["n"]) == (1, 2)
    assert command("diff", Path(url) / "one", f"{url}/one", "--json")["equal"]
    with pytest.raises(ml.CheckpointError, match="local paths only"):
        command("convert", f"{url}/one", Path(url) / "w.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("keep", [None, 2, 100])
def test_requests_do_not_grow_with_the_run(url, gcs_server, keep):
    counts = []
    with ml.CheckpointManager(url, keep=keep) as manager:
        for step in range(12):
            gcs_server.requests.clear()
            manager.save(step, {"w": noise(4)})
            manager.wait()
            # The claim is renewed by the clock.
            counts.append(Counter(method for method, name in gcs_server.requests if not name.endswith(claim.NAME)))
    assert counts[3] == counts[11] and counts[3]["POST"] == 3


@pytest.mark.filterwarnings("ignore:skipping the checkpoint")
def test_an_unfinished_save_of_an_earlier_job_is_removed(url):
    run = Folder(url)
    for step in (1, 2, 3):
        with ml.CheckpointManager(url, keep=None) as manager:
            manager.restore()
            manager.save(step, {"n": step})
        run.delete_file("step-00000002/manifest.json")
    assert run.subfolders("step-") == ["step-00000001", "step-00000003"]


def test_one_job_at_a_time_writes_to_a_store(url, monkeypatch):
    monkeypatch.setattr(claim, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(claim, "_LAPSE_SECONDS", 240)
    other = claim.Claim(Folder(url))
    with ml.CheckpointManager(url) as manager:
        with pytest.raises(ml.CheckpointError, match="another job is writing to gs://"):
            manager.save(1, {"n": 1})
        other.release()
        # What a job that was killed on another machine leaves.
        Folder(url).write(claim.NAME, json.dumps({"host": "gone", "pid": 1, "id": "x"}).encode())
        monkeypatch.setattr(claim, "_LAPSE_SECONDS", 0.1)
        manager.save(2, {"n": 2})
    assert Folder(url).subfolders("step-") == ["step-00000002"]


def test_a_foreign_run_and_a_huge_manifest_are_refused(url, monkeypatch):
    Folder(url).write("orbax/10/_CHECKPOINT_METADATA", b"{}")
    with pytest.raises(ml.CheckpointError, match="Orbax"):
        ml.CheckpointManager(f"{url}/orbax").restore()
    ml.save(f"{url}/large", {"n": 1})
    monkeypatch.setattr(store, "MOST_FILE_BYTES", 100)
    with pytest.raises(ml.CheckpointError, match="over the limit of 100 B"):
        ml.restore(f"{url}/large")
