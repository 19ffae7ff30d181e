"""Cut an array into tiles on the host."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meshloom._base.axes import MAX_DEVICES, product_text
from meshloom._base.counts import is_integer
from meshloom._layout.lazy import Index


def tile_slices(shape: Sequence[int], counts: Sequence[int], tile: Sequence[int]) -> tuple[slice, ...]:
    """Where one tile lies. Tiles are `ceil(size / count)` long, so the last ones are short or empty."""
    lengths = (-(-size // count) for size, count in zip(shape, counts, strict=False))
    return tuple(
        slice(min(index * length, size), min((index + 1) * length, size))
        for size, length, index in zip(shape, lengths, tile, strict=False)
    )


def clip(index: tuple[slice, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The part of a device's tile that is not padding, with explicit bounds."""
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))


def runs_of(index: Index, tile: np.ndarray, shape: tuple[int, ...], rounds: int) -> list[tuple[Index, np.ndarray]]:
    """The boxes of an array that a device's tile holds, one for each round, with the parts of the tile they are in."""
    if rounds == 1:
        return [(clip(index, shape), tile)]
    rows, *rest = clip(index, shape)
    starts = range(rows.start // rounds, shape[0], shape[0] // rounds)
    return [((slice(start, start + len(x)), *rest), x) for start, x in zip(starts, np.split(tile, rounds), strict=True)]


def partition(array: ArrayLike, dims: Sequence[int] | None) -> list[np.ndarray]:
    """Cut an array into pieces on the host, as a layout would cut it for devices.

    Args:
        array: The array.
        dims: The number of parts along each dimension. None, or all ones, leaves the array whole.

    Returns:
        The pieces in row-major order, as views of a NumPy array. The last along a dimension may be short or empty.

    Raises:
        ValueError: `dims` does not have a positive integer for each dimension.

    Example:
        ```python
        import numpy as np
        import meshloom as ml

        assert [piece.shape for piece in ml.partition(np.zeros((5, 4)), [2, 1])] == [(3, 4), (2, 4)]
        ```
    """
    array = np.asarray(array)
    if dims is None:
        return [array]
    counts: Any = list(dims) if np.iterable(dims) else None
    if counts is None or not all(is_integer(count) and count > 0 for count in counts):
        raise ValueError(f"dims must list a positive whole number of parts for each dimension, not {dims!r}.")
    if all(count == 1 for count in counts):
        return [array]
    if len(counts) != array.ndim:
        raise ValueError(
            f"dims {counts} has {len(counts)} entries, but the array of shape {array.shape} has "
            f"{array.ndim} dimensions. Give one for each, with 1 for a dimension that stays whole."
        )
    if math.prod(map(int, counts)) > MAX_DEVICES:
        raise ValueError(f"dims asks for {product_text(counts)} pieces, and the limit is {MAX_DEVICES:,}.")
    return [array[tile_slices(array.shape, counts, tile)] for tile in itertools.product(*map(range, counts))]
