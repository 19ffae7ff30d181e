"""Follow the batch's rows through a loss, to find whether it is a sum of terms that each see one row."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshloom._graph.factors import Kind
from meshloom._graph.graph import Graph, Node, Value
from meshloom._ops.microbatches.pieces import Piece, Pieces, Rules, in_dims, in_factors, is_summed, keeps_apart, moved

_ONE = frozenset([1.0])
_MOST_SCALES = 16
# With these a loss keeps a count from being zero.
_GUARDS = ("add", "clamp", "convert_element_type", "max", "select_n")


@dataclass(frozen=True)
class RowUse:
    pieces: Pieces = frozenset()
    summed: bool = False
    """Whether rows have been added up in it. Only what is linear may follow."""
    scales: frozenset[float] = _ONE
    """The numbers that its terms are multiplied by. Those of a mean show the count of rows."""
    mixed_by: Node | None = None
    """Where a microbatch's value first stops being a part of the whole batch's."""

    @property
    def is_fixed(self) -> bool:
        return not (self.pieces or self.summed or self.mixed_by)


class Rows:
    """`arrays` are the graph's inputs that have the rows first. `unknown` are those that a statistic may not read."""

    def __init__(self, graph: Graph, count: int, arrays: Sequence[Value], unknown: Sequence[Value]) -> None:
        self._count, self.rules = count, Rules(graph)
        self.statistics: dict[Value, Node] = {}
        """Results of the whole batch that owe nothing to the weights, and so can be computed first."""
        self._knowable, unknowable = set(), set(unknown)
        for node in graph.nodes:
            if node.has_effects or not unknowable.isdisjoint(node.reads()):
                unknowable.update(node.outputs)
            else:
                self._knowable.update(node.outputs)
        self._sources = _sources(graph)
        while True:
            self._settled = set(self.statistics)
            self._uses = dict.fromkeys(arrays, RowUse(frozenset([Piece(0, 1, count, 1)])))
            self.numbers: dict[Node, dict[Value | None, list[float]]] = {}
            """The scales that are no longer followed, and the lengths that are reduced. None may be the rows'."""
            self._mended: set[Node] = set()
            """Those that will no longer mix rows in the next round."""
            self._follow(graph)
            self._compute_first([value for value in graph.outputs if self.use(value).mixed_by])
            if self._settled == self.statistics.keys():
                return

    def use(self, value: Value) -> RowUse:
        if value in self._settled:
            return RowUse(scales=frozenset([float(self._count)]) if self.is_count(value) else _ONE)
        if value not in self._uses and value in self.rules.constants:
            largest = np.abs(self.rules.evaluate(value) if value.constant is None else value.constant).max(initial=0)
            self._uses[value] = RowUse(scales=frozenset([float(largest)] if 0 < largest < math.inf else ()))
        return self._uses.get(value, RowUse())

    def as_sum(self, use: RowUse) -> frozenset[float]:
        """The scales of its terms, if it were written as a sum over the rows."""
        return frozenset(scale / self._count for scale in use.scales) if use.is_fixed else use.scales

    def is_count(self, statistic: Value) -> bool:
        """Whether it grows with the rows, so that each microbatch is given an equal share of it."""

        def grows(value: Value) -> bool:
            if value in self.rules.constants or (node := self.rules.makers.get(value)) is None:
                return False
            if node.traits.keeps_order or node.name in _GUARDS:
                return any(map(grows, node.inputs))
            return node.name in ("reduce_sum", "dot_general")

        return statistic.is_float and grows(statistic)

    def _follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.numbers[node] = {}
            if node.bodies:
                self._control(node)
            elif node.traits.barrier:
                self._uses.update(zip(node.outputs, map(self.use, node.inputs), strict=True))
            elif node.outputs and node.outputs[0] in self.rules.constants and not node.outputs[0].shape:
                continue
            else:
                results = self._results(node) or [self._mixed(node, node.inputs, node.outputs)] * len(node.outputs)
                self._uses.update(zip(node.outputs, results, strict=True))

    def _mixed(self, node: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> RowUse:
        uses = list(map(self.use, inputs))
        meets_rows = any(use.pieces and not use.summed for use in uses)
        if outputs and (meets_rows or not self._knowable.issuperset(outputs)) and self._compute_first(inputs):
            self._mended.add(node)
            return RowUse(mixed_by=node)
        causes = [use.mixed_by for use in uses if use.mixed_by]
        return RowUse(mixed_by=min(causes, key=lambda cause: cause not in self._mended, default=node))

    def _compute_first(self, values: Sequence[Value]) -> bool:
        """Make statistics of those that can be. False if none can."""
        any_can = False
        for value in values:
            use = self.use(value)
            if value in self._knowable and (use.summed or use.mixed_by) and use.mixed_by not in self._mended:
                while (node := self.rules.makers[value]).traits.keeps_order and self._is_spread(node):
                    value = node.inputs[0]
                self.statistics[value] = use.mixed_by or node
                any_can = True
        return any_can

    def _is_spread(self, node: Node) -> bool:
        return node.inputs[0] in self._knowable and node.inputs[0].size <= node.outputs[0].size

    def _results(self, node: Node) -> list[RowUse] | None:
        factors, uses = self.rules.factors[node], list(map(self.use, node.inputs))
        operands = list(zip(node.inputs, uses, factors.operands, strict=True))
        placed = {in_factors(use.pieces, dims) for _, use, dims in operands if not use.is_fixed}
        if len(placed) > 1 or None in placed or any(use.mixed_by for use in uses):
            return None
        pieces = next(iter(placed), None) or frozenset()
        if not all(keeps_apart(piece) or is_summed(piece) for piece in pieces):
            return None
        if any(use.is_fixed and self._varies(value, in_dims(pieces, dims), set()) for value, use, dims in operands):
            return None
        if (scales := self._scales(node, uses, pieces)) is None:
            return None
        if all(use.is_fixed for use in uses) and not self.rules.constants.issuperset(node.inputs):
            self.numbers[node][None] = [
                size
                for value, _, dims in operands
                for size, dim in zip(value.shape, dims, strict=True)
                if not dim or any(factor.kind is not Kind.PARALLEL for factor in dim)
            ]
        kept = [in_dims(pieces, dims) for dims in factors.results]
        summed = any(use.summed for use in uses)
        return [RowUse(each, summed or _size(each) < _size(pieces), scales) for each in kept]

    def _scales(self, node: Node, uses: list[RowUse], pieces: Pieces) -> frozenset[float] | None:
        """None if a sum is used in a way that is not linear."""
        everything, sums = range(len(uses)), {i for i, use in enumerate(uses) if use.summed}
        if sums and not all(use.summed or use.is_fixed for use in uses):
            return None
        adds_rows = any(map(is_summed, pieces))
        terms: Sequence[int] = everything[node.traits.linear or slice(0)]
        if node.name == "convert_element_type" and node.inputs[0].is_float and not node.outputs[0].is_float:
            terms = ()
        if (node.outputs and node.outputs[0].dtype == bool) or (node.name == "div" and not node.outputs[0].is_float):
            terms = ()
        if node.traits.bilinear and len(sums) < 2 and (node.traits.elementwise or sums or adds_rows):
            terms, scales = everything, {x * y for x in uses[0].scales for y in uses[1].scales}
        elif not sums.issubset(terms):
            return None
        else:
            added = [uses[i] for i in terms]
            # The target of a scatter is added once, however many rows there are.
            left = _size(frozenset(x for x in pieces if not is_summed(x) or node.name != "scatter-add"))
            share = left / self._count if sums or adds_rows else 1
            scales = {x * (share if use.is_fixed else 1) for use in added for x in use.scales} if terms else {1.0}
            if node.name == "div" and terms and len(uses[1].scales) == 1:
                terms, scales = everything, {x / y for x in scales for y in uses[1].scales}
        if len(scales) > _MOST_SCALES and not sums:
            terms, scales = (), {1.0}
        if node.outputs and node.outputs[0] in self.rules.constants and not node.outputs[0].is_float:
            return _ONE
        self.numbers[node].update((node.inputs[i], list(uses[i].scales)) for i in everything if i not in terms)
        return frozenset(scales)

    def _varies(self, value: Value, pieces: Pieces, seen: set[tuple[Value, Pieces]]) -> bool:
        """Whether a value that reads no row differs from row to row, other than as noise does."""
        pieces = frozenset(piece for piece in pieces if isinstance(piece.along, int))
        if not pieces or (value, pieces) in seen or value in self.rules.own_rows or not self.use(value).is_fixed:
            return False
        seen.add((value, pieces))
        if value in self.rules.constants and value.constant is not None:
            array = np.asarray(value.constant)
            return any((array != array.take([0], x.along)).any() for x in pieces if isinstance(x.along, int))
        if value in self._sources and value not in self.statistics:
            shifted = [(source, moved(pieces, node, by) if by else pieces) for source, node, by in self._sources[value]]
            return any(
                any(isinstance(x.along, Node) for x in own) or self._varies(source, own, seen)
                for source, own in shifted
            )
        if (node := self.rules.makers.get(value)) is None or value in self.statistics:
            return True
        if node.traits.draws:
            return False
        factors = self.rules.factors[node]
        placed = in_factors(pieces, factors.results[node.outputs.index(value)])
        if placed is None or not all(map(keeps_apart, placed)):
            return True
        operands = zip(node.inputs, factors.operands, strict=True)
        return any(self._varies(operand, in_dims(placed, dims), seen) for operand, dims in operands)

    def _control(self, node: Node) -> None:
        for stack, piece in node.sliced():
            self._uses[piece] = replace(self.use(stack), pieces=moved(self.use(stack).pieces, node, -1))
        for first, top, _, _ in node.carried():
            self._uses[top] = self._carried(node, [first])
        self._settle_carries(node)
        self._uses.update((last, self._uses[top]) for _, top, _, last in node.carried())
        for stack, piece in node.stacked():
            use = self.use(piece)
            self._uses[stack] = replace(use, pieces=moved(use.pieces, node, 1))
        self._uses.update((result, self._joined(node, options)) for result, options in node.chosen())
        deciders = node.deciders
        self.numbers[node].update((value, list(self.use(value).scales)) for value in deciders)
        if not all(self.use(value).is_fixed for value in deciders) or self._passes_rows_on(node):
            self._uses.update(dict.fromkeys(node.outputs, self._mixed(node, deciders, node.outputs)))

    def _settle_carries(self, node: Node) -> None:
        """Each round takes a use on to the next carry. A sum that each trip scales anew never settles."""
        changes = Counter[Value]()
        while True:
            for body in node.bodies:
                self._follow(body)
            before = changes.total()
            for first, top, end, _ in node.carried():
                old, new = self._uses[top], self._carried(node, [first, end])
                if new.summed and not old.summed:
                    # What `end` has of the carry is from when that was taken to be fixed.
                    share = _size(new.pieces) / self._count if self.use(first).is_fixed else 1
                    new = replace(new, scales=frozenset(scale * share for scale in self.use(first).scales))
                if new != old and not old.mixed_by:
                    changes[top] += 1
                    self._uses[top] = new if changes[top] <= 2 + node.carries else RowUse(mixed_by=node)
            if changes.total() == before:
                return

    def _passes_rows_on(self, scan: Node) -> bool:
        """A scan may go over the rows if it is a map: it carries nothing, and tells no trip from another."""
        stacks = [stack for stack, _ in scan.sliced()]
        rows = frozenset(piece for stack in stacks for piece in self.use(stack).pieces if piece.along == 0)
        return bool(rows) and (scan.carries > 0 or any(self._varies(stack, rows, set()) for stack in stacks))

    def _carried(self, node: Node, values: list[Value]) -> RowUse:
        use = self._joined(node, values)
        for value in values:
            self.numbers[node][value] = [] if use.summed else list(self.use(value).scales)
        return use if use.summed else replace(use, scales=_ONE)

    def _joined(self, node: Node, values: Sequence[Value]) -> RowUse:
        """The use of what may be any of these."""
        uses = list(map(self.use, values))
        kinds = {(use.pieces, use.summed) for use in uses if not use.is_fixed} or {(frozenset(), False)}
        pieces, summed = kinds.pop()
        if kinds or any(use.mixed_by for use in uses) or any(self._varies(x, pieces, set()) for x in values):
            return self._mixed(node, values, node.outputs)
        share = _size(pieces) / self._count if summed else 1
        return RowUse(pieces, summed, frozenset(x * (share if r.is_fixed else 1) for r in uses for x in r.scales))


def _size(pieces: Pieces) -> int:
    return math.prod(piece.size for piece in pieces)


def _sources(graph: Graph) -> Mapping[Value, list[tuple[Value, Node, int]]]:
    """For each value at the edge of a body: what it is taken from, and how many dimensions more that has."""
    found: dict[Value, list[tuple[Value, Node, int]]] = {}
    for node in graph.walk():
        for first, top, end, last in node.carried():
            found[top] = found[last] = [(first, node, 0), (end, node, 0)]
        found |= {piece: [(stack, node, 1)] for stack, piece in node.sliced()}
        found |= {stack: [(piece, node, -1)] for stack, piece in node.stacked()}
        found |= {result: [(option, node, 0) for option in options] for result, options in node.chosen()}
    return found
