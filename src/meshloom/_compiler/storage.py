"""Choose the format in which a loop keeps each leaf."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from meshloom._compiler.strategy import Strategy
from meshloom._graph.placement import Placement
from meshloom._layout.cores import axes_on
from meshloom._layout.formats import Format, Spec, is_key

# Leaves up to this size stay whole, smallest first, while together they add this share to a device's state.
_TINY_BYTES = 2**14
_TINY_SHARE = 0.02
# A state of this many leaves, none above a page, stays whole: splitting takes time for each, and saves next to nothing.
_MANY_LEAVES = 128
_PAGE_BYTES = 2**12


@dataclass(frozen=True)
class Storage:
    format: Format
    reason: str | None = None
    """Why the leaf is not sharded, if it is not."""
    stored: frozenset[str] = frozenset()
    """The axes over which it is gathered to meet the batch."""


def choose_storage(asked: Sequence[Format], whole: Sequence[bool], strategy: Strategy) -> list[Storage]:
    """Add the state's axes to the formats that the user's layouts ask for, unless they ask for a `whole` leaf."""
    tiny = _tiny_limit(asked, math.prod(strategy.mesh.shape[axis] for axis in strategy.state_axes))
    return [_choose(format, strategy, tiny, flag) for format, flag in zip(asked, whole, strict=True)]


def gathered_storage(asked: Format, strategy: Strategy) -> Storage:
    """For a leaf that the step never changes. Only its layout splits it."""
    own = {axis for axes in asked.spec for axis in axes}
    reason = 'frozen="gathered", and the step never changes it' if own.isdisjoint(strategy.state_axes) else None
    return Storage(asked, reason, frozenset(own.intersection(strategy.batch_axes)))


def _choose(format: Format, strategy: Strategy, tiny: int, whole: bool) -> Storage:
    own = {axis for axes in format.spec for axis in axes}
    missing = tuple(axis for axis in axes_on(format.mesh, strategy.state_axes) if axis not in own)
    stored = frozenset(own.intersection(strategy.batch_axes))
    if reason := _why_whole(format, strategy, tiny, whole):
        return Storage(format, reason if own.isdisjoint(strategy.state_axes) else None, stored)
    # A scan takes a layer at a time from the first dimension, so each replica needs a piece of every layer.
    skip = int((strategy.update == "layerwise" or format.rounds > 1) and len(format.shape) > 1)
    spec = _with_axes(format.shape, format.spec, format.mesh.shape, missing, skip) if missing else format.spec
    return Storage(replace(format, spec=spec), None, stored.union(missing))


def _why_whole(format: Format, strategy: Strategy, tiny: int, whole: bool) -> str | None:
    if not strategy.state_axes:
        return "there is one replica" if strategy.replicas == 1 else "state_axis has one device"
    if whole:
        return "its layout is replicated"
    if strategy.update == "replicated":
        return 'update="replicated"'
    if is_key(format.dtype):
        return "a PRNG key"
    if format.total_bytes <= format.dtype.itemsize:
        return "a scalar" if format.total_bytes else "empty"
    is_tiny = format.total_bytes <= tiny or (format.rounds > 1 and len(format.shape) == 1)
    return "too small to be worth splitting" if is_tiny else None


def _with_axes(shape: tuple[int, ...], spec: Spec, sizes: Mapping[str, int], axes: tuple[str, ...], skip: int) -> Spec:
    """`spec` with `axes` added on the dimensions, from `skip` on, that need the least padding."""

    def cost(dim: int) -> tuple[float, bool]:
        parts = math.prod(sizes[name] for name in (*spec[dim], *axes))
        return -(-shape[dim] // parts) * parts / shape[dim], bool(spec[dim])

    def growth(option: Spec) -> int:
        return math.prod(Placement(option).tile(shape, sizes))

    best = min(range(skip, len(shape)), key=cost)
    together = (*spec[:best], (*spec[best], *axes), *spec[best + 1 :])
    if len(axes) == 1:
        return together
    # Axes that share a dimension share a collective.
    apart = _with_axes(shape, _with_axes(shape, spec, sizes, axes[:1], skip), sizes, axes[1:], skip)
    return min(together, apart, key=growth)


def _tiny_limit(formats: Sequence[Format], count: int) -> int:
    """A limit by size, so that a weight and its optimizer slots fall on the same side."""
    if len(formats) >= _MANY_LEAVES and all(format.total_bytes <= _PAGE_BYTES for format in formats):
        return _PAGE_BYTES
    allowance = _TINY_SHARE * sum(format.total_bytes for format in formats) / formats[0].mesh.size if formats else 0
    limit = 0
    for size in sorted({format.total_bytes for format in formats if format.total_bytes <= _TINY_BYTES}):
        allowance -= sum(f.device_bytes for f in formats if f.total_bytes == size) * (1 - 1 / count)
        if allowance < 0:
            break
        limit = size
    return limit
