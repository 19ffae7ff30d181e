"""Place a dataset's batches on a mesh in the background, and count those that were used."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax

from meshloom import _cluster
from meshloom._base.counts import checked_count
from meshloom._feeds.agreement import check_no_failure
from meshloom._feeds.datasets import END, Reading, Shards, Stream, check_batches, is_iterable, ranks_along
from meshloom._feeds.prefetch import Prefetcher
from meshloom._feeds.rows import BatchFormats
from meshloom._layout.formats import Placed
from meshloom._layout.mesh import Mesh
from meshloom._layout.patterns import read_axes

# More than `Loop.run` takes at once.
_REMEMBERED = 1024


class Infeed:
    """An iterator of batches that are already on the mesh, for `Loop.step`, `run` and `evaluate`.

    Args:
        dataset: An iterable of global batches, the same on every process. Or a function of
            `(shard index, shard count)` that gives one shard's batches: a global batch is then one batch of
            each shard, joined, and a process reads only its own shards.
        mesh: The loop's mesh.
        batch_axis: As for `Loop`.
        batch_layouts: As for `Loop`. These are the ones that count for an infeed's batches.
        prefetch: How many batches are read and placed ahead.
        position: The `position` of an earlier infeed on the same data, to go on from.
        shards: How many shards the function is asked for. The default is that of `position`, or else one
            for each process.
        uneven: When the shards' batches differ in size, or some shards have ended: "join" makes a smaller
            global batch of the rows that there are, and "stop" ends the data on every process.
    """

    def __init__(
        self,
        dataset: Iterable[Any] | Callable[[int, int], Iterable[Any]],
        *,
        mesh: Mesh,
        batch_axis: str | tuple[str, ...] | None = None,
        batch_layouts: Any = None,
        prefetch: int = 2,
        position: Mapping[str, Any] | None = None,
        shards: int | None = None,
        uneven: str = "join",
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh= takes a meshloom.Mesh, such as loop.mesh, not {mesh!r}.")
        has_no_rows = not batch_axis and "data" not in mesh.shape and ("model" in mesh.shape or batch_layouts)
        axes = () if has_no_rows else read_axes(batch_axis or "data", mesh, "batch_axis", "the batch")
        if uneven not in ("join", "stop"):
            raise ValueError(f"uneven is 'join' or 'stop', not {uneven!r}.")
        depth = checked_count("prefetch", prefetch)
        formats = BatchFormats(mesh, axes, batch_layouts)
        ranks = ranks_along(mesh, axes)
        is_function = callable(dataset) and not is_iterable(dataset)
        self._consumed, self._shards = _starting_point(position, shards, is_function, len(ranks))
        self._source: Stream | Shards
        if callable(dataset) and self._shards:
            self._source = Shards(dataset, self._shards, ranks, formats, stop_when_uneven=uneven == "stop")
        else:
            self._source = Stream(check_batches(dataset, "The dataset, unless it is a function,"), formats)
        self._alone = len(ranks) == 1
        if not self._alone:
            _cluster.agree("infeed", {"the mesh": str(mesh), "the position": self.position, "uneven": uneven})
        self._given: deque[tuple[Any, list[Any]]] = deque(maxlen=_REMEMBERED)
        self._returned: deque[Any] = deque()
        self._ending: BaseException | None = None
        self._ahead = Prefetcher(self._source.read(self._consumed), depth)
        self._stop_reading = weakref.finalize(self, self._ahead.close)

    @property
    def position(self) -> dict[str, Any]:
        """How far the data has been used, as JSON. Batches that are only prefetched do not count."""
        return {"batches": self._consumed, "shards": self._shards}

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        """Every process must call this, and all get a batch, the end or an error together."""
        batch = self._returned.popleft() if self._returned else self._fetch()
        self._consumed += 1
        # Weak references, so that a batch that has been used leaves the devices.
        leaves, structure = jax.tree.flatten(batch)
        self._given.append((structure, [weakref.ref(x) if isinstance(x, Placed) else x for x in leaves]))
        return batch

    def close(self) -> None:
        """Stop reading, and free the prefetched batches. Dropping the infeed does the same."""
        self._ending = ValueError("The infeed is closed. Make another, with position= to go on from here.")
        self._returned.clear()
        self._stop_reading()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _give_back(self, count: int) -> None:
        for _ in range(count):
            structure, leaves = self._given.pop()
            self._returned.appendleft(structure.unflatten(x() if isinstance(x, weakref.ref) else x for x in leaves))
            self._consumed -= 1

    def _fetch(self) -> Any:
        if self._ending is None:
            reading = self._ahead.peek()
            try:
                batch = self._settle(reading)
            except Exception as error:
                self._ending = error
            else:
                if batch is not END:
                    self._ahead.pop()
                    return batch
                self._ending = StopIteration()
            self._stop_reading()
        # An error comes every time, so that a second attempt cannot take it for the end of the data.
        raise self._ending

    def _settle(self, reading: Reading | BaseException) -> Any:
        mine = [reading.report, reading.seen, None] if isinstance(reading, Reading) else [0, 0, repr(reading)]
        everyone = [mine] if self._alone else _cluster.exchange("infeed", mine)
        reports, seen, failures = zip(*everyone, strict=True)
        if isinstance(reading, BaseException):
            raise reading
        check_no_failure(failures)
        if max(seen) < self._consumed:
            raise ValueError(
                f"The position is {self._consumed} batches in, but the dataset has only {max(seen)}. "
                "Give the same dataset as before, from its start."
            )
        return self._source.settle(reading, list(reports))


def give_back(infeed: Infeed, count: int) -> None:
    """Have the last `count` batches, whose leaves the caller still holds, come again."""
    infeed._give_back(count)  # noqa: SLF001


def _starting_point(position: Any, shards: Any, is_function: bool, processes: int) -> tuple[int, int | None]:
    """The number of batches to skip, and the number of shards, which is None for a stream."""
    if shards is not None:
        shards = checked_count("shards", shards)
        if not is_function:
            raise ValueError("shards= needs a dataset that is a function of (shard index, shard count).")
    if position is None:
        return 0, (shards or processes) if is_function else None
    if not isinstance(position, Mapping) or set(position) != {"batches", "shards"}:
        raise ValueError(f"position= takes the `position` of an earlier Infeed, not {position!r}.")
    saved = position["shards"] and checked_count("The position's shards", position["shards"])
    if bool(saved) != is_function:
        kinds = ("a function of shards", "one stream")[:: 1 if saved else -1]
        raise ValueError(f"The position is in {kinds[0]}, but this dataset is {kinds[1]}.")
    if shards not in (None, saved):
        raise ValueError(
            f"The position is in {saved} shards, and says nothing about {shards}. Leave shards= out: "
            "any number of processes can read the same shards."
        )
    return checked_count("The position's batches", position["batches"], least=0), saved
