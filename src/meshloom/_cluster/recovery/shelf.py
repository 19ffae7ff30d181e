"""The memory that a launcher keeps for its ranks: the parts of snapshots, and small things such as programs.

A part is a file in memory that has no name. So only those who are handed it can open it, and the system frees it when
they have ended, however they end. It is put on the shelf only once it is whole, and changes again only once it
has been replaced: new memory takes longer to get than to fill.
"""

import ctypes
import os
import sys
import tempfile
import threading
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple, TypedDict

_CLOSE_ON_EXEC = 1
_MOST_RUNS = 4
_MOST_NOTED_BYTES = 1 << 30


class Part(NamedTuple):
    run: str
    snapshot: str
    rank: int


class Record(TypedDict):
    """It exists only once every part has been shelved and copied."""

    snapshot: str
    step: int
    ranks: int
    order: list[int]
    """Greater for a later one."""
    passed: list[str]
    """The checksums of the steps on disk that have numbers as high, but were saved earlier."""
    manifest: str


def new_file() -> BinaryIO:
    if sys.platform != "linux":
        return tempfile.TemporaryFile(buffering=0)
    # Builds of Python for old systems, such as conda's, lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"meshloom-snapshot", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.fchmod(descriptor, 0o600)
    return open(descriptor, "r+b", buffering=0)


def write_at(file: BinaryIO, data: Any, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(file.fileno(), view, offset)
        view, offset = view[count:], offset + count


class Shelf:
    """For each run it holds one whole snapshot, and the next one or the memory for it."""

    def __init__(self) -> None:
        self._files: dict[Part, BinaryIO] = {}
        self._blanks: list[BinaryIO] = []
        self._records: OrderedDict[str, Record | None] = OrderedDict()
        self._notes: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.RLock()

    def blank(self) -> BinaryIO:
        """A file to write a part into, of any length."""
        with self._lock:
            return self._blanks.pop() if self._blanks else new_file()

    def blank_bytes(self) -> int:
        with self._lock:
            return sum(os.fstat(file.fileno()).st_size for file in self._blanks)

    def add(self, part: Part, file: BinaryIO) -> None:
        with self._lock:
            record = self._records.setdefault(part.run, None)
            self._records.move_to_end(part.run)
            self._keep_only(part.run, part.snapshot, record and record["snapshot"])
            self._files[part] = _duplicate(file)
            if len(self._records) > _MOST_RUNS:
                self._keep_only(self._records.popitem(last=False)[0])

    def commit(self, run: str, record: Record) -> None:
        with self._lock:
            self._records[run] = record
            self._drop_blanks()
            self._keep_only(run, record["snapshot"])

    def discard(self, run: str, from_step: int) -> None:
        with self._lock:
            if (record := self._records.get(run)) and record["step"] >= from_step:
                del self._records[run]
                self._keep_only(run)

    def listing(self, run: str) -> tuple[Record | None, list[Part]]:
        with self._lock:
            return self._records.get(run), [part for part in self._files if part.run == run]

    def open(self, part: Part) -> BinaryIO:
        with self._lock:
            if part not in self._files:
                raise FileNotFoundError(f"the part of rank {part.rank} is no longer kept")
            return _duplicate(self._files[part])

    def note(self, name: str, data: bytes) -> None:
        with self._lock:
            self._notes[name] = data
            self._notes.move_to_end(name)
            while sum(map(len, self._notes.values())) > _MOST_NOTED_BYTES:
                self._notes.popitem(last=False)

    def noted(self, name: str) -> bytes:
        """Empty if there is none."""
        with self._lock:
            if name in self._notes:
                self._notes.move_to_end(name)
            return self._notes.get(name, b"")

    def __del__(self) -> None:
        for file in (*self._files.values(), *self._blanks):
            file.close()

    def _drop_blanks(self) -> None:
        while self._blanks:
            self._blanks.pop().close()

    def _keep_only(self, run: str, *snapshots: str | None) -> None:
        for part in [part for part in self._files if part.run == run and part.snapshot not in snapshots]:
            self._blanks.append(self._files.pop(part))


def _duplicate(file: BinaryIO) -> BinaryIO:
    return open(os.dup(file.fileno()), "r+b", buffering=0)
