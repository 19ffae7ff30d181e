"""The regular grid that cuts an array into chunks."""

import itertools
import math
from collections.abc import Iterator

Box = tuple[slice, ...]
"""A part of an array, with explicit bounds."""

Position = tuple[int, ...]
"""A chunk's place in the grid."""

CHUNK_BYTES = 8 << 20


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def overlap(first: Box, second: Box) -> Box:
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def within(part: Box, outer: Box) -> tuple:
    """The index of `part` in an array that holds `outer`. It always gives a view, even of a scalar."""
    return (*(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, outer, strict=True)), ...)


def choose_chunk(shape: tuple[int, ...], tile: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """A chunk shape that crosses no tile's edge, so that each file has one writer, and is not too large."""
    chunk = [max(1, min(size, length)) for size, length in zip(shape, tile, strict=True)]
    for axis, length in enumerate(chunk):
        wanted = -(-math.prod(chunk) * itemsize // CHUNK_BYTES)
        if wanted <= 1:
            break
        if length == shape[axis]:
            chunk[axis] = -(-length // wanted)
        else:
            # A tile's length may be prime, and whole is better than in slivers.
            counts = range(1, min(length, 8 * wanted) + 1)
            divisors = [count for count in counts if length % count == 0]
            chunk[axis] = length // next((count for count in divisors if count >= wanted), divisors[-1])
    return tuple(chunk)


def counts(shape: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // length) for size, length in zip(shape, chunk, strict=True))


def positions(box: Box, chunk: tuple[int, ...]) -> Iterator[Position]:
    """The chunks that `box` touches, in row-major order."""
    if any(part.start >= part.stop for part in box):
        return iter(())
    spans = (range(part.start // n, -(-part.stop // n)) for part, n in zip(box, chunk, strict=True))
    return itertools.product(*spans)


def box_at(position: Position, shape: tuple[int, ...], chunk: tuple[int, ...]) -> Box:
    return tuple(slice(i * n, min((i + 1) * n, size)) for i, n, size in zip(position, chunk, shape, strict=True))
