"""Taking one snapshot: a copy that training waits for, and then checksums and a second copy behind the next steps."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TypedDict

import jax
import numpy as np

from meshloom._checkpoint.format import manifest
from meshloom._checkpoint.format.arrays import as_bytes, digest
from meshloom._checkpoint.format.manifest import Manifest
from meshloom._checkpoint.io.draft import chunks, draft
from meshloom._checkpoint.io.parallel import Task, run_all, together
from meshloom._checkpoint.io.sources import Source
from meshloom._cluster.recovery.shelf import Part, Record, Shelf, write_at
from meshloom._cluster.recovery.shelf_calls import DistantShelf


class Lineage(TypedDict):
    base: int | None
    """The step on disk that the state last was."""
    passed: list[str]
    """As in its record."""


class Snapshot:
    def __init__(self, run: str, sources: Callable[[], Sequence[Source]], header: Manifest) -> None:
        name, self._sources, self._manifest = draft(lambda: list(map(_exact, sources())), header)
        self._part = Part(run, name, jax.process_index())
        self._chunks: list[tuple[int, int, int, int]] = []
        """For each: its array, its number, and its offset and size in the file."""

    @property
    def total_bytes(self) -> int:
        return sum(entry.stored_bytes for entry in self._manifest.arrays)

    def copy_to_host(self, shelf: Shelf | DistantShelf) -> None:
        """After this the buffers may be donated."""

        def write(values: np.ndarray, offset: int) -> None:
            write_at(self._file, as_bytes(np.ascontiguousarray(values)), offset)

        def tasks() -> Iterator[Task]:
            offset = 0
            for index, (source, entry) in enumerate(zip(self._sources, self._manifest.arrays, strict=True)):
                for position, values in chunks(source, entry):
                    self._chunks.append((index, entry.number(position), offset, values.nbytes))
                    yield partial(write, values, offset)
                    offset += values.nbytes

        def copy() -> None:
            self._file = shelf.blank()
            run_all(tasks(), threads=2)  # One fetches a tile while the other writes.
            self._file.truncate(sum(size for *_, size in self._chunks))

        together("a snapshot's copy", copy)
        self._sources = []

    def finish(self, shelves: Sequence[Shelf | DistantShelf], order: list[int], lineage: Lineage) -> Record:
        """Put this process's part on each of `shelves`. Returns once all processes have."""

        def shelve() -> list[tuple[int, int, int, str]]:
            with self._file:
                is_empty = not self._chunks
                with (
                    nullcontext(b"") if is_empty else mmap.mmap(self._file.fileno(), 0) as data,
                    memoryview(data) as view,
                ):
                    found = [(i, n, at, digest(np.asarray(view[at : at + size]))) for i, n, at, size in self._chunks]
                for shelf in shelves:
                    shelf.add(self._part, self._file)
            return found

        shares, arrays = together(f"shelving {self._part.snapshot}", shelve), self._manifest.arrays
        places: list[list[tuple[int, int]]] = [[] for _ in arrays]
        for index, _, offset, checksum, rank in sorted(
            (*chunk, rank) for rank, share in enumerate(shares) for chunk in share
        ):
            arrays[index].digests.append(str(checksum))
            places[index].append((rank, offset))
        extra = {"extra": self._manifest.extra, "places": places, "base": lineage["base"]}
        text = manifest.encode(replace(self._manifest, extra=extra)).decode()
        return Record(
            snapshot=self._part.snapshot,
            step=self._manifest.step or 0,
            ranks=len(shares),
            order=order,
            passed=lineage["passed"],
            manifest=text,
        )


def _exact(source: Source) -> Source:
    """A variable may ask to be saved in bfloat16, but a run that goes on from a snapshot has the same numbers."""
    return replace(source, stored=np.dtype(np.float32)) if source.dtype == "float32" else source
