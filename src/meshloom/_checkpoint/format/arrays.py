"""One Zarr array of a checkpoint, written and read a checked chunk at a time."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import tensorstore as ts
import xxhash

from meshloom._checkpoint.errors import DamagedError
from meshloom._checkpoint.format import dtypes, grid
from meshloom._checkpoint.format.manifest import Entry
from meshloom._checkpoint.io.parallel import Task
from meshloom._checkpoint.io.store import Folder, context, explained

Destination = tuple[grid.Box, np.ndarray]
"""A part of the array, and the memory whose leading corner receives it."""
ChunkReader = Callable[[grid.Position], np.ndarray]

_DIRECT_BYTES = 1 << 18
_CRC_BYTES = 4


class StoredArray:
    def __init__(self, folder: Folder, entry: Entry) -> None:
        """`folder` is the checkpoint's."""
        self.folder = folder = entry.home(folder)
        self.entry = entry
        self._carrier = dtypes.carrier(entry.stored)
        self._chunk_bytes = math.prod(entry.chunk_shape) * entry.stored.itemsize
        self._metadata_file = f"{entry.place}/zarr.json"
        # TensorStore writes part of a chunk only on a condition, which some S3 servers refuse for ever.
        self._padded = tuple(
            count * length
            for count, length in zip(grid.counts(entry.shape, entry.chunk_shape), entry.chunk_shape, strict=True)
        )
        spec = {
            "driver": "zarr3",
            "metadata": self._metadata() | {"shape": list(self._padded)},
            "fill_missing_data_reads": False,
            "store_data_equal_to_fill_value": True,
        }
        # The manifest has a checksum and zarr.json has none, so only other readers use the latter.
        with explained(f"cannot open array {entry.paths[0]!r} of {folder}"):
            place = folder.kvstore / f"{entry.place}/"
            self._zarr = ts.open(spec, kvstore=place, context=context(), open=True, assume_metadata=True).result()

    def write_metadata(self) -> None:
        self.folder.write(self._metadata_file, json.dumps(self._metadata()).encode())

    def check_metadata(self) -> None:
        data = self.folder.read_small(self._metadata_file)
        try:
            intact = json.loads(data or b"") == self._metadata()
        except (ValueError, RecursionError):
            intact = False
        if not intact:
            raise self._damaged(self._metadata_file, "is missing or disagrees with the manifest")

    def write_chunk(self, position: grid.Position, values: np.ndarray) -> str:
        """Returns the chunk's digest."""
        bits = np.asarray(values, self.entry.stored, order="C").view(self._carrier)
        full = bits
        if bits.shape != self.entry.chunk_shape:
            full = np.zeros(self.entry.chunk_shape, self._carrier)
            full[grid.whole(bits.shape)] = bits
        with explained(f"cannot write array {self.entry.paths[0]!r} to {self.folder}"):
            chunk = self._zarr[grid.box_at(position, self._padded, self.entry.chunk_shape)]
            written = chunk.write(full, can_reference_source_data_indefinitely=True)
            result = digest(bits)
            written.commit.result()
        return result

    def read_chunk(self, position: grid.Position) -> np.ndarray:
        file = self.entry.chunk_file(position)
        # The whole file would be read into memory. In a store, to ask would double the requests.
        with suppress(OSError):
            if not self.folder.remote and os.path.getsize(f"{self.folder}/{file}") > self._chunk_bytes + _CRC_BYTES:
                raise self._damaged(file, "is longer than the manifest says")
        with explained(f"cannot read array {self.entry.paths[0]!r} from {self.folder}/{file}", reading=True):
            bits = self._zarr[self.entry.box(position)].read().result()
        if not self._matches(position, bits):
            raise self._damaged(file, "does not match its digest in the manifest")
        return bits.view(self.entry.stored)

    def check_size(self) -> None:
        """Refuse huge chunks that the files do not bear out, before any memory is set aside for them."""
        size = self._chunk_bytes
        if self.entry.digests and size > 2 * grid.CHUNK_BYTES:
            file = self.entry.first_file
            if not self.folder.is_longer(file, size - 1):
                raise self._damaged(file, f"lacks the {size} bytes that the manifest claims")

    def read_quickly(self, position: grid.Position) -> np.ndarray:
        values = self._read_directly(position)
        return self.read_chunk(position) if values is None else values

    def _read_directly(self, position: grid.Position) -> np.ndarray | None:
        """A large, full, local chunk that matches its digest, without the copies that decoding makes."""
        shape = tuple(part.stop - part.start for part in self.entry.box(position))
        if self.folder.remote or shape != self.entry.chunk_shape or self._chunk_bytes < _DIRECT_BYTES:
            return None
        values = np.empty(shape, self.entry.stored)
        with suppress(OSError), open(f"{self.folder}/{self.entry.chunk_file(position)}", "rb") as file:
            if file.readinto(as_bytes(values)) == values.nbytes and self._matches(position, values):
                return values
        return None

    def _matches(self, position: grid.Position, values: np.ndarray) -> bool:
        return digest(values) == self.entry.digests[self.entry.number(position)]

    def _metadata(self) -> dict[str, Any]:
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.entry.shape),
            "data_type": self._carrier.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.entry.chunk_shape)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(self._carrier.kind, 0),
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        }

    def _damaged(self, file: str, problem: str) -> DamagedError:
        return DamagedError(f"array {self.entry.paths[0]!r} is damaged: {self.folder}/{file} {problem}")


def deliveries(entry: Entry, read_chunk: ChunkReader, destinations: Sequence[Destination]) -> Iterator[Task]:
    """Tasks that read each chunk that a destination needs, once."""

    def deliver(position: grid.Position, takers: Sequence[Destination]) -> None:
        chunk, values = entry.box(position), read_chunk(position)
        for box, memory in takers:
            shared = grid.overlap(box, chunk)
            memory[grid.within(shared, box)] = values[grid.within(shared, chunk)]

    needs: dict[grid.Position, list[Destination]] = {}
    for destination in destinations:
        for position in entry.positions(destination[0]):
            needs.setdefault(position, []).append(destination)
    return (partial(deliver, *need) for need in needs.items())


def as_bytes(values: np.ndarray) -> memoryview:
    return values.reshape(-1).view(np.uint8).data


def digest(values: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(as_bytes(np.ascontiguousarray(values)))
