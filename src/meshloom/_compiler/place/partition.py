"""Where each value of a graph is, and how each node is split. The placing passes write it, and later ones read it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from meshloom._compiler.axes import MeshAxes
from meshloom._graph.dimensions import Strands
from meshloom._graph.factors import Factors, Kind, Tiles
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.placement import Axes, Choice, Placement, Sizes, allowed, merge, named, parts, spread

ByOperand = Mapping[int, frozenset[str]]
NONE: frozenset[str] = frozenset()
_NO: ByOperand = {}


class Constraint(NamedTuple):
    """Where a value will be needed, because it flows into a result or into a layout that the step asks for."""

    dims: tuple[Axes, ...]
    leaves: tuple[str, ...] | None
    """The paths that it flows into, nearest first. None if it flows into no result."""


class Facts(NamedTuple):
    """Where a value is once any partial sum has been reduced, and where it came from."""

    placement: Placement
    stored: frozenset[str] = NONE
    """The axes that split it only to save memory, so that it is gathered to meet the batch. Others split the work."""
    is_active: bool = False
    """Whether it is split as the batch is."""
    of_batch: bool = False
    is_summed: bool = False
    """Whether it comes from a sum over the batch, as a gradient does."""
    is_free: bool = False
    """Whether any device can make any tile of it by itself, as of a mask."""
    is_drawn: bool = False
    is_matrix: bool = False
    """Whether it is one matrix reshaped, as into heads, and so no stack of experts."""
    view_of: int = 0
    """For a view, the bytes of what it is a view of."""


class Split:
    """One way to run a node, and where its rule then has the operands and the results. Like nodes share one.

    `carried` has the axes over which it takes partial sums. `absorbed` has those of operands of which each device
    reads only its own rows, so that its results are not partial for that.
    """

    def __init__(
        self, node: Node, factors: Factors, choice: Choice, carried: ByOperand, absorbed: ByOperand, sizes: Sizes
    ) -> None:
        self.factors, self.choice, self.carried, self.absorbed = factors, choice, carried, absorbed
        self.parts = {factor: parts(axes, sizes) for factor, axes in choice.items()}
        self.ring = tuple(axis for factor, axes in choice.items() if factor.circulates for axis in named(axes))
        self.has_windows = any(factor.reach for factor in choice) or any(
            len(dim) > 1 or dim[0].size != size
            for value, dims in zip(node.inputs, factors.operands, strict=True)
            for size, dim in zip(value.shape, dims, strict=True)
            if dim and dim[0] in choice
        )
        """Whether an operand's tile may be other than its placement's."""
        reduced = [factor for factor in choice if factor.kind is Kind.REDUCED]
        self.reduced = frozenset(axis for factor in reduced for axis in named(choice[factor]))
        self.operands, self.results = list[Placement](), list[Placement]()
        for i, own in enumerate(factors.operands):
            partial = carried.get(i, NONE) | absorbed.get(i, NONE) | (self.reduced if i == factors.addend else NONE)
            self.operands.append(Placement(tuple(merge(choice, dim, sizes) for dim in own), partial))
        for own in factors.results:
            dims = tuple(merge(choice, dim, sizes) for dim in own)
            partial = self.reduced.difference(*dims).union(*carried.values())
            self.results.append(Placement(dims, partial, reduced[0].combiner if reduced else "sum"))
        self.shapes = list(map(Tiles(node, factors, self.parts).result_shape, range(len(node.outputs))))
        """Those of a device's results."""


@dataclass
class Partition:
    graph: Graph
    axes: MeshAxes
    factors: dict[Node, Factors]
    constraints: dict[Value, Constraint]
    interiors: list[tuple[set[Value], set[Node]]]
    """The values between the grouped products of some experts, and the nodes that make or read them."""
    facts: dict[Value, Facts] = field(default_factory=dict)
    splits: dict[Node, Split] = field(default_factory=dict)
    """As the operands' placements suggest."""
    views: set[Node] = field(default_factory=set)
    """Nodes that are run again wherever their result is needed, since their operand costs no more to move."""
    batches: dict[Value, None] = field(default_factory=dict)
    """The values with which a split of the batch begins."""

    partial: dict[Value, frozenset[str]] = field(default_factory=dict)
    """The axes over which a value is computed as a partial sum."""
    travelling: dict[Value, frozenset[str]] = field(default_factory=dict)
    """Those of them over which it is handed on so. It is reduced over the others where it is made."""
    carrying: dict[Node, Split] = field(default_factory=dict)
    """For a node that takes partial sums, its split less the axes that those need."""

    needed: dict[Value, dict[Placement, list[Node | None]]] = field(default_factory=lambda: defaultdict(dict))
    """Where a value is needed, and by which nodes. None stands for the end of the step or of a body."""
    instances: dict[Node, list[Split]] = field(default_factory=dict)
    """The splits with which a node is run: several, for a view that is needed in several places."""
    _known: dict[object, Split] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> Sizes:
        return self.axes.sizes

    @cached_property
    def inside_experts(self) -> set[Value]:
        return {value for values, _ in self.interiors for value in values}

    @cached_property
    def strands(self) -> Strands:
        return Strands(self.graph, self.factors)

    def of(self, value: Value) -> Facts:
        return self.facts.get(value) or Facts(Placement.whole(value.shape))

    def placement(self, value: Value) -> Placement:
        return self.of(value).placement

    def as_made(self, value: Value) -> Placement:
        """Before any partial sum is reduced, which is how it crosses the edge of a body."""
        return self.placement(value).carrying(self.partial.get(value, NONE))

    def work_axes(self, value: Value) -> list[str]:
        facts = self.of(value)
        return [axis for axis in facts.placement.axes if axis not in facts.stored]

    def is_active(self, value: Value) -> bool:
        return value in self.facts and self.facts[value].is_active

    def is_free(self, value: Value) -> bool:
        return value.constant is not None or self.of(value).is_free

    def bytes_of(self, value: Value) -> int:
        return self.of(value).view_of or value.nbytes

    def counts_rows(self, value: Value, dim: int, axis: str) -> bool:
        """Whether the operations tie a dimension to one that the axis splits in the batch."""
        split = ((x, i) for x in self.batches for i, axes in enumerate(self.placement(x).dims) if axis in axes)
        return any(self.strands.all_of(x)[i] == self.strands.all_of(value)[dim] for x, i in split)

    def split(
        self, node: Node, choice: Choice, carried: ByOperand = _NO, absorbed: ByOperand = _NO, *, checked: bool = False
    ) -> Split:
        """If `checked`, what the rule does not allow is taken out of the choice."""
        factors = self.factors[node]
        if checked:
            choice = allowed(choice, (*factors.operands, *factors.results), self.sizes)
        key = factors, frozenset(choice.items()), frozenset(carried.items()), frozenset(absorbed.items())
        return self._known.get(key) or self._known.setdefault(
            key, Split(node, factors, choice, carried, absorbed, self.sizes)
        )

    def operands(self, node: Node, split: Split) -> Sequence[Placement]:
        """Where they have to be. A device that has a whole dimension takes its window from that."""
        if not split.has_windows:
            return split.operands
        needed = list(split.operands)
        for position, value in enumerate(node.inputs):
            for i, dim in enumerate(split.factors.operands[position]):
                if dim and position in dim[0].reach and not self.placement(value).dims[i]:
                    needed[position] = needed[position].with_dim(i, ())
        return needed

    def split_giving(self, node: Node, position: int, placement: Placement) -> Split | None:
        """The one that makes a result right where it is needed, if there is one."""
        choice = Choice()
        for axes, dim in zip(placement.dims, self.factors[node].results[position], strict=True):
            choice |= spread(axes, dim, self.sizes)
        split = self.split(node, choice, checked=True)
        return split if split.results[position] == placement else None
