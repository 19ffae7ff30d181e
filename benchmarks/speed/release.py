"""An earlier commit of Meshloom as a peer. It is unpacked under another name, so that both run in one process."""

import importlib
import io
import subprocess
import sys
import tarfile
from pathlib import Path

from speed.settings import RELEASE


def load(folder):
    repository = Path(__file__).parents[2]
    archive = subprocess.run(
        ["git", "archive", f"{RELEASE}:src/meshloom"], cwd=repository, capture_output=True, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "released", filter="data")
    for path in folder.rglob("*.py"):
        # Its variables are renamed too, so that it opens a control channel of its own.
        path.write_text(path.read_text().replace("meshloom", "released").replace("MESHLOOM", "RELEASED"))
    sys.path.append(str(folder))
    return importlib.import_module("released")
