"""Find the snapshots that are whole, and read each chunk from the nearest host that has it undamaged."""

import os
import threading
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO, TypedDict

import numpy as np

from meshloom._checkpoint.errors import CheckpointError, DamagedError
from meshloom._checkpoint.format import grid, manifest
from meshloom._checkpoint.format.arrays import ChunkReader, as_bytes, digest
from meshloom._checkpoint.format.manifest import Entry
from meshloom._checkpoint.io.contents import Contents, Wanted
from meshloom._checkpoint.io.parallel import run_all
from meshloom._cluster.recovery.shelf import Part, Record, Shelf
from meshloom._cluster.recovery.shelf_calls import DistantShelf

Shelves = dict[int, Shelf | DistantShelf]
"""By the index of each host."""


class Located(TypedDict):
    record: Record
    holders: list[list[int]]
    """For each rank that wrote a part, the hosts that have it."""


def locate(shelves: Shelves, run: str) -> list[Located]:
    """Newest first."""
    listings: dict[int, tuple[Record | None, list[Part]]] = {}

    def ask(host: int) -> None:
        try:
            listings[host] = shelves[host].listing(run)
        except OSError as error:  # It may have the newest.
            raise CheckpointError(f"cannot ask host {host} for its snapshots: {error}") from None

    run_all([partial(ask, host) for host in shelves], min(len(shelves), 32))
    records = {record["snapshot"]: record for record, _ in listings.values() if record}
    found = {name: Located(record=r, holders=[[] for _ in range(r["ranks"])]) for name, r in records.items()}
    for host, (_, parts) in sorted(listings.items()):
        for part in parts:
            if part.snapshot in found:
                found[part.snapshot]["holders"][part.rank].append(host)
    return sorted(found.values(), key=lambda located: located["record"]["order"], reverse=True)


class SnapshotContents(Contents):
    def __init__(self, located: Located, run: str, shelves: Shelves, own: int) -> None:
        record, self._holders = located["record"], located["holders"]
        place = f"the snapshot of step {record['step']}"
        if not all(self._holders):
            raise DamagedError(f"the part of rank {self._holders.index([])} was lost, and its copy too")
        self.manifest = manifest.decode(record["manifest"].encode(), place)
        super().__init__(place, self.manifest.by_path(), threads=4)
        self._run, self._name, self._shelves, self._own = run, record["snapshot"], shelves, own
        self._places = dict(zip((e.folder for e in self.manifest.arrays), self.manifest.extra["places"], strict=True))
        self._files: dict[Part, BinaryIO] = {}
        self._links: dict[tuple[int, int], Any] = {}
        self._opened, self._lock = ExitStack(), threading.Lock()

    def read(self, wanted: Wanted) -> list[Any]:
        with self._opened:
            self._files, self._links = {}, {}
            return super().read(wanted)

    def _reader(self, entry: Entry) -> ChunkReader:
        def read_chunk(position: grid.Position) -> np.ndarray:
            rank, offset = self._places[entry.folder][number := entry.number(position)]
            values = np.empty([part.stop - part.start for part in entry.box(position)], entry.stored)
            failure = None
            for host in sorted(self._holders[rank], key=lambda host: host != self._own):
                try:
                    self._fetch(host, Part(self._run, self._name, rank), offset, as_bytes(values))
                except OSError as error:
                    failure = CheckpointError(f"cannot fetch {self.place} from host {host}: {error}")
                    continue
                if digest(values) == entry.digests[number]:
                    return values
            raise failure or DamagedError(f"array {entry.paths[0]!r} does not match its digest on any host")

        return read_chunk

    def _fetch(self, host: int, part: Part, offset: int, into: memoryview) -> None:
        shelf = self._shelves[host]
        if host == self._own:
            with self._lock:
                if part not in self._files:
                    self._files[part] = self._opened.enter_context(shelf.open(part))
            os.preadv(self._files[part].fileno(), [into], offset)
            return
        assert isinstance(shelf, DistantShelf)
        key = host, threading.get_ident()
        link = self._links.pop(key, None) or self._opened.enter_context(shelf.link())
        shelf.read(link, part, offset, into)
        self._links[key] = link  # Only one whose call has ended is used again.

    def _digests(self, entry: Entry) -> list[str]:
        return entry.digests
