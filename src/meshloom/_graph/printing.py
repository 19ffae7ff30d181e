"""A program as text, an operation a line: `%3: f32[8,4] (data, -) = mul(%1, 0.5)`."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from meshloom._base.text import printable
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.magnitudes import numbers_of

_UNSAID = ("preferred_element_type", "new_dtype", "weak_type", "new_sizes", "shape", "linear")


class Printer:
    """Values are numbered as they are met. `placement` gives that of a value, or None."""

    def __init__(self, placement: Callable[[Value], Any] = attrgetter("placement")) -> None:
        self._placement, self._numbers = placement, dict[Value, int]()

    def text(self, graph: Graph) -> str:
        return "".join(f"{line}\n" for line in self._lines("step", graph))

    def line(self, node: Node) -> str:
        settings = {"stages": node.stages, "manual": tuple(sorted(node.manual)), "carries": node.carries}
        shown = {key: x for key, x in node.params.items() if key not in _UNSAID and _is_plain(x)}
        details = [*node.moves, *(f"{key}={x}" for key, x in (shown | settings).items() if x or key in shown)]
        operation = f"{node.name}({', '.join(map(self.name, node.inputs))})"
        results = f"{self._typed(node.outputs)} = " * bool(node.outputs)
        return printable(f"{results}{operation} {', '.join(map(str, details))}".rstrip())

    def name(self, value: Value) -> str:
        if value.constant is None:
            return f"%{self._numbers.setdefault(value, len(self._numbers))}"
        is_number = not value.shape and numbers_of(value) is not None
        return str(np.asarray(value.constant, value.dtype)) if is_number else f"constant {type_text(value)}"

    def _typed(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(x)}: {type_text(x)} {self._placement(x) or ''}".rstrip() for x in values)

    def _lines(self, title: str, graph: Graph) -> Iterator[str]:
        yield f"{title}({self._typed(graph.inputs)})"
        for node in graph.nodes:
            yield f"  {self.line(node)}"
            yield from (f"    {line}" for body in node.bodies for line in self._lines("body", body))
        yield f"  return {', '.join(map(self.name, graph.outputs))}"


def type_text(value: Value) -> str:
    dtype = str(value.dtype).replace("float", "f").replace("uint", "u").replace("int", "i")
    return "token" if value.dtype is None else f"{dtype}[{','.join(map(str, value.shape))}]"


def _is_plain(parameter: Any) -> bool:
    if isinstance(parameter, tuple):
        return all(each is None or _is_plain(each) for each in parameter)
    return isinstance(parameter, int | float | str | np.integer)
