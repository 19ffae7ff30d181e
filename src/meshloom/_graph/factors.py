"""What a rule says about an operation: its dimensions as factors, and how to compute it on tiles.

As in einsum, a matrix product is `(i k, k j) -> (i j)`. A dimension is a tuple of factors, major first: one as a
rule, several where a reshape or a grouped convolution merges them, and none if it cannot be split.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._graph.graph import Node


class Kind(Enum):
    PARALLEL = "tiles are independent"
    REDUCED = "tiles give partial results, which a combiner joins, but for a result that has the factor"
    NEIGHBOURING = "a tile needs parts of others"
    WHOLE = "it cannot be split"


class Window(NamedTuple):
    """Tile `i` sees `length` elements of a dimension from `start + i * step` on. Beyond the ends it sees garbage."""

    start: int
    step: int
    length: int


@dataclass(eq=False, slots=True)
class Factor:
    size: int
    kind: Kind = Kind.PARALLEL
    combiner: str = "sum"
    picks: bool = False
    """A reduced factor of which one tile has each result, and the others give zero."""
    lands: int | None = None
    """For one that picks, the dimension of the result that takes its place, if any does."""
    positional: bool = False
    """Whether a tile has to know where it lies, so that it must be one contiguous piece."""
    groups: bool = False
    """Whether it counts experts, each of which sees only its own rows."""
    circulates: bool = False
    """A neighbouring factor whose tiles the operation itself hands from device to device."""
    reach: Mapping[int, Callable[[int], Window]] = field(default_factory=dict)
    """By operand, what a tile of a given length needs, where that is not simply its own part."""
    multiple: int = 1
    """The length of a tile is rounded up to a multiple of this."""
    fixed: tuple[str, ...] | None = None
    """The mesh axes that the user has chosen for it."""


Dim = tuple[Factor, ...]


@dataclass(eq=False, slots=True)
class Factors:
    operands: Sequence[Sequence[Dim]]
    results: Sequence[Sequence[Dim]]
    on_tiles: Callable[..., Sequence[Any]] | None = None
    """`on_tiles(tiles, *operands)` gives one tile's results. None if the operation itself does."""
    addend: int | None = None
    """An operand that is added to the sum, and so must be counted on one tile only."""
    others: Dim = ()
    """Factors that are in no dimension."""

    def all(self) -> list[Factor]:
        dims = (dim for value in (*self.operands, *self.results) for dim in value)
        return list(dict.fromkeys([*(factor for dim in dims for factor in dim), *self.others]))


def parallel(shape: Sequence[int]) -> list[Dim]:
    return [(Factor(size),) for size in shape]


def whole(shape: Sequence[int]) -> list[Dim]:
    return [()] * len(shape)


@dataclass(frozen=True)
class Tiles:
    """One device's share of an operation. All tiles have one shape, and the padding of the last ones is garbage."""

    node: Node
    factors: Factors
    parts: Mapping[Factor, int]
    """How many tiles each split factor has."""
    index: Any = None
    """From a factor to which of them this is."""
    wide: bool = False
    """Whether to hold narrow floats in float32, as partial sums are."""
    send: Callable[[Factor, Sequence[int], Any], Any] | None = None

    def pass_on(self, factor: Factor, receivers: Sequence[int], array: Any) -> Any:
        """Along a factor that circulates, each tile gives its array to the one that is listed for it."""
        assert self.send is not None and factor.circulates
        return self.send(factor, receivers, array)

    def compute(self, *operands: Any) -> Sequence[Any]:
        """The results, at the shapes of `result_shape`, from operands that have been cut as `window` says."""
        if self.wide and "preferred_element_type" not in self.node.params:
            narrow = zip(operands, self.node.inputs, strict=True)
            operands = tuple(jnp.asarray(x, np.float32) if value.is_float else x for x, value in narrow)
        if self.factors.on_tiles is None or not (self.parts or self.wide):
            return self.run(*operands)
        return self.factors.on_tiles(self, *operands)

    def run(self, *operands: Any, **changes: Any) -> Sequence[Any]:
        """The operation itself, with some of its parameters changed."""
        assert self.node.run is not None
        if self.wide:
            changes |= _widened(self.node)
        return self.node.run(*operands, **changes)

    def length(self, factor: Factor) -> int:
        if factor not in self.parts:
            return factor.size
        return -(-factor.size // (self.parts[factor] * factor.multiple)) * factor.multiple

    def start(self, factor: Factor) -> Any:
        return self.index(factor) * self.length(factor) if factor in self.parts else 0

    def is_split(self, dim: Dim) -> bool:
        return any(factor in self.parts for factor in dim)

    def shape(self, dims: Sequence[Dim], whole_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            math.prod(map(self.length, dim)) if self.is_split(dim) else size
            for dim, size in zip(dims, whole_shape, strict=True)
        )

    def result_shape(self, position: int = 0) -> tuple[int, ...]:
        return self.shape(self.factors.results[position], self.node.outputs[position].shape)

    def window(self, position: int, dim: int) -> Window | None:
        """The part of an operand's dimension that this tile takes, if only its major factor is split."""
        factors = self.factors.operands[position][dim]
        if not factors or factors[0] not in self.parts or self.is_split(factors[1:]):
            return None
        length = math.prod(map(self.length, factors))
        reach = factors[0].reach.get(position)
        return reach(length) if reach else Window(0, length, length)

    def inside(self, position: int, shape: Sequence[int], *, parallel_too: bool = False) -> Any:
        """Where a tile of an operand holds real elements, or None if it always does.

        Garbage along a parallel factor reaches only the padding of the results, so that counts as real.
        """
        mask = None
        for dim, size in enumerate(self.node.inputs[position].shape):
            window = self.window(position, dim)
            if window is None:
                continue
            factor = self.factors.operands[position][dim][0]
            ends = window.start, window.start + (self.parts[factor] - 1) * window.step
            all_real = 0 <= min(ends) <= max(ends) <= size - window.length
            if all_real or (factor.kind is Kind.PARALLEL and not parallel_too):
                continue
            at = lax.broadcasted_iota(np.int32, shape, dim) + (window.start + self.index(factor) * window.step)
            real = (at >= 0) & (at < size)
            mask = real if mask is None else mask & real
        return mask

    def masked(self, position: int, array: Any, fill: Any, *, parallel_too: bool = False) -> Any:
        """A tile of an operand, with `fill` in place of its garbage."""
        mask = self.inside(position, np.shape(array), parallel_too=parallel_too)
        return array if mask is None else lax.select(mask, array, lax.full_like(array, fill))


def identity(combiner: str, dtype: Any) -> np.ndarray:
    """The value that changes no result of `combiner`."""
    if combiner in ("max", "min"):
        if dtype == np.bool_:
            return np.array(combiner == "min")
        if jnp.issubdtype(dtype, jnp.integer):
            bounds: Any = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        else:
            # The narrowest floats have no infinity.
            has_infinity = np.isinf(np.array(np.inf).astype(dtype))
            bounds = (-np.inf, np.inf) if has_infinity else (jnp.finfo(dtype).min, jnp.finfo(dtype).max)
        return np.array(bounds[combiner == "min"], dtype)
    return np.array({"prod": 1, "and": -1}.get(combiner, 0)).astype(dtype)


def _widened(node: Node) -> dict[str, Any]:
    if "preferred_element_type" in node.params:
        return {"preferred_element_type": np.dtype(np.float32)}
    return {"out_dtype": None} if "out_dtype" in node.params else {}
