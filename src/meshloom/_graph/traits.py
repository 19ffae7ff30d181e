"""What the passes know of a primitive. It is declared in one place, beside its rule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any] | None)

ALL, FIRST = slice(None), slice(1)


@dataclass(frozen=True)
class Traits:
    """Each default is the safe one: a primitive that declares nothing runs whole, once, just where it stands."""

    rule: Callable[[Any], Any] | None = None
    """From a node to its `Factors`."""
    elementwise: bool = False
    """Each element of its one result comes from the operands' at the same place."""
    adds: bool = False
    """It is a sum or a difference of its operands."""
    reduces: str | None = None
    """How it combines the elements along `params["axes"]`."""
    product: bool = False
    grouped: bool = False
    """A product whose third operand counts the rows of each group."""
    kernel: bool = False
    factorizes: bool = False
    """It is linear algebra on whole matrices."""
    draws: bool = False
    orders: bool = False
    """It compares the elements along a dimension."""
    edge: bool = False
    """It is where a value enters or leaves a user's `shard_map`."""

    widens: bool = False
    """Its result is a larger form of its operands together, as of a weight's codes and scales."""

    # The ways in which an operation only moves data.
    identity: bool = False
    reshapes: bool = False
    repeats: bool = False
    reorders: bool = False
    takes: bool = False
    """Its result is a part of its first operand."""
    joins: bool = False
    barrier: bool = False
    """It only orders the program: each result is the operand in the same position."""
    writes: int = 0
    """The position of the operand that it writes or adds into the first, in place."""

    linear: slice | None = None
    """The operands in which it is, all together: f(a + b) = f(a) + f(b)."""
    bilinear: bool = False
    """It is linear in either operand, while the other stays as it is."""
    stops_sums: bool = False
    """Though it is linear, a partial sum is reduced before it, since it rounds, fills in, or gains nothing."""
    exact: bool = False
    """It computes, and yet gives the same bits in any program."""

    once: bool = False
    """A second run, on another device or later, would give another result or repeat its effects."""
    calls_host: bool = False
    collective: str | None = None
    """The kind of message that it sends between devices."""

    cheap: bool = False
    """It is quicker to run again than to send its result, as a view is."""
    costly: bool = False
    """It is elementwise, but XLA keeps its result in place of computing it for each reader."""
    flops: Callable[[Any], float] | None = None
    """From a node to its arithmetic, where that outweighs its reading and writing."""
    jumps: Callable[[Any], tuple[float, float]] | None = None
    """From a node to how often it goes to an unforeseen place in its first operand, and the bytes of each visit."""

    @cached_property
    def keeps_order(self) -> bool:
        """Its result has the elements of its operand in their order, perhaps repeated."""
        return self.identity or self.reshapes or self.repeats

    @cached_property
    def rearranges(self) -> bool:
        """Its result has each element of its operand once."""
        return self.identity or self.reshapes or self.reorders

    @cached_property
    def copies(self) -> bool:
        """Its result has each element of its operand, and no other."""
        return self.rearranges or self.repeats

    @cached_property
    def only_moves(self) -> bool:
        return self.copies or self.takes or self.joins

    @cached_property
    def is_view(self) -> bool:
        """Any tile of its result can be made from tiles of its operands, in one pass."""
        return self.elementwise or self.reshapes or self.repeats or self.reorders or self.widens

    @cached_property
    def scatters(self) -> bool:
        """It writes at an array of indices, which is its second operand."""
        return self.writes == 2

    @cached_property
    def multiplies(self) -> bool:
        return self.product or self.kernel


TRAITS: dict[str, Traits] = {}
UNKNOWN = Traits()


def declare(names: str, **traits: Any) -> Callable[[Rule], Rule]:
    """Decorates the rule of some primitives. Given None, it declares that they have none."""

    def register(rule: Rule) -> Rule:
        assert TRAITS.keys().isdisjoint(names.split()), names
        TRAITS.update(dict.fromkeys(names.split(), Traits(rule, **traits)))
        return rule

    return register
