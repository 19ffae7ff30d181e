"""The two kinds of dataset. Each process reads by itself; then all compare reports, and settle the batch."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from meshloom._base.digest import digest_of
from meshloom._feeds import plain_json
from meshloom._feeds.agreement import all_go_on
from meshloom._feeds.batches import Batch
from meshloom._feeds.cursor import END, Cursor
from meshloom._feeds.position import Position
from meshloom._feeds.rows import BatchFormats, Rows, as_placed, host_bits, with_rows
from meshloom._feeds.texts import check_rows, with_texts
from meshloom._layout.ambient import outside_other_mesh
from meshloom._layout.formats import Format, Placed, from_bits
from meshloom._layout.mesh import Mesh
from meshloom._state.examples import Arrangement, SameExamples, Seen

# From `settle`, the frame that asked the infeed for a batch.
CALLER = 6


@dataclass(frozen=True)
class Reading:
    """What one process has read for one global batch."""

    report: Any
    """For the other processes, as JSON."""
    progress: "Progress"
    batch: Any = END
    """The global batch, if this process could place its part."""
    share: list[np.ndarray] | None = None
    arrangement: Arrangement | None = None


class Progress(NamedTuple):
    """What one process's readers have to say about a batch, beside the batch."""

    seen: int
    """How many batches the data has given so far, skipped ones included."""
    moves: list[tuple[int, Any]]
    """Each reader's number, and the change to its mark."""
    notes: list[str]


class _Readers:
    """The cursors of this process, by their numbers."""

    def __init__(self, datasets: dict[int, Iterable[Any]], start: Position) -> None:
        self._notes: list[str] = []
        self._marks = dict(start.marks)
        self._cursors = {
            i: Cursor(data, start.batches, start.marks.get(i), self._notes) for i, data in datasets.items()
        }

    def take(self) -> tuple[list[Batch | None], Progress]:
        batches = [cursor.take() for cursor in self._cursors.values()]
        marks = {i: cursor.mark for i, cursor in self._cursors.items()}
        moves = [(i, plain_json.changes(self._marks.get(i), mark)) for i, mark in marks.items()]
        progress = Progress(max((mark["batches"] for mark in marks.values()), default=0), moves, list(self._notes))
        self._marks = marks
        self._notes.clear()
        return batches, progress

    def seen(self, reader: int) -> Seen:
        return self._cursors[reader].seen


def check_batches(batches: Any, name: str) -> Iterable[Any]:
    if isinstance(batches, Mapping | str | bytes) or not is_iterable(batches):
        raise TypeError(f"{name} must be an iterable of batches, not {type(batches).__name__}.")
    return batches


def is_iterable(value: Any) -> bool:
    """Unlike `iter`, this starts no loader's workers."""
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


class Stream:
    """Global batches that every process reads, and of which each places its own devices' tiles."""

    def __init__(self, batches: Iterable[Any], ranks: list[int], formats: BatchFormats) -> None:
        self._batches, self._formats = batches, formats
        self._reader = sorted(ranks).index(jax.process_index()) if len(ranks) > 1 else 0
        self._is_shared, self._examples = len(ranks) > 1, SameExamples()

    def read(self, start: Position) -> Iterator[Reading]:
        readers = _Readers({self._reader: self._batches}, start)
        while True:
            (batch,), progress = readers.take()
            if batch is None:
                yield Reading([None, None], progress)
            else:
                formats = self._formats(batch)
                report = [batch.describe(), readers.seen(self._reader) if self._is_shared else {}]
                arrangement = batch.arrangement(formats, self._formats.axes) if self._is_shared else None
                placed = with_texts(as_placed(batch, formats), batch.texts)
                yield Reading(report, progress, placed, arrangement=arrangement)

    def settle(self, reading: Reading, reports: list[Any]) -> Any:
        shapes, seen = zip(*reports, strict=True)
        if not all_go_on(shapes):
            return END
        if (arrangement := reading.arrangement) is not None:
            self._examples.check(seen, lambda: arrangement)
        return reading.batch


@dataclass(frozen=True)
class _Piece:
    """One shard's rows of a global batch."""

    batch: Batch
    formats: list[Format]
    rows: Rows

    def describe(self) -> dict[str, list[Any]]:
        """What all shards must share: each leaf's dtype, its shape less its rows, and any digest."""
        paths = self.batch.paths
        return {
            path: [
                str(format.dtype),
                [None if index == dim else size for index, size in enumerate(format.bits.shape)],
                digest_of(host_bits(leaf)) if dim is None else None,
            ]
            for path, leaf, format, dim in zip(paths, self.batch.leaves, self.formats, self.rows.dims, strict=True)
        }


class Shards:
    """A global batch is one batch of each shard, joined in order. Each shard is read by one process."""

    def __init__(
        self,
        open_shard: Callable[[int, int], Iterable[Any]],
        count: int,
        ranks: list[int],
        formats: BatchFormats,
        *,
        stop_when_uneven: bool,
    ) -> None:
        self._open_shard, self._count, self._formats = open_shard, count, formats
        self._stop_when_uneven = stop_when_uneven
        self._ranks = ranks
        self._mine = [i for i in range(count) if ranks[i * len(ranks) // count] == jax.process_index()]
        self._sample: _Piece | None = None

    def read(self, start: Position) -> Iterator[Reading]:
        readers = _Readers({index: self._open(index) for index in self._mine}, start)
        while True:
            batches, progress = readers.take()
            pieces = [self._piece(batch) for batch in batches]
            # For each shard: its index, its rows or None at its end, and what its leaves are like.
            report = [
                [index, piece.rows.count, piece.describe()] if piece else [index, batch and 0, None]
                for index, batch, piece in zip(self._mine, batches, pieces, strict=True)
            ]
            _check_alike(report)
            present = [piece for piece in pieces if piece]
            share = _joined(present) if present else None
            batch = self._place_own(present, share) if share else END
            texts = [[i, plain_json.encode(p.batch.texts)] for i, p in zip(self._mine, pieces, strict=True) if p]
            yield Reading({"shards": report, "placed": batch is not END, "texts": texts}, progress, batch, share)

    def settle(self, reading: Reading, reports: list[Any]) -> Any:
        shards = sorted(shard for report in reports for shard in report["shards"])
        counts = [count for _, count, _ in shards]
        if all(count is None for count in counts):
            return END
        if not any(counts):
            raise ValueError("The batch has no rows in any shard. Leave empty batches out.")
        _check_alike(shards)
        even = len(set(counts)) == 1
        if not even and self._stop_when_uneven:
            message = f"The shards' next batches have {[count or 0 for count in counts]} rows; all stop here."
            warnings.warn(message, stacklevel=CALLER)
            return END
        texts = _joined_texts(sorted(pair for report in reports for pair in report["texts"]))
        if len(reports) == 1 or (even and all(report["placed"] for report in reports)):
            return with_texts(reading.batch, texts)
        with outside_other_mesh(self._formats.mesh.jax_mesh):
            return with_texts(self._gather(reading.share, reports, next(s for s in shards if s[1])), texts)

    def _open(self, index: int) -> Iterable[Any]:
        return check_batches(self._open_shard(index, self._count), "dataset(index, count)")

    def _piece(self, batch: Batch | None) -> _Piece | None:
        if batch is None or any(leaf.shape[:1] == (0,) for leaf in batch.leaves):
            return None
        formats = self._formats(batch, by_example=True)
        self._sample = piece = _Piece(batch, formats, Rows.of(formats, self._formats.axes))
        check_rows(batch.texts, piece.rows.count)
        return piece

    def _place_own(self, pieces: list[_Piece], share: list[np.ndarray]) -> Any:
        """The global batch on the guess that all shards are as long as these, unless rows must travel."""
        first, own = pieces[0], sum(piece.rows.count for piece in pieces)
        each = first.rows.count
        start, total = (0, own) if len(self._ranks) == 1 else (self._mine[0] * each, self._count * each)
        leaves, formats = [], []
        for leaf, bits, format, dim in zip(first.batch.leaves, share, first.formats, first.rows.dims, strict=True):
            format = with_rows(format, dim, total)
            if dim is not None:
                wanted = [tile[dim] for tile in format.local_tiles.values()]
                if any(w.start < w.stop and (w.start < start or w.stop > start + own) for w in wanted):
                    return END
                leaf = Placed(format.from_tiles(_reader(bits, dim, start)), format)
            leaves.append(leaf)
            formats.append(format)
        return as_placed(replace(first.batch, leaves=leaves), formats)

    def _gather(self, share: list[np.ndarray] | None, reports: list[Any], example: list[Any]) -> Any:
        """Pad the processes' shares to one length, send each to all, and join them without the padding."""
        index, _, kinds = example
        sample = self._sample or self._find_sample(index)
        counts = [sum(count or 0 for _, count, _ in report["shards"]) for report in reports]
        holders = [rank for rank in self._ranks if counts[rank]]
        leaves = []
        for position, ((_, shape, _), abstract, format) in enumerate(
            zip(kinds.values(), jax.tree.leaves(sample.batch.abstract()), sample.formats, strict=True)
        ):
            padded = np.zeros([max(counts) if size is None else size for size in shape], format.bits.dtype)
            if share:
                padded[tuple(map(slice, share[position].shape))] = share[position]
            everyone = multihost_utils.process_allgather(padded[None], tiled=True)
            bits = everyone[holders[0]]
            if None in shape:
                dim = shape.index(None)
                bits = np.concatenate([everyone[r].take(range(counts[r]), dim) for r in holders], dim)
            leaves.append(bits.item() if abstract.weak_type else from_bits(bits, format.dtype))
        batch = Batch.of(sample.batch.structure.unflatten(leaves))
        return as_placed(batch, self._formats(batch))

    def _find_sample(self, index: int) -> _Piece:
        """A process that has read no rows needs a batch to learn the pytree's structure from."""
        cursor = Cursor(self._open(index), 0, None, [])
        return next(filter(None, map(self._piece, iter(cursor.take, None))))


def ranks_along(mesh: Mesh, axes: tuple[str, ...]) -> list[int]:
    """The mesh's processes, in the order in which their devices hold the rows."""
    devices = np.moveaxis(mesh.devices, list(map(list(mesh.shape).index, axes)), range(len(axes)))
    return list(dict.fromkeys(device.process_index for device in devices.flat))


def _joined(pieces: list[_Piece]) -> list[np.ndarray]:
    columns = zip(*(map(host_bits, piece.batch.leaves) for piece in pieces), strict=True)
    return [
        column[0] if dim is None or len(column) == 1 else np.concatenate(column, dim)
        for column, dim in zip(columns, pieces[0].rows.dims, strict=True)
    ]


def _joined_texts(shards: list[list[Any]]) -> dict[str, np.ndarray]:
    first, columns = shards[0][0], [plain_json.decode(texts) for _, texts in shards]
    for (index, _), texts in zip(shards, columns, strict=True):
        if texts.keys() != columns[0].keys():
            raise ValueError(f"Shard {first} has strings at {[*columns[0]]}, but shard {index} at {[*texts]}.")
    return {path: np.concatenate([texts[path] for texts in columns]) for path in columns[0]}


def _reader(bits: np.ndarray, dim: int, start: int) -> Callable[[tuple[slice, ...]], np.ndarray]:
    """Reads tiles of the global array from `bits`, which holds its rows from `start` on."""
    return lambda tile: bits[*tile[:dim], tile[dim].start - start : tile[dim].stop - start, *tile[dim + 1 :]]


def _check_alike(shards: list[list[Any]]) -> None:
    present = [(index, kinds) for index, _, kinds in shards if kinds]
    for index, kinds in present[1:]:
        first, expected = present[0]
        if list(kinds) != list(expected):
            raise ValueError(f"Shard {first} has the leaves {[*expected]}, but shard {index} has {[*kinds]}.")
        for path, kind in kinds.items():
            name = f"Batch leaf {path or '(the batch)'!r}"
            if kind[:2] != expected[path][:2]:
                one, other = (f"{k[0]}{k[1]}".replace("None", "rows") for k in (expected[path], kind))
                raise ValueError(
                    f"{name} is {one} in shard {first} but {other} in shard {index}. Only the number of "
                    "rows may differ: pad or convert the rest."
                )
            if kind != expected[path]:
                raise ValueError(
                    f"{name} has no rows to join, and its value in shard {index} is not that in shard "
                    f"{first}. Make it the same in all shards, or give it a value for each row."
                )
