"""Decide where every value is, in one pass from the inputs on. Where operands disagree, the cheaper one moves."""

from collections import Counter
from collections.abc import Mapping, Sequence

from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.module import Module
from meshloom._compiler.place.choices import Choices
from meshloom._compiler.place.constraints import carry_constraints
from meshloom._compiler.place.experts import find_interiors
from meshloom._compiler.place.partition import NONE, Constraint, Facts, Partition, Split
from meshloom._compiler.place.reshard import Reshard
from meshloom._graph.dimensions import Strand
from meshloom._graph.factors import Kind
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.placement import Axes, Choice, Placement, named, parts
from meshloom._graph.rules import all_factors
from meshloom._layout.formats import is_key

_MOST_ROUNDS = 3

Decision = tuple[Split, Sequence[Facts], bool]
"""A node's split, the facts of its results, and whether it is a view."""


def place(module: Module) -> None:
    """Split each operation, and place each value, from the batch, `layouts` and `shard`."""
    graph, axes = module.graph, module.axes
    starts = [Facts(axes.placement(port.format), port.stored, of_batch=port.is_batch) for port in module.inputs]
    constraints = {
        value: Constraint(dims, (port.leaf,) if port.leaf else ())
        for value, port in zip(graph.outputs, module.wanted, strict=True)
        if port and value.size and (any(dims := axes.placement(port.format).dims) or port.leaf)
    }
    module.found, module.is_placed = propagate(graph, axes, starts, constraints), True


def propagate(graph: Graph, axes: MeshAxes, starts: Sequence[Facts], ends: Mapping[Value, Constraint]) -> Partition:
    factors = all_factors(graph)
    found = Partition(graph, axes, factors, dict(ends), find_interiors(graph, factors))
    carry_constraints(graph, found)
    propagation = _Propagation(graph, found)
    for value, start in zip(graph.inputs, starts, strict=True):
        # One element, or none, is on every device.
        pairs = zip(start.placement.dims, value.shape, strict=True)
        where = Placement(tuple(own if size > 1 and value.size else () for own, size in pairs))
        propagation.record(value, propagation.facts(where, start.stored, start.of_batch), 1)
    found.batches.update(dict.fromkeys(filter(found.is_active, graph.inputs)))
    propagation.visit(graph, 1)
    return found


class _Propagation:
    def __init__(self, graph: Graph, found: Partition) -> None:
        self.found, self.sizes, self.spread = found, found.sizes, found.axes.spread
        self.copies: dict[Value, set[Placement]] = {}
        """Where else a value has been needed so far."""
        self.gathered: dict[Strand, tuple[str, ...]] = {}
        """For a dimension that has been gathered from the batch, the axes that it was on."""
        self.decided: dict[object, Decision] = {}
        """Most nodes have only one choice, and repeat an earlier node's."""
        self.runs: dict[Value, int] = {}
        self.uses = Counter(value for node in graph.walk() for value in node.inputs)
        self.sliced: Counter[Value] = Counter()
        for node in graph.walk():
            if node.name == "slice":
                self.sliced[node.inputs[0]] += node.outputs[0].size

    def facts(self, where: Placement, stored: frozenset[str], of_batch: bool, is_summed: bool = False) -> Facts:
        return Facts(where, stored, not (self.spread - stored).isdisjoint(where.axes), of_batch, is_summed)

    def record(self, value: Value, facts: Facts, runs: int) -> None:
        self.found.facts[value], self.runs[value] = facts, runs
        self.copies.pop(value, None)  # A loop's body is visited again when its carries move.

    def visit(self, graph: Graph, runs: int) -> None:
        for node in graph.nodes:
            if node.bodies:
                self.visit_bodies(node, runs)
            elif node.traits.barrier:
                self.visit_barrier(node, runs)
            else:
                self.visit_operation(node, runs)

    def visit_operation(self, node: Node, runs: int) -> None:
        found, operands = self.found, list(map(self.found.facts.get, node.inputs))
        key = found.factors[node], node.manual, len(set(node.inputs)), *operands
        split, results, is_view = self.decided.get(key) or self.decide(node, runs, key)
        found.splits[node] = split
        for value, facts, needed in zip(node.inputs, operands, found.operands(node, split), strict=True):
            if facts and needed != facts.placement and value.shape and not needed.partial:
                self.note_need(value, facts, needed)
        for value, made in zip(node.outputs, results, strict=True):
            self.record(value, made, runs)
        (found.views.add if is_view else found.views.discard)(node)

    def decide(self, node: Node, runs: int, key: object) -> Decision:
        found, choices = self.found, Choices(node, self.found)
        listed, operands = list(choices), list(map(found.of, node.inputs))
        split = min(listed, key=lambda each: self.cost(node, each, runs)) if listed[1:] else listed[0]
        of_batch, summed = any(x.of_batch for x in operands), any(x.is_summed for x in operands)
        # A constraint makes a batch of anything but a gradient.
        fixed = {(factor, axis) for factor, axes in choices.fixed.items() for axis in axes}
        working = choices.working | fixed if choices.active or not summed else choices.working
        stored = self.spread & {a for f, axes in split.choice.items() for a in named(axes) if (f, a) not in working}
        results = []
        for value, made in zip(node.outputs, split.results, strict=True):
            facts = self.facts(*self.settled(split, value, made, stored), of_batch)
            is_summed = (summed or not self.spread.isdisjoint(made.partial)) and not facts.is_active
            results.append(facts._replace(is_summed=is_summed))
            if facts.is_active and not choices.active:
                found.batches[value] = None
        decision = split, *self.shortcuts(node, split, results)
        if not listed[1:] and not split.reduced and (node.traits.is_view or node.traits.reduces):
            self.decided[key] = decision
        return decision

    def visit_barrier(self, node: Node, runs: int) -> None:
        """Each operand goes through by itself, so one axis may be on a factor of each."""
        found, choice = self.found, Choice()
        for old, new, dims in zip(node.inputs, node.outputs, found.factors[node].operands, strict=True):
            self.inherit(new, old, runs)
            choice |= {dim[0]: axes for dim, axes in zip(dims, found.placement(old).dims, strict=True) if axes}
        found.splits[node] = found.split(node, choice)

    def shortcuts(self, node: Node, split: Split, results: list[Facts]) -> tuple[list[Facts], bool]:
        """Find the results that are better made again, where they are needed, than moved."""
        found, traits = self.found, node.traits
        arrays = {value for value in node.inputs if not found.is_free(value) and value.size > 1}
        whole_keys = all(is_key(value.dtype) and not any(found.placement(value).dims) for value in arrays)
        is_free = (traits.is_view or traits.cheap) and whole_keys and all(x.dtype is not None for x in node.outputs)
        is_drawn = is_free and (traits.draws or any(found.of(value).is_drawn for value in node.inputs))
        results, is_view = [facts._replace(is_free=is_free, is_drawn=is_drawn) for facts in results], False
        if traits.widens:
            results, is_view = [results[0]._replace(view_of=sum(map(found.bytes_of, node.inputs)))], True
        elif len(arrays) == 1 and len(node.outputs) == 1:
            (source,), (result,) = arrays, node.outputs
            if found.is_active(source):
                is_view = traits.repeats
            elif node.name == "slice":
                # Pieces that make up most of a weight are cut from one gathered copy.
                across = any(factor.kind is not Kind.PARALLEL for factor in split.choice)
                is_view = 2 * self.sliced[source] >= source.size
                is_view &= across or found.of(source).stored != results[0].stored
            else:
                is_view = traits.is_view and result.nbytes >= source.nbytes
            size = min(result.nbytes, found.bytes_of(source)) if is_view else 0
            results = [results[0]._replace(is_matrix=traits.reshapes and len(source.shape) == 2, view_of=size)]
        return results, is_view or is_free

    def settled(
        self, split: Split, value: Value, made: Placement, stored: frozenset[str]
    ) -> tuple[Placement, frozenset[str]]:
        """Where a result goes as its partial sums are reduced, and which of its axes are then for storage."""
        if not made.partial or value in self.found.inside_experts:
            return Placement(made.dims), stored
        constraint, dims = self.found.constraints.get(value), list(made.dims)
        for factor, axes in split.choice.items():
            lands = factor.lands if self.spread.issuperset(named(axes)) and stored.isdisjoint(named(axes)) else None
            if lands is not None and value.shape[lands] >= parts(dims[lands] + axes, self.sizes):
                dims[lands] = named(dims[lands] + axes)
        if tuple(dims) != made.dims:
            return Placement(tuple(dims)), stored
        if constraint and constraint.leaves is not None and not self.spread.isdisjoint(made.partial):
            return self.as_stored(value, made, constraint), self.spread
        if constraint:
            return _extended(made, constraint, self.spread if constraint.leaves else NONE), stored
        # The gradient of something that was gathered, as keys are for attention, goes back to where that was.
        for dim, strand in enumerate(self.found.strands.all_of(value) if self.gathered else ()):
            origin = self.gathered.get(strand, ()) if made.combiner == "sum" else ()
            if not dims[dim] and made.partial.difference(Placement(tuple(dims)).axes).issuperset(origin):
                dims[dim] = origin
        return Placement(tuple(dims)), stored

    def note_need(self, value: Value, facts: Facts, needed: Placement) -> None:
        for dim, axes in enumerate(facts.placement.dims if facts.is_active else ()):
            if axes and set(needed.axes).isdisjoint(axes):
                self.gathered[self.found.strands.all_of(value)[dim]] = named(axes)
        self.copies.setdefault(value, set()).add(needed)

    def as_stored(self, value: Value, placement: Placement, constraint: Constraint) -> Placement:
        """The constraint, with the model axes that it leaves out kept where they are."""
        taken = self.spread.union(Placement(constraint.dims).axes)
        kept = (tuple(axis for axis in named(axes) if axis not in taken) for axes in placement.dims)
        pairs = zip(constraint.dims, kept, value.shape, strict=True)
        return Placement(tuple((wanted or own) if size > 1 else () for wanted, own, size in pairs))

    def cost(self, node: Node, split: Split, runs: int) -> float:
        """Roughly the bytes that a device sends each time the node runs."""
        found, choice, total = self.found, split.choice, 0.0
        for value, needed in zip(node.inputs, found.operands(node, split), strict=True):
            if not value.shape or not value.size or found.is_free(value):
                continue
            copies = found.placement(value), *self.copies.get(value, ())
            sent = min(Reshard(value.shape, copy, needed).sent(self.sizes) for copy in copies)
            # What moves with the batch usually has to come back. What a loop only reads moves once, before it.
            weight = (2 if found.is_active(value) else 1) * self.runs[value] / runs
            shared = self.uses[value] if node.traits.takes and not node.traits.jumps else 1
            total += sent * weight * found.bytes_of(value) / value.size / shared
        for value, made in zip(node.outputs, split.results, strict=True):
            settled, _ = self.settled(split, value, made, NONE)
            stays = value in found.inside_experts and any(factor.groups for factor in choice)
            sent = 0 if stays else Reshard(value.shape, made, settled).sent(self.sizes)
            lost = made.partial.intersection(found.axes.batch).difference(settled.axes)
            picked = any(factor.picks and not factor.groups for factor in choice) and found.is_active(node.inputs[0])
            if any(picked or (node.traits.scatters and value.shape and found.counts_rows(value, 0, x)) for x in lost):
                # What follows would be computed on every device.
                sent *= 8
            if any(factor.kind is Kind.NEIGHBOURING for factor in choice):
                sent += value.size / parts(tuple(made.axes), self.sizes) / 4
            if constraint := found.constraints.get(value):
                sent += Reshard(value.shape, settled, Placement(constraint.dims)).sent(self.sizes) / 2
            total += sent * value.dtype.itemsize
        return total

    def inherit(self, new: Value, old: Value, runs: int, where: Placement | None = None) -> None:
        facts = self.found.of(old)
        self.record(new, self.facts(where or facts.placement, facts.stored, facts.of_batch, facts.is_summed), runs)

    def follow_constraint(self, value: Value) -> None:
        """Let a value that is not split as the batch is take the axes that it will be stored on."""
        facts, constraint = self.found.of(value), self.found.constraints.get(value)
        if constraint and constraint.leaves is not None and not facts.is_active and value.size:
            where = self.as_stored(value, facts.placement, constraint)
            self.record(value, facts._replace(placement=where, stored=self.spread), self.runs[value])

    def rank(self, value: Value) -> tuple[int, int]:
        """Of two values that must share a placement, that of the higher rank keeps its own."""
        return len(self.found.work_axes(value)), len(self.found.placement(value).axes)

    def visit_bodies(self, node: Node, runs: int) -> None:
        found, inner = self.found, runs * node.trips
        for stack, piece in node.sliced():
            self.inherit(piece, stack, inner, self.piece_of(stack).without(node.stages))
        for first, top, _, _ in node.carried():
            self.inherit(top, first, inner)
            if not any(found.placement(first).dims):
                self.follow_constraint(top)
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            for body in node.bodies:
                self.visit(body, inner)
            behind = [(top, end) for _, top, end, _ in node.carried() if self.rank(end) > self.rank(top)]
            if not behind or not rounds_left:
                break
            for top, end in behind:
                self.inherit(top, end, inner)
        for _, top, end, last in node.carried():
            ending = found.of(end)
            self.record(last, found.of(top)._replace(of_batch=ending.of_batch, is_summed=ending.is_summed), runs)
        for stack, piece in node.stacked():
            self.inherit(stack, piece, runs, Placement((node.along, *found.placement(piece).dims)))
            self.follow_constraint(stack)
        for result, options in node.chosen():
            self.inherit(result, max(options, key=self.rank), runs)
            self.follow_constraint(result)

    def piece_of(self, stack: Value) -> Placement:
        """Each replica needs every slice, so its axes move from the first dimension to another, if one fits."""
        first, *dims = self.found.placement(stack).dims
        is_active = self.found.is_active(stack)
        moving: Axes = tuple(axis for axis in named(first) if axis in self.spread)
        for dim, size in enumerate(stack.shape[1:2] if is_active else stack.shape[1:]):
            count = parts(dims[dim] + moving, self.sizes)
            if moving and (size % count == 0 or (is_active and not dims[dim] and size > 1)):
                dims[dim] = named(dims[dim] + moving)
                break
        return Placement(tuple(dims))


def _extended(placement: Placement, constraint: Constraint, barred: frozenset[str]) -> Placement:
    """With those axes of the constraint that can be added by slicing or by a reduce-scatter."""
    used, dims = barred.union(placement.axes), []
    for own, wanted in zip(placement.dims, constraint.dims, strict=True):
        fits = wanted[: len(own)] == own and used.isdisjoint(named(wanted[len(own) :]))
        dims.append(wanted if fits else own)
    return Placement(tuple(dims))
