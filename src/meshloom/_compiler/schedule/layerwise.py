"""Gather each weight shortly before it is used, and reduce its gradient at once, for layers that are written out.

A graph does not say where a layer ends, so a device's program is cut into spans that each gather about as many bytes
as the largest weight has. At the start of a span, one barrier holds an activation, the shards that the next span
needs, and the gradients of the span before last. XLA can then neither gather earlier, nor reduce later, nor merge a
second gather with the first.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from meshloom._compiler.module import Module
from meshloom._compiler.place.partials import has_layers
from meshloom._compiler.schedule.ordering import Order, reduced_at_once
from meshloom._graph.graph import Graph, Node, Value, dependents, outer_reads, prune, substitute
from meshloom._graph.jaxprs import barrier

# A span has at least these bytes of weights, unless the step would then have fewer spans than this.
_LEAST_BYTES, _FEW_SPANS = 2**20, 32


def gather_by_layer(module: Module) -> None:
    """Gather each weight shortly before its use, and again for the backward pass."""
    graph = module.graph
    batch = [tile for tile, port in zip(graph.inputs, module.inputs, strict=True) if port.is_batch]
    weights = _Weights(
        {*batch, *(tile for tile, (value, _) in module.origins.items() if module.found.is_active(value))}
    )
    _arrange(graph, weights)
    prune(graph)
    in_loops = (inner for node in graph.nodes for body in node.bodies for inner in body.walk())
    if weights.is_repeated and (caveat := module.backend.caveats.get("barriers")):
        module.notes.append(caveat)
    if module.axes.spread and not weights.is_repeated and all(x.traits.collective != "all_gather" for x in in_loops):
        module.notes.append("'layerwise' gathers each weight only once, since none waits long for its next use.")


@dataclass
class _Weights:
    active: set[Value]
    sizes: dict[Node, int] = field(default_factory=dict)
    sources: dict[Value, list[Node]] = field(default_factory=dict)
    """For a gathered weight and its views, the gathers that took it off its shards."""
    makers: dict[Value, Node] = field(default_factory=dict)
    is_repeated: bool = False

    def learn(self, graph: Graph) -> None:
        for node in graph.nodes:
            traits, gathers = node.traits, node.name == "move.all_gather"
            copies = traits.is_view or traits.identity or traits.edge or (traits.only_moves and traits.cheap)
            if not (copies or gathers) or node.outputs[0] in self.active or node.outputs[0].placement.partial:
                continue
            if sources := self.used_by(node) or [node] * (gathers and node.moves[0].role == "weight"):
                self.sources[node.outputs[0]], self.makers[node.outputs[0]] = sources, node
                if gathers:
                    self.sizes[sources[0]] = node.outputs[0].nbytes

    def used_by(self, node: Node) -> list[Node]:
        return list(dict.fromkeys(gather for value in outer_reads(node) for gather in self.sources.get(value, ())))


@dataclass
class _Span:
    nodes: list[Node] = field(default_factory=list)
    gathers: dict[Node, None] = field(default_factory=dict)


def _arrange(graph: Graph, weights: _Weights) -> None:
    weights.learn(graph)
    for node in graph.nodes:
        if node.bodies and has_layers([weights.sizes[gather] for gather in weights.used_by(node)]):
            for body in node.bodies:
                _arrange(body, weights)
    nodes = reduced_at_once(graph.nodes)
    users = (node for node in nodes if weights.sources.keys().isdisjoint(node.outputs))
    uses = {node: used for node in users if (used := weights.used_by(node))}
    if uses:
        _Writer(graph, nodes, weights).write(_spans(nodes, uses, weights), uses)


def _spans(nodes: list[Node], uses: dict[Node, list[Node]], weights: _Weights) -> list[_Span]:
    """The first span has what comes before any use of a weight."""
    sizes, passed = weights.sizes, 0
    visits: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    for node, gathers in uses.items():
        for gather in gathers:
            visits[gather].append((node, passed))
        passed += sum(map(sizes.__getitem__, gathers))
    own = [sizes[gather] for gather in visits]
    room = max(*own, min(_LEAST_BYTES, sum(own) // _FEW_SPANS))

    due: dict[Node, list[Node]] = defaultdict(list)
    for gather, places in visits.items():
        # Only the long waits count: that for the backward pass, and not that between a recomputation and its gradient.
        gaps = [later - earlier for (_, earlier), (_, later) in itertools.pairwise(places)]
        long = max(3 * room, max(gaps, default=0) // 2)
        again = [node for (node, _), gap in zip(places[1:], gaps, strict=True) if gap > long]
        weights.is_repeated |= bool(again)
        for node in (places[0][0], *again):
            due[node].append(gather)

    spans, held = [_Span()], room
    for node in nodes:
        more = sum(map(sizes.__getitem__, due.get(node, ())))
        if more and held + more > room:
            spans.append(_Span())
            held = 0
        held += more
        spans[-1].nodes.append(node)
        spans[-1].gathers.update(dict.fromkeys(due.get(node, ())))
    return spans


class _Writer:
    def __init__(self, graph: Graph, nodes: list[Node], weights: _Weights) -> None:
        self.graph, self.weights, self.order = graph, weights, Order(nodes)
        late = [value for node in nodes for value in node.outputs if node.has_effects or value in weights.active]
        self.late = dependents(Graph([], nodes, []), [*late, *weights.active])
        """What cannot be computed ahead of its turn."""
        self.held: dict[Value, Value] = {}
        """What has taken the place of a value that went through a barrier."""
        self.gathered: dict[Node, Value] = {}
        self.copies: dict[tuple[Value, ...], Value] = {}

    def write(self, spans: list[_Span], uses: Collection[Node]) -> None:
        last_read = {value: i for i, span in enumerate(spans) for node in span.nodes for value in node.reads()}
        last_read |= dict.fromkeys(self.graph.outputs, len(spans))
        older: dict[Value, None] = {}
        newer: dict[Value, None] = {}
        for i, (span, following) in enumerate(zip(spans, [*spans[1:], _Span()], strict=True)):
            shards = {gather: gather.inputs[0] for gather in following.gathers if self.can_start(gather)}
            activations = [value for value in outer_reads(span.nodes[0]) if value in self.weights.active] if i else []
            if activations := [value for value in activations if self.order.has(value) and value.nbytes]:
                gradients = [value for value in older if last_read.get(value, -1) >= i and value.dtype is not None]
                shards = self.hold([max(activations, key=self.order.position), *gradients], shards)
            ahead = {gather: self.repeat(gather, [shard]) for gather, shard in shards.items()}
            older, newer = newer, {}
            for node in span.nodes:
                self.write_node(node, node in uses)
                results = dict.fromkeys(value for value in node.outputs if value not in self.weights.active)
                if node.traits.collective in ("reduce_scatter", "all_reduce") or not newer.keys().isdisjoint(
                    node.inputs
                ):
                    newer |= results
                elif not older.keys().isdisjoint(node.inputs):
                    older |= results
            self.gathered |= ahead
        self.graph.nodes = self.order.nodes
        self.graph.outputs = [self.held.get(value, value) for value in self.graph.outputs]

    def can_start(self, gather: Node) -> bool:
        """A weight that is computed from the batch is gathered where it is made."""
        (shard,) = gather.inputs
        if shard not in self.late:
            self.order.add_makers_of(shard)
        return self.order.has(shard)

    def hold(self, values: list[Value], shards: dict[Node, Value]) -> dict[Node, Value]:
        inputs = [self.held.get(value, value) for value in (*values, *shards.values())]
        outputs = [value.like() for value in inputs]
        self.order.nodes.append(Node("layer_barrier", inputs, outputs, barrier))
        self.held.update(zip(values, outputs, strict=False))
        return dict(zip(shards, outputs[len(values) :], strict=True))

    def repeat(self, node: Node, inputs: list[Value]) -> Value:
        self.order.nodes.append(node.on(inputs, [node.outputs[0].like()]))
        return self.order.nodes[-1].outputs[0]

    def copy_of(self, value: Value) -> Value:
        """A view of a weight, made from its latest gather."""
        sources, maker = self.weights.sources.get(value, ()), self.weights.makers.get(value)
        if maker is None or self.gathered.keys().isdisjoint(sources):
            return self.held.get(value, value)
        if maker in self.gathered:
            return self.gathered[maker]
        key = value, *(self.gathered.get(gather, value) for gather in sources)
        if key not in self.copies:
            self.copies[key] = self.repeat(maker, list(map(self.copy_of, maker.inputs)))
        return self.copies[key]

    def write_node(self, node: Node, is_use: bool) -> None:
        if node not in self.order.added:
            changes = {
                value: self.copy_of(value) if is_use else self.held.get(value, value) for value in outer_reads(node)
            }
            self.order.add(node)
            if node.outputs[:1] and node.outputs[0] in self.weights.makers:
                return  # A view's copies are made from it later, so it keeps its operands.
            substitute(Graph([], [node], []), {old: new for old, new in changes.items() if old is not new})
