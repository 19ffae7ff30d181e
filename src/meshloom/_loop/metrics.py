"""Bring the metrics of `Loop.run` to the host, one chunk behind the devices."""

import time
from collections import deque
from typing import Any, NamedTuple

import jax
import numpy as np

from meshloom._feeds.batches import PyTree
from meshloom._feeds.chunks import Pace
from meshloom._layout.formats import from_bits
from meshloom._loop.steps import Steps


class _Table(NamedTuple):
    """The metrics of one chunk."""

    structure: Any
    dtypes: list[Any]
    columns: list[np.ndarray]

    @classmethod
    def of(cls, program: Steps, columns: list[np.ndarray]) -> "_Table":
        return cls(program.result_structure, [format.dtype for format in program.program.results], columns)


class _History:
    """The rows so far with room for more, so that a callback can read them all at each step in constant time."""

    def __init__(self) -> None:
        self._columns: list[np.ndarray] = []
        self._tables = self._rows = 0

    def of(self, tables: dict[int, _Table]) -> list[np.ndarray] | None:
        """None if the tables differ in form."""
        for table in map(tables.__getitem__, range(self._tables, len(tables))):
            if _form(table) != _form(tables[0]):
                return None
            end = self._rows + len(table.columns[0])
            if not self._columns or end > len(self._columns[0]):
                self._columns = [np.resize(x, (2 * end, *x.shape[1:])) for x in self._columns or table.columns]
            for column, new in zip(self._columns, table.columns, strict=True):
                column[self._rows : end] = new
            self._tables, self._rows = self._tables + 1, end
        return [np.broadcast_to(x[: self._rows], (self._rows, *x.shape[1:])) for x in self._columns]


def _form(table: _Table) -> object:
    return table.structure, table.dtypes, [column.shape[1:] for column in table.columns]


class Metrics:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._since = time.perf_counter()
        self._running: deque[tuple[int, Steps, list[jax.Array], int]] = deque()
        self._tables: dict[int, _Table] = {}
        """By the number of the chunk, so that a fetch that was interrupted can be made again."""
        self.chunks = 0
        """How many have been dispatched."""
        self.steps = 0
        """How many have finished."""
        self._history = _History()

    def add(self, program: Steps, results: list[jax.Array], steps: int) -> None:
        self._running.append((self.chunks, program, results, steps))
        self.chunks += 1

    def fetch(self, leaving: int = 0) -> None:
        """Leaving one chunk to run keeps the devices busy, and their queue short."""
        while len(self._running) > leaving:
            number, program, results, steps = self._running[0]
            try:
                self._tables[number] = _Table.of(program, program.rows(results, steps))
            except jax.errors.JaxRuntimeError:
                self._running.clear()  # The devices have failed, and these steps will never finish.
                raise
            self._running.popleft()
            self.steps += steps
            self._pace.measure(steps, time.perf_counter() - self._since)
            self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.perf_counter()

    def last_finished(self) -> PyTree:
        """The rows of the last chunk that has been fetched, or None."""
        return _stacked([self._tables[len(self._tables) - 1]]) if self._tables else None

    def since(self, chunk: int) -> PyTree:
        """A row a step, from the chunk with this number on."""
        self.fetch()
        return _stacked([self._tables[number] for number in range(chunk, len(self._tables))])

    def all(self, latest: Steps | None, *, is_running: bool) -> PyTree:
        """With no steps, `latest` gives the structure. While the run goes on, the arrays are read-only views."""
        self.fetch()
        if is_running and (views := self._history.of(self._tables)):
            return self._tables[0].structure.unflatten(map(from_bits, views, self._tables[0].dtypes))[0]
        if self._tables or latest is None:
            return self.since(0)
        return _stacked(
            [_Table.of(latest, [np.zeros((0, *f.bits.shape), f.bits.dtype) for f in latest.program.results])]
        )


def _stacked(tables: list[_Table]) -> PyTree:
    if not tables:
        return None
    if len({table.structure for table in tables}) > 1:
        raise ValueError("The steps ran, but their metrics differ in structure and cannot be stacked. Use loop.step.")
    columns = zip(*[table.columns for table in tables], strict=True)
    return tables[0].structure.unflatten(map(_joined, columns, tables[0].dtypes))[0]


def _joined(parts: tuple[np.ndarray, ...], dtype: Any) -> Any:
    if len({part.shape[1:] for part in parts}) > 1:
        return np.fromiter((row for part in parts for row in part), object)
    return from_bits(np.concatenate(parts), dtype)
