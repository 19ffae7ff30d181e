"""Short closed walks through chips.

The basic walk is a comb: out and back along pairs of rows, then home along the first column. It takes one
hop a chip in any rectangle with an even side. A box becomes a rectangle when two of its axes are folded into
one, like a snake. We try the combs of the most compact boxes and keep the best.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

_MOST_BOXES = 24
_CHIPS_TO_TRY = 12_000  # Over all boxes, which bounds the search on large slices.
_MOST_TO_UNTANGLE = 256


@dataclass(frozen=True, eq=False)
class Sites:
    """Devices in a grid: their coordinates `[x, y, z, core]`, a row each, and their hosts."""

    shape: tuple[int, ...]
    points: np.ndarray
    hosts: np.ndarray
    wraparound: tuple[bool, ...]

    @cached_property
    def grid(self) -> np.ndarray:
        """The row of the device at each coordinate, or -1."""
        grid = np.full(self.shape, -1)
        grid[tuple(self.points.T)] = np.arange(len(self.points))
        return grid

    def find(self, points: np.ndarray) -> np.ndarray:
        return self.grid[tuple(np.moveaxis(points, -1, 0))]

    def distance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Hops between chips. The cores of one chip are no distance apart."""
        gaps = np.abs(first[..., :3] - second[..., :3])
        if any(self.wraparound):
            gaps = np.where(self.wraparound, np.minimum(gaps, np.array(self.shape[:3]) - gaps), gaps)
        return gaps.sum(axis=-1)

    def hops(self, points: np.ndarray, axis: int = 0) -> np.ndarray:
        """The length of each step round the rings that run along `axis`."""
        return self.distance(points, np.roll(points, -1, axis))


def shortest_ring(sites: Sites, points: np.ndarray, count: int) -> np.ndarray:
    """`count` of `points`, in the order of a short ring. Ties go to fewer hosts, then to shorter steps."""
    places = np.stack([np.unique(column, return_inverse=True)[1] for column in points.T])
    table = np.full(places.max(axis=1) + 1, -1)
    table[tuple(places)] = np.arange(len(points))
    lines = [np.unique(column) for column in points.T[:3]]

    def rings_through(chips: int) -> Iterator[np.ndarray]:
        for walk in _walks(lines, chips):
            rows = table[tuple(walk)].ravel()
            ring = points[rows[rows >= 0]]
            if len(ring) >= count:
                yield _best_stretch(sites, ring, count)

    def badness(ring: np.ndarray) -> tuple[Any, ...]:
        hops, hosts = sites.hops(ring), sites.hosts[sites.find(ring)]
        crossings = np.count_nonzero(hosts != np.roll(hosts, 1))
        return hops.sum(), np.count_nonzero(np.bincount(hosts)), hops.max(), crossings

    rings = rings_through(-(-count // table.shape[3]))
    if table.size > len(points):  # A small box at the corner may have holes, so also look along the whole.
        rings = itertools.chain(rings, rings_through(math.prod(table.shape[:3])))
    best = min(rings, key=badness)
    if 3 < count <= _MOST_TO_UNTANGLE:
        best = _untangle(sites, best)
    return np.roll(best, -np.lexsort(best.T[::-1])[0], axis=0)  # Start nearest to the grid's origin.


def _walks(lines: Sequence[np.ndarray], chips: int) -> Iterator[np.ndarray]:
    """Walks through `chips` places of a grid with these coordinates, as indices of shape `[3, chips]`."""
    x, y = np.indices((min(len(lines[0]), chips), min(len(lines[1]), chips))).reshape(2, -1) + 1
    boxes = np.stack([x, y, -(-chips // (x * y))], axis=1)
    boxes = boxes[boxes[:, 2] <= len(lines[2])]
    boxes = boxes[((boxes - 1) * (boxes.prod(axis=1, keepdims=True) // boxes) < chips).all(axis=1)]
    # A box that the walk fills exactly is the likeliest to close well, and to use whole hosts.
    span = sum(line[size - 1] for line, size in zip(lines, boxes.T, strict=True))
    best = np.lexsort((span, boxes.prod(axis=1) > chips))
    for box in boxes[best[: np.clip(_CHIPS_TO_TRY // chips, 2, _MOST_BOXES)]].tolist():
        long = [axis for axis in range(3) if box[axis] > 1]
        flat = [axis for axis in range(3) if box[axis] == 1]
        for order in itertools.permutations(long):
            alone, slow, fast = (*order, *flat)
            for rows_alone in (True, False) if len(long) == 3 else (True,):
                sides = (box[alone], box[slow] * box[fast])
                for comb in _combs(*(sides if rows_alone else sides[::-1]), chips):
                    straight, folded = comb if rows_alone else comb[::-1]
                    walk = np.empty((3, chips), int)
                    walk[alone], walk[slow] = straight, folded // box[fast]
                    walk[fast] = np.where(walk[slow] % 2, -1 - folded, folded) % box[fast]
                    yield walk


def _combs(rows: int, columns: int, count: int) -> Iterator[np.ndarray]:
    """Closed walks through `count` places of a rectangle, as `[row, column]` of shape `[2, count]`."""
    places = np.indices((rows, columns))
    if columns == 1:
        line = places[:, :count, 0]
        yield line
        yield np.concatenate([line[:, ::2], line[:, 1::2][:, ::-1]], axis=1)  # No long way back.
        return
    teeth, spine = places[:, :, 1:].copy(), places[:, ::-1, 0]
    teeth[:, 1::2] = teeth[:, 1::2, ::-1]
    walks = [[teeth.reshape(2, -1), spine]]
    if rows % 2 and rows > 1:  # Without a wraparound link, the last two rows come back together.
        zigzag = places[:, -2:, :0:-1].transpose(0, 2, 1).copy()
        zigzag[:, 1::2] = zigzag[:, 1::2, ::-1]
        walks.append([teeth[:, :-2].reshape(2, -1), zigzag.reshape(2, -1), spine])
    for parts in walks:
        walk = np.concatenate(parts, axis=1)
        # Spare places come off the tips of the teeth, which keeps the walk closed.
        yield walk[:, (columns - 1 - walk[1]) * rows + walk[0] >= rows * columns - count]


def _best_stretch(sites: Sites, ring: np.ndarray, count: int) -> np.ndarray:
    """The `count` successive points of `ring` that make the shortest ring of their own."""
    if len(ring) == count:
        return ring
    twice = np.concatenate([ring, ring])
    walked = np.concatenate([[0], np.cumsum(sites.hops(twice))])
    first = np.arange(len(ring))
    last = first + count - 1
    start = np.argmin(walked[last] - walked[first] + sites.distance(twice[first], twice[last]))
    return twice[start : start + count]


def _untangle(sites: Sites, ring: np.ndarray) -> np.ndarray:
    """Reverse stretches of the ring for as long as that shortens it (2-opt)."""
    ring = ring.copy()
    while True:
        gaps, hops = sites.distance(ring[:, None], ring), sites.hops(ring)
        gain = np.triu(hops[:, None] + hops - gaps - np.roll(gaps, (-1, -1), (0, 1)), 1)
        first, last = np.unravel_index(gain.argmax(), gain.shape)
        if gain[first, last] <= 0:
            return ring
        ring[first + 1 : last + 1] = ring[last:first:-1].copy()
