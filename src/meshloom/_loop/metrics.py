"""Bring the metrics of `Loop.run` to the host, one chunk behind the devices."""

import time
from typing import Any

import jax
import numpy as np

from meshloom._feeds.chunks import Pace
from meshloom._layout.formats import from_bits
from meshloom._loop.steps import Steps


class Metrics:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._since = time.perf_counter()
        self._running: tuple[Steps, list[jax.Array], int] | None = None
        self._tables: list[tuple[Steps, list[np.ndarray]]] = []

    def add(self, program: Steps, results: list[jax.Array], steps: int) -> None:
        """Waits for the chunk before this one, which keeps the devices busy and their queue short."""
        self._fetch()
        self._running = program, results, steps

    def stacked(self, latest: Steps | None) -> Any:
        """A row a step. With no steps, `latest` gives the structure."""
        self._fetch()
        if not self._tables:
            if latest is None:
                return None
            self._tables.append((latest, [np.zeros((0, *f.bits.shape), f.bits.dtype) for f in latest.program.results]))
        first = self._tables[0][0]
        if any(program.result_structure != first.result_structure for program, _ in self._tables):
            raise ValueError(
                "The steps ran, but their metrics differ in structure and cannot be stacked. Use loop.step."
            )
        columns = zip(*(rows for _, rows in self._tables), strict=True)
        return first.result_structure.unflatten(map(_joined, columns, (f.dtype for f in first.program.results)))[0]

    def _fetch(self) -> None:
        if self._running is not None:
            program, results, steps = self._running
            self._tables.append((program, program.rows(results, steps)))
            now = time.perf_counter()
            self._pace.measure(steps, now - self._since)
            self._running, self._since = None, now


def _joined(parts: tuple[np.ndarray, ...], dtype: Any) -> Any:
    if len({part.shape[1:] for part in parts}) > 1:
        return np.fromiter((row for part in parts for row in part), object)
    return from_bits(np.concatenate(parts), dtype)
