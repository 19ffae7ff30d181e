"""Say of each large table of which a step looks up little whether it is updated by rows, and if not, why."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from meshloom._base.paths import quoted
from meshloom._compiler.embeddings.flow import LARGE_TABLE, Flow, Wiring, are_few, lead_of, starts_blank
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.lines import source_line
from meshloom._graph.ranges import keeps_numbers


class Outcome(NamedTuple):
    flow: Flow
    obstacle: str | None = None
    """Why its update stays dense."""
    written: Container[Value] = ()
    """The leaves that are updated by rows."""


def may_train_a_table(graph: Graph) -> bool:
    gradients = [(node, runs) for node, runs in graph.runs() if node.traits.writes and _may_be_gradient(node)]
    return any(are_few(_updates(node).size * runs, node.outputs[0].size) for node, runs in gradients)


def table_notes(outcomes: Sequence[Outcome], wiring: Wiring, names: Mapping[Value, str]) -> list[str]:
    """`names` has the paths of the inputs."""
    tables, notes = _tables(wiring) & names.keys(), []
    for table, new in zip(wiring.graph.inputs, wiring.graph.outputs, strict=False):
        if table in tables and (text := _text(table, new, outcomes, wiring)):
            notes.append(f"The update of {quoted(names[table])} {text}")
    return notes


def _text(table: Value, new: Value, outcomes: Sequence[Outcome], wiring: Wiring) -> str | None:
    for flow, _, written in outcomes:
        if table in written:
            return f"touches only the rows that are looked up: at most {flow.ids:,} of {flow.rows:,}."
    makers = [wiring.makers[value] for value in _origins(new, wiring) if value in wiring.makers]
    gradients = [node for node in makers if _may_be_gradient(node) and starts_blank(node, wiring)]
    runs = dict(wiring.graph.runs())
    if are_few(sum(_updates(node).size * runs[node] for node in gradients), table.size):
        # Either it has no lead, or it picks from more dimensions than another look-up does.
        odd = max(gradients, key=lambda node: len(lead_of(node)) or len(table.shape) + 1)
        if {lead_of(node) for node in gradients} != {lead_of(odd)} or not lead_of(odd):
            return (
                f"is dense, since the look-up at {source_line(odd.source)} does not take whole rows by an array of "
                "ids. Write it as table[ids], and slice the result. Under vmap, map the ids along with the tables."
            )
    for flow, obstacle, _ in outcomes:
        if obstacle and not set(makers).isdisjoint(flow.seeds):
            return f"is dense, over {flow.rows:,} rows for {flow.ids:,} ids, since {obstacle}"
    return None


def _may_be_gradient(node: Node) -> bool:
    """That of a look-up in a large table. With one id at a time, it is a slice."""
    if node.name == "dynamic_update_slice":
        return node.outputs[0].size >= LARGE_TABLE and _updates(node).shape == (1, node.outputs[0].shape[-1])
    return node.name == "scatter-add" and node.outputs[0].size >= LARGE_TABLE


def _updates(node: Node) -> Value:
    return node.inputs[node.traits.writes]


def _tables(wiring: Wiring) -> set[Value]:
    """The large values that are looked up, perhaps after some work on them, unless they are an output layer too."""

    def is_table(value: Value) -> bool:
        maker = wiring.makers.get(value)
        return (maker is None or _leaves_a_table(maker)) and not _is_multiplied(value, wiring)

    read = {node.inputs[0] for node in wiring.order if node.name in ("gather", "dynamic_slice")}
    return {value for each in read if all(map(is_table, _origins(each, wiring))) for value in _origins(each, wiring)}


def _leaves_a_table(node: Node) -> bool:
    """The result of anything else, such as a product, is no longer one."""
    traits = node.traits
    moves = (traits.only_moves and not traits.jumps) or traits.barrier or traits.edge
    return bool(moves or traits.elementwise or traits.reduces or node.name in ("scatter", "scan"))


def _is_multiplied(value: Value, wiring: Wiring) -> bool:
    return any(
        user.traits.product
        or ((keeps_numbers(user) or user.traits.reorders) and _is_multiplied(user.outputs[0], wiring))
        for user in wiring.users[value]
    )


def _origins(value: Value, wiring: Wiring) -> Iterator[Value]:
    """It, and what it is computed from, as far as those are large. What a scatter writes is left out."""
    pending, seen = [value], set[Value]()
    while pending:
        if (value := pending.pop()) not in seen and value.size >= LARGE_TABLE:
            seen.add(value)
            yield value
            pending += _sources(value, wiring)


def _sources(value: Value, wiring: Wiring) -> list[Value]:
    # What has no maker is an input: of the step, or of the innermost loop that it is in.
    node = wiring.makers.get(value) or next(reversed(wiring.scopes[value]), None)
    if node is None:
        return []
    for first, top, end, last in node.carried():
        if value is top or value is last:
            return [first if value is top else end]
    return node.inputs[:1] if node.traits.scatters else [source for source, made in node.links() if made is value]
