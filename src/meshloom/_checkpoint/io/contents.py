"""What a restore reads from: a Meshloom checkpoint or another library's, a batch of arrays at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from meshloom._checkpoint.errors import CheckpointError, DamagedError
from meshloom._checkpoint.format import dtypes, grid, manifest
from meshloom._checkpoint.format.arrays import ChunkReader, StoredArray, deliveries, digest
from meshloom._checkpoint.format.manifest import Entry
from meshloom._checkpoint.importers import libraries
from meshloom._checkpoint.importers.libraries import Found
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._checkpoint.io.origins import Origin
from meshloom._checkpoint.io.parallel import Task, run_all
from meshloom._checkpoint.io.receivers import Receiver
from meshloom._checkpoint.io.store import Folder, Location
from meshloom._checkpoint.run import runs

_OURS = "meshloom"
# How much is read into host memory before it is handed to the devices.
_BATCH_BYTES = 256 << 20
# How many of another library's arrays the processes compare, by the first chunk of each.
_MARKS = 32

Wanted = Sequence[tuple[Entry, Receiver]]


def candidates(location: "Location | Contents") -> list[Found]:
    """The checkpoints that `location` may mean, the preferred one first."""
    if isinstance(location, Contents):
        return [Found(_OURS, location.place)]
    if found := libraries.find(location):
        return [found]
    return [Found(_OURS, str(folder)) for folder in runs.find(Folder(location))]


def open_contents(found: Found, location: "Location | Contents") -> "Contents":
    if isinstance(location, Contents):
        return location
    return OwnContents(Folder(found.path)) if found.format == _OURS else _ForeignContents(found)


class Contents(ABC):
    def __init__(self, place: str, entries: dict[str, Entry], threads: int) -> None:
        self.place, self.entries, self._threads = place, entries, threads
        self.marks: dict[str, Any] = {}
        """JSON by which processes can tell that they have read different files. Each may lack some keys."""

    def read(self, wanted: Wanted) -> list[Any]:
        """What each receiver makes of its entry."""
        values: list[Any] = []
        for batch in _batches(wanted):
            tasks: list[Task] = []
            makers: list[Callable[[], Any]] = []
            for entry, receiver in batch:
                read_chunk = self._reader(entry)
                if receiver.depends_on_value(entry) and not dtypes.survives(value := read_chunk(()), receiver.dtype):
                    raise CheckpointError(
                        f"{entry.paths[0]!r} was saved in {self.place} as {value}, "
                        f"which the target's {receiver.dtype} cannot hold exactly"
                    )
                try:
                    destinations, make = receiver.allocate(entry.shape)
                except MemoryError:
                    problem = f"{entry.paths[0]!r}, of shape {entry.shape}, does not fit in memory"
                    raise CheckpointError(problem) from None
                tasks += deliveries(entry, read_chunk, destinations)
                makers.append(make)
            run_all(tasks, min(self._threads, len(tasks)))
            values += [make() for make in makers]
        return values

    def read_to_host(self, entries: Sequence[Entry]) -> list[np.ndarray]:
        return self.read([(entry, Receiver(entry.shape, entry.restored)) for entry in entries])

    def are_equal(self, entries: Sequence[Entry]) -> bool:
        return len(entries) < 2 or len({(e.shape, e.stored_dtype, *self._digests(e)) for e in entries}) == 1

    def origin(self, entry: Entry) -> Origin | None:
        """Where a later save finds the same bytes in its own format, if anywhere."""
        return None

    @abstractmethod
    def _reader(self, entry: Entry) -> ChunkReader: ...

    @abstractmethod
    def _digests(self, entry: Entry) -> list[str]: ...


class OwnContents(Contents):
    def __init__(self, folder: Folder) -> None:
        self._folder, self.manifest = folder, manifest.load(folder)
        super().__init__(str(folder), self.manifest.by_path(), folder.threads)
        self.marks["generations"] = sorted({entry.folder.rpartition("/")[0] for entry in self.manifest.arrays})

    def read(self, wanted: Wanted) -> list[Any]:
        entries = [entry for entry, _ in wanted]
        runs.check_shared(self._folder, entries, listing=False)
        try:
            return super().read(wanted)
        except DamagedError:
            runs.check_shared(self._folder, entries)  # That error would say more.
            raise

    def tensors(self) -> dict[str, Tensor]:
        def load(entry: Entry) -> np.ndarray:
            return self.read_to_host([entry])[0]

        return {path: Tensor(entry.shape, entry.restored, partial(load, entry)) for path, entry in self.entries.items()}

    def origin(self, entry: Entry) -> Origin:
        return Origin(self._folder, entry)

    def _reader(self, entry: Entry) -> ChunkReader:
        array = StoredArray(self._folder, entry)
        array.check_size()
        return array.read_quickly

    def _digests(self, entry: Entry) -> list[str]:
        return entry.digests


class _ForeignContents(Contents):
    def __init__(self, found: Found) -> None:
        self._tensors = found.open().tensors
        entries = {name: _entry(name, tensor) for name, tensor in self._tensors.items()}
        self._marked = set(list(entries)[:: len(entries) // _MARKS + 1])
        # h5py and TensorFlow read under one lock.
        super().__init__(found.path, entries, threads=8 if found.format in ("orbax", "safetensors") else 1)

    def _reader(self, entry: Entry) -> ChunkReader:
        (name,) = entry.paths
        tensor = self._tensors[name]

        def read_chunk(position: grid.Position) -> np.ndarray:
            values = tensor.parts.read(entry.box(position)) if tensor.parts else tensor.load()
            if name in self._marked and not any(position):
                self.marks[name] = digest(values)
            return values

        return read_chunk

    def _digests(self, entry: Entry) -> list[str]:
        return [digest(self._tensors[entry.paths[0]].load())]


def _entry(name: str, tensor: Tensor) -> Entry:
    chunk = tensor.parts.chunk_shape if tensor.parts else tuple(max(1, size) for size in tensor.shape)
    # Libraries differ in the width of a step count, so a scalar fits wherever its value does.
    return Entry([name], "", tensor.shape, tensor.dtype.name, tensor.dtype.name, chunk, python_number=not tensor.shape)


def _batches(wanted: Wanted) -> Iterator[Wanted]:
    start = size = 0
    for end, (_, receiver) in enumerate(wanted, 1):
        size += math.prod(receiver.shape) * receiver.dtype.itemsize
        if size >= _BATCH_BYTES or end == len(wanted):
            yield wanted[start:end]
            start, size = end, 0
