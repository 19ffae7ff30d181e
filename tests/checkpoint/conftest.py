"""Object stores on loopback: a mock of Google's, which counts the requests, and SeaweedFS, a real S3 server."""

import json
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack

import pytest
from gcs_server import Server

from meshloom._checkpoint.io.store import Folder


@pytest.fixture(scope="session")
def gcs_server():
    """TensorStore reads its address once, so there is one for the whole process."""
    with Server() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSTORE_GCS_HTTP_URL", server.url)
        patch.setenv("TENSORSTORE_GCS_HTTP_VERSION", "v1")
        # With a token it looks for no credentials, and if it did, the metadata server would be the mock.
        patch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "test")
        patch.setenv("GCE_METADATA_ROOT", server.url.removeprefix("http://"))
        yield server
        server.shutdown()


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """Its address. It takes over ten seconds to start."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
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
    with (home / "log").open("w") as log:
        process = subprocess.Popen(["weed", "server", *options], cwd=home, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while not listening(ports["s3.port"]):
                assert process.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
                time.sleep(0.1)
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def s3_environment(s3_server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL_S3", s3_server)
        patch.setenv("AWS_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.delenv("AWS_SESSION_TOKEN", raising=False)
        yield


@pytest.fixture
def gs_url(gcs_server):
    return f"gs://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def s3_url(s3_environment):
    """SeaweedFS makes the bucket at an administrator's first write."""
    Folder("s3://checkpoints").write("made", b"")
    return f"s3://checkpoints/{uuid.uuid4().hex}"
