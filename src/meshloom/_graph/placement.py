"""Where a value is: the mesh axes on each dimension, and those over which it is still a partial result."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from meshloom._graph.factors import Dim, Factor, Kind

Sizes = Mapping[str, int]

Axes = tuple[str | int, ...]
"""The axes on a dimension, major first. A number stands for a stretch that is not split.

Rows of shape [8, 6] on ("data", "seq"), flattened on a mesh with data:2, are on ("data", 4, "seq"). Such tiles are
not contiguous, and always divide evenly.
"""

Choice = dict[Factor, Axes]
"""The axes on each factor of an operation that is split."""


class Placement(NamedTuple):
    dims: tuple[Axes, ...]
    partial: frozenset[str] = frozenset()
    combiner: str = "sum"

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Placement":
        return cls(((),) * len(shape))

    def __str__(self) -> str:
        """As in `(data, -) sum over model`. It is empty for a value that every device has whole."""
        dims = f"({', '.join('+'.join(map(str, axes)) or '-' for axes in self.dims)})" * any(self.dims)
        return f"{dims} {f'{self.combiner} over ' * bool(self.partial)}{'+'.join(sorted(self.partial))}".strip()

    def with_dim(self, dim: int, *axes: Axes) -> "Placement":
        return self._replace(dims=(*self.dims[:dim], *axes, *self.dims[dim + 1 :]))

    @property
    def axes(self) -> list[str]:
        return [axis for axes in self.dims for axis in axes if isinstance(axis, str)]

    def tile(self, shape: Sequence[int], sizes: Sizes) -> tuple[int, ...]:
        return tuple(
            -(-size // parts(axes, sizes)) if axes else size for size, axes in zip(shape, self.dims, strict=True)
        )

    def carrying(self, axes: frozenset[str]) -> "Placement":
        """As a partial sum over `axes`, which then split no dimension."""
        return Placement(self.without(axes).dims, axes) if axes else self

    def without(self, axes: Iterable[str]) -> "Placement":
        return self._replace(dims=tuple(without(each, set(axes)) for each in self.dims))


def named(axes: Iterable[str | int]) -> tuple[str, ...]:
    return tuple(axis for axis in axes if isinstance(axis, str))


def is_contiguous(axes: Axes) -> bool:
    return all(isinstance(axis, str) for axis in axes)


def parts(axes: Axes, sizes: Sizes) -> int:
    return math.prod(sizes[axis] for axis in axes if isinstance(axis, str))


def span(axes: Axes, sizes: Sizes) -> int:
    """The product of all the entries, which the dimension must be a multiple of to divide evenly."""
    return math.prod(sizes[axis] if isinstance(axis, str) else axis for axis in axes)


def without(axes: Axes, gone: frozenset[str] | set[str]) -> Axes:
    return axes if gone.isdisjoint(named(axes)) else tuple(axis for axis in named(axes) if axis not in gone)


def common_prefix(options: Sequence[Axes]) -> Axes:
    shared = options[0]
    for other in options[1:]:
        while other[: len(shared)] != shared:
            shared = shared[:-1]
    return _tidy(shared)


def spread(axes: Axes, dim: Dim, sizes: Sizes) -> Choice:
    """A dimension's axes, dealt out to its factors. Those that fit none are left out."""
    if not axes or len(dim) < 2:
        return {dim[0]: axes} if axes and dim else {}
    found, queue = {}, list(axes)
    for factor in dim:
        left, own = factor.size, []
        while queue and left > 1:
            size = span((queue[0],), sizes)
            if left % size == 0:
                own.append(queue.pop(0))
                left //= size
            elif isinstance(queue[0], int) and size % left == 0:
                queue[0], left = size // left, 1
            else:
                break
        if named(own):
            found[factor] = _tidy(own)
        if left > 1:
            # Only the major factor can be split unevenly.
            return {factor: axes} if queue and factor is dim[0] and is_contiguous(axes) else found
    return found


def merge(choice: Choice, dim: Dim, sizes: Sizes) -> Axes:
    """The axes on a dimension, from those on its factors."""
    if len(dim) < 2:
        return choice.get(dim[0], ()) if dim else ()
    entries: list[str | int] = []
    for factor in dim:
        own = choice.get(factor, ())
        entries += [*own, max(1, factor.size // span(own, sizes))]
    return _tidy(entries)


def allowed(choice: Choice, values: Iterable[Sequence[Dim]], sizes: Sizes) -> Choice:
    """What is left of `choice` once every split that the factors do not allow is taken out."""
    kept = {}
    for factor, axes in choice.items():
        if not is_contiguous(axes) and (factor.positional or factor.size % span(axes, sizes)):
            axes = named(axes)
        if axes and factor.kind is not Kind.WHOLE:
            kept[factor] = axes
    for dims in values:
        for dim in dims:
            if len(dim) > 1 and any(factor.size % span(kept.get(factor, ()), sizes) for factor in dim):
                for factor in dim[1:]:
                    kept.pop(factor, None)
    return kept


def _tidy(entries: Iterable[str | int]) -> Axes:
    """With neighbouring numbers multiplied, and none that is 1 or last."""
    axes: list[str | int] = []
    gap = 1
    for entry in entries:
        if isinstance(entry, int):
            gap *= entry
        else:
            axes += [gap, entry] if gap > 1 else [entry]
            gap = 1
    return tuple(axes)
