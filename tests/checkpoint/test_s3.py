"""The commit protocol against a real S3 server: SeaweedFS, on loopback."""

import json
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack

import pytest
from checkpoint_helpers import assert_same, command, noise, split

import meshloom as ml
from meshloom._checkpoint import claim, manifest
from meshloom._checkpoint.store import Folder

pytestmark = [pytest.mark.processes, pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")]


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("s3")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "test", "secretKey": "test"}],
        "actions": ["Admin"],
    }
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    settings = ports | {
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 16,
        "volume.max": 20,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    options = [f"-{name}={value}" for name, value in settings.items()]
    with (home / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
        process = subprocess.Popen(["weed", "server", *options], cwd=home, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while not listening(ports["s3.port"]):
                assert process.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
                time.sleep(0.1)
            patch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{ports['s3.port']}")
            patch.setenv("AWS_REGION", "us-east-1")
            patch.setenv("AWS_ACCESS_KEY_ID", "test")
            patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            patch.delenv("AWS_SESSION_TOKEN", raising=False)
            yield
        finally:
            process.kill()
            process.wait()


@pytest.fixture
def url(server):
    """SeaweedFS makes the bucket at an administrator's first write."""
    Folder("s3://checkpoints").write("made", b"")
    return f"s3://checkpoints/{uuid.uuid4().hex}"


def test_save_overwrite_and_restore_on_another_mesh(url):
    ml.save(url, {"old": 1})
    Folder(url).write("notes.txt", b"mine")
    ml.save(url, {"a b/é": split(noise(8, 6), "data:4", "data"), "n": 3})
    like = {"a b/é": split(noise(8, 6, seed=1), "data:3", None, "data"), "n": 0}
    assert_same(ml.restore(url, like), {"a b/é": noise(8, 6), "n": 3})
    assert len(manifest.generations(Folder(url))) == 1 and Folder(url).read("notes.txt") == b"mine"
    assert command("verify", url, "--json")["ok"]
    with pytest.raises(ml.CheckpointError, match="no checkpoint at"):
        ml.restore(url + "-absent")


def test_a_second_job_is_refused(url, monkeypatch):
    monkeypatch.setattr(claim, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(claim, "_LAPSE_SECONDS", 240)
    other = claim.Claim(Folder(url))
    with ml.CheckpointManager(url) as manager:
        with pytest.raises(ml.CheckpointError, match="another job is writing to s3://"):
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
