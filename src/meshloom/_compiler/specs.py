"""Choose how each leaf of the state is split, and find the split of the values computed from them."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping, Sequence

from meshloom._compiler.batch_rules import BARRIERS, ELEMENTWISE
from meshloom._graph.graph import Graph, Node, Value
from meshloom._layout.formats import Spec

# For each dimension of one value, the dimension of another whose split it takes.
_Mapping = Sequence[int | None]


def split_dim(spec: Spec | None, axis: str) -> int | None:
    return next((dim for dim, axes in enumerate(spec or ()) if axis in axes), None)


def with_axis(shape: tuple[int, ...], spec: Spec, sizes: Mapping[str, int], axis: str, skip: int = 0) -> Spec:
    """`spec` with `axis` added on the dimension, from `skip` on, that needs the least padding."""

    def cost(dim: int) -> tuple[float, bool]:
        parts = sizes[axis] * math.prod(sizes[name] for name in spec[dim])
        return -(-shape[dim] // parts) * parts / shape[dim], bool(spec[dim])

    best = min(range(skip, len(shape)), key=cost)
    return (*spec[:best], (*spec[best], axis), *spec[best + 1 :])


def spread_specs(graph: Graph, seeds: dict[Value, Spec], batch: Container[Value]) -> dict[Value, Spec]:
    """Give each value outside `batch` the split of the nearest seed that it lines up with."""
    links: dict[Value, list[tuple[Value, _Mapping]]] = defaultdict(list)
    for node in graph.walk():
        for one, other, mapping in _links(node):
            if one.constant is None and other.constant is None and one not in batch and other not in batch:
                links[one].append((other, mapping))
                back = [mapping.index(dim) if dim in mapping else None for dim in range(len(one.shape))]
                links[other].append((one, back))
    specs = {value: spec for value, spec in seeds.items() if value not in batch}
    queue = deque(specs)
    while queue:
        value = queue.popleft()
        for other, mapping in links[value]:
            if other not in specs:
                specs[other] = tuple(() if dim is None else specs[value][dim] for dim in mapping)
                queue.append(other)
    return specs


def _links(node: Node) -> Iterator[tuple[Value, Value, _Mapping]]:
    same: list[tuple[Value, Value]] = []
    if node.name in BARRIERS:
        same += zip(node.inputs, node.outputs, strict=True)
    elif node.name in ELEMENTWISE:
        same += [(value, node.outputs[0]) for value in node.inputs]
    elif node.name.startswith("scatter") or node.name == "dynamic_update_slice":
        same.append((node.inputs[0], node.outputs[0]))
    elif node.name == "transpose":
        yield node.inputs[0], node.outputs[0], list(node.params["permutation"])
    for first, top, end, last in node.carried():
        same += [(first, top), (end, top), (last, top)]
    for result, options in node.chosen():
        same += [(option, result) for option in options]
    for stack, piece in node.sliced() + node.stacked():
        yield stack, piece, range(1, len(stack.shape))
    for one, other in same:
        if one.shape == other.shape and one.shape:
            yield one, other, range(len(one.shape))
