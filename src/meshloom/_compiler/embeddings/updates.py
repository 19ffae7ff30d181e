"""Update a table by rows, or say why it cannot be."""

import math
from dataclasses import dataclass

from meshloom._compiler.embeddings import flow as flows
from meshloom._compiler.embeddings.compact import Compact
from meshloom._compiler.embeddings.flow import Cone, Flow, Wiring, ends_of, find_cone, is_pointwise, reshapes, sums_rows
from meshloom._compiler.embeddings.notes import Outcome, may_train_a_table, table_notes
from meshloom._compiler.embeddings.proof import Untouched, prove
from meshloom._compiler.module import Module
from meshloom._compiler.prepare.selects import as_selects
from meshloom._compiler.schedule.ordering import in_order
from meshloom._graph.binding import with_params
from meshloom._graph.graph import Graph, Node, Value, prune
from meshloom._graph.lines import source_line

_REMEDY = (
    "If rows with no gradient may keep their weights and slots, wrap the optimizer in ml.sparse, with any weight "
    "decay inside it."
)
_LOOK_UP_FIRST = "Look rows up in the table as it is stored, and work on those."


@dataclass
class _Rewrite:
    flow: Flow
    new: dict[Value, Value]
    """By leaf, the result that leaves its untouched rows alone."""
    reductions: list[Node]
    facts: dict[Value, Untouched]


def update_rows(module: Module) -> None:
    """Compute a table's gradient on the touched rows, and write only those if the others provably stay as they are."""
    graph = module.graph
    if not may_train_a_table(graph):
        return
    names = {value: port.leaf for value, port in zip(graph.inputs, module.inputs, strict=True) if port.leaf}
    _broadcast_once(graph)
    trial = _without_branches(graph)
    wiring = Wiring(trial)
    examined = [(flow, _examine(flow, wiring)) for flow in flows.find_flows(wiring)]
    rewrites = [found for _, found in examined if isinstance(found, _Rewrite)]
    outcomes = [Outcome(flow, x) if isinstance(x, str) else Outcome(flow, written=x.new) for flow, x in examined]
    notes = table_notes(outcomes, wiring, names)
    if nodes := [node for rewrite in rewrites for node in _rewritten(rewrite, wiring, module)]:
        made = {value for node in nodes for value in node.outputs}
        nodes = [node for node in trial.nodes if made.isdisjoint(node.outputs)] + nodes
        if len(ordered := in_order(nodes)) == len(nodes):
            graph.nodes = ordered
        else:
            reason = "the gradient of a look-up depends on a result over all the rows."
            notes = table_notes([Outcome(x.flow, x.obstacle or reason) for x in outcomes], wiring, names)
        prune(graph)
    module.notes += notes


def _broadcast_once(graph: Graph) -> None:
    """Make the zeros that a table's gradient starts from in one step, which `vmap` does in two."""
    scalars: dict[Value, Value] = {}
    for node in (node for node in graph.walk() if node.traits.repeats):
        if not (source := scalars.get(node.inputs[0], node.inputs[0])).shape:
            scalars[node.outputs[0]] = source
            if node.inputs[0].size >= flows.LARGE_TABLE:
                direct = with_params(node, broadcast_dimensions=())
                node.inputs, node.params, node.run = [source], direct.params, direct.run


def _without_branches(graph: Graph) -> Graph:
    """A copy with selects, which can be followed row by row, for a branch such as `optax.apply_if_finite` has."""

    def is_cheap(node: Node) -> bool:
        inner = (each for body in node.bodies for each in body.nodes)
        return not node.has_effects and all(is_pointwise(x) or reshapes(x) or x.traits.reduces for x in inner)

    branches = [node for node in graph.nodes if node.name == "cond" and is_cheap(node)]
    gradients = {value for flow in flows.find_flows(Wiring(graph)) for value in flow.values} if branches else set()
    opened = {node: as_selects(node) for node in branches if not gradients.isdisjoint(node.reads())}
    return Graph(graph.inputs, [new for node in graph.nodes for new in opened.get(node, (node,))], graph.outputs)


def _examine(flow: Flow, wiring: Wiring) -> _Rewrite | str:
    """Or the reason why the update has to stay as it is."""
    graph = wiring.graph
    if hidden := next((seed for seed in flow.seeds if not wiring.is_plain(seed)), None):
        return f"the look-up at {source_line(hidden.source)} is inside a branch, a while loop or a shard_map."
    changed = {old: new for old, new in zip(graph.inputs, graph.outputs, strict=False) if new in flow.values}
    sums = [user for _, user in ends_of(flow, (), wiring) if user and sums_rows(user, flow.lead, wiring)]
    whole = find_cone(flow, [*changed.values(), *(user.inputs[0] for user in sums)], wiring)
    facts = prove(flow, whole, wiring)
    new = {old: new for old, new in changed.items() if facts[new].same is old}
    ends = list(ends_of(flow, set(new.values()), wiring))
    if again := next((user for _, user in ends if user and user.name == "gather"), None):
        return f"the look-up at {source_line(again.source)} reads it, or its gradient, after an update has begun."
    if any(user is None and value in changed.values() for value, user in ends):
        # Only differentiation makes this sum.
        if any(node.name == "add_any" and node.outputs[0] in whole.of_held for node in whole.nodes):
            return f"the loss also uses the table as a whole, so any row may have a gradient. {_LOOK_UP_FIRST}"
        return f"nothing shows that a row with a zero gradient stays as it is. {_REMEDY}"
    reductions = []
    for _, user in ends:
        if user is None:
            return "the step returns an array of its size."
        if not sums_rows(user, flow.lead, wiring):
            return _needs_all(user)
        reductions.append(user)
    cone = find_cone(flow, [*new.values(), *(node.inputs[0] for node in reductions)], wiring)
    for node in reductions:
        # What is computed from the table itself has to be one known number in all the untouched rows.
        fact = facts[node.inputs[0]]
        if node.inputs[0] in cone.of_held and (fact.conditions or not fact.range.is_only(fact.range.low)):
            return _needs_all(node)
    obstacle = _obstacle(flow, cone, wiring)
    return _needs_all(obstacle) if obstacle else _Rewrite(flow, new, reductions, facts)


def _obstacle(flow: Flow, cone: Cone, wiring: Wiring) -> Node | None:
    """An operation on the held arrays that could not run on a tile's rows by itself."""
    shapes = set()
    for node in (node for node in cone.nodes if not cone.of_held.isdisjoint(node.outputs)):
        shapes |= {flow.rest(value) for value in (*node.inputs, *node.outputs) if math.prod(flow.rest(value)) > 1}
        repeats = reshapes(node) and math.prod(flow.rest(node.inputs[0])) == 1
        if wiring.scopes[node] or len(shapes) > 1 or not (repeats or is_pointwise(node)):
            return node
    return None


def _rewritten(rewrite: _Rewrite, wiring: Wiring, module: Module) -> list[Node]:
    flow, new = rewrite.flow, rewrite.new
    cone = find_cone(flow, [*new.values(), *(node.inputs[0] for node in rewrite.reductions)], wiring)
    shape = flow.seeds[0].outputs[0].shape
    tables = (module.inputs[wiring.graph.inputs.index(old)].format for old in new if old.shape == shape)
    columns = next((module.axes.placement(format).dims[len(flow.lead) :] for format in tables), ())
    compact = Compact(flow, cone, wiring, columns, module.backend.search_method)
    for node in rewrite.reductions:
        compact.reduce(node)
    if new:
        conditions = dict.fromkeys(each for value in new.values() for each in rewrite.facts[value].conditions)
        compact.write(new, list(conditions), find_cone(flow, new.values(), wiring))
    return compact.nodes


def _needs_all(node: Node) -> str:
    remedy = f" {_LOOK_UP_FIRST}" * (node.traits.only_moves and not node.traits.jumps)
    return f"{node.name} at {source_line(node.source)} needs them all.{remedy}"
