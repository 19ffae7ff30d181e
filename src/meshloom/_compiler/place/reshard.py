"""A change of placement, as data: the moves that make it, and the bytes that they send."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from meshloom._graph.factors import Factor, Window
from meshloom._graph.graph import Shape
from meshloom._graph.placement import Axes, Placement, Sizes, is_contiguous, merge, named, parts, span, spread
from meshloom._graph.traits import declare

Role = Literal["weight", "gradient", "activation", "partial sum"]

EFFECTS = {
    "all_gather": ("split", "whole"),
    "all_reduce": ("partial", "whole"),
    "all_to_all": ("split", "split"),
    "exchange": ("split", "split"),
    "reduce_scatter": ("partial", "split"),
    # These send nothing. Three make a partial sum, by putting zeros where other devices have the value.
    "embed": ("split", "partial"),
    "offer": ("split", "partial"),
    "first": ("whole", "partial"),
    "slice": ("whole", "split"),
    "window": ("whole", "split"),
    "realign": ("split", "split"),
}
"""For each kind of move, what a tile is along its axes, before and after."""
for _kind in ("all_gather", "all_reduce", "all_to_all", "exchange", "reduce_scatter"):
    declare(f"move.{_kind}", collective=_kind)(None)
declare("move.embed move.first", joins=True)(None)
declare("move.slice", takes=True, cheap=True)(None)
declare("move.window", takes=True)(None)
declare("move.reshape", reshapes=True)(None)


@dataclass(frozen=True)
class Move:
    """One step from a tile of shape `before` to one of shape `after`."""

    kind: str
    axes: tuple[str, ...]
    parts: int
    before: Shape
    after: Shape
    dim: int = 0
    onto: int = 0
    """The dimension that an `all_to_all` moves the axes to."""
    combiner: str = "sum"
    window: Window | None = None
    size: int = 0
    """With a window, the length of the whole dimension."""
    shift: int = 0
    """For an exchange with no window, how many devices further the whole tile goes."""
    wraps: bool = False
    """Whether the last of those devices then sends to the first."""
    placement: Placement | None = None
    """That of its result. A pipeline's moves keep their operand's."""
    role: Role | None = None
    cause: str = ""
    """A leaf, or a line of the step."""
    wire: Any = None
    """The dtype in which it travels."""

    def __str__(self) -> str:
        return f"{self.role} over {'+'.join(self.axes) or '-'} as {self.wire}, for {self.cause}"

    @property
    def sent(self) -> float:
        """The elements that a device sends. An exchange counts as its whole window, which is the most it can be."""
        share = {"all_gather": self.parts, "reduce_scatter": 1, "all_reduce": 2, "all_to_all": 1}.get(self.kind, 0)
        return (
            math.prod(self.after) if self.kind == "exchange" else share * math.prod(self.before) * (1 - 1 / self.parts)
        )


@dataclass(frozen=True)
class Reshard:
    shape: Shape
    old: Placement
    new: Placement

    def moves(self, sizes: Sizes) -> tuple[Move, ...]:
        return _moves(self, tuple(sizes.items()))

    def sent(self, sizes: Sizes) -> float:
        return 0 if self.old == self.new else sum(move.sent for move in self.moves(sizes))


@lru_cache(maxsize=4096)
def _moves(reshard: Reshard, axes: tuple[tuple[str, int], ...]) -> tuple[Move, ...]:
    sizes, old, new = dict(axes), reshard.old, reshard.new
    for dim, pair in enumerate(zip(old.dims, new.dims, strict=True)):
        if pair[0] != pair[1] and not all(map(is_contiguous, pair)):
            return _through_factors(reshard, dim, sizes)
    return tuple(_Route(reshard, sizes).moves())


def _through_factors(reshard: Reshard, dim: int, sizes: Sizes) -> tuple[Move, ...]:
    """A dimension whose tiles are not contiguous is moved as two, or else gathered on the way."""
    shape, old, new = reshard.shape, reshard.old, reshard.new
    axes = next(each for each in (old.dims[dim], new.dims[dim]) if not is_contiguous(each))
    major = span(axes[: next(i for i, axis in enumerate(axes) if isinstance(axis, int)) + 1], sizes)
    factors, views = (Factor(major), Factor(shape[dim] // major)), []
    for placement in (old, new):
        choice = spread(placement.dims[dim], factors, sizes)
        even = not any(factor.size % span(own, sizes) for factor, own in choice.items())
        if not even or merge(choice, factors, sizes) != placement.dims[dim]:
            whole = old.with_dim(dim, ())
            return Reshard(shape, old, whole).moves(sizes) + Reshard(shape, whole, new).moves(sizes)
        views.append(placement.with_dim(dim, *(choice.get(factor, ()) for factor in factors)))
    seen = (*shape[:dim], major, shape[dim] // major, *shape[dim + 1 :])
    return (
        Move("reshape", (), 1, old.tile(shape, sizes), views[0].tile(seen, sizes), placement=views[0]),
        *Reshard(seen, *views).moves(sizes),
        Move("reshape", (), 1, views[1].tile(seen, sizes), new.tile(shape, sizes), placement=new),
    )


class _Route:
    """Axes come off a dimension, and go on, at its minor end. Moves that shrink the tile come first."""

    def __init__(self, reshard: Reshard, sizes: Sizes) -> None:
        self.shape, self.at, self.goal, self.sizes = reshard.shape, reshard.old, reshard.new, sizes

    def moves(self) -> Iterator[Move]:
        while (self.at.dims, self.at.partial) != (self.goal.dims, self.goal.partial):
            yield self.add_axes() or self.drop_axes()

    def add_axes(self) -> Move | None:
        at, goal = self.at, self.goal
        summed = at.partial - goal.partial if at.combiner == "sum" else frozenset()
        for dim, (have, wanted) in enumerate(zip(at.dims, goal.dims, strict=True)):
            for end in range(len(wanted), len(have), -1) if self.kept(dim) == len(have) else ():
                more, longer = named(wanted[len(have) : end]), {dim: wanted[:end]}
                if not self.nests(dim, wanted, end):
                    continue
                if at.partial.isdisjoint(more) and set(at.axes).isdisjoint(more):
                    return self.move("slice", more, longer, at.partial, dim=dim)
                if summed.issuperset(more):
                    return self.move("reduce_scatter", more, longer, at.partial.difference(more), dim=dim)
                for source, held in enumerate(at.dims):
                    if held[-len(more) :] == more and self.nests(source, held, len(held) - len(more)):
                        changes = longer | {source: held[: -len(more)]}
                        return self.move("all_to_all", more, changes, at.partial, dim=source, onto=dim)
        return None

    def drop_axes(self) -> Move:
        at, goal = self.at, self.goal
        if reduced := at.partial - goal.partial:
            return self.move("all_reduce", self.in_order(reduced), {}, at.partial - reduced, combiner=at.combiner)
        for dim, have in enumerate(at.dims):
            kept = self.kept(dim)
            for start in range(kept, len(have)):
                if goal.partial.issuperset(have[start:]) and self.nests(dim, have, start):
                    last = named(have[start:])
                    return self.move("embed", last, {dim: have[:start]}, at.partial.union(last), dim=dim)
            if kept < len(have):
                return self.move("all_gather", named(have[kept:]), {dim: have[:kept]}, at.partial, dim=dim)
        return self.move("first", self.in_order(goal.partial - at.partial), {}, goal.partial)

    def kept(self, dim: int) -> int:
        """How many of a dimension's axes can stay where they are."""
        have, wanted = self.at.dims[dim], self.goal.dims[dim]
        return next(
            count
            for count in range(len(have), -1, -1)
            if have[:count] == wanted[:count] and self.nests(dim, have, count) and self.nests(dim, wanted, count)
        )

    def nests(self, dim: int, axes: Axes, count: int) -> bool:
        """Whether a tile over the first `count` axes is made of whole tiles over all. Padding can upset that."""
        size, major, minor = self.shape[dim], parts(axes[:count], self.sizes), parts(axes[count:], self.sizes)
        return not count or -(-size // major) == minor * -(-size // (major * minor))

    def in_order(self, axes: frozenset[str]) -> tuple[str, ...]:
        return tuple(axis for axis in self.sizes if axis in axes)

    def move(
        self, kind: str, axes: tuple[str, ...], changes: dict[int, Axes], partial: frozenset[str], **fields: Any
    ) -> Move:
        before = self.at.tile(self.shape, self.sizes)
        dims = tuple(changes.get(dim, each) for dim, each in enumerate(self.at.dims))
        self.at = Placement(dims, partial, self.at.combiner if partial & self.at.partial else "sum")
        after = self.at.tile(self.shape, self.sizes)
        return Move(kind, axes, parts(axes, self.sizes), before, after, placement=self.at, **fields)
