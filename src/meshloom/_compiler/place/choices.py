"""List the ways in which one operation could be split, given where its operands are.

Every way is right, since the rule allows it. Which are listed is a guess, and costs only speed.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from meshloom._compiler.place.partition import Findings
from meshloom._graph.factors import Factor, Kind
from meshloom._graph.graph import Node, Value
from meshloom._graph.placement import Axes, Choice, named, parts, spread
from meshloom._graph.rules.indexing import SCATTERS
from meshloom._graph.rules.products import PRODUCTS

_WRITES = (*SCATTERS, "dynamic_update_slice")
_MOST_CHOICES = 64


@dataclass
class Lineage:
    """Where values come from, as far as that bears on which of two should move."""

    of_batch: set[Value] = field(default_factory=set)
    drawn: set[Value] = field(default_factory=set)
    """Free values that are random."""
    summed: set[Value] = field(default_factory=set)
    """What is computed from a sum over the batch, and is no longer split as the batch is."""
    weights: dict[Value, int] = field(default_factory=dict)
    """For a view, the bytes of what it is a view of."""
    matrices: set[Value] = field(default_factory=set)
    """Those that are one matrix reshaped, as into heads, and so no stack of experts."""
    lengths: dict[str, set[int]] = field(default_factory=dict)
    """For each axis that splits the batch, the sizes of the dimensions that it has been seen on."""

    def bytes_of(self, value: Value) -> int:
        return self.weights.get(value, value.nbytes)


class Choices:
    """For each axis, the factors that it could go on. None stands for gathering."""

    def __init__(self, node: Node, found: Findings, lineage: Lineage) -> None:
        self.node, self.found, self.lineage, self.factors = node, found, lineage, found.factors[node]
        self.is_product = node.name in PRODUCTS
        self.fixed: Choice = {}
        if "spec" in node.params:
            fixed = (factor for factor in self.factors.all() if factor.fixed is not None)
            self.fixed = {factor: tuple(a for a in factor.fixed or () if a in found.sizes) for factor in fixed}
        self.barred = node.manual.union(*map(named, self.fixed.values()))
        self.options: dict[str, list[Factor | None]] = {}
        self.offers: dict[Factor, dict[Axes, int]] = {}
        """For each factor, the axes that operands have on it, and the bytes of those operands."""
        self.firm: set[tuple[Factor, str]] = set()
        """The options under which an axis goes on being more than storage."""
        self.active = [value for value in node.inputs if found.is_active(value)]
        self._list()

    def __iter__(self) -> Iterator[Choice]:
        for picked in itertools.islice(itertools.product(*self.options.values()), _MOST_CHOICES):
            choice: Choice = {}
            for axis, factor in zip(self.options, picked, strict=True):
                if factor is not None:
                    choice[factor] = (*choice.get(factor, ()), axis)
            ordered = {factor: self._ordered(factor, axes) for factor, axes in choice.items()}
            yield self.found.allowed(self.node, ordered | self.fixed)

    def _ordered(self, factor: Factor, axes: Axes) -> Axes:
        """As far as can be in an order that an operand has them in already."""
        offers = self.offers.get(factor, {})
        fitting = (offer for offer in offers if set(named(offer)) <= set(axes))
        first = max(fitting, key=lambda offer: (len(offer), offers[offer]), default=())
        return (*first, *(axis for axis in axes if axis not in first))

    def _add(self, factor: Factor | None, axis: str, *, firm: bool) -> None:
        if factor not in self.options.setdefault(axis, []):
            self.options[axis].append(factor)
        if factor is not None and firm:
            self.firm.add((factor, axis))

    def _list(self) -> None:
        node, found = self.node, self.found
        rows = self._rows_of_free_operand()
        meets_batch = bool(self.active or rows)
        astray: list[tuple[int, str, Factor | None]] = []
        for position, value in sorted(enumerate(node.inputs), key=lambda pair: pair[1] not in self.active):
            for axes, dim in zip(found.placement(value).dims, self.factors.operands[position], strict=True):
                offered = {f: own for f, own in spread(axes, dim, found.sizes).items() if self._is_open(f)}
                homes = {axis: factor for factor, own in offered.items() for axis in named(own)}
                for factor, own in offered.items():
                    self.offers.setdefault(factor, {}).setdefault(own, self.lineage.bytes_of(value))
                for axis in named(axes):
                    home, stored = homes.get(axis), self._is_stored(value, axis)
                    if axis in self.barred or (stored and meets_batch and not self._may_stay(value, home)):
                        continue
                    if home is not None:
                        self._add(home, axis, firm=not stored or (self.is_product and bool(self.active)))
                    if home is None or home.picks or (home.kind is Kind.REDUCED and node.name in SCATTERS):
                        astray.append((position, axis, home))
        for position, axis, home in astray:
            self._find_another(position, axis, home)
        if self.is_product:
            self._add_wished()
        self._add_noise(rows)
        for axis, factors in list(self.options.items()):
            costly = any(factor and (factor.picks or factor.kind is Kind.NEIGHBOURING) for factor in factors)
            if (costly and not self.is_product) or any(map(self._is_contested, factors)):
                self._add(None, axis, firm=False)

    def _is_open(self, factor: Factor) -> bool:
        return factor.kind is not Kind.WHOLE and factor.fixed is None

    def _is_contested(self, factor: Factor | None) -> bool:
        offers = self.offers.get(factor, ()) if factor else ()
        return len({offer[0] for offer in offers}) > 1

    def _is_stored(self, value: Value, axis: str) -> bool:
        """A weight that a constraint has put on the batch's axis still gives way to the batch."""
        if axis in self.found.stored.get(value, ()):
            return True
        of_batch = self.lineage.of_batch
        return axis in self.found.roles.batch and value not in of_batch and not of_batch.isdisjoint(self.active)

    def _may_stay(self, value: Value, factor: Factor | None) -> bool:
        """Whether the batch might come to a stored value: to experts or a large buffer, never to a dense weight."""
        if factor is None or self.node.name == "gather":
            return False
        if self.is_product:
            return self._counts_experts(factor) or self._leads_a_stack(value, factor)
        return all(self.lineage.bytes_of(value) >= self.lineage.bytes_of(other) for other in self.active)

    def _counts_experts(self, factor: Factor) -> bool:
        everywhere = all((factor,) in dims for dims in (*self.factors.operands, *self.factors.results))
        return factor.groups or everywhere

    def _leads_a_stack(self, value: Value, factor: Factor) -> bool:
        """Whether it counts matrices that each meet every row, as experts do that all see the whole batch."""
        dims = self.factors.operands[self.node.inputs.index(value)]
        is_stack = self.node.name == "dot_general" and len(dims) > 2 and value not in self.lineage.matrices
        return is_stack and dims[0] == (factor,) and factor.kind is Kind.PARALLEL

    def _find_another(self, position: int, axis: str, current: Factor | None) -> None:
        """A place for an axis that cannot stay on its dimension, or stays there only at a price."""
        value, found = self.node.inputs[position], self.found
        firm = not self._is_stored(value, axis)
        if self.is_product or (current is None and axis in self.options):
            return
        if self.node.name in _WRITES and position:
            # The gradient of a table is left to `tables`, which sees all its parts.
            wish = found.wishes.get(self.node.outputs[0])
            if current is None or wish is None or wish.leaf is None:
                for dim in self.factors.results[0]:
                    if dim and dim[0].positional and dim[0].size >= found.sizes[axis]:
                        self._add(dim[0], axis, firm=firm)
            return
        if current is not None and (self.node.name == "gather" or not found.is_active(value)):
            return
        for dim, axes in zip(self.factors.operands[position], found.placement(value).dims, strict=True):
            if len(dim) == 1 and dim[0].kind is Kind.PARALLEL and self._is_open(dim[0]):
                taken = {*named(axes), *(other for other, factors in self.options.items() if dim[0] in factors)}
                if dim[0].size % parts((*taken, axis), found.sizes) == 0:
                    self._add(dim[0], axis, firm=firm)
                    return

    def _add_wished(self) -> None:
        """The gradient of experts can be made where they are kept, in place of a sum over the batch."""
        wish = self.found.wishes.get(self.node.outputs[0])
        for axes, dim in zip(wish.dims if wish else (), self.factors.results[0], strict=False):
            if len(dim) == 1 and self._is_open(dim[0]) and self._counts_experts(dim[0]):
                for axis in named(axes):
                    if axis in self.options or (dim[0].groups and axis not in self.barred):
                        self._add(dim[0], axis, firm=False)

    def _rows_of_free_operand(self) -> list[tuple[int, Factor]]:
        """The factors that only a free operand brings to a product or a look-up, such as the examples of noise."""
        if not self.is_product and self.node.name != "gather":
            return []
        return [
            (position, dim[0])
            for position in ((0, 1) if self.is_product else (1,))
            if self.node.inputs[position] in self.found.free
            and (self.is_product or self.node.inputs[position] in self.lineage.drawn)
            for dim in self.factors.operands[position]
            if len(dim) == 1 and dim[0].kind is Kind.PARALLEL and dim not in self.factors.operands[1 - position]
        ]

    def _add_noise(self, rows: list[tuple[int, Factor]]) -> None:
        """Noise that meets the weights with no batch beside it is a batch itself."""
        axes = tuple(axis for axis in self.found.roles.batch if axis not in self.barred and axis not in self.options)
        if self.active or not axes:
            return
        seen = self.lineage.lengths.get(axes[0], ())
        for position, factor in sorted(rows, key=lambda row: row[1].size not in seen):
            is_rows = factor.size in seen or (factor.size >= parts(axes, self.found.sizes) and not position)
            if is_rows and self.node.inputs[position] in self.lineage.drawn:
                for axis in axes:
                    self._add(factor, axis, firm=True)
                return
