"""What the propagation finds out about a graph, which the later passes read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from meshloom._graph.factors import Factors, Kind
from meshloom._graph.graph import Node, Value
from meshloom._graph.placement import Axes, Choice, Placement, Sizes, allowed, merge, named, spread


@dataclass(frozen=True)
class Roles:
    """The axes of a mesh that have several devices, and what they are for."""

    sizes: Sizes
    batch: tuple[str, ...] = ()
    """Those that split the examples."""
    spread: frozenset[str] = frozenset()
    """Those that split the batch's leaves in any way, or the state for storage."""
    layerwise: bool = False
    recompute: str | None = None

    @classmethod
    def of(
        cls, axes: Sizes, batch: Iterable[str] = (), spread: Iterable[str] = (), *, layerwise: bool = False
    ) -> "Roles":
        sizes = {axis: size for axis, size in axes.items() if size > 1}
        batch = tuple(axis for axis in batch if axis in sizes)
        return cls(sizes, batch, frozenset(sizes.keys() & {*batch, *spread}), layerwise)


class Wish(NamedTuple):
    """The placement that a value will be needed in, because it flows into a leaf or a constraint."""

    dims: tuple[Axes, ...]
    leaf: str | None


class Instance(NamedTuple):
    """One way to run a node: its split, and by operand the axes over which it takes a partial sum."""

    choice: Choice
    carried: Mapping[int, frozenset[str]] = {}
    absorbed: Mapping[int, frozenset[str]] = {}
    """Likewise, for operands of which each device reads only its own rows. Its results are not partial for that."""


class Interior(NamedTuple):
    """The values between the `ragged_dot`s of some experts, and the nodes that make or read them."""

    values: set[Value]
    nodes: set[Node]


@dataclass
class Findings:
    roles: Roles
    factors: dict[Node, Factors]
    wishes: dict[Value, Wish]
    interiors: list[Interior]
    choices: dict[Node, Choice] = field(default_factory=dict)
    placements: dict[Value, Placement] = field(default_factory=dict)
    """Where each value is once any partial sum has been reduced."""
    stored: dict[Value, frozenset[str]] = field(default_factory=dict)
    """The axes that split a value only to save memory, so that it is gathered to meet the batch."""
    free: set[Value] = field(default_factory=set)
    """Values such as masks and random draws, of which any device can make any tile by itself."""
    views: set[Node] = field(default_factory=set)
    """Nodes that are run again wherever their result is needed, since their operand costs no more to move."""

    @cached_property
    def sizes(self) -> Sizes:
        return self.roles.sizes

    @cached_property
    def inside_experts(self) -> set[Value]:
        return {value for interior in self.interiors for value in interior.values}

    def placement(self, value: Value) -> Placement:
        return self.placements.get(value) or Placement.whole(value.shape)

    def firm_axes(self, value: Value) -> list[str]:
        stored = self.stored.get(value, ())
        return [axis for axis in self.placement(value).axes if axis not in stored]

    def is_active(self, value: Value) -> bool:
        """Whether it is split as the batch is."""
        return value in self.placements and not self.roles.spread.isdisjoint(self.firm_axes(value))

    def is_free(self, value: Value) -> bool:
        return value in self.free or value.constant is not None

    def operand(self, node: Node, instance: Instance, position: int) -> Placement:
        """Where an operand has to be."""
        factors, choice, value = self.factors[node], instance.choice, node.inputs[position]
        partial = instance.carried.get(position, frozenset()) | instance.absorbed.get(position, frozenset())
        if position == factors.addend:
            partial |= reduced_axes(choice)
        dims = [merge(choice, dim, self.sizes) for dim in factors.operands[position]]
        for i, dim in enumerate(factors.operands[position]):
            # A device that has the whole dimension takes its window from that.
            if dims[i] and position in dim[0].reach and not self.placement(value).dims[i]:
                dims[i] = ()
        return Placement(tuple(dims), partial)

    def result(self, node: Node, instance: Instance, position: int = 0) -> Placement:
        """Where a result is as the node leaves it."""
        choice = instance.choice
        dims = tuple(merge(choice, dim, self.sizes) for dim in self.factors[node].results[position])
        combiner = next((factor.combiner for factor in choice if factor.kind is Kind.REDUCED), "sum")
        summed = reduced_axes(choice).difference(*dims)
        return Placement(dims, summed.union(*instance.carried.values()), combiner)

    def choice_giving(self, node: Node, position: int, placement: Placement) -> Choice | None:
        """The split that makes a result right where it is needed, if there is one."""
        factors, choice = self.factors[node], Choice()
        for axes, dim in zip(placement.dims, factors.results[position], strict=True):
            choice |= spread(axes, dim, self.sizes)
        choice = self.allowed(node, choice)
        return choice if self.result(node, Instance(choice), position) == placement else None

    def allowed(self, node: Node, choice: Choice) -> Choice:
        factors = self.factors[node]
        return allowed(choice, (*factors.operands, *factors.results), self.sizes)


def reduced_axes(choice: Choice) -> frozenset[str]:
    return frozenset(axis for factor, axes in choice.items() if factor.kind is Kind.REDUCED for axis in named(axes))
