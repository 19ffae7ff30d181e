"""Follow the gradient of a look-up through the operations that treat each row of a table by itself.

The *lead* of a table is the dimensions that an id picks from: the first, or the first few for a stack of tables.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import jax.numpy as jnp

from meshloom._graph.graph import Graph, Node, Shape, Value
from meshloom._graph.groups import Groups

LARGE_TABLE = 2**16
"""Elements. A smaller table is as cheap as any other weight, and shares its collectives with them."""
# With fewer rows than this for each id, sorting the ids takes longer than a pass over the table.
_ROWS_AN_ID = 4
# Ids are held in 32 bits, with room beyond the last row for those that are dropped.
_MOST_ROWS = 3 * 2**29

_OVER_ROWS = ("sum", "max", "min", "and", "or")


class Wiring:
    """Who makes and who reads each value of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.makers: dict[Value, Node] = {}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        """A node with bodies also counts as a user of what they return."""
        self.scopes: dict[Value | Node, tuple[Node, ...]] = defaultdict(tuple)
        """The loops and branches that it is in, outermost first."""
        self.carries: dict[Value, tuple[Value, Value, Value, Value]] = {}
        """For a scan's carry at the top of the body, and after the loop, all its names."""
        self.order: dict[Node, int] = {}
        self._visit(graph, ())

    def _visit(self, graph: Graph, scope: tuple[Node, ...]) -> None:
        self.scopes.update(dict.fromkeys(graph.inputs, scope))
        for node in graph.nodes:
            for body in node.bodies:
                self._visit(body, (*scope, node))
            for value in node.inputs + [value for body in node.bodies for value in body.outputs]:
                self.users[value].append(node)
            for names in node.carried() if node.name == "scan" else ():
                self.carries[names[1]] = self.carries[names[3]] = names
            for value in node.outputs:
                self.makers[value] = node
            if scope:
                self.scopes.update(dict.fromkeys([node, *node.outputs], scope))
            self.order[node] = len(self.order)

    def ids_of(self, node: Node) -> int:
        """How many ids a gather or a scatter takes in a step."""
        return math.prod(node.inputs[1].shape[:-1]) * math.prod(outer.trips for outer in self.scopes[node])

    def is_plain(self, node: Node) -> bool:
        """Whether it runs a known number of times, on whole arrays."""
        return not node.manual and all(outer.name == "scan" for outer in self.scopes[node])


@dataclass
class Flow:
    """The gradients of the look-ups that share a table, and all that is computed from them row by row."""

    lead: Shape
    seeds: list[Node]
    """The scatters that make them, and any that change rows later, as when that of the padding is set to zero."""
    values: set[Value]
    ids: int

    @property
    def rows(self) -> int:
        return math.prod(self.lead)

    def has_rows(self, value: Value) -> bool:
        return value.shape[: len(self.lead)] == self.lead

    def rest(self, value: Value) -> Shape:
        """The shape of one row."""
        return value.shape[len(self.lead) :]


def are_few(ids: int, rows: int) -> bool:
    return 0 < ids * _ROWS_AN_ID <= rows


def find_flows(wiring: Wiring) -> list[Flow]:
    """Those that touch few rows of a large table."""
    leads = {node: lead for node in wiring.order if (lead := lead_of(node))}
    groups, reached = Groups[Value](), set[Value]()
    pending = [(node.outputs[0], lead) for node, lead in leads.items() if starts_blank(node, wiring)]
    while pending:
        value, lead = pending.pop()
        if value not in reached:
            reached.add(value)
            for later in (each for user in wiring.users[value] for each in onward(value, user, lead, wiring) or ()):
                groups.join(later, value)
                pending.append((later, lead))
    seeds: dict[Value, list[Node]] = defaultdict(list)
    values: dict[Value, set[Value]] = defaultdict(set)
    for node in (node for node in leads if node.outputs[0] in reached):
        seeds[groups.of(node.outputs[0])].append(node)
    for value in reached:
        values[groups.of(value)].add(value)
    flows = [Flow(leads[own[0]], own, values[key], sum(map(wiring.ids_of, own))) for key, own in seeds.items()]
    sparse = (flow for flow in flows if are_few(flow.ids, flow.rows) and flow.rows <= _MOST_ROWS)
    return [flow for flow in sparse if len({leads[seed] for seed in flow.seeds}) == 1]


def lead_of(node: Node) -> Shape:
    """Empty unless it adds or sets whole rows of a large array."""
    if node.name not in ("scatter-add", "scatter"):
        return ()
    (table, indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
    if table.size < LARGE_TABLE or not indices.size or not jnp.issubdtype(table.dtype, jnp.floating):
        return ()
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = iter(updates.shape[dim] for dim in numbers.update_window_dims)
    extents = tuple(1 if dim in absent else next(windows) for dim in range(len(table.shape)))
    count = next(count for count in range(len(extents) + 1) if extents[count:] == table.shape[count:])
    is_rows = math.prod(extents[:count]) == 1 and all(dim < count for dim in numbers.operand_batching_dims)
    return table.shape[:count] if is_rows else ()


def starts_blank(scatter: Node, wiring: Wiring) -> bool:
    maker = wiring.makers.get(scatter.inputs[0])
    return maker is not None and maker.traits.repeats and maker.inputs[0].size == 1


def is_pointwise(node: Node) -> bool:
    return node.traits.elementwise or node.traits.identity


def reshapes(node: Node) -> bool:
    return node.traits.reshapes or node.traits.repeats


def _is_rowwise(node: Node, lead: Shape) -> bool:
    """Whether each row of the result comes from that row of the operands, and from operands that have no rows."""
    if node.manual or len(node.outputs) != 1 or node.outputs[0].shape[: len(lead)] != lead:
        return False
    count, heads = len(lead), [value.shape[: len(lead)] for value in node.inputs]
    if is_pointwise(node):
        return all(head == lead or math.prod(head) == 1 for head in heads)
    if node.traits.repeats:
        dims = tuple(node.params["broadcast_dimensions"])
        if heads[0] == lead:
            return dims[:count] == tuple(range(count))
        return all(dim >= count or size == 1 for dim, size in zip(dims, node.inputs[0].shape, strict=True))
    if node.traits.reduces:
        return min(node.params["axes"], default=count) >= count
    return node.traits.reshapes and heads[0] == lead


def sums_rows(node: Node, lead: Shape, wiring: Wiring) -> bool:
    """Whether it reduces over all the rows, as a norm does."""
    return (
        node.traits.reduces in _OVER_ROWS
        and not wiring.scopes[node]
        and set(node.params["axes"]) >= set(range(len(lead)))
    )


def onward(value: Value, user: Node, lead: Shape, wiring: Wiring) -> list[Value] | None:
    """What a user makes of a value's rows, or None if it needs them all."""
    if not wiring.is_plain(user):
        return None
    if user.name == "scan":
        if any(value is stack for stack, _ in user.sliced()) or any(value is piece for _, piece in user.stacked()):
            return None
        return [each for first, top, end, last in user.carried() if value in (first, end) for each in (top, last)]
    is_seed = lead_of(user) == lead and value not in user.inputs[1:]
    return user.outputs if is_seed or _is_rowwise(user, lead) else None


def ends_of(flow: Flow, written: Container[Value], wiring: Wiring) -> Iterator[tuple[Value, Node | None]]:
    """The users that need all the rows of a value, short of those that are `written`. None is the end of the step."""
    pending, results = [seed.outputs[0] for seed in flow.seeds], set(wiring.graph.outputs)
    seen = set(pending)
    while pending:
        if (value := pending.pop()) in written:
            continue
        if value in results:
            yield value, None
        for user in wiring.users[value]:
            if (later := onward(value, user, flow.lead, wiring)) is None:
                yield value, user
            pending += [each for each in later or () if each not in seen]
            seen.update(later or ())


@dataclass
class Cone:
    """All that some values of a flow are computed from, as far as it has the table's rows."""

    nodes: list[Node]
    """In the order in which they run, with a scan after its body."""
    values: set[Value]
    held: list[Value]
    """The arrays that it starts from, such as the table and its slots."""
    of_held: set[Value]
    """Those, and what is computed from them. Every other value is the same in all the rows that have no gradient."""


def find_cone(flow: Flow, ends: Iterable[Value], wiring: Wiring) -> Cone:
    nodes: set[Node] = set()
    values, held, pending = set[Value](), list[Value](), list(ends)
    while pending:
        if (value := pending.pop()) in values:
            continue
        values.add(value)
        maker = wiring.makers.get(value)
        if value in flow.values and value in wiring.carries:
            pending += wiring.carries[value]
            nodes.update([maker] if maker else [])
        elif maker and (value in flow.values or (_is_rowwise(maker, flow.lead) and not maker.traits.reduces)):
            nodes.add(maker)
            pending += filter(flow.has_rows, maker.inputs[:1] if maker in flow.seeds else maker.inputs)
        else:
            held.append(value)
    ordered, of_held = sorted(nodes, key=wiring.order.__getitem__), set(held)
    for node in ordered:
        if node.bodies:
            of_held.update(last for first, _, end, last in node.carried() if first in of_held or end in of_held)
        elif not of_held.isdisjoint(node.inputs):
            of_held.update(node.outputs)
    return Cone(ordered, values, held, of_held & values)
