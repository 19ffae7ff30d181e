"""What a rank leaves in its launcher's folder as it goes, so that even a killed one has said how far it came."""

import json
import os
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from meshloom._cluster import environment
from meshloom._cluster.recovery import imports
from meshloom._cluster.recovery.attempt import current_attempt

PAUSE, PAUSED, SUPERSEDED = "pause", "paused", "superseded"
"""The launcher asks for the first flag. A rank raises the second when it obeys, and the third when it finds that
other hosts of its job have gone on without it."""
IMPORTS = "imports"

# The steps so far, and the times of the first and the last.
_PROGRESS = struct.Struct("qdd")


class _Writer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._steps, self._first, self._last = folder, 0, 0.0, 0.0
        self._progress = os.open(folder / "progress", os.O_WRONLY | os.O_CREAT, 0o600)

    def stepped(self, steps: int) -> None:
        self._last = time.time()
        if not self._steps:
            self._first = self._last
            (self._folder / IMPORTS).write_text(json.dumps(imports.described()))
        self._steps += steps
        os.pwrite(self._progress, _PROGRESS.pack(self._steps, self._first, self._last), 0)

    def note(self, kind: str, value: Any) -> None:
        with (self._folder / "events").open("a") as file:
            file.write(json.dumps([kind, value, self._steps, self._last - self._first]) + "\n")


@cache
def _writer() -> _Writer | None:
    """One rank speaks for its host."""
    attempt = current_attempt()
    return _Writer(Path(os.environ[environment.REPORTS])) if attempt and attempt.is_first_here else None


def stepped(steps: int) -> None:
    try:
        if writer := _writer():
            writer.stepped(steps)
    except OSError:  # A full disk is no reason to stop training.
        return


def note(kind: str, value: Any) -> None:
    """`kind` is "saved", "snapshot" or "restored", with a step; or "slow", with a sentence or None."""
    with suppress(OSError):
        if writer := _writer():
            writer.note(kind, value)


def raise_flag(name: str) -> None:
    if current_attempt():
        with suppress(OSError):
            Path(os.environ[environment.REPORTS], name).touch()


def is_raised(name: str) -> bool:
    return current_attempt() is not None and Path(os.environ[environment.REPORTS], name).exists()


@dataclass(frozen=True)
class Journal:
    """As the launcher reads it."""

    steps: int = 0
    first: float = 0
    last: float = 0
    events: list[tuple[str, Any, int, float]] = field(default_factory=list)
    """Each has its kind and value, and the steps and seconds of training before it."""


def has_stepped(folder: Path) -> bool:
    return (folder / "progress").exists() and (folder / "progress").stat().st_size == _PROGRESS.size


def read(folder: Path) -> Journal:
    progress = _PROGRESS.unpack((folder / "progress").read_bytes()) if has_stepped(folder) else (0, 0, 0)
    lines = (folder / "events").read_text().splitlines(keepends=True) if (folder / "events").exists() else []
    events = []
    for line in lines:
        with suppress(ValueError):  # A kill or a full disk has cut it short.
            events.append(json.loads(line))
    return Journal(progress[0], progress[1], progress[2], events)
