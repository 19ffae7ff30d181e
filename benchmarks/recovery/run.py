"""One job on some hosts, and what it has logged so far."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from hosts import Hosts

JOB = Path(__file__).with_name("job.py")
HANG_SECONDS = 180


class Ended(Exception):
    """A launcher has exited by itself."""


class Run:
    def __init__(self, number: int, hosts: int, parent: Path, options: str, python: str, job: str, env: dict) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        (self.folder / "events").touch()
        self._events, self._file = [], (self.folder / "events").open()
        self.hosts = Hosts(number, hosts, self.folder, options.split(), [python, JOB, *job.split()], env)

    def events(self, key: str) -> list[dict]:
        self._events += map(json.loads, self._file.readlines())
        return [event for event in self._events if key in event]

    def wait(self, condition: Callable[[], object], pause: float = 0.02) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            if any(launcher.poll() is not None for launcher in self.hosts.launchers.values()):
                raise Ended
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(pause)

    def close(self) -> None:
        self.hosts.close()
        self._file.close()


@cache
def jax_version(python: str) -> str:
    return subprocess.check_output([python, "-c", "import jax; print(jax.__version__)"], text=True).strip()
