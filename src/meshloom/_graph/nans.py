"""Run a graph one operation at a time, to find the one that a NaN in its results began with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.lines import source_line
from meshloom._layout.formats import zeros


@dataclass(frozen=True)
class _Traced:
    array: Any
    origin: str | None = None
    """Where the NaN in it, if it has any, came from."""


def find_origin(
    graph: Graph, arguments: Sequence[Any], names: Sequence[str], is_bad: Callable[[Any], Any] = jnp.isnan
) -> str | None:
    """A NaN that reaches no result, such as one that `where` leaves out, does not count."""
    with jax.debug_nans(False), jax.debug_infs(False):
        interpreter = _Interpreter(is_bad)
        given = [interpreter.checked(array, [], name) for array, name in zip(arguments, names, strict=True)]
        origins = {result.origin for result in interpreter.run(graph, given)}
    return next((origin for origin in interpreter.origins if origin in origins), None)


class _Interpreter:
    def __init__(self, is_bad: Callable[[Any], Any]) -> None:
        self.is_bad = is_bad
        self.known: dict[Value, _Traced] = {}
        self.origins: dict[str, None] = {}
        """In the order in which they appear."""

    def checked(self, array: Any, operands: Sequence[_Traced], place: str | Node) -> _Traced:
        is_float = hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.inexact)
        if isinstance(array, jax.Ref) or not is_float or not self.is_bad(array).any():
            return _Traced(array)
        origin = next((operand.origin for operand in operands if operand.origin), None)
        origin = origin or (place if isinstance(place, str) else f"{place.name} at {source_line(place.source)}")
        self.origins.setdefault(origin)
        return _Traced(array, origin)

    def read(self, values: Sequence[Value]) -> list[_Traced]:
        return [self.known.get(value) or _Traced(value.constant) for value in values]

    def run(self, graph: Graph, arguments: Sequence[_Traced]) -> list[_Traced]:
        self.known.update(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            operands = self.read(node.inputs)
            if node.run is not None:
                results = [self.checked(x, operands, node) for x in node.run(*(each.array for each in operands))]
            elif node.name == "cond":
                results = self.run(node.bodies[int(operands[0].array)], [])
            elif node.name == "while":
                results = operands
                while self.run(node.bodies[0], results)[0].array:
                    results = self.run(node.bodies[1], results)
            else:
                results = self.scan(node, operands)
            self.known.update(zip(node.outputs, results, strict=True))
        return self.read(graph.outputs)

    def scan(self, node: Node, operands: list[_Traced]) -> list[_Traced]:
        carries, rows, order = operands[: node.carries], [], -1 if node.params["reverse"] else 1
        for i in range(node.params["length"])[::order]:
            pieces = [self.checked(jnp.asarray(stack.array)[i], [stack], node) for stack in operands[node.carries :]]
            results = self.run(node.bodies[0], [*carries, *pieces])
            carries = results[: node.carries]
            rows.append(results[node.carries :])
        if not rows:
            return carries + [_Traced(zeros(value.shape, value.dtype)) for value in node.outputs[node.carries :]]
        columns = zip(*rows, strict=True)
        return carries + [
            self.checked(jnp.stack([x.array for x in column[::order]]), column, node) for column in columns
        ]
