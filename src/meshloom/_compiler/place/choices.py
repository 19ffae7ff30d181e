"""List the splits that one operation could have, given where its operands are.

Every one is right, since the rule allows it. Which are listed is a guess, and costs only speed.
"""

import itertools
from collections.abc import Iterator

from meshloom._compiler.place.partition import Partition, Split
from meshloom._graph.factors import Factor, Kind
from meshloom._graph.graph import Node, Value
from meshloom._graph.placement import Axes, Choice, named, parts, spread

_MOST_CHOICES = 64


class Choices:
    """For each axis, the factors that it could go on. None stands for gathering."""

    def __init__(self, node: Node, found: Partition) -> None:
        self.node, self.found, self.factors, self.is_product = node, found, found.factors[node], node.traits.product
        self.fixed: Choice = {}
        if "spec" in node.params:
            fixed = (factor for factor in self.factors.all() if factor.fixed is not None)
            self.fixed = {factor: tuple(a for a in factor.fixed or () if a in found.sizes) for factor in fixed}
        self.barred = node.manual.union(*map(named, self.fixed.values()))
        self.options: dict[str, list[Factor | None]] = {}
        self.offers: dict[Factor, dict[Axes, int]] = {}
        """For each factor, the axes that operands have on it, and the bytes of those operands."""
        self.working: set[tuple[Factor, str]] = set()
        """The options under which an axis splits the work, and is more than storage."""
        self.active = [value for value in node.inputs if found.is_active(value)]
        self._list()

    def __iter__(self) -> Iterator[Split]:
        for picked in itertools.islice(itertools.product(*self.options.values()), _MOST_CHOICES):
            choice: Choice = {}
            for axis, factor in zip(self.options, picked, strict=True):
                if factor is not None:
                    choice[factor] = (*choice.get(factor, ()), axis)
            ordered = {factor: self._ordered(factor, axes) for factor, axes in choice.items()}
            yield self.found.split(self.node, ordered | self.fixed, checked=True)

    def _ordered(self, factor: Factor, axes: Axes) -> Axes:
        """As far as can be in an order that an operand has them in already."""
        offers = self.offers.get(factor, {})
        fitting = (offer for offer in offers if set(named(offer)) <= set(axes))
        first = max(fitting, key=lambda offer: (len(offer), offers[offer]), default=())
        return (*first, *(axis for axis in axes if axis not in first))

    def _add(self, factor: Factor | None, axis: str, *, works: bool) -> None:
        if factor not in self.options.setdefault(axis, []):
            self.options[axis].append(factor)
        if factor is not None and works:
            self.working.add((factor, axis))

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
                    self.offers.setdefault(factor, {}).setdefault(own, self.found.bytes_of(value))
                for axis in named(axes):
                    home, stored = homes.get(axis), self._is_stored(value, axis)
                    if axis in self.barred or (stored and meets_batch and not self._may_stay(value, home)):
                        continue
                    if home is not None:
                        self._add(home, axis, works=not stored or (self.is_product and bool(self.active)))
                    if home is None or home.picks or (home.kind is Kind.REDUCED and node.traits.scatters):
                        astray.append((position, axis, home))
        for position, axis, home in astray:
            self._find_another(position, axis, home)
        if self.is_product:
            self._add_constrained()
        self._add_noise(rows)
        for axis, factors in list(self.options.items()):
            costly = any(factor and (factor.picks or factor.kind is Kind.NEIGHBOURING) for factor in factors)
            if (costly and not self.is_product) or any(map(self._is_contested, factors)):
                self._add(None, axis, works=False)

    def _is_open(self, factor: Factor) -> bool:
        return factor.kind is not Kind.WHOLE and factor.fixed is None

    def _is_contested(self, factor: Factor | None) -> bool:
        offers = self.offers.get(factor, ()) if factor else ()
        return len({offer[0] for offer in offers}) > 1

    def _is_stored(self, value: Value, axis: str) -> bool:
        """A weight that a constraint has put on the batch's axis still gives way to the batch."""
        found, facts = self.found, self.found.of(value)
        gives_way = axis in found.axes.batch and not facts.of_batch and any(found.of(x).of_batch for x in self.active)
        return axis in facts.stored or gives_way

    def _may_stay(self, value: Value, factor: Factor | None) -> bool:
        """Whether the batch might come to a stored value: to experts or a large buffer, never to a dense weight."""
        if factor is None or self.node.name == "gather":
            return False
        if self.is_product:
            return self._counts_experts(factor) or self._leads_a_stack(value, factor)
        return all(self.found.bytes_of(value) >= self.found.bytes_of(other) for other in self.active)

    def _counts_experts(self, factor: Factor) -> bool:
        everywhere = all((factor,) in dims for dims in (*self.factors.operands, *self.factors.results))
        return factor.groups or everywhere

    def _leads_a_stack(self, value: Value, factor: Factor) -> bool:
        """Whether it counts matrices that each meet every row, as experts do that all see the whole batch."""
        dims = self.factors.operands[self.node.inputs.index(value)]
        is_stack = self.node.traits.bilinear and len(dims) > 2 and not self.found.of(value).is_matrix
        return is_stack and dims[0] == (factor,) and factor.kind is Kind.PARALLEL

    def _find_another(self, position: int, axis: str, current: Factor | None) -> None:
        """A place for an axis that cannot stay on its dimension, or stays there only at a price."""
        value, found = self.node.inputs[position], self.found
        works = not self._is_stored(value, axis)
        if self.is_product or (current is None and axis in self.options):
            return
        if self.node.traits.writes and position:
            # The gradient of a table is left to the embeddings' pass, which sees all its parts.
            constraint = found.constraints.get(self.node.outputs[0])
            if current is None or constraint is None or constraint.leaves is None:
                for dim in self.factors.results[0]:
                    if dim and dim[0].positional and dim[0].size >= found.sizes[axis]:
                        self._add(dim[0], axis, works=works)
            return
        if current is not None and (self.node.name == "gather" or not found.is_active(value)):
            return
        for dim, axes in zip(self.factors.operands[position], found.placement(value).dims, strict=True):
            if len(dim) == 1 and dim[0].kind is Kind.PARALLEL and self._is_open(dim[0]):
                taken = {*named(axes), *(other for other, factors in self.options.items() if dim[0] in factors)}
                if dim[0].size % parts((*taken, axis), found.sizes) == 0:
                    self._add(dim[0], axis, works=works)
                    return

    def _add_constrained(self) -> None:
        """The gradient of experts can be made where they are kept, in place of a sum over the batch."""
        constraint = self.found.constraints.get(self.node.outputs[0])
        for axes, dim in zip(constraint.dims if constraint else (), self.factors.results[0], strict=False):
            if len(dim) == 1 and self._is_open(dim[0]) and self._counts_experts(dim[0]):
                for axis in named(axes):
                    if axis in self.options or (dim[0].groups and axis not in self.barred):
                        self._add(dim[0], axis, works=False)

    def _rows_of_free_operand(self) -> list[tuple[int, Factor]]:
        """The factors that only a free operand brings to a product or a look-up, such as the examples of noise."""
        if not self.is_product and self.node.name != "gather":
            return []
        return [
            (position, dim[0])
            for position in ((0, 1) if self.is_product else (1,))
            if (facts := self.found.of(self.node.inputs[position])).is_free and (self.is_product or facts.is_drawn)
            for dim in self.factors.operands[position]
            if len(dim) == 1 and dim[0].kind is Kind.PARALLEL and dim not in self.factors.operands[1 - position]
        ]

    def _add_noise(self, rows: list[tuple[int, Factor]]) -> None:
        """Noise that meets the weights with no batch beside it is a batch itself."""
        found = self.found
        axes = tuple(axis for axis in found.axes.batch if axis not in self.barred and axis not in self.options)
        if self.active or not axes:
            return
        drawn = [(position, factor) for position, factor in rows if found.of(self.node.inputs[position]).is_drawn]
        tied = (
            factor
            for position, factor in drawn
            if found.counts_rows(self.node.inputs[position], self.factors.operands[position].index((factor,)), axes[0])
        )
        leading = (factor for position, factor in drawn if not position and factor.size >= parts(axes, found.sizes))
        if factor := next(itertools.chain(tied, leading), None):
            for axis in axes:
                self._add(factor, axis, works=True)
