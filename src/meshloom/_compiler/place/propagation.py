"""Decide where every value is, in one pass from the inputs on. Where operands disagree, the cheaper one moves."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from meshloom._compiler.place.choices import Choices, Lineage
from meshloom._compiler.place.constraints import VIEWS, carry_wishes
from meshloom._compiler.place.experts import find_interiors
from meshloom._compiler.place.partition import Findings, Instance, Roles, Wish
from meshloom._compiler.place.reshard import Reshard
from meshloom._graph.factors import Kind
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.placement import Axes, Choice, Placement, named, parts
from meshloom._graph.rules import factors_of
from meshloom._graph.rules.indexing import SCATTERS
from meshloom._graph.rules.pointwise import BARRIERS
from meshloom._graph.rules.random import DRAWS
from meshloom._layout.formats import is_key

_CHEAP = VIEWS | {*DRAWS, "bitcast_convert_type", "concatenate", "empty", "iota", "pad", "rev", "slice"}
_CHEAP |= {"random_fold_in", "random_seed", "random_unwrap", "random_wrap"}
_MOST_PASSES = 3


class Start(NamedTuple):
    """Where an input is."""

    placement: Placement
    stored: frozenset[str] = frozenset()
    is_batch: bool = False


def propagate(graph: Graph, roles: Roles, starts: Mapping[Value, Start], wishes: Mapping[Value, Wish]) -> Findings:
    factors = {node: factors_of(node) for node in graph.walk() if not node.bodies}
    found = Findings(roles, factors, dict(wishes), find_interiors(graph, factors))
    carry_wishes(graph, found.factors, roles.sizes, found.wishes)
    propagation = _Propagation(graph, found)
    for value, start in starts.items():
        # One element, or none, is on every device.
        dims = (
            axes if size > 1 and value.size else ()
            for axes, size in zip(start.placement.dims, value.shape, strict=True)
        )
        propagation.place(value, Placement(tuple(dims)), start.stored, 1)
        if start.is_batch:
            propagation.lineage.of_batch.add(value)
    propagation.visit(graph, 1)
    return found


class _Propagation:
    def __init__(self, graph: Graph, found: Findings) -> None:
        self.found, self.sizes, self.lineage = found, found.sizes, Lineage()
        self.copies: dict[Value, set[Placement]] = defaultdict(set)
        """Everywhere that a value has been needed so far."""
        self.gathered: dict[tuple[int, ...], dict[int, tuple[str, ...]]] = {}
        """By the sorted shape of what has been gathered from the batch, the axes that each size was on."""
        self.runs: dict[Value, int] = {}
        self.uses: Counter[Value] = Counter()
        self.sliced: Counter[Value] = Counter()
        for node in graph.walk():
            self.uses.update(node.inputs)
            if node.name == "slice":
                self.sliced[node.inputs[0]] += node.outputs[0].size

    def place(self, value: Value, placement: Placement, stored: frozenset[str], runs: int) -> None:
        found = self.found
        found.placements[value], found.stored[value], self.copies[value] = placement, stored, {placement}
        self.runs[value] = runs
        for size, axes in zip(value.shape, placement.dims, strict=True):
            for axis in named(axes):
                if axis in found.roles.spread and axis not in stored:
                    self.lineage.lengths.setdefault(axis, set()).add(size)

    def visit(self, graph: Graph, runs: int) -> None:
        for node in graph.nodes:
            if node.bodies:
                self.visit_bodies(node, runs)
            else:
                self.visit_operation(node, runs)

    def visit_operation(self, node: Node, runs: int) -> None:
        found, lineage = self.found, self.lineage
        if node.name in BARRIERS:
            return self.visit_barrier(node, runs)
        choices = Choices(node, found, lineage)
        listed = list(choices)
        choice = found.choices[node] = min(listed, key=lambda x: self.cost(node, x, runs)) if listed[1:] else listed[0]
        instance = Instance(choice)
        for position, value in enumerate(node.inputs):
            if value.shape and not (needed := found.operand(node, instance, position)).partial:
                self.note_need(value, needed)

        of_batch, summed = (not kind.isdisjoint(node.inputs) for kind in (lineage.of_batch, lineage.summed))
        # A constraint makes a batch of anything but a gradient.
        firm = choices.firm | {
            (f, a) for f, axes in choices.fixed.items() for a in axes if choices.active or not summed
        }
        stored = (
            frozenset(a for f, axes in choice.items() for a in named(axes) if (f, a) not in firm) & found.roles.spread
        )
        for position, value in enumerate(node.outputs):
            made = found.result(node, instance, position)
            self.place(value, *self.settled(choice, value, made, stored), runs)
            _mark(lineage.of_batch, value, of_batch)
            _mark(lineage.summed, value, (summed or bool(made.partial)) and not found.is_active(value))
        self.note_shortcuts(node)
        return None

    def visit_barrier(self, node: Node, runs: int) -> None:
        """Each operand goes through by itself, so one axis may be on a factor of each."""
        found = self.found
        found.choices[node] = {}
        for old, new, dims in zip(node.inputs, node.outputs, found.factors[node].operands, strict=True):
            self.inherit(new, old, runs)
            found.choices[node] |= {
                dim[0]: axes for dim, axes in zip(dims, found.placement(old).dims, strict=True) if axes
            }

    def note_shortcuts(self, node: Node) -> None:
        """Find the results that are better made again, where they are needed, than moved."""
        found, lineage = self.found, self.lineage
        arrays = {v for v in node.inputs if not found.is_free(v) and v.size > 1}
        whole_keys = all(is_key(value.dtype) and not any(found.placement(value).dims) for value in arrays)
        is_free = node.name in _CHEAP and whole_keys and all(value.dtype is not None for value in node.outputs)
        is_drawn = is_free and (node.name in DRAWS or not lineage.drawn.isdisjoint(node.inputs))
        for value in node.outputs:
            _mark(found.free, value, is_free)
            _mark(lineage.drawn, value, is_drawn)
        is_view = False
        if len(arrays) == 1 and len(node.outputs) == 1:
            (source,), (result,) = arrays, node.outputs
            if found.is_active(source):
                is_view = node.name == "broadcast_in_dim"
            elif node.name == "slice":
                # Pieces that make up most of a weight are cut from one gathered copy.
                across = any(factor.kind is not Kind.PARALLEL for factor in found.choices[node])
                is_view = 2 * self.sliced[source] >= source.size and (
                    across or found.stored.get(source) != found.stored[result]
                )
            else:
                is_view = (node.name in VIEWS or node.name == "rev") and result.nbytes >= source.nbytes
            _mark(lineage.matrices, result, node.name == "reshape" and len(source.shape) == 2)
            if is_view:
                lineage.weights[result] = min(result.nbytes, lineage.bytes_of(source))
        _mark(found.views, node, is_view or is_free)

    def settled(
        self, choice: Choice, value: Value, made: Placement, stored: frozenset[str]
    ) -> tuple[Placement, frozenset[str]]:
        """Where a result goes as its partial sums are reduced, and which of its axes are then for storage."""
        if not made.partial or value in self.found.inside_experts:
            return Placement(made.dims), stored
        roles, wish, dims = self.found.roles, self.found.wishes.get(value), list(made.dims)
        for factor, axes in choice.items():
            lands = factor.lands if roles.spread.issuperset(named(axes)) and stored.isdisjoint(named(axes)) else None
            if lands is not None and value.shape[lands] >= parts(dims[lands] + axes, self.sizes):
                dims[lands] = named(dims[lands] + axes)
        if tuple(dims) != made.dims:
            return Placement(tuple(dims)), stored
        if wish is not None and wish.leaf is not None and not roles.spread.isdisjoint(made.partial):
            return self.as_wished(value, made, wish), roles.spread
        if wish is not None:
            return _extended(made, wish, roles.spread if wish.leaf else frozenset()), stored
        # The gradient of something that was gathered, as keys are for attention, goes back to where that was.
        origin = self.gathered.get(tuple(sorted(value.shape)), {}) if made.combiner == "sum" else {}
        for size, axes in origin.items():
            dim = next((dim for dim, length in enumerate(value.shape) if length == size and not dims[dim]), None)
            if dim is not None and made.partial.issuperset(axes) and set(Placement(tuple(dims)).axes).isdisjoint(axes):
                dims[dim] = axes
        return Placement(tuple(dims)), stored

    def note_need(self, value: Value, needed: Placement) -> None:
        if needed not in self.copies[value] and self.found.is_active(value):
            for size, axes in zip(value.shape, self.found.placement(value).dims, strict=True):
                if axes and set(needed.axes).isdisjoint(axes):
                    self.gathered.setdefault(tuple(sorted(value.shape)), {})[size] = named(axes)
        self.copies[value].add(needed)

    def as_wished(self, value: Value, placement: Placement, wish: Wish) -> Placement:
        """The wish, with the model axes that it leaves out kept where they are."""
        taken = self.found.roles.spread.union(Placement(wish.dims).axes)
        kept = (tuple(axis for axis in named(axes) if axis not in taken) for axes in placement.dims)
        pairs = zip(wish.dims, kept, value.shape, strict=True)
        return Placement(tuple((wished or own) if size > 1 else () for wished, own, size in pairs))

    def cost(self, node: Node, choice: Choice, runs: int) -> float:
        """Roughly the bytes that a device sends each time the node runs."""
        found, instance, total = self.found, Instance(choice), 0.0
        for position, value in enumerate(node.inputs):
            if not value.shape or not value.size or found.is_free(value):
                continue
            needed = found.operand(node, instance, position)
            sent = min(Reshard(value.shape, copy, needed).sent(self.sizes) for copy in self.copies[value])
            # What moves with the batch usually has to come back. What a loop only reads moves once, before it.
            weight = (2 if found.is_active(value) else 1) * self.runs[value] / runs
            shared = self.uses[value] if node.name in ("slice", "dynamic_slice") else 1
            total += sent * weight * self.lineage.bytes_of(value) / value.size / shared
        for position, value in enumerate(node.outputs):
            made = found.result(node, instance, position)
            settled, _ = self.settled(choice, value, made, frozenset())
            stays = value in self.found.inside_experts and any(factor.groups for factor in choice)
            sent = 0 if stays else Reshard(value.shape, made, settled).sent(self.sizes)
            lost = made.partial.intersection(found.roles.batch).difference(settled.axes)
            picked = any(factor.picks and not factor.groups for factor in choice) and found.is_active(node.inputs[0])
            if lost and (picked or (node.name in SCATTERS and self.has_rows(value, lost))):
                # What follows would be computed on every device.
                sent *= 8
            if any(factor.kind is Kind.NEIGHBOURING for factor in choice):
                sent += value.size / parts(tuple(made.axes), self.sizes) / 4
            if (wish := found.wishes.get(value)) is not None:
                sent += Reshard(value.shape, settled, Placement(wish.dims)).sent(self.sizes) / 2
            total += sent * value.dtype.itemsize
        return total

    def has_rows(self, value: Value, axes: frozenset[str]) -> bool:
        """Whether it has a dimension as long as one that these axes have split in the batch."""
        return any(size in self.lineage.lengths.get(axis, ()) for axis in axes for size in value.shape[:1])

    def inherit(self, new: Value, old: Value, runs: int, placement: Placement | None = None) -> None:
        found = self.found
        self.place(new, placement or found.placement(old), found.stored.get(old, frozenset()), runs)
        for kind in (self.lineage.of_batch, self.lineage.summed):
            _mark(kind, new, old in kind)

    def follow_wish(self, value: Value) -> None:
        """Let a value that is not split as the batch is take the axes that it will be stored on."""
        found, wish = self.found, self.found.wishes.get(value)
        if wish is not None and wish.leaf is not None and not found.is_active(value) and value.size:
            self.place(value, self.as_wished(value, found.placement(value), wish), found.roles.spread, self.runs[value])

    def rank(self, value: Value) -> tuple[int, int]:
        """Of two values that must share a placement, that of the higher rank keeps its own."""
        return len(self.found.firm_axes(value)), len(self.found.placement(value).axes)

    def visit_bodies(self, node: Node, runs: int) -> None:
        found, inner = self.found, runs * node.trips
        for stack, piece in node.sliced():
            self.inherit(piece, stack, inner, self.piece_of(stack).without(node.stages))
        for first, top, _, _ in node.carried():
            self.inherit(top, first, inner)
            if not any(found.placement(first).dims):
                self.follow_wish(top)
        for passes_left in reversed(range(_MOST_PASSES)):
            for body in node.bodies:
                self.visit(body, inner)
            behind = [(top, end) for _, top, end, _ in node.carried() if self.rank(end) > self.rank(top)]
            if not behind or not passes_left:
                break
            for top, end in behind:
                self.inherit(top, end, inner)
        for _, top, end, last in node.carried():
            self.inherit(last, end, runs, found.placement(top))
            found.stored[last] = found.stored[top]
        for stack, piece in node.stacked():
            self.inherit(stack, piece, runs, Placement((node.stages, *found.placement(piece).dims)))
            self.follow_wish(stack)
        for result, options in node.chosen():
            self.inherit(result, max(options, key=self.rank), runs)
            self.follow_wish(result)

    def piece_of(self, stack: Value) -> Placement:
        """Each replica needs every slice, so its axes move from the first dimension to another, if one fits."""
        found = self.found
        first, *dims = found.placement(stack).dims
        is_active = found.is_active(stack)
        moving: Axes = tuple(a for a in named(first) if a in found.roles.spread)
        for dim, size in enumerate(stack.shape[1:2] if is_active else stack.shape[1:]):
            count = parts(dims[dim] + moving, self.sizes)
            if moving and (size % count == 0 or (is_active and not dims[dim] and size > 1)):
                dims[dim] = named(dims[dim] + moving)
                break
        return Placement(tuple(dims))


def _extended(placement: Placement, wish: Wish, barred: frozenset[str]) -> Placement:
    """With those axes of the wish that can be added by slicing or by a reduce-scatter."""
    used, dims = barred.union(placement.axes), []
    for own, wished in zip(placement.dims, wish.dims, strict=True):
        fits = wished[: len(own)] == own and used.isdisjoint(named(wished[len(own) :]))
        dims.append(wished if fits else own)
    return Placement(tuple(dims))


def _mark(members: set, item: object, is_member: bool) -> None:
    """A loop's body is visited again when its carries move, so an earlier mark may have to go."""
    if is_member:
        members.add(item)
    else:
        members.discard(item)
